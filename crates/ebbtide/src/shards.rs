//! One server on several cores: an endpoint for each, on sockets that share a port.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::{Arc, OnceLock, Weak};
use std::time::SystemTime;
use std::{fmt, io};

use ebbtide_proto::{self as proto, Stray};
use socket2::{Domain, SockRef, Type};

use crate::shared::EndpointShared;
use crate::{Endpoint, EndpointConfig, ServerConfig, lock, now, socket};

/// Strays that may wait for one shard: what its socket would hold. More are dropped, as there.
const STRAY_BYTES: usize = 4 << 20;
/// The queue of each further TCP listener.
const TCP_BACKLOG: i32 = 1024;

/// A server that is split over cores. Iterate over it, and [start](Shard::start) each shard on a
/// runtime of its own.
///
/// Each shard has its own socket on the same port (`SO_REUSEPORT`), and Linux spreads clients over
/// them by address. A connection stays with its first shard: what arrives elsewhere, after it has
/// moved or added a path, is handed over. Keys, caps and [figures](Endpoint::stats) are shared.
/// Every other call, such as [`Endpoint::set_server_config`] or [`Endpoint::close`], concerns one
/// shard, so make it on each.
///
/// ```no_run
/// use ebbtide::{EndpointConfig, ServerConfig, Shards};
///
/// # fn example(server: ServerConfig) -> std::io::Result<()> {
/// let socket = std::net::UdpSocket::bind("127.0.0.1:4433")?;
/// for shard in Shards::new(EndpointConfig::default(), server, socket, 4)? {
///     let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
///     std::thread::spawn(move || {
///         runtime.block_on(async {
///             let endpoint = shard.start()?;
///             while let Some(incoming) = endpoint.accept().await {
///                 tokio::spawn(async { incoming.await /* and serve it */ });
///             }
///             std::io::Result::Ok(())
///         })
///     });
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Shards(Vec<Shard>);

/// One of a server's [`Shards`], which has yet to start.
pub struct Shard {
    proto: Box<proto::Endpoint>,
    index: usize,
    siblings: Siblings,
    socket: UdpSocket,
    more_sockets: Vec<UdpSocket>,
    listeners: Vec<TcpListener>,
}

impl Shards {
    /// Splits a server into `count` shards, from 1 to 256, on the address that `socket` is bound to.
    /// More than one needs a Unix system.
    ///
    /// Bind it as usual: the port is shared only from here on, so one that is in use is noticed.
    pub fn new(
        config: EndpointConfig,
        server: ServerConfig,
        socket: UdpSocket,
        count: usize,
    ) -> io::Result<Self> {
        let cores = proto::Endpoint::shards(config, server, count, now(), SystemTime::now());
        let cores = cores.ok_or_else(|| {
            let cause = "a server has from 1 to 256 shards";
            io::Error::new(io::ErrorKind::InvalidInput, cause)
        })?;
        let siblings = Siblings((0..count).map(|_| OnceLock::new()).collect());
        let parts = cores.into_iter().zip(share_port(socket, count)?);
        let shard = |(index, (proto, socket))| Shard {
            proto: Box::new(proto),
            index,
            siblings: siblings.clone(),
            socket,
            more_sockets: Vec::new(),
            listeners: Vec::new(),
        };
        Ok(Self(parts.enumerate().map(shard).collect()))
    }

    /// Has every shard send and receive on one more address.
    pub fn add_socket(&mut self, socket: UdpSocket) -> io::Result<()> {
        let sockets = share_port(socket, self.0.len())?;
        for (shard, socket) in self.0.iter_mut().zip(sockets) {
            shard.more_sockets.push(socket);
        }
        Ok(())
    }

    /// Has every shard [accept TCPLS](Endpoint::listen_tcp) on this address. A join finds its
    /// session whichever shard takes it, and needs that shard's runtime for as long as it lasts.
    pub fn listen_tcp(&mut self, listener: TcpListener) -> io::Result<()> {
        let listeners = share_port(listener, self.0.len())?;
        for (shard, listener) in self.0.iter_mut().zip(listeners) {
            shard.listeners.push(listener);
        }
        Ok(())
    }
}

impl IntoIterator for Shards {
    type Item = Shard;
    type IntoIter = std::vec::IntoIter<Shard>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Shard {
    /// Starts the endpoint on the current tokio runtime. Until then, its clients wait.
    pub fn start(self) -> io::Result<Endpoint> {
        let socket = socket::UdpSocket::new(self.socket)?;
        let endpoint = Endpoint::drive(*self.proto, self.siblings.clone(), socket)?;
        self.siblings.0[self.index].get_or_init(|| Arc::downgrade(endpoint.shared()));
        for socket in self.more_sockets {
            endpoint.add_socket(socket)?;
        }
        for listener in self.listeners {
            endpoint.listen_tcp(listener)?;
        }
        Ok(endpoint)
    }

    /// Takes this shard's TCP listeners, to accept from them yourself and pass what is TCPLS to
    /// [`Endpoint::serve_tcp`].
    pub fn take_listeners(&mut self) -> Vec<TcpListener> {
        std::mem::take(&mut self.listeners)
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shard")
            .field("index", &self.index)
            .field("local_addr", &self.socket.local_addr().ok())
            .finish_non_exhaustive()
    }
}

/// `first`, and as many more sockets on its address as make `count`.
fn share_port<S>(first: S, count: usize) -> io::Result<Vec<S>>
where
    S: From<socket2::Socket> + Into<socket2::Socket>,
{
    let first: socket2::Socket = first.into();
    let (address, kind) = (first.local_addr()?, first.r#type()?);
    let ip: SocketAddr = address.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
    let mut all = Vec::new();
    for _ in 1..count {
        let other = socket2::Socket::new(Domain::for_address(ip), kind, None)?;
        reuse_port(&(&first).into())?;
        reuse_port(&(&other).into())?;
        if ip.is_ipv6() {
            other.set_only_v6(first.only_v6()?)?;
        }
        other.set_reuse_address(first.reuse_address()?)?;
        other.bind(&address)?;
        if kind == Type::STREAM {
            other.listen(TCP_BACKLOG)?;
        }
        all.push(other.into());
    }
    all.insert(0, first.into());
    Ok(all)
}

#[cfg(all(unix, not(any(target_os = "solaris", target_os = "illumos"))))]
fn reuse_port(socket: &SockRef<'_>) -> io::Result<()> {
    socket.set_reuse_port(true)
}

#[cfg(not(all(unix, not(any(target_os = "solaris", target_os = "illumos")))))]
fn reuse_port(_: &SockRef<'_>) -> io::Result<()> {
    let cause = "sockets cannot share a port on this system";
    Err(io::Error::new(io::ErrorKind::Unsupported, cause))
}

/// The shards of an endpoint's server, itself included; none if it is no shard.
#[derive(Clone, Default)]
pub(crate) struct Siblings(Arc<[OnceLock<Weak<EndpointShared>>]>);

impl Siblings {
    /// `endpoint`, and then the other shards that are running.
    pub(crate) fn around(
        endpoint: &Arc<EndpointShared>,
    ) -> impl Iterator<Item = Arc<EndpointShared>> {
        let running = (endpoint.siblings.0.iter()).filter_map(|slot| slot.get()?.upgrade());
        let others = running.filter(|other| !Arc::ptr_eq(other, endpoint));
        std::iter::once(endpoint.clone()).chain(others)
    }

    #[cold]
    pub(crate) fn hand_over(&self, stray: Stray) {
        if let Some(owner) = self.0[stray.shard()].get().and_then(Weak::upgrade) {
            lock(&owner.agenda).strays.push(stray);
            owner.wake_driver(None);
        }
    }
}

/// What other shards have handed to one.
#[derive(Default)]
pub(crate) struct Strays {
    queue: VecDeque<Stray>,
    bytes: usize,
}

impl Strays {
    fn push(&mut self, stray: Stray) {
        if self.bytes + stray.size() <= STRAY_BYTES {
            self.bytes += stray.size();
            self.queue.push_back(stray);
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Stray> {
        let stray = self.queue.pop_front()?;
        self.bytes -= stray.size();
        Some(stray)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use ebbtide_proto::{Addresses, Datagrams, Ecn, Routed};

    use super::*;

    fn server() -> ServerConfig {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        ServerConfig::with_single_cert(vec![made.cert.into()], made.signing_key.into()).unwrap()
    }

    #[test]
    fn strays_for_a_shard_that_does_not_run_are_bounded() {
        let config = EndpointConfig::default();
        let cores = proto::Endpoint::shards(config, server(), 2, now(), SystemTime::now());
        let (mut shard, mut strays) = (cores.unwrap().remove(0), Strays::default());
        let (local, remote) = (([127, 0, 0, 1], 1).into(), ([127, 0, 0, 1], 2).into());
        for last in (0..=255).cycle().take(1024) {
            let mut data = vec![0x40; 60_000];
            data[8] = last;
            let addresses = Addresses { local, remote };
            let mut datagrams = Datagrams::new(addresses, Ecn::NotEct, &mut data, 60_000);
            if let Some(Routed::Stray(stray)) = shard.route(now(), &mut datagrams) {
                strays.push(stray);
            }
        }
        assert_eq!(shard.stats().strays, 512);
        let kept = std::iter::from_fn(|| strays.pop()).count();
        assert_eq!((kept, strays.bytes), (STRAY_BYTES / 60_100, 0));
    }
}
