//! How a connection ends (RFC 9000 §10).

use std::time::Instant;

use super::Connection;
use crate::error::{Code, TransportError};
use crate::wire::frame::Close;
use crate::wire::header::{PacketKind, Space};
use crate::{ConnectionError, Event, Timeout, VarInt};

#[derive(Debug, Default)]
pub(super) struct Lifecycle {
    state: State,
    /// The close to send once everything written has been acknowledged, or at the latest then.
    when_delivered: Option<(Box<Farewell>, Instant)>,
    reason: Option<ConnectionError>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Open,
    /// We have closed, and repeat that ever more rarely to a peer that goes on sending.
    Closing {
        farewell: Box<Farewell>,
        due: bool,
        packets_since: u64,
        until: Instant,
    },
    /// The peer has closed; its connection IDs stay ours for stray packets.
    Draining {
        until: Instant,
    },
    Drained,
}

/// Our CONNECTION_CLOSE frame.
#[derive(Debug, Clone)]
pub(super) struct Farewell {
    code: u64,
    frame_type: Option<u64>,
    reason: Vec<u8>,
}

impl Farewell {
    fn new(code: u64, frame_type: Option<u64>, reason: &[u8]) -> Box<Self> {
        Box::new(Self {
            code,
            frame_type,
            reason: Close::bounded(reason).to_vec(),
        })
    }

    /// The application's code and reason are not for packets that others may read (§10.2.3).
    pub(super) fn frame(&self, kind: PacketKind) -> Close<'_> {
        match (self.frame_type, kind.space()) {
            (None, Space::Initial | Space::Handshake) => Close {
                code: Code::APPLICATION_ERROR.into(),
                frame_type: Some(0),
                reason: &[],
            },
            _ => Close {
                code: self.code,
                frame_type: self.frame_type,
                reason: &self.reason,
            },
        }
    }
}

impl Lifecycle {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Closing { until, .. } | State::Draining { until } => Some(until),
            State::Open => self.when_delivered.as_ref().map(|(_, deadline)| *deadline),
            State::Drained => None,
        }
    }

    pub(super) fn on_timeout(&mut self, now: Instant) {
        // On a stalled machine the period can pass before the close has had its turn to leave.
        let unsent = matches!(self.state, State::Closing { due: true, .. });
        if !unsent && self.deadline().is_some_and(|until| until <= now) {
            self.state = State::Drained;
        }
    }

    /// Ends the closing period as soon as our close has left.
    pub(super) fn cut_short(&mut self, now: Instant) {
        if let State::Closing { until, .. } | State::Draining { until } = &mut self.state {
            *until = now;
        }
    }

    /// Takes the frame to send now, if one is due.
    pub(super) fn take_farewell(&mut self) -> Option<Farewell> {
        match &mut self.state {
            State::Closing { farewell, due, .. } => {
                std::mem::take(due).then(|| (**farewell).clone())
            }
            _ => None,
        }
    }
}

impl Connection {
    /// Closes at once. Data that the peer has not acknowledged may never reach it.
    pub fn close(&mut self, now: Instant, code: VarInt, reason: &[u8]) {
        self.send_close(
            now,
            Farewell::new(code.0, None, reason),
            ConnectionError::LocallyClosed,
        );
    }

    /// Closes once the peer has acknowledged everything written and every datagram has left.
    /// At `deadline` it closes regardless, and ends as timed out. Only the first call counts.
    pub fn close_when_delivered(&mut self, code: VarInt, reason: &[u8], deadline: Instant) {
        self.lifecycle
            .when_delivered
            .get_or_insert_with(|| (Farewell::new(code.0, None, reason), deadline));
    }

    /// Whether the peer has acknowledged all that was written to streams that were not reset.
    pub fn is_delivered(&self) -> bool {
        self.streams.is_delivered()
    }

    /// Why the connection ended, if it has.
    pub fn close_reason(&self) -> Option<&ConnectionError> {
        self.lifecycle.reason.as_ref()
    }

    /// Whether the connection has ended and no packet can matter any more, so that it can be
    /// [removed](crate::Endpoint::remove).
    pub fn is_drained(&self) -> bool {
        matches!(self.lifecycle.state, State::Drained)
    }

    pub(super) fn close_if_delivered(&mut self, now: Instant) {
        let Some((_, deadline)) = self.lifecycle.when_delivered else {
            return;
        };
        // A server that has yet to complete the handshake could not read the close's code.
        let settled = self.handshake.confirmed || !self.handshake.complete;
        let reason = match settled && self.outgoing_datagrams.is_empty() && self.is_delivered() {
            true => ConnectionError::LocallyClosed,
            false if deadline <= now => self.timed_out(),
            false => return,
        };
        if let Some((farewell, _)) = self.lifecycle.when_delivered.take() {
            self.send_close(now, farewell, reason);
        }
    }

    pub(super) fn timed_out(&self) -> ConnectionError {
        ConnectionError::TimedOut(Timeout {
            handshake: self.is_handshaking(),
            last_send_error: self.last_send_error.clone(),
        })
    }

    /// Closes because the peer broke a rule.
    #[cold]
    pub(super) fn fail(&mut self, now: Instant, error: TransportError) {
        let farewell = Farewell::new(
            error.code().into(),
            Some(error.frame_type()),
            error.reason().as_bytes(),
        );
        self.send_close(now, farewell, ConnectionError::TransportError(error));
    }

    /// Ends without telling the peer, which is gone or never was there.
    pub(super) fn abort(&mut self, now: Instant, reason: ConnectionError) {
        self.end(now, State::Drained, reason);
    }

    pub(super) fn on_peer_close(&mut self, now: Instant, close: &Close<'_>) {
        self.drain(now, (*close).into());
    }

    /// Ends at the peer's word, and lets the packets that are under way draw no answer (§10.2.2).
    pub(super) fn drain(&mut self, now: Instant, reason: ConnectionError) {
        let until = self.linger_until(now);
        self.end(now, State::Draining { until }, reason);
    }

    /// §10.2.1.
    pub(super) fn on_packet_after_close(&mut self) {
        if let State::Closing {
            due, packets_since, ..
        } = &mut self.lifecycle.state
        {
            *packets_since += 1;
            *due |= packets_since.is_power_of_two();
        }
    }

    fn send_close(&mut self, now: Instant, farewell: Box<Farewell>, reason: ConnectionError) {
        self.end(
            now,
            State::Closing {
                farewell,
                due: true,
                packets_since: 0,
                until: self.linger_until(now),
            },
            reason,
        );
    }

    fn linger_until(&self, now: Instant) -> Instant {
        now + 3 * self.longest_probe_timeout()
    }

    fn end(&mut self, now: Instant, state: State, reason: ConnectionError) {
        if !self.lifecycle.is_open() {
            return;
        }
        tracing::debug!(side = %self.side, remote = %self.addresses().remote, %reason, "connection ended");
        if let Some(qlog) = &mut self.qlog {
            qlog.closed(now, &reason);
        }
        self.events.push_back(Event::Closed(reason.clone()));
        self.lifecycle = Lifecycle {
            state,
            when_delivered: None,
            reason: Some(reason),
        };
        #[cfg(feature = "extension")]
        self.report_closed(now);
    }
}
