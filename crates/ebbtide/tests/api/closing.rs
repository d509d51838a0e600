//! How connections and endpoints end, and what each side is told.

use std::time::Duration;

use ebbtide::{ConnectError, ConnectionError, ReadError, SendDatagramError, WriteError};

use crate::faulty::{Fate, Faulty};
use crate::support::*;

#[test]
fn each_end_learns_which_side_closed() {
    run_on_each_carrier(async || {
        let Pair { client, server } = Setup::new().pair().await;
        assert_eq!(client.close_reason(), None);
        server.close(code(42), b"bye");
        assert_eq!(server.close_reason(), Some(ConnectionError::LocallyClosed));
        assert_closed_by_peer(&client.closed().await, 42, b"bye");
        // The first reason stands.
        client.close(code(1), b"");
        assert_closed_by_peer(&client.closed().await, 42, b"bye");
    });
}

#[test]
fn a_close_by_either_end_wakes_every_waiting_call() {
    run_on_each_carrier(async || {
        for local in [true, false] {
            let setup = Setup::new().transport(|c| {
                c.max_concurrent_bidi_streams(1)
                    .max_concurrent_uni_streams(1)
            });
            let Pair { client, server } = setup.pair().await;
            let (mut send, mut recv) = client.open_bi().await.unwrap();
            let mut idle = client.open_uni().await.unwrap();
            let writer = parked(async move { send.write_chunk(payload(4 * MIB)).await }).await;
            let reader = parked(async move { recv.read_chunk(1).await }).await;
            let mut others = vec![parked(async move { idle.stopped().await.err() }).await];
            for call in 0..6 {
                let client = client.clone();
                let waiter = parked(async move {
                    match call {
                        0 => client.open_bi().await.err(),
                        1 => client.open_uni().await.err(),
                        2 => client.accept_bi().await.err(),
                        3 => client.accept_uni().await.err(),
                        4 => client.read_datagram().await.err(),
                        _ => Some(client.closed().await),
                    }
                });
                others.push(waiter.await);
            }

            if local { &client } else { &server }.close(code(2), b"");
            let reason = client.closed().await;
            let lost = || reason.clone();
            assert_eq!(
                writer.await.unwrap(),
                Err(WriteError::ConnectionLost(lost()))
            );
            assert_eq!(
                reader.await.unwrap(),
                Err(ReadError::ConnectionLost(lost()))
            );
            for waiter in others {
                assert_eq!(waiter.await.unwrap(), Some(lost()));
            }
            let refused = client.send_datagram(payload(1));
            assert_eq!(refused, Err(SendDatagramError::ConnectionLost(lost())));
        }
    });
}

#[test]
fn a_graceful_close_delivers_through_loss_and_the_data_outlasts_it() {
    run(async {
        for version in VERSIONS {
            let setup = Setup::new().version(version);
            let (pair, socket) = setup
                .transport(|c| c.max_udp_payload(1200))
                .faulty_pair()
                .await;
            socket.lose_one_in(10);
            send_all(pair.client.open_uni().await.unwrap(), payload(400 * KIB)).await;
            let close = pair.client.close_gracefully(code(1), b"done", PATIENCE);
            assert_eq!(close.await, Ok(()));
            assert!(pair.client.stats().packets_lost > 0);

            // The close itself may have been lost.
            pair.server.close(code(0), b"");
            let recv = pair.server.accept_uni().await.unwrap();
            expect_all(recv, payload(400 * KIB)).await;
            assert!(pair.server.accept_uni().await.is_err());
        }
    });
}

#[test]
fn a_graceful_close_succeeds_when_the_peer_reads_all_and_closes_first() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let pair = Setup::new().version(version).pair().await;
            pair.exchange(MIB).await;
            let (send, recv) = pair.stream().await;
            let Pair { client, server } = pair;
            tokio::spawn(async move {
                expect_all(recv, payload(10)).await;
                drop(server);
            });
            tokio::time::sleep(Duration::from_millis(50)).await;
            send_all(send, payload(10)).await;
            assert_eq!(
                client.close_gracefully(code(0), b"", PATIENCE).await,
                Ok(())
            );
        }
    });
}

#[test]
fn a_graceful_close_gives_up_at_its_deadline() {
    run_on_each_carrier(async || {
        let pair = Setup::new().window(16 * KIB).pair().await;
        let (send, mut recv) = pair.stream().await;
        send_all(send, payload(100 * KIB)).await;
        let close = pair
            .client
            .close_gracefully(code(1), b"late", Duration::from_millis(20));
        assert!(matches!(close.await, Err(ConnectionError::TimedOut(_))));
        let reason = pair.server.closed().await;
        assert_closed_by_peer(&reason, 1, b"late");
        assert_eq!(recv.read_to_end(MIB).await, Err(reason.into()));
    });
}

#[test]
fn dropping_every_handle_delivers_finished_streams_and_then_closes() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            // The endpoints' handles are gone already.
            let Pair { client, server } = Setup::new().version(version).pair().await;
            let send = client.open_uni().await.unwrap();
            drop(client);
            send_all(send, payload(MIB)).await;
            expect_all(server.accept_uni().await.unwrap(), payload(MIB)).await;
            assert_closed_by_peer(&server.closed().await, 0, b"");
        }
    });
}

#[test]
fn closing_an_endpoint_ends_everything_on_it() {
    run(async {
        let setup = Setup::new();
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        let address = server.local_addr().unwrap();
        let pairs = [
            Pair::between(&client, &server).await,
            Pair::between(&client, &server).await,
        ];
        let undecided = client.connect(address, "localhost").unwrap();
        let incoming = server.accept().await.unwrap();
        let listener = server.clone();
        let listener = parked(async move { listener.accept().await }).await;
        assert_eq!(server.open_connections(), 2);

        server.close(code(8), b"shutdown");
        assert!(listener.await.unwrap().is_none());
        assert_eq!(incoming.await.err(), Some(ConnectionError::LocallyClosed));
        assert!(undecided.await.is_err());
        server.wait_idle().await;
        for pair in pairs {
            assert_closed_by_peer(&pair.client.closed().await, 8, b"shutdown");
        }
        let refused = server.connect_with(setup.client, address, "localhost");
        assert_eq!(refused.err(), Some(ConnectError::EndpointClosed));
    });
}

#[test]
fn an_endpoint_is_not_idle_until_its_close_has_left() {
    run(async {
        // The long first estimate keeps the connection from giving up on its close.
        let setup = Setup::new().transport(|config| config.initial_rtt(PATIENCE));
        let (socket, silent) = (Faulty::new(), bind(V4));
        let client = setup.endpoint_on(&socket);
        let connecting = client.connect(silent.local_addr().unwrap(), "localhost");
        tick().await;
        socket.set_rule(|_| Fate::Full);
        drop(connecting);
        until(|| socket.is_blocked()).await;
        let idle = parked(async move { client.wait_idle().await }).await;
        socket.set_rule(|_| Fate::Sent);
        idle.await.unwrap();
    });
}

#[test]
fn silence_times_out_unless_kept_alive() {
    run_on_each_carrier(async || {
        let timeout = Duration::from_secs(2);
        let kept = Setup::new().transport(|config| {
            config
                .max_idle_timeout(Some(timeout))
                .keep_alive_interval(Some(timeout / 20))
        });
        let kept = kept.pair().await;
        let silent = Setup::new().transport(|config| config.max_idle_timeout(Some(timeout)));
        let silent = silent.pair().await;
        for end in [&silent.client, &silent.server] {
            let reason = end.closed().await;
            assert!(matches!(reason, ConnectionError::TimedOut(why) if !why.is_handshake()));
        }
        kept.exchange(10).await;
    });
}
