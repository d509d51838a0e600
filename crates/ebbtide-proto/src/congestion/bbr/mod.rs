//! BBRv3 (draft-ietf-ccwg-bbr-06).
//!
//! BBR paces at the bandwidth that it has measured, and keeps about one bandwidth-delay product
//! (BDP) in flight. [`sampler`] turns ACKs into rate samples and [`model`] filters them; [`phase`]
//! decides when to probe, and [`response`] bounds the model after loss or marks. This file derives
//! the window and the pacing rate from them.

mod model;
mod phase;
mod response;
mod sampler;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use super::pacing::quantum;
use super::{
    Acked, Controller, Lost, MAX_WINDOW, Sent, Start, initial_window, minimum_window, rate, scale,
};
use model::{Aggregation, MaxFilter, MinRtt, Plateau};
use phase::{Cycle, Phase};
use response::{Bounds, LossRound, Undo};
use sampler::{Sample, Sampler};

/// Pacing 1% under the estimate lets a standing queue drain.
const PACING_MARGIN: f64 = 0.99;
/// The share of the long-term bound that cruising leaves to other flows.
const HEADROOM: f64 = 0.15;
/// Enough datagrams to keep sending to a peer that acknowledges every other one.
const MIN_PIPE_PACKETS: u64 = 4;
/// One batch with the sender, one on the path and one with the receiver. This is the draft's
/// figure for TCP, since both ends batch as TCP's offloads do.
const OFFLOAD_QUANTA: u64 = 3;

pub(super) struct Bbr {
    mtu: u64,
    initial_window: u64,
    window: u64,
    /// The window to return to after recovery or an RTT probe.
    prior_window: u64,
    /// Unknown until the first ACK.
    pacing_rate: Option<u64>,

    sampler: Sampler,
    round: Round,
    /// Over this bandwidth probing cycle and the last.
    max_bw: MaxFilter<2>,
    min_rtt: MinRtt,
    aggregation: Aggregation,

    phase: Phase,
    cycle: Cycle,
    plateau: Plateau,
    /// Whether Startup has found the path's bandwidth.
    filled_pipe: bool,
    idle_restart: bool,
    rng: fastrand::Rng,

    bounds: Bounds,
    loss_round: LossRound,
    recovery_start: Option<Instant>,
    last_mark_response: Option<Instant>,
    undo: Option<Undo>,
}

/// Round trips, timed by the packets themselves.
#[derive(Default)]
struct Round {
    count: u64,
    /// The round ends on the ACK of a packet that left once this much had been delivered.
    ends_at: u64,
    /// Whether the ACK being handled began a round.
    began: bool,
    /// The latest round in which the window was full.
    window_full_in: Option<u64>,
}

impl Bbr {
    pub(super) fn new(start: &Start) -> Self {
        let mtu = u64::from(start.mtu);
        Self {
            mtu,
            initial_window: initial_window(mtu),
            window: initial_window(mtu),
            prior_window: 0,
            pacing_rate: None,
            sampler: Sampler::new(start.now),
            round: Round::default(),
            max_bw: MaxFilter::new(),
            min_rtt: MinRtt::new(start.now),
            aggregation: Aggregation::new(start.now),
            phase: Phase::Startup,
            cycle: Cycle::new(start.now),
            plateau: Plateau::default(),
            filled_pipe: false,
            idle_restart: false,
            rng: fastrand::Rng::with_seed(start.seed),
            bounds: Bounds::NONE,
            loss_round: LossRound::default(),
            recovery_start: None,
            last_mark_response: None,
            undo: None,
        }
    }

    fn update_round_and_bandwidth(&mut self, sample: &Sample) {
        if sample.prior_delivered >= self.round.ends_at {
            self.restart_round();
            self.round.count += 1;
            self.round.began = true;
            self.aggregation.next_round();
        }
        let Some(rate) = sample.rate else { return };
        if !sample.flight.app_limited || rate >= self.max_bw.get() {
            self.max_bw.update(rate);
        }
        if !sample.flight.app_limited && self.round.began {
            self.plateau.on_round(rate);
        }
    }

    fn restart_round(&mut self) {
        self.round.ends_at = self.sampler.delivered();
    }

    fn window_was_full(&self) -> bool {
        self.round
            .window_full_in
            .is_some_and(|round| round + 1 >= self.round.count)
    }

    fn set_pacing_rate(&mut self, gain: f64) {
        let rate = scale(self.bandwidth(), gain * PACING_MARGIN);
        // Early samples understate the path, so they may only raise the rate.
        if let Some(current) = &mut self.pacing_rate
            && (rate > *current || (self.filled_pipe && rate > 0))
        {
            *current = rate;
        }
    }

    fn initial_pacing_rate(&self, smoothed_rtt: Duration) -> u64 {
        let gain = Phase::Startup.pacing_gain();
        rate(scale(self.initial_window, gain), smoothed_rtt)
    }

    fn set_window(&mut self, acked: &Acked) {
        let extra_acked = if self.filled_pipe {
            self.aggregation.extra_acked()
        } else {
            self.aggregation.recent_extra_acked()
        };
        let target = self.budget(scale(self.bdp(), self.phase.window_gain()) + extra_acked);
        let growth = if acked.window_limited { acked.bytes } else { 0 };
        let grown = self.window.saturating_add(growth);
        if self.filled_pipe {
            self.window = grown.min(target);
        } else if self.window < target || self.sampler.delivered() < self.initial_window {
            self.window = grown;
        }
        self.bound_window();
    }

    fn bound_window(&mut self) {
        let cap = match self.phase {
            Phase::Startup => u64::MAX,
            Phase::Drain { .. } | Phase::Down | Phase::Refill | Phase::Up => {
                self.bounds.long_term_flight
            }
            Phase::Cruise => self.flight_with_headroom(),
            Phase::ProbeRtt(_) => self.flight_with_headroom().min(self.probe_rtt_window()),
        };
        let cap = cap.min(self.bounds.short_term_flight);
        // The window grows into the pipelining minimum, so that a larger MTU does not inflate it.
        let cap = cap.clamp(self.min_pipe(), MAX_WINDOW);
        self.window = self.window.clamp(minimum_window(self.mtu), cap);
    }

    fn save_window(&mut self) {
        if self.recovery_start.is_none() && !matches!(self.phase, Phase::ProbeRtt(_)) {
            self.prior_window = 0;
        }
        self.prior_window = self.prior_window.max(self.window);
    }

    fn restore_window(&mut self) {
        self.window = self.window.max(self.prior_window);
        self.bound_window();
    }

    fn bandwidth(&self) -> u64 {
        self.max_bw.get().min(self.bounds.short_term_bw)
    }

    fn bdp(&self) -> u64 {
        self.bdp_at(self.bandwidth())
    }

    fn bdp_at(&self, bandwidth: u64) -> u64 {
        self.min_rtt.get().map_or(self.initial_window, |rtt| {
            scale(bandwidth, rtt.as_secs_f64()).min(MAX_WINDOW)
        })
    }

    /// Raises `flight` to what batching and delayed ACKs need, however small the BDP.
    fn budget(&self, flight: u64) -> u64 {
        let flight = flight.max(OFFLOAD_QUANTA * self.quantum());
        let probe = if self.phase == Phase::Up { 2 } else { 0 };
        flight.max(self.min_pipe()) + probe * self.mtu
    }

    fn flight_with_headroom(&self) -> u64 {
        let bound = self.bounds.long_term_flight;
        let headroom = scale(bound, HEADROOM).max(self.mtu);
        bound.saturating_sub(headroom).max(self.min_pipe())
    }

    fn probe_rtt_window(&self) -> u64 {
        (self.bdp() / 2).max(self.min_pipe())
    }

    fn quantum(&self) -> u64 {
        quantum(self.pacing_rate.unwrap_or(0), self.mtu)
    }

    fn min_pipe(&self) -> u64 {
        MIN_PIPE_PACKETS * self.mtu
    }
}

impl Controller for Bbr {
    fn on_sent(&mut self, sent: &Sent) {
        if sent.in_flight <= sent.bytes && self.sampler.is_app_limited() {
            self.restart_from_idle(sent.now);
        }
        if sent.in_flight.saturating_add(self.quantum()) > self.window {
            self.round.window_full_in = Some(self.round.count);
        }
        self.sampler.on_sent(sent);
    }

    fn on_app_limited(&mut self, in_flight: u64) {
        self.sampler.mark_app_limited(in_flight);
    }

    fn on_ack(&mut self, acked: &Acked) {
        if self.pacing_rate.is_none() && acked.rtt_sample.is_some() {
            self.pacing_rate = Some(self.initial_pacing_rate(acked.smoothed_rtt));
        }
        self.round.began = false;
        if let Some(sample) = self.sampler.on_ack(acked) {
            self.update_round_and_bandwidth(&sample);
            self.update_loss_round(&sample);
            self.update_phase(acked, &sample);
        }
        self.aggregation
            .update(acked, self.bandwidth(), self.window);
        self.update_probe_rtt(acked);
        self.check_recovery_done(acked);
        self.set_pacing_rate(self.phase.pacing_gain());
        self.set_window(acked);
    }

    fn on_loss(&mut self, lost: &Lost) {
        self.respond_to_loss(lost);
    }

    fn on_ecn(&mut self, now: Instant, sent_at: Instant) {
        self.respond_to_mark(now, sent_at);
    }

    fn on_spurious_loss(&mut self) {
        self.undo_response();
    }

    fn on_mtu_change(&mut self, mtu: u16) {
        self.mtu = mtu.into();
        self.window = self.window.max(minimum_window(self.mtu));
    }

    fn window(&self) -> u64 {
        self.window
    }

    fn pacing_rate(&self, smoothed_rtt: Duration) -> u64 {
        // However poor the estimate, the path keeps sending enough to correct it.
        let floor = rate(minimum_window(self.mtu), smoothed_rtt).max(1);
        self.pacing_rate
            .unwrap_or_else(|| self.initial_pacing_rate(smoothed_rtt))
            .max(floor)
    }
}
