//! Cursors that run forward (QUIC v1 and v2) or backward (VReverso).
//!
//! A backward cursor starts at the end of its buffer. It meets a VReverso frame's fields in v1's
//! order, so each frame is defined once for both.

use std::mem;

use super::varint::varint_len;

pub(crate) type Forward<'a> = Reader<'a, false>;

/// Takes fields off the front of a buffer, or off its end if `REVERSED`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reader<'a, const REVERSED: bool>(pub(crate) &'a [u8]);

impl<'a, const REVERSED: bool> Reader<'a, REVERSED> {
    #[inline]
    pub(crate) fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        match REVERSED {
            true => self.0.split_off(self.0.len().checked_sub(len)?..),
            false => self.0.split_off(..len),
        }
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub(crate) fn byte(&mut self) -> Option<u8> {
        self.array().map(|[byte]| byte)
    }

    #[inline]
    pub(crate) fn peek(&self) -> Option<u8> {
        match REVERSED {
            true => self.0.last().copied(),
            false => self.0.first().copied(),
        }
    }

    /// A reversed varint keeps its length code in the low bits of its last byte.
    #[inline(always)]
    pub(crate) fn varint(&mut self) -> Option<u64> {
        let edge = self.peek()?;
        let code = if REVERSED { edge & 3 } else { edge >> 6 };
        let (raw, bits) = match code {
            0 => (u8::from_be_bytes(self.array()?).into(), 6),
            1 => (u16::from_be_bytes(self.array()?).into(), 14),
            2 => (u32::from_be_bytes(self.array()?).into(), 30),
            _ => (u64::from_be_bytes(self.array()?), 62),
        };
        Some(match REVERSED {
            true => raw >> 2,
            false => raw & ((1 << bits) - 1),
        })
    }

    /// A byte string after its varint length.
    #[inline]
    pub(crate) fn prefixed(&mut self) -> Option<&'a [u8]> {
        let len = self.varint()?.try_into().ok()?;
        self.bytes(len)
    }

    /// A byte string after its one-byte length.
    pub(crate) fn short_prefixed(&mut self) -> Option<&'a [u8]> {
        let len = self.byte()?;
        self.bytes(len.into())
    }

    /// Takes all the zero bytes that come next, and returns how many there were.
    pub(crate) fn zeros(&mut self) -> usize {
        let before = self.0.len();
        self.skip_zeros::<16>();
        self.skip_zeros::<1>();
        before - self.0.len()
    }

    #[inline(always)]
    fn skip_zeros<const N: usize>(&mut self) {
        let mut ahead = *self;
        while ahead.array() == Some([0; N]) {
            *self = ahead;
        }
    }

    pub(crate) fn rest(&mut self) -> &'a [u8] {
        mem::take(&mut self.0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Where encoded fields go.
pub(crate) trait Sink {
    const REVERSED: bool = false;

    fn bytes(&mut self, bytes: &[u8]);

    #[inline(always)]
    fn varint(&mut self, value: u64) {
        let tagged = |code: u64, bits: u32| match Self::REVERSED {
            true => value << 2 | code,
            false => code << bits | value,
        };
        match varint_len(value) {
            1 => self.bytes(&[tagged(0, 6) as u8]),
            2 => self.bytes(&(tagged(1, 14) as u16).to_be_bytes()),
            4 => self.bytes(&(tagged(2, 30) as u32).to_be_bytes()),
            _ => self.bytes(&tagged(3, 62).to_be_bytes()),
        }
    }

    fn prefixed(&mut self, bytes: &[u8]) {
        self.varint(bytes.len() as u64);
        self.bytes(bytes);
    }

    fn short_prefixed(&mut self, bytes: &[u8]) {
        self.bytes(&[bytes.len() as u8]);
        self.bytes(bytes);
    }
}

/// Fills a buffer from its front, or from its end if `REVERSED`. The caller measures first.
pub(crate) struct Writer<'a, const REVERSED: bool>(pub(crate) &'a mut [u8]);

impl<const REVERSED: bool> Sink for Writer<'_, REVERSED> {
    const REVERSED: bool = REVERSED;

    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) {
        let field = match REVERSED {
            true => self.0.split_off_mut(self.0.len() - bytes.len()..),
            false => self.0.split_off_mut(..bytes.len()),
        };
        field.expect("room was measured").copy_from_slice(bytes);
    }
}

impl Sink for Vec<u8> {
    fn bytes(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

struct Measure(usize);

impl Sink for Measure {
    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }
}

/// Something that can be written in either direction.
pub(crate) trait Encode {
    fn encode(&self, out: &mut impl Sink);

    #[inline]
    fn encoded_len(&self) -> usize {
        let mut measure = Measure(0);
        self.encode(&mut measure);
        measure.0
    }

    /// Writes at the start of `out`, or at its end if `reversed`.
    #[inline]
    fn write(&self, out: &mut [u8], reversed: bool) {
        match reversed {
            true => self.encode(&mut Writer::<true>(out)),
            false => self.encode(&mut Writer::<false>(out)),
        }
    }
}
