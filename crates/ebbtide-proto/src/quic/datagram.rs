//! The queues of unreliable datagrams (RFC 9221).

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;

use crate::limits::DATAGRAM_OVERHEAD;

/// What to do with a datagram when the send queue is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// Make room by dropping the oldest.
    DropOldest,
    /// Fail with [`SendDatagramError::Blocked`].
    Block,
}

/// Why a datagram was not queued.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendDatagramError {
    /// The peer takes no datagrams.
    #[error("the peer does not accept datagrams")]
    UnsupportedByPeer,
    /// The datagram is over the peer's limit, or does not fit in a packet.
    #[error("the datagram is too large")]
    TooLarge,
    /// The queue is full. [`Event::DatagramsUnblocked`](crate::Event::DatagramsUnblocked) will follow.
    #[error("the datagram queue is full")]
    Blocked,
}

/// Datagrams in order, each with the time after which it is not worth sending.
#[derive(Debug, Default)]
pub(crate) struct DatagramQueue {
    queue: VecDeque<(Bytes, Option<Instant>)>,
    cost: usize,
    pub(crate) dropped: u64,
}

impl DatagramQueue {
    /// An empty queue takes any one datagram.
    pub(crate) fn has_room(&self, len: usize, capacity: usize) -> bool {
        self.queue.is_empty() || self.cost + len + DATAGRAM_OVERHEAD <= capacity
    }

    /// Queues one of the application's datagrams, if the peer takes any of that `size`.
    pub(crate) fn offer(
        &mut self,
        data: Bytes,
        expiry: Option<Instant>,
        when_full: WhenFull,
        size: Option<usize>,
        capacity: usize,
    ) -> Result<(), SendDatagramError> {
        if data.len() > size.ok_or(SendDatagramError::UnsupportedByPeer)? {
            return Err(SendDatagramError::TooLarge);
        }
        if when_full == WhenFull::Block && !self.has_room(data.len(), capacity) {
            return Err(SendDatagramError::Blocked);
        }
        self.push(data, expiry, capacity);
        Ok(())
    }

    /// Appends a datagram, at the expense of the oldest if need be.
    pub(crate) fn push(&mut self, data: Bytes, expiry: Option<Instant>, capacity: usize) {
        while !self.has_room(data.len(), capacity) {
            self.pop();
            self.dropped += 1;
        }
        self.cost += data.len() + DATAGRAM_OVERHEAD;
        self.queue.push_back((data, expiry));
    }

    pub(crate) fn pop(&mut self) -> Option<Bytes> {
        let (data, _) = self.queue.pop_front()?;
        self.cost -= data.len() + DATAGRAM_OVERHEAD;
        Some(data)
    }

    /// Removes the newest `count` datagrams.
    pub(crate) fn take_back(&mut self, count: usize) {
        for (data, _) in self.queue.drain(self.queue.len().saturating_sub(count)..) {
            self.cost -= data.len() + DATAGRAM_OVERHEAD;
        }
    }

    /// The first datagram, after dropping those that have expired or can never fit again.
    pub(crate) fn peek(&mut self, now: Instant, max_len: Option<usize>) -> Option<&Bytes> {
        let useless = |(data, expiry): &(Bytes, Option<Instant>)| {
            max_len.is_none_or(|max| data.len() > max) || expiry.is_some_and(|at| at < now)
        };
        while self.queue.front().is_some_and(useless) {
            self.pop();
            self.dropped += 1;
        }
        self.queue.front().map(|(data, _)| data)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(crate) fn cost(&self) -> usize {
        self.cost
    }
}
