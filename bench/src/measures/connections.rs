//! What a connection costs a server: time to set it up, and memory to keep it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Plan;
use crate::cores::pair::Pair;
use crate::process::{Cpu, Process};
use crate::stack::Stack::{self, *};
use crate::table::{Better, Table};
use crate::targets::{Outcome, Target};

const STACKS: &[Stack] = &[Reverso, V1, Quiche, Quinn, QuinnRing];
const HANDSHAKE_TARGETS: &[Target] = &[Target::new(Reverso, 1.0, &[Quiche, Quinn, QuinnRing])];
const HEAP_TARGETS: &[Target] = &[Target::new(Reverso, 2.0, &[Quiche])];
const HANDSHAKES: u32 = 100;
/// More than rustls's session cache holds, so that it has stopped growing.
const WARM_UP_CONNECTIONS: u32 = 300;
const IDLE_CONNECTIONS: u32 = 1000;

pub fn handshakes(plan: &Plan) -> Result<Vec<Outcome>> {
    let mut table = Table::measure(plan.stacks(STACKS)?, plan.rounds, |stack| {
        let (mut pair, mut spent) = (Pair::new(stack)?, Duration::ZERO);
        for index in 0..=HANDSHAKES {
            let handshake = pair.handshake()?;
            let start = Instant::now();
            pair.server.forget();
            // The first warms the caches.
            if index > 0 {
                spent += handshake + start.elapsed();
            }
            pair.client.forget();
        }
        Ok(f64::from(HANDSHAKES) / spent.as_secs_f64())
    })?;
    let (title, rate) = ("Handshakes per server CPU-second", |rate: &f64| *rate);
    (table.compare("Handshakes", 0, Better::More, rate)).print(title);
    plan.draw_bars("handshakes", title, table.medians(rate))?;
    Ok(table.judge("Handshakes", HANDSHAKE_TARGETS, Better::More, rate))
}

pub fn heap(plan: &Plan) -> Result<Vec<Outcome>> {
    // A process each, so that none grows into memory that another has freed. It counts bytes,
    // so one round says all.
    let mut table = Table::measure(plan.stacks(STACKS)?, 1, |stack| {
        Process::of_our_own(Cpu::Server, "hold", &stack)?.read()
    })?;
    let title = "Resident heap per idle server connection, kB";
    let kilobytes = |bytes: &f64| bytes / 1e3;
    (table.compare("kB", 1, Better::Less, kilobytes)).print(title);
    plan.draw_bars("heap", title, table.medians(kilobytes))?;
    Ok(table.judge("Idle heap", HEAP_TARGETS, Better::Less, kilobytes))
}

/// The bytes by which this process grows for each server connection that it keeps. Unlike a
/// counting allocator, this sees what C libraries allocate.
pub fn hold(stack: Stack) -> Result<f64> {
    let mut pair = Pair::new(stack)?;
    let mut grow = |count| {
        for _ in 0..count {
            pair.handshake()?;
            pair.server.set_aside();
            pair.client.forget();
        }
        anonymous_bytes()
    };
    let before = grow(WARM_UP_CONNECTIONS)?;
    Ok((grow(IDLE_CONNECTIONS)? - before) / f64::from(IDLE_CONNECTIONS))
}

pub(super) fn anonymous_bytes() -> Result<f64> {
    let totals = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let kibibytes = (totals.lines())
        .find_map(|line| line.strip_prefix("Anonymous:")?.strip_suffix("kB"))
        .context("the kernel reports no anonymous memory")?;
    Ok(kibibytes.trim().parse::<f64>()? * 1024.0)
}
