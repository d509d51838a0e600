//! The connection's deadlines. Each is worked out from the state that it depends on, so none can
//! go stale.

use std::time::{Duration, Instant};

use super::Connection;
use crate::limits::IDLE_BLOCK_TIME;
use crate::path::Path;

/// The moments that deadlines count from.
#[derive(Debug)]
pub(super) struct Clock {
    pub(super) created: Instant,
    /// The last packet received, or the first ack-eliciting one sent after it (RFC 9000 §10.1).
    idle_since: Instant,
    sent_since_received: bool,
    /// The last packet received, ack-eliciting packet sent, or probe timeout.
    last_event: Instant,
    discard_keys_at: Option<Instant>,
    trim_at: Option<Instant>,
}

impl Clock {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            created: now,
            idle_since: now,
            sent_since_received: false,
            last_event: now,
            discard_keys_at: None,
            trim_at: None,
        }
    }

    pub(super) fn last_event(&self) -> Instant {
        self.last_event
    }

    pub(super) fn on_received(&mut self, now: Instant) {
        (self.idle_since, self.last_event, self.sent_since_received) = (now, now, false);
    }

    pub(super) fn on_ack_eliciting_sent(&mut self, now: Instant) {
        self.last_event = now;
        if !std::mem::replace(&mut self.sent_since_received, true) {
            self.idle_since = now;
        }
    }

    pub(super) fn on_probe_timeout(&mut self, now: Instant) {
        self.last_event = now;
    }

    pub(super) fn schedule_trim(&mut self, now: Instant) {
        self.trim_at.get_or_insert_with(|| now + IDLE_BLOCK_TIME);
    }
}

impl Connection {
    /// When to call [`handle_timeout`](Self::handle_timeout). Any other call may change it.
    pub fn poll_timeout(&self) -> Option<Instant> {
        if !self.lifecycle.is_open() {
            return self.lifecycle.deadline();
        }
        let deadlines = [
            self.idle_deadline(),
            self.lifecycle.deadline(),
            self.keep_alive_deadline(),
            self.clock.discard_keys_at,
            self.clock.trim_at,
            self.psp.as_ref().and_then(|psp| psp.deadline()),
            self.handover().and_then(|handover| handover.deadline()),
            #[cfg(feature = "extension")]
            self.extensions.as_ref().and_then(|all| all.deadline()),
        ];
        let of_paths = self.all_paths().filter_map(|path| self.path_deadline(path));
        deadlines.into_iter().flatten().chain(of_paths).min()
    }

    fn path_deadline(&self, path: &Path) -> Option<Instant> {
        let can_send = path.is_routed() && path.route.send_budget() >= self.min_datagram();
        let ack = path.space.received.ack_deadline().filter(|_| {
            self.keys.is_some()
                && (can_send || (self.is_scheduling() && self.ack_carrier(path).is_some()))
        });
        let phase = self.phase_deadline(path);
        if !path.is_routed() {
            return ack.into_iter().chain(phase).min();
        }
        let loss = self.loss_deadline(path).map(|(at, _)| at);
        let deadlines = [
            ack,
            phase,
            loss.or_else(|| self.probe_deadline(path)),
            self.stall_deadline(path),
            self.path_keep_alive_deadline(path),
            path.link.release_at,
            path.prune_at,
        ];
        let of_routes = path.routes().filter_map(|(_, route)| route.timeout());
        deadlines.into_iter().flatten().chain(of_routes).min()
    }

    /// Acts on every deadline that has passed. Follow it with
    /// [`poll_transmit`](Self::poll_transmit). A call at any other time is harmless.
    pub fn handle_timeout(&mut self, now: Instant) {
        let due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        #[cfg(feature = "extension")]
        self.set_extension_time(now);
        // A caller whose socket is full never gets as far as `poll_transmit`.
        self.close_if_delivered(now);
        if !self.lifecycle.is_open() {
            return self.lifecycle.on_timeout(now);
        }
        if due(self.idle_deadline()) {
            return self.abort(now, self.timed_out());
        }
        self.pending.ping |= due(self.keep_alive_deadline());
        if self
            .clock
            .discard_keys_at
            .take_if(|at| *at <= now)
            .is_some()
        {
            self.handshake.early_keys = None;
            self.keys
                .iter_mut()
                .for_each(|keys| keys.discard_previous());
        }
        if self.clock.trim_at.take_if(|at| *at <= now).is_some() {
            self.streams.trim();
            if self.streams.holds_blocks() {
                self.clock.schedule_trim(now);
            }
        }
        self.for_paths(|_, path| path.is_routed(), |this| this.on_path_timeout(now));
        #[cfg(feature = "extension")]
        self.on_extension_timeout(now);
        self.settle_paths(now);
    }

    fn on_path_timeout(&mut self, now: Instant) {
        let due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        self.path.link.release_at.take_if(|at| *at <= now);
        match self.loss_deadline(&self.path) {
            Some((at, space)) if at <= now => self.detect_losses(now, space),
            None if due(self.probe_deadline(&self.path)) => self.on_probe_timeout(now),
            _ => {}
        }
        if due(self.stall_deadline(&self.path)) {
            self.stall();
        }
        self.path.standing.ping_due |= due(self.path_keep_alive_deadline(&self.path));
        self.on_validation_timeout(now);
    }

    /// Old keys are kept a little while for packets that were overtaken (RFC 9001 §6.5).
    pub(super) fn schedule_key_discard(&mut self, now: Instant) {
        self.clock.discard_keys_at = Some(now + 3 * self.longest_probe_timeout());
    }

    /// RFC 9000 §10.1.
    fn idle_timeout(&self) -> Option<Duration> {
        const LONGEST: u64 = 1 << 40;
        let peer = self.peer.max_idle_timeout.min(LONGEST);
        let peer = (peer > 0).then(|| Duration::from_millis(peer));
        [self.config.idle_timeout, peer].into_iter().flatten().min()
    }

    fn idle_deadline(&self) -> Option<Instant> {
        let idle = self
            .idle_timeout()
            .map(|timeout| self.clock.idle_since + timeout.max(3 * self.longest_probe_timeout()));
        let handshake = self
            .config
            .handshake_timeout
            .filter(|_| self.is_handshaking());
        [idle, handshake.map(|timeout| self.clock.created + timeout)]
            .into_iter()
            .flatten()
            .min()
    }

    fn keep_alive_interval(&self) -> Option<Duration> {
        let interval = self.config.keep_alive.filter(|_| self.handshake.complete)?;
        let timeout = self.idle_timeout();
        Some(timeout.map_or(interval, |timeout| interval.min(timeout / 2)))
    }

    fn keep_alive_deadline(&self) -> Option<Instant> {
        let interval = self.keep_alive_interval()?;
        (!self.pending.ping && !self.is_scheduling()).then(|| self.clock.last_event + interval)
    }

    /// With multipath each path has its own, or the probes of a dead one would pass for traffic.
    fn path_keep_alive_deadline(&self, path: &Path) -> Option<Instant> {
        let interval = self
            .keep_alive_interval()
            .filter(|_| self.is_scheduling())?;
        let is_idle = path.is_open() && !path.standing.ping_due && !path.space.sent.awaits_ack();
        is_idle.then(|| path.standing.checked_at + interval)
    }
}
