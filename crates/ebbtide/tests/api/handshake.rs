//! Admitting clients, and what the handshake settles.

use std::sync::Arc;

use ebbtide::rustls::server::WebPkiClientVerifier;
use ebbtide::{
    ClientConfig, ConnectError, Connecting, ConnectionError, Endpoint, ServerConfig, Side,
    TransportErrorCode, rustls,
};

use crate::support::*;

fn endpoints(setup: &Setup) -> (Endpoint, Endpoint) {
    (setup.client_at(V4), setup.server_at(V4))
}

fn connect(client: &Endpoint, server: &Endpoint) -> Connecting {
    client
        .connect(server.local_addr().unwrap(), "localhost")
        .unwrap()
}

pub(crate) async fn assert_refused(connecting: Connecting) {
    let error = connecting.await.unwrap_err();
    let ConnectionError::ConnectionClosed(close) = &error else {
        panic!("ended with: {error}");
    };
    assert_eq!(close.code(), TransportErrorCode::CONNECTION_REFUSED);
}

#[test]
fn refusing_or_dropping_an_attempt_tells_the_client() {
    run(async {
        for version in VERSIONS {
            for explicit in [true, false] {
                let (client, server) = endpoints(&Setup::new().version(version));
                let connecting = connect(&client, &server);
                let incoming = server.accept().await.unwrap();
                assert_eq!(incoming.remote_address(), client.local_addr().unwrap());
                match explicit {
                    true => incoming.refuse(),
                    false => drop(incoming),
                }
                assert_refused(connecting).await;
                assert_eq!(server.open_connections(), 0);
            }
        }
    });
}

#[test]
fn a_retried_client_comes_back_validated_and_only_once() {
    run(async {
        for version in VERSIONS {
            let (client, server) = endpoints(&Setup::new().version(version));
            let connecting = connect(&client, &server);
            let mut incoming = server.accept().await.unwrap();
            assert!(!incoming.remote_address_validated());
            while !incoming.remote_address_validated() {
                incoming.retry().unwrap();
                incoming = server.accept().await.unwrap();
            }
            assert!(!incoming.may_retry());
            let incoming = incoming.retry().unwrap_err().into_incoming();
            let (client, server) = tokio::try_join!(connecting, incoming.into_future()).unwrap();
            assert!(client.handshake_info().unwrap().retried);
            Pair { client, server }.exchange(KIB).await;
        }
    });
}

#[test]
fn an_ignored_client_hears_nothing() {
    run(async {
        let timeout = Some(std::time::Duration::from_millis(300));
        let setup = Setup::new().transport(|config| config.handshake_timeout(timeout));
        let socket = crate::faulty::Faulty::new();
        let server = setup.server_at(V4);
        let connecting = connect(&setup.endpoint_on(&socket), &server);
        server.accept().await.unwrap().ignore();
        let error = connecting.await.unwrap_err();
        assert!(matches!(error, ConnectionError::TimedOut(why) if why.is_handshake()));
        assert_eq!(socket.take_sources(), []);
    });
}

#[test]
fn attempts_beyond_the_backlog_are_refused() {
    run(async {
        let mut setup = Setup::new();
        setup.server.max_handshakes(1);
        let (client, server) = endpoints(&setup);
        let first = connect(&client, &server);
        let held = server.accept().await.unwrap();
        assert_refused(connect(&client, &server)).await;
        tokio::try_join!(first, held.into_future()).unwrap();
    });
}

#[test]
fn a_connection_that_cannot_start_says_why() {
    run(async {
        let bare = Endpoint::client(V4.parse().unwrap()).unwrap();
        let own = bare.local_addr().unwrap();
        let error = bare.connect(own, "localhost").err();
        assert_eq!(error, Some(ConnectError::NoDefaultClientConfig));

        let client = Setup::new().client_at(V4);
        let error = client.connect(own, "not a name").err();
        assert_eq!(
            error,
            Some(ConnectError::InvalidServerName("not a name".into()))
        );
        for address in [V4.parse().unwrap(), port_at("::1", &bare)] {
            let error = client.connect(address, "localhost").err();
            assert_eq!(error, Some(ConnectError::InvalidRemoteAddress(address)));
        }
        assert_eq!(client.open_connections(), 0);
    });
}

#[test]
fn an_untrusted_certificate_is_our_error_and_the_servers_alert() {
    run(async {
        let (client, server) = (Setup::new().client_at(V4), Setup::new().server_at(V4));
        let accepting = async { server.accept().await.unwrap().await };
        let (ours, theirs) = tokio::join!(connect(&client, &server), accepting);
        let (
            Err(ConnectionError::TransportError(ours)),
            Err(ConnectionError::ConnectionClosed(theirs)),
        ) = (&ours, &theirs)
        else {
            panic!("{ours:?}, {theirs:?}");
        };
        assert!(matches!(
            ours.tls_error(),
            Some(rustls::Error::InvalidCertificate(_))
        ));
        assert_eq!(ours.code(), theirs.code());
        assert!(theirs.code().tls_alert().is_some());
    });
}

#[test]
fn each_end_sees_the_others_certificate_and_the_agreed_protocol() {
    run(async {
        let (mut setup, user) = (Setup::new(), Identity::new());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(user.roots(), provider.clone());
        let server = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(setup.identity.chain(), setup.identity.key.clone_key());
        let client = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(setup.identity.roots())
            .with_client_auth_cert(user.chain(), user.key.clone_key());
        setup.server = ServerConfig::new(server.unwrap().into()).unwrap();
        setup.client = ClientConfig::new(client.unwrap().into()).unwrap();
        setup.server.alpn(&[b"b", b"c"]);
        setup.client.alpn(&[b"a", b"c"]);

        let Pair { client, server } = setup.pair().await;
        assert_eq!((client.side(), server.side()), (Side::Client, Side::Server));
        assert_eq!(client.peer_identity(), Some(setup.identity.chain()));
        assert_eq!(server.peer_identity(), Some(user.chain()));
        assert_eq!(client.handshake_info().unwrap().alpn.unwrap(), b"c");
        assert_eq!(
            server.handshake_info().unwrap().server_name.unwrap(),
            "localhost"
        );
    });
}

#[test]
fn exported_secrets_match_only_for_the_same_connection_label_and_context() {
    run(async {
        let setup = Setup::new();
        let (pair, other) = (setup.pair().await, setup.pair().await);
        let export = |connection: &ebbtide::Connection, label: &[u8], context: &[u8]| {
            let mut secret = [0; 32];
            connection
                .export_keying_material(&mut secret, label, context)
                .unwrap();
            secret
        };
        let secret = export(&pair.client, b"label", b"context");
        pair.client.force_key_update();
        while pair.server.stats().key_updates == 0 {
            pair.exchange(10).await;
        }
        assert_eq!(secret, export(&pair.server, b"label", b"context"));
        assert_ne!(secret, export(&pair.server, b"other", b"context"));
        assert_ne!(secret, export(&pair.server, b"label", b"other"));
        assert_ne!(secret, export(&other.server, b"label", b"context"));
        assert_eq!(pair.server.peer_identity(), None);
    });
}

#[test]
fn early_data_arrives_once_whether_accepted_or_rejected() {
    run(async {
        for (version, accepts) in VERSIONS.into_iter().flat_map(|v| [(v, true), (v, false)]) {
            let mut setup = Setup::new().version(version);
            setup.client.early_data(true);
            setup.server.early_data(true);
            let (client, server) = endpoints(&setup);
            let unticketed = connect(&client, &server).into_0rtt().await.unwrap_err();
            let accepting = async { server.accept().await.unwrap().await };
            let (first, accepted) = tokio::try_join!(unticketed, accepting).unwrap();
            // The tickets travel ahead of the server's data.
            Pair {
                client: first,
                server: accepted,
            }
            .exchange(100 * KIB)
            .await;
            server.set_server_config(Some(setup.server.early_data(accepts).clone()));

            let early = connect(&client, &server).into_0rtt().await.unwrap();
            assert!(early.is_handshaking() && early.handshake_info().is_none());
            send_all(early.open_uni().await.unwrap(), payload(100 * KIB)).await;
            let accepting = server.accept().await.unwrap().accept().unwrap();
            let accepted = accepting.into_0rtt().await.unwrap();
            let recv = accepted.accept_uni().await.unwrap();
            assert_eq!(recv.is_0rtt(), accepts);
            expect_all(recv, payload(100 * KIB)).await;

            tokio::try_join!(early.established(), accepted.established()).unwrap();
            let info = early.handshake_info().unwrap();
            assert_eq!((info.resumed, info.early_data_accepted), (true, accepts));
        }
    });
}

#[test]
fn a_new_server_config_applies_to_new_connections_only() {
    run(async {
        let (old, new) = (Setup::new(), Setup::new());
        let (client, server) = endpoints(&old);
        let before = Pair::between(&client, &server).await;
        let (send, recv) = before.stream().await;
        let writer = parked(send_all(send, payload(4 * MIB))).await;

        server.set_server_config(Some(new.server.clone()));
        let after = Pair::between(&new.client_at(V4), &server).await;
        assert_eq!(after.client.peer_identity(), Some(new.identity.chain()));
        server.set_server_config(None);
        assert_refused(connect(&client, &server)).await;

        expect_all(recv, payload(4 * MIB)).await;
        writer.await.unwrap();
        after.exchange(KIB).await;
    });
}
