//! Cipher suites, certificates, versions, address validation, and loss during the handshake.

use std::cell::Cell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use ebbtide_proto::{
    Cipher, ClientConfig, ConnectionError, CryptoBackend, ServerConfig, Side, TransportErrorCode,
    Version,
};
use ebbtide_sim::{Admission, Conditions, Datagram, Identity, Pair, Sim};
use rustls::crypto::aws_lc_rs::cipher_suite::{
    TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs, ring};
use rustls::server::WebPkiClientVerifier;
use rustls::{AlertDescription, NamedGroup};

use crate::support::*;

fn client_with(provider: CryptoProvider, own: Option<&Identity>, version: Version) -> ClientConfig {
    let builder = rustls::ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(Identity::shared().roots());
    let tls = match own {
        Some(own) => builder
            .with_client_auth_cert(vec![own.certificate.clone()], own.key.clone_key())
            .unwrap(),
        None => builder.with_no_client_auth(),
    };
    ClientConfig::new(tls.into())
        .unwrap()
        .versions(&[version])
        .clone()
}

fn server_that_requires(client: &Identity) -> ServerConfig {
    let (provider, own) = (Arc::new(aws_lc_rs::default_provider()), Identity::shared());
    let verifier = WebPkiClientVerifier::builder_with_provider(client.roots(), provider.clone());
    let tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(vec![own.certificate.clone()], own.key.clone_key());
    ServerConfig::new(tls.unwrap().into()).unwrap()
}

/// Starts a connection that must fail, and returns why it did.
fn failure(sim: &mut Sim) -> ConnectionError {
    let handle = sim.start();
    sim.run_until(|sim| client(sim, handle).close_reason().is_some());
    client(sim, handle).close_reason().unwrap().clone()
}

fn peer_code(error: ConnectionError) -> TransportErrorCode {
    match error {
        ConnectionError::ConnectionClosed(error) => error.code(),
        other => panic!("the peer's transport did not close: {other}"),
    }
}

/// Connects, and returns how many round trips the client waited.
fn round_trips(sim: &mut Sim) -> (Pair, f64) {
    let (start, handle) = (sim.now, sim.start());
    sim.run_until(|sim| !client(sim, handle).is_handshaking());
    let waited = (sim.now - start).div_duration_f64(RTT);
    (sim.establish(handle), waited)
}

/// The version and source ID of a datagram that starts with a long header.
fn long_header(datagram: &Datagram) -> Option<(u32, Vec<u8>)> {
    let data = Some(&datagram.data).filter(|data| data[0] & 0x80 != 0)?;
    let source = &data[6 + usize::from(data[5])..];
    let version = u32::from_be_bytes(*data[1..].first_chunk()?);
    Some((version, source[1..][..source[0].into()].to_vec()))
}

#[test]
fn every_cipher_suite_carries_data_with_either_back_end() {
    let suites = [
        (TLS13_AES_128_GCM_SHA256, Cipher::Aes128),
        (TLS13_AES_256_GCM_SHA384, Cipher::Aes256),
        (TLS13_CHACHA20_POLY1305_SHA256, Cipher::ChaCha20),
    ];
    for version in VERSIONS {
        for (suite, cipher) in suites {
            let mut sim = sim_in(version, Conditions::default());
            let provider = CryptoProvider {
                cipher_suites: vec![suite, TLS13_AES_128_GCM_SHA256],
                ..aws_lc_rs::default_provider()
            };
            sim.client_config = client_with(provider, None, version);
            sim.transport(|config| config.crypto_backend(CryptoBackend::Ring));
            let mut other = ebbtide_proto::TransportConfig::default();
            other.crypto_backend(CryptoBackend::AwsLc);
            sim.server_config.transport_config(other.into());

            let pair = settled(&mut sim);
            sim.end(pair, Side::Client).force_key_update();
            exchange(&mut sim, pair, 50_000);
            for side in SIDES {
                assert_eq!(info(&mut sim, pair, side).cipher, cipher);
                assert_eq!(sim.end(pair, side).stats().key_updates, 1);
            }
        }
    }
}

#[test]
fn the_default_handshake_is_post_quantum_and_takes_one_round_trip() {
    for mut sim in sims() {
        sim.client_config.alpn(&[b"a", b"b"]);
        sim.server_config.alpn(&[b"c", b"b"]);
        let (pair, waited) = round_trips(&mut sim);
        assert_eq!(waited, 1.0);
        let info = info(&mut sim, pair, Side::Server);
        assert_eq!(info.key_exchange, Some(NamedGroup::X25519MLKEM768));
        assert_eq!(info.alpn.as_deref(), Some(&b"b"[..]));
        assert_eq!(info.server_name.as_deref(), Some("localhost"));
    }
}

/// With both providers compiled in, rustls panics wherever one is not named.
#[test]
#[allow(deprecated, reason = "programs still enable the ring provider")]
fn both_rustls_providers_can_be_enabled_at_once() {
    for version in VERSIONS {
        let mut sim = sim_in(version, Conditions::default());
        sim.connect();
        sim.client_config = client_with(ring::default_provider(), None, version);
        let pair = sim.connect();
        exchange(&mut sim, pair, 10_000);
        let key_exchange = info(&mut sim, pair, Side::Client).key_exchange;
        assert_ne!(key_exchange, Some(NamedGroup::X25519MLKEM768));
    }
    assert!(CryptoProvider::get_default().is_none());
}

#[test]
fn each_end_learns_the_certificate_of_the_other() {
    let own = Identity::new(&rcgen::PKCS_ECDSA_P256_SHA256, 3000);
    for version in VERSIONS {
        let mut sim = sim_in(version, Conditions::default());
        sim.server_config = server_that_requires(&own);
        sim.client_config = client_with(aws_lc_rs::default_provider(), Some(&own), version);
        let pair = sim.connect();
        for (side, peer) in [(Side::Client, Identity::shared()), (Side::Server, &own)] {
            let chain = sim.end(pair, side).peer_identity().unwrap();
            assert_eq!(chain, std::slice::from_ref(&peer.certificate));
        }
    }
}

#[test]
fn a_client_without_the_required_certificate_is_refused() {
    let wanted = Identity::new(&rcgen::PKCS_ED25519, 0);
    for mut sim in sims() {
        sim.server_config = server_that_requires(&wanted);
        let alert = peer_code(failure(&mut sim)).tls_alert();
        assert_eq!(alert, Some(AlertDescription::CertificateRequired));
        assert!(!took(
            &mut sim,
            Side::Server,
            &ebbtide_proto::Event::Connected
        ));
    }
}

#[test]
fn exported_keying_material_depends_on_connection_label_and_context_alone() {
    for mut sim in sims() {
        let handle = sim.start();
        let too_early = client(&mut sim, handle).export_keying_material(&mut [0; 32], b"a", b"");
        assert!(too_early.is_err());
        let pairs = [sim.establish(handle), sim.connect()];
        let mut secrets = HashSet::new();
        for pair in pairs {
            for (label, context) in [(b"a", b"x"), (b"a", b"y"), (b"b", b"x")] {
                let [ours, theirs] = SIDES.map(|side| {
                    let mut secret = [0; 32];
                    let end = sim.end(pair, side);
                    end.export_keying_material(&mut secret, label, context)
                        .unwrap();
                    secret
                });
                assert_eq!(ours, theirs);
                assert!(secrets.insert(ours));
            }
        }
    }
}

#[test]
fn a_compatible_version_is_reached_with_no_extra_round_trip() {
    for version in VERSIONS {
        let mut sim = Sim::new(1, Conditions::default());
        sim.server_config.versions(&[Version::V1, version]);
        sim.client_config
            .versions(&[Version::Reverso, Version::V2, Version::V1]);
        let up = capture(&mut sim.up);
        let (pair, waited) = round_trips(&mut sim);
        assert_eq!(waited, 1.0);
        assert_eq!(long_header(&up.borrow()[0]).unwrap().0, 1);
        assert_eq!(
            SIDES.map(|side| sim.end(pair, side).version()),
            [version; 2]
        );
        exchange(&mut sim, pair, 10_000);
    }
}

#[test]
fn version_negotiation_finds_the_version_in_common() {
    for [first, common] in [[0, 1], [0, 2], [1, 2], [2, 1]].map(|at| at.map(|at| VERSIONS[at])) {
        let mut sim = Sim::new(1, Conditions::default());
        sim.client_config.versions(&[first, common]);
        sim.server_config.versions(&[common]);
        let down = capture(&mut sim.down);
        let (pair, waited) = round_trips(&mut sim);
        assert_eq!(long_header(&down.borrow()[0]).unwrap().0, 0);
        assert_eq!(
            (sim.end(pair, Side::Client).version(), waited),
            (common, 2.0)
        );
        exchange(&mut sim, pair, 10_000);
    }
}

#[test]
fn with_no_version_in_common_the_client_fails_at_once() {
    for version in VERSIONS {
        let mut sim = sim_in(version, Conditions::default());
        let others: Vec<_> = VERSIONS
            .into_iter()
            .filter(|other| *other != version)
            .collect();
        sim.server_config.versions(&others);
        let start = sim.now;
        assert_eq!(failure(&mut sim), ConnectionError::VersionMismatch);
        assert_eq!(sim.now - start, RTT);
        assert!(sim.server.connections.is_empty());
    }
}

#[test]
fn a_refused_client_is_told_so() {
    for mut sim in sims() {
        sim.server.admission = Admission::Refuse;
        assert_eq!(
            peer_code(failure(&mut sim)),
            TransportErrorCode::CONNECTION_REFUSED
        );
    }
}

#[test]
fn an_attempt_that_was_held_is_answered_as_soon_as_it_is_accepted() {
    for mut sim in sims() {
        sim.server.admission = Admission::Hold;
        let handle = sim.start();
        sim.run_for(ms(500));
        assert_eq!(sim.server.undecided.len(), 1);
        let (accepted_at, incoming) = (sim.now, sim.server.undecided.remove(0));
        let accepted = sim.server.endpoint.accept(sim.now, incoming);
        sim.server.connections.extend([accepted]);
        sim.establish(handle);
        assert_eq!(sim.now - accepted_at, RTT);
    }
}

#[test]
fn a_retry_costs_one_round_trip_and_still_allows_a_change_of_version() {
    for version in VERSIONS {
        let mut sim = sim_in(version, Conditions::default());
        sim.client_config.versions(&[version, Version::V1]);
        sim.server.admission = Admission::Validate;
        let (pair, waited) = round_trips(&mut sim);
        assert_eq!(
            (sim.end(pair, Side::Client).version(), waited),
            (version, 2.0)
        );
        assert_eq!(
            SIDES.map(|side| info(&mut sim, pair, side).retried),
            [true; 2]
        );
        exchange(&mut sim, pair, 10_000);
    }
}

#[test]
fn after_a_retry_half_a_hello_is_acknowledged_under_the_final_source_id() {
    for mut sim in sims() {
        sim.server.admission = Admission::Validate;
        // Datagrams 2 and 3 are the halves of the hello that follows the Retry.
        let up = capture_if(&mut sim.up, |index| index != 3);
        let handle = sim.start();
        sim.run_for(RTT);
        let down = capture(&mut sim.down);
        sim.run_for(RTT);
        assert_eq!(down.borrow().len(), 1, "the acknowledgement alone");
        sim.up.inject(sim.now, up.borrow()[3].clone());
        let resumed_at = sim.now;
        sim.establish(handle);
        assert_eq!(sim.now - resumed_at, RTT);

        let headers: Vec<_> = down.borrow().iter().filter_map(long_header).collect();
        assert!(headers.len() >= 3 && headers.iter().all(|header| *header == headers[0]));
    }
}

#[test]
fn of_two_retries_for_one_hello_the_client_obeys_whichever_comes_first() {
    for order in [[0, 1], [1, 0]] {
        for mut sim in sims() {
            sim.server.admission = Admission::Validate;
            let retries = capture_if(&mut sim.down, |_| false);
            let (start, handle) = (sim.now, sim.start());
            sim.run_for(RTT);
            sim.down.untap();
            let retries = retries.take();
            assert_eq!(retries.len(), 2);
            assert_ne!(long_header(&retries[0]), long_header(&retries[1]));
            for (delay, index) in (0..).zip(order) {
                sim.down.inject(sim.now + ms(delay), retries[index].clone());
            }
            sim.establish(handle);
            assert_eq!(sim.now - start, RTT * 5 / 2);
            assert_eq!(sim.server.connections.len(), 1);
        }
    }
}

#[test]
fn a_token_from_an_earlier_connection_spares_the_retry_only_at_the_same_address() {
    for mut sim in sims() {
        sim.server.admission = Admission::Validate;
        let retried = |sim: &mut Sim| {
            let pair = settled(sim);
            info(sim, pair, Side::Client).retried
        };
        assert!(retried(&mut sim));
        assert!(!retried(&mut sim));
        Nat::install(&mut sim).set(ELSEWHERE);
        assert!(retried(&mut sim));
    }
}

fn large_identities() -> [Identity; 2] {
    [
        Identity::new(&rcgen::PKCS_ED25519, 5000),
        Identity::new(&rcgen::PKCS_ML_DSA_65, 0),
    ]
}

fn sim_with(identity: &Identity, versions: &[Version]) -> Sim {
    assert!(identity.certificate.len() > 4000);
    let mut sim = Sim::new(1, Conditions::default());
    sim.server_config = identity.server();
    sim.client_config = identity.client().versions(versions).clone();
    sim
}

#[test]
fn a_handshake_with_a_large_certificate_survives_each_single_loss() {
    let [v1, v2, reverso] = VERSIONS;
    for identity in large_identities() {
        for versions in [&[v1][..], &[v2], &[reverso], &[reverso, v1]] {
            for sender in SIDES {
                for lost in 0.. {
                    println!("{versions:?} without the {sender}'s datagram {lost}");
                    let mut sim = sim_with(&identity, versions);
                    let link = if sender == Side::Client {
                        &mut sim.up
                    } else {
                        &mut sim.down
                    };
                    let sent = capture_if(link, move |index| index != lost);
                    let start = sim.now;
                    let pair = sim.connect();
                    let was_in_handshake = lost < sent.borrow().len();
                    exchange(&mut sim, pair, 1000);
                    // At worst one probe timeout from before any round trip was measured.
                    assert!(sim.now - start < ms(300) + 6 * RTT, "{:?}", sim.now - start);
                    if !was_in_handshake {
                        break;
                    }
                }
            }
        }
    }
}

#[test]
fn a_server_keeps_to_the_amplification_limit_and_the_client_probes_to_lift_it() {
    let identity = Identity::new(&rcgen::PKCS_ML_DSA_87, 0);
    for version in VERSIONS {
        let mut sim = sim_with(&identity, &[version]);
        let (blocked, down) = (Rc::new(Cell::new(false)), capture(&mut sim.down));
        let gate = blocked.clone();
        let up = capture_if(&mut sim.up, move |_| !gate.get());
        let handle = sim.start();
        sim.run_for(ms(1));
        blocked.set(true);
        let bytes = |capture: &Capture| capture.borrow().iter().map(|d| d.data.len()).sum();
        let received: usize = bytes(&up);
        sim.run_for(ms(2000));
        let sent: usize = bytes(&down);
        assert!(
            (2 * received..=3 * received).contains(&sent),
            "{sent} for {received}"
        );
        assert!(client(&mut sim, handle).is_handshaking());
        blocked.set(false);
        sim.establish(handle);
    }
}

#[test]
fn a_validated_client_gets_a_large_certificate_in_one_flight() {
    let [_, identity] = large_identities();
    for version in VERSIONS {
        let mut sim = sim_with(&identity, &[version]);
        sim.server.admission = Admission::Validate;
        let (handle, down) = (sim.start(), capture(&mut sim.down));
        sim.run_for(RTT * 3 / 2);
        let sent: usize = down
            .borrow()
            .iter()
            .map(|datagram| datagram.data.len())
            .sum();
        assert!(sent > 4 * 2400, "{sent}");
        sim.establish(handle);
    }
}
