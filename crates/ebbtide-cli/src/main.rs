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
#[cfg(test)]
mod testing;
mod tls;
mod token;
mod transport;
#[cfg(feature = "plugins")]
mod trust;
mod tuning;
mod tunnel;
mod units;
mod vpn;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde_json::json;
use tokio::runtime::{Builder, Runtime};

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
    // A server starts threads of its own.
    let threads = match &command {
        Command::Get(args) => args.common.threads,
        Command::Put(args) => args.common.threads,
        Command::Forward(args) => args.common.threads,
        Command::Perf(args) if !args.serve => args.common.threads,
        Command::Vpn(args) if !args.serve => args.common.threads,
        _ => None,
    };
    match command {
        Command::Serve(args) => block_on(serve::run(args)),
        Command::Get(args) => block_on_threads(threads, client::get::run(args)),
        Command::Put(args) => block_on_threads(threads, client::put::run(args)),
        Command::Perf(args) => block_on_threads(threads, perf::run(args)),
        Command::Forward(args) => block_on_threads(threads, forward::run(args)),
        Command::Vpn(args) => block_on_threads(threads, vpn::run(args)),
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
    block_on_threads(None, command)
}

fn block_on_threads(threads: Option<u16>, command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = runtime(threads.unwrap_or(1))
        .map_err(|error| Error::io("cannot start the event loop", &error))?;
    let outcome = runtime.block_on(async {
        signals::survive_file_size_limit()?;
        command.await
    });
    // A write to a pipe that nobody reads must not keep the process alive.
    runtime.shutdown_timeout(limits::CLOSE_TIMEOUT);
    outcome
}

fn runtime(threads: u16) -> io::Result<Runtime> {
    let mut builder = match threads {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    builder
        .worker_threads(threads.into())
        .max_blocking_threads(tuning::DISK_THREADS)
        .enable_all()
        .build()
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
