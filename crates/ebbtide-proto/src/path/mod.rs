//! Paths. A path owns a 1-RTT packet number space and its connection IDs, which outlive any
//! change of address: a fresh space would repeat nonces. Its current [`Route`] holds the
//! addresses and their validation, and its [`Link`] the estimates for the network between them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use self::ids::{LocalIds, RemoteId, RemoteIds};
use self::link::Link;
use self::route::{Addresses, Route};
use self::standing::{Phase, Standing};
use crate::crypto::key_update::KeyMarks;
use crate::limits::ALTERNATE_ROUTES;
use crate::recovery::PacketSpace;
use crate::wire::connection_id::ConnectionId;
use crate::{PathId, TransportConfig};

pub(crate) mod ecn;
pub(crate) mod ids;
pub(crate) mod link;
pub(crate) mod mtu;
pub(crate) mod route;
pub(crate) mod standing;
pub(crate) mod status;

/// Picks out one of a path's routes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RouteId {
    Current,
    Alternate(usize),
}

pub(crate) struct Path {
    pub(crate) id: PathId,
    pub(crate) standing: Standing,
    pub(crate) space: PacketSpace,
    pub(crate) key_marks: KeyMarks,
    /// The packets that extensions have rebuilt, which are never acknowledged.
    #[cfg(feature = "extension")]
    pub(crate) recovered: Option<Box<crate::recovery::received::ReceivedPackets>>,
    /// The packet number to leave out next.
    pub(crate) next_skip: u64,
    pub(crate) route: Route,
    pub(crate) link: Link,
    /// The hosts that `link` describes, if known.
    link_hosts: Option<[IpAddr; 2]>,
    /// The number of the first packet that we sent on `route`.
    route_start: u64,
    /// Routes being probed by either end, and those that we have left; oldest first.
    pub(crate) alternates: Vec<Route>,
    /// When to drop the alternates that nothing is waiting on, and so retire their IDs.
    pub(crate) prune_at: Option<Instant>,
    pub(crate) local_ids: LocalIds,
    pub(crate) remote_ids: RemoteIds,
    /// The ID in the newest packet on the current route.
    pub(crate) last_local_id: ConnectionId,
    /// Probe timeouts since the last acknowledgement.
    pub(crate) pto_count: u32,
    pub(crate) spin: bool,
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    pub(crate) packets_lost: u64,
}

impl Path {
    pub(crate) fn new(now: Instant, route: Route, link: Link, rng: &mut fastrand::Rng) -> Self {
        Self {
            id: PathId::INITIAL,
            standing: Standing::new(now),
            key_marks: KeyMarks::default(),
            #[cfg(feature = "extension")]
            recovered: None,
            next_skip: rng.u64(64..512),
            space: PacketSpace::default(),
            remote_ids: RemoteIds::new(route.remote_id),
            link_hosts: Some(route.hosts()),
            route_start: 0,
            route,
            link,
            alternates: Vec::new(),
            prune_at: None,
            local_ids: LocalIds::default(),
            last_local_id: ConnectionId::default(),
            pto_count: 0,
            spin: false,
            bytes_sent: 0,
            bytes_received: 0,
            packets_lost: 0,
        }
    }

    /// A path that collects connection IDs until it [begins](Self::begin). Its route leads nowhere.
    pub(crate) fn unused(now: Instant, id: PathId, link: Link, rng: &mut fastrand::Rng) -> Self {
        let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let addresses = Addresses {
            local: nowhere,
            remote: nowhere,
        };
        let mut path = Self::new(
            now,
            Route::new(addresses, RemoteId::default(), false),
            link,
            rng,
        );
        (path.id, path.standing.phase) = (id, Phase::Unused);
        path.remote_ids = RemoteIds::default();
        path
    }

    pub(crate) fn begin(&mut self, addresses: Addresses, ours: bool, link: Link) {
        self.route = Route::new(addresses, RemoteId::default(), ours);
        (self.link, self.link_hosts) = (link, Some(self.route.hosts()));
    }

    /// The bytes of scheduled data that may leave now, in a run of about `run` bytes or more.
    pub(crate) fn room(&mut self, now: Instant, run: u64) -> u64 {
        let size = self.packet_size();
        match self.is_open() && self.route.validated {
            true => self.link.run_allowance(now, size, run) * u64::from(size),
            false => 0,
        }
    }

    /// The size of the MTU probe to send now, if any (RFC 9000 §14.4).
    pub(crate) fn mtu_probe_size(&mut self, now: Instant) -> Option<u16> {
        let size = self.link.mtu.probe_size(now)?;
        // A probe may overfill the window, or steady data would never leave room for a large one.
        let has_room = self.link.room() >= self.link.mtu.usable().into();
        (has_room && self.route.validated && self.pto_count == 0).then_some(size)
    }

    /// Replaces the peer's first ID, as its Retry or first Initial packet does (RFC 9000 §7.2).
    pub(crate) fn set_first_remote_id(&mut self, id: ConnectionId) {
        self.route.remote_id = RemoteId { sequence: 0, id };
        self.remote_ids = RemoteIds::new(self.route.remote_id);
    }

    #[inline]
    pub(crate) fn find(&self, seen: &Addresses) -> Option<RouteId> {
        if self.route.addresses.covers(seen) {
            return Some(RouteId::Current);
        }
        self.alternates
            .iter()
            .position(|route| route.addresses.covers(seen))
            .map(RouteId::Alternate)
    }

    #[inline]
    pub(crate) fn note_local_id(&mut self, id: &[u8]) {
        if *self.last_local_id != *id {
            self.last_local_id = ConnectionId::new(id).unwrap_or_default();
        }
    }

    pub(crate) fn get(&mut self, id: RouteId) -> &mut Route {
        match id {
            RouteId::Current => &mut self.route,
            RouteId::Alternate(at) => &mut self.alternates[at],
        }
    }

    /// Tracks another route, making room at the expense of the oldest one that is not our fallback.
    pub(crate) fn add(&mut self, route: Route) -> RouteId {
        if self.alternates.len() == ALTERNATE_ROUTES {
            let fallback = self.fallback();
            let evictable = |at: &usize| Some(*at) != fallback && !self.alternates[*at].wanted;
            let oldest = (0..ALTERNATE_ROUTES).find(evictable);
            self.alternates.remove(oldest.unwrap_or(0));
        }
        self.alternates.push(route);
        self.settle_ids();
        RouteId::Alternate(self.alternates.len() - 1)
    }

    /// The validated route that we left last.
    pub(crate) fn fallback(&self) -> Option<usize> {
        self.alternates.iter().rposition(|route| route.validated)
    }

    /// Makes an alternate the current route.
    pub(crate) fn switch_to(&mut self, at: usize) {
        let route = self.alternates.remove(at);
        let old = std::mem::replace(&mut self.route, route);
        if !old.validated {
            // The move there may have been forged, so what we sent is no evidence of congestion.
            self.link.in_flight -= self.space.sent.leave_route(self.route_start);
        }
        // A wildcard socket hides which address we have moved to.
        if self.route.ours && self.route.addresses.local.ip().is_unspecified() {
            self.link_hosts = None;
        }
        self.route_start = self.space.sent.next_number();
        (self.pto_count, self.spin, self.route.wanted) = (0, false, false);
        self.alternates.push(old);
    }

    /// Starts the estimates afresh once a route between other hosts is validated (RFC 9000 §9.4).
    /// They outlast a forged move, and a change of port alone, as when a NAT rebinds.
    pub(crate) fn renew_link(&mut self, fresh: impl FnOnce() -> Link) {
        let hosts = Some(self.route.hosts());
        if self.route.validated && self.link_hosts != hosts {
            (self.link, self.link_hosts) = (fresh(), hosts);
            self.space.sent.leave_route(0);
        }
    }

    /// Challenges the peer on a route (RFC 9000 §8.2.4).
    pub(crate) fn validate(
        &mut self,
        id: RouteId,
        now: Instant,
        config: &TransportConfig,
        ack_delay: Duration,
    ) {
        let interval = self.link.rtt.probe_timeout() + ack_delay;
        let patience = self.patience(config, ack_delay);
        // More than one challenge fits in that time, so that one loss does not fail the route.
        self.get(id)
            .validate(now, interval.min(patience / 6), patience);
    }

    /// How long a route may take to answer.
    pub(crate) fn patience(&self, config: &TransportConfig, ack_delay: Duration) -> Duration {
        3 * (self.link.rtt.probe_timeout().max(3 * config.initial_rtt) + ack_delay)
    }

    /// Gives new IDs to routes whose own were retired, and retires those that no route uses.
    pub(crate) fn settle_ids(&mut self) {
        if !self.is_routed() {
            return;
        }
        let ids = &mut self.remote_ids;
        for route in std::iter::once(&mut self.route).chain(&mut self.alternates) {
            if !ids.is_active(route.remote_id) {
                route.remote_id = ids.take_spare().or(ids.any()).unwrap_or(route.remote_id);
            }
        }
        let routes = || std::iter::once(&self.route).chain(&self.alternates);
        ids.retire_unused(|sequence| routes().any(|route| route.remote_id.sequence == sequence));
    }

    /// An ID for a new route: one never used, so that observers cannot link the two (§9.5).
    pub(crate) fn unlinkable_id(&mut self) -> Option<RemoteId> {
        match self.route.remote_id.id.is_empty() {
            true => Some(self.route.remote_id),
            false => self.remote_ids.take_spare(),
        }
    }

    pub(crate) fn routes(&self) -> impl Iterator<Item = (RouteId, &Route)> {
        let alternates = self
            .alternates
            .iter()
            .enumerate()
            .map(|(at, route)| (RouteId::Alternate(at), route));
        std::iter::once((RouteId::Current, &self.route)).chain(alternates)
    }
}
