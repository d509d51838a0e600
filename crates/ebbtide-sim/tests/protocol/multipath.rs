//! Opening, closing and describing paths.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use ebbtide_proto::scheduler::Policy;
use ebbtide_proto::{
    Addresses, ConnectionError, Event, PathClosure, PathError, PathHealth, PathId, PathStatus,
    Side, TransportConfig, WhenFull,
};
use ebbtide_sim::{CLIENT, Conditions, Pair, SERVER, Sim, Transfer, Trial, addresses};

use crate::support::*;

/// In each version, a settled connection with a second path, on flawless networks.
pub(crate) fn two_paths() -> impl Iterator<Item = (Sim, Pair, PathId)> {
    sims().map(|mut sim| {
        let pair = settled(&mut sim);
        let second = sim.open_path(pair, 1);
        sim.run_for(ms(500));
        (sim, pair, second)
    })
}

/// The bytes that the server has sent on each path.
pub(crate) fn sent_by_path(sim: &mut Sim, pair: Pair) -> Vec<u64> {
    let paths = sim.end(pair, Side::Server).paths();
    paths.iter().map(|path| path.bytes_sent).collect()
}

fn try_open(sim: &mut Sim, pair: Pair, addresses: Addresses) -> Result<PathId, PathError> {
    let now = sim.now;
    sim.end(pair, Side::Client)
        .open_path(now, addresses, PathStatus::Available)
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[test]
fn both_ends_list_a_new_path_and_send_data_on_it() {
    for (mut sim, pair, second) in two_paths() {
        exchange(&mut sim, pair, 2_000_000);
        for side in SIDES {
            let stats = sim.end(pair, side).stats();
            assert_eq!(
                Vec::from_iter(stats.paths.iter().map(|path| path.id)),
                [PathId::INITIAL, second]
            );
            for (n, path) in stats.paths.iter().enumerate() {
                assert_eq!([path.local, path.remote][side as usize], addresses(n).local);
                assert_eq!((path.health, path.min_rtt), (PathHealth::Working, RTT));
                assert!(
                    path.bytes_sent > 300_000 && path.mtu > 1400 && path.ecn,
                    "{path:?}"
                );
            }
            assert_eq!((stats.packets_dropped, stats.migrations), (0, 0));
        }
    }
}

#[test]
fn a_path_opens_in_two_round_trips_and_later_ones_in_one() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        for (n, round_trips) in [(1, 2), (2, 1)] {
            let (start, id) = (sim.now, sim.request_path(pair, n, PathStatus::Available));
            sim.run_until(|sim| took(sim, Side::Client, &Event::PathOpened(id)));
            assert_eq!(sim.now - start, round_trips * RTT);
        }
    }
}

#[test]
fn a_peer_without_multipath_gets_single_path_quic() {
    for without in SIDES {
        let mut sim = Sim::new(0, Conditions::default());
        let config = Arc::new(TransportConfig::default().max_paths(1).clone());
        match without {
            Side::Client => _ = sim.client_config.transport_config(config),
            Side::Server => _ = sim.server_config.transport_config(config),
        }
        sim.server_config.announce_addresses([ELSEWHERE]);
        let pair = sim.connect();
        assert!(
            SIDES
                .iter()
                .all(|side| !sim.end(pair, *side).is_multipath())
        );
        assert_eq!(
            try_open(&mut sim, pair, addresses(1)),
            Err(PathError::NotNegotiated)
        );
        exchange(&mut sim, pair, 100_000);
        assert_eq!(sim.end(pair, Side::Client).announced_addresses(), []);
    }
}

#[test]
fn each_misuse_has_its_error() {
    let mut sim = Sim::new(0, Conditions::default());
    sim.server_config.migration(false);
    let (handle, now, status) = (sim.start(), sim.now, PathStatus::Backup);
    let early = client(&mut sim, handle).open_path(now, addresses(1), status);
    assert_eq!(early, Err(PathError::NotReady));
    let pair = sim.establish(handle);
    assert_eq!(
        try_open(&mut sim, pair, addresses(1)),
        Err(PathError::NotAllowed)
    );
    let to = |remote| Addresses {
        local: CLIENT,
        remote,
    };
    for remote in ["0.0.0.0:1", "192.0.2.1:0", "224.0.0.1:1"].map(address) {
        assert_eq!(
            try_open(&mut sim, pair, to(remote)),
            Err(PathError::InvalidAddress)
        );
    }
    let (now, server) = (sim.now, sim.end(pair, Side::Server));
    assert_eq!(
        server.open_path(now, to(ELSEWHERE), status),
        Err(PathError::NotAllowed)
    );
    assert_eq!(
        server.close_path(now, PathId::INITIAL),
        Err(PathError::LastPath)
    );
    assert_eq!(
        server.set_path_status(1.into(), status),
        Err(PathError::UnknownPath)
    );
    let announced = sim.end(pair, Side::Client).announce_addresses(&[ELSEWHERE]);
    assert_eq!(announced, Err(PathError::NotAllowed));
    assert_eq!(try_open(&mut sim, pair, to(ELSEWHERE)), Ok(1.into()));
    close(&mut sim, pair, Side::Client);
    assert_eq!(
        try_open(&mut sim, pair, to(ELSEWHERE)),
        Err(PathError::Closed)
    );
}

#[test]
fn the_connection_outlives_its_first_path() {
    for closer in SIDES {
        for (mut sim, pair, _) in two_paths() {
            let (now, first) = (sim.now, PathId::INITIAL);
            sim.end(pair, closer).close_path(now, first).unwrap();
            sim.blackhole(0, true);
            exchange(&mut sim, pair, 500_000);
            sim.run_for(ms(1000));
            assert!(took(
                &mut sim,
                closer,
                &Event::PathClosed(first, PathClosure::Local)
            ));
            let by_peer = PathClosure::Peer(0x3e_u32.into());
            assert!(took(&mut sim, !closer, &Event::PathClosed(first, by_peer)));
            let client = sim.end(pair, Side::Client);
            assert_eq!(client.addresses(), addresses(1));
            assert_eq!(client.stats().closed_paths[0].local, CLIENT);

            client.force_key_update();
            client.rotate_connection_ids();
            exchange(&mut sim, pair, 500_000);
            assert_eq!(sim.end(pair, Side::Server).stats().key_updates, 1);
            close(&mut sim, pair, closer);
            sim.run_for(RTT);
            let reason = sim.end(pair, !closer).close_reason();
            assert!(matches!(
                reason,
                Some(ConnectionError::ApplicationClosed(_))
            ));
        }
    }
}

#[test]
fn a_path_that_leads_nowhere_is_reported_and_harms_nothing() {
    for link in SIDES {
        let (mut sim, pair, _) = two_paths().next().unwrap();
        [&mut sim.up, &mut sim.down][link as usize]
            .branch(addresses(2).local.ip())
            .loss = 1.0;
        let id = sim.request_path(pair, 2, PathStatus::Available);
        exchange(&mut sim, pair, 500_000);
        sim.run_for(ms(3000));
        assert!(took(
            &mut sim,
            Side::Client,
            &Event::PathClosed(id, PathClosure::Unreachable)
        ));
        assert!(
            SIDES
                .iter()
                .all(|side| sim.end(pair, *side).paths().len() == 2)
        );
        assert_eq!(sim.open_path(pair, 3), 3.into());
    }
}

#[test]
fn the_lower_limit_holds_and_closing_a_path_makes_room_for_ever() {
    for strict in SIDES {
        let mut sim = Sim::new(0, Conditions::default());
        let config = Arc::new(TransportConfig::default().max_paths(2).clone());
        match strict {
            Side::Client => _ = sim.client_config.transport_config(config),
            Side::Server => _ = sim.server_config.transport_config(config),
        }
        let pair = settled(&mut sim);
        for round in 1..40 {
            assert_eq!(sim.open_path(pair, round as usize), round.into());
            assert_eq!(
                try_open(&mut sim, pair, addresses(0)),
                Err(PathError::Limit)
            );
            let (now, end) = (sim.now, sim.end(pair, SIDES[round as usize % 2]));
            end.close_path(now, (round - 1).into()).unwrap();
            sim.run_until(|sim| took(sim, Side::Client, &Event::PathsAvailable));
        }
        exchange(&mut sim, pair, 100_000);
        assert_eq!(sim.end(pair, Side::Server).stats().closed_paths.len(), 16);
    }
}

#[test]
fn a_backup_path_is_idle_until_it_is_made_available() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let id = sim.request_path(pair, 1, PathStatus::Backup);
        download(&mut sim, pair, 3_000_000);
        let backup = sim.end(pair, Side::Server).paths().remove(1);
        assert_eq!(
            (backup.status, backup.health),
            (PathStatus::Backup, PathHealth::Working)
        );
        assert!(backup.bytes_sent < 10_000, "{backup:?}");

        let client = sim.end(pair, Side::Client);
        client.set_path_status(id, PathStatus::Available).unwrap();
        client
            .set_path_status(PathId::INITIAL, PathStatus::Backup)
            .unwrap();
        sim.run_for(RTT);
        assert!(took(&mut sim, Side::Server, &Event::PathChanged(id)));
        download(&mut sim, pair, 1_000_000);
        assert!(sent_by_path(&mut sim, pair)[1] > 1_000_000);
    }
}

#[test]
fn a_client_learns_the_servers_plausible_addresses() {
    for mut sim in sims() {
        let good = ["203.0.113.2:443", "[2001:db8::1]:443"].map(address);
        let bad = [
            "127.0.0.1:22",
            "[::ffff:127.0.0.1]:22",
            "224.0.0.1:1",
            "192.168.0.1:53",
            "0.0.0.0:1",
            "203.0.113.3:0",
        ];
        sim.server_config
            .announce_addresses(bad.map(address).into_iter().chain(good));
        let pair = settled(&mut sim);
        assert!(took(&mut sim, Side::Client, &Event::AddressesAnnounced));
        assert_eq!(sim.end(pair, Side::Client).announced_addresses(), good);
        let id = try_open(
            &mut sim,
            pair,
            Addresses {
                local: CLIENT,
                remote: good[0],
            },
        )
        .unwrap();
        sim.run_until(|sim| took(sim, Side::Server, &Event::PathOpened(id)));

        let many = Vec::from_iter((1..20).map(|port| SocketAddr::new(SERVER.ip(), port)));
        sim.end(pair, Side::Server)
            .announce_addresses(&many)
            .unwrap();
        capture_if(&mut sim.down, |index| index > 5);
        sim.run_for(ms(2000));
        assert_eq!(
            sim.end(pair, Side::Client).announced_addresses(),
            &many[..8]
        );
    }
}

#[test]
fn one_path_survives_a_nat_rebinding_and_leaves_the_other_alone() {
    for (mut sim, pair, second) in two_paths() {
        let inside = addresses(1).local;
        sim.up.tap(move |datagram| {
            if datagram.from == inside {
                datagram.from = ELSEWHERE;
            }
            true
        });
        sim.down.tap(move |datagram| {
            let is_stale = datagram.to == inside;
            if datagram.to == ELSEWHERE {
                datagram.to = inside;
            }
            !is_stale
        });
        // The client only receives, so it is the silence that makes it speak on that path.
        for _ in 0..3 {
            download(&mut sim, pair, 500_000);
            sim.run_for(ms(500));
        }
        let paths = sim.end(pair, Side::Server).paths();
        assert_eq!([paths[0].remote, paths[1].remote], [CLIENT, ELSEWHERE]);
        assert_eq!(paths[1].health, PathHealth::Working);
        assert!(took(&mut sim, Side::Server, &Event::PathChanged(second)));
        assert!(!took(&mut sim, Side::Server, &Event::Migrated));
    }
}

#[test]
fn keys_change_under_load_on_unequal_paths_without_a_dropped_packet() {
    let networks = [10, 150].map(|rtt| Conditions::bottleneck(20_000_000, ms(rtt)));
    let mut sim = Sim::with_networks(0, &networks);
    sim.transport(|config| config.key_update_interval(100));
    let pair = sim.connect();
    sim.open_path(pair, 1);
    exchange(&mut sim, pair, 15_000_000);
    for side in SIDES {
        let stats = sim.end(pair, side).stats();
        assert!(
            stats.key_updates >= 4 && stats.packets_dropped == 0,
            "{stats:?}"
        );
    }
}

#[test]
fn a_datagram_fits_every_path_and_arrives_once() {
    let networks = [1472, 1300].map(|mtu| Conditions {
        mtu,
        ..Conditions::default()
    });
    let mut sim = Sim::with_networks(0, &networks);
    sim.transport(|config| config.scheduler(Policy::Redundant));
    let pair = settled(&mut sim);
    assert!(sim.end(pair, Side::Server).max_datagram_size() > Some(1400));
    sim.open_path(pair, 1);
    sim.run_for(ms(2000));
    let server = sim.end(pair, Side::Server);
    let size = server.max_datagram_size().unwrap();
    assert!((1200..1300).contains(&size));
    for n in 0..200 {
        server
            .send_datagram(Bytes::from(vec![n; size]), WhenFull::Block, None)
            .unwrap();
    }
    sim.run_for(ms(500));
    let client = sim.end(pair, Side::Client);
    let mut read =
        Vec::from_iter(std::iter::from_fn(|| client.read_datagram()).map(|data| data[0]));
    read.sort_unstable();
    assert_eq!(read, Vec::from_iter(0..200));
    assert!(
        sent_by_path(&mut sim, pair)
            .iter()
            .all(|bytes| *bytes > 50_000)
    );
}

#[test]
fn paths_keep_no_idle_connection_alive() {
    for (mut sim, pair, _) in two_paths() {
        sim.run_for(ms(10_000));
        download(&mut sim, pair, 1);
        sim.run_for(ms(31_000));
        assert!(SIDES.iter().all(|side| sim.end(pair, *side).is_drained()));
    }
}

#[test]
fn a_close_arrives_whichever_path_has_just_failed() {
    for failing in [0, 1] {
        let (mut sim, pair, _) = two_paths().next().unwrap();
        sim.blackhole(failing, true);
        close(&mut sim, pair, Side::Client);
        sim.run_for(RTT);
        assert!(sim.end(pair, Side::Server).close_reason().is_some());
    }
}

#[test]
fn a_stateless_reset_counts_on_any_path() {
    for (mut sim, pair, _) in two_paths() {
        sim.server.endpoint.remove(pair.server);
        sim.server.connections.clear();
        sim.blackhole(0, true);
        sim.end(pair, Side::Client)
            .send_datagram(vec![0; 100].into(), WhenFull::Block, None)
            .unwrap();
        sim.end(pair, Side::Client).rotate_connection_ids();
        sim.run_for(ms(1000));
        assert_eq!(
            sim.end(pair, Side::Client).close_reason(),
            Some(&ConnectionError::Reset)
        );
    }
}

#[test]
fn a_trace_names_each_path_and_its_frames() {
    let (mut sim, traces) = (Sim::new(0, Conditions::default()), Traces::default());
    sim.transport(|config| traces.attach(config));
    let pair = settled(&mut sim);
    let id = sim.open_path(pair, 1);
    download(&mut sim, pair, 100_000);
    let now = sim.now;
    sim.end(pair, Side::Client).close_path(now, id).unwrap();
    sim.run_for(ms(1000));

    let events = traces.events(Side::Client);
    let named = |name: &str| {
        Vec::from_iter(
            events
                .iter()
                .filter(|e| e["name"] == name && e["tuple"] == "1"),
        )
    };
    let [opened, closed] = named("quic:tuple_assigned")[..] else {
        panic!("{:?}", named("quic:tuple_assigned"));
    };
    assert_eq!(opened["data"]["tuple_local"]["ip_v4"], "198.51.100.2");
    assert!(closed["data"].get("tuple_local").is_none());
    assert_eq!(
        named("quic:packet_sent")[0]["data"]["header"]["packet_number"],
        0
    );
    let frames = traces.frames_sent(Side::Client, "unknown");
    for name in ["path_ack", "path_new_connection_id", "path_abandon"] {
        assert!(
            frames
                .iter()
                .any(|frame| frame["name"] == name && frame["path_id"] == 1),
            "{name}"
        );
    }
}

/// How far the reader falls behind its earlier rate after a move to a like network, in milliseconds.
fn setback_of_moving(max_paths: u32, sender: Side) -> u64 {
    let network = Conditions::bottleneck(50_000_000, ms(50));
    let mut sim = Sim::with_networks(0, &[network; 2]);
    sim.transport(|config| config.max_paths(max_paths));
    let pair = sim.connect();
    let mut transfer = Transfer::new(pair, sender, &[1 << 40]);
    pump_for(&mut sim, &mut transfer, ms(2000));
    let per_milli = pump_for(&mut sim, &mut transfer, ms(500)) / 500;
    let now = sim.now;
    sim.end(pair, Side::Client)
        .migrate(now, addresses(1).local)
        .unwrap();
    let start = transfer.received();
    let setbacks = (1..=200).map(|tick| {
        pump_for(&mut sim, &mut transfer, ms(10));
        (10 * tick as u64).saturating_sub((transfer.received() - start) / per_milli)
    });
    let setback = setbacks.max().unwrap();
    for side in SIDES {
        let [path] = &sim.end(pair, side).paths()[..] else {
            panic!("the {side} kept the old path");
        };
        assert_eq!([path.local, path.remote][side as usize], addresses(1).local);
        assert!(took(&mut sim, side, &Event::Migrated));
    }
    setback
}

#[test]
fn a_migration_with_multipath_has_no_dip() {
    for sender in SIDES {
        let [without, with] = [1, 8].map(|max_paths| setback_of_moving(max_paths, sender));
        assert!(
            without > 250 && with < 50,
            "{without} and {with} from the {sender}"
        );
    }
}

#[test]
fn a_migration_under_load_copes_with_either_network_being_dead() {
    for (dead, outcome) in [(0, Event::Migrated), (1, Event::MigrationFailed)] {
        let (mut sim, pair) = Trial::reference(0, 1).connect();
        let mut transfer = endless(pair);
        pump_for(&mut sim, &mut transfer, ms(1000));
        sim.blackhole(dead, true);
        let now = sim.now;
        sim.end(pair, Side::Client)
            .migrate(now, addresses(1).local)
            .unwrap();
        pump_for(&mut sim, &mut transfer, ms(4000));
        assert!(took(&mut sim, Side::Client, &outcome));
        assert_eq!(sim.end(pair, Side::Client).addresses(), addresses(1 - dead));
        assert!(pump_for(&mut sim, &mut transfer, ms(1000)) > 2_500_000);
    }
}

#[test]
fn two_paths_may_share_their_addresses_and_so_a_batch() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        sim.open_path(pair, 0);
        download(&mut sim, pair, 3_000_000);
        assert!(
            sent_by_path(&mut sim, pair)
                .iter()
                .all(|bytes| *bytes > 500_000)
        );
        assert_eq!(sim.end(pair, Side::Client).stats().packets_dropped, 0);
    }
}

#[test]
fn a_socket_that_refuses_a_size_lowers_the_mtu_of_every_path_that_uses_it() {
    for (mut sim, pair, _) in two_paths() {
        sim.server.local_mtu = 1300;
        download(&mut sim, pair, 3_000_000);
        for path in sim.end(pair, Side::Server).paths() {
            assert!(
                (1250..=1300).contains(&path.mtu) && path.bytes_sent > 500_000,
                "{path:?}"
            );
        }
    }
}

#[test]
fn a_rebind_moves_every_path_of_the_old_address() {
    let (mut sim, pair, _) = two_paths().next().unwrap();
    sim.open_path(pair, 0);
    sim.run_for(RTT);
    let now = sim.now;
    sim.end(pair, Side::Client).rebind(now, ELSEWHERE);
    sim.run_for(ms(500));
    let paths = sim.end(pair, Side::Server).paths();
    let remotes = Vec::from_iter(paths.iter().map(|path| path.remote));
    assert_eq!(remotes, [ELSEWHERE, addresses(1).local, ELSEWHERE]);
}
