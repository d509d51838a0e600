//! When a connection changes its associations.

use std::collections::{HashMap, HashSet};

use ebbtide_proto::psp::{Config, Device, Status};
use ebbtide_proto::{Event, Side};

use crate::support::{Net, SECOND, SIDES, is_psp, spi, statuses};

#[test]
fn an_idle_connection_follows_each_daily_rotation() {
    let mut net = Net::plain();
    let psp = Some(Config::default());
    net.sim
        .transport(|config| config.psp(psp).max_idle_timeout(None));
    let pair = net.connect();
    let capture = net.capture(Side::Server);
    net.sim.run_for(5 * 86_400 * SECOND);
    assert_eq!(
        net.devices.each_ref().map(|device| device.generation()),
        [5, 5]
    );
    net.exchange(pair, 100_000);
    assert!(capture.take().iter().all(is_psp));
    assert_eq!(
        SIDES.map(|side| net.counters(pair, side).rejected()),
        [0, 0]
    );
}

#[test]
fn a_worn_key_is_replaced_and_no_iv_repeats() {
    let mut net = Net::plain();
    let psp = Some(Config::default());
    net.sim.transport(|config| {
        config
            .psp(psp)
            .key_update_interval(300)
            .send_buffer(100_000)
    });
    let pair = net.connect();
    let capture = net.capture(Side::Client);
    net.exchange(pair, 4 << 20);
    let (mut uses, mut nonces) = (HashMap::<_, u64>::new(), HashSet::new());
    for datagram in capture.take() {
        *uses.entry(spi(&datagram)).or_default() += 1;
        assert!(nonces.insert(datagram.data[4..16].to_vec()));
    }
    assert!(
        uses.len() > 10 && uses.values().all(|uses| *uses < 300 + 64),
        "{uses:?}"
    );
    assert_eq!(net.sim.end(pair, Side::Server).stats().key_updates, 0);
}

#[test]
fn a_forced_update_changes_the_keys_of_both_directions() {
    for side in SIDES {
        let mut net = Net::plain();
        let pair = net.connect();
        let captures = SIDES.map(|side| net.capture(side));
        let spis = |net: &mut Net| {
            net.exchange(pair, 1000);
            captures
                .each_ref()
                .map(|capture| spi(capture.take().last().unwrap()))
        };
        let before = spis(&mut net);
        net.sim.end(pair, side).force_key_update();
        net.sim.run_for(SECOND);
        let after = spis(&mut net);
        assert!(before[0] != after[0] && before[1] != after[1]);
    }
}

#[test]
fn a_connection_whose_keys_are_evicted_at_one_end_issues_more() {
    for side in SIDES {
        let mut net = Net::plain();
        let pair = net.connect();
        let capture = net.capture(side);
        (0..2).for_each(|_| net.rotate(side));
        net.exchange(pair, 100_000);
        assert!(capture.take().iter().all(is_psp));
    }
}

#[test]
fn one_evicted_at_both_ends_fetches_more_over_ordinary_quic() {
    let mut net = Net::plain();
    let pair = net.connect();
    net.sim.client.events.clear();
    SIDES
        .repeat(2)
        .into_iter()
        .for_each(|side| net.rotate(side));
    net.exchange(pair, 100_000);
    net.sim.run_for(3 * SECOND);
    assert!(net.sim.client.saw(pair.client, &Event::PspChanged));
    assert_eq!(statuses(&mut net.sim, pair), [Status::Active; 2]);
    let capture = net.capture(Side::Client);
    net.exchange(pair, 100_000);
    assert!(capture.take().iter().all(is_psp));
}
