//! A receive window that grows to suit the path.

use std::time::{Duration, Instant};

use crate::VarInt;

/// Below this, a round trip says more about task scheduling than about the network.
const MIN_ROUND_TRIP: Duration = Duration::from_millis(1);

/// The round trips of data that a window grows to hold. One is in flight, one covers a sender in
/// slow start, and the rest covers repairing a loss.
pub(super) const ROUND_TRIPS: u8 = 4;

#[derive(Debug)]
pub(super) struct Window {
    pub(super) size: u64,
    /// The offset that the peer has been allowed to reach.
    pub(super) limit: u64,
    /// When the current measurement began, and how much had been consumed by then.
    epoch: Option<(Instant, u64)>,
    /// Whether an update waits in the control queue.
    pub(super) queued: bool,
    pub(super) round_trips: u8,
}

impl Window {
    pub(super) fn new(size: u64) -> Self {
        Self {
            size,
            limit: size,
            epoch: None,
            queued: false,
            round_trips: ROUND_TRIPS,
        }
    }

    /// Marks an update as queued if it would grant a quarter of the window or more.
    #[inline]
    pub(super) fn claim_update(&mut self, consumed: u64) -> bool {
        self.claim_update_of(consumed, 4)
    }

    /// The same for one of `parts` equal parts of the window.
    #[inline]
    pub(super) fn claim_update_of(&mut self, consumed: u64, parts: u64) -> bool {
        let due = !self.queued && consumed + self.size >= self.limit + self.size.div_ceil(parts);
        self.queued |= due;
        due
    }

    /// The size that holds its round trips of data at the reader's pace.
    pub(super) fn wanted_size(&mut self, consumed: u64, now: Instant, rtt: Duration) -> u64 {
        let rtt = rtt.max(MIN_ROUND_TRIP);
        let (since, before) = *self.epoch.get_or_insert((now, consumed));
        let elapsed = now.saturating_duration_since(since);
        if elapsed < rtt {
            return self.size;
        }
        self.epoch = Some((now, consumed));
        let per_round_trip = consumed.saturating_sub(before) as f64 * rtt.div_duration_f64(elapsed);
        ((f64::from(self.round_trips) * per_round_trip) as u64).max(self.size)
    }

    /// Moves the limit to a window beyond `consumed`, or to `at_least`, and returns it.
    pub(super) fn advance(&mut self, consumed: u64, at_least: u64) -> u64 {
        self.queued = false;
        self.limit = self
            .limit
            .max(consumed + self.size)
            .max(at_least)
            .min(VarInt::MAX.0);
        self.limit
    }
}
