//! Timeouts, keep-alive, closing, and stateless reset.

use ebbtide_proto::{
    ConnectionError, CryptoBackend, Dir, EndpointConfig, Event, Side, TransportConfig,
    TransportErrorCode,
};
use ebbtide_sim::{Conditions, Host, Pair, Sim, content};

use crate::support::*;

fn await_end(sim: &mut Sim, pair: Pair, side: Side) -> ConnectionError {
    sim.run_until(|sim| sim.end(pair, side).close_reason().is_some());
    let reason = sim.end(pair, side).close_reason().unwrap().clone();
    assert!(took(sim, side, &Event::Closed(reason.clone())));
    reason
}

#[track_caller]
fn assert_closed_by_application(reason: ConnectionError) {
    let ConnectionError::ApplicationClosed(close) = reason else {
        panic!("{reason}");
    };
    assert_eq!(
        (close.error_code, &close.reason[..]),
        (7u32.into(), &b"done"[..])
    );
}

#[test]
fn the_shorter_idle_timeout_ends_both_sides_in_silence() {
    for mut sim in sims() {
        let mut impatient = TransportConfig::default();
        impatient.max_idle_timeout(Some(ms(3000)));
        sim.server_config.transport_config(impatient.into());
        let pair = settled(&mut sim);
        let (up, down) = (capture(&mut sim.up), capture(&mut sim.down));
        sim.run_for(ms(1900));
        assert!(
            SIDES
                .iter()
                .all(|side| sim.end(pair, *side).close_reason().is_none())
        );
        sim.run_for(ms(1100));
        for side in SIDES {
            let reason = sim.end(pair, side).close_reason();
            assert!(matches!(reason, Some(ConnectionError::TimedOut(t)) if !t.is_handshake()));
        }
        assert!(up.borrow().is_empty() && down.borrow().is_empty());
    }
}

#[test]
fn an_unanswered_handshake_backs_off_and_times_out() {
    for mut sim in sims() {
        let up = capture_if(&mut sim.up, |_| false);
        let (start, handle) = (sim.now, sim.start());
        sim.run_until(|sim| client(sim, handle).close_reason().is_some());
        let reason = client(&mut sim, handle).close_reason();
        assert!(matches!(reason, Some(ConnectionError::TimedOut(t)) if t.is_handshake()));
        assert_eq!(sim.now - start, ms(10_000));
        assert!(
            (6..=14).contains(&up.borrow().len()),
            "{}",
            up.borrow().len()
        );
    }
}

/// Two probes go unanswered on a path this slow. Were their back-off kept, the next would come
/// after four times three seconds, which is beyond the handshake's timeout.
#[test]
fn the_back_off_ends_at_the_first_rtt_sample() {
    for mut sim in sims_on(Conditions {
        delay: ms(500),
        ..Conditions::default()
    }) {
        capture_if(&mut sim.up, |index| index == 0);
        let (start, handle) = (sim.now, sim.start());
        sim.run_for(ms(1100));
        assert_eq!(client(&mut sim, handle).stats().probe_timeouts, 2);
        sim.up.untap();
        sim.establish(handle);
        assert!(sim.now - start < ms(7000));
    }
}

#[test]
fn a_server_forgets_a_client_that_vanishes_in_the_handshake() {
    for mut sim in sims() {
        capture_if(&mut sim.up, |index| index < 2);
        sim.start();
        sim.run_for(ms(10_100));
        let servers: Vec<_> = sim.server.connections.values().collect();
        assert!(matches!(servers[..], [server] if server.is_drained()));
    }
}

#[test]
fn keep_alive_holds_an_idle_connection_open_but_not_a_dead_one() {
    // The second interval is too long, and gives way to half of the idle timeout.
    for interval in [ms(10_000), ms(100_000)] {
        for mut sim in sims() {
            let mut config = TransportConfig::default();
            config.keep_alive_interval(Some(interval));
            sim.client_config.transport_config(config.into());
            let pair = settled(&mut sim);
            let up = capture(&mut sim.up);
            sim.run_for(ms(300_000));
            assert!(
                (19..=30).contains(&up.borrow().len()),
                "{}",
                up.borrow().len()
            );
            exchange(&mut sim, pair, 1000);

            sim.down.conditions.loss = 1.0;
            let start = sim.now;
            let reason = await_end(&mut sim, pair, Side::Client);
            assert!(matches!(reason, ConnectionError::TimedOut(_)));
            assert!(sim.now - start < ms(46_000));
        }
    }
}

#[test]
fn a_close_reaches_the_peer_which_drains_in_silence_and_keeps_its_data() {
    for side in SIDES {
        for mut sim in sims() {
            let pair = settled(&mut sim);
            let streams = sim.end(pair, side).streams();
            let id = streams.open(Dir::Uni).unwrap();
            streams.write(id, b"last words").unwrap();
            streams.finish(id).unwrap();
            sim.run_for(RTT);
            close(&mut sim, pair, side);
            sim.step(sim.now);
            assert_eq!(
                await_end(&mut sim, pair, side),
                ConnectionError::LocallyClosed
            );
            assert_closed_by_application(await_end(&mut sim, pair, !side));

            let sent = sim.end(pair, !side).stats().packets_sent;
            assert!(SIDES.iter().all(|side| !sim.end(pair, *side).is_drained()));
            sim.run_for(ms(500));
            assert!(SIDES.iter().all(|side| sim.end(pair, *side).is_drained()));
            assert_eq!(sim.end(pair, !side).stats().packets_sent, sent);
            assert_eq!(
                drain(sim.end(pair, !side), id),
                (b"last words".to_vec(), None)
            );
        }
    }
}

#[test]
fn a_lost_close_is_repeated_to_a_peer_that_goes_on_sending() {
    for mut sim in sims_on(Conditions::bottleneck(50_000_000, RTT)) {
        let pair = sim.connect();
        pump_for(&mut sim, &mut endless(pair), ms(300));
        let up = capture_if(&mut sim.up, |index| index >= 2);
        close(&mut sim, pair, Side::Client);
        assert_closed_by_application(await_end(&mut sim, pair, Side::Server));
        sim.run_for(RTT);
        assert!(up.borrow().len() < 12, "{}", up.borrow().len());
    }
}

#[test]
fn a_close_still_leaves_after_a_stall_longer_than_the_closing_period() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        close(&mut sim, pair, Side::Client);
        sim.now += ms(1000);
        assert_closed_by_application(await_end(&mut sim, pair, Side::Server));
        assert!(sim.end(pair, Side::Client).is_drained());
    }
}

#[test]
fn a_close_during_the_handshake_hides_the_reason_of_the_application() {
    for mut sim in sims() {
        let handle = sim.start();
        sim.run_for(ms(1));
        let now = sim.now;
        client(&mut sim, handle).close(now, 7u32.into(), b"secret");
        sim.run_for(RTT);
        let server = sim.server.connections.values().next().unwrap();
        let Some(ConnectionError::ConnectionClosed(error)) = server.close_reason() else {
            panic!("{:?}", server.close_reason());
        };
        assert_eq!(
            (error.code(), error.reason()),
            (TransportErrorCode::APPLICATION_ERROR, "")
        );
    }
}

#[test]
fn a_graceful_close_first_delivers_what_was_written() {
    for mut sim in sims() {
        let pair = sim.connect();
        sim.up.conditions.loss = 0.1;
        let deadline = sim.now + ms(20_000);
        let client = sim.end(pair, Side::Client);
        let id = client.streams().open(Dir::Uni).unwrap();
        let data = content(id, 0, 200_000);
        assert_eq!(client.streams().write(id, &data), Ok(data.len()));
        client.streams().finish(id).unwrap();
        client.close_when_delivered(7u32.into(), b"done", deadline);
        sim.run_until(|sim| {
            // The close itself is sent only once unless the peer speaks again.
            if sim.end(pair, Side::Server).stats().stream_bytes_received == 200_000 {
                sim.up.conditions.loss = 0.0;
            }
            sim.end(pair, Side::Client).close_reason().is_some()
        });
        assert_eq!(
            await_end(&mut sim, pair, Side::Client),
            ConnectionError::LocallyClosed
        );
        assert_closed_by_application(await_end(&mut sim, pair, Side::Server));
        assert!(drain(sim.end(pair, Side::Server), id) == (data.to_vec(), None));
    }
}

#[test]
fn a_graceful_close_that_cannot_deliver_says_so_at_its_deadline() {
    for mut sim in sims() {
        sim.transport(|config| config.initial_stream_window(1000));
        let pair = settled(&mut sim);
        let deadline = sim.now + ms(2000);
        let client = sim.end(pair, Side::Client);
        let id = client.streams().open(Dir::Uni).unwrap();
        client.streams().write(id, &[0; 5000]).unwrap();
        client.close_when_delivered(7u32.into(), b"done", deadline);
        let reason = await_end(&mut sim, pair, Side::Client);
        assert!(matches!(reason, ConnectionError::TimedOut(_)), "{reason}");
        assert_eq!(sim.now, deadline);
    }
}

#[test]
fn a_restarted_server_resets_its_old_clients_if_it_kept_its_secret() {
    let host = |sim: &Sim, secret| {
        Host::new(
            EndpointConfig::default()
                .reset_keys(&ebbtide_proto::SharedKeys::new(&[secret; 32]))
                .clone(),
            None,
            sim.now,
        )
    };
    for backend in [CryptoBackend::AwsLc, CryptoBackend::Ring] {
        for (secret, rotate) in [(1, false), (1, true), (2, false)] {
            for mut sim in sims() {
                sim.transport(|config| config.crypto_backend(backend));
                sim.server = host(&sim, 1);
                let pair = settled(&mut sim);
                if rotate {
                    sim.end(pair, Side::Client).rotate_connection_ids();
                    sim.run_for(5 * RTT);
                }
                sim.server = host(&sim, secret);
                let (up, down) = (capture(&mut sim.up), capture(&mut sim.down));
                let start = sim.now;
                sim.end(pair, Side::Client).ping();
                match await_end(&mut sim, pair, Side::Client) {
                    ConnectionError::Reset => assert_eq!((secret, sim.now - start), (1, RTT)),
                    ConnectionError::TimedOut(_) => assert_eq!(secret, 2),
                    other => panic!("{other}"),
                }
                assert!(down.borrow()[0].data.len() < up.borrow()[0].data.len());
            }
        }
    }
}

#[test]
fn a_server_stops_sending_to_a_client_that_has_forgotten_it() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        // A client's first ID has no reset token.
        sim.end(pair, Side::Server).rotate_connection_ids();
        sim.run_for(5 * RTT);
        sim.client.endpoint.remove(pair.client);
        sim.client.connections.clear();
        let streams = sim.end(pair, Side::Server).streams();
        let id = streams.open(Dir::Uni).unwrap();
        streams.write(id, &[0; 10_000]).unwrap();
        assert_eq!(
            await_end(&mut sim, pair, Side::Server),
            ConnectionError::Reset
        );
    }
}
