//! A TCPLS session: a coordinator of the stream engine and any number of TCP connections.
//!
//! Records come in through `receive` and leave through `transmit`. `opening`, `join`, `failover`,
//! `paths`, `options`, `plain`, `timers` and `close` each handle what they name.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustls::pki_types::{CertificateDer, ServerName};

use self::failover::Departed;
use self::options::Options;
use self::paths::Handover;
use self::plain::Plain;
use super::config::bounded_record_size;
use super::message::Mailbox;
use super::pipe::Path;
use super::token::{Issuer, Token};
use super::{Action, Carrier, Notice, SessionId, SocketId};
use crate::crypto::exporter::Exporter;
use crate::limits::{PATH_EVENTS, QUEUED_NOTICES};
use crate::load::Seat;
use crate::qlog::Qlog;
use crate::quic::datagram::DatagramQueue;
use crate::scheduler::{PathView, Scheduler};
use crate::stream::{Pool, Streams};
use crate::wire::params::Params;
use crate::{
    Addresses, ClientConfig, ConnectionError, ConnectionStats, Event, ExportError, HandshakeInfo,
    SendDatagramError, Side, TransportConfig, VarInt, WhenFull,
};

mod close;
mod failover;
mod join;
mod opening;
mod options;
mod paths;
mod plain;
mod receive;
mod timers;
mod transmit;

/// A DATAGRAM frame's type and length at their longest.
const DATAGRAM_FIELDS: usize = 1 + 4;

/// One TCPLS session, or one plain TLS connection. See the [module](crate::internal::tcpls) for how to drive it.
///
/// Where a method has the name of one of [`Connection`](crate::Connection)'s, it does the same.
pub struct Session {
    role: Role,
    config: Arc<TransportConfig>,
    /// The peer's transport parameters: defaults, then any remembered for 0-RTT, then the real ones.
    peer: Params,
    /// The results of the first connection's handshake.
    info: Option<HandshakeInfo>,
    certificates: Option<Vec<CertificateDer<'static>>>,
    /// Set once the session is established.
    exporter: Option<Arc<Exporter>>,
    /// Present if the peer speaks only TLS.
    plain: Option<Plain>,

    /// In order of ID, and never empty.
    paths: Vec<Path>,
    next_socket: u64,
    /// The newest of the connections that were lost before the peer said how much of them arrived.
    departed: VecDeque<Departed>,
    scheduler: Box<dyn Scheduler>,
    /// Kept between bursts for its allocation.
    views: Vec<PathView>,
    /// Turns taken at sending, so that no kind of traffic starves another.
    turns: usize,
    record_size: usize,
    failover: bool,
    /// Whether the server issues join tokens.
    joins: bool,
    user_timeout: Option<Duration>,

    streams: Streams,
    outgoing_datagrams: DatagramQueue,
    incoming_datagrams: DatagramQueue,
    datagram_writer: bool,
    ping_due: bool,
    mailbox: Mailbox,
    options: Options,

    clock: timers::Clock,
    /// The close to send once everything written has been acknowledged, or at the latest then.
    when_delivered: Option<(VarInt, Vec<u8>, Instant)>,
    close_reason: Option<ConnectionError>,
    /// Whether a connection ended while data that was not kept awaited its acknowledgement.
    unconfirmed: bool,

    actions: VecDeque<Action>,
    events: VecDeque<Event>,
    notices: VecDeque<Notice>,
    /// The counters; the rest is filled in on request.
    stats: ConnectionStats,
    qlog: Option<Box<Qlog>>,
}

enum Role {
    Client(Box<Client>),
    Server(SessionId, Issuer),
}

struct Client {
    config: ClientConfig,
    name: ServerName<'static>,
    /// The protocol name under which 0-RTT data is being sent.
    early: Option<Vec<u8>>,
    /// False once we have tried again as plain TLS.
    offers_tcpls: bool,
    /// With their connection numbers, newest last.
    tokens: VecDeque<(u64, Token)>,
    announced: Vec<SocketAddr>,
    last_path: u32,
    handover: Option<Handover>,
}

impl Session {
    fn new(
        now: Instant,
        role: Role,
        config: Arc<TransportConfig>,
        (pool, seat): (Arc<Pool>, Seat),
        path: Path,
    ) -> Self {
        let side = if matches!(role, Role::Client(_)) {
            Side::Client
        } else {
            Side::Server
        };
        let congestion = config.tcpls.congestion.clone();
        Self {
            role,
            peer: Params::default(),
            info: None,
            certificates: None,
            exporter: None,
            plain: None,
            paths: vec![path],
            next_socket: 1,
            departed: VecDeque::new(),
            scheduler: (config.scheduler)(),
            views: Vec::new(),
            turns: 0,
            record_size: config.tcpls.record_size,
            failover: config.tcpls.failover,
            joins: config.tcpls.join_tokens > 0,
            user_timeout: config.tcpls.user_timeout,
            streams: Streams::new(side, config.clone(), pool, seat),
            outgoing_datagrams: DatagramQueue::default(),
            incoming_datagrams: DatagramQueue::default(),
            datagram_writer: false,
            ping_due: false,
            mailbox: Mailbox::default(),
            options: Options::default(),
            clock: timers::Clock::new(now),
            when_delivered: None,
            close_reason: None,
            unconfirmed: false,
            actions: congestion
                .map(|name| Action::UseCongestion(name, None))
                .into_iter()
                .collect(),
            events: VecDeque::new(),
            notices: VecDeque::new(),
            stats: ConnectionStats::default(),
            qlog: None,
            config,
        }
    }

    /// The next thing to do with a socket. Take them all before each
    /// [`poll_transmit`](Self::poll_transmit), and after the last.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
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

    /// The oldest notice; the newest 64 are kept. [`Event::Tcpls`] announces more.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// The session's streams.
    #[inline]
    pub fn streams(&mut self) -> &mut Streams {
        &mut self.streams
    }

    /// Queues a datagram. TCP delivers it unless its connection is lost; it is never sent twice.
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
        self.datagram_writer |= queued == Err(SendDatagramError::Blocked);
        queued
    }

    /// Takes the oldest datagram that has arrived.
    pub fn read_datagram(&mut self) -> Option<Bytes> {
        self.incoming_datagrams.pop()
    }

    /// The largest datagram, which follows the record size; `None` if the peer takes none.
    pub fn max_datagram_size(&self) -> Option<usize> {
        let frame = self.peer.max_datagram_frame.min(self.record_size as u64) as usize;
        (frame > 0).then(|| frame.saturating_sub(DATAGRAM_FIELDS))
    }

    /// Changes [`Config::record_size`](super::Config::record_size).
    pub fn set_record_size(&mut self, bytes: usize) {
        self.record_size = bounded_record_size(bytes);
        self.notify(Event::MtuChanged);
    }

    /// Updates the keys of every TCP connection, in both directions.
    pub fn force_key_update(&mut self) {
        for pipe in self.paths.iter_mut().filter_map(Path::pipe_mut) {
            pipe.tls.request_key_update();
            pipe.ping_due = true;
        }
    }

    /// TCPLS or plain TLS. It may change until the handshake completes.
    pub fn carrier(&self) -> Carrier {
        if self.plain.is_some() {
            Carrier::Tls
        } else {
            Carrier::Tcpls
        }
    }

    /// On a server, the ID that joins will name.
    pub fn id(&self) -> Option<SessionId> {
        match self.role {
            Role::Server(id, _) => Some(id),
            Role::Client(_) => None,
        }
    }

    /// Whether the handshake has yet to complete.
    pub fn is_handshaking(&self) -> bool {
        self.exporter.is_none()
    }

    /// Whether streams can be used although the handshake has yet to complete.
    pub fn has_early_keys(&self) -> bool {
        self.is_handshaking() && self.client().is_none_or(|client| client.early.is_some())
    }

    /// What the first connection's handshake settled. The protocol is the application's own.
    pub fn handshake_info(&self) -> Option<HandshakeInfo> {
        self.info.clone()
    }

    /// The certificate chain that the peer proved to be its own, leaf first.
    pub fn peer_identity(&self) -> Option<&[CertificateDer<'static>]> {
        self.certificates.as_deref()
    }

    /// Fills `out` with a secret of the first connection that both ends can derive (RFC 8446 §7.5).
    pub fn export_keying_material(
        &self,
        out: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportError> {
        self.exporter
            .as_ref()
            .ok_or(ExportError)?
            .export(out, label, context)
    }

    /// Which end of the session this is.
    pub fn side(&self) -> Side {
        if self.client().is_some() {
            Side::Client
        } else {
            Side::Server
        }
    }

    /// The addresses of the oldest path that works.
    pub fn addresses(&self) -> Addresses {
        self.primary().addresses
    }

    /// The smoothed round-trip time of that path.
    pub fn rtt(&self) -> Duration {
        let primary = self.primary();
        // The kernel measures only as far as a proxy.
        let whole_way = primary
            .pipe()
            .filter(|pipe| pipe.rtt.first_sample_at.is_some());
        primary.rtts()[0].max(whole_way.map_or(Duration::ZERO, |pipe| pipe.rtt.min))
    }

    /// A snapshot of the session's counters and estimates. Records count as packets.
    pub fn stats(&self) -> ConnectionStats {
        let mut stats = ConnectionStats {
            datagrams_dropped_sending: self.outgoing_datagrams.dropped,
            datagrams_dropped_receiving: self.incoming_datagrams.dropped,
            paths: self.paths(),
            ..self.stats.clone()
        };
        for pipe in self.paths.iter().filter_map(Path::pipe) {
            pipe.add_stats(&mut stats);
        }
        self.streams.add_stats(&mut stats);
        stats
    }

    /// Adds what the session has moved so far to its endpoint's figures.
    pub fn report_traffic(&mut self) {
        let stats = self.stats();
        self.streams.seat.report(&stats);
    }

    fn settle_memory(&mut self, now: Instant) {
        let datagrams = self.outgoing_datagrams.cost() + self.incoming_datagrams.cost();
        if let Err(error) = self.streams.settle_memory(now, datagrams) {
            self.streams.seat.on_shed(self.close_reason.is_none());
            self.fail(now, error);
        } else if self.streams.seat.is_waiting() {
            self.clock.schedule_trim(now);
        }
    }

    fn primary(&self) -> &Path {
        self.paths
            .iter()
            .find(|path| path.is_usable())
            .unwrap_or(&self.paths[0])
    }

    fn client(&self) -> Option<&Client> {
        match &self.role {
            Role::Client(client) => Some(client),
            Role::Server(..) => None,
        }
    }

    fn client_mut(&mut self) -> Option<&mut Client> {
        match &mut self.role {
            Role::Client(client) => Some(client),
            Role::Server(..) => None,
        }
    }

    /// The place in `paths` of the one that a socket serves.
    #[inline]
    fn find(&self, socket: SocketId) -> Option<usize> {
        self.paths
            .iter()
            .position(|path| path.socket() == Some(socket))
    }

    fn new_socket(&mut self) -> SocketId {
        self.next_socket += 1;
        SocketId(self.next_socket - 1)
    }

    /// Queues an event, unless the same one is still waiting. Those of paths that come and go
    /// unpolled are dropped in the end.
    fn notify(&mut self, event: Event) {
        let of_path = matches!(
            event,
            Event::PathOpened(_) | Event::PathChanged(_) | Event::PathClosed(..)
        );
        if !self.events.contains(&event) && (!of_path || self.events.len() < PATH_EVENTS) {
            self.events.push_back(event);
        }
    }

    fn post_notice(&mut self, notice: Notice) {
        if self.notices.len() == QUEUED_NOTICES {
            self.notices.pop_front();
        }
        self.notices.push_back(notice);
        self.notify(Event::Tcpls);
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("side", &self.side())
            .field("carrier", &self.carrier())
            .field("addresses", &self.addresses())
            .finish_non_exhaustive()
    }
}
