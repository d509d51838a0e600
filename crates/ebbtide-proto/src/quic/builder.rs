//! Lays frames out in a packet.
//!
//! Forward packets fill from the front. In a reversed one, STREAM frames fill from the front, so
//! that data starts the payload, and all other frames from the back; finishing closes the gap.

use crate::crypto::keys::Layout;
use crate::recovery::sent::{SentFrame, SentPackets};
use crate::stream::{DataSink, Offer};
use crate::tuning::LARGE_FRAME;
use crate::wire::cursor::{Encode, Sink, Writer};
use crate::wire::frame::{Chunk, StreamHead};
use crate::wire::header::{Invariants, PacketKind, TAG_LEN, long_first_byte};
use crate::wire::protected::{self, Extension};
use crate::wire::varint::varint_len;
use crate::{ConnectionId, Version};

/// A piece of a longer stream that is smaller than this is not worth its frame.
const MIN_PIECE: usize = 32;
/// A long header's Length always takes two bytes, since it is written last.
const LENGTH_LEN: usize = 2;

/// What goes in a packet's header.
pub(crate) struct Header<'a> {
    pub(crate) kind: PacketKind,
    pub(crate) version: Version,
    /// The first byte of a short header, but for the packet number's length.
    pub(crate) short_bits: u8,
    pub(crate) destination: &'a ConnectionId,
    pub(crate) source: &'a ConnectionId,
    pub(crate) token: &'a [u8],
    pub(crate) number: u64,
    pub(crate) number_len: usize,
}

/// A packet that is being filled, apart from its buffer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Draft {
    pub(crate) kind: PacketKind,
    pub(crate) number: u64,
    pub(crate) ack_eliciting: bool,
    pub(crate) in_psp: bool,
    reversed: bool,
    pn_offset: usize,
    number_len: usize,
    extension: Option<Extension>,
    has_stream: bool,
    /// Frames lie before `front` and in `back..end`.
    front: usize,
    back: usize,
    end: usize,
    max_len: usize,
}

pub(crate) struct Builder<'a> {
    buffer: &'a mut [u8],
    pub(crate) draft: Draft,
}

/// A packet that is ready to be sealed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Built {
    pub(crate) len: usize,
    pub(crate) layout: Layout,
}

impl<'a> Builder<'a> {
    /// Starts a packet that may fill `buffer`, unless that is too small for one.
    #[inline]
    pub(crate) fn new(buffer: &'a mut [u8], header: &Header<'_>) -> Option<Self> {
        let extended = header.kind.is_extended(header.version);
        let pn_offset = header.len();
        let end = buffer.len().checked_sub(TAG_LEN)?;
        if end < pn_offset + protected::sample_distance(extended) {
            return None;
        }
        header.write(&mut Writer::<false>(buffer));
        let mut draft = Draft {
            kind: header.kind,
            number: header.number,
            ack_eliciting: false,
            in_psp: false,
            reversed: header.version.is_reversed(),
            pn_offset,
            number_len: header.number_len,
            extension: extended.then_some(Extension::NONE),
            has_stream: false,
            front: 0,
            back: end,
            end,
            max_len: buffer.len(),
        };
        draft.front = draft.header_len();
        Some(Self { buffer, draft })
    }

    /// The same for a packet inside PSP, whose headers are written once it is finished.
    pub(crate) fn in_psp(
        buffer: &'a mut [u8],
        header_len: usize,
        number: u64,
        reversed: bool,
    ) -> Option<Self> {
        const NUMBER_LEN: usize = 4;
        let end = buffer.len().checked_sub(TAG_LEN)?;
        let draft = Draft {
            kind: PacketKind::OneRtt,
            number,
            ack_eliciting: false,
            in_psp: true,
            reversed,
            pn_offset: header_len - NUMBER_LEN,
            number_len: NUMBER_LEN,
            extension: None,
            has_stream: false,
            front: header_len,
            back: end,
            end,
            max_len: buffer.len(),
        };
        (header_len < end).then_some(Self { buffer, draft })
    }

    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.draft.back - self.draft.front
    }

    /// Adds a frame that needs no acknowledgement, if it fits.
    pub(crate) fn push_passive(&mut self, frame: &impl Encode) -> bool {
        let (len, draft) = (frame.encoded_len(), &mut self.draft);
        if len > draft.back - draft.front {
            return false;
        }
        frame.write(&mut self.buffer[draft.front..draft.back], draft.reversed);
        match draft.reversed {
            true => draft.back -= len,
            false => draft.front += len,
        }
        true
    }

    /// Adds an ack-eliciting frame, if it fits.
    pub(crate) fn push(&mut self, frame: &impl Encode) -> bool {
        let fits = self.push_passive(frame);
        self.draft.ack_eliciting |= fits;
        fits
    }

    /// Gathers the frames within the draft's length, so that another packet can follow it.
    pub(crate) fn compact(self) -> Draft {
        let draft = self.draft;
        self.buffer.copy_within(draft.back..draft.end, draft.front);
        Draft {
            back: draft.front,
            end: draft.front + draft.end - draft.back,
            ..draft
        }
    }
}

impl Header<'_> {
    /// The length up to the packet number.
    #[inline]
    fn len(&self) -> usize {
        let long = 1 + 4 + 1 + self.destination.len() + 1 + self.source.len() + LENGTH_LEN;
        match self.kind {
            PacketKind::OneRtt => 1 + self.destination.len(),
            PacketKind::Initial => long + varint_len(self.token.len() as u64) + self.token.len(),
            PacketKind::ZeroRtt | PacketKind::Handshake => long,
        }
    }

    #[inline]
    fn write(&self, out: &mut impl Sink) {
        let number_code = self.number_len as u8 - 1;
        if self.kind == PacketKind::OneRtt {
            out.bytes(&[self.short_bits | number_code]);
            return out.bytes(self.destination);
        }
        let invariants = Invariants {
            first: long_first_byte(Some(self.kind), self.version) | number_code,
            version: self.version.number(),
            destination: self.destination,
            source: self.source,
            rest: &[],
        };
        invariants.write(out);
        if self.kind == PacketKind::Initial {
            out.prefixed(self.token);
        }
    }
}

impl Draft {
    #[inline]
    fn header_len(&self) -> usize {
        self.pn_offset + self.number_len + self.extension.map_or(0, |extension| extension.len())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.front == self.header_len() && self.back == self.end
    }

    /// The packet's length if it is finished as it is.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        let sample_start = self.pn_offset + protected::sample_distance(self.extension.is_some());
        (self.front + self.end - self.back).max(sample_start) + TAG_LEN
    }

    /// Completes the packet in the buffer that it was started in, padded to `min_len` or as near
    /// to that as the buffer allowed.
    #[inline]
    pub(crate) fn finish(&self, buffer: &mut [u8], min_len: usize) -> Built {
        let len = self.len().max(min_len.min(self.max_len));
        let tail_start = len - TAG_LEN - (self.end - self.back);
        if self.back != tail_start {
            buffer.copy_within(self.back..self.end, tail_start);
        }
        if self.front != tail_start {
            buffer[self.front..tail_start].fill(0);
        }
        if self.kind != PacketKind::OneRtt {
            let length = 0x4000 | (len - self.pn_offset) as u16;
            buffer[self.pn_offset - LENGTH_LEN..self.pn_offset]
                .copy_from_slice(&length.to_be_bytes());
        }
        protected::write_fields(
            &mut buffer[self.pn_offset..],
            self.number,
            self.number_len,
            self.extension,
        );
        let layout = Layout {
            pn_offset: self.pn_offset,
            header_len: self.header_len(),
            extended: self.extension.is_some(),
        };
        Built { len, layout }
    }
}

/// Takes STREAM frames into a packet, and records them.
pub(crate) struct StreamSink<'a, 'b> {
    pub(crate) builder: &'a mut Builder<'b>,
    pub(crate) sent: &'a mut SentPackets,
    /// Whether quiceh's rules apply, so that a packet holds one STREAM frame and nothing else.
    pub(crate) strict: bool,
}

impl DataSink for StreamSink<'_, '_> {
    #[inline]
    fn room(&self, offer: &Offer) -> Option<usize> {
        let draft = &self.builder.draft;
        let chunk = Chunk {
            id: offer.id,
            offset: offer.offset,
            len: 0,
            fin: false,
        };
        let mut overhead = StreamHead {
            chunk,
            with_len: false,
        }
        .encoded_len();
        if draft.extension.is_some() && !draft.has_stream {
            overhead += Extension::new(offer.id, offer.offset).len() - Extension::NONE.len();
        } else if draft.reversed && draft.has_stream {
            overhead += varint_len(self.builder.room() as u64);
        }
        if self.strict {
            // The same frame must fit again when the packet number has grown longer.
            overhead += 4 - draft.number_len;
        }
        let room = self.builder.room().checked_sub(overhead)?;
        let whole = offer.len <= room as u64;
        let allowed = match (self.strict, draft.reversed && draft.has_stream) {
            (true, _) => draft.is_empty(),
            // Only a packet's first frame lands in place, so bulk data waits to be first.
            (false, true) => {
                (whole || offer.copied_anyway) && offer.len.min(room as u64) < LARGE_FRAME as u64
            }
            (false, false) => true,
        };
        (allowed && (whole || room >= MIN_PIECE)).then_some(room)
    }

    #[inline]
    fn put(&mut self, chunk: Chunk) -> &mut [u8] {
        self.sent.record_frame(SentFrame::Stream(chunk));
        let Builder { buffer, draft } = &mut *self.builder;
        let len = chunk.len as usize;
        let first = !std::mem::replace(&mut draft.has_stream, true);
        draft.ack_eliciting = true;

        if draft.reversed {
            if first && draft.extension.is_some() {
                draft.extension = Some(Extension::new(chunk.id, chunk.offset));
                draft.front = draft.header_len();
            }
            let head = StreamHead {
                chunk,
                with_len: !first,
            };
            let start = draft.front;
            draft.front += len + head.encoded_len();
            head.write(&mut buffer[..draft.front], true);
            return &mut buffer[start..][..len];
        }

        let mut head = StreamHead {
            chunk,
            with_len: true,
        };
        if draft.front + head.encoded_len() + len > draft.back {
            // Without a length the data runs to the packet's end, so any slack goes before it.
            head.with_len = false;
            let start = draft.back - len - head.encoded_len();
            if draft.front != start {
                buffer[draft.front..start].fill(0);
            }
            draft.front = start;
        }
        head.write(&mut buffer[draft.front..], false);
        draft.front += head.encoded_len() + len;
        &mut buffer[draft.front - len..draft.front]
    }
}
