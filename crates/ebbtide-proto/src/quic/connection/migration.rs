//! Changes of address by either end, and of connection IDs (RFC 9000 §9).

use std::net::SocketAddr;
use std::time::Instant;

use super::Connection;
use super::announce::is_plausible;
use super::receive::Batch;
use crate::path::RouteId;
use crate::path::link::Link;
use crate::path::route::{ChallengeData, Route};
use crate::recovery::rtt::Rtt;
use crate::{Addresses, Event, MigrateError, Side};

impl Connection {
    /// Probes the peer from another local address, and moves there if it answers. The outcome is
    /// [`Event::Migrated`] or [`Event::MigrationFailed`]. After [`MigrateError::NotReady`], wait
    /// for [`Event::MigrationPossible`].
    ///
    /// With multipath, data that is flowing keeps its speed: the new address gets a path of its
    /// own, and the old path stays in use until [`Event::PathClosed`], a dozen round trips later.
    pub fn migrate(&mut self, now: Instant, local: SocketAddr) -> Result<(), MigrateError> {
        if !self.lifecycle.is_open() {
            return Err(MigrateError::Closed);
        }
        if self.side == Side::Server || self.peer.disable_migration {
            return Err(MigrateError::NotAllowed);
        }
        let addresses = Addresses {
            local,
            ..self.addresses()
        };
        let ready = self.handshake.confirmed
            && self.path.is_open()
            && !self.path.alternates.iter().any(|route| route.wanted);
        if ready && !self.is_handing_over() {
            self.end_handover(now);
            if self.begin_handover(now, addresses) || self.probe_and_move(now, addresses) {
                return Ok(());
            }
        }
        self.pending.migration = true;
        Err(MigrateError::NotReady)
    }

    /// Moves a client to another local address without probing it first. During the handshake, when
    /// addresses must not change (§9), the move waits until that is confirmed. Every path that
    /// shares the primary path's local address moves.
    pub fn rebind(&mut self, now: Instant, local: SocketAddr) {
        let addresses = Addresses {
            local,
            ..self.addresses()
        };
        let moves =
            self.side == Side::Client && self.path.is_open() && addresses != self.addresses();
        if !moves || !self.handshake.confirmed {
            self.pending.rebind = moves.then_some(local);
            return;
        }
        self.end_handover(now);
        let old = self.addresses().local;
        self.for_paths(
            |_, path| path.is_open() && path.route.addresses.local == old,
            |this| this.rebind_path(now, local),
        );
    }

    fn rebind_path(&mut self, now: Instant, local: SocketAddr) {
        let addresses = Addresses {
            local,
            ..self.addresses()
        };
        // With no spare ID, going on under the old one beats falling silent.
        let id = self
            .path
            .unlinkable_id()
            .unwrap_or(self.path.route.remote_id);
        // The server's address is proven and there is no way back, so nothing must depend on an
        // answer to the challenge, which a link that is slow to come up would lose.
        let mut route = Route::new(addresses, id, true);
        route.validated = true;
        self.path.alternates = vec![route];
        self.switch_route(now, 0);
        self.validate_route(now, RouteId::Current);
    }

    /// Switches to another of the peer's connection IDs, and has the peer switch to new ones of
    /// ours, so that no ID lasts the whole connection.
    pub fn rotate_connection_ids(&mut self) {
        let confirmed = self.handshake.confirmed;
        for path in self
            .all_paths_mut()
            .filter(|path| confirmed && path.is_open())
        {
            path.route.remote_id = path.unlinkable_id().unwrap_or(path.route.remote_id);
            path.settle_ids();
            path.local_ids.rotate();
        }
    }

    /// Tells an application that was too early to try again.
    pub(super) fn offer_migration(&mut self) {
        if std::mem::take(&mut self.pending.migration) {
            self.notify(Event::MigrationPossible);
        }
    }

    /// §9.6.1.
    pub(super) fn try_preferred_address(&mut self, now: Instant) {
        let current = self.addresses();
        let preferred = self
            .peer
            .preferred_address
            .as_ref()
            .and_then(|address| address.instead_of(current.remote));
        if let Some(remote) = preferred.filter(|other| is_plausible(current.remote, *other)) {
            self.probe_and_move(now, Addresses { remote, ..current });
        }
    }

    /// Returns false if there is no connection ID to do it with.
    pub(super) fn probe_and_move(&mut self, now: Instant, addresses: Addresses) -> bool {
        if addresses == self.addresses() {
            self.notify(Event::Migrated);
            return true;
        }
        let Some(id) = self.path.unlinkable_id() else {
            return false;
        };
        self.path
            .alternates
            .retain(|route| route.addresses != addresses);
        let mut route = Route::new(addresses, id, true);
        route.wanted = true;
        let route = self.path.add(route);
        self.validate_route(now, route);
        true
    }

    /// Starts to track the addresses that an authenticated packet came between.
    #[cold]
    pub(super) fn on_new_addresses(&mut self, batch: &mut Batch, local_id: &[u8]) -> RouteId {
        // §9.5: a peer that kept its ID did not move on purpose, so ours may stay too.
        let on_purpose = *local_id != *self.path.last_local_id;
        let id = on_purpose
            .then(|| self.path.unlinkable_id())
            .flatten()
            .unwrap_or(self.path.route.remote_id);
        let mut route = Route::new(batch.addresses, id, false);
        route.bytes_received = batch.bytes;
        self.schedule_pruning(batch.now);
        let route = self.path.add(route);
        // Our challenge leaves with the answer to the peer's, so its move need not wait for it.
        self.validate_route(batch.now, route);
        *batch.route.insert(route)
    }

    /// The peer's newest packet came by another route, and was more than a probe (§9.3).
    #[cold]
    pub(super) fn on_peer_moved(&mut self, batch: &mut Batch, at: usize) {
        if self.side == Side::Client {
            return;
        }
        let validated = self.path.alternates[at].validated;
        if batch.addresses.remote == self.addresses().remote && !validated {
            // §9.6.2: at our preferred address we answer only once the route is validated.
            self.path.alternates[at].wanted = true;
            return;
        }
        self.switch_route(batch.now, at);
        batch.route = Some(RouteId::Current);
        // §9.3.3: if the move was faked by copying packets, the old route will answer.
        self.validate_route(
            batch.now,
            RouteId::Alternate(self.path.alternates.len() - 1),
        );
    }

    pub(super) fn on_path_challenge(&mut self, route: RouteId, data: ChallengeData) {
        self.path.get(route).on_challenge(data);
        // §9.3.3: on the current route the answer must come with a non-probing packet.
        self.path.space.received.ack_now();
    }

    /// A response counts whichever route it came by (§8.2.3).
    pub(super) fn on_path_response(&mut self, now: Instant, data: ChallengeData) {
        self.for_paths(
            |_, path| path.is_routed(),
            |this| {
                let path = &mut this.path;
                // RFC 9002 §6.2.2: no sample, but a better guess for the scheduler than the default.
                if let Some(sent_at) = path.route.on_response(data).filter(|_| !path.is_open()) {
                    path.link.rtt = Rtt::new(now.saturating_duration_since(sent_at));
                }
                path.alternates
                    .iter_mut()
                    .for_each(|route| _ = route.on_response(data));
                this.renew_link(now);
            },
        );
    }

    pub(super) fn move_if_validated(&mut self, now: Instant) {
        if let Some(at) = self
            .path
            .alternates
            .iter()
            .position(|route| route.wanted && route.validated)
        {
            self.switch_route(now, at);
        }
    }

    pub(super) fn on_validation_timeout(&mut self, now: Instant) {
        let mut given_up = false;
        self.path.alternates.retain_mut(|route| {
            // The fallback stays while the current route is unproven, whether or not it answers.
            let failed = route.on_timeout(now) && (self.path.route.validated || !route.validated);
            given_up |= failed && route.wanted;
            !failed
        });
        // §9.3.2. With nowhere to go back to, the idle timeout has the last word.
        if self.path.route.on_timeout(now)
            && !self.path.route.validated
            && self.side == Side::Server
            && let Some(at) = self.path.fallback()
        {
            self.switch_route(now, at);
            self.path.alternates.pop();
        }
        if self.path.prune_at.take_if(|at| *at <= now).is_some() && self.path.route.validated {
            self.path
                .alternates
                .retain(|route| route.timeout().is_some());
        }
        self.path.settle_ids();
        if given_up && !self.on_psp_probe_failed() {
            self.on_migration_failed();
        }
    }

    fn validate_route(&mut self, now: Instant, route: RouteId) {
        self.path
            .validate(route, now, &self.config, self.peer_max_ack_delay());
    }

    /// A route that is not in use keeps its ID only while the peer may still be validating, since
    /// a peer that issues two IDs has no other for the next move (§5.1.2).
    fn schedule_pruning(&mut self, now: Instant) {
        let patience = self.path.patience(&self.config, self.peer_max_ack_delay());
        self.path.prune_at = Some(now + 2 * patience);
    }

    fn switch_route(&mut self, now: Instant, at: usize) {
        self.schedule_pruning(now);
        self.path.switch_to(at);
        self.renew_link(now);
        tracing::debug!(addresses = ?self.addresses(), "migrated");
        // The server follows a client only once it sees a non-probing packet.
        match self.is_scheduling() {
            true => self.path.standing.ping_due = true,
            false => self.pending.ping = true,
        }
        if self.on_psp_switch() {
            return;
        }
        self.stats.migrations += 1;
        let primary = self.multipath.as_ref().map(|multipath| multipath.primary);
        if primary.is_some() && self.path.is_open() {
            self.report_path(now, Event::PathChanged(self.path.id));
        }
        if primary.is_none_or(|primary| primary == self.path.id) {
            self.notify(Event::Migrated);
            self.offer_migration();
        }
    }

    fn renew_link(&mut self, now: Instant) {
        let mtu_before = self.path.link.mtu.confirmed();
        self.path.renew_link(|| {
            let mut link = Link::new(now, &self.config, self.rng.u64(..));
            link.mtu.limit_to(self.peer.max_udp_payload);
            link
        });
        self.on_mtu_update(now, mtu_before);
    }
}
