//! The memory that an endpoint's connections share for their streams.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};

use super::recv::Recv;
use super::send::Send;
use super::spares::Spares;
use crate::limits::POOLED_BLOCKS;
use crate::lock;
use crate::tuning::{BLOCK_SIZES, RECEIVE_BUFFER};

#[derive(Debug)]
pub(crate) struct Pool {
    /// Emptied blocks by size, newest last. The application may still hold bytes of any of them.
    free: Mutex<[VecDeque<BytesMut>; BLOCK_SIZES.len()]>,
    /// What is left of the endpoint's budget for growing receive windows.
    budget: AtomicU64,
    pub(super) sending: Spares<Send>,
    pub(super) receiving: Spares<Recv>,
}

/// One allocation of receive memory.
#[derive(Debug)]
pub(crate) struct Block {
    /// The part that is neither read nor cut off. Callers only ever shorten it.
    pub(crate) data: BytesMut,
    /// The size of the whole allocation, all of which is initialised.
    size: usize,
    /// Whether this is the one handle through which the allocation returns to the pool.
    returns: bool,
}

impl Block {
    /// Splits off the first `len` bytes, never to be written again.
    #[inline]
    pub(super) fn lend(&mut self, len: usize) -> Bytes {
        // Sharing an allocation takes another, which only a pooled block needs.
        match len == self.data.len() && class_of(self.size).is_none() {
            true => std::mem::take(&mut self.data).freeze(),
            false => self.data.split_to(len).freeze(),
        }
    }

    /// `handle` comes from a block of `size`. Makes that block whole again, if no other part of
    /// it is in use.
    fn reclaim(handle: &mut BytesMut, size: usize) -> bool {
        handle.clear();
        let whole = handle.try_reclaim(size) && handle.capacity() == size;
        if whole {
            // SAFETY: the handle is into an allocation of `size` bytes that was made by `zeroed`
            // and never grown. `try_reclaim` does not allocate, so a capacity of `size` is that
            // whole allocation, owned by this handle alone and initialised.
            unsafe { handle.set_len(size) };
        }
        whole
    }
}

impl Pool {
    pub(crate) fn new(budget: u64) -> Arc<Self> {
        Arc::new(Self {
            free: Mutex::default(),
            budget: AtomicU64::new(budget),
            sending: Spares::default(),
            receiving: Spares::default(),
        })
    }

    /// Blocks are reused as they are: zeroing one, or faulting in fresh pages, would cost more
    /// than the copy that they save. Stale bytes are never readable, since only received ranges are.
    pub(crate) fn take(&self, size: usize) -> Block {
        let reused = class_of(size).and_then(|class| {
            let free = &mut lock(&self.free)[class];
            // The newest blocks are warm in the cache; the oldest is the likeliest to be free.
            let mut candidates = (0..free.len()).rev().take(3).chain(0..free.len().min(1));
            let found = candidates.find(|&at| Block::reclaim(&mut free[at], size))?;
            free.remove(found)
        });
        Block {
            data: reused.unwrap_or_else(|| BytesMut::zeroed(size)),
            size,
            returns: true,
        }
    }

    /// Makes a block that came from [`take`](Self::take) whole again, or else swaps it for another.
    #[inline]
    pub(crate) fn renew(&self, block: &mut Block) {
        let size = block.size;
        if block.data.len() < size && !Block::reclaim(&mut block.data, size) {
            self.give(std::mem::replace(block, self.take(size)));
        }
    }

    fn give(&self, block: Block) {
        let Some(class) = class_of(block.size).filter(|_| block.returns) else {
            return;
        };
        let free = &mut lock(&self.free)[class];
        if free.len() == POOLED_BLOCKS {
            free.pop_front();
        }
        free.push_back(block.data);
    }
}

fn class_of(size: usize) -> Option<usize> {
    BLOCK_SIZES.iter().position(|class| *class == size)
}

/// One connection's account with the pool.
#[derive(Debug)]
pub(super) struct Memory {
    pool: Arc<Pool>,
    /// The capacity of the blocks that the connection holds, gaps and slack included.
    allocated: u64,
    /// What the connection has drawn from the endpoint's budget.
    reserved: u64,
}

impl Memory {
    pub(super) fn new(pool: Arc<Pool>) -> Self {
        Self {
            pool,
            allocated: 0,
            reserved: 0,
        }
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(super) fn allocated(&self) -> u64 {
        self.allocated
    }

    pub(super) fn take(&mut self, size: usize) -> Block {
        self.allocated += size as u64;
        self.pool.take(size)
    }

    /// Makes a block of part of a receive buffer. It keeps all of that alive, and counts as much.
    pub(super) fn keep(&mut self, data: BytesMut) -> Block {
        self.allocated += RECEIVE_BUFFER as u64;
        Block {
            data,
            size: RECEIVE_BUFFER,
            returns: false,
        }
    }

    pub(super) fn give(&mut self, block: Block) {
        self.allocated -= block.size as u64;
        self.pool.give(block);
    }

    /// Draws up to `wanted` bytes from the endpoint's budget, and returns how many it got.
    pub(super) fn reserve(&mut self, wanted: u64) -> u64 {
        let draw = |left: u64| Some(left.saturating_sub(wanted));
        let before = self
            .pool
            .budget
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, draw);
        let granted = wanted.min(before.unwrap_or(0));
        self.reserved += granted;
        granted
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.pool.budget.fetch_add(self.reserved, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_reused_only_after_its_last_loan_ends() {
        let mut memory = Memory::new(Pool::new(0));
        let mut block = memory.take(BLOCK_SIZES[0]);
        let address = block.data.as_ptr();
        block.data[..4].copy_from_slice(b"lent");
        let loan = block.data.split_to(4).freeze();
        memory.give(block);

        let mut other = memory.take(BLOCK_SIZES[0]);
        other.data.fill(0xff);
        assert_eq!(loan, "lent");

        drop(loan);
        let again = memory.take(BLOCK_SIZES[0]);
        assert_eq!(
            (again.data.as_ptr(), again.data.len()),
            (address, BLOCK_SIZES[0])
        );
    }

    #[test]
    fn the_budget_is_shared_and_comes_back() {
        let pool = Pool::new(100);
        let (mut first, mut second) = (Memory::new(pool.clone()), Memory::new(pool));
        assert_eq!((first.reserve(70), second.reserve(70)), (70, 30));
        drop(first);
        assert_eq!(second.reserve(1000), 70);
    }

    #[test]
    fn a_burst_leaves_only_a_few_free_blocks_behind() {
        let pool = Pool::new(0);
        let blocks = Vec::from_iter((0..200).map(|_| pool.take(BLOCK_SIZES[0])));
        blocks.into_iter().for_each(|block| pool.give(block));
        assert_eq!(lock(&pool.free)[0].len(), POOLED_BLOCKS);
    }
}
