//! The QUIC versions that Ebbtide speaks, and which end of a connection we are.

use std::fmt;
use std::ops::Not;

/// A QUIC version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Version {
    /// QUIC version 1 (RFC 9000).
    V1,
    /// QUIC version 2 (RFC 9369).
    V2,
    /// QUIC VReverso, whose layout lets a receiver decrypt straight into a stream's buffer.
    Reverso,
}

impl Version {
    /// Every version, most preferred first.
    pub(crate) const ALL: [Self; 3] = [Self::Reverso, Self::V1, Self::V2];
    /// A number that no version will ever have (RFC 9000 §15).
    pub(crate) const RESERVED: u32 = 0x1a2a_3a4a;

    /// The number that names this version on the wire.
    pub const fn number(self) -> u32 {
        match self {
            Self::V1 => 1,
            Self::V2 => 0x6b33_43cf,
            Self::Reverso => 0x0079_1097,
        }
    }

    pub(crate) fn from_number(number: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|v| v.number() == number)
    }

    /// Whether frames are read from the end of a packet.
    pub(crate) fn is_reversed(self) -> bool {
        self == Self::Reverso
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V1 => "v1",
            Self::V2 => "v2",
            Self::Reverso => "reverso",
        })
    }
}

/// One end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    /// The end that opened the connection.
    Client = 0,
    /// The end that accepted it.
    Server = 1,
}

impl Not for Side {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Client => "client",
            Self::Server => "server",
        })
    }
}
