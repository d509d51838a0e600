//! Opens, closes and hands over paths, as Multipath QUIC's are.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use super::Session;
use crate::error::Code;
use crate::limits::{ANNOUNCED_ADDRESSES, CLOSED_PATHS};
use crate::quic::connection::announce::is_plausible;
use crate::tcpls::message::Message;
use crate::tcpls::pipe::{Link, Path};
use crate::tuning::{OVERLAP_ROUND_TRIPS, OVERLAP_TIME};
use crate::{
    Addresses, ConnectionError, Event, MigrateError, PathClosure, PathError, PathId, PathStats,
    PathStatus, Side, StreamId,
};

/// A migration: both paths carry data until the new one is up to speed.
#[derive(Debug, Clone, Copy)]
pub(super) struct Handover {
    from: PathId,
    to: PathId,
    pub(super) until: Option<Instant>,
}

pub(super) fn is_dialable(Addresses { local, remote }: Addresses) -> bool {
    let is_reachable = local.ip().is_unspecified() || local.is_ipv4() == remote.is_ipv4();
    is_reachable
        && remote.port() != 0
        && !remote.ip().is_unspecified()
        && !remote.ip().is_multicast()
}

pub(super) fn any_address_for(remote: SocketAddr) -> SocketAddr {
    match remote {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

impl Session {
    /// Whether more TCP connections can join. Final at [`Event::Connected`].
    pub fn is_multipath(&self) -> bool {
        self.joins && self.plain.is_none() && self.config.max_paths > 1
    }

    /// Has a client join another TCP connection. [`Event::PathOpened`] or [`Event::PathClosed`]
    /// follows. If the connection is lost later, the path gets a new one and keeps its ID.
    pub fn open_path(
        &mut self,
        now: Instant,
        mut addresses: Addresses,
        status: PathStatus,
    ) -> Result<PathId, PathError> {
        self.check_paths()?;
        let is_full = self
            .paths
            .iter()
            .filter(|path| path.closure.is_none())
            .count()
            >= self.config.max_paths as usize;
        let client = self.client_mut().ok_or(PathError::NotAllowed)?;
        if !is_dialable(addresses) {
            return Err(PathError::InvalidAddress);
        }
        let id = client
            .last_path
            .checked_add(1)
            .filter(|_| !is_full)
            .ok_or(PathError::Limit)?;
        client.last_path = id;
        // A port that one connection has used is not free for the next.
        addresses.local.set_port(0);
        let mut path = Path::new(id.into(), addresses, Link::Down(None));
        path.status = status;
        self.paths.push(path);
        self.dial(now, self.paths.len() - 1);
        Ok(id.into())
    }

    /// Closes a path once what it carries has been delivered.
    pub fn close_path(&mut self, now: Instant, id: PathId) -> Result<(), PathError> {
        let at = self.known_path(id)?;
        if !self
            .paths
            .iter()
            .any(|path| path.id != id && path.validated && path.closure.is_none())
        {
            return Err(PathError::LastPath);
        }
        self.retire_path(now, at, PathClosure::Local);
        Ok(())
    }

    /// Makes a path available, or a standby, in both directions.
    pub fn set_path_status(&mut self, id: PathId, status: PathStatus) -> Result<(), PathError> {
        let at = self.known_path(id)?;
        if std::mem::replace(&mut self.paths[at].status, status) != status {
            self.mailbox.post(&Message::Status(id, status));
        }
        Ok(())
    }

    /// Sends a stream on one path for as long as that works, or with `None` on any.
    pub fn pin_stream(&mut self, stream: StreamId, path: Option<PathId>) -> Result<(), PathError> {
        path.map(|id| self.known_path(id)).transpose()?;
        self.streams.pin(stream, path);
        self.on_paths_changed();
        Ok(())
    }

    /// A snapshot of each path, in order of ID.
    pub fn paths(&self) -> Vec<PathStats> {
        self.paths.iter().map(Path::stats).collect()
    }

    /// Tells the client where else this server can be reached, and withdraws any other address.
    pub fn announce_addresses(&mut self, addresses: &[SocketAddr]) -> Result<(), PathError> {
        self.check_paths()?;
        if self.side() == Side::Client {
            return Err(PathError::NotAllowed);
        }
        self.post_addresses(addresses);
        Ok(())
    }

    /// Where else the server can be reached. They are tried unasked only when every path is lost.
    pub fn announced_addresses(&self) -> &[SocketAddr] {
        self.client().map_or(&[], |client| &client.announced)
    }

    /// Moves a client to another pair of addresses. [`Event::Migrated`] or [`Event::MigrationFailed`]
    /// follows. The old path is closed once the new one is up to speed.
    pub fn migrate(&mut self, now: Instant, to: Addresses) -> Result<PathId, MigrateError> {
        // An earlier move that has arrived need not finish its overlap.
        self.finish_handover(now, |handover| handover.until.is_some());
        if self
            .client()
            .is_some_and(|client| client.handover.is_some())
        {
            return Err(MigrateError::NotReady);
        }
        let from = self.primary().id;
        let opened = self.open_path(now, to, PathStatus::Available);
        let to = opened.map_err(|error| match error {
            PathError::NotReady | PathError::Limit => MigrateError::NotReady,
            PathError::InvalidAddress => MigrateError::Unreachable,
            PathError::Closed => MigrateError::Closed,
            _ => MigrateError::NotAllowed,
        })?;
        if let Some(client) = self.client_mut() {
            client.handover = Some(Handover {
                from,
                to,
                until: None,
            });
        }
        Ok(to)
    }

    pub(super) fn on_handover_target_up(&mut self, now: Instant, id: PathId) {
        let overlap = (OVERLAP_ROUND_TRIPS * self.longest_rtt())
            .clamp(*OVERLAP_TIME.start(), *OVERLAP_TIME.end());
        let handover = self
            .client_mut()
            .and_then(|client| client.handover.as_mut());
        if let Some(handover) =
            handover.filter(|handover| handover.to == id && handover.until.is_none())
        {
            handover.until = Some(now + overlap);
            self.stats.migrations += 1;
            self.notify(Event::Migrated);
        }
    }

    pub(super) fn finish_handover(
        &mut self,
        now: Instant,
        is_over: impl FnOnce(&mut Handover) -> bool,
    ) {
        if let Some(handover) = self
            .client_mut()
            .and_then(|client| client.handover.take_if(is_over))
        {
            let _already_closed = self.close_path(now, handover.from);
            self.notify(Event::MigrationPossible);
        }
    }

    pub(super) fn post_addresses(&mut self, addresses: &[SocketAddr]) {
        let addresses = addresses
            .iter()
            .take(ANNOUNCED_ADDRESSES)
            .copied()
            .collect();
        self.mailbox.post(&Message::Addresses(addresses));
    }

    pub(super) fn on_addresses(&mut self, now: Instant, mut addresses: Vec<SocketAddr>) {
        let current = self.addresses().remote;
        addresses.retain(|address| is_plausible(current, *address));
        addresses.truncate(ANNOUNCED_ADDRESSES);
        let Some(client) = self.client_mut() else {
            return;
        };
        let before = std::mem::replace(&mut client.announced, addresses.clone());
        let is_withdrawn = |path: &&Path| {
            before.contains(&path.route.remote) && !addresses.contains(&path.route.remote)
        };
        let withdrawn: Vec<_> = self
            .paths
            .iter()
            .filter(is_withdrawn)
            .map(|path| path.id)
            .collect();
        for id in withdrawn {
            let _the_last_stays = self.close_path(now, id);
        }
        self.notify(Event::AddressesAnnounced);
    }

    pub(super) fn retire_path(&mut self, now: Instant, at: usize, closure: PathClosure) {
        let path = &mut self.paths[at];
        let closure = *path.closure.get_or_insert(closure);
        if path.open_pipe().is_some() {
            return self.on_paths_changed();
        }
        let id = path.id;
        match path.socket() {
            Some(_) => self.lose(now, at, ConnectionError::LocallyClosed),
            None => self.remove_path(now, at, closure),
        }
        if closure == PathClosure::Local {
            self.mailbox.post(&Message::ClosePath(id));
        }
    }

    pub(super) fn on_drain(&mut self, at: usize) {
        let path = &mut self.paths[at];
        path.closure.get_or_insert(PathClosure::Peer(0u32.into()));
        if let Some(pipe) = path.pipe_mut() {
            pipe.drain_received = true;
        }
        self.on_paths_changed();
    }

    /// Closes the connections over which nothing is left to deliver, either way.
    pub(super) fn finish_draining(&mut self, now: Instant) {
        let is_drained = |path: &Path| {
            path.pipe().is_some_and(|pipe| {
                pipe.drain_sent
                    && pipe.drain_received
                    && pipe.sent.len() == 0
                    && pipe.received.due().is_none()
            })
        };
        while let Some(at) = self.paths.iter().position(is_drained) {
            let path = &mut self.paths[at];
            let closure = path.closure.unwrap_or(PathClosure::Local);
            if let Some(pipe) = path.pipe_mut() {
                pipe.tls.end();
            }
            self.release(at, true);
            self.remove_path(now, at, closure);
            self.plan_redials(now);
        }
    }

    /// Forgets a path that has no connection.
    pub(super) fn remove_path(&mut self, now: Instant, at: usize, closure: PathClosure) {
        if self.paths.len() == 1 {
            let error = Code::NO_VIABLE_PATH.because("the last path was closed");
            return self.fail(now, error);
        }
        let path = self.paths.remove(at);
        if self.stats.closed_paths.len() == CLOSED_PATHS {
            self.stats.closed_paths.remove(0);
        }
        self.stats
            .closed_paths
            .extend(path.validated.then(|| path.stats()));
        let handover = self
            .client_mut()
            .and_then(|client| client.handover.take_if(|handover| handover.to == path.id));
        if handover.is_some_and(|handover| handover.until.is_none()) {
            self.notify(Event::MigrationFailed);
        }
        self.on_paths_changed();
        self.notify(Event::PathClosed(path.id, closure));
        self.notify(Event::PathsAvailable);
    }

    /// Lets streams that are pinned to a path which does not work use the others.
    pub(super) fn on_paths_changed(&mut self) {
        let paths = &self.paths;
        self.streams
            .review_pins(|id| paths.iter().find(|path| path.id == id).map(Path::is_usable));
    }

    pub(super) fn find_path(&self, id: PathId) -> Option<usize> {
        self.paths.iter().position(|path| path.id == id)
    }

    pub(super) fn known_path(&self, id: PathId) -> Result<usize, PathError> {
        if self.close_reason.is_some() {
            return Err(PathError::Closed);
        }
        self.find_path(id)
            .filter(|at| self.paths[*at].closure.is_none())
            .ok_or(PathError::UnknownPath)
    }

    fn check_paths(&self) -> Result<(), PathError> {
        if self.close_reason.is_some() {
            Err(PathError::Closed)
        } else if self.is_handshaking() {
            Err(PathError::NotReady)
        } else if !self.is_multipath() {
            Err(PathError::NotNegotiated)
        } else {
            Ok(())
        }
    }
}
