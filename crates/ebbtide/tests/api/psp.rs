//! QUIC inside PSP.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ebbtide::psp::{Config, Device, MasterKeys, Status, Unavailable};
use ebbtide::{Carrier, Endpoint, EndpointConfig};

use crate::faulty::{Fate, Faulty};
use crate::support::*;

fn setup(config: Config) -> Setup {
    Setup::new().transport(|transport| transport.psp(Some(config)))
}

/// A server, and its PSP port.
fn server(setup: &Setup) -> (Endpoint, u16) {
    let server = setup.server_at(V4);
    let port = server.listen_psp(bind(V4)).unwrap().port();
    (server, port)
}

async fn inside_psp(client: &Endpoint, server: &Endpoint) -> Pair {
    let pair = Pair::between(client, server).await;
    for end in [&pair.client, &pair.server] {
        assert_eq!(end.wait_for_psp().await, Ok(Ok(())));
    }
    pair
}

#[test]
fn streams_and_datagrams_travel_in_psp_through_rotations() {
    run(async {
        for (version, clear) in VERSIONS.into_iter().zip([false, false, true]) {
            let setup = setup(*Config::default().clear_header(clear)).version(version);
            let (client, (server, port)) = (setup.client_at(V4), server(&setup));
            let pair = inside_psp(&client, &server).await;
            assert_eq!(pair.client.remote_address().port(), port);
            for _ in 0..3 {
                tokio::join!(pair.exchange(MIB), async {
                    tick().await;
                    client.rotate_psp_keys();
                    server.rotate_psp_keys();
                });
                pair.exchange(KIB).await;
            }
            let data = Bytes::from(vec![7; pair.client.max_datagram_size().unwrap().min(1000)]);
            pair.client.send_datagram(data.clone()).unwrap();
            assert_eq!(pair.server.read_datagram().await.unwrap(), data);
            let counters = pair.client.stats().psp.unwrap();
            assert!(counters.bytes_received > MIB as u64 && counters.rotations == 3);
        }
    });
}

#[test]
fn a_client_migrates_and_rebinds_inside_psp() {
    run(async {
        let setup = setup(Config::default());
        let (client, (server, port)) = (setup.client_at(V4), server(&setup));
        let pair = inside_psp(&client, &server).await;
        client.rebind(bind(V4)).unwrap();
        pair.exchange(MIB).await;
        let socket = bind(V4);
        let address = socket.local_addr().unwrap();
        pair.client.migrate(socket).await.unwrap();
        pair.exchange(MIB).await;
        until(|| pair.server.remote_address() == address).await;
        until(|| pair.client.remote_address().port() == port).await;
    });
}

#[test]
fn a_client_uses_its_own_psp_socket_for_nothing_else() {
    run(async {
        let setup = setup(Config::default());
        let (client, (server, _)) = (setup.client_at(DUAL), server(&setup));
        let own = client.listen_psp(bind("0.0.0.0:0")).unwrap();
        let pair = inside_psp(&client, &server).await;
        assert_eq!(pair.server.remote_address().port(), own.port());
        pair.exchange(MIB).await;
    });
}

#[test]
fn a_blocked_port_leaves_ordinary_quic_and_a_reason() {
    run(async {
        let (setup, socket) = (setup(Config::default()), Faulty::new());
        let (server, port) = server(&setup);
        socket.set_rule(move |outgoing| match outgoing.destination.port() == port {
            true => Fate::Lost,
            false => Fate::Sent,
        });
        let pair = Pair::between(&setup.endpoint_on(&socket), &server).await;
        let outcome = pair.client.wait_for_psp().await;
        assert_eq!(outcome, Ok(Err(Unavailable::Blocked(port))));
        pair.exchange(MIB).await;
    });
}

#[test]
fn stray_datagrams_at_the_psp_port_are_counted() {
    run(async {
        let (server, port) = server(&setup(Config::default()));
        bind(V4).send_to(b"short", ("127.0.0.1", port)).unwrap();
        until(|| server.psp_counters().framing_errors > 0).await;
    });
}

#[test]
fn an_endpoint_with_no_connections_still_rotates_its_keys() {
    run(async {
        let keys = Arc::new(MasterKeys::random().rotation_interval(Some(Duration::from_millis(5))));
        let config = EndpointConfig::default().psp_device(keys.clone()).clone();
        let endpoint = Endpoint::new(config, None, bind(V4)).unwrap();
        endpoint.listen_psp(bind(V4)).unwrap();
        until(|| keys.generation() >= 3).await;
    });
}

#[test]
fn tcp_has_no_psp() {
    run(async {
        let mut setup = setup(Config::default());
        setup.client.carrier(Carrier::Tcpls);
        let status = setup.pair().await.client.psp_status();
        assert_eq!(status, Status::Unavailable(Unavailable::Disabled));
    });
}
