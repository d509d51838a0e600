//! A TLS client's second flight, cut anywhere, which a TCPLS server cuts again at its messages.

#![no_main]

use ebbtide_fuzz::{Input, MIB, noise, plant, script, steps, within};
use ebbtide_proto::fuzzing;

const HANDSHAKE: u8 = 22;
const FULL: usize = 1 << 14;

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| within(8 * MIB, || run(data)));

/// Some steps add to the flight, and others cut a record from it.
fn run(script: &[u8]) {
    let (mut flight, mut plaintexts, mut forged) = (Vec::new(), Vec::new(), None);
    let mut rng = fastrand::Rng::with_seed(1);
    for mut step in steps(script).take(24) {
        match step.below(16) {
            0..5 => {
                let (len, start) = (length(&mut step, 0xffff), flight.len() + 4);
                flight.extend((11 << 24 | len as u32).to_be_bytes());
                flight.resize(start + len, 0);
                rng.fill(&mut flight[start..]);
            }
            5..13 => {
                let len = length(&mut step, FULL).min(flight.len()).min(FULL + 1);
                let mut plaintext = Vec::from_iter(flight.drain(..len).chain([HANDSHAKE]));
                plaintext.resize(plaintext.len() + step.pick(&[0, 0, 1, 200]), 0);
                plaintexts.push(plaintext);
            }
            13 => flight.extend(step.rest()),
            14 => plaintexts.push(step.rest().to_vec()),
            _ => forged = Some(plaintexts.len()),
        }
    }
    plaintexts.extend((flight.chunks(FULL)).map(|part| [part, &[HANDSHAKE]].concat()));
    fuzzing::recut(&plaintexts, forged);
}

/// Short, or any, or from a little below `limit` to just above.
fn length(input: &mut Input<'_>, limit: usize) -> usize {
    match input.below(4) {
        0 | 1 => input.byte().into(),
        2 => input.word() % limit,
        _ => limit + 1 - input.below(8),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    // The longest certificate, a signature and a Finished, with an alert among them.
    let flight: [&[u8]; 5] = [
        &[0, 3, 1],
        &[0, 2, 0, 40],
        &[0, 0, 32],
        &[5, 3, 1],
        &[14, 1, 0, 21],
    ];
    let too_long = [script(&[&[0, 3, 0]]), script(&[&[0, 3, 1], &[5, 3, 0]])];
    [noise(0..20, 3, &[]), vec![script(&flight)], too_long.into()].concat()
}
