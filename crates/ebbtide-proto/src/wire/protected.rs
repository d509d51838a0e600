//! The header fields under header protection: the packet number and, in VReverso's extended
//! header, a stream ID and an offset.
//!
//! An extended header's fields take one to four bytes each. The top two bits of the packet number
//! give the length of the stream ID, and those of the stream ID give the length of the offset.

use super::header::LONG_FORM;
use crate::stream::StreamId;

/// The bytes that header protection samples, and the mask that it makes of them.
pub(crate) type Mask = [u8; 16];

/// Stream IDs from here up do not fit an extended header.
pub(crate) const HEADER_STREAM_IDS: u64 = 1 << 30;

/// By a count of bytes, a number with all their bits set. Shifting 128 bits is slow.
const LOW_BYTES: [u128; sample_distance(true) + 1] = {
    let (mut table, mut len) = ([0; _], 0);
    while len < table.len() {
        table[len] = (1 << (8 * len)) - 1;
        len += 1;
    }
    table
};
const HAS_SAMPLE: &str = "the packet has a sample";

/// How far after the start of the packet number the sample starts: the longest that the protected
/// fields can be.
#[inline]
pub(crate) const fn sample_distance(extended: bool) -> usize {
    if extended { 12 } else { 4 }
}

/// The sample of a packet, unless the packet is too short to have one (RFC 9001 §5.4.2).
#[inline]
pub(crate) fn sample(packet: &[u8], pn_offset: usize, extended: bool) -> Option<&Mask> {
    packet
        .get(pn_offset + sample_distance(extended)..)?
        .first_chunk()
}

/// The low bits of a number.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Truncated {
    pub(crate) value: u32,
    pub(crate) bits: u32,
}

impl Truncated {
    /// Whether these are the low bits of `number`.
    #[inline]
    pub(crate) fn is(self, number: u64) -> bool {
        u64::from(self.value) == number & ((1 << self.bits) - 1)
    }

    /// The number with these low bits that lies closest to `expected` (RFC 9000 §A.3).
    #[inline]
    pub(crate) fn expand(self, expected: u64) -> u64 {
        let window = 1u64 << self.bits;
        let candidate = (expected & !(window - 1)) | u64::from(self.value);
        if candidate + window / 2 <= expected && candidate < (1 << 62) - window {
            candidate + window
        } else if candidate > expected + window / 2 && candidate >= window {
            candidate - window
        } else {
            candidate
        }
    }
}

/// A received header's protected fields. Nothing here is authenticated until the tag verifies.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fields {
    pub(crate) first: u8,
    pub(crate) number: Truncated,
    /// The stream whose data starts the payload; 0 for none, and in plain headers.
    pub(crate) stream: StreamId,
    pub(crate) offset: Truncated,
    pub(crate) header_len: usize,
}

/// Removes header protection from a packet that is long enough to have a [`sample`].
#[inline(always)]
pub(crate) fn unprotect(
    packet: &mut [u8],
    pn_offset: usize,
    mask: &Mask,
    extended: bool,
) -> Fields {
    let fields = read_fields(packet, pn_offset, mask, extended);
    toggle_protection(packet, pn_offset, fields.header_len - pn_offset, mask);
    fields
}

/// Reads what [`unprotect`] would, and leaves the packet protected.
#[inline(always)]
pub(crate) fn read_fields(packet: &[u8], pn_offset: usize, mask: &Mask, extended: bool) -> Fields {
    let fields: &Mask = packet[pn_offset..].first_chunk().expect(HAS_SAMPLE);
    let first = packet[0] ^ first_byte_mask(packet[0], mask);
    let mut len = 0;
    // Takes a field of `code + 1` bytes.
    let mut take = |code: u32| {
        let bits = 8 * (code + 1);
        let value = (word(fields, len) ^ word(mask, 1 + len)) >> (32 - bits);
        len += code as usize + 1;
        Truncated { value, bits }
    };
    // Splits the next field's length code off the top of this one.
    let split = |field: Truncated| {
        let bits = field.bits - 2;
        let value = field.value & ((1 << bits) - 1);
        (field.value >> bits, Truncated { value, bits })
    };

    let mut number = take(u32::from(first & 3));
    let (mut stream, mut offset) = Default::default();
    if extended {
        let (stream_code, offset_code);
        (stream_code, number) = split(number);
        (offset_code, stream) = split(take(stream_code));
        offset = take(offset_code);
    }
    Fields {
        first,
        number,
        stream: StreamId(stream.value.into()),
        offset,
        header_len: pn_offset + len,
    }
}

/// Applies or removes header protection, over `len` bytes of fields.
#[inline(always)]
pub(crate) fn toggle_protection(packet: &mut [u8], pn_offset: usize, len: usize, mask: &Mask) {
    packet[0] ^= first_byte_mask(packet[0], mask);
    let fields = window(packet, pn_offset);
    let mask = (u128::from_le_bytes(*mask) >> 8) & LOW_BYTES[len];
    *fields = (u128::from_le_bytes(*fields) ^ mask).to_le_bytes();
}

#[inline(always)]
fn first_byte_mask(first: u8, mask: &Mask) -> u8 {
    mask[0] & if first & LONG_FORM != 0 { 0x0f } else { 0x1f }
}

#[inline(always)]
fn word(bytes: &Mask, at: usize) -> u32 {
    u32::from_be_bytes(*bytes[at..].first_chunk().expect("within the fields"))
}

#[inline(always)]
fn window(packet: &mut [u8], pn_offset: usize) -> &mut [u8; 16] {
    packet[pn_offset..].first_chunk_mut().expect(HAS_SAMPLE)
}

/// The bytes needed for a packet number that is `distance` ahead of the last one acknowledged.
///
/// Never one byte, and twice the range that RFC 9000 §17.1 demands, so that a packet that is
/// overtaken by thousands of others still decodes.
pub(crate) fn number_len(distance: u64, extended: bool) -> usize {
    let spare_bits = if extended { 4 } else { 2 };
    let bits = u64::BITS - distance.leading_zeros() + spare_bits;
    (bits.div_ceil(8) as usize).clamp(2, 4)
}

/// The stream ID and offset of an extended header that we send.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Extension {
    stream: u32,
    offset: u32,
    stream_len: u8,
    offset_len: u8,
}

impl Extension {
    /// For a packet that does not start with stream data.
    pub(crate) const NONE: Self = Self {
        stream: 0,
        offset: 0,
        stream_len: 1,
        offset_len: 1,
    };

    /// The offset always takes four bytes: with fewer, a retransmission may expand wrongly.
    #[inline]
    pub(crate) fn new(stream: StreamId, offset: u64) -> Self {
        let stream_len = match stream.0 {
            0..0x40 => 1,
            0x40..0x4000 => 2,
            0x4000..0x40_0000 => 3,
            0x40_0000..HEADER_STREAM_IDS => 4,
            _ => return Self::NONE,
        };
        Self {
            stream: stream.0 as u32,
            offset: offset as u32,
            stream_len,
            offset_len: 4,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        usize::from(self.stream_len + self.offset_len)
    }
}

/// Writes the protected fields over the start of `out`, which holds at least 16 bytes.
#[inline(always)]
pub(crate) fn write_fields(out: &mut [u8], number: u64, len: usize, extension: Option<Extension>) {
    let out = window(out, 0);
    let total = len + extension.map_or(0, |extension| extension.len());
    // Each field is written as four bytes, of which the next overwrites those too many.
    let after = word(out, total);
    let mut put = |at: usize, value: u32, len: usize, next_len: Option<u8>| {
        let mut field = value << (32 - 8 * len);
        if let Some(next_len) = next_len {
            field = field & (u32::MAX >> 2) | u32::from(next_len - 1) << 30;
        }
        out[at..][..4].copy_from_slice(&field.to_be_bytes());
    };
    put(0, number as u32, len, extension.map(|e| e.stream_len));
    if let Some(e) = extension {
        let stream_len = e.stream_len.into();
        put(len, e.stream, stream_len, Some(e.offset_len));
        put(len + stream_len, e.offset, e.offset_len.into(), None);
    }
    put(total, after, 4, None);
}
