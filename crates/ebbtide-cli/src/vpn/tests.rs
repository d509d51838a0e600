//! A hub and its clients over loopback, with channels for devices.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, Once};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::Parser;
use ebbtide::psp::{Association, Device as _, MasterKeys, NextHeader, Receiver, Sender, Version};
use ebbtide::{Connection, Endpoint};
use ebbtide_h3::{Body, Capsule, CapsuleReceiver, CapsuleSender, Code, Config, Peer, Server};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Request, Response};
use ipnet::IpNet;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::capsules::{self, Address, Message};
use super::packet::{self, Packet, checksum};
use super::{Device, Hub, LEASE, VpnArgs, client, psp};
use crate::args::{Cli, Command, CommonArgs, OutputArgs};
use crate::client::Uplink;
use crate::client::opener::Wish;
use crate::error::{Error, Kind, Result};
use crate::serve::Tunnels;
use crate::serve::host::{self, Credentials, quic_config};
use crate::tls::{self, Identity};
use crate::tunnel::{Dropped, Status, datagram, lock};
use crate::{console, limits, protocol};

const UDP: u8 = 17;

/// The deadline only keeps a hang from lasting for ever.
fn run(test: impl Future<Output = ()>) {
    static QUIET: Once = Once::new();
    let quiet = true;
    QUIET.call_once(|| {
        console::configure(&OutputArgs {
            quiet,
            ..OutputArgs::default()
        })
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let test = async { timeout(Duration::from_secs(180), test).await };
    LocalSet::new()
        .block_on(&runtime, test)
        .expect("the test hangs");
}

async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    loop {
        match check() {
            Some(found) => return found,
            None => sleep(Duration::from_millis(2)).await,
        }
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn udp(from: &str, to: &str, length: usize) -> Vec<u8> {
    let header = if from.contains(':') { 40 } else { 20 };
    packet::build(ip(from), ip(to), UDP, &vec![7; length - header])
}

/// The type, code and MTU of an ICMP message whose checksum is right.
fn icmp(bytes: &[u8]) -> (u8, u8, usize) {
    let (protocol, message) = Packet::parse(bytes).unwrap().upper_layer().unwrap();
    let length = (message.len() as u16).to_be_bytes();
    match protocol {
        1 => assert_eq!(checksum(&[message]), 0),
        _ => assert_eq!(checksum(&[&bytes[8..40], &length, &[0, 58], message]), 0),
    }
    (
        message[0],
        message[1],
        u16::from_be_bytes([message[6], message[7]]).into(),
    )
}

/// Stands in for a system and its TUN device.
struct System {
    routed: (
        mpsc::UnboundedSender<Vec<u8>>,
        Mutex<mpsc::UnboundedReceiver<Vec<u8>>>,
    ),
    received: Mutex<Vec<Vec<u8>>>,
    settings: Mutex<(Vec<IpNet>, Vec<IpNet>)>,
    /// Addresses and routes in here cannot be set.
    forbidden: Mutex<Option<IpNet>>,
}

impl System {
    fn new() -> Arc<Self> {
        let (sender, receiver) = mpsc::unbounded_channel();
        Arc::new(Self {
            routed: (sender, receiver.into()),
            received: Mutex::default(),
            settings: Mutex::default(),
            forbidden: Mutex::default(),
        })
    }

    fn addresses(&self) -> Vec<IpAddr> {
        lock(&self.settings).0.iter().map(IpNet::addr).collect()
    }

    /// Repeats `packet`, which a busy machine may drop, until `other` gets something that `suits`.
    async fn send_until(
        &self,
        packet: &[u8],
        other: &Self,
        suits: impl Fn(&[u8]) -> bool,
    ) -> Vec<u8> {
        lock(&other.received).clear();
        loop {
            self.routed.0.send(packet.to_vec()).unwrap();
            sleep(Duration::from_millis(20)).await;
            if let Some(found) = lock(&other.received).drain(..).find(|bytes| suits(bytes)) {
                return found;
            }
        }
    }

    async fn reaches(&self, other: &Self, packet: &[u8]) {
        self.send_until(packet, other, |bytes| bytes == packet)
            .await;
    }

    /// The ICMP message that quotes `packet`.
    async fn hears_about(&self, packet: &[u8]) -> (u8, u8, usize) {
        let quotes = |bytes: &[u8]| bytes.windows(48).skip(1).any(|part| *part == packet[..48]);
        icmp(&self.send_until(packet, self, quotes).await)
    }
}

impl Device for System {
    fn name(&self) -> &str {
        "test"
    }

    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        deliver: &mut dyn FnMut(&[&[u8]]),
    ) -> Poll<io::Result<()>> {
        let packet = std::task::ready!(lock(&self.routed.1).poll_recv(cx));
        deliver(&[&packet.unwrap()]);
        Poll::Ready(Ok(()))
    }

    fn write(&self, packets: &[&[u8]]) {
        lock(&self.received).extend(packets.iter().map(|packet| packet.to_vec()));
    }

    fn configure(&self, addresses: &[IpNet], routes: &[IpNet]) -> Result<()> {
        let forbidden = *lock(&self.forbidden);
        if forbidden.is_some_and(|all| addresses.iter().chain(routes).any(|net| all.contains(net)))
        {
            return Err(Error::new(Kind::Device, "the system refuses"));
        }
        *lock(&self.settings) = (addresses.to_vec(), routes.to_vec());
        Ok(())
    }
}

#[derive(Clone)]
struct Vpn {
    system: Arc<System>,
    status: Arc<Status>,
    tunnels: Arc<Tunnels>,
    credentials: Arc<Credentials>,
    endpoint: Endpoint,
    station: Arc<psp::Station>,
    /// Of each request, in order.
    connections: Arc<Mutex<Vec<Connection>>>,
}

impl Vpn {
    fn dual_stack() -> Self {
        Self::new(&["10.7.0.1/24", "fd00:7::1/64"], &[], true)
    }

    fn new(subnets: &[&str], routes: &[&str], has_psp: bool) -> Self {
        let parse = |all: &[&str]| {
            all.iter()
                .map(|net| net.parse().unwrap())
                .collect::<Vec<_>>()
        };
        let (system, status) = (System::new(), Arc::<Status>::default());
        let socket = host::open((Ipv4Addr::LOCALHOST, 0).into(), socket2::Type::DGRAM, false);
        let station = psp::Station::new(socket.unwrap(), status.clone()).unwrap();
        let stations = Vec::from_iter(has_psp.then(|| station.clone()));
        let hub = Hub::new(
            system.clone(),
            &parse(subnets),
            &parse(routes),
            stations,
            status.clone(),
        )
        .unwrap();
        tokio::spawn(hub.clone().route());
        let credentials = Credentials::fixed(Identity::temporary().unwrap());
        let common = CommonArgs::default();
        let tls = tls::server_config(credentials.clone(), None, &Default::default()).unwrap();
        let mut config = quic_config(tls, &common).unwrap();
        config.alpn(&[ebbtide_h3::ALPN]);
        let vpn = Self {
            tunnels: Tunnels::new(Vec::new(), Some(hub), status.clone()).into(),
            endpoint: Endpoint::server(config, (Ipv4Addr::LOCALHOST, 0).into()).unwrap(),
            connections: Arc::default(),
            station,
            system,
            status,
            credentials,
        };
        let (service, mut config) = (vpn.clone(), Config::default());
        config.extended_connect(true);
        spawn_local(async move {
            Server::new(config)
                .serve(&service.endpoint.clone(), service)
                .await
        });
        vpn
    }

    fn uplink(&self, flags: &str) -> (Uplink, VpnArgs, Option<psp::Plan>) {
        let (address, pin) = (self.endpoint.local_addr().unwrap(), self.credentials.pin());
        let line = format!("ebbtide vpn {address} --pin {pin} --timeout 0 {flags}");
        let Command::Vpn(mut args) = Cli::parse_from(line.split_whitespace()).command else {
            unreachable!()
        };
        let psp = psp::Plan::of(&mut args).unwrap();
        let uplink = Uplink::new(
            args.url.as_ref().unwrap(),
            &args.client,
            &args.common,
            |_| {},
            Arc::default(),
        );
        (uplink.unwrap(), args, psp)
    }

    async fn join(&self, flags: &str) -> Arc<System> {
        self.join_as(System::new(), flags).await
    }

    async fn join_as(&self, system: Arc<System>, flags: &str) -> Arc<System> {
        let (uplink, args, psp) = self.uplink(flags);
        let device = system.clone();
        spawn_local(async move {
            let error = client::run(&uplink, device, &args, psp, Arc::default()).await;
            eprintln!("a client has ended: {error}");
        });
        until(|| (!system.addresses().is_empty()).then_some(())).await;
        system
    }

    /// A tunnel without a client behind it, and the answer to its request for `wish`.
    async fn open(
        &self,
        lease: &'static str,
        wish: &str,
    ) -> (CapsuleSender, CapsuleReceiver, IpAddr) {
        let (uplink, ..) = self.uplink("");
        uplink.connect().await.unwrap();
        let fields = HeaderMap::from_iter([(LEASE, HeaderValue::from_static(lease))]);
        let (tunnel, _) = uplink.opener().open(Wish::Ip(&fields)).await.unwrap();
        let (mut sender, mut receiver) = tunnel.into_capsules();
        let (request, prefix) = (9u8.into(), ip(wish).into());
        sender
            .send_capsule(capsules::request(&[Address { request, prefix }]))
            .await
            .unwrap();
        loop {
            let capsule = receiver.recv().await.unwrap().unwrap();
            if let Some(Message::Assign(answer)) = Message::decode(&capsule) {
                assert_eq!(answer[0].request, request);
                return (sender, receiver, answer[0].prefix.addr());
            }
        }
    }
}

impl tower_service::Service<Request<Body>> for Vpn {
    type Response = Response<protocol::Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (vpn, (head, _)) = (self.clone(), request.into_parts());
        lock(&vpn.connections).push(head.extensions.get::<Peer>().unwrap().connection().clone());
        Box::pin(async move { Ok(vpn.tunnels.answer(&head, &vpn.credentials).await.unwrap()) })
    }
}

#[test]
fn clients_reach_the_server_and_each_other_in_both_ip_versions() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (one, two) = (vpn.join("").await, vpn.join("--address 10.7.0.40").await);
        assert_eq!(one.addresses(), [ip("10.7.0.2"), ip("fd00:7::2")]);
        assert_eq!(two.addresses(), [ip("10.7.0.40"), ip("fd00:7::3")]);
        for [server, first, second] in [
            ["10.7.0.1", "10.7.0.2", "10.7.0.40"],
            ["fd00:7::1", "fd00:7::2", "fd00:7::3"],
        ] {
            one.reaches(&vpn.system, &udp(first, server, 1400)).await;
            vpn.system.reaches(&two, &udp(server, second, 1400)).await;
            let sent = udp(first, second, 100);
            let hopped = Packet::parse(&sent).unwrap().forwarded().unwrap();
            one.send_until(&sent, &two, |bytes| bytes == hopped).await;
        }
        assert_eq!(
            one.hears_about(&udp("10.7.0.2", "10.7.0.99", 60)).await,
            (3, 1, 0)
        );
    });
}

#[test]
fn a_client_cannot_take_or_send_from_anothers_address() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (one, two) = (vpn.join("").await, vpn.join("--address 10.7.0.2").await);
        assert_eq!(two.addresses()[0], ip("10.7.0.3"));
        for [source, server] in [["10.7.0.2", "10.7.0.1"], ["fd00:7::2", "fd00:7::1"]] {
            let before = vpn.status.dropped(Dropped::ForeignSource);
            while vpn.status.dropped(Dropped::ForeignSource) == before {
                two.routed.0.send(udp(source, server, 100)).unwrap();
                sleep(Duration::from_millis(20)).await;
            }
        }
        assert!(lock(&vpn.system.received).is_empty() && lock(&one.received).is_empty());
    });
}

#[test]
fn a_client_keeps_its_addresses_across_a_reconnection() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (_first, _, _) = vpn.open("first", "0.0.0.0").await;
        let client = vpn.join("").await;
        let before = client.addresses();
        for connection in lock(&vpn.connections).drain(..) {
            connection.close(Code::INTERNAL_ERROR.into(), b"");
        }
        until(|| lock(&vpn.connections).pop()).await;
        client
            .reaches(&vpn.system, &udp("10.7.0.3", "10.7.0.1", 100))
            .await;
        assert_eq!(client.addresses(), before);
        // The client that has not come back is still waited for.
        assert_eq!(vpn.open("third", "10.7.0.2").await.2, ip("10.7.0.4"));
    });
}

#[test]
fn a_client_displaces_its_own_dead_tunnel() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (_sender, mut old, address) = vpn.open("secret", "0.0.0.0").await;
        let (_sender, mut new, again) = vpn.open("secret", "0.0.0.0").await;
        assert_eq!(again, address);
        assert!(!matches!(old.recv().await, Ok(Some(_))));
        let packet = udp("10.7.0.1", "10.7.0.2", 100);
        tokio::select! {
            arrived = new.recv() => assert_eq!(arrived.unwrap().unwrap().value[1..], packet),
            _ = vpn.system.send_until(&packet, &vpn.system, |_| false) => {}
        }
    });
}

#[test]
fn a_narrow_path_says_packet_too_big_and_still_carries_1280_bytes_of_ipv6() {
    run(async {
        let vpn = Vpn::dual_stack();
        let client = vpn.join("--max-udp-payload 1200").await;
        let (kind, code, mtu) = client.hears_about(&udp("10.7.0.2", "10.7.0.1", 1400)).await;
        assert!(
            (kind, code) == (3, 4) && (1100..1200).contains(&mtu),
            "{kind} {code} {mtu}"
        );
        client
            .reaches(&vpn.system, &udp("10.7.0.2", "10.7.0.1", mtu))
            .await;
        assert_eq!(
            client
                .hears_about(&udp("fd00:7::2", "fd00:7::1", 1281))
                .await,
            (2, 0, 1280)
        );
        client
            .reaches(&vpn.system, &udp("fd00:7::2", "fd00:7::1", 1280))
            .await;
        vpn.system
            .reaches(&client, &udp("fd00:7::1", "fd00:7::2", 1280))
            .await;

        let mut divisible = udp("10.7.0.2", "10.7.0.1", 1400);
        divisible[6] = 0;
        packet::seal_v4_header(&mut divisible);
        client.reaches(&vpn.system, &divisible).await;
    });
}

#[test]
fn malformed_capsules_and_packets_are_dropped_and_counted() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (mut sender, _receiver, _) = vpn.open("secret", "0.0.0.0").await;
        let good = udp("10.7.0.2", "10.7.0.1", 100);
        let mut damaged = good.clone();
        damaged[8] ^= 1;
        let datagram =
            |context: u8, packet: &[u8]| (Capsule::DATAGRAM, [&[context], packet].concat());
        for (kind, value) in [
            (2, vec![]),
            (1, vec![1, 5]),
            (3, vec![0; 100_000]),
            (0x2a, vec![1, 2, 3]),
            (Capsule::DATAGRAM, vec![]),
            datagram(0, &good[..99]),
            datagram(0, &damaged),
            datagram(2, &good),
            datagram(0, &good),
        ] {
            sender
                .send_capsule(Capsule::new(kind, Bytes::from(value)))
                .await
                .unwrap();
        }
        assert_eq!(until(|| lock(&vpn.system.received).pop()).await, good);
        assert!(lock(&vpn.system.received).is_empty());
        assert_eq!(vpn.status.dropped(Dropped::MalformedCapsule), 3);
        assert_eq!(vpn.status.dropped(Dropped::MalformedPacket), 4);
    });
}

#[test]
fn routes_are_the_servers_and_the_clients_own_less_the_servers_address() {
    run(async {
        let vpn = Vpn::new(&["10.7.0.1/24"], &["0.0.0.0/0"], false);
        let client = vpn.join("--accept-routes --route fd00:9::/64").await;
        let routes = lock(&client.settings).1.clone();
        let is_routed = |text| routes.iter().any(|route| route.contains(&ip(text)));
        assert!(
            ["10.7.0.1", "192.0.2.1", "127.0.0.2", "fd00:9::1"]
                .into_iter()
                .all(is_routed)
        );
        assert!(!is_routed("127.0.0.1") && !is_routed("fd00:8::1"));
        let wary = vpn.join("").await;
        assert!(
            lock(&wary.settings)
                .1
                .iter()
                .all(|route| route.prefix_len() == 24)
        );
    });
}

#[test]
fn a_full_subnet_gives_a_clear_error() {
    run(async {
        let vpn = Vpn::new(&["10.7.0.1/30"], &[], false);
        let _only = vpn.join("").await;
        let (uplink, args, psp) = vpn.uplink("");
        let error = client::run(&uplink, System::new(), &args, psp, Arc::default()).await;
        assert_eq!(error.kind, Kind::Busy, "{error}");
    });
}

#[test]
fn psp_carries_the_packets_and_outlasts_both_master_keys() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (client, plain) = (vpn.join("--transport psp").await, vpn.join("").await);
        let connection = lock(&vpn.connections)[0].clone();
        for _ in 0..3 {
            for [own, server] in [["10.7.0.2", "10.7.0.1"], ["fd00:7::2", "fd00:7::1"]] {
                client.reaches(&vpn.system, &udp(own, server, 1100)).await;
                vpn.system.reaches(&client, &udp(server, own, 1100)).await;
            }
            vpn.station.keys.rotate();
        }
        let before = connection.paths()[0].bytes_received;
        for _ in 0..20 {
            client
                .reaches(&vpn.system, &udp("10.7.0.2", "10.7.0.1", 1100))
                .await;
        }
        assert!(connection.paths()[0].bytes_received - before < 10 * 1100);
        let across = udp("10.7.0.3", "10.7.0.2", 100);
        plain
            .send_until(&across, &client, |bytes| bytes[12..] == across[12..])
            .await;
    });
}

#[test]
fn psp_drops_and_counts_replays_and_forgeries_and_renews_a_worn_key() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (mut tunnel, mut answers, _) = vpn.open("secret", "0.0.0.0").await;
        let keys = Arc::new(MasterKeys::random());
        let key = [&[0, 0][..], &keys.issue(Version::Aes128Gcm).to_bytes()].concat();
        tunnel
            .send_capsule(Capsule::new(0xebb7_1df8, key.into()))
            .await
            .unwrap();
        let answer = answers.recv().await.unwrap().unwrap().value;
        assert_eq!(answer[..2], vpn.station.address.port().to_be_bytes());
        let mut sender = Sender::new(&*keys, Association::from_bytes(&answer[2..]).unwrap());
        let mut seal = |next, packet: &[u8]| {
            let mut sealed = vec![0; packet.len() + ebbtide::psp::OVERHEAD];
            sender
                .seal(Instant::now(), next, packet, &mut sealed)
                .unwrap();
            sealed
        };
        let good = udp("10.7.0.2", "10.7.0.1", 100);
        let (first, mut forged) = (seal(NextHeader::IPV4, &good), seal(NextHeader::IPV4, &good));
        forged[50] ^= 1;
        let foreign = seal(NextHeader::IPV4, &udp("10.7.0.9", "10.7.0.1", 100));
        let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
        for datagram in [&first, &first, &forged, &vec![0; 5], &foreign] {
            socket.send_to(datagram, vpn.station.address).await.unwrap();
        }

        let mut reply = [0; 1500];
        let length = socket.recv(&mut reply).await.unwrap();
        let opened = Receiver::new(keys).open(&mut reply[..length]).unwrap();
        assert_eq!(icmp(opened.payload), (3, 13, 0));
        assert_eq!(*lock(&vpn.system.received), [good]);
        let causes = [Dropped::Replayed, Dropped::Forged, Dropped::ForeignSource];
        assert_eq!(causes.map(|cause| vpn.status.dropped(cause)), [1, 2, 1]);

        tunnel
            .send_capsule(Capsule::new(0xebb7_1df9, Bytes::new()))
            .await
            .unwrap();
        let renewed = answers.recv().await.unwrap().unwrap();
        assert!(renewed.kind == 0xebb7_1df8 && renewed.value != answer);
    });
}

#[test]
fn psp_is_used_or_the_client_fails() {
    run(async {
        let vpn = Vpn::new(&["10.7.0.1/24"], &[], false);
        let (uplink, args, psp) = vpn.uplink("--transport psp");
        let error = client::run(&uplink, System::new(), &args, psp, Arc::default()).await;
        assert!(
            error.message.contains("start the server with --psp"),
            "{error}"
        );
    });
}

/// Nothing can leave while this test holds the thread, as on a path that has stalled.
#[test]
fn packets_that_would_wait_long_are_dropped_and_counted() {
    run(async {
        let vpn = Vpn::dual_stack();
        for size in [1000, 1280] {
            let (uplink, ..) = vpn.uplink("--max-udp-payload 1200");
            uplink.connect().await.unwrap();
            let opened = uplink.opener().open(Wish::Ip(&HeaderMap::new())).await;
            let ((tunnel, connection), status) = (opened.unwrap(), Arc::<Status>::default());
            let (outlet, _inlet) = datagram::open(tunnel, connection.clone(), status.clone());
            outlet.send(&[&vec![0; size][..]; 100]);
            std::thread::sleep(2 * (limits::QUEUE_DELAY + connection.rtt()));
            let dropped =
                || status.dropped(Dropped::Queued) + connection.stats().datagrams_dropped_sending;
            until(|| (dropped() == 100).then_some(())).await;
        }
    });
}

#[test]
fn a_client_fails_rather_than_let_traffic_pass_a_route_that_it_cannot_set() {
    run(async {
        let vpn = Vpn::dual_stack();
        let without = |network: &str| {
            let system = System::new();
            *lock(&system.forbidden) = Some(network.parse().unwrap());
            system
        };
        for (forbidden, route) in [("192.0.2.0/24", "192.0.2.0/24"), ("::/0", "::/0")] {
            let (uplink, args, psp) = vpn.uplink(&format!("--route {route}"));
            let error = client::run(&uplink, without(forbidden), &args, psp, Arc::default()).await;
            assert_eq!(error.kind, Kind::Device, "{error}");
        }
        let only_v4 = vpn.join_as(without("::/0"), "--route 192.0.2.0/24").await;
        assert!(only_v4.addresses().iter().all(IpAddr::is_ipv4));
        assert!(
            lock(&only_v4.settings)
                .1
                .contains(&"192.0.2.0/24".parse().unwrap())
        );
    });
}

#[test]
fn a_client_joins_again_when_psp_stops_getting_through() {
    run(async {
        let vpn = Vpn::dual_stack();
        let client = vpn.join("--transport psp").await;
        let packet = udp("10.7.0.2", "10.7.0.1", 100);
        client.reaches(&vpn.system, &packet).await;
        lock(&vpn.connections).clear();
        vpn.station.forget_all();
        until(|| lock(&vpn.connections).pop()).await;
        client.reaches(&vpn.system, &packet).await;
    });
}

/// A second sender under one key would repeat its IVs.
#[test]
fn a_key_that_is_sent_again_is_not_used_again() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (mut tunnel, mut answers, _) = vpn.open("secret", "0.0.0.0").await;
        let keys = Arc::new(MasterKeys::random());
        let [old, new] = [(); 2].map(|()| keys.issue(Version::Aes128Gcm));
        for key in [&old, &new, &new, &old] {
            let value = [&[0, 0][..], &key.to_bytes()].concat();
            let capsule = Capsule::new(0xebb7_1df8, value.into());
            tunnel.send_capsule(capsule).await.unwrap();
        }
        until(|| (vpn.status.dropped(Dropped::MalformedCapsule) == 2).then_some(())).await;

        let answer = answers.recv().await.unwrap().unwrap().value;
        let mut sender = Sender::new(&*keys, Association::from_bytes(&answer[2..]).unwrap());
        let mut dummy = [0; ebbtide::psp::OVERHEAD];
        sender
            .seal(Instant::now(), NextHeader::NONE, &[], &mut dummy)
            .unwrap();
        let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
        socket.send_to(&dummy, vpn.station.address).await.unwrap();
        let length = socket.recv(&mut dummy).await.unwrap();
        let echo = Receiver::new(keys).open(&mut dummy[..length]).unwrap();
        assert_eq!(echo.header.spi, new.spi());
    });
}

#[test]
fn a_peers_latest_psp_keys_cannot_be_used_again() {
    run(async {
        let (vpn, keys) = (Vpn::dual_stack(), MasterKeys::random());
        let (mut tunnel, mut answers, address) = vpn.open("secret", "0.0.0.0").await;
        let key = || [&[0, 0][..], &keys.issue(Version::Aes128Gcm).to_bytes()].concat();
        let keys = Vec::from_iter((0..65).map(|_| key()));
        // The second key is still remembered, and the first is not.
        for (sent, refused) in [(&keys[..], 0), (&keys[1..2], 1), (&keys[..1], 1)] {
            for key in sent {
                tunnel
                    .send_capsule(Capsule::new(0xebb7_1df8, key.clone().into()))
                    .await
                    .unwrap();
            }
            // Capsules are handled in order.
            let (request, prefix) = (9u8.into(), address.into());
            tunnel
                .send_capsule(capsules::request(&[Address { request, prefix }]))
                .await
                .unwrap();
            let is_answer = |capsule| matches!(Message::decode(&capsule), Some(Message::Assign(_)));
            while !is_answer(answers.recv().await.unwrap().unwrap()) {}
            assert_eq!(vpn.status.dropped(Dropped::MalformedCapsule), refused);
        }
    });
}

#[test]
fn psp_packets_that_nobody_takes_are_dropped_and_counted() {
    run(async {
        let vpn = Vpn::dual_stack();
        let (uplink, ..) = vpn.uplink("");
        uplink.connect().await.unwrap();
        let opened = uplink.opener().open(Wish::Ip(&HeaderMap::new())).await;
        let (tunnel, connection) = opened.unwrap();
        let halves = datagram::open(tunnel, connection.clone(), Arc::default());
        let station = Some(vpn.station.clone());
        let (port, _unread) = super::port::Port::open(halves, &connection, station, Arc::default());
        (0..100).for_each(|_| port.psp.as_ref().unwrap().deliver(vec![Bytes::new()]));
        assert_eq!(vpn.status.dropped(Dropped::Queued), 100 - 64);
    });
}
