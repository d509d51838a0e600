//! How a session ends.

use std::time::Instant;

use super::Session;
use crate::error::TransportError;
use crate::tcpls::frame::Frame;
use crate::tcpls::pipe::{Path, Stage};
use crate::wire::frame::{Close, Frame as Quic};
use crate::{ConnectionError, Event, VarInt};

impl Session {
    /// Closes at once. Data that the peer has not acknowledged may never reach it.
    pub fn close(&mut self, now: Instant, code: VarInt, reason: &[u8]) {
        self.say_close(code.0, None, reason);
        self.end(now, ConnectionError::LocallyClosed);
    }

    /// Closes once the peer has acknowledged everything written and every datagram has left.
    /// At `deadline` it closes regardless, and ends as timed out. Only the first call counts.
    pub fn close_when_delivered(&mut self, code: VarInt, reason: &[u8], deadline: Instant) {
        self.when_delivered
            .get_or_insert_with(|| (code, Close::bounded(reason).to_vec(), deadline));
    }

    /// Tells a client that the server will not have the session.
    pub fn refuse(&mut self, now: Instant) {
        self.streams.seat.on_refused();
        self.fail(
            now,
            crate::TransportErrorCode::CONNECTION_REFUSED.because(""),
        );
    }

    /// Whether the peer has acknowledged all that was written to streams that were not reset. Over
    /// plain TLS, which has no acknowledgements, whether the socket has taken it all.
    pub fn is_delivered(&self) -> bool {
        let mut pipes = self.paths.iter().filter_map(Path::pipe);
        self.streams.is_delivered()
            && !self.unconfirmed
            && !pipes.any(|pipe| pipe.is_unconfirmed(self.plain.is_some()))
    }

    /// Why the session ended, if it has. It then has no use but for its last actions, and for
    /// reading what arrived.
    pub fn close_reason(&self) -> Option<&ConnectionError> {
        self.close_reason.as_ref()
    }

    pub(super) fn close_if_delivered(&mut self, now: Instant) {
        let Some((_, _, deadline)) = self.when_delivered else {
            return;
        };
        let error = match self.outgoing_datagrams.is_empty() && self.is_delivered() {
            true => ConnectionError::LocallyClosed,
            false if deadline <= now => self.timed_out(),
            false => return,
        };
        if let Some((code, reason, _)) = self.when_delivered.take() {
            self.say_close(code.0, None, &reason);
            self.end(now, error);
        }
    }

    /// Closes because the peer broke a rule.
    #[cold]
    pub(super) fn fail(&mut self, now: Instant, error: TransportError) {
        self.say_close(
            error.code().into(),
            Some(error.frame_type()),
            error.reason().as_bytes(),
        );
        self.end(now, ConnectionError::TransportError(error));
    }

    /// Queues a CONNECTION_CLOSE frame on every connection that can carry one.
    pub(super) fn say_close(&mut self, code: u64, frame_type: Option<u64>, reason: &[u8]) {
        let close = Frame::Quic(Quic::Close(Close {
            code,
            frame_type,
            reason: Close::bounded(reason),
        }));
        let is_plain = self.plain.is_some();
        for pipe in self.paths.iter_mut().filter_map(Path::pipe_mut) {
            if !is_plain && pipe.stage == Stage::Open {
                // The peer may be waiting to learn that its data arrived.
                if let Some(ack) = pipe.received.take_ack(pipe.heard) {
                    pipe.say(&ack);
                }
                pipe.say(&close);
            }
        }
    }

    pub(super) fn end(&mut self, now: Instant, reason: ConnectionError) {
        if self.close_reason.is_some() {
            return;
        }
        tracing::debug!(side = %self.side(), remote = %self.addresses().remote, %reason, "session ended");
        for at in 0..self.paths.len() {
            let path = &mut self.paths[at];
            let has_spoken = path.bytes_sent > 0 || path.validated;
            // Over plain TLS `close_notify` ends the stream, and so is only for one that is whole.
            if let (Some(pipe), None) = (path.pipe_mut(), &self.plain) {
                pipe.tls.end();
            }
            self.release(at, has_spoken);
        }
        if let Some(qlog) = &mut self.qlog {
            qlog.closed(now, &reason);
        }
        let stats = self.stats();
        self.streams.seat.leave(&stats);
        self.when_delivered = None;
        self.events.push_back(Event::Closed(reason.clone()));
        self.close_reason = Some(reason);
    }
}
