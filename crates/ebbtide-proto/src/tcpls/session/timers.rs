//! Deadlines. Each is worked out from the state that it depends on, so none can be left armed.

use std::io;
use std::time::{Duration, Instant};

use super::failover::tcp_failure;
use super::{Role, Session};
use crate::limits::{IDLE_BLOCK_TIME, JOIN_TIMEOUT, ORPHAN_TIME, USER_TIMEOUTS};
use crate::tcpls::pipe::{Link, Path, Pipe, Stage};
use crate::tuning::MIN_REJOIN_TIME;
use crate::{ConnectionError, Timeout};

#[derive(Debug)]
pub(super) struct Clock {
    started: Instant,
    /// When the peer last did something for its application or ours. Upkeep does not count, or no
    /// session would ever be idle.
    activity: Instant,
    /// Our first sending since then, which also starts the idle time anew (RFC 9000 §10.1).
    first_sent: Option<Instant>,
    pinged: Instant,
    /// When to look for memory that is no longer needed.
    trim: Option<Instant>,
    /// Since when no path has worked.
    pub(super) orphaned: Option<Instant>,
}

impl Clock {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            started: now,
            activity: now,
            first_sent: None,
            pinged: now,
            trim: None,
            orphaned: None,
        }
    }

    #[inline]
    pub(super) fn on_activity(&mut self, now: Instant) {
        (self.activity, self.first_sent) = (now, None);
        self.schedule_trim(now);
    }

    pub(super) fn schedule_trim(&mut self, now: Instant) {
        if self.trim.is_none() {
            self.trim = Some(now + IDLE_BLOCK_TIME);
        }
    }

    pub(super) fn on_sent(&mut self, now: Instant) {
        self.first_sent.get_or_insert(now);
    }
}

impl Session {
    /// When [`handle_timeout`](Self::handle_timeout) should next be called.
    pub fn poll_timeout(&self) -> Option<Instant> {
        if self.close_reason.is_some() {
            return None;
        }
        let of_paths = self.paths.iter().flat_map(|path| {
            let pipe = path.open_pipe().filter(|pipe| !pipe.blocked);
            let ack = pipe.and_then(|pipe| pipe.received.due());
            [
                self.link_deadline(path),
                path.open_pipe().and_then(|pipe| self.heartbeat(path, pipe)),
                ack,
            ]
        });
        let of_role = match &self.role {
            Role::Client(client) => client.handover.and_then(|handover| handover.until),
            Role::Server(_, issuer) => issuer.next_renewal().filter(|_| !self.is_backlogged()),
        };
        let close = self
            .when_delivered
            .as_ref()
            .map(|(_, _, deadline)| *deadline);
        let own = [
            self.expiry(),
            self.hello_deadline(),
            self.keep_alive(),
            self.clock.trim,
            close,
            of_role,
        ];
        of_paths.chain(own).flatten().min()
    }

    /// Acts on every deadline that has passed. Pass on what the sockets have read first.
    pub fn handle_timeout(&mut self, now: Instant) {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        if self.close_reason.is_some() {
            return;
        } else if is_due(self.expiry()) {
            self.say_close(
                crate::TransportErrorCode::NO_ERROR.into(),
                Some(0),
                b"idle timeout",
            );
            return self.end(now, self.timed_out());
        } else if is_due(self.hello_deadline()) {
            self.on_first_failed(now, self.timed_out());
        }
        while self.close_reason.is_none()
            && let Some(at) = self
                .paths
                .iter()
                .position(|path| is_due(self.link_deadline(path)))
        {
            match self.paths[at].link {
                Link::Down(_) => self.dial(now, at),
                _ => self.lose(
                    now,
                    at,
                    tcp_failure(io::ErrorKind::TimedOut, "it fell silent"),
                ),
            }
        }
        for at in 0..self.paths.len() {
            let path = &self.paths[at];
            if is_due(path.open_pipe().and_then(|pipe| self.heartbeat(path, pipe)))
                && let Some(pipe) = self.paths[at].pipe_mut()
            {
                (pipe.ping_due, pipe.pinged) = (true, now);
            }
        }
        if is_due(self.keep_alive()) {
            (self.ping_due, self.clock.pinged) = (true, now);
        }
        if is_due(self.clock.trim) {
            self.trim(now);
        }
        if !self.is_handshaking() && !self.is_backlogged() {
            self.issue_tokens(now);
        }
        self.finish_handover(now, |handover| is_due(handover.until));
        self.close_if_delivered(now);
    }

    pub(super) fn timed_out(&self) -> ConnectionError {
        ConnectionError::TimedOut(Timeout {
            handshake: self.is_handshaking(),
            last_send_error: None,
        })
    }

    /// A shorter limit must not apply to silence that was in order under the longer one.
    pub(super) fn restart_silence(&mut self, now: Instant) {
        for pipe in self.paths.iter_mut().filter_map(Path::pipe_mut) {
            pipe.heard = now;
        }
    }

    /// When a path's connection is given up, or a new one is tried.
    fn link_deadline(&self, path: &Path) -> Option<Instant> {
        // A path that has worked is known to be quick, and waiting would hide that it has healed.
        let patience = || match self.silence_limit(path).filter(|_| path.validated) {
            Some(limit) => limit.max(MIN_REJOIN_TIME).min(JOIN_TIMEOUT),
            None => JOIN_TIMEOUT,
        };
        match &path.link {
            Link::Down(retry) => *retry,
            Link::Dialing(_, since) => Some(*since + patience()),
            Link::Up(pipe) => match pipe.stage {
                Stage::Opening => None,
                Stage::Joining(_) => Some(pipe.spoke + (2 * patience()).min(JOIN_TIMEOUT)),
                Stage::Open => Some(pipe.heard + self.silence_limit(path)?),
            },
        }
    }

    /// The kernel's user timeout would never fire at an end that only receives.
    fn silence_limit(&self, path: &Path) -> Option<Duration> {
        if self.is_handshaking() || self.plain.is_some() {
            return None;
        }
        let has_others = self
            .paths
            .iter()
            .filter(|path| path.validated)
            .nth(1)
            .is_some();
        let automatic = self
            .has_failover()
            .then_some(USER_TIMEOUTS[usize::from(has_others)]);
        let measured = path
            .pipe()
            .filter(|pipe| pipe.rtt.first_sample_at.is_some());
        let rtt = path
            .details
            .tcp
            .rtt
            .max(measured.map_or(Duration::ZERO, |pipe| pipe.rtt.min));
        Some(self.user_timeout.or(automatic)?.max(3 * rtt))
    }

    /// Both ends must hear something well within the limit.
    fn heartbeat(&self, path: &Path, pipe: &Pipe) -> Option<Instant> {
        Some(pipe.heard.min(pipe.spoke).max(pipe.pinged) + self.silence_limit(path)? / 3)
    }

    fn idle_timeout(&self) -> Option<Duration> {
        let peer =
            Some(Duration::from_millis(self.peer.max_idle_timeout)).filter(|time| !time.is_zero());
        let shorter = self.config.idle_timeout.into_iter().chain(peer).min()?;
        // Plain TLS has no ping, so an application that wants it kept alive is not timed out.
        let is_exempt = self.plain.is_some() && self.config.keep_alive.is_some();
        (!is_exempt).then(|| {
            shorter
                .min(crate::limits::MAX_TCPLS_TIME)
                .max(3 * self.rtt())
        })
    }

    fn expiry(&self) -> Option<Instant> {
        let Clock {
            started,
            activity,
            first_sent,
            orphaned,
            ..
        } = self.clock;
        let idle = self
            .idle_timeout()
            .map(|timeout| first_sent.unwrap_or(activity) + timeout);
        let handshake = self
            .config
            .handshake_timeout
            .filter(|_| self.is_handshaking());
        let orphan = orphaned
            .filter(|_| idle.is_none())
            .map(|since| since + ORPHAN_TIME);
        [idle, handshake.map(|timeout| started + timeout), orphan]
            .into_iter()
            .flatten()
            .min()
    }

    fn keep_alive(&self) -> Option<Instant> {
        let interval = self
            .config
            .keep_alive
            .filter(|_| !self.is_handshaking() && self.plain.is_none())?;
        let interval = self
            .idle_timeout()
            .map_or(interval, |idle| interval.min(idle / 2));
        Some(self.clock.activity.max(self.clock.pinged) + interval)
    }

    fn trim(&mut self, now: Instant) {
        self.streams.trim();
        for pipe in self.paths.iter_mut().filter_map(Path::pipe_mut) {
            pipe.sent.trim();
        }
        self.clock.trim = self.streams.holds_blocks().then(|| now + IDLE_BLOCK_TIME);
    }
}
