//! One stream between two ends on one thread: what a packet costs without the kernel.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Plan, cipher};
use crate::cores::pair::{Cost, Pair, UDP_PAYLOAD};
use crate::process::{Cpu, Process};
use crate::stack::Stack::{self, *};
use crate::table::{Better, Table};
use crate::targets::{Outcome, Target};

const EVERY_STACK: &[Stack] = &[
    Reverso,
    V1,
    V1InPlace,
    ReversoAwsLc,
    ReversoRing,
    V1Ring,
    Quiche,
    Quiceh,
    Quinn,
    QuinnRing,
    BareAwsLc,
    BareRing,
];
const RECEIVE_TARGETS: &[Target] = &[
    Target::new(Reverso, 1.6, &[Quiche]),
    Target::new(Reverso, 2.0, &[Quiceh]),
    Target::new(Reverso, 1.0 / 1.5, &[BareAwsLc, BareRing]),
    Target::new(V1, 1.4, &[Quiche]),
];
const SEND_TARGETS: &[Target] = &[
    Target::new(Reverso, 1.6, &[Quiche]),
    Target::new(V1, 1.6, &[Quiche]),
];
/// The initial congestion window, and the Reverso paper's first experiment.
pub const WINDOW: u16 = 10;
/// Enough to find the packet size, open the congestion window and go once round the buffers.
const WARM_UP_PACKETS: u64 = 4000;

/// One download.
#[derive(Serialize, Deserialize)]
pub struct Run {
    stack: Stack,
    bytes: u64,
    flight: usize,
    reordering: f64,
}

impl Run {
    fn new(stack: Stack, bytes: u64, flight: usize) -> Self {
        Self {
            stack,
            bytes,
            flight,
            reordering: 0.0,
        }
    }

    pub fn cost(&self) -> Result<Cost> {
        let (packets, flight) = (self.bytes / UDP_PAYLOAD as u64, self.flight);
        match self.stack {
            BareAwsLc => cipher::with_aws_lc(packets, flight),
            BareRing => cipher::with_ring(packets, flight),
            stack => {
                let mut pair = Pair::new(stack)?;
                pair.handshake()?;
                pair.download(WARM_UP_PACKETS, flight, 0.0)?;
                pair.download(packets, flight, self.reordering)
            }
        }
    }
}

pub fn compare(plan: &Plan, flight: usize) -> Result<Vec<Outcome>> {
    let mut table = Table::measure(plan.stacks(EVERY_STACK)?, plan.rounds, |stack| {
        Run::new(stack, plan.bytes(24), flight).cost()
    })?;
    let title = format!("In memory, batches of {flight}, ns per packet");
    table
        .compare("Receive", 0, Better::Less, receive)
        .median("Making ACKs", 0, |cost| per_packet(cost, cost.acknowledge))
        .median("% copied", 1, percent_copied)
        .compare("Send and handle ACKs", 0, Better::Less, send)
        .median("Mean batch", 1, mean_batch)
        .print(&title);
    let chart = "Receiving a 1350-byte packet in memory, ns (less is better)";
    plan.draw_bars("receive", chart, table.medians(receive))?;
    let chart = "Sending a 1350-byte packet and handling its ACK, ns (less is better)";
    plan.draw_bars("send", chart, table.medians(send))?;

    let mut outcomes = table.judge("Receive in memory", RECEIVE_TARGETS, Better::Less, receive);
    outcomes.extend(table.judge("Send in memory", SEND_TARGETS, Better::Less, send));
    Ok(outcomes)
}

/// This build, which has fat LTO, beside one with thin LTO. Each run is a process of its own.
pub fn lto(plan: &Plan, thin: &Path) -> Result<()> {
    let programs = [thin.into(), std::env::current_exe()?];
    let stacks = plan.stacks(&[Reverso, V1, Quiche, Quiceh, Quinn])?;
    let mut table = Table::measure(stacks, plan.rounds, |stack| {
        let run = Run::new(stack, plan.bytes(12), WINDOW.into());
        let time = |program| -> Result<f64> {
            let mut process = Process::of_build(program, Cpu::Client, "download", &run)?;
            Ok(receive(&process.read()?))
        };
        Ok((time(&programs[0])?, time(&programs[1])?))
    })?;
    table
        .compare("Thin LTO", 0, Better::Less, |times| times.0)
        .compare("Fat LTO", 0, Better::Less, |times| times.1)
        .quotient("Thin ÷ fat", |times| times.0 / times.1)
        .print(&format!(
            "Receive in batches of {WINDOW}, ns per packet, by build"
        ));
    Ok(())
}

/// From one packet at a time to the 157 that fill Linux's default socket buffer.
pub fn batches(plan: &Plan) -> Result<()> {
    const FLIGHTS: [usize; 7] = [1, 2, 5, 10, 20, 48, 157];
    let stacks = plan.stacks(&[Reverso, V1, Quiche, Quiceh, Quinn, BareAwsLc])?;
    let mut table = Table::measure(stacks, plan.rounds, |stack| {
        let costs = FLIGHTS.map(|flight| Run::new(stack, plan.bytes(6), flight).cost());
        costs.into_iter().collect::<Result<Vec<_>>>()
    })?;
    let steps = FLIGHTS.map(|flight| flight.to_string());
    for (name, title, value) in [
        ("receive-batches", "Receive", receive as fn(&Cost) -> f64),
        ("send-batches", "Send and handle ACKs", send),
    ] {
        for (index, heading) in steps.iter().enumerate() {
            table.median(heading, 0, |costs| value(&costs[index]));
        }
        let largest = |costs: &Vec<Cost>| costs.last().map(mean_batch);
        table.median("Mean of the largest batch", 0, largest);
        table.print(&format!("{title}, ns per packet, by batch size"));

        let title = format!("{title}, ns per packet (less is better)");
        let rows = table.series(steps.len(), |costs, index| value(&costs[index]));
        plan.draw_lines(name, &title, ("Packets in a batch", &steps), rows)?;
    }
    Ok(())
}

pub fn reordering(plan: &Plan) -> Result<()> {
    const PERCENTAGES: [u8; 6] = [0, 2, 4, 6, 8, 10];
    const FLIGHT: usize = 48;
    let stacks = plan.stacks(&[Reverso, V1, ReversoAwsLc, ReversoRing])?;
    // The reordering is seeded and nothing is timed, so one round says all.
    let mut table = Table::measure(stacks, 1, |stack| {
        let uncopied = PERCENTAGES.map(|percent| {
            let mut run = Run::new(stack, plan.bytes(24), FLIGHT);
            run.reordering = f64::from(percent) / 100.0;
            Ok(100.0 - percent_copied(&run.cost()?).context("copies are not counted")?)
        });
        uncopied.into_iter().collect::<Result<Vec<_>>>()
    })?;
    let steps = PERCENTAGES.map(|percent| format!("{percent}%"));
    for (index, heading) in steps.iter().enumerate() {
        table.median(heading, 1, |uncopied| uncopied[index]);
    }
    let title = "Percentage of bytes never copied";
    table.print(&format!("{title}, by share of packets reordered"));
    let rows = table.series(steps.len(), |uncopied, index| uncopied[index]);
    plan.draw_lines("reordering", title, ("Packets reordered", &steps), rows)
}

fn mean_batch(cost: &Cost) -> f64 {
    cost.packets / f64::from(cost.flights)
}

fn per_packet(cost: &Cost, time: Duration) -> f64 {
    time.as_nanos() as f64 / cost.packets
}

fn receive(cost: &Cost) -> f64 {
    per_packet(cost, cost.receive)
}

fn send(cost: &Cost) -> f64 {
    per_packet(cost, cost.send + cost.handle_acks)
}

fn percent_copied(cost: &Cost) -> Option<f64> {
    cost.share_copied.map(|share| 100.0 * share)
}
