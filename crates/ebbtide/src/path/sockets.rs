//! The sockets that a connection owns for its paths.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ebbtide_proto::ConnectionHandle;
use socket2::Type;

use super::PathOptions;
use crate::lock;
use crate::shared::{ConnectionShared, EndpointState};
use crate::socket::{Port, UdpSocket};

/// How long a socket outlives its path. The peer sends there until it hears of the closure, and
/// what arrives meanwhile need not be sent again.
const LINGER: Duration = Duration::from_secs(1);

/// Where a new path starts.
pub(crate) enum Source {
    /// One of the endpoint's sockets, at this address.
    Shared(SocketAddr),
    Own(Port),
}

impl Source {
    pub(crate) fn find(
        endpoint: &EndpointState,
        options: &PathOptions,
        remote: SocketAddr,
    ) -> io::Result<Self> {
        if let Some(local) = shared_address(endpoint, options, remote) {
            return Ok(Self::Shared(local));
        }
        let socket = UdpSocket::new(options.bind(Type::DGRAM, remote)?.into())?;
        Ok(Self::Own(Port::new(socket, None)?))
    }

    pub(crate) fn address(&self) -> SocketAddr {
        match self {
            Self::Shared(address) => *address,
            Self::Own(port) => port.local(),
        }
    }

    /// Has the endpoint read the socket, until its path or its connection ends.
    pub(crate) fn install(self, endpoint: &mut EndpointState, owner: &ConnectionShared) {
        if let Self::Own(mut port) = self {
            port.owner = Some(owner.handle);
            endpoint.edit_ports(|_| true, Some(port.into()));
            owner.lock().owns_sockets = true;
        }
    }
}

/// The address on one of the endpoint's own sockets that suits the path, if any does.
pub(super) fn shared_address(
    endpoint: &EndpointState,
    options: &PathOptions,
    remote: SocketAddr,
) -> Option<SocketAddr> {
    match (options.local, &options.interface) {
        (_, Some(_)) => None,
        (None, None) => endpoint.address_towards(remote),
        (Some(local), None) => {
            let mut shared = endpoint.ports.iter().filter(|port| port.owner.is_none());
            shared.any(|port| port.is_at(local)).then_some(local)
        }
    }
}

/// After a path has closed: closes, a little later, the connection's sockets that have no path.
pub(crate) fn release_unused(connection: &ConnectionShared) {
    // With no runtime left, the sockets close with the endpoint.
    let Ok(runtime) = tokio::runtime::Handle::try_current() else {
        return;
    };
    let (endpoint, handle) = (connection.endpoint.clone(), connection.handle);
    runtime.spawn(async move {
        let before = unused(&lock(&endpoint.state), handle);
        tokio::time::sleep(LINGER).await;
        let mut state = lock(&endpoint.state);
        let mut closing = unused(&state, handle);
        closing.retain(|address| before.contains(address));
        let is_closing =
            |port: &Port| port.owner == Some(handle) && closing.contains(&port.address);
        state.edit_ports(|port| !is_closing(port), None);
        drop(state);
        endpoint.wake_driver(None);
    });
}

/// The addresses of a connection's own sockets that have neither a path nor a move under way.
fn unused(endpoint: &EndpointState, owner: ConnectionHandle) -> Vec<SocketAddr> {
    let Some(connection) = endpoint.connections.get(&owner) else {
        return Vec::new();
    };
    let state = connection.lock();
    let paths = state.proto.paths();
    let used = || paths.iter().map(|path| path.local).chain(state.moving_to);
    let owned = endpoint
        .ports
        .iter()
        .filter(|port| port.owner == Some(owner));
    owned
        .filter(|port| !used().any(|address| port.is_at(address)))
        .map(|port| port.address)
        .collect()
}
