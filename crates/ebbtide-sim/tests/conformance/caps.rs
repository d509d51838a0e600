//! Each bound that a peer can reach is reached, and honest peers at their worst stay under it.
//! The figures are those of `ebbtide-proto`'s `limits.rs`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ebbtide_proto::congestion::{Acked, Controller, Lost};
use ebbtide_proto::{ConnectionError, Dir, Side, Version};
use ebbtide_sim::{Admission, Conditions, Identity, Sim, Transfer};

use crate::peer::code::*;
use crate::peer::frame::*;
use crate::peer::{BarePeer, Kind, Rig, VERSIONS, every_target};

fn every_bare_target() -> impl Iterator<Item = Rig> {
    every_target().map(|(version, target)| Rig::new(version, target).bare())
}

fn every_bare_server() -> impl Iterator<Item = Rig> {
    let server = |version| Rig::new(version, Side::Server).bare();
    VERSIONS.into_iter().map(server)
}

/// Queues a packet, to arrive at the same instant as others. Returns its number.
pub(crate) fn queue(rig: &mut Rig, kind: Kind, frames: &[Frame]) -> u64 {
    let packet = rig.packet(kind, frames);
    rig.inject(rig.seal(&packet));
    packet.number
}

fn stormy(seed: u64, version: Version) -> Sim {
    let conditions = Conditions {
        loss: 0.2,
        reorder: 0.2,
        duplicate: 0.1,
        ..Conditions::default()
    };
    let mut sim = Sim::new(seed, conditions);
    sim.client_config.versions(&[version]);
    sim
}

#[test]
fn unread_handshake_data() {
    for (version, target) in every_target() {
        for (kind, cap) in [(Kind::Initial, 32 << 10), (Kind::OneRtt, 128 << 10)] {
            let mut rig = Rig::new(version, target);
            match kind {
                Kind::Initial => _ = BarePeer::new(&mut rig),
                _ => rig.connect_bare(|peer| peer.send_no_tickets()),
            }
            rig.send_in(kind, &[Frame::crypto(cap - 1, b"x")]);
            rig.assert_open();
            rig.send_in(kind, &[Frame::crypto(cap, b"x")]);
            rig.assert_closed(CRYPTO_BUFFER_EXCEEDED);
        }
    }
}

#[test]
fn gaps_in_handshake_data() {
    let crumbs = |range: std::ops::Range<u64>| -> Vec<_> {
        range.map(|n| Frame::crypto(2 * n + 1, b"x")).collect()
    };
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target);
        BarePeer::new(&mut rig);
        rig.send_in(Kind::Initial, &crumbs(0..256));
        rig.assert_open();
        rig.send_in(Kind::Initial, &crumbs(256..258));
        rig.assert_closed(CRYPTO_BUFFER_EXCEEDED);
    }
}

#[test]
fn the_largest_honest_handshakes_survive_a_bad_link() {
    let identity = Identity::new(&rcgen::PKCS_ED25519, 60_000);
    let protocols: Vec<_> = (0..64).map(|n| [n; 250]).collect();
    let protocols: Vec<_> = protocols.iter().map(|name| &name[..]).collect();
    for (seed, version) in (0..12).zip(VERSIONS.into_iter().cycle()) {
        let mut sim = stormy(seed, version);
        (sim.client_config, sim.server_config) = (identity.client(), identity.server());
        sim.transport(|config| config.handshake_timeout(None));
        sim.client_config.versions(&[version]).alpn(&protocols);
        sim.server_config.alpn(&protocols);
        let pair = sim.connect();
        Transfer::new(pair, Side::Client, &[1000]).run(&mut sim);
    }
}

#[test]
fn packets_that_await_their_keys() {
    // 32 packets, or 32 KiB.
    for (padding, kept) in [(1, 32), (4000, 8)] {
        for version in VERSIONS {
            let mut rig = Rig::new(version, Side::Server);
            let mut peer = BarePeer::new(&mut rig);
            peer.prepare_finished();
            let frames = [Frame::ping(), Frame::padding(padding)];
            let sent = Vec::from_iter((0..100).map(|_| queue(peer.rig, Kind::OneRtt, &frames)));
            peer.speak();
            assert_eq!(Vec::from_iter(rig.acked(Kind::OneRtt)), sent[..kept]);
        }
    }
}

#[test]
fn ranges_of_received_packets() {
    for mut rig in every_bare_server() {
        let mut skipped = Vec::new();
        for _ in 0..1100 {
            skipped.push(rig.packet(Kind::OneRtt, &[Frame::datagram(b"late")]));
            queue(&mut rig, Kind::OneRtt, &[Frame::ping()]);
        }
        rig.wait(30);
        let ranges = rig.frames(ACK).iter().map(|ack| ack.acked().len()).max();
        assert_eq!(ranges, Some(64));
        // What has been forgotten counts as a duplicate.
        for (late, is_taken) in [(1100 - 1025, false), (1100 - 1024, true)] {
            rig.deliver(&skipped[late]);
            assert_eq!(rig.target().read_datagram().is_some(), is_taken);
        }
    }
}

#[test]
fn one_packet_may_be_thousands_of_places_late() {
    for mut rig in every_bare_server() {
        let late = rig.packet(Kind::OneRtt, &[Frame::datagram(b"late")]);
        (0..3000).for_each(|_| _ = queue(&mut rig, Kind::OneRtt, &[Frame::ping()]));
        rig.deliver(&late);
        assert_eq!(rig.target().read_datagram().unwrap(), "late");
    }
}

#[test]
fn we_never_ask_a_peer_to_wait_for_more_than_128_packets() {
    let rig = Rig::new(Version::V1, Side::Server);
    let rig = rig.with(|config| config.custom_congestion(|_| Box::new(Reckless)));
    let requests = rig.real(Kind::OneRtt).frames(ACK_FREQUENCY);
    assert_eq!(requests.iter().map(|f| f.numbers[1]).max(), Some(128));
}

/// Never holds a sender back.
#[derive(Debug)]
struct Reckless;

impl Controller for Reckless {
    fn on_ack(&mut self, _: &Acked) {}
    fn on_loss(&mut self, _: &Lost) {}
    fn on_ecn(&mut self, _: Instant, _: Instant) {}
    fn on_mtu_change(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        1 << 40
    }

    fn pacing_rate(&self, _: Duration) -> u64 {
        1 << 40
    }
}

#[test]
fn the_record_of_packets_that_are_never_acknowledged() {
    let rig = Rig::new(Version::V1, Side::Server);
    let rig = rig.with(|config| config.custom_congestion(|_| Box::new(Reckless)));
    let mut rig = rig.bare();
    let (mut now, target, mut buffer) = (rig.sim.now, rig.target(), [0; 1500]);
    for _ in 0..140_000 {
        now += Duration::from_nanos(50);
        target.ping();
        assert!(target.poll_transmit(now, &mut buffer, 1).is_some());
    }
    // The older half of 2^17 is given up, and only the last 4096 of those are remembered.
    let lost = target.stats().packets_lost;
    assert!((60_000..70_000).contains(&lost), "{lost}");
    rig.sim.now = now;
    rig.send(&[Frame::new(ACK, &[70_000, 0, 0, 20_000])]);
    assert_eq!(rig.target().close_reason(), None);
    assert_eq!(rig.target().stats().false_losses, 4096);
}

#[test]
fn a_frame_that_opens_one_gap_too_many_is_left_to_come_again() {
    for (version, target) in every_target() {
        let rig = Rig::new(version, target).with(|c| c.initial_stream_window(16 << 10));
        let mut rig = rig.bare();
        let id = rig.peer_stream(Dir::Uni, 0);
        let crumbs = (0..100).map(|n| Frame::stream(id, 2 * n + 1..2 * n + 2));
        let sent = Vec::from_iter(crumbs.map(|crumb| rig.send(&[crumb])));
        // 64, and one for each 2048 bytes of window.
        let acked = rig.acked(Kind::OneRtt);
        assert_eq!(Vec::from_iter(acked.range(sent[0]..).copied()), sent[..72]);

        rig.send(&[Frame::stream(id, 0..200)]);
        let streams = rig.target().streams();
        let stream = streams.accept(Dir::Uni).unwrap();
        assert_eq!(streams.fill(stream), Ok(Some(&*content(id, 0..200))));
    }
}

#[test]
fn a_refused_packet_delivers_no_datagram_however_often_it_comes() {
    for (version, target) in every_target() {
        let rig = Rig::new(version, target).with(|c| c.initial_stream_window(1000));
        let mut rig = rig.bare();
        let id = rig.peer_stream(Dir::Uni, 0);
        let crumb = |n: u64| Frame::stream(id, 2 * n + 1..2 * n + 2);
        (0..64).for_each(|n| _ = rig.send(&[crumb(n)]));
        rig.send(&[Frame::datagram(b"earlier")]);
        let frames = [Frame::datagram(b"rider"), crumb(70), crumb(0)];
        let refused = rig.packet(Kind::OneRtt, &frames);
        rig.deliver(&refused);
        rig.deliver(&refused);
        // With the gaps filled, a third copy is taken.
        rig.send(&[Frame::stream(id, 0..128)]);
        rig.deliver(&refused);
        let datagrams = Vec::from_iter(std::iter::from_fn(|| rig.target().read_datagram()));
        assert_eq!(datagrams, ["earlier", "rider"]);
    }
}

#[test]
fn losing_every_other_packet_of_a_whole_window_is_not_too_many_gaps() {
    const WINDOW: u64 = 4 << 20;
    for version in VERSIONS {
        let rig = Rig::new(version, Side::Server);
        let rig = rig.with(|c| {
            c.initial_stream_window(WINDOW)
                .initial_connection_window(WINDOW)
        });
        let mut rig = rig.bare();
        let (id, count) = (rig.peer_stream(Dir::Uni, 0), WINDOW / 2200);
        let before = rig.target().stats().packets_received;
        for start in (0..count).map(|n| 2200 * n + 1100) {
            queue(
                &mut rig,
                Kind::OneRtt,
                &[Frame::stream(id, start..start + 1100)],
            );
        }
        rig.wait(1);
        assert_eq!(rig.target().stats().packets_received, before + count);
    }
}

#[test]
fn blocks_shrink_before_many_streams_hold_many_times_the_window() {
    const WINDOW: u64 = 8 << 20;
    for version in VERSIONS {
        let rig = Rig::new(version, Side::Server);
        let rig = rig.with(|c| {
            c.initial_connection_window(WINDOW)
                .max_receive_window(WINDOW)
        });
        let mut rig = rig.bare();
        // Each of these would earn a block of 256 KiB.
        for n in 0..256 {
            rig.send(&[Frame::stream(rig.peer_stream(Dir::Uni, n), 0..20_000)]);
        }
        let stats = rig.target().stats();
        assert_eq!(stats.stream_bytes_received, 256 * 20_000);
        assert!(stats.receive_memory < 4 * WINDOW, "{stats:?}");
    }
}

#[test]
fn empty_datagrams_count_against_the_queue() {
    for (version, target) in every_target() {
        let rig = Rig::new(version, target).with(|c| c.datagram_receive_buffer(3200));
        let mut rig = rig.bare();
        rig.send(&vec![Frame::datagram(b""); 1000]);
        let target = rig.target();
        assert_eq!(std::iter::from_fn(|| target.read_datagram()).count(), 100);
        assert_eq!(target.stats().datagrams_dropped_receiving, 900);
    }
}

/// Replaces the bare peer's connection ID with one of this sequence number.
fn rotate_to(rig: &mut Rig, sequence: u64) {
    let id = sequence.to_be_bytes();
    rig.send(&[Frame::new_connection_id(sequence, sequence, &id)]);
}

#[test]
fn retirements_that_are_never_acknowledged() {
    for mut rig in every_bare_target() {
        for sequence in 1..=100 {
            rotate_to(&mut rig, sequence);
            rig.acknowledge();
        }
        (101..=164).for_each(|sequence| rotate_to(&mut rig, sequence));
        assert_eq!(rig.target().close_reason(), None);
        rotate_to(&mut rig, 165);
        rig.assert_closed(CONNECTION_ID_LIMIT_ERROR);
    }
}

#[test]
fn gaps_in_the_sequence_of_connection_ids() {
    for mut rig in every_bare_target() {
        for n in 1..64 {
            rotate_to(&mut rig, 2 * n);
            rig.acknowledge();
        }
        assert_eq!(rig.target().close_reason(), None);
        rotate_to(&mut rig, 128);
        rig.assert_closed(CONNECTION_ID_LIMIT_ERROR);
    }
}

#[test]
fn we_issue_five_connection_ids_however_many_the_peer_would_take() {
    for mut rig in every_bare_target() {
        for retired in 0..20 {
            let issued = rig.frames(NEW_CONNECTION_ID).into_iter();
            assert_eq!(issued.map(|f| f.numbers[0]).max(), Some(4 + retired));
            rig.send(&vec![Frame::new(RETIRE_CONNECTION_ID, &[retired + 1]); 3]);
            rig.acknowledge();
        }
    }
}

#[test]
fn honest_ends_may_rotate_ids_as_fast_as_they_like() {
    for version in VERSIONS {
        let mut sim = stormy(1, version);
        let pair = sim.connect();
        sim.run_with(Duration::from_secs(10), |sim| {
            for side in [Side::Client, Side::Server] {
                sim.end(pair, side).rotate_connection_ids();
            }
        });
        Transfer::new(pair, Side::Client, &[10_000]).run(&mut sim);
    }
}

fn challenge(n: u64) -> Frame {
    Frame::new(PATH_CHALLENGE, &[]).bytes(&n.to_be_bytes())
}

fn answered(rig: &mut Rig) -> BTreeSet<u64> {
    rig.wait(100);
    let responses = rig.frames(PATH_RESPONSE).into_iter();
    responses.map(|f| big_endian(&f.strings[0])).collect()
}

#[test]
fn only_the_newest_path_challenges_are_answered() {
    for mut rig in every_bare_target() {
        rig.send(&Vec::from_iter((0..100).map(challenge)));
        assert_eq!(answered(&mut rig), (96..100).collect());
    }
}

#[test]
fn only_the_newest_addresses_are_tracked() {
    for mut rig in every_bare_server() {
        for port in 5000..5100 {
            rig.peer_address.set_port(port);
            let frames = [challenge(port.into()), Frame::padding(1200)];
            queue(&mut rig, Kind::OneRtt, &frames);
        }
        assert_eq!(answered(&mut rig), (5097..5100).collect());
    }
}

/// A server that leaves connection attempts undecided.
fn hesitant(version: Version) -> Rig {
    let mut rig = Rig::new(version, Side::Server);
    rig.sim.server.admission = Admission::Hold;
    rig
}

#[test]
fn datagrams_of_an_undecided_attempt() {
    for version in VERSIONS {
        let mut rig = hesitant(version);
        rig.start_bare();
        let frames = [Frame::ping(), Frame::padding(2800)];
        (0..50).for_each(|_| _ = rig.send_in(Kind::Initial, &frames));
        let (now, server) = (rig.sim.now, &mut rig.sim.server);
        let accepted = server.endpoint.accept(now, server.undecided.remove(0));
        server.connections.extend([accepted]);
        // Eight datagrams of a little over 4000 bytes fit in 32 KiB.
        assert_eq!(rig.acked(Kind::Initial), (0..8).collect());
    }
}

#[test]
fn undecided_attempts_by_number_and_by_size() {
    // 512 datagrams of 65,500 bytes are just short of 32 MiB.
    for (handshakes, size, admitted) in [(10, 1300, 10), (4096, 65_500, 513)] {
        let mut rig = hesitant(Version::V1);
        rig.sim
            .server_config
            .max_handshakes(handshakes)
            .retry_above(u64::MAX);
        rig.start_bare();
        for attempt in 0..=admitted as u64 {
            assert!(rig.heard.is_empty());
            rig.session.keyed_by = attempt.to_be_bytes().to_vec();
            let packet = rig.packet(Kind::Initial, &[Frame::ping()]);
            let mut datagram = rig.seal(&packet);
            datagram.resize(size, 0);
            rig.inject(datagram);
            rig.wait(1);
        }
        assert_eq!(rig.sim.server.undecided.len(), admitted);
        rig.assert_told(CONNECTION_REFUSED);
    }
}

#[test]
fn stateless_resets_are_rare_and_shorter_than_their_cause() {
    let mut rig = Rig::new(Version::V1, Side::Server);
    let (sent, resets) = std::sync::mpsc::channel();
    rig.sim
        .down
        .tap(move |reset| sent.send(reset.data.len()).is_err());
    for _ in 0..10 {
        (0..100).for_each(|_| rig.inject(vec![0x40; 40]));
        rig.wait(1);
    }
    assert_eq!(Vec::from_iter(resets.try_iter()), [39; 10]);
}

#[test]
fn a_client_keeps_a_few_tokens_and_none_that_is_too_long() {
    for version in VERSIONS {
        let mut rig = Rig::new(version, Side::Client);
        rig.sim.client_config.resumption(true);
        rig.connect_bare(|peer| peer.send_no_tickets());
        let tokens = (750..780).map(|len| Frame::new(NEW_TOKEN, &[]).data(&vec![7; len]));
        rig.send(&Vec::from_iter(tokens));
        let mut echoed = BTreeSet::new();
        for _ in 0..12 {
            rig.close();
            rig.start_bare();
            echoed.insert(rig.heard[0].token.len());
        }
        assert_eq!(echoed, (761..=768).chain([0]).collect());
    }
}

#[test]
fn a_long_close_reason_is_cut_between_characters() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).real(Kind::OneRtt);
        let (now, reason) = (rig.sim.now, "€".repeat(1000));
        rig.target().close(now, 7u32.into(), reason.as_bytes());
        rig.wait(30);
        match rig.end(!target).unwrap().close_reason() {
            Some(ConnectionError::ApplicationClosed(close)) => {
                assert_eq!(close.reason, "€".repeat(256 / 3));
            }
            other => panic!("{other:?}"),
        }
    }
}
