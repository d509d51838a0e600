//! What only TCPLS has, over real TCP sockets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ebbtide::scheduler::Policy;
use ebbtide::tcpls::{self, Notice, OptionError, TcpOption};
use ebbtide::{
    Carrier, ConnectionError, CryptoBackend, Endpoint, PathError, PathId, PathOptions,
    TransportErrorCode,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

fn setup() -> Setup {
    let mut setup = Setup::new();
    setup.client.carrier(Carrier::Tcpls);
    setup
}

fn with(edit: impl FnOnce(&mut tcpls::Config) -> &mut tcpls::Config) -> Setup {
    setup().transport(|config| config.tcpls(edit(&mut tcpls::Config::default()).clone()))
}

/// What a proxy does with a connection once it has carried its share.
#[derive(Clone, Copy)]
enum Then {
    Close,
    Hang,
}

/// Forwards TCP to `to` in pieces of odd sizes, `share` bytes a direction on each connection. Also
/// returns the number of connections.
async fn proxy(to: SocketAddr, share: usize, then: Then) -> (SocketAddr, Arc<AtomicUsize>) {
    async fn forward(
        mut from: impl AsyncReadExt + Unpin,
        mut to: impl AsyncWriteExt + Unpin,
        mut left: usize,
    ) {
        let (mut rng, mut buffer) = (fastrand::Rng::with_seed(1), vec![0; 30_000]);
        while left > 0 {
            let most = [rng.usize(1..8), rng.usize(1..30_000)][rng.usize(..2)].min(left);
            match from.read(&mut buffer[..most]).await {
                Ok(len @ 1..) if to.write_all(&buffer[..len]).await.is_ok() => left -= len,
                _ => return,
            }
        }
    }
    let (listener, count) = (
        TcpListener::bind(V4).await.unwrap(),
        Arc::new(AtomicUsize::new(0)),
    );
    let made = (listener.local_addr().unwrap(), count.clone());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            count.fetch_add(1, Ordering::Relaxed);
            let mut server = TcpStream::connect(to).await.unwrap();
            tokio::spawn(async move {
                [&client, &server]
                    .iter()
                    .for_each(|stream| stream.set_nodelay(true).unwrap());
                let ((from_client, to_client), (from_server, to_server)) =
                    (client.split(), server.split());
                tokio::select! {
                    () = forward(from_client, to_server, share) => {}
                    () = forward(from_server, to_client, share) => {}
                }
                if let Then::Hang = then {
                    std::future::pending().await
                }
            });
        }
    });
    made
}

async fn proxied(setup: &Setup, share: usize, then: Then) -> (Pair, Arc<AtomicUsize>) {
    let server = setup.server_at(V4);
    let (address, count) = proxy(server.local_addr().unwrap(), share, then).await;
    (
        Pair::via(&setup.client_at(V4), &server, address).await,
        count,
    )
}

#[test]
fn streams_outlive_connections_that_close_or_hang_and_endpoints_that_are_dropped() {
    run(async {
        for then in [Then::Close, Then::Hang] {
            let setup = with(|config| config.user_timeout(Some(Duration::from_millis(200))));
            let (pair, connections) = proxied(&setup, 700_001, then).await;
            pair.exchange(2 * MIB).await;
            assert!(connections.load(Ordering::Relaxed) >= 3);
            assert_eq!(pair.client.paths()[0].id, PathId::INITIAL);
        }
    });
}

#[test]
fn without_failover_a_cut_is_an_error_and_not_an_end() {
    run(async {
        let (pair, _) = proxied(&with(|config| config.failover(false)), 100_000, Then::Close).await;
        let (mut send, mut recv) = pair.stream().await;
        tokio::spawn(async move { send.write_chunk(payload(8 * MIB)).await });
        assert!(recv.read_to_end(usize::MAX).await.is_err());
        assert!(matches!(
            pair.client.closed().await,
            ConnectionError::Tcp(_)
        ));
    });
}

#[test]
fn a_bulk_stream_is_99_percent_uncopied() {
    run(async {
        let pair = setup()
            .transport(|config| config.crypto_backend(CryptoBackend::AwsLc))
            .pair()
            .await;
        pair.exchange(16 * MIB).await;
        assert!(pair.server.stats().bytes_copied < 16 * MIB as u64 / 100);
    });
}

#[test]
fn ipv4_and_ipv6_carry_one_stream_together_or_one_each() {
    run(async {
        let setup = setup().transport(|config| config.scheduler(Policy::RoundRobin));
        let server = setup.server_at(DUAL);
        let pair = Pair::via(&setup.client_at(V4), &server, port_at("127.0.0.1", &server)).await;
        let v6 = PathOptions::new().remote(port_at("::1", &server));
        let id = pair.client.open_path(&v6).await.unwrap();
        let sent = || -> Vec<_> {
            pair.client
                .paths()
                .iter()
                .map(|path| path.bytes_sent)
                .collect()
        };
        pair.exchange(4 * MIB).await;
        let before = sent();
        assert!(before.iter().all(|bytes| *bytes > 200_000), "{before:?}");

        let (send, recv) = pair.stream().await;
        send.pin_to_path(Some(id)).unwrap();
        tokio::join!(
            send_all(send, payload(2 * MIB)),
            expect_all(recv, payload(2 * MIB))
        );
        assert!(sent()[0] < before[0] + 10_000);
        assert_eq!(
            pair.server.tcpls().unwrap().notice().await,
            Ok(Notice::Joined(id))
        );
    });
}

#[test]
fn a_connection_migrates_in_mid_transfer_and_a_blocked_join_is_reported() {
    run(async {
        let setup = setup();
        let server = setup.server_at(DUAL);
        let pair = Pair::via(&setup.client_at(V4), &server, port_at("127.0.0.1", &server)).await;
        let controls = pair.client.tcpls().unwrap();
        let (hangs_up, _) = proxy(port_at("127.0.0.1", &server), 0, Then::Close).await;
        let blocked = pair
            .client
            .open_path(&PathOptions::new().remote(hangs_up))
            .await;
        assert!(matches!(blocked, Err(PathError::Unreachable)));
        assert!(matches!(
            controls.notice().await,
            Ok(Notice::JoinFailed(..))
        ));

        let to = PathOptions::new().remote(port_at("::1", &server));
        let (moved, ()) = tokio::join!(controls.migrate(&to), pair.exchange(8 * MIB));
        until(|| pair.server.paths().len() == 1).await;
        assert_eq!(pair.server.paths()[0].id, moved.unwrap());
        assert!(pair.server.remote_address().is_ipv6());
        pair.exchange(MIB).await;
    });
}

#[test]
fn happy_eyeballs_passes_over_an_address_that_refuses() {
    run(async {
        let setup = setup();
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        // Bound and not listening, so that nothing else can have the port.
        let closed = tokio::net::TcpSocket::new_v6().unwrap();
        closed.bind(V6.parse().unwrap()).unwrap();
        let addresses = [closed.local_addr().unwrap(), server.local_addr().unwrap()];
        let connect = |addresses| {
            client
                .connect_tcp(setup.client.clone(), addresses, "localhost")
                .unwrap()
        };
        assert_eq!(
            connect(&addresses).await.unwrap().remote_address(),
            addresses[1]
        );
        let error = std::io::Error::from(connect(&addresses[..1]).await.unwrap_err());
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_refused_client_is_told_and_a_closed_endpoint_frees_its_port() {
    run(async {
        let setup = setup();
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        let address = server.local_addr().unwrap();
        let refused = client.connect(address, "localhost").unwrap().await.unwrap();
        let incoming = server.accept().await.unwrap();
        assert!(incoming.remote_address_validated());
        incoming.retry().unwrap_err().into_incoming().refuse();
        let error = refused.closed().await;
        assert!(
            matches!(error, ConnectionError::ConnectionClosed(e) if e.code() == TransportErrorCode::CONNECTION_REFUSED)
        );

        let pair = Pair::between(&client, &server).await;
        assert_eq!(server.open_connections(), 1);
        server.close(code(8), b"shutdown");
        server.wait_idle().await;
        assert_closed_by_peer(&pair.client.closed().await, 8, b"shutdown");
        until(|| std::net::TcpListener::bind(address).is_ok()).await;
    });
}

#[test]
fn a_resumed_client_is_answered_before_its_handshake_completes() {
    run(async {
        let mut setup = with(|config| config.fast_open(true));
        setup.client.early_data(true);
        setup.server.early_data(true);
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        Pair::between(&client, &server).await.exchange(10).await;

        let connecting = client.connect(server.local_addr().unwrap(), "localhost");
        let early = connecting.unwrap().into_0rtt().await.unwrap();
        let (send, response) = early.open_bi().await.unwrap();
        send_all(send, payload(100)).await;
        let accepted = server
            .accept()
            .await
            .unwrap()
            .accept()
            .unwrap()
            .into_0rtt()
            .await
            .unwrap();
        let (answer, request) = accepted.accept_bi().await.unwrap();
        assert!(request.is_0rtt());
        expect_all(request, payload(100)).await;
        tokio::join!(
            send_all(answer, payload(MIB)),
            expect_all(response, payload(MIB))
        );
        assert!(early.handshake_info().unwrap().early_data_accepted);
    });
}

#[test]
#[ignore = "needs net.ipv4.tcp_fastopen=3, as in the namespace that .ci/run makes"]
fn fast_open_carries_the_hello_in_the_syn_and_looks_like_no_proxy() {
    run(async {
        let setup = with(|config| config.fast_open(true));
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        // The first connection fetches the cookie.
        Pair::between(&client, &server).await.exchange(10).await;
        let pair = Pair::between(&client, &server).await;
        let joined = pair.client.open_path(&PathOptions::new()).await.unwrap();
        pair.exchange(MIB).await;
        for path in [PathId::INITIAL, joined] {
            let details = pair.client.tcpls().unwrap().probe(path).await.unwrap();
            assert!(details.tcp.fast_open && details.peer_tcp.unwrap().fast_open);
            assert_eq!(details.middlebox, None);
        }
    });
}

#[test]
fn plain_tls_is_one_stream_that_waits_for_its_reader() {
    run(async {
        let mut setup = with(|config| config.allow_plain_tls(&[b"plain"]));
        setup.client.carrier(Carrier::Tls);
        let pair = setup.pair().await;
        assert_eq!(
            [pair.client.carrier(), pair.server.carrier()],
            [Carrier::Tls; 2]
        );
        assert!(pair.client.tcpls().is_none());
        let (upload, download) = pair.client.open_bi().await.unwrap();
        let (answer, request) = pair.server.accept_bi().await.unwrap();
        tokio::spawn(send_all(upload, payload(4 * MIB)));
        until(|| pair.server.stats().stream_bytes_received == 512 * KIB as u64).await;
        expect_all(request, payload(4 * MIB)).await;
        tokio::join!(
            send_all(answer, payload(3 * MIB)),
            expect_all(download, payload(3 * MIB))
        );
    });
}

#[test]
fn a_plain_servers_greeting_waits_for_a_stream_that_is_opened_late() {
    run(async {
        let plain = tcpls::Config::default().allow_plain_tls(&[]).clone();
        // Kept alive, a connection is soon left with no timer that could wake its driver.
        let mut setup =
            setup().transport(|config| config.tcpls(plain).keep_alive_interval(Some(PATIENCE)));
        setup.client.carrier(Carrier::Tls);
        let pair = setup.pair().await;
        let (mut greeting, _request) = pair.server.accept_bi().await.unwrap();
        greeting.write_all(b"hello").await.unwrap();
        tokio::time::sleep(Duration::from_millis(1200)).await;
        let (_send, mut recv) = pair.client.open_bi().await.unwrap();
        assert_eq!(recv.read_contiguous(5).await.unwrap(), "hello");
    });
}

#[test]
fn a_shared_port_hands_over_what_it_has_read_and_can_cut_the_connection() {
    run(async {
        let setup = setup();
        let server = Endpoint::server(setup.server.clone(), V4.parse().unwrap()).unwrap();
        let (listener, endpoint) = (TcpListener::bind(V4).await.unwrap(), server.clone());
        let (address, (tasks, mut served)) = (
            listener.local_addr().unwrap(),
            tokio::sync::mpsc::unbounded_channel(),
        );
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let (endpoint, mut read) = (endpoint.clone(), [0; 9]);
                stream.read_exact(&mut read).await.unwrap();
                tasks
                    .send(tokio::spawn(async move {
                        endpoint.serve_tcp(stream, &read).await
                    }))
                    .unwrap();
            }
        });
        let pair = Pair::via(&setup.client_at(V4), &server, address).await;
        pair.exchange(1000).await;
        served.recv().await.unwrap().abort();
        pair.exchange(MIB).await;
        pair.client.close(code(0), b"");
        assert_eq!(served.recv().await.unwrap().await.unwrap(), Ok(()));
    });
}

#[test]
fn an_untrusted_program_is_declined_and_the_connection_goes_on() {
    run(async {
        let pair = setup().pair().await;
        let outcome = pair
            .server
            .tcpls()
            .unwrap()
            .send_option(&TcpOption::Program(payload(5000)))
            .await;
        assert!(matches!(outcome, Err(OptionError::Declined(why)) if why.contains("not trusted")));
        pair.exchange(1000).await;
    });
}

#[cfg(target_os = "linux")]
mod kernel {
    use ebbtide::tcpls::Middlebox;

    use super::*;

    #[test]
    fn a_probe_brings_both_kernels_views_and_only_a_proxy_is_reported() {
        run(async {
            let (through_proxy, _) = proxied(&setup(), usize::MAX, Then::Close).await;
            for (pair, middlebox) in [
                (setup().pair().await, None),
                (through_proxy, Some(Middlebox::Proxy)),
            ] {
                for end in [&pair.client, &pair.server] {
                    let details = end.tcpls().unwrap().probe(PathId::INITIAL).await.unwrap();
                    for tcp in [details.tcp, details.peer_tcp.unwrap()] {
                        assert!(
                            tcp.congestion_window > 0 && tcp.rtt > Duration::ZERO,
                            "{tcp:?}"
                        );
                    }
                    assert!(details.echo_time.is_some());
                    assert_eq!(details.middlebox, middlebox, "{details:?}");
                }
            }
        });
    }

    #[test]
    fn the_peer_chooses_among_the_controllers_that_the_kernel_has() {
        run(async {
            let pair = with(|config| config.accept_congestion(&["reno", "absent"]))
                .pair()
                .await;
            let (controls, reno) = (
                pair.server.tcpls().unwrap(),
                TcpOption::Congestion("reno".into()),
            );
            assert_eq!(controls.send_option(&reno).await, Ok(()));
            assert_eq!(
                pair.client.tcpls().unwrap().notice().await,
                Ok(Notice::OptionReceived(reno, Ok(())))
            );
            let absent = controls
                .send_option(&TcpOption::Congestion("absent".into()))
                .await;
            assert!(
                absent
                    .unwrap_err()
                    .to_string()
                    .contains("the kernel refused")
            );
        });
    }
}
