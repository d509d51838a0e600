//! Frames as lists of fields, which need not make sense.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

pub(crate) const PADDING: u64 = 0x00;
pub(crate) const PING: u64 = 0x01;
pub(crate) const ACK: u64 = 0x02;
pub(crate) const ACK_ECN: u64 = 0x03;
pub(crate) const RESET_STREAM: u64 = 0x04;
pub(crate) const STOP_SENDING: u64 = 0x05;
pub(crate) const CRYPTO: u64 = 0x06;
pub(crate) const NEW_TOKEN: u64 = 0x07;
/// With an offset and a length, the form that decoding gives every STREAM frame.
pub(crate) const STREAM: u64 = 0x0e;
pub(crate) const STREAM_FIN: u64 = 0x0f;
pub(crate) const MAX_DATA: u64 = 0x10;
pub(crate) const MAX_STREAM_DATA: u64 = 0x11;
pub(crate) const MAX_STREAMS_BIDI: u64 = 0x12;
pub(crate) const MAX_STREAMS_UNI: u64 = 0x13;
pub(crate) const DATA_BLOCKED: u64 = 0x14;
pub(crate) const STREAM_DATA_BLOCKED: u64 = 0x15;
pub(crate) const STREAMS_BLOCKED_BIDI: u64 = 0x16;
pub(crate) const STREAMS_BLOCKED_UNI: u64 = 0x17;
pub(crate) const NEW_CONNECTION_ID: u64 = 0x18;
pub(crate) const RETIRE_CONNECTION_ID: u64 = 0x19;
pub(crate) const PATH_CHALLENGE: u64 = 0x1a;
pub(crate) const PATH_RESPONSE: u64 = 0x1b;
pub(crate) const TRANSPORT_CLOSE: u64 = 0x1c;
pub(crate) const APPLICATION_CLOSE: u64 = 0x1d;
pub(crate) const HANDSHAKE_DONE: u64 = 0x1e;
pub(crate) const IMMEDIATE_ACK: u64 = 0x1f;
pub(crate) const DATAGRAM: u64 = 0x31;
pub(crate) const ACK_FREQUENCY: u64 = 0xaf;
pub(crate) const PATH_ACK: u64 = 0x3e;
pub(crate) const PATH_ACK_ECN: u64 = 0x3f;
pub(crate) const PATH_ABANDON: u64 = 0x3e75;
pub(crate) const PATH_STATUS_BACKUP: u64 = 0x3e76;
pub(crate) const PATH_STATUS_AVAILABLE: u64 = 0x3e77;
pub(crate) const PATH_NEW_CONNECTION_ID: u64 = 0x3e78;
pub(crate) const PATH_RETIRE_CONNECTION_ID: u64 = 0x3e79;
pub(crate) const MAX_PATH_ID: u64 = 0x3e7a;
pub(crate) const PATHS_BLOCKED: u64 = 0x3e7b;
pub(crate) const PATH_CIDS_BLOCKED: u64 = 0x3e7c;
pub(crate) const ADDRESSES: u64 = 0xebb7_1de1;
pub(crate) const PSP_KEYS: u64 = 0xebb7_1de5;

pub(crate) const MAX_VARINT: u64 = (1 << 62) - 1;

/// Every frame is a type, then varints, then byte strings.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) kind: u64,
    pub(crate) numbers: Vec<u64>,
    pub(crate) strings: Vec<Vec<u8>>,
}

/// What a stream holds. No byte is 0, so that wiped memory never passes for data.
pub(crate) fn content(stream: u64, range: Range<u64>) -> Vec<u8> {
    let mix = |offset: u64| (offset ^ stream << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    range.map(|at| ((mix(at) >> 56) as u8).max(1)).collect()
}

impl Frame {
    pub(crate) fn new(kind: u64, numbers: &[u64]) -> Self {
        Self {
            kind,
            numbers: numbers.to_vec(),
            strings: Vec::new(),
        }
    }

    /// Appends bytes as they are.
    pub(crate) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.strings.push(bytes.to_vec());
        self
    }

    /// Appends a length and bytes.
    pub(crate) fn data(mut self, data: &[u8]) -> Self {
        self.numbers.push(data.len() as u64);
        self.bytes(data)
    }

    pub(crate) fn ping() -> Self {
        Self::new(PING, &[])
    }

    pub(crate) fn padding(len: usize) -> Self {
        Self::new(PADDING, &[]).bytes(&vec![0; len - 1])
    }

    pub(crate) fn crypto(offset: u64, data: &[u8]) -> Self {
        Self::new(CRYPTO, &[offset]).data(data)
    }

    pub(crate) fn datagram(data: &[u8]) -> Self {
        Self::new(DATAGRAM, &[]).data(data)
    }

    /// Part of the stream's [`content`].
    pub(crate) fn stream(id: u64, range: Range<u64>) -> Self {
        Self::new(STREAM, &[id, range.start]).data(&content(id, range))
    }

    pub(crate) fn fin(mut self) -> Self {
        self.kind = STREAM_FIN;
        self
    }

    pub(crate) fn new_connection_id(sequence: u64, retire_prior_to: u64, id: &[u8]) -> Self {
        Self::new(NEW_CONNECTION_ID, &[sequence, retire_prior_to])
            .bytes(&[id.len() as u8])
            .bytes(id)
            .bytes(&u128::from(!sequence).to_be_bytes())
    }

    /// Acknowledges `numbers`, of which there is at least one.
    pub(crate) fn ack(numbers: &BTreeSet<u64>) -> Self {
        let descending: Vec<_> = numbers.iter().rev().copied().collect();
        let runs: Vec<_> = descending
            .chunk_by(|above, next| above - 1 == *next)
            .collect();
        let extra = |run: &[u64]| run.len() as u64 - 1;
        let mut fields = vec![runs[0][0], 0, runs.len() as u64 - 1, extra(runs[0])];
        for pair in runs.windows(2) {
            fields.extend([pair[0][0] - extra(pair[0]) - pair[1][0] - 2, extra(pair[1])]);
        }
        Self::new(ACK, &fields)
    }

    /// The multipath form of an ACK, NEW_CONNECTION_ID or RETIRE_CONNECTION_ID frame.
    pub(crate) fn for_path(mut self, path: u64) -> Self {
        self.kind = match self.kind {
            ACK | ACK_ECN => self.kind - ACK + PATH_ACK,
            _ => self.kind - NEW_CONNECTION_ID + PATH_NEW_CONNECTION_ID,
        };
        self.numbers.insert(0, path);
        self
    }

    /// The packets that an ACK frame names; none for another frame.
    pub(crate) fn acked(&self) -> Vec<RangeInclusive<u64>> {
        let (ACK | ACK_ECN, &[largest, _, count, first, ref rest @ ..]) =
            (self.kind, &self.numbers[..])
        else {
            return Vec::new();
        };
        let mut ranges = vec![largest - first..=largest];
        for pair in rest.chunks(2).take(count as usize) {
            let largest = ranges[ranges.len() - 1].start() - pair[0] - 2;
            ranges.push(largest - pair[1]..=largest);
        }
        ranges
    }

    /// The stream and the range of a STREAM frame.
    pub(crate) fn piece(&self) -> Option<(u64, Range<u64>)> {
        match (self.kind, &self.numbers[..]) {
            (STREAM | STREAM_FIN, &[id, offset, len]) => Some((id, offset..offset + len)),
            _ => None,
        }
    }
}

pub(crate) fn varint(value: u64, reversed: bool) -> Vec<u8> {
    let code = (0..4).find(|code| value >> ((8 << code) - 2) == 0).unwrap();
    let tagged = match reversed {
        true => value << 2 | code,
        false => value | code << ((8 << code) - 2),
    };
    tagged.to_be_bytes()[8 - (1 << code)..].to_vec()
}

/// A payload whose reader meets `frames` in order. Reversed, the last one starts the payload.
pub(crate) fn encode(frames: &[Frame], reversed: bool) -> Vec<u8> {
    let mut fields = Vec::new();
    for frame in frames {
        fields.push(varint(frame.kind, reversed));
        fields.extend(frame.numbers.iter().map(|n| varint(*n, reversed)));
        fields.extend(frame.strings.iter().cloned());
    }
    if reversed {
        fields.reverse();
    }
    fields.concat()
}

/// Reads what the product wrote, and panics if that is malformed.
pub(crate) struct Cursor<'a> {
    pub(crate) rest: &'a [u8],
    pub(crate) reversed: bool,
}

impl<'a> Cursor<'a> {
    pub(crate) fn take(&mut self, len: u64) -> &'a [u8] {
        let taken = match self.reversed {
            true => self.rest.split_off(self.rest.len() - len as usize..),
            false => self.rest.split_off(..len as usize),
        };
        taken.expect("a whole field")
    }

    pub(crate) fn short_string(&mut self) -> &'a [u8] {
        let len = self.take(1)[0];
        self.take(len.into())
    }

    pub(crate) fn varint(&mut self) -> u64 {
        let code = match self.reversed {
            true => self.rest[self.rest.len() - 1] & 3,
            false => self.rest[0] >> 6,
        };
        let raw = big_endian(self.take(1 << code));
        match self.reversed {
            true => raw >> 2,
            false => raw & ((1 << ((8 << code) - 2)) - 1),
        }
    }

    fn fields(&mut self, kind: u64, count: u64) -> Frame {
        Frame::new(kind, &Vec::from_iter((0..count).map(|_| self.varint())))
    }

    fn data(&mut self, frame: Frame, has_length: bool) -> Frame {
        let len = match has_length {
            true => self.varint(),
            false => self.rest.len() as u64,
        };
        frame.data(self.take(len))
    }

    fn frame(&mut self) -> Frame {
        let plain = match self.varint() {
            kind @ (PATH_ACK | PATH_ACK_ECN) => kind - PATH_ACK + ACK,
            PATH_NEW_CONNECTION_ID => NEW_CONNECTION_ID,
            kind => return self.frame_of(kind),
        };
        let path = self.varint();
        self.frame_of(plain).for_path(path)
    }

    fn frame_of(&mut self, kind: u64) -> Frame {
        let numbers = match kind {
            MAX_PATH_ID | PATHS_BLOCKED | ADDRESSES | PSP_KEYS => 1,
            PATH_ABANDON
            | PATH_CIDS_BLOCKED
            | PATH_STATUS_BACKUP
            | PATH_STATUS_AVAILABLE
            | PATH_RETIRE_CONNECTION_ID => 2,
            PADDING | PING | NEW_TOKEN | HANDSHAKE_DONE | IMMEDIATE_ACK => 0,
            PATH_CHALLENGE | PATH_RESPONSE | 0x30 | DATAGRAM => 0,
            0x08..=0x0f => 1 + (kind >> 2 & 1),
            CRYPTO | MAX_DATA | DATA_BLOCKED | RETIRE_CONNECTION_ID | APPLICATION_CLOSE => 1,
            MAX_STREAMS_BIDI | MAX_STREAMS_UNI | STREAMS_BLOCKED_BIDI | STREAMS_BLOCKED_UNI => 1,
            STOP_SENDING | MAX_STREAM_DATA | STREAM_DATA_BLOCKED => 2,
            NEW_CONNECTION_ID | TRANSPORT_CLOSE => 2,
            RESET_STREAM => 3,
            ACK | ACK_ECN | ACK_FREQUENCY => 4,
            _ => panic!("a frame of type {kind:#x}"),
        };
        let mut frame = self.fields(kind, numbers);
        match kind {
            ACK | ACK_ECN => {
                let more = 2 * frame.numbers[2] + 3 * (kind - ACK);
                frame.numbers.extend(self.fields(kind, more).numbers);
                frame
            }
            0x08..=0x0f => {
                frame.kind |= STREAM;
                frame.numbers.resize(2, 0);
                self.data(frame, kind & 2 != 0)
            }
            0x30 => self.data(Frame::new(DATAGRAM, &[]), false),
            CRYPTO | NEW_TOKEN | TRANSPORT_CLOSE | APPLICATION_CLOSE | DATAGRAM => {
                self.data(frame, true)
            }
            ADDRESSES | PSP_KEYS => self.data(frame, true),
            NEW_CONNECTION_ID => {
                let id = self.short_string();
                let frame = frame.bytes(&[id.len() as u8]).bytes(id);
                frame.bytes(self.take(16))
            }
            PATH_CHALLENGE | PATH_RESPONSE => frame.bytes(self.take(8)),
            _ => frame,
        }
    }
}

/// The frames of a payload in the order of reading, without padding.
pub(crate) fn decode(rest: &[u8], reversed: bool) -> Vec<Frame> {
    let mut cursor = Cursor { rest, reversed };
    let frames = std::iter::from_fn(|| (!cursor.rest.is_empty()).then(|| cursor.frame()));
    frames.filter(|frame| frame.kind != PADDING).collect()
}

pub(crate) fn big_endian(bytes: &[u8]) -> u64 {
    let shift_in = |value, byte: &u8| value << 8 | u64::from(*byte);
    bytes.iter().fold(0, shift_in)
}
