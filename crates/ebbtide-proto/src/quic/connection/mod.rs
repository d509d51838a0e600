//! A QUIC connection: a coordinator of parts that own their state.
//!
//! Packets come in through `receive` and `frames`, and leave through `transmit` and `fill`.
//! `handshake`, `recovery`, `migration`, `timers` and `close` each handle what they name.
//! `paths`, `path_life`, `path_frames`, `scheduling`, `failover`, `handover` and `announce` add
//! multipath, and each `psp` its part of QUIC inside PSP. `extend` runs extensions.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::Bytes;
use rustls::pki_types::CertificateDer;

use self::announce::Announcement;
use self::close::Lifecycle;
use self::handshake::Handshake;
use self::paths::Multipath;
use super::datagram::{DatagramQueue, SendDatagramError, WhenFull};
use super::landing::Predictor;
use super::psp::Psp;
use crate::crypto::key_update::OneRttKeys;
use crate::load::Seat;
use crate::path::Path;
use crate::path::ids::RemoteId;
use crate::path::link::Link;
use crate::path::route::Route;
use crate::qlog::Qlog;
use crate::recovery::PacketSpace;
use crate::recovery::ack_frequency::AckRequests;
use crate::recovery::sent::Settled;
use crate::stream::{Pool, Streams};
use crate::wire::header::{Space, TAG_LEN};
use crate::wire::params::Params;
use crate::wire::protected::Extension;
use crate::{
    Addresses, ConnectionId, ConnectionStats, Event, ExportError, HandshakeInfo, Side,
    TransportConfig, Version,
};

pub(crate) mod announce;
mod close;
#[cfg(feature = "extension")]
mod extend;
mod failover;
mod fill;
mod frames;
mod handover;
mod handshake;
mod migration;
mod opening;
mod path_frames;
mod path_life;
mod paths;
mod psp;
mod receive;
mod recovery;
mod scheduling;
mod timers;
mod transmit;

#[cfg(feature = "extension")]
pub use self::extend::Context;
pub(super) use self::opening::Accepted;

/// A DATAGRAM frame's type and length at their longest.
const DATAGRAM_FIELDS: usize = 1 + 4;

/// One QUIC connection. See the [crate documentation](crate) for how to drive it.
///
/// ```
/// use std::{net::UdpSocket, time::Instant};
/// use ebbtide_proto::{Connection, ConnectionHandle, Endpoint};
///
/// /// Does all that is due, and says when to call it again at the latest.
/// fn drive(
///     socket: &UdpSocket,
///     endpoint: &mut Endpoint,
///     handle: ConnectionHandle,
///     connection: &mut Connection,
/// ) -> Option<Instant> {
///     let (now, mut buffer) = (Instant::now(), [0; 65536]);
///     connection.handle_timeout(now);
///     endpoint.maintain(now, handle, connection);
///     while let Some(transmit) = connection.poll_transmit(now, &mut buffer, 1) {
///         if let Err(error) = socket.send_to(&buffer[..transmit.len], transmit.addresses.remote) {
///             connection.on_send_error(error);
///         }
///     }
///     while let Some(event) = connection.poll_event() {
///         println!("{event:?}");
///     }
///     connection.poll_timeout()
/// }
/// ```
pub struct Connection {
    side: Side,
    /// The version of the packets that we send.
    version: Version,
    config: Arc<TransportConfig>,
    /// The peer's transport parameters: defaults, then any remembered for 0-RTT, then the real ones.
    peer: Params,
    handshake: Handshake,
    keys: Option<Box<OneRttKeys>>,
    /// The path in hand; see `paths`.
    path: Path,
    multipath: Option<Box<Multipath>>,
    announcement: Option<Box<Announcement>>,
    psp: Option<Box<Psp>>,
    /// Whether we offered PSP and the peer did not.
    psp_declined: bool,
    ack_requests: AckRequests,
    streams: Streams,
    outgoing_datagrams: DatagramQueue,
    incoming_datagrams: DatagramQueue,
    lifecycle: Lifecycle,
    pending: Pending,
    clock: timers::Clock,
    predictor: Predictor,
    /// Kept between acknowledgements for its allocation.
    settled: Settled,
    events: VecDeque<Event>,
    /// The counters; the rest is filled in on request.
    stats: ConnectionStats,
    last_send_error: Option<Arc<io::Error>>,
    spins: bool,
    rng: fastrand::Rng,
    qlog: Option<Box<Qlog>>,
    #[cfg(feature = "extension")]
    extensions: Option<Box<crate::extension::table::Extensions>>,
}

/// Signals that wait for a packet, or for their moment.
#[derive(Debug, Default)]
struct Pending {
    ping: bool,
    handshake_done: bool,
    /// Whether the endpoint should supply a token for the client's next connection.
    token_wanted: bool,
    /// That token until it is acknowledged, and whether it needs sending.
    token: Option<(Vec<u8>, bool)>,
    key_update: bool,
    datagram_writer: bool,
    /// Whether streams go before datagrams in the next packet, so that neither starves the other.
    streams_first: bool,
    migration: bool,
    /// The local address to move to once the handshake is confirmed.
    rebind: Option<SocketAddr>,
}

/// What an endpoint gives each of its connections.
pub(super) struct Setup {
    pub(super) now: Instant,
    pub(super) addresses: Addresses,
    pub(super) local_id: ConnectionId,
    pub(super) reset_token: [u8; 16],
    pub(super) pool: Arc<Pool>,
    pub(super) seat: Seat,
    pub(super) psp: Option<Box<Psp>>,
    pub(super) rng: fastrand::Rng,
}

impl Connection {
    fn new(
        setup: Setup,
        config: Arc<TransportConfig>,
        handshake: Handshake,
        remote_id: ConnectionId,
    ) -> Self {
        let Setup {
            now,
            addresses,
            local_id,
            reset_token,
            pool,
            seat,
            psp,
            mut rng,
        } = setup;
        let side = handshake.side();
        let route = Route::new(
            addresses,
            RemoteId {
                sequence: 0,
                id: remote_id,
            },
            side == Side::Client,
        );
        let mut path = Path::new(now, route, Link::new(now, &config, rng.u64(..)), &mut rng);
        path.local_ids.add(local_id, reset_token);
        path.last_local_id = local_id;
        let id = &handshake.original_destination;
        let qlog = config.qlog.as_ref().and_then(|open| open(side, id));
        Self {
            side,
            version: handshake.original_version,
            peer: Params::default(),
            keys: None,
            path,
            multipath: None,
            announcement: None,
            psp,
            psp_declined: false,
            ack_requests: AckRequests::default(),
            streams: Streams::new(side, config.clone(), pool, seat),
            outgoing_datagrams: DatagramQueue::default(),
            incoming_datagrams: DatagramQueue::default(),
            lifecycle: Lifecycle::default(),
            pending: Pending::default(),
            clock: timers::Clock::new(now),
            predictor: Predictor::default(),
            settled: Settled::default(),
            events: VecDeque::new(),
            stats: ConnectionStats::default(),
            last_send_error: None,
            spins: config.spin_bit && rng.u8(..16) > 0,
            rng,
            qlog: qlog.map(|out| Box::new(Qlog::new(out, now, side, id))),
            #[cfg(feature = "extension")]
            extensions: None,
            handshake,
            config,
        }
    }

    /// The next thing that the application should know.
    pub fn poll_event(&mut self) -> Option<Event> {
        let opening = self
            .events
            .pop_front_if(|event| !matches!(event, Event::Closed(_)));
        opening
            .or_else(|| self.streams.poll_event())
            .or_else(|| self.events.pop_front())
    }

    /// The connection's streams.
    pub fn streams(&mut self) -> &mut Streams {
        &mut self.streams
    }

    /// Queues an unreliable datagram. If it has not left by `expiry`, it never will.
    pub fn send_datagram(
        &mut self,
        data: Bytes,
        when_full: WhenFull,
        expiry: Option<Instant>,
    ) -> Result<(), SendDatagramError> {
        let (size, capacity) = (self.max_datagram_size(), self.config.datagram_send_buffer);
        let queued = self
            .outgoing_datagrams
            .offer(data, expiry, when_full, size, capacity);
        self.pending.datagram_writer |= queued == Err(SendDatagramError::Blocked);
        queued
    }

    /// Takes the oldest datagram that has arrived.
    pub fn read_datagram(&mut self) -> Option<Bytes> {
        self.incoming_datagrams.pop()
    }

    /// The largest datagram that can be sent now, on any path that works, or `None` if the peer
    /// takes none.
    pub fn max_datagram_size(&self) -> Option<usize> {
        let by_peer = self.peer.max_datagram_frame.min(u16::MAX.into()) as usize;
        let room = |path: &Path| self.datagram_room(path, path.link.mtu.confirmed());
        let working = self.all_paths().filter(|path| path.works());
        let by_path = working.map(room).min().unwrap_or_else(|| room(&self.path));
        // Even an empty datagram's frame takes two bytes.
        (by_peer >= 2).then(|| by_peer.saturating_sub(DATAGRAM_FIELDS).min(by_path))
    }

    /// The largest datagram that is sure to fit in a packet of `size`.
    fn datagram_room(&self, path: &Path, size: u16) -> usize {
        const LONG_HEADER_FIELDS: usize = 4 + 1 + 1 + 2;
        let long = if self.keys.is_none() {
            LONG_HEADER_FIELDS + self.handshake.local_id.len()
        } else {
            0
        };
        let extension = if self.version.is_reversed() {
            Extension::NONE.len()
        } else {
            0
        };
        let id_len = path.route.remote_id.id.len();
        let header = (1 + long + id_len + 4 + extension).max(self.psp_headers(id_len));
        #[cfg(feature = "extension")]
        let header = header + self.most_spare_room();
        usize::from(size).saturating_sub(header + DATAGRAM_FIELDS + TAG_LEN)
    }

    /// Sends a packet that the peer must acknowledge.
    pub fn ping(&mut self) {
        self.pending.ping = true;
    }

    /// Updates the 1-RTT keys as soon as the protocol allows.
    pub fn force_key_update(&mut self) {
        self.pending.key_update = true;
    }

    /// Whether the handshake has yet to complete.
    pub fn is_handshaking(&self) -> bool {
        !self.handshake.complete
    }

    /// Whether streams can be used although the handshake has yet to complete: by a client that
    /// can send 0-RTT data, or by a server that has handled the ClientHello.
    pub fn has_early_keys(&self) -> bool {
        self.is_handshaking() && (self.handshake.early_keys.is_some() || self.keys.is_some())
    }

    /// What the handshake settled, once the 1-RTT keys exist.
    pub fn handshake_info(&self) -> Option<HandshakeInfo> {
        let Handshake {
            tls,
            early_data_accepted,
            retry_source,
            ..
        } = &self.handshake;
        self.keys
            .as_ref()
            .and(tls.as_ref())?
            .info(*early_data_accepted, retry_source.is_some())
    }

    /// The certificate chain that the peer proved to be its own, leaf first.
    pub fn peer_identity(&self) -> Option<&[CertificateDer<'static>]> {
        self.handshake
            .tls
            .as_ref()
            .filter(|_| self.handshake.complete)?
            .peer_identity()
    }

    /// Fills `out` with a secret that both ends can derive (RFC 8446 §7.5).
    pub fn export_keying_material(
        &self,
        out: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportError> {
        self.handshake
            .tls
            .as_ref()
            .ok_or(ExportError)?
            .export(out, label, context)
    }

    /// Which end of the connection this is.
    pub fn side(&self) -> Side {
        self.side
    }

    /// The version in use. It may change until the handshake completes.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Our address and the peer's, on the primary path. That is the initial one until it closes
    /// or the connection migrates; the oldest open path succeeds one that closes.
    pub fn addresses(&self) -> Addresses {
        self.path.route.addresses
    }

    /// The smoothed round-trip time of the primary path.
    pub fn rtt(&self) -> Duration {
        self.path.link.rtt.smoothed
    }

    /// A snapshot of the connection's counters and estimates.
    pub fn stats(&self) -> ConnectionStats {
        let closed = self
            .multipath
            .iter()
            .flat_map(|multipath| &multipath.closed);
        let mut stats = ConnectionStats {
            key_updates: self.keys.as_ref().map_or(0, |keys| keys.updates()),
            datagrams_dropped_sending: self.outgoing_datagrams.dropped,
            datagrams_dropped_receiving: self.incoming_datagrams.dropped,
            paths: self.paths(),
            closed_paths: closed.cloned().collect(),
            psp: self.psp_counters(),
            ..self.stats.clone()
        };
        self.streams.add_stats(&mut stats);
        stats
    }

    /// Adds what the connection has moved so far to its endpoint's [figures](crate::Endpoint::stats).
    pub fn report_traffic(&mut self) {
        let stats = self.stats();
        self.streams.seat.report(&stats);
    }

    /// Brings the connection's part of its endpoint's load up to date.
    #[inline]
    pub(super) fn settle_load(&mut self, now: Instant) {
        if self.streams.seat.is_handshake() && self.handshake.complete {
            let resumed = self.handshake_info().is_some_and(|info| info.resumed);
            self.streams.seat.on_established(resumed);
        }
        if self.is_drained() {
            let stats = self.stats();
            return self.streams.seat.leave(&stats);
        }
        // A closed connection keeps its buffers until it has drained.
        let datagrams = self.outgoing_datagrams.cost() + self.incoming_datagrams.cost();
        if let Err(error) = self.streams.settle_memory(now, datagrams) {
            self.streams.seat.on_shed(self.lifecycle.is_open());
            self.fail(now, error);
            self.lifecycle.cut_short(now);
        } else if self.streams.seat.is_waiting() {
            self.clock.schedule_trim(now);
        }
    }

    /// Whether [`Endpoint::maintain`](crate::Endpoint::maintain) has any IDs or tokens to see to.
    #[inline]
    pub(super) fn needs_endpoint(&self) -> bool {
        let has_needs = |path: &Path| {
            path.remote_ids.tokens_changed
                || !path.local_ids.retired.is_empty()
                || path.local_ids.shortfall() > 0
        };
        self.pending.token_wanted || self.all_paths().any(has_needs)
    }

    /// Has `issue` make a token for the client's address and version, if one is wanted.
    pub(super) fn supply_token(&mut self, issue: impl FnOnce(SocketAddr, Version) -> Vec<u8>) {
        if std::mem::take(&mut self.pending.token_wanted) {
            self.pending.token =
                Some((issue(self.path.route.addresses.remote, self.version), true));
        }
    }

    /// Queues an event, unless the same one is still waiting.
    fn notify(&mut self, event: Event) {
        if !self.events.contains(&event) {
            self.events.push_back(event);
        }
    }

    /// A packet number space, unless its keys are yet to come or have been discarded.
    fn space(&self, space: Space) -> Option<&PacketSpace> {
        self.space_on(&self.path, space)
    }

    fn space_on<'a>(&'a self, path: &'a Path, space: Space) -> Option<&'a PacketSpace> {
        match space {
            Space::Data => Some(&path.space),
            _ => self.handshake.levels[space as usize]
                .as_ref()
                .map(|level| &level.space),
        }
    }

    fn space_mut(&mut self, space: Space) -> Option<&mut PacketSpace> {
        self.handshake.space_or(space, &mut self.path.space)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("side", &self.side)
            .field("version", &self.version)
            .field("addresses", &self.addresses())
            .finish_non_exhaustive()
    }
}
