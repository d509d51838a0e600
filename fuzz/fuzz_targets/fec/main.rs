//! The FEC plugin's encoder and decoder, with a link between them that loses, reorders and forges.
//!
//! What the decoder injects is taken for an authentic packet, so its sandbox stops no wrong byte.
//! Its files are compiled natively here, since libFuzzer sees no coverage inside WebAssembly.

#![no_main]

extern crate self as ebbtide_plugin_sdk;

mod buffer;
#[path = "../../../plugins/fec/src/decoder.rs"]
mod decoder;
#[path = "../../../plugins/fec/src/encoder.rs"]
mod encoder;
mod sdk;
#[path = "../../../plugins/fec/src/store.rs"]
mod store;
#[allow(dead_code)]
#[path = "../../../plugins/fec/src/wire.rs"]
mod wire;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ebbtide_fuzz::{Input, MIB, noise, plant, script, steps, within};

use self::decoder::Decoder;
use self::encoder::{Encoder, Settings};
use self::sdk::{Field, Name, gf_mul_add, inject, input, output, reserve_frame};
use self::store::{LANES, SLOTS};
use self::wire::{Repair, SYMBOL};

/// Several times round a lane, and still a short run.
const SOURCES: usize = 600;
/// The link loses its oldest packet beyond this.
const UNDER_WAY: usize = 400;
const FULL_ROOM: usize = Repair::LEN + SYMBOL;

#[derive(Clone)]
enum Packet {
    Source(Name),
    Repair(Vec<u8>),
}

struct Fuzzer {
    encoder: Encoder,
    decoder: Decoder,
    rng: fastrand::Rng,
    /// By path.
    next_numbers: Vec<u64>,
    /// Repair symbols that wait to be written.
    reserved: usize,
    link: VecDeque<Packet>,
    sent: BTreeMap<Name, Vec<u8>>,
    /// The packets that have arrived or been rebuilt.
    known: BTreeSet<Name>,
    /// By path, the highest number that the decoder has heard of.
    newest: BTreeMap<u64, u64>,
    /// A peer that forges a symbol decides what is rebuilt, as it could by sending that.
    is_honest: bool,
}

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| within(6 * MIB, || {
    let mut steps = steps(data);
    let mut fuzzer = Fuzzer::new(&mut steps.next().unwrap_or(Input(&[])));
    for mut step in steps.take(100) {
        fuzzer.step(&mut step);
    }
    while let Some(packet) = fuzzer.link.pop_front() {
        fuzzer.arrive(packet);
    }
}));

impl Fuzzer {
    fn new(input: &mut Input<'_>) -> Self {
        let (mut encoder, flags) = (Encoder::NEW, input.byte());
        // The ranges are the manifest's.
        encoder.settings = Settings {
            protects_all: flags & 3 != 3,
            is_xor: flags & 4 != 0,
            in_blocks: flags & 8 != 0,
            source: 1 + input.below(40) as u32,
            repair: 1 + input.below(16) as u32,
        };
        encoder.watch(true);
        let paths = input.pick(&[1, 1, 2, LANES, LANES + 2]);
        Self {
            encoder,
            decoder: Decoder::NEW,
            rng: fastrand::Rng::with_seed(1),
            next_numbers: vec![input.number() / 2; paths],
            reserved: 0,
            link: VecDeque::new(),
            sent: BTreeMap::new(),
            known: BTreeSet::new(),
            newest: BTreeMap::new(),
            is_honest: true,
        }
    }

    fn step(&mut self, input: &mut Input<'_>) {
        match input.byte() {
            0xf0.. => self.forge(input),
            how => match how % 8 {
                0..3 => self.send(input),
                3..6 => self.deliver(input),
                6 => self.pause(input),
                _ => self.write_repairs(FULL_ROOM.saturating_sub(input.word() % 2048)),
            },
        }
    }

    /// Packets on one path, whose repair symbols follow at once or wait for a later step.
    fn send(&mut self, input: &mut Input<'_>) {
        let (path, count) = (input.below(self.next_numbers.len()), 1 + input.below(64));
        let lengths = input.pick(&[0..=40, 0..=SYMBOL, 1100..=1100, SYMBOL - 3..=SYMBOL - 1]);
        let (gap, is_blocked) = (input.pick(&[0, 0, 0, 0, 1, 2, 9, 127]), input.rarely());
        for _ in 0..count.min(SOURCES - self.sent.len()) {
            let number = self.next_numbers[path] + self.rng.u64(..=gap);
            self.next_numbers[path] = number + 1;
            let mut frames = vec![0; self.rng.usize(lengths.clone())];
            // Zeros at the end must not be taken for a symbol's padding.
            let filled = frames.len().saturating_sub(self.rng.usize(..3));
            self.rng.fill(&mut frames[..filled]);
            let name = (path as u64, number);
            let ((), effects) = sdk::run(&frames, || self.encoder.on_sent(name.0, number, true));
            self.reserved += effects.reserved;
            self.sent.insert(name, frames);
            self.transmit(Packet::Source(name));
            if !is_blocked {
                self.write_repairs(FULL_ROOM);
            }
        }
    }

    /// The sender runs out of data, perhaps at the end of a stream, and its timer may expire.
    fn pause(&mut self, input: &mut Input<'_>) {
        let ((), effects) = sdk::run(&[], || {
            self.encoder.on_batch_sent();
            self.encoder.on_idle(!input.flag());
            if !input.flag() {
                self.encoder.flush();
            }
        });
        self.reserved += effects.reserved;
        self.write_repairs(FULL_ROOM);
    }

    fn write_repairs(&mut self, room: usize) {
        for _ in 0..std::mem::take(&mut self.reserved) {
            let ((), effects) = sdk::run(&[], || self.encoder.write_repair(room));
            assert!(effects.output.len() <= room);
            if !effects.output.is_empty() {
                self.transmit(Packet::Repair(effects.output));
            }
        }
    }

    fn transmit(&mut self, packet: Packet) {
        if self.link.len() == UNDER_WAY {
            self.link.pop_front();
        }
        self.link.push_back(packet);
    }

    /// A run of packets overtakes those before it. Some are lost, and some are held back.
    fn deliver(&mut self, input: &mut Input<'_>) {
        let (count, lost, late) = (1 + input.below(128), input.word(), input.word());
        let (start, is_repeated) = (input.number() as usize, input.rarely());
        let start = start % self.link.len().max(1);
        let run = Vec::from_iter(self.link.drain(start..self.link.len().min(start + count)));
        for (place, packet) in run.into_iter().enumerate() {
            let is_late = late >> (place % 23) & 1 == 1;
            if is_late || is_repeated {
                self.link.push_back(packet.clone());
            }
            if !is_late && lost >> (place % 19) & 1 == 0 {
                self.arrive(packet);
            }
        }
    }

    fn arrive(&mut self, packet: Packet) {
        let body = match packet {
            Packet::Source(name) => return self.on_source(name, &self.sent[&name].clone()),
            Packet::Repair(body) => body,
        };
        let header = body.first_chunk().and_then(Repair::read);
        let repair = header.expect("we wrote it");
        let covered = Vec::from_iter(repair.numbers().map(|number| (repair.path, number)));
        let missing =
            |known: &BTreeSet<Name>| covered.iter().filter(|n| !known.contains(*n)).count();
        let was_missing = missing(&self.known);
        self.hear((repair.path, repair.newest));
        assert!(self.on_repair(&body), "an honest REPAIR frame was refused");

        let is_recent = |(path, number): &Name| number + SLOTS as u64 > self.newest[path];
        let is_remembered = self.newest.len() <= LANES && covered.iter().all(is_recent);
        if self.is_honest && is_remembered && was_missing == 1 {
            assert_eq!(missing(&self.known), 0, "a lone loss was not made good");
        }
    }

    /// A packet of any name, or a REPAIR frame: an altered one, a plausible one, or any bytes.
    fn forge(&mut self, input: &mut Input<'_>) {
        self.is_honest = false;
        let (how, path) = (input.below(4), input.below(LANES + 2) as u64);
        let near = self.newest.get(&path).copied().unwrap_or(0);
        let newest = (near + input.number()).saturating_sub(12) % (1 << 62);
        let body = match how {
            0 => return self.on_source((path, newest), input.rest()),
            1 => {
                let repairs = self.link.iter().filter_map(|packet| match packet {
                    Packet::Repair(body) => Some(body),
                    Packet::Source(_) => None,
                });
                let mut body = input.recent(repairs).cloned().unwrap_or_default();
                input.damage(&mut body);
                body
            }
            2 => {
                let repair = Repair {
                    path,
                    newest,
                    mask: (input.word() as u64).rotate_left(input.byte().into()),
                    seed: input.byte().into(),
                };
                [&repair.write()[..], input.rest()].concat()
            }
            _ => input.rest().to_vec(),
        };
        self.on_repair(&body);
    }

    fn on_source(&mut self, name: Name, frames: &[u8]) {
        self.hear(name);
        self.known.insert(name);
        let ((), effects) = sdk::run(frames, || self.decoder.on_source(name.0, name.1));
        self.check(effects.injected);
    }

    /// Returns whether the frame was well formed.
    fn on_repair(&mut self, body: &[u8]) -> bool {
        let (outcome, effects) = sdk::run(body, || self.decoder.on_repair());
        self.check(effects.injected);
        outcome.is_some()
    }

    fn hear(&mut self, (path, number): Name) {
        let newest = self.newest.entry(path).or_default();
        *newest = number.max(*newest);
    }

    fn check(&mut self, injected: Vec<(Name, Vec<u8>)>) {
        for (name, frames) in injected {
            let is_right = self.sent.get(&name) == Some(&frames);
            assert!(is_right || !self.is_honest, "{name:?} was rebuilt wrongly");
            self.known.insert(name);
        }
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = noise(0..40, 5, &[]);
    // Each code and window loses two packets in a row, and then meets each kind of forgery.
    for flags in [0, 3, 4, 8, 12] {
        let honest: [&[u8]; 4] = [&[flags, 9, 3], &[0, 0, 30, 1], &[6], &[3, 20, 6]];
        let forgeries: [&[u8]; 4] = [
            b"\xf0\0\0\x0dframes",
            &[0xf0, 1, 0, 0, 0, 0, 21, 0, 1, 1],
            b"\xf0\x02\0\x14\x01\0\0\0\0\x02hi",
            &[&[0xf0, 3, 0, 0][..], &[1; 30]].concat(),
        ];
        seeds.extend([script(&honest), script(&[honest, forgeries].concat())]);
    }
    seeds
}
