//! Two processes over loopback, each on a core of its own.

use anyhow::Result;

use super::Plan;
use crate::ends::{Direction, Job, Report, UDP_PAYLOAD, Work};
use crate::process::{Cpu, Process};
use crate::stack::Setup;
use crate::stack::Stack::{self, *};
use crate::table::{Better, Table};
use crate::targets::{Outcome, Target};

const GIB: f64 = (1u64 << 30) as f64;
const EVERY_STACK: &[Stack] = &[
    Reverso,
    V1,
    V1InPlace,
    ReversoAwsLc,
    ReversoRing,
    Quiche,
    Quiceh,
    S2nQuic,
    Quinn,
    QuinnRing,
    RustlsTcp,
    RustlsTcpRing,
    RawUdp,
];
const QUIC_RIVALS: &[Stack] = &[Quiche, Quiceh, S2nQuic, Quinn, QuinnRing];
const QUINN: &[Stack] = &[Quinn, QuinnRing];
const GOODPUT_TARGETS: &[Target] = &[
    Target::new(Reverso, 1.5, QUIC_RIVALS),
    Target::new(Reverso, 1.0, &[RustlsTcp, RustlsTcpRing]),
    Target::new(V1, 1.35, QUIC_RIVALS),
];
const OVER_TCP: &[Stack] = &[
    Tcpls,
    TcplsAwsLc,
    TcplsNoFailover,
    TcplsTwo,
    RustlsTcp,
    RustlsTcpRing,
];
const TCPLS_TARGETS: &[Target] = &[
    Target::new(Tcpls, 1.0, &[RustlsTcp, RustlsTcpRing]),
    Target::new(Tcpls, 0.95, &[TcplsNoFailover]),
    Target::new(TcplsTwo, 0.9, &[Tcpls]),
];
const PSP_TARGETS: &[Target] = &[
    Target::new(Psp, 0.9, &[Reverso]),
    Target::new(PspClearHeader, 0.9, &[Reverso]),
    // PSP always uses aws-lc-rs, which is not the default on every processor.
    Target::new(Psp, 0.9, &[ReversoAwsLc]),
    Target::new(PspClearHeader, 0.9, &[ReversoAwsLc]),
];
const RATE_TARGETS: &[Target] = &[Target::new(Reverso, 1.3, QUINN)];
const LATENCY_TARGETS: &[Target] = &[Target::new(Reverso, 1.0, QUINN)];
const SCALE_TARGETS: &[Target] = &[Target::new(Reverso, 1.3, QUINN)];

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

pub fn goodput(plan: &Plan, direction: Direction) -> Result<Vec<Outcome>> {
    let mut stacks = plan.stacks(EVERY_STACK)?;
    if direction == Direction::Upload && plan.stacks.is_empty() {
        // They would say nothing that the download has not.
        stacks.retain(|stack| !stack.is_variant());
    }
    let name = match direction {
        Direction::Download => "download",
        Direction::Upload => "upload",
    };
    bulk(plan, stacks, direction, name, GOODPUT_TARGETS)
}

/// A download over TCPLS, beside rustls with each of its providers.
pub fn tcpls(plan: &Plan) -> Result<Vec<Outcome>> {
    bulk(
        plan,
        plan.stacks(OVER_TCP)?,
        Direction::Download,
        "tcpls",
        TCPLS_TARGETS,
    )
}

/// A download inside PSP, beside the same in ordinary VReverso.
pub fn psp(plan: &Plan) -> Result<Vec<Outcome>> {
    let stacks = plan.stacks(&[Reverso, ReversoAwsLc, Psp, PspClearHeader])?;
    bulk(plan, stacks, Direction::Download, "psp", PSP_TARGETS)
}

fn bulk(
    plan: &Plan,
    stacks: Vec<Stack>,
    direction: Direction,
    name: &str,
    targets: &'static [Target],
) -> Result<Vec<Outcome>> {
    let mut table = Table::measure(stacks, plan.rounds, |stack| {
        transfer(stack, direction, plan.bytes(128), 1, 1)
    })?;
    let title = format!("Loopback {name}, one core per end");
    table
        .compare("Gbit/s", 1, Better::More, Transfer::gigabits)
        .median("Sender CPU-s/GiB", 2, Transfer::sender_cpu)
        .median("Receiver CPU-s/GiB", 2, Transfer::receiver_cpu)
        .median("% copied", 1, Transfer::percent_copied)
        .print(&title);
    let title = format!("{title}, Gbit/s");
    plan.draw_bars(name, &title, table.medians(Transfer::gigabits))?;
    let measure = format!("Loopback {name}");
    Ok(table.judge(&measure, targets, Better::More, Transfer::gigabits))
}

/// The client's share of a core while it downloads at 1 Gbit/s.
pub fn gigabit(plan: &Plan) -> Result<()> {
    let bytes = plan.bytes(24);
    let stacks = plan.stacks(&[Reverso, V1, Quiche, Quiceh])?;
    let mut table = Table::measure(stacks, plan.rounds, |stack| {
        let client = |batches| -> Result<Report> {
            let setup = Setup::new(stack, UDP_PAYLOAD)?;
            Ok(run(setup, Work::Throttled { bytes, batches }, 1)?.1)
        };
        Ok([client(true)?, client(false)?])
    })?;
    // By the bytes and not by the clock, so that falling behind earns nothing.
    let gigabits = bytes as f64 * 8e-9;
    let percent = |client: &Report| 100.0 * client.cpu_seconds / gigabits;
    let slower = |[batched, single]: &[Report; 2]| gigabits / batched.seconds.max(single.seconds);
    let title = "The client's percentage of a core at 1 Gbit/s";
    table
        .compare("Batched calls", 1, Better::Less, |runs| percent(&runs[0]))
        .compare("A call a datagram", 1, Better::Less, |runs| {
            percent(&runs[1])
        })
        .median("Gbit/s reached", 2, slower)
        .print(title);
    let title = format!("{title} (less is better)");
    plan.draw_bars("gigabit", &title, table.medians(|runs| percent(&runs[0])))
}

/// A download over many streams of one connection, and then over many connections.
pub fn scale(plan: &Plan) -> Result<Vec<Outcome>> {
    let mut outcomes = Vec::new();
    for (name, connections, streams) in [("streams", 1, 1000), ("connections", 1000, 1)] {
        let stacks = plan.stacks(&[Reverso, Quinn, QuinnRing])?;
        let mut table = Table::measure(stacks, plan.rounds, |stack| {
            let bytes = plan.bytes(96);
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
        outcomes.extend(table.judge(&title, SCALE_TARGETS, Better::Less, cpu));
        let title = format!("{title}, CPU-s per GiB (less is better)");
        plan.draw_bars(name, &title, table.medians(cpu))?;
    }
    Ok(outcomes)
}

pub fn requests(plan: &Plan) -> Result<Vec<Outcome>> {
    const AT_ONCE: u32 = 100;
    const EACH: u32 = 200;
    const ONE_BY_ONE: u32 = 500;
    let stacks = plan.stacks(&[Reverso, V1, Quinn, QuinnRing])?;
    let mut table = Table::measure(stacks, plan.rounds, |stack| {
        let client = |at_once, each| -> Result<Report> {
            let setup = Setup::new(stack, UDP_PAYLOAD)?;
            Ok(run(setup, Work::Requests { at_once, each }, 1)?.1)
        };
        let thousands = f64::from(AT_ONCE * EACH) / client(AT_ONCE, EACH)?.seconds / 1e3;
        let microseconds = client(1, ONE_BY_ONE)?.latency.unwrap_or(f64::NAN) * 1e6;
        Ok((thousands, microseconds))
    })?;
    let (rate, latency) = (|run: &(f64, f64)| run.0, |run: &(f64, f64)| run.1);
    table
        .compare("100 at once, thousands/s", 0, Better::More, rate)
        .compare("One at a time, median µs", 1, Better::Less, latency)
        .print("100-byte requests, a stream each");
    let title = "100-byte requests, 100 at once, thousands a second";
    plan.draw_bars("requests", title, table.medians(rate))?;

    let mut outcomes = table.judge("Requests, 100 at once", RATE_TARGETS, Better::More, rate);
    outcomes.extend(table.judge("Request latency", LATENCY_TARGETS, Better::Less, latency));
    Ok(outcomes)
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
    let mut client = Process::of_our_own(Cpu::Client, "end", &job)?;
    let report = client.read()?;
    // Both end here, which spares waiting for their connections to drain.
    Ok((server.read()?, report))
}
