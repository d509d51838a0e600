//! Acknowledgements, and what happens when a TCP connection is lost.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::Session;
use crate::error::{Code, TransportError};
use crate::limits::{DEPARTED_CONNECTIONS, JOIN_REFUSALS};
use crate::tcpls::ledger::Item;
use crate::tcpls::message::Message;
use crate::tcpls::pipe::{Link, Path, Pipe, Stage};
use crate::tcpls::{Action, Notice, SocketId, trace};
use crate::tuning::{REDIAL_DELAY, REDIAL_DELAYS};
use crate::wire::frame::Chunk;
use crate::{Addresses, ConnectionError, Event, PathClosure, PathStatus};

/// The stream data that a lost connection had in flight, by record.
pub(super) struct Departed {
    connection: u64,
    chunks: Vec<(u64, Chunk)>,
}

impl Departed {
    /// Forgetting the oldest costs only some data that is sent twice.
    fn remember(self, among: &mut VecDeque<Self>) {
        if among.len() == DEPARTED_CONNECTIONS {
            among.pop_front();
        }
        among.push_back(self);
    }
}

pub(super) fn tcp_failure(kind: io::ErrorKind, text: &'static str) -> ConnectionError {
    ConnectionError::Tcp(io::Error::new(kind, text).into())
}

pub(super) fn abandoned() -> ConnectionError {
    tcp_failure(io::ErrorKind::ConnectionAborted, "the peer gave it up")
}

pub(super) fn cut_off() -> ConnectionError {
    tcp_failure(io::ErrorKind::UnexpectedEof, "the peer closed it")
}

impl Session {
    /// Reports that a socket could not connect, or has failed. Pass on all that it read first.
    pub fn on_socket_error(&mut self, now: Instant, socket: SocketId, error: io::Error) {
        if let Some(at) = self.find(socket) {
            self.lose(now, at, ConnectionError::Tcp(error.into()));
        }
    }

    /// Reports that a socket has read its last byte. Pass on all that it read first.
    pub fn on_end_of_input(&mut self, now: Instant, socket: SocketId) {
        // A plain TLS peer that has ended its half in good order may still be reading.
        if let Some(at) = self
            .find(socket)
            .filter(|_| !self.plain.as_ref().is_some_and(|plain| plain.peer_ended))
        {
            self.lose(now, at, cut_off());
        }
    }

    /// Switches failover on or off, at both ends. Data that was sent while it was off stays at
    /// risk until it has been acknowledged.
    pub fn set_failover(&mut self, now: Instant, enabled: bool) {
        if self.failover != enabled {
            self.failover = enabled;
            self.restart_silence(now);
            self.mailbox.post(&Message::Failover(enabled));
        }
    }

    /// Whether the session outlives the loss of a TCP connection.
    pub fn has_failover(&self) -> bool {
        self.failover && self.joins && self.plain.is_none()
    }

    /// `delay` is known unless the connection has been given up.
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        at: usize,
        records: u64,
        delay: Option<Duration>,
    ) -> Result<(), TransportError> {
        let Some(pipe) = self.paths[at].pipe_mut() else {
            return Ok(());
        };
        if records > pipe.sent.records {
            return Err(Code::PROTOCOL_VIOLATION
                .because("an acknowledgement of records that were never sent"));
        }
        let (mut run, mut newest, mut is_activity) = (None::<Chunk>, None, false);
        while let Some(entry) = pipe.sent.pop_within(records) {
            newest = Some(entry.at);
            is_activity |= entry.item.is_activity();
            match (entry.item, &mut run) {
                (Item::Data(chunk), Some(run))
                    if (run.id, run.end(), run.fin) == (chunk.id, chunk.offset, false)
                        && run.len < 1 << 30 =>
                {
                    (run.len, run.fin) = (run.len + chunk.len, chunk.fin);
                }
                (Item::Data(chunk), run) => {
                    if let Some(before) = run.replace(chunk) {
                        self.streams.on_data_acked(before);
                    }
                }
                (Item::Control(control), _) => self.streams.on_control_acked(control),
                (Item::Message(sequence), _) => self.mailbox.on_acked(sequence),
                (Item::Transient | Item::Upkeep, _) => {}
            }
        }
        if let Some(run) = run {
            self.streams.on_data_acked(run);
        }
        if let (Some(sent), Some(delay)) = (newest, delay) {
            let sample = now.saturating_duration_since(sent);
            let sample = sample.checked_sub(delay).unwrap_or(sample);
            pipe.rtt.update(now, sample, Duration::ZERO);
        }
        if is_activity {
            self.clock.on_activity(now);
        }
        Ok(())
    }

    pub(super) fn on_abandon(
        &mut self,
        now: Instant,
        connection: u64,
        records: u64,
    ) -> Result<(), TransportError> {
        let is_it = |path: &Path| {
            path.pipe()
                .is_some_and(|pipe| pipe.number == Some(connection))
        };
        match self.paths.iter().position(is_it) {
            Some(at) => {
                self.on_ack(now, at, records, None)?;
                self.lose(now, at, abandoned());
            }
            // The client may have spent the token on a join that never got here.
            None => self.spend_token(now, connection),
        }
        // Acknowledgements queue behind data, so a connection may be lost before any has arrived.
        // Without this, connections that are all cut so early would repeat the same data for ever.
        let departed = self
            .departed
            .iter()
            .position(|lost| lost.connection == connection);
        let chunks = departed
            .and_then(|at| self.departed.remove(at))
            .map(|lost| lost.chunks);
        for (_, chunk) in chunks
            .into_iter()
            .flatten()
            .take_while(|(record, _)| *record < records)
        {
            self.streams.on_data_acked(chunk);
        }
        Ok(())
    }

    /// Gives up a path's connection, if it has one. `paths` may be shorter afterwards.
    pub(super) fn lose(&mut self, now: Instant, at: usize, error: ConnectionError) {
        let path = &self.paths[at];
        if path.socket().is_none() {
            return;
        }
        if self.is_handshaking() {
            return self.on_first_failed(now, error);
        }
        let (id, closure, validated) = (path.id, path.closure, path.validated);
        let was_open = path.open_pipe().is_some();
        let is_unkept = path.pipe().is_some_and(|pipe| pipe.sent.has_unkept());
        tracing::debug!(side = %self.side(), path = %id, %error, "TCP connection lost");
        if let Some(pipe) = self.release(at, matches!(error, ConnectionError::TransportError(_))) {
            self.requeue(now, id, pipe);
        }
        if is_unkept || (!self.paths.iter().any(Path::is_usable) && !self.may_rejoin()) {
            self.say_close(
                Code::NO_VIABLE_PATH.into(),
                Some(0),
                b"a TCP connection was lost, and nothing can replace it",
            );
            // Refusals have used up the tokens before every path could be refused in turn.
            let is_forgotten = self.has_failover() && !was_open && is_refusal(&error);
            return self.end(
                now,
                if is_forgotten {
                    ConnectionError::Reset
                } else {
                    error
                },
            );
        }
        if let Some(closure) = closure {
            self.remove_path(now, at, closure);
            return self.plan_redials(now);
        }
        let path = &mut self.paths[at];
        path.failures += u32::from(!was_open);
        path.refusals = if !was_open && is_refusal(&error) {
            path.refusals + 1
        } else {
            0
        };
        if was_open {
            self.on_paths_changed();
            self.notify(Event::PathChanged(id));
            self.post_notice(Notice::Lost(id, error));
        } else {
            self.post_notice(Notice::JoinFailed(id, error));
        }
        if !validated {
            self.remove_path(now, at, PathClosure::Unreachable);
        }
        self.plan_redials(now);
    }

    /// Takes a path's connection from it, and has its socket closed: `in_order`, after the records
    /// that are queued, or else at once.
    pub(super) fn release(&mut self, at: usize, in_order: bool) -> Option<Box<Pipe>> {
        let socket = self.paths[at].socket()?;
        let mut pipe = match std::mem::replace(&mut self.paths[at].link, Link::Down(None)) {
            Link::Up(pipe) => Some(pipe),
            _ => None,
        };
        self.actions.push_back(match &mut pipe {
            Some(pipe) if in_order => Action::Close(socket, std::mem::take(&mut pipe.tls.output)),
            _ => Action::Abort(socket),
        });
        pipe.inspect(|pipe| {
            self.unconfirmed |= pipe.is_unconfirmed(self.plain.is_some());
            pipe.add_stats(&mut self.stats);
        })
    }

    /// Has other connections carry all that one had not delivered.
    fn requeue(&mut self, now: Instant, path: crate::PathId, mut pipe: Box<Pipe>) {
        let mut chunks = Vec::new();
        while let Some(entry) = pipe.sent.pop_within(u64::MAX) {
            match entry.item {
                Item::Data(chunk) => {
                    self.streams.on_data_lost(chunk);
                    chunks.push((entry.record, chunk));
                }
                Item::Control(control) => self.streams.on_control_lost(control),
                Item::Message(sequence) => self.mailbox.on_lost(sequence),
                Item::Transient | Item::Upkeep => {}
            }
        }
        let Some(connection) = pipe.number else {
            return;
        };
        let records = pipe.received.records;
        self.mailbox.post(&Message::Abandon {
            connection,
            records,
        });
        if !chunks.is_empty() {
            Departed { connection, chunks }.remember(&mut self.departed);
        }
        if let Some(qlog) = &mut self.qlog {
            trace::connection(qlog, now, "connection_lost", path, connection);
        }
    }

    fn may_rejoin(&self) -> bool {
        let has_claim = |path: &Path| {
            path.pipe()
                .is_some_and(|pipe| matches!(pipe.stage, Stage::Joining(Some(_))))
        };
        let has_means = self
            .client()
            .is_none_or(|client| !client.tokens.is_empty() || self.paths.iter().any(has_claim));
        self.has_failover() && has_means
    }

    /// Sets the time at which a client tries each path that has no connection again.
    pub(super) fn plan_redials(&mut self, now: Instant) {
        let is_orphan = !self.paths.iter().any(Path::is_usable);
        let is_newly_orphaned = is_orphan && self.clock.orphaned.is_none();
        if is_newly_orphaned {
            self.clock.orphaned = Some(now);
        }
        if self.client().is_none() || self.close_reason.is_some() {
            return;
        }
        if is_orphan && self.paths.iter().all(|path| path.refusals >= JOIN_REFUSALS) {
            return self.end(now, ConnectionError::Reset);
        }
        for path in &mut self.paths {
            if let Link::Down(retry) = &mut path.link
                && (retry.is_none() || is_newly_orphaned)
            {
                let failures = if is_newly_orphaned { 0 } else { path.failures };
                let delay = REDIAL_DELAY * ((1 << failures.min(10)) - 1);
                *retry = Some(now + delay.min(REDIAL_DELAYS[usize::from(is_orphan)]));
            }
        }
        if is_newly_orphaned {
            self.try_announced_addresses(now);
        }
    }

    fn try_announced_addresses(&mut self, now: Instant) {
        for remote in self.announced_addresses().to_vec() {
            if self.paths.iter().all(|path| path.route.remote != remote) {
                let local = super::paths::any_address_for(remote);
                let _over_the_limit =
                    self.open_path(now, Addresses { local, remote }, PathStatus::Backup);
            }
        }
    }
}

/// Whether a join failed because something there answered that it has no such session.
fn is_refusal(error: &ConnectionError) -> bool {
    match error {
        ConnectionError::Tcp(failure) => {
            failure.io_error().kind() == io::ErrorKind::ConnectionRefused
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_lost_connections_are_remembered() {
        let mut departed = VecDeque::new();
        for connection in 0..10 {
            let chunks = Vec::new();
            Departed { connection, chunks }.remember(&mut departed);
        }
        assert!(departed.iter().map(|lost| lost.connection).eq(6..10));
    }
}
