//! Routes datagrams to connections, and admits new ones.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustls::pki_types::ServerName;

use super::connection::{Accepted, Connection, Setup};
use super::incoming::{self, Incoming};
use crate::crypto::keys::Keys;
use crate::crypto::token::{RetryIds, Salt, Token};
use crate::error::Code;
use crate::limits::{
    ADDRESS_TOKEN_LIFETIME, BASE_MTU, INCOMING_BYTES, RETRY_TOKEN_LIFETIME, SPENT_TOKENS,
    STATELESS_RESET_INTERVAL, TOTAL_INCOMING_BYTES,
};
use crate::stream::Pool;
use crate::wire::connection_id::ResetToken;
use crate::wire::header::{Invariants, LONG_FORM, LongHeader, LongPacket, PacketKind};
use crate::wire::params::PreferredAddress;
use crate::{
    Addresses, ClientConfig, ConnectError, ConnectionId, Datagrams, Ecn, EndpointConfig,
    ReceiveBuffer, Reply, ServerConfig, Side, Version,
};

mod psp;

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
}

/// The connection IDs of any number of connections, over any number of sockets.
///
/// It holds no connection itself, so each can live behind a lock of its own.
#[derive(Debug)]
pub struct Endpoint {
    config: EndpointConfig,
    pub(crate) server: Option<Arc<ServerConfig>>,
    /// The IDs that we issued, and those that clients first wrote to.
    ids: HashMap<ConnectionId, ConnectionHandle>,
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
    /// An instant, and the time since the Unix epoch at that instant.
    epoch: (Instant, Duration),
    rng: fastrand::Rng,
}

/// What to forget along with a connection.
#[derive(Debug, Default)]
struct Registered {
    ids: Vec<ConnectionId>,
    reset_tokens: Vec<ResetToken>,
}

/// What a client's token proves.
enum Proof {
    Nothing,
    Address,
    Retry(RetryIds),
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
            ids: HashMap::new(),
            last_found: None,
            reset_tokens: HashMap::new(),
            connections: HashMap::new(),
            next_handle: 0,
            waiting: HashMap::new(),
            waiting_bytes: 0,
            spent_tokens: Default::default(),
            last_reset: None,
            psp: None,
            pool: Pool::new(config.receive_budget),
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

    /// Replaces the settings for new incoming connections. `None` refuses them.
    pub fn set_server_config(&mut self, config: Option<ServerConfig>) {
        self.server = config.map(Arc::new);
    }

    /// A handle that no connection has, for a [session](crate::tcpls::Session) that is kept beside them.
    pub fn reserve_handle(&mut self) -> ConnectionHandle {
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
        let (handle, mut setup) = self.register(now, addresses);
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
                0 => first.get(1..1 + self.config.ids.id_len()),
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
                let same_id =
                    |datagram: &&[u8]| datagram[0] & LONG_FORM == 0 && id.starts(&datagram[1..]);
                let followers = datagrams
                    .data
                    .chunks(datagrams.stride)
                    .skip(1)
                    .take_while(same_id)
                    .count();
                return Some(Routed::Connection(
                    handle,
                    datagrams.split_off(1 + followers),
                ));
            }
            let datagram = datagrams.split_off(1);
            let reset = datagram
                .data
                .last_chunk()
                .and_then(|tail: &ResetToken| self.reset_tokens.get(tail).copied());
            // A peer picks its own tokens, so one must not capture the first flights of others,
            // which may well end in zeros.
            if (reset.is_none() || datagram.data[0] & LONG_FORM != 0)
                && let Some(routed) = self.on_stranger(now, id, &datagram)
            {
                return Some(routed);
            }
            if let Some(handle) = reset {
                return Some(Routed::Connection(handle, datagram));
            }
        }
        None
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

    fn on_stranger(
        &mut self,
        now: Instant,
        id: Option<ConnectionId>,
        datagram: &Datagrams<'_>,
    ) -> Option<Routed<'static>> {
        let reply = |data| {
            Routed::Reply(Reply {
                addresses: datagram.addresses,
                data,
            })
        };
        let data = &*datagram.data;
        // No answer could reach these, and trying may upset the socket.
        if datagram.addresses.remote.port() == 0 || datagram.addresses.remote.ip().is_multicast() {
            return None;
        }
        if data[0] & LONG_FORM == 0 {
            return self.stateless_reset(now, &id?, data.len()).map(reply);
        }
        if id.is_some_and(|id| self.hold(&id, datagram)) || data.len() < BASE_MTU.into() {
            return None;
        }
        let invariants = Invariants::read(data).filter(|header| header.version != 0)?;
        let supported = self
            .server
            .as_ref()
            .map_or(&Version::ALL[..], |server| &server.versions);
        if !Version::from_number(invariants.version)
            .is_some_and(|version| supported.contains(&version))
        {
            return self
                .server
                .is_some()
                .then(|| reply(incoming::version_negotiation(&invariants, supported)));
        }
        let LongPacket::Protected { header, token } = LongPacket::read(data)? else {
            return None;
        };
        if header.kind != PacketKind::Initial || !is_authentic(&header, data) {
            return None;
        }
        Some(
            self.admit(now, header, token, datagram)
                .unwrap_or_else(|code| reply(incoming::refusal(&header, code))),
        )
    }

    fn admit(
        &mut self,
        now: Instant,
        header: LongHeader,
        token: &[u8],
        datagram: &Datagrams<'_>,
    ) -> Result<Routed<'static>, Code> {
        let has_room = |server: &Arc<ServerConfig>| {
            self.waiting.len() < server.max_incoming && self.waiting_bytes < TOTAL_INCOMING_BYTES
        };
        let config = self
            .server
            .clone()
            .filter(has_room)
            .ok_or(Code::CONNECTION_REFUSED)?;
        let proof = self.check_token(now, token, &header, datagram.addresses.remote)?;
        let retry = if let Proof::Retry(ids) = proof {
            Some(ids)
        } else {
            None
        };
        // RFC 9000 §7.2
        if retry.is_none() && header.destination.len() < 8 {
            return Err(Code::PROTOCOL_VIOLATION);
        }
        self.waiting.insert(header.destination, Vec::new());
        self.hold(&header.destination, datagram);
        let validated = !matches!(proof, Proof::Nothing);
        Ok(Routed::Incoming(Incoming {
            addresses: datagram.addresses,
            header,
            retry,
            validated,
            config,
        }))
    }

    /// Keeps a datagram for an undecided attempt, as far as there is room. Returns whether `id`
    /// belongs to one.
    fn hold(&mut self, id: &ConnectionId, datagram: &Datagrams<'_>) -> bool {
        let Some(held) = self.waiting.get_mut(id) else {
            return false;
        };
        let bytes = held.iter().map(|(_, data)| cost(data)).sum::<usize>() + cost(&datagram.data);
        if held.is_empty() || (bytes <= INCOMING_BYTES && self.waiting_bytes < TOTAL_INCOMING_BYTES)
        {
            self.waiting_bytes += cost(&datagram.data);
            held.push((datagram.ecn, datagram.data.to_vec()));
        }
        true
    }

    fn release(&mut self, incoming: &Incoming) -> Vec<(Ecn, Vec<u8>)> {
        let held = self
            .waiting
            .remove(&incoming.header.destination)
            .unwrap_or_default();
        self.waiting_bytes -= held.iter().map(|(_, data)| cost(data)).sum::<usize>();
        held
    }

    /// RFC 9000 §8.1.3: a token that we cannot read may be another server's, and proves nothing.
    fn check_token(
        &mut self,
        now: Instant,
        token: &[u8],
        header: &LongHeader,
        remote: SocketAddr,
    ) -> Result<Proof, Code> {
        let Some((token, salt)) = self.config.token_key.open(token) else {
            return Ok(Proof::Nothing);
        };
        let age = self.wall_clock(now).saturating_sub(token.issued);
        let same_host =
            token.version == header.version && token.client.ip() == remote.ip().to_canonical();
        if let Some(ids) = token.retry {
            let valid = same_host
                && token.client.port() == remote.port()
                && ids.retry_source == header.destination;
            return if valid && age <= RETRY_TOKEN_LIFETIME {
                Ok(Proof::Retry(ids))
            } else {
                Err(Code::INVALID_TOKEN)
            };
        }
        let (spent, order) = &mut self.spent_tokens;
        if !same_host || age > ADDRESS_TOKEN_LIFETIME || !spent.insert(salt) {
            return Ok(Proof::Nothing);
        }
        order.push_back(salt);
        if order.len() > SPENT_TOKENS {
            order.pop_front().map(|oldest| spent.remove(&oldest));
        }
        Ok(Proof::Address)
    }

    fn stateless_reset(
        &mut self,
        now: Instant,
        id: &ConnectionId,
        trigger_len: usize,
    ) -> Option<Vec<u8>> {
        if self
            .last_reset
            .is_some_and(|last| now < last + STATELESS_RESET_INTERVAL)
        {
            return None;
        }
        self.last_reset = Some(now);
        incoming::stateless_reset(trigger_len, &self.config.token_key.reset_token(id))
    }

    /// Starts the handshake with a client.
    pub fn accept(&mut self, now: Instant, incoming: Incoming) -> (ConnectionHandle, Connection) {
        let held = self.release(&incoming);
        let Incoming {
            addresses,
            header,
            retry,
            validated,
            config,
        } = incoming;
        let (handle, mut setup) = self.register(now, addresses);
        setup.psp = self.start_psp(&config.transport, Side::Server, addresses);
        self.add_id(handle, header.destination);
        let preferred_address = (config.preferred_v4.is_some() || config.preferred_v6.is_some())
            .then(|| {
                let (id, reset_token) = self.issue_id(handle);
                PreferredAddress {
                    v4: config.preferred_v4,
                    v6: config.preferred_v6,
                    id,
                    reset_token,
                }
            });
        let mut connection = Connection::server(
            setup,
            Accepted {
                config,
                first: header,
                retry,
                validated,
                preferred_address,
            },
        );
        for (ecn, mut data) in held {
            connection.receive(now, Datagrams::new(addresses, ecn, &mut data, usize::MAX));
        }
        (handle, connection)
    }

    /// Tells a client that it may not connect.
    pub fn refuse(&mut self, incoming: Incoming) -> Reply {
        self.release(&incoming);
        Reply {
            addresses: incoming.addresses,
            data: incoming::refusal(&incoming.header, Code::CONNECTION_REFUSED),
        }
    }

    /// Has a client prove its address first, at the cost of a round trip. Gives the attempt back
    /// unless it [may be retried](Incoming::may_retry).
    pub fn retry(&mut self, now: Instant, incoming: Incoming) -> Result<Reply, Box<Incoming>> {
        if !incoming.may_retry() {
            return Err(Box::new(incoming));
        }
        self.release(&incoming);
        let Incoming {
            addresses, header, ..
        } = incoming;
        let retry_source = self.config.ids.generate();
        let retry = Some(RetryIds {
            original_destination: header.destination,
            retry_source,
        });
        let token = Token {
            version: header.version,
            client: addresses.remote,
            issued: self.wall_clock(now),
            retry,
        };
        Ok(Reply {
            addresses,
            data: incoming::retry(&header, &retry_source, &self.config.token_key.seal(&token)),
        })
    }

    /// Drops an attempt without an answer.
    pub fn ignore(&mut self, incoming: Incoming) {
        self.release(&incoming);
    }

    /// Supplies a connection with the IDs and tokens that it needs, and forgets those that it has
    /// given up. This costs next to nothing when there is nothing to do.
    #[inline]
    pub fn maintain(
        &mut self,
        now: Instant,
        handle: ConnectionHandle,
        connection: &mut Connection,
    ) {
        if connection.has_psp() {
            self.maintain_psp(now, handle, connection);
        }
        if connection.needs_endpoint() && self.connections.contains_key(&handle) {
            self.exchange_ids(handle, connection);
            connection.supply_token(|client, version| {
                self.config.token_key.seal(&Token {
                    version,
                    client,
                    issued: self.wall_clock(now),
                    retry: None,
                })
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
        for token in &registered.reset_tokens {
            self.reset_tokens.remove(token);
        }
    }

    fn register(&mut self, now: Instant, addresses: Addresses) -> (ConnectionHandle, Setup) {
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
                psp: None,
                rng: self.rng.fork(),
            },
        )
    }

    fn issue_id(&mut self, handle: ConnectionHandle) -> (ConnectionId, ResetToken) {
        loop {
            let id = self.config.ids.generate();
            if self.add_id(handle, id) {
                return (id, self.config.token_key.reset_token(&id));
            }
        }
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

/// Whether a first packet decrypts, so that damaged ones leave no state behind.
fn is_authentic(header: &LongHeader, datagram: &[u8]) -> bool {
    let keys = Keys::initial(header.version, &header.destination, Side::Client);
    keys.open(
        &mut datagram[..header.len].to_vec(),
        header.pn_offset,
        false,
        0,
    )
    .is_some()
}

/// Small datagrams count as larger, so that their number is bounded too.
fn cost(datagram: &[u8]) -> usize {
    datagram.len().max(BASE_MTU.into())
}
