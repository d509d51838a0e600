//! Streams arrive byte-exact, whatever the network does.

use std::time::Duration;

use ebbtide_proto::congestion::Algorithm;
use ebbtide_proto::internal::TransportConfigExt;
use ebbtide_proto::{CryptoBackend, Side, Version};
use ebbtide_sim::{Conditions, Sim, Transfer};

/// One run with up to 10% loss plus reordering, duplication and corruption, 1 to 100 streams in
/// each direction, and random settings.
fn hostile_run(seed: u64, version: Version, relaxed: bool) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let conditions = Conditions {
        delay: Duration::from_micros(rng.u64(100..60_000)),
        rate: rng.bool().then(|| rng.u64(2..200) * 1_000_000),
        queue: rng.u64(20_000..500_000),
        mtu: rng.choice([1200, 1252, 1472, 1472, 9000]).unwrap(),
        loss: rng.f64() * 0.1,
        reorder: rng.f64() * 0.1,
        reorder_delay: Duration::from_micros(rng.u64(100..40_000)),
        duplicate: rng.f64() * 0.1,
        corrupt: rng.f64() * 0.05,
        ..Conditions::default()
    };
    let mut sim = Sim::new(seed, conditions);
    // Half of the runs get there by RFC 9368.
    sim.client_config
        .versions(&[version, Version::V1][..rng.usize(1..=2)]);
    sim.transport(|config| {
        if rng.bool() {
            config
                .initial_stream_window(rng.u64(500..50_000))
                .initial_connection_window(rng.u64(2000..100_000));
        }
        config
            .max_idle_timeout(None)
            .handshake_timeout(None)
            .relaxed_reverso(relaxed)
            .max_concurrent_uni_streams(rng.u32(1..150))
            .key_update_interval(rng.u64(20..2000))
            .congestion(
                rng.choice([Algorithm::Cubic, Algorithm::Bbr, Algorithm::NewReno])
                    .unwrap(),
            )
            .crypto_backend(if rng.u8(..5) == 0 {
                CryptoBackend::Ring
            } else {
                CryptoBackend::AwsLc
            })
    });
    let pair = sim.connect();
    assert_eq!(sim.end(pair, Side::Client).version(), version);

    let mut transfers = [Side::Client, Side::Server].map(|sender| {
        let streams = if rng.bool() {
            rng.u64(1..=100)
        } else {
            rng.u64(1..=4)
        };
        let sizes: Vec<_> = (0..streams)
            .map(|_| rng.u64(0..300_000 / streams) * rng.u64(0..8).min(1))
            .collect();
        Transfer::new(pair, sender, &sizes).erratic(rng.u64(..))
    });
    sim.run_until(|sim| transfers[0].pump(sim) & transfers[1].pump(sim));

    sim.run_until(|sim| {
        sim.end(pair, Side::Client).is_delivered() && sim.end(pair, Side::Server).is_delivered()
    });
    for side in [Side::Client, Side::Server] {
        let stats = sim.end(pair, side).stats();
        assert_eq!(
            (stats.receive_memory, stats.send_memory),
            (0, 0),
            "seed {seed}"
        );
    }
}

#[test]
fn v1_survives_a_hostile_network() {
    (0..1000).for_each(|seed| hostile_run(seed, Version::V1, true));
}

#[test]
fn v2_survives_a_hostile_network() {
    (1000..1200).for_each(|seed| hostile_run(seed, Version::V2, true));
}

#[test]
fn reverso_survives_a_hostile_network() {
    (2000..3000).for_each(|seed| hostile_run(seed, Version::Reverso, true));
}

#[test]
fn reverso_under_quicehs_rules_survives_a_hostile_network() {
    (3000..3500).for_each(|seed| hostile_run(seed, Version::Reverso, false));
}

#[test]
fn a_seed_repeats_its_run() {
    let run = || {
        let mut sim = Sim::new(
            5,
            Conditions {
                loss: 0.05,
                reorder: 0.05,
                ..Conditions::default()
            },
        );
        let start = sim.now;
        let pair = sim.connect();
        Transfer::new(pair, Side::Server, &[500_000]).run(&mut sim);
        (sim.now - start, sim.end(pair, Side::Server).stats())
    };
    assert_eq!(run(), run());
}
