//! QUIC's 62-bit integer.

use std::fmt;

/// An integer below 2^62, the range of QUIC's variable-length encoding (RFC 9000 §16).
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VarInt(pub(crate) u64);

impl VarInt {
    /// The largest value.
    pub const MAX: Self = Self((1 << 62) - 1);

    /// Converts a value that always fits.
    pub const fn from_u32(value: u32) -> Self {
        Self(value as u64)
    }

    /// Converts a value that may be too large.
    pub const fn from_u64(value: u64) -> Result<Self, VarIntBoundsExceeded> {
        match value <= Self::MAX.0 {
            true => Ok(Self(value)),
            false => Err(VarIntBoundsExceeded),
        }
    }

    /// The value as a plain integer.
    pub const fn into_inner(self) -> u64 {
        self.0
    }
}

/// The bytes that `value` takes as a varint, in either direction.
#[inline]
pub(crate) const fn varint_len(value: u64) -> usize {
    match value {
        0..0x40 => 1,
        0x40..0x4000 => 2,
        0x4000..0x4000_0000 => 4,
        _ => 8,
    }
}

macro_rules! from_unsigned {
    ($($small:ty),*) => {$(
        impl From<$small> for VarInt {
            fn from(value: $small) -> Self {
                Self(value.into())
            }
        }
    )*};
}

from_unsigned!(u8, u16, u32);

impl TryFrom<u64> for VarInt {
    type Error = VarIntBoundsExceeded;

    fn try_from(value: u64) -> Result<Self, Self::Error> {
        Self::from_u64(value)
    }
}

impl From<VarInt> for u64 {
    fn from(value: VarInt) -> Self {
        value.0
    }
}

impl fmt::Display for VarInt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A value of 2^62 or more was given for a [`VarInt`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the value does not fit in 62 bits")]
#[non_exhaustive]
pub struct VarIntBoundsExceeded;
