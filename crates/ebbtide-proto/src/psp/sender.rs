//! Seals the packets of one association.

use std::fmt;
use std::time::{Duration, Instant};

use super::header::{COOKIE_LEN, HEADER_LEN, IV_AT, MAX_CRYPT_OFFSET};
use super::{Association, Counters, Device, Header, NextHeader, Sealer};
use crate::wire::header::TAG_LEN;

/// What one AES-GCM key may protect: about 2^34 blocks (RFC 9001 §B.1).
const MAX_PACKETS: u64 = 1 << 28;
const MAX_BYTES: u64 = 1 << 38;

/// Why a packet was not sealed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SealError {
    /// The association's lifetime is over. Ask the receiver for another.
    #[error("the association's lifetime is over")]
    Expired,
    /// The packet does not fit the buffer, or a UDP datagram.
    #[error("the packet is too large")]
    TooLarge,
    /// The crypt offset is above 63, or lies beyond the payload's end.
    #[error("the crypt offset is too large")]
    CryptOffset,
    /// The payload does not state its own length, so padding could not be told from it.
    #[error("only UDP datagrams and IP packets of the right length can be padded")]
    CannotPad,
    /// It is not an IP packet, or not one that the mode can carry.
    #[error("not an IP packet that this mode can carry")]
    NotIp,
}

/// What a packet asks of the receiver's telemetry.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sampling {
    /// Nothing.
    #[default]
    Off,
    /// To be sampled, and delivered.
    Sample,
    /// To be sampled, and then dropped.
    SampleAndDrop,
}

/// The sending end of an association. Its settings may change between packets.
pub struct Sender {
    sealer: Box<dyn Sealer>,
    header: Header,
    cookie: u64,
    pad_to: usize,
    max_packets: u64,
    max_bytes: u64,
    /// When half of the lifetime is over, and when all of it.
    times: Option<[Instant; 2]>,
    pub(super) counters: Counters,
}

impl Sender {
    /// Has our own `device` seal under an association that the receiver has issued.
    pub fn new(device: &dyn Device, association: Association) -> Self {
        Self {
            header: Header::new(NextHeader::NONE, association.version(), association.spi()),
            sealer: device.sealer(association),
            cookie: 0,
            pad_to: 0,
            max_packets: MAX_PACKETS,
            max_bytes: MAX_BYTES,
            times: None,
            counters: Counters::default(),
        }
    }

    /// Leaves this many 4-byte words after the IV clear, counting any cookie; 0 by default, and at
    /// most 63. Versions that do not encrypt always send 0.
    pub fn crypt_offset(&mut self, words: u8) -> &mut Self {
        self.header.crypt_offset = words * u8::from(self.header.version.encrypts());
        self
    }

    /// A virtualization cookie for each packet; none by default.
    pub fn cookie(&mut self, cookie: Option<u64>) -> &mut Self {
        self.header.has_cookie = cookie.is_some();
        self.header.len = HEADER_LEN + cookie.map_or(0, |_| COOKIE_LEN);
        self.cookie = cookie.unwrap_or(0);
        self
    }

    /// The sampling bits of each packet.
    pub fn sampling(&mut self, sampling: Sampling) -> &mut Self {
        self.header.sample = sampling != Sampling::Off;
        self.header.drop_after_sampling = sampling == Sampling::SampleAndDrop;
        self
    }

    /// Pads shorter payloads to this length, to hide theirs (RFC 4303 §2.7). The receiver finds
    /// them again with [`Opened::unpadded`](super::Opened::unpadded).
    pub fn pad_to(&mut self, len: usize) -> &mut Self {
        self.pad_to = len;
        self
    }

    /// Ends the association this long after `now`. By default time does not end it.
    pub fn lifetime(&mut self, now: Instant, lifetime: Duration) -> &mut Self {
        self.times = now
            .checked_add(lifetime)
            .map(|end| [now + lifetime / 2, end]);
        self
    }

    /// Ends the association after this many packets; by default and at most 2^28.
    pub fn max_packets(&mut self, packets: u64) -> &mut Self {
        self.max_packets = packets.min(MAX_PACKETS);
        self
    }

    /// Ends the association once it has carried this many bytes; by default and at most 2^38.
    pub fn max_bytes(&mut self, bytes: u64) -> &mut Self {
        self.max_bytes = bytes.min(MAX_BYTES);
        self
    }

    /// Whether half of any limit is used up, so that it is time to ask for another association.
    pub fn is_worn(&self, now: Instant) -> bool {
        self.counters.packets_sent >= self.max_packets / 2
            || self.counters.bytes_sent >= self.max_bytes / 2
            || self.times.is_some_and(|[half, _]| now >= half)
    }

    /// What it has sent, and failed to.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Writes a packet, from PSP header to tag, to the start of `out`. Returns its length.
    pub fn seal(
        &mut self,
        now: Instant,
        next_header: NextHeader,
        payload: &[u8],
        out: &mut [u8],
    ) -> Result<usize, SealError> {
        let checked = self.check(now, next_header, payload, out.len());
        let len = checked.inspect_err(|_| self.counters.send_errors += 1)?;
        let (header, packet) = (&mut self.header, &mut out[..len]);
        header.next_header = next_header;
        packet[..IV_AT].copy_from_slice(&header.start());
        if header.has_cookie {
            packet[HEADER_LEN..header.len].copy_from_slice(&self.cookie.to_be_bytes());
        }
        let (clear, end) = (header.clear_len(len), header.len + payload.len());
        packet[end..len - TAG_LEN].fill(0);
        if clear == header.len {
            self.sealer.seal_from(packet, clear, payload);
        } else {
            packet[header.len..end].copy_from_slice(payload);
            self.sealer.seal(packet, clear);
        }
        self.counters.on_sealed(1, len);
        Ok(len)
    }

    /// The packet's length, if it can be sent.
    fn check(
        &self,
        now: Instant,
        next_header: NextHeader,
        payload: &[u8],
        room: usize,
    ) -> Result<usize, SealError> {
        const MAX_LEN: usize = crate::limits::MAX_UDP_PAYLOAD as usize;
        let header = &self.header;
        let len = header.len + payload.len().max(self.pad_to).min(MAX_LEN) + TAG_LEN;
        if self.counters.packets_sent >= self.max_packets
            || self.counters.bytes_sent >= self.max_bytes
            || self.times.is_some_and(|[_, end]| now >= end)
        {
            Err(SealError::Expired)
        } else if len > room.min(MAX_LEN) {
            Err(SealError::TooLarge)
        } else if header.crypt_offset > MAX_CRYPT_OFFSET || header.check_lengths(len).is_err() {
            Err(SealError::CryptOffset)
        } else if payload.len() < self.pad_to
            && next_header.stated_len(payload) != Some(payload.len())
        {
            Err(SealError::CannotPad)
        } else {
            Ok(len)
        }
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender")
            .field("spi", &self.header.spi)
            .finish_non_exhaustive()
    }
}
