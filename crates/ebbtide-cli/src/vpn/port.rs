//! The way to one peer, as a link with an MTU (RFC 9484, sections 7.2 and 10.1).

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use ebbtide::Connection;
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior, interval};

use super::icmp::{Problem, Reporter};
use super::packet::{Packet, V6_MIN_MTU};
use super::psp::{self, Station};
use crate::tunnel::datagram::{Arrival, Inlet, Outlet};
use crate::tunnel::{Status, lock};
use crate::{limits, tuning};

pub(super) struct Port {
    pub(super) outlet: Outlet,
    /// Present if this end is willing. It is used once the peer has sent a key.
    pub(super) psp: Option<Arc<psp::Link>>,
    /// What a datagram holds, and since when.
    room: Mutex<(Option<usize>, Instant)>,
    reporter: Reporter,
    status: Arc<Status>,
}

/// The receiving half of a [`Port`], which also looks after it.
pub(super) struct Entrance {
    port: Arc<Port>,
    inlet: Inlet,
    over_psp: mpsc::Receiver<Vec<Bytes>>,
    ticks: Interval,
}

impl Entrance {
    /// What is not about the link itself.
    pub(super) async fn recv(&mut self) -> Result<Arrival, ebbtide_h3::Error> {
        loop {
            let answers = tokio::select! {
                arrival = self.inlet.recv() => match (arrival?, &self.port.psp) {
                    (Arrival::Capsule(capsule), Some(psp)) if psp::Link::is_about(&capsule) => {
                        Vec::from_iter(psp.on_capsule(&capsule))
                    }
                    (arrival, _) => return Ok(arrival),
                },
                Some(packets) = self.over_psp.recv() => return Ok(Arrival::Payloads(packets)),
                _ = self.ticks.tick() => {
                    // A new tunnel gets a new socket, and so a new way through any NAT.
                    if self.port.keyed().is_some_and(|psp| psp.has_failed()) {
                        self.port.status.warn("PSP no longer gets through; joining again");
                        return Ok(Arrival::End);
                    }
                    // A new MTU should settle while no packets flow, too.
                    self.port.mtu();
                    self.port.keyed().map(|psp| psp.tend(Instant::now())).unwrap_or_default()
                }
            };
            for capsule in answers {
                self.port.outlet.send_capsule(capsule).await;
            }
        }
    }
}

impl Port {
    pub(super) fn open(
        (outlet, inlet): (Outlet, Inlet),
        connection: &Connection,
        station: Option<Arc<Station>>,
        status: Arc<Status>,
    ) -> (Arc<Self>, Entrance) {
        let (arrivals, over_psp) = mpsc::channel(limits::PSP_BATCHES);
        let port = Arc::new(Self {
            psp: station.map(|station| psp::Link::new(station, connection.clone(), arrivals)),
            room: Mutex::new((outlet.max_payload(), Instant::now())),
            outlet,
            reporter: Reporter::default(),
            status,
        });
        let mut ticks = interval(tuning::VPN_MTU_SETTLING);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let entrance = Entrance {
            port: port.clone(),
            inlet,
            over_psp,
            ticks,
        };
        (port, entrance)
    }

    /// Sends what the link carries, and passes `bounce` an ICMP message for the rest.
    ///
    /// Packets above a datagram's size travel as capsules if they must get through: those that may
    /// be fragmented, and IPv6 up to its minimum.
    pub(super) fn send(&self, packets: &[Packet<'_>], bounce: impl Fn(&[u8])) {
        let mtu = self.mtu().unwrap_or(usize::MAX);
        let mut passing = Vec::with_capacity(packets.len());
        for packet in packets {
            let mtu = if packet.source.is_ipv6() {
                mtu.max(V6_MIN_MTU)
            } else {
                mtu
            };
            if packet.bytes.len() <= mtu || !packet.forbids_fragments() {
                passing.push(packet.bytes);
                continue;
            }
            // Linux ignores a message that comes in from one of its own addresses.
            let (problem, from) = (Problem::TooBig(mtu as u16), packet.destination);
            self.status.count(problem.cause(), 1);
            if let Some(message) = self.reporter.report(packet, problem, from) {
                bounce(&message);
            }
        }
        self.transmit(&passing);
    }

    /// Drops a packet that came from this peer, and tells it why.
    pub(super) fn refuse(&self, packet: &Packet<'_>, problem: Problem, from: IpAddr) {
        self.status.count(problem.cause(), 1);
        if let Some(message) = self.reporter.report(packet, problem, from) {
            self.transmit(&[&message]);
        }
    }

    /// Sends packets whatever their size.
    pub(super) fn transmit(&self, packets: &[&[u8]]) {
        let Some(psp) = self.keyed() else {
            return self.outlet.send(packets);
        };
        // PSP adds no more than QUIC does, so what QUIC has learned of the path holds for both.
        let room = self.outlet.max_payload().unwrap_or(0);
        for run in packets.chunk_by(|a, b| (a.len() <= room) == (b.len() <= room)) {
            match run[0].len() <= room {
                true => psp.send(run),
                false => self.outlet.send(run),
            }
        }
    }

    pub(super) fn keyed(&self) -> Option<&Arc<psp::Link>> {
        self.psp.as_ref().filter(|psp| psp.is_keyed())
    }

    /// `None` while capsules make up for any shortfall. Every new path starts small, and a sender
    /// that heard of that would keep its packets small for minutes.
    fn mtu(&self) -> Option<usize> {
        let (current, now) = (self.outlet.max_payload(), Instant::now());
        let (known, since) = &mut *lock(&self.room);
        if std::mem::replace(known, current) != current {
            *since = now;
        }
        current.filter(|_| now >= *since + tuning::VPN_MTU_SETTLING)
    }
}
