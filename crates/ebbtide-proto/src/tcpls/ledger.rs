//! Which records of one TCP connection have been sent, acknowledged and received.

use std::collections::VecDeque;
use std::time::Instant;

use super::frame::Frame;
use crate::limits::{SENT_FRAMES, UPKEEP_FRAMES};
use crate::stream::Control;
use crate::tuning::RECORD_ACK_DELAY;
use crate::wire::frame::Chunk;

/// A frame that the peer will acknowledge.
#[derive(Debug, Clone, Copy)]
pub(super) enum Item {
    Data(Chunk),
    Control(Control),
    Message(u64),
    /// Something of the application's that is never sent again.
    Transient,
    /// Something of our own that is never sent again.
    Upkeep,
}

impl Item {
    /// Whether it is there for the application.
    pub(super) fn is_activity(&self) -> bool {
        !matches!(self, Self::Upkeep | Self::Message(_))
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) record: u64,
    pub(super) at: Instant,
    pub(super) item: Item,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    entries: VecDeque<Entry>,
    /// The number of records sent, and so the number of the next.
    pub(super) records: u64,
    /// The stream bytes among the entries.
    pub(super) in_flight: u64,
    /// The entries that are [`Item::Upkeep`].
    upkeep: usize,
    /// Up to this record, data may have been sent without being kept.
    unkept_until: u64,
}

impl Ledger {
    /// Notes a frame of the record that is being written.
    #[inline]
    pub(super) fn push(&mut self, at: Instant, item: Item) {
        if let Item::Data(chunk) = item {
            self.in_flight += u64::from(chunk.len);
        }
        self.upkeep += usize::from(matches!(item, Item::Upkeep));
        let record = self.records;
        self.entries.push_back(Entry { record, at, item });
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.entries.len() >= SENT_FRAMES
    }

    pub(super) fn takes_upkeep(&self) -> bool {
        self.upkeep < UPKEEP_FRAMES
    }

    /// Takes the oldest entry, if it is in the first `records`.
    #[inline]
    pub(super) fn pop_within(&mut self, records: u64) -> Option<Entry> {
        let entry = self.entries.pop_front_if(|entry| entry.record < records)?;
        if let Item::Data(chunk) = entry.item {
            self.in_flight -= u64::from(chunk.len);
        }
        self.upkeep -= usize::from(matches!(entry.item, Item::Upkeep));
        Some(entry)
    }

    /// The stream data of the entries from `start` on.
    pub(super) fn chunks_from(&self, start: usize) -> impl Iterator<Item = Chunk> {
        self.entries
            .range(start..)
            .filter_map(|entry| match entry.item {
                Item::Data(chunk) if chunk.len > 0 || chunk.fin => Some(chunk),
                _ => None,
            })
    }

    pub(super) fn has_activity_from(&self, start: usize) -> bool {
        self.entries
            .range(start..)
            .any(|entry| entry.item.is_activity())
    }

    /// Notes that the data sent so far cannot all be sent again.
    pub(super) fn mark_unkept(&mut self) {
        self.unkept_until = self.entries.back().map_or(0, |entry| entry.record + 1);
    }

    /// Whether losing the connection now might lose data.
    pub(super) fn has_unkept(&self) -> bool {
        self.entries
            .front()
            .is_some_and(|entry| entry.record < self.unkept_until)
    }

    pub(super) fn trim(&mut self) {
        self.entries.shrink_to_fit();
    }
}

/// The records that have arrived.
#[derive(Debug, Default)]
pub(super) struct Receipts {
    pub(super) records: u64,
    /// When the last one arrived that needs acknowledging, and when to do so at the latest.
    owed: Option<(Instant, Instant)>,
}

/// How soon a record must be acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    Never,
    Soon,
    Now,
}

impl Receipts {
    #[inline]
    pub(super) fn on_record(&mut self, now: Instant, urgency: Urgency) {
        self.records += 1;
        let due = match urgency {
            Urgency::Never => return,
            Urgency::Soon => self.due().unwrap_or_else(|| now + RECORD_ACK_DELAY),
            Urgency::Now => now,
        };
        self.owed = Some((now, due));
    }

    #[inline]
    pub(super) fn due(&self) -> Option<Instant> {
        self.owed.map(|(_, due)| due)
    }

    pub(super) fn take_ack(&mut self, now: Instant) -> Option<Frame<'static>> {
        let delay = now.saturating_duration_since(self.owed.take()?.0);
        Some(Frame::Ack {
            records: self.records,
            delay,
        })
    }
}
