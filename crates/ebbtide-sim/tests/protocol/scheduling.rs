//! What several paths bring, under each scheduler.

use ebbtide_proto::scheduler::{Burst, PathView, Policy, Scheduler};
use ebbtide_proto::{Dir, PathId, PathStatus, Side, Version};
use ebbtide_sim::{Conditions, Outage, Sim, Start, Transfer, Trial, content};

use crate::multipath::{sent_by_path, two_paths};
use crate::support::*;

const MB: u64 = 1_000_000;

#[test]
fn two_like_paths_carry_nearly_twice_as_much_as_one() {
    for seed in 0..2 {
        let speed_up = Trial::reference(seed, 2).speed_up(30 * MB);
        assert!(speed_up >= 1.9, "{speed_up} with seed {seed}");
    }
}

#[test]
fn a_second_path_never_costs_more_than_a_twentieth() {
    let trials = (0..100).map(|seed| (Trial::unequal(seed).speed_up(10 * MB), seed));
    let slower: Vec<_> = trials
        .filter(|(speed_up, _)| 1.0 / speed_up > 1.05)
        .collect();
    assert_eq!(slower, []);
}

#[test]
fn nor_does_one_that_is_still_being_opened() {
    for seed in 0..20 {
        let mut trial = Trial {
            start: Start::Cold,
            ..Trial::unequal(seed)
        };
        trial
            .networks
            .sort_by_key(|network| std::cmp::Reverse(network.rate));
        let cost = trial
            .time(10 * MB)
            .div_duration_f64(trial.alone(0).time(10 * MB));
        assert!(cost <= 1.05, "{cost} with seed {seed}");
    }
}

#[test]
fn the_median_speed_up_on_equal_paths_is_over_nine_fifths() {
    let mut speed_ups: Vec<_> = (0..21)
        .map(|seed| Trial::equal(seed).speed_up(10 * MB))
        .collect();
    speed_ups.sort_by(f64::total_cmp);
    assert!(speed_ups[10] >= 1.8, "{speed_ups:?}");
}

#[test]
fn a_path_that_opens_during_a_short_download_does_not_hold_it_up() {
    for seed in 0..20 {
        let speed_up = Trial::equal(seed).speed_up(100_000);
        assert!(speed_up > 0.95, "{speed_up} with seed {seed}");
    }
}

#[test]
fn a_distant_path_does_not_hold_up_a_near_one() {
    let near = Conditions::bottleneck(50_000_000, ms(10));
    let distant = Conditions::bottleneck(5_000_000, ms(200));
    for bytes in [10_000, 300_000, 3 * MB] {
        let trial = Trial::new(0, &[near, distant]);
        let [alone, both] = [trial.alone(0), trial].map(|trial| trial.time(bytes));
        // A twentieth, or one near round trip; to wait for the distant path would take ten.
        assert!(
            both <= alone + ms(10).max(alone / 20),
            "{both:?} against {alone:?}"
        );
    }
}

#[test]
fn most_of_a_two_path_download_lands_in_place() {
    let cold = Trial {
        start: Start::Cold,
        ..Trial::reference(0, 2)
    };
    for trial in [cold, Trial::equal(2), Trial::unequal(2), Trial::unequal(4)] {
        assert_eq!(trial.version, Version::Reverso);
        let (mut sim, pair) = trial.connect();
        download(&mut sim, pair, 10 * MB);
        assert!(
            sent_by_path(&mut sim, pair)
                .iter()
                .all(|bytes| *bytes > MB / 2)
        );
        let copied = sim.end(pair, Side::Client).stats().bytes_copied;
        assert!(copied <= 2 * MB, "{copied} bytes copied in {trial:?}");
    }
}

#[test]
fn round_robin_shares_even_small_writes_and_lowest_rtt_does_not() {
    for (policy, share) in [(Policy::RoundRobin, 40..60), (Policy::LowestRtt, 0..5)] {
        let networks = [20, 60].map(|rtt| Conditions::bottleneck(50_000_000, ms(rtt)));
        let (mut sim, pair) = Trial {
            policy,
            ..Trial::new(0, &networks)
        }
        .connect();
        (0..200).for_each(|_| _ = download(&mut sim, pair, 1000));
        let sent = sent_by_path(&mut sim, pair);
        let percent = 100 * sent[1] / (sent[0] + sent[1]);
        assert!(share.contains(&percent), "{policy}: {sent:?}");
    }
}

#[test]
fn redundant_sending_hides_a_failure() {
    for seed in 0..2 {
        let trial = Trial {
            policy: Policy::Redundant,
            ..Trial::reference(seed, 2)
        };
        let (mut sim, pair) = trial.connect();
        sim.run_for(ms(500));
        for failing in [0, 1] {
            sim.blackhole(failing, true);
            let time = download(&mut sim, pair, 5000);
            assert!(time < ms(15), "{time:?} without network {failing}");
            sim.blackhole(failing, false);
            sim.run_for(ms(1000));
        }
        let stalls = trial.stalls(6 * MB, Outage::One(seed as usize, ms(1500)));
        assert!(
            stalls.resent > 0.3 && stalls.longest < ms(100),
            "{stalls:?}"
        );
    }
}

#[test]
fn the_backup_scheduler_uses_the_second_path_only_while_the_first_fails() {
    let trial = Trial {
        policy: Policy::Backup,
        ..Trial::reference(0, 2)
    };
    let (mut sim, pair) = trial.connect();
    let mut transfer = endless(pair);
    for (first_fails, user) in [(false, 0), (true, 1), (false, 0)] {
        sim.blackhole(0, first_fails);
        pump_for(&mut sim, &mut transfer, ms(1000));
        let before = sent_by_path(&mut sim, pair);
        pump_for(&mut sim, &mut transfer, ms(1000));
        let after = sent_by_path(&mut sim, pair);
        assert!(after[user] - before[user] > 2 * MB);
        assert!(after[1 - user] - before[1 - user] < 3000);
    }
}

#[test]
fn a_scheduler_of_ones_own_decides() {
    struct Newest;
    impl Scheduler for Newest {
        fn pick(&mut self, paths: &[PathView], waiting: u64) -> Option<Burst> {
            paths.last().map(|path| Burst::new(path.id, waiting))
        }
    }
    let mut sim = Sim::new(0, Conditions::default());
    sim.transport(|config| config.custom_scheduler(|| Box::new(Newest)));
    let pair = settled(&mut sim);
    sim.open_path(pair, 1);
    download(&mut sim, pair, MB);
    let sent = sent_by_path(&mut sim, pair);
    assert!(sent[0] < MB / 20 && sent[1] > MB, "{sent:?}");
}

#[test]
fn a_pinned_stream_keeps_to_its_path_while_that_works() {
    for (mut sim, pair, second) in two_paths() {
        let server = sim.end(pair, Side::Server);
        server.set_path_status(second, PathStatus::Backup).unwrap();
        let id = server.streams().open(Dir::Bi).unwrap();
        server.pin_stream(id, Some(second)).unwrap();
        let mut offset = 0;
        let mut carriers = |sim: &mut Sim| {
            let (before, data) = (sent_by_path(sim, pair), content(id, offset, 100_000));
            let written = sim.end(pair, Side::Server).streams().write(id, &data);
            assert_eq!(written, Ok(100_000));
            sim.run_for(ms(1000));
            assert_eq!(drain(sim.end(pair, Side::Client), id).0, data);
            offset += 100_000;
            let sent = std::iter::zip(sent_by_path(sim, pair), before);
            Vec::from_iter(sent.map(|(after, before)| after - before >= 100_000))
        };
        assert_eq!(carriers(&mut sim), [false, true]);
        sim.blackhole(1, true);
        assert!(carriers(&mut sim)[0]);
        sim.blackhole(1, false);
        sim.run_for(ms(1000));
        assert_eq!(carriers(&mut sim), [false, true]);
        sim.end(pair, Side::Server).pin_stream(id, None).unwrap();
        assert_eq!(carriers(&mut sim), [true, false]);

        let (now, server) = (sim.now, sim.end(pair, Side::Server));
        server.pin_stream(id, Some(second)).unwrap();
        server.close_path(now, second).unwrap();
        assert_eq!(carriers(&mut sim), [true]);
    }
}

#[test]
fn pinned_and_free_streams_take_turns_unless_priority_says_otherwise() {
    for (priority, times) in [(1, 0..450), (0, 450..1000), (-1, 1500..5000)] {
        let (mut sim, pair) = Trial::reference(0, 2).connect();
        let mut bulk = Transfer::new(pair, Side::Server, &[15 * MB]);
        pump_for(&mut sim, &mut bulk, ms(500));
        let server = sim.end(pair, Side::Server);
        let id = server.streams().open(Dir::Bi).unwrap();
        server.pin_stream(id, Some(PathId::INITIAL)).unwrap();
        server.streams().set_priority(id, priority);
        let (start, mut data, mut read) = (sim.now, content(id, 0, 800_000), 0);
        sim.run_until(|sim| {
            _ = sim
                .end(pair, Side::Server)
                .streams()
                .write_chunk(id, &mut data);
            bulk.pump(sim);
            read += drain(sim.end(pair, Side::Client), id).0.len();
            read == 800_000
        });
        let time = (sim.now - start).as_millis();
        assert!(times.contains(&time), "{time} ms at priority {priority}");
    }
}
