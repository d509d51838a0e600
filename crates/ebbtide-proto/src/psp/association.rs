//! What a receiver gives a sender.

use std::fmt;
use std::ops::Deref;

use zeroize::Zeroizing;

use super::{Spi, Version};

/// A version, an SPI and its key, which is wiped when dropped.
///
/// One [`Sender`](super::Sender) alone may ever use a key: a second would repeat its IVs.
pub struct Association {
    version: Version,
    spi: Spi,
    /// On the heap, so that a move leaves no copy behind.
    key: Zeroizing<Box<[u8]>>,
}

impl Association {
    /// `None` unless `key` has the version's [length](Version::key_len).
    pub fn new(version: Version, spi: Spi, key: &[u8]) -> Option<Self> {
        (key.len() == version.key_len()).then(|| Self {
            version,
            spi,
            key: Zeroizing::new(key.into()),
        })
    }

    /// How its packets are protected.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Its name at the receiver.
    pub fn spi(&self) -> Spi {
        self.spi
    }

    /// The secret.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// The version's number, the SPI and the key: 21 or 37 bytes, for a secure channel. They are
    /// wiped when dropped.
    pub fn to_bytes(&self) -> impl Deref<Target = Vec<u8>> + Send + Sync + use<> {
        let spi = self.spi.get().to_be_bytes();
        Zeroizing::new([&[self.version.number()][..], &spi, &self.key].concat())
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes).filter(|_| bytes.is_empty())
    }

    /// The same off the front of `bytes`.
    pub(crate) fn take(bytes: &mut &[u8]) -> Option<Self> {
        let version = Version::from_number(*bytes.split_off_first()?)?;
        let spi = Spi::new(u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?))?;
        Self::new(version, spi, bytes.split_off(..version.key_len())?)
    }
}

impl fmt::Debug for Association {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Association")
            .field("version", &self.version)
            .field("spi", &self.spi)
            .finish_non_exhaustive()
    }
}
