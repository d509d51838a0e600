//! Where a path should run.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};

use crate::PathStatus;
use crate::socket::canonical;

/// Where a path should run. What is not set is left to the endpoint and the routing table.
///
/// ```
/// let tether = ebbtide::PathOptions::new().interface("usb0").backup();
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct PathOptions {
    pub(crate) local: Option<SocketAddr>,
    pub(crate) interface: Option<String>,
    pub(crate) remote: Option<SocketAddr>,
    preferred: Vec<SocketAddr>,
    pub(crate) status: PathStatus,
}

impl PathOptions {
    /// A path from the endpoint's own socket to the server.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends from this address; port 0 picks one. If the endpoint has no socket there, the path
    /// gets one of its own, which closes with it.
    ///
    /// A source address alone does not choose the way out. Unless the host has policy routing,
    /// name the [`interface`](Self::interface).
    pub fn local(mut self, address: SocketAddr) -> Self {
        self.local = Some(canonical(address));
        self
    }

    /// Leaves by this network interface, even if the routing table prefers another. It needs Linux,
    /// and before 5.7 `CAP_NET_RAW`.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interface = Some(name.into());
        self
    }

    /// Goes to this address of the server and to no other.
    ///
    /// Without it, the candidates are the address in use and those that the server has announced.
    /// The first to which the routing table leads from this path's address is chosen, or else the
    /// first of the right IP family.
    pub fn remote(mut self, address: SocketAddr) -> Self {
        self.remote = Some(canonical(address));
        self
    }

    /// Adds a candidate for the [`remote`](Self::remote) address, ahead of those that the
    /// connection knows.
    pub fn prefer_remote(mut self, address: SocketAddr) -> Self {
        self.preferred.push(canonical(address));
        self
    }

    /// Has both ends use the path only while no other works.
    pub fn backup(mut self) -> Self {
        self.status = PathStatus::Backup;
        self
    }

    /// The address from which this path would reach `remote` right now, or why it cannot. This
    /// asks the operating system, and sends nothing.
    pub fn source_for(&self, remote: SocketAddr) -> io::Result<IpAddr> {
        Ok(self.source(canonical(remote))?.ip())
    }

    /// The addresses to try, best first, given those that the connection knows.
    pub(crate) fn remotes(&self, known: &[SocketAddr]) -> Vec<SocketAddr> {
        if let Some(remote) = self.remote {
            return vec![remote];
        }
        let mut remotes = Vec::new();
        for remote in self.preferred.iter().chain(known) {
            if !remotes.contains(remote) {
                remotes.push(*remote);
            }
        }
        // Bound to an interface, Linux takes any IPv4 address without a route for a neighbour, so
        // having a source address proves little.
        remotes.sort_by_cached_key(|remote| match self.source_for(*remote) {
            Ok(ip) if Self::new().source_for(*remote).is_ok_and(|own| own == ip) => 0,
            Ok(_) => 1,
            Err(_) => 2,
        });
        remotes
    }

    /// A socket for the path to `remote`, bound to the address that it has now.
    pub(crate) fn bind(&self, kind: Type, remote: SocketAddr) -> io::Result<Socket> {
        let mut address = self.source(remote)?;
        address.set_port(self.local.map_or(0, |local| local.port()));
        self.bind_at(kind, address)
    }

    /// Connecting a UDP socket makes the kernel choose the source address.
    fn source(&self, remote: SocketAddr) -> io::Result<SocketAddr> {
        let mut address = self.local.unwrap_or(match remote {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        });
        if address.is_ipv4() != remote.is_ipv4() {
            return Err(invalid("the addresses are of different IP families"));
        }
        address.set_port(0);
        let probe = UdpSocket::from(self.bind_at(Type::DGRAM, address)?);
        probe.connect(remote)?;
        let source = probe.local_addr()?;
        match source.ip().is_unspecified() {
            true => Err(io::ErrorKind::AddrNotAvailable.into()),
            false => Ok(source),
        }
    }

    fn bind_at(&self, kind: Type, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if let Some(interface) = &self.interface {
            bind_to_interface(&socket, interface)?;
        }
        socket.bind(&address.into())?;
        Ok(socket)
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn bind_to_interface(socket: &Socket, name: &str) -> io::Result<()> {
    // The kernel would cut a name short, and take an empty one for "any interface".
    if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains('\0') {
        return Err(invalid("no interface can have that name"));
    }
    socket.bind_device(Some(name.as_bytes()))
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn bind_to_interface(_: &Socket, _: &str) -> io::Result<()> {
    let message = "binding to an interface needs Linux";
    Err(io::Error::new(io::ErrorKind::Unsupported, message))
}

fn invalid(message: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
