//! What passes between the protocol and its sockets.

use crate::{Addresses, Ecn};

/// Received datagrams that share addresses and an ECN mark, laid end to end as GRO delivers them.
#[derive(Debug)]
pub struct Datagrams<'a> {
    pub(crate) addresses: Addresses,
    pub(crate) ecn: Ecn,
    pub(crate) data: &'a mut [u8],
    pub(crate) stride: usize,
}

impl<'a> Datagrams<'a> {
    /// Each datagram in `data` is `stride` bytes long, though the last may be shorter. The buffer
    /// is overwritten as they are decrypted.
    pub fn new(addresses: Addresses, ecn: Ecn, data: &'a mut [u8], stride: usize) -> Self {
        let stride = stride.clamp(1, data.len().max(1));
        Self {
            addresses,
            ecn,
            data,
            stride,
        }
    }

    /// Whether all have been routed.
    pub fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    pub(crate) fn first(&self) -> &[u8] {
        &self.data[..self.stride.min(self.data.len())]
    }

    /// Takes the first `count` datagrams off the front.
    pub(crate) fn split_off(&mut self, count: usize) -> Self {
        let len = (count * self.stride).min(self.data.len());
        let data = self.data.split_off_mut(..len).unwrap_or_default();
        Self { data, ..*self }
    }
}

/// Datagrams to send, which lie end to end in the buffer that was passed in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transmit {
    /// Where to send from, and to.
    pub addresses: Addresses,
    /// The mark for every datagram.
    pub ecn: Ecn,
    /// The length of all of them together.
    pub len: usize,
    /// The length of each; the last may be shorter.
    pub segment_size: usize,
}

/// A datagram that an endpoint sends without any connection: Version Negotiation, Retry, a refusal
/// or a stateless reset.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// Where to send from, and to. The local address is the one that the peer wrote to.
    pub addresses: Addresses,
    /// The datagram.
    pub data: Vec<u8>,
}
