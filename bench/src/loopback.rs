//! One stream over loopback, with every stack in turn.

use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::Plan;
use crate::process::{Core, Process};
use crate::stacks::{Direction, Invitation, Report, Stack};
use crate::summary::{Median, interleave};

const GIB: f64 = (1u64 << 30) as f64;

struct Run {
    gigabits: f64,
    sender_cpu: f64,
    receiver_cpu: f64,
    copied: Option<f64>,
}

pub fn compare(plan: Plan, direction: Direction, mut stacks: Vec<Stack>) -> Result<()> {
    if stacks.is_empty() {
        stacks = Stack::value_variants().to_vec();
    }
    let runs = interleave(&stacks, plan.rounds, |stack| {
        run(*stack, direction, plan.mebibytes << 20)
    })?;
    let goodputs: Vec<Vec<f64>> = runs
        .iter()
        .map(|runs| runs.iter().map(|run| run.gigabits).collect())
        .collect();
    let median = |index: &usize| Median::of(goodputs[*index].iter().copied()).value;
    let rivals = (0..stacks.len()).filter(|index| stacks[*index].is_rival());
    let baseline = rivals
        .max_by(|a, b| median(a).total_cmp(&median(b)))
        .unwrap_or(0);

    println!(
        "| Stack | Gbit/s | × {} | Sender CPU-s/GiB | Receiver CPU-s/GiB | Copied |",
        name(stacks[baseline])
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for ((stack, runs), goodput) in stacks.iter().zip(&runs).zip(&goodputs) {
        let copied: Option<Vec<_>> = runs.iter().map(|run| run.copied).collect();
        println!(
            "| {} | {} | {} | {:.2} | {:.2} | {} |",
            name(*stack),
            Median::of(goodput.iter().copied()),
            Median::of_ratios(goodput, &goodputs[baseline]),
            Median::of(runs.iter().map(|run| run.sender_cpu)).value,
            Median::of(runs.iter().map(|run| run.receiver_cpu)).value,
            copied.map_or(String::new(), |shares| format!(
                "{:.1}%",
                100.0 * Median::of(shares).value
            )),
        );
    }
    Ok(())
}

fn run(stack: Stack, direction: Direction, bytes: u64) -> Result<Run> {
    let end = |role: &str| -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "end",
            role,
            &name(stack),
            &name(direction),
            &bytes.to_string(),
        ]);
        Ok(command)
    };
    let mut server = Process::start(Core::Server, &mut end("server")?)?;
    let invitation = serde_json::to_string(&server.read::<Invitation>()?)?;
    let client: Report = Process::start(Core::Client, end("client")?.arg(invitation))?
        .read()
        .with_context(|| name(stack))?;
    let server: Report = server.read()?;
    let (sender, receiver) = if direction == Direction::Download {
        (server, client)
    } else {
        (client, server)
    };
    Ok(Run {
        gigabits: bytes as f64 * 8e-9 / receiver.seconds,
        sender_cpu: sender.cpu_seconds * GIB / bytes as f64,
        receiver_cpu: receiver.cpu_seconds * GIB / bytes as f64,
        copied: receiver
            .bytes_copied
            .map(|copied| copied as f64 / bytes as f64),
    })
}

fn name(value: impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map_or(String::new(), |value| value.get_name().into())
}
