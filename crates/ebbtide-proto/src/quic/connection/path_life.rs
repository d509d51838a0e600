//! How paths open and close (RFC 10069 §3.1, §3.4).

use std::time::Instant;

use super::Connection;
use crate::error::Code;
use crate::limits::CLOSED_PATHS;
use crate::path::standing::Phase;
use crate::path::{Path, RouteId};
use crate::{Addresses, Event, PathClosure, PathHealth, PathId, Side, VarInt};

/// The codes of PATH_ABANDON frames (§4.2.1).
const NO_ERROR: VarInt = VarInt(0);
const APPLICATION_ABANDON_PATH: VarInt = VarInt(0x3e);
const PATH_UNSTABLE_OR_POOR: VarInt = VarInt(0x3e76);
const NO_CID_AVAILABLE_FOR_PATH: VarInt = VarInt(0x3e77);

impl Connection {
    /// Gives the unused path in hand its addresses.
    pub(super) fn request_path(&mut self, now: Instant, addresses: Addresses) {
        // Time for the connection IDs, for validation, and for a link that is slow to come up.
        let patience = self.path.patience(&self.config, self.peer_max_ack_delay());
        let deadline = now + 3 * patience.max(3 * self.longest_probe_timeout());
        let link = self.new_link(now);
        self.path.begin(addresses, self.side == Side::Client, link);
        self.path.standing.phase = Phase::Requested { deadline };
    }

    /// Moves every path on as far as it can go. It may change the primary path, so it must not run
    /// while another is in hand.
    pub(super) fn settle_paths(&mut self, now: Instant) {
        if self.multipath.is_none() || !self.lifecycle.is_open() {
            return;
        }
        self.for_paths(
            |_, path| path.is_live() && !path.is_open(),
            |this| this.advance_opening(now),
        );
        self.for_paths(
            |_, path| path.is_open() && path.health() != path.standing.reported,
            |this| {
                this.path.standing.reported = this.path.health();
                this.report_path(now, Event::PathChanged(this.path.id));
            },
        );
        self.advance_handover(now);
        if !self.all_paths().any(Path::is_live) {
            return self.fail(now, Code::NO_VIABLE_PATH.because("every path has closed"));
        }
        self.elect_primary();
        self.forget_abandoned(now);
        if self.multipath.as_ref().is_some_and(|m| m.blocked.is_some())
            && self.unused_path().is_some()
        {
            self.multipath.iter_mut().for_each(|m| m.blocked = None);
            self.notify(Event::PathsAvailable);
        }
    }

    fn advance_opening(&mut self, now: Instant) {
        let path = &mut self.path;
        match path.standing.phase {
            Phase::Requested { deadline } | Phase::Validating { deadline } if deadline <= now => {
                self.give_up_path(now, PathClosure::Unreachable);
            }
            // A server that could not answer might abandon the path.
            Phase::Requested { deadline }
                if self.handshake.confirmed
                    && (self.side == Side::Server || path.local_ids.peer_has_one) =>
            {
                let Some(id) = path.remote_ids.take_spare() else {
                    return;
                };
                (path.route.remote_id, path.standing.phase) = (id, Phase::Validating { deadline });
                let interval = 2 * self.config.initial_rtt;
                path.get(RouteId::Current)
                    .validate(now, interval, deadline - now);
            }
            Phase::Validating { .. } if path.route.is_proven() => {
                (path.standing.phase, path.standing.checked_at) = (Phase::Open, now);
                path.standing.reported = PathHealth::Working;
                path.local_ids
                    .set_peer_limit(self.peer.active_connection_ids);
                self.streams.expect_several_paths();
                self.report_path(now, Event::PathOpened(self.path.id));
            }
            _ => {}
        }
    }

    /// Abandons the path in hand, and queues what it has in flight for the others.
    pub(super) fn give_up_path(&mut self, now: Instant, closure: PathClosure) {
        let code = match (closure, self.path.standing.phase) {
            (_, Phase::Abandoned { .. }) => return,
            (PathClosure::Local, _) => APPLICATION_ABANDON_PATH,
            (PathClosure::Peer(_), _) => NO_ERROR,
            (PathClosure::Unreachable, Phase::Requested { .. }) => NO_CID_AVAILABLE_FOR_PATH,
            (PathClosure::Unreachable, _) => PATH_UNSTABLE_OR_POOR,
        };
        let last_stats = self.path.is_live().then(|| self.path.stats());
        self.path.abandon(code);
        self.resend_elsewhere();
        if let (Some(stats), Some(multipath)) = (last_stats, &mut self.multipath) {
            if multipath.closed.len() == CLOSED_PATHS {
                multipath.closed.pop_front();
            }
            multipath.closed.push_back(stats);
            self.report_path(now, Event::PathClosed(self.path.id, closure));
        }
    }

    pub(super) fn on_path_abandon(&mut self, now: Instant, code: VarInt) {
        let until = now + 3 * self.longest_probe_timeout();
        self.give_up_path(now, PathClosure::Peer(code));
        if let Phase::Abandoned { keep_until, .. } = &mut self.path.standing.phase {
            keep_until.get_or_insert(until);
        }
    }

    /// Tells the application and the trace of a change to the path in hand.
    pub(super) fn report_path(&mut self, now: Instant, event: Event) {
        tracing::debug!(addresses = ?self.addresses(), health = ?self.path.health(), ?event, "path");
        if let Some(qlog) = &mut self.qlog {
            qlog.path_updated(now, self.path.is_live().then(|| self.path.stats()));
        }
        self.notify_of_path(event);
        // The largest datagram is the one that every working path takes.
        let mtu = self.path.link.mtu.confirmed();
        let mut others = self.other_paths().iter().filter(|path| path.works());
        if others.all(|path| path.link.mtu.confirmed() > mtu) {
            self.notify(Event::MtuChanged);
        }
    }

    /// The oldest open path succeeds a primary one that has closed. While none is open, that stays.
    fn elect_primary(&mut self) {
        let open = self.all_paths().filter(|path| path.is_open());
        if let (false, Some(oldest)) = (self.path.is_open(), open.map(|path| path.id).min()) {
            self.make_primary(oldest);
        }
    }

    pub(super) fn make_primary(&mut self, id: PathId) {
        if let Some(at) = self.other_paths().iter().position(|path| path.id == id) {
            self.swap_path(at);
            self.multipath.iter_mut().for_each(|m| m.primary = id);
            self.stats.migrations += 1;
            self.notify(Event::Migrated);
            self.offer_migration();
        }
    }

    /// Replaces each path that both ends have abandoned with one of a new ID. A peer that never
    /// abandons in turn gets no new IDs.
    fn forget_abandoned(&mut self, now: Instant) {
        let expired = |path: &Path| forget_at(path).is_some_and(|at| at <= now);
        while let Some(at) = self.other_paths().iter().position(expired)
            && let Some(limit) = self.multipath.as_ref().map(|m| m.our_limit)
        {
            let next = limit
                .0
                .checked_add(1)
                .map(|id| self.new_path(now, PathId(id)));
            let Some(multipath) = &mut self.multipath else {
                return;
            };
            let old = multipath.others.swap_remove(at);
            self.path.local_ids.retired.extend(old.local_ids.into_all());
            self.path.remote_ids.tokens_changed = true;
            if let Some(next) = next {
                (multipath.our_limit, multipath.limit_due) = (next.id, true);
                multipath.others.push(next);
            }
            self.offer_path_ids();
        }
    }

    /// When a path next changes phase by itself.
    pub(super) fn phase_deadline(&self, path: &Path) -> Option<Instant> {
        match path.standing.phase {
            Phase::Requested { deadline } | Phase::Validating { deadline } => Some(deadline),
            _ => forget_at(path).filter(|_| path.id != self.path.id),
        }
    }
}

fn forget_at(path: &Path) -> Option<Instant> {
    match path.standing.phase {
        Phase::Abandoned {
            delivered: true,
            keep_until,
            ..
        } => keep_until,
        _ => None,
    }
}
