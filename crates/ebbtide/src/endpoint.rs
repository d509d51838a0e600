//! The handle through which an application owns sockets and makes connections.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;
use std::{fmt, io};

use ebbtide_proto::{self as proto, Addresses};
use tokio::sync::Notify;
use tokio::task::coop::cooperative;

use crate::connecting::Attempt;
use crate::driver::Driver;
use crate::path::Source;
use crate::shards::Siblings;
use crate::shared::{EndpointShared, EndpointState};
use crate::socket::{self, Port, Socket, UdpSocket, canonical};
use crate::tcpls::{self, Sessions};
use crate::{
    ClientConfig, ConnectError, Connecting, EndpointConfig, EndpointStats, Incoming, PathOptions,
    ServerConfig, VarInt, lock, now,
};

/// One or more UDP sockets and the connections over them, as a client, a server or both.
///
/// Clones share the same endpoint. One tokio task drives it, until every clone has been dropped
/// and every connection has ended; so its QUIC uses one core at most, and a server that needs more
/// is split into [`Shards`](crate::Shards). Each connection over [TCP](crate::tcpls) has a task of
/// its own.
///
/// ```
/// # async fn example(config: ebbtide::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let endpoint = ebbtide::Endpoint::server(config, "[::]:4433".parse()?)?;
/// while let Some(incoming) = endpoint.accept().await {
///     // In a task of its own, a slow handshake holds up no other.
///     tokio::spawn(async move {
///         match incoming.await {
///             Ok(connection) => println!("{} has connected", connection.remote_address()),
///             Err(error) => eprintln!("a handshake failed: {error}"),
///         }
///     });
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Endpoint(Arc<Handle>);

struct Handle(Arc<EndpointShared>);

impl Endpoint {
    /// An endpoint for outgoing connections. `[::]:0` reaches both IPv4 and IPv6.
    pub fn client(address: SocketAddr) -> io::Result<Self> {
        Self::new(EndpointConfig::default(), None, socket::bind(address)?)
    }

    /// An endpoint that accepts connections. `[::]` listens on both IPv4 and IPv6.
    pub fn server(config: ServerConfig, address: SocketAddr) -> io::Result<Self> {
        Self::new(
            EndpointConfig::default(),
            Some(config),
            socket::bind(address)?,
        )
    }

    /// An endpoint on a socket that you have bound. Its kernel buffers are raised if they are small.
    /// Like every constructor, this fails outside a tokio runtime, and panics in one whose I/O or
    /// timers are not enabled.
    pub fn new(
        config: EndpointConfig,
        server: Option<ServerConfig>,
        socket: std::net::UdpSocket,
    ) -> io::Result<Self> {
        Self::with_socket(config, server, UdpSocket::new(socket)?)
    }

    /// An endpoint on a datagram transport of your own.
    pub fn with_socket(
        config: EndpointConfig,
        server: Option<ServerConfig>,
        socket: impl Socket,
    ) -> io::Result<Self> {
        let proto = proto::Endpoint::new(config, server, now(), SystemTime::now());
        Self::drive(proto, Siblings::default(), socket)
    }

    pub(crate) fn drive(
        proto: proto::Endpoint,
        siblings: Siblings,
        socket: impl Socket,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        let state = EndpointState {
            proto,
            connections: Default::default(),
            open_connections: 0,
            ports: Arc::new([Arc::new(Port::new(socket, None)?)]),
            previous_port: None,
            incoming: VecDeque::new(),
            replies: VecDeque::new(),
            tcp: Sessions::new(runtime.clone()),
            client_config: None,
            closed: false,
            orphaned: false,
        };
        let shared = Arc::new(EndpointShared {
            state: Mutex::new(state),
            agenda: Mutex::default(),
            incoming: Notify::new(),
            idle: Notify::new(),
            siblings,
        });
        runtime.spawn(Driver::new(shared.clone()).run());
        Ok(Self(Arc::new(Handle(shared))))
    }

    /// Sends and receives on one more socket, and returns its address.
    pub fn add_socket(&self, socket: std::net::UdpSocket) -> io::Result<SocketAddr> {
        let port = Port::new(UdpSocket::new(socket)?, None)?;
        let address = port.address;
        self.update(|state| {
            state.ports.first().ok_or_else(stopped)?;
            state.edit_ports(|_| true, Some(port.into()));
            Ok(address)
        })
    }

    /// Replaces the first socket. The client connections on it move to the new one at once, without
    /// first checking that it works, as [`Connection::migrate`](crate::Connection::migrate) does.
    ///
    /// The old socket stays open until the next call, for server connections and for peers whose
    /// IP family the new one does not reach.
    pub fn rebind(&self, socket: std::net::UdpSocket) -> io::Result<()> {
        let port = Arc::new(Port::new(UdpSocket::new(socket)?, None)?);
        self.update(|state| {
            let old = state.ports.first().cloned().ok_or_else(stopped)?;
            let stale = state.previous_port.replace(old.address);
            let (closing, kept): (Vec<_>, Vec<_>) = state
                .ports
                .iter()
                .cloned()
                .partition(|port| Some(port.address) == stale);
            state.ports = std::iter::once(port.clone()).chain(kept).collect();
            for connection in state.connections.values() {
                connection.update(|connection| {
                    let Addresses { local, remote } = connection.proto.addresses();
                    let displaced = closing.iter().chain([&old]).any(|port| port.is_at(local));
                    if displaced && port.reach(remote).is_some() {
                        connection.proto.quic().rebind(now(), port.local());
                    }
                    // A further path that stays behind would be silent for ever.
                    for path in connection.proto.paths() {
                        if closing.iter().any(|port| port.is_at(path.local)) {
                            _ = connection.proto.close_path(now(), path.id);
                        }
                    }
                });
            }
            Ok(())
        })
    }

    /// The address of the first socket.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.lock()
            .ports
            .first()
            .map(|port| port.address)
            .ok_or_else(stopped)
    }

    /// The settings that [`connect`](Self::connect) uses.
    pub fn set_default_client_config(&self, config: ClientConfig) {
        self.lock().client_config = Some(config);
    }

    /// Replaces the settings for new incoming connections; those under way are unaffected. `None`
    /// refuses new ones.
    pub fn set_server_config(&self, config: Option<ServerConfig>) {
        let mut state = self.lock();
        if !state.closed {
            state.proto.set_server_config(config);
        }
    }

    /// Starts a connection with the default settings. The server's certificate must be for
    /// `server_name`.
    pub fn connect(
        &self,
        address: SocketAddr,
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        let config = self.lock().client_config.clone();
        self.connect_with(
            config.ok_or(ConnectError::NoDefaultClientConfig)?,
            address,
            server_name,
        )
    }

    /// Starts a connection with the given settings, over their [carrier](ClientConfig::carrier).
    pub fn connect_with(
        &self,
        config: ClientConfig,
        address: SocketAddr,
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        if proto::internal::uses_tcp(&config) {
            return self.connect_tcp(config, &[address], server_name);
        }
        let (mut state, remote) = (self.lock_open()?, canonical(address));
        let local = state.address_towards(remote);
        let source = Source::Shared(local.ok_or(ConnectError::InvalidRemoteAddress(address))?);
        self.start(&mut state, config, source, remote, server_name)
    }

    /// Starts a connection whose first path leaves from the address or interface in `path`. If the
    /// system has no way from there to `address`, the error is `InvalidRemoteAddress`, and
    /// [`PathOptions::source_for`] tells why.
    pub fn connect_from(
        &self,
        config: ClientConfig,
        path: &PathOptions,
        address: SocketAddr,
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        if proto::internal::uses_tcp(&config) {
            return tcpls::connect(self.shared(), config, path, &[address], server_name);
        }
        let (mut state, remote) = (self.lock_open()?, canonical(address));
        let source = Source::find(&state, path, remote)
            .map_err(|_| ConnectError::InvalidRemoteAddress(address))?;
        self.start(&mut state, config, source, remote, server_name)
    }

    fn start(
        &self,
        state: &mut EndpointState,
        config: ClientConfig,
        source: Source,
        remote: SocketAddr,
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        let addresses = Addresses {
            local: source.address(),
            remote,
        };
        let connection = state.proto.connect(now(), config, addresses, server_name)?;
        let connection = self.shared().adopt(state, connection);
        source.install(state, &connection);
        Ok(Connecting::new(connection))
    }

    /// The next client's attempt to connect, or `None` once the endpoint is closed.
    ///
    /// Cancel safe: no attempt is lost.
    pub async fn accept(&self) -> Option<Incoming> {
        let attempt = |state: &mut EndpointState| match Attempt::next(state) {
            None if !state.closed => None,
            attempt => Some(attempt),
        };
        let attempt = self.wait_for(&self.shared().incoming, attempt).await?;
        Some(Incoming::new(self.clone(), attempt))
    }

    /// Closes every connection at once, and makes no more.
    pub fn close(&self, code: VarInt, reason: &[u8]) {
        self.update(|state| {
            state.closed = true;
            state.stop_accepting();
            for connection in state.connections.values().chain(state.tcp.live.values()) {
                connection.update(|connection| connection.proto.close(now(), code, reason));
            }
        });
        self.shared().incoming.notify_waiters();
    }

    /// Waits until every connection has ended and its close has been sent. Call it before the
    /// process exits, or peers are left to time out.
    ///
    /// Cancel safe.
    pub async fn wait_idle(&self) {
        let idle = |state: &mut EndpointState| {
            (state.open_connections + state.tcp.open == 0).then_some(())
        };
        self.wait_for(&self.shared().idle, idle).await;
    }

    /// How many connections are being set up, are open, or have yet to send their close.
    pub fn open_connections(&self) -> usize {
        let state = self.lock();
        state.open_connections + state.tcp.open
    }

    /// The endpoint's figures; for a shard, those of its whole server. This visits every
    /// connection, so call it now and then rather than for each request.
    pub fn stats(&self) -> EndpointStats {
        for shard in Siblings::around(self.shared()) {
            let state = lock(&shard.state);
            let connections = state.connections.values().chain(state.tcp.live.values());
            let connections: Vec<_> = connections.cloned().collect();
            drop(state);
            for connection in connections {
                connection.lock().proto.report_traffic();
            }
        }
        self.lock().proto.stats()
    }

    pub(crate) fn shared(&self) -> &Arc<EndpointShared> {
        &self.0.0
    }

    fn lock(&self) -> MutexGuard<'_, EndpointState> {
        lock(&self.shared().state)
    }

    fn lock_open(&self) -> Result<MutexGuard<'_, EndpointState>, ConnectError> {
        let state = Some(self.lock()).filter(|state| !state.closed);
        state.ok_or(ConnectError::EndpointClosed)
    }

    /// Tries `attempt` now and after each of `events`, until it yields.
    async fn wait_for<T>(
        &self,
        events: &Notify,
        attempt: impl Fn(&mut EndpointState) -> Option<T>,
    ) -> T {
        cooperative(async {
            loop {
                let event = events.notified();
                if let Some(outcome) = attempt(&mut self.lock()) {
                    return outcome;
                }
                event.await;
            }
        })
        .await
    }

    /// Changes the endpoint, and has the driver act on that.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut EndpointState) -> T) -> T {
        let result = change(&mut self.lock());
        self.shared().wake_driver(None);
        result
    }
}

pub(crate) fn stopped() -> io::Error {
    io::Error::other("the endpoint's runtime has shut down")
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.orphaned = true;
        state.stop_accepting();
        self.0.wake_driver(None);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("local_addr", &self.local_addr().ok())
            .finish_non_exhaustive()
    }
}
