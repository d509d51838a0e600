//! Routes datagrams to connections, and keeps them supplied with IDs.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustls::pki_types::ServerName;

use super::connection::{Connection, Setup};
use super::incoming::Incoming;
use super::shard::{Shard, Stray};
use crate::crypto::shared_keys::Salt;
use crate::crypto::token::Token;
use crate::limits::SHARDS;
use crate::load::{Load, Seat};
use crate::stream::Pool;
use crate::wire::connection_id::ResetToken;
use crate::wire::header::{Invariants, LONG_FORM};
use crate::{
    Addresses, ClientConfig, ConnectError, ConnectionId, Datagrams, Ecn, EndpointConfig,
    EndpointStats, ReceiveBuffer, Reply, ServerConfig, Side,
};

mod admission;
mod psp;

const RANDOM_ID_LEN: usize = 8;

/// Names a connection within its endpoint. No handle is ever used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionHandle(u64);

/// What to do with some received datagrams.
#[derive(Debug)]
#[non_exhaustive]
pub enum Routed<'a> {
    /// Pass them to [`Connection::receive`].
    Connection(ConnectionHandle, Datagrams<'a>),
    /// Decide on a new connection.
    Incoming(Incoming),
    /// Send this.
    Reply(Reply),
    /// Take them to another of the server's [shards](Endpoint::shards).
    Stray(Stray),
}

/// The connection IDs of any number of connections, over any number of sockets.
///
/// It holds no connection itself, so each can live behind a lock of its own.
///
/// ```
/// use std::{collections::HashMap, net::UdpSocket, time::Instant};
/// use ebbtide_proto::{Addresses, Connection, ConnectionHandle, Datagrams, Ecn, Endpoint, Routed};
///
/// fn receive(
///     socket: &UdpSocket,
///     endpoint: &mut Endpoint,
///     connections: &mut HashMap<ConnectionHandle, Connection>,
/// ) -> std::io::Result<()> {
///     let mut buffer = [0; 65536];
///     let (len, remote) = socket.recv_from(&mut buffer)?;
///     let (now, local) = (Instant::now(), socket.local_addr()?);
///     let addresses = Addresses { local, remote };
///     let mut datagrams = Datagrams::new(addresses, Ecn::NotEct, &mut buffer[..len], len);
///     while let Some(routed) = endpoint.route(now, &mut datagrams) {
///         match routed {
///             Routed::Connection(handle, datagrams) => {
///                 if let Some(connection) = connections.get_mut(&handle) {
///                     connection.receive(now, datagrams);
///                 }
///             }
///             Routed::Incoming(incoming) => connections.extend([endpoint.accept(now, incoming)]),
///             Routed::Reply(reply) => _ = socket.send_to(&reply.data, reply.addresses.remote),
///             _ => {}
///         }
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Endpoint {
    config: EndpointConfig,
    pub(crate) server: Option<Arc<ServerConfig>>,
    id_len: usize,
    shard: Option<Shard>,
    /// The IDs that we issued.
    ids: HashMap<ConnectionId, ConnectionHandle>,
    /// The IDs that clients first wrote to. They count only in long headers, or a client could pick
    /// one of another shard's and capture the packets that stray here.
    first_ids: HashMap<ConnectionId, ConnectionHandle>,
    /// The entry of `ids` that was found last, which spares most batches the keyed hash.
    last_found: Option<(ConnectionId, ConnectionHandle)>,
    reset_tokens: HashMap<ResetToken, ConnectionHandle>,
    connections: HashMap<ConnectionHandle, Registered>,
    next_handle: u64,
    /// The datagrams of each [`Incoming`], by the ID that they were sent to.
    waiting: HashMap<ConnectionId, Vec<(Ecn, Vec<u8>)>>,
    waiting_bytes: usize,
    spent_tokens: (HashSet<Salt>, VecDeque<Salt>),
    last_reset: Option<Instant>,
    psp: Option<Box<psp::Router>>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) load: Arc<Load>,
    /// An instant, and the time since the Unix epoch at that instant.
    epoch: (Instant, Duration),
    rng: fastrand::Rng,
}

/// What to forget along with a connection.
#[derive(Debug, Default)]
struct Registered {
    ids: Vec<ConnectionId>,
    first_id: Option<ConnectionId>,
    reset_tokens: Vec<ResetToken>,
}

impl Endpoint {
    /// `wall_clock` is the time of day at `now`; it dates address tokens.
    pub fn new(
        config: EndpointConfig,
        server: Option<ServerConfig>,
        now: Instant,
        wall_clock: SystemTime,
    ) -> Self {
        Self {
            server: server.map(Arc::new),
            id_len: (config.ids.as_ref()).map_or(RANDOM_ID_LEN, |ids| ids.id_len()),
            shard: None,
            ids: HashMap::new(),
            first_ids: HashMap::new(),
            last_found: None,
            reset_tokens: HashMap::new(),
            connections: HashMap::new(),
            next_handle: 0,
            waiting: HashMap::new(),
            waiting_bytes: 0,
            spent_tokens: Default::default(),
            last_reset: None,
            psp: None,
            pool: Pool::new(config.receive_budget.min(config.max_buffer_memory / 4)),
            load: Load::new(config.max_buffer_memory),
            epoch: (
                now,
                wall_clock
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap_or_default(),
            ),
            rng: fastrand::Rng::with_seed(
                config
                    .seed
                    .unwrap_or_else(|| u64::from_le_bytes(crate::crypto::random())),
            ),
            config,
        }
    }

    /// One server as `count` endpoints, for as many cores; `None` unless that is from 1 to 256.
    ///
    /// Any of them can take any datagram, and returns a [`Stray`] for one that is another's. They
    /// share their keys, caps and statistics.
    pub fn shards(
        mut config: EndpointConfig,
        server: ServerConfig,
        count: usize,
        now: Instant,
        wall_clock: SystemTime,
    ) -> Option<Vec<Self>> {
        if !(1..=SHARDS).contains(&count) {
            return None;
        }
        let load = Load::new(config.max_buffer_memory);
        // Each has a pool of its own, whose lock no other core wants.
        let budget = config.receive_budget.min(config.max_buffer_memory / 4);
        config.receive_budget = budget / count as u64;
        let endpoint = |shard| Self {
            shard: (count > 1).then_some(shard),
            load: load.clone(),
            ..Self::new(config.clone(), Some(server.clone()), now, wall_clock)
        };
        Some(Shard::all(count).map(endpoint).collect())
    }

    /// The endpoint's figures. A connection's traffic counts once it has drained, or as of its last
    /// [`report_traffic`](Connection::report_traffic).
    pub fn stats(&self) -> EndpointStats {
        self.load.stats()
    }

    /// Replaces the settings for new incoming connections. `None` refuses them.
    pub fn set_server_config(&mut self, config: Option<ServerConfig>) {
        self.server = config.map(Arc::new);
    }

    /// A handle that no connection has, for a TCPLS session that is kept beside them.
    pub(crate) fn reserve_handle(&mut self) -> ConnectionHandle {
        self.next_handle += 1;
        ConnectionHandle(self.next_handle - 1)
    }

    /// Starts a connection to the server at `addresses.remote`, whose certificate must be for
    /// `server_name`.
    pub fn connect(
        &mut self,
        now: Instant,
        config: ClientConfig,
        addresses: Addresses,
        server_name: &str,
    ) -> Result<(ConnectionHandle, Connection), ConnectError> {
        if addresses.remote.port() == 0 || addresses.remote.ip().is_unspecified() {
            return Err(ConnectError::InvalidRemoteAddress(addresses.remote));
        }
        let name = ServerName::try_from(server_name)
            .map_err(|_| ConnectError::InvalidServerName(server_name.into()))?;
        let (handle, mut setup) = self.register(now, addresses, self.load.outgoing());
        setup.psp = self.start_psp(&config.transport, Side::Client, addresses);
        let connection = Connection::client(setup, config, name.to_owned());
        Ok((handle, connection.inspect_err(|_| self.remove(handle))?))
    }

    /// A buffer to read sockets into, again and again.
    pub fn receive_buffer(&self) -> ReceiveBuffer {
        ReceiveBuffer::new(self.pool.clone())
    }

    /// Takes the next run of datagrams that need the same treatment. Call it until it returns `None`.
    pub fn route<'a>(&mut self, now: Instant, datagrams: &mut Datagrams<'a>) -> Option<Routed<'a>> {
        while !datagrams.data.is_empty() {
            let first = datagrams.first();
            let id = match first[0] & LONG_FORM {
                0 => first.get(1..1 + self.id_len),
                _ => Invariants::read(first).map(|header| header.destination),
            };
            let id = id.and_then(ConnectionId::new);
            if self.psp.is_some() && self.is_psp(datagrams, id) {
                match self.route_psp(datagrams) {
                    None => continue,
                    routed => return routed,
                }
            }
            if let Some((id, handle)) = id.and_then(|id| self.find(id)) {
                return Some(Routed::Connection(handle, take_run(datagrams, id)));
            }
            if let Some(routed) = self.route_unknown(now, id, datagrams) {
                return Some(routed);
            }
        }
        None
    }

    /// Takes at least the first datagram, whose ID is none of ours.
    fn route_unknown<'a>(
        &mut self,
        now: Instant,
        id: Option<ConnectionId>,
        datagrams: &mut Datagrams<'a>,
    ) -> Option<Routed<'a>> {
        let first = datagrams.first();
        let is_short = first[0] & LONG_FORM == 0;
        if !is_short && let Some(&handle) = id.and_then(|id| self.first_ids.get(&id)) {
            return Some(Routed::Connection(handle, datagrams.split_off(1)));
        }
        let reset = first
            .last_chunk()
            .and_then(|tail: &ResetToken| self.reset_tokens.get(tail).copied());
        let elsewhere = id.filter(|id| reset.is_none() && !self.waiting.contains_key(id));
        let elsewhere = elsewhere.and_then(|id| Some((id, self.other_owner(&id)?)));
        if let Some((id, owner)) = elsewhere.filter(|_| is_short) {
            return Some(self.stray(owner, &take_run(datagrams, id)));
        }
        let datagram = datagrams.split_off(1);
        // A peer picks its own tokens, so one must not capture the first flights of others, which
        // may well end in zeros. A new client stays with the shard that its packets come to.
        if (reset.is_none() || !is_short)
            && let Some(routed) = self.on_stranger(now, id, &datagram)
        {
            return Some(routed);
        }
        match elsewhere {
            Some((_, owner)) => Some(self.stray(owner, &datagram)),
            None => reset.map(|handle| Routed::Connection(handle, datagram)),
        }
    }

    fn stray(&self, owner: usize, datagrams: &Datagrams<'_>) -> Routed<'static> {
        self.load.count(|totals| &mut totals.strays);
        Routed::Stray(Stray::new(owner, datagrams))
    }

    #[inline]
    fn find(&mut self, id: ConnectionId) -> Option<(ConnectionId, ConnectionHandle)> {
        if self.last_found.is_none_or(|(last, _)| last != id) {
            self.last_found = Some((id, *self.ids.get(&id)?));
        }
        self.last_found
    }

    fn forget_id(&mut self, id: &ConnectionId) {
        self.ids.remove(id);
        self.last_found = None;
    }

    /// Supplies a connection with the IDs and tokens that it needs, forgets those that it has
    /// given up, and counts its memory. This costs next to nothing when there is nothing to do.
    #[inline]
    pub fn maintain(
        &mut self,
        now: Instant,
        handle: ConnectionHandle,
        connection: &mut Connection,
    ) {
        connection.settle_load(now);
        if connection.has_psp() {
            self.maintain_psp(now, handle, connection);
        }
        if connection.needs_endpoint() && self.connections.contains_key(&handle) {
            self.exchange_ids(handle, connection);
            connection.supply_token(|client, version| {
                let token = Token {
                    version,
                    client,
                    issued: self.wall_clock(now),
                    retry: None,
                };
                token.seal(&self.config.token_keys)
            });
        }
    }

    fn exchange_ids(&mut self, handle: ConnectionHandle, connection: &mut Connection) {
        let mut tokens_changed = false;
        for path in connection.all_paths_mut() {
            for _ in 0..path.local_ids.shortfall() {
                let (id, token) = self.issue_id(handle);
                path.local_ids.add_and_announce(id, token);
            }
            for id in path.local_ids.retired.drain(..) {
                self.forget_id(&id);
                let registered = self.connections.entry(handle).or_default();
                registered.ids.retain(|other| *other != id);
            }
            tokens_changed |= std::mem::take(&mut path.remote_ids.tokens_changed);
        }
        if tokens_changed {
            let registered = self.connections.entry(handle).or_default();
            for token in registered.reset_tokens.drain(..) {
                self.reset_tokens.remove(&token);
            }
            for token in connection
                .all_paths()
                .flat_map(|path| path.remote_ids.tokens())
            {
                if let Entry::Vacant(entry) = self.reset_tokens.entry(token) {
                    entry.insert(handle);
                    registered.reset_tokens.push(token);
                }
            }
        }
    }

    /// Forgets a connection. Its peer's later packets draw a stateless reset.
    pub fn remove(&mut self, handle: ConnectionHandle) {
        self.psp.iter_mut().for_each(|router| router.remove(handle));
        let registered = self.connections.remove(&handle).unwrap_or_default();
        for id in &registered.ids {
            self.forget_id(id);
        }
        registered
            .first_id
            .and_then(|id| self.first_ids.remove(&id));
        for token in &registered.reset_tokens {
            self.reset_tokens.remove(token);
        }
    }

    fn register(
        &mut self,
        now: Instant,
        addresses: Addresses,
        seat: Seat,
    ) -> (ConnectionHandle, Setup) {
        let handle = ConnectionHandle(self.next_handle);
        self.next_handle += 1;
        let (local_id, reset_token) = self.issue_id(handle);
        (
            handle,
            Setup {
                now,
                addresses,
                local_id,
                reset_token,
                pool: self.pool.clone(),
                seat,
                psp: None,
                rng: self.rng.fork(),
            },
        )
    }

    fn issue_id(&mut self, handle: ConnectionHandle) -> (ConnectionId, ResetToken) {
        loop {
            let id = self.new_id();
            if self.add_id(handle, id) {
                return (id, self.config.reset_keys.reset_token(&id));
            }
        }
    }

    fn new_id(&self) -> ConnectionId {
        loop {
            let id = match (&self.config.ids, &self.shard) {
                (Some(generator), _) => generator.generate(),
                (None, Some(shard)) => shard.steer(ConnectionId::random(RANDOM_ID_LEN as u8)),
                (None, None) => ConnectionId::random(RANDOM_ID_LEN as u8),
            };
            if self.other_owner(&id).is_none() {
                return id;
            }
        }
    }

    fn other_owner(&self, id: &ConnectionId) -> Option<usize> {
        let shard = self.shard.as_ref().filter(|_| id.len() == self.id_len)?;
        shard.other_owner(id)
    }

    /// Returns whether the ID was free.
    fn add_id(&mut self, handle: ConnectionHandle, id: ConnectionId) -> bool {
        let Entry::Vacant(entry) = self.ids.entry(id) else {
            return false;
        };
        entry.insert(handle);
        self.connections.entry(handle).or_default().ids.push(id);
        true
    }

    fn wall_clock(&self, now: Instant) -> Duration {
        self.epoch.1 + now.saturating_duration_since(self.epoch.0)
    }
}

/// Takes the first datagram, and those after it that have a short header with the same ID.
#[inline]
fn take_run<'a>(datagrams: &mut Datagrams<'a>, id: ConnectionId) -> Datagrams<'a> {
    let same_id = |datagram: &&[u8]| datagram[0] & LONG_FORM == 0 && id.starts(&datagram[1..]);
    let followers = datagrams.data.chunks(datagrams.stride).skip(1);
    let count = 1 + followers.take_while(same_id).count();
    datagrams.split_off(count)
}
