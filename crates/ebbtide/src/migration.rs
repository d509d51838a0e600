//! Moves one connection to a socket of its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

use ebbtide_proto as proto;

use crate::shared::{ConnectionShared, ConnectionState, Topic};
use crate::socket::{Port, UdpSocket};
use crate::{MigrateError, PathOptions, lock, now, tcpls};

/// How things stood when a move began.
struct Start {
    local: SocketAddr,
    failures: u32,
}

pub(crate) async fn migrate(
    connection: &Arc<ConnectionShared>,
    socket: std::net::UdpSocket,
) -> Result<(), MigrateError> {
    if connection.lock().proto.is_tcp() {
        let local = socket
            .local_addr()
            .map_err(|error| MigrateError::Socket(error.into()))?;
        let anywhere = PathOptions::new();
        let to = if local.ip().is_unspecified() {
            anywhere
        } else {
            anywhere.local(local)
        };
        return tcpls::migrate(connection, &to).await.map(drop);
    }
    let port = UdpSocket::new(socket)
        .and_then(|socket| Port::new(socket, Some(connection.handle)))
        .map_err(|error| MigrateError::Socket(error.into()))?;
    let port = Arc::new(port);
    let start = loop {
        let event = connection.next_event(Topic::Lifecycle);
        let mut wakers = Vec::new();
        let started = try_start(connection, &port, &mut wakers);
        wakers.into_iter().for_each(Waker::wake);
        match started? {
            Some(start) => break start,
            None => event.await,
        }
    };
    connection.update_supplied(|_| ());

    let arrived = |state: &mut ConnectionState| {
        let local = state.proto.addresses().local;
        // A rebind calls the move off without counting as its failure.
        (local != start.local || state.migration_failures != start.failures)
            .then_some(local == port.local())
    };
    if connection.wait_for(Topic::Lifecycle, arrived).await? {
        return Ok(());
    }
    // A path that is still being validated there takes the socket with it when it closes.
    let paths = connection.lock().proto.paths();
    if !paths.iter().any(|path| port.is_at(path.local)) {
        lock(&connection.endpoint.state).edit_ports(|other| !std::ptr::eq(other, &*port), None);
        connection.endpoint.wake_driver(None);
    }
    Err(MigrateError::Unreachable)
}

/// `None` if it is too early. The socket joins the endpoint in the same step as the move begins, so
/// that no outcome leaves it behind, and none takes a socket from another move.
fn try_start(
    connection: &ConnectionShared,
    port: &Arc<Port>,
    wakers: &mut Vec<Waker>,
) -> Result<Option<Start>, MigrateError> {
    let mut endpoint = lock(&connection.endpoint.state);
    let mut state = connection.lock();
    state.check_open()?;
    // An earlier move's failure must not be taken for this one's.
    connection.dispatch_events(&mut state, wakers);
    let current = state.proto.addresses();
    port.reach(current.remote)
        .ok_or(MigrateError::Unreachable)?;
    match state.proto.quic().migrate(now(), port.local()) {
        Ok(()) => {}
        Err(proto::MigrateError::NotReady) => return Ok(None),
        Err(_) => return Err(MigrateError::NotAllowed),
    }
    // The sockets of earlier moves close, but for those in use.
    let paths = state.proto.paths();
    let in_use = |other: &Port| paths.iter().any(|path| other.is_at(path.local));
    endpoint.edit_ports(
        |other| other.owner != Some(connection.handle) || in_use(other),
        Some(port.clone()),
    );
    (state.owns_sockets, state.moving_to) = (true, Some(port.local()));
    Ok(Some(Start {
        local: current.local,
        failures: state.migration_failures,
    }))
}
