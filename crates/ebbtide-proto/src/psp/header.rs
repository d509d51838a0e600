//! The fixed header of a PSP packet.

use std::fmt;
use std::num::NonZeroU32;

use super::Reason;
use crate::Cipher;
use crate::wire::header::TAG_LEN;

/// The UDP port that the specification gives PSP.
pub const PORT: u16 = 1000;
/// What a header and a tag add to a payload. A cookie adds 8 bytes more.
pub const OVERHEAD: usize = HEADER_LEN + TAG_LEN;

pub(crate) const HEADER_LEN: usize = 16;
/// Where the IV starts; all before it is the same in a flow's packets.
pub(crate) const IV_AT: usize = 8;
pub(super) const COOKIE_LEN: usize = 8;
pub(super) const MAX_CRYPT_OFFSET: u8 = 0x3f;
/// The units of the crypt offset, and of the header's length.
pub(crate) const OFFSET_UNIT: usize = 4;
const LENGTH_UNIT: usize = 8;

const SAMPLE: u8 = 0x80;
const DROP: u8 = 0x40;
const HAS_COOKIE: u8 = 0x02;
const ALWAYS_SET: u8 = 0x01;

/// How a packet is protected.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Version {
    /// Version 0, which every implementation has.
    #[default]
    Aes128Gcm = 0,
    /// Version 1.
    Aes256Gcm = 1,
    /// Version 2, which authenticates but does not encrypt.
    Aes128Gmac = 2,
    /// Version 3, which authenticates but does not encrypt.
    Aes256Gmac = 3,
}

impl Version {
    /// The version that has this number on the wire.
    pub fn from_number(number: u8) -> Option<Self> {
        use Version::{Aes128Gcm, Aes128Gmac, Aes256Gcm, Aes256Gmac};
        let all = [Aes128Gcm, Aes256Gcm, Aes128Gmac, Aes256Gmac];
        all.get(usize::from(number)).copied()
    }

    /// Its number on the wire.
    pub fn number(self) -> u8 {
        self as u8
    }

    /// Whether it hides the payload.
    pub fn encrypts(self) -> bool {
        matches!(self, Self::Aes128Gcm | Self::Aes256Gcm)
    }

    /// The length of its keys in bytes.
    pub fn key_len(self) -> usize {
        self.cipher().key_len()
    }

    pub(crate) fn cipher(self) -> Cipher {
        match self {
            Self::Aes128Gcm | Self::Aes128Gmac => Cipher::Aes128,
            Self::Aes256Gcm | Self::Aes256Gmac => Cipher::Aes256,
        }
    }
}

/// A security parameters index, which names an association at its receiver.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Spi(NonZeroU32);

impl Spi {
    /// `None` if all bits but the top one are zero, which is reserved.
    pub fn new(value: u32) -> Option<Self> {
        NonZeroU32::new(value).filter(|_| value << 1 != 0).map(Self)
    }

    /// Its value on the wire.
    pub fn get(self) -> u32 {
        self.0.get()
    }

    /// Which master key it selects: 0 or 1.
    pub(crate) fn master_key(self) -> usize {
        (self.get() >> 31) as usize
    }
}

impl fmt::Debug for Spi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Spi({:#010x})", self.0)
    }
}

/// What a payload is, as an IP protocol number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct NextHeader(pub u8);

impl NextHeader {
    /// An IPv4 packet, in tunnel mode.
    pub const IPV4: Self = Self(4);
    /// A TCP segment, in transport mode.
    pub const TCP: Self = Self(6);
    /// A UDP datagram with its header, in transport mode.
    pub const UDP: Self = Self(17);
    /// An IPv6 packet, in tunnel mode.
    pub const IPV6: Self = Self(41);
    /// Nothing: a dummy packet that only hides the pattern of traffic (RFC 4303 §2.6).
    pub const NONE: Self = Self(59);

    /// The length that `payload` gives itself, which tells it from padding (RFC 4303 §2.7).
    pub(super) fn stated_len(self, payload: &[u8]) -> Option<usize> {
        let field = |at: usize| Some(u16::from_be_bytes(*payload.get(at..)?.first_chunk()?));
        match self {
            Self::IPV4 => field(2).map(usize::from).filter(|len| *len >= 20),
            Self::IPV6 => field(4).map(|len| 40 + usize::from(len)),
            Self::UDP => field(4).map(usize::from).filter(|len| *len >= 8),
            Self::NONE => Some(0),
            _ => None,
        }
    }
}

/// The first 16 bytes of a packet, which are never encrypted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// What the payload is.
    pub next_header: NextHeader,
    /// How many 4-byte words after the IV are left clear, counting any cookie.
    pub crypt_offset: u8,
    /// Whether the receiver is asked to sample the packet.
    pub sample: bool,
    /// Whether it is asked to drop the packet once it has been sampled.
    pub drop_after_sampling: bool,
    /// How the packet is protected.
    pub version: Version,
    /// Whether a virtualization cookie follows.
    pub has_cookie: bool,
    /// The association.
    pub spi: Spi,
    /// A number that rises with each packet of the association.
    pub iv: u64,
    /// Where the payload starts.
    pub(crate) len: usize,
}

impl Header {
    pub(crate) fn new(next_header: NextHeader, version: Version, spi: Spi) -> Self {
        Self {
            next_header,
            crypt_offset: 0,
            sample: false,
            drop_after_sampling: false,
            version,
            has_cookie: false,
            spi,
            iv: 0,
            len: HEADER_LEN,
        }
    }

    /// Reads the header of a whole packet, and checks that the rest has room for what it describes.
    /// Nothing in it is authentic until the packet has been opened.
    pub fn read(packet: &[u8]) -> Result<Self, Reason> {
        let header = Self::read_fields(packet)?;
        header.check_lengths(packet.len()).map(|()| header)
    }

    pub(super) fn read_fields(packet: &[u8]) -> Result<Self, Reason> {
        let bytes: &[u8; HEADER_LEN] = packet.first_chunk().ok_or(Reason::Truncated)?;
        let [next_header, length, offset, flags, a, b, c, d, iv @ ..] = *bytes;
        if flags & ALWAYS_SET == 0 {
            return Err(Reason::Malformed);
        }
        let version = flags >> 2 & 0x0f;
        Ok(Self {
            next_header: NextHeader(next_header),
            crypt_offset: offset & MAX_CRYPT_OFFSET,
            sample: flags & SAMPLE != 0,
            drop_after_sampling: flags & DROP != 0,
            version: Version::from_number(version).ok_or(Reason::WrongVersion(version))?,
            has_cookie: flags & HAS_COOKIE != 0,
            spi: Spi::new(u32::from_be_bytes([a, b, c, d])).ok_or(Reason::Malformed)?,
            iv: u64::from_be_bytes(iv),
            len: LENGTH_UNIT * (usize::from(length) + 1),
        })
    }

    pub(super) fn check_lengths(&self, packet_len: usize) -> Result<(), Reason> {
        if self.len < HEADER_LEN + COOKIE_LEN * usize::from(self.has_cookie) {
            return Err(Reason::Malformed);
        }
        match packet_len >= self.len.max(self.clear_len(packet_len)) + TAG_LEN {
            true => Ok(()),
            false => Err(Reason::Truncated),
        }
    }

    /// How much of a packet is authenticated but not encrypted.
    pub(crate) fn clear_len(&self, packet_len: usize) -> usize {
        match self.version.encrypts() {
            true => HEADER_LEN + OFFSET_UNIT * usize::from(self.crypt_offset),
            false => packet_len.saturating_sub(TAG_LEN),
        }
    }

    /// All but the IV, which is the [`Sealer`](super::Sealer)'s to write.
    pub(crate) fn start(&self) -> [u8; IV_AT] {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags = flag(self.sample, SAMPLE)
            | flag(self.drop_after_sampling, DROP)
            | self.version.number() << 2
            | flag(self.has_cookie, HAS_COOKIE)
            | ALWAYS_SET;
        let length = (self.len / LENGTH_UNIT - 1) as u8;
        let [a, b, c, d] = self.spi.get().to_be_bytes();
        [
            self.next_header.0,
            length,
            self.crypt_offset,
            flags,
            a,
            b,
            c,
            d,
        ]
    }
}
