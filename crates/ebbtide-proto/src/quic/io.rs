//! What passes between the protocol and its sockets.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::BytesMut;

use crate::stream::{Block, Pool};
use crate::tuning::{MIN_KEPT_RUN, RECEIVE_BUFFER};
use crate::{Addresses, Ecn};

/// Received datagrams that share addresses and an ECN mark, laid end to end as GRO delivers them.
#[derive(Debug)]
pub struct Datagrams<'a> {
    pub(crate) addresses: Addresses,
    pub(crate) ecn: Ecn,
    pub(crate) data: Storage<'a>,
    pub(crate) stride: usize,
}

impl<'a> Datagrams<'a> {
    /// Each datagram in `data` is `stride` bytes long, though the last may be shorter. The buffer
    /// is overwritten as they are decrypted.
    pub fn new(addresses: Addresses, ecn: Ecn, data: &'a mut [u8], stride: usize) -> Self {
        Self::stored(addresses, ecn, Storage::Borrowed(data), stride)
    }

    fn stored(addresses: Addresses, ecn: Ecn, data: Storage<'a>, stride: usize) -> Self {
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
        let data = self.data.split_to(len);
        Self { data, ..*self }
    }
}

/// Memory to read a socket into, from [`Endpoint::receive_buffer`](crate::Endpoint::receive_buffer).
///
/// A stream can keep part of it instead of copying its data out, which
/// [`CryptoBackend::Ring`](crate::CryptoBackend::Ring) must do with any other buffer.
#[derive(Debug)]
pub struct ReceiveBuffer {
    block: Block,
    pool: Arc<Pool>,
}

impl ReceiveBuffer {
    pub(crate) fn new(pool: Arc<Pool>) -> Self {
        let block = pool.take(RECEIVE_BUFFER);
        Self { block, pool }
    }

    /// Room for the largest datagram or GRO batch. It may hold earlier plaintext.
    pub fn space(&mut self) -> &mut [u8] {
        self.pool.renew(&mut self.block);
        &mut self.block.data
    }

    /// The first `len` bytes of the last [`space`](Self::space), as for [`Datagrams::new`].
    pub fn datagrams(
        &mut self,
        addresses: Addresses,
        ecn: Ecn,
        len: usize,
        stride: usize,
    ) -> Datagrams<'_> {
        let data = match len.min(self.block.data.len()) {
            len @ ..MIN_KEPT_RUN => Storage::Borrowed(&mut self.block.data[..len]),
            len => Storage::Owned(self.block.data.split_to(len)),
        };
        Datagrams::stored(addresses, ecn, data, stride)
    }
}

/// The bytes of received datagrams.
#[derive(Debug)]
pub(crate) enum Storage<'a> {
    Borrowed(&'a mut [u8]),
    /// Part of a [`ReceiveBuffer`].
    Owned(BytesMut),
}

impl Storage<'_> {
    #[inline]
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        match self {
            Self::Owned(bytes) if len < bytes.len() => Self::Owned(bytes.split_to(len)),
            Self::Owned(_) => std::mem::replace(self, Self::Borrowed(&mut [])),
            Self::Borrowed(bytes) => Self::Borrowed(bytes.split_off_mut(..len).unwrap_or_default()),
        }
    }

    #[inline]
    pub(crate) fn advance(&mut self, len: usize) {
        match self {
            Self::Owned(bytes) => bytes::Buf::advance(bytes, len),
            Self::Borrowed(bytes) => _ = bytes.split_off_mut(..len),
        }
    }
}

impl Deref for Storage<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes) => bytes,
        }
    }
}

impl DerefMut for Storage<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes) => bytes,
        }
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
