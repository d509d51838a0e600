//! The path API that TCPLS shares with Multipath QUIC.

use std::net::SocketAddr;

use ebbtide_proto::tcpls::Notice;
use ebbtide_proto::{Addresses, Event, PathClosure, PathError, PathId, PathStatus, Side};

use crate::net::{Fault, Net, Setup, ms, route};
use crate::traffic::{Traffic, transfer};

fn sent(net: &mut Net) -> Vec<u64> {
    net.server()
        .paths()
        .iter()
        .map(|path| path.bytes_sent)
        .collect()
}

#[test]
fn two_connections_carry_one_stream_about_twice_as_fast() {
    let [one, two] = [false, true].map(|both| {
        let mut net = Setup::new().connect(1);
        net.rate = 6000;
        if both {
            net.open(1, PathStatus::Available);
        }
        transfer(&mut net, Side::Server, &[8 << 20])
    });
    assert!(one.div_duration_f64(two) > 1.85, "{one:?} against {two:?}");
}

#[test]
fn a_backup_rests_until_its_status_changes() {
    let mut net = Setup::new().connect(2);
    let id = net.open(1, PathStatus::Backup);
    transfer(&mut net, Side::Server, &[1 << 20]);
    assert!(sent(&mut net)[1] < 1000);
    net.client()
        .set_path_status(id, PathStatus::Available)
        .unwrap();
    transfer(&mut net, Side::Server, &[1 << 20]);
    assert!(sent(&mut net)[1] > 300_000);
}

#[test]
fn a_pinned_stream_keeps_to_its_path_while_that_works() {
    let mut net = Setup::new().connect(3);
    let id = net.open(1, PathStatus::Available);
    let mut traffic = Traffic::new(&mut net, Side::Server, &[3 << 20]);
    net.server().pin_stream(traffic.ids[0], Some(id)).unwrap();
    traffic.pump_for(&mut net, ms(100));
    assert!(sent(&mut net)[0] < 3000 && sent(&mut net)[1] > 500_000);
    net.dark = vec![1];
    traffic.finish(&mut net);
    assert_eq!(
        net.server().pin_stream(traffic.ids[0], Some(9.into())),
        Err(PathError::UnknownPath)
    );
}

#[test]
fn a_migration_overlaps_both_paths_and_sends_nothing_twice() {
    let mut net = Setup::new().connect(4);
    let mut traffic = Traffic::new(&mut net, Side::Server, &[10 << 20]);
    traffic.pump_for(&mut net, ms(50));
    let now = net.now;
    let id = net.client().migrate(now, route(1)).unwrap();
    traffic.finish(&mut net);
    assert!(net.has_seen(Side::Client, &Event::Migrated));
    assert!(net.has_seen(
        Side::Client,
        &Event::PathClosed(PathId::INITIAL, PathClosure::Local)
    ));
    let stats = net.server().stats();
    assert_eq!(
        (
            stats.paths.len(),
            stats.paths[0].id,
            stats.stream_bytes_resent
        ),
        (1, id, 0)
    );
    assert_eq!(net.server().addresses().remote.ip(), route(1).local.ip());
    assert!(
        traffic.longest_stall < ms(20),
        "{:?}",
        traffic.longest_stall
    );
    assert_eq!(
        net.count(Side::Server, |notice| matches!(notice, Notice::Lost(..))),
        0
    );
    assert_eq!(net.client().close_path(now, id), Err(PathError::LastPath));
}

#[test]
fn a_blocked_join_is_reported_and_harms_nothing() {
    let mut net = Setup::new().connect(5);
    net.dark = vec![1];
    let now = net.now;
    let id = net.client().migrate(now, route(1)).unwrap();
    net.until("the report", |net| {
        net.has_seen(Side::Client, &Event::MigrationFailed)
    });
    assert!(net.has_seen(
        Side::Client,
        &Event::PathClosed(id, PathClosure::Unreachable)
    ));
    assert!(matches!(net.notices[0][..], [Notice::JoinFailed(failed, _)] if failed == id));
    transfer(&mut net, Side::Client, &[1000]);
}

#[test]
fn tokens_are_refilled_and_paths_are_limited() {
    let scarce = crate::net::settings(|config| config.join_tokens(1));
    let mut net = Setup::new()
        .transport(|config| config.tcpls(scarce).max_paths(4))
        .connect(6);
    let now = net.now;
    let outcomes = [1, 2, 3, 4].map(|number| {
        net.client()
            .open_path(now, route(number), PathStatus::Available)
    });
    assert_eq!(outcomes[3], Err(PathError::Limit));
    net.until("the joins", |net| net.server().paths().len() == 4);
    assert_eq!(
        net.server().open_path(now, route(5), PathStatus::Available),
        Err(PathError::NotAllowed)
    );

    let mut net = Setup::new()
        .tcpls(|config| config.join_tokens(0))
        .connect(6);
    assert_eq!(
        net.client().open_path(now, route(1), PathStatus::Available),
        Err(PathError::NotNegotiated)
    );
}

#[test]
fn announced_addresses_are_a_last_resort_until_they_are_withdrawn() {
    let [other, local]: [SocketAddr; 2] =
        ["[2001:db8::2]:443", "127.0.0.1:443"].map(|text| text.parse().unwrap());
    let mut setup = Setup::new();
    setup.server.announce_addresses([other, local]);
    let mut net = setup.connect(7);
    assert_eq!(net.client().announced_addresses(), [other]);
    net.wires[0].fault = Some((Side::Client, 0, Fault::Reset));
    net.step();
    net.dark = vec![0];
    transfer(&mut net, Side::Server, &[100_000]);
    assert!(matches!(net.client().addresses(), Addresses { remote, .. } if remote == other));

    net.dark.clear();
    net.server().announce_addresses(&[]).unwrap();
    net.until("the withdrawal", |net| {
        net.server().paths().len() == 1 && net.client().paths().len() == 1
    });
    assert_eq!(net.client().addresses().remote, route(0).remote);
}
