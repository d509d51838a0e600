//! Seals the peer's packets, and lets them arrive in any order, twice, changed or never.

use std::collections::BTreeSet;
use std::mem;

use ebbtide_proto::{Ecn, Version, fuzzing};
use ebbtide_sim::Datagram;

use super::Fuzzer;
use super::setup::{PSP_NUMBER_AT, PspRoute};
use crate::peer::frame::*;
use crate::peer::{Kind, Packet};
use crate::{Input, psp, speaker};

/// Leaves room for headers in the largest datagram.
const MAX_PAYLOAD: usize = 65_000;

impl Fuzzer {
    /// Sends the pending frames.
    pub(super) fn send(&mut self, input: &mut Input<'_>) {
        let (frames, how) = (mem::take(&mut self.pending), input.below(32));
        let reversed = self.rig.version == Version::Reverso;
        let next = self.next_numbers.entry(self.path).or_default();
        let number = match how {
            16 => *next + input.word() as u64,
            17 => next.saturating_sub(input.number()),
            _ => *next,
        };
        *next = (number + 1).max(*next);
        let mut packet = Packet::new(self.rig.version, Kind::OneRtt, number, &frames);
        (packet.path, packet.updated) = (self.path, self.updated);
        packet.payload = speaker::payload(&frames, reversed, how % 2 == 0);
        let mut pieces = Vec::from_iter(frames.iter().filter_map(speaker::piece));
        match how {
            18 => packet.stream = self.speaker.stream(input),
            19 => packet.offset = packet.offset.wrapping_add(input.number()).wrapping_sub(12),
            20 => packet.offset = self.speaker.end(packet.stream),
            21 if packet.payload.len() >= 3 => packet.offset_len = 1 + input.below(3),
            22 if input.rarely() => packet.reserved = 1,
            23 => {
                input.damage(&mut packet.payload);
                pieces = match &self.extension {
                    Some(extension) => extension.read(&packet.payload).0,
                    None => fuzzing::pieces(&packet.payload, reversed),
                };
            }
            _ => {}
        }
        if packet.payload.len() > MAX_PAYLOAD {
            return;
        }
        if let 24..28 = how {
            self.forge(&packet, input);
        }
        if how == 24 {
            return;
        }
        let spans = self.ledger.note(pieces);
        if let Some(extension) = &self.extension {
            extension.note((self.path, number), &packet.payload);
        }
        self.rig.session.note_ids(!self.rig.target, &frames);
        // Of two packets with one number, nobody can tell which was acknowledged.
        let carried = self.carried.entry((self.path, number));
        carried.and_modify(Vec::clear).or_insert(spans);
        let datagram = self.seal(&packet);
        self.sealed.push(datagram.clone());
        if how < 28 {
            self.inject(datagram);
        }
    }

    /// Sends the same headers over other content, with a wrong tag.
    fn forge(&mut self, packet: &Packet, input: &mut Input<'_>) {
        let mut forgery = packet.clone();
        let middle = 20..forgery.payload.len().saturating_sub(20);
        (forgery.payload.get_mut(middle).unwrap_or_default()).fill(0);
        let mut datagram = self.seal(&forgery);
        *datagram.data.last_mut().expect("a tag") ^= 1;
        if input.flag() {
            let tag = datagram.data.split_off(datagram.data.len() - 1);
            input.damage(&mut datagram.data);
            datagram.data.extend(tag);
        }
        self.inject(datagram);
    }

    /// Packets of one size that continue one stream, which arrive as a batch. One may be odd.
    pub(super) fn burst(&mut self, input: &mut Input<'_>) {
        let (id, len) = (self.speaker.stream(input), speaker::length(input));
        let (count, odd_one) = (2 + input.below(24), input.below(32));
        let ordinary = [input.byte() % 2];
        for index in 1..=count {
            let mut id = id;
            if index == odd_one && input.rarely() {
                id = self.speaker.stream(input);
            }
            let frame = self.speaker.data_at(id, self.speaker.end(id), len);
            self.pending.push(frame);
            match index == odd_one {
                true => self.send(input),
                false => self.send(&mut Input(&ordinary)),
            }
        }
    }

    /// Earlier datagrams arrive late or again, perhaps from where the peer is now.
    pub(super) fn repeat(&mut self, input: &mut Input<'_>) {
        let start = self.sealed.len().saturating_sub(1 + input.below(64));
        let (count, has_moved) = (1 + input.below(8), input.rarely());
        for mut datagram in Vec::from_iter(self.sealed[start..].iter().take(count).cloned()) {
            if has_moved {
                (datagram.from, datagram.to) = (self.route.remote, self.route.local);
            }
            self.inject(datagram);
        }
    }

    /// Acknowledges the target's packets, but for some, with any delay and any ECN counts.
    pub(super) fn acknowledge(&mut self, input: &mut Input<'_>) {
        let (lost, delay, has_counts) = (input.word(), input.number(), input.flag());
        for (&path, numbers) in &self.heard.numbers {
            let newest = numbers.iter().rev().take(200).enumerate();
            let arrived = newest.filter(|(age, _)| lost >> (age % 24) & 1 == 0);
            let arrived = BTreeSet::from_iter(arrived.map(|(_, number)| *number));
            if arrived.is_empty() {
                continue;
            }
            let mut ack = Frame::ack(&arrived);
            ack.numbers[1] = delay;
            if has_counts {
                let marked = input.number();
                let plain = (numbers.len() as u64).saturating_sub(marked);
                ack.kind = ACK_ECN;
                ack.numbers.extend([plain, input.number(), marked]);
            }
            (self.pending).push(if path == 0 { ack } else { ack.for_path(path) });
        }
        self.send(input);
    }

    /// Does what an honest peer would: issues connection IDs, and answers challenges.
    pub(super) fn cooperate(&mut self, input: &mut Input<'_>) {
        let sequence = input.below(4) as u64;
        if self.psp.is_none() {
            let first = Frame::new(NEW_CONNECTION_ID, &[1 + sequence, 0]);
            let paths = self.heard.ids.keys().filter(|path| (1..4).contains(*path));
            let others =
                paths.map(|path| Frame::new(PATH_NEW_CONNECTION_ID, &[*path, sequence, 0]));
            (self.pending).extend([first].into_iter().chain(others).map(speaker::with_id));
        }
        self.pending.push(Frame::ping());
        self.send(&mut Input(&[]));
        let before = (self.path, self.route);
        for (path, route, data) in mem::take(&mut self.heard.challenges) {
            if self.can_use(path) {
                (self.path, self.route) = (path, route);
            }
            self.validated.insert(route.remote);
            let response = Frame::new(PATH_RESPONSE, &[]).bytes(&data);
            self.pending.extend([response, Frame::padding(1200)]);
            self.send(&mut Input(&[]));
        }
        (self.path, self.route) = before;
    }

    /// Changes the path, the addresses and the mark of the packets that follow.
    pub(super) fn switch(&mut self, input: &mut Input<'_>) {
        let path = input.below(5) as u64;
        if self.can_use(path) {
            self.path = path;
        }
        self.route = self.route(input.byte());
        self.ecn = input.pick(&[Ecn::NotEct, Ecn::Ect0, Ecn::Ce, Ecn::Ect1]);
    }

    /// Changes the keys, or the connection ID on the first path.
    pub(super) fn rekey(&mut self, input: &mut Input<'_>) {
        if input.flag() {
            self.updated = !self.updated || (self.heard.has_updated && !input.rarely());
        } else if let Some(id) = input.recent(self.heard.ids.get(&0).into_iter().flatten()) {
            self.rig.session.ids[self.rig.target as usize] = Some(id.clone());
        }
    }

    fn can_use(&self, path: u64) -> bool {
        path == 0 || self.psp.is_none() && self.heard.ids.contains_key(&path)
    }

    fn seal(&self, packet: &Packet) -> Datagram {
        let (from, to, target) = (self.route.remote, self.route.local, self.rig.target);
        let data = match &self.psp {
            Some(route) => psp::seal(&psp::master_key(target, 0), &route.wrap(packet)),
            None => self.rig.seal(packet),
        };
        Datagram {
            from,
            to,
            ecn: self.ecn,
            data,
        }
    }

    fn inject(&mut self, datagram: Datagram) {
        *self.credit.entry(datagram.from).or_default() += datagram.data.len();
        let (now, peer) = (self.rig.sim.now, !self.rig.target);
        self.rig.link_from(peer).inject(now, datagram);
    }
}

impl PspRoute {
    pub(super) fn headers_len(&self) -> usize {
        match self.is_clear {
            true => (PSP_NUMBER_AT + 8 + 12).next_multiple_of(4),
            false => PSP_NUMBER_AT + 8,
        }
    }

    /// The packet in the clear, as `docs/psp-wire.md` lays it out.
    fn wrap(&self, packet: &Packet) -> Vec<u8> {
        let mut plain = self.start.clone();
        plain.extend(packet.number.to_be_bytes());
        plain.extend((packet.stream as u32).to_be_bytes());
        plain.extend(packet.offset.to_be_bytes());
        plain.resize(self.headers_len(), 0);
        plain.extend(&packet.payload);
        let udp_len = plain.len() as u16 - 16;
        plain[8..16].copy_from_slice(&packet.number.to_be_bytes());
        plain[20..22].copy_from_slice(&udp_len.to_be_bytes());
        plain[24] |= packet.reserved << 3;
        plain
    }
}
