//! Cuts a slice of a stream into full packets.

use crate::crypto::aead::{PacketKey, Serial};
use crate::crypto::keys::Layout;
use crate::stream::StreamId;
use crate::wire::cursor::{Encode, Writer};
use crate::wire::frame::{Chunk, StreamHead};
use crate::wire::header::TAG_LEN;
use crate::wire::protected::{self, Extension, Mask};
use crate::{ConnectionId, PathId};

/// What the packets of a run share.
pub(crate) struct Form<'a> {
    pub(crate) key: &'a PacketKey,
    pub(crate) path: PathId,
    /// The first byte, but for the packet number's length.
    pub(crate) short_bits: u8,
    pub(crate) destination: &'a ConnectionId,
    pub(crate) first_number: u64,
    pub(crate) number_len: usize,
    /// The length of each packet, which is more than any header and frame fields take.
    pub(crate) size: usize,
}

/// Sealed packets, whose headers have yet to be protected.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Written {
    pub(crate) packets: usize,
    /// The first packet's frame. The others are as long.
    pub(crate) first: Chunk,
    pub(crate) header_len: usize,
}

impl Form<'_> {
    /// Writes a packet to `out`, and its sample to `samples`, for as long as `data` fills one.
    pub(crate) fn write<const REVERSED: bool>(
        &self,
        (id, offset, data): (StreamId, u64, &[u8]),
        out: &mut [u8],
        samples: &mut [Mask],
    ) -> Written {
        let chunk = Chunk {
            id,
            offset,
            len: 0,
            fin: false,
        };
        let mut head = StreamHead {
            chunk,
            with_len: false,
        };
        let extension = |offset| REVERSED.then(|| Extension::new(id, offset));
        let pn_offset = 1 + self.destination.len();
        let header_len = pn_offset + self.number_len + extension(offset).map_or(0, |e| e.len());
        let layout = Layout {
            pn_offset,
            header_len,
            extended: REVERSED,
        };
        let head_len = head.encoded_len();
        let len = self.size - header_len - head_len - TAG_LEN;

        // A copy of fixed length is cheaper, and what it puts beyond the ID is overwritten.
        let mut start = [0; 32];
        start[0] = self.short_bits | (self.number_len as u8 - 1);
        start[1..pn_offset].copy_from_slice(self.destination);

        let mut packets = 0;
        let places = out.chunks_exact_mut(self.size).zip(samples);
        for (data, (packet, sample)) in data.chunks_exact(len).zip(places) {
            if head.encoded_len() != head_len {
                break;
            }
            let number = self.first_number + packets as u64;
            packet[..start.len()].copy_from_slice(&start);
            let extension = extension(head.chunk.offset);
            protected::write_fields(&mut packet[pn_offset..], number, self.number_len, extension);
            let payload = &mut packet[header_len..][..len + head_len];
            head.encode(&mut Writer::<REVERSED>(payload));
            let serial = Serial(self.path, number);
            if REVERSED {
                self.key.seal_from(serial, packet, header_len, data);
            } else {
                payload[head_len..].copy_from_slice(data);
                self.key.seal(serial, packet, header_len);
            }
            *sample = *layout.sample(packet);
            head.chunk.offset += len as u64;
            packets += 1;
        }
        Written {
            packets,
            first: Chunk {
                len: len as u32,
                ..chunk
            },
            header_len,
        }
    }
}
