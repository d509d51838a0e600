//! The seam between PSP's users and whatever holds its keys.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::{Association, Spi, Version};
use crate::wire::header::TAG_LEN;

/// Holds two master keys, and seals and opens packets: [`MasterKeys`](super::MasterKeys) in
/// software, or a network card. No master key ever leaves it.
pub trait Device: fmt::Debug + Send + Sync {
    /// A new association for packets to this device, under the active master key. No SPI comes
    /// twice under one master key, so the device rotates when they run out.
    fn issue(&self, version: Version) -> Association;

    /// Rotates if that is due at `now`, and says how things stand.
    fn advance(&self, now: Instant) -> Epoch;

    /// Replaces the older master key, and makes the new one active. The associations under the
    /// replaced key are evicted; those under the other last until the next rotation.
    fn rotate(&self);

    /// How many rotations there have been.
    fn generation(&self) -> u64;

    /// Derives the key for received packets, unless `spi` selects a master key that is missing.
    /// The caller keeps it for one batch of packets at most.
    fn opener(&self, version: Version, spi: Spi) -> Option<Arc<dyn Opener>>;

    /// Takes on an association that another device has issued.
    fn sealer(&self, association: Association) -> Box<dyn Sealer>;
}

/// The time in which one master key is the active one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Epoch {
    /// How many rotations there have been. What is issued now is evicted when this has risen by two.
    pub generation: u64,
    /// When the next one is due, if the device rotates by itself.
    pub ends: Option<Instant>,
}

impl Epoch {
    /// For implementations of [`Device`].
    pub fn new(generation: u64, ends: Option<Instant>) -> Self {
        Self { generation, ends }
    }
}

/// Seals the packets of one association.
///
/// A `packet` runs from the PSP header to the tag. Its first `clear` bytes, at least the 16 of the
/// header, are only authenticated.
pub trait Sealer: Send + Sync {
    /// Writes an IV that is higher than any before, encrypts, and writes the tag.
    fn seal(&mut self, packet: &mut [u8], clear: usize);

    /// The same for a packet that still lacks `data`, which belongs right after the clear bytes.
    fn seal_from(&mut self, packet: &mut [u8], clear: usize, data: &[u8]) {
        packet[clear..][..data.len()].copy_from_slice(data);
        self.seal(packet, clear);
    }
}

/// Opens the packets of one association. `packet` and `clear` are as for a [`Sealer`].
pub trait Opener: Send + Sync {
    /// Decrypts in place, and returns whether the packet is authentic.
    #[must_use]
    fn open(&self, packet: &mut [u8], clear: usize) -> bool;

    /// The same into `out`, which is as long as the encrypted part. That part of `packet`, and on
    /// failure `out`, may be left holding anything.
    #[must_use]
    fn open_into(&self, packet: &mut [u8], clear: usize, out: &mut [u8]) -> bool {
        let authentic = self.open(packet, clear);
        if authentic {
            out.copy_from_slice(&packet[clear..packet.len() - TAG_LEN]);
        }
        authentic
    }
}
