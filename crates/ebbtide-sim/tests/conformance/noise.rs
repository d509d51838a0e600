//! Seeded nonsense for live endpoints. Nothing may panic, no wrong byte may be delivered, and an
//! honest connection of the same endpoints must not notice.

use std::collections::BTreeMap;

use bytes::Bytes;
use ebbtide_proto::{ConnectionError, Dir, Side, StreamId, WhenFull};
use ebbtide_sim::Transfer;
use fastrand::Rng;

use crate::peer::frame::*;
use crate::peer::{BarePeer, Kind, Rig, every_target};

/// Connections of each kind, for each version and role.
const ROUNDS: u64 = 40;

struct Noise<'a> {
    rig: &'a mut Rig,
    rng: Rng,
    /// The first packet number under updated keys.
    key_update_at: u64,
    /// The end of the data sent so far on each stream.
    sent: BTreeMap<u64, u64>,
    /// How far the target's application has read each stream.
    read: BTreeMap<StreamId, u64>,
    writable: Vec<StreamId>,
    loans: Vec<(StreamId, u64, Bytes)>,
}

/// Plays `round` against the target again and again, each time beside an honest transfer.
fn beside_an_honest_connection(mut round: impl FnMut(&mut Noise<'_>)) {
    for (index, (version, target)) in (0..).zip(every_target()) {
        let mut rig = Rig::new(version, target).with(|config| config.max_udp_payload(1452));
        let honest = rig.sim.connect();
        for seed in index * ROUNDS..(index + 1) * ROUNDS {
            eprintln!("seed {seed}");
            let mut transfer = Transfer::new(honest, !target, &[20_000]);
            transfer.pump(&mut rig.sim);
            round(&mut Noise {
                rig: &mut rig,
                rng: Rng::with_seed(seed),
                key_update_at: 10 + seed % 100,
                sent: BTreeMap::new(),
                read: BTreeMap::new(),
                writable: Vec::new(),
                loans: Vec::new(),
            });
            rig.close();
            transfer.run(&mut rig.sim);
        }
        assert_eq!(rig.sim.end(honest, !target).stats().packets_lost, 0);
    }
}

fn bytes(rng: &mut Rng, max_len: usize) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(..=max_len)];
    rng.fill(&mut bytes);
    bytes
}

/// Mostly small, so that it often means something.
fn number(rng: &mut Rng) -> u64 {
    match rng.u8(..8) {
        0 => MAX_VARINT >> rng.u32(..62),
        1 => rng.u64(..5000),
        _ => rng.u64(..12),
    }
}

/// Changes, drops or inserts some bytes.
fn damage(rng: &mut Rng, data: &mut Vec<u8>) {
    // Most of the structure is near the start.
    let span = data.len().min([30, 200, usize::MAX][rng.usize(..3)]);
    let at = rng.usize(..span);
    match rng.u8(..4) {
        0 => data.truncate(at),
        1 => data.insert(at, rng.u8(..)),
        2 => data[at] ^= 1 << rng.u8(..8),
        _ => data[at] = !data[at],
    }
}

impl Noise<'_> {
    fn is_open(&mut self) -> bool {
        self.rig.target().close_reason().is_none()
    }

    /// True content, mostly what comes next on one of a few streams.
    fn data(&mut self) -> Frame {
        let rng = &mut self.rng;
        let dir = [Dir::Bi, Dir::Uni][usize::from(rng.u8(..8) > 0)];
        let id = self.rig.peer_stream(dir, u64::from(rng.u8(..8) == 0));
        let end = self.sent.entry(id).or_default();
        let start = match rng.u8(..12) {
            0 => *end + rng.u64(..1500),
            1 | 2 => {
                let mut read = self.read.iter();
                let mine = read.find(|(stream, _)| u64::from(**stream) == id);
                mine.map_or(0, |(_, read)| read.saturating_sub(rng.u64(..300)))
            }
            _ => *end,
        };
        let range = start..start + rng.u64(..3000);
        *end = range.end.max(*end);
        Frame::stream(id, range)
    }

    /// A frame that is allowed, or very likely so.
    fn plausible(&mut self) -> Frame {
        let (rng, rig) = (&mut self.rng, &*self.rig);
        let (any, other) = (number(rng), number(rng));
        let bidi = rig.peer_stream(Dir::Bi, rng.u64(..4));
        match rng.u8(..14) {
            0 => Frame::padding(rng.usize(1..300)),
            1 => Frame::new(STOP_SENDING, &[bidi, any]),
            2 => Frame::new(MAX_STREAM_DATA, &[bidi, any]),
            3 => Frame::new(RESET_STREAM, &[rig.peer_stream(Dir::Bi, 3), any, 9]),
            4 => Frame::new([MAX_DATA, DATA_BLOCKED][rng.usize(..2)], &[any]),
            5 => Frame::new(rng.u64(PATH_CHALLENGE..=PATH_RESPONSE), &[]).bytes(&[7; 8]),
            6 => Frame::datagram(&bytes(rng, 600)),
            7 => Frame::new(
                ACK_FREQUENCY,
                &[rng.u64(..99), any, rng.u64(1000..99_000), other],
            ),
            8 => Frame::new(RETIRE_CONNECTION_ID, &[rng.u64(1..3)]),
            9 => {
                let sequence = rng.u64(1..5);
                Frame::new_connection_id(sequence, rng.u64(..=sequence), &sequence.to_be_bytes())
            }
            10..=12 => {
                let mut numbers = rig.numbers(Kind::OneRtt);
                numbers.retain(|_| rng.u8(..4) > 0);
                if numbers.is_empty() {
                    return Frame::ping();
                }
                let mut ack = Frame::ack(&numbers);
                ack.numbers[1] = any;
                if rng.bool() {
                    ack.kind = ACK_ECN;
                    ack.numbers.extend([any, number(rng), other]);
                }
                ack
            }
            _ => self.data(),
        }
    }

    /// A frame of any type, well formed more often than not.
    fn arbitrary(&mut self) -> Frame {
        let rng = &mut self.rng;
        let [a, b, c] = [(); 3].map(|()| number(rng));
        match rng.u64(..0x21) {
            ACK | ACK_ECN => Frame::new(ACK, &[a, b, 0, c % (a + 1)]),
            RESET_STREAM => Frame::new(RESET_STREAM, &[a, b, c]),
            CRYPTO | PADDING | PING => Frame::crypto(a, &bytes(rng, 40)),
            0x08..=0x0b => Frame::stream(a, b..b + c % 50),
            0x0c..=0x0f => Frame::stream(a, b..b + c % 50).fin(),
            NEW_CONNECTION_ID => Frame::new_connection_id(a, b, &a.to_be_bytes()),
            kind @ (STOP_SENDING | MAX_STREAM_DATA | STREAM_DATA_BLOCKED) => {
                Frame::new(kind, &[a, b])
            }
            kind @ (MAX_DATA..=RETIRE_CONNECTION_ID) => Frame::new(kind, &[a]),
            kind @ (PATH_CHALLENGE | PATH_RESPONSE) => Frame::new(kind, &[]).bytes(&[7; 8]),
            NEW_TOKEN => Frame::new(NEW_TOKEN, &[]).data(&bytes(rng, 40)),
            TRANSPORT_CLOSE => Frame::new(TRANSPORT_CLOSE, &[a, b]).data(&bytes(rng, 40)),
            APPLICATION_CLOSE => Frame::new(APPLICATION_CLOSE, &[a]).data(&bytes(rng, 40)),
            kind => Frame::new(kind, &[]),
        }
    }

    /// Queues `frames` behind a header that may mislead, among damaged copies and garbage.
    fn queue(&mut self, frames: &[Frame]) {
        let (rng, rig) = (&mut self.rng, &mut *self.rig);
        rig.next_number += u64::from(rng.u8(..8) == 0);
        let mut packet = rig.packet(Kind::OneRtt, frames);
        packet.updated = packet.number >= self.key_update_at;
        match rng.u8(..16) {
            0 => packet.stream = number(rng),
            1 => packet.offset += number(rng),
            // With a short offset, only the payload can make up the sample.
            2 if packet.payload.len() >= 3 => packet.offset_len = rng.usize(1..4),
            _ => {}
        }
        let intact = rig.seal(&packet);
        let mut datagrams = vec![intact.clone(); rng.usize(1..4)];
        datagrams[1..].iter_mut().for_each(|copy| damage(rng, copy));
        datagrams.push([&intact[..rng.usize(..12)], &bytes(rng, 1400)].concat());
        datagrams.push(intact);
        rng.shuffle(&mut datagrams);
        datagrams.into_iter().for_each(|data| rig.inject(data));
    }

    /// Plays the target's application, and checks every byte that it gets.
    fn use_connection(&mut self) {
        let (rng, target) = (&mut self.rng, self.rig.target());
        match rng.u8(..24) {
            0 => target.rotate_connection_ids(),
            1 => _ = target.send_datagram(bytes(rng, 900).into(), WhenFull::DropOldest, None),
            2 => self.writable.extend(target.streams().open(Dir::Uni)),
            _ => {}
        }
        let streams = target.streams();
        while let Some(id) = streams.accept(Dir::Uni).or_else(|| streams.accept(Dir::Bi)) {
            self.read.insert(id, 0);
            self.writable.extend((id.dir() == Dir::Bi).then_some(id));
        }
        if let Some(&id) = rng.choice(&self.writable) {
            match rng.u8(..40) {
                0 => _ = streams.finish(id),
                1 => _ = streams.reset(id, 1u32.into()),
                2 => _ = streams.stop(id, 1u32.into()),
                _ => _ = streams.write(id, &bytes(rng, 2000)),
            }
        }
        for (&id, offset) in &mut self.read {
            let chunk = match rng.u8(..8) {
                0 => streams.read_contiguous(id, rng.usize(..6000)).ok(),
                1 => None,
                _ => streams.read_chunk(id, rng.usize(1..9000)).ok().flatten(),
            };
            if let Some(chunk) = chunk {
                self.loans.push((id, *offset, chunk.clone()));
                *offset += chunk.len() as u64;
            }
        }
    }

    /// Returns how many bytes were read.
    fn check_loans(&self) -> u64 {
        for (id, offset, loan) in &self.loans {
            let expected = content((*id).into(), *offset..offset + loan.len() as u64);
            assert!(*loan == expected, "stream {id} from {offset}");
        }
        self.read.values().sum()
    }
}

#[test]
fn damaged_datagrams_change_nothing() {
    let mut delivered = 0;
    beside_an_honest_connection(|noise| {
        noise.rig.connect_bare(|_| {});
        for _ in 0..30 {
            let data = noise.data();
            noise.queue(&[data]);
            noise.rig.wait(1);
            noise.use_connection();
        }
        assert_eq!(noise.rig.target().close_reason(), None);
        delivered += noise.check_loans();
    });
    assert!(delivered > 10_000 * 6 * ROUNDS, "{delivered}");
}

#[test]
fn authenticated_nonsense_at_worst_closes_its_own_connection() {
    let (mut delivered, mut reasons) = (0, BTreeMap::new());
    beside_an_honest_connection(|noise| {
        noise.rig.connect_bare(|_| {});
        for step in 0..80 {
            let mut frames = Vec::from_iter((0..noise.rng.u8(..4)).map(|_| noise.plausible()));
            frames.push(if step < 50 {
                noise.data()
            } else {
                noise.arbitrary()
            });
            if noise.rig.target == Side::Server && noise.rng.u8(..16) == 0 {
                noise.rig.peer_address.set_port(noise.rng.u16(4000..4006));
            }
            noise.queue(&frames);
            noise.rig.wait([1, 1, 1, 40][noise.rng.usize(..4)]);
            noise.use_connection();
            if !noise.is_open() {
                break;
            }
        }
        delivered += noise.check_loans();
        if let Some(ConnectionError::TransportError(error)) = noise.rig.target().close_reason() {
            *reasons.entry(u64::from(error.code())).or_insert(0) += 1;
        }
    });
    assert!(delivered > 10_000 * 6 * ROUNDS, "{delivered}");
    assert!(reasons.len() >= 5, "{reasons:?}");
}

#[test]
fn a_payload_of_random_bytes_at_worst_closes_its_own_connection() {
    beside_an_honest_connection(|noise| {
        noise.rig.connect_bare(|_| {});
        for _ in 0..20 {
            let frames = [noise.plausible(), noise.plausible(), noise.arbitrary()];
            let mut packet = noise.rig.packet(Kind::OneRtt, &frames);
            match noise.rng.u8(..4) {
                0 => packet.payload = bytes(&mut noise.rng, 100),
                _ => damage(&mut noise.rng, &mut packet.payload),
            }
            noise.rig.deliver(&packet);
            noise.use_connection();
        }
    });
}

#[test]
fn a_garbled_handshake_at_worst_fails() {
    beside_an_honest_connection(|noise| {
        for attempt in 0..4 {
            let stray = noise.arbitrary();
            let (rng, mut peer) = (&mut noise.rng, BarePeer::new(noise.rig));
            if attempt == 0 {
                let id = rng.u64(..0x12);
                peer.parameters.set_number(id, number(rng));
            }
            match rng.bool() {
                true => peer.think(),
                false => peer.prepare_finished(),
            }
            let flights = peer.flights.iter_mut().filter(|flight| !flight.is_empty());
            if let Some(flight) = rng.choice(Vec::from_iter(flights)).filter(|_| attempt > 1) {
                match rng.bool() {
                    true => damage(rng, flight),
                    false => flight.extend(bytes(rng, 20)),
                }
            }
            peer.speak();
            if attempt == 1 {
                let has_keys = peer.has_handshake_keys() && rng.bool();
                let kind = [Kind::Initial, Kind::Handshake][usize::from(has_keys)];
                peer.rig.send_in(kind, &[stray]);
            }
            peer.handshake();
            noise.rig.wait(400);
            noise.rig.close();
        }
    });
}
