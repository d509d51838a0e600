//! A server's caps on connections, handshakes and memory, and what it counts.

use ebbtide_proto::{
    Addresses, ConnectionError, CryptoBackend, Datagrams, Dir, EndpointConfig, Routed, SharedKeys,
    Side, TransportErrorCode, Version,
};
use ebbtide_sim::{Conditions, Host, Pair, Sim, content};

use crate::support::*;

const MIB: u64 = 1 << 20;

fn sim_with(config: &mut EndpointConfig) -> Sim {
    let mut sim = sim_in(Version::Reverso, Conditions::default());
    sim.server = Host::new(config.clone(), None, sim.now);
    sim
}

/// With each back end, a server with memory for this many unread windows, and what one of them
/// takes. ring keeps the buffers that the data came in.
fn sims_with_room_for(hoards: u64) -> [(Sim, u64); 2] {
    [(CryptoBackend::AwsLc, MIB), (CryptoBackend::Ring, 5 * MIB)].map(|(backend, hoard)| {
        let mut sim = sim_with(EndpointConfig::default().max_buffer_memory(hoards * hoard));
        sim.transport(|config| config.crypto_backend(backend));
        (sim, hoard)
    })
}

#[track_caller]
fn assert_refused(sim: &mut Sim) {
    let handle = sim.start();
    sim.run_for(2 * RTT + ms(5));
    let Some(ConnectionError::ConnectionClosed(close)) = client(sim, handle).close_reason() else {
        panic!("not refused in two round trips");
    };
    assert_eq!(close.code(), TransportErrorCode::CONNECTION_REFUSED);
}

/// Has `side` write to a new stream that nobody reads, for as long as that goes.
fn stuff(sim: &mut Sim, pair: Pair, side: Side, streams: usize) {
    let open = |_| sim.end(pair, side).streams().open(Dir::Uni).unwrap();
    let ids: Vec<_> = (0..streams).map(open).collect();
    sim.run_with(10 * RTT, |sim| {
        let streams = sim.end(pair, side).streams();
        for &id in &ids {
            while (streams.write_chunk(id, &mut content(id, 0, usize::MAX))).is_ok() {}
        }
    });
}

#[test]
fn connections_beyond_the_cap_are_refused_until_one_ends() {
    for mut sim in sims() {
        sim.server_config.max_connections(3);
        let pairs = [(); 3].map(|()| sim.connect());
        assert_refused(&mut sim);
        exchange(&mut sim, pairs[0], 100_000);

        let now = sim.now;
        sim.end(pairs[0], Side::Client).close(now, 0u32.into(), b"");
        sim.run_for(ms(500));
        let stats = sim.server.endpoint.stats();
        assert_eq!((stats.connections, stats.accepted), (2, 3));
        assert_eq!(stats.stream_bytes_sent, 100_000);
        assert_eq!(stats.stream_bytes_received, 100_000);
        sim.connect();
    }
}

#[test]
fn forged_handshakes_switch_retry_on_and_never_fill_the_server() {
    let mut sim = sim_with(&mut EndpointConfig::default());
    sim.server_config.max_handshakes(40);
    // Whoever forges an address hears no answer.
    sim.down.tap(|_| false);
    let forged: Vec<_> = (0..100).map(|_| sim.start()).collect();
    sim.run_for(2 * RTT);
    sim.down.untap();
    for handle in forged {
        sim.client.connections.remove(&handle);
        sim.client.endpoint.remove(handle);
    }
    let stats = sim.server.endpoint.stats();
    assert_eq!((stats.handshakes, stats.refused), (10, 0));
    assert!(stats.retries >= 90);

    let honest = sim.connect();
    assert!(info(&mut sim, honest, Side::Client).retried);
    sim.run_for(ms(11_000));
    let stats = sim.server.endpoint.stats();
    assert_eq!((stats.handshakes, stats.failed_handshakes), (0, 10));
    let later = sim.connect();
    assert!(!info(&mut sim, later, Side::Client).retried);
}

#[test]
fn proven_clients_are_refused_once_the_handshakes_are_used_up() {
    let mut sim = sim_with(&mut EndpointConfig::default());
    sim.server_config.max_handshakes(2).retry_above(0);
    sim.server.admission = ebbtide_sim::Admission::Hold;
    let _waiting = [sim.start(), sim.start()];
    sim.run_for(2 * RTT);
    assert_eq!(sim.server.undecided.len(), 2);
    assert_refused(&mut sim);
}

#[test]
fn peers_that_never_read_cannot_take_all_of_the_memory() {
    let mut sim = sim_with(EndpointConfig::default().max_buffer_memory(8 * MIB));
    for _ in 0..12 {
        let pair = sim.connect();
        stuff(&mut sim, pair, Side::Server, 40);
    }
    let connections = sim.server.connections.values();
    let held: u64 = connections.map(|end| end.stats().send_memory).sum();
    let counted = sim.server.endpoint.stats().buffer_memory;
    assert!((4 * MIB..7 * MIB).contains(&held), "{held}");
    assert!(held.abs_diff(counted) < 12 * 4096, "{held} {counted}");

    let honest = sim.connect();
    download(&mut sim, honest, 2_000_000);
    assert_eq!(sim.server.endpoint.stats().shed, 0);
}

#[test]
fn the_largest_holders_go_when_unread_data_passes_the_cap() {
    for (mut sim, hoard) in sims_with_room_for(4) {
        let modest = sim.connect();
        let greedy = [(); 8].map(|()| sim.connect());
        for pair in greedy {
            stuff(&mut sim, pair, Side::Client, 2);
            assert!(sim.server.endpoint.stats().buffer_memory <= 4 * hoard);
        }
        let reasons = greedy.map(|pair| sim.end(pair, Side::Client).close_reason().cloned());
        let reasons: Vec<_> = reasons.into_iter().flatten().collect();
        assert_eq!(reasons.len() as u64, sim.server.endpoint.stats().shed);
        assert!((4..8).contains(&reasons.len()), "{reasons:?}");
        assert!(reasons[0].to_string().contains("buffer memory is used up"));
        download(&mut sim, modest, 1_000_000);
    }
}

#[test]
fn quiet_hoarders_go_before_an_honest_transfer_meets_the_cap() {
    for (mut sim, hoard) in sims_with_room_for(16) {
        let used = |sim: &Sim| sim.server.endpoint.stats().buffer_memory;
        let honest = sim.connect();
        while used(&sim) <= 14 * hoard {
            let pair = sim.connect();
            stuff(&mut sim, pair, Side::Client, 2);
            assert_eq!(sim.server.endpoint.stats().shed, 0);
        }
        sim.run_for(ms(2100));
        assert!(
            (12 * hoard..=14 * hoard).contains(&used(&sim)),
            "{}",
            used(&sim)
        );
        exchange(&mut sim, honest, 3_000_000);
    }
}

#[test]
fn a_closed_connection_counts_for_as_long_as_it_keeps_its_buffers() {
    let mut sim = sim_with(&mut EndpointConfig::default());
    let pair = sim.connect();
    stuff(&mut sim, pair, Side::Client, 1);
    let now = sim.now;
    sim.end(pair, Side::Client).close(now, 0u32.into(), b"");
    sim.run_for(RTT);
    assert!(sim.end(pair, Side::Server).close_reason().is_some());
    assert!(sim.server.endpoint.stats().buffer_memory >= MIB / 2);
    sim.run_for(ms(1000));
    assert_eq!(sim.server.endpoint.stats().buffer_memory, 0);
}

#[test]
fn an_id_that_a_client_chose_captures_no_short_headers() {
    // As long as those that our clients choose.
    let ids = std::sync::Arc::new(ebbtide_proto::QuicLb::new(0, &[1], 14).unwrap());
    let mut sim = sim_with(EndpointConfig::default().connection_ids(ids));
    let first = capture(&mut sim.up);
    settled(&mut sim);
    let hello = first.borrow()[0].clone();
    let mut short = [&[0x40], &hello.data[6..][..16], &[0; 40]].concat();
    assert_eq!(hello.data[5], 16);
    let (local, remote) = (hello.to, hello.from);
    let mut datagrams = Datagrams::new(Addresses { local, remote }, hello.ecn, &mut short, 57);
    let routed = sim.server.endpoint.route(sim.now, &mut datagrams);
    assert!(matches!(routed, Some(Routed::Reply(_))), "{routed:?}");
}

#[test]
fn tickets_and_tokens_work_wherever_their_keys_are_known() {
    let [old, new, other] = [[1; 32], [2; 32], [3; 32]];
    // What the first server seals with, what the second has, and whether that is enough.
    for (first, second, works) in [
        (old, [old, new], true),
        (old, [new, old], true),
        (new, [old, new], true),
        (old, [new, other], false),
    ] {
        let mut sim = sim_with(&mut EndpointConfig::default());
        let keys = SharedKeys::new(&first);
        sim.server_config.ticket_keys(&keys).retry_above(0);
        let config = EndpointConfig::default().token_keys(&keys).clone();
        sim.server = Host::new(config.clone(), None, sim.now);
        settled(&mut sim);

        keys.replace(&second[0], &second[1..]);
        sim.server = Host::new(config, None, sim.now);
        let pair = sim.connect();
        let info = info(&mut sim, pair, Side::Client);
        assert_eq!((info.resumed, info.retried), (works, !works));
        assert_eq!(sim.server.endpoint.stats().resumed, u64::from(works));
    }
}

#[test]
fn a_server_resets_the_clients_of_a_failed_peer_under_a_former_key() {
    let keys = SharedKeys::new(&[1; 32]);
    let mut config = EndpointConfig::default();
    let mut sim = sim_with(config.reset_keys(&keys));
    let pair = settled(&mut sim);
    keys.replace(&[2; 32], &[[1; 32]]);
    sim.server = Host::new(config.seed(1).clone(), None, sim.now);
    for _ in 0..30 {
        sim.end(pair, Side::Client).ping();
        sim.run_for(RTT);
    }
    let reason = sim.end(pair, Side::Client).close_reason();
    assert_eq!(reason, Some(&ConnectionError::Reset));
}
