//! Several paths for one connection: Multipath QUIC's (RFC 10069), or TCPLS's TCP connections.

use std::net::SocketAddr;
use std::sync::Arc;

use ebbtide_proto::Addresses;

use crate::shared::{ConnectionShared, ConnectionState, Topic};
use crate::{
    Connection, ConnectionError, PathError, PathHealth, PathId, PathStats, PathStatus, lock, now,
};

mod events;
mod keeper;
mod options;
mod sockets;

pub(crate) use self::events::Listeners;
pub use self::events::{PathEvent, PathEvents};
pub use self::options::PathOptions;
pub(crate) use self::sockets::{Source, release_unused};

/// # Paths
impl Connection {
    /// Whether both ends speak multipath. It is final once the handshake has completed.
    pub fn is_multipath(&self) -> bool {
        self.shared().lock().proto.is_multipath()
    }

    /// Opens one more path from a client, and waits until the server has answered on it. Both ends
    /// then send on it as their schedulers see fit. If it falls silent they do without it, and use
    /// it again once it answers.
    ///
    /// If this is cancelled, a path that has begun to open still does.
    pub async fn open_path(&self, options: &PathOptions) -> Result<PathId, PathError> {
        let connection = self.shared();
        established(connection).await?;
        let remote = options.remotes(&known_remotes(connection))[0];
        let id = start(connection, options, remote)?;
        let answered = |state: &mut ConnectionState| {
            state.check_open().ok()?;
            match state.proto.paths().iter().find(|path| path.id == id) {
                Some(path) => (path.health != PathHealth::Validating).then_some(Ok(id)),
                None => Some(Err(PathError::Unreachable)),
            }
        };
        connection.wait_for(Topic::Lifecycle, answered).await?
    }

    /// Keeps a path like `options` open for as long as the future is polled. It waits for an
    /// interface that is down, replaces the path when the interface's address changes, and tries
    /// the server's addresses in turn while none answers.
    ///
    /// `current` is a path that already fits, such as [`PathId::INITIAL`] after
    /// [`Endpoint::connect_from`](crate::Endpoint::connect_from). If the peer lacks multipath, that
    /// path follows its interface by migration, and no other can be kept.
    ///
    /// The future ends only when trying again is of no use, and says why. It does not keep the
    /// connection open, and dropping it leaves the path as it is.
    pub fn keep_path(
        &self,
        options: PathOptions,
        current: Option<PathId>,
    ) -> impl Future<Output = PathError> + Send + use<> {
        let keeping = keeper::keep(self.shared().clone(), options, current);
        async {
            let Err(error) = keeping.await;
            error
        }
    }

    /// Closes a path at once. What it had in flight is sent again on the others. A TCP connection
    /// takes no more data, and delivers what it has first.
    pub fn close_path(&self, id: PathId) -> Result<(), PathError> {
        self.change_paths(|state| state.proto.close_path(now(), id))
    }

    /// Makes a path a backup, or an ordinary one again, and asks the peer to treat it likewise.
    pub fn set_path_status(&self, id: PathId, status: PathStatus) -> Result<(), PathError> {
        self.change_paths(|state| state.proto.set_path_status(id, status))
    }

    /// A snapshot of each open path, oldest first.
    pub fn paths(&self) -> Vec<PathStats> {
        self.shared().lock().proto.paths()
    }

    /// Starts to listen for changes among the paths.
    pub fn path_events(&self) -> PathEvents {
        self.shared().lock().path_listeners.subscribe()
    }

    /// Tells an Ebbtide client where else this server listens, in place of what it was told before.
    /// The endpoint needs [a socket](crate::Endpoint::add_socket) that takes what is sent there.
    pub fn announce_addresses(&self, addresses: &[SocketAddr]) -> Result<(), PathError> {
        self.change_paths(|state| state.proto.announce_addresses(addresses))
    }

    /// Where else the server says that it listens. No path goes there until you open one.
    pub fn announced_addresses(&self) -> Vec<SocketAddr> {
        self.shared().lock().proto.announced_addresses().to_vec()
    }

    pub(crate) fn change_paths(
        &self,
        change: impl FnOnce(&mut ConnectionState) -> Result<(), ebbtide_proto::PathError>,
    ) -> Result<(), PathError> {
        self.shared().update(|state| {
            state.check_open()?;
            change(state).map_err(PathError::from_core)
        })
    }
}

async fn established(connection: &Arc<ConnectionShared>) -> Result<(), ConnectionError> {
    let done = |state: &mut ConnectionState| (!state.proto.is_handshaking()).then_some(());
    connection.wait_for(Topic::Lifecycle, done).await
}

/// The server's address in use, and those that it has announced.
pub(crate) fn known_remotes(connection: &ConnectionShared) -> Vec<SocketAddr> {
    let state = connection.lock();
    let in_use = [state.proto.addresses().remote];
    [&in_use, state.proto.announced_addresses()].concat()
}

/// Begins to open a path. Its socket joins the endpoint in the same step, so that the driver never
/// sees one without the other.
fn start(
    connection: &Arc<ConnectionShared>,
    options: &PathOptions,
    remote: SocketAddr,
) -> Result<PathId, PathError> {
    if connection.lock().proto.is_tcp() {
        return crate::tcpls::open_path(connection, options, remote);
    }
    let mut endpoint = lock(&connection.endpoint.state);
    let source = Source::find(&endpoint, options, remote)
        .map_err(|error| PathError::Socket(error.into()))?;
    let addresses = Addresses {
        local: source.address(),
        remote,
    };
    let mut state = connection.lock();
    state.check_open()?;
    let opened = state
        .proto
        .quic()
        .open_path(now(), addresses, options.status);
    drop(state);
    let id = opened.map_err(PathError::from_core)?;
    source.install(&mut endpoint, connection);
    drop(endpoint);
    connection.update_supplied(|_| ());
    Ok(id)
}
