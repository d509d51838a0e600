//! Opens the packets of any association.

use std::fmt;
use std::sync::Arc;

use super::header::HEADER_LEN;
use super::{Counters, Device, Header};
use crate::wire::header::TAG_LEN;

type Sampler = dyn FnMut(&Opened<'_>) + Send + Sync;

/// Why a packet was dropped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// It is too short for what its header describes.
    #[error("the packet is truncated")]
    Truncated,
    /// A header breaks the format.
    #[error("the packet is malformed")]
    Malformed,
    /// This version is unknown, or not the agreed one.
    #[error("the packet is of PSP version {0}")]
    WrongVersion(u8),
    /// There is no key for its SPI.
    #[error("the packet's SPI has no key")]
    UnknownSpi,
    /// Its tag is wrong. To a receiver that keeps no associations, a packet under an evicted
    /// master key looks the same.
    #[error("the packet failed authentication")]
    Forged,
    /// It is authentic, but meant for another connection than its SPI's.
    #[error("the packet's SPI is another connection's")]
    WrongConnection,
    /// It is authentic, but has come before.
    #[error("the packet is a replay")]
    Replayed,
    /// It is authentic, and asked to be dropped once sampled. This counts as no error.
    #[error("the packet was only for sampling")]
    Sampled,
}

/// A packet that was dropped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why.
    pub reason: Reason,
    /// What its header claimed, if that could be read.
    pub header: Option<Header>,
}

/// An authentic packet.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Opened<'a> {
    /// Its header.
    pub header: Header,
    /// Its virtualization cookie.
    pub cookie: Option<u64>,
    /// Its payload, with any padding.
    pub payload: &'a [u8],
}

impl<'a> Opened<'a> {
    /// A UDP datagram or IP packet cut to the length that it states, or `None` if that is
    /// impossible. A dummy packet is empty, and any other payload is whole.
    pub fn unpadded(&self) -> Option<&'a [u8]> {
        use super::NextHeader as Next;
        match self.header.next_header {
            next @ (Next::IPV4 | Next::IPV6 | Next::UDP | Next::NONE) => {
                self.payload.get(..next.stated_len(self.payload)?)
            }
            _ => Some(self.payload),
        }
    }
}

/// The receiving end of all of a device's associations. It keeps nothing about any of them.
pub struct Receiver {
    device: Arc<dyn Device>,
    sampler: Option<Box<Sampler>>,
    counters: Counters,
}

impl Receiver {
    /// Opens packets under the keys that `device` issues.
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self {
            device,
            sampler: None,
            counters: Counters::default(),
        }
    }

    /// Shows `sampler` each authentic packet that asks to be sampled.
    pub fn sampler(
        &mut self,
        sampler: impl FnMut(&Opened<'_>) + Send + Sync + 'static,
    ) -> &mut Self {
        self.sampler = Some(Box::new(sampler));
        self
    }

    /// What it has opened and rejected.
    pub fn counters(&self) -> Counters {
        Counters {
            rotations: self.device.generation(),
            ..self.counters
        }
    }

    /// Authenticates a packet, from PSP header to tag, and decrypts it in place.
    pub fn open<'a>(&mut self, packet: &'a mut [u8]) -> Result<Opened<'a>, Rejected> {
        let header = Header::read_fields(packet).map_err(|reason| self.reject(reason, None))?;
        self.open_as(header, packet)
            .map_err(|reason| self.reject(reason, Some(header)))
    }

    fn open_as<'a>(&mut self, header: Header, packet: &'a mut [u8]) -> Result<Opened<'a>, Reason> {
        let len = packet.len();
        header.check_lengths(len)?;
        let key = self.device.opener(header.version, header.spi);
        if !key
            .ok_or(Reason::UnknownSpi)?
            .open(packet, header.clear_len(len))
        {
            return Err(Reason::Forged);
        }
        self.counters.on_opened(1, len);
        let cookie = packet[HEADER_LEN..].first_chunk().copied();
        let opened = Opened {
            header,
            cookie: cookie.filter(|_| header.has_cookie).map(u64::from_be_bytes),
            payload: &packet[header.len..len - TAG_LEN],
        };
        if let Some(sampler) = self.sampler.as_mut().filter(|_| header.sample) {
            sampler(&opened);
        }
        match header.sample && header.drop_after_sampling {
            true => Err(Reason::Sampled),
            false => Ok(opened),
        }
    }

    pub(super) fn reject(&mut self, reason: Reason, header: Option<Header>) -> Rejected {
        self.counters.count(reason);
        Rejected { reason, header }
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
