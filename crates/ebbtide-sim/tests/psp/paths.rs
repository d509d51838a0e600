//! Agreeing on PSP, reaching its port, and changing address inside it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use ebbtide_proto::psp::{Config, Status, Unavailable};
use ebbtide_proto::{Event, Side, TransportConfig, Version};
use ebbtide_sim::{CLIENT, Conditions, Datagram, SERVER, Sim, Transfer};

use crate::support::{Net, PSP, SECOND, SIDES, is_psp, spi, statuses};

const BLOCKED: Status = Status::Unavailable(Unavailable::Blocked(1000));

fn elsewhere() -> SocketAddr {
    "192.0.2.7:7000".parse().unwrap()
}

fn required() -> Net {
    let config = *Config::default().required(true);
    Net::new(Version::Reverso, config, Conditions::default())
}

fn turn_off(sim: &mut Sim, side: Side) {
    let config = Arc::new(TransportConfig::default());
    match side {
        Side::Client => _ = sim.client_config.transport_config(config),
        Side::Server => _ = sim.server_config.transport_config(config),
    }
}

#[test]
fn the_move_to_psp_is_no_migration_and_leaves_one_path() {
    let mut net = Net::plain();
    let pair = net.connect();
    for side in SIDES {
        let end = net.sim.end(pair, side);
        assert_eq!((end.stats().migrations, end.is_multipath()), (0, false));
    }
    assert_eq!(net.sim.end(pair, Side::Client).addresses().remote, PSP);
    let saw = |event| net.sim.client.saw(pair.client, &event);
    assert!(saw(Event::PspChanged) && !saw(Event::Migrated));
}

#[test]
fn an_end_without_psp_gets_ordinary_quic_with_multipath() {
    for side in SIDES {
        let mut net = Net::plain();
        turn_off(&mut net.sim, side);
        let pair = net.sim.connect();
        net.exchange(pair, 100_000);
        for (side, why) in [
            (side, Unavailable::Disabled),
            (!side, Unavailable::NotOffered),
        ] {
            let end = net.sim.end(pair, side);
            assert_eq!(
                (end.psp_status(), end.stats().psp),
                (Status::Unavailable(why), None)
            );
            assert!(end.is_multipath());
        }
    }
}

#[test]
fn a_server_with_no_psp_port_offers_none() {
    let mut sim = Sim::new(1, Conditions::default());
    sim.transport(|config| config.psp(Some(Config::default())));
    let pair = sim.connect();
    let expected = [Unavailable::NotOffered, Unavailable::Disabled].map(Status::Unavailable);
    assert_eq!(statuses(&mut sim, pair), expected);
}

#[test]
fn a_port_blocked_in_either_direction_leaves_ordinary_quic_and_a_reason() {
    for side in SIDES {
        let mut net = Net::plain();
        net.link_to(side).tap(|datagram| !is_psp(datagram));
        let pair = net.sim.connect();
        net.exchange(pair, 1 << 20);
        net.sim.run_for(11 * SECOND);
        assert_eq!(statuses(&mut net.sim, pair), [BLOCKED; 2]);
        assert_eq!(net.sim.end(pair, Side::Client).addresses().remote, SERVER);
        assert!(!net.sim.client.saw(pair.client, &Event::MigrationFailed));
        net.exchange(pair, 1 << 20);
    }
}

#[test]
fn a_port_that_is_blocked_later_is_left_again() {
    let mut net = Net::plain();
    let pair = net.connect();
    net.sim.up.tap(|datagram| !is_psp(datagram));
    net.sim.down.tap(|datagram| !is_psp(datagram));
    net.exchange(pair, 1 << 20);
    net.sim.run_for(11 * SECOND);
    assert_eq!(statuses(&mut net.sim, pair), [BLOCKED; 2]);
}

#[test]
fn an_outage_of_the_whole_network_does_not_end_psp() {
    let mut net = required();
    let pair = net.connect();
    let mut transfer = Transfer::new(pair, Side::Client, &[1 << 20]);
    net.sim.up.conditions.loss = 1.0;
    net.sim.run_with(8 * SECOND, |sim| _ = transfer.pump(sim));
    net.sim.up.conditions.loss = 0.0;
    transfer.run(&mut net.sim);
    assert_eq!(statuses(&mut net.sim, pair), [Status::Active; 2]);
}

#[test]
fn an_end_that_requires_psp_closes_with_the_reason() {
    for (off, text) in [
        (Some(Side::Client), "does not offer PSP"),
        (Some(Side::Server), "does not offer PSP"),
        (None, "do not get through to UDP port 1000"),
    ] {
        let mut net = required();
        off.into_iter()
            .for_each(|side| turn_off(&mut net.sim, side));
        net.sim.up.tap(|datagram| !is_psp(datagram));
        net.sim.start();
        net.sim.run_for(5 * SECOND);
        for host in [&net.sim.client, &net.sim.server] {
            let reason = host.connections.values().next().unwrap().close_reason();
            assert!(reason.unwrap().to_string().contains(text), "{reason:?}");
        }
    }
}

#[test]
fn a_client_with_a_psp_port_of_its_own_uses_it() {
    let (mut net, own) = (Net::plain(), SocketAddr::new(CLIENT.ip(), 1000));
    net.sim.client.endpoint.add_psp_address(own);
    let pair = net.connect();
    let capture = net.capture(Side::Client);
    net.exchange(pair, 100_000);
    assert!(
        capture
            .take()
            .iter()
            .all(|datagram| (datagram.from, datagram.to) == (PSP, own))
    );
}

#[test]
fn a_migration_stays_in_psp_and_shares_no_spi_with_the_old_address() {
    for (mut net, probed) in Net::all(Conditions::default()).zip([true, false, true]) {
        let pair = net.connect();
        let captures = SIDES.map(|side| net.capture(side));
        let mut transfer = Transfer::new(pair, Side::Server, &[4 << 20]);
        net.sim
            .run_until(|sim| transfer.pump(sim) || transfer.received() > 1 << 20);
        let now = net.sim.now;
        match probed {
            true => net
                .sim
                .end(pair, Side::Client)
                .migrate(now, elsewhere())
                .unwrap(),
            false => net.sim.end(pair, Side::Client).rebind(now, elsewhere()),
        }
        transfer.run(&mut net.sim);
        assert_eq!(
            net.sim.end(pair, Side::Server).addresses().remote,
            elsewhere()
        );
        assert!(net.sim.client.saw(pair.client, &Event::Migrated));
        for datagrams in captures.map(|capture| capture.take()) {
            assert!(datagrams.iter().all(is_psp));
            let [old, new] = [CLIENT, elsewhere()].map(|address| {
                let touches = |d: &&Datagram| [d.from, d.to].contains(&address);
                datagrams
                    .iter()
                    .filter(touches)
                    .map(spi)
                    .collect::<HashSet<_>>()
            });
            assert!(!new.is_empty() && old.is_disjoint(&new));
        }
    }
}

#[test]
fn a_nat_may_give_psp_a_mapping_of_its_own_and_change_it() {
    let mut net = Net::plain();
    let translate = |net: &mut Net, port: u16| {
        let outside =
            move |server| SocketAddr::new(elsewhere().ip(), if server == PSP { port } else { 1 });
        net.sim.up.tap(move |datagram| {
            datagram.from = outside(datagram.to);
            true
        });
        let down = &mut net.sim.down;
        down.tap(move |datagram| {
            std::mem::replace(&mut datagram.to, CLIENT) == outside(datagram.from)
        });
    };
    translate(&mut net, 2);
    let pair = net.connect();
    translate(&mut net, 3);
    net.exchange(pair, 1 << 20);
    assert_eq!(net.sim.end(pair, Side::Server).addresses().remote.port(), 3);
    assert_eq!(statuses(&mut net.sim, pair), [Status::Active; 2]);
}

#[test]
fn a_download_leaves_a_port_that_is_blocked_midway() {
    for side in SIDES {
        let mut net = Net::plain();
        let pair = net.connect();
        let mut transfer = Transfer::new(pair, Side::Server, &[8 << 20]);
        net.sim
            .run_until(|sim| transfer.pump(sim) || transfer.received() > 1 << 20);
        net.link_to(side).tap(|datagram| !is_psp(datagram));
        let start = net.sim.now;
        transfer.run(&mut net.sim);
        assert!(net.sim.now - start < 6 * SECOND);
        assert_eq!(net.sim.end(pair, Side::Client).addresses().remote, SERVER);
    }
}

#[test]
fn checking_on_a_silent_server_keeps_no_idle_connection_alive() {
    let mut net = Net::plain();
    let pair = net.connect();
    net.exchange(pair, 100_000);
    net.sim.run_for(32 * SECOND);
    assert!(
        SIDES
            .iter()
            .all(|side| net.sim.end(pair, *side).is_drained())
    );
}

#[test]
fn the_ordinary_port_is_tried_for_as_long_as_an_outage_lasts() {
    let mut net = Net::plain();
    let pair = net.connect();
    let mut transfer = Transfer::new(pair, Side::Client, &[1 << 20]);
    net.sim.up.tap(|_| false);
    net.sim.run_with(12 * SECOND, |sim| _ = transfer.pump(sim));
    net.sim.up.tap(|datagram| !is_psp(datagram));
    transfer.run(&mut net.sim);
    assert_eq!(net.sim.end(pair, Side::Client).addresses().remote, SERVER);
}

#[test]
fn a_client_that_has_given_up_ignores_a_late_answer() {
    // Validation may take longer here than the client waits for PSP.
    let mut net = Net::plain();
    let psp = Some(Config::default());
    net.sim
        .transport(|config| config.psp(psp).initial_rtt(5 * SECOND));
    let pair = net.sim.connect();
    net.sim.up.tap(|datagram| !is_psp(datagram));
    net.sim.run_until(|sim| statuses(sim, pair)[0] == BLOCKED);
    net.sim.up.untap();
    net.sim.run_for(15 * SECOND);
    assert_eq!(statuses(&mut net.sim, pair)[0], BLOCKED);
}

#[test]
fn a_server_names_the_psp_socket_that_suits_a_client_best() {
    let addresses = ["[::]:1001", "0.0.0.0:1002", "203.0.113.1:1003"];
    for count in 1..=addresses.len() {
        let mut sim = Sim::new(1, Conditions::default());
        sim.transport(|config| config.psp(Some(Config::default())));
        for address in &addresses[..count] {
            sim.server
                .endpoint
                .add_psp_address(address.parse().unwrap());
        }
        let pair = sim.connect();
        sim.run_for(SECOND);
        let port = sim.end(pair, Side::Client).addresses().remote.port();
        assert_eq!(usize::from(port), 1000 + count);
    }
}

#[test]
fn a_blocked_port_is_given_up_after_three_probes_or_ten_seconds() {
    // With the longer guess at a round trip, one probe outlasts the wait.
    for (guess, millis) in [(SECOND / 10, 2900..3500), (5 * SECOND, 10_000..10_500)] {
        let (mut net, psp) = (Net::plain(), Some(Config::default()));
        net.sim
            .transport(|config| config.psp(psp).initial_rtt(guess));
        net.sim.up.tap(|datagram| !is_psp(datagram));
        let (start, pair) = (net.sim.now, net.sim.connect());
        net.sim.run_until(|sim| statuses(sim, pair)[0] == BLOCKED);
        let waited = net.sim.now - start;
        assert!(millis.contains(&waited.as_millis()), "{waited:?}");
    }
}
