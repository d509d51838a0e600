//! Loss thresholds that widen when a loss proves false, as RACK's do (RFC 8985 §6.2).

use std::time::{Duration, Instant};

use super::rtt::{GRANULARITY, Rtt};
use crate::limits::MAX_PACKET_THRESHOLD;

/// RFC 9002 §6.1.1.
const PACKET_THRESHOLD: u64 = 3;
/// Rounds of true losses after which learned thresholds are forgotten.
const MEMORY: u8 = 16;

#[derive(Debug)]
pub(crate) struct Reordering {
    /// How many later packets must be acknowledged before one is lost.
    pub(crate) packet_threshold: u64,
    /// How much longer than a round trip an overtaken packet has been seen to take.
    extra_delay: Duration,
    true_rounds: u8,
    round: Option<LossRound>,
}

/// The losses that one congestion response answered.
#[derive(Debug)]
struct LossRound {
    started: Instant,
    /// Packets declared lost since then that have not turned up.
    missing: u64,
}

impl Default for Reordering {
    fn default() -> Self {
        Self {
            packet_threshold: PACKET_THRESHOLD,
            extra_delay: Duration::ZERO,
            true_rounds: 0,
            round: None,
        }
    }
}

impl Reordering {
    /// How long after it was sent an overtaken packet is lost (RFC 9002 §6.1.2).
    pub(crate) fn time_threshold(&self, rtt: &Rtt) -> Duration {
        let base = rtt.smoothed.max(rtt.latest);
        let margin = (base / 8).max(self.extra_delay.min(base.max(GRANULARITY)));
        (base + margin).max(GRANULARITY)
    }

    pub(crate) fn on_loss(&mut self, now: Instant, newest_sent_at: Instant, packets: u64) {
        match &mut self.round {
            Some(round) if newest_sent_at <= round.started => round.missing += packets,
            _ => {
                self.true_rounds += 1;
                if self.true_rounds > MEMORY {
                    *self = Self::default();
                }
                self.round = Some(LossRound {
                    started: now,
                    missing: packets,
                });
            }
        }
    }

    /// Learns from a packet that was declared lost at `lost_at` and then acknowledged, after
    /// `overtaken_by` later ones and `delay` in all. Returns whether the whole round was false.
    pub(crate) fn on_false_loss(
        &mut self,
        lost_at: Instant,
        overtaken_by: u64,
        delay: Duration,
        rtt: &Rtt,
    ) -> bool {
        let with_margin = overtaken_by + overtaken_by / 4 + 1;
        self.packet_threshold = self
            .packet_threshold
            .max(with_margin)
            .min(MAX_PACKET_THRESHOLD);
        self.extra_delay = self
            .extra_delay
            .max(delay.saturating_sub(rtt.smoothed) * 5 / 4);
        self.true_rounds = 0;
        let Some(round) = self.round.as_mut().filter(|round| lost_at >= round.started) else {
            return false;
        };
        round.missing -= 1;
        self.round.take_if(|round| round.missing == 0).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_late_acknowledgement_turns_loss_detection_off() {
        let (now, rtt) = (Instant::now(), Rtt::new(Duration::from_millis(100)));
        let mut learnt = Reordering::default();
        for (overtaken_by, threshold) in [(4000, 5001), (1 << 40, MAX_PACKET_THRESHOLD)] {
            learnt.on_false_loss(now, overtaken_by, Duration::from_secs(3600), &rtt);
            assert_eq!(learnt.packet_threshold, threshold);
            assert_eq!(learnt.time_threshold(&rtt), 2 * rtt.smoothed);
        }
    }
}
