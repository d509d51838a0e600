//! Negotiation, resumption and 0-RTT.

use std::sync::Arc;

use ebbtide_proto::rustls::{self, AlertDescription};
use ebbtide_proto::tcpls::Carrier;
use ebbtide_proto::{ClientConfig, ConnectionError, Event, PathStatus, ServerConfig, Side};
use ebbtide_sim::Identity;

use crate::net::{Setup, ms};
use crate::stock;
use crate::traffic::{Traffic, transfer};

fn early() -> Setup {
    let mut setup = Setup::new();
    setup.client.early_data(true);
    setup.server.early_data(true);
    setup
}

#[test]
fn both_ends_agree_and_the_second_session_resumes() {
    let setup = Setup::new();
    for resumed in [false, true] {
        let mut net = setup.connect(1);
        let [client, server] = [Side::Client, Side::Server].map(|side| {
            let (session, mut secret) = (net.end(side), [0; 40]);
            session
                .export_keying_material(&mut secret, b"label", b"context")
                .unwrap();
            let info = session.handshake_info().unwrap();
            assert_eq!(
                (info.alpn.as_deref(), info.resumed),
                (Some(&b"test"[..]), resumed)
            );
            assert_eq!(session.carrier(), Carrier::Tcpls);
            secret
        });
        assert_eq!(client, server);
        assert_eq!(
            net.client().peer_identity().unwrap(),
            std::slice::from_ref(&Identity::shared().certificate)
        );
    }
}

#[test]
fn an_untrusted_certificate_fails_at_both_ends() {
    let mut setup = Setup::new();
    setup.client = Identity::new(&rcgen::PKCS_ED25519, 0).client();
    setup.client.alpn(&[b"test"]);
    let mut net = setup.start(2);
    let error = net.ending(Side::Client);
    assert!(
        matches!(&error, ConnectionError::TransportError(error) if error.tls_error().is_some()),
        "{error}"
    );
    net.until("the alert", |net| !net.attempt_errors.is_empty());
    assert!(matches!(
        net.attempt_errors[..],
        [ConnectionError::ConnectionClosed(_)]
    ));
}

#[test]
fn another_application_protocol_is_refused() {
    let mut setup = Setup::new();
    setup.client.alpn(&[b"other"]);
    let ConnectionError::ConnectionClosed(error) = setup.start(3).ending(Side::Client) else {
        panic!("another ending");
    };
    assert_eq!(
        error.code().tls_alert(),
        Some(AlertDescription::NoApplicationProtocol)
    );
}

#[test]
fn a_certificate_that_spans_records_and_a_client_certificate_both_work() {
    let large = Identity::new(&rcgen::PKCS_ED25519, 40_000);
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(
        large.roots(),
        stock::provider(),
    );
    let chain = || (vec![large.certificate.clone()], large.key.clone_key());
    let server = stock::server_builder().with_client_cert_verifier(verifier.build().unwrap());
    let client = stock::client_builder().with_root_certificates(large.roots());
    let setup = Setup {
        server: ServerConfig::new(Arc::new(
            server.with_single_cert(chain().0, chain().1).unwrap(),
        ))
        .unwrap(),
        client: ClientConfig::new(Arc::new(
            client.with_client_auth_cert(chain().0, chain().1).unwrap(),
        ))
        .unwrap(),
    };
    let mut net = setup.connect(4);
    assert_eq!(net.server().peer_identity().unwrap(), chain().0);
    assert_eq!(net.server().handshake_info().unwrap().alpn, None);
    net.open(1, PathStatus::Available);
    transfer(&mut net, Side::Client, &[100_000]);
}

#[test]
fn early_data_arrives_before_the_handshake_completes() {
    let setup = early();
    assert!(!setup.start(5).client().has_early_keys());
    setup.connect(5);
    let mut net = setup.start(5);
    assert!(net.client().has_early_keys());
    let mut traffic = Traffic::new(&mut net, Side::Client, &[300]);
    traffic.finish(&mut net);
    assert!(net.server().is_handshaking() && net.server().streams().is_0rtt(traffic.ids[0]));
    net.wait(ms(30));
    for side in [Side::Client, Side::Server] {
        assert!(net.end(side).handshake_info().unwrap().early_data_accepted);
    }
    assert!(net.client().is_delivered());
}

#[test]
fn early_streams_arrive_whether_they_are_accepted_or_not() {
    let changes: [fn(Setup) -> Setup; 3] = [
        |setup| setup,
        |mut setup| {
            setup.server.early_data(false);
            setup
        },
        |setup| setup.transport(|config| config.initial_stream_window(2000)),
    ];
    for (seed, change) in (0..).zip(changes) {
        let setup = early();
        setup.connect(seed);
        let mut net = change(setup).start(seed);
        transfer(&mut net, Side::Client, &[10, 100_000]);
        assert_eq!(
            net.client().handshake_info().unwrap().early_data_accepted,
            seed == 0
        );
        net.until("acknowledgements", |net| net.client().is_delivered());
    }
}

#[test]
fn a_handshake_that_gets_no_answer_times_out() {
    let mut net = Setup::new().start(6);
    net.dark = vec![0];
    assert!(
        matches!(net.ending(Side::Client), ConnectionError::TimedOut(timeout) if timeout.is_handshake())
    );
    assert!(!net.has_seen(Side::Client, &Event::Connected));
}
