//! PSP tunnel mode: IP packets in PSP in UDP, beside the QUIC connection that keys them.
//!
//! Each end issues the keys for what it receives, and sends them in capsules. The client's dummy
//! packets show the server where it is, and the server's echoes show that the way is open.

mod setup;
mod station;

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::{Buf, Bytes};
use ebbtide::psp::{Association, Device, Header, NextHeader, ReplayWindow, Sender, Spi, Version};
use ebbtide::{Cipher, Connection, Side};
use ebbtide_h3::Capsule;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

pub(super) use self::setup::{Plan, listen};
pub(super) use self::station::Station;
use crate::client::Origin;
use crate::error::{Error, Kind, Result};
use crate::tunnel::{Dropped, lock};
use crate::{console, limits};

/// The sender's PSP port, and an association for packets to it.
const KEY: u64 = 0xebb7_1df8;
/// Empty. The sender's association is half worn.
const KEY_WANTED: u64 = 0xebb7_1df9;

/// One tunnel's associations in both directions.
pub(super) struct Link {
    station: Arc<Station>,
    connection: Connection,
    side: Side,
    version: Version,
    arrivals: mpsc::Sender<Vec<Bytes>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sender: Option<Sender>,
    route: Option<Route>,
    /// The newest last. The one before it still takes what was on its way.
    issued: VecDeque<Issued>,
    /// The peer's latest. A second sender under one key would repeat its IVs.
    adopted: VecDeque<Spi>,
    key_wanted: bool,
    heard: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Route {
    remote: SocketAddr,
    local: Option<IpAddr>,
}

struct Issued {
    spi: Spi,
    generation: u64,
    window: ReplayWindow,
    highest_iv: Option<u64>,
}

impl Link {
    pub(super) fn new(
        station: Arc<Station>,
        connection: Connection,
        arrivals: mpsc::Sender<Vec<Bytes>>,
    ) -> Arc<Self> {
        let version = match connection.handshake_info().map(|info| info.cipher) {
            Some(Cipher::Aes128) => Version::Aes128Gcm,
            _ => Version::Aes256Gcm,
        };
        Arc::new(Self {
            side: connection.side(),
            station,
            connection,
            version,
            arrivals,
            state: Mutex::default(),
        })
    }

    pub(super) fn is_about(capsule: &Capsule) -> bool {
        matches!(capsule.kind, KEY | KEY_WANTED)
    }

    /// Whether the peer has agreed to PSP.
    pub(super) fn is_keyed(&self) -> bool {
        lock(&self.state).sender.is_some()
    }

    /// Whether a client's dummy packets have stopped coming back.
    pub(super) fn has_failed(&self) -> bool {
        let heard = lock(&self.state)
            .heard
            .filter(|_| self.side == Side::Client);
        heard.is_some_and(|at| at.elapsed() > limits::CLIENT_IDLE_TIMEOUT)
    }

    /// Waits until a packet has been to the server and back.
    pub(super) async fn confirm(&self, server: &Origin) -> Result<()> {
        let answered = async {
            while lock(&self.state).heard.is_none() {
                self.knock();
                sleep(limits::MIN_BACKOFF).await;
            }
        };
        let route = lock(&self.state).route;
        let cause = match route.map(|route| route.remote) {
            None => "it does not offer it; start the server with --psp".into(),
            Some(remote) => match timeout(limits::CONNECT_TIMEOUT, answered).await {
                Ok(()) => {
                    console::note(format_args!("packets travel in PSP, to {remote}"));
                    return Ok(());
                }
                Err(_) => format!(
                    "no answer from {remote}; open that UDP port, or pick another with --psp-port"
                ),
            },
        };
        let message = format!("cannot use PSP with {server}: {cause}, or use --transport auto");
        Err(Error::new(Kind::Connect, message))
    }

    /// A capsule with a new key for the peer.
    pub(super) fn issue(self: &Arc<Self>) -> Capsule {
        let (keys, mut state) = (&self.station.keys, lock(&self.state));
        let association = keys.issue(self.version);
        if state.issued.len() == 2
            && let Some(oldest) = state.issued.pop_front()
        {
            self.station.forget(oldest.spi);
        }
        self.station.direct(association.spi(), self);
        state.key_wanted = false;
        state.issued.push_back(Issued {
            spi: association.spi(),
            generation: keys.generation(),
            window: ReplayWindow::default(),
            highest_iv: None,
        });
        let port = self.station.address.port().to_be_bytes();
        Capsule::new(KEY, [&port[..], &association.to_bytes()].concat().into())
    }

    /// Returns any answer.
    pub(super) fn on_capsule(self: &Arc<Self>, capsule: &Capsule) -> Option<Capsule> {
        let mut state = lock(&self.state);
        if capsule.kind == KEY_WANTED {
            state.key_wanted = true;
            return None;
        }
        let mut value = &capsule.value[..];
        let (port, association) = (value.try_get_u16(), Association::from_bytes(value));
        // A version that only authenticates would show the packets to everyone.
        let is_sound =
            |key: &Association| key.version().encrypts() && !state.adopted.contains(&key.spi());
        let (Ok(port), Some(association)) = (port, association.filter(is_sound)) else {
            self.station.status.count(Dropped::MalformedCapsule, 1);
            return None;
        };
        state.adopted.truncate(limits::PSP_PAST_KEYS - 1);
        state.adopted.push_front(association.spi());
        state.sender = Some(Sender::new(&*self.station.keys, association));
        if self.side == Side::Client {
            let mut remote = self.connection.remote_address();
            remote.set_port(port);
            state.route = Some(Route {
                remote,
                local: self.connection.local_ip(),
            });
        }
        let is_first = state.issued.is_empty();
        drop(state);
        is_first.then(|| self.issue())
    }

    /// Renews keys and keeps the way open. Call it every second, which also bounds how fast a peer
    /// can use up the SPIs of the master key.
    pub(super) fn tend(self: &Arc<Self>, now: Instant) -> Vec<Capsule> {
        let generation = self.station.keys.advance(now).generation;
        if self.side == Side::Client {
            self.knock();
        }
        let state = lock(&self.state);
        let is_due = state.issued.back().is_some_and(|newest| {
            newest.generation != generation || (state.key_wanted && newest.highest_iv.is_some())
        });
        let is_worn = state
            .sender
            .as_ref()
            .is_some_and(|sender| sender.is_worn(now));
        drop(state);
        let wanted = is_worn.then(|| Capsule::new(KEY_WANTED, Bytes::new()));
        wanted
            .into_iter()
            .chain(is_due.then(|| self.issue()))
            .collect()
    }

    /// Sends a dummy packet, from wherever the connection now is.
    fn knock(&self) {
        if let Some(route) = lock(&self.state)
            .route
            .as_mut()
            .filter(|_| self.side == Side::Client)
        {
            route.local = self.connection.local_ip();
        }
        self.send(&[&[]]);
    }

    /// Sends IP packets, and a dummy for an empty one.
    pub(super) fn send(&self, packets: &[&[u8]]) {
        let mut state = lock(&self.state);
        match (state.route, &mut state.sender) {
            (Some(route), Some(sender)) => self.station.send(sender, route, packets),
            _ => self
                .station
                .status
                .count(Dropped::Undeliverable, packets.len()),
        }
    }

    /// Whether an authentic packet is new, and holds an IP packet.
    fn admit(&self, header: &Header, from: Route, now: Instant) -> bool {
        let mut state = lock(&self.state);
        let is_newest_key = state
            .issued
            .back()
            .is_some_and(|issued| issued.spi == header.spi);
        let issued = state
            .issued
            .iter_mut()
            .find(|issued| issued.spi == header.spi);
        let Some(issued) = issued.filter(|_| header.version == self.version) else {
            self.station.status.count(Dropped::MalformedPacket, 1);
            return false;
        };
        if !issued.window.accept(header.iv) {
            self.station.status.count(Dropped::Replayed, 1);
            return false;
        }
        let is_latest = is_newest_key && issued.highest_iv < Some(header.iv);
        issued.highest_iv = issued.highest_iv.max(Some(header.iv));
        state.heard = Some(now);
        // Outer addresses are not authenticated, so packets follow only where QUIC has gone.
        if self.side == Side::Server
            && is_latest
            && state
                .route
                .is_none_or(|route| (route.remote, route.local) != (from.remote, from.local))
            && from.remote.ip().to_canonical() == self.connection.remote_address().ip()
        {
            state.route = Some(from);
        }
        drop(state);
        let is_dummy = header.next_header == NextHeader::NONE;
        if is_dummy && self.side == Side::Server {
            self.knock();
        }
        !is_dummy
    }

    pub(super) fn deliver(&self, packets: Vec<Bytes>) {
        let count = packets.len();
        if self.arrivals.try_send(packets).is_err() {
            self.station.status.count(Dropped::Queued, count);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        for issued in &lock(&self.state).issued {
            self.station.forget(issued.spi);
        }
    }
}
