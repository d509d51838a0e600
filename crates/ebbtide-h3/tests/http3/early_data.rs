use std::net::SocketAddr;

use axum::{extract::Request, response::IntoResponse};
use ebbtide::{Carrier, Connection};
use ebbtide_h3::{ClientConnection, Config, EarlyData, EarlyRequests, Peer};
use http::StatusCode;
use tokio::{
    io::copy,
    net::{TcpListener, TcpStream, UdpSocket},
    sync::oneshot,
};

use crate::{
    raw::{self, Raw},
    support::*,
};

/// A resumed connection whose handshake stays incomplete until `release` is used.
struct Resumed {
    quic: Connection,
    release: oneshot::Sender<()>,
    calls: Calls,
}

async fn resume(policy: EarlyRequests) -> Resumed {
    let (mut server, mut client) = quic_configs();
    server.early_data(true);
    client.early_data(true);
    let net = Net::with((server, client));
    let (app, calls) = manual();
    net.serve(config(|c| c.early_requests(policy)), app);
    let first = net.connect_quic().await;
    let carrier = first.carrier();
    let first = ClientConnection::new(first, Config::default());
    fetch(&first, "/").await.unwrap();
    first.shutdown().await;

    let (release, released) = oneshot::channel();
    let relay = match carrier {
        Carrier::Quic => udp_relay(&net, released).await,
        _ => tcp_relay(&net, released).await,
    };
    let connecting = net.client.connect(relay, "localhost").unwrap();
    let Ok(quic) = connecting.into_0rtt().await else {
        panic!("no ticket for 0-RTT")
    };
    Resumed {
        quic,
        release,
        calls,
    }
}

/// Leaves the server's datagrams in a socket until released.
async fn udp_relay(net: &Net, released: oneshot::Receiver<()>) -> SocketAddr {
    let front = UdpSocket::bind(LOOPBACK).await.unwrap();
    let back = UdpSocket::bind(LOOPBACK).await.unwrap();
    let (client, address) = (net.client.local_addr(), front.local_addr());
    front.connect(client.unwrap()).await.unwrap();
    back.connect(net.address()).await.unwrap();
    tokio::spawn(async move {
        tokio::join!(forward(&front, &back), async {
            released.await.ok();
            forward(&back, &front).await
        })
    });
    address.unwrap()
}

/// The same for one TCP connection.
async fn tcp_relay(net: &Net, released: oneshot::Receiver<()>) -> SocketAddr {
    let (listener, server) = (TcpListener::bind(LOOPBACK).await.unwrap(), net.address());
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let (mut requests, mut front) = listener.accept().await.unwrap().0.into_split();
        let (mut responses, mut back) = TcpStream::connect(server).await.unwrap().into_split();
        tokio::join!(copy(&mut requests, &mut back), async {
            released.await.ok();
            copy(&mut responses, &mut front).await
        })
    });
    address
}

async fn forward(from: &UdpSocket, to: &UdpSocket) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(len) = from.recv(&mut buffer).await {
        to.send(&buffer[..len]).await.ok();
    }
}

/// Answers the next call, and describes it.
async fn answer(calls: &mut Calls, status: StatusCode) -> String {
    let (request, reply): (Request, _) = calls.next().await;
    reply.send(status.into_response()).unwrap();
    let early = request.extensions().get::<EarlyData>().is_some();
    assert_eq!(
        early,
        request
            .extensions()
            .get::<Peer>()
            .unwrap()
            .connection()
            .is_handshaking()
    );
    format!(
        "{} {}",
        if early { "early" } else { "confirmed" },
        request.method()
    )
}

#[test]
fn an_unsafe_early_request_is_held_or_refused_and_a_safe_one_is_marked() {
    run_on_each_carrier(async || {
        for (policy, status) in [
            (EarlyRequests::HoldUnsafe, 200),
            (EarlyRequests::RejectUnsafe, 425),
        ] {
            let Resumed {
                quic,
                release,
                mut calls,
            } = resume(policy).await;
            let peer = Raw::new(quic).await;
            let mut post = peer.request(&raw::head("POST", "/pay", &[])).await;
            let mut get = peer.request(&raw::head("GET", "/look", &[])).await;
            assert_eq!(answer(&mut calls, StatusCode::OK).await, "early GET");
            assert!(calls.is_empty());

            release.send(()).unwrap();
            if status == 200 {
                assert_eq!(answer(&mut calls, StatusCode::OK).await, "confirmed POST");
            }
            assert_eq!((post.status().await, get.status().await), (status, 200));
            assert!(calls.is_empty());
        }
    });
}

#[test]
fn a_server_can_hold_every_early_request() {
    run_on_each_carrier(async || {
        let Resumed {
            quic,
            release,
            mut calls,
        } = resume(EarlyRequests::HoldAll).await;
        let peer = Raw::new(quic).await;
        let mut get = peer.request(&raw::head("GET", "/look", &[])).await;
        release.send(()).unwrap();
        assert_eq!(answer(&mut calls, StatusCode::OK).await, "confirmed GET");
        assert_eq!(get.status().await, 200);
        assert!(peer.quic.handshake_info().unwrap().early_data_accepted);
    });
}

#[test]
fn a_client_retries_425_once_and_keeps_unsafe_requests_out_of_early_data() {
    run_on_each_carrier(async || {
        let Resumed {
            quic,
            release,
            mut calls,
        } = resume(EarlyRequests::RejectUnsafe).await;
        let client = ClientConnection::new(quic, Config::default());
        let delete = start(&client, request("DELETE", "/file", Default::default()));
        let get = start_get(&client, "/look");
        assert_eq!(answer(&mut calls, StatusCode::TOO_EARLY).await, "early GET");
        assert_eq!(client.stats().requests, 1);

        release.send(()).unwrap();
        let mut later = [
            answer(&mut calls, StatusCode::OK).await,
            answer(&mut calls, StatusCode::OK).await,
        ];
        later.sort();
        assert_eq!(later, ["confirmed DELETE", "confirmed GET"]);
        for response in [get, delete] {
            assert_eq!(response.await.unwrap().unwrap().status(), 200);
        }

        let late = start_get(&client, "/look");
        answer(&mut calls, StatusCode::TOO_EARLY).await;
        assert_eq!(late.await.unwrap().unwrap().status(), 425);
    });
}

#[test]
fn a_request_that_a_proxy_received_early_is_treated_as_early() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let peer = Raw::client(&Net::serving(app)).await;
        let mut post = peer
            .request(&raw::head("POST", "/pay", &[("early-data", "1")]))
            .await;
        assert_eq!(post.status().await, 425);
        let _get = peer
            .request(&raw::head("GET", "/look", &[("early-data", "1")]))
            .await;
        assert!(
            calls
                .next()
                .await
                .0
                .extensions()
                .get::<EarlyData>()
                .is_some()
        );
    });
}

#[test]
fn early_data_is_accepted_only_under_the_settings_of_its_ticket() {
    run_on_each_carrier(async || {
        for (later, accepted) in [
            (Config::default(), true),
            (config(|c| c.grease(false)), true),
            (config(|c| c.qpack_table_capacity(0)), false),
            (config(|c| c.max_field_section_size(1000)), false),
            (config(|c| c.datagrams(false)), false),
        ] {
            // Clones share the server's sessions, and the client's tickets.
            let (server, mut client) = quic_configs();
            client.early_data(true);
            let visit = async |settings: Config| {
                let mut server = server.clone();
                settings.accept_early_data(&mut server);
                let net = Net::with((server, client.clone()));
                net.serve(settings, axum::Router::new().fallback(async || ""));
                let connecting = net.client.connect(net.address(), "localhost").unwrap();
                let quic = match connecting.into_0rtt().await {
                    Ok(early) => early,
                    Err(connecting) => connecting.await.unwrap(),
                };
                let client = ClientConnection::new(quic.clone(), Config::default());
                fetch(&client, "/").await.unwrap();
                quic.established().await.unwrap();
                let info = quic.handshake_info().unwrap();
                client.shutdown().await;
                info.early_data_accepted
            };
            assert!(!visit(Config::default()).await);
            assert_eq!(visit(later).await, accepted);
        }
    });
}
