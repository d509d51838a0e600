//! Session resumption and 0-RTT.

use ebbtide_proto::{ConnectionHandle, Dir, Side, StreamId, Version, WhenFull};
use ebbtide_sim::{Admission, Conditions, Identity, Pair, Sim, content};

use crate::support::*;

/// Several packets, and well within the initial congestion window.
const REQUEST: usize = 5000;

/// A simulation whose client holds tickets that allow 0-RTT.
fn with_tickets(mut sim: Sim) -> Sim {
    sim.client_config.early_data(true);
    sim.server_config.early_data(true);
    settled(&mut sim);
    sim.server.connections.clear();
    sim
}

fn send_early(sim: &mut Sim) -> (ConnectionHandle, StreamId) {
    let handle = sim.start();
    assert!(client(sim, handle).has_early_keys());
    let streams = client(sim, handle).streams();
    let id = streams.open(Dir::Bi).unwrap();
    assert_eq!(streams.write(id, &content(id, 0, REQUEST)), Ok(REQUEST));
    streams.finish(id).unwrap();
    (handle, id)
}

/// Checks that the newest server connection has the whole request. Returns whether it came early.
#[track_caller]
fn take_request(sim: &mut Sim, id: StreamId) -> bool {
    let server = sim.server.connections.values_mut().last().unwrap();
    assert_eq!(server.streams().accept(Dir::Bi), Some(id));
    assert!(drain(server, id) == (content(id, 0, REQUEST).to_vec(), None));
    assert_eq!(server.streams().accept(Dir::Bi), None);
    server.streams().is_0rtt(id)
}

fn accepted(sim: &mut Sim, pair: Pair) -> [bool; 2] {
    SIDES.map(|side| info(sim, pair, side).early_data_accepted)
}

#[test]
fn a_second_connection_resumes_unless_that_is_turned_off() {
    for mut sim in sims() {
        for (allowed, resumed) in [(true, false), (true, true), (true, true), (false, false)] {
            sim.client_config.resumption(allowed);
            let pair = settled(&mut sim);
            assert_eq!(
                SIDES.map(|side| info(&mut sim, pair, side).resumed),
                [resumed; 2]
            );
            assert!(sim.end(pair, Side::Client).peer_identity().is_some());
            exchange(&mut sim, pair, 10_000);
        }
    }
}

#[test]
fn early_data_is_off_until_both_ends_ask_for_it() {
    for asking in SIDES {
        for mut sim in sims() {
            if asking == Side::Client {
                sim.client_config.early_data(true);
            } else {
                sim.server_config.early_data(true);
            }
            settled(&mut sim);
            let handle = sim.start();
            assert!(!client(&mut sim, handle).has_early_keys());
            assert_eq!(client(&mut sim, handle).streams().open(Dir::Bi), None);
            let pair = sim.establish(handle);
            assert!(info(&mut sim, pair, Side::Server).resumed);
            assert_eq!(accepted(&mut sim, pair), [false; 2]);
        }
    }
}

#[test]
fn early_data_is_answered_in_one_round_trip_and_the_server_can_tell_that_it_was_early() {
    for mut sim in sims().map(with_tickets) {
        let (handle, id) = send_early(&mut sim);
        sim.run_for(RTT / 2);
        assert!(take_request(&mut sim, id));
        let server = sim.server.connections.values_mut().last().unwrap();
        assert!(server.is_handshaking());
        server.streams().write(id, b"answer").unwrap();
        server.streams().finish(id).unwrap();
        sim.run_for(RTT / 2);
        assert_eq!(
            drain(client(&mut sim, handle), id),
            (b"answer".to_vec(), None)
        );

        let pair = sim.establish(handle);
        assert_eq!(accepted(&mut sim, pair), [true; 2]);
        let later = client(&mut sim, handle).streams().open(Dir::Bi).unwrap();
        client(&mut sim, handle).streams().announce(later);
        sim.run_for(RTT);
        let streams = sim.end(pair, Side::Server).streams();
        assert_eq!(streams.accept(Dir::Bi), Some(later));
        assert!(streams.is_0rtt(id) && !streams.is_0rtt(later));
    }
}

#[test]
fn rejected_early_data_is_sent_again_after_the_handshake() {
    let changes: [fn(&mut Sim); 3] = [
        |sim| sim.server_config = Identity::shared().server().early_data(true).clone(),
        |sim| _ = sim.server_config.early_data(false),
        // A window that is smaller than what the client has already sent.
        |sim| sim.transport(|config| config.initial_connection_window(REQUEST as u64 / 2)),
    ];
    for change in changes {
        for mut sim in sims().map(with_tickets) {
            change(&mut sim);
            let (handle, id) = send_early(&mut sim);
            let pair = sim.establish(handle);
            assert_eq!(accepted(&mut sim, pair), [false; 2]);
            sim.run_for(10 * RTT);
            assert!(!take_request(&mut sim, id));
            exchange(&mut sim, pair, 20_000);
        }
    }
}

#[test]
fn a_replayed_first_flight_delivers_nothing() {
    for mut sim in sims().map(with_tickets) {
        let (handle, id) = send_early(&mut sim);
        let flight = intercept(&mut sim);
        let replay = |sim: &mut Sim| {
            for datagram in &flight {
                sim.up.inject(sim.now, datagram.clone());
            }
            sim.run_for(RTT / 2);
        };
        replay(&mut sim);
        assert!(take_request(&mut sim, id));
        let pair = sim.establish(handle);
        close(&mut sim, pair, Side::Client);
        sim.run_until(|sim| sim.end(pair, Side::Server).is_drained());

        replay(&mut sim);
        let (&newest, server) = sim.server.connections.iter_mut().last().unwrap();
        assert_ne!(newest, pair.server);
        assert!(!server.handshake_info().unwrap().early_data_accepted);
        assert_eq!(server.streams().accept(Dir::Bi), None);
    }
}

#[test]
fn early_data_is_sent_again_after_a_retry() {
    for mut sim in sims().map(with_tickets) {
        // At another address the client's token proves nothing.
        Nat::install(&mut sim).set(ELSEWHERE);
        sim.server.admission = Admission::Validate;
        let (handle, id) = send_early(&mut sim);
        sim.run_for(RTT * 3 / 2);
        assert!(take_request(&mut sim, id));
        let pair = sim.establish(handle);
        assert!(info(&mut sim, pair, Side::Client).retried);
        assert_eq!(accepted(&mut sim, pair), [true; 2]);
    }
}

#[test]
fn early_data_that_overtakes_the_start_of_the_hello_is_kept() {
    for mut sim in sims().map(with_tickets) {
        let (handle, id) = send_early(&mut sim);
        let mut flight = intercept(&mut sim);
        assert!(flight.len() > 4);
        flight.rotate_left(1);
        for (delay, datagram) in (0..).zip(flight) {
            sim.up.inject(sim.now + ms(delay), datagram);
        }
        // Too soon for anything to have been sent again.
        sim.run_for(RTT / 2);
        assert!(take_request(&mut sim, id));
        sim.establish(handle);
    }
}

#[test]
fn lost_early_data_is_recovered() {
    for lost in 0..6 {
        for mut sim in sims().map(with_tickets) {
            capture_if(&mut sim.up, move |index| index != lost);
            let (handle, id) = send_early(&mut sim);
            let pair = sim.establish(handle);
            sim.run_for(10 * RTT);
            take_request(&mut sim, id);
            assert_eq!(accepted(&mut sim, pair), [true; 2]);
        }
    }
}

#[test]
fn resumption_opens_in_the_version_that_was_negotiated() {
    for version in VERSIONS {
        let mut sim = sim_in(version, Conditions::default());
        sim.client_config.versions(&[version, Version::V1]);
        let mut sim = with_tickets(sim);
        let (handle, id) = send_early(&mut sim);
        assert_eq!(client(&mut sim, handle).version(), version);
        sim.run_for(RTT / 2);
        assert!(take_request(&mut sim, id));
    }
}

#[test]
fn a_ticket_and_a_token_are_not_used_in_another_version() {
    for (first, second) in [(0, 1), (1, 2), (2, 0)] {
        let mut sim = with_tickets(sim_in(VERSIONS[first], Conditions::default()));
        sim.client_config.versions(&[VERSIONS[second]]);
        sim.server.admission = Admission::Validate;
        let pair = sim.connect();
        let info = info(&mut sim, pair, Side::Server);
        assert!(!info.resumed && info.retried);
    }
}

#[test]
fn a_client_reconnects_to_a_server_that_has_dropped_the_version_of_its_ticket() {
    let mut sim = with_tickets(Sim::new(1, Conditions::default()));
    sim.server_config.versions(&[Version::V1]);
    let pair = sim.connect();
    assert_eq!(sim.end(pair, Side::Client).version(), Version::V1);
    exchange(&mut sim, pair, 10_000);
}

/// RFC 9221 §3
#[test]
fn not_even_an_empty_datagram_goes_to_a_server_that_no_longer_takes_any() {
    for mut sim in sims().map(with_tickets) {
        sim.transport(|config| config.datagram_receive_buffer(0));
        let handle = sim.start();
        // More than the initial window, so that the last is still queued after the handshake.
        for len in [1000; 30].into_iter().chain([0]) {
            let data = vec![0; len].into();
            let queued = client(&mut sim, handle).send_datagram(data, WhenFull::Block, None);
            assert_eq!(queued, Ok(()));
        }
        let pair = sim.establish(handle);
        exchange(&mut sim, pair, 10_000);
        assert_eq!(sim.end(pair, Side::Server).close_reason(), None);
    }
}
