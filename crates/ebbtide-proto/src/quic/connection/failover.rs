//! Notices a path that has fallen silent, moves its data, and notices when it is back.

use std::time::{Duration, Instant};

use super::Connection;
use crate::path::Path;
use crate::path::standing::CAUTIOUS_PROBES;
use crate::{PathStatus, Transmit};

/// How long a path may be silent while others are not, before it is pinged. That keeps its NAT
/// binding, and shows a failure to an end that only receives.
const QUIET: Duration = Duration::from_secs(1);
const QUIET_BACKUP: Duration = Duration::from_secs(5);
/// The longest time between probes of a failing path.
const SLOWEST_PROBING: Duration = Duration::from_secs(4);

impl Connection {
    /// Reports that the socket has no route for `transmit`, or has lost its address. If another
    /// path works, this one's data moves there at once.
    pub fn on_unreachable(&mut self, now: Instant, transmit: &Transmit) {
        self.for_paths(
            |this, path| {
                path.is_open()
                    && path.route.addresses == transmit.addresses
                    && this.has_alternative(path)
            },
            |this| {
                this.path.pto_count = this.path.pto_count.max(CAUTIOUS_PROBES);
                this.stall();
            },
        );
        self.settle_paths(now);
    }

    pub(super) fn has_alternative(&self, to: &Path) -> bool {
        self.all_paths()
            .any(|path| path.id != to.id && path.works())
    }

    /// When to stop waiting for an answer on a path, if its data has anywhere else to go.
    pub(super) fn stall_deadline(&self, path: &Path) -> Option<Instant> {
        let since = path.standing.unanswered_since?;
        self.has_alternative(path)
            .then(|| since + path.answer_time() + self.peer_max_ack_delay())
    }

    /// Gives the path in hand no more data until it answers. A false alarm costs little: the late
    /// acknowledgement cancels what has not been resent yet, and the window is left alone.
    pub(super) fn stall(&mut self) {
        let standing = &mut self.path.standing;
        (standing.stalled, standing.unanswered_since) = (true, None);
        standing.copies.clear();
        // Only an acknowledgement ends the stall, so there must be something to acknowledge.
        standing.ping_due |= !self.path.space.sent.awaits_ack();
        self.resend_elsewhere();
    }

    /// The peer has acknowledged something new on the path in hand.
    pub(super) fn on_path_answered(&mut self, now: Instant) {
        let standing = &mut self.path.standing;
        (standing.stalled, standing.checked_at) = (false, now);
        standing.unanswered_since = self.path.space.sent.oldest_unanswered();
    }

    /// The time to a path's next probe. Beside other paths the back-off all but stops, so that a
    /// path that comes back is soon used again.
    pub(super) fn probe_interval(&self, path: &Path, timeout: Duration) -> Duration {
        let backed_off = timeout * (1 << path.pto_count.min(16));
        let is_alone = !self
            .all_paths()
            .any(|other| other.id != path.id && other.is_open());
        if is_alone || path.space.probes > 0 {
            return backed_off;
        }
        let steady = (timeout * (4 + path.pto_count / 16)).min(SLOWEST_PROBING);
        backed_off.min(steady.max(4 * timeout))
    }

    /// Only a packet sets this off, so it keeps no idle connection alive.
    pub(super) fn check_quiet_paths(&mut self, now: Instant) {
        let least = 4 * self.longest_probe_timeout();
        for path in self.all_paths_mut().filter(|path| path.is_open()) {
            let quiet = match path.standing.status() {
                PathStatus::Available => QUIET,
                PathStatus::Backup => QUIET_BACKUP,
            };
            let is_quiet = now > path.standing.checked_at + quiet.max(least);
            path.standing.ping_due |= is_quiet && !path.space.sent.awaits_ack();
        }
    }

    /// The path that carries acknowledgements which `path` cannot, or may not deliver.
    pub(super) fn ack_carrier(&self, path: &Path) -> Option<&Path> {
        let usable = |other: &&Path| other.id != path.id && other.is_open() && other.can_send();
        self.all_paths().filter(usable).min_by_key(|other| {
            let is_backup = other.standing.status() == PathStatus::Backup;
            (!other.works(), is_backup, other.link.rtt.smoothed)
        })
    }
}
