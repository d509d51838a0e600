//! Variable-length integers, and the type-length-value layout that frames and capsules share.

use bytes::{Buf, BufMut, Bytes, BytesMut};

// Frame types: RFC 9114 section 7.2 and RFC 9218 section 7.2.
pub(crate) const DATA: u64 = 0x00;
pub(crate) const HEADERS: u64 = 0x01;
pub(crate) const CANCEL_PUSH: u64 = 0x03;
pub(crate) const SETTINGS: u64 = 0x04;
pub(crate) const PUSH_PROMISE: u64 = 0x05;
pub(crate) const GOAWAY: u64 = 0x07;
pub(crate) const MAX_PUSH_ID: u64 = 0x0d;
pub(crate) const PRIORITY_UPDATE: u64 = 0xf0700;
pub(crate) const PUSH_PRIORITY_UPDATE: u64 = 0xf0701;

pub(crate) const MAX_VARINT: u64 = (1 << 62) - 1;
pub(crate) const MAX_HEADER_LEN: usize = 16;

/// Whether a frame of this type is an error where it is not expected. That includes the types
/// that only HTTP/2 has (RFC 9114 section 7.2.8). Any other is skipped.
pub(crate) fn is_known(kind: u64) -> bool {
    matches!(
        kind,
        0x00..=0x09 | MAX_PUSH_ID | PRIORITY_UPDATE | PUSH_PRIORITY_UPDATE
    )
}

/// A random frame type, stream type or setting from the range that has no meaning.
pub(crate) fn reserved_identifier() -> u64 {
    0x1f * fastrand::u64(1..1 << 24) + 0x21
}

pub(crate) fn varint_len(value: u64) -> usize {
    match value {
        ..0x40 => 1,
        0x40..0x4000 => 2,
        0x4000..0x4000_0000 => 4,
        _ => 8,
    }
}

/// Writes a value of at most [`MAX_VARINT`].
pub(crate) fn put_varint(out: &mut BytesMut, value: u64) {
    let len = varint_len(value);
    out.put_uint(value | u64::from(len.ilog2()) << (8 * len - 2), len);
}

pub(crate) fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let len = 1 << (input.first()? >> 6);
    let value = input.try_get_uint(len).ok()?;
    Some(value & u64::MAX >> (66 - 8 * len))
}

pub(crate) fn put_header(out: &mut BytesMut, kind: u64, len: usize) {
    put_varint(out, kind);
    put_varint(out, len as u64);
}

pub(crate) fn put_frame(out: &mut BytesMut, kind: u64, payload: &[u8]) {
    put_header(out, kind, payload.len());
    out.put_slice(payload);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: u64,
    pub(crate) len: u64,
}

/// Cuts a stream of chunks into frames or capsules.
///
/// A method that returns `None` has used up the input, and wants the next chunk pushed.
#[derive(Default)]
pub(crate) struct Deframer {
    input: Bytes,
    /// The start of a header that straddles chunks.
    partial: [u8; MAX_HEADER_LEN],
    partial_len: usize,
    /// Payload bytes of the current frame that have not been taken.
    remaining: u64,
    collected: BytesMut,
}

impl Deframer {
    pub(crate) fn push(&mut self, chunk: Bytes) {
        debug_assert!(self.input.is_empty());
        self.input = chunk;
    }

    /// Skips what is left of the current frame, and reads the header of the next.
    pub(crate) fn header(&mut self) -> Option<Header> {
        self.piece();
        let held = self.partial_len;
        let added = self.input.len().min(MAX_HEADER_LEN - held);
        self.partial[held..held + added].copy_from_slice(&self.input[..added]);

        let mut rest = &self.partial[..held + added];
        let header = take_varint(&mut rest).and_then(|kind| {
            Some(Header {
                kind,
                len: take_varint(&mut rest)?,
            })
        });
        match header {
            Some(Header { len, .. }) => {
                let used = added - rest.len();
                (self.partial_len, self.remaining) = (0, len);
                self.take_input(used);
            }
            None => {
                self.partial_len += added;
                self.take_input(added);
            }
        }
        header
    }

    /// The next part of the current payload, uncopied.
    pub(crate) fn piece(&mut self) -> Option<Bytes> {
        let len = self.remaining.min(self.input.len() as u64);
        self.remaining -= len;
        (len > 0).then(|| self.take_input(len as usize))
    }

    /// The whole of the current payload, whose length the caller has checked. It is copied only
    /// if it straddles chunks, into a buffer that grows as the bytes really arrive.
    pub(crate) fn payload(&mut self) -> Option<Bytes> {
        let piece = self.piece().unwrap_or_default();
        if self.remaining == 0 && self.collected.is_empty() {
            return Some(piece);
        }
        self.collected.extend_from_slice(&piece);
        (self.remaining == 0).then(|| std::mem::take(&mut self.collected).freeze())
    }

    pub(crate) fn in_payload(&self) -> bool {
        self.remaining > 0
    }

    /// Whether the stream would be truncated if it ended here.
    pub(crate) fn in_frame(&self) -> bool {
        self.remaining > 0 || self.partial_len > 0
    }

    /// Lets go of a chunk with its last byte, so that the transport can reuse the block.
    fn take_input(&mut self, len: usize) -> Bytes {
        match len == self.input.len() {
            true => std::mem::take(&mut self.input),
            false => self.input.split_to(len),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn varints_match_the_examples_of_rfc_9000() {
        for (wire, value) in [
            ("c2197c5eff14e88c", 151_288_809_941_952_652),
            ("9d7f3e7d", 494_878_333),
            ("7bbd", 15_293),
            ("25", 37),
        ] {
            let mut out = BytesMut::new();
            put_varint(&mut out, value);
            assert_eq!(hex::encode(&out), wire);
            assert_eq!(take_varint(&mut &out[..]), Some(value));
            assert_eq!(take_varint(&mut &out[..out.len() - 1]), None);
        }
        assert_eq!(take_varint(&mut &[0x40, 0x25][..]), Some(37));
    }

    #[test]
    fn frames_survive_any_chunking_and_skipping() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let frames: Vec<(u64, Vec<u8>)> = (0..10)
                .map(|_| {
                    let kind = rng.u64(..=MAX_VARINT) >> rng.u8(..62);
                    let len = rng.usize(..200) >> rng.u8(..8);
                    (kind, (0..len).map(|_| rng.u8(..)).collect())
                })
                .collect();
            let mut wire = BytesMut::new();
            for (kind, payload) in &frames {
                put_frame(&mut wire, *kind, payload);
            }

            let (mut deframer, mut current, mut seen) = (Deframer::default(), None, Vec::new());
            while !wire.is_empty() {
                deframer.push(wire.split_to(rng.usize(1..40).min(wire.len())).freeze());
                while let Some(header) = current.take().or_else(|| deframer.header()) {
                    if header.kind % 2 == 1 {
                        continue;
                    }
                    let Some(payload) = deframer.payload() else {
                        current = Some(header);
                        break;
                    };
                    seen.push((header.kind, payload.to_vec()));
                }
            }
            assert!(!deframer.in_frame());
            assert!(
                seen.iter()
                    .eq(frames.iter().filter(|(kind, _)| kind % 2 == 0))
            );
        }
    }

    #[test]
    fn a_payload_is_a_slice_of_the_chunk_it_came_in() {
        let chunk = Bytes::from(b"\x00\x05hello\x00\x09wor".to_vec());
        let mut deframer = Deframer::default();
        deframer.push(chunk.clone());
        for offset in [2, 9] {
            deframer.header().unwrap();
            assert_eq!(deframer.piece().unwrap().as_ptr(), chunk[offset..].as_ptr());
        }
        assert!(deframer.in_frame());
    }
}
