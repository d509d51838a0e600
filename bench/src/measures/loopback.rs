//! Two processes over loopback, each on a core of its own.

use anyhow::Result;

use super::Plan;
use crate::ends::{Direction, Job, Report, UDP_PAYLOAD, Work};
use crate::process::{Cpu, Process};
use crate::stack::Setup;
use crate::stack::Stack::{self, *};
use crate::table::{Better, Table};

const GIB: f64 = (1u64 << 30) as f64;
const EVERY_STACK: &[Stack] = &[
    Reverso,
    V1,
    V1InPlace,
    ReversoRing,
    Quinn,
    QuinnRing,
    RustlsTcp,
    RawUdp,
];
const WITH_ANY_WORKLOAD: &[Stack] = &[Reverso, V1, Quinn];

struct Transfer {
    bytes: f64,
    sender: Report,
    receiver: Report,
}

impl Transfer {
    fn gigabits(&self) -> f64 {
        self.bytes * 8e-9 / self.receiver.seconds
    }

    fn sender_cpu(&self) -> f64 {
        self.sender.cpu_seconds * GIB / self.bytes
    }

    fn receiver_cpu(&self) -> f64 {
        self.receiver.cpu_seconds * GIB / self.bytes
    }

    fn percent_copied(&self) -> Option<f64> {
        Some(100.0 * self.receiver.bytes_copied? as f64 / self.bytes)
    }
}

pub fn goodput(plan: &Plan, direction: Direction) -> Result<()> {
    let mut table = Table::measure(plan.stacks(EVERY_STACK)?, plan.rounds, |stack| {
        transfer(stack, direction, plan.bytes(512), 1, 1)
    })?;
    let name = match direction {
        Direction::Download => "download",
        Direction::Upload => "upload",
    };
    let title = format!("Loopback {name}, one core per end");
    table
        .compare("Gbit/s", 1, Better::More, Transfer::gigabits)
        .median("Sender CPU-s/GiB", 2, Transfer::sender_cpu)
        .median("Receiver CPU-s/GiB", 2, Transfer::receiver_cpu)
        .median("% copied", 1, Transfer::percent_copied)
        .print(&title);
    let title = format!("{title}, Gbit/s");
    plan.draw(name, &title, &table.medians(Transfer::gigabits))
}

/// A download over many streams of one connection, and then over many connections.
pub fn scale(plan: &Plan) -> Result<()> {
    for (name, connections, streams) in [("streams", 1, 1000), ("connections", 1000, 1)] {
        let mut table = Table::measure(plan.stacks(WITH_ANY_WORKLOAD)?, plan.rounds, |stack| {
            let bytes = plan.bytes(256);
            transfer(stack, Direction::Download, bytes, connections, streams)
        })?;
        let title = format!("1,000 busy {name}");
        let cpu = |run: &Transfer| run.sender_cpu() + run.receiver_cpu();
        table
            .compare("CPU-s/GiB, both ends", 2, Better::Less, cpu)
            .median("Of that, the sender", 2, Transfer::sender_cpu)
            .median("Gbit/s", 1, Transfer::gigabits)
            .median("% copied", 1, Transfer::percent_copied)
            .print(&title);
        let title = format!("{title}, CPU-s per GiB (less is better)");
        plan.draw(name, &title, &table.medians(cpu))?;
    }
    Ok(())
}

pub fn requests(plan: &Plan) -> Result<()> {
    const AT_ONCE: u32 = 100;
    const EACH: u32 = 1000;
    const ONE_BY_ONE: u32 = 5000;
    let mut table = Table::measure(plan.stacks(WITH_ANY_WORKLOAD)?, plan.rounds, |stack| {
        let client = |at_once, each| -> Result<Report> {
            let setup = Setup::new(stack, UDP_PAYLOAD)?;
            Ok(run(setup, Work::Requests { at_once, each }, 1)?.1)
        };
        let thousands = f64::from(AT_ONCE * EACH) / client(AT_ONCE, EACH)?.seconds / 1e3;
        let microseconds = client(1, ONE_BY_ONE)?.latency.unwrap_or(f64::NAN) * 1e6;
        Ok((thousands, microseconds))
    })?;
    table
        .compare("100 at once, thousands/s", 0, Better::More, |run| run.0)
        .compare("One at a time, median µs", 1, Better::Less, |run| run.1)
        .print("100-byte requests, a stream each");
    let title = "100-byte requests, 100 at once, thousands a second";
    plan.draw("requests", title, &table.medians(|run| run.0))
}

fn transfer(
    stack: Stack,
    direction: Direction,
    total: u64,
    connections: u32,
    streams: u32,
) -> Result<Transfer> {
    let shares = u64::from(connections * streams);
    let bytes = total / shares;
    let mut setup = Setup::new(stack, UDP_PAYLOAD)?;
    setup.streams = streams;
    let (server, client) = run(setup, Work::Bulk { direction, bytes }, connections)?;
    let (sender, receiver) = match direction {
        Direction::Download => (server, client),
        Direction::Upload => (client, server),
    };
    Ok(Transfer {
        bytes: (bytes * shares) as f64,
        sender,
        receiver,
    })
}

/// Returns the server's report and the client's.
fn run(setup: Setup, work: Work, connections: u32) -> Result<(Report, Report)> {
    let mut job = Job {
        setup,
        work,
        connections,
        server: None,
    };
    let mut server = Process::of_our_own(Cpu::Server, "end", &job)?;
    job.server = Some(server.read()?);
    let client = Process::of_our_own(Cpu::Client, "end", &job)?.read()?;
    Ok((server.read()?, client))
}
