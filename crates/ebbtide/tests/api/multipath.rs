//! Connections with several paths.

use std::net::{SocketAddr, UdpSocket};
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use ebbtide::scheduler::Policy;
use ebbtide::{
    Connection, ConnectionError, PathClosure, PathError, PathEvent, PathEvents, PathHealth, PathId,
    PathOptions, PathStats, PathStatus,
};
use tokio::task::coop::unconstrained;

use crate::faulty::{Fate, Faulty};
use crate::support::*;

const FIRST: PathId = PathId::INITIAL;

/// On loopback the default scheduler needs no second path, and the first one's head start in MTU
/// discovery would outweigh the turns.
fn setup() -> Setup {
    Setup::new().transport(|config| {
        config
            .scheduler(Policy::RoundRobin)
            .max_udp_payload(1452)
            .initial_rtt(Duration::from_millis(20))
    })
}

fn own_socket() -> PathOptions {
    PathOptions::new().local(V4.parse().unwrap())
}

fn path(connection: &Connection, id: PathId) -> PathStats {
    let found = connection.paths().into_iter().find(|path| path.id == id);
    found.unwrap_or_else(|| panic!("no path {id}"))
}

/// Opens a path, and waits until the server can use it too.
async fn open(pair: &Pair, options: &PathOptions) -> PathId {
    let id = pair.client.open_path(options).await.unwrap();
    until(|| is_working(&pair.server, id)).await;
    id
}

fn is_working(connection: &Connection, id: PathId) -> bool {
    let fits = |path: &PathStats| path.id == id && path.health == PathHealth::Working;
    connection.paths().iter().any(fits)
}

async fn await_event(events: &mut PathEvents, wanted: PathEvent) {
    while events.next().await.expect("the connection ended") != wanted {}
}

/// A pair with two paths, whose server sends through the socket that is returned.
async fn two_paths(setup: &Setup) -> (Pair, PathId, Faulty) {
    let socket = Faulty::new();
    let pair = Pair::between(&setup.client_at(V4), &setup.endpoint_on(&socket)).await;
    let second = open(&pair, &own_socket()).await;
    (pair, second, socket)
}

/// Exchanges data until each end has sent a fair amount more on a path. Its share of any one
/// exchange depends on how the windows happen to grow.
async fn assert_carries_data(pair: &Pair, id: PathId) {
    let sent = || [&pair.client, &pair.server].map(|end| path(end, id).bytes_sent);
    let [ours, theirs] = sent().map(|bytes| bytes + 100 * KIB as u64);
    for _ in 0..20 {
        pair.exchange(MIB).await;
        if sent()[0] > ours && sent()[1] > theirs {
            return;
        }
    }
    panic!("path {id} stayed idle: {:?}", pair.client.paths());
}

fn lose_all_to(socket: &Faulty, address: SocketAddr) {
    socket.set_rule(move |outgoing| match outgoing.destination == address {
        true => Fate::Lost,
        false => Fate::Sent,
    });
}

#[test]
fn both_directions_use_both_paths() {
    run(async {
        for version in VERSIONS {
            let (pair, second, _) = two_paths(&setup().version(version)).await;
            assert!(pair.client.is_multipath() && pair.server.is_multipath());
            for id in [FIRST, second] {
                let (ours, theirs) = (path(&pair.client, id), path(&pair.server, id));
                assert_eq!((ours.local, ours.remote), (theirs.remote, theirs.local));
                assert_carries_data(&pair, id).await;
            }
        }
    });
}

#[test]
fn closing_a_path_under_load_loses_nothing_and_frees_its_socket() {
    run(async {
        let (pair, second, _) = two_paths(&setup()).await;
        let (mut ours, mut theirs) = (pair.client.path_events(), pair.server.path_events());
        let address = path(&pair.client, second).local;
        tokio::join!(pair.exchange(4 * MIB), async {
            until(|| pair.client.stats().stream_bytes_received > 256 * KIB as u64).await;
            pair.client.close_path(second).unwrap();
        });
        await_event(&mut ours, PathEvent::Closed(second, PathClosure::Local)).await;
        while !matches!(theirs.next().await.unwrap(), PathEvent::Closed(id, _) if id == second) {}
        until(|| UdpSocket::bind(address).is_ok()).await;

        let again = pair.client.close_path(second);
        assert!(matches!(again, Err(PathError::UnknownPath)), "{again:?}");
        let last = pair.client.close_path(FIRST);
        assert!(matches!(last, Err(PathError::LastPath)), "{last:?}");
        pair.client.close(code(0), b"");
        while ours.next().await.is_some() {}
        assert_eq!(pair.client.path_events().next().await, None);
    });
}

#[test]
fn a_path_that_breaks_one_way_is_left_and_later_used_again() {
    run(async {
        let (pair, _, socket) = two_paths(&setup()).await;
        lose_all_to(&socket, path(&pair.client, FIRST).local);
        pair.exchange(MIB).await;
        until(|| !is_working(&pair.server, FIRST)).await;

        socket.set_rule(|_| Fate::Sent);
        until(|| is_working(&pair.server, FIRST)).await;
        assert_carries_data(&pair, FIRST).await;
    });
}

#[test]
fn one_socket_that_is_full_or_refuses_does_not_stop_the_other() {
    run(async {
        let fates = [
            || Fate::Full,
            || Fate::Failed(std::io::ErrorKind::NetworkUnreachable.into()),
        ];
        for fate in fates {
            let (pair, socket) = setup().faulty_pair().await;
            open(&pair, &own_socket()).await;
            socket.set_rule(move |_| fate());
            pair.exchange(MIB).await;
            until(|| !is_working(&pair.client, FIRST)).await;
        }
    });
}

#[test]
fn losing_every_path_ends_the_connection() {
    run(async {
        let setup = Setup::new().transport(|c| c.max_idle_timeout(Some(Duration::from_secs(2))));
        let (pair, _, socket) = two_paths(&setup).await;
        socket.set_rule(|_| Fate::Lost);
        let error = pair.client.closed().await;
        assert!(matches!(error, ConnectionError::TimedOut(_)), "{error}");
        let late = pair.client.open_path(&own_socket()).await;
        assert!(
            matches!(late, Err(PathError::ConnectionLost(_))),
            "{late:?}"
        );
    });
}

#[test]
fn a_backup_rests_unless_a_stream_is_pinned_to_it() {
    run(async {
        let pair = setup().pair().await;
        let backup = open(&pair, &own_socket().backup()).await;
        until(|| path(&pair.server, backup).status == PathStatus::Backup).await;
        let size = 4 * MIB as u64;
        pair.exchange(size as usize).await;
        let rested = path(&pair.client, backup);
        assert!(rested.bytes_sent.max(rested.bytes_received) < size / 4);

        let (send, recv) = pair.stream().await;
        send.pin_to_path(Some(backup)).unwrap();
        let data = payload(size as usize);
        tokio::join!(send_all(send, data.clone()), expect_all(recv, data));
        assert!(path(&pair.client, backup).bytes_sent > rested.bytes_sent + size * 3 / 4);

        let status = PathStatus::Available;
        pair.client.set_path_status(backup, status).unwrap();
        until(|| path(&pair.server, backup).status == status).await;
    });
}

#[test]
fn a_client_hears_of_further_addresses_and_reaches_them() {
    run(async {
        let setup = setup();
        let server = setup.server_at(V4);
        let further = server.add_socket(bind(V6)).unwrap();
        let pair = Pair::between(&setup.client_at(V4), &server).await;
        let mut events = pair.client.path_events();
        pair.server.announce_addresses(&[further]).unwrap();
        await_event(&mut events, PathEvent::AddressesAnnounced).await;
        assert_eq!(pair.client.announced_addresses(), [further]);

        // Of the server's addresses, only the announced one is in this family.
        let id = open(&pair, &PathOptions::new().local(V6.parse().unwrap())).await;
        await_event(&mut events, PathEvent::Opened(id)).await;
        assert_eq!(path(&pair.client, id).remote, further);
        pair.exchange(MIB).await;
    });
}

#[test]
fn a_path_that_cannot_open_says_why_and_harms_nothing() {
    run(async {
        let pair = setup().pair().await;
        let silent = bind(V4);
        let nowhere = own_socket().remote(silent.local_addr().unwrap());
        let outcome = pair.client.open_path(&nowhere).await;
        assert!(
            matches!(outcome, Err(PathError::Unreachable)),
            "{outcome:?}"
        );
        for name in ["ebbtide-none", "", "lo\0", "a-name-that-is-far-too-long"] {
            let outcome = pair
                .client
                .open_path(&PathOptions::new().interface(name))
                .await;
            assert!(matches!(outcome, Err(PathError::Socket(_))), "{outcome:?}");
        }
        let outcome = pair.server.open_path(&own_socket()).await;
        assert!(matches!(outcome, Err(PathError::NotAllowed)), "{outcome:?}");
        assert_eq!(pair.client.paths().len(), 1);
        pair.exchange(KIB).await;

        let single = Setup::new().transport(|c| c.max_paths(1)).pair().await;
        let outcome = single.client.open_path(&own_socket()).await;
        assert!(
            matches!(outcome, Err(PathError::NotNegotiated)),
            "{outcome:?}"
        );
        let outcome = single.client.keep_path(own_socket(), None).await;
        assert!(matches!(outcome, PathError::NotNegotiated), "{outcome:?}");
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_connection_can_begin_on_an_interface() {
    run(async {
        let setup = setup();
        let (client, server) = (setup.client_at(DUAL), setup.server_at(V4));
        let (options, address) = (
            PathOptions::new().interface("lo"),
            server.local_addr().unwrap(),
        );
        let connecting = client.connect_from(setup.client.clone(), &options, address, "localhost");
        let accepting = async { server.accept().await.unwrap().await };
        let (ours, theirs) = tokio::try_join!(connecting.unwrap(), accepting).unwrap();
        let local = path(&ours, FIRST).local;
        assert_eq!(theirs.remote_address(), local);
        assert_ne!(local.port(), client.local_addr().unwrap().port());
        ours.close(code(0), b"");
        until(|| UdpSocket::bind(local).is_ok()).await;
    });
}

#[test]
fn a_kept_path_passes_over_a_dead_address_and_returns_when_closed() {
    run(async {
        let pair = setup().pair().await;
        let silent = bind(V4);
        let options = own_socket().prefer_remote(silent.local_addr().unwrap());
        let mut events = pair.server.path_events();
        let keeper = tokio::spawn(pair.client.keep_path(options, None));
        let mut next_opened = async || loop {
            match events.next().await.unwrap() {
                PathEvent::Opened(id) if id != FIRST => break id,
                _ => {}
            }
        };
        let id = next_opened().await;
        pair.server.close_path(id).unwrap();
        assert_ne!(next_opened().await, id);
        pair.exchange(MIB).await;

        // The keeper is no reason for the connection to stay.
        drop(pair.client);
        assert!(matches!(
            keeper.await.unwrap(),
            PathError::ConnectionLost(_)
        ));
    });
}

#[test]
fn a_move_under_load_overlaps_the_old_path_and_spares_the_others() {
    run(async {
        let (pair, second, _) = two_paths(&setup()).await;
        let mut events = pair.client.path_events();
        let (mut send, mut recv) = pair.stream().await;
        let data = payload(64 * KIB);
        tokio::spawn(async move { while send.write_chunk(data.clone()).await.is_ok() {} });
        tokio::spawn(async move { while recv.read_chunk(MIB).await.is_ok() {} });
        until(|| path(&pair.client, FIRST).bytes_sent > MIB as u64).await;

        let socket = bind(V4);
        let address = socket.local_addr().unwrap();
        pair.client.migrate(socket).await.unwrap();
        await_event(&mut events, PathEvent::Closed(FIRST, PathClosure::Local)).await;
        let [other, new] = &pair.client.paths()[..] else {
            panic!("{:?}", pair.client.paths());
        };
        assert_eq!((other.id, new.local), (second, address));
        assert!(new.bytes_sent > 0);
        until(|| path(&pair.client, second).bytes_received > other.bytes_received).await;
    });
}

#[test]
fn a_move_from_a_network_that_has_just_died_keeps_its_socket() {
    run(async {
        let (pair, old) = setup().faulty_pair().await;
        let (send, recv) = pair.stream().await;
        let data = payload(4 * MIB);
        tokio::join!(
            send_all(send, data.clone()),
            expect_all(recv, data),
            async {
                until(|| path(&pair.client, FIRST).bytes_sent > MIB as u64).await;
                old.set_rule(|_| Fate::Lost);
                pair.client.migrate(bind(V4)).await.unwrap();
            }
        );
        // Longer than the socket of a closed path lingers.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        pair.exchange(KIB).await;
    });
}

#[test]
fn a_kept_path_opens_after_the_only_other_has_died() {
    run(async {
        let (pair, first) = setup().faulty_pair().await;
        // Until this is dropped the address is taken, as good as an interface that is down.
        let obstacle = bind(V4);
        let options = PathOptions::new().local(obstacle.local_addr().unwrap());
        tokio::spawn(pair.client.keep_path(options, None));
        pair.exchange(MIB).await;
        first.set_rule(|_| Fate::Lost);
        drop(obstacle);
        pair.exchange(KIB).await;
    });
}

#[test]
fn a_listener_that_falls_behind_is_told() {
    run(async {
        let (pair, second, _) = two_paths(&setup()).await;
        let (mut idle, mut alert) = (pair.server.path_events(), pair.server.path_events());
        for status in [PathStatus::Backup, PathStatus::Available].repeat(40) {
            pair.client.set_path_status(second, status).unwrap();
            await_event(&mut alert, PathEvent::Changed(second)).await;
        }
        assert_eq!(idle.next().await, Some(PathEvent::Missed));
    });
}

/// The socket's rule stands in for another thread. Nothing answers the bare ACK that is being sent,
/// so nothing would give the connection another turn.
#[test]
fn a_path_that_is_asked_for_during_the_drivers_turn_opens() {
    run(async {
        let (pair, socket) = Setup::new().faulty_pair().await;
        tokio::time::sleep(Duration::from_millis(300)).await;
        let mut client = Some(pair.client.clone());
        socket.set_rule(move |_| {
            if let Some(client) = client.take() {
                let options = own_socket();
                let opening = pin!(unconstrained(client.open_path(&options)));
                assert!(
                    opening
                        .poll(&mut Context::from_waker(Waker::noop()))
                        .is_pending()
                );
            }
            Fate::Sent
        });
        let mut events = pair.client.path_events();
        pair.server.send_datagram(payload(1)).unwrap();
        assert_eq!(events.next().await, Some(PathEvent::Opened(1.into())));
    });
}
