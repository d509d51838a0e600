//! Packets that must be dropped and counted, and leave every connection as it was.

use ebbtide_proto::Side;
use ebbtide_proto::psp::{Counters, Status};
use ebbtide_sim::{CLIENT, Conditions, Datagram, Pair, SERVER};

use crate::support::{Net, SECOND, SIDES, master_key, open, seal, statuses};

const QUIC_AT: usize = 16 + 8;
const NUMBER_AT: usize = QUIC_AT + 1 + 8;

/// A connection, and a packet that one of its ends has received.
struct Target {
    net: Net,
    pair: Pair,
    side: Side,
    genuine: Datagram,
}

impl Target {
    fn all() -> impl Iterator<Item = Self> {
        let at = |side| Net::all(Conditions::default()).map(move |net| Self::new(net, side));
        SIDES.into_iter().flat_map(at)
    }

    fn new(mut net: Net, side: Side) -> Self {
        let pair = net.connect();
        let genuine = last_packet(&mut net, pair, side);
        Self {
            net,
            pair,
            side,
            genuine,
        }
    }

    fn plain(&self) -> Vec<u8> {
        open(&master_key(self.side, 0), &self.genuine.data).unwrap()
    }

    /// A packet that has not been seen, and that would close the connection: its one frame is of
    /// an unknown type, in either direction.
    fn fatal(&self) -> Vec<u8> {
        let mut plain = self.plain();
        plain[8] = 0x7f;
        plain[NUMBER_AT + 4] += 1;
        let headers = (NUMBER_AT + 8).max(16 + 4 * usize::from(plain[2]));
        plain[headers..].fill(0xff);
        plain
    }

    fn seal(&self, plain: &[u8]) -> Vec<u8> {
        seal(&master_key(self.side, 0), plain)
    }

    fn counters(&self) -> Counters {
        let host = [&self.net.sim.client, &self.net.sim.server][self.side as usize];
        host.endpoint.psp_counters()
    }

    fn inject(&mut self, datagram: Datagram) {
        let now = self.net.sim.now;
        self.net.link_to(self.side).inject(now, datagram);
        self.net.sim.run_for(SECOND / 1000);
    }

    /// Checks that `data` is rejected, and neither taken nor answered. Returns the counts.
    #[track_caller]
    fn rejects(&mut self, data: Vec<u8>) -> Counters {
        let (before, answers) = (self.counters(), self.net.capture(!self.side));
        self.inject(Datagram {
            data,
            ..self.genuine.clone()
        });
        let after = self.counters();
        assert_eq!(after.rejected(), before.rejected() + 1);
        assert_eq!(after.packets_received, before.packets_received);
        assert_eq!(answers.take(), []);
        after
    }

    #[track_caller]
    fn still_works(&mut self) {
        self.net.exchange(self.pair, 50_000);
        assert_eq!(statuses(&mut self.net.sim, self.pair), [Status::Active; 2]);
    }
}

fn last_packet(net: &mut Net, pair: Pair, side: Side) -> Datagram {
    let capture = net.capture(side);
    net.exchange(pair, 100);
    net.sim.run_for(SECOND);
    capture
        .take()
        .into_iter()
        .rfind(|datagram| datagram.data.len() < 1200)
        .unwrap()
}

#[test]
fn the_fatal_packet_of_these_tests_is_fatal_if_it_is_taken() {
    for mut target in Target::all() {
        let data = target.seal(&target.fatal());
        target.inject(Datagram {
            data,
            ..target.genuine.clone()
        });
        assert!(
            target
                .net
                .sim
                .end(target.pair, target.side)
                .close_reason()
                .is_some()
        );
    }
}

#[test]
fn a_tampered_or_truncated_packet_is_dropped() {
    for mut target in Target::all() {
        let packet = target.seal(&target.fatal());
        for bit in 0..8 * packet.len() {
            let mut damaged = packet.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            target.rejects(damaged);
        }
        let before = target.counters();
        assert!(before.authentication_failures >= 8 * (packet.len() as u64 - 8));
        for len in 1..packet.len() {
            target.rejects(packet[..len].to_vec());
        }
        assert!(target.counters().framing_errors >= before.framing_errors + 56);
        target.still_works();
    }
}

#[test]
fn a_replay_is_dropped_however_late_and_from_wherever() {
    for mut target in Target::all() {
        assert_eq!(target.rejects(target.genuine.data.clone()).replays, 1);
        target.net.exchange(target.pair, 2 << 20);
        target.net.sim.run_for(SECOND);
        if target.side == Side::Server {
            target.genuine.from = "192.0.2.7:7000".parse().unwrap();
        }
        assert_eq!(target.rejects(target.genuine.data.clone()).replays, 2);
        target.still_works();
    }
}

#[test]
fn only_the_agreed_version_and_layout_are_taken_even_if_well_sealed() {
    for mut target in Target::all() {
        let changed = |target: &Target, at: usize, bits: u8| {
            let mut plain = target.fatal();
            plain[at] ^= bits;
            target.seal(&plain)
        };
        assert_eq!(target.rejects(changed(&target, 3, 1 << 2)).wrong_version, 1);
        let mut unknown = target.seal(&target.fatal());
        unknown[3] |= 8 << 2;
        assert_eq!(target.rejects(unknown).wrong_version, 2);
        // The next header, crypt offset, drop bit, UDP length, header form and packet number.
        let fields = [
            (0, 1),
            (2, 2),
            (3, 0x40),
            (21, 1),
            (QUIC_AT, 0x80),
            (NUMBER_AT, 0x40),
        ];
        for (count, (at, bits)) in (1..).zip(fields) {
            assert_eq!(
                target.rejects(changed(&target, at, bits)).framing_errors,
                count
            );
        }
        target.still_works();
    }
}

#[test]
fn a_packet_under_an_evicted_key_is_dropped() {
    for mut target in Target::all() {
        let packet = target.seal(&target.fatal());
        for _ in 0..2 {
            target.net.rotate(target.side);
            target.net.sim.run_for(SECOND);
        }
        let counters = target.rejects(packet);
        assert_eq!((counters.unknown_spi, counters.rotations), (1, 2));
        target.still_works();
    }
}

#[test]
fn a_key_of_one_connection_is_of_no_use_against_another() {
    for mut target in Target::all() {
        let other = target.net.connect();
        let theirs = last_packet(&mut target.net, other, target.side);
        let mut plain = target.fatal();
        plain[4..8].copy_from_slice(&theirs.data[4..8]);
        assert_eq!(target.rejects(target.seal(&plain)).wrong_connection, 1);
        // A valid key under an SPI that was never issued.
        plain[7] ^= 0x55;
        plain[5] ^= 0x55;
        assert_eq!(target.rejects(target.seal(&plain)).unknown_spi, 1);
        target.still_works();
        target.net.exchange(other, 50_000);
    }
}

#[test]
fn an_unprotected_packet_is_taken_at_no_port_and_in_no_wrapping() {
    for mut target in Target::all() {
        let (plain, side) = (target.fatal(), target.side);
        let received = |target: &mut Target| {
            target
                .net
                .sim
                .end(target.pair, side)
                .stats()
                .packets_received
        };
        // The old route must be gone, so that a packet on it would have to open a new one.
        target.net.sim.run_for(5 * SECOND);
        let before = received(&mut target);
        let ordinary = [(SERVER, CLIENT), (CLIENT, SERVER)][side as usize];
        for (from, to) in [ordinary, (target.genuine.from, target.genuine.to)] {
            for (start, tag) in [0, 16, QUIC_AT]
                .into_iter()
                .flat_map(|at| [(at, 0), (at, 16)])
            {
                let data = [&plain[start..], &vec![0; tag]].concat();
                target.inject(Datagram {
                    from,
                    to,
                    data,
                    ..target.genuine.clone()
                });
            }
        }
        assert_eq!(target.counters().rejected(), 6);
        assert_eq!(received(&mut target), before);
        target.still_works();
    }
}
