//! BBR's state machine: when to speed up, slow down and measure the RTT.

use std::time::{Duration, Instant};

use super::Bbr;
use super::model::Plateau;
use super::sampler::Sample;
use crate::congestion::Acked;

/// Drain gives up after this many round trips, as the queue is then not of its own making.
const MAX_DRAIN_ROUNDS: u64 = 3;
/// The most round trips between bandwidth probes, which keeps BBR's share beside Reno and CUBIC.
const MAX_ROUNDS_BETWEEN_PROBES: u64 = 63;
const PROBE_WAIT_MILLIS: std::ops::RangeInclusive<u64> = 2000..=3000;
const PROBE_RTT_DURATION: Duration = Duration::from_millis(200);

/// `Down`, `Cruise`, `Refill` and `Up` make up the draft's ProbeBW cycle, in that order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Startup,
    Drain {
        first_round: u64,
    },
    Down,
    Cruise,
    Refill,
    Up,
    /// Holds the flight low, once it has fallen that far.
    ProbeRtt(Option<Hold>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Hold {
    since: Instant,
    first_round: u64,
}

impl Phase {
    pub(super) fn pacing_gain(self) -> f64 {
        match self {
            // 4 ln 2, the least that doubles the rate in each round trip.
            Self::Startup => 2.77,
            Self::Drain { .. } => 0.5,
            Self::Down => 0.9,
            Self::Cruise | Self::Refill | Self::ProbeRtt(_) => 1.0,
            Self::Up => 1.25,
        }
    }

    pub(super) fn window_gain(self) -> f64 {
        if self == Self::Up { 2.25 } else { 2.0 }
    }

    pub(super) fn is_probing_bandwidth(self) -> bool {
        matches!(self, Self::Startup | Self::Refill | Self::Up)
    }

    fn is_in_cycle(self) -> bool {
        matches!(self, Self::Down | Self::Cruise | Self::Refill | Self::Up)
    }
}

/// The progress of the bandwidth probing cycle.
pub(super) struct Cycle {
    start: Instant,
    /// The time from `start` until the next probe.
    wait: Duration,
    /// The round from which the wait for the next probe is counted.
    first_round: u64,
    /// Whether the packets now being acknowledged left during a probe.
    pub(super) hearing_probe: bool,
    /// Whether a probe has stopped, and its last round of ACKs is still arriving.
    stopping: bool,
    /// Whether the latest probe lost too much.
    pub(super) too_high: bool,
    /// Whether the latest probe stopped where the one before it had lost too much.
    precautionary: bool,
    /// The rounds for which this probe has raised the long-term bound.
    up_rounds: u32,
    /// Bytes acknowledged and not yet turned into a rise of the long-term bound.
    up_acked: u64,
}

impl Cycle {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            start: now,
            wait: Duration::ZERO,
            first_round: 0,
            hearing_probe: false,
            stopping: false,
            too_high: false,
            precautionary: false,
            up_rounds: 0,
            up_acked: 0,
        }
    }
}

impl Bbr {
    pub(super) fn update_phase(&mut self, acked: &Acked, sample: &Sample) {
        if self.phase == Phase::Startup && self.plateau.reached() {
            self.enter_drain();
        }
        if !self.filled_pipe {
            return;
        }
        if self.cycle.stopping && self.round.began && self.finish_probe(sample) {
            return self.enter_refill();
        }
        if !sample.flight.lost_too_much() {
            self.raise_long_term_bound(acked, sample);
        }

        let drained = acked.in_flight <= self.budget(self.bdp_at(self.max_bw.get()));
        match self.phase {
            Phase::Drain { first_round }
                if drained || self.round.count > first_round + MAX_DRAIN_ROUNDS =>
            {
                self.enter_down(acked.now);
            }
            Phase::Down | Phase::Cruise if self.is_time_to_probe(acked.now) => self.enter_refill(),
            Phase::Down if drained && acked.in_flight <= self.flight_with_headroom() => {
                self.phase = Phase::Cruise;
            }
            Phase::Refill if self.round.began => self.enter_up(sample),
            Phase::Up => self.check_probe_done(acked, sample),
            _ => {}
        }
    }

    pub(super) fn update_probe_rtt(&mut self, acked: &Acked) {
        // A pause in sending has drained the queue as well as a probe would.
        let due = self.min_rtt.update(acked) && !self.idle_restart;
        self.idle_restart = false;
        if due && !matches!(self.phase, Phase::ProbeRtt(_)) {
            self.save_window();
            self.phase = Phase::ProbeRtt(None);
            self.cycle.stopping = true;
            self.restart_round();
        }
        let Phase::ProbeRtt(hold) = self.phase else {
            return;
        };
        self.sampler.mark_app_limited(acked.in_flight);
        match hold {
            None if acked.in_flight <= self.probe_rtt_window() => {
                self.phase = Phase::ProbeRtt(Some(Hold {
                    since: acked.now,
                    first_round: self.round.count,
                }));
                self.restart_round();
            }
            Some(hold) if self.round.count > hold.first_round => {
                self.check_probe_rtt_done(hold, acked.now);
            }
            _ => {}
        }
    }

    pub(super) fn restart_from_idle(&mut self, now: Instant) {
        self.idle_restart = true;
        self.aggregation.restart(now);
        if self.phase.is_in_cycle() {
            self.set_pacing_rate(1.0);
        } else if let Phase::ProbeRtt(Some(hold)) = self.phase {
            self.check_probe_rtt_done(hold, now);
        }
    }

    pub(super) fn enter_drain(&mut self) {
        self.filled_pipe = true;
        self.phase = Phase::Drain {
            first_round: self.round.count,
        };
    }

    pub(super) fn enter_down(&mut self, now: Instant) {
        self.loss_round.reset();
        // Random waits keep flows that share a bottleneck from probing in step.
        self.cycle.first_round = self.round.count.saturating_sub(self.rng.u64(0..=1));
        self.cycle.wait = Duration::from_millis(self.rng.u64(PROBE_WAIT_MILLIS));
        self.cycle.start = now;
        self.cycle.stopping = true;
        self.restart_round();
        self.phase = Phase::Down;
    }

    pub(super) fn enter_refill(&mut self) {
        self.bounds.lift_short_term();
        self.cycle.up_rounds = 0;
        self.cycle.up_acked = 0;
        self.cycle.precautionary = false;
        self.cycle.stopping = false;
        self.restart_round();
        self.phase = Phase::Refill;
    }

    fn enter_up(&mut self, sample: &Sample) {
        self.cycle.hearing_probe = true;
        self.plateau = Plateau::starting_at(sample.rate.unwrap_or(0));
        self.restart_round();
        self.phase = Phase::Up;
    }

    /// Closes the books on a probe. Returns whether to probe again at once, as it is safe to when
    /// a probe stopped out of caution and then lost little.
    fn finish_probe(&mut self, sample: &Sample) -> bool {
        self.cycle.stopping = false;
        self.cycle.hearing_probe = false;
        if !self.phase.is_in_cycle() {
            return false;
        }
        if !sample.flight.app_limited {
            self.max_bw.advance();
        }
        self.cycle.precautionary && !self.cycle.too_high
    }

    fn raise_long_term_bound(&mut self, acked: &Acked, sample: &Sample) {
        self.bounds.long_term_flight = self.bounds.long_term_flight.max(sample.flight.size);
        if self.phase != Phase::Up || !self.is_held_by_long_term_bound() {
            return;
        }
        // One datagram in the first round trip, and twice as many in each that follows.
        let acked_per_datagram = (self.window >> self.cycle.up_rounds).max(self.mtu);
        let total = self.cycle.up_acked.saturating_add(acked.bytes);
        self.cycle.up_acked = total % acked_per_datagram;
        let rise = total / acked_per_datagram * self.mtu;
        self.bounds.long_term_flight = self.bounds.long_term_flight.saturating_add(rise);
        if self.round.began {
            self.cycle.up_rounds = (self.cycle.up_rounds + 1).min(30);
        }
    }

    fn check_probe_done(&mut self, acked: &Acked, sample: &Sample) {
        if self.cycle.too_high && acked.in_flight >= self.bounds.long_term_flight {
            self.cycle.precautionary = true;
        } else if self.is_held_by_long_term_bound() {
            // A flat rate says nothing of the path while our own bound is the cause.
            self.plateau = Plateau::starting_at(sample.rate.unwrap_or(0));
            return;
        } else if !self.plateau.reached() {
            return;
        }
        self.cycle.too_high = false;
        self.enter_down(acked.now);
    }

    fn is_held_by_long_term_bound(&self) -> bool {
        self.window_was_full() && self.window >= self.bounds.long_term_flight
    }

    fn is_time_to_probe(&self, now: Instant) -> bool {
        // Reno would take a round trip for each datagram of the window to probe as far.
        let reno_rounds = self.bdp().min(self.window) / self.mtu;
        now.saturating_duration_since(self.cycle.start) > self.cycle.wait
            || self.round.count - self.cycle.first_round
                >= reno_rounds.min(MAX_ROUNDS_BETWEEN_PROBES)
    }

    fn check_probe_rtt_done(&mut self, hold: Hold, now: Instant) {
        if now.saturating_duration_since(hold.since) <= PROBE_RTT_DURATION {
            return;
        }
        self.min_rtt.on_probe_done(now);
        self.bounds.lift_short_term();
        if self.filled_pipe {
            self.enter_down(now);
            self.phase = Phase::Cruise;
        } else {
            self.phase = Phase::Startup;
        }
        self.restore_window();
    }
}
