//! What every controller must do.

use super::testing::{Flow, Link, MTU, Script, start};
use super::*;

const ALL: [Algorithm; 3] = [Algorithm::Cubic, Algorithm::Bbr, Algorithm::NewReno];
const LOSS_BASED: [Algorithm; 2] = [Algorithm::Cubic, Algorithm::NewReno];
const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn the_initial_window_follows_rfc_9002() {
    for algorithm in ALL {
        for (mtu, window) in [(1200, 12_000), (1500, 14_720), (65_527, 131_054)] {
            assert_eq!(algorithm.build(&Start { mtu, ..start(0) }).window(), window);
        }
    }
}

#[test]
fn an_unused_window_does_not_grow() {
    for algorithm in ALL {
        let mut path = Script::new(algorithm);
        path.window_limited = false;
        path.rounds(10, 2);
        assert_eq!(path.window(), 10 * MTU, "{algorithm:?}");
    }
}

#[test]
fn persistent_congestion_leaves_two_datagrams_until_undone() {
    for algorithm in ALL {
        let mut path = Script::new(algorithm);
        path.rounds(3, 2);
        let before = path.window();
        path.lose_persistently();
        assert_eq!(path.window(), 2 * MTU, "{algorithm:?}");
        path.controller.on_spurious_loss();
        assert_eq!(path.window(), before, "{algorithm:?}");
    }
}

#[test]
fn persistent_congestion_outlasts_the_ack_that_revealed_it() {
    for algorithm in ALL {
        let mut path = Script::new(algorithm);
        path.lose();
        path.lose_persistently_after(SECOND);
        path.ack(MTU);
        assert!(path.window() <= 3 * MTU, "{algorithm:?}");
    }
}

#[test]
fn marks_cut_the_window_once_per_round_and_are_never_undone() {
    for algorithm in ALL {
        let mut path = Script::new(algorithm);
        path.lose();
        path.mark();
        let cut = path.window();
        assert!(cut <= 7 * MTU, "{algorithm:?}");
        path.mark();
        path.controller.on_spurious_loss();
        assert_eq!(path.window(), cut, "{algorithm:?}");
        path.wait(2 * path.rtt);
        path.mark();
        assert!(path.window() < cut, "{algorithm:?}");
    }
}

#[test]
fn a_new_mtu_changes_the_window_only_to_fit_two_datagrams() {
    for algorithm in ALL {
        let mut path = Script::new(algorithm);
        for (mtu, window) in [(1452, 12_000), (65_527, 131_054), (1200, 131_054)] {
            path.controller.on_mtu_change(mtu);
            path.ack(0);
            assert_eq!(path.window(), window, "{algorithm:?}");
        }
    }
}

#[test]
fn undo_resumes_slow_start() {
    for algorithm in LOSS_BASED {
        let mut path = Script::new(algorithm);
        path.lose();
        path.controller.on_spurious_loss();
        path.round(1);
        assert_eq!(path.window(), 20 * MTU);
    }
}

#[test]
fn a_late_undo_never_shrinks_the_window() {
    for algorithm in LOSS_BASED {
        let mut path = Script::new(algorithm);
        path.lose();
        path.rounds(30, 1);
        let grown = path.window();
        assert!(grown > 10 * MTU);
        path.controller.on_spurious_loss();
        assert_eq!(path.window(), grown);
    }
}

#[test]
fn pacing_runs_further_ahead_of_the_window_in_slow_start() {
    for algorithm in LOSS_BASED {
        let mut path = Script::new(algorithm);
        assert_eq!(path.controller.pacing_rate(SECOND), 2 * path.window());
        path.lose();
        assert_eq!(path.controller.pacing_rate(SECOND), path.window() * 5 / 4);
    }
}

#[test]
fn any_sequence_of_events_leaves_a_usable_window_and_rate() {
    for (algorithm, seed) in (0..300).flat_map(|seed| ALL.map(|algorithm| (algorithm, seed))) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let start = start(seed);
        let mut controller = algorithm.build(&start);
        let (mut now, mut mtu, mut packet) = (start.now, start.mtu, 0);
        // Some runs stay near plausible sizes, so that they reach the later phases.
        let least_shift = [0, 44][rng.usize(..2)];
        for _ in 0..1000 {
            let mut size = || rng.u64(..).unbounded_shr(rng.u32(least_shift..=64));
            let (bytes, in_flight) = (size(), size());
            let mut time = || Duration::from_nanos(rng.u64(..1 << 33) >> rng.u32(..40));
            now += time();
            let (sent_at, rtt, min_rtt) = (start.now.max(now - time()), time(), time());
            let last_packet = u64::checked_sub(packet, rng.u64(..8));
            match rng.u32(..40) {
                0 => controller.on_ecn(now, sent_at),
                1 => controller.on_spurious_loss(),
                2 => controller.on_app_limited(in_flight),
                3 => {
                    mtu = rng.u16(1200..=65_527);
                    controller.on_mtu_change(mtu);
                }
                4..8 => controller.on_loss(&Lost {
                    now,
                    last_packet,
                    sent_at,
                    bytes,
                    in_flight,
                    persistent: rng.u8(..8) == 0,
                }),
                8..24 => {
                    packet += rng.u64(1..4);
                    controller.on_sent(&Sent {
                        now,
                        last_packet: Some(packet),
                        bytes,
                        in_flight,
                    });
                }
                _ => controller.on_ack(&Acked {
                    now,
                    last_packet,
                    sent_at,
                    bytes,
                    in_flight,
                    window_limited: rng.bool(),
                    rtt_sample: rng.bool().then_some(rtt),
                    smoothed_rtt: rtt,
                    min_rtt,
                }),
            }
            let usable = 2 * u64::from(mtu)..=MAX_WINDOW;
            assert!(
                usable.contains(&controller.window()),
                "{algorithm:?} {seed}"
            );
            assert!(controller.pacing_rate(rtt) > 0, "{algorithm:?} {seed}");
        }
    }
}

/// The share of `link` that one flow gets over `time`, once `warm_up` has passed.
fn share(algorithm: Algorithm, mut link: Link, warm_up: Duration, time: Duration) -> f64 {
    let mut flow = Flow::new(
        algorithm.build(&Start {
            now: link.now,
            ..start(0)
        }),
        &link,
    );
    link.run([&mut flow], warm_up);
    link.run([&mut flow], time)[0]
}

#[test]
fn a_long_fat_path_is_full_by_the_fifth_second() {
    for algorithm in [Algorithm::Cubic, Algorithm::Bbr] {
        // About one and two hundred packets to an ACK.
        for step in [MILLI, 2 * MILLI] {
            let mut link = Link::new(1000, 100 * MILLI, &start(0));
            link.step = step;
            let share = share(algorithm, link, 4 * SECOND, SECOND);
            assert!(share > 0.95, "{algorithm:?} {share}");
        }
    }
}

#[test]
fn paths_from_loopback_to_satellite_are_filled() {
    for algorithm in ALL {
        let mut link = Link::new(10_000, Duration::from_micros(20), &start(0));
        (link.step, link.queue) = (Duration::from_micros(10), MILLI);
        let short = share(algorithm, link, 20 * MILLI, 50 * MILLI);
        let link = Link::new(2, 2 * SECOND, &start(0));
        let long = share(algorithm, link, 60 * SECOND, 60 * SECOND);
        assert!(short > 0.9 && long > 0.6, "{algorithm:?} {short} {long}");
    }
}

#[test]
fn reordering_costs_little() {
    for algorithm in ALL {
        let mut link = Link::new(100, 50 * MILLI, &start(0));
        link.late = 0.05;
        let share = share(algorithm, link, SECOND, 9 * SECOND);
        assert!(share > 0.9, "{algorithm:?} {share}");
    }
}

#[test]
fn two_cubic_flows_converge_on_equal_shares() {
    for seed in 0..3 {
        let start = start(seed);
        let mut link = Link::new(50, 50 * MILLI, &start);
        let mut first = Flow::new(Algorithm::Cubic.build(&start), &link);
        link.run([&mut first], 2 * SECOND);
        let mut second = Flow::new(Algorithm::Cubic.build(&start), &link);
        link.run([&mut first, &mut second], 30 * SECOND);
        // A full queue often hits only one flow, so shares even out over many loss cycles.
        let [a, b] = link.run([&mut first, &mut second], 120 * SECOND);
        let jain = (a + b).powi(2) / (2.0 * (a * a + b * b));
        assert!(jain > 0.95 && a + b > 0.95, "{a} {b}");
    }
}
