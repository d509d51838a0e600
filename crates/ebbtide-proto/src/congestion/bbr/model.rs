//! BBR's estimates of the path: bandwidth, delay and the bunching of ACKs.

use std::time::{Duration, Instant};

use crate::congestion::{Acked, scale};

const MIN_RTT_FILTER_LEN: Duration = Duration::from_secs(10);
const PROBE_RTT_INTERVAL: Duration = Duration::from_secs(5);
/// In round trips.
const EXTRA_ACKED_FILTER_LEN: usize = 10;
/// The growth per round trip that shows that the pipe is not yet full.
const FULL_BW_GROWTH: f64 = 1.25;
const FULL_BW_ROUNDS: u32 = 3;

/// The greatest value in the latest `N` periods.
pub(super) struct MaxFilter<const N: usize>([u64; N]);

impl<const N: usize> MaxFilter<N> {
    pub(super) fn new() -> Self {
        Self([0; N])
    }

    pub(super) fn update(&mut self, value: u64) {
        self.0[0] = self.0[0].max(value);
    }

    /// Starts a new period, unless this one is empty: old values give way only to new ones.
    pub(super) fn advance(&mut self) {
        if self.0[0] > 0 {
            self.0.rotate_right(1);
            self.0[0] = 0;
        }
    }

    pub(super) fn get(&self) -> u64 {
        self.latest(N)
    }

    fn latest(&self, periods: usize) -> u64 {
        self.0.iter().take(periods).copied().fold(0, u64::max)
    }
}

/// The propagation delay, and the schedule for measuring it again.
pub(super) struct MinRtt {
    estimate: Timed,
    /// The least sample in this interval between probes.
    recent: Timed,
}

#[derive(Clone, Copy)]
struct Timed {
    rtt: Option<Duration>,
    at: Instant,
}

impl MinRtt {
    pub(super) fn new(now: Instant) -> Self {
        let unknown = Timed { rtt: None, at: now };
        Self {
            estimate: unknown,
            recent: unknown,
        }
    }

    /// Returns whether it is time to probe.
    pub(super) fn update(&mut self, acked: &Acked) -> bool {
        let now = acked.now;
        let probe_due = now.saturating_duration_since(self.recent.at) > PROBE_RTT_INTERVAL;
        if acked.rtt_sample.is_none() {
            return probe_due;
        }
        // The peer's delay stays in, since the window has to cover it too.
        let rtt = now.saturating_duration_since(acked.sent_at);
        if probe_due || self.recent.rtt.is_none_or(|recent| rtt < recent) {
            self.recent = Timed {
                rtt: Some(rtt),
                at: now,
            };
        }
        let expired = now.saturating_duration_since(self.estimate.at) > MIN_RTT_FILTER_LEN;
        if expired || self.estimate.rtt.is_none() || self.recent.rtt < self.estimate.rtt {
            self.estimate = self.recent;
        }
        probe_due
    }

    pub(super) fn on_probe_done(&mut self, now: Instant) {
        self.recent.at = now;
    }

    pub(super) fn get(&self) -> Option<Duration> {
        self.estimate.rtt
    }
}

/// How far ACKs run ahead of the bandwidth, which is the window needed to span their silences.
pub(super) struct Aggregation {
    extra: MaxFilter<EXTRA_ACKED_FILTER_LEN>,
    start: Instant,
    delivered: u64,
}

impl Aggregation {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            extra: MaxFilter::new(),
            start: now,
            delivered: 0,
        }
    }

    pub(super) fn update(&mut self, acked: &Acked, bandwidth: u64, window: u64) {
        let interval = acked.now.saturating_duration_since(self.start);
        let mut expected = scale(bandwidth, interval.as_secs_f64());
        if self.delivered <= expected {
            self.restart(acked.now);
            expected = 0;
        }
        self.delivered = self.delivered.saturating_add(acked.bytes);
        self.extra.update((self.delivered - expected).min(window));
    }

    pub(super) fn next_round(&mut self) {
        self.extra.advance();
    }

    pub(super) fn restart(&mut self, now: Instant) {
        self.start = now;
        self.delivered = 0;
    }

    pub(super) fn extra_acked(&self) -> u64 {
        self.extra.get()
    }

    /// The estimate from the last whole round trip onwards, for use while the rate still doubles.
    pub(super) fn recent_extra_acked(&self) -> u64 {
        self.extra.latest(2)
    }
}

/// Notices when the delivery rate has stopped growing.
#[derive(Default)]
pub(super) struct Plateau {
    baseline: u64,
    flat_rounds: u32,
}

impl Plateau {
    pub(super) fn starting_at(baseline: u64) -> Self {
        Self {
            baseline,
            flat_rounds: 0,
        }
    }

    pub(super) fn on_round(&mut self, rate: u64) {
        if self.reached() {
            return;
        }
        if rate >= scale(self.baseline, FULL_BW_GROWTH) {
            *self = Self::starting_at(rate);
        } else {
            self.flat_rounds += 1;
        }
    }

    pub(super) fn reached(&self) -> bool {
        self.flat_rounds >= FULL_BW_ROUNDS
    }
}
