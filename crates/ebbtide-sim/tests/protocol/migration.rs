//! Connection IDs, NAT rebinding, migration and the preferred address.

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ebbtide_proto::{
    Addresses, ConnectionId, ConnectionIdGenerator, Datagrams, Ecn, EndpointConfig, Event,
    MigrateError, Side,
};
use ebbtide_sim::{CLIENT, Conditions, Datagram, Host, Pair, SERVER, Sim};

use crate::support::*;

/// The destination IDs of captured 1-RTT packets.
fn ids(capture: &Capture, wanted: impl Fn(&Datagram) -> bool) -> HashSet<Vec<u8>> {
    let capture = capture.borrow();
    let short = capture
        .iter()
        .filter(|datagram| datagram.data[0] & 0x80 == 0 && wanted(datagram));
    short.map(|datagram| datagram.data[1..9].to_vec()).collect()
}

fn migrate(sim: &mut Sim, pair: Pair, to: SocketAddr) -> Result<(), MigrateError> {
    let now = sim.now;
    sim.end(pair, Side::Client).migrate(now, to)
}

/// Where the client thinks it is, and where the server thinks so.
fn whereabouts(sim: &mut Sim, pair: Pair) -> [SocketAddr; 2] {
    [
        path(sim, pair, Side::Client).local,
        path(sim, pair, Side::Server).remote,
    ]
}

fn with_port(address: SocketAddr, port: u16) -> SocketAddr {
    SocketAddr::new(address.ip(), port)
}

fn narrow() -> Conditions {
    Conditions::bottleneck(10_000_000, RTT)
}

#[test]
fn rotation_replaces_the_ids_in_both_directions_again_and_again() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let mut used = HashSet::new();
        for side in SIDES.into_iter().cycle().take(20) {
            let captures = [capture(&mut sim.up), capture(&mut sim.down)];
            exchange(&mut sim, pair, 3000);
            for capture in captures {
                let ids = ids(&capture, |_| true);
                assert!(!ids.is_empty() && ids.into_iter().all(|id| used.insert(id)));
            }
            sim.end(pair, side).rotate_connection_ids();
            sim.run_for(5 * RTT);
        }
    }
}

/// RFC 9000 §5.1.1
#[test]
fn a_rotation_leaves_out_no_sequence_number_and_allows_the_next() {
    for mut sim in sims() {
        let traces = Traces::default();
        sim.transport(|config| traces.attach(config));
        let pair = settled(&mut sim);
        // The server has an ID to announce, in place of the one that this retires.
        sim.end(pair, Side::Client).rotate_connection_ids();
        let (now, retirement) = (sim.now, intercept(&mut sim));
        let server = sim.server.connections.get_mut(&pair.server).unwrap();
        for mut datagram in retirement {
            let (local, remote) = (datagram.to, datagram.from);
            let (addresses, data) = (Addresses { local, remote }, &mut datagram.data);
            server.receive(
                now,
                Datagrams::new(addresses, Ecn::NotEct, data, usize::MAX),
            );
        }
        sim.server.endpoint.maintain(now, pair.server, server);

        let [first, second] = [(); 2].map(|()| {
            sim.end(pair, Side::Server).rotate_connection_ids();
            sim.run_for(10 * RTT);
            let frames = traces.frames_sent(Side::Server, "new_connection_id");
            let numbers = frames.iter().map(|frame| frame["sequence_number"].as_u64());
            numbers.flatten().collect::<BTreeSet<_>>()
        });
        assert!(second.len() > first.len());
        assert_eq!(second, (1..=second.len() as u64).collect());
    }
}

#[test]
fn a_new_port_from_a_nat_keeps_the_estimates_and_a_new_host_does_not() {
    for mut sim in sims_on(narrow()) {
        let nat = Nat::install(&mut sim);
        let pair = sim.connect();
        let mut transfer = endless(pair);
        pump_for(&mut sim, &mut transfer, ms(500));
        for (outside, keeps) in [(with_port(CLIENT, 50_001), true), (ELSEWHERE, false)] {
            nat.set(outside);
            sim.run_until(|sim| transfer.pump(sim) || took(sim, Side::Server, &Event::Migrated));
            if !keeps {
                // The estimates go once the new address has answered.
                let reset = |sim: &mut Sim| path(sim, pair, Side::Server).mtu == 1200;
                let moved = sim.now;
                sim.run_until(|sim| transfer.pump(sim) || reset(sim));
                assert!(sim.now - moved < 3 * RTT);
            }
            let path = path(&mut sim, pair, Side::Server);
            assert_eq!(path.remote, outside);
            assert_eq!(path.mtu > 1200, keeps);
            assert_eq!(path.congestion_window > 12_000, keeps);
            assert!(pump_for(&mut sim, &mut transfer, ms(1000)) > 800_000);
        }
    }
}

#[test]
fn a_transfer_survives_repeated_rebinding_under_loss_even_where_migration_is_forbidden() {
    for mut sim in sims_on(Conditions {
        loss: 0.03,
        ..narrow()
    }) {
        sim.server_config.migration(false);
        // A client that only receives must speak up for the server to find it.
        sim.transport(|config| config.keep_alive_interval(Some(ms(100))));
        let nat = Nat::install(&mut sim);
        let pair = settled(&mut sim);
        let mut transfer = endless(pair);
        for port in 1000..1012 {
            nat.set(with_port(ELSEWHERE, port));
            assert!(
                pump_for(&mut sim, &mut transfer, ms(600)) > 20_000,
                "port {port}"
            );
            assert_eq!(path(&mut sim, pair, Side::Server).remote.port(), port);
        }
    }
}

#[test]
fn a_migration_moves_a_transfer_under_ids_that_cannot_be_linked() {
    for mut sim in sims_on(narrow()) {
        let pair = sim.connect();
        let (up, down) = (capture(&mut sim.up), capture(&mut sim.down));
        let mut transfer = endless(pair);
        pump_for(&mut sim, &mut transfer, ms(300));
        assert_eq!(migrate(&mut sim, pair, ELSEWHERE), Ok(()));
        assert_eq!(whereabouts(&mut sim, pair), [CLIENT; 2]);
        assert!(pump_for(&mut sim, &mut transfer, ms(1000)) > 800_000);
        assert_eq!(whereabouts(&mut sim, pair), [ELSEWHERE; 2]);
        for side in SIDES {
            assert!(took(&mut sim, side, &Event::Migrated));
            assert_eq!(sim.end(pair, side).stats().migrations, 1);
        }
        for capture in [up, down] {
            let [old, new] =
                [CLIENT, ELSEWHERE].map(|at| ids(&capture, |d| d.from == at || d.to == at));
            assert!(!new.is_empty() && old.is_disjoint(&new));
        }
    }
}

#[test]
fn a_client_can_move_many_times_and_come_back() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let away = (1..10).map(|port| with_port(ELSEWHERE, port));
        for to in away.chain([CLIENT, ELSEWHERE, CLIENT, ELSEWHERE]) {
            assert_eq!(migrate(&mut sim, pair, to), Ok(()), "{to}");
            sim.run_for(5 * RTT);
            assert_eq!(whereabouts(&mut sim, pair), [to; 2]);
            exchange(&mut sim, pair, 5000);
        }
    }
}

/// A peer may issue as few as two IDs, so one that an old route kept would bar the next move.
#[test]
fn the_id_of_an_abandoned_address_is_retired() {
    for mut sim in sims() {
        let traces = Traces::default();
        sim.transport(|config| traces.attach(config));
        let pair = settled(&mut sim);
        migrate(&mut sim, pair, ELSEWHERE).unwrap();
        sim.run_for(ms(5000));
        for side in SIDES {
            let retired = traces.frames_sent(side, "retire_connection_id");
            assert!(
                retired.iter().any(|frame| frame["sequence_number"] == 0),
                "{side}"
            );
        }
    }
}

#[test]
fn a_migration_to_a_dead_path_fails_and_leaves_the_connection_where_it_was() {
    for broken in SIDES {
        for mut sim in sims() {
            let pair = settled(&mut sim);
            let link = if broken == Side::Client {
                &mut sim.up
            } else {
                &mut sim.down
            };
            link.tap(|datagram| datagram.from != ELSEWHERE && datagram.to != ELSEWHERE);
            migrate(&mut sim, pair, ELSEWHERE).unwrap();
            exchange(&mut sim, pair, 50_000);
            sim.run_for(ms(3000));
            assert!(took(&mut sim, Side::Client, &Event::MigrationFailed));
            assert_eq!(whereabouts(&mut sim, pair), [CLIENT; 2]);

            let next = with_port(CLIENT, 1);
            migrate(&mut sim, pair, next).unwrap();
            exchange(&mut sim, pair, 200_000);
            assert_eq!(whereabouts(&mut sim, pair), [next; 2]);
        }
    }
}

#[test]
fn only_a_client_migrates_and_only_when_it_may() {
    for mut sim in sims() {
        let pair = sim.connect();
        assert_eq!(
            migrate(&mut sim, pair, ELSEWHERE),
            Err(MigrateError::NotReady)
        );
        sim.run_until(|sim| took(sim, Side::Client, &Event::MigrationPossible));
        assert_eq!(migrate(&mut sim, pair, ELSEWHERE), Ok(()));
        let now = sim.now;
        let by_server = sim.end(pair, Side::Server).migrate(now, ELSEWHERE);
        assert_eq!(by_server, Err(MigrateError::NotAllowed));

        sim.server_config.migration(false);
        let pair = settled(&mut sim);
        assert_eq!(
            migrate(&mut sim, pair, ELSEWHERE),
            Err(MigrateError::NotAllowed)
        );
    }
}

#[test]
fn a_client_whose_address_is_gone_carries_on_from_a_new_one() {
    for mut sim in sims_on(narrow()) {
        let pair = sim.connect();
        let mut transfer = endless(pair);
        pump_for(&mut sim, &mut transfer, ms(300));
        sim.down.tap(|datagram| datagram.to != CLIENT);
        let now = sim.now;
        sim.end(pair, Side::Client).rebind(now, ELSEWHERE);
        assert!(pump_for(&mut sim, &mut transfer, ms(1000)) > 800_000);
        assert_eq!(whereabouts(&mut sim, pair), [ELSEWHERE; 2]);
    }
}

#[test]
fn a_rebind_during_the_handshake_waits_for_confirmation_and_the_last_one_counts() {
    for last in [with_port(ELSEWHERE, 1), CLIENT] {
        for mut sim in sims() {
            let up = capture(&mut sim.up);
            let (start, handle) = (sim.now, sim.start());
            client(&mut sim, handle).rebind(start, ELSEWHERE);
            client(&mut sim, handle).rebind(start, last);
            // The server has completed the handshake, but its HANDSHAKE_DONE is still on the way.
            let pair = sim.establish(handle);
            assert!(up.borrow().iter().all(|datagram| datagram.from == CLIENT));
            exchange(&mut sim, pair, 100_000);
            assert_eq!(whereabouts(&mut sim, pair), [last; 2]);
        }
    }
}

#[test]
fn a_rebind_to_a_link_that_comes_up_late_still_finds_its_mtu() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let (now, mtu) = (sim.now, path(&mut sim, pair, Side::Client).mtu);
        sim.up.conditions.loss = 1.0;
        sim.end(pair, Side::Client).rebind(now, ELSEWHERE);
        sim.run_for(ms(3000));
        sim.up.conditions.loss = 0.0;
        exchange(&mut sim, pair, 100_000);
        sim.run_for(ms(1000));
        assert!(mtu > 1200);
        assert_eq!(path(&mut sim, pair, Side::Client).mtu, mtu);
    }
}

#[test]
fn a_spoofed_move_costs_neither_window_nor_mtu() {
    for mut sim in sims() {
        sim.transport(|config| config.max_udp_payload(1452));
        let pair = settled(&mut sim);
        download(&mut sim, pair, 500_000);
        sim.run_for(ms(1000));
        let before = path(&mut sim, pair, Side::Server);
        assert!(took(&mut sim, Side::Server, &Event::MtuChanged));

        sim.end(pair, Side::Client).ping();
        let mut packet = intercept(&mut sim).remove(0);
        packet.from = ELSEWHERE;
        sim.up.inject(sim.now, packet);
        sim.run_for(ms(3000));
        assert_eq!(sim.end(pair, Side::Server).stats().migrations, 2);
        // This shows the loss of whatever went to the false address.
        download(&mut sim, pair, 10_000);
        sim.run_for(ms(1000));
        let after = path(&mut sim, pair, Side::Server);
        assert_eq!(after.remote, CLIENT);
        assert!(after.congestion_window >= before.congestion_window);
        assert!(!took(&mut sim, Side::Server, &Event::MtuChanged));
    }
}

#[test]
fn a_spoofed_move_is_undone_and_its_victim_gets_little() {
    for client_hears in [true, false] {
        for mut sim in sims() {
            let pair = settled(&mut sim);
            sim.end(pair, Side::Client).ping();
            let packet = intercept(&mut sim).remove(0);
            let received = packet.data.len();
            sim.up.inject(
                sim.now,
                Datagram {
                    from: ELSEWHERE,
                    ..packet
                },
            );
            let down = capture_if(&mut sim.down, |_| false);
            sim.step(sim.now);
            assert_eq!(path(&mut sim, pair, Side::Server).remote, ELSEWHERE);
            if client_hears {
                for datagram in down
                    .borrow()
                    .iter()
                    .filter(|datagram| datagram.to == CLIENT)
                {
                    sim.down.inject(sim.now + RTT / 2, datagram.clone());
                }
            }
            let start = sim.now;
            let mut transfer = endless(pair);
            sim.run_until(|sim| transfer.pump(sim) || whereabouts(sim, pair) == [CLIENT; 2]);
            // With no word from the client, the server returns when validation times out.
            assert!(sim.now - start <= if client_hears { RTT } else { ms(3000) });
            sim.run_for(ms(3000));

            let down = down.take();
            let to_victim = down.iter().filter(|datagram| datagram.to == ELSEWHERE);
            assert!(to_victim.map(|datagram| datagram.data.len()).sum::<usize>() <= 3 * received);
            sim.down.untap();
            sim.run_until(|sim| transfer.pump(sim) || transfer.received() > 500_000);
        }
    }
}

#[test]
fn a_client_moves_to_the_preferred_address_only_if_it_answers() {
    let preferred = SocketAddr::from(([203, 0, 113, 2], 4433));
    for (reachable, expected) in [(true, preferred), (false, SERVER)] {
        for mut sim in sims() {
            sim.server_config
                .preferred_address(preferred)
                .migration(false);
            sim.up
                .tap(move |datagram| reachable || datagram.to != preferred);
            let pair = sim.connect();
            exchange(&mut sim, pair, 300_000);
            sim.run_for(ms(3000));
            assert_eq!(path(&mut sim, pair, Side::Client).remote, expected);
            assert_eq!(path(&mut sim, pair, Side::Server).local, expected);
            let down = capture(&mut sim.down);
            exchange(&mut sim, pair, 10_000);
            assert!(
                down.borrow()
                    .iter()
                    .all(|datagram| datagram.from == expected)
            );
        }
    }
}

/// Numbers its IDs after a prefix that a load balancer could route by, and makes each one twice.
#[derive(Debug)]
struct Prefixed(usize, AtomicU32);

impl ConnectionIdGenerator for Prefixed {
    fn generate(&self) -> ConnectionId {
        let serial = self.1.fetch_add(1, Ordering::Relaxed) / 2;
        let mut id = vec![0xeb; self.0];
        id[self.0 - 1] = serial as u8;
        ConnectionId::new(&id).unwrap()
    }

    fn id_len(&self) -> usize {
        self.0
    }
}

#[test]
fn ids_of_the_users_own_making_work_at_either_extreme_of_length() {
    for len in [4, 20] {
        for mut sim in sims() {
            let mut config = EndpointConfig::default();
            config.connection_ids(Arc::new(Prefixed(len, AtomicU32::new(0))));
            sim.server = Host::new(config, None, sim.now);
            let pairs = [(); 2].map(|()| settled(&mut sim));
            let up = capture(&mut sim.up);
            for pair in pairs {
                migrate(&mut sim, pair, ELSEWHERE).unwrap();
                exchange(&mut sim, pair, 100_000);
                assert_eq!(whereabouts(&mut sim, pair), [ELSEWHERE; 2]);
            }
            let prefix = vec![0xeb; len - 1];
            assert!(up.borrow().iter().all(|d| d.data[1..len] == prefix));
        }
    }
}
