//! The bits of the short header: key phase, spin and the QUIC bit.

use ebbtide_proto::Side;
use ebbtide_sim::{Conditions, Pair, Sim};

use crate::support::*;

fn key_updates(sim: &mut Sim, pair: Pair) -> [u64; 2] {
    SIDES.map(|side| sim.end(pair, side).stats().key_updates)
}

#[test]
fn either_end_or_both_at_once_can_update_the_keys() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        for (round, sides) in (1..).zip([&SIDES[..1], &SIDES[1..], &SIDES, &SIDES[..1]]) {
            sides
                .iter()
                .for_each(|side| sim.end(pair, *side).force_key_update());
            sim.run_for(ms(500));
            assert_eq!(key_updates(&mut sim, pair), [round; 2]);
            exchange(&mut sim, pair, 10_000);
            sim.run_for(ms(500));
        }
    }
}

#[test]
fn packets_that_a_key_update_overtakes_are_read_and_cause_no_second_one() {
    for side in SIDES {
        let conditions = Conditions {
            reorder: 0.3,
            ..Conditions::bottleneck(20_000_000, RTT)
        };
        for mut sim in sims_on(conditions) {
            let pair = sim.connect();
            let mut transfer = endless(pair);
            pump_for(&mut sim, &mut transfer, ms(500));
            let dropped =
                |sim: &mut Sim| SIDES.map(|side| sim.end(pair, side).stats().packets_dropped);
            let before = dropped(&mut sim);
            sim.end(pair, side).force_key_update();
            assert!(pump_for(&mut sim, &mut transfer, ms(500)) > 500_000);
            assert_eq!(key_updates(&mut sim, pair), [1; 2]);
            assert_eq!(dropped(&mut sim), before);
        }
    }
}

#[test]
fn a_packet_under_discarded_keys_is_dropped_and_changes_nothing() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        sim.end(pair, Side::Client).ping();
        let late = intercept(&mut sim).remove(0);
        sim.end(pair, Side::Client).force_key_update();
        sim.run_for(ms(2000));
        let dropped = sim.end(pair, Side::Server).stats().packets_dropped;
        sim.up.inject(sim.now, late);
        exchange(&mut sim, pair, 10_000);
        assert_eq!(
            sim.end(pair, Side::Server).stats().packets_dropped,
            dropped + 1
        );
        assert_eq!(key_updates(&mut sim, pair), [1; 2]);
    }
}

#[test]
fn a_download_goes_on_at_full_speed_through_periodic_key_updates() {
    for mut sim in sims_on(Conditions::bottleneck(20_000_000, RTT)) {
        sim.transport(|config| config.key_update_interval(500));
        let pair = sim.connect();
        assert!(pump_for(&mut sim, &mut endless(pair), ms(3000)) > 6_500_000);
        let updates = key_updates(&mut sim, pair);
        assert!(
            updates.iter().all(|count| (7..=10).contains(count)),
            "{updates:?}"
        );
    }
}

/// How often a bit of the first byte changes over 50 round trips, with a packet each millisecond.
fn flips(sim: &mut Sim, bit: u8) -> usize {
    let pair = settled(sim);
    let up = capture(&mut sim.up);
    for _ in 0..1000 {
        SIDES
            .into_iter()
            .for_each(|side| sim.end(pair, side).ping());
        sim.run_for(ms(1));
    }
    close(sim, pair, Side::Client);
    let up = up.take();
    up.windows(2)
        .filter(|two| (two[0].data[0] ^ two[1].data[0]) & bit != 0)
        .count()
}

#[test]
fn the_spin_bit_shows_the_round_trip_unless_it_is_turned_off() {
    const SPIN: u8 = 0x20;
    for mut sim in sims() {
        // Each end opts out of one connection in sixteen.
        let spinning = (0..6)
            .filter(|_| (45..=51).contains(&flips(&mut sim, SPIN)))
            .count();
        assert!(spinning >= 4, "{spinning}");
        sim.transport(|config| config.spin_bit(false));
        assert!(flips(&mut sim, SPIN) > 300);
    }
}

#[test]
fn the_quic_bit_varies_only_if_both_ends_allow_it() {
    const QUIC: u8 = 0x40;
    let mut plain = ebbtide_proto::TransportConfig::default();
    plain.grease(false);
    for mut sim in sims() {
        assert!(flips(&mut sim, QUIC) > 300);
        sim.server_config.transport_config(plain.clone().into());
        assert_eq!(flips(&mut sim, QUIC), 0);
        sim.transport(|config| config);
        sim.client_config.transport_config(plain.clone().into());
        assert_eq!(flips(&mut sim, QUIC), 0);
    }
}
