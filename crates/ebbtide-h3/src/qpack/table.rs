//! The dynamic table (RFC 9204 section 3.2), addressed by absolute index.

use std::collections::VecDeque;

use super::Field;

#[derive(Default)]
pub(super) struct Table {
    /// Oldest first.
    entries: VecDeque<Field>,
    evicted: u64,
    size: u64,
    capacity: u64,
}

impl Table {
    pub(super) fn insert_count(&self) -> u64 {
        self.evicted + self.entries.len() as u64
    }

    pub(super) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(super) fn set_capacity(&mut self, capacity: u64) {
        self.capacity = capacity;
        self.evict();
    }

    pub(super) fn get(&self, index: u64) -> Option<&Field> {
        self.entries
            .get(usize::try_from(index.checked_sub(self.evicted)?).ok()?)
    }

    /// The entry that an encoder instruction means by `relative`, which counts from the newest.
    pub(super) fn get_relative(&self, relative: u64) -> Option<&Field> {
        self.get(self.insert_count().checked_sub(relative + 1)?)
    }

    pub(super) fn newest_first(&self) -> impl Iterator<Item = (u64, &Field)> {
        (self.evicted..self.insert_count())
            .rev()
            .zip(self.entries.iter().rev())
    }

    /// Adds an entry that is no larger than the capacity, and returns its index.
    pub(super) fn insert(&mut self, field: Field) -> u64 {
        self.size += field.size();
        self.entries.push_back(field);
        self.evict();
        self.insert_count() - 1
    }

    /// The index of the oldest entry that would remain if `size` bytes were inserted.
    pub(super) fn oldest_survivor(&self, size: u64) -> u64 {
        let mut excess = (self.size + size).saturating_sub(self.capacity);
        let doomed = self.entries.iter().take_while(|entry| {
            let needed = excess > 0;
            excess = excess.saturating_sub(entry.size());
            needed
        });
        self.evicted + doomed.count() as u64
    }

    fn evict(&mut self) {
        while self.size > self.capacity
            && let Some(oldest) = self.entries.pop_front()
        {
            self.size -= oldest.size();
            self.evicted += 1;
        }
    }
}
