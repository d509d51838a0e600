//! One stream between two ends on one thread: what a packet costs without the kernel.

use std::time::Duration;

use anyhow::Result;

use super::{Plan, cipher};
use crate::cores::pair::{Cost, Pair, UDP_PAYLOAD};
use crate::stack::Stack::{self, *};
use crate::table::{Better, Table};

const EVERY_STACK: &[Stack] = &[
    Reverso,
    V1,
    V1InPlace,
    ReversoAwsLc,
    ReversoRing,
    V1Ring,
    Quinn,
    BareAwsLc,
    BareRing,
];
/// Enough to find the packet size, open the congestion window and fill the buffer pools.
const WARM_UP_PACKETS: u64 = 10_000;
const DEFAULT_MEBIBYTES: u32 = 48;

pub fn compare(plan: &Plan, flight: usize) -> Result<()> {
    let mut table = Table::measure(plan.stacks(EVERY_STACK)?, plan.rounds, |stack| {
        run(plan, stack, flight, 0.0)
    })?;
    let title = format!("In memory, batches of {flight}, ns per packet");
    table
        .compare("Receive", 0, Better::Less, receive)
        .median("Making ACKs", 0, |cost| per_packet(cost, cost.acknowledge))
        .median("% copied", 1, percent_copied)
        .compare("Send and handle ACKs", 0, Better::Less, send)
        .median("Mean batch", 1, |cost| {
            cost.packets / f64::from(cost.flights)
        })
        .print(&title);
    let chart = format!("{title}: receive (less is better)");
    plan.draw("receive", &chart, &table.medians(receive))?;
    let chart = format!("{title}: send and handle ACKs (less is better)");
    plan.draw("send", &chart, &table.medians(send))
}

/// From one packet at a time to the 157 that fill Linux's default socket buffer.
pub fn batches(plan: &Plan) -> Result<()> {
    const FLIGHTS: [usize; 6] = [1, 2, 5, 20, 48, 157];
    let stacks = plan.stacks(&[Reverso, V1, Quinn, BareAwsLc])?;
    let mut table = Table::measure(stacks, plan.rounds, |stack| {
        let costs = FLIGHTS.map(|flight| run(plan, stack, flight, 0.0));
        costs.into_iter().collect::<Result<Vec<_>>>()
    })?;
    for (title, value) in [
        ("Receive", receive as fn(&Cost) -> f64),
        ("Send and handle ACKs", send),
    ] {
        for (index, flight) in FLIGHTS.iter().enumerate() {
            table.median(&flight.to_string(), 0, |costs| value(&costs[index]));
        }
        let largest = |costs: &Vec<Cost>| {
            let cost = costs.last()?;
            Some(cost.packets / f64::from(cost.flights))
        };
        table.median("Mean of the largest batch", 0, largest);
        table.print(&format!("{title}, ns per packet, by batch size"));
    }
    Ok(())
}

pub fn reordering(plan: &Plan) -> Result<()> {
    const PERCENTAGES: [u8; 5] = [0, 1, 2, 5, 10];
    const FLIGHT: usize = 48;
    // The reordering is seeded and nothing is timed, so one round says all.
    let mut table = Table::measure(plan.stacks(&[Reverso, V1])?, 1, |stack| {
        let costs = PERCENTAGES.map(|percent| run(plan, stack, FLIGHT, f64::from(percent) / 100.0));
        costs.into_iter().collect::<Result<Vec<_>>>()
    })?;
    for (index, percent) in PERCENTAGES.iter().enumerate() {
        table.median(&format!("{percent}%"), 1, |costs| {
            percent_copied(&costs[index]).map(|copied| 100.0 - copied)
        });
    }
    table.print("Percentage of bytes never copied, by share of packets reordered");
    Ok(())
}

fn run(plan: &Plan, stack: Stack, flight: usize, reordering: f64) -> Result<Cost> {
    let packets = plan.bytes(DEFAULT_MEBIBYTES) / UDP_PAYLOAD as u64;
    match stack {
        BareAwsLc => cipher::with_aws_lc(packets, flight),
        BareRing => cipher::with_ring(packets, flight),
        _ => {
            let mut pair = Pair::new(stack)?;
            pair.handshake()?;
            pair.download(WARM_UP_PACKETS, flight, 0.0)?;
            pair.download(packets, flight, reordering)
        }
    }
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
