//! Two ways to drive a controller in tests: by script, and through a model of a bottleneck.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::time::{Duration, Instant};

use super::{Acked, Algorithm, Controller, Lost, Pacer, Sent, Start};

pub(super) const MTU: u64 = 1200;

pub(super) fn start(seed: u64) -> Start {
    Start {
        now: Instant::now(),
        mtu: MTU as u16,
        seed,
    }
}

/// An ACK for packets that filled the window one `rtt` ago.
pub(super) fn acked(now: Instant, rtt: Duration, bytes: u64) -> Acked {
    Acked {
        now,
        last_packet: None,
        sent_at: now - rtt,
        bytes,
        in_flight: 0,
        window_limited: true,
        rtt_sample: Some(rtt),
        smoothed_rtt: rtt,
        min_rtt: rtt,
    }
}

/// Feeds a controller events about packets that left one round trip ago.
pub(super) struct Script {
    pub(super) controller: Box<dyn Controller>,
    pub(super) rtt: Duration,
    pub(super) window_limited: bool,
    now: Instant,
}

impl Script {
    pub(super) fn new(algorithm: Algorithm) -> Self {
        let (start, rtt) = (start(0), Duration::from_millis(100));
        Self {
            controller: algorithm.build(&start),
            rtt,
            window_limited: true,
            now: start.now + rtt,
        }
    }

    pub(super) fn window(&self) -> u64 {
        self.controller.window()
    }

    pub(super) fn wait(&mut self, time: Duration) {
        self.now += time;
    }

    pub(super) fn ack(&mut self, bytes: u64) {
        self.controller.on_ack(&Acked {
            window_limited: self.window_limited,
            ..acked(self.now, self.rtt, bytes)
        });
    }

    /// Acknowledges a whole window over one round trip.
    pub(super) fn round(&mut self, acks: u32) {
        let bytes = self.window() / u64::from(acks);
        for _ in 0..acks {
            self.wait(self.rtt / acks);
            self.ack(bytes);
        }
    }

    pub(super) fn rounds(&mut self, rounds: u32, acks: u32) {
        (0..rounds).for_each(|_| self.round(acks));
    }

    pub(super) fn lose(&mut self) {
        self.controller.on_loss(&self.lost());
    }

    pub(super) fn lose_persistently(&mut self) {
        self.lose_persistently_after(Duration::ZERO);
    }

    pub(super) fn lose_persistently_after(&mut self, silence: Duration) {
        let lost = self.lost();
        self.wait(silence);
        self.controller.on_loss(&Lost {
            now: self.now,
            persistent: true,
            ..lost
        });
    }

    pub(super) fn mark(&mut self) {
        self.controller.on_ecn(self.now, self.now - self.rtt);
    }

    fn lost(&self) -> Lost {
        Lost {
            now: self.now,
            last_packet: None,
            sent_at: self.now - self.rtt,
            bytes: MTU,
            in_flight: 0,
            persistent: false,
        }
    }
}

/// A drop-tail bottleneck, shared by paced flows, on a virtual clock.
pub(super) struct Link {
    /// Bytes per second.
    pub(super) rate: u64,
    pub(super) rtt: Duration,
    /// The longest wait in the queue. At first the RTT, which makes it one BDP.
    pub(super) queue: Duration,
    /// The wait beyond which packets are marked.
    pub(super) mark_above: Duration,
    pub(super) loss: f64,
    /// The share of packets that arrive 10 ms late.
    pub(super) late: f64,
    /// How often the flows wake to take one ACK and send.
    pub(super) step: Duration,
    pub(super) now: Instant,
    free_at: Instant,
    rng: fastrand::Rng,
}

impl Link {
    pub(super) fn new(megabits: u64, rtt: Duration, start: &Start) -> Self {
        Self {
            rate: megabits * 125_000,
            rtt,
            queue: rtt,
            mark_above: Duration::MAX,
            loss: 0.0,
            late: 0.0,
            step: Duration::from_millis(1),
            now: start.now,
            free_at: start.now,
            rng: fastrand::Rng::with_seed(start.seed),
        }
    }

    /// Returns the share of the link that each flow got.
    pub(super) fn run<C: Controller + ?Sized, const N: usize>(
        &mut self,
        mut flows: [&mut Flow<C>; N],
        time: Duration,
    ) -> [f64; N] {
        flows.iter_mut().for_each(|flow| flow.delivered = 0);
        let end = self.now + time;
        while self.now < end {
            self.now += self.step;
            let first = self.rng.usize(..N);
            for index in (first..N).chain(0..first) {
                flows[index].receive(self.now);
                flows[index].send(self);
            }
        }
        flows.map(|flow| flow.delivered as f64 / self.rate as f64 / time.as_secs_f64())
    }

    /// When a packet sent now is acknowledged, and whether it is marked.
    fn carry(&mut self) -> Option<(Instant, bool)> {
        let wait = self.free_at.saturating_duration_since(self.now);
        if wait > self.queue || self.rng.f64() < self.loss {
            return None;
        }
        self.free_at = self.now + wait + Duration::from_secs_f64(MTU as f64 / self.rate as f64);
        let late = Duration::from_millis(10) * u32::from(self.rng.f64() < self.late);
        Some((self.free_at + self.rtt + late, wait > self.mark_above))
    }
}

/// A sender with just enough loss detection to exercise its controller.
pub(super) struct Flow<C: ?Sized> {
    pub(super) controller: Box<C>,
    /// The most packets that the application supplies at each step.
    pub(super) supply: u64,
    pub(super) smoothed_rtt: Duration,
    pub(super) lost: u64,
    delivered: u64,
    min_rtt: Duration,
    window_limited: bool,
    pacer: Pacer,
    next_packet: u64,
    largest_acked: u64,
    in_flight: BTreeMap<u64, Instant>,
    arrivals: BinaryHeap<Reverse<(Instant, u64, bool)>>,
    /// The packets of the latest round of losses that have not turned up, and its start.
    missing: BTreeSet<u64>,
    losses_began: Instant,
    /// Whether a loss has proved spurious, after which only time declares a loss.
    saw_reordering: bool,
}

impl<C: Controller + ?Sized> Flow<C> {
    pub(super) fn new(controller: Box<C>, link: &Link) -> Self {
        Self {
            controller,
            supply: u64::MAX,
            smoothed_rtt: link.rtt,
            lost: 0,
            delivered: 0,
            min_rtt: Duration::MAX,
            window_limited: true,
            pacer: Pacer::new(link.now),
            next_packet: 0,
            largest_acked: 0,
            in_flight: BTreeMap::new(),
            arrivals: BinaryHeap::new(),
            missing: BTreeSet::new(),
            losses_began: link.now,
            saw_reordering: false,
        }
    }

    fn bytes_in_flight(&self) -> u64 {
        self.in_flight.len() as u64 * MTU
    }

    fn send(&mut self, link: &mut Link) {
        let rate = self.controller.pacing_rate(self.smoothed_rtt);
        let window = self.controller.window();
        let room = window.saturating_sub(self.bytes_in_flight());
        let mut packets = room.min(self.pacer.allowance(link.now, rate, MTU as u16)) / MTU;
        self.window_limited = packets <= self.supply;
        packets = packets.min(self.supply);
        // With no ACK to come, only a probe can restart the flow.
        if self.arrivals.is_empty() && room < MTU {
            packets = 1;
        }
        for packet in self.next_packet..self.next_packet + packets {
            self.in_flight.insert(packet, link.now);
            if let Some((at, marked)) = link.carry() {
                self.arrivals.push(Reverse((at, packet, marked)));
            }
        }
        self.next_packet += packets;
        if packets > 0 {
            self.pacer.on_sent(packets * MTU);
            self.controller.on_sent(&Sent {
                now: link.now,
                last_packet: Some(self.next_packet - 1),
                bytes: packets * MTU,
                in_flight: self.bytes_in_flight(),
            });
        }
        if !self.window_limited {
            self.controller.on_app_limited(self.bytes_in_flight());
        }
    }

    fn receive(&mut self, now: Instant) {
        let (mut newest, mut bytes, mut any_marked) = (None, 0, false);
        while let Some(&Reverse((at, packet, marked))) = self.arrivals.peek()
            && at <= now
        {
            self.arrivals.pop();
            any_marked |= marked;
            if let Some(sent_at) = self.in_flight.remove(&packet) {
                newest = newest.max(Some((packet, sent_at)));
                bytes += MTU;
                continue;
            }
            self.saw_reordering = true;
            if self.missing.remove(&packet) && self.missing.is_empty() {
                self.controller.on_spurious_loss();
            }
        }
        let Some((packet, sent_at)) = newest else {
            return;
        };
        self.delivered += bytes;
        let rtt_sample = (packet >= self.largest_acked).then(|| now - sent_at);
        if let Some(rtt) = rtt_sample {
            self.largest_acked = packet;
            self.min_rtt = self.min_rtt.min(rtt);
            self.smoothed_rtt = (self.smoothed_rtt * 7 + rtt) / 8;
        }
        if any_marked {
            self.controller.on_ecn(now, sent_at);
        }
        self.detect_losses(now);
        self.controller.on_ack(&Acked {
            now,
            last_packet: Some(packet),
            sent_at,
            bytes,
            in_flight: self.bytes_in_flight(),
            window_limited: self.window_limited,
            rtt_sample,
            smoothed_rtt: self.smoothed_rtt,
            min_rtt: self.min_rtt,
        });
    }

    fn detect_losses(&mut self, now: Instant) {
        let (mut newest, mut bytes) = (None, 0);
        while let Some((&packet, &sent_at)) = self.in_flight.first_key_value()
            && packet < self.largest_acked
            && (now - sent_at > self.smoothed_rtt * 3 / 2
                || (!self.saw_reordering && packet + 3 <= self.largest_acked))
        {
            self.in_flight.pop_first();
            if sent_at > self.losses_began {
                self.losses_began = now;
                self.missing.clear();
            }
            self.missing.insert(packet);
            newest = Some((packet, sent_at));
            bytes += MTU;
        }
        if let Some((packet, sent_at)) = newest {
            self.lost += bytes;
            self.controller.on_loss(&Lost {
                now,
                last_packet: Some(packet),
                sent_at,
                bytes,
                in_flight: self.bytes_in_flight(),
                persistent: false,
            });
        }
    }
}
