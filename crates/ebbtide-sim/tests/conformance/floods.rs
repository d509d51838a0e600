//! Peers that keep to the letter of the rules, and try to make the target hold or wait for much.

use ebbtide_proto::{
    Addresses, ConnectionError, Datagrams, Dir, Ecn, ReadError, Side, Version, WriteError,
};
use ebbtide_sim::SERVER;

use crate::caps::queue;
use crate::peer::code::*;
use crate::peer::frame::*;
use crate::peer::{BarePeer, Kind, Parameters, Rig, VERSIONS, every_target};

const MIB: u64 = 1 << 20;

fn reset(id: u64, final_size: u64) -> Frame {
    Frame::new(RESET_STREAM, &[id, 0, final_size])
}

#[test]
fn a_handshake_that_never_finishes_ends_on_time_however_lively_it_is() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target);
        BarePeer::new(&mut rig);
        // A hello that is announced as 10,000 bytes, and comes one a second.
        let kind = if target == Side::Server { 1 } else { 2 };
        rig.send_in(Kind::Initial, &[Frame::crypto(0, &[kind, 0, 0x27, 0x10])]);
        for second in 0..10 {
            assert_eq!(rig.target().close_reason(), None);
            rig.send_in(Kind::Initial, &[Frame::crypto(4 + second, &[3])]);
            rig.wait(1000);
        }
        let reason = rig.target().close_reason();
        assert!(
            matches!(reason, Some(ConnectionError::TimedOut(timeout)) if timeout.is_handshake()),
            "{reason:?}"
        );
    }
}

#[test]
fn sparse_bytes_and_resets_earn_no_window() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).bare();
        // These use credit at 400 MB/s, and give it back.
        for n in 0..50 {
            rig.send(&[reset(rig.peer_stream(Dir::Uni, n), 400_000)]);
            rig.acknowledge();
        }
        assert_eq!(rig.target().stats().receive_window, MIB);
        // These leave more than half of the window unread.
        for n in 50..52 {
            let id = rig.peer_stream(Dir::Uni, n);
            rig.send(&[Frame::stream(id, 300_000..300_001)]);
        }
        rig.assert_open();
        assert_eq!(rig.target().stats().receive_window, MIB + 2 * 4);
    }
}

#[test]
fn the_largest_window_takes_its_gaps_in_the_worst_order() {
    const WINDOW: u64 = 64 * MIB / 3 * 2;
    const GAPS: u64 = 64 + WINDOW / 2048;
    let rig = Rig::new(Version::Reverso, Side::Server);
    let mut rig = rig.with(|c| c.initial_stream_window(WINDOW)).bare();
    let id = rig.peer_stream(Dir::Uni, 0);
    // Each falls in the middle of those before.
    let inward = (0..GAPS).map(|n| if n % 2 == 0 { n / 2 } else { GAPS - 1 - n / 2 });
    let crumb = |n: u64| Frame::stream(id, 2 * n + 1..2 * n + 2);
    let crumbs = Vec::from_iter(inward.map(crumb));
    let sent = Vec::from_iter((crumbs.chunks(100)).map(|all| queue(&mut rig, Kind::OneRtt, all)));
    rig.send(&[crumb(GAPS)]);
    let acked = rig.acked(Kind::OneRtt);
    assert_eq!(Vec::from_iter(acked.range(sent[0]..).copied()), sent);

    rig.send(&[Frame::stream(id, 0..2 * GAPS)]);
    let streams = rig.target().streams();
    let stream = streams.accept(Dir::Uni).unwrap();
    let whole = streams.read_contiguous(stream, 2 * GAPS as usize).unwrap();
    assert!(whole == content(id, 0..2 * GAPS));
}

#[test]
fn a_reader_that_never_reads_holds_up_writers_and_little_memory() {
    const SEND_BUFFER: u64 = 8 * MIB;
    let mut rig = Rig::new(Version::V1, Side::Server).with(|c| c.send_buffer(SEND_BUFFER));
    rig.connect_bare(|peer| peer.parameters.set_number(Parameters::MAX_DATA, 0));
    let (streams, data) = (rig.target().streams(), vec![7; 2 * MIB as usize]);
    let taken = Vec::from_iter((0..100).map(|_| {
        let id = streams.open(Dir::Uni).unwrap();
        let taken = streams.write(id, &data).unwrap_or(0);
        assert_eq!(streams.write(id, &data), Err(WriteError::Blocked));
        taken
    }));
    assert_eq!([taken[0], taken[40], taken[99]], [1 << 20, 64 << 10, 0]);
    rig.assert_open();
    assert_eq!(rig.target().stats().send_memory, SEND_BUFFER);
}

#[test]
fn a_flood_of_resets_goes_no_faster_than_the_application_takes_them() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).bare();
        let resets = |rig: &Rig, ordinals: std::ops::Range<u64>| {
            Vec::from_iter(ordinals.map(|n| reset(rig.peer_stream(Dir::Uni, n), 0)))
        };
        for start in (0..2560).step_by(256) {
            rig.send(&resets(&rig, start..start + 256));
            let streams = rig.target().streams();
            while let Some(id) = streams.accept(Dir::Uni) {
                assert_eq!(streams.fill(id), Err(ReadError::Reset(0u32.into())));
            }
            rig.wait(1);
        }
        rig.send(&resets(&rig, 2560..2560 + 256));
        rig.assert_open();
        rig.send(&resets(&rig, 2560 + 256..2560 + 257));
        rig.assert_closed(STREAM_LIMIT_ERROR);
    }
}

#[test]
fn a_flood_of_stops_draws_one_reset() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).bare();
        let stop = Frame::new(STOP_SENDING, &[rig.peer_stream(Dir::Bi, 0), 7]);
        for _ in 0..10 {
            rig.send(&vec![stop.clone(); 300]);
            rig.acknowledge();
        }
        rig.assert_open();
        assert_eq!(rig.frames(RESET_STREAM).len(), 1);
    }
}

#[test]
fn a_peer_that_acknowledges_blindly_meets_a_number_that_was_left_out() {
    for version in VERSIONS {
        let mut rig = Rig::new(version, Side::Server).bare();
        // The first is left out within 512 packets.
        for _ in 0..600 {
            rig.target().ping();
            rig.wait(1);
            let sent = rig.numbers(Kind::OneRtt);
            let all = (*sent.first().unwrap()..=*sent.last().unwrap()).collect();
            rig.send(&[Frame::ack(&all)]);
            assert_eq!(rig.target().close_reason().is_none(), all == sent);
            if all != sent {
                break;
            }
        }
        rig.assert_closed(PROTOCOL_VIOLATION);
    }
}

#[test]
fn a_batch_of_more_packets_than_linux_makes_is_taken_in_parts() {
    for version in VERSIONS {
        let mut rig = Rig::new(version, Side::Server).bare();
        let packets = Vec::from_iter((0..200).map(|n| {
            let packet = rig.packet(Kind::OneRtt, &[Frame::datagram(&[n; 30])]);
            rig.seal(&packet)
        }));
        let (now, mut batch, local, remote) =
            (rig.sim.now, packets.concat(), SERVER, rig.peer_address);
        let batch = Datagrams::new(
            Addresses { local, remote },
            Ecn::NotEct,
            &mut batch,
            packets[0].len(),
        );
        let target = rig.target();
        target.receive(now, batch);
        assert!(std::iter::from_fn(|| Some(target.read_datagram()?[0])).eq(0..200));
    }
}
