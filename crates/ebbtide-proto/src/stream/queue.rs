//! The order in which streams send new data.

use std::collections::VecDeque;

use super::StreamId;

/// Streams by priority, highest first, taking turns within each level.
#[derive(Debug, Default)]
pub(super) struct SendQueue {
    /// A level is empty only if it is the only one; it is then kept for its allocation.
    levels: Vec<(i32, VecDeque<StreamId>)>,
}

impl SendQueue {
    #[inline]
    pub(super) fn first(&self) -> Option<StreamId> {
        self.levels.first()?.1.front().copied()
    }

    pub(super) fn top_priority(&self) -> Option<i32> {
        self.first().and(self.levels.first()).map(|level| level.0)
    }

    pub(super) fn len(&self) -> usize {
        self.levels.iter().map(|(_, level)| level.len()).sum()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = StreamId> {
        self.levels.iter().flat_map(|(_, level)| level).copied()
    }

    pub(super) fn push(&mut self, priority: i32, id: StreamId) {
        self.level(priority).push_back(id);
    }

    /// Queues a stream that is sent in one run: it goes before younger streams (RFC 9218 §10).
    pub(super) fn push_by_age(&mut self, priority: i32, id: StreamId) {
        let level = self.level(priority);
        let after = level.iter().rposition(|other| *other < id);
        level.insert(after.map_or(0, |at| at + 1), id);
    }

    pub(super) fn pop(&mut self) {
        if let Some((_, level)) = self.levels.first_mut() {
            level.pop_front();
            self.drop_if_empty(0);
        }
    }

    /// Whether other streams take turns with the first.
    pub(super) fn has_rivals(&self) -> bool {
        self.levels
            .first()
            .is_some_and(|(_, level)| level.len() > 1)
    }

    /// Ends the first stream's turn.
    pub(super) fn rotate(&mut self) {
        if let Some((_, level)) = self.levels.first_mut().filter(|(_, level)| level.len() > 1) {
            level.rotate_left(1);
        }
    }

    pub(super) fn remove(&mut self, priority: i32, id: StreamId) {
        if let Some(at) = self.levels.iter().position(|level| level.0 == priority) {
            self.levels[at].1.retain(|other| *other != id);
            self.drop_if_empty(at);
        }
    }

    fn level(&mut self, priority: i32) -> &mut VecDeque<StreamId> {
        if let [(only, level)] = &mut self.levels[..]
            && level.is_empty()
        {
            *only = priority;
        }
        let at = self.levels.partition_point(|level| level.0 > priority);
        if self.levels.get(at).is_none_or(|level| level.0 != priority) {
            self.levels.insert(at, (priority, VecDeque::new()));
        }
        &mut self.levels[at].1
    }

    fn drop_if_empty(&mut self, at: usize) {
        if self.levels.len() > 1 && self.levels[at].1.is_empty() {
            self.levels.remove(at);
        }
    }
}
