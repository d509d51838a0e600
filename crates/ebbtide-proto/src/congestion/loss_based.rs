//! What NewReno and CUBIC share: slow start, recovery periods and undo (RFC 9002 §7.3).

use std::time::{Duration, Instant};

use super::{
    Acked, Controller, Lost, MAX_WINDOW, Start, initial_window, minimum_window, rate, scale,
};

/// The window doubles in a round trip of slow start, and the pacer must keep up.
const SLOW_START_PACING_GAIN: f64 = 2.0;
/// A little over one, so that a varying RTT leaves no window unused (RFC 9002 §7.7).
const AVOIDANCE_PACING_GAIN: f64 = 1.25;

/// A controller that grows its window by the rules of `G` until it meets loss or a mark.
pub(super) struct LossBased<G> {
    state: State<G>,
    /// The state before the latest response, while that may yet prove needless.
    undo: Option<State<G>>,
    mtu: u64,
}

/// How a window grows and shrinks. Windows are in bytes, and fractional so that small steps add up.
pub(super) trait Growth: Clone + Send + 'static {
    /// The window after an ACK in the path's first slow start, which has no threshold to end it.
    fn first_slow_start(&mut self, window: f64, acked: &Acked, _mtu: f64) -> SlowStart {
        SlowStart::Grow(window + acked.bytes as f64)
    }

    /// The window after `bytes` of an ACK arrive in congestion avoidance.
    fn avoid(&mut self, window: f64, bytes: f64, acked: &Acked, mtu: f64) -> f64;

    /// The window after a congestion event.
    fn reduce(&mut self, window: f64) -> f64;

    fn on_persistent_congestion(&mut self) {}

    fn on_mtu_change(&mut self) {}
}

/// What an ACK does to the first slow start.
#[derive(Debug, PartialEq)]
pub(super) enum SlowStart {
    /// It goes on, with this window.
    Grow(f64),
    Exit,
}

#[derive(Clone)]
struct State<G> {
    growth: G,
    window: f64,
    /// Where slow start ends.
    threshold: f64,
    recovery_start: Option<Instant>,
}

impl<G: Growth> LossBased<G> {
    pub(super) fn new(growth: G, start: &Start) -> Self {
        let mtu = u64::from(start.mtu);
        Self {
            state: State {
                growth,
                window: initial_window(mtu) as f64,
                threshold: f64::INFINITY,
                recovery_start: None,
            },
            undo: None,
            mtu,
        }
    }

    fn in_recovery(&self, sent_at: Instant) -> bool {
        self.state
            .recovery_start
            .is_some_and(|start| sent_at <= start)
    }

    fn enter_recovery(&mut self, now: Instant) {
        let reduced = self.state.growth.reduce(self.state.window);
        self.set_window(reduced);
        self.state.threshold = self.state.window;
        self.state.recovery_start = Some(now);
    }

    fn set_window(&mut self, window: f64) {
        self.state.window = window.clamp(minimum_window(self.mtu) as f64, MAX_WINDOW as f64);
    }
}

impl<G: Growth> Controller for LossBased<G> {
    fn on_ack(&mut self, acked: &Acked) {
        if !acked.window_limited || self.in_recovery(acked.sent_at) {
            return;
        }
        let mtu = self.mtu as f64;
        let state = &mut self.state;
        if state.threshold.is_infinite() {
            match state.growth.first_slow_start(state.window, acked, mtu) {
                SlowStart::Grow(window) => return self.set_window(window),
                SlowStart::Exit => state.threshold = state.window,
            }
        }
        // One large ACK can finish slow start and go on into congestion avoidance.
        let bytes = acked.bytes as f64;
        let below_threshold = (state.threshold - state.window).clamp(0.0, bytes);
        let mut window = state.window + below_threshold;
        if bytes > below_threshold {
            window = state
                .growth
                .avoid(window, bytes - below_threshold, acked, mtu);
        }
        self.set_window(window);
    }

    fn on_loss(&mut self, lost: &Lost) {
        if !self.in_recovery(lost.sent_at) {
            self.undo = Some(self.state.clone());
            self.enter_recovery(lost.now);
        }
        if lost.persistent {
            self.state.growth.on_persistent_congestion();
            self.state.window = minimum_window(self.mtu) as f64;
            self.state.recovery_start = None;
        }
    }

    fn on_ecn(&mut self, now: Instant, sent_at: Instant) {
        // A mark proves congestion, whatever becomes of the packets thought lost.
        self.undo = None;
        if !self.in_recovery(sent_at) {
            self.enter_recovery(now);
        }
    }

    fn on_spurious_loss(&mut self) {
        // RFC 9438 §4.9.2: a window that has already grown back stays as it is.
        if let Some(before) = self.undo.take()
            && before.window >= self.state.window
        {
            self.state = before;
        }
    }

    fn on_mtu_change(&mut self, mtu: u16) {
        self.mtu = mtu.into();
        self.set_window(self.state.window);
        self.state.growth.on_mtu_change();
        if let Some(before) = &mut self.undo {
            before.growth.on_mtu_change();
        }
    }

    fn window(&self) -> u64 {
        self.state.window as u64
    }

    fn pacing_rate(&self, smoothed_rtt: Duration) -> u64 {
        let gain = if self.state.window < self.state.threshold {
            SLOW_START_PACING_GAIN
        } else {
            AVOIDANCE_PACING_GAIN
        };
        rate(scale(self.window(), gain), smoothed_rtt).max(1)
    }
}
