//! Follows an authenticated packet with as many of its batch as continue it.
//!
//! Their data ends up in one piece: in the stream's buffer if the key decrypts out of place, and
//! otherwise in the batch's own buffer, where each packet slides down to the end of the one before.

use std::ops::Range;

use super::MIN_PACKET;
use crate::PathId;
use crate::crypto::aead::{OutOfPlace, Serial, Sliding};
use crate::quic::landing::{self, Forged, Landing, MAX_LEAD, Sealed, position};
use crate::stream::{Arrival, Vacancy};
use crate::wire::frame::{Chunk, sole_stream_frame};
use crate::wire::header::{LONG_FORM, TAG_LEN};
use crate::wire::protected::{self, Mask};

/// More than a short header takes, with every field at its longest.
const HEADER_ROOM: usize = 48;

#[derive(Debug)]
pub(crate) struct Run {
    /// The frames so far, joined.
    pub(crate) chunk: Chunk,
    pub(crate) numbers: Range<u64>,
    /// The length of the frame fields that come before the data in each forward packet.
    pub(crate) lead: usize,
    /// The first byte of the first packet, and which of its bits the others must share.
    pub(crate) first_byte: u8,
    pub(crate) shared_bits: u8,
    pub(crate) pn_offset: usize,
    pub(crate) path: PathId,
}

/// The packet after a run, which looked like more of it until it was decrypted.
pub(crate) struct Stray {
    pub(crate) header_len: usize,
    pub(crate) landing: Result<Landing, Forged>,
}

impl Run {
    pub(crate) fn packets(&self) -> usize {
        (self.numbers.end - self.numbers.start) as usize
    }

    /// Decrypts `packets` into `room`, which starts with the run's data and holds nothing else.
    pub(crate) fn land<const REVERSED: bool>(
        &mut self,
        key: &OutOfPlace<'_>,
        room: &mut [u8],
        packets: std::slice::ChunksMut<'_, u8>,
        masks: &[Mask],
    ) -> Option<Stray> {
        let lead = if REVERSED { 0 } else { self.lead };
        for (packet, mask) in packets.zip(masks) {
            let header_len = self.admit::<REVERSED>(packet, mask)?;
            let free = room.get_mut((self.chunk.len as usize).checked_sub(lead)?..)?;
            let vacancy = Vacancy {
                bytes: free.get_mut(..packet.len() - header_len - TAG_LEN)?,
                offset: self.chunk.end(),
                borrowed: lead,
                arrival: Arrival::InPlace,
            };
            protected::toggle_protection(packet, self.pn_offset, header_len - self.pn_offset, mask);
            let (header, body) = packet.split_at_mut(header_len);
            let sealed = Sealed {
                number: Serial(self.path, self.numbers.end),
                header,
                body,
            };
            match landing::open_into(key, sealed, vacancy, self.chunk.id, REVERSED, false) {
                Ok(Landing::Landed(landed)) if landed.alone => self.extend(landed.chunk),
                landing => {
                    return Some(Stray {
                        header_len,
                        landing,
                    });
                }
            }
        }
        None
    }

    /// Decrypts within `batch`, whose first packet has the run's data from `start` on. Only
    /// packets that are done with are overwritten, and a stray is left in its own place.
    pub(crate) fn slide<const REVERSED: bool>(
        &mut self,
        key: &Sliding<'_>,
        batch: &mut [u8],
        start: usize,
        stride: usize,
        masks: &[Mask],
    ) -> Option<Stray> {
        let lead = if REVERSED { 0 } else { self.lead };
        for (from, mask) in (stride..batch.len()).step_by(stride).zip(masks) {
            let to = batch.len().min(from + stride);
            let packet = &mut batch[from..to];
            let header_len = self.admit::<REVERSED>(packet, mask)?;
            let at = start + (self.chunk.len as usize).checked_sub(lead)?;
            protected::toggle_protection(packet, self.pn_offset, header_len - self.pn_offset, mask);
            let header: [u8; HEADER_ROOM] = *packet.first_chunk().expect("an admitted packet");
            let header = &header[..header_len];

            let (span, body) = (&mut batch[at..to], from + header_len - at);
            let saved: [u8; MAX_LEAD] = *span.first_chunk().expect("an admitted packet");
            let opened = key.open(Serial(self.path, self.numbers.end), header, span, body);
            let len = span.len() - body - TAG_LEN;
            let next = opened.then(|| next_frame(&self.chunk, &span[..len], REVERSED, lead));
            if let Some(Some(chunk)) = next {
                span[..lead].copy_from_slice(&saved[..lead]);
                self.extend(chunk);
                continue;
            }
            span.copy_within(..len, body);
            span[..lead].copy_from_slice(&saved[..lead]);
            span[body - header_len..body].copy_from_slice(header);
            return Some(Stray {
                header_len,
                landing: opened.then_some(Landing::InPacket(0)).ok_or(Forged),
            });
        }
        None
    }

    /// The length of `packet`'s header, if that says that it comes next. Nothing changes.
    #[inline(always)]
    fn admit<const REVERSED: bool>(&self, packet: &[u8], mask: &Mask) -> Option<usize> {
        if self.chunk.fin || packet.len() < MIN_PACKET || packet[0] & LONG_FORM != 0 {
            return None;
        }
        let fields = protected::read_fields(packet, self.pn_offset, mask, REVERSED);
        let in_place = || fields.stream == self.chunk.id && fields.offset.is(self.chunk.end());
        ((fields.first ^ self.first_byte) & self.shared_bits == 0
            && fields.number.is(self.numbers.end)
            && (!REVERSED || in_place()))
        .then_some(fields.header_len)
    }

    #[inline(always)]
    fn extend(&mut self, next: Chunk) {
        self.chunk.len += next.len;
        self.chunk.fin = next.fin;
        self.numbers.end += 1;
    }
}

/// The only frame of `payload`, if its data comes after `last` and starts after `lead` bytes.
#[inline(always)]
pub(crate) fn next_frame(
    last: &Chunk,
    payload: &[u8],
    reversed: bool,
    lead: usize,
) -> Option<Chunk> {
    let (chunk, data) = sole_stream_frame(payload, reversed)?;
    let expected = (last.id, last.end(), lead);
    ((chunk.id, chunk.offset, position(payload, data)) == expected).then_some(chunk)
}
