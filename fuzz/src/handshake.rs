//! A peer that says anything before the handshake is over.

use ebbtide_proto::{Side, Version};
use ebbtide_sim::Admission;

use crate::application::Application;
use crate::connection::configure;
use crate::ledger::Ledger;
use crate::peer::frame::Frame;
use crate::peer::{BarePeer, Kind, Rig, VERSIONS};
use crate::speaker::{self, Speaker};
use crate::{Input, noise, script, steps};

/// What is shared by both kinds of run.
struct Fuzzer {
    speaker: Speaker,
    ledger: Ledger,
    application: Application,
}

pub fn run(script: &[u8]) {
    let mut steps = steps(script).take(60);
    let setup = &mut steps.next().unwrap_or(Input(&[]));
    let (version, target) = (
        setup.pick(&VERSIONS),
        setup.pick(&[Side::Server, Side::Client]),
    );
    let mode = setup.below(16);
    let mut rig = Rig::new(version, target).with(|config| configure(config, setup));
    rig.host().record_all_events = true;
    let streams = (0..2).map(|earlier| rig.peer_stream(ebbtide_proto::Dir::Bi, earlier));
    let mut fuzzer = Fuzzer {
        speaker: Speaker::new(streams.collect()),
        ledger: Ledger::default(),
        application: Application::default(),
    };
    if mode < 13 {
        fuzzer.speak_tls(&mut BarePeer::new(&mut rig), steps);
    } else {
        if mode == 13 {
            rig.sim.server.admission = Admission::Validate;
        }
        let is_early = mode > 13 && target == Side::Server;
        let kind = if is_early {
            Kind::ZeroRtt
        } else {
            Kind::Initial
        };
        rig = rig.real(kind);
        steps.for_each(|mut step| fuzzer.interfere(&mut rig, kind, &mut step));
    }
    fuzzer.wait(&mut rig, 300);
    if let Some(target) = rig.end(target) {
        fuzzer.application.finish(target.streams(), &fuzzer.ledger);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = noise(0..30, 12, &[]);
    for setup in (0..6).flat_map(|n| [0, 13, 14].map(|mode| [n % 3, n / 3, mode])) {
        let flights: [&[u8]; 5] = [&[0], &[3, 0, 200], &[0], &[0], &[9, 2, 0]];
        let changes: [&[u8]; 4] = [
            &[5, 1, 0, 9],
            &[6, 0, 0, 1],
            &[15, 0],
            &[14, 0, 4, 1, 2, 3, 4],
        ];
        seeds.extend(changes.map(|change| script(&[&[&setup, change][..], &flights].concat())));
    }
    seeds
}

impl Fuzzer {
    /// Plays the whole of the peer's handshake.
    fn speak_tls<'a>(&mut self, peer: &mut BarePeer<'_>, steps: impl Iterator<Item = Input<'a>>) {
        let (mut has_begun, mut is_altered, mut has_fragments) = (false, false, false);
        for mut input in steps {
            let (input, version) = (&mut input, peer.rig.version);
            let how = input.below(16);
            if how < 5 {
                peer.think();
                has_begun = true;
            }
            let level = peer.flights.iter().position(|flight| !flight.is_empty());
            match (how, level) {
                (0 | 1, _) => peer.speak(),
                (2, Some(level)) => {
                    let (flight, true_flight) =
                        (peer.flights[level].clone(), &mut peer.flights[level]);
                    input.damage(true_flight);
                    let differs = true_flight.iter().zip(&flight).any(|(a, b)| a != b);
                    is_altered |= differs && level < 2 && !has_fragments;
                    peer.speak();
                }
                (3 | 4, Some(level @ ..2)) => {
                    let start = input.word() % peer.flights[level].len();
                    let part = peer.flights[level][start..].iter().take(1 + input.word());
                    let part = Vec::from_iter(part.copied());
                    let frame = Frame::crypto(peer.sent[level] + start as u64, &part);
                    (peer.rig).send_in([Kind::Initial, Kind::Handshake][level], &[frame]);
                    has_fragments = true;
                }
                (5, _) => peer.parameters.set_number(parameter(input), input.number()),
                (6, _) => peer.parameters.set(parameter(input), input.rest()),
                (7, _) if input.flag() => peer.parameters.remove(parameter(input)),
                (7, _) => {
                    let numbers = input.rest().iter().map(|n| VERSIONS[usize::from(n % 3)]);
                    (peer.parameters).set_versions(&Vec::from_iter(numbers.map(Version::number)));
                }
                (14, _) if peer.rig.target == Side::Client && !has_begun => {
                    let retry = (peer.rig.session).retry(version, b"a server", input.rest());
                    peer.rig.inject(retry);
                    self.wait(peer.rig, 1);
                }
                (15, _) if peer.rig.target == Side::Client => {
                    let versions = [input.pick(&VERSIONS).number(), input.word() as u32];
                    (peer.rig).inject(peer.rig.session.version_negotiation(&versions));
                }
                _ => {
                    let is_open = is_established(peer.rig);
                    let kind = match input.below(3) {
                        2 if is_open => Kind::OneRtt,
                        1.. if peer.has_handshake_keys() => Kind::Handshake,
                        _ => Kind::Initial,
                    };
                    self.interfere(peer.rig, kind, input);
                }
            }
            let is_fooled = is_altered && is_established(peer.rig);
            assert!(!is_fooled, "a handshake completed though it was altered");
        }
    }

    /// Sends a packet of `kind` with any frames, or lets the target go on.
    fn interfere(&mut self, rig: &mut Rig, kind: Kind, input: &mut Input<'_>) {
        let (how, may_carry_data) = (
            input.below(16),
            matches!(kind, Kind::ZeroRtt | Kind::OneRtt),
        );
        let frames = match (how, rig.end(rig.target)) {
            (0..3, _) => vec![self.speaker.data(input)],
            (3..10, _) => vec![self.speaker.any(input), self.speaker.any(input)],
            (10..12, Some(end)) => {
                return self.application.read(input, end.streams(), &self.ledger);
            }
            (12, _) => return rig.inject(input.rest().to_vec()),
            _ => return self.wait(rig, input.pick(&[1, 5, 30, 400, 4000])),
        };
        if may_carry_data {
            (self.ledger).note(frames.iter().filter_map(speaker::piece).collect());
        }
        let mut packet = rig.packet(kind, &frames);
        match how {
            7 => packet.token = input.bytes().to_vec(),
            8 => packet.version = input.pick(&VERSIONS),
            _ => {}
        }
        let mut datagram = rig.seal(&packet);
        match how {
            6 => datagram.extend(datagram.clone()),
            9 => input.damage(&mut datagram),
            _ => {}
        }
        rig.inject(datagram);
        self.wait(rig, 1);
    }

    fn wait(&mut self, rig: &mut Rig, milliseconds: u64) {
        rig.wait(milliseconds);
        for (_, event) in rig.host().events.drain(..) {
            self.application.on_event(&event);
        }
    }
}

fn is_established(rig: &mut Rig) -> bool {
    let has_keys =
        |end: &mut ebbtide_proto::Connection| !end.is_handshaking() && end.close_reason().is_none();
    rig.end(rig.target).is_some_and(has_keys)
}

/// The ID of a transport parameter.
fn parameter(input: &mut Input<'_>) -> u64 {
    match input.below(26) as u64 {
        id @ ..0x12 => id,
        ours @ ..0x17 => 0xebb7_1de0 + ours - 0x12,
        0x17 => 0x20,
        0x18 => 0x3e,
        _ => 0xff04_de1b,
    }
}
