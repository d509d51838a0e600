//! One client's tunnel at the server: its addresses, and the packets that it sends.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use aws_lc_rs::digest::Context;
use bytes::Bytes;
use ebbtide::Connection;
use ebbtide_h3::{Capsule, Code, ErrorKind};
use http::HeaderMap;
use ipnet::IpNet;
use tokio_util::sync::CancellationToken;

use super::{Hub, Member, Table};
use crate::tunnel::datagram::{Arrival, Inlet, Outlet};
use crate::tunnel::{Dropped, lock};
use crate::vpn::LEASE;
use crate::vpn::capsules::{self, Address, Message};
use crate::vpn::icmp::Problem;
use crate::vpn::packet::{Packet, is_routable, unspecified};
use crate::vpn::pool::Holder;
use crate::vpn::port::Port;
use crate::{console, limits};

/// A client whose tunnel is about to open.
pub(crate) struct Visit {
    hub: Arc<Hub>,
    holder: Holder,
    connection: Connection,
}

impl Visit {
    /// For a request with these `fields`, from a client whose `credential` has been accepted.
    pub(crate) fn new(
        hub: Arc<Hub>,
        credential: Context,
        fields: &HeaderMap,
        connection: &Connection,
    ) -> Self {
        let mut run = credential.clone();
        match fields.get(LEASE) {
            Some(secret) => run.update(&[b"\n", secret.as_bytes()].concat()),
            None => run.update(&[&[0], &fastrand::u128(..).to_be_bytes()[..]].concat()),
        }
        let finish = |context: Context| {
            std::array::from_fn({
                let digest = context.finish();
                move |at| digest.as_ref()[at]
            })
        };
        Self {
            hub,
            holder: Holder {
                credential: finish(credential),
                run: finish(run),
            },
            connection: connection.clone(),
        }
    }

    pub(crate) async fn run(self, outlet: Outlet, inlet: Inlet) {
        outlet.send_capsule(self.hub.advertisement.clone()).await;
        let (station, status) = (
            self.hub.station_for(&self.connection),
            self.hub.status.clone(),
        );
        let (port, mut entrance) = Port::open((outlet, inlet), &self.connection, station, status);
        let member = Arc::new(Member {
            port,
            displaced: CancellationToken::new(),
        });
        let mut stay = Stay {
            visit: self,
            member: member.clone(),
            addresses: Vec::new(),
            said_goodbye: false,
        };
        let serving = async {
            loop {
                match entrance.recv().await {
                    // Not one more packet, once its addresses are another tunnel's.
                    _ if member.displaced.is_cancelled() => return false,
                    Ok(Arrival::Payloads(payloads)) => stay.on_packets(&payloads),
                    Ok(Arrival::Capsule(capsule)) => stay.on_capsule(&capsule).await,
                    Ok(Arrival::End) => return true,
                    Err(error) => {
                        return error.kind() == ErrorKind::ConnectionLost
                            && error.code() == Some(Code::NO_ERROR);
                    }
                }
            }
        };
        let said_goodbye = member.displaced.run_until_cancelled(serving).await;
        stay.said_goodbye = said_goodbye == Some(true);
    }
}

/// A client's tunnel. Dropping it gives up the addresses.
struct Stay {
    visit: Visit,
    member: Arc<Member>,
    /// At most one of each IP version.
    addresses: Vec<IpAddr>,
    /// Otherwise it is expected back.
    said_goodbye: bool,
}

impl Stay {
    fn on_packets(&self, payloads: &[Bytes]) {
        let hub = &self.visit.hub;
        let mut inward = Vec::with_capacity(payloads.len());
        for payload in payloads {
            let Some(packet) = Packet::parse(payload) else {
                hub.status.count(Dropped::MalformedPacket, 1);
                continue;
            };
            let to = packet.destination;
            let subnet = hub
                .subnets
                .iter()
                .find(|subnet| subnet.addr().is_ipv4() == to.is_ipv4());
            let own = subnet.map_or(to, IpNet::addr);
            let outcome = if !self.addresses.contains(&packet.source) {
                Err(Problem::ForeignSource)
            } else if !is_routable(to) {
                Err(Problem::NoRoute)
            } else if to != own && subnet.is_some_and(|subnet| subnet.contains(&to)) {
                self.pass_to_neighbour(&packet)
            } else {
                inward.push(packet.bytes);
                Ok(())
            };
            if let Err(problem) = outcome {
                self.member.port.refuse(&packet, problem, own);
            }
        }
        hub.device.write(&inward);
    }

    /// Straight from tunnel to tunnel, so that the server's system need not forward.
    fn pass_to_neighbour(&self, packet: &Packet<'_>) -> Result<(), Problem> {
        let neighbour = self
            .visit
            .hub
            .member(packet.destination)
            .ok_or(Problem::NoRoute)?;
        let bytes = &packet.forwarded().ok_or(Problem::HopLimit)?;
        let bounce = |message: &[u8]| self.member.port.transmit(&[message]);
        neighbour.port.send(&[Packet { bytes, ..*packet }], bounce);
        Ok(())
    }

    async fn on_capsule(&mut self, capsule: &Capsule) {
        match Message::decode(capsule) {
            Some(Message::Request(wishes)) => {
                let answer = capsules::assign(&self.assign(&wishes));
                self.member.port.outlet.send_capsule(answer).await;
            }
            // A client's own addresses and routes are not taken up.
            Some(_) => {}
            None => self.visit.hub.status.count(Dropped::MalformedCapsule, 1),
        }
    }

    /// An answer to each wish, and then the addresses that it had before.
    fn assign(&mut self, wishes: &[Address]) -> Vec<Address> {
        let before = self.addresses.clone();
        let mut answer = |wish: &Address| {
            let address = self.lease(wish.prefix.addr());
            Address {
                request: wish.request,
                prefix: address.unwrap_or(unspecified(wish.prefix.addr())).into(),
            }
        };
        let mut all: Vec<_> = wishes.iter().map(&mut answer).collect();
        for prefix in before.into_iter().map(IpNet::from) {
            if all.iter().all(|address| address.prefix != prefix) {
                let request = 0u8.into();
                all.push(Address { request, prefix });
            }
        }
        all
    }

    fn lease(&mut self, wish: IpAddr) -> Option<IpAddr> {
        let is_alike = |address: IpAddr| address.is_ipv4() == wish.is_ipv4();
        if let Some(held) = self.addresses.iter().find(|held| is_alike(**held)) {
            return Some(*held);
        }
        let mut table = lock(&self.visit.hub.table);
        let pool = table
            .pools
            .iter_mut()
            .find(|pool| is_alike(pool.subnet.addr()))?;
        let Some(address) = pool.take(self.visit.holder, wish, Instant::now()) else {
            let full = format!(
                "{} has no address left; give --subnet a larger network",
                pool.subnet.trunc()
            );
            self.visit.hub.status.warn(full);
            return None;
        };
        if let Some(old) = table.members.insert(address, self.member.clone()) {
            old.displaced.cancel();
        }
        let remote = self.visit.connection.remote_address();
        console::note(format_args!("{remote} has joined as {address}"));
        self.addresses.push(address);
        Some(address)
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        let hold = (!self.said_goodbye).then_some(limits::VPN_LEASE_HOLD);
        let free_at = Instant::now() + hold.unwrap_or_default();
        let Table { pools, members } = &mut *lock(&self.visit.hub.table);
        for &address in &self.addresses {
            if members
                .get(&address)
                .is_some_and(|member| Arc::ptr_eq(member, &self.member))
            {
                members.remove(&address);
                pools
                    .iter_mut()
                    .for_each(|pool| pool.release(address, free_at));
                console::note(format_args!("{address} has left"));
            }
        }
    }
}
