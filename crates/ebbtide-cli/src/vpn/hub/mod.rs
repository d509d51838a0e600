//! The server's router, between its device and its clients.

mod visit;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ebbtide::Connection;
use ebbtide_h3::Capsule;
use ipnet::IpNet;
use tokio_util::sync::CancellationToken;

pub(crate) use self::visit::Visit;
use super::icmp::{Problem, Reporter};
use super::packet::{Packet, is_routable, unspecified};
use super::pool::Pool;
use super::port::Port;
use super::psp::Station;
use super::{Device, capsules, pump, routes};
use crate::error::{Error, Result};
use crate::limits;
use crate::tunnel::{Dropped, Status, lock};

pub(crate) struct Hub {
    device: Arc<dyn Device>,
    /// Each with the server's own address.
    subnets: Vec<IpNet>,
    advertisement: Capsule,
    stations: Vec<Arc<Station>>,
    table: Mutex<Table>,
    /// For packets from the device.
    reporter: Reporter,
    status: Arc<Status>,
}

struct Table {
    pools: Vec<Pool>,
    members: BTreeMap<IpAddr, Arc<Member>>,
}

struct Member {
    port: Arc<Port>,
    /// The same client has come back, before this tunnel was known to be dead.
    displaced: CancellationToken,
}

impl Hub {
    pub(super) fn new(
        device: Arc<dyn Device>,
        subnets: &[IpNet],
        routes: &[IpNet],
        stations: Vec<Arc<Station>>,
        status: Arc<Status>,
    ) -> Result<Arc<Self>> {
        let ranges = routes::ranges(subnets, routes);
        if ranges.len() > limits::VPN_RANGES {
            return Err(Error::usage(format!(
                "clients take {} routes at most; join some --route into larger networks",
                limits::VPN_RANGES
            )));
        }
        device.configure(subnets, &[])?;
        Ok(Arc::new(Self {
            device,
            subnets: subnets.to_vec(),
            advertisement: capsules::advertise(&ranges),
            stations,
            table: Mutex::new(Table {
                pools: subnets.iter().copied().map(Pool::new).collect(),
                members: BTreeMap::new(),
            }),
            reporter: Reporter::default(),
            status,
        }))
    }

    pub(super) fn addresses(&self) -> &[IpNet] {
        &self.subnets
    }

    /// Carries packets from the device to their clients, until the device fails.
    pub(super) async fn route(self: Arc<Self>) -> Error {
        pump(&*self.device, |batch| {
            let packets = batch.iter().filter_map(|bytes| Packet::parse(bytes));
            let packets: Vec<_> = packets
                .filter(|packet| is_routable(packet.destination))
                .collect();
            for run in packets.chunk_by(|a, b| a.destination == b.destination) {
                let bounce = |message: &[u8]| self.device.write(&[message]);
                if let Some(member) = self.member(run[0].destination) {
                    member.port.send(run, bounce);
                    continue;
                }
                self.status.count(Dropped::Undeliverable, run.len());
                if let Some(message) =
                    self.reporter
                        .report(&run[0], Problem::NoRoute, run[0].destination)
                {
                    bounce(&message);
                }
            }
        })
        .await
    }

    /// The PSP socket at the address to which the client has connected.
    fn station_for(&self, connection: &Connection) -> Option<Arc<Station>> {
        let (local, remote) = (connection.local_ip(), connection.remote_address());
        let at = |suits: &dyn Fn(IpAddr) -> bool| {
            self.stations
                .iter()
                .find(|station| suits(station.address.ip().to_canonical()))
        };
        at(&|ip| Some(ip) == local)
            .or_else(|| at(&|ip| ip == unspecified(remote.ip())))
            .or_else(|| at(&|ip| ip.is_unspecified()))
            .filter(|_| connection.tcpls().is_none())
            .cloned()
    }

    fn member(&self, address: IpAddr) -> Option<Arc<Member>> {
        lock(&self.table).members.get(&address).cloned()
    }
}
