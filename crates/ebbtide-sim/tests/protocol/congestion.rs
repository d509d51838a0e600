//! What congestion control and loss recovery achieve. `docs/congestion.md` has the figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ebbtide_proto::congestion::{Acked, Algorithm, Controller, Lost};
use ebbtide_proto::{Side, WhenFull};
use ebbtide_sim::{Conditions, Experiment, Pair, Sim, Transfer, jain_index};

use crate::support::*;

fn assert_reaches(experiment: &Experiment, figure: impl Fn(&[f64]) -> f64, least: f64) {
    for (seed, version) in (1..).zip(VERSIONS) {
        let shares = experiment.run(seed, version);
        assert!(figure(&shares) >= least, "{shares:?} in {version}");
    }
}

#[test]
fn a_gigabit_at_100_ms_is_full_in_the_fifth_second() {
    assert_reaches(
        &Experiment::long_fat_path(Algorithm::default()),
        |shares| shares[0],
        0.9,
    );
}

#[test]
fn bbr_keeps_its_rate_under_random_loss() {
    assert_reaches(
        &Experiment::random_loss(Algorithm::Bbr),
        |shares| shares[0],
        0.8,
    );
}

#[test]
fn reordering_is_not_taken_for_congestion() {
    assert_reaches(
        &Experiment::reordering(Algorithm::default()),
        |shares| shares[0],
        0.8,
    );
}

#[test]
fn two_cubic_flows_share_a_bottleneck_fairly() {
    let flows = [(Algorithm::Cubic, 0), (Algorithm::Cubic, 1000)];
    assert_reaches(&Experiment::shared(&flows, 1..31), jain_index, 0.95);
}

#[test]
fn a_false_loss_is_undone_and_the_same_reordering_then_passes() {
    for mut sim in sims_on(Conditions::bottleneck(20_000_000, RTT)) {
        // A flight that fits the queue, so that nothing is really lost.
        sim.transport(|config| config.send_buffer(60_000).max_udp_payload(1200));
        let pair = settled(&mut sim);
        let mut transfer = endless(pair);
        pump_for(&mut sim, &mut transfer, ms(1000));
        for _ in 0..2 {
            let window = path(&mut sim, pair, Side::Server).congestion_window;
            let held = capture_if(&mut sim.down, |index| index > 0);
            sim.run_until(|sim| transfer.pump(sim) || !held.borrow().is_empty());
            let late = held.borrow()[0].clone();
            sim.down.inject(sim.now + RTT / 2 + ms(12), late);
            pump_for(&mut sim, &mut transfer, 3 * RTT);

            let stats = sim.end(pair, Side::Server).stats();
            assert_eq!((stats.packets_lost, stats.false_losses), (1, 1));
            assert!(stats.paths[0].congestion_window >= window);
        }
    }
}

#[test]
fn a_packet_that_thousands_have_overtaken_is_still_taken_and_only_once() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let client = sim.end(pair, Side::Client);
        client
            .send_datagram(Bytes::from_static(b"late"), WhenFull::Block, None)
            .unwrap();
        let late = intercept(&mut sim).remove(0);
        Transfer::new(pair, Side::Client, &[8_000_000]).run(&mut sim);
        assert!(sim.end(pair, Side::Server).stats().packets_received > 5000);
        for expected in [Some(Bytes::from_static(b"late")), None] {
            sim.up.inject(sim.now, late.clone());
            sim.run_for(RTT);
            assert_eq!(sim.end(pair, Side::Server).read_datagram(), expected);
        }
    }
}

#[test]
fn acknowledgements_thin_out_as_the_window_grows() {
    for mut sim in sims_on(Conditions::bottleneck(100_000_000, ms(50))) {
        let pair = sim.connect();
        let mut transfer = endless(pair);
        let mut packets_per_ack = |time| {
            let sent = |sim: &mut _| SIDES.map(|side| packets_sent(sim, pair, side));
            let before = sent(&mut sim);
            pump_for(&mut sim, &mut transfer, time);
            let after = sent(&mut sim);
            (after[1] - before[1]) / (after[0] - before[0])
        };
        assert!(packets_per_ack(ms(140)) <= 3);
        packets_per_ack(ms(1000));
        assert!(packets_per_ack(ms(500)) >= 20);
    }
}

fn packets_sent(sim: &mut Sim, pair: Pair, side: Side) -> u64 {
    sim.end(pair, side).stats().packets_sent
}

#[test]
fn pacing_spreads_a_window_over_the_round_trip() {
    for mut sim in sims_on(Conditions::bottleneck(50_000_000, ms(100))) {
        let pair = sim.connect();
        let mut transfer = endless(pair);
        pump_for(&mut sim, &mut transfer, ms(2000));
        // After a pause the whole window is free at once.
        sim.run_for(ms(2000));
        let window = path(&mut sim, pair, Side::Server).congestion_window;
        let before = path(&mut sim, pair, Side::Server).bytes_sent;
        sim.run_until(|sim| {
            transfer.pump(sim);
            path(sim, pair, Side::Server).bytes_sent > before + 10_000
        });
        pump_for(&mut sim, &mut transfer, ms(10));
        let sent = path(&mut sim, pair, Side::Server).bytes_sent - before;
        assert!(
            (window / 20..window / 4).contains(&sent),
            "{sent} of {window}"
        );
    }
}

/// Sends at a fixed rate, and counts what it is told.
struct FixedRate {
    acked: Arc<AtomicU64>,
    lost: Arc<AtomicU64>,
}

impl Controller for FixedRate {
    fn on_ack(&mut self, acked: &Acked) {
        self.acked.fetch_add(acked.bytes, Relaxed);
    }

    fn on_loss(&mut self, lost: &Lost) {
        self.lost.fetch_add(lost.bytes, Relaxed);
    }

    fn on_ecn(&mut self, _: Instant, _: Instant) {}

    fn on_mtu_change(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        1 << 20
    }

    fn pacing_rate(&self, _: Duration) -> u64 {
        1_000_000
    }
}

#[test]
fn a_controller_of_the_users_own_sets_the_pace_and_hears_the_outcome() {
    for mut sim in sims() {
        let (acked, lost) = (Arc::<AtomicU64>::default(), Arc::<AtomicU64>::default());
        let counters = (acked.clone(), lost.clone());
        sim.transport(|config| {
            config.max_udp_payload(1452).custom_congestion(move |_| {
                let (acked, lost) = counters.clone();
                Box::new(FixedRate { acked, lost })
            })
        });
        let pair = settled(&mut sim);
        sim.down.conditions.loss = 0.1;
        let time = download(&mut sim, pair, 2_000_000);
        assert!((ms(2200)..ms(2600)).contains(&time), "{time:?}");
        sim.run_for(ms(1000));
        assert!(
            (2_000_000..2_150_000).contains(&acked.load(Relaxed)),
            "{acked:?}"
        );
        assert!((150_000..300_000).contains(&lost.load(Relaxed)), "{lost:?}");
    }
}

#[test]
fn a_long_outage_collapses_the_window_and_the_transfer_then_recovers() {
    for mut sim in sims_on(Conditions::bottleneck(20_000_000, RTT)) {
        let pair = sim.connect();
        let mut transfer = endless(pair);
        let before = pump_for(&mut sim, &mut transfer, ms(1000));
        sim.down.conditions.loss = 1.0;
        pump_for(&mut sim, &mut transfer, ms(3000));
        sim.down.conditions.loss = 0.0;
        let lost = sim.end(pair, Side::Server).stats().packets_lost;
        sim.run_until(|sim| sim.end(pair, Side::Server).stats().packets_lost > lost);
        assert!(path(&mut sim, pair, Side::Server).congestion_window < 4 * 1472);
        assert!(pump_for(&mut sim, &mut transfer, ms(1000)) > before * 3 / 4);
    }
}
