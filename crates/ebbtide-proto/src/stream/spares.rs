//! The records of closed streams, kept for the next ones. Allocating a record and its queue is a
//! large part of what a short stream costs.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Mutex;

use crate::lock;

/// As many as a few busy connections close between opening more.
const SPARES: usize = 512;
/// What a queue starts with. One that has grown is not kept.
const QUEUE_ENTRIES: usize = 4;

pub(super) struct Spares<T>(Mutex<Vec<Box<T>>>);

impl<T> Spares<T> {
    /// Boxes what `make` returns, in a spare record if there is one. `make` may take parts of that.
    #[inline]
    pub(super) fn boxed(&self, make: impl FnOnce(Option<&mut T>) -> T) -> Box<T> {
        let Some(mut record) = lock(&self.0).pop() else {
            return Box::new(make(None));
        };
        *record = make(Some(&mut record));
        record
    }

    /// `record` must hold no stream data.
    #[inline]
    pub(super) fn keep(&self, record: Box<T>) {
        let mut spares = lock(&self.0);
        if spares.len() < SPARES {
            spares.push(record);
        }
    }
}

/// Takes a queue's allocation, emptied, unless it has grown.
pub(super) fn reuse<T>(queue: &mut VecDeque<T>) -> VecDeque<T> {
    queue.clear();
    let queue = Some(std::mem::take(queue));
    (queue.filter(|queue| queue.capacity() <= QUEUE_ENTRIES)).unwrap_or_default()
}

impl<T> Default for Spares<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> fmt::Debug for Spares<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spares").finish_non_exhaustive()
    }
}
