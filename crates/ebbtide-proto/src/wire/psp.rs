//! Our extension for QUIC inside PSP: its transport parameter, and the headers of its packets.

use std::fmt;

use super::header::{FIXED_BIT, TAG_LEN};
use crate::psp::header::{HEADER_LEN, IV_AT, OFFSET_UNIT};
use crate::psp::{Header, NextHeader, Spi, Version};
use crate::stream::StreamId;
use crate::{Addresses, ConnectionId};

pub(super) const PSP_PARAMETER: u64 = 0xebb7_1de4;
pub(super) const PSP_KEYS: u64 = 0xebb7_1de5;

/// More than all headers take with the longest connection ID.
pub(crate) const MAX_HEADERS: usize = 72;
const UDP_LEN: usize = 8;
const UDP_LENGTH_AT: usize = 4;
const NUMBER_LEN: usize = 8;
/// A stream ID of four bytes and an offset of eight.
const PLACE_LEN: usize = 12;
/// Where the QUIC header starts in a packet.
pub(crate) const QUIC_AT: usize = HEADER_LEN + UDP_LEN;

/// The transport parameter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) clear_header: bool,
    /// The server's PSP port; 0 from a client.
    pub(crate) port: u16,
}

impl Offer {
    pub(super) fn to_bytes(self) -> [u8; 3] {
        let [high, low] = self.port.to_be_bytes();
        [self.clear_header.into(), high, low]
    }

    /// Other flags and further bytes are free for later revisions.
    pub(super) fn read(value: &[u8]) -> Option<Self> {
        let [flags, high, low] = *value.first_chunk()?;
        Some(Self {
            clear_header: flags & 1 != 0,
            port: u16::from_be_bytes([high, low]),
        })
    }
}

/// The associations in a PSP_KEYS frame, which must never reach a log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct KeySet<'a>(pub(crate) &'a [u8]);

impl fmt::Debug for KeySet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeySet").finish_non_exhaustive()
    }
}

/// Where things lie in the packets of one direction.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Format {
    pub(crate) id_len: usize,
    /// Whether the inner headers are left clear, and say where the packet's data belongs.
    pub(crate) clear: bool,
}

/// The inner UDP and QUIC headers.
pub(crate) struct Inner<'a> {
    udp_len: usize,
    /// The QUIC header's first byte and the connection ID.
    pub(crate) start: &'a [u8],
    pub(crate) number: u64,
}

impl Format {
    /// Where the packet number is, from the start of the inner headers.
    #[inline]
    fn number_at(self) -> usize {
        UDP_LEN + 1 + self.id_len
    }

    /// The length of all headers, PSP's included.
    #[inline]
    pub(crate) fn len(self) -> usize {
        let len = HEADER_LEN + self.number_at() + NUMBER_LEN;
        match self.clear {
            true => (len + PLACE_LEN).next_multiple_of(OFFSET_UNIT),
            false => len,
        }
    }

    /// How much of them is not encrypted.
    #[inline]
    pub(crate) fn clear_len(self) -> usize {
        if self.clear { self.len() } else { HEADER_LEN }
    }

    /// The PSP header of every packet under an SPI, but for its IV.
    pub(crate) fn header(self, version: Version, spi: Spi) -> Header {
        Header {
            crypt_offset: ((self.clear_len() - HEADER_LEN) / OFFSET_UNIT) as u8,
            ..Header::new(NextHeader::UDP, version, spi)
        }
    }

    /// `inner` follows the PSP header, and holds the other headers whole.
    #[inline]
    pub(crate) fn read(self, inner: &[u8]) -> Inner<'_> {
        Inner {
            udp_len: u16::from_be_bytes(field(inner, UDP_LENGTH_AT)).into(),
            start: &inner[UDP_LEN..self.number_at()],
            number: u64::from_be_bytes(field(inner, self.number_at())),
        }
    }

    /// The stream and offset that a clear header names.
    #[inline]
    pub(crate) fn place(self, inner: &[u8]) -> (StreamId, u64) {
        let at = self.number_at() + NUMBER_LEN;
        let id = u32::from_be_bytes(field(inner, at));
        (
            StreamId(id.into()),
            u64::from_be_bytes(field(inner, at + 4)),
        )
    }
}

impl Inner<'_> {
    /// Whether the UDP length is right for a PSP packet of `len` bytes.
    #[inline]
    pub(crate) fn fills(&self, len: usize) -> bool {
        HEADER_LEN + self.udp_len + TAG_LEN == len
    }
}

#[inline]
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("within the headers")
}

/// What the headers of the packets on one route and under one key share.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Template {
    pub(crate) format: Format,
    bytes: [u8; MAX_HEADERS],
}

impl Template {
    pub(crate) fn new(
        format: Format,
        header: &Header,
        route: Addresses,
        id: &ConnectionId,
    ) -> Self {
        let mut bytes = [0; MAX_HEADERS];
        bytes[..IV_AT].copy_from_slice(&header.start());
        let ports = [route.local, route.remote].map(|address| address.port().to_be_bytes());
        bytes[HEADER_LEN..][..UDP_LENGTH_AT].copy_from_slice(ports.as_flattened());
        bytes[QUIC_AT] = FIXED_BIT;
        bytes[QUIC_AT + 1..][..id.len()].copy_from_slice(id);
        Self { format, bytes }
    }

    /// Writes all headers but the IV. `place` is where the payload's first byte belongs, if it is
    /// stream data.
    #[inline]
    pub(crate) fn write(&self, packet: &mut [u8], number: u64, place: Option<(StreamId, u64)>) {
        let (len, udp_len) = (self.format.len(), packet.len() - HEADER_LEN - TAG_LEN);
        packet[..len].copy_from_slice(&self.bytes[..len]);
        let inner = &mut packet[HEADER_LEN..len];
        inner[UDP_LENGTH_AT..][..2].copy_from_slice(&(udp_len as u16).to_be_bytes());
        let (field, rest) = inner[self.format.number_at()..].split_at_mut(NUMBER_LEN);
        field.copy_from_slice(&number.to_be_bytes());
        if let Some((id, offset)) = place.filter(|_| self.format.clear)
            && let Ok(id) = u32::try_from(id.0)
        {
            rest[..4].copy_from_slice(&id.to_be_bytes());
            rest[4..PLACE_LEN].copy_from_slice(&offset.to_be_bytes());
        }
    }
}
