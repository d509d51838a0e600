//! Prefixed integers and string literals (RFC 9204 section 4.1).

use bytes::{BufMut, Bytes, BytesMut};

use super::huffman;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum ParseError {
    /// The input ends early. On an instruction stream, the rest may still come.
    Incomplete,
    Invalid(&'static str),
}

/// Writes `value` from the low `prefix` bits of a byte whose other bits are `pattern`.
pub(super) fn put_integer(out: &mut BytesMut, pattern: u8, prefix: u8, value: u64) {
    let full = u8::MAX >> (8 - prefix);
    let Some(mut rest) = value.checked_sub(full.into()) else {
        return out.put_u8(pattern | value as u8);
    };
    out.put_u8(pattern | full);
    while rest >= 0x80 {
        out.put_u8(0x80 | rest as u8);
        rest >>= 7;
    }
    out.put_u8(rest as u8);
}

/// Reads an integer of up to nine continuation bytes, which covers the 62 bits required.
pub(super) fn take_integer(input: &mut &[u8], prefix: u8) -> Result<u64, ParseError> {
    let mut next = || {
        input
            .split_off_first()
            .copied()
            .ok_or(ParseError::Incomplete)
    };
    let full = u8::MAX >> (8 - prefix);
    let mut value = u64::from(next()? & full);
    if value < full.into() {
        return Ok(value);
    }
    for shift in (0..63).step_by(7) {
        let byte = next()?;
        value += u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Ok(value);
        }
    }
    Err(ParseError::Invalid("integer too large"))
}

/// Writes `text` in its shorter form. The Huffman flag sits just above the length's `prefix` bits.
pub(super) fn put_string(out: &mut BytesMut, pattern: u8, prefix: u8, text: &[u8]) {
    let coded_len = huffman::encoded_len(text);
    if coded_len < text.len() {
        put_integer(out, pattern | 1 << prefix, prefix, coded_len as u64);
        huffman::encode(text, out);
    } else {
        put_integer(out, pattern, prefix, text.len() as u64);
        out.put_slice(text);
    }
}

/// A string as it is on the wire.
pub(super) struct Literal<'a> {
    bytes: &'a [u8],
    huffman: bool,
}

impl<'a> Literal<'a> {
    /// Reads a string, refusing a declared length above `limit` without waiting for its bytes.
    pub(super) fn take(input: &mut &'a [u8], prefix: u8, limit: u64) -> Result<Self, ParseError> {
        let huffman = input.first().is_some_and(|first| first & 1 << prefix != 0);
        let len = take_integer(input, prefix)?;
        if len > limit {
            return Err(ParseError::Invalid("string too long"));
        }
        let bytes = usize::try_from(len)
            .ok()
            .and_then(|len| input.split_off(..len));
        Ok(Self {
            bytes: bytes.ok_or(ParseError::Incomplete)?,
            huffman,
        })
    }

    /// The text, cut from `arena` so that the strings of a section share one allocation.
    ///
    /// It is always a copy: a slice of the input would pin a whole block of the transport.
    pub(super) fn decode(&self, arena: &mut BytesMut) -> Result<Bytes, ParseError> {
        if self.huffman {
            arena.reserve(self.bytes.len() * 8 / 5);
            huffman::decode(self.bytes, arena)
                .map_err(|_| ParseError::Invalid("invalid Huffman string"))?;
        } else {
            arena.put_slice(self.bytes);
        }
        Ok(arena.split().freeze())
    }
}

/// Cuts a stream of instructions into whole ones, whatever chunks it arrives in.
#[derive(Default)]
pub(super) struct InstructionBuffer {
    partial: Vec<u8>,
}

impl InstructionBuffer {
    /// Calls `apply` for each instruction. It must have no effect when it returns `Incomplete`,
    /// and must refuse lengths that would make an instruction grow without bound.
    pub(super) fn feed(
        mut self,
        chunk: &[u8],
        mut apply: impl FnMut(&mut &[u8]) -> Result<(), ParseError>,
    ) -> Result<Self, &'static str> {
        self.partial.extend_from_slice(chunk);
        let mut rest = &self.partial[..];
        while !rest.is_empty() {
            let mut input = rest;
            match apply(&mut input) {
                Ok(()) => rest = input,
                Err(ParseError::Incomplete) => break,
                Err(ParseError::Invalid(reason)) => return Err(reason),
            }
        }
        self.partial.drain(..self.partial.len() - rest.len());
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_round_trip_with_every_prefix() {
        for prefix in 1..=8 {
            let full = (1 << prefix) - 1;
            for value in [
                0,
                full - 1,
                full,
                full + 127,
                full + 128,
                1337,
                (1 << 62) - 1,
            ] {
                let mut out = BytesMut::new();
                put_integer(&mut out, 0, prefix, value);
                assert_eq!(take_integer(&mut &out[..], prefix), Ok(value));
                let cut = take_integer(&mut &out[..out.len() - 1], prefix);
                assert_eq!(cut, Err(ParseError::Incomplete));
            }
        }
    }

    #[test]
    fn an_endless_integer_is_refused() {
        assert!(matches!(
            take_integer(&mut &[0xff; 10][..], 8),
            Err(ParseError::Invalid(_))
        ));
    }
}
