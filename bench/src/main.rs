//! Measures Ebbtide beside its rivals. `docs/performance.md` explains the method.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::stacks::{Direction, Stack};

mod files;
mod loopback;
mod payload;
mod process;
mod stacks;
mod summary;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Goodput and CPU time over loopback, each end on a core of its own.
    Loopback {
        #[command(flatten)]
        plan: Plan,
        #[arg(long, value_enum, default_value_t = Direction::Download)]
        direction: Direction,
        /// Measure only these; the default is all.
        #[arg(long, value_enum, value_delimiter = ',')]
        stacks: Vec<Stack>,
    },
    /// `ebbtide serve` to `ebbtide get` of a cached file, beside `ebbtide perf`.
    Files {
        #[command(flatten)]
        plan: Plan,
        /// A release build of the tool.
        #[arg(long)]
        tool: PathBuf,
        /// Passed on to the tool.
        #[arg(long)]
        max_udp_payload: Option<u16>,
    },
    /// One end of one run.
    #[command(hide = true, subcommand)]
    End(End),
}

#[derive(Args, Clone, Copy)]
struct Plan {
    /// Each round runs every contender once, in an order that rotates.
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// What one run moves.
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u64).range(1..))]
    mebibytes: u64,
}

#[derive(Subcommand)]
enum End {
    Server {
        stack: Stack,
        direction: Direction,
        bytes: u64,
    },
    Client {
        stack: Stack,
        direction: Direction,
        bytes: u64,
        invitation: String,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Loopback {
            plan,
            direction,
            stacks,
        } => loopback::compare(plan, direction, stacks),
        Command::Files {
            plan,
            tool,
            max_udp_payload,
        } => files::compare(plan, &tool, max_udp_payload),
        Command::End(End::Server {
            stack,
            direction,
            bytes,
        }) => stacks::serve(stack, direction, bytes),
        Command::End(End::Client {
            stack,
            direction,
            bytes,
            invitation,
        }) => stacks::connect(stack, direction, bytes, &serde_json::from_str(&invitation)?),
    }
}
