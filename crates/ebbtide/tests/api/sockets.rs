//! Sockets that refuse, fail, fill up or have many addresses.
#![cfg(unix)]

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbtide::socket::{Ecn, Outgoing};
use ebbtide::{ConnectionError, Endpoint, EndpointConfig, ReadError, SendDatagramError};

use crate::events;
use crate::faulty::{Fate, Faulty};
use crate::support::*;

/// The UDP payload of a 1280-byte IPv4 packet.
const TUNNEL: usize = 1252;

fn ethernet() -> Setup {
    Setup::new().transport(|config| config.max_udp_payload(1452))
}

fn is_batch(outgoing: &Outgoing<'_>) -> bool {
    outgoing.contents.len() > outgoing.segment_size
}

/// Fails the sends that `matches` picks with `errno`, and lists their segment sizes.
fn refuse(
    socket: &Faulty,
    errno: i32,
    matches: impl Fn(&Outgoing<'_>) -> bool + Send + 'static,
) -> Arc<Mutex<Vec<usize>>> {
    let refused = Arc::new(Mutex::new(Vec::new()));
    let list = refused.clone();
    socket.set_rule(move |outgoing| {
        if !matches(outgoing) {
            return Fate::Sent;
        }
        list.lock().unwrap().push(outgoing.segment_size);
        Fate::Failed(io::Error::from_raw_os_error(errno))
    });
    refused
}

#[test]
fn refused_segmentation_is_turned_off_and_its_batch_resent() {
    run(async {
        for errno in [libc::EIO, libc::EINVAL] {
            let (pair, socket) = ethernet().faulty_pair().await;
            pair.exchange(50 * KIB).await;
            let refused = refuse(&socket, errno, is_batch);
            // Datagrams are never sent again, so each must survive the refusal itself.
            for _ in 0..20 {
                pair.client.send_datagram(payload(1100)).unwrap();
            }
            for _ in 0..20 {
                assert_eq!(pair.server.read_datagram().await, Ok(payload(1100)));
            }
            pair.exchange(MIB).await;
            assert_eq!(refused.lock().unwrap().len(), 1);
        }
        assert_eq!(events::count(&["INFO", "segmentation offload"]), 2);
    });
}

#[test]
fn refused_ecn_marks_are_dropped_and_segmentation_kept() {
    run(async {
        for errno in [libc::EIO, libc::EINVAL] {
            let (setup, socket) = (ethernet(), Faulty::new());
            let batches = Arc::new(AtomicUsize::new(0));
            let counter = batches.clone();
            let refused = refuse(&socket, errno, move |outgoing| {
                let marked = outgoing.ecn != Ecn::NotEct;
                counter.fetch_add(usize::from(is_batch(outgoing) && !marked), Relaxed);
                marked
            });
            let pair = Pair::between(&setup.endpoint_on(&socket), &setup.server_at(V4)).await;
            pair.exchange(MIB).await;
            assert!((1..=2).contains(&refused.lock().unwrap().len()));
            assert!(batches.load(Relaxed) > 10);
            assert!(!pair.client.stats().paths[0].ecn);
        }
    });
}

#[test]
fn a_refused_source_address_is_dropped_and_the_others_kept() {
    run(async {
        let (setup, socket) = (Setup::new(), Faulty::at("0.0.0.0:0"));
        let server = setup.endpoint_on(&socket);
        let address = port_at("127.0.0.1", &server);
        let gone = IpAddr::from([127, 0, 0, 9]);
        socket.report_destination(gone);
        let refused = refuse(&socket, libc::EINVAL, move |out| out.source == Some(gone));
        let first = Pair::via(&setup.client_at(V4), &server, address).await;
        first.exchange(KIB).await;
        assert!(!refused.lock().unwrap().is_empty());

        socket.report_destination(address.ip());
        let client = setup.client_at(V4);
        let to = client.local_addr().unwrap();
        socket.set_rule(
            move |out| match out.destination == to && out.source.is_none() {
                true => Fate::Lost,
                false => Fate::Sent,
            },
        );
        Pair::via(&client, &server, address)
            .await
            .exchange(KIB)
            .await;
    });
}

#[test]
fn a_timeout_names_the_last_send_error() {
    run(async {
        let timeout = Some(Duration::from_millis(200));
        let setup = Setup::new().transport(|config| config.handshake_timeout(timeout));
        let (socket, server) = (Faulty::new(), setup.server_at(V4));
        refuse(&socket, libc::EIO, |_| true);
        let connecting = setup
            .endpoint_on(&socket)
            .connect(server.local_addr().unwrap(), "localhost");
        let error = connecting.unwrap().await.unwrap_err();
        let ConnectionError::TimedOut(timeout) = &error else {
            panic!("ended with: {error}");
        };
        let cause = timeout.last_send_error().unwrap();
        assert_eq!(cause.raw_os_error(), Some(libc::EIO));
        assert!(error.to_string().contains(&cause.to_string()), "{error}");
    });
}

#[test]
fn a_size_that_is_too_large_for_the_link_is_never_tried_again() {
    run(async {
        for from_the_start in [true, false] {
            let (setup, socket) = (ethernet(), Faulty::new());
            let narrow = || refuse(&socket, libc::EMSGSIZE, |out| out.segment_size > TUNNEL);
            let early = from_the_start.then(narrow);
            let pair = Pair::between(&setup.endpoint_on(&socket), &setup.server_at(V4)).await;
            let mtu = || usize::from(pair.client.stats().paths[0].mtu);
            until(|| mtu() > 1200).await;
            let refused = early.unwrap_or_else(narrow);
            pair.exchange(MIB).await;
            until(|| (1201..=TUNNEL).contains(&mtu())).await;
            let refused = refused.lock().unwrap();
            assert!(
                !refused.is_empty() && refused.is_sorted_by(|a, b| a > b),
                "{refused:?}"
            );
        }
    });
}

#[test]
fn the_application_hears_when_the_datagram_limit_rises_and_falls() {
    run(async {
        let (Pair { client, server }, socket) = ethernet().faulty_pair().await;
        let mut size = client.max_datagram_size();
        while size < Some(1400) {
            size = client.max_datagram_size_changed(size).await.unwrap();
        }
        let watcher = client.clone();
        let watcher = parked(async move { watcher.max_datagram_size_changed(size).await }).await;
        refuse(&socket, libc::EMSGSIZE, |out| out.segment_size > TUNNEL);
        client.send_datagram(payload(1400)).unwrap();

        let size = watcher.await.unwrap().unwrap().unwrap();
        assert!(size < TUNNEL);
        assert_eq!(
            client.send_datagram(payload(1400)),
            Err(SendDatagramError::TooLarge)
        );
        client.send_datagram(payload(size)).unwrap();
        assert_eq!(server.read_datagram().await, Ok(payload(size)));
    });
}

#[test]
fn a_socket_that_keeps_filling_up_loses_nothing() {
    run(async {
        let (setup, socket) = (ethernet(), Faulty::new());
        let mut rng = fastrand::Rng::with_seed(1);
        socket.set_rule(move |_| {
            if rng.bool() {
                Fate::BrieflyFull
            } else {
                Fate::Sent
            }
        });
        let pair = Pair::between(&setup.client_at(V4), &setup.endpoint_on(&socket)).await;
        for len in 1000..1050 {
            pair.server.send_datagram(payload(len)).unwrap();
        }
        for len in 1000..1050 {
            assert_eq!(pair.client.read_datagram().await, Ok(payload(len)));
        }
        pair.exchange(2 * MIB).await;
    });
}

#[test]
fn a_full_socket_still_receives_and_resumes_when_it_has_room() {
    run(async {
        let (pair, socket) = Setup::new().faulty_pair().await;
        let (send, recv) = pair.stream().await;
        socket.set_rule(|_| Fate::Full);
        tokio::spawn(send_all(send, payload(2 * MIB)));
        until(|| socket.is_blocked()).await;
        send_all(pair.server.open_uni().await.unwrap(), payload(100)).await;
        expect_all(pair.client.accept_uni().await.unwrap(), payload(100)).await;
        socket.set_rule(|_| Fate::Sent);
        expect_all(recv, payload(2 * MIB)).await;
    });
}

#[test]
fn a_full_socket_hides_no_close_from_waiting_tasks() {
    run(async {
        let (pair, socket) = Setup::new().faulty_pair().await;
        let (mut send, mut recv) = pair.client.open_bi().await.unwrap();
        socket.set_rule(|_| Fate::Full);
        send.write_all(b"stuck").await.unwrap();
        let reader = parked(async move { recv.read_chunk(1).await }).await;
        // By now no timer is left to wake the driver.
        tokio::time::sleep(Duration::from_secs(1)).await;
        pair.client.close(code(0), b"");
        assert!(matches!(
            reader.await.unwrap(),
            Err(ReadError::ConnectionLost(_))
        ));
    });
}

#[test]
fn a_full_socket_holds_up_no_deadline() {
    run(async {
        let (pair, socket) = Setup::new().faulty_pair().await;
        socket.set_rule(|_| Fate::Full);
        send_all(pair.client.open_uni().await.unwrap(), payload(10)).await;
        until(|| socket.is_blocked()).await;
        let close = pair
            .client
            .close_gracefully(code(0), b"", Duration::from_millis(10));
        assert!(matches!(close.await, Err(ConnectionError::TimedOut(_))));
    });
}

#[test]
fn a_full_socket_holds_up_no_other_socket() {
    run(async {
        let (setup, socket) = (Setup::new(), Faulty::new());
        let (client, server) = (setup.endpoint_on(&socket), setup.server_at(DUAL));
        client.add_socket(bind(V6)).unwrap();
        let stuck = Pair::via(&client, &server, port_at("127.0.0.1", &server)).await;
        stuck.exchange(10).await;
        socket.set_rule(|_| Fate::Full);
        stuck.client.send_datagram(payload(1)).unwrap();
        until(|| socket.is_blocked()).await;

        let other = Pair::via(&client, &server, port_at("::1", &server)).await;
        other.exchange(MIB).await;
        client.rebind(bind(V4)).unwrap();
        stuck.exchange(MIB).await;
    });
}

#[test]
fn default_kernel_buffers_carry_a_bulk_transfer() {
    run(async {
        for setup in [Setup::new(), ethernet()] {
            let [client, server] = [(); 2].map(|()| {
                let socket = bind(V4);
                let same = socket2::Socket::from(socket.try_clone().unwrap());
                let server = Some(setup.server.clone());
                let endpoint = Endpoint::new(EndpointConfig::default(), server, socket).unwrap();
                // Linux doubles this, to its default of 208 KiB.
                same.set_recv_buffer_size(104 * KIB).unwrap();
                same.set_send_buffer_size(104 * KIB).unwrap();
                endpoint
            });
            client.set_default_client_config(setup.client);
            Pair::between(&client, &server)
                .await
                .exchange(16 * MIB)
                .await;
        }
    });
}

#[test]
fn one_dual_stack_socket_reaches_both_families() {
    run(async {
        let setup = Setup::new();
        let client = setup.client_at(DUAL);
        let v4 = Pair::between(&client, &setup.server_at(V4)).await;
        let v6 = Pair::between(&client, &setup.server_at(V6)).await;
        tokio::join!(v4.exchange(MIB), v6.exchange(MIB));
    });
}

#[test]
fn one_peers_errors_cost_the_others_nothing() {
    run(async {
        let (setup, socket) = (ethernet(), Faulty::new());
        let server = setup.endpoint_on(&socket);
        let departed = Pair::between(&setup.client_at(V4), &server).await;
        let staying = Pair::between(&setup.client_at(V4), &server).await;
        let address = departed.server.remote_address();
        tokio::spawn(send_all(
            departed.server.open_uni().await.unwrap(),
            payload(MIB),
        ));
        for errno in [libc::ECONNREFUSED, libc::ENETUNREACH, libc::EINVAL] {
            let refused = refuse(&socket, errno, move |out| out.destination == address);
            socket.fail_a_receive(ErrorKind::ConnectionReset);
            staying.exchange(100 * KIB).await;
            until(|| !refused.lock().unwrap().is_empty()).await;
            assert_eq!(socket.receive_errors_left(), 0);
        }
        Pair::between(&setup.client_at(V4), &server).await;
        assert_eq!(events::count(&["the system refuses"]), 0);
    });
}

/// Only Linux answers on all of 127/8 unasked.
#[cfg(target_os = "linux")]
mod wildcard {
    use ebbtide::Version;

    use super::*;
    use crate::handshake::assert_refused;

    const WILDCARDS: [&str; 2] = ["0.0.0.0:0", DUAL];

    #[test]
    fn every_answer_comes_from_the_address_that_was_written_to() {
        run(async {
            for at in WILDCARDS {
                let (mut setup, socket) = (Setup::new().version(Version::V1), Faulty::new());
                setup.server.versions(&[Version::V1]);
                setup.client.resumption(false);
                let client = setup.endpoint_on(&socket);
                // Each case has a server of its own, so that it meets no stragglers.
                let start = |config: &ebbtide::ClientConfig| {
                    let server = setup.server_at(at);
                    let address = port_at("127.0.0.2", &server);
                    let connecting = client.connect_with(config.clone(), address, "localhost");
                    (server, connecting.unwrap())
                };

                let (server, connecting) = start(&setup.client);
                let mut incoming = server.accept().await.unwrap();
                assert_eq!(incoming.local_ip(), Some([127, 0, 0, 2].into()));
                while incoming.may_retry() {
                    incoming.retry().unwrap();
                    incoming = server.accept().await.unwrap();
                }
                let (client, server) =
                    tokio::try_join!(connecting, incoming.into_future()).unwrap();
                Pair { client, server }.exchange(100 * KIB).await;

                let (server, connecting) = start(&setup.client);
                server.accept().await.unwrap().refuse();
                assert_refused(connecting).await;

                let (_server, connecting) = start(setup.client.clone().versions(&[Version::V2]));
                assert_eq!(
                    connecting.await.err(),
                    Some(ConnectionError::VersionMismatch)
                );

                let sources = socket.take_sources();
                assert_eq!(sources.len(), 3);
                assert!(
                    sources
                        .iter()
                        .all(|source| source.ip() == IpAddr::from([127, 0, 0, 2]))
                );
            }
        });
    }

    #[test]
    fn a_restarted_server_resets_from_the_address_that_was_written_to() {
        run(async {
            for at in WILDCARDS {
                let (setup, socket, listening) = (Setup::new(), Faulty::new(), bind(at));
                let mut config = EndpointConfig::default();
                config.reset_keys(&ebbtide::SharedKeys::new(&[7; 32]));
                let start = || {
                    let socket = listening.try_clone().unwrap();
                    Endpoint::new(config.clone(), Some(setup.server.clone()), socket).unwrap()
                };
                let doomed = threads(1);
                let server = {
                    let _inside = doomed.enter();
                    start()
                };
                let address = port_at("127.0.0.2", &server);
                let pair = Pair::via(&setup.endpoint_on(&socket), &server, address).await;
                pair.exchange(10).await;
                doomed.shutdown_background();
                pair.server.closed().await;

                let _restarted = start();
                pair.client.send_datagram(payload(100)).unwrap();
                assert_eq!(pair.client.closed().await, ConnectionError::Reset);
                assert_eq!(socket.take_sources(), [address]);
            }
        });
    }
}

/// RFC 9000 §13.4.1. A sender stops marking as soon as one mark goes unreported.
#[test]
#[cfg(target_os = "linux")]
fn ecn_marks_are_reported_for_batches_too() {
    run(async {
        for (at, ip) in [(V4, "127.0.0.1"), (V6, "::1"), (DUAL, "127.0.0.1")] {
            let setup = ethernet();
            let (client, server) = (setup.client_at(at), setup.server_at(at));
            let pair = Pair::via(&client, &server, port_at(ip, &server)).await;
            pair.exchange(MIB).await;
            // A stalled machine makes a path test its marks again, so this may take more traffic.
            let is_marking = |end: &ebbtide::Connection| end.paths()[0].ecn;
            for _ in 0..20 {
                if !is_marking(&pair.client) || !is_marking(&pair.server) {
                    pair.exchange(50 * KIB).await;
                }
            }
            assert!(is_marking(&pair.client) && is_marking(&pair.server), "{at}");
        }
    });
}

/// The socket's rule stands in for another thread. A datagram is never sent again.
#[test]
fn a_socket_that_is_added_during_the_drivers_turn_loses_nothing() {
    run(async {
        let (setup, socket) = (Setup::new(), Faulty::new());
        let client = setup.endpoint_on(&socket);
        let pair = Pair::between(&client, &setup.server_at(V4)).await;
        pair.exchange(KIB).await;
        let mut handles = Some((client, pair.client.clone()));
        socket.set_rule(move |_| {
            if let Some((endpoint, connection)) = handles.take() {
                endpoint.rebind(bind(V4)).unwrap();
                connection.send_datagram(payload(2)).unwrap();
            }
            Fate::Sent
        });
        pair.server.send_datagram(payload(1)).unwrap();
        assert_eq!(pair.server.read_datagram().await, Ok(payload(2)));
    });
}

#[test]
fn a_client_on_a_wildcard_socket_learns_its_address() {
    run(async {
        for (wildcard, at) in [("0.0.0.0:0", V4), (DUAL, V4), (DUAL, V6)] {
            let setup = Setup::new();
            let pair = Pair::between(&setup.client_at(wildcard), &setup.server_at(at)).await;
            assert_eq!(pair.client.paths()[0].local, pair.server.remote_address());
        }
    });
}
