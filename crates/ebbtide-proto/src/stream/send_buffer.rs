//! The bytes of one stream, from when they are written until they are acknowledged.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use bytes::{Bytes, BytesMut};

use crate::range_set::RangeSet;

/// Borrowed writes are gathered into allocations of up to this size.
const GATHER_BYTES: usize = 32 << 10;

#[derive(Debug, Default)]
pub(crate) struct SendBuffer {
    /// The application's own chunks, each with its offset.
    chunks: VecDeque<(u64, Bytes)>,
    /// Borrowed writes that follow the last chunk.
    gathered: BytesMut,
    /// The chunk that the last copy ended in, where the next most likely starts.
    cursor: usize,
    written: u64,
    sent: u64,
    /// The end of the acknowledged prefix.
    delivered: u64,
    /// What is acknowledged beyond that.
    acked: RangeSet,
    lost: RangeSet,
    /// Where frames ended, for a peer that needs retransmissions to end at the same places.
    boundaries: BTreeSet<u64>,
}

impl SendBuffer {
    pub(crate) fn push(&mut self, chunk: Bytes) {
        self.seal_gathered();
        let offset = self.written;
        self.written += chunk.len() as u64;
        if !chunk.is_empty() {
            self.chunks.push_back((offset, chunk));
        }
    }

    pub(crate) fn push_copy(&mut self, data: &[u8]) {
        if self.gathered.capacity() - self.gathered.len() < data.len() {
            self.seal_gathered();
            self.gathered
                .reserve(data.len().max(GATHER_BYTES.min(self.written as usize)));
        }
        self.gathered.extend_from_slice(data);
        self.written += data.len() as u64;
    }

    fn seal_gathered(&mut self) {
        if !self.gathered.is_empty() {
            let offset = self.written - self.gathered.len() as u64;
            self.chunks
                .push_back((offset, self.gathered.split().freeze()));
        }
    }

    #[inline]
    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    /// The offset of the first byte that has never been sent.
    #[inline]
    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub(crate) fn unsent(&self) -> u64 {
        self.written - self.sent
    }

    /// The bytes still held, sent or not.
    pub(crate) fn held(&self) -> u64 {
        self.written - self.delivered
    }

    /// The next range to send again. It stops at the boundary of its original frame, if recorded.
    pub(crate) fn first_lost(&self) -> Option<Range<u64>> {
        let lost = self.lost.first()?;
        let boundary = self.boundaries.range(lost.start + 1..).next();
        Some(lost.start..boundary.map_or(lost.end, |at| lost.end.min(*at)))
    }

    pub(crate) fn lost(&self) -> impl Iterator<Item = Range<u64>> {
        self.lost.iter()
    }

    pub(crate) fn first_unacked(&self, range: Range<u64>) -> Option<Range<u64>> {
        self.acked
            .first_missing(range.start.max(self.delivered)..range.end)
    }

    /// Copies the bytes at `offset` into a packet, and notes them as sent.
    #[inline]
    pub(crate) fn transmit(&mut self, offset: u64, mut out: &mut [u8]) {
        let end = offset + out.len() as u64;
        self.on_sent(offset..end);
        self.seek(offset..end);
        while !out.is_empty() {
            let (start, chunk) = &self.chunks[self.cursor];
            let source = &chunk[(end - out.len() as u64 - start) as usize..];
            let (part, rest) = out.split_at_mut(source.len().min(out.len()));
            part.copy_from_slice(&source[..part.len()]);
            self.cursor += usize::from(part.len() == source.len());
            out = rest;
        }
    }

    /// Shares the bytes of `range` and notes them as sent, if they lie together. `range` is not
    /// empty.
    #[inline]
    pub(crate) fn transmit_shared(&mut self, range: Range<u64>) -> Option<Bytes> {
        self.seek(range.clone());
        let (start, chunk) = &self.chunks[self.cursor];
        let within = (range.start - start) as usize..(range.end - start) as usize;
        let data = (within.end <= chunk.len()).then(|| chunk.slice(within))?;
        self.on_sent(range);
        Some(data)
    }

    #[inline]
    fn on_sent(&mut self, range: Range<u64>) {
        if range.start < self.sent {
            self.lost.remove(range.clone());
        }
        self.sent = self.sent.max(range.end);
    }

    /// Has `send` take what it wants of the next `max` unsent bytes, as far as they lie together,
    /// and notes that many as sent. At least `max` bytes must be unsent, and `max` is not 0.
    #[inline]
    pub(crate) fn transmit_slice(&mut self, max: u64, send: impl FnOnce(&[u8]) -> usize) -> usize {
        self.seek(self.sent..self.sent + 1);
        let (start, chunk) = &self.chunks[self.cursor];
        let unsent = &chunk[(self.sent - start) as usize..];
        let len = send(&unsent[..max.min(unsent.len() as u64) as usize]);
        self.sent += len as u64;
        len
    }

    /// Makes sure that `range` is in chunks, and points the cursor at the first of them.
    #[inline]
    fn seek(&mut self, range: Range<u64>) {
        if range.end > self.written - self.gathered.len() as u64 {
            self.seal_gathered();
        }
        let holds = |(start, chunk): &(u64, Bytes)| {
            (*start..start + chunk.len() as u64).contains(&range.start)
        };
        if !self.chunks.get(self.cursor).is_some_and(holds) {
            self.cursor = self
                .chunks
                .partition_point(|(start, _)| *start <= range.start)
                .saturating_sub(1);
        }
    }

    pub(crate) fn mark_boundary(&mut self, offset: u64) {
        self.boundaries.insert(offset);
    }

    /// Whether a frame that carried `range` has since been sent again in pieces.
    pub(crate) fn was_split(&self, range: &Range<u64>) -> bool {
        !range.is_empty()
            && self
                .boundaries
                .range(range.start + 1..range.end)
                .next()
                .is_some()
    }

    pub(crate) fn on_acked(&mut self, range: Range<u64>) {
        if !self.lost.is_empty() {
            self.lost.remove(range.clone());
        }
        if range.start > self.delivered {
            return self.acked.insert(range);
        }
        self.delivered = self.acked.absorb(self.delivered.max(range.end));
        let delivered = self.delivered;
        while self
            .chunks
            .pop_front_if(|(start, chunk)| *start + chunk.len() as u64 <= delivered)
            .is_some()
        {
            self.cursor = self.cursor.saturating_sub(1);
        }
        // A boundary at the prefix's end still tells that a frame across it was split.
        while self.boundaries.first().is_some_and(|at| *at < delivered) {
            self.boundaries.pop_first();
        }
    }

    pub(crate) fn on_lost(&mut self, range: Range<u64>) {
        let mut from = range.start.max(self.delivered);
        while let Some(missing) = self.acked.first_missing(from..range.end) {
            from = missing.end;
            self.lost.insert(missing);
        }
    }

    /// Treats everything as never sent. Nothing may have been acknowledged.
    pub(crate) fn rewind(&mut self) {
        debug_assert!(self.delivered == 0 && self.acked.is_empty());
        self.sent = 0;
        self.lost = RangeSet::default();
        self.boundaries.clear();
    }

    /// An empty buffer with the allocation of this one's queue.
    pub(super) fn recycle(&mut self) -> Self {
        Self {
            chunks: super::spares::reuse(&mut self.chunks),
            ..Self::default()
        }
    }

    /// Drops all data, and keeps only how much of it was sent.
    pub(crate) fn abandon(&mut self) {
        let sent = self.sent;
        *self = Self {
            written: sent,
            sent,
            delivered: sent,
            ..Self::default()
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_back_across_chunks_and_gathered_writes() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut buffer, mut stream) = (SendBuffer::default(), Vec::new());
        for _ in 0..5000 {
            let mut data = vec![0; rng.usize(0..60)];
            rng.fill(&mut data);
            stream.extend_from_slice(&data);
            match rng.bool() {
                true => buffer.push(data.into()),
                false => buffer.push_copy(&data),
            }
            let offset = rng.u64(buffer.delivered..=buffer.sent);
            let mut out = vec![0; rng.usize(0..=stream.len() - offset as usize)];
            let range = offset..offset + out.len() as u64;
            let shared = (!out.is_empty() && rng.bool()).then(|| buffer.transmit_shared(range));
            match shared.flatten() {
                Some(data) => out.copy_from_slice(&data),
                None => buffer.transmit(offset, &mut out),
            }
            assert_eq!(out, stream[offset as usize..][..out.len()]);
            assert!(buffer.sent >= offset + out.len() as u64);
            buffer.on_acked(offset..offset + rng.u64(0..=out.len() as u64));
            buffer.on_acked(0..buffer.sent.saturating_sub(500));
        }
        assert!(
            buffer.chunks.len() < 100,
            "acknowledged chunks are released"
        );
    }

    #[test]
    fn only_unacknowledged_bytes_are_resent_and_at_their_old_boundaries() {
        let mut buffer = SendBuffer::default();
        buffer.push(vec![0; 40].into());
        for start in [0, 10, 20, 30] {
            buffer.transmit(start, &mut [0; 10]);
            buffer.mark_boundary(start + 10);
        }
        buffer.on_acked(20..30);
        buffer.on_lost(0..40);
        for expected in [0..10, 10..20, 30..40] {
            assert_eq!(buffer.first_lost(), Some(expected.clone()));
            buffer.transmit(expected.start, &mut [0; 10]);
        }
        assert_eq!(buffer.first_lost(), None);
        buffer.mark_boundary(4);
        assert!(buffer.was_split(&(0..10)) && !buffer.was_split(&(0..4)));
    }
}
