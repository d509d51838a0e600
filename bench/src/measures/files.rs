//! How much of the transport's speed the file tool keeps.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Plan;
use crate::payload::Payload;
use crate::process::{Cpu, Process, pinned};
use crate::summary::{Median, interleave};
use crate::targets::verdict;

const GOAL: f64 = 0.75;

#[derive(Deserialize)]
struct Listening {
    listen: Vec<String>,
    pin: String,
}

pub fn compare(plan: &Plan, tool: &Path, max_udp_payload: Option<u16>) -> Result<()> {
    let bytes = plan.bytes(1024);
    let (home, served) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut file = std::fs::File::create(served.path().join("file"))?;
    Payload::new(bytes).try_for_each(|chunk| file.write_all(&chunk))?;
    // Write-back would otherwise compete with the first rounds.
    file.sync_all()?;

    let command = |arguments: &[&str]| {
        let mut command = Command::new(tool);
        command
            .args(arguments)
            .args(["--cipher", "aes128", "-q"])
            .env("XDG_DATA_HOME", home.path());
        command.args(max_udp_payload.map(|size| format!("--max-udp-payload={size}")));
        command
    };
    let listen = |command: &mut Command| -> Result<(Process, String, String)> {
        let mut server = Process::start(
            Cpu::Server,
            command.args(["--listen", "127.0.0.1:0", "--json"]),
        )?;
        let Listening { mut listen, pin } = server.read()?;
        Ok((server, listen.pop().context("no address")?, pin))
    };
    let (_perf, perf_address, perf_pin) = listen(&mut command(&["perf", "--serve"]))?;
    let (_serve, serve_address, serve_pin) = listen(command(&["serve"]).arg(served.path()))?;

    let (url, size) = (format!("https://{serve_address}/file"), bytes.to_string());
    let clients = [
        ["perf", &perf_address, "--down", &size, "--pin", &perf_pin],
        ["get", &url, "-o", "-", "--pin", &serve_pin],
    ];
    // Both are timed from outside, start-up and handshake included.
    let goodputs = interleave(&clients, plan.rounds, |arguments| {
        let start = Instant::now();
        let status = pinned(Cpu::Client, || {
            command(arguments).stdout(Stdio::null()).status()
        })?;
        ensure!(status.success(), "`{}` failed", arguments[0]);
        Ok(bytes as f64 * 8e-9 / start.elapsed().as_secs_f64())
    })?;

    println!("| Command | Gbit/s | × perf |\n|---|--:|--:|");
    for (arguments, goodput) in clients.iter().zip(&goodputs) {
        let (median, ratio) = (
            Median::of(goodput.iter().copied()),
            Median::of_ratios(goodput, &goodputs[0]),
        );
        println!("| {} | {median} | {ratio} |", arguments[0]);
    }
    let ratio = Median::of_ratios(&goodputs[1], &goodputs[0]);
    println!("\nTarget for get, {GOAL} of perf: {}", verdict(ratio, GOAL));
    Ok(())
}
