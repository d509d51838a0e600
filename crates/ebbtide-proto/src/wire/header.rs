//! The unprotected part of packet headers (RFC 8999, RFC 9000 §17).

use super::connection_id::ConnectionId;
use super::cursor::{Forward, Reader, Sink};
use crate::Version;

pub(crate) const LONG_FORM: u8 = 0x80;
pub(crate) const FIXED_BIT: u8 = 0x40;
pub(crate) const SPIN_BIT: u8 = 0x20;
pub(crate) const KEY_PHASE_BIT: u8 = 0x04;
/// The length of every AEAD tag, and of a Retry's integrity tag.
pub(crate) const TAG_LEN: usize = 16;

/// The packets that carry frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PacketKind {
    Initial,
    ZeroRtt,
    Handshake,
    OneRtt,
}

impl PacketKind {
    pub(crate) fn space(self) -> Space {
        match self {
            Self::Initial => Space::Initial,
            Self::Handshake => Space::Handshake,
            Self::ZeroRtt | Self::OneRtt => Space::Data,
        }
    }

    /// Whether the header also names a stream and an offset.
    #[inline]
    pub(crate) fn is_extended(self, version: Version) -> bool {
        version.is_reversed() && matches!(self, Self::ZeroRtt | Self::OneRtt)
    }

    /// The bits of the first byte that must be zero once protection is removed.
    pub(crate) fn reserved_bits(self) -> u8 {
        if self == Self::OneRtt { 0x18 } else { 0x0c }
    }
}

/// A packet number space, which is also a level of the TLS handshake.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Space {
    Initial,
    Handshake,
    Data,
}

impl Space {
    pub(crate) const ALL: [Self; 3] = [Self::Initial, Self::Handshake, Self::Data];
}

/// The long packet types in v1's order, with `None` for Retry.
const LONG_TYPES: [Option<PacketKind>; 4] = [
    Some(PacketKind::Initial),
    Some(PacketKind::ZeroRtt),
    Some(PacketKind::Handshake),
    None,
];

/// v2 rotates the long packet types by one (RFC 9369 §3.2).
fn type_rotation(version: Version) -> usize {
    usize::from(version == Version::V2)
}

/// The fields that a long header has in every version (RFC 8999 §5.1).
#[derive(Debug, Clone, Copy)]
pub(crate) struct Invariants<'a> {
    pub(crate) first: u8,
    pub(crate) version: u32,
    pub(crate) destination: &'a [u8],
    pub(crate) source: &'a [u8],
    pub(crate) rest: &'a [u8],
}

impl<'a> Invariants<'a> {
    /// Fails on a short header, or a truncated one.
    pub(crate) fn read(packet: &'a [u8]) -> Option<Self> {
        let mut from: Forward = Reader(packet);
        Some(Self {
            first: from.byte().filter(|first| first & LONG_FORM != 0)?,
            version: u32::from_be_bytes(from.array()?),
            destination: from.short_prefixed()?,
            source: from.short_prefixed()?,
            rest: from.rest(),
        })
    }

    pub(crate) fn write(&self, out: &mut impl Sink) {
        out.bytes(&[self.first]);
        out.bytes(&self.version.to_be_bytes());
        out.short_prefixed(self.destination);
        out.short_prefixed(self.source);
        out.bytes(self.rest);
    }
}

/// The first byte of a long header of `kind`, or of a Retry for `None`.
pub(crate) fn long_first_byte(kind: Option<PacketKind>, version: Version) -> u8 {
    let index = LONG_TYPES
        .iter()
        .position(|k| *k == kind)
        .expect("a long packet type");
    LONG_FORM | FIXED_BIT | (((index + type_rotation(version)) % 4) as u8) << 4
}

/// A long header in a version that we speak.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LongHeader {
    pub(crate) kind: PacketKind,
    pub(crate) version: Version,
    pub(crate) destination: ConnectionId,
    pub(crate) source: ConnectionId,
    /// Where the protected fields start.
    pub(crate) pn_offset: usize,
    /// The length of the whole packet; another may follow in the same datagram.
    pub(crate) len: usize,
}

/// What a packet with a long header turns out to be.
#[derive(Debug)]
pub(crate) enum LongPacket<'a> {
    Protected {
        header: LongHeader,
        token: &'a [u8],
    },
    Retry {
        version: Version,
        source: ConnectionId,
        token: &'a [u8],
    },
    VersionNegotiation(Invariants<'a>),
    UnknownVersion,
}

impl<'a> LongPacket<'a> {
    pub(crate) fn read(packet: &'a [u8]) -> Option<Self> {
        let invariants = Invariants::read(packet)?;
        let version = match Version::from_number(invariants.version) {
            Some(version) => version,
            None if invariants.version == 0 => return Some(Self::VersionNegotiation(invariants)),
            None => return Some(Self::UnknownVersion),
        };
        let destination = ConnectionId::new(invariants.destination)?;
        let source = ConnectionId::new(invariants.source)?;
        let mut from: Forward = Reader(invariants.rest);
        let index = usize::from(invariants.first >> 4) + 4 - type_rotation(version);
        let Some(kind) = LONG_TYPES[index % 4] else {
            let token = from.bytes(from.0.len().checked_sub(TAG_LEN)?)?;
            return Some(Self::Retry {
                version,
                source,
                token,
            });
        };
        let token = if kind == PacketKind::Initial {
            from.prefixed()?
        } else {
            &[]
        };
        let protected = from.prefixed()?;
        let len = packet.len() - from.0.len();
        let header = LongHeader {
            kind,
            version,
            destination,
            source,
            pn_offset: len - protected.len(),
            len,
        };
        Some(Self::Protected { header, token })
    }
}

/// Splits a list of version numbers, unless its length is wrong.
pub(crate) fn version_list(list: &[u8]) -> Option<Vec<u32>> {
    let (numbers, rest) = list.as_chunks();
    rest.is_empty()
        .then(|| numbers.iter().map(|n| u32::from_be_bytes(*n)).collect())
}
