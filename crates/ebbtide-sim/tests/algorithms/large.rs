//! Large flights: their limit, their compression, and the round trips that they cost.

use ebbtide_proto::{ServerConfig, Side, Version, tls};
use ebbtide_sim::{Admission, Conditions, Identity, Sim};
use rustls::sign::CertifiedKey;

use crate::support::*;

const LIMIT: usize = 65_535;

fn ml_dsa_65() -> Ends {
    Ends::with_key(certified(&Identity::new(&rcgen::PKCS_ML_DSA_65, 0)))
}

/// A key whose Certificate message has `len` bytes, most of them in a "certificate" that no path
/// needs: noise, or else zeros.
fn chain_of(len: usize, is_noise: bool) -> CertifiedKey {
    let mut key = certified(&Identity::new(&rcgen::PKCS_ML_DSA_87, 0));
    let mut filler = vec![0; len - 4 - 2 * 5 - key.cert[0].len()];
    if is_noise {
        fastrand::Rng::with_seed(1).fill(&mut filler);
    }
    key.cert.push(filler.into());
    key
}

#[test]
fn padding_brings_an_ml_dsa_65_certificate_in_one_round_trip() {
    let ends = ml_dsa_65();
    let [v1, v2, reverso] = [Version::V1, Version::V2, Version::Reverso];
    for versions in [&[v1][..], &[v2], &[reverso], &[reverso, v1]] {
        for (padding, expected) in [(0, 2.0), (4800, 1.0)] {
            let mut sim = ends.sim(1, Conditions::default());
            sim.client_config
                .versions(versions)
                .pad_first_flight(padding);
            assert_eq!(round_trips(&mut sim), expected, "{versions:?}");
        }
    }
}

#[test]
fn padding_is_whole_datagrams_within_the_initial_window() {
    for (asked, sent) in [(0, 2400), (2400, 2400), (2401, 3600), (u16::MAX, 12_000)] {
        let mut sim = Sim::new(1, Conditions::default());
        sim.client_config.pad_first_flight(asked);
        sim.start();
        sim.step(sim.now);
        assert_eq!(bytes_sent(&sim, Side::Client), sent);
    }
}

#[test]
fn a_token_does_the_work_of_padding() {
    let mut sim = ml_dsa_65().sim(1, Conditions::default());
    assert_eq!(round_trips(&mut sim), 2.0);
    sim.run_for(std::time::Duration::from_secs(1));
    assert_eq!(round_trips(&mut sim), 1.0);
    assert!(bytes_sent(&sim, Side::Server) > 10_000, "a full handshake");

    sim.run_for(std::time::Duration::from_secs(1));
    sim.client_config.pad_first_flight(12_000);
    sim.start();
    sim.step(sim.now);
    assert_eq!(bytes_sent(&sim, Side::Client), 2400);
}

#[test]
fn a_padded_flight_copes_with_loss_reordering_and_retry() {
    let conditions = Conditions {
        loss: 0.1,
        reorder: 0.3,
        ..Conditions::default()
    };
    let ends = ml_dsa_65();
    for seed in 0..20 {
        let mut sim = ends.sim(seed, conditions);
        sim.client_config.pad_first_flight(12_000);
        if seed % 2 == 1 {
            sim.server.admission = Admission::Validate;
        }
        transfer(&mut sim);
    }
}

#[test]
fn the_window_doubles_during_a_long_flight() {
    let mut sim = Ends::with_key(chain_of(LIMIT, true)).sim(1, Conditions::default());
    sim.client_config.pad_first_flight(4800);
    // Some 74 kB: 12, 24 and then 48 would hold it, and a fixed window would need seven.
    let waited = round_trips(&mut sim);
    assert!(waited <= 4.0, "{waited}");
}

#[test]
fn the_longest_chain_works_and_survives_loss() {
    let mut ends = Ends::with_key(chain_of(LIMIT, true));
    tls::check_chain_size(&ends.key.cert).unwrap();
    // TCP's record headers count towards a server's limit.
    ends.client_key = Some(chain_of(65_400, true));
    ends.work();
    ends.survive_loss(12);
}

#[test]
fn a_longer_chain_is_refused_in_so_many_words() {
    let too_long = ["chain", "over the limit of 65535"];
    assert!(tls::check_chain_size(&chain_of(LIMIT + 1, true).cert).is_err());
    // rustls lets one more byte pass in a compressed chain.
    for (len, is_noise) in [(LIMIT + 2, true), (200_000, true), (200_000, false)] {
        let key = chain_of(len, is_noise);
        let own_key = Identity::shared().key.clone_key();
        let error = ServerConfig::with_single_cert(key.cert.clone(), own_key).unwrap_err();
        assert!(too_long.iter().all(|part| error.to_string().contains(part)));

        assert_all_say(
            Ends::with_key(key.clone()).failures(Side::Client),
            &too_long,
        );
        let mut ends = Ends::new();
        ends.client_key = Some(key);
        assert_all_say(ends.failures(Side::Server), &too_long);
    }
}

#[test]
fn a_chain_is_compressed_if_both_ends_can() {
    let mut ends = Ends::with_key(chain_of(40_000, false));
    ends.client_key = Some(ends.key.clone());
    for (compression, expected) in [(true, 10_000..20_000), (false, 44_000..60_000)] {
        ends.compression = compression;
        let mut sim = ends.sim(1, Conditions::default());
        let pair = sim.connect();
        let mut net = ends.setup().connect(1);
        for side in SIDES {
            assert!(sim.end(pair, side).peer_identity().unwrap() == ends.key.cert);
            let over_tcp = net.end(side).stats().paths[0].bytes_sent;
            assert!(net.end(side).peer_identity().unwrap() == ends.key.cert);
            let sent = bytes_sent(&sim, side);
            assert!(expected.contains(&sent), "{side}: {sent}");
            assert!(over_tcp < expected.end, "{side}: {over_tcp}");
        }
    }
}
