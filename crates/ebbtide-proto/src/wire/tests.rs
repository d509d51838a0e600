//! Seeded properties of the wire format: what is written reads back, and no input panics.

use std::net::{SocketAddrV4, SocketAddrV6};
use std::ops::{Range, RangeInclusive};

use fastrand::Rng;

use super::ack::{Ack, EcnCounts};
use super::connection_id::ConnectionId;
use super::cursor::{Encode, Reader, Sink};
use super::frame::{
    AckFrequency, Chunk, Close, Frame, Frames, NewConnectionId, StreamHead, sole_stream_frame,
};
use super::header::{Invariants, LongPacket, PacketKind, long_first_byte, version_list};
use super::multipath::{AckFor, PathFrame};
use super::params::{Params, PreferredAddress, VersionInformation};
use super::protected::{self, Extension, HEADER_STREAM_IDS, Truncated};
use crate::error::Code;
use crate::{Dir, PathStatus, Side, StreamId, VarInt, Version};

/// The kinds of frame that [`frame`] makes: all but ACK, which only parsing can make.
const FRAME_KINDS: u8 = 31;

/// Runs `check` on many seeds, and names the one that fails.
fn for_many_seeds(check: impl Fn(&mut Rng) + std::panic::RefUnwindSafe) {
    for seed in 0..3000 {
        let outcome = std::panic::catch_unwind(|| check(&mut Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "failed with seed {seed}");
    }
}

/// A number of at most `bits` bits, most often at the edge of some width.
fn number(rng: &mut Rng, bits: u32) -> u64 {
    let power = 1 << rng.u32(..=bits);
    let candidates = [power - 1, power, rng.u64(..power)];
    candidates[rng.usize(..3)].min((1 << bits) - 1)
}

fn bytes(rng: &mut Rng, len: RangeInclusive<usize>) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(len)];
    rng.fill(&mut bytes);
    bytes
}

fn connection_id(rng: &mut Rng, shortest: usize) -> ConnectionId {
    ConnectionId::new(&bytes(rng, shortest..=20)).unwrap()
}

fn frame<'a>(rng: &mut Rng, kind: u8, data: &'a [u8]) -> Frame<'a> {
    let [a, b, c, d] = [(); 4].map(|()| number(rng, 62));
    let (id, code) = (StreamId(a), VarInt(b));
    let dir = if rng.bool() { Dir::Bi } else { Dir::Uni };
    let offset = b.min(VarInt::MAX.0 - data.len() as u64);
    match kind {
        0 => Frame::Padding(rng.usize(1..40)),
        1 => Frame::Ping,
        2 => Frame::ResetStream {
            id,
            code,
            final_size: c,
        },
        3 => Frame::StopSending { id, code },
        4 => Frame::Crypto { offset, data },
        5 => Frame::NewToken(if data.is_empty() { b"token" } else { data }),
        6 => {
            let chunk = Chunk {
                id,
                offset,
                len: data.len() as u32,
                fin: rng.bool(),
            };
            Frame::Stream(chunk, data)
        }
        7 => Frame::MaxData(a),
        8 => Frame::MaxStreamData(id, b),
        9 => Frame::MaxStreams(dir, a.min(1 << 60)),
        10 => Frame::DataBlocked(a),
        11 => Frame::StreamDataBlocked(id, b),
        12 => Frame::StreamsBlocked(dir, a.min(1 << 60)),
        13 => Frame::NewConnectionId(NewConnectionId {
            sequence: a.max(b),
            retire_prior_to: a.min(b),
            id: connection_id(rng, 1),
            reset_token: rng.u128(..).to_be_bytes(),
        }),
        14 => Frame::RetireConnectionId(a),
        15 => Frame::PathChallenge(rng.u64(..).to_be_bytes()),
        16 => Frame::PathResponse(rng.u64(..).to_be_bytes()),
        17 => Frame::Close(Close {
            code: a,
            frame_type: rng.bool().then_some(b),
            reason: data,
        }),
        18 => Frame::HandshakeDone,
        19 => Frame::ImmediateAck,
        20 => Frame::Datagram(data),
        21 => Frame::Addresses(a, data),
        22 => Frame::Path(a, PathFrame::Abandon(code)),
        23 => Frame::Path(a, PathFrame::Status(PathStatus::Backup, b)),
        24 => Frame::Path(a, PathFrame::Status(PathStatus::Available, b)),
        25 => match frame(rng, 13, data) {
            Frame::NewConnectionId(new) => Frame::Path(a, PathFrame::NewConnectionId(new)),
            other => panic!("made {other:?}"),
        },
        26 => Frame::Path(a, PathFrame::RetireConnectionId(b)),
        27 => Frame::Path(a, PathFrame::MaxPathId),
        28 => Frame::Path(a, PathFrame::PathsBlocked),
        29 => Frame::Path(a, PathFrame::IdsBlocked(b)),
        _ => Frame::AckFrequency(AckFrequency {
            sequence: a,
            threshold: b,
            max_delay_micros: c,
            reordering: d,
        }),
    }
}

/// One frame of each kind, in any order.
fn frames<'a>(rng: &mut Rng, data: &'a [u8]) -> Vec<Frame<'a>> {
    let mut frames: Vec<_> = (0..FRAME_KINDS).map(|at| frame(rng, at, data)).collect();
    rng.shuffle(&mut frames);
    frames
}

/// A payload in which a reader meets `items` in order.
fn payload(items: &[impl Encode], reversed: bool) -> Vec<u8> {
    let encode = |item: &_| {
        let mut out = vec![0xff; Encode::encoded_len(item)];
        Encode::write(item, &mut out, reversed);
        out
    };
    match reversed {
        true => items.iter().rev().flat_map(encode).collect(),
        false => items.iter().flat_map(encode).collect(),
    }
}

fn parse(payload: &[u8], reversed: bool) -> Vec<Frame<'_>> {
    Frames::new(payload, reversed).map(Result::unwrap).collect()
}

/// Changes a few bytes, and perhaps cuts off either end.
fn damage(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..rng.usize(..4) {
        let at = rng.usize(..bytes.len());
        bytes[at] = [0, 0xff, rng.u8(..)][rng.usize(..3)];
    }
    let cut = rng.usize(..=bytes.len());
    match rng.u8(..4) {
        0 => bytes[..cut].to_vec(),
        1 => bytes[cut..].to_vec(),
        _ => bytes,
    }
}

#[test]
fn varints_match_the_published_examples() {
    // RFC 9000 §A.1, and the same values as VReverso writes them.
    for (value, forward, reversed) in [
        (37, "25", "94"),
        (15_293, "7bbd", "eef5"),
        (494_878_333, "9d7f3e7d", "75fcf9f6"),
        (
            151_288_809_941_952_652,
            "c2197c5eff14e88c",
            "0865f17bfc53a233",
        ),
    ] {
        let frame = [Frame::MaxData(value)];
        for (text, reversed) in [
            (format!("10{forward}"), false),
            (format!("{reversed}40"), true),
        ] {
            let encoded = hex::decode(text).unwrap();
            assert_eq!(payload(&frame, reversed), encoded);
            assert_eq!(parse(&encoded, reversed), frame);
        }
    }
    assert_eq!(Reader::<false>(&[0x40, 0x25]).varint(), Some(37));
    assert_eq!(Reader::<true>(&[0x00, 0x95]).varint(), Some(37));
}

#[test]
fn every_frame_round_trips_in_both_directions() {
    for_many_seeds(|rng| {
        let data = bytes(rng, 0..=100);
        let frames = frames(rng, &data);
        for reversed in [false, true] {
            assert_eq!(parse(&payload(&frames, reversed), reversed), frames);
        }
    });
}

#[test]
fn acknowledgements_round_trip_in_both_directions() {
    for_many_seeds(|rng| {
        let mut edges: Vec<_> = (0..rng.usize(..40)).map(|_| number(rng, 62)).collect();
        edges.extend([number(rng, 62), 1 << 62]);
        edges.sort_unstable();
        edges.dedup();
        let ranges: Vec<Range<u64>> = edges.chunks_exact(2).rev().map(|e| e[0]..e[1]).collect();
        let [delay, ect0, ect1, ce] = [(); 4].map(|()| number(rng, 62));
        let ecn = rng.bool().then_some(EcnCounts { ect0, ect1, ce });
        let ack = [Ack {
            delay,
            ranges: ranges.iter().cloned(),
            ecn,
        }];
        for reversed in [false, true] {
            let encoded = payload(&ack, reversed);
            let parsed = parse(&encoded, reversed);
            let [Frame::Ack(read)] = &parsed[..] else {
                panic!("read as {parsed:?}");
            };
            assert_eq!((read.delay, read.ecn), (delay, ecn));
            assert_eq!(read.ranges.clone().collect::<Vec<_>>(), ranges);
            assert_eq!(payload(&parsed, reversed), encoded);

            let encoded = payload(&[AckFor(Some(7.into()), ack[0].clone())], reversed);
            let expected = [Frame::Path(7, PathFrame::Ack(read.clone()))];
            assert_eq!(parse(&encoded, reversed), expected);
            assert_eq!(payload(&expected, reversed), encoded);
        }
    });
}

#[test]
fn data_without_a_length_runs_to_the_far_end() {
    for_many_seeds(|rng| {
        let data = bytes(rng, 0..=100);
        let Frame::Stream(chunk, _) = frame(rng, 6, &data) else {
            unreachable!();
        };
        let with_len = false;
        for reversed in [false, true] {
            let join = |head: Vec<u8>| match reversed {
                true => [data.clone(), head].concat(),
                false => [head, data.clone()].concat(),
            };
            let stream = join(payload(&[StreamHead { chunk, with_len }], reversed));
            assert_eq!(parse(&stream, reversed), [Frame::Stream(chunk, &data)]);
            assert_eq!(sole_stream_frame(&stream, reversed), Some((chunk, &*data)));
            let datagram = join(vec![if reversed { 0x30 << 2 } else { 0x30 }]);
            assert_eq!(parse(&datagram, reversed), [Frame::Datagram(&data)]);
        }
    });
}

#[test]
fn a_frame_that_is_cut_short_is_an_encoding_error() {
    for_many_seeds(|rng| {
        let (data, kind) = (bytes(rng, 0..=20), rng.u8(1..FRAME_KINDS));
        let frame = [frame(rng, kind, &data)];
        for reversed in [false, true] {
            let whole = payload(&frame, reversed);
            for cut in 1..whole.len() {
                let part = if reversed {
                    &whole[cut..]
                } else {
                    &whole[..cut]
                };
                let error = Frames::new(part, reversed).next().unwrap().unwrap_err();
                assert_eq!(error.code(), Code::FRAME_ENCODING_ERROR);
            }
        }
    });
}

#[test]
fn protected_fields_round_trip() {
    for_many_seeds(|rng| {
        let (stream, offset) = (StreamId(number(rng, 32)), number(rng, 62));
        let extension = rng.bool().then(|| Extension::new(stream, offset));
        let (packet_number, number_len) = (number(rng, 62), rng.usize(1..=4));
        let (pn_offset, mask) = (rng.usize(1..30), rng.u128(..).to_be_bytes());
        let len = number_len + extension.map_or(0, |extension| extension.len());

        let mut plain = bytes(rng, 60..=60);
        plain[0] = plain[0] & !3 | (number_len as u8 - 1);
        let after_fields = plain[pn_offset + len..].to_vec();
        protected::write_fields(
            &mut plain[pn_offset..],
            packet_number,
            number_len,
            extension,
        );
        let mut packet = plain.clone();
        protected::toggle_protection(&mut packet, pn_offset, len, &mask);
        assert_eq!(packet[pn_offset + len..], after_fields);

        let fields = protected::unprotect(&mut packet, pn_offset, &mask, extension.is_some());
        assert_eq!(packet, plain);
        assert_eq!(fields.header_len, pn_offset + len);
        let reach = 1 << (fields.number.bits - 1);
        let expected = packet_number.saturating_sub(rng.u64(..reach));
        assert_eq!(fields.number.expand(expected), packet_number);
        if extension.is_some() && stream.0 < HEADER_STREAM_IDS {
            let received = offset + rng.u64(..1 << 31);
            let named = (fields.stream, fields.offset.expand(received));
            assert_eq!(named, (stream, offset));
        } else {
            assert_eq!(fields.stream, StreamId(0));
        }
    });
}

#[test]
fn a_packet_number_is_long_enough_for_its_distance() {
    // RFC 9000 §A.3
    let (value, bits) = (0x9b32, 16);
    assert_eq!(Truncated { value, bits }.expand(0xa82f_30eb), 0xa82f_9b32);

    for_many_seeds(|rng| {
        let (acked, distance, extended) = (number(rng, 61), number(rng, 28), rng.bool());
        let len = protected::number_len(distance, extended) as u32;
        let bits = 8 * len - if extended { 2 } else { 0 };
        let value = ((acked + distance) % (1 << bits)) as u32;
        assert_eq!(Truncated { value, bits }.expand(acked), acked + distance);
    });
}

/// A long-header packet, and what a reader should make of it.
struct Long {
    kind: Option<PacketKind>,
    version: Version,
    ids: [ConnectionId; 2],
    token: Vec<u8>,
    body: Vec<u8>,
}

impl Long {
    fn new(rng: &mut Rng) -> Self {
        use PacketKind::{Handshake, Initial, ZeroRtt};
        let kind = [Some(Initial), Some(ZeroRtt), Some(Handshake), None][rng.usize(..4)];
        let has_token = matches!(kind, Some(Initial) | None);
        Self {
            kind,
            version: Version::ALL[rng.usize(..3)],
            ids: [(); 2].map(|()| connection_id(rng, 0)),
            token: bytes(rng, 0..=if has_token { 100 } else { 0 }),
            body: bytes(rng, 0..=100),
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut packet = Vec::new();
        let header = Invariants {
            first: long_first_byte(self.kind, self.version),
            version: self.version.number(),
            destination: &self.ids[0],
            source: &self.ids[1],
            rest: &[],
        };
        header.write(&mut packet);
        match self.kind {
            None => return [&packet[..], &self.token, &[0; 16]].concat(),
            Some(PacketKind::Initial) => packet.prefixed(&self.token),
            Some(_) => {}
        }
        packet.prefixed(&self.body);
        packet
    }
}

#[test]
fn long_headers_round_trip() {
    for_many_seeds(|rng| {
        let long = Long::new(rng);
        let mut datagram = long.to_bytes();
        let len = datagram.len();
        if long.kind.is_some() {
            datagram.extend(bytes(rng, 0..=30));
        }
        let read = match LongPacket::read(&datagram).unwrap() {
            LongPacket::Protected { header, token } => {
                assert_eq!((header.destination, header.len), (long.ids[0], len));
                assert_eq!(datagram[header.pn_offset..len], long.body);
                (Some(header.kind), header.version, header.source, token)
            }
            LongPacket::Retry {
                version,
                source,
                token,
            } => (None, version, source, token),
            other => panic!("read as {other:?}"),
        };
        assert_eq!(read, (long.kind, long.version, long.ids[1], &*long.token));
    });
}

fn params(rng: &mut Rng, sender: Side) -> Params {
    let max_ack_delay = number(rng, 14);
    let available: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.u32(1..)).collect();
    let mut params = Params {
        max_idle_timeout: number(rng, 62),
        max_udp_payload: number(rng, 62).max(1200),
        max_data: number(rng, 62),
        max_stream_data_bidi_local: number(rng, 62),
        max_stream_data_bidi_remote: number(rng, 62),
        max_stream_data_uni: number(rng, 62),
        max_streams_bidi: number(rng, 61).min(1 << 60),
        max_streams_uni: number(rng, 61).min(1 << 60),
        ack_delay_exponent: rng.u64(..=20),
        max_ack_delay,
        active_connection_ids: number(rng, 62).max(2),
        max_datagram_frame: number(rng, 62),
        min_ack_delay: rng.bool().then(|| rng.u64(..=max_ack_delay * 1000)),
        max_path_id: rng.bool().then(|| rng.u32(..).into()),
        takes_addresses: rng.bool(),
        disable_migration: rng.bool(),
        grease_quic_bit: rng.bool(),
        relaxed_reverso: rng.bool(),
        initial_source_id: rng.bool().then(|| connection_id(rng, 0)),
        versions: rng.bool().then(|| VersionInformation {
            chosen: available[rng.usize(..available.len())],
            available,
        }),
        ..Params::default()
    };
    if sender == Side::Server {
        let (v4, v6, port) = (rng.u32(1..).into(), rng.u128(1..).into(), rng.u16(1..));
        let address = PreferredAddress {
            v4: rng.bool().then_some(SocketAddrV4::new(v4, port)),
            v6: rng.bool().then_some(SocketAddrV6::new(v6, port, 0, 0)),
            id: connection_id(rng, 1),
            reset_token: rng.u128(..).to_be_bytes(),
        };
        params.preferred_address = rng.bool().then(|| address.into());
        params.original_destination_id = rng.bool().then(|| connection_id(rng, 0));
        params.retry_source_id = rng.bool().then(|| connection_id(rng, 0));
        params.reset_token = rng.bool().then(|| rng.u128(..).to_be_bytes());
    }
    params
}

#[test]
fn transport_parameters_round_trip() {
    for_many_seeds(|rng| {
        for sender in [Side::Client, Side::Server] {
            let params = params(rng, sender);
            assert_eq!(Params::read(&params.to_bytes(), sender), Ok(params));
        }
    });
}

/// Gives `input` to every parser. What one accepts must survive being written and read again.
fn parse_every_way(rng: &mut Rng, input: &[u8]) {
    for reversed in [false, true] {
        let read: Vec<_> = Frames::new(input, reversed).collect();
        let sole = match read[..] {
            [Ok(Frame::Stream(chunk, data))] => Some((chunk, data)),
            _ => None,
        };
        assert_eq!(sole_stream_frame(input, reversed), sole);
        for frame in read.into_iter().flatten() {
            let encoded = payload(&[frame], reversed);
            assert_eq!(payload(&parse(&encoded, reversed), reversed), encoded);
        }
    }
    for sender in [Side::Client, Side::Server] {
        match Params::read(input, sender) {
            Ok(params) => assert_eq!(Params::read(&params.to_bytes(), sender), Ok(params)),
            Err(error) => assert_eq!(error.code(), Code::TRANSPORT_PARAMETER_ERROR),
        }
    }
    match LongPacket::read(input) {
        Some(LongPacket::Protected { header, .. }) => {
            assert!(header.pn_offset <= header.len && header.len <= input.len());
        }
        Some(LongPacket::VersionNegotiation(header)) => _ = version_list(header.rest),
        _ => {}
    }
    _ = crate::crypto::hello::transport_parameters(&[&[1], input].concat());

    let (pn_offset, extended) = (rng.usize(1..30), rng.bool());
    if let Some(mask) = protected::sample(input, pn_offset, extended) {
        let fields = protected::unprotect(&mut input.to_vec(), pn_offset, mask, extended);
        assert!(fields.header_len + mask.len() <= input.len());
        assert!(fields.number.expand(number(rng, 62)) <= VarInt::MAX.0);
    }
}

#[test]
fn no_bytes_panic_a_parser() {
    for_many_seeds(|rng| {
        let data = bytes(rng, 0..=20);
        let noise = bytes(rng, 1..=200);
        let small_numbers = noise.iter().map(|byte| byte % 0x20).collect();
        for input in [
            noise,
            small_numbers,
            payload(&frames(rng, &data), false),
            payload(&frames(rng, &data), true),
            params(rng, Side::Server).to_bytes(),
            Long::new(rng).to_bytes(),
        ] {
            let input = damage(rng, input);
            parse_every_way(rng, &input);
        }
    });
}
