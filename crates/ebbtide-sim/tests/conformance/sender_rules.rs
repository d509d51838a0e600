//! What we send to a VReverso peer that has not announced relaxed mode, as quiceh has not.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use ebbtide_proto::internal::TransportConfigExt;
use ebbtide_proto::{Dir, Side, StreamId, Version, WhenFull};
use ebbtide_sim::{Pair, Transfer};

use crate::peer::frame::*;
use crate::peer::{Kind, Packet, Rig};

/// A STREAM frame that the target sent.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Piece {
    number: u64,
    id: u64,
    range: Range<u64>,
    fin: bool,
}

fn pieces(rig: &Rig) -> Vec<Piece> {
    let in_packet = |packet: &Packet| {
        let number = packet.number;
        packet.frames().into_iter().filter_map(move |frame| {
            let ((id, range), fin) = (frame.piece()?, frame.kind == STREAM_FIN);
            Some(Piece {
                number,
                id,
                range,
                fin,
            })
        })
    };
    rig.heard.iter().flat_map(in_packet).collect()
}

/// Everything that the server sent while streams and datagrams went both ways over a lossy link.
fn busy_connection(relaxed: bool) -> Rig {
    let mut rig = Rig::new(Version::Reverso, Side::Server)
        .with(|config| {
            // At one size, no retransmission has to be split.
            let config = config.relaxed_reverso(relaxed).max_udp_payload(1200);
            config.initial_stream_window(8000)
        })
        .real(Kind::OneRtt);
    let sim = &mut rig.sim;
    for link in [&mut sim.up, &mut sim.down] {
        (link.conditions.loss, link.conditions.reorder) = (0.1, 0.05);
    }
    let [client, server] =
        [&sim.client, &sim.server].map(|h| *h.connections.keys().next().unwrap());
    let pair = Pair { client, server };
    let sizes: Vec<_> = (0..80).map(|n| n * n * 3).collect();
    let mut transfers = [Side::Client, Side::Server].map(|s| Transfer::new(pair, s, &sizes));
    sim.run_until(|sim| {
        let (server, datagram) = (sim.end(pair, Side::Server), Bytes::from_static(b"datagram"));
        if server.stats().packets_sent.is_multiple_of(5) {
            _ = server.send_datagram(datagram, WhenFull::Block, None);
        }
        transfers.each_mut().map(|transfer| transfer.pump(sim)) == [true; 2]
    });
    rig.wait(1);
    rig
}

fn frames_beside_stream_data(rig: &Rig) -> BTreeSet<u64> {
    let mut kinds = BTreeSet::new();
    for mut frames in rig.heard.iter().map(Packet::frames) {
        if frames.iter().any(|frame| frame.piece().is_some()) {
            frames.pop();
            kinds.extend(frames.iter().map(|frame| frame.kind));
        }
    }
    kinds
}

#[test]
fn the_header_describes_the_data_that_starts_the_payload() {
    let rig = busy_connection(false);
    for packet in rig.heard.iter().filter(|p| p.kind == Kind::OneRtt) {
        let frames = packet.frames();
        let Some(frame) = frames.iter().find(|frame| frame.piece().is_some()) else {
            assert_eq!(packet.stream, 0);
            continue;
        };
        let ((id, range), data) = (frame.piece().unwrap(), &frame.strings[0]);
        assert_eq!(frames.last(), Some(frame));
        assert_eq!((packet.stream, packet.offset), (id, range.start));
        assert_eq!(packet.offset_len, 4, "or a retransmission may be misplaced");
        assert!(packet.payload.starts_with(data));
        assert!(packet.payload.len() - data.len() <= 1310);
    }
}

#[test]
fn stream_data_shares_its_packet_with_nothing_that_could_be_missed() {
    let harmless = BTreeSet::from([PING, ACK, ACK_ECN, IMMEDIATE_ACK]);
    let strict = busy_connection(false);
    let beside = frames_beside_stream_data(&strict);
    assert!(beside.is_subset(&harmless), "{beside:x?}");
    for kind in [DATAGRAM, MAX_STREAM_DATA] {
        assert!(!strict.frames(kind).is_empty());
    }

    let relaxed = frames_beside_stream_data(&busy_connection(true));
    assert!(relaxed.is_superset(&[STREAM_FIN, DATAGRAM].into()));
}

#[test]
fn retransmissions_keep_their_boundaries_and_fin() {
    let mut originals = BTreeMap::new();
    let (mut ends, mut repeats) = (BTreeMap::new(), 0);
    for piece in pieces(&busy_connection(false)) {
        let (start, shape) = ((piece.id, piece.range.start), (piece.range.end, piece.fin));
        if let Some(original) = originals.insert(start, shape) {
            assert_eq!(shape, original, "{piece:?}");
            repeats += 1;
        } else {
            let sent_before = ends.insert(piece.id, piece.range.end);
            assert_eq!(sent_before.unwrap_or(0), piece.range.start, "{piece:?}");
        }
    }
    assert!(repeats > 30, "{repeats}");
}

/// A server whose bare peer has acknowledged its MTU probes, and which has just sent `len` bytes.
fn after_writing(len: usize) -> (Rig, StreamId) {
    let rig = Rig::new(Version::Reverso, Side::Server).with(|c| c.max_udp_payload(1452));
    let mut rig = rig.bare();
    for _ in 0..30 {
        rig.wait(5);
        rig.acknowledge();
    }
    let streams = rig.target().streams();
    let id = streams.open(Dir::Uni).unwrap();
    assert_eq!(streams.write(id, &vec![7; len]), Ok(len));
    rig.wait(1);
    (rig, id)
}

fn wait_for(rig: &mut Rig, done: impl Fn(&[Piece]) -> bool) {
    let happened = (0..1000).any(|_| {
        rig.wait(2);
        done(&pieces(rig))
    });
    assert!(happened, "{:?}", pieces(rig));
}

#[test]
fn a_late_fin_never_rides_on_bytes_that_were_sent_without_it() {
    let (mut rig, id) = after_writing(500);
    rig.target().streams().finish(id).unwrap();
    wait_for(&mut rig, |sent| sent.len() > 1);
    assert!(pieces(&rig).iter().all(|p| p.range == (0..500) && !p.fin));

    rig.acknowledge();
    let (fin, packet) = (pieces(&rig).pop().unwrap(), rig.heard.last().unwrap());
    assert_eq!((fin.range, fin.fin), (500..500, true));
    assert_eq!((packet.stream, packet.offset), (id.into(), 500));
}

#[test]
fn a_frame_that_was_split_no_longer_counts_when_acknowledged() {
    let (mut rig, _) = after_writing(1400);
    let original = pieces(&rig).remove(0);
    assert_eq!(original.range, 0..1400);
    // After a few probe timeouts the sender doubts the MTU.
    wait_for(&mut rig, |sent| sent.iter().any(|p| p.range.end < 1400));
    rig.send(&[Frame::ack(&[original.number].into())]);
    assert!(!rig.target().is_delivered());

    for _ in 0..10 {
        rig.acknowledge();
        rig.wait(5);
    }
    assert!(rig.target().is_delivered());
}

#[test]
fn probes_include_a_packet_that_names_no_stream() {
    let (mut rig, _) = after_writing(30_000);
    let before = rig.heard.len();
    while rig.target().stats().probe_timeouts == 0 {
        rig.wait(1);
    }
    let is_probe = |frame: &Frame| frame.kind == PING;
    let mut probes = rig.heard[before..].iter();
    assert!(probes.any(|packet| packet.stream == 0 && packet.frames().iter().any(is_probe)));
}

#[test]
fn a_late_acknowledgement_of_the_original_is_enough() {
    let (mut rig, _) = after_writing(500);
    let original = pieces(&rig).remove(0);
    for _ in 0..4 {
        rig.target().ping();
        rig.wait(1);
    }
    let mut others = rig.numbers(Kind::OneRtt);
    others.remove(&original.number);
    rig.send(&[Frame::ack(&others)]);
    assert_eq!(
        (rig.target().stats().packets_lost, pieces(&rig).len()),
        (1, 2)
    );

    rig.send(&[Frame::ack(&[original.number].into())]);
    assert!(rig.target().is_delivered());
}
