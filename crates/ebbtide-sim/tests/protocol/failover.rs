//! Paths that fail, in whole or in part, and come back.

use std::time::Duration;

use ebbtide_proto::internal::TransportConfigExt;
use ebbtide_proto::scheduler::Policy;
use ebbtide_proto::{
    ConnectionError, CryptoBackend, Dir, Event, PathClosure, PathError, PathHealth, PathId,
    PathStatus, Side, TransportErrorCode,
};
use ebbtide_sim::{Conditions, Outage, Pair, Sim, Transfer, Trial, addresses, content};

use crate::multipath::{sent_by_path, two_paths};
use crate::support::*;

fn health(sim: &mut Sim, pair: Pair, side: Side) -> Vec<PathHealth> {
    let paths = sim.end(pair, side).paths();
    paths.iter().map(|path| path.health).collect()
}

#[test]
fn a_blackhole_stalls_a_download_briefly_and_little_is_sent_twice() {
    for seed in 0..8 {
        let outage = Outage::One(seed as usize / 2 % 2, ms(1500 + 37 * seed));
        let stalls = Trial::reference(seed, 2).stalls(15_000_000, outage);
        assert!(
            stalls.longest < ms(125) && stalls.resent < 0.05,
            "{stalls:?} with seed {seed}"
        );
    }
}

#[test]
fn a_download_completes_while_three_of_four_paths_fail_in_rotation() {
    for seed in 0..2 {
        let stalls = Trial::reference(seed, 4).stalls(60_000_000, Outage::Rotating(ms(5000)));
        // One path that never failed would take 20.3 s.
        assert!(
            stalls.total < ms(24_000) && stalls.longest < ms(800),
            "{stalls:?}"
        );
    }
}

/// As in noq's issue 435, where abandoning a path lost its frames in flight.
#[test]
fn what_a_closed_path_had_in_flight_is_sent_on_another() {
    for closer in SIDES {
        for (mut sim, pair, _) in two_paths() {
            let server = sim.end(pair, Side::Server);
            server
                .set_path_status(1.into(), PathStatus::Backup)
                .unwrap();
            sim.run_for(ms(100));
            sim.blackhole(0, true);
            let mut transfer = Transfer::new(pair, Side::Server, &[3000, 0, 1]);
            pump_for(&mut sim, &mut transfer, ms(1));
            assert!(path(&mut sim, pair, Side::Server).bytes_in_flight > 3000);
            let start = sim.now;
            sim.end(pair, closer)
                .close_path(start, PathId::INITIAL)
                .unwrap();
            transfer.run(&mut sim);
            // Sooner than any timeout.
            assert!(sim.now - start < RTT + ms(5), "{:?}", sim.now - start);
        }
    }
}

/// As in noq's issue 516, where data on a dead path waited for that path's idle timeout.
#[test]
fn data_leaves_a_path_that_is_broken_in_either_direction_within_two_probe_timeouts() {
    for (up, down) in [(1.0, 1.0), (1.0, 0.0), (0.0, 1.0)] {
        for sender in SIDES {
            for (mut sim, pair, second) in two_paths() {
                let end = sim.end(pair, sender);
                end.set_path_status(second, PathStatus::Backup).unwrap();
                exchange(&mut sim, pair, 100_000);
                sim.run_for(ms(100));
                let ip = addresses(0).local.ip();
                (sim.up.branch(ip).loss, sim.down.branch(ip).loss) = (up, down);
                let start = sim.now;
                Transfer::new(pair, sender, &[5000]).run(&mut sim);
                sim.run_until(|sim| sim.end(pair, sender).is_delivered());
                assert!(
                    sim.now - start < 2 * (RTT + ms(25)) + RTT,
                    "{:?}",
                    sim.now - start
                );
                exchange(&mut sim, pair, 2_000_000);
            }
        }
    }
}

/// As in msquic's pull request 6020, where a failed validation removed the last path.
#[test]
fn a_failed_validation_that_leaves_no_path_ends_the_connection_with_an_error() {
    for (mut sim, pair, second) in two_paths() {
        sim.blackhole(2, true);
        let third = sim.request_path(pair, 2, PathStatus::Available);
        // Each end closes a different path, and so the two together close both.
        let now = sim.now;
        sim.end(pair, Side::Server).close_path(now, second).unwrap();
        sim.step(now);
        let client = sim.end(pair, Side::Client);
        client.close_path(now, PathId::INITIAL).unwrap();
        assert_eq!(
            client.close_path(now, PathId::INITIAL),
            Err(PathError::UnknownPath)
        );
        sim.down.tap(|_| false);
        sim.run_for(ms(1000));

        let (now, client) = (sim.now, sim.end(pair, Side::Client));
        assert_eq!(client.close_reason(), None);
        assert_eq!(client.close_path(now, third), Err(PathError::LastPath));
        assert_eq!(
            health(&mut sim, pair, Side::Client),
            [PathHealth::Validating]
        );
        sim.run_for(ms(5000));
        assert!(took(
            &mut sim,
            Side::Client,
            &Event::PathClosed(third, PathClosure::Unreachable)
        ));
        for side in SIDES {
            let (now, end) = (sim.now, sim.end(pair, side));
            let Some(ConnectionError::TransportError(error)) = end.close_reason() else {
                panic!("the {side} has {:?}", end.close_reason());
            };
            assert_eq!(error.code(), TransportErrorCode::NO_VIABLE_PATH);
            assert_eq!(end.close_path(now, third), Err(PathError::Closed));
            assert!(end.is_drained() && end.paths().is_empty());
        }
    }
}

#[test]
fn losing_every_path_times_out_and_never_looks_like_the_end_of_the_data() {
    for (mut sim, pair, _) in two_paths() {
        let id = sim.end(pair, Side::Server).streams().open(Dir::Bi).unwrap();
        let data = content(id, 0, 400_000);
        let streams = sim.end(pair, Side::Server).streams();
        assert_eq!(
            (streams.write(id, &data), streams.finish(id)),
            (Ok(data.len()), Ok(()))
        );
        sim.run_for(ms(50));
        (0..2).for_each(|n| sim.blackhole(n, true));
        sim.run_for(ms(31_000));
        for side in SIDES {
            let reason = sim.end(pair, side).close_reason();
            assert!(
                matches!(reason, Some(ConnectionError::TimedOut(_))),
                "{reason:?}"
            );
        }
        let (read, end) = drain(sim.end(pair, Side::Client), id);
        assert!(!read.is_empty() && data.starts_with(&read) && end.is_some());
    }
}

#[test]
fn both_ends_see_a_path_fail_and_use_it_again_when_it_is_back() {
    use PathHealth::{Failing, Working};
    for (seed, outage) in [(0, ms(3000)), (1, ms(90_000))] {
        let (mut sim, pair) = Trial::reference(seed, 2).connect();
        sim.blackhole(1, true);
        let start = sim.now;
        while sim.now < start + outage {
            download(&mut sim, pair, 100_000);
            sim.run_for(ms(1000));
        }
        for side in SIDES {
            assert_eq!(health(&mut sim, pair, side), [Working, Failing]);
            assert!(took(&mut sim, side, &Event::PathChanged(1.into())));
        }
        sim.blackhole(1, false);
        sim.run_for(ms(1500));
        for side in SIDES {
            assert_eq!(health(&mut sim, pair, side), [Working; 2]);
            assert!(took(&mut sim, side, &Event::PathChanged(1.into())));
        }
        let before = sent_by_path(&mut sim, pair)[1];
        download(&mut sim, pair, 10_000_000);
        assert!(sent_by_path(&mut sim, pair)[1] - before > 3_000_000);
    }
}

#[test]
fn keep_alives_hold_an_idle_connection_whichever_path_is_dead() {
    for dead in [0, 1] {
        let mut sim = Sim::new(0, Conditions::default());
        sim.transport(|config| {
            config
                .max_idle_timeout(Some(ms(10_000)))
                .keep_alive_interval(Some(ms(2500)))
        });
        let pair = settled(&mut sim);
        sim.open_path(pair, 1);
        sim.blackhole(dead, true);
        sim.run_for(ms(60_000));
        exchange(&mut sim, pair, 1000);
    }
}

#[test]
fn a_prepared_path_opens_after_the_only_other_has_failed() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let now = sim.now;
        sim.end(pair, Side::Client).prepare_paths(now).unwrap();
        let mut transfer = Transfer::new(pair, Side::Server, &[5_000_000]);
        pump_for(&mut sim, &mut transfer, 3 * RTT);
        sim.blackhole(0, true);
        pump_for(&mut sim, &mut transfer, ms(5000));
        let start = sim.now;
        sim.request_path(pair, 1, PathStatus::Available);
        transfer.run(&mut sim);
        assert!(sim.now - start < ms(1000));
    }
}

#[test]
fn a_migration_is_undone_if_the_new_network_fails_before_the_old_path_has_closed() {
    for sender in SIDES {
        let (mut sim, pair) = Trial::reference(0, 1).connect();
        let mut transfer = Transfer::new(pair, sender, &[1 << 40]);
        pump_for(&mut sim, &mut transfer, ms(1000));
        let now = sim.now;
        sim.end(pair, Side::Client)
            .migrate(now, addresses(1).local)
            .unwrap();
        sim.run_until(|sim| transfer.pump(sim) || took(sim, Side::Client, &Event::Migrated));
        sim.blackhole(1, true);
        pump_for(&mut sim, &mut transfer, ms(2000));
        let path = path(&mut sim, pair, Side::Client);
        assert_eq!(
            (path.id, path.status),
            (PathId::INITIAL, PathStatus::Available)
        );
        assert_eq!(sim.end(pair, Side::Client).addresses(), addresses(0));
        assert!(pump_for(&mut sim, &mut transfer, ms(1000)) > 2_500_000);
    }
}

#[test]
fn a_socket_error_moves_data_at_once() {
    for (mut sim, pair, second) in two_paths() {
        let client = sim.end(pair, Side::Client);
        client.set_path_status(second, PathStatus::Backup).unwrap();
        sim.run_for(ms(100));
        sim.blackhole(0, true);
        let mut transfer = Transfer::new(pair, Side::Client, &[1000]);
        transfer.pump(&mut sim);
        let (start, client) = (sim.now, sim.end(pair, Side::Client));
        let refused = client.poll_transmit(start, &mut [0; 1500], 1).unwrap();
        client.on_unreachable(start, &refused);
        assert_eq!(
            path(&mut sim, pair, Side::Client).health,
            PathHealth::Failing
        );
        transfer.run(&mut sim);
        assert_eq!(sim.now - start, RTT / 2);
    }
}

fn hostile_network(rng: &mut fastrand::Rng) -> Conditions {
    Conditions {
        mtu: [1200, 1350, 1472, 9000][rng.usize(..4)],
        loss: rng.f64() * 0.1,
        reorder: rng.f64() * 0.2,
        duplicate: rng.f64() * 0.1,
        corrupt: rng.f64() * 0.05,
        queue: rng.u64(15_000..200_000),
        ..Conditions::bottleneck(rng.u64(2_000_000..100_000_000), ms(rng.u64(1..150)))
    }
}

/// Something that an application or a network might do next. Network 0 never fails for long.
fn meddle(sim: &mut Sim, pair: Pair, transfers: &[Transfer], rng: &mut fastrand::Rng) {
    let (now, side, network) = (sim.now, SIDES[rng.usize(..2)], rng.usize(1..4));
    let status = [PathStatus::Available, PathStatus::Backup][rng.usize(..2)];
    let paths = sim.end(pair, side).paths();
    let path = &paths[rng.usize(..paths.len())];
    let is_lifeline = [path.local, path.remote].contains(&addresses(0).local);
    let (ip, end) = (addresses(network).local.ip(), sim.end(pair, side));
    match rng.u8(..10) {
        0 | 1 => {
            _ = sim
                .end(pair, Side::Client)
                .open_path(now, addresses(network), status)
        }
        2 if !is_lifeline => _ = end.close_path(now, path.id),
        3 => end.set_path_status(path.id, status).unwrap(),
        4 => {
            let streams = transfers[side as usize].streams();
            let stream = streams[rng.usize(..streams.len())];
            end.pin_stream(stream, rng.bool().then_some(path.id))
                .unwrap();
        }
        5 => end.force_key_update(),
        6 => end.rotate_connection_ids(),
        7 => sim.up.branch(ip).loss = 1.0,
        8 => sim.down.branch(ip).loss = 1.0,
        _ => {
            let conditions = hostile_network(rng);
            sim.change_network(rng.usize(..4), |current| *current = conditions);
        }
    }
}

#[test]
fn no_byte_is_lost_doubled_or_reordered_whatever_the_paths_do() {
    for seed in 0..96 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut sim = Sim::with_networks(seed, &[(); 4].map(|()| hostile_network(&mut rng)));
        sim.client_config
            .versions(&[VERSIONS[seed as usize % 3]])
            .resumption(false);
        sim.transport(|config| {
            config
                .scheduler(Policy::ALL[seed as usize / 3 % 4])
                .max_paths(rng.u32(2..6))
                .relaxed_reverso(rng.u8(..4) > 0)
                .crypto_backend(CryptoBackend::AwsLc)
        });
        let pair = sim.connect();
        sim.request_path(pair, 1, PathStatus::Available);
        let sizes = [(); 5].map(|()| rng.u64(..300_000));
        let mut transfers = SIDES.map(|side| Transfer::new(pair, side, &sizes).erratic(seed));
        let mut next = sim.now;
        sim.run_until(|sim| {
            let done = transfers[0].pump(sim) & transfers[1].pump(sim);
            if sim.now >= next {
                next = sim.now + Duration::from_millis(rng.u64(..200));
                meddle(sim, pair, &transfers, &mut rng);
            }
            done
        });
        sim.run_until(|sim| {
            SIDES
                .into_iter()
                .all(|side| sim.end(pair, side).is_delivered())
        });
    }
}
