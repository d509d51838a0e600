//! Measures Ebbtide beside its rivals. `docs/performance.md` explains the method.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::ends::{Direction, Job};
use crate::measures::{Plan, connections, files, loopback, memory, page};
use crate::process::tell_parent;

mod chart;
mod cores;
mod ends;
mod measures;
mod payload;
mod process;
mod stack;
mod summary;
mod table;

/// The initial congestion window, and the Reverso paper's first experiment.
const DEFAULT_BATCH: u16 = 10;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    plan: Plan,
}

#[derive(Subcommand)]
enum Command {
    /// Every measure but `files`.
    All,
    /// The time to receive and to send a packet, without sockets.
    Memory {
        /// The packets that arrive together.
        #[arg(long, default_value_t = DEFAULT_BATCH, value_parser = clap::value_parser!(u16).range(1..))]
        batch: u16,
    },
    /// The same, for batches of 1 to 157 packets.
    Batches,
    /// The share of bytes that stay uncopied as reordering rises.
    Reordering,
    /// The client's time for a 2.5 MB page over 80 HTTP/3 streams, without sockets.
    Page,
    /// Goodput and CPU time over loopback, each end on a core of its own.
    Loopback {
        #[arg(long, value_enum, default_value_t = Direction::Download)]
        direction: Direction,
    },
    /// The rate and latency of 100-byte requests.
    Requests,
    /// The cost per byte with 1,000 streams, and with 1,000 connections.
    Scale,
    /// Full handshakes per server CPU-second.
    Handshakes,
    /// The memory of an idle server connection.
    Heap,
    /// `ebbtide serve` to `ebbtide get` of a cached file, beside `ebbtide perf`.
    Files {
        /// A release build of the tool.
        #[arg(long)]
        tool: PathBuf,
        /// Passed on to the tool.
        #[arg(long)]
        max_udp_payload: Option<u16>,
    },
    /// One end of one run over loopback.
    #[command(hide = true)]
    End { job: String },
    /// One run of `heap`.
    #[command(hide = true)]
    Hold { stack: String },
}

fn main() -> Result<()> {
    let Arguments { command, plan } = Arguments::parse();
    let plan = &plan;
    match command {
        Command::All => {
            memory::compare(plan, DEFAULT_BATCH.into())?;
            memory::batches(plan)?;
            memory::reordering(plan)?;
            page::compare(plan)?;
            loopback::goodput(plan, Direction::Download)?;
            loopback::goodput(plan, Direction::Upload)?;
            loopback::requests(plan)?;
            loopback::scale(plan)?;
            connections::handshakes(plan)?;
            connections::heap(plan)
        }
        Command::Memory { batch } => memory::compare(plan, batch.into()),
        Command::Batches => memory::batches(plan),
        Command::Reordering => memory::reordering(plan),
        Command::Loopback { direction } => loopback::goodput(plan, direction),
        Command::Page => page::compare(plan),
        Command::Requests => loopback::requests(plan),
        Command::Scale => loopback::scale(plan),
        Command::Handshakes => connections::handshakes(plan),
        Command::Heap => connections::heap(plan),
        Command::Files {
            tool,
            max_udp_payload,
        } => files::compare(plan, &tool, max_udp_payload),
        Command::End { job } => tell_parent(&serde_json::from_str::<Job>(&job)?.run()?),
        Command::Hold { stack } => tell_parent(&connections::hold(serde_json::from_str(&stack)?)?),
    }
}
