//! Everything at once: early data, moves, key and ID changes, and a path that keeps changing.

use std::net::SocketAddr;

use ebbtide_proto::congestion::Algorithm;
use ebbtide_proto::internal::TransportConfigExt;
use ebbtide_proto::{Dir, ReadError, Side, Version, WhenFull};
use ebbtide_sim::{Admission, Conditions, EcnBehaviour, Identity, Pair, Sim, Transfer, content};
use fastrand::Rng;

use crate::support::*;

fn run(seed: u64, version: Version) {
    let mut rng = Rng::with_seed(seed);
    let mut sim = Sim::new(seed, Conditions::default());
    let algorithm = rng.choice([Algorithm::Cubic, Algorithm::Bbr]).unwrap();
    let relaxed = rng.bool();
    sim.client_config
        .versions(&[version, Version::V1])
        .early_data(true);
    let configure = |sim: &mut Sim| {
        sim.server_config.early_data(true);
        sim.transport(|config| {
            config
                .congestion(algorithm)
                .relaxed_reverso(relaxed)
                .handshake_timeout(None)
                .max_idle_timeout(Some(ms(300_000)))
        });
    };
    configure(&mut sim);
    settled(&mut sim);
    if rng.bool() {
        sim.server_config = Identity::shared().server();
        configure(&mut sim);
    }
    if rng.bool() {
        sim.server_config
            .preferred_address(SocketAddr::from(([203, 0, 113, 2], 4433)));
    }
    sim.server.admission = rng
        .choice([Admission::Accept, Admission::Validate])
        .unwrap();
    (sim.up.conditions, sim.down.conditions) = (conditions(&mut rng), conditions(&mut rng));

    let handle = sim.start();
    let streams = client(&mut sim, handle).streams();
    let id = streams.open(Dir::Bi).unwrap();
    let request = content(id, 0, rng.usize(1..40_000));
    assert_eq!(streams.write(id, &request), Ok(request.len()));
    streams.finish(id).unwrap();
    let pair = sim.establish(handle);

    let mut transfers =
        SIDES.map(|side| Transfer::new(pair, side, &[rng.u64(..400_000); 2]).erratic(seed));
    let mut pump = |sim: &mut Sim| transfers[0].pump(sim) & transfers[1].pump(sim);
    for _ in 0..30 {
        disturb(&mut sim, pair, &mut rng);
        let longest = 1 << rng.u32(1..11);
        sim.run_with(ms(rng.u64(..longest)), |sim| _ = pump(sim));
    }
    sim.run_until(pump);
    let mut arrived = Vec::new();
    sim.run_until(|sim| {
        let (data, error) = drain(sim.end(pair, Side::Server), id);
        arrived.extend(data);
        !matches!(error, Some(ReadError::Blocked | ReadError::ClosedStream))
    });
    assert!(arrived == request, "seed {seed}");

    // Whatever has happened, a good network is soon used in full again.
    (sim.up.conditions, sim.down.conditions) = Default::default();
    (sim.client.local_mtu, sim.server.local_mtu) = (usize::MAX, usize::MAX);
    sim.run_for(ms(20_000));
    let start = sim.now;
    exchange(&mut sim, pair, 100_000);
    assert!(
        sim.now - start < ms(3000),
        "{:?} with seed {seed}",
        sim.now - start
    );
    let (client, server) = (
        path(&mut sim, pair, Side::Client),
        path(&mut sim, pair, Side::Server),
    );
    assert_eq!(
        (client.local, client.remote),
        (server.remote, server.local),
        "seed {seed}"
    );
}

fn conditions(rng: &mut Rng) -> Conditions {
    use EcnBehaviour::{Bleach, Drop, MarkFrom, Pass};
    Conditions {
        mtu: rng.choice([1200, 1300, 1472, 9000]).unwrap(),
        loss: rng.f64() * 0.08,
        reorder: rng.f64() * 0.1,
        duplicate: rng.f64() * 0.05,
        ecn: rng
            .choice([Pass, Pass, MarkFrom(10_000), Bleach, Drop])
            .unwrap(),
        ..Conditions::bottleneck(rng.u64(5..50) * 1_000_000, ms(rng.u64(20..120)))
    }
}

fn disturb(sim: &mut Sim, pair: Pair, rng: &mut Rng) {
    let (now, side) = (sim.now, rng.choice(SIDES).unwrap());
    let address = SocketAddr::from(([192, 0, 2, rng.u8(1..3)], rng.u16(1..4)));
    match rng.u8(..8) {
        // It may be too early, or another move may be under way.
        0 => _ = sim.end(pair, Side::Client).migrate(now, address),
        1 => sim.end(pair, Side::Client).rebind(now, address),
        2 => sim.end(pair, side).rotate_connection_ids(),
        3 => sim.end(pair, side).force_key_update(),
        4 => sim.up.conditions = conditions(rng),
        5 => sim.down.conditions = conditions(rng),
        6 => {
            let host = if rng.bool() {
                &mut sim.client
            } else {
                &mut sim.server
            };
            host.local_mtu = rng.choice([1252, 1400, usize::MAX]).unwrap();
        }
        _ => {
            let end = sim.end(pair, side);
            let data = vec![0; end.max_datagram_size().unwrap()];
            end.send_datagram(data.into(), WhenFull::DropOldest, None)
                .unwrap();
        }
    }
}

#[test]
fn a_connection_outlasts_any_mix_of_changes() {
    for (seed, version) in (0..300).zip(VERSIONS.into_iter().cycle()) {
        run(seed, version);
    }
}
