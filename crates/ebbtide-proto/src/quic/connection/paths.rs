//! A connection's paths (RFC 10069), and what an application can do with them.
//!
//! One path is always *in hand*, inline in [`Connection`], and the code that handles packets knows
//! no other. A batch for another path swaps that one in for its duration. Between calls, the path
//! in hand is the primary one.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use super::Connection;
use super::close::Farewell;
use super::handover::Handover;
use super::scheduling::Turn;
use crate::limits::PATH_EVENTS;
use crate::path::Path;
use crate::path::link::Link;
use crate::path::standing::Phase;
use crate::scheduler::{PathView, Scheduler};
use crate::{Addresses, Event, PathError, PathId, PathStats, PathStatus, Side, StreamId};

/// Allocated when either end first asks for more than the initial path.
pub(super) struct Multipath {
    /// With the one in hand, a path for each ID that we allow and that is not yet forgotten. Their
    /// number never changes, which bounds all that the peer can make us hold.
    pub(super) others: Vec<Path>,
    pub(super) primary: PathId,
    pub(super) handover: Option<Handover>,
    /// The highest path ID that we allow, and that the peer does.
    pub(super) our_limit: PathId,
    pub(super) peer_limit: PathId,
    pub(super) limit_due: bool,
    /// Set while the application waits for a path ID: whether the peer has yet to hear of that.
    pub(super) blocked: Option<bool>,
    pub(super) scheduler: Box<dyn Scheduler>,
    /// Kept between bursts for its allocation.
    pub(super) views: Vec<PathView>,
    pub(super) turn: Turn,
    pub(super) closed: VecDeque<PathStats>,
    /// The paths that have yet to carry our close.
    pub(super) farewells: Vec<(PathId, Farewell)>,
}

impl Connection {
    /// Whether both ends offered Multipath QUIC. This is final once the handshake has completed.
    pub fn is_multipath(&self) -> bool {
        self.config.max_paths > 1 && self.peer.max_path_id.is_some()
    }

    /// Opens a path from a client. The outcome is [`Event::PathOpened`] or, within about three
    /// seconds, [`Event::PathClosed`]. After [`PathError::Limit`], wait for
    /// [`Event::PathsAvailable`].
    pub fn open_path(
        &mut self,
        now: Instant,
        addresses: Addresses,
        status: PathStatus,
    ) -> Result<PathId, PathError> {
        self.check_multipath()?;
        let remote = addresses.remote;
        // §2.2
        let barred = self.peer.disable_migration && Some(remote) == self.handshake.server_address();
        if self.side == Side::Server || barred {
            return Err(PathError::NotAllowed);
        }
        if remote.port() == 0 || remote.ip().is_unspecified() || remote.ip().is_multicast() {
            return Err(PathError::InvalidAddress);
        }
        self.start_multipath(now);
        let Some(id) = self.unused_path() else {
            let multipath = self.multipath.iter_mut();
            multipath.for_each(|multipath| _ = multipath.blocked.get_or_insert(true));
            return Err(PathError::Limit);
        };
        self.with_path(id, |this| {
            this.request_path(now, addresses);
            this.path.standing.set_status(status);
        });
        self.settle_paths(now);
        Ok(id)
    }

    /// Exchanges the connection IDs that further paths need, as the first
    /// [`open_path`](Self::open_path) otherwise does. They travel on an existing path, so call this
    /// if a path may have to be opened after that one has failed.
    pub fn prepare_paths(&mut self, now: Instant) -> Result<(), PathError> {
        self.check_multipath()?;
        self.start_multipath(now);
        Ok(())
    }

    /// Closes a path. Whatever it has in flight is sent again on the others.
    pub fn close_path(&mut self, now: Instant, id: PathId) -> Result<(), PathError> {
        self.live_path(id)?;
        if !self.all_paths().any(|path| path.id != id && path.is_open()) {
            return Err(PathError::LastPath);
        }
        self.with_path(id, |this| this.give_up_path(now, crate::PathClosure::Local));
        self.settle_paths(now);
        Ok(())
    }

    /// Says how both ends should use a path. It is a backup if either end wants that.
    pub fn set_path_status(&mut self, id: PathId, status: PathStatus) -> Result<(), PathError> {
        self.live_path(id)?.standing.set_status(status);
        Ok(())
    }

    /// The paths that are open or being opened, in order of ID.
    pub fn paths(&self) -> Vec<PathStats> {
        let live = self.all_paths().filter(|path| path.is_live());
        let mut paths: Vec<_> = live.map(Path::stats).collect();
        paths.sort_unstable_by_key(|path| path.id);
        paths
    }

    /// Keeps what we send of a stream on one path, or with `None` frees it again. While that path
    /// does not work, and once it has closed, the stream is scheduled like any other.
    pub fn pin_stream(&mut self, stream: StreamId, path: Option<PathId>) -> Result<(), PathError> {
        if let Some(id) = path {
            self.live_path(id)?;
        }
        self.streams.pin(stream, path);
        Ok(())
    }

    pub(super) fn check_multipath(&self) -> Result<(), PathError> {
        if !self.lifecycle.is_open() {
            Err(PathError::Closed)
        } else if self.is_handshaking() {
            Err(PathError::NotReady)
        } else if !self.is_multipath() {
            Err(PathError::NotNegotiated)
        } else {
            Ok(())
        }
    }

    fn live_path(&mut self, id: PathId) -> Result<&mut Path, PathError> {
        self.check_multipath()?;
        let path = self.path_mut(id).filter(|path| path.is_live());
        path.ok_or(PathError::UnknownPath)
    }

    /// The lowest ID that a new path may take.
    pub(super) fn unused_path(&self) -> Option<PathId> {
        let unused = self
            .all_paths()
            .filter(|path| path.standing.phase == Phase::Unused);
        let lowest = unused.map(|path| path.id).min();
        lowest.filter(|id| *id <= self.peer_path_limit())
    }

    pub(super) fn peer_path_limit(&self) -> PathId {
        let multipath = self.multipath.as_ref();
        multipath.map_or(PathId::INITIAL, |multipath| multipath.peer_limit)
    }

    #[cold]
    pub(super) fn start_multipath(&mut self, now: Instant) {
        if self.multipath.is_some() {
            return;
        }
        let ids = (1..self.config.max_paths).map(PathId);
        let others = ids.map(|id| self.new_path(now, id)).collect();
        self.path.standing.unanswered_since = self.path.space.sent.oldest_unanswered();
        self.path.standing.checked_at = now;
        self.multipath = Some(Box::new(Multipath {
            others,
            primary: PathId::INITIAL,
            handover: None,
            our_limit: PathId(self.config.max_paths - 1),
            peer_limit: self.peer.max_path_id.unwrap_or_default(),
            limit_due: false,
            blocked: None,
            scheduler: (self.config.scheduler)(),
            views: Vec::new(),
            turn: Turn::default(),
            closed: VecDeque::new(),
            farewells: Vec::new(),
        }));
        self.offer_path_ids();
    }

    pub(super) fn new_path(&mut self, now: Instant, id: PathId) -> Path {
        let mut path = Path::unused(now, id, self.new_link(now), &mut self.rng);
        path.space.received.copy_policy(&self.path.space.received);
        path
    }

    pub(super) fn new_link(&mut self, now: Instant) -> Link {
        let mut link = Link::new(now, &self.config, self.rng.u64(..));
        link.mtu.limit_to(self.peer.max_udp_payload);
        link
    }

    /// Has a connection ID issued for each path that the peer allows, so that it can be opened
    /// when no other works any more (§3.2.1).
    pub(super) fn offer_path_ids(&mut self) {
        let limit = self.peer_path_limit();
        for path in self.all_paths_mut() {
            if path.standing.phase == Phase::Unused && path.id <= limit {
                path.local_ids.set_peer_limit(1);
            }
        }
    }

    /// Runs `act` with a path in hand, unless that path has been forgotten.
    pub(super) fn with_path<T>(
        &mut self,
        id: PathId,
        act: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let other = match self.path.id == id {
            true => None,
            false => Some(self.other_paths().iter().position(|path| path.id == id)?),
        };
        other.inspect(|at| self.swap_path(*at));
        let result = act(self);
        other.inspect(|at| self.swap_path(*at));
        Some(result)
    }

    pub(super) fn swap_path(&mut self, at: usize) {
        if let Some(multipath) = &mut self.multipath {
            mem::swap(&mut self.path, &mut multipath.others[at]);
        }
        if let Some(qlog) = &mut self.qlog {
            qlog.path = self.path.id;
        }
    }

    /// Runs `act` with each path in hand that is `wanted`, until it returns something.
    pub(super) fn try_paths<T>(
        &mut self,
        wanted: impl Fn(&Self, &Path) -> bool,
        mut act: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        (0..=self.other_paths().len()).find_map(|at| {
            let path = self.all_paths().nth(at).filter(|path| wanted(self, path))?;
            self.with_path(path.id, &mut act)?
        })
    }

    /// Runs `act` with each path in hand that is `wanted`.
    pub(super) fn for_paths(
        &mut self,
        wanted: impl Fn(&Self, &Path) -> bool,
        mut act: impl FnMut(&mut Self),
    ) {
        self.try_paths(wanted, |this| {
            act(this);
            None::<()>
        });
    }

    #[inline]
    pub(super) fn other_paths(&self) -> &[Path] {
        let multipath = self.multipath.as_ref();
        multipath.map_or(&[], |multipath| &multipath.others)
    }

    /// The path in hand comes first.
    #[inline]
    pub(in crate::quic) fn all_paths(&self) -> impl Iterator<Item = &Path> + Clone {
        std::iter::once(&self.path).chain(self.other_paths())
    }

    #[inline]
    pub(in crate::quic) fn all_paths_mut(&mut self) -> impl Iterator<Item = &mut Path> {
        let multipath = self.multipath.as_mut();
        let others = multipath.map_or(&mut [][..], |multipath| &mut multipath.others);
        std::iter::once(&mut self.path).chain(others)
    }

    pub(super) fn find_path(&self, id: PathId) -> Option<&Path> {
        self.all_paths().find(|path| path.id == id)
    }

    pub(super) fn path_mut(&mut self, id: PathId) -> Option<&mut Path> {
        self.all_paths_mut().find(|path| path.id == id)
    }

    /// Whether data is being scheduled over paths. Until then only the initial one sends.
    #[inline]
    pub(super) fn is_scheduling(&self) -> bool {
        self.multipath.is_some() && self.handshake.confirmed
    }

    /// What stands for the probe timeout in rules about the whole connection (§2.5, §2.6).
    pub(super) fn longest_probe_timeout(&self) -> Duration {
        let open = self.other_paths().iter().filter(|path| path.is_open());
        let timeouts = open.map(|path| path.link.rtt.probe_timeout());
        timeouts.fold(self.path.link.rtt.probe_timeout(), Duration::max) + self.peer_max_ack_delay()
    }

    /// Queues an event about a path, at the expense of the oldest if nobody takes them.
    pub(super) fn notify_of_path(&mut self, event: Event) {
        use Event::{PathChanged, PathClosed, PathOpened};
        let about_path =
            |event: &Event| matches!(event, PathOpened(_) | PathChanged(_) | PathClosed(..));
        if self.events.len() >= PATH_EVENTS
            && let Some(oldest) = self.events.iter().position(about_path)
        {
            self.events.remove(oldest);
        }
        self.notify(event);
    }
}
