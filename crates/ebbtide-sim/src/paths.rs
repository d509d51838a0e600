//! Several paths between the two hosts, and downloads that measure what they bring.

use std::cmp::Reverse;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use ebbtide_proto::scheduler::Policy;
use ebbtide_proto::{Addresses, CryptoBackend, Event, PathId, PathStatus, Side, Version};

use crate::{CLIENT, Conditions, Pair, SERVER, Sim, Transfer};

/// The client's view of network `n`. Network 0 is that of the handshake.
pub fn addresses(n: usize) -> Addresses {
    let ip = Ipv4Addr::new(198, 51, 100, 1 + n as u8);
    Addresses {
        local: SocketAddr::from((ip, CLIENT.port())),
        remote: SERVER,
    }
}

impl Sim {
    /// A client with one address on each of `networks`, which share nothing.
    pub fn with_networks(seed: u64, networks: &[Conditions]) -> Self {
        let mut sim = Self::new(seed, networks[0]);
        for (n, conditions) in networks.iter().enumerate() {
            sim.change_network(n, |current| *current = *conditions);
        }
        sim
    }

    /// Changes both directions of network `n`.
    pub fn change_network(&mut self, n: usize, change: impl Fn(&mut Conditions)) {
        for link in [&mut self.up, &mut self.down] {
            change(link.branch(addresses(n).local.ip()));
        }
    }

    /// Has network `n` drop everything, or nothing.
    pub fn blackhole(&mut self, n: usize, drops: bool) {
        self.change_network(n, |conditions| conditions.loss = u8::from(drops).into());
    }

    /// Has the client begin to open a path over network `n`.
    #[track_caller]
    pub fn request_path(&mut self, pair: Pair, n: usize, status: PathStatus) -> PathId {
        let now = self.now;
        let client = self.end(pair, Side::Client);
        client
            .open_path(now, addresses(n), status)
            .expect("a free path")
    }

    /// Opens an available path over network `n`, and runs until both ends may use it.
    #[track_caller]
    pub fn open_path(&mut self, pair: Pair, n: usize) -> PathId {
        let id = self.request_path(pair, n, PathStatus::Available);
        let opened = Event::PathOpened(id);
        self.run_until(|sim| {
            sim.client.saw(pair.client, &opened) && sim.server.saw(pair.server, &opened)
        });
        id
    }
}

/// When a download begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// As the handshake completes, while the further paths are still being opened.
    Cold,
    /// A second after every path has opened, when nothing of the handshake is left in flight.
    Open,
}

/// Downloads over one path on each network, with the aws-lc-rs back end and otherwise defaults.
#[derive(Debug, Clone)]
pub struct Trial {
    /// The handshake takes the first.
    pub networks: Vec<Conditions>,
    /// Of the simulation.
    pub seed: u64,
    /// The only version that the client offers.
    pub version: Version,
    /// The scheduler of both ends.
    pub policy: Policy,
    /// When the clock starts.
    pub start: Start,
}

impl Trial {
    /// The default scheduler on open paths; VReverso for even seeds, v1 for odd ones.
    pub fn new(seed: u64, networks: &[Conditions]) -> Self {
        Self {
            networks: networks.to_vec(),
            seed,
            version: [Version::Reverso, Version::V1][seed as usize % 2],
            policy: Policy::default(),
            start: Start::Open,
        }
    }

    /// Two networks of 5 to 50 Mbit/s and 2.5 to 100 ms one way, each drawn by itself.
    pub fn unequal(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self::new(seed, &[(); 2].map(|()| random_network(&mut rng, 100_000)))
    }

    /// Two like networks of 5 to 50 Mbit/s and 2.5 to 25 ms one way, from a cold start.
    pub fn equal(seed: u64) -> Self {
        let network = random_network(&mut fastrand::Rng::with_seed(seed), 25_000);
        Self {
            start: Start::Cold,
            ..Self::new(seed, &[network; 2])
        }
    }

    /// Networks of 25 Mbit/s and a 20 ms round trip, with a queue of 40 ms.
    pub fn reference(seed: u64, networks: usize) -> Self {
        let network = Conditions {
            queue: 125_000,
            ..Conditions::bottleneck(25_000_000, Duration::from_millis(20))
        };
        Self::new(seed, &vec![network; networks])
    }

    /// The same on network `n` alone.
    pub fn alone(&self, n: usize) -> Self {
        Self {
            networks: vec![self.networks[n]],
            ..self.clone()
        }
    }

    /// Runs up to the start of a download.
    pub fn connect(&self) -> (Sim, Pair) {
        let mut sim = Sim::with_networks(self.seed, &self.networks);
        sim.client_config
            .versions(&[self.version])
            .resumption(false);
        sim.transport(|config| {
            config
                .scheduler(self.policy)
                .crypto_backend(CryptoBackend::AwsLc)
        });
        let client = sim.start();
        sim.run_until(|sim| !sim.client.connections[&client].is_handshaking());
        let (now, end) = (sim.now, sim.client.connections.get_mut(&client));
        let end = end.expect("started above");
        let open = |n| end.open_path(now, addresses(n), PathStatus::Available);
        let ids: Result<Vec<_>, _> = (1..self.networks.len()).map(open).collect();
        let pair = sim.establish(client);
        for id in ids.expect("free paths") {
            let opened = Event::PathOpened(id);
            sim.run_until(|sim| self.start == Start::Cold || sim.server.saw(pair.server, &opened));
        }
        if self.start == Start::Open {
            sim.run_for(Duration::from_secs(1));
        }
        (sim, pair)
    }

    /// From the server's first write until the client has read the last of `bytes`.
    pub fn time(&self, bytes: u64) -> Duration {
        let (mut sim, pair) = self.connect();
        let start = sim.now;
        Transfer::new(pair, Side::Server, &[bytes]).run(&mut sim);
        sim.now - start
    }

    /// How many times faster than on the best network alone that is.
    pub fn speed_up(&self, bytes: u64) -> f64 {
        let mut order: Vec<_> = (0..self.networks.len()).collect();
        order.dedup_by_key(|n| {
            (
                self.networks[*n].rate,
                self.networks[*n].delay,
                self.networks[*n].queue,
            )
        });
        order.sort_by_key(|n| Reverse(self.networks[*n].rate));
        let mut best = Duration::MAX;
        for n in order {
            // A network whose rate rules it out need not be tried.
            let least = self.networks[n]
                .rate
                .map_or(0.0, |rate| 8.0 * bytes as f64 / rate as f64);
            if least < best.as_secs_f64() {
                best = best.min(self.alone(n).time(bytes));
            }
        }
        best.div_duration_f64(self.time(bytes))
    }

    /// Downloads `bytes`, with `outage` deciding before each step which networks drop everything.
    pub fn stalls(&self, bytes: u64, outage: Outage) -> Stalls {
        let (mut sim, pair) = self.connect();
        let mut transfer = Transfer::new(pair, Side::Server, &[bytes]);
        let (start, mut last_read, mut stalls) = (sim.now, sim.now, Stalls::default());
        sim.run_until(|sim| {
            for n in 0..self.networks.len() {
                sim.blackhole(n, outage.drops(n, self.networks.len(), sim.now - start));
            }
            let before = transfer.received();
            let done = transfer.pump(sim);
            if transfer.received() > before {
                let gap = sim.now - std::mem::replace(&mut last_read, sim.now);
                stalls.add(if before > 0 { gap } else { Duration::ZERO });
            }
            done
        });
        stalls.total = sim.now - start;
        stalls.resent =
            sim.end(pair, Side::Server).stats().stream_bytes_resent as f64 / bytes as f64;
        stalls
    }
}

/// A bottleneck with a queue of one bandwidth-delay product, but of no less than ten packets.
fn random_network(rng: &mut fastrand::Rng, longest_micros: u64) -> Conditions {
    let rtt = 2 * Duration::from_micros(rng.u64(2500..=longest_micros));
    let network = Conditions::bottleneck(rng.u64(5_000_000..=50_000_000), rtt);
    Conditions {
        queue: network.queue.max(15_000),
        ..network
    }
}

/// Which networks fail during a download, and when.
#[derive(Debug, Clone, Copy)]
pub enum Outage {
    /// This one, from then on.
    One(usize, Duration),
    /// All but one, which is the next in turn after each such period.
    Rotating(Duration),
}

impl Outage {
    fn drops(self, n: usize, networks: usize, elapsed: Duration) -> bool {
        match self {
            Self::One(failing, from) => n == failing && elapsed >= from,
            Self::Rotating(period) => n != elapsed.div_duration_f64(period) as usize % networks,
        }
    }
}

/// The times for which a reader got nothing.
#[derive(Debug, Default, Clone, Copy)]
pub struct Stalls {
    /// The longest.
    pub longest: Duration,
    /// The sum of those over 100 ms.
    pub sum_of_long: Duration,
    /// How long the whole download took.
    pub total: Duration,
    /// The share of its bytes that were sent again.
    pub resent: f64,
}

impl Stalls {
    fn add(&mut self, gap: Duration) {
        self.longest = self.longest.max(gap);
        if gap > Duration::from_millis(100) {
            self.sum_of_long += gap;
        }
    }
}
