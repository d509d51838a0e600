//! CUBIC (RFC 9438).

use std::time::Instant;

use super::Acked;
use super::hystart::HyStart;
use super::loss_based::{Growth, SlowStart};

/// The steepness of the curve, in datagrams per second cubed (§5.1).
const C: f64 = 0.4;
/// The share of the window that a congestion event leaves (§4.6).
const BETA: f64 = 0.7;
/// The datagrams to add per round trip that match Reno's mean rate, given `BETA` (§4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Clone, Default)]
pub(super) struct Cubic {
    hystart: HyStart,
    /// The window at which the curve levels off.
    w_max: f64,
    /// The window just before the latest reduction.
    prior_window: f64,
    epoch: Option<Epoch>,
}

/// One stage of congestion avoidance.
#[derive(Clone)]
struct Epoch {
    /// The seconds for which the window has been in use.
    t: f64,
    /// The value of `t` at which the curve reaches `w_max`.
    k: f64,
    /// The window that Reno would have.
    w_est: f64,
    last_ack: Instant,
}

impl Growth for Cubic {
    fn first_slow_start(&mut self, window: f64, acked: &Acked, mtu: f64) -> SlowStart {
        match self.hystart.on_ack(acked, mtu as u64) {
            Some(increase) => SlowStart::Grow(window + increase as f64),
            None => SlowStart::Exit,
        }
    }

    fn avoid(&mut self, window: f64, bytes: f64, acked: &Acked, mtu: f64) -> f64 {
        let epoch = self.epoch.get_or_insert_with(|| {
            // With no earlier peak above the window, the curve starts level (§4.8, §4.10).
            self.w_max = self.w_max.max(window);
            Epoch {
                t: 0.0,
                k: ((self.w_max - window) / (C * mtu)).cbrt(),
                w_est: window,
                last_ack: acked.now,
            }
        });
        // Idle and application-limited time must not count (§4.2). Only ACKs for a window in use
        // get here, so count just the time for which their packets were in flight.
        let since = epoch.last_ack.max(acked.sent_at);
        epoch.t += acked.now.saturating_duration_since(since).as_secs_f64();
        epoch.last_ack = acked.now;

        let share = (bytes / window).min(1.0);
        let alpha = if epoch.w_est < self.prior_window {
            ALPHA
        } else {
            1.0
        };
        epoch.w_est += alpha * mtu * share;

        let curve = |t: f64| C * mtu * (t - epoch.k).powi(3) + self.w_max;
        if curve(epoch.t) < epoch.w_est {
            return window.max(epoch.w_est);
        }
        let target = curve(epoch.t + acked.smoothed_rtt.as_secs_f64()).clamp(window, 1.5 * window);
        window + (target - window) * share
    }

    fn reduce(&mut self, window: f64) -> f64 {
        // Fast convergence (§4.7): a falling peak suggests a new flow, so leave it room.
        self.w_max = if window < self.w_max {
            window * (1.0 + BETA) / 2.0
        } else {
            window
        };
        self.prior_window = window;
        self.epoch = None;
        window * BETA
    }

    fn on_persistent_congestion(&mut self) {
        self.w_max = 0.0;
        self.epoch = None;
    }

    fn on_mtu_change(&mut self) {
        // The curve is scaled in datagrams. Drawing it afresh from the window avoids a jump.
        self.epoch = None;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::congestion::Algorithm;
    use crate::congestion::testing::{MTU, Script};

    /// A path that has just recovered from a loss at 640 datagrams, for which K is 7.83 s.
    fn after_loss() -> Script {
        let mut path = Script::new(Algorithm::Cubic);
        path.rounds(6, 1);
        path.lose();
        assert_eq!(path.window(), 448 * MTU);
        path.wait(path.rtt);
        path
    }

    fn assert_near(path: &Script, datagrams: u64, tolerance: u64) {
        let actual = path.window() / MTU;
        assert!(actual.abs_diff(datagrams) <= tolerance, "{actual}");
    }

    #[test]
    fn follows_the_curve_however_acks_are_batched() {
        for acks in [1, 8, 200] {
            let mut path = after_loss();
            // 0.4 (t - 7.83)³ + 640 at 4, 8 and 16 seconds.
            path.rounds(40, acks);
            assert_near(&path, 617, 2);
            path.rounds(40, acks);
            assert_near(&path, 640, 1);
            path.rounds(80, acks);
            assert_near(&path, 858, 2);
        }
    }

    #[test]
    fn keeps_up_with_reno_on_a_short_path() {
        let mut path = after_loss();
        path.rtt = Duration::from_micros(20);
        // 9/17 of a datagram per round as far as the old window, then a whole one.
        path.rounds(340, 1);
        assert_near(&path, 628, 1);
        path.rounds(123, 1);
        assert_near(&path, 740, 1);
    }

    #[test]
    fn a_falling_peak_lowers_the_plateau() {
        let mut path = after_loss();
        path.wait(path.rtt);
        path.lose();
        path.wait(path.rtt);
        path.rounds(55, 8);
        assert_near(&path, 448 * 85 / 100, 1);
    }

    #[test]
    fn idle_time_does_not_advance_the_curve() {
        let (mut busy, mut idle) = (after_loss(), after_loss());
        busy.rounds(20, 1);
        idle.rounds(10, 1);
        idle.wait(Duration::from_secs(60));
        idle.rounds(10, 1);
        assert_eq!(idle.window(), busy.window());
    }

    #[test]
    fn a_larger_mtu_does_not_make_the_curve_jump() {
        let mut path = after_loss();
        path.rounds(160, 1);
        let before = path.window();
        path.controller.on_mtu_change(9000);
        path.round(1);
        assert!(path.window() <= before + 9000);
    }

    #[test]
    fn rising_delay_ends_slow_start_without_loss() {
        let mut path = Script::new(Algorithm::Cubic);
        path.rounds(4, 10);
        path.rtt += Duration::from_millis(20);
        path.rounds(8, 10);
        let before = path.window();
        path.round(10);
        assert!((before + 1..=before + MTU).contains(&path.window()));
    }
}
