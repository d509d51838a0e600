//! When a connection changes its associations.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use ebbtide_proto::psp::{Config, Device, Header, Status};
use ebbtide_proto::{Addresses, Datagrams, Event, Side};
use ebbtide_sim::{Conditions, Sim, Transfer};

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

#[test]
fn no_key_stays_in_the_buffer_that_it_arrived_in() {
    for mut net in Net::all(Conditions::default()) {
        let sent = net.capture(Side::Server);
        let arriving = Rc::new(RefCell::new(Vec::new()));
        let queue = arriving.clone();
        net.sim.down.tap(move |datagram| {
            queue.borrow_mut().push(datagram.clone());
            false
        });
        let (client, mut left) = (net.sim.start(), Vec::new());
        let mut deliver = |sim: &mut Sim| {
            for mut datagram in arriving.take() {
                let (local, remote) = (datagram.to, datagram.from);
                let (addresses, data) = (Addresses { local, remote }, &mut datagram.data);
                let datagrams = Datagrams::new(addresses, datagram.ecn, data, usize::MAX);
                let connection = sim.client.connections.get_mut(&client).unwrap();
                connection.receive(sim.now, datagrams);
                left.extend(datagram.data);
            }
        };
        // The first set comes over ordinary QUIC, and the second inside PSP, amid stream data.
        for _ in 0..300 {
            net.sim.run_for(SECOND / 1000);
            deliver(&mut net.sim);
        }
        let pair = net.sim.pair_of(client).unwrap();
        let mut download = Transfer::new(pair, Side::Server, &[300_000]);
        for step in 0..300 {
            if step == 30 {
                net.rotate(Side::Server);
            }
            download.pump(&mut net.sim);
            net.sim.run_for(SECOND / 1000);
            deliver(&mut net.sim);
        }

        let packets = sent.take().into_iter().filter(is_psp);
        let headers = packets.map(|packet| Header::read(&packet.data).unwrap());
        let used: HashSet<_> = headers.map(|header| (header.version, header.spi)).collect();
        assert!(used.len() >= 2);
        for (version, spi) in used {
            let association = net.devices[Side::Server as usize].derive(version, spi);
            let key = association.unwrap().key().to_vec();
            assert!(!left.windows(key.len()).any(|bytes| bytes == key));
        }
    }
}
