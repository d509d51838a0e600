//! Migration without a dip: a new path gathers speed beside the old one before that closes
//! (RFC 10069 §5.1).

use std::time::Instant;

use super::Connection;
use crate::path::Path;
use crate::path::standing::Phase;
use crate::{Addresses, Event, PathClosure, PathId, PathStatus};

/// Round trips for which both paths carry data: enough for slow start to grow a thousandfold.
const OVERLAP: u32 = 10;
/// A path that has carried less has no speed worth keeping.
const LEAST_CARRIED: u64 = 256 << 10;

#[derive(Debug, Clone, Copy)]
pub(super) struct Handover {
    from: PathId,
    to: PathId,
    stage: Stage,
}

/// Each lasts until its instant at most.
#[derive(Debug, Clone, Copy)]
enum Stage {
    /// The connection IDs come by the old path, which may have failed.
    Requesting(Instant),
    Validating,
    Overlapping(Instant),
    /// The old path is a backup, and delivers what it has in flight. The new one had received
    /// this many bytes when that began.
    Draining(Instant, u64),
}

impl Handover {
    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Requesting(at) | Stage::Overlapping(at) | Stage::Draining(at, _) => Some(at),
            Stage::Validating => None,
        }
    }

    fn has_arrived(&self) -> bool {
        matches!(self.stage, Stage::Overlapping(_) | Stage::Draining(..))
    }
}

impl Connection {
    pub(super) fn handover(&self) -> Option<Handover> {
        self.multipath.as_ref()?.handover
    }

    /// Whether a handover has yet to report its outcome.
    pub(super) fn is_handing_over(&self) -> bool {
        self.handover()
            .is_some_and(|handover| !handover.has_arrived())
    }

    /// Returns false if there is no flow to protect, or no path to be had.
    pub(super) fn begin_handover(&mut self, now: Instant, addresses: Addresses) -> bool {
        let timeout = self.longest_probe_timeout();
        let has_data = self.streams.holds_blocks() || !self.streams.is_delivered();
        let is_flowing = has_data && now <= self.path.standing.checked_at + timeout;
        let carried = self.path.bytes_sent + self.path.bytes_received;
        if !is_flowing || carried < LEAST_CARRIED || addresses == self.addresses() {
            return false;
        }
        let (from, status) = (self.path.id, self.path.standing.our_status.0);
        let Ok(to) = self.open_path(now, addresses, status) else {
            return false;
        };
        let stage = Stage::Requesting(now + 2 * timeout);
        self.set_handover(Some(Handover { from, to, stage }));
        true
    }

    /// Closes whichever of the two paths is not in use.
    pub(super) fn end_handover(&mut self, now: Instant) {
        let Some(handover @ Handover { from, to, .. }) = self.handover() else {
            return;
        };
        self.set_handover(None);
        let unused = if handover.has_arrived() { from } else { to };
        if self
            .all_paths()
            .any(|path| path.id != unused && path.is_open())
        {
            self.with_path(unused, |this| this.give_up_path(now, PathClosure::Local));
        }
    }

    pub(super) fn advance_handover(&mut self, now: Instant) {
        let Some(handover @ Handover { from, to, stage }) = self.handover() else {
            return;
        };
        let Some(new) = self.find_path(to).filter(|path| path.is_live()) else {
            return self.call_off_handover(handover);
        };
        let timeout = self.longest_probe_timeout();
        let stage = match (stage, new.standing.phase) {
            (Stage::Requesting(_) | Stage::Validating, Phase::Open) => {
                let until = now + timeout + OVERLAP * new.link.rtt.smoothed;
                self.make_primary(to);
                Stage::Overlapping(until)
            }
            (Stage::Requesting(_), Phase::Validating { .. }) => Stage::Validating,
            _ if handover.deadline().is_none_or(|at| at > now) => stage,
            (Stage::Overlapping(_), _) => {
                let received = new.bytes_received;
                // An end that only receives would not notice if the new path had failed.
                self.path_mut(to)
                    .into_iter()
                    .for_each(|new| new.standing.ping_due = true);
                let _closed_already = self.set_path_status(from, PathStatus::Backup);
                Stage::Draining(now + 3 * timeout, received)
            }
            (Stage::Draining(_, received), _) => {
                let has_failed = !new.works() || new.bytes_received == received;
                if !has_failed || !self.find_path(from).is_some_and(Path::works) {
                    return self.end_handover(now);
                }
                self.make_primary(from);
                self.with_path(to, |this| this.give_up_path(now, PathClosure::Unreachable));
                return self.call_off_handover(handover);
            }
            (Stage::Requesting(_) | Stage::Validating, _) => {
                let addresses = new.route.addresses;
                self.end_handover(now);
                if !self.path.is_open() || !self.probe_and_move(now, addresses) {
                    self.on_migration_failed();
                }
                return;
            }
        };
        self.set_handover(Some(Handover { stage, ..handover }));
    }

    /// The new path has closed.
    fn call_off_handover(&mut self, handover: Handover) {
        self.set_handover(None);
        match handover.stage {
            Stage::Requesting(_) | Stage::Validating => self.on_migration_failed(),
            Stage::Overlapping(_) => {}
            Stage::Draining(..) => _ = self.set_path_status(handover.from, PathStatus::Available),
        }
    }

    pub(super) fn on_migration_failed(&mut self) {
        self.notify(Event::MigrationFailed);
        self.offer_migration();
    }

    fn set_handover(&mut self, handover: Option<Handover>) {
        if let Some(multipath) = &mut self.multipath {
            multipath.handover = handover;
        }
    }
}
