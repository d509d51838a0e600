//! TCPLS: the same connections and streams over TCP and TLS, for where UDP does not get through.
//!
//! A client picks it with [`ClientConfig::carrier`](crate::ClientConfig::carrier), and a server
//! takes it once it [listens on TCP](crate::Endpoint::listen_tcp). Paths are opened, closed and
//! steered as QUIC's are; each is a TCP connection. [`Tcpls`] has what QUIC lacks.
//!
//! ```
//! use ebbtide::{Carrier, ClientConfig, Endpoint, ServerConfig, rustls};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
//! # let certificate = identity.cert.der().clone();
//! # let config = ServerConfig::with_single_cert(vec![certificate.clone()], identity.signing_key.into())?;
//! # let mut roots = rustls::RootCertStore::empty();
//! # roots.add(certificate)?;
//! let server = Endpoint::server(config, "127.0.0.1:0".parse()?)?;
//! let address = server.listen_tcp(std::net::TcpListener::bind("127.0.0.1:0")?)?;
//!
//! let mut config = ClientConfig::with_root_certificates(roots.into())?;
//! config.carrier(Carrier::Tcpls);
//! let client = Endpoint::client("127.0.0.1:0".parse()?)?;
//! let connection = client.connect_with(config, address, "localhost")?.await?;
//! let accepted = server.accept().await.ok_or("closed")?.await?;
//! assert_eq!(accepted.carrier(), Carrier::Tcpls);
//! # Ok(())
//! # }
//! ```

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

use ebbtide_proto::internal::tcpls::{Acceptor, Session, SessionId, SocketId};
use ebbtide_proto::{self as proto, Addresses, ConnectionHandle};
use rustc_hash::FxHashMap;
use tokio::runtime;
use tokio::task::AbortHandle;

use self::driver::Driver;
use self::wire::Wire;
use crate::carrier::Core;
use crate::shared::{ConnectionShared, EndpointShared};
use crate::{ConnectionError, PathId, PathOptions, lock};

mod accept;
mod controller;
mod dial;
mod driver;
mod handle;
mod inbox;
mod kernel;
mod program;
mod wire;

pub use ebbtide_proto::tcpls::{
    Config, Middlebox, Notice, OptionError, PathDetails, TcpInfo, TcpOption, is_tcpls_protocol,
    program_hash,
};

pub(crate) use self::accept::Arrival;
pub(crate) use self::dial::{connect, open_path};
pub use self::handle::Tcpls;
pub(crate) use self::handle::migrate;

/// A session, and what passes between its tasks and its driver.
pub(crate) struct TcpCore {
    pub(crate) session: Session,
    /// Set only while the driver sleeps.
    pub(crate) driver: Option<Waker>,
    /// Sockets that the session knows and the driver has yet to take.
    accepted: Vec<(SocketId, Wire)>,
    /// How a client binds the sockets of each path.
    routes: Vec<(PathId, PathOptions)>,
}

/// An endpoint's part in its sessions.
pub(crate) struct Sessions {
    runtime: runtime::Handle,
    pub(crate) live: FxHashMap<ConnectionHandle, Arc<ConnectionShared>>,
    joinable: HashMap<SessionId, Arc<ConnectionShared>>,
    /// Sessions whose close has yet to be written.
    pub(crate) open: usize,
    /// The server's latest settings. Sessions can be joined even after it has stopped accepting.
    acceptor: Option<Acceptor>,
    pub(crate) incoming: std::collections::VecDeque<Box<Arrival>>,
    listeners: Vec<AbortHandle>,
}

impl Sessions {
    pub(crate) fn new(runtime: runtime::Handle) -> Self {
        Self {
            runtime,
            live: FxHashMap::default(),
            joinable: HashMap::new(),
            open: 0,
            acceptor: None,
            incoming: Default::default(),
            listeners: Vec::new(),
        }
    }

    /// For an endpoint that takes no more sessions. Its listeners last while any can be joined.
    pub(crate) fn wind_down(&mut self) {
        self.incoming.clear();
        if self.joinable.is_empty() {
            self.listeners
                .drain(..)
                .for_each(|listener| listener.abort());
        }
    }
}

/// Counts a session as open for as long as it exists.
struct Open(Arc<EndpointShared>);

impl Drop for Open {
    fn drop(&mut self) {
        lock(&self.0.state).tcp.open -= 1;
        self.0.idle.notify_waiters();
    }
}

/// Gives a session a task to drive it. A client's first socket goes to the first of `remotes`
/// that answers.
fn start(
    endpoint: &Arc<EndpointShared>,
    core: TcpCore,
    remotes: Vec<SocketAddr>,
) -> Result<Arc<ConnectionShared>, ConnectionError> {
    let mut state = lock(&endpoint.state);
    if state.closed {
        return Err(ConnectionError::LocallyClosed);
    }
    let id = core.session.id();
    let handle = proto::internal::reserve_handle(&mut state.proto);
    let connection = ConnectionShared::new(handle, endpoint.clone(), Core::Tcp(core.into()));
    state.tcp.live.insert(handle, connection.clone());
    state
        .tcp
        .joinable
        .extend(id.map(|id| (id, connection.clone())));
    state.tcp.open += 1;
    let runtime = state.tcp.runtime.clone();
    // A runtime that has shut down drops the driver at once, and that takes the lock.
    drop(state);
    runtime.spawn(
        Driver::new(
            connection.clone(),
            Open(endpoint.clone()),
            remotes,
            &runtime,
        )
        .run(),
    );
    Ok(connection)
}

fn retire(connection: &ConnectionShared, id: Option<SessionId>) {
    let mut state = lock(&connection.endpoint.state);
    state.tcp.live.remove(&connection.handle);
    id.and_then(|id| state.tcp.joinable.remove(&id));
    if state.closed || state.orphaned {
        state.tcp.wind_down();
    }
}

fn addresses_of(stream: &tokio::net::TcpStream, remote: SocketAddr) -> std::io::Result<Addresses> {
    use crate::socket::canonical;
    Ok(proto::Addresses {
        local: canonical(stream.local_addr()?),
        remote: canonical(remote),
    })
}
