//! The virtual clock, and the two hosts that it drives.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_proto::{
    Addresses, ClientConfig, Connection, ConnectionHandle, EndpointConfig, ServerConfig, Side,
    TransportConfig,
};

use crate::{Conditions, Host, Identity, Link};

/// The client's first address. Either host receives whatever its link brings, to any address.
pub const CLIENT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), 50_000);
/// The server's first address.
pub const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), 443);

/// How much virtual time [`Sim::run_until`] allows.
const PATIENCE: Duration = Duration::from_secs(1200);
/// Steps at one instant that can only mean a timer that never clears.
const MAX_STEPS_AT_ONCE: u32 = 10_000;

/// The two ends of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pair {
    /// The client's end.
    pub client: ConnectionHandle,
    /// The server's end.
    pub server: ConnectionHandle,
}

/// A client host and a server host, and the network between them.
#[derive(Debug)]
pub struct Sim {
    /// The virtual time.
    pub now: Instant,
    /// The client host.
    pub client: Host,
    /// The server host.
    pub server: Host,
    /// From client to server.
    pub up: Link,
    /// From server to client.
    pub down: Link,
    /// The settings for new connections. Their clones share session tickets.
    pub client_config: ClientConfig,
    /// The server's settings, as they are when a connection starts.
    pub server_config: ServerConfig,
    seed: u64,
    steps_at_once: u32,
}

impl Sim {
    /// Default settings, and the same conditions in both directions.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        let (now, mut rng) = (Instant::now(), fastrand::Rng::with_seed(seed));
        let mut host = || {
            Host::new(
                EndpointConfig::default().seed(rng.u64(..)).clone(),
                None,
                now,
            )
        };
        Self {
            now,
            client: host(),
            server: host(),
            up: Link::new(conditions, now, rng.fork()),
            down: Link::new(conditions, now, rng.fork()),
            client_config: Identity::shared().client(),
            server_config: Identity::shared().server(),
            seed,
            steps_at_once: 0,
        }
    }

    /// Gives both ends of later connections the default transport settings, as `change` alters them.
    pub fn transport(&mut self, change: impl FnOnce(&mut TransportConfig) -> &mut TransportConfig) {
        let config = Arc::new(change(&mut TransportConfig::default()).clone());
        self.client_config.transport_config(config.clone());
        self.server_config.transport_config(config);
    }

    /// Starts a connection. Nothing is sent before the next step.
    pub fn start(&mut self) -> ConnectionHandle {
        self.server
            .endpoint
            .set_server_config(Some(self.server_config.clone()));
        let addresses = Addresses {
            local: CLIENT,
            remote: SERVER,
        };
        let started = self.client.endpoint.connect(
            self.now,
            self.client_config.clone(),
            addresses,
            "localhost",
        );
        let (handle, connection) = started.expect("usable settings");
        self.client.connections.insert(handle, connection);
        handle
    }

    /// Runs until a started connection has completed its handshake at both ends.
    #[track_caller]
    pub fn establish(&mut self, client: ConnectionHandle) -> Pair {
        self.run_until(|sim| sim.pair_of(client).is_some());
        self.pair_of(client).expect("found above")
    }

    /// Both ends of a started connection, once both have completed the handshake.
    #[track_caller]
    pub fn pair_of(&self, client: ConnectionHandle) -> Option<Pair> {
        let secret = |connection: &Connection| {
            let mut secret = [0; 16];
            connection
                .export_keying_material(&mut secret, b"pair", b"")
                .ok()
                .map(|()| secret)
        };
        let ours = &self.client.connections[&client];
        assert_eq!(
            ours.close_reason(),
            None,
            "the handshake failed with seed {}",
            self.seed
        );
        let ours = secret(ours)?;
        let mut candidates = self.server.connections.iter().rev();
        let (&server, _) = candidates
            .find(|(_, theirs)| !theirs.is_handshaking() && secret(theirs) == Some(ours))?;
        Some(Pair { client, server })
    }

    /// Starts a connection and completes its handshake.
    #[track_caller]
    pub fn connect(&mut self) -> Pair {
        let client = self.start();
        self.establish(client)
    }

    /// One end of a connection.
    pub fn end(&mut self, pair: Pair, side: Side) -> &mut Connection {
        let end = match side {
            Side::Client => self.client.connections.get_mut(&pair.client),
            Side::Server => self.server.connections.get_mut(&pair.server),
        };
        end.expect("a connection of this simulation")
    }

    /// The seed, for failure messages.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Sends what there is to send, moves the clock to the next event but not beyond `limit`, and
    /// delivers what arrives then.
    pub fn step(&mut self, limit: Instant) {
        let deadlines = [
            self.client.drive(self.now, &mut self.up),
            self.server.drive(self.now, &mut self.down),
        ];
        let arrivals = [self.up.next_arrival(), self.down.next_arrival()];
        let next = deadlines
            .into_iter()
            .chain(arrivals)
            .flatten()
            .fold(limit, Instant::min)
            .max(self.now);
        self.steps_at_once = if next == self.now {
            self.steps_at_once + 1
        } else {
            0
        };
        assert!(
            self.steps_at_once < MAX_STEPS_AT_ONCE,
            "time stands still with seed {}",
            self.seed
        );
        self.now = next;
        while let Some((batch, stride)) = self.up.receive(self.now) {
            self.server.receive(self.now, batch, stride, &mut self.down);
        }
        while let Some((batch, stride)) = self.down.receive(self.now) {
            self.client.receive(self.now, batch, stride, &mut self.up);
        }
        self.client.drive(self.now, &mut self.up);
        self.server.drive(self.now, &mut self.down);
    }

    /// Steps until `done`, which also plays the application, says so.
    #[track_caller]
    pub fn run_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let limit = self.now + PATIENCE;
        while !done(self) {
            assert!(self.now < limit, "no end in sight with seed {}", self.seed);
            self.step(limit);
        }
    }

    /// Steps for `time`, calling `application` before each step.
    pub fn run_with(&mut self, time: Duration, mut application: impl FnMut(&mut Self)) {
        let limit = self.now + time;
        while self.now < limit {
            application(self);
            self.step(limit);
        }
    }

    /// Lets `time` pass.
    pub fn run_for(&mut self, time: Duration) {
        self.run_with(time, |_| {});
    }
}
