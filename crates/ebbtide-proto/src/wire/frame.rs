//! Frames (RFC 9000 §19, RFC 9221, RFC 10069, draft-ietf-quic-ack-frequency), in either direction.

use super::ack::{Ack, AckRanges};
use super::connection_id::{ConnectionId, ResetToken};
use super::cursor::{Encode, Reader, Sink};
use super::multipath::PathFrame;
use super::psp::{KeySet, PSP_KEYS};
use super::varint::VarInt;
use crate::error::{Code, TransportError};
use crate::limits::{CLOSE_REASON_BYTES, MAX_STREAM_COUNT};
use crate::stream::{Dir, StreamId};

const STREAM: u64 = 0x08;
const STREAM_FIN: u64 = 1;
const STREAM_LEN: u64 = 2;
const STREAM_OFF: u64 = 4;
/// Our own, which a client asks for with the transport parameter of the same number.
pub(super) const ADDRESSES: u64 = 0xebb7_1de1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// A run of this many PADDING frames.
    Padding(usize),
    Ping,
    Ack(Ack<AckRanges<'a>>),
    ResetStream {
        id: StreamId,
        code: VarInt,
        final_size: u64,
    },
    StopSending {
        id: StreamId,
        code: VarInt,
    },
    Crypto {
        offset: u64,
        data: &'a [u8],
    },
    NewToken(&'a [u8]),
    Stream(Chunk, &'a [u8]),
    MaxData(u64),
    MaxStreamData(StreamId, u64),
    MaxStreams(Dir, u64),
    DataBlocked(u64),
    StreamDataBlocked(StreamId, u64),
    StreamsBlocked(Dir, u64),
    NewConnectionId(NewConnectionId),
    RetireConnectionId(u64),
    PathChallenge([u8; 8]),
    PathResponse([u8; 8]),
    Close(Close<'a>),
    HandshakeDone,
    ImmediateAck,
    Datagram(&'a [u8]),
    AckFrequency(AckFrequency),
    /// A multipath frame and its path ID, which has yet to be checked.
    Path(u64, PathFrame<'a>),
    /// A sequence number, and a server's further addresses.
    Addresses(u64, &'a [u8]),
    /// A sequence number, and a set of PSP associations.
    PspKeys(u64, KeySet<'a>),
}

/// A piece of a stream: what a STREAM frame says about its data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Chunk {
    pub(crate) id: StreamId,
    pub(crate) offset: u64,
    pub(crate) len: u32,
    pub(crate) fin: bool,
}

impl Chunk {
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct NewConnectionId {
    pub(crate) sequence: u64,
    pub(crate) retire_prior_to: u64,
    pub(crate) id: ConnectionId,
    pub(crate) reset_token: ResetToken,
}

impl NewConnectionId {
    pub(super) fn read<const R: bool>(from: &mut Reader<'_, R>) -> Option<Self> {
        let sequence = from.varint()?;
        Some(Self {
            sequence,
            retire_prior_to: from.varint().filter(|prior| *prior <= sequence)?,
            id: ConnectionId::new(from.short_prefixed().filter(|id| !id.is_empty())?)?,
            reset_token: from.array()?,
        })
    }

    pub(super) fn encode_fields(&self, out: &mut impl Sink) {
        out.varint(self.sequence);
        out.varint(self.retire_prior_to);
        out.short_prefixed(&self.id);
        out.bytes(&self.reset_token);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Close<'a> {
    pub(crate) code: u64,
    /// The frame to blame for a transport error; `None` when the application closes.
    pub(crate) frame_type: Option<u64>,
    pub(crate) reason: &'a [u8],
}

impl Close<'_> {
    /// As much of a reason as we send. Text is cut between characters.
    pub(crate) fn bounded(reason: &[u8]) -> &[u8] {
        &reason[..match std::str::from_utf8(reason) {
            Ok(text) => text.floor_char_boundary(CLOSE_REASON_BYTES),
            Err(_) => reason.len().min(CLOSE_REASON_BYTES),
        }]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct AckFrequency {
    pub(crate) sequence: u64,
    pub(crate) threshold: u64,
    pub(crate) max_delay_micros: u64,
    pub(crate) reordering: u64,
}

impl<'a> Frame<'a> {
    /// The frame's type, leaving out the flags that only describe its encoding.
    pub(crate) fn type_code(&self) -> u64 {
        match self {
            Self::Padding(_) => 0x00,
            Self::Ping => 0x01,
            Self::Ack(_) => 0x02,
            Self::ResetStream { .. } => 0x04,
            Self::StopSending { .. } => 0x05,
            Self::Crypto { .. } => 0x06,
            Self::NewToken(_) => 0x07,
            Self::Stream(..) => STREAM,
            Self::MaxData(_) => 0x10,
            Self::MaxStreamData(..) => 0x11,
            Self::MaxStreams(dir, _) => 0x12 + *dir as u64,
            Self::DataBlocked(_) => 0x14,
            Self::StreamDataBlocked(..) => 0x15,
            Self::StreamsBlocked(dir, _) => 0x16 + *dir as u64,
            Self::NewConnectionId(_) => 0x18,
            Self::RetireConnectionId(_) => 0x19,
            Self::PathChallenge(_) => 0x1a,
            Self::PathResponse(_) => 0x1b,
            Self::Close(close) => 0x1c + u64::from(close.frame_type.is_none()),
            Self::HandshakeDone => 0x1e,
            Self::ImmediateAck => 0x1f,
            Self::Datagram(_) => 0x31,
            Self::AckFrequency(_) => 0xaf,
            Self::Path(_, frame) => frame.type_code(),
            Self::Addresses(..) => ADDRESSES,
            Self::PspKeys(..) => PSP_KEYS,
        }
    }

    pub(crate) fn is_ack_eliciting(&self) -> bool {
        !matches!(
            self,
            Self::Padding(_) | Self::Ack(_) | Self::Path(_, PathFrame::Ack(_)) | Self::Close(_)
        )
    }

    /// Whether the frame may test a path without moving the connection to it (RFC 9000 §9.1).
    pub(crate) fn is_probing(&self) -> bool {
        use Frame::{NewConnectionId, Padding, PathChallenge, PathResponse};
        matches!(
            self,
            Padding(_)
                | PathChallenge(_)
                | PathResponse(_)
                | NewConnectionId(_)
                | Self::Path(_, PathFrame::NewConnectionId(_))
        )
    }

    fn read<const R: bool>(code: u64, from: &mut Reader<'a, R>) -> Option<Self> {
        let dir = if code & 1 == 0 { Dir::Bi } else { Dir::Uni };
        let stream_count = |count: &u64| *count <= MAX_STREAM_COUNT;
        Some(match code {
            0x00 => Self::Padding(1 + from.zeros()),
            0x01 => Self::Ping,
            0x02 | 0x03 => Self::Ack(Ack::read(from, code == 0x03)?),
            0x04 => Self::ResetStream {
                id: StreamId(from.varint()?),
                code: VarInt(from.varint()?),
                final_size: from.varint()?,
            },
            0x05 => Self::StopSending {
                id: StreamId(from.varint()?),
                code: VarInt(from.varint()?),
            },
            0x06 => {
                let (offset, data) = (from.varint()?, from.prefixed()?);
                VarInt::from_u64(offset + data.len() as u64).ok()?;
                Self::Crypto { offset, data }
            }
            0x07 => Self::NewToken(from.prefixed().filter(|token| !token.is_empty())?),
            0x08..=0x0f => {
                let (chunk, data) = read_stream(code, from)?;
                Self::Stream(chunk, data)
            }
            0x10 => Self::MaxData(from.varint()?),
            0x11 => Self::MaxStreamData(StreamId(from.varint()?), from.varint()?),
            0x12 | 0x13 => Self::MaxStreams(dir, from.varint().filter(stream_count)?),
            0x14 => Self::DataBlocked(from.varint()?),
            0x15 => Self::StreamDataBlocked(StreamId(from.varint()?), from.varint()?),
            0x16 | 0x17 => Self::StreamsBlocked(dir, from.varint().filter(stream_count)?),
            0x18 => Self::NewConnectionId(NewConnectionId::read(from)?),
            0x19 => Self::RetireConnectionId(from.varint()?),
            0x1a => Self::PathChallenge(from.array()?),
            0x1b => Self::PathResponse(from.array()?),
            0x1c | 0x1d => Self::Close(Close {
                code: from.varint()?,
                frame_type: if code == 0x1c {
                    Some(from.varint()?)
                } else {
                    None
                },
                reason: from.prefixed()?,
            }),
            0x1e => Self::HandshakeDone,
            0x1f => Self::ImmediateAck,
            0x30 => Self::Datagram(from.rest()),
            0x31 => Self::Datagram(from.prefixed()?),
            0xaf => Self::AckFrequency(AckFrequency {
                sequence: from.varint()?,
                threshold: from.varint()?,
                max_delay_micros: from.varint()?,
                reordering: from.varint()?,
            }),
            ADDRESSES => Self::Addresses(from.varint()?, from.prefixed()?),
            PSP_KEYS => Self::PspKeys(from.varint()?, KeySet(from.prefixed()?)),
            _ => Self::Path(from.varint()?, PathFrame::read(code, from)?),
        })
    }
}

#[inline(always)]
fn read_stream<'a, const R: bool>(
    code: u64,
    from: &mut Reader<'a, R>,
) -> Option<(Chunk, &'a [u8])> {
    let id = StreamId(from.varint()?);
    let offset = if code & STREAM_OFF != 0 {
        from.varint()?
    } else {
        0
    };
    let data = if code & STREAM_LEN != 0 {
        from.prefixed()?
    } else {
        from.rest()
    };
    let chunk = Chunk {
        id,
        offset,
        len: data.len() as u32,
        fin: code & STREAM_FIN != 0,
    };
    (chunk.end() <= VarInt::MAX.0).then_some((chunk, data))
}

/// The STREAM frame that makes up the whole of `payload`, as in nearly every packet of a transfer.
#[inline(always)]
pub(crate) fn sole_stream_frame(payload: &[u8], reversed: bool) -> Option<(Chunk, &[u8])> {
    #[inline(always)]
    fn read<const R: bool>(mut from: Reader<'_, R>) -> Option<(Chunk, &[u8])> {
        let code = from.varint().filter(|code| code & !7 == STREAM)?;
        read_stream(code, &mut from).filter(|_| from.is_empty())
    }
    match reversed {
        true => read(Reader::<true>(payload)),
        false => read(Reader::<false>(payload)),
    }
}

impl Encode for Frame<'_> {
    fn encode(&self, out: &mut impl Sink) {
        let mut fields = |fields: &[u64]| {
            out.varint(self.type_code());
            fields.iter().for_each(|field| out.varint(*field));
        };
        match *self {
            Self::Padding(run) => (0..run).for_each(|_| out.bytes(&[0])),
            Self::Ping | Self::HandshakeDone | Self::ImmediateAck => fields(&[]),
            Self::Ack(ref ack) => ack.encode(out),
            Self::ResetStream {
                id,
                code,
                final_size,
            } => fields(&[id.0, code.0, final_size]),
            Self::StopSending { id, code } => fields(&[id.0, code.0]),
            Self::Path(id, ref frame) => frame.encode(id, out),
            Self::Crypto { offset, data }
            | Self::Addresses(offset, data)
            | Self::PspKeys(offset, KeySet(data)) => {
                fields(&[offset]);
                out.prefixed(data);
            }
            Self::NewToken(data) | Self::Datagram(data) => {
                fields(&[]);
                out.prefixed(data);
            }
            Self::Stream(chunk, data) => {
                StreamHead {
                    chunk,
                    with_len: true,
                }
                .encode(out);
                out.bytes(data);
            }
            Self::MaxData(value)
            | Self::MaxStreams(_, value)
            | Self::DataBlocked(value)
            | Self::StreamsBlocked(_, value)
            | Self::RetireConnectionId(value) => fields(&[value]),
            Self::MaxStreamData(id, limit) | Self::StreamDataBlocked(id, limit) => {
                fields(&[id.0, limit]);
            }
            Self::NewConnectionId(new) => {
                fields(&[]);
                new.encode_fields(out);
            }
            Self::PathChallenge(data) | Self::PathResponse(data) => {
                fields(&[]);
                out.bytes(&data);
            }
            Self::Close(close) => {
                match close.frame_type {
                    Some(frame_type) => fields(&[close.code, frame_type]),
                    None => fields(&[close.code]),
                }
                out.prefixed(close.reason);
            }
            Self::AckFrequency(f) => {
                fields(&[f.sequence, f.threshold, f.max_delay_micros, f.reordering]);
            }
        }
    }
}

/// A STREAM frame without its data, which the sender copies in separately.
pub(crate) struct StreamHead {
    pub(crate) chunk: Chunk,
    pub(crate) with_len: bool,
}

impl Encode for StreamHead {
    #[inline(always)]
    fn encode(&self, out: &mut impl Sink) {
        let Chunk {
            id,
            offset,
            len,
            fin,
        } = self.chunk;
        let flag = |set: bool, bit: u64| if set { bit } else { 0 };
        let flags = flag(offset != 0, STREAM_OFF) | flag(self.with_len, STREAM_LEN);
        out.varint(STREAM | flags | flag(fin, STREAM_FIN));
        out.varint(id.0);
        if offset != 0 {
            out.varint(offset);
        }
        if self.with_len {
            out.varint(len.into());
        }
    }
}

/// The frames of a packet's plaintext. An error ends the iteration.
#[derive(Debug, Clone)]
pub(crate) struct Frames<'a> {
    rest: &'a [u8],
    reversed: bool,
}

impl<'a> Frames<'a> {
    pub(crate) fn new(payload: &'a [u8], reversed: bool) -> Self {
        Self {
            rest: payload,
            reversed,
        }
    }

    pub(crate) fn bytes_left(&self) -> usize {
        self.rest.len()
    }

    fn read<const R: bool>(&mut self) -> Result<Frame<'a>, TransportError> {
        let mut from = Reader::<R>(std::mem::take(&mut self.rest));
        let malformed = || Code::FRAME_ENCODING_ERROR.because("unknown or malformed frame");
        let code = from.varint().ok_or_else(malformed)?;
        let frame = Frame::read(code, &mut from).ok_or_else(|| malformed().in_frame(code))?;
        self.rest = from.0;
        Ok(frame)
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Result<Frame<'a>, TransportError>;

    fn next(&mut self) -> Option<Self::Item> {
        match (self.rest.is_empty(), self.reversed) {
            (true, _) => None,
            (false, true) => Some(self.read::<true>()),
            (false, false) => Some(self.read::<false>()),
        }
    }
}
