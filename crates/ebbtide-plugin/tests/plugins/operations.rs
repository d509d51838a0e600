//! Anchors, attachment, and the operations that no shipped plugin uses.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ebbtide_plugin::internal::agreed_definition;
use ebbtide_plugin::{Host, Policy};
use ebbtide_proto::Side::{Client, Server};
use ebbtide_proto::extension::{AttachError, CallError, Operation};
use ebbtide_proto::{Dir, Event, TransportConfig, Version, psp};
use ebbtide_sim::{Conditions, SERVER, Sim, Transfer};

use crate::support::*;

const ZERO: &str = "(i64.const 0)";
const COUNT: &str =
    "(global.set $count (i64.add (global.get $count) (i64.const 1))) (global.get $count)";
/// Sends the application the first four arguments.
const TELL: &str = "(drop (call $argument (i32.const 0)))
    (call $message (i32.const 4096) (i32.const 32)) (i64.const 0)";
/// Sends the application the input.
const PASS_ON: &str = "(call $message (i32.const 0)
    (call $input (i32.const 0) (i32.const 0) (i32.const 99))) (i64.const 0)";

fn numbers(message: &[u8]) -> Vec<u64> {
    message
        .as_chunks()
        .0
        .iter()
        .map(|n| u64::from_le_bytes(*n))
        .collect()
}

#[test]
fn each_connection_starts_from_clean_memory() {
    let code = "(i64.store (i32.const 8) (i64.add (i64.load (i32.const 8)) (i64.const 1)))
        (i64.load (i32.const 8))";
    let counter = written("counter", "", &[("x.count external", code)]);
    let (mut sim, first) = connect(1, Version::V1, &[&counter]);
    let count = |sim: &mut Sim, end| call(sim, end, "x.count", &[]).0;
    assert_eq!(
        [(); 3].map(|()| count(&mut sim, (first, Client))),
        [1, 2, 3]
    );
    assert_eq!(count(&mut sim, (first, Server)), 1);
    let now = sim.now;
    sim.end(first, Client).close(now, 0u32.into(), b"");
    let second = sim.connect();
    assert_eq!(count(&mut sim, (second, Client)), 1);
}

#[test]
fn a_second_replacer_is_rejected_and_nothing_of_it_remains() {
    let hooks = [
        ("x.count external", COUNT),
        ("packets_sent post", TELL),
        ("congestion replace", ZERO),
    ];
    let (cubic, rival) = (plugin("congestion"), written("rival", "", &hooks));
    let conflict = AttachError::Replaced {
        operation: Operation::Congestion,
        other: "congestion".into(),
    };
    let mut config = TransportConfig::default();
    config.extension(cubic.definition()).unwrap();
    assert_eq!(config.extension(rival.definition()).unwrap_err(), conflict);

    let (mut sim, pair) = connect(1, Version::V1, &[&cubic]);
    let (now, server) = (sim.now, sim.end(pair, Server));
    assert_eq!(
        server.attach_extension(now, rival.definition()),
        Err(conflict)
    );
    assert_eq!(
        server.call_extension(now, "x.count", &[]),
        Err(CallError::Unknown)
    );
    Transfer::new(pair, Server, &[100_000]).run(&mut sim);
    assert_eq!(sim.end(pair, Server).extensions(), ["congestion"]);
    assert!(messages(&mut sim, (pair, Server), "rival").is_empty());
}

#[test]
fn plugins_can_be_attached_in_mid_transfer() {
    let (mut sim, pair) = connect(1, Version::Reverso, &[]);
    let mut transfer = Transfer::new(pair, Server, &[1_000_000]);
    sim.run_until(|sim| transfer.pump(sim) || transfer.received() > 200_000);
    let failing = [
        ("init replace", "(unreachable)"),
        ("congestion replace", ZERO),
    ];
    let window = "(call $set (i32.const 15) (i64.const 0) (i64.const 33333)) (i64.const 0)";
    let fixed = written(
        "fixed",
        "writes = ['congestion_window']",
        &[("congestion replace", window)],
    );

    let (now, server) = (sim.now, sim.end(pair, Server));
    let error = server.attach_extension(now, written("fixed", "", &failing).definition());
    assert!(
        error
            .unwrap_err()
            .to_string()
            .ends_with("fixed failed in init: it panicked")
    );
    server.attach_extension(now, fixed.definition()).unwrap();
    let error = server.attach_extension(now, plugin("datagram").definition());
    assert_eq!(error, Err(AttachError::TooLate));
    transfer.run(&mut sim);
    assert_eq!(sim.end(pair, Server).extensions(), ["fixed"]);
    assert_eq!(sim.end(pair, Server).paths()[0].congestion_window, 33333);
}

#[test]
fn plugins_define_call_and_watch_operations() {
    let twice = "(drop (call $input (i32.const 0) (i32.const 0) (i32.const 2)))
        (call $output (i32.const 0) (i32.const 2)) (call $output (i32.const 0) (i32.const 2))
        (i64.const 7)";
    // The input is the name "b.op", of which the callee gets the first half.
    let relay = "(drop (call $input (i32.const 0) (i32.const 0) (i32.const 4)))
        (call $call (i32.const 0) (i32.const 4) (i32.const 0) (i32.const 2))
        (call $output (i32.const 8) (call $reply (i32.const 8) (i32.const 99)))";
    let plugins = [
        written("a", "calls = ['b.op']", &[("a.op external", relay)]),
        written("b", "", &[("b.op replace", twice)]),
        written("c", "", &[("b.op pre", PASS_ON), ("b.op post", PASS_ON)]),
    ];
    let (mut sim, pair) = connect(1, Version::V1, &plugins.each_ref());
    assert_eq!(
        call(&mut sim, (pair, Client), "a.op", b"b.op"),
        (7, b"b.b.".to_vec())
    );
    assert_eq!(messages(&mut sim, (pair, Client), "c"), [[0u8; 0]; 2]);
    sim.run_for(Duration::from_millis(1));
    assert!(sim.client.saw(pair.client, &Event::ExtensionMessage));
    let now = sim.now;
    let internal = sim.end(pair, Client).call_extension(now, "b.op", &[]);
    assert_eq!(internal, Err(CallError::Unknown));
}

#[test]
fn transport_parameters_reach_the_peer() {
    let write = "(i64.store (i32.const 0) (call $get (i32.const 1) (i64.const 0)))
        (call $output (i32.const 0) (i32.const 3)) (i64.const 1)";
    let hooks = [
        ("write_parameter replace 0x4242", write),
        ("read_parameter replace 0x4242", PASS_ON),
    ];
    let plugin = written("p", "reads = ['side']", &hooks);
    let (mut sim, pair) = connect(1, Version::Reverso, &[&plugin]);
    assert_eq!(messages(&mut sim, (pair, Client), "p"), [[1, 0, 0]]);
    assert_eq!(messages(&mut sim, (pair, Server), "p"), [[0, 0, 0]]);

    let fussy = written(
        "p",
        "",
        &[("read_parameter replace 0x4242", "(i64.const 1)")],
    );
    equip(&mut sim, &[&plugin], &[&fussy]);
    let client = sim.start();
    sim.run_for(Duration::from_secs(1));
    let reason = sim.client.connections[&client].close_reason().unwrap();
    assert!(
        reason
            .to_string()
            .ends_with("invalid value for parameter 0x4242")
    );
}

#[test]
fn a_frame_may_have_a_layout_of_its_own_and_learns_its_fate() {
    let reserve = "(call $reserve_frame (i64.const 0x24) (i32.const 400)) (i64.const 0)";
    let hooks = [
        ("x.go external", reserve),
        (
            "write_frame replace 0x24",
            &*format!("(call $output (i32.const 0) (i32.const 400)) {COUNT}"),
        ),
        ("parse_frame replace 0x24", "(i64.const 400)"),
        (
            "process_frame replace 0x24",
            "(call $message (i32.const 0)
            (call $input (i32.const 0) (i32.const 0) (i32.const 999))) (i64.const 0)",
        ),
        ("frame_acked replace 0x24", TELL),
        ("frame_lost replace 0x24", reserve),
    ];
    let keys = "wire = 'f'\npermissions = ['read-payloads', 'inject-payloads']";
    for version in VERSIONS {
        let (mut sim, pair) = connect(1, version, &[&written("f", keys, &hooks)]);
        drop_large(&mut sim, &[0]);
        call(&mut sim, (pair, Server), "x.go", &[]);
        sim.run_for(Duration::from_millis(5));
        Transfer::new(pair, Server, &[10_000]).run(&mut sim);
        sim.run_for(Duration::from_secs(1));
        assert_eq!(messages(&mut sim, (pair, Client), "f"), [[0; 400]]);
        let fates = messages(&mut sim, (pair, Server), "f");
        assert!(fates.iter().map(|fate| numbers(fate)[0]).eq([2]));
    }
}

#[test]
fn the_cores_frames_can_be_watched() {
    let watcher = written("w", "", &[("process_frame pre 0x1e", TELL)]);
    let (mut sim, pair) = connect(1, Version::V1, &[&watcher]);
    let handshake_done = SIDES.map(|side| messages(&mut sim, (pair, side), "w").len());
    assert_eq!(handshake_done, [1, 0]);
}

#[test]
fn rtt_and_retransmission_can_be_replaced() {
    let plugins = [
        written(
            "r",
            "",
            &[
                ("update_rtt replace", "(i64.const 77000)"),
                ("probe_timeout replace", "(i64.const 300000)"),
                ("retransmit replace", "(i64.const 3)"),
            ],
        ),
        written("w", "", &[("update_rtt post", TELL)]),
    ];
    let (mut sim, pair) = connect(1, Version::V1, &plugins.each_ref());
    assert_eq!(sim.end(pair, Server).rtt(), Duration::from_millis(77));
    let seen = numbers(&messages(&mut sim, (pair, Server), "w")[0]);
    assert_eq!(seen, [0, 20_000, 0, 77_000]);

    sim.down.tap(|_| false);
    sim.end(pair, Server).ping();
    let before = sim.end(pair, Server).stats().packets_sent;
    for (wait, sent) in [(299, 1), (2, 4)] {
        sim.run_for(Duration::from_millis(wait));
        assert_eq!(sim.end(pair, Server).stats().packets_sent - before, sent);
    }
}

#[test]
fn the_spin_bit_can_be_replaced() {
    for bit in [0, 1] {
        let plugin = written(
            "s",
            "",
            &[("spin_bit replace", &format!("(i64.const {bit})"))],
        );
        let (mut sim, pair) = connect(1, Version::V1, &[&plugin]);
        let seen = Rc::new(Cell::new(0));
        let counter = seen.clone();
        sim.down.tap(move |datagram| {
            counter.update(|seen| seen + 1);
            assert_eq!(datagram.data[0] >> 5 & 1, bit);
            true
        });
        Transfer::new(pair, Server, &[200_000]).run(&mut sim);
        assert!(seen.get() > 100);
    }
}

#[test]
fn the_next_stream_can_be_chosen() {
    let last = "(i64.sub (call $argument (i32.const 0)) (i64.const 1))";
    let chooser = written("c", "", &[("choose_stream replace", last)]);
    let first_to_arrive = |plugins: &[_]| {
        let mut sim = Sim::new(1, Conditions::default());
        equip(&mut sim, &[], plugins);
        let pair = sim.connect();
        sim.run_for(Duration::from_secs(2));
        let streams = sim.end(pair, Server).streams();
        let ids = [(); 3].map(|()| streams.open(Dir::Uni).unwrap());
        for id in ids {
            streams.write(id, &[0; 50_000]).unwrap();
        }
        sim.run_until(|sim| sim.end(pair, Client).streams().accept(Dir::Uni).is_some());
        let streams = sim.end(pair, Client).streams();
        ids.iter()
            .position(|id| streams.fill(*id).is_ok_and(|data| data.is_some()))
    };
    assert_eq!(first_to_arrive(&[]), Some(0));
    assert_eq!(first_to_arrive(&[&chooser]), Some(2));
}

#[test]
fn no_plugin_reads_payloads_over_psp_since_they_hold_keys() {
    let mut config = (*config(&[&plugin("fec"), &plugin("datagram")])).clone();
    config.psp(Some(psp::Config::default()));
    let mut sim = Sim::new(1, Conditions::default());
    sim.server
        .endpoint
        .add_psp_address((SERVER.ip(), 1000).into());
    sim.client_config.transport_config(config.clone().into());
    sim.server_config.transport_config(config.into());
    let pair = sim.connect();
    sim.run_for(Duration::from_secs(1));
    for side in SIDES {
        let (now, end) = (sim.now, sim.end(pair, side));
        assert_eq!(end.extensions(), ["datagram"]);
        let late = end.attach_extension(now, agreed_definition(&plugin("fec")));
        assert_eq!(late, Err(AttachError::Psp));
    }
    call(&mut sim, (pair, Server), "datagram.send", b"inside");
    sim.run_for(Duration::from_secs(1));
    assert_eq!(messages(&mut sim, (pair, Client), "datagram"), [b"inside"]);
}

#[test]
fn only_the_newest_unread_messages_are_kept() {
    let code = format!(
        "(i64.store (i32.const 0) (block (result i64) {COUNT}))
        (call $message (i32.const 0) (i32.const 60000)) (i64.const 0)"
    );
    let chatty = written("c", "", &[("x.tell external", &code)]);
    let (mut sim, pair) = connect(1, Version::V1, &[&chatty]);
    for _ in 0..100 {
        call(&mut sim, (pair, Client), "x.tell", &[]);
    }
    let kept = messages(&mut sim, (pair, Client), "c");
    assert!(kept.iter().map(|one| numbers(one)[0]).eq(84..=100));
}

#[test]
fn instances_are_bounded_and_freed_at_the_close() {
    let loaded = Host::new()
        .unwrap()
        .load(&assemble("p", "memory = 1048576", &[]), &Policy::default());
    let (mut plugin, mut config) = (loaded.unwrap(), TransportConfig::default());
    for count in 1..=33 {
        let added = config.extension(plugin.rename(&count.to_string()).definition());
        assert_eq!(added.err(), (count > 32).then_some(AttachError::TooMany));
    }
    let mut sim = Sim::new(1, Conditions::default());
    sim.client_config.transport_config(config.into());
    let start = |sim: &mut Sim| {
        let handle = sim.start();
        sim.client.connections[&handle].extensions().len()
    };
    assert!((0..512).all(|_| start(&mut sim) == 32));
    assert_eq!(start(&mut sim), 0);
    let first = sim.client.connections.values_mut().next().unwrap();
    first.close(sim.now, 0u32.into(), b"");
    assert_eq!(start(&mut sim), 32);
}

#[test]
fn a_watcher_that_stops_watching_hides_no_packet_from_the_next() {
    let keys = "permissions = ['read-payloads']\nwrites = ['show_payloads']";
    let stop = "(call $set (i32.const 20) (i64.const 0) (i64.const 0)) (i64.const 0)";
    let quitter = written("quitter", keys, &[("payload_sent post", stop)]);
    let watcher = |name| written(name, keys, &[("payload_sent post", TELL)]);
    let plugins = [&watcher("before"), &quitter, &watcher("after")];
    let (mut sim, pair) = connect(1, Version::V1, &plugins);
    let seen = ["before", "after"].map(|name| messages(&mut sim, (pair, Server), name));
    assert!(!seen[0].is_empty());
    assert_eq!(seen[0], seen[1]);
}
