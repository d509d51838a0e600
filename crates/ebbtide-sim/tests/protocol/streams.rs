//! Reset and stop, stream limits, priorities, and flow control.

use ebbtide_proto::{Dir, EndpointConfig, Event, ReadError, Side, StreamId, VarInt, WriteError};
use ebbtide_sim::{Conditions, Host, Pair, Sim, Transfer, content};

use crate::support::*;

fn code() -> VarInt {
    42u32.into()
}

/// Writes until the stream blocks, and returns how much that was.
fn fill(sim: &mut Sim, pair: Pair, side: Side, id: StreamId) -> u64 {
    let streams = sim.end(pair, side).streams();
    let mut written = 0;
    loop {
        match streams.write_chunk(id, &mut content(id, 0, usize::MAX)) {
            Ok(len) => written += len as u64,
            Err(WriteError::Blocked) => return written,
            Err(error) => panic!("{error}"),
        }
    }
}

fn open(sim: &mut Sim, pair: Pair, dir: Dir) -> StreamId {
    sim.end(pair, Side::Client).streams().open(dir).unwrap()
}

#[test]
fn a_reset_wakes_the_reader_with_its_code_even_if_it_is_lost_once() {
    for mut sim in sims() {
        sim.server.record_all_events = true;
        let pair = settled(&mut sim);
        let id = open(&mut sim, pair, Dir::Uni);
        sim.end(pair, Side::Client)
            .streams()
            .write(id, b"half")
            .unwrap();
        sim.run_for(3 * RTT);
        let read = drain(sim.end(pair, Side::Server), id);
        assert_eq!(read, (b"half".to_vec(), Some(ReadError::Blocked)));
        sim.server.events.clear();

        sim.end(pair, Side::Client)
            .streams()
            .reset(id, code())
            .unwrap();
        assert_eq!(intercept(&mut sim).len(), 1);
        sim.run_until(|sim| took(sim, Side::Server, &Event::Readable(id)));
        assert_eq!(
            drain(sim.end(pair, Side::Server), id).1,
            Some(ReadError::Reset(code()))
        );
        let written = sim.end(pair, Side::Client).streams().write(id, b"more");
        assert_eq!(written, Err(WriteError::ClosedStream));
    }
}

#[test]
fn a_stop_wakes_a_blocked_writer_and_leaves_the_response_readable() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let id = open(&mut sim, pair, Dir::Bi);
        while fill(&mut sim, pair, Side::Client, id) > 0 {
            sim.run_for(ms(500));
        }
        let streams = sim.end(pair, Side::Server).streams();
        streams.write(id, b"too large").unwrap();
        streams.finish(id).unwrap();
        streams.stop(id, code()).unwrap();
        sim.run_for(RTT);

        assert!(took(&mut sim, Side::Client, &Event::Stopped(id, code())));
        let client = sim.end(pair, Side::Client);
        assert_eq!(
            client.streams().write(id, b"x"),
            Err(WriteError::Stopped(code()))
        );
        assert_eq!(drain(client, id), (b"too large".to_vec(), None));
        sim.run_for(5 * RTT);
        for side in SIDES {
            let stats = sim.end(pair, side).stats();
            assert_eq!((stats.send_memory, stats.receive_memory), (0, 0));
        }
    }
}

#[test]
fn the_stream_limit_holds_until_a_stream_has_closed() {
    for dir in [Dir::Bi, Dir::Uni] {
        for mut sim in sims() {
            sim.transport(|config| {
                config
                    .max_concurrent_bidi_streams(3)
                    .max_concurrent_uni_streams(3)
            });
            let pair = settled(&mut sim);
            let [first, ..] = [(); 3].map(|()| open(&mut sim, pair, dir));
            sim.end(pair, Side::Client).streams().finish(first).unwrap();
            sim.run_for(5 * RTT);
            assert_eq!(sim.end(pair, Side::Client).streams().open(dir), None);

            let server = sim.end(pair, Side::Server);
            assert_eq!(server.streams().accept(dir), Some(first));
            assert_eq!(drain(server, first), (Vec::new(), None));
            if dir == Dir::Bi {
                server.streams().finish(first).unwrap();
            }
            sim.run_until(|sim| took(sim, Side::Client, &Event::StreamAvailable(dir)));
            let streams = sim.end(pair, Side::Client).streams();
            assert!(streams.open(dir).is_some() && streams.open(dir).is_none());
        }
    }
}

/// Writes 50 kB to a stream for each `(priority, incremental)`, and returns how much of each had
/// arrived when the first was whole.
fn progress_when_one_finishes<const N: usize>(
    mut sim: Sim,
    streams: [(i32, bool); N],
) -> [usize; N] {
    let pair = settled(&mut sim);
    let ids = streams.map(|(priority, incremental)| {
        let id = open(&mut sim, pair, Dir::Uni);
        let streams = sim.end(pair, Side::Client).streams();
        assert_eq!(streams.write(id, &[0; 50_000]), Ok(50_000));
        streams.set_priority(id, priority);
        streams.set_incremental(id, incremental);
        id
    });
    let mut read = [0; N];
    sim.run_until(|sim| {
        for (id, read) in ids.iter().zip(&mut read) {
            *read += drain(sim.end(pair, Side::Server), *id).0.len();
        }
        read.contains(&50_000)
    });
    read
}

#[test]
fn priority_and_then_the_incremental_flag_decide_the_order_of_sending() {
    const PACKET: usize = 1472;
    for version in VERSIONS {
        let sim = || sim_in(version, Conditions::bottleneck(10_000_000, ms(200)));
        let read = progress_when_one_finishes(sim(), [(-1, true), (0, true), (5, true)]);
        assert!(read[0] == 0 && read[1] < PACKET, "{read:?}");
        let read = progress_when_one_finishes(sim(), [(0, false); 3]);
        assert!(read[1] < PACKET && read[2] == 0, "{read:?}");
        let read = progress_when_one_finishes(sim(), [(0, true); 3]);
        assert!(read.iter().all(|read| *read > 25_000), "{read:?}");
    }
}

#[test]
fn thousands_of_aborted_streams_return_their_credit_exactly_once() {
    const WINDOW: u64 = 40_000;
    let conditions = Conditions {
        loss: 0.02,
        reorder: 0.05,
        duplicate: 0.05,
        ..Conditions::default()
    };
    for mut sim in sims_on(conditions) {
        sim.transport(|config| {
            config
                .initial_connection_window(WINDOW)
                .max_receive_window(WINDOW)
        });
        let pair = sim.connect();
        let mut rng = fastrand::Rng::with_seed(sim.seed());
        for _ in 0..150 {
            abort_some_streams(&mut sim, pair, &mut rng);
        }

        // What is left is one window, less what has been freed and not yet announced.
        let before = sim.end(pair, Side::Client).stats().stream_bytes_sent;
        assert!(before > 50 * WINDOW);
        let id = open(&mut sim, pair, Dir::Uni);
        fill(&mut sim, pair, Side::Client, id);
        sim.run_for(ms(5000));
        let credit = sim.end(pair, Side::Client).stats().stream_bytes_sent - before;
        assert!((WINDOW * 3 / 4..=WINDOW).contains(&credit), "{credit}");
    }
}

/// Twenty streams that are reset, stopped or both, part read and at random moments.
fn abort_some_streams(sim: &mut Sim, pair: Pair, rng: &mut fastrand::Rng) {
    let mut ids = Vec::new();
    sim.run_until(|sim| {
        let streams = sim.end(pair, Side::Client).streams();
        ids.extend(std::iter::from_fn(|| streams.open(Dir::Uni)).take(20 - ids.len()));
        ids.len() == 20
    });
    for &id in &ids {
        let streams = sim.end(pair, Side::Client).streams();
        streams
            .write(id, &content(id, 0, rng.usize(1..3000)))
            .unwrap();
    }
    sim.run_for(ms(rng.u64(1..300)));
    for &id in &ids {
        // Either may find that the stream has yet to arrive, or has been stopped.
        let server = sim.end(pair, Side::Server).streams();
        _ = server.read_chunk(id, rng.usize(1..2000));
        if rng.bool() {
            _ = server.stop(id, code());
        }
        sim.run_for(ms(rng.u64(..3)));
        let client = sim.end(pair, Side::Client).streams();
        _ = if rng.bool() {
            client.reset(id, code())
        } else {
            client.finish(id)
        };
    }
    let mut arrived = Vec::new();
    sim.run_until(|sim| {
        let server = sim.end(pair, Side::Server);
        arrived.extend(std::iter::from_fn(|| server.streams().accept(Dir::Uni)));
        ids.retain(|id| !arrived.contains(id) || drain(server, *id).1 == Some(ReadError::Blocked));
        ids.is_empty()
    });
}

#[test]
fn a_writer_that_waits_to_be_woken_fills_the_link_in_either_direction() {
    for side in SIDES {
        for mut sim in sims_on(Conditions::bottleneck(40_000_000, ms(100))) {
            // Two round trips of data: a writer that woke only when it was empty would idle.
            sim.transport(|config| config.send_buffer(1_000_000));
            (sim.client.record_all_events, sim.server.record_all_events) = (true, true);
            let pair = settled(&mut sim);
            let id = sim.end(pair, side).streams().open(Dir::Uni).unwrap();
            fill(&mut sim, pair, side, id);
            let [_, read] = [ms(1500), ms(1000)].map(|time| {
                let mut read = 0;
                sim.run_with(time, |sim| {
                    if took(sim, side, &Event::Writable(id)) {
                        assert!(fill(sim, pair, side, id) > 0);
                    }
                    took(sim, !side, &Event::Readable(id));
                    read += drain(sim.end(pair, !side), id).0.len();
                });
                read
            });
            assert!(read > 4_200_000, "{read}");
        }
    }
}

fn long_path() -> Conditions {
    Conditions {
        delay: ms(50),
        ..Conditions::default()
    }
}

#[test]
fn windows_grow_by_themselves_as_far_as_the_limit_of_the_connection() {
    const LIMIT: u64 = 6 << 20;
    for mut sim in sims_on(long_path()) {
        sim.transport(|config| config.max_receive_window(LIMIT));
        let pair = sim.connect();
        let mut transfer = endless(pair);
        pump_for(&mut sim, &mut transfer, ms(1200));
        let per_round_trip = pump_for(&mut sim, &mut transfer, ms(200)) / 2;
        assert!(
            (LIMIT / 3..LIMIT).contains(&per_round_trip),
            "{per_round_trip}"
        );
        assert_eq!(sim.end(pair, Side::Client).stats().receive_window, LIMIT);
    }
}

#[test]
fn connections_share_the_budget_of_their_endpoint_and_give_it_back() {
    const INITIAL: u64 = 100_000;
    const BUDGET: u64 = 300_000;
    for mut sim in sims_on(long_path()) {
        let config = EndpointConfig::default().receive_budget(BUDGET).clone();
        sim.client = Host::new(config, None, sim.now);
        sim.transport(|config| config.initial_connection_window(INITIAL));
        let growth = |sim: &mut Sim, pair| {
            download(sim, pair, 2_000_000);
            sim.end(pair, Side::Client).stats().receive_window - INITIAL
        };
        let (first, second) = (sim.connect(), sim.connect());
        assert_eq!(
            (growth(&mut sim, first), growth(&mut sim, second)),
            (BUDGET, 0)
        );
        close(&mut sim, first, Side::Client);
        sim.run_for(ms(2000));
        sim.client.connections.remove(&first.client);
        assert_eq!(growth(&mut sim, second), BUDGET);
    }
}

#[test]
fn an_unread_stream_holds_its_sender_back_and_no_other() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        for _ in 0..4 {
            let id = open(&mut sim, pair, Dir::Bi);
            fill(&mut sim, pair, Side::Client, id);
            sim.run_with(ms(500), |sim| _ = fill(sim, pair, Side::Client, id));
        }
        assert_eq!(
            sim.end(pair, Side::Server).stats().stream_bytes_received,
            4 * (512 << 10)
        );
        Transfer::new(pair, Side::Client, &[2_000_000]).run(&mut sim);
    }
}

#[test]
fn a_stream_flows_through_what_unread_ones_leave_of_a_window_that_cannot_grow() {
    for mut sim in sims() {
        sim.transport(|config| config.max_receive_window(1 << 20));
        let pair = settled(&mut sim);
        for _ in 0..2 {
            let streams = sim.end(pair, Side::Client).streams();
            let id = streams.open(Dir::Uni).unwrap();
            assert_eq!(streams.write(id, &vec![1; 450_000]), Ok(450_000));
            sim.run_for(ms(1000));
            assert!(
                sim.end(pair, Side::Server)
                    .streams()
                    .accept(Dir::Uni)
                    .is_some()
            );
        }
        let mut transfer = Transfer::new(pair, Side::Client, &[1_000_000]);
        assert_eq!(pump_for(&mut sim, &mut transfer, ms(2000)), 1_000_000);
    }
}
