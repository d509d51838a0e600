use std::io;

use axum::response::IntoResponse;
use bytes::Bytes;
use ebbtide_h3::{
    Capsule, ClientConnection, Code, Config, ErrorKind, PendingTunnel, Protocol, Tunnel,
};
use http::{Request, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    raw::{self, Raw},
    support::*,
};

fn connect_tcp() -> Request<()> {
    Request::connect("localhost:22").body(()).unwrap()
}

fn connect_udp() -> Request<()> {
    Request::connect("https://localhost/udp")
        .extension(Protocol::CONNECT_UDP)
        .body(())
        .unwrap()
}

async fn proxy(client_config: Config) -> (ClientConnection, Calls) {
    let net = Net::new();
    let (app, calls) = manual();
    net.serve(config(|c| c.extended_connect(true)), app);
    (
        ClientConnection::new(net.connect_quic().await, client_config),
        calls,
    )
}

/// The client's end and the server's end of a new tunnel.
async fn open(
    client: &ClientConnection,
    calls: &mut Calls,
    request: Request<()>,
) -> (Tunnel, Tunnel) {
    let (uri, protocol) = (
        request.uri().clone(),
        request.extensions().get::<Protocol>().cloned(),
    );
    let accept = async {
        let (mut request, reply) = calls.next().await;
        assert_eq!(
            (request.uri(), request.extensions().get()),
            (&uri, protocol.as_ref())
        );
        reply.send(().into_response()).unwrap();
        request
            .extensions_mut()
            .remove::<PendingTunnel>()
            .unwrap()
            .established()
            .await
            .unwrap()
    };
    let (near, far) = tokio::join!(client.tunnel(request), accept);
    (near.unwrap().1.unwrap(), far)
}

#[test]
fn a_tunnel_carries_bytes_both_ways_and_closes_one_way_at_a_time() {
    run_on_each_carrier(async || {
        let (client, mut calls) = proxy(Config::default()).await;
        let (near, far) = open(&client, &mut calls, connect_tcp()).await;
        tokio::spawn(async move {
            let (mut sender, mut receiver) = far.split();
            while let Some(chunk) = receiver.recv().await.unwrap() {
                sender.send(chunk).await.unwrap();
            }
            sender.send("bye".into()).await.unwrap();
            sender.finish().await.unwrap();
        });

        let (sent, mut received) = (noise(1, 20 << 20), Vec::new());
        let (mut sender, mut receiver) = near.split();
        let write = async {
            sender.write_all(&sent).await?;
            sender.shutdown().await
        };
        tokio::try_join!(write, receiver.read_to_end(&mut received)).unwrap();
        assert!(received == [&sent[..], b"bye"].concat());
        assert_eq!(
            sender.send("more".into()).await.unwrap_err().kind(),
            ErrorKind::InvalidMessage
        );
    });
}

#[test]
fn a_tunnel_that_is_dropped_or_aborted_does_not_look_finished() {
    run_on_each_carrier(async || {
        let (client, mut calls) = proxy(Config::default()).await;
        let (near, mut far) = open(&client, &mut calls, connect_tcp()).await;
        drop(near);
        assert_eq!(
            far.read_u8().await.unwrap_err().kind(),
            io::ErrorKind::ConnectionReset
        );

        let (near, far) = open(&client, &mut calls, connect_tcp()).await;
        far.abort(Code::CONNECT_ERROR);
        let (_sender, mut receiver) = near.split();
        assert_eq!(
            receiver.recv().await.unwrap_err().code(),
            Some(Code::CONNECT_ERROR)
        );

        let (mut near, mut far) = open(&client, &mut calls, connect_tcp()).await;
        near.write_all(b"last words").await.unwrap();
        near.shutdown().await.unwrap();
        drop(near);
        let mut received = String::new();
        far.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "last words");
    });
}

#[test]
fn a_refused_tunnel_has_an_ordinary_response() {
    run_on_each_carrier(async || {
        let (client, mut calls) = proxy(Config::default()).await;
        let refuse = async {
            let (request, reply) = calls.next().await;
            reply
                .send((StatusCode::FORBIDDEN, "not there").into_response())
                .unwrap();
            request
                .extensions()
                .get::<PendingTunnel>()
                .unwrap()
                .clone()
                .established()
                .await
        };
        let (near, far) = tokio::join!(client.tunnel(connect_tcp()), refuse);
        let (response, tunnel) = near.unwrap();
        assert!(tunnel.is_none() && far.is_err());
        assert_eq!(content(response).await.unwrap(), "not there");
    });
}

#[test]
fn extended_connect_needs_the_offer_of_the_server() {
    run_on_each_carrier(async || {
        let client = Net::serving(hello()).connect().await;
        assert_eq!(
            client.tunnel(connect_udp()).await.unwrap_err().kind(),
            ErrorKind::Unsupported
        );
        assert_eq!(client.stats().requests, 0);
    });
}

#[test]
fn datagrams_reach_their_own_tunnel_in_either_form() {
    run_on_each_carrier(async || {
        for native in [true, false] {
            let (client, mut calls) = proxy(config(|c| c.datagrams(native))).await;
            let mut ends = Vec::new();
            for _ in 0..2 {
                let (near, far) = open(&client, &mut calls, connect_udp()).await;
                ends.extend([near.into_capsules(), far.into_capsules()]);
            }
            let before = client.connection().stats().stream_bytes_received;
            for (seed, (sender, _)) in (0..).zip(&mut ends) {
                assert_eq!(sender.max_datagram_size().is_some(), native);
                sender.send_datagram(noise(seed, 1000)).await.unwrap();
            }
            for (seed, (_, receiver)) in (0..).zip(&mut ends) {
                let expected = Capsule::new(Capsule::DATAGRAM, noise(seed ^ 1, 1000));
                assert_eq!(receiver.recv().await.unwrap(), Some(expected));
            }
            assert_eq!(
                client.connection().stats().stream_bytes_received - before < 1000,
                native
            );

            if native {
                let error = ends[0]
                    .0
                    .send_datagram(noise(0, 1 << 16))
                    .await
                    .unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TooLarge);
            }
            let capsule = Capsule::new(0x1234, noise(9, 60_000));
            ends[0].0.send_capsule(capsule.clone()).await.unwrap();
            ends[0].0.finish().await.unwrap();
            assert_eq!(ends[1].1.recv().await.unwrap(), Some(capsule));
            assert_eq!(ends[1].1.recv().await.unwrap(), None);
            assert!(ends[0].0.send_datagram(Bytes::new()).await.is_err());
        }
    });
}

#[test]
fn oversized_capsules_are_skipped_and_a_truncated_one_is_malformed() {
    run_on_each_carrier(async || {
        let (client, mut calls) = proxy(Config::default()).await;
        let (near, far) = open(&client, &mut calls, connect_udp()).await;
        let ((mut sender, mut answers), (_sender, mut receiver)) =
            (near.split(), far.into_capsules());
        let wire = [
            raw::frame(0, &[0; 100_000]),
            raw::frame(5, &[0; 100_000]),
            raw::frame(6, b"ok"),
            vec![0, 9, 1],
        ];
        let send = async {
            sender.send(wire.concat().into()).await.unwrap();
            sender.finish().await.unwrap();
        };
        let receive = async {
            assert_eq!(
                receiver.recv().await.unwrap_err().kind(),
                ErrorKind::TooLarge
            );
            assert_eq!(
                receiver.recv().await.unwrap(),
                Some(Capsule::new(6, "ok".into()))
            );
            assert_eq!(
                receiver.recv().await.unwrap_err().code(),
                Some(Code::MESSAGE_ERROR)
            );
        };
        tokio::join!(send, receive);
        assert_eq!(
            answers.recv().await.unwrap_err().code(),
            Some(Code::MESSAGE_ERROR)
        );
    });
}

#[test]
fn stray_datagrams_are_dropped_or_answered_as_rfc_9297_says() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let net = Net::serving(app);
        let peer = Raw::client(&net).await;
        let mut stream = peer.open(&raw::head("POST", "/upload", &[])).await;
        let _call = calls.next().await;
        for quarter_id in [100, stream.id() / 4] {
            peer.quic
                .send_datagram(raw::varint(quarter_id).into())
                .unwrap();
        }
        assert_eq!(stream.reset_code().await, Code::DATAGRAM_ERROR);

        for datagram in [vec![], vec![0x40], raw::varint(1 << 60)] {
            let peer = Raw::client(&net).await;
            peer.quic.send_datagram(datagram.into()).unwrap();
            assert_eq!(peer.close_code().await, Code::DATAGRAM_ERROR);
        }
    });
}

#[test]
fn only_data_may_follow_a_connect() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let peer = Raw::client(&Net::serving(app)).await;
        let connect = raw::headers(&[(":method", "CONNECT"), (":authority", "localhost:22")]);
        let _stream = peer
            .open(
                &[
                    connect,
                    raw::frame(raw::DATA, b"a"),
                    raw::headers(&[("a", "b")]),
                ]
                .concat(),
            )
            .await;
        let (request, reply) = calls.next().await;
        reply.send(().into_response()).unwrap();
        let mut tunnel = request
            .extensions()
            .get::<PendingTunnel>()
            .unwrap()
            .clone()
            .established()
            .await
            .unwrap();
        assert_eq!(tunnel.read_u8().await.unwrap(), b'a');
        assert_eq!(
            tunnel.read_u8().await.unwrap_err().kind(),
            io::ErrorKind::InvalidData
        );
        assert_eq!(peer.close_code().await, Code::FRAME_UNEXPECTED);
    });
}

#[test]
fn the_end_of_an_empty_tunnel_is_delivered_before_the_client_closes() {
    run_on_each_carrier(async || {
        let (client, mut calls) = proxy(Config::default()).await;
        let (mut near, mut far) = open(&client, &mut calls, connect_tcp()).await;
        // In this order, the task that closes runs before the one that would send the FIN.
        drop(client);
        near.shutdown().await.unwrap();
        drop(near);
        assert_eq!(far.read(&mut [0]).await.unwrap(), 0);
    });
}

#[test]
fn a_tunnel_that_is_not_read_drops_datagrams_and_holds_up_no_other() {
    run_on_each_carrier(async || {
        let (client, mut calls) = proxy(Config::default()).await;
        let (near, far) = open(&client, &mut calls, connect_udp()).await;
        let (mut flood, mut stalled) = (near.into_capsules(), far.into_capsules());
        let (near, far) = open(&client, &mut calls, connect_udp()).await;
        let (mut other, mut reading) = (near.into_capsules(), far.into_capsules());

        for _ in 0..2000 {
            flood.0.send_datagram("a".into()).await.unwrap();
        }
        other.0.send_datagram("b".into()).await.unwrap();
        assert_eq!(reading.1.recv().await.unwrap().unwrap().value, "b");

        flood.0.finish().await.unwrap();
        let mut kept = 0;
        while stalled.1.recv().await.unwrap().is_some() {
            kept += 1;
        }
        assert_eq!(kept, 1024);
    });
}

#[test]
fn unread_tunnels_share_one_budget_and_reading_them_returns_it() {
    const BUDGET: usize = 8 << 20;
    run_on_each_carrier(async || {
        let (client, mut calls) = proxy(Config::default()).await;
        let payload = noise(0, 1100);
        let mut stalled = Vec::new();
        // Each is within its own limit, and together they are a fifth above the connection's.
        for _ in 0..9 {
            let (near, far) = open(&client, &mut calls, connect_udp()).await;
            let (mut near, far) = (near.into_capsules(), far.into_capsules());
            for _ in 0..32 {
                for _ in 0..32 {
                    near.0.send_datagram(payload.clone()).await.unwrap();
                }
                // A round trip keeps the socket and the transport from dropping any themselves.
                fetch(&client, "/").await.unwrap();
            }
            near.0.finish().await.unwrap();
            stalled.push((near, far));
        }

        let mut kept = 0;
        for (_, far) in &mut stalled {
            while let Some(datagram) = far.1.recv().await.unwrap() {
                kept += datagram.value.len();
            }
        }
        assert!((BUDGET * 9 / 10..=BUDGET).contains(&kept), "{kept}");

        let (near, far) = open(&client, &mut calls, connect_udp()).await;
        let (mut near, mut far) = (near.into_capsules(), far.into_capsules());
        near.0.send_datagram(payload.clone()).await.unwrap();
        assert_eq!(far.1.recv().await.unwrap().unwrap().value, payload);
    });
}

#[tokio::test]
async fn a_datagram_sender_sends_batches_until_its_tunnel_is_finished() {
    let (client, mut calls) = proxy(Config::default()).await;
    let (near, far) = open(&client, &mut calls, connect_udp()).await;
    let ((mut sender, _near), (_far, mut receiver)) = (near.into_capsules(), far.into_capsules());
    let (datagrams, for_ever) = (sender.datagrams(), std::time::Duration::MAX);
    assert_eq!(datagrams.max_size(), sender.max_datagram_size());

    // More than may wait.
    let numbers: Vec<_> = (0..3000u16).map(u16::to_be_bytes).collect();
    let batch = numbers.iter().map(|number| &number[..]);
    datagrams.send_expiring(batch, for_ever).unwrap();
    while receiver.datagrams_dropped() < 3000 - 1024 {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    let waiting: Vec<_> = std::iter::from_fn(|| receiver.try_recv_datagram()).collect();
    assert!(
        waiting
            .iter()
            .eq(numbers[..1024].iter().map(|number| &number[..]))
    );

    sender.finish().await.unwrap();
    let late = datagrams.send_expiring([&b"late"[..]].into_iter(), for_ever);
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(datagrams.max_size(), None);
}

#[test]
fn a_server_neither_takes_nor_sends_capsules_that_are_described_as_content() {
    run(async {
        let (net, (app, mut calls)) = (Net::new(), manual());
        net.serve(config(|c| c.extended_connect(true)), app);
        let peer = Raw::client(&net).await;
        for fields in [
            &[(":protocol", "connect-udp"), ("content-length", "0")][..],
            &[
                (":protocol", "other"),
                ("capsule-protocol", "?1;a"),
                ("content-type", "a/b"),
            ],
        ] {
            let mut request = peer.open(&raw::head("CONNECT", "/", fields)).await;
            assert_eq!(request.reset_code().await, Code::MESSAGE_ERROR);
        }

        let client = ClientConnection::new(net.connect_quic().await, Config::default());
        for (given, sent) in [(StatusCode::OK, 200), (StatusCode::NO_CONTENT, 500)] {
            let answer = async {
                let (request, reply) = calls.next().await;
                reply.send((given, "text").into_response()).unwrap();
                let pending = request.extensions().get::<PendingTunnel>().unwrap();
                pending.clone().established().await
            };
            let (near, far) = tokio::join!(client.tunnel(connect_udp()), answer);
            assert_eq!(near.unwrap().0.status(), sent);
            assert_eq!(far.is_ok(), sent == 200);
        }
    });
}

#[test]
fn a_client_neither_takes_nor_sends_capsules_that_are_described_as_content() {
    run(async {
        let net = Net::new();
        let accept = async { net.server.accept().await.unwrap().await.unwrap() };
        let (server, client) = tokio::join!(accept, net.connect_quic());
        let (mut server, client) = (
            Raw::silent(server),
            ClientConnection::new(client, Config::default()),
        );
        server.uni(&[0, 4, 2, 8, 1]).await;
        for fields in [
            &[(":status", "206")][..],
            &[(":status", "200"), ("content-length", "0")],
        ] {
            let answer = async {
                let mut stream = server.accept().await;
                stream.write(&raw::headers(fields)).await;
                stream
            };
            let (refused, _stream) = tokio::join!(client.tunnel(connect_udp()), answer);
            assert_eq!(refused.unwrap_err().code(), Some(Code::MESSAGE_ERROR));
        }
        let mut request = connect_udp();
        request.headers_mut().insert("content-length", 0.into());
        let refused = client.tunnel(request).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidMessage);
    });
}

#[test]
fn one_write_copies_only_a_little() {
    run(async {
        let (client, mut calls) = proxy(Config::default()).await;
        let (mut near, _far) = open(&client, &mut calls, connect_tcp()).await;
        assert_eq!(near.write(&noise(0, 1 << 20)).await.unwrap(), 64 << 10);
    });
}
