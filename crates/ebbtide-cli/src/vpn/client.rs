//! One client of a VPN. Its device, addresses and routes outlive any one tunnel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ebbtide::Connection;
use ebbtide_h3::{Capsule, Code};
use http::HeaderMap;
use ipnet::IpNet;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::capsules::{self, Address, Message};
use super::packet::{Packet, is_routable, unspecified};
use super::port::{Entrance, Port};
use super::psp;
use super::setup::{self, Settings};
use super::{Device, LEASE, VpnArgs, pump};
use crate::client::Uplink;
use crate::client::opener::{Opener, Wish};
use crate::error::{Error, Kind, Result};
use crate::tunnel::datagram::{self, Arrival};
use crate::tunnel::{Dropped, Status, lock};
use crate::{console, limits, protocol, token, transport};

struct Client {
    device: Arc<dyn Device>,
    psp: Option<psp::Plan>,
    /// Empty between tunnels.
    port: Mutex<Option<Arc<Port>>>,
    settings: watch::Sender<Settings>,
    status: Arc<Status>,
}

/// Ends only with an error.
pub(super) async fn run(
    uplink: &Uplink,
    device: Arc<dyn Device>,
    args: &VpnArgs,
    psp: Option<psp::Plan>,
    status: Arc<Status>,
) -> Error {
    let connection = match uplink.connect().await {
        Ok(connection) => connection,
        Err(error) => return error,
    };
    let client = Arc::new(Client {
        device,
        psp,
        port: Mutex::default(),
        settings: watch::Sender::default(),
        status,
    });
    let (settings, transport) = (client.settings.subscribe(), client.transport(&connection));
    let outage = args.client.timeout.filter(|limit| !limit.is_zero());
    // Tasks of their own, so that a packet wakes nothing else.
    let mut tasks = JoinSet::new();
    tasks.spawn(client.clone().send_packets());
    tasks.spawn(
        client
            .clone()
            .stay_joined(uplink.opener(), args.address.clone(), outage),
    );
    tokio::select! {
        error = uplink.maintain() => error,
        Err(error) = setup::follow(settings, &*client.device, uplink, args, transport) => error,
        Some(Ok(error)) = tasks.join_next() => error,
    }
}

impl Client {
    async fn send_packets(self: Arc<Self>) -> Error {
        pump(&*self.device, |batch| {
            let packets = batch.iter().filter_map(|bytes| Packet::parse(bytes));
            let packets: Vec<_> = packets
                .filter(|packet| is_routable(packet.destination))
                .collect();
            let port = lock(&self.port).clone();
            match port {
                Some(port) => port.send(&packets, |message| self.device.write(&[message])),
                None => self.status.count(Dropped::Undeliverable, packets.len()),
            }
        })
        .await
    }

    /// Opens one tunnel after another. A failure is final for the first, or after an `outage`.
    async fn stay_joined(
        self: Arc<Self>,
        opener: Opener,
        mut wishes: Vec<IpAddr>,
        outage: Option<Duration>,
    ) -> Error {
        let fields = match token::random() {
            Ok(secret) => HeaderMap::from_iter([(LEASE, protocol::value(secret))]),
            Err(error) => return error,
        };
        let mut lost_at = None::<Instant>;
        loop {
            match self.join(&opener, &fields, &wishes).await {
                Ok((port, mut entrance, connection)) => {
                    wishes = self
                        .settings
                        .borrow()
                        .addresses
                        .iter()
                        .map(IpNet::addr)
                        .collect();
                    *lock(&self.port) = Some(port.clone());
                    tokio::select! {
                        () = self.receive(&port, &mut entrance) => {}
                        () = opener.replaced(&connection) => {}
                    }
                    // An abort is no goodbye, so the server keeps the addresses.
                    port.outlet.abort(Code::REQUEST_CANCELLED);
                    *lock(&self.port) = None;
                    lost_at = Some(Instant::now());
                    sleep(limits::MIN_BACKOFF).await;
                }
                Err(error)
                    if lost_at
                        .is_some_and(|at| outage.is_none_or(|limit| at.elapsed() < limit)) =>
                {
                    self.status.warn(error);
                    sleep(limits::MAX_BACKOFF).await;
                }
                Err(error) => return error,
            }
        }
    }

    /// Opens a tunnel, and waits for its addresses.
    async fn join(
        &self,
        opener: &Opener,
        fields: &HeaderMap,
        wishes: &[IpAddr],
    ) -> Result<(Arc<Port>, Entrance, Connection)> {
        let (server, status) = (&opener.server, &self.status);
        let (tunnel, connection) = opener.open(Wish::Ip(fields)).await?;
        let station = self
            .psp
            .as_ref()
            .map(|plan| plan.open(&connection, status.clone()));
        let station = station
            .transpose()
            .map_err(|error| Error::io("cannot open a socket for PSP", &error))?;
        let halves = datagram::open(tunnel, connection.clone(), status.clone());
        let (port, mut entrance) = Port::open(halves, &connection, station, status.clone());
        // The server answers in order, so any key of its own comes before the addresses.
        for capsule in port
            .psp
            .iter()
            .map(psp::Link::issue)
            .chain([request(wishes)])
            .collect::<Vec<_>>()
        {
            port.outlet.send_capsule(capsule).await;
        }
        let assigned = timeout(limits::TUNNEL_PATIENCE, self.assignment(&mut entrance)).await;
        let Ok(Some(assigned)) = assigned else {
            let message = format!("{server} assigned no address; check the network, and its log");
            return Err(Error::new(Kind::Protocol, message));
        };
        let addresses = usable(&assigned);
        if addresses.is_empty() {
            let message = format!("{server} has no address left; give it a larger --subnet");
            return Err(Error::new(Kind::Busy, message));
        }
        if let Some(psp) = &port.psp {
            psp.confirm(server).await?;
        }
        for wish in wishes
            .iter()
            .filter(|wish| !addresses.contains(&IpNet::from(**wish)))
        {
            console::warn(format_args!(
                "{server} cannot give this client the address {wish}"
            ));
        }
        self.apply(Some(Message::Assign(assigned)));
        Ok((port, entrance, connection))
    }

    async fn assignment(&self, entrance: &mut Entrance) -> Option<Vec<Address>> {
        loop {
            match entrance.recv().await.ok()? {
                Arrival::Capsule(capsule) => match self.decode(&capsule) {
                    Some(Message::Assign(addresses)) => return Some(addresses),
                    message => self.apply(message),
                },
                Arrival::Payloads(_) => {}
                Arrival::End => return None,
            }
        }
    }

    /// Until the tunnel ends.
    async fn receive(&self, port: &Port, entrance: &mut Entrance) {
        loop {
            match entrance.recv().await {
                Ok(Arrival::Payloads(payloads)) => self.on_packets(&payloads),
                Ok(Arrival::Capsule(capsule)) => match self.decode(&capsule) {
                    Some(Message::Request(wishes)) => {
                        port.outlet.send_capsule(refusal(wishes)).await
                    }
                    message => self.apply(message),
                },
                Ok(Arrival::End) | Err(_) => return,
            }
        }
    }

    fn transport(&self, connection: &Connection) -> String {
        match self.psp {
            Some(_) => "psp".into(),
            None => transport::name(connection),
        }
    }

    /// A client is no router, so it takes only what is addressed to it.
    fn on_packets(&self, payloads: &[Bytes]) {
        let (settings, mut inward) = (self.settings.borrow(), Vec::with_capacity(payloads.len()));
        let is_own = |address| settings.addresses.iter().any(|own| own.contains(&address));
        for payload in payloads {
            match Packet::parse(payload) {
                Some(packet) if is_own(packet.destination) => inward.push(packet.bytes),
                Some(_) => self.status.count(Dropped::Undeliverable, 1),
                None => self.status.count(Dropped::MalformedPacket, 1),
            }
        }
        self.device.write(&inward);
    }

    fn decode(&self, capsule: &Capsule) -> Option<Message> {
        let message = Message::decode(capsule);
        self.status
            .count(Dropped::MalformedCapsule, message.is_none().into());
        message
    }

    fn apply(&self, message: Option<Message>) {
        self.settings.send_modify(|settings| match message {
            Some(Message::Assign(addresses)) => settings.addresses = usable(&addresses),
            Some(Message::Routes(ranges)) => settings.ranges = ranges,
            _ => {}
        });
    }
}

/// Asks for an address of each IP version.
fn request(wishes: &[IpAddr]) -> Capsule {
    let versions: [(u8, IpAddr); 2] = [
        (1, Ipv4Addr::UNSPECIFIED.into()),
        (2, Ipv6Addr::UNSPECIFIED.into()),
    ];
    capsules::request(&versions.map(|(id, any)| {
        let wish = wishes.iter().find(|wish| wish.is_ipv4() == any.is_ipv4());
        Address {
            request: id.into(),
            prefix: wish.copied().unwrap_or(any).into(),
        }
    }))
}

/// A client has no addresses to give, but every request needs an answer.
fn refusal(mut wishes: Vec<Address>) -> Capsule {
    for wish in &mut wishes {
        wish.prefix = unspecified(wish.prefix.addr()).into();
    }
    capsules::assign(&wishes)
}

/// Single addresses, since a wider prefix would bring a route with it.
fn usable(assigned: &[Address]) -> Vec<IpNet> {
    let prefixes = assigned
        .iter()
        .map(|address| IpNet::from(address.prefix.addr()));
    prefixes
        .filter(|prefix| is_routable(prefix.addr()))
        .collect()
}
