//! [Runs](crate::quic::run) inside PSP.

use std::ops::Range;

use crate::psp::header::{HEADER_LEN, IV_AT};
use crate::psp::{Opener, Reason, Sealer};
use crate::quic::landing::{Landing, MAX_LEAD};
use crate::quic::run::MIN_PACKET;
use crate::quic::run::incoming::next_frame;
use crate::stream::StreamId;
use crate::wire::cursor::{Encode, Writer};
use crate::wire::frame::{Chunk, Frame, Frames, StreamHead};
use crate::wire::header::TAG_LEN;
use crate::wire::psp::{Format, MAX_HEADERS, Template};

/// More than the encrypted headers and the frame fields that can come before a packet's data.
const LEAD_ROOM: usize = MAX_HEADERS - HEADER_LEN + MAX_LEAD;

/// Seals packets of `size` into all of `out`, for as long as `data` fills one. Returns how many,
/// and the first one's frame; the others are as long.
pub(crate) fn write<const REVERSED: bool>(
    (template, sealer): (&Template, &mut dyn Sealer),
    first_number: u64,
    (id, offset, data): (StreamId, u64, &[u8]),
    (out, size): (&mut [u8], usize),
) -> (usize, Chunk) {
    let mut head = StreamHead {
        chunk: Chunk {
            id,
            offset,
            len: 0,
            fin: false,
        },
        with_len: false,
    };
    let (format, head_len) = (template.format, head.encoded_len());
    let (headers, clear) = (format.len(), format.clear_len());
    let len = size - headers - head_len - TAG_LEN;
    let first = Chunk {
        len: len as u32,
        ..head.chunk
    };
    let mut packets = 0;
    for (data, packet) in data.chunks_exact(len).zip(out.chunks_exact_mut(size)) {
        if head.encoded_len() != head_len {
            break;
        }
        let number = first_number + packets as u64;
        template.write(packet, number, Some((id, head.chunk.offset)));
        let payload = &mut packet[headers..][..len + head_len];
        head.encode(&mut Writer::<REVERSED>(payload));
        if REVERSED && format.clear {
            sealer.seal_from(packet, clear, data);
        } else {
            payload[if REVERSED { 0 } else { head_len }..][..len].copy_from_slice(data);
            sealer.seal(packet, clear);
        }
        head.chunk.offset += len as u64;
        packets += 1;
    }
    (packets, first)
}

/// Received packets that continue one stream.
pub(crate) struct Run {
    /// The frames so far, joined.
    pub(crate) chunk: Chunk,
    pub(crate) numbers: Range<u64>,
    /// The length of the frame fields that come before the data in each forward packet.
    pub(crate) lead: usize,
    pub(crate) format: Format,
    pub(crate) reversed: bool,
}

impl Run {
    pub(crate) fn packets(&self) -> usize {
        (self.numbers.end - self.numbers.start) as usize
    }

    /// Decrypts the packets after `first` into `room`, which starts with the run's data and holds
    /// nothing else. Returns the outcome for one that was decrypted but is no part of the run.
    ///
    /// Whatever is encrypted ahead of a packet's data falls on the end of the data before, which is
    /// saved and put back whether or not the tag verifies.
    pub(crate) fn follow(
        &mut self,
        key: &dyn Opener,
        room: &mut [u8],
        first: &[u8],
        packets: std::slice::ChunksMut<'_, u8>,
    ) -> Option<Result<Landing, Reason>> {
        let format = self.format;
        let (clear, start) = (format.clear_len(), format.read(&first[HEADER_LEN..]).start);
        let hidden = format.len() - clear;
        let lead = hidden + self.lead;
        for packet in packets {
            let len = packet.len();
            let may_follow =
                !self.chunk.fin && len >= MIN_PACKET && packet[..IV_AT] == first[..IV_AT];
            if !may_follow || (format.clear && !self.is_next(start, &packet[HEADER_LEN..], len)) {
                return None;
            }
            let free = room.get_mut((self.chunk.len as usize).checked_sub(lead)?..)?;
            let plain = free.get_mut(..len - clear - TAG_LEN)?;
            let saved: [u8; LEAD_ROOM] = *plain.first_chunk().expect("a long packet");
            let stray = if !key.open_into(packet, clear, plain) {
                Some(Err(Reason::Forged))
            } else if (format.clear || self.is_next(start, plain, len))
                && self.extend(&plain[hidden..])
            {
                None
            } else {
                packet[clear..len - TAG_LEN].copy_from_slice(plain);
                Some(Ok(Landing::InPacket(self.stream_bytes(&plain[hidden..]))))
            };
            plain[..lead].copy_from_slice(&saved[..lead]);
            if stray.is_some() {
                return stray;
            }
        }
        None
    }

    #[inline(always)]
    fn is_next(&self, start: &[u8], headers: &[u8], packet_len: usize) -> bool {
        let inner = self.format.read(headers);
        let in_place = || self.format.place(headers) == (self.chunk.id, self.chunk.end());
        inner.number == self.numbers.end
            && inner.start == start
            && inner.fills(packet_len)
            && (!self.format.clear || in_place())
    }

    /// Adds the only frame of `payload`, if its data comes next and is where it belongs.
    #[inline(always)]
    fn extend(&mut self, payload: &[u8]) -> bool {
        let Some(next) = next_frame(&self.chunk, payload, self.reversed, self.lead) else {
            return false;
        };
        self.chunk.len += next.len;
        self.chunk.fin = next.fin;
        self.numbers.end += 1;
        true
    }

    fn stream_bytes(&self, payload: &[u8]) -> u64 {
        let len = |frame| match frame {
            Ok(Frame::Stream(chunk, _)) => u64::from(chunk.len),
            _ => 0,
        };
        Frames::new(payload, self.reversed).map(len).sum()
    }
}
