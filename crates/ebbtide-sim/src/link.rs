//! One direction of the network.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ebbtide_proto::Ecn;

/// The IPv4 and UDP headers, which count against a link's rate and queue.
const HEADER_BYTES: u64 = 28;

/// A datagram on its way.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Datagram {
    /// Its source.
    pub from: SocketAddr,
    /// Its destination.
    pub to: SocketAddr,
    /// Its ECN mark.
    pub ecn: Ecn,
    /// Its payload.
    pub data: Vec<u8>,
}

/// How a link behaves. Probabilities apply to each datagram by itself.
#[derive(Debug, Clone, Copy)]
pub struct Conditions {
    /// The one-way delay.
    pub delay: Duration,
    /// The rate in bits per second, if limited.
    pub rate: Option<u64>,
    /// The bytes that may queue for that rate; later ones are dropped.
    pub queue: u64,
    /// The largest UDP payload; larger ones vanish.
    pub mtu: usize,
    /// The probability of loss.
    pub loss: f64,
    /// The probability of being held back by `reorder_delay`.
    pub reorder: f64,
    /// How much later such a datagram, or a duplicate, arrives.
    pub reorder_delay: Duration,
    /// The probability of arriving twice.
    pub duplicate: f64,
    /// The probability that a copy has a bit flipped, half of the time in its first 24 bytes.
    pub corrupt: f64,
    /// What becomes of ECN marks.
    pub ecn: EcnBehaviour,
}

/// What a link does to ECN-capable datagrams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EcnBehaviour {
    /// Nothing.
    Pass,
    /// Marks congestion while at least this many bytes are queued; always, for 0.
    MarkFrom(u64),
    /// Clears the mark.
    Bleach,
    /// Drops them.
    Drop,
}

impl Default for Conditions {
    /// A flawless link of 10 ms, with Ethernet's MTU.
    fn default() -> Self {
        Self {
            delay: Duration::from_millis(10),
            rate: None,
            queue: u64::MAX,
            mtu: 1472,
            loss: 0.0,
            reorder: 0.0,
            reorder_delay: Duration::from_millis(10),
            duplicate: 0.0,
            corrupt: 0.0,
            ecn: EcnBehaviour::Pass,
        }
    }
}

impl Conditions {
    /// A link of `rate` bits per second, with a queue of one bandwidth-delay product.
    pub fn bottleneck(rate: u64, rtt: Duration) -> Self {
        let queue = (rate as f64 / 8.0 * rtt.as_secs_f64()) as u64;
        Self {
            delay: rtt / 2,
            rate: Some(rate),
            queue,
            ..Self::default()
        }
    }
}

type Tap = Box<dyn FnMut(&mut Datagram) -> bool>;

/// One direction of the network.
pub struct Link {
    /// May change at any time.
    pub conditions: Conditions,
    /// The IP addresses whose datagrams take a way of their own, and until when each is busy.
    branches: BTreeMap<IpAddr, (Conditions, Instant)>,
    tap: Option<Tap>,
    /// By arrival, then by order of sending.
    in_flight: BTreeMap<(Instant, u64), Datagram>,
    count: u64,
    busy_until: Instant,
    rng: fastrand::Rng,
}

impl Link {
    pub(crate) fn new(conditions: Conditions, now: Instant, rng: fastrand::Rng) -> Self {
        Self {
            conditions,
            branches: BTreeMap::new(),
            tap: None,
            in_flight: BTreeMap::new(),
            count: 0,
            busy_until: now,
            rng,
        }
    }

    /// The conditions for datagrams from or to `ip`, which from now on queue apart from the rest.
    pub fn branch(&mut self, ip: IpAddr) -> &mut Conditions {
        let fresh = (self.conditions, self.busy_until);
        &mut self.branches.entry(ip).or_insert(fresh).0
    }

    /// Shows `tap` each datagram as it enters. It may change it, or drop it by returning false.
    pub fn tap(&mut self, tap: impl FnMut(&mut Datagram) -> bool + 'static) {
        self.tap = Some(Box::new(tap));
    }

    /// Removes the tap.
    pub fn untap(&mut self) {
        self.tap = None;
    }

    /// Makes a datagram arrive at `at`, whatever the conditions.
    pub fn inject(&mut self, at: Instant, datagram: Datagram) {
        self.count += 1;
        self.in_flight.insert((at, self.count), datagram);
    }

    pub(crate) fn send(&mut self, now: Instant, mut datagram: Datagram) {
        if self.tap.as_mut().is_some_and(|tap| !tap(&mut datagram)) {
            return;
        }
        let ends = [datagram.from.ip(), datagram.to.ip()];
        let (conditions, busy_until) =
            match self.branches.iter_mut().find(|(ip, _)| ends.contains(ip)) {
                Some((_, (conditions, busy_until))) => (*conditions, busy_until),
                None => (self.conditions, &mut self.busy_until),
            };
        if datagram.data.len() > conditions.mtu {
            return;
        }
        let size = datagram.data.len() as u64 + HEADER_BYTES;
        let backlog = busy_until.saturating_duration_since(now);
        let queued = conditions
            .rate
            .map_or(0, |rate| (backlog.as_secs_f64() * rate as f64 / 8.0) as u64);
        match conditions.ecn {
            _ if queued + size > conditions.queue => return,
            _ if datagram.ecn == Ecn::NotEct => {}
            EcnBehaviour::Drop => return,
            EcnBehaviour::Bleach => datagram.ecn = Ecn::NotEct,
            EcnBehaviour::MarkFrom(threshold) if queued >= threshold => datagram.ecn = Ecn::Ce,
            EcnBehaviour::MarkFrom(_) | EcnBehaviour::Pass => {}
        }
        let serialising = conditions
            .rate
            .map_or(0, |rate| size * 8_000_000_000 / rate);
        *busy_until = now + backlog + Duration::from_nanos(serialising);
        let mut arrival = *busy_until + conditions.delay;

        if self.happens(conditions.loss) {
            return;
        }
        if self.happens(conditions.reorder) {
            arrival += conditions.reorder_delay;
        }
        if self.happens(conditions.duplicate) {
            let later = arrival + conditions.reorder_delay.mul_f64(self.rng.f64());
            self.deliver(later, datagram.clone(), conditions.corrupt);
        }
        self.deliver(arrival, datagram, conditions.corrupt);
    }

    fn deliver(&mut self, at: Instant, mut datagram: Datagram, corrupt: f64) {
        if self.happens(corrupt) && !datagram.data.is_empty() {
            let span = if self.rng.bool() {
                datagram.data.len().min(24)
            } else {
                datagram.data.len()
            };
            datagram.data[self.rng.usize(..span)] ^= 1 << self.rng.u8(..8);
        }
        self.inject(at, datagram);
    }

    fn happens(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }

    pub(crate) fn next_arrival(&self) -> Option<Instant> {
        self.in_flight.first_key_value().map(|((at, _), _)| *at)
    }

    /// Takes the next datagrams that have arrived, joined as GRO would, with their length.
    pub(crate) fn receive(&mut self, now: Instant) -> Option<(Datagram, usize)> {
        let mut batch = self
            .in_flight
            .first_entry()
            .filter(|first| first.key().0 <= now)?
            .remove();
        let stride = batch.data.len();
        while stride > 0
            && batch.data.len().is_multiple_of(stride)
            && batch.data.len() + stride <= usize::from(u16::MAX)
            && let Some(entry) = self
                .in_flight
                .first_entry()
                .filter(|entry| entry.key().0 <= now)
            && let next = entry.get()
            && (next.from, next.to, next.ecn) == (batch.from, batch.to, batch.ecn)
            && next.data.len() <= stride
        {
            batch.data.extend(entry.remove().data);
        }
        Some((batch, stride))
    }
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.conditions.fmt(f)
    }
}
