//! Routes PSP packets by their SPI, since their connection ID is encrypted.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::{ConnectionHandle, Endpoint, Routed};
use crate::psp::header::IV_AT;
use crate::psp::{Counters, Device, Header, MasterKeys, Reason, Spi};
use crate::quic::connection::Connection;
use crate::quic::psp::Psp;
use crate::{Addresses, ConnectionId, Datagrams, Side, TransportConfig};

/// What an endpoint has once it, or any of its connections, uses PSP.
#[derive(Debug)]
pub(super) struct Router {
    device: Arc<dyn Device>,
    /// Our sockets that take nothing but PSP.
    addresses: Vec<SocketAddr>,
    /// We pick the SPIs, so no peer can make them collide.
    spis: FxHashMap<Spi, ConnectionHandle>,
    /// The PSP sockets of servers, and how many of our connections use each.
    servers: HashMap<SocketAddr, usize>,
    registered: FxHashMap<ConnectionHandle, Registered>,
    /// The packets that reached no connection, and those of connections that have ended.
    counters: Counters,
}

#[derive(Debug, Default)]
struct Registered {
    spis: Vec<Spi>,
    server: Option<SocketAddr>,
    counters: Counters,
}

impl Endpoint {
    /// Takes all that arrives at `local` for [PSP](crate::psp). A server offers PSP only where it
    /// has such an address. A client needs none, but uses one if it has it.
    pub fn add_psp_address(&mut self, local: SocketAddr) {
        self.router().addresses.push(local);
    }

    /// All PSP packets so far: those of every connection as of its last
    /// [`maintain`](Self::maintain), and those that reached none.
    pub fn psp_counters(&self) -> Counters {
        let Some(router) = &self.psp else {
            return Counters::default();
        };
        let mut counters = router.counters;
        for registered in router.registered.values() {
            counters += registered.counters;
        }
        counters.rotations = router.device.generation();
        counters
    }

    /// Rotates the PSP master keys if that is due, and says when to call this again. Connections
    /// see to it themselves, but without this an endpoint that has none would evict no key.
    #[inline]
    pub fn advance_psp(&mut self, now: Instant) -> Option<Instant> {
        self.psp.as_ref()?.device.advance(now).ends
    }

    /// Rotates the PSP master keys now. [`maintain`](Self::maintain) each connection before the
    /// next rotation, so that it issues new keys while the old ones still work.
    pub fn rotate_psp_keys(&mut self) {
        self.psp.iter().for_each(|router| router.device.rotate());
    }

    fn router(&mut self) -> &mut Router {
        self.psp.get_or_insert_with(|| {
            let device = self.config.psp_device.clone();
            Box::new(Router {
                device: device.unwrap_or_else(|| Arc::new(MasterKeys::random())),
                addresses: Vec::new(),
                spis: FxHashMap::default(),
                servers: HashMap::new(),
                registered: FxHashMap::default(),
                counters: Counters::default(),
            })
        })
    }

    /// The state for a new connection, if it is to offer PSP.
    pub(super) fn start_psp(
        &mut self,
        config: &TransportConfig,
        side: Side,
        route: Addresses,
    ) -> Option<Box<Psp>> {
        let config = config.psp?;
        let addresses = self.psp.iter().flat_map(|router| &router.addresses);
        // `[::]` comes last, since it need not take IPv4.
        let port = addresses
            .filter(|ours| can_serve(ours, route))
            .min_by_key(|ours| (ours.ip().is_unspecified(), ours.is_ipv6()))
            .map(SocketAddr::port);
        (side == Side::Client || port.is_some())
            .then(|| Psp::new(config, self.router().device.clone(), side, port))
    }

    /// Whether `datagrams` are PSP. `id` is what the first would name if it were ordinary QUIC.
    pub(super) fn is_psp(&self, datagrams: &Datagrams<'_>, id: Option<ConnectionId>) -> bool {
        let Some(router) = &self.psp else {
            return false;
        };
        let Addresses { local, remote } = datagrams.addresses;
        let is_ours =
            |ours: &SocketAddr| ours.port() == local.port() && can_serve(ours, datagrams.addresses);
        // A server could name as its PSP port one that another connection uses for ordinary QUIC.
        let is_ordinary = || id.is_some_and(|id| self.ids.contains_key(&id));
        router.addresses.iter().any(is_ours)
            || (router.servers.contains_key(&remote)
                && (router.find(datagrams.first()).is_ok() || !is_ordinary()))
    }

    /// Takes the datagrams that share the first one's SPI, or drops that one. Nothing is ever
    /// sent in answer.
    pub(super) fn route_psp<'a>(&mut self, datagrams: &mut Datagrams<'a>) -> Option<Routed<'a>> {
        let router = self.router();
        match router.find(datagrams.first()) {
            Ok(handle) => {
                let (all, start) = (&datagrams.data, &datagrams.data[..IV_AT]);
                let alike = all
                    .chunks(datagrams.stride)
                    .take_while(|next| next.starts_with(start));
                let count = alike.count();
                Some(Routed::Connection(handle, datagrams.split_off(count)))
            }
            Err(reason) => {
                router.counters.count(reason);
                datagrams.split_off(1);
                None
            }
        }
    }

    pub(super) fn maintain_psp(
        &mut self,
        now: Instant,
        handle: ConnectionHandle,
        connection: &mut Connection,
    ) {
        let (side, mut server) = (connection.side(), connection.addresses().remote);
        let renewed = connection.maintain_psp(now);
        let (Some(router), Some(psp)) = (&mut self.psp, connection.psp_state()) else {
            return;
        };
        if renewed && self.connections.contains_key(&handle) {
            router.set_spis(handle, psp.receive.spis().collect());
        }
        let Some(registered) = router.registered.get_mut(&handle) else {
            return;
        };
        registered.counters = psp.counters;
        // The server's IP address changes if the client moves to its preferred one.
        if let Some(port) = psp.server_port.filter(|_| side == Side::Client) {
            server.set_port(port);
            router.set_server(handle, Some(server));
        }
    }
}

impl Router {
    fn find(&self, packet: &[u8]) -> Result<ConnectionHandle, Reason> {
        let handle = self.spis.get(&Header::read(packet)?.spi);
        handle.copied().ok_or(Reason::UnknownSpi)
    }

    fn set_spis(&mut self, handle: ConnectionHandle, spis: Vec<Spi>) {
        let registered = self.registered.entry(handle).or_default();
        for spi in std::mem::replace(&mut registered.spis, spis) {
            // An evicted SPI may be another connection's by now.
            if self.spis.get(&spi) == Some(&handle) {
                self.spis.remove(&spi);
            }
        }
        self.spis
            .extend(registered.spis.iter().map(|spi| (*spi, handle)));
    }

    fn set_server(&mut self, handle: ConnectionHandle, server: Option<SocketAddr>) {
        let registered = self.registered.get_mut(&handle);
        let Some(registered) = registered.filter(|known| known.server != server) else {
            return;
        };
        if let Some(old) = std::mem::replace(&mut registered.server, server)
            && let Some(users) = self.servers.remove(&old).filter(|users| *users > 1)
        {
            self.servers.insert(old, users - 1);
        }
        if let Some(server) = server {
            *self.servers.entry(server).or_default() += 1;
        }
    }

    pub(super) fn remove(&mut self, handle: ConnectionHandle) {
        self.set_spis(handle, Vec::new());
        self.set_server(handle, None);
        self.counters += self.registered.remove(&handle).unwrap_or_default().counters;
    }
}

/// Whether a socket bound to `ours` can talk between the hosts of `route`. `[::]` may be dual-stack.
fn can_serve(ours: &SocketAddr, route: Addresses) -> bool {
    let is_wildcard = ours.ip().is_unspecified();
    ours.ip() == route.local.ip() || (is_wildcard && (ours.is_ipv6() || route.remote.is_ipv4()))
}
