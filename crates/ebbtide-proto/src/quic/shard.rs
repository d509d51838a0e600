//! Which of a server's endpoints a connection ID belongs to.
//!
//! A keyed hash of the ID names the shard. That takes no room in it, works with any generator, and
//! shows an observer nothing.

use std::hash::{BuildHasher, RandomState};

use crate::{Addresses, ConnectionId, Datagrams, Ecn};

#[derive(Debug, Clone)]
pub(super) struct Shard {
    key: RandomState,
    index: u64,
    count: u64,
}

impl Shard {
    pub(super) fn all(count: usize) -> impl Iterator<Item = Self> {
        let (key, count) = (RandomState::new(), count as u64);
        (0..count).map(move |index| Self {
            key: key.clone(),
            index,
            count,
        })
    }

    /// The shard that `id` belongs to, unless that is this one.
    pub(super) fn other_owner(&self, id: &[u8]) -> Option<usize> {
        let (last, rest) = id.split_last()?;
        let owner = (self.key.hash_one(rest) % self.count + u64::from(*last)) % self.count;
        (owner != self.index).then_some(owner as usize)
    }

    /// Changes the last byte of a random ID so that it most likely belongs to this shard.
    pub(super) fn steer(&self, id: ConnectionId) -> ConnectionId {
        let Some(owner) = self.other_owner(&id) else {
            return id;
        };
        let mut bytes = id.to_vec();
        let step = (self.index + self.count - owner as u64) % self.count;
        if let Some(last) = bytes.last_mut() {
            *last = last.wrapping_add(step as u8);
        }
        ConnectionId::new(&bytes).unwrap_or(id)
    }
}

/// Datagrams that came to one of a server's [shards](crate::Endpoint::shards) and belong to another.
#[derive(Debug)]
pub struct Stray {
    shard: usize,
    addresses: Addresses,
    ecn: Ecn,
    data: Vec<u8>,
    stride: usize,
}

impl Stray {
    pub(super) fn new(shard: usize, datagrams: &Datagrams<'_>) -> Self {
        Self {
            shard,
            addresses: datagrams.addresses,
            ecn: datagrams.ecn,
            data: datagrams.data.to_vec(),
            stride: datagrams.stride,
        }
    }

    /// The place of their shard among all.
    pub fn shard(&self) -> usize {
        self.shard
    }

    /// The bytes of memory that this takes, by which to bound a queue.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.data.len()
    }

    /// What to pass to that shard's [`route`](crate::Endpoint::route), once.
    pub fn datagrams(&mut self) -> Datagrams<'_> {
        Datagrams::new(self.addresses, self.ecn, &mut self.data, self.stride)
    }
}
