//! Round-trip time estimation (RFC 9002 §5).

use std::time::{Duration, Instant};

/// The resolution of timers (RFC 9002 §6.1.2).
pub(crate) const GRANULARITY: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Rtt {
    pub(crate) latest: Duration,
    pub(crate) smoothed: Duration,
    pub(crate) variation: Duration,
    pub(crate) min: Duration,
    pub(crate) first_sample_at: Option<Instant>,
}

impl Rtt {
    pub(crate) fn new(guess: Duration) -> Self {
        Self {
            latest: guess,
            smoothed: guess,
            variation: guess / 2,
            min: guess,
            first_sample_at: None,
        }
    }

    /// Takes a sample, and returns it less the peer's delay where that is plausible.
    pub(crate) fn update(
        &mut self,
        now: Instant,
        sample: Duration,
        ack_delay: Duration,
    ) -> Duration {
        if self.first_sample_at.is_none() {
            *self = Self {
                first_sample_at: Some(now),
                ..Self::new(sample)
            };
            return sample;
        }
        self.latest = sample;
        self.min = self.min.min(sample);
        let adjusted = sample
            .checked_sub(ack_delay)
            .filter(|rest| *rest >= self.min)
            .unwrap_or(sample);
        self.variation = (3 * self.variation + self.smoothed.abs_diff(adjusted)) / 4;
        self.smoothed = (7 * self.smoothed + adjusted) / 8;
        adjusted
    }

    /// The probe timeout, without the peer's acknowledgement delay (RFC 9002 §6.2.1).
    pub(crate) fn probe_timeout(&self) -> Duration {
        self.smoothed + (4 * self.variation).max(GRANULARITY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peers_delay_is_subtracted_but_never_below_the_minimum() {
        let (now, ms) = (Instant::now(), Duration::from_millis);
        let mut rtt = Rtt::new(ms(333));
        assert_eq!(rtt.update(now, ms(80), ms(25)), ms(80));
        assert_eq!(rtt.probe_timeout(), ms(240));
        assert_eq!(rtt.update(now, ms(100), ms(25)), ms(100));
        assert_eq!(rtt.update(now, ms(110), ms(25)), ms(85));
        assert_eq!(rtt.min, ms(80));
    }
}
