//! The `ebbtide` command. Its manual is `docs/tool.md`.

mod args;
mod client;
mod console;
mod crypto;
mod error;
mod files;
mod forward;
mod limits;
mod perf;
#[cfg(feature = "plugins")]
mod plugin;
mod protocol;
mod psp;
mod serve;
mod signals;
mod tls;
mod token;
mod transport;
#[cfg(feature = "plugins")]
mod trust;
mod tunnel;
mod units;
mod vpn;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde_json::json;

use crate::args::{Cli, Command};
use crate::error::{Error, Kind, Result};

fn main() -> ExitCode {
    let outcome = match Cli::try_parse() {
        Ok(cli) => {
            console::configure(&cli.output);
            run(cli.command)
        }
        Err(error) if args::asks_for_help(&error) => error.exit(),
        Err(error) => {
            console::configure(&args::OutputArgs::guess());
            Err(args::usage_error(&error))
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::fail(&error);
            error.exit_code()
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(args) => block_on(serve::run(args)),
        Command::Get(args) => block_on(client::get::run(args)),
        Command::Put(args) => block_on(client::put::run(args)),
        Command::Perf(args) => block_on(perf::run(args)),
        Command::Forward(args) => block_on(forward::run(args)),
        Command::Vpn(args) => block_on(vpn::run(args)),
        Command::Crypto(args) => block_on(crypto::run(args)),
        Command::Cert(args) => tls::generate::run(&args),
        Command::Token { file } => token::run(&file),
        #[cfg(feature = "plugins")]
        Command::Plugin(command) => plugin::run(command),
        Command::Completions { shell } => completions(shell),
    }
}

/// Runs a command on this thread, which then does all of its network work.
fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(limits::DISK_THREADS)
        .build()
        .map_err(|error| Error::io("cannot start the event loop", &error))?;
    let outcome = runtime.block_on(async {
        signals::survive_file_size_limit()?;
        command.await
    });
    // A write to a pipe that nobody reads must not keep the process alive.
    runtime.shutdown_timeout(limits::CLOSE_TIMEOUT);
    outcome
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "ebbtide", &mut script);
    let script = String::from_utf8(script)
        .map_err(|_| Error::new(Kind::Io, "the completion script is not text"))?;
    console::result(
        script.trim_end(),
        &json!({ "ok": true, "shell": shell.to_string(), "script": script }),
    )
}
