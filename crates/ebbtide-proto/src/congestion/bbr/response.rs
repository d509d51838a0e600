//! BBR's response to loss and congestion marks, and its undoing.

use std::time::Instant;

use super::Bbr;
use super::model::Plateau;
use super::phase::Phase;
use super::sampler::{Flight, Sample};
use crate::congestion::{Acked, Lost, minimum_window, scale};

/// The share of a flight that may be lost without showing that it was too large.
const LOSS_THRESH: f64 = 0.02;
/// The deepest cut in one round trip, which is CUBIC's.
const BETA: f64 = 0.7;
/// The separate runs of loss in a round trip that it takes to end Startup.
const STARTUP_FULL_LOSS_COUNT: u64 = 6;

/// The limits that congestion has put on the model. `u64::MAX` stands for none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Bounds {
    /// The flight at which a probe lost too much.
    pub(super) long_term_flight: u64,
    /// The flight that is safe until the next probe.
    pub(super) short_term_flight: u64,
    /// The bandwidth that is safe until the next probe.
    pub(super) short_term_bw: u64,
}

impl Bounds {
    pub(super) const NONE: Self = Self {
        long_term_flight: u64::MAX,
        short_term_flight: u64::MAX,
        short_term_bw: u64::MAX,
    };

    pub(super) fn lift_short_term(&mut self) {
        self.short_term_flight = u64::MAX;
        self.short_term_bw = u64::MAX;
    }
}

/// What was lost and delivered in a round trip, which restarts at its first loss.
#[derive(Default)]
pub(super) struct LossRound {
    /// The round ends on the ACK of a packet that left once this much had been delivered.
    ends_at: u64,
    lost: u64,
    runs: u64,
    max_rate: u64,
    max_delivered: u64,
}

impl LossRound {
    pub(super) fn reset(&mut self) {
        *self = Self {
            ends_at: self.ends_at,
            ..Self::default()
        };
    }

    fn record(&mut self, sample: &Sample) {
        self.max_rate = self.max_rate.max(sample.rate.unwrap_or(0));
        self.max_delivered = self.max_delivered.max(sample.delivered);
    }
}

/// What to go back to if the latest losses prove spurious.
pub(super) struct Undo {
    bounds: Bounds,
    too_high: bool,
    /// The probing phase that the losses cut short.
    interrupted: Option<Phase>,
}

impl Flight {
    pub(super) fn lost_too_much(&self) -> bool {
        self.lost > scale(self.size, LOSS_THRESH)
    }

    /// The size at which the flight's losses crossed the threshold, given the latest of them.
    fn size_at_threshold(&self, newly_lost: u64) -> u64 {
        let size = self.size.saturating_sub(newly_lost);
        let earlier = self.lost.saturating_sub(newly_lost);
        let tolerated = scale(size, LOSS_THRESH).saturating_sub(earlier);
        size.saturating_add(scale(tolerated, 1.0 / (1.0 - LOSS_THRESH)))
    }
}

impl Bbr {
    pub(super) fn respond_to_loss(&mut self, lost: &Lost) {
        if self.recovery_start.is_none_or(|start| lost.sent_at > start) {
            self.save_window();
            self.recovery_start = Some(lost.now);
            self.undo = Some(Undo {
                bounds: self.bounds,
                too_high: self.cycle.too_high,
                interrupted: None,
            });
        }
        let round = &mut self.loss_round;
        if round.lost == 0 {
            round.ends_at = self.sampler.delivered();
        }
        round.lost = round.lost.saturating_add(lost.bytes);
        // A report does not say how many runs it holds. Counting two for several packets serves a
        // peer that acknowledges rarely, while one burst of loss still cannot end Startup.
        round.runs += if lost.bytes > self.mtu { 2 } else { 1 };

        if let Some(flight) = self.sampler.on_loss(lost)
            && self.cycle.hearing_probe
            && flight.lost_too_much()
        {
            self.abandon_probe(&flight, lost);
        }
        if lost.persistent {
            self.window = minimum_window(self.mtu);
            self.recovery_start = Some(lost.now);
        }
    }

    /// The draft asks only that marks count as congestion. The delivery rate does not fall with
    /// them as it does with loss, so they cut the window as in CUBIC, and stop any probe.
    pub(super) fn respond_to_mark(&mut self, now: Instant, sent_at: Instant) {
        self.undo = None;
        if self.last_mark_response.is_some_and(|last| sent_at <= last) {
            return;
        }
        self.last_mark_response = Some(now);
        self.bounds.short_term_flight = scale(self.window, BETA);
        match self.phase {
            Phase::Startup => self.enter_drain(),
            Phase::Refill | Phase::Up => self.enter_down(now),
            _ => {}
        }
        self.bound_window();
    }

    pub(super) fn undo_response(&mut self) {
        let Some(undo) = self.undo.take() else { return };
        let (bounds, before) = (&mut self.bounds, undo.bounds);
        bounds.long_term_flight = bounds.long_term_flight.max(before.long_term_flight);
        bounds.short_term_flight = bounds.short_term_flight.max(before.short_term_flight);
        bounds.short_term_bw = bounds.short_term_bw.max(before.short_term_bw);
        self.cycle.too_high &= undo.too_high;
        self.loss_round.lost = 0;
        self.loss_round.runs = 0;
        self.recovery_start = None;

        let probing_rtt = matches!(self.phase, Phase::ProbeRtt(_));
        match undo.interrupted {
            Some(Phase::Startup) => {
                self.filled_pipe = false;
                self.plateau = Plateau::default();
                if !probing_rtt {
                    self.phase = Phase::Startup;
                }
            }
            Some(_) if !probing_rtt && self.phase != Phase::Up => self.enter_refill(),
            _ => {}
        }
        self.restore_window();
    }

    pub(super) fn check_recovery_done(&mut self, acked: &Acked) {
        let ended = self.recovery_start.take_if(|start| acked.sent_at > *start);
        if ended.is_some() {
            self.restore_window();
        }
    }

    pub(super) fn update_loss_round(&mut self, sample: &Sample) {
        self.loss_round.record(sample);
        if sample.prior_delivered < self.loss_round.ends_at {
            return;
        }
        let round = std::mem::take(&mut self.loss_round);
        self.loss_round.ends_at = self.sampler.delivered();
        self.loss_round.record(sample);

        // The draft lowers the short-term bounds after any loss. Under steady random loss each
        // round then delivers a little less than the last, and the rate sinks until the next
        // probe. So the threshold that the draft applies to probes applies here too.
        if round.lost <= scale(round.max_delivered.saturating_add(round.lost), LOSS_THRESH) {
            return;
        }
        if self.phase == Phase::Startup && round.runs >= STARTUP_FULL_LOSS_COUNT {
            self.bounds.long_term_flight = self.bdp().max(round.max_delivered);
            self.note_interruption();
            self.enter_drain();
        } else if !self.phase.is_probing_bandwidth() {
            if self.bounds.short_term_flight == u64::MAX {
                self.bounds.short_term_flight = self.window;
            }
            let flight = scale(self.bounds.short_term_flight, BETA);
            self.bounds.short_term_flight = flight.max(round.max_delivered);
            self.bounds.short_term_bw = scale(self.bandwidth(), BETA).max(round.max_rate);
        }
    }

    fn abandon_probe(&mut self, flight: &Flight, lost: &Lost) {
        self.cycle.too_high = true;
        self.cycle.hearing_probe = false;
        if !flight.app_limited {
            let floor = scale(self.bdp().min(self.window), BETA);
            self.bounds.long_term_flight = flight.size_at_threshold(lost.bytes).max(floor);
        }
        if self.phase == Phase::Up {
            self.note_interruption();
            self.enter_down(lost.now);
        }
        self.bound_window();
    }

    fn note_interruption(&mut self) {
        if let Some(undo) = &mut self.undo {
            undo.interrupted = Some(self.phase);
        }
    }
}
