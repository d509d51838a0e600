//! Messages larger than a packet, cut into numbered chunks that are each sent until acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ebbtide_proto::extension::{Context, Fault};

use super::limits::{CHUNK_BYTES, RESERVED_FRAMES};
use crate::trust::encoding::to_binary;

/// The most that a frame's slot, length and index take.
const HEADER_BYTES: usize = 1 + 5 + 5;

/// The body of one frame.
pub(super) struct Chunk<'a> {
    /// The plugin's place in `plugins_to_inject`.
    pub(super) slot: u8,
    /// Of the whole message.
    pub(super) length: usize,
    index: u32,
    data: &'a [u8],
}

impl<'a> Chunk<'a> {
    pub(super) fn read(body: &'a [u8]) -> Option<Self> {
        let ((slot, length, index), data) =
            postcard::take_from_bytes::<(u8, u32, u32)>(body).ok()?;
        let start = u64::from(index) * CHUNK_BYTES as u64;
        let rest = u64::from(length).checked_sub(start)?;
        (rest > 0 && data.len() as u64 == rest.min(CHUNK_BYTES as u64)).then_some(Self {
            slot,
            length: length as usize,
            index,
            data,
        })
    }
}

/// Holds only what has arrived, whatever length the sender claims.
#[derive(Default)]
pub(super) struct Incoming {
    length: usize,
    chunks: BTreeMap<u32, Vec<u8>>,
}

impl Incoming {
    /// The first chunk settles the length, and one that disagrees is ignored.
    pub(super) fn insert(&mut self, chunk: &Chunk<'_>) {
        if self.chunks.is_empty() {
            self.length = chunk.length;
        }
        if chunk.length == self.length {
            (self.chunks.entry(chunk.index)).or_insert_with(|| chunk.data.to_vec());
        }
    }

    pub(super) fn whole(&self) -> Option<Vec<u8>> {
        let is_whole = self.length > 0 && self.chunks.len() == self.length.div_ceil(CHUNK_BYTES);
        is_whole.then(|| self.chunks.values().flatten().copied().collect())
    }
}

/// The frames of one type, which carry one message at a time.
pub(super) struct Outgoing {
    frame_type: u64,
    slot: u8,
    message: Arc<[u8]>,
    unsent: BTreeSet<u32>,
    unacknowledged: BTreeSet<u32>,
    reserved: usize,
}

impl Outgoing {
    pub(super) fn new(frame_type: u64) -> Self {
        Self {
            frame_type,
            slot: 0,
            message: Arc::default(),
            unsent: BTreeSet::new(),
            unacknowledged: BTreeSet::new(),
            reserved: 0,
        }
    }

    pub(super) fn start(&mut self, slot: u8, message: Arc<[u8]>) {
        self.unsent = (0..message.len().div_ceil(CHUNK_BYTES) as u32).collect();
        self.unacknowledged = self.unsent.clone();
        (self.slot, self.message) = (slot, message);
    }

    pub(super) fn is_delivered(&self) -> bool {
        self.unacknowledged.is_empty()
    }

    /// Asks for room for the chunks that wait.
    pub(super) fn reserve(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let size = HEADER_BYTES + self.message.len().min(CHUNK_BYTES);
        while self.reserved < self.unsent.len().min(RESERVED_FRAMES) {
            cx.reserve_frame(self.frame_type, size)?;
            self.reserved += 1;
        }
        Ok(())
    }

    /// Uses up one reservation, and returns the tag of the frame if it writes one.
    pub(super) fn write(&mut self, room: usize, body: &mut Vec<u8>) -> Option<u64> {
        self.reserved = self.reserved.saturating_sub(1);
        let index = *self.unsent.first()?;
        let data = self.message.chunks(CHUNK_BYTES).nth(index as usize)?;
        let header = to_binary(&(self.slot, self.message.len() as u32, index));
        if header.len() + data.len() > room {
            return None;
        }
        body.extend_from_slice(&header);
        body.extend_from_slice(data);
        self.unsent.remove(&index);
        Some(u64::from(self.slot) << 32 | u64::from(index))
    }

    pub(super) fn on_acknowledged(&mut self, tag: u64) {
        if let Some(index) = self.index_of(tag) {
            self.unacknowledged.remove(&index);
            self.unsent.remove(&index);
        }
    }

    pub(super) fn on_lost(&mut self, tag: u64) {
        let index = self.index_of(tag);
        (self.unsent).extend(index.filter(|index| self.unacknowledged.contains(index)));
    }

    /// `None` for a frame of an earlier message.
    fn index_of(&self, tag: u64) -> Option<u32> {
        (tag >> 32 == u64::from(self.slot)).then_some(tag as u32)
    }
}
