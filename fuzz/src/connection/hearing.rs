//! Opens what the target sends, and checks it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use ebbtide_proto::Addresses;
use ebbtide_sim::Datagram;

use super::Fuzzer;
use super::setup::PSP_NUMBER_AT;
use crate::peer::frame::*;
use crate::peer::{Kind, Packet};
use crate::{psp, speaker};

#[derive(Default)]
pub(super) struct Heard {
    /// By path.
    pub(super) numbers: BTreeMap<u64, BTreeSet<u64>>,
    /// The target's connection IDs, by path.
    pub(super) ids: BTreeMap<u64, Vec<Vec<u8>>>,
    /// Those that have no answer yet, each with its path and route.
    pub(super) challenges: Vec<(u64, Addresses, Vec<u8>)>,
    pub(super) has_updated: bool,
    bytes: BTreeMap<SocketAddr, usize>,
    is_closing: bool,
}

impl Fuzzer {
    pub(super) fn wait(&mut self, time: Duration) {
        self.rig.sim.run_for(time);
        for (_, event) in self.rig.host().events.drain(..) {
            self.application.on_event(&event);
        }
        for datagram in self.outbox.take() {
            let (local, remote) = (datagram.from, datagram.to);
            self.check_amplification(&datagram);
            for packet in self.open(&datagram) {
                self.on_packet(&packet, Addresses { local, remote });
            }
        }
    }

    /// RFC 9000 §8.1. A client chooses its own destinations.
    fn check_amplification(&mut self, datagram: &Datagram) {
        let sent = self.heard.bytes.entry(datagram.to).or_default();
        *sent += datagram.data.len();
        if let Some(credit) = self.credit.get(&datagram.to)
            && !self.validated.contains(&datagram.to)
        {
            assert!(*sent <= 3 * credit, "{sent} bytes in answer to {credit}");
        }
    }

    /// Nothing comes of a stateless reset, or of a packet under keys that the peer does not follow.
    fn open(&mut self, datagram: &Datagram) -> Vec<Packet> {
        let (target, version) = (self.rig.target, self.rig.version);
        // Whatever its port: the application may have asked for an ordinary path to PSP's.
        let is_psp = matches!(datagram.data[..], [17, 1, _, 1 | 5, ..]);
        let Some(route) = self.psp.as_ref().filter(|_| is_psp) else {
            return self.rig.session.open(target, version, &datagram.data);
        };
        let plain = psp::open(&psp::master_key(!target, 0), &datagram.data);
        Vec::from_iter(plain.map(|plain| Packet {
            number: big_endian(&plain[PSP_NUMBER_AT..][..8]),
            payload: plain[route.headers_len()..].to_vec(),
            ..Packet::new(version, Kind::OneRtt, 0, &[])
        }))
    }

    pub(super) fn on_packet(&mut self, packet: &Packet, route: Addresses) {
        if packet.kind != Kind::OneRtt {
            return;
        }
        let heard = &mut self.heard;
        let is_new = (heard.numbers.entry(packet.path).or_default()).insert(packet.number);
        // RFC 9000 §10.2.1 lets a closing end repeat one packet.
        assert!(is_new || heard.is_closing, "a nonce was used twice");
        heard.has_updated |= packet.updated;
        for frame in packet.frames() {
            if let Some(piece) = speaker::piece(&frame) {
                self.application.check_sent(&piece);
            }
            let (heard, mut strings) = (&mut self.heard, frame.strings.iter().cloned());
            match frame.kind {
                NEW_CONNECTION_ID => heard.ids.entry(0).or_default().extend(strings.nth(1)),
                PATH_NEW_CONNECTION_ID => {
                    (heard.ids.entry(frame.numbers[0]).or_default()).extend(strings.nth(1));
                }
                PATH_CHALLENGE => {
                    (heard.challenges).extend(strings.map(|s| (packet.path, route, s)))
                }
                TRANSPORT_CLOSE | APPLICATION_CLOSE => heard.is_closing = true,
                ACK | ACK_ECN => self.on_ack(0, &frame),
                PATH_ACK | PATH_ACK_ECN => {
                    self.on_ack(frame.numbers[0], &Frame::new(ACK, &frame.numbers[1..]));
                }
                _ => {}
            }
        }
    }

    /// Only authentic packets may be acknowledged, and their data must then be delivered.
    fn on_ack(&mut self, path: u64, ack: &Frame) {
        let first = if path == 0 { self.first_number } else { 0 };
        for range in ack.acked() {
            for number in first.max(*range.start())..=*range.end() {
                let Some(spans) = self.carried.get_mut(&(path, number)) else {
                    panic!("packet {number} of path {path} was acknowledged, but never sent");
                };
                self.ledger.acknowledge(spans.drain(..));
                if let Some(extension) = &self.extension {
                    extension.check_acknowledged((path, number));
                }
            }
        }
    }
}
