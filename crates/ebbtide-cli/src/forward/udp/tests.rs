//! The bounds of a forwarded port and of its tunnels.

use std::convert::Infallible;
use std::task::{Context, Poll};
use std::time::Duration;

use ebbtide_h3::{Body, Config, Server};
use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::time::{self, timeout};

use super::*;
use crate::args::{ClientArgs, CommonArgs};
use crate::client::Uplink;
use crate::serve::Tunnels;
use crate::serve::host::Credentials;
use crate::testing::{self, LOOPBACK};
use crate::{protocol, tunnel};

#[derive(Clone)]
struct Proxy(Arc<Tunnels>, Arc<Credentials>);

impl tower_service::Service<Request<Body>> for Proxy {
    type Response = Response<protocol::Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (Self(tunnels, credentials), (head, _)) = (self.clone(), request.into_parts());
        Box::pin(async move { Ok(tunnels.answer(&head, &credentials).await.unwrap()) })
    }
}

/// A lane to a silent target, whose uplink has yet to connect.
struct Rig {
    lane: Arc<Lane>,
    uplink: Uplink,
    tunnels: Arc<Tunnels>,
    _target: std::net::UdpSocket,
}

impl Rig {
    fn new() -> Self {
        let _target = std::net::UdpSocket::bind(LOOPBACK).unwrap();
        let target: tunnel::Target = _target.local_addr().unwrap().to_string().parse().unwrap();
        let tunnels = Arc::new(Tunnels::new(vec![target.clone()], None, Arc::default()));
        let (endpoint, credentials) =
            testing::server(testing::patient().max_udp_payload(1200).clone());
        let url = endpoint.local_addr().unwrap().to_string().parse().unwrap();
        let (proxy, config) = (
            Proxy(tunnels.clone(), credentials),
            Config::default().extended_connect(true).clone(),
        );
        tokio::spawn(async move { Server::new(config).serve(&endpoint, proxy).await });

        let client = ClientArgs {
            insecure: true,
            timeout: Some(Duration::ZERO),
            ..ClientArgs::default()
        };
        let uplink = Uplink::new(
            &url,
            &client,
            &CommonArgs::default(),
            |_| {},
            Arc::default(),
        )
        .unwrap();
        let lane = Arc::new(Lane {
            target,
            opener: uplink.opener(),
            status: Arc::default(),
        });
        Self {
            lane,
            uplink,
            tunnels,
            _target,
        }
    }

    async fn connected() -> Self {
        let rig = Self::new();
        rig.uplink.connect().await.unwrap();
        rig
    }

    async fn open(&self) -> crate::error::Result<(Outlet, datagram::Inlet)> {
        let (tunnel, connection) = self.lane.opener.open(Wish::Udp(&self.lane.target)).await?;
        Ok(datagram::open(tunnel, connection, self.lane.status.clone()))
    }

    fn dropped(&self) -> u64 {
        self.lane.status.dropped(Dropped::Queued)
    }
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_that_does_not_open_is_given_up() {
    let (rig, start) = (Rig::new(), time::Instant::now());
    assert!(rig.lane.open(Wish::Udp(&rig.lane.target)).await.is_none());
    assert_eq!(start.elapsed().as_secs(), 30);
}

#[tokio::test]
async fn a_full_server_refuses_a_tunnel_until_another_has_ended() {
    let rig = Rig::connected().await;
    let _others = rig
        .tunnels
        .places
        .try_acquire_many(limits::TUNNELS as u32 - 1)
        .unwrap();
    let last = rig.open().await.unwrap();
    let refusal = rig.open().await.err().unwrap();
    assert!(refusal.message.contains("503"), "{refusal}");
    drop(last);
    drop(rig.tunnels.places.acquire().await);
    assert!(rig.open().await.is_ok());
}

#[tokio::test]
async fn a_port_holds_a_mebibyte_while_its_tunnels_open() {
    let (rig, port) = (Rig::new(), UdpSocket::bind(LOOPBACK).await.unwrap());
    let (sender, address) = (
        UdpSocket::bind(LOOPBACK).await.unwrap(),
        port.local_addr().unwrap(),
    );
    tokio::spawn(dispatch(port, rig.lane.clone()));
    let mut sent = 0;
    while rig.dropped() == 0 {
        sent += sender.send_to(&[7; 8000], address).await.unwrap();
        assert!(sent < 4 << 20, "nothing is dropped");
        sleep(Duration::from_millis(1)).await;
    }
    assert!(sent > 1_000_000, "{sent}");
}

#[test]
fn the_sender_that_has_been_silent_longest_makes_way() {
    let (mut flows, start, mut queues) = (HashMap::new(), Instant::now(), Vec::new());
    for port in 0..600 {
        make_room(&mut flows);
        let ((queue, waiting), used) = (
            mpsc::unbounded_channel(),
            start + Duration::from_secs(port.into()),
        );
        flows.insert(SocketAddr::new(LOOPBACK.ip(), port), Flow { queue, used });
        queues.push(waiting);
    }
    let oldest = flows.keys().map(SocketAddr::port).min();
    assert_eq!((flows.len(), oldest), (512, Some(600 - 512)));
}

#[tokio::test]
async fn stale_datagrams_and_a_burst_of_large_ones_are_dropped_and_counted() {
    let rig = Rig::connected().await;
    let (outlet, _inlet) = rig.open().await.unwrap();
    let waiting = |since| Waiting {
        payload: Bytes::new(),
        since,
        _room: Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap(),
    };
    let (stale, fresh) = (
        Instant::now() - limits::UDP_WAIT,
        Instant::now() + Duration::from_secs(600),
    );
    send(&rig.lane, &outlet, &[waiting(stale), waiting(fresh)]);
    assert_eq!(rig.dropped(), 1);
    // Four fit in the queue for capsules.
    outlet.send(&[&vec![0; 60_000][..]; 10]);
    assert_eq!(rig.dropped(), 1 + 6);
}

#[tokio::test]
async fn a_silent_sender_loses_its_tunnel() {
    let rig = Rig::connected().await;
    let socket = Arc::new(UdpSocket::bind(LOOPBACK).await.unwrap());
    let ((_queue, waiting), peer) = (mpsc::unbounded_channel(), socket.local_addr().unwrap());
    let carrying = tokio::spawn(carry(rig.lane.clone(), socket, peer, waiting));
    while rig.tunnels.places.available_permits() == limits::TUNNELS {
        sleep(Duration::from_millis(1)).await;
    }
    time::pause();
    timeout(Duration::from_secs(125), carrying)
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn a_tunnels_connection_outlasts_a_minute_of_silence_and_no_more() {
    let mut transport = ebbtide::TransportConfig::default();
    tunnel::tune(&mut transport);
    let ((server, _), start) = (testing::server(transport.clone()), time::Instant::now());
    let accept = async { server.accept().await.unwrap().await.unwrap() };
    let (_far, near) = tokio::join!(accept, testing::connect(&server, transport));
    time::pause();
    timeout(Duration::from_secs(100), near.closed())
        .await
        .unwrap();
    assert!(start.elapsed().as_secs() >= 60);
}
