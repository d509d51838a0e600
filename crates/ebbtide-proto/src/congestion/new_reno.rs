//! NewReno (RFC 9002 §7).

use super::Acked;
use super::loss_based::Growth;

/// RFC 9002 §7.3.2.
const LOSS_REDUCTION_FACTOR: f64 = 0.5;

#[derive(Clone)]
pub(super) struct NewReno;

impl Growth for NewReno {
    fn avoid(&mut self, window: f64, bytes: f64, _: &Acked, mtu: f64) -> f64 {
        window + mtu * bytes / window
    }

    fn reduce(&mut self, window: f64) -> f64 {
        window * LOSS_REDUCTION_FACTOR
    }
}

#[cfg(test)]
mod tests {
    use crate::congestion::Algorithm;
    use crate::congestion::testing::{MTU, Script};

    #[test]
    fn halves_once_per_recovery_period() {
        let mut path = Script::new(Algorithm::NewReno);
        path.round(1);
        assert_eq!(path.window(), 20 * MTU);
        path.lose();
        path.lose();
        path.mark();
        path.ack(10 * MTU);
        assert_eq!(path.window(), 10 * MTU);
        path.wait(path.rtt * 2);
        path.lose();
        assert_eq!(path.window(), 5 * MTU);
    }

    #[test]
    fn avoidance_adds_a_datagram_per_round_however_acks_are_batched() {
        for acks in [1, 4, 300] {
            let mut path = Script::new(Algorithm::NewReno);
            path.rounds(6, 1);
            path.lose();
            path.wait(path.rtt * 2);
            path.rounds(10, acks);
            assert!(path.window().abs_diff(330 * MTU) < MTU / 10, "{acks}");
        }
    }

    #[test]
    fn a_large_ack_leaves_slow_start_at_the_threshold() {
        let mut path = Script::new(Algorithm::NewReno);
        path.rounds(2, 1);
        path.lose_persistently();
        path.ack(38 * MTU);
        assert_eq!(path.window(), 21 * MTU);
    }
}
