//! The PSP codec on its own: the time for a packet, and the memory for many associations.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ebbtide::psp::{Device, MasterKeys, NextHeader, OVERHEAD, Receiver, Sender, Version};

use super::Plan;
use super::connections::anonymous_bytes;
use crate::payload::Payload;
use crate::process::{Cpu, Process};
use crate::summary::{Median, interleave};

/// The payloads of the report on PSP over QUIC.
const SIZES: [usize; 4] = [1200, 2400, 3600, 4800];
const ASSOCIATIONS: [u32; 4] = [1_000, 10_000, 100_000, 1_000_000];
const CACHES: [usize; 2] = [1024, 0];
/// Packets that are sealed and then opened together, and how often in a run.
const FLIGHT: usize = 10;
const FLIGHTS: usize = 200;
/// RFC 3692's, for experiments.
const ANY: NextHeader = NextHeader(253);

pub fn times(plan: &Plan) -> Result<()> {
    println!("### The PSP codec, ns per packet\n");
    println!("| Cipher | Payload | Seal | Seal, new key | Open, cached key | Open, no cache |");
    println!("|---|--:|--:|--:|--:|--:|");
    for (version, name) in [
        (Version::Aes128Gcm, "AES-128"),
        (Version::Aes256Gcm, "AES-256"),
    ] {
        for size in SIZES {
            let runs = interleave(&CACHES, plan.rounds, |&cache| time(version, size, cache))?;
            let cell = |step: usize, cache: usize| {
                format!("{:.0}", Median::of(runs[cache].iter().map(|run| run[step])))
            };
            let cells = [cell(0, 0), cell(0, 1), cell(1, 0), cell(1, 1)];
            println!("| {name} | {size} | {} |", cells.join(" | "));
        }
    }
    println!();
    Ok(())
}

/// The nanoseconds to seal and to open. With no cache, the sender too sets up a key for each packet.
fn time(version: Version, size: usize, cache: usize) -> Result<[f64; 2]> {
    let keys = Arc::new(MasterKeys::random().cache_size(cache));
    let mut sender = Sender::new(&*keys, keys.issue(version));
    let mut receiver = Receiver::new(keys.clone());
    let payload: Vec<u8> = Payload::new(size as u64).flatten().collect();
    let (mut buffer, mut nanos) = (vec![0; FLIGHT * (size + OVERHEAD)], [0; 2]);
    for _ in 0..FLIGHTS {
        let fresh = if cache == 0 { FLIGHT } else { 0 };
        let mut associations: Vec<_> = (0..fresh).map(|_| keys.issue(version)).collect();
        let start = Instant::now();
        for packet in buffer.chunks_mut(size + OVERHEAD) {
            if let Some(association) = associations.pop() {
                sender = Sender::new(&*keys, association);
            }
            sender.seal(start, ANY, &payload, packet)?;
        }
        let sealed = Instant::now();
        for packet in buffer.chunks_mut(size + OVERHEAD) {
            receiver.open(packet)?;
        }
        nanos[1] += sealed.elapsed().as_nanos();
        nanos[0] += (sealed - start).as_nanos();
    }
    ensure!(buffer[OVERHEAD / 2..].starts_with(&payload), "wrong bytes");
    Ok(nanos.map(|total| total as f64 / (FLIGHT * FLIGHTS) as f64))
}

pub fn memory() -> Result<()> {
    println!("### Resident heap of a PSP receiver, kB, by associations heard from\n");
    println!(
        "| Cached keys | {} |",
        ASSOCIATIONS.map(|count| count.to_string()).join(" | ")
    );
    println!("|--:|{}", "--:|".repeat(ASSOCIATIONS.len()));
    for cache in CACHES {
        let bytes: Vec<f64> = Process::of_our_own(Cpu::Server, "associate", &cache)?.read()?;
        let cells: Vec<_> = bytes
            .iter()
            .map(|bytes| format!("{:.0}", bytes / 1e3))
            .collect();
        println!("| {cache} | {} |", cells.join(" | "));
    }
    println!();
    Ok(())
}

/// How far this process has grown once a receiver has issued so many associations, and has opened
/// a packet under each. The first must still work by then.
pub fn associate(cache: usize) -> Result<Vec<f64>> {
    let (now, theirs) = (Instant::now(), MasterKeys::random().cache_size(0));
    let before = anonymous_bytes()?;
    let keys = Arc::new(MasterKeys::random().cache_size(cache));
    let mut receiver = Receiver::new(keys.clone());
    let (mut first, mut grown) = (None, Vec::new());
    for count in 1..=ASSOCIATIONS[ASSOCIATIONS.len() - 1] {
        let mut packet = [0; 64 + OVERHEAD];
        Sender::new(&theirs, keys.issue(Version::Aes128Gcm)).seal(
            now,
            ANY,
            &[7; 64],
            &mut packet,
        )?;
        first.get_or_insert(packet);
        receiver.open(&mut packet)?;
        if ASSOCIATIONS.contains(&count) {
            receiver.open(&mut first.context("no packet")?)?;
            grown.push(anonymous_bytes()? - before);
        }
    }
    Ok(grown)
}
