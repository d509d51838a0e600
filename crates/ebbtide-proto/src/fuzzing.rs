//! Checks of private parsers, for the targets in `fuzz/`. Each panics if its property fails.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

pub use crate::crypto::channel::fuzzing::recut;
use crate::crypto::hello;
use crate::crypto::token::{RetryIds, Token};
pub use crate::tcpls::fuzzing::{message, record, record_pieces};
use crate::wire::ack::{Ack, AckRanges};
use crate::wire::cursor::{Encode, Forward, Reader, Sink};
use crate::wire::frame::{Frame, Frames, sole_stream_frame};
use crate::wire::header::{Invariants, LongPacket, long_first_byte};
use crate::wire::multipath::{PathFrame, read_addresses, write_addresses};
use crate::wire::params::Params;
use crate::wire::protected::{self, Extension, HEADER_STREAM_IDS, Mask};
use crate::{ConnectionId, SharedKeys, Side, StreamId, Version};

/// The application's data in one frame.
#[derive(Debug, Clone)]
pub struct Piece {
    /// `None` for a datagram.
    pub stream: Option<u64>,
    /// Where the data starts.
    pub offset: u64,
    /// The data.
    pub data: Vec<u8>,
    /// Whether the stream ends with it.
    pub fin: bool,
}

impl Piece {
    pub(crate) fn of(frame: &Frame<'_>) -> Option<Self> {
        let (stream, offset, data, fin) = match *frame {
            Frame::Stream(chunk, data) => (Some(chunk.id.0), chunk.offset, data, chunk.fin),
            Frame::Datagram(data) => (None, 0, data, false),
            _ => return None,
        };
        Some(Self {
            stream,
            offset,
            data: data.to_vec(),
            fin,
        })
    }
}

/// The data in a payload, up to its first malformed frame.
pub fn pieces(payload: &[u8], reversed: bool) -> Vec<Piece> {
    let frames = Frames::new(payload, reversed).flatten();
    frames.filter_map(|frame| Piece::of(&frame)).collect()
}

/// A payload from its first malformed frame on, which may be an extension's.
pub fn unread(payload: &[u8], reversed: bool) -> &[u8] {
    let (mut frames, mut left) = (Frames::new(payload, reversed), payload.len());
    while let Some(Ok(_)) = frames.next() {
        left = frames.bytes_left();
    }
    match reversed {
        true => &payload[..left],
        false => &payload[payload.len() - left..],
    }
}

/// A frame apart from its encoding.
#[derive(Debug, PartialEq)]
enum Meaning<'a> {
    Ack(Option<u64>, Ack<Vec<Range<u64>>>),
    Other(Frame<'a>),
}

impl<'a> Meaning<'a> {
    fn of(frame: &Frame<'a>) -> Option<Self> {
        match frame {
            Frame::Padding(_) => None,
            Frame::Ack(ack) => Some(Self::of_ack(None, ack)),
            Frame::Path(path, PathFrame::Ack(ack)) => Some(Self::of_ack(Some(*path), ack)),
            other => Some(Self::Other(other.clone())),
        }
    }

    fn of_ack(path: Option<u64>, ack: &Ack<AckRanges<'_>>) -> Self {
        let (delay, ranges, ecn) = (ack.delay, Vec::from_iter(ack.ranges.clone()), ack.ecn);
        assert!(ranges.iter().all(|range| !range.is_empty()));
        assert!(ranges.is_sorted_by(|above, below| above.start > below.end));
        Self::Ack(path, Ack { delay, ranges, ecn })
    }
}

/// Frames mean the same once written and read in either direction, and the fast path agrees.
pub fn frames(payload: &[u8], reversed: bool) {
    let read = Vec::from_iter(Frames::new(payload, reversed));
    let sole = match read[..] {
        [Ok(Frame::Stream(chunk, data))] => Some((chunk, data)),
        _ => None,
    };
    assert_eq!(sole_stream_frame(payload, reversed), sole);

    let frames = Vec::from_iter(read.into_iter().flatten());
    let meanings = Vec::from_iter(frames.iter().filter_map(Meaning::of));
    for reversed in [false, true] {
        let mut parts = Vec::from_iter(frames.iter().map(|frame| {
            let mut part = vec![0; frame.encoded_len()];
            frame.write(&mut part, reversed);
            part
        }));
        if reversed {
            parts.reverse();
        }
        let written = parts.concat();
        let again = Frames::new(&written, reversed).map(|frame| frame.expect("we wrote it"));
        let again = Vec::from_iter(again.filter_map(|frame| Meaning::of(&frame)));
        assert_eq!(again, meanings);
    }
}

/// The list in an ADDRESSES frame has one encoding.
pub fn addresses(list: &[u8]) {
    if let Some(addresses) = read_addresses(list) {
        assert_eq!(write_addresses(&addresses), list);
    }
}

/// Each long header in a datagram is written back as it was, and its packet lies within it.
pub fn long_headers(mut datagram: &[u8]) {
    while let Some(packet) = LongPacket::read(datagram) {
        let invariants = Invariants::read(datagram).expect("every long header has them");
        let mut written = Vec::new();
        invariants.write(&mut written);
        assert_eq!(written, datagram);

        let LongPacket::Protected { header, token } = packet else {
            return;
        };
        let first = long_first_byte(Some(header.kind), header.version);
        assert_eq!(first & 0x30, invariants.first & 0x30);
        assert_eq!(*header.destination, *invariants.destination);
        assert_eq!(*header.source, *invariants.source);
        assert!(datagram.len() - invariants.rest.len() + token.len() < header.pn_offset);
        assert!(header.pn_offset <= header.len);
        datagram = &datagram[header.len..];
    }
}

/// Header protection comes off and goes on again, and touches nothing but the header.
pub fn protection(packet: &[u8], pn_offset: usize, extended: bool) {
    let Some(mask) = protected::sample(packet, pn_offset, extended) else {
        return;
    };
    let mut copy = packet.to_vec();
    let fields = protected::unprotect(&mut copy, pn_offset, mask, extended);
    let len = fields.header_len - pn_offset;
    assert!(len <= protected::sample_distance(extended));
    assert_eq!(copy[fields.header_len..], packet[fields.header_len..]);
    let clear = protected::read_fields(&copy, pn_offset, &Mask::default(), extended);
    assert_eq!(
        (clear.first, clear.number, clear.stream, clear.offset),
        (fields.first, fields.number, fields.stream, fields.offset)
    );
    protected::toggle_protection(&mut copy, pn_offset, len, mask);
    assert_eq!(copy, packet);
}

/// A packet number, a stream and an offset come through a header that we write.
pub fn truncation(acknowledged: u64, distance: u32, place: Option<(u64, u64)>) {
    let (distance, extended) = (u64::from(distance >> 4), place.is_some());
    let expected = acknowledged >> 1;
    let (number, len) = (
        expected + distance,
        protected::number_len(distance, extended),
    );
    let extension = place.map(|(stream, offset)| Extension::new(StreamId(stream), offset));
    let mut packet = [len as u8 - 1; 32];
    protected::write_fields(&mut packet[1..], number, len, extension);

    let fields = protected::read_fields(&packet, 1, &Mask::default(), extended);
    assert_eq!(fields.number.expand(expected), number);
    let after = &packet[fields.header_len..];
    assert!(after.iter().all(|byte| *byte == packet[0]));
    match place.filter(|(stream, _)| *stream < HEADER_STREAM_IDS) {
        Some((stream, offset)) => assert!(fields.stream.0 == stream && fields.offset.is(offset)),
        None => assert_eq!(fields.stream.0, 0),
    }
}

/// An address token opens as it was sealed, and no longer once it is changed.
pub fn token(input: &[u8]) -> Option<()> {
    let keys = SharedKeys::new(&[7; 32]);
    // Other keys, since a fuzzer learns real tokens from the comparisons below.
    assert!(Token::open(&SharedKeys::new(&[8; 32]), input).is_none());

    let mut from: Forward = Reader(input);
    let ip = std::net::IpAddr::from(from.array::<16>()?).to_canonical();
    let mut id = || ConnectionId::new(from.short_prefixed()?);
    let retry = id().zip(id());
    let token = Token {
        retry: retry.map(|(original_destination, retry_source)| RetryIds {
            original_destination,
            retry_source,
        }),
        version: Version::ALL[usize::from(from.byte()?) % 3],
        client: SocketAddr::new(ip, from.varint()? as u16),
        issued: Duration::from_millis(from.varint()?),
    };
    let sealed = token.seal(&keys);
    assert_eq!(Token::open(&keys, &sealed).expect("we sealed it").0, token);
    let mut changed = sealed.clone();
    changed.resize(from.byte()?.into(), 0);
    (changed.iter_mut().zip(from.rest())).for_each(|(byte, flips)| *byte ^= flips);
    assert_eq!(Token::open(&keys, &changed).is_some(), changed == sealed);
    Some(())
}

/// Transport parameters read back as they were, and a server may send what a client may.
pub fn parameters(encoded: &[u8]) {
    let [client, server] = [Side::Client, Side::Server].map(|side| {
        let params = Params::read(encoded, side).ok()?;
        let again = Params::read(&params.to_bytes(), side);
        assert_eq!(again.expect("we wrote them"), params);
        Some(params)
    });
    assert!(client.is_none() || client == server);
}

/// What is found in a ClientHello is an extension of the right type and length.
pub fn client_hello(message: &[u8]) {
    if let Ok(found) = hello::transport_parameters(message) {
        let before = &message[..found.as_ptr().addr() - message.as_ptr().addr()];
        let mut header = vec![0, 0x39];
        header.bytes(&(found.len() as u16).to_be_bytes());
        assert!(before.ends_with(&header));
        parameters(found);
    }
}
