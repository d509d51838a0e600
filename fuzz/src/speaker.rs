//! Makes a peer's frames from the fuzzer's choices: sensible at first, and then of any kind.

use std::collections::BTreeMap;

use ebbtide_proto::fuzzing::Piece;

use crate::Input;
use crate::peer::frame::*;

/// Keeps a run short, and the harness's own memory small beside the target's.
const SENT_BYTES: u64 = 2 << 20;

/// Each type with its fields: `s` is a stream, `p` a path, `n` a number, `0` no further ranges,
/// `d` data after its length, `8` eight bytes, `c` a connection ID and its token.
const SHAPES: [(u64, &str); 38] = [
    (PING, ""),
    (PADDING, ""),
    (MAX_DATA, "n"),
    (MAX_STREAM_DATA, "sn"),
    (MAX_STREAMS_BIDI, "n"),
    (MAX_STREAMS_UNI, "n"),
    (DATA_BLOCKED, "n"),
    (STREAM_DATA_BLOCKED, "sn"),
    (STREAMS_BLOCKED_BIDI, "n"),
    (STREAMS_BLOCKED_UNI, "n"),
    (STOP_SENDING, "sn"),
    (DATAGRAM, "d"),
    (IMMEDIATE_ACK, ""),
    (RESET_STREAM, "snn"),
    (APPLICATION_CLOSE, "nd"),
    (TRANSPORT_CLOSE, "nnd"),
    (PATH_CHALLENGE, "8"),
    (PATH_RESPONSE, "8"),
    (NEW_CONNECTION_ID, "nnc"),
    (RETIRE_CONNECTION_ID, "n"),
    (ACK_FREQUENCY, "nnnn"),
    (PATH_ABANDON, "pn"),
    (PATH_STATUS_BACKUP, "pn"),
    (PATH_STATUS_AVAILABLE, "pn"),
    (PATH_NEW_CONNECTION_ID, "pnnc"),
    (PATH_RETIRE_CONNECTION_ID, "pn"),
    (MAX_PATH_ID, "n"),
    (PATHS_BLOCKED, "n"),
    (PATH_CIDS_BLOCKED, "pn"),
    (ACK, "nn0n"),
    (ACK_ECN, "nn0nnnn"),
    (PATH_ACK, "pnn0n"),
    (CRYPTO, "nd"),
    (NEW_TOKEN, "d"),
    (HANDSHAKE_DONE, ""),
    (ADDRESSES, "nd"),
    (PSP_KEYS, "nd"),
    (STREAM_FIN, "snd"),
];

pub(crate) const FRAME_TYPES: u8 = SHAPES.len() as u8;

pub(crate) struct Speaker {
    /// The streams that it names most.
    pub(crate) streams: Vec<u64>,
    /// Where the data of each has reached.
    ends: BTreeMap<u64, u64>,
    sent: u64,
}

impl Speaker {
    pub(crate) fn new(streams: Vec<u64>) -> Self {
        Self {
            streams,
            ends: BTreeMap::new(),
            sent: 0,
        }
    }

    pub(crate) fn stream(&self, input: &mut Input<'_>) -> u64 {
        match input.byte() {
            0xf0.. => input.number(),
            index => self.streams[usize::from(index) % self.streams.len()],
        }
    }

    pub(crate) fn end(&self, id: u64) -> u64 {
        self.ends.get(&id).copied().unwrap_or(0)
    }

    /// A stream's true content: what comes next, or beyond a gap, or again.
    pub(crate) fn data(&mut self, input: &mut Input<'_>) -> Frame {
        let (id, len) = (self.stream(input), length(input));
        let end = self.end(id);
        let start = match input.below(16) {
            0..9 => end,
            9..11 => end + input.word() as u64,
            11..14 => end.saturating_sub(input.word() as u64),
            14 => end.saturating_sub(len * input.below(32) as u64),
            _ => input.number(),
        };
        let frame = self.data_at(id, start, len);
        match input.below(16) {
            15 => frame.fin(),
            _ => frame,
        }
    }

    pub(crate) fn data_at(&mut self, id: u64, start: u64, len: u64) -> Frame {
        let (start, len) = (start.min(MAX_VARINT), len.min(SENT_BYTES - self.sent));
        self.sent += len;
        self.ends.insert(id, self.end(id).max(start + len));
        Frame::stream(id, start..start + len)
    }

    /// A well-formed frame of any type.
    pub(crate) fn any(&self, input: &mut Input<'_>) -> Frame {
        let (kind, shape) = input.pick(&SHAPES);
        let mut frame = Frame::new(kind, &[]);
        for field in shape.chars() {
            match field {
                's' => frame.numbers.push(self.stream(input)),
                'p' => frame.numbers.push(path(input)),
                'n' => frame.numbers.push(input.number()),
                '0' => frame.numbers.push(0),
                'd' => frame = frame.data(input.bytes()),
                '8' => frame = frame.bytes(&[input.byte(); 8]),
                _ => frame = with_id(frame),
            }
        }
        if kind == RESET_STREAM && !input.flag() {
            frame.numbers[2] = (self.end(frame.numbers[0]) + frame.numbers[2]).min(MAX_VARINT);
        }
        frame
    }
}

/// The length of some stream data. Half are what fills an ordinary packet.
pub(crate) fn length(input: &mut Input<'_>) -> u64 {
    match input.byte() {
        even if even % 2 == 0 => 1100,
        odd => {
            [0, 1, 7, 40, 600, 4090, 5000, 16_000][usize::from(odd / 2 % 8)] + u64::from(odd / 16)
        }
    }
}

fn path(input: &mut Input<'_>) -> u64 {
    match input.byte() {
        0xe0.. => input.number(),
        low => u64::from(low % 4),
    }
}

/// Adds a connection ID that depends on the frame's path and sequence number, and a token.
pub(crate) fn with_id(frame: Frame) -> Frame {
    let named = frame.numbers[..frame.numbers.len() - 1].iter();
    let id = named.fold(0u64, |id, number| id.rotate_left(32) ^ number);
    let token = u128::from(!id).to_be_bytes();
    frame.bytes(&[8]).bytes(&id.to_be_bytes()).bytes(&token)
}

pub(crate) fn piece(frame: &Frame) -> Option<Piece> {
    let (stream, offset) = match frame.piece() {
        Some((id, range)) => (Some(id), range.start),
        None => (frame.kind == DATAGRAM).then_some((None, 0))?,
    };
    Some(Piece {
        stream,
        offset,
        data: frame.strings[0].clone(),
        fin: frame.kind == STREAM_FIN,
    })
}

/// Encodes `frames`. If `is_terse`, a last STREAM frame leaves out what it can.
pub(crate) fn payload(frames: &[Frame], reversed: bool, is_terse: bool) -> Vec<u8> {
    let mut frames = frames.to_vec();
    if let Some(last) = frames.last_mut().filter(|_| is_terse)
        && let Some((_, range)) = last.piece()
    {
        let (flags, numbers) = if range.start == 0 { (6, 1) } else { (2, 2) };
        last.kind -= flags;
        last.numbers.truncate(numbers);
    }
    encode(&frames, reversed)
}

/// One frame of each type.
pub fn every_frame(reversed: bool) -> impl Iterator<Item = Vec<u8>> {
    (0..FRAME_TYPES).map(move |index| {
        let frame = Speaker::new(vec![4]).any(&mut Input(&[index, 3, 3, 3, 3, 3, 3, 3]));
        encode(&[frame], reversed)
    })
}
