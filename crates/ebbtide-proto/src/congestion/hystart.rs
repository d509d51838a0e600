//! HyStart++ (RFC 9406): leaves slow start when a queue builds, before it overflows.

use std::time::{Duration, Instant};

use super::Acked;

// RFC 9406 §4.3. The sender is paced, so there is no limit L on the growth from one ACK.
const MIN_RTT_THRESH: Duration = Duration::from_millis(4);
const MAX_RTT_THRESH: Duration = Duration::from_millis(16);
const MIN_RTT_DIVISOR: u32 = 8;
const N_RTT_SAMPLE: u64 = 8;
const CSS_GROWTH_DIVISOR: u64 = 4;
const CSS_ROUNDS: u32 = 5;

#[derive(Clone, Default)]
pub(super) struct HyStart {
    round: Round,
    last_min_rtt: Option<Duration>,
    conservative: Option<Conservative>,
}

#[derive(Clone, Default)]
struct Round {
    start: Option<Instant>,
    min_rtt: Option<Duration>,
    samples: u64,
    bytes: u64,
}

/// Conservative slow start, which tests whether a rise in delay lasts.
#[derive(Clone)]
struct Conservative {
    baseline: Duration,
    rounds: u32,
}

impl HyStart {
    /// The bytes to add to the window, or `None` when slow start is over.
    pub(super) fn on_ack(&mut self, acked: &Acked, mtu: u64) -> Option<u64> {
        if self.round.start.is_none_or(|start| acked.sent_at >= start) {
            self.next_round(acked.now, mtu);
        }
        self.round.bytes = self.round.bytes.saturating_add(acked.bytes);
        if let Some(rtt) = acked.rtt_sample {
            self.round.min_rtt = Some(self.round.min_rtt.map_or(rtt, |min| min.min(rtt)));
            self.round.samples += 1;
            if self.round.samples >= N_RTT_SAMPLE {
                self.judge_delay();
            }
        }
        match &self.conservative {
            None => Some(acked.bytes),
            Some(css) if css.rounds < CSS_ROUNDS => Some(acked.bytes / CSS_GROWTH_DIVISOR),
            Some(_) => None,
        }
    }

    fn next_round(&mut self, now: Instant, mtu: u64) {
        // A peer that acknowledges rarely never gives enough samples. Judge a whole round by what
        // it did give, if an ACK for every other packet would have been enough.
        if self.round.samples < N_RTT_SAMPLE && self.round.bytes >= 2 * N_RTT_SAMPLE * mtu {
            self.judge_delay();
        }
        if let Some(css) = &mut self.conservative {
            css.rounds += 1;
        }
        self.last_min_rtt = self.round.min_rtt;
        self.round = Round {
            start: Some(now),
            ..Round::default()
        };
    }

    fn judge_delay(&mut self) {
        let Some(current) = self.round.min_rtt else {
            return;
        };
        if let Some(css) = &self.conservative {
            if current < css.baseline {
                self.conservative = None;
            }
        } else if let Some(last) = self.last_min_rtt {
            let threshold = (last / MIN_RTT_DIVISOR).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH);
            if current.saturating_sub(last) >= threshold {
                self.conservative = Some(Conservative {
                    baseline: current,
                    rounds: 0,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::testing::{MTU, acked};

    const FULL: Option<u64> = Some(32 * MTU);
    const QUARTER: Option<u64> = Some(8 * MTU);

    /// The growth from the last ACK of each round, given each round's RTT in milliseconds.
    fn growth(acks_per_round: u32, rtts: &[u64]) -> Vec<Option<u64>> {
        let mut hystart = HyStart::default();
        let mut now = Instant::now();
        let round = |&rtt| {
            let rtt = Duration::from_millis(rtt);
            now += rtt;
            let ack = acked(now, rtt, 32 * MTU);
            (1..acks_per_round).for_each(|_| _ = hystart.on_ack(&ack, MTU));
            hystart.on_ack(&ack, MTU)
        };
        rtts.iter().map(round).collect()
    }

    #[test]
    fn the_threshold_is_an_eighth_of_the_rtt_within_bounds() {
        for (rtt, threshold) in [(8, 4), (80, 10), (800, 16)] {
            assert_eq!(growth(8, &[rtt, rtt + threshold - 1]), [FULL, FULL]);
            assert_eq!(growth(8, &[rtt, rtt + threshold]), [FULL, QUARTER]);
        }
    }

    #[test]
    fn lasting_delay_ends_slow_start_after_five_conservative_rounds() {
        assert_eq!(
            growth(8, &[80, 90, 90, 90, 90, 90, 90]),
            [FULL, QUARTER, QUARTER, QUARTER, QUARTER, QUARTER, None]
        );
    }

    #[test]
    fn passing_delay_resumes_slow_start() {
        assert_eq!(growth(8, &[80, 90, 89]), [FULL, QUARTER, FULL]);
    }

    #[test]
    fn a_round_of_few_acks_is_judged_when_it_ends() {
        assert_eq!(growth(2, &[80, 90, 90]), [FULL, FULL, QUARTER]);
    }
}
