//! The way to one peer, as a link with an MTU (RFC 9484, sections 7.2 and 10.1).

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::icmp::{Problem, Reporter};
use super::packet::{Packet, V6_MIN_MTU};
use crate::limits;
use crate::tunnel::datagram::Outlet;
use crate::tunnel::{Status, lock};

pub(super) struct Port {
    pub(super) outlet: Outlet,
    /// What a datagram holds, and since when.
    room: Mutex<(Option<usize>, Instant)>,
    reporter: Reporter,
    status: Arc<Status>,
}

impl Port {
    pub(super) fn new(outlet: Outlet, status: Arc<Status>) -> Self {
        Self {
            room: Mutex::new((outlet.max_payload(), Instant::now())),
            outlet,
            reporter: Reporter::default(),
            status,
        }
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
        self.outlet.send(&passing);
    }

    /// Drops a packet that came from this peer, and tells it why.
    pub(super) fn refuse(&self, packet: &Packet<'_>, problem: Problem, from: IpAddr) {
        self.status.count(problem.cause(), 1);
        if let Some(message) = self.reporter.report(packet, problem, from) {
            self.outlet.send(&[&message]);
        }
    }

    /// Lets a new MTU settle while no packets flow.
    pub(super) fn watch_mtu(&self) {
        self.mtu();
    }

    /// `None` while capsules make up for any shortfall. Every new path starts small, and a sender
    /// that heard of that would keep its packets small for minutes.
    fn mtu(&self) -> Option<usize> {
        let (current, now) = (self.outlet.max_payload(), Instant::now());
        let (known, since) = &mut *lock(&self.room);
        if std::mem::replace(known, current) != current {
            *since = now;
        }
        current.filter(|_| now >= *since + limits::VPN_MTU_SETTLING)
    }
}
