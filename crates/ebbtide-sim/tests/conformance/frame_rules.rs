//! The rules for frames and packets that demand a connection error. Both ends are Ebbtide, and a
//! forged packet speaks for one of them. Sections are RFC 9000's unless another is named.

use ebbtide_proto::{Dir, Side};

use crate::peer::code::*;
use crate::peer::frame::*;
use crate::peer::{Kind, Rig, VERSIONS, every_target};

const STREAM_WINDOW: u64 = 512 << 10;
const STREAM_LIMIT: u64 = 256;

/// Checks that a 1-RTT packet of `frames` draws `code`, in each version and role.
fn draws(code: u64, frames: impl Fn(&mut Rig) -> Vec<Frame>) {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).real(Kind::OneRtt);
        let frames = frames(&mut rig);
        rig.send(&frames);
        rig.assert_closed(code);
    }
}

/// Sends frames that go right up to a limit.
fn allowed(rig: &mut Rig, frames: &[Frame]) {
    rig.send(frames);
    assert_eq!(rig.target().close_reason(), None);
}

fn reset(id: u64, final_size: u64) -> Frame {
    Frame::new(RESET_STREAM, &[id, 0, final_size])
}

fn last_byte(id: u64, end: u64) -> Frame {
    Frame::stream(id, end - 1..end)
}

/// The frames that a stream's sender sends.
fn from_sender(id: u64) -> [Frame; 3] {
    let blocked = Frame::new(STREAM_DATA_BLOCKED, &[id, 0]);
    [Frame::stream(id, 0..1), reset(id, 0), blocked]
}

/// The frames that a stream's receiver sends.
fn from_receiver(id: u64) -> [Frame; 2] {
    [STOP_SENDING, MAX_STREAM_DATA].map(|kind| Frame::new(kind, &[id, 0]))
}

fn about(id: u64) -> Vec<Frame> {
    [&from_sender(id)[..], &from_receiver(id)].concat()
}

/// §4.1, §4.5, §19.10
#[test]
fn data_beyond_a_streams_limit() {
    for reach in [last_byte, reset] {
        draws(FLOW_CONTROL_ERROR, |rig| {
            allowed(rig, &[reach(rig.peer_stream(Dir::Uni, 0), STREAM_WINDOW)]);
            vec![reach(rig.peer_stream(Dir::Uni, 1), STREAM_WINDOW + 1)]
        });
    }
}

/// §4.1, §4.5, §19.9. One packet does it, since the limit rises as soon as the target may speak.
#[test]
fn data_beyond_the_connections_limit() {
    for reach in [last_byte, reset] {
        draws(FLOW_CONTROL_ERROR, |rig| {
            let ends = (0..).zip([STREAM_WINDOW, STREAM_WINDOW, 1]);
            ends.map(|(n, end)| reach(rig.peer_stream(Dir::Uni, n), end))
                .collect()
        });
    }
}

/// §4.1, for data that is decrypted into its place before the frame is looked at.
#[test]
fn data_that_lands_beyond_the_limit() {
    for (version, target) in every_target() {
        let rig = Rig::new(version, target).with(|config| config.initial_stream_window(3999));
        let mut rig = rig.real(Kind::OneRtt);
        let id = rig.peer_stream(Dir::Uni, 0);
        for start in [0, 1000, 2000, 3000] {
            assert_eq!(rig.target().close_reason(), None);
            rig.send(&[Frame::stream(id, start..start + 1000)]);
        }
        rig.assert_closed(FLOW_CONTROL_ERROR);
    }
}

/// §4.5
#[test]
fn a_final_size_that_changes() {
    type Reach = fn(u64, u64) -> Frame;
    let fin: Reach = |id, end| last_byte(id, end).fin();
    let cases: [(Reach, Reach, u64); 10] = [
        (fin, fin, 9),
        (fin, fin, 11),
        (fin, last_byte, 11),
        (fin, reset, 9),
        (fin, reset, 11),
        (reset, reset, 11),
        (reset, fin, 9),
        (reset, last_byte, 11),
        (last_byte, fin, 9),
        (last_byte, reset, 9),
    ];
    for (first, second, end) in cases {
        draws(FINAL_SIZE_ERROR, |rig| {
            let id = rig.peer_stream(Dir::Uni, 0);
            allowed(rig, &[first(id, 10), first(id, 10)]);
            vec![second(id, end)]
        });
    }
}

/// §4.6, §19.11
#[test]
fn a_stream_beyond_the_limit() {
    for (dir, frames) in [(Dir::Uni, 3), (Dir::Bi, 5)] {
        for frame in 0..frames {
            draws(STREAM_LIMIT_ERROR, |rig| {
                let last = about(rig.peer_stream(dir, STREAM_LIMIT - 1)).remove(frame);
                let beyond = about(rig.peer_stream(dir, STREAM_LIMIT)).remove(frame);
                // A reset in answer would upset the real peer, which has not opened the stream.
                if last.kind != STOP_SENDING {
                    allowed(rig, &[last]);
                }
                vec![beyond]
            });
        }
    }
}

/// §19.4, §19.8, §19.13
#[test]
fn a_senders_frame_for_a_stream_that_only_we_send_on() {
    for frame in 0..3 {
        draws(STREAM_STATE_ERROR, |rig| {
            let id = rig.target().streams().open(Dir::Uni).unwrap();
            vec![from_sender(id.into())[frame].clone()]
        });
    }
}

/// §19.5, §19.10
#[test]
fn a_receivers_frame_for_a_stream_that_only_we_receive_on() {
    for frame in 0..2 {
        draws(STREAM_STATE_ERROR, |rig| {
            vec![from_receiver(rig.peer_stream(Dir::Uni, 0))[frame].clone()]
        });
    }
}

/// §19.5, §19.8, §19.10
#[test]
fn a_frame_for_a_stream_that_we_have_not_opened() {
    for (dir, frames) in [(Dir::Uni, 3..5), (Dir::Bi, 0..5)] {
        for frame in frames {
            draws(STREAM_STATE_ERROR, |rig| {
                let opened = rig.target().streams().open(dir).unwrap();
                allowed(rig, &[Frame::new(MAX_STREAM_DATA, &[opened.into(), 1])]);
                vec![about(rig.stream(rig.target, dir, 1)).remove(frame)]
            });
        }
    }
}

#[test]
fn stream_0_in_reverso() {
    for target in [Side::Client, Side::Server] {
        let mut rig = Rig::new(ebbtide_proto::Version::Reverso, target).real(Kind::OneRtt);
        rig.send(&[Frame::stream(0, 0..1)]);
        rig.assert_closed(STREAM_STATE_ERROR);
    }
}

/// §4.6, §19.11, §19.14
#[test]
fn a_stream_count_above_2_to_the_60() {
    for kind in [
        MAX_STREAMS_BIDI,
        MAX_STREAMS_UNI,
        STREAMS_BLOCKED_BIDI,
        STREAMS_BLOCKED_UNI,
    ] {
        draws(FRAME_ENCODING_ERROR, |rig| {
            allowed(rig, &[Frame::new(kind, &[1 << 60])]);
            vec![Frame::new(kind, &[(1 << 60) + 1])]
        });
    }
}

/// §19.6, §19.8
#[test]
fn an_offset_above_2_to_the_62() {
    draws(FRAME_ENCODING_ERROR, |rig| {
        vec![last_byte(rig.peer_stream(Dir::Uni, 0), MAX_VARINT + 1)]
    });
    draws(FRAME_ENCODING_ERROR, |_| {
        vec![Frame::crypto(MAX_VARINT, b"x")]
    });
}

/// §12.4
#[test]
fn a_frame_of_unknown_type() {
    for kind in [0x20, 0x32, 0xae, MAX_VARINT] {
        draws(FRAME_ENCODING_ERROR, |_| vec![Frame::new(kind, &[])]);
    }
}

/// §12.4, §20.1
#[test]
fn a_frame_that_runs_past_the_packet() {
    draws(FRAME_ENCODING_ERROR, |rig| {
        vec![Frame::new(STREAM, &[rig.peer_stream(Dir::Uni, 0), 0, 6]).bytes(b"short")]
    });
    draws(FRAME_ENCODING_ERROR, |_| {
        vec![Frame::new(ACK, &[0, 0, MAX_VARINT, 0])]
    });
}

/// §19.3.1
#[test]
fn an_acknowledgement_of_a_negative_number() {
    for fields in [&[1, 0, 0, 2][..], &[1, 0, 1, 0, 0, 0], &[2, 0, 1, 0, 0, 1]] {
        draws(FRAME_ENCODING_ERROR, |_| vec![Frame::new(ACK, fields)]);
    }
}

/// §13.1
#[test]
fn an_acknowledgement_of_a_packet_never_sent() {
    draws(PROTOCOL_VIOLATION, |rig| {
        let last = *rig.numbers(Kind::OneRtt).last().unwrap();
        vec![Frame::ack(&[last + 1].into())]
    });
}

/// §19.7
#[test]
fn an_empty_token() {
    draws(FRAME_ENCODING_ERROR, |_| {
        vec![Frame::new(NEW_TOKEN, &[]).data(b"")]
    });
}

/// §19.7, §19.20
#[test]
fn a_servers_frame_from_a_client() {
    let token = Frame::new(NEW_TOKEN, &[]).data(b"token");
    for frame in [token, Frame::new(HANDSHAKE_DONE, &[])] {
        for (version, target) in every_target() {
            let mut rig = Rig::new(version, target).real(Kind::OneRtt);
            rig.send(std::slice::from_ref(&frame));
            match target {
                Side::Client => rig.assert_open(),
                Side::Server => rig.assert_closed(PROTOCOL_VIOLATION),
            }
        }
    }
}

/// §19.15
#[test]
fn a_malformed_new_connection_id() {
    for (retire_prior_to, len) in [(0, 0), (0, 21), (10, 8)] {
        draws(FRAME_ENCODING_ERROR, |_| {
            vec![Frame::new_connection_id(9, retire_prior_to, &vec![7; len])]
        });
    }
}

/// §5.1.1. The real peer has already issued as many as it may.
#[test]
fn one_connection_id_too_many() {
    draws(CONNECTION_ID_LIMIT_ERROR, |_| {
        vec![Frame::new_connection_id(5, 0, b"too many")]
    });
}

/// §19.15
#[test]
fn a_sequence_number_used_for_two_connection_ids() {
    draws(PROTOCOL_VIOLATION, |_| {
        vec![Frame::new_connection_id(1, 0, b"not that")]
    });
}

/// §19.15
#[test]
fn a_new_connection_id_from_a_peer_that_uses_none() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target);
        rig.connect_bare(|peer| peer.use_empty_id());
        rig.send(&[Frame::new_connection_id(1, 0, b"first ID")]);
        rig.assert_closed(PROTOCOL_VIOLATION);
    }
}

/// §19.16
#[test]
fn retiring_a_connection_id_never_issued() {
    draws(PROTOCOL_VIOLATION, |rig| {
        let issued = rig.frames(NEW_CONNECTION_ID).into_iter();
        let last = issued.map(|frame| frame.numbers[0]).max().unwrap();
        vec![Frame::new(RETIRE_CONNECTION_ID, &[last + 1])]
    });
}

/// §7.5
#[test]
fn handshake_data_far_ahead() {
    draws(CRYPTO_BUFFER_EXCEEDED, |_| {
        vec![Frame::crypto(1 << 20, b"x")]
    });
}

/// RFC 9221 §3
#[test]
fn a_datagram_frame_beyond_what_we_allowed() {
    for (version, target) in every_target() {
        // The frame's type and length take three bytes.
        for (limit, len) in [(0, 0), (500, 498), (500, 1000)] {
            let rig = Rig::new(version, target).with(|c| c.datagram_receive_buffer(limit));
            let mut rig = rig.real(Kind::OneRtt);
            if limit > 0 {
                allowed(&mut rig, &[Frame::datagram(&[7; 497])]);
                allowed(&mut rig, &[Frame::new(0x30, &[]).bytes(&[7; 499])]);
            }
            rig.send(&[Frame::datagram(&vec![7; len])]);
            rig.assert_closed(PROTOCOL_VIOLATION);
        }
    }
}

/// draft-ietf-quic-ack-frequency §4: from our `min_ack_delay` of 1 ms to below 2^14 ms.
#[test]
fn a_requested_ack_delay_out_of_range() {
    for (valid, invalid) in [(1000, 999), (16_383_999, 16_384_000)] {
        draws(PROTOCOL_VIOLATION, |rig| {
            allowed(rig, &[Frame::new(ACK_FREQUENCY, &[0, 1, valid, 1])]);
            vec![Frame::new(ACK_FREQUENCY, &[1, 1, invalid, 1])]
        });
    }
}

/// RFC 9001 §6.4
#[test]
fn older_keys_on_a_later_packet() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).real(Kind::OneRtt);
        let mut earlier = rig.packet(Kind::OneRtt, &[Frame::ping()]);
        earlier.updated = true;
        rig.send(&[Frame::ping()]);
        rig.deliver(&earlier);
        rig.assert_closed(KEY_UPDATE_ERROR);
    }
}

/// A rig for each kind of packet that each side can receive.
fn every_kind() -> impl Iterator<Item = (Rig, Kind)> {
    let kinds = [Kind::Initial, Kind::ZeroRtt, Kind::Handshake, Kind::OneRtt];
    every_target()
        .flat_map(move |(version, target)| kinds.map(|kind| (version, target, kind)))
        .filter(|(_, target, kind)| (*target, *kind) != (Side::Client, Kind::ZeroRtt))
        .map(|(version, target, kind)| (Rig::new(version, target).real(kind), kind))
}

/// §12.4
#[test]
fn a_packet_with_no_frames() {
    for (mut rig, kind) in every_kind() {
        let packet = rig.packet(kind, &[]);
        let mut datagram = rig.seal(&packet);
        if kind == Kind::Initial {
            datagram.resize(1200, 0);
        }
        rig.inject(datagram);
        rig.assert_closed(PROTOCOL_VIOLATION);
    }
}

/// §17.2, §17.3.1
#[test]
fn reserved_bits_that_are_set() {
    for bit in [1, 2] {
        for (mut rig, kind) in every_kind() {
            let mut packet = rig.packet(kind, &[Frame::ping()]);
            packet.reserved = bit;
            rig.deliver(&packet);
            rig.assert_closed(PROTOCOL_VIOLATION);
        }
    }
}

/// §12.4, §17.2.2, §17.2.4, RFC 9221 §5
#[test]
fn an_applications_frame_in_a_handshake_packet() {
    let mut frames = about(4);
    frames.extend((MAX_STREAMS_BIDI..=DATA_BLOCKED).map(|kind| Frame::new(kind, &[1])));
    frames.extend([
        Frame::new(MAX_DATA, &[1]),
        Frame::new(STREAMS_BLOCKED_BIDI, &[1]),
        Frame::new(STREAMS_BLOCKED_UNI, &[1]),
        Frame::new(NEW_TOKEN, &[]).data(b"token"),
        Frame::new_connection_id(1, 0, b"too soon"),
        Frame::new(RETIRE_CONNECTION_ID, &[0]),
        Frame::new(PATH_CHALLENGE, &[]).bytes(&[0; 8]),
        Frame::new(PATH_RESPONSE, &[]).bytes(&[0; 8]),
        Frame::new(APPLICATION_CLOSE, &[0]).data(b""),
        Frame::new(HANDSHAKE_DONE, &[]),
        Frame::datagram(b"too soon"),
        Frame::new(ACK_FREQUENCY, &[0, 1, 25_000, 1]),
        Frame::new(IMMEDIATE_ACK, &[]),
    ]);
    for (version, target) in every_target() {
        for kind in [Kind::Initial, Kind::Handshake] {
            for frame in frames.chunks(1) {
                let mut rig = Rig::new(version, target).real(kind);
                rig.send_in(kind, frame);
                rig.assert_closed(PROTOCOL_VIOLATION);
            }
        }
    }
}

/// §12.4, RFC 9001 §8.3
#[test]
fn a_frame_that_0_rtt_may_not_carry() {
    for version in VERSIONS {
        for frame in [
            Frame::crypto(0, &[5, 0, 0, 0]),
            Frame::ack(&[0].into()),
            Frame::new(NEW_TOKEN, &[]).data(b"token"),
            Frame::new(PATH_RESPONSE, &[]).bytes(&[0; 8]),
            Frame::new(HANDSHAKE_DONE, &[]),
        ] {
            let mut rig = Rig::new(version, Side::Server).real(Kind::ZeroRtt);
            rig.send_in(Kind::ZeroRtt, &[frame]);
            rig.assert_closed(PROTOCOL_VIOLATION);
        }
    }
}

/// §19.9, §19.10, §19.11: the limits that a client remembers bind its 0-RTT packets.
#[test]
fn early_data_beyond_the_limits() {
    for version in VERSIONS {
        for (code, ends) in [
            (FLOW_CONTROL_ERROR, &[(0, STREAM_WINDOW + 1)][..]),
            (
                FLOW_CONTROL_ERROR,
                &[(0, STREAM_WINDOW), (1, STREAM_WINDOW), (2, 1)],
            ),
            (STREAM_LIMIT_ERROR, &[(STREAM_LIMIT, 1)]),
        ] {
            let mut rig = Rig::new(version, Side::Server).real(Kind::ZeroRtt);
            let reach = |&(n, end)| last_byte(rig.peer_stream(Dir::Uni, n), end);
            let frames = Vec::from_iter(ends.iter().map(reach));
            rig.send_in(Kind::ZeroRtt, &frames);
            rig.assert_closed(code);
        }
    }
}

/// §14.1 and §17.2.2: these are discarded, whatever they hold.
#[test]
fn a_short_initial_or_a_servers_token_closes_nothing() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).real(Kind::Initial);
        let mut packet = rig.packet(Kind::Initial, &[Frame::new(HANDSHAKE_DONE, &[])]);
        match target {
            Side::Client => packet.token = b"token".to_vec(),
            Side::Server => packet.payload.truncate(1),
        }
        rig.deliver(&packet);
        rig.assert_open();
        assert!(!rig.target().is_handshaking());
    }
}
