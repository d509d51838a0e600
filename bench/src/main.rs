//! Measures Ebbtide beside its rivals. `docs/performance.md` explains the method.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde_json::from_str;

use crate::ends::{Direction, Job};
use crate::measures::{Plan, connections, files, loopback, memory, page, psp, soak};
use crate::process::tell_parent;
use crate::targets::Outcome;

mod chart;
mod cores;
mod ends;
mod measures;
mod payload;
mod process;
mod stack;
mod summary;
mod table;
mod targets;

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
    /// Every measure but `files` and `soak`.
    All {
        /// A build of this program with thin LTO. Without one, `lto` is left out.
        #[arg(long)]
        thin: Option<PathBuf>,
    },
    /// The time to receive and to send a packet, without sockets.
    Memory {
        /// The packets that arrive together.
        #[arg(long, default_value_t = memory::WINDOW, value_parser = clap::value_parser!(u16).range(1..))]
        batch: u16,
    },
    /// The time to receive a packet under thin and under fat LTO.
    Lto {
        /// A build of this program with thin LTO.
        #[arg(long)]
        thin: PathBuf,
    },
    /// The time to receive and to send a packet, in batches of 1 to 157 packets.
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
    /// The same for TCPLS, beside rustls over TCP.
    Tcpls,
    /// The same for QUIC inside PSP, beside ordinary VReverso.
    Psp,
    /// The time to seal and to open a PSP packet, and a receiver's memory.
    PspCodec,
    /// The client's CPU time at 1 Gbit/s, with and without batched socket calls.
    Gigabit,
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
    /// `ebbtide serve` with 1,000 and 10,000 connections, and then under churn.
    Soak {
        /// A release build of the tool.
        #[arg(long)]
        tool: PathBuf,
        /// How long the churn lasts. Memory takes four minutes to settle.
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(8..=1440))]
        minutes: u32,
    },
    /// What plugins cost in goodput over loopback.
    #[cfg(feature = "plugins")]
    Plugins {
        /// A build of this program without the feature `plugins`.
        #[arg(long)]
        without: PathBuf,
    },
    /// The time to attach a plugin, beside that of a handshake.
    #[cfg(feature = "plugins")]
    Attach,
    /// The size of a published plugin's proof and the time to check it, from 100 to 100,000 plugins.
    #[cfg(feature = "plugins")]
    Proofs,
    /// Downloads with and without forward erasure correction, on simulated in-flight links.
    #[cfg(feature = "plugins")]
    Fec {
        /// How many links to draw.
        #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
        links: u64,
    },
    /// One end of each run that a line of its input describes.
    #[command(hide = true)]
    Ends,
    /// One end of one run over loopback.
    #[command(hide = true)]
    End { job: String },
    /// One run of `heap`.
    #[command(hide = true)]
    Hold { stack: String },
    /// One run of `psp-codec`.
    #[command(hide = true)]
    Associate { cache: usize },
    /// One run of `lto`.
    #[command(hide = true)]
    Download { run: String },
}

fn main() -> Result<()> {
    let Arguments { command, plan } = Arguments::parse();
    targets::print(&command.run(&plan)?);
    Ok(())
}

impl Command {
    /// Returns the outcome of each target that the command bears on.
    fn run(self, plan: &Plan) -> Result<Vec<Outcome>> {
        match self {
            Self::All { thin } => return all(plan, thin),
            Self::Memory { batch } => return memory::compare(plan, batch.into()),
            Self::Page => return page::compare(plan),
            Self::Loopback { direction } => return loopback::goodput(plan, direction),
            Self::Tcpls => return loopback::tcpls(plan),
            Self::Psp => return loopback::psp(plan),
            Self::Requests => return loopback::requests(plan),
            Self::Scale => return loopback::scale(plan),
            Self::Handshakes => return connections::handshakes(plan),
            Self::Heap => return connections::heap(plan),
            Self::Lto { thin } => memory::lto(plan, &thin)?,
            Self::Batches => memory::batches(plan)?,
            Self::Reordering => memory::reordering(plan)?,
            Self::PspCodec => psp::times(plan).and_then(|()| psp::memory())?,
            Self::Gigabit => loopback::gigabit(plan)?,
            Self::Files {
                tool,
                max_udp_payload,
            } => files::compare(plan, &tool, max_udp_payload)?,
            Self::Soak { tool, minutes } => soak::run(plan, &tool, minutes)?,
            #[cfg(feature = "plugins")]
            Self::Plugins { without } => measures::plugins::goodput(plan, &without)?,
            #[cfg(feature = "plugins")]
            Self::Attach => measures::plugins::attach(plan)?,
            #[cfg(feature = "plugins")]
            Self::Proofs => measures::proofs::growth(plan)?,
            #[cfg(feature = "plugins")]
            Self::Fec { links } => measures::plugins::in_flight::compare(plan, links)?,
            Self::Ends => ends()?,
            Self::End { job } => from_str::<Job>(&job)?.run()?,
            Self::Hold { stack } => tell_parent(&connections::hold(from_str(&stack)?)?)?,
            Self::Associate { cache } => tell_parent(&psp::associate(cache)?)?,
            Self::Download { run } => tell_parent(&from_str::<memory::Run>(&run)?.cost()?)?,
        }
        Ok(Vec::new())
    }
}

/// Each has a thread, in which it can linger while the next begins.
fn ends() -> Result<()> {
    for line in std::io::stdin().lines() {
        let job: Job = from_str(&line?)?;
        std::thread::spawn(|| {
            if let Err(error) = job.run() {
                eprintln!("{error:?}");
                std::process::exit(1);
            }
        });
    }
    Ok(())
}

fn all(plan: &Plan, thin: Option<PathBuf>) -> Result<Vec<Outcome>> {
    let batch = memory::WINDOW;
    let [download, upload] =
        [Direction::Download, Direction::Upload].map(|direction| Command::Loopback { direction });
    let commands = [Command::Memory { batch }]
        .into_iter()
        .chain(thin.map(|thin| Command::Lto { thin }))
        .chain([Command::Batches, Command::Reordering, download, upload])
        .chain([
            Command::Tcpls,
            Command::Psp,
            Command::PspCodec,
            Command::Gigabit,
            Command::Page,
            Command::Requests,
        ])
        .chain([Command::Handshakes, Command::Heap, Command::Scale]);
    let (start, mut outcomes) = (Instant::now(), Vec::new());
    for command in commands {
        outcomes.extend(command.run(plan)?);
        eprintln!("({} s so far)\n", start.elapsed().as_secs());
    }
    Ok(outcomes)
}
