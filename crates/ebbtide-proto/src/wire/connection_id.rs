//! Connection IDs and the stateless reset tokens that go with them.

use std::fmt;
use std::ops::Deref;

/// Up to 20 bytes that route a packet to its connection (RFC 9000 §5.1).
#[derive(Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    len: u8,
    bytes: [u8; Self::MAX_LEN],
}

impl ConnectionId {
    /// The length of the longest ID.
    pub const MAX_LEN: usize = 20;

    /// Copies an ID, unless it is too long.
    pub fn new(id: &[u8]) -> Option<Self> {
        let mut bytes = [0; Self::MAX_LEN];
        bytes.get_mut(..id.len())?.copy_from_slice(id);
        Some(Self {
            len: id.len() as u8,
            bytes,
        })
    }

    /// Whether `bytes` start with this ID.
    #[inline]
    pub(crate) fn starts(&self, bytes: &[u8]) -> bool {
        // A comparison of known length needs no call.
        const USUAL_LEN: usize = 8;
        match bytes.first_chunk::<USUAL_LEN>() {
            Some(start) if self.len() == USUAL_LEN => self.bytes[..USUAL_LEN] == *start,
            _ => bytes.starts_with(self),
        }
    }

    pub(crate) fn random(len: u8) -> Self {
        let mut id = Self {
            len,
            ..Self::default()
        };
        crate::crypto::fill_random(&mut id.bytes[..len.into()]);
        id
    }
}

impl Deref for ConnectionId {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The secret that ends a stateless reset (RFC 9000 §10.3).
pub(crate) type ResetToken = [u8; 16];
