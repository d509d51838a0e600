//! Asks the peer for fewer acknowledgements as the window grows (draft-ietf-quic-ack-frequency).

use std::time::Duration;

use crate::limits::MAX_ACK_THRESHOLD;
use crate::wire::frame::AckFrequency;
use crate::wire::params::Params;

/// Acknowledgements per window: enough to keep the sender's clock smooth.
const ACKS_PER_WINDOW: u64 = 8;

#[derive(Debug, Default)]
pub(crate) struct AckRequests {
    latest: Option<AckFrequency>,
    pending: bool,
}

impl AckRequests {
    /// Makes a new request if the last is off by a factor of two. The delay never exceeds the
    /// peer's `max_ack_delay`, so probe timeouts stay right whichever request is in force.
    pub(crate) fn review(
        &mut self,
        window_packets: u64,
        rtt: Duration,
        reordering: u64,
        peer: &Params,
    ) {
        let Some(min_delay) = peer.min_ack_delay else {
            return;
        };
        let threshold = (window_packets / ACKS_PER_WINDOW).clamp(1, MAX_ACK_THRESHOLD);
        let far = |a: u64, b: u64| a >= 2 * b || b >= 2 * a;
        let due = match self.latest {
            Some(last) => far(last.threshold, threshold) || far(last.reordering, reordering),
            None => threshold >= 4,
        };
        if due {
            self.pending = true;
            self.latest = Some(AckFrequency {
                sequence: self.latest.map_or(0, |last| last.sequence + 1),
                threshold,
                max_delay_micros: (rtt.as_micros() as u64 / 4)
                    .clamp(min_delay, peer.max_ack_delay * 1000),
                reordering,
            });
        }
    }

    #[inline]
    pub(crate) fn pending(&self) -> Option<AckFrequency> {
        self.latest.filter(|_| self.pending)
    }

    pub(crate) fn on_sent(&mut self) {
        self.pending = false;
    }

    pub(crate) fn on_lost(&mut self, sequence: u64) {
        self.pending |= self.latest.is_some_and(|last| last.sequence == sequence);
    }
}
