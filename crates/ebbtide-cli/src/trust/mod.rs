//! Published plugins: the repository and the validator, the commands that use them, and a peer's
//! part in the exchange. `docs/plugin-trust.md` is the manual.

mod api;
mod args;
mod audit;
mod fetch;
mod keys;
mod limits;
mod peer;
mod policy;
mod publish;
mod remote;
mod repository;
mod service;
mod source;
mod storage;
mod validator;

pub(crate) use self::args::{Command, ExchangeArgs};
pub(crate) use self::peer::{admit, install, settle, token_files};
use crate::block_on;
use crate::error::Result;

/// The longest that a release, a root or a report goes unnoticed, however long an epoch is. A
/// server's proofs are out of date for no longer than this once a tree has changed.
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_secs(60);

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Keygen { file } => keys::run(&file),
        Command::Repository(args) => block_on(repository::run(args)),
        Command::Validator(args) => block_on(validator::run(args)),
        Command::Publish(args) => block_on(publish::run(args)),
        Command::Fetch(args) => block_on(fetch::run(args)),
        Command::Audit(args) => block_on(audit::run(args)),
    }
}
