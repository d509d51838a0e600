//! One client of a VPN. Its device, addresses and routes outlive any one tunnel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use ebbtide::Connection;
use ebbtide_h3::{Capsule, Code};
use http::HeaderMap;
use ipnet::IpNet;
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};

use super::capsules::{self, Address, Message};
use super::packet::{Packet, is_routable};
use super::port::Port;
use super::{Device, LEASE, VpnArgs, pump, routes};
use crate::client::Uplink;
use crate::client::opener::{Opener, Wish};
use crate::error::{Error, Kind, Result};
use crate::tunnel::datagram::{self, Arrival, Inlet};
use crate::tunnel::{Dropped, Status, lock};
use crate::{console, limits, protocol, token, transport};

struct Client {
    device: Arc<dyn Device>,
    /// Empty between tunnels.
    port: Mutex<Option<Arc<Port>>>,
    settings: watch::Sender<Settings>,
    status: Arc<Status>,
}

/// What the server has said last.
#[derive(Clone, Default, PartialEq)]
struct Settings {
    addresses: Vec<IpNet>,
    routes: Vec<IpNet>,
}

/// Ends only with an error.
pub(super) async fn run(
    uplink: &Uplink,
    device: Arc<dyn Device>,
    args: &VpnArgs,
    status: Arc<Status>,
) -> Error {
    let connection = match uplink.connect().await {
        Ok(connection) => connection,
        Err(error) => return error,
    };
    let client = Arc::new(Client {
        device,
        port: Mutex::default(),
        settings: watch::Sender::default(),
        status,
    });
    // Tasks of their own, so that a packet wakes nothing else.
    let mut tasks = JoinSet::new();
    tasks.spawn(client.clone().send_packets());
    tasks.spawn(
        client
            .clone()
            .stay_joined(uplink.opener(), args.address.clone()),
    );
    tokio::select! {
        error = uplink.maintain() => error,
        error = client.configure(uplink, &args.route, connection) => error,
        Some(Ok(error)) = tasks.join_next() => error,
    }
}

impl Client {
    /// Keeps the device in step with the settings, and its routes clear of the server.
    async fn configure(&self, uplink: &Uplink, own_routes: &[IpNet], first: Connection) -> Error {
        let (mut settings, mut first) = (self.settings.subscribe(), Some(transport::name(&first)));
        let mut applied = (Settings::default(), Vec::new());
        loop {
            _ = timeout(limits::RELOAD_INTERVAL, settings.changed()).await;
            let wanted = (settings.borrow_and_update().clone(), uplink.server_ips());
            let (Settings { addresses, routes }, spared) = &wanted;
            if wanted == applied || (addresses.is_empty() && first.is_some()) {
                continue;
            }
            let (name, networks) = (self.device.name(), [routes, own_routes].concat());
            let routes = routes::around(networks.iter().copied(), spared);
            // A system without IPv6 still has a use for IPv4.
            if let Err(error) = self.device.configure(addresses, &routes) {
                self.status.warn(error);
            }
            for address in addresses
                .iter()
                .filter(|new| !applied.0.addresses.contains(new))
            {
                console::note(format_args!("address {} on {name}", address.addr()));
            }
            if let Some(transport) = first.take()
                && let Err(error) = console::json(&json!({
                    "ok": true,
                    "interface": name,
                    "addresses": addresses.iter().map(IpNet::addr).collect::<Vec<_>>(),
                    "routes": networks.iter().map(IpNet::to_string).collect::<Vec<_>>(),
                    "transport": transport,
                }))
            {
                return error;
            }
            applied = wanted;
        }
    }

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

    /// Opens one tunnel after another. Only a failure of the first is final.
    async fn stay_joined(self: Arc<Self>, opener: Opener, mut wishes: Vec<IpAddr>) -> Error {
        let fields = match token::random() {
            Ok(secret) => HeaderMap::from_iter([(LEASE, protocol::value(secret))]),
            Err(error) => return error,
        };
        let mut has_joined = false;
        loop {
            match self.join(&opener, &fields, &wishes).await {
                Ok((port, mut inlet, connection)) => {
                    has_joined = true;
                    wishes = self
                        .settings
                        .borrow()
                        .addresses
                        .iter()
                        .map(IpNet::addr)
                        .collect();
                    *lock(&self.port) = Some(port.clone());
                    tokio::select! {
                        () = self.receive(&port, &mut inlet) => sleep(limits::MIN_BACKOFF).await,
                        // An abort is no goodbye, so the server keeps the addresses.
                        () = opener.replaced(&connection) => port.outlet.abort(Code::REQUEST_CANCELLED),
                    }
                    *lock(&self.port) = None;
                }
                Err(error) if has_joined => {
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
    ) -> Result<(Arc<Port>, Inlet, Connection)> {
        let server = &opener.server;
        let (tunnel, connection) = opener.open(Wish::Ip(fields)).await?;
        let (outlet, mut inlet) = datagram::open(tunnel, connection.clone(), self.status.clone());
        outlet.send_capsule(request(wishes)).await;
        let assigned = async {
            loop {
                match inlet.recv().await {
                    Ok(Arrival::Capsule(capsule)) => match self.decode(&capsule) {
                        Some(Message::Assign(addresses)) => return Some(addresses),
                        message => self.apply(message),
                    },
                    Ok(Arrival::Payloads(_)) => {}
                    Ok(Arrival::End) | Err(_) => return None,
                }
            }
        };
        let Ok(Some(addresses)) = timeout(limits::TUNNEL_PATIENCE, assigned).await else {
            let message = format!("{server} assigned no address; check the network, and its log");
            return Err(Error::new(Kind::Protocol, message));
        };
        if usable(&addresses).is_empty() {
            let message = format!("{server} has no address left; give it a larger --subnet");
            return Err(Error::new(Kind::Busy, message));
        }
        for wish in wishes
            .iter()
            .filter(|wish| !usable(&addresses).contains(&IpNet::from(**wish)))
        {
            console::warn(format_args!(
                "{server} cannot give this client the address {wish}"
            ));
        }
        self.apply(Some(Message::Assign(addresses)));
        Ok((
            Arc::new(Port::new(outlet, self.status.clone())),
            inlet,
            connection,
        ))
    }

    /// Until the tunnel ends.
    async fn receive(&self, port: &Port, inlet: &mut Inlet) {
        let mut ticks = interval(limits::VPN_MTU_SETTLING);
        loop {
            tokio::select! {
                biased;
                arrival = inlet.recv() => match arrival {
                    Ok(Arrival::Payloads(payloads)) => self.on_packets(&payloads),
                    Ok(Arrival::Capsule(capsule)) => match self.decode(&capsule) {
                        Some(Message::Request(wishes)) => port.outlet.send_capsule(refusal(wishes)).await,
                        message => self.apply(message),
                    },
                    Ok(Arrival::End) | Err(_) => return,
                },
                _ = ticks.tick() => port.watch_mtu(),
            }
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
            Some(Message::Routes(ranges)) => {
                settings.routes = routes::networks(&ranges).take(limits::VPN_RANGES).collect();
            }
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
        wish.prefix = capsules::unspecified(wish.prefix.addr()).into();
    }
    capsules::assign(&wishes)
}

fn usable(assigned: &[Address]) -> Vec<IpNet> {
    let prefixes = assigned.iter().map(|address| address.prefix);
    prefixes
        .filter(|prefix| is_routable(prefix.addr()))
        .collect()
}
