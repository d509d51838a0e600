//! MTU discovery and ECN.

use ebbtide_proto::congestion::Algorithm;
use ebbtide_proto::{Ecn, Event, Side};
use ebbtide_sim::{Conditions, EcnBehaviour, Pair, Sim, Transfer};

use crate::support::*;

fn mtu(sim: &mut Sim, pair: Pair) -> usize {
    path(sim, pair, Side::Server).mtu.into()
}

/// The search stops within a sixty-fourth of the limit.
#[track_caller]
fn assert_found(sim: &mut Sim, pair: Pair, limit: usize) {
    let mtu = mtu(sim, pair);
    assert!(
        (limit - limit / 64..=limit).contains(&mtu),
        "{mtu} of {limit}"
    );
}

fn narrow() -> Conditions {
    Conditions::bottleneck(20_000_000, RTT)
}

#[test]
fn a_path_starts_at_1200_and_probes_up_to_what_it_carries() {
    for limit in [1200, 1232, 1392, 1472, 8972, 65_487] {
        for mut sim in sims_on(Conditions {
            mtu: limit,
            ..Conditions::default()
        }) {
            let up = capture(&mut sim.up);
            let pair = sim.connect();
            assert!(
                up.borrow()
                    .iter()
                    .all(|datagram| datagram.data.len() <= 1200)
            );
            download(&mut sim, pair, 1_000_000);
            sim.run_for(ms(5000));
            assert_found(&mut sim, pair, limit);

            let (found, down) = (mtu(&mut sim, pair), capture(&mut sim.down));
            download(&mut sim, pair, 200_000);
            assert_eq!(
                down.borrow()
                    .iter()
                    .map(|datagram| datagram.data.len())
                    .max(),
                Some(found)
            );
        }
    }
}

#[test]
fn the_limit_of_the_receiver_caps_the_search() {
    for mut sim in sims() {
        let mut config = ebbtide_proto::TransportConfig::default();
        config.max_udp_payload(1350);
        sim.client_config.transport_config(config.into());
        let down = capture(&mut sim.down);
        let pair = sim.connect();
        download(&mut sim, pair, 500_000);
        assert_eq!(
            down.borrow()
                .iter()
                .map(|datagram| datagram.data.len())
                .max(),
            Some(1350)
        );
    }
}

#[test]
fn a_size_that_the_socket_refuses_is_given_up_at_once() {
    for mut sim in sims_on(narrow()) {
        sim.server.local_mtu = 1400;
        let pair = settled(&mut sim);
        assert_found(&mut sim, pair, 1400);
        assert_eq!(sim.end(pair, Side::Server).stats().packets_lost, 0);

        sim.server.local_mtu = 1252;
        let mut transfer = endless(pair);
        transfer.pump(&mut sim);
        sim.step(sim.now);
        assert!(mtu(&mut sim, pair) <= 1252);
        assert!(pump_for(&mut sim, &mut transfer, ms(1000)) > 1_500_000);
        assert_found(&mut sim, pair, 1252);
    }
}

#[test]
fn a_black_hole_lowers_the_mtu_and_its_end_raises_it_again() {
    for (before, during) in [(1472, 1300), (8972, 1472)] {
        for mut sim in sims_on(Conditions {
            mtu: before,
            queue: 200_000,
            ..narrow()
        }) {
            let pair = sim.connect();
            let mut transfer = endless(pair);
            pump_for(&mut sim, &mut transfer, ms(500));
            sim.down.conditions.mtu = during;
            assert!(pump_for(&mut sim, &mut transfer, ms(1500)) > 1_000_000);
            sim.run_for(ms(3000));
            assert_found(&mut sim, pair, during);

            sim.down.conditions.mtu = before;
            sim.run_for(ms(5000));
            pump_for(&mut sim, &mut transfer, ms(300));
            sim.run_for(ms(3000));
            assert_found(&mut sim, pair, before);
        }
    }
}

#[test]
fn congestion_random_loss_and_outages_are_not_taken_for_a_black_hole() {
    for mut sim in sims_on(Conditions {
        queue: 10_000,
        ..narrow()
    }) {
        sim.transport(|config| config.max_udp_payload(1452));
        let pair = settled(&mut sim);
        assert!(took(&mut sim, Side::Server, &Event::MtuChanged));
        let mut transfer = endless(pair);
        for (loss, time) in [
            (0.0, 1000),
            (0.1, 3000),
            (1.0, 50),
            (0.0, 300),
            (1.0, 2000),
            (0.0, 3000),
        ] {
            sim.down.conditions.loss = loss;
            pump_for(&mut sim, &mut transfer, ms(time));
        }
        assert!(sim.end(pair, Side::Server).stats().packets_lost > 50);
        assert!(!took(&mut sim, Side::Server, &Event::MtuChanged));
        let down = capture(&mut sim.down);
        pump_for(&mut sim, &mut transfer, RTT);
        assert!(
            down.borrow()
                .iter()
                .filter(|datagram| datagram.data.len() == 1452)
                .count()
                > 10
        );
    }
}

/// Whether the server marks the packets of a further download: all of them or none.
#[track_caller]
fn marks_packets(sim: &mut Sim, pair: Pair) -> bool {
    sim.run_for(ms(2000));
    let down = capture(&mut sim.down);
    download(sim, pair, 30_000);
    let marked = down
        .borrow()
        .iter()
        .filter(|datagram| datagram.ecn == Ecn::Ect0)
        .count();
    assert!(marked == 0 || marked >= 20, "{marked}");
    assert_eq!(path(sim, pair, Side::Server).ecn, marked > 0);
    marked > 0
}

#[test]
fn marking_starts_after_the_handshake_unless_it_is_turned_off() {
    for enabled in [true, false] {
        for mut sim in sims() {
            sim.transport(|config| config.ecn(enabled));
            let captures = [capture(&mut sim.up), capture(&mut sim.down)];
            let pair = settled(&mut sim);
            for capture in captures {
                let mut long = capture.take().into_iter().filter(|d| d.data[0] & 0x80 != 0);
                assert!(long.all(|datagram| datagram.ecn == Ecn::NotEct));
            }
            assert_eq!(marks_packets(&mut sim, pair), enabled);
        }
    }
}

#[test]
fn marking_stops_on_a_path_that_drops_clears_or_always_sets_the_marks() {
    for ecn in [
        EcnBehaviour::Drop,
        EcnBehaviour::Bleach,
        EcnBehaviour::MarkFrom(0),
    ] {
        for mut sim in sims_on(Conditions { ecn, ..narrow() }) {
            let pair = sim.connect();
            let time = download(&mut sim, pair, 1_000_000);
            assert!(time < ms(1200), "{time:?} with {ecn:?}");
            assert!(!marks_packets(&mut sim, pair));
        }
    }
}

#[test]
fn marking_stops_when_a_path_turns_bad_and_each_new_path_is_tested_afresh() {
    for ecn in [EcnBehaviour::Drop, EcnBehaviour::Bleach] {
        for mut sim in sims_on(narrow()) {
            let pair = settled(&mut sim);
            assert!(marks_packets(&mut sim, pair));
            sim.down.conditions.ecn = ecn;
            assert!(download(&mut sim, pair, 200_000) < ms(2000));
            assert!(!marks_packets(&mut sim, pair));

            sim.down.conditions.ecn = EcnBehaviour::Pass;
            let now = sim.now;
            sim.end(pair, Side::Client).migrate(now, ELSEWHERE).unwrap();
            assert!(marks_packets(&mut sim, pair));
        }
    }
}

#[test]
fn congestion_marks_keep_the_queue_short_with_no_loss() {
    let conditions = Conditions {
        ecn: EcnBehaviour::MarkFrom(25_000),
        queue: 500_000,
        ..narrow()
    };
    for algorithm in [Algorithm::Cubic, Algorithm::NewReno, Algorithm::Bbr] {
        for mut sim in sims_on(conditions) {
            sim.transport(|config| config.congestion(algorithm).max_udp_payload(1452));
            let pair = sim.connect();
            assert!(pump_for(&mut sim, &mut endless(pair), ms(2000)) > 3_800_000);
            let stats = sim.end(pair, Side::Server).stats();
            assert!(
                stats.congestion_marks > 0 && stats.packets_lost == 0,
                "{stats:?}"
            );
            assert!(stats.paths[0].rtt < 2 * RTT, "{stats:?}");
        }
    }
}

#[test]
fn marking_resumes_after_an_outage() {
    for mut sim in sims_on(narrow()) {
        let pair = sim.connect();
        let mut transfer = Transfer::new(pair, Side::Server, &[2_000_000]);
        for loss in [0.0, 1.0] {
            sim.down.conditions.loss = loss;
            pump_for(&mut sim, &mut transfer, ms(500));
        }
        sim.down.conditions.loss = 0.0;
        transfer.run(&mut sim);
        assert!(marks_packets(&mut sim, pair));
    }
}

/// No probe timeout covers a packet that holds only an ACK.
#[test]
fn a_download_survives_when_the_way_back_starts_to_drop_marked_packets() {
    for mut sim in sims_on(narrow()) {
        let pair = settled(&mut sim);
        exchange(&mut sim, pair, 30_000);
        assert!(path(&mut sim, pair, Side::Client).ecn);
        sim.up.conditions.ecn = EcnBehaviour::Drop;
        assert!(download(&mut sim, pair, 2_000_000) < ms(3000));
    }
}
