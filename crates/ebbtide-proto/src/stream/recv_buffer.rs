//! A stream's received bytes, each stored where it will be read.
//!
//! The buffer is a chain of blocks that covers the stream from its first unread byte, gaps
//! included. A packet is decrypted straight to its offset if nothing is stored there; its footer
//! spills onto the free bytes that follow, where the next packet will land.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes, BytesMut};

use super::pool::{Block, Memory};
use crate::limits::SPARE_BLOCK_BYTES;
use crate::range_set::RangeSet;
use crate::tuning::{BLOCK_SIZES, MIN_KEPT_RUN};

/// Room for the frame fields, and an ACK, that share a packet with the data.
const FOOTER_ROOM: usize = 64;
const LARGEST_BLOCK: usize = BLOCK_SIZES[BLOCK_SIZES.len() - 1];

/// What the size of a new block depends on.
pub(super) struct Supply<'a> {
    pub(super) memory: &'a mut Memory,
    /// The connection's receive window.
    pub(super) window: u64,
    /// The stream's final size, if known.
    pub(super) final_size: Option<u64>,
    /// The data in one of the packets that are arriving.
    pub(super) frame_len: usize,
}

impl Supply<'_> {
    fn allowance(&self) -> u64 {
        self.window + SPARE_BLOCK_BYTES
    }

    /// Whether the connection holds enough that new blocks should be small.
    fn is_short(&self) -> bool {
        self.memory.allocated() > self.allowance()
    }

    /// Whether the connection holds so much that no block may be larger than its data needs.
    fn is_over_budget(&self) -> bool {
        self.memory.allocated() > 2 * self.allowance()
    }

    /// Makes sure that `spare` can take another frame like this one.
    pub(super) fn renew_spare(&mut self, spare: &mut Option<Block>) {
        let room = self.frame_len + FOOTER_ROOM;
        if spare.as_ref().is_none_or(|block| block.data.len() < room) {
            let frames = if self.is_short() { 1 } else { 4 };
            let size = block_size(frames * room as u64);
            if let Some(smaller) = spare.replace(self.memory.take(size)) {
                self.memory.give(smaller);
            }
        }
    }
}

/// The smallest pooled size that holds `bytes`, or else the largest.
fn block_size(bytes: u64) -> usize {
    let fits = BLOCK_SIZES.into_iter().find(|size| *size as u64 >= bytes);
    fits.unwrap_or(LARGEST_BLOCK)
}

#[derive(Debug)]
struct Span {
    /// The stream offset of the block's first remaining byte.
    start: u64,
    block: Block,
}

impl Span {
    #[inline]
    fn end(&self) -> u64 {
        self.start + self.block.data.len() as u64
    }

    fn advance(&mut self, len: usize) {
        self.block.data.advance(len);
        self.start += len as u64;
    }
}

#[derive(Debug, Default)]
pub(super) struct RecvBuffer {
    /// None is empty, each starts where the one before ends, and the first starts at `read`.
    spans: VecDeque<Span>,
    /// The first unread offset.
    read: u64,
    /// The end of the gap-free prefix.
    ready: u64,
    /// What is stored beyond the first gap.
    scattered: RangeSet,
    /// The free bytes that one more packet needs.
    packet_room: usize,
    /// Up to here the application wants one slice, so no block may end earlier.
    reserved_until: u64,
}

impl RecvBuffer {
    pub(super) fn read_offset(&self) -> u64 {
        self.read
    }

    #[inline]
    pub(super) fn ready_offset(&self) -> u64 {
        self.ready
    }

    pub(super) fn reserved_until(&self) -> u64 {
        self.reserved_until
    }

    /// Whether the buffer holds a block but no bytes, and no message is awaited.
    pub(super) fn is_drained(&self) -> bool {
        !self.spans.is_empty() && self.stored_end() == self.read && self.reserved_until <= self.read
    }

    /// Whether storing `range` would make more than `limit` gaps.
    #[inline]
    pub(super) fn would_exceed_gaps(&self, range: Range<u64>, limit: usize) -> bool {
        self.scattered.len() >= limit && range.start > self.ready && !self.scattered.touches(&range)
    }

    #[inline]
    fn stored_end(&self) -> u64 {
        self.ready.max(self.scattered.end())
    }

    #[inline]
    fn covered_end(&self) -> u64 {
        self.spans.back().map_or(self.read, Span::end)
    }

    /// The rest of the block that covers `offset`, and the place of `offset` in it.
    #[inline]
    fn locate(&mut self, offset: u64) -> Option<(&mut [u8], usize)> {
        let index = match self.spans.back() {
            Some(last) if last.start <= offset => self.spans.len() - 1,
            _ => self.spans.partition_point(|span| span.end() <= offset),
        };
        let span = self.spans.get_mut(index)?;
        let at = usize::try_from(offset.checked_sub(span.start)?).ok()?;
        Some((&mut span.block.data, at))
    }

    /// `len` bytes at `offset` that are allocated, in one block, and hold nothing. This is the
    /// only memory that an unauthenticated header can direct a write to. Nothing changes.
    #[inline]
    pub(super) fn vacancy(&mut self, offset: u64, len: usize) -> Option<&mut [u8]> {
        if offset < self.ready || self.scattered.overlaps(offset..offset + len as u64) {
            return None;
        }
        let (block, at) = self.locate(offset)?;
        block.get_mut(at..)?.get_mut(..len)
    }

    /// All such bytes from `offset` on.
    pub(super) fn room(&mut self, offset: u64) -> Option<&mut [u8]> {
        let free = self
            .scattered
            .first_missing(offset.max(self.ready)..u64::MAX);
        let free = free.filter(|free| free.start == offset)?;
        let (block, at) = self.locate(offset)?;
        let rest = block.get_mut(at..)?;
        let len = (free.end - offset).min(rest.len() as u64);
        Some(&mut rest[..len as usize])
    }

    /// `len` bytes for a forward packet that is guessed to continue the stream after `lead` bytes
    /// of frame fields. Also returns how many of them are unread data, which the caller must save
    /// and restore. Lent bytes were split off the block, so they cannot be among them.
    #[inline]
    pub(super) fn vacancy_after(&mut self, lead: usize, len: usize) -> Option<(&mut [u8], usize)> {
        let last = self
            .spans
            .back_mut()
            .filter(|_| self.scattered.is_empty())?;
        let at = self.ready.checked_sub(last.start)? as usize;
        // An empty block can start later instead, unless an awaited message needs all of it.
        let borrowed = if at == 0 && self.reserved_until <= self.ready {
            0
        } else {
            lead
        };
        Some((
            last.block
                .data
                .get_mut(at.checked_sub(borrowed)?..)?
                .get_mut(..len)?,
            borrowed,
        ))
    }

    /// Drops the frame fields that a forward packet left at the start of an empty block.
    #[inline]
    pub(super) fn skip_lead(&mut self, lead: usize) {
        if let Some(last) = self.spans.back_mut() {
            last.block.data.advance(lead);
        }
    }

    /// Records authenticated bytes that are already in their place.
    #[inline]
    pub(super) fn commit(&mut self, range: Range<u64>, supply: &mut Supply<'_>) {
        self.packet_room = self.packet_room.max(supply.frame_len + FOOTER_ROOM);
        self.record(range);
        if self.covered_end() < self.stored_end() + self.packet_room as u64 {
            self.renew_tail(supply);
        }
    }

    /// The same, leaving every block as it is.
    #[inline]
    pub(super) fn record(&mut self, range: Range<u64>) {
        if range.start <= self.ready {
            self.ready = self.scattered.absorb(self.ready.max(range.end));
        } else {
            self.scattered.insert(range);
        }
    }

    /// Copies in the bytes that are missing, never changing those received before. Returns how
    /// many it copied.
    pub(super) fn insert(&mut self, offset: u64, data: &[u8], supply: &mut Supply<'_>) -> u64 {
        let end = offset + data.len() as u64;
        if end <= self.ready || data.is_empty() {
            return 0;
        }
        self.packet_room = self.packet_room.max(supply.frame_len + FOOTER_ROOM);
        while self.covered_end() < end {
            self.extend(end - self.covered_end(), supply);
        }
        let (mut from, mut copied) = (offset.max(self.ready), 0);
        while let Some(missing) = self.scattered.first_missing(from..end) {
            let (block, at) = self.locate(missing.start).expect("covered above");
            let len = (block.len() - at).min((missing.end - missing.start) as usize);
            block[at..][..len].copy_from_slice(&data[(missing.start - offset) as usize..][..len]);
            from = missing.start + len as u64;
            copied += len as u64;
        }
        self.commit(offset..end, supply);
        copied
    }

    /// Takes over a block that starts with the authenticated bytes of `range`, if they follow all
    /// that is stored. Otherwise copies them as [`insert`](Self::insert) does.
    pub(super) fn adopt(
        &mut self,
        block: Block,
        range: Range<u64>,
        supply: &mut Supply<'_>,
    ) -> u64 {
        let len = (range.end - range.start) as usize;
        let wasteful = supply.is_over_budget() && block.data.len() > 4 * len;
        if wasteful || !self.may_append(range.start) {
            let copied = self.insert(range.start, &block.data[..len], supply);
            supply.memory.give(block);
            return copied;
        }
        self.append(block, supply.memory);
        self.commit(range, supply);
        0
    }

    /// The same for data in the buffer that a socket was read into. The next is expected to come
    /// likewise, so no room is made for it.
    pub(super) fn keep(&mut self, offset: u64, data: BytesMut, supply: &mut Supply<'_>) -> u64 {
        if data.len() < MIN_KEPT_RUN || supply.is_short() || !self.may_append(offset) {
            return self.insert(offset, &data, supply);
        }
        let range = offset..offset + data.len() as u64;
        self.append(supply.memory.keep(data), supply.memory);
        self.record(range);
        0
    }

    fn may_append(&self, offset: u64) -> bool {
        offset == self.stored_end() && offset >= self.reserved_until
    }

    /// Continues the buffer with `block`, right after the last stored byte.
    fn append(&mut self, block: Block, memory: &mut Memory) {
        self.cut_tail(memory);
        let start = self.stored_end();
        self.spans.push_back(Span { start, block });
    }

    /// Ends the last block where its data ends and starts another, so that no packet straddles
    /// the two. Only authenticated frames get here.
    #[cold]
    fn renew_tail(&mut self, supply: &mut Supply<'_>) {
        let end = self.stored_end();
        let nothing_to_come = supply
            .final_size
            .is_some_and(|size| size <= self.covered_end());
        if nothing_to_come || supply.is_over_budget() || end < self.reserved_until {
            return;
        }
        self.cut_tail(supply.memory);
        self.extend(0, supply);
    }

    /// Gives up all room beyond the last stored byte.
    fn cut_tail(&mut self, memory: &mut Memory) {
        let end = self.stored_end();
        while let Some(unused) = self.spans.pop_back_if(|last| last.start >= end) {
            memory.give(unused.block);
        }
        if let Some(last) = self.spans.back_mut() {
            last.block.data.truncate((end - last.start) as usize);
        }
    }

    /// Adds a block towards `needed` more bytes. Blocks grow with what the stream has carried,
    /// and shrink when the connection holds too much.
    fn extend(&mut self, needed: u64, supply: &mut Supply<'_>) {
        let start = self.covered_end();
        let modest = needed.max(4 * self.packet_room as u64);
        let size = match supply.final_size.map(|size| size - start) {
            Some(left) if left < BLOCK_SIZES[0] as u64 / 2 => left as usize,
            _ if supply.is_over_budget() => BLOCK_SIZES[0],
            Some(left) if left < modest => block_size(left + FOOTER_ROOM as u64),
            _ if supply.is_short() => block_size(modest),
            _ => block_size(modest.max(start)),
        };
        self.spans.push_back(Span {
            start,
            block: supply.memory.take(size),
        });
    }

    /// The unread bytes that are contiguous in memory.
    #[inline]
    pub(super) fn peek(&self) -> &[u8] {
        self.spans.front().map_or(&[], |first| {
            &first.block.data[..(self.ready.min(first.end()) - self.read) as usize]
        })
    }

    /// Drops `len` bytes of what [`peek`](Self::peek) shows.
    pub(super) fn consume(&mut self, len: usize, memory: &mut Memory) {
        if let Some(first) = self.spans.front_mut() {
            first.block.data.advance(len);
            self.on_read(len, memory);
        }
    }

    /// Splits off `len` bytes of what [`peek`](Self::peek) shows. They are never written again.
    pub(super) fn lend(&mut self, len: usize, memory: &mut Memory) -> Bytes {
        let Some(first) = self.spans.front_mut() else {
            return Bytes::new();
        };
        let lent = first.block.lend(len);
        self.on_read(len, memory);
        lent
    }

    fn on_read(&mut self, len: usize, memory: &mut Memory) {
        self.read += len as u64;
        self.spans[0].start = self.read;
        if let Some(spent) = self.spans.pop_front_if(|first| first.block.data.is_empty()) {
            memory.give(spent.block);
        }
    }

    /// Makes the last bytes that were read unread again.
    pub(super) fn put_back(&mut self, bytes: &[u8], memory: &mut Memory) {
        if !bytes.is_empty() {
            let mut block = memory.take(bytes.len());
            block.data.copy_from_slice(bytes);
            self.read -= bytes.len() as u64;
            self.spans.push_front(Span {
                start: self.read,
                block,
            });
        }
    }

    /// Puts the next `len` bytes in one block. Returns how many stored bytes had to move.
    pub(super) fn reserve(&mut self, len: usize, memory: &mut Memory) -> u64 {
        let end = self.read + len as u64;
        self.reserved_until = end;
        if len == 0 || self.spans.front().is_some_and(|first| first.end() >= end) {
            return 0;
        }
        // The packet that ends the message needs room for the rest of its payload too.
        let slack = self.packet_room.max(BLOCK_SIZES[0]);
        let mut merged = Span {
            start: self.read,
            block: memory.take(len + slack),
        };
        let mut moved = 0;
        while let Some(first) = self
            .spans
            .front_mut()
            .filter(|first| first.start < merged.end())
        {
            let shared = first.start..first.end().min(merged.end());
            for stored in std::iter::once(self.read..self.ready).chain(self.scattered.iter()) {
                let (from, to) = (stored.start.max(shared.start), stored.end.min(shared.end));
                if from < to {
                    let source =
                        &first.block.data[(from - first.start) as usize..][..(to - from) as usize];
                    merged.block.data[(from - self.read) as usize..][..source.len()]
                        .copy_from_slice(source);
                    moved += to - from;
                }
            }
            first.advance((shared.end - shared.start) as usize);
            if let Some(spent) = self.spans.pop_front_if(|first| first.block.data.is_empty()) {
                memory.give(spent.block);
            }
        }
        self.spans.push_front(merged);
        moved
    }

    /// Gives back every block, and starts afresh for another stream.
    pub(super) fn recycle(&mut self, memory: &mut Memory) {
        (self.spans.drain(..)).for_each(|span| memory.give(span.block));
        *self = Self {
            spans: super::spares::reuse(&mut self.spans),
            ..Self::default()
        };
    }

    /// Gives back every block, and forgets whatever was unread.
    pub(super) fn clear(&mut self, memory: &mut Memory) {
        for span in std::mem::take(&mut self.spans) {
            memory.give(span.block);
        }
        self.scattered = RangeSet::default();
        (self.ready, self.reserved_until) = (self.read, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::super::pool::Pool;
    use super::*;

    /// Delivers, reads and scribbles at random, as packets with any header at all might.
    fn exercise(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut stream = vec![0; rng.usize(1..150_000)];
        rng.fill(&mut stream);
        let mut memory = Memory::new(Pool::new(0));
        let mut buffer = RecvBuffer::default();
        let (mut loans, mut final_size) = (Vec::new(), None);

        while buffer.read < stream.len() as u64 {
            let near = buffer.ready as usize + rng.usize(0..3) * rng.usize(0..9000);
            let start = near
                .saturating_sub(rng.usize(0..2) * rng.usize(0..2000))
                .min(stream.len());
            let data = &stream[start..(start + rng.usize(1..1500)).min(stream.len())];
            let range = start as u64..(start + data.len()) as u64;
            final_size = final_size.or((range.end == stream.len() as u64).then_some(range.end));
            let supply = &mut Supply {
                memory: &mut memory,
                window: 1 << 20,
                final_size,
                frame_len: data.len(),
            };
            match rng.u8(0..14) {
                0 => buffer
                    .vacancy(range.start, rng.usize(0..3000))
                    .into_iter()
                    .for_each(|v| v.fill(0)),
                1 if range.end <= stream.len() as u64 && !data.is_empty() => {
                    let wanted = rng.usize(0..=stream.len() - buffer.read as usize);
                    buffer.reserve(wanted, &mut memory);
                    assert!(
                        buffer.peek().len() as u64
                            >= (wanted as u64).min(buffer.ready - buffer.read)
                    );
                }
                2..=4 => {
                    let (at, len) = (buffer.read as usize, rng.usize(0..=buffer.peek().len()));
                    let loan = buffer.lend(len, &mut memory);
                    if rng.u8(0..8) == 0 {
                        buffer.put_back(&loan[len / 2..], &mut memory);
                    }
                    loans.push((at, loan));
                }
                _ if data.is_empty() => {}
                5 => {
                    let mut block = supply.memory.take(BLOCK_SIZES[0]);
                    block.data[..data.len()].copy_from_slice(data);
                    buffer.adopt(block, range, supply);
                }
                6 => {
                    let run = &stream[start..(start + rng.usize(1..20_000)).min(stream.len())];
                    buffer.keep(range.start, run.into(), supply);
                }
                7 => buffer
                    .room(range.start)
                    .into_iter()
                    .for_each(|room| room.fill(0)),
                _ => match buffer.vacancy(range.start, data.len() + 9) {
                    Some(vacancy) => {
                        vacancy.fill(0xee);
                        vacancy[..data.len()].copy_from_slice(data);
                        buffer.commit(range, supply);
                    }
                    None => _ = buffer.insert(range.start, data, supply),
                },
            }
            loans.retain(|(at, loan): &(usize, Bytes)| {
                assert!(*loan == stream[*at..][..loan.len()], "seed {seed}");
                rng.u8(0..4) > 0
            });
        }
        buffer.clear(&mut memory);
        assert_eq!(memory.allocated(), 0);
    }

    #[test]
    fn no_order_of_writes_changes_a_stored_or_lent_byte() {
        (0..300).for_each(exercise);
    }
}
