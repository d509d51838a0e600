//! Each fault closes one connection, and says what it was.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use ebbtide_plugin::Plugin;
use ebbtide_proto::Side::{Client, Server};
use ebbtide_proto::{ConnectionError, TransportErrorCode, Version};
use ebbtide_sim::{Conditions, Sim, Transfer, Trial};

use crate::support::*;

const FRAME: &str = "wire = 'test/1'";
const RESERVE: &str = "(call $reserve_frame (i64.const 0x4242) (i32.const 1000))";

/// Two connections between the same endpoints have `plugins`. One sets them off, with `x.go`
/// and a ping, and the other completes a download meanwhile.
#[track_caller]
fn assert_contained(plugins: &[&Plugin], expected: &str) {
    let mut sim = Sim::with_networks(1, &Trial::reference(1, 2).networks);
    equip(&mut sim, plugins, plugins);
    let (victim, bystander) = (sim.connect(), sim.connect());
    sim.open_path(victim, 1);
    let mut download = Transfer::new(bystander, Server, &[100_000]);
    download.pump(&mut sim);

    let now = sim.now;
    _ = sim.end(victim, Server).call_extension(now, "x.go", &[]);
    sim.end(victim, Server).ping();
    download.run(&mut sim);
    sim.run_for(Duration::from_secs(1));

    let reason = sim.end(victim, Server).close_reason().cloned();
    let Some(ConnectionError::TransportError(error)) = reason else {
        panic!("{reason:?}");
    };
    assert!(error.reason().contains(expected), "{error}");
    let told = sim.end(victim, Client).close_reason().cloned();
    assert!(matches!(told, Some(ConnectionError::ConnectionClosed(_))));
    assert_eq!(sim.end(bystander, Server).close_reason(), None);
    assert_eq!(sim.end(bystander, Server).extensions().len(), plugins.len());
}

/// The code runs in the packet loop, once `x.go` has armed it.
fn armed(manifest: &str, hook: &str, code: &str) -> Plugin {
    let otherwise = match hook {
        "choose_path replace" => "(call $argument (i32.const 2))",
        _ => "(i64.const 0)",
    };
    let code =
        format!("(if (result i64) (i64.eqz (global.get $count)) (then {otherwise}) (else {code}))");
    let arm = "(global.set $count (i64.const 1)) (i64.const 0)";
    written("bad", manifest, &[("x.go external", arm), (hook, &code)])
}

#[track_caller]
fn assert_caught(manifest: &str, code: &str, expected: &str) {
    let plugin = armed(
        manifest,
        "packets_sent post",
        &format!("{code} (i64.const 0)"),
    );
    let expected = format!("extension bad failed in packets_sent: {expected}");
    assert_contained(&[&plugin], &expected);
}

#[test]
fn an_endless_loop_runs_out_of_fuel() {
    assert_caught("", "(loop (br 0))", "it ran out of fuel");
    let multiply =
        "(call $gf_mul_add (i32.const 0) (i32.const 30000) (i32.const 30000) (i32.const 7))";
    assert_caught(
        "",
        &format!("(loop {multiply} (br 0))"),
        "it ran out of fuel",
    );
    let tell = "(loop (call $message (i32.const 0) (i32.const 1)) (br 0))";
    assert_caught("", tell, "it ran out of fuel");
}

#[test]
fn a_timer_cannot_keep_a_core_busy() {
    let arm = "(call $set (i32.const 18) (i64.const 0) (i64.const 1))";
    let burn = "(global.set $count (i64.const 100000))
        (loop (global.set $count (i64.sub (global.get $count) (i64.const 1)))
              (br_if 0 (i64.ne (global.get $count) (i64.const 0))))";
    let hooks = [
        ("x.go external", &*format!("{arm} (i64.const 0)")),
        ("timer replace", &*format!("{arm} {burn} (i64.const 0)")),
    ];
    let plugin = written("bad", "writes = ['timer']\nfuel = 1000000", &hooks);
    assert_contained(&[&plugin], "it keeps using more than its share");
}

#[test]
fn memory_is_bounded() {
    let out_of_bounds = "it accessed memory out of bounds";
    assert_caught(
        "",
        "(i64.store (i32.const 65533) (i64.const 1))",
        out_of_bounds,
    );
    assert_caught("", "(drop (i32.load (i32.const -4)))", out_of_bounds);
    assert_caught(
        "",
        "(call $message (i32.const 65535) (i32.const 2))",
        out_of_bounds,
    );
    assert_caught(
        "",
        "(drop (call $input (i32.const 0) (i32.const -1) (i32.const 9)))",
        out_of_bounds,
    );
    let grow = "(loop (drop (memory.grow (i32.const 1))) (br 0))";
    assert_caught(
        "memory = 262144",
        grow,
        "it grew its memory beyond the 262144 bytes",
    );
}

#[test]
fn a_plugin_with_mapped_memory_is_held_as_tightly() {
    for (code, expected) in [
        (
            "(i64.store (i32.const 524285) (i64.const 1))",
            "it accessed memory out of bounds",
        ),
        (
            "(drop (memory.grow (i32.const 16)))",
            "it grew its memory beyond",
        ),
        ("(drop (call $h0))", "it overflowed its stack"),
        ("(loop (br 0))", "it ran out of fuel"),
    ] {
        let hook = ("x.go external", &*format!("{code} (i64.const 0)"));
        let file = assemble_with_pages(8, "bad", "memory = 1048576", &[hook]);
        assert_contained(&[&try_load(&file).unwrap()], expected);
    }
}

#[test]
fn memory_that_grows_keeps_its_bytes_gains_zeros_and_ends_where_it_says() {
    // Marks the end of each new page, and panics unless that was clean and the last mark is there.
    let end = "(i32.sub (i32.shl (memory.size) (i32.const 16)) (i32.const 8))";
    let grow = format!(
        "(loop
            (if (i64.ne (i64.load {end}) (i64.const 0)) (then unreachable))
            (i64.store {end} (i64.const 7))
            (drop (memory.grow (i32.const 1)))
            (if (i64.ne (i64.load (i32.sub {end} (i32.const 65536))) (i64.const 7)) (then unreachable))
            (br_if 0 (i32.lt_u (memory.size) (i32.const 11))))
        (drop (i64.load offset=1 {end}))"
    );
    assert_caught(
        "memory = 1048576",
        &grow,
        "it accessed memory out of bounds",
    );
}

#[test]
fn a_listener_that_panics_leaves_the_thread_fit_for_other_plugins() {
    let tell = "(call $message (i32.const 0) (i32.const 1)) (i64.const 0)";
    let sound = written("teller", "", &[("x.go external", tell)]);
    let mut doomed = sound.clone();
    doomed.on_message(|_, _| panic::resume_unwind(Box::new(())));
    // As often as calls may nest.
    for seed in 0..8 {
        let (mut sim, pair) = connect(seed, Version::V1, &[&doomed]);
        let go = AssertUnwindSafe(|| call(&mut sim, (pair, Client), "x.go", &[]));
        assert!(panic::catch_unwind(go).is_err());
    }
    let (mut sim, pair) = connect(1, Version::V1, &[&sound]);
    call(&mut sim, (pair, Client), "x.go", &[]);
    assert_eq!(messages(&mut sim, (pair, Client), "teller"), [[0]]);
}

#[test]
fn deep_recursion_overflows_only_its_own_stack() {
    assert_caught("", "(drop (call $h1))", "it overflowed its stack");
}

/// A plugin whose operation calls that of the `next`.
fn caller(name: &str, next: &str) -> Plugin {
    let name_at_0 = format!("{next}.op").into_bytes().into_iter().enumerate();
    let store = |(at, byte)| format!("(i32.store8 (i32.const {at}) (i32.const {byte}))");
    let code = name_at_0.map(store).collect::<String>()
        + "(call $call (i32.const 0) (i32.const 4) (i32.const 0) (i32.const 0))";
    let entry = format!("{name}.op replace");
    let hooks = [(&*entry, &*code), ("x.go external", &*code)];
    let hooks = &hooks[..if name == "a" { 2 } else { 1 }];
    written(name, &format!("calls = ['{next}.op']"), hooks)
}

#[test]
fn a_cycle_of_operations_is_stopped() {
    let cycle = "a failed in a.op: a cycle of operations led back to it";
    assert_contained(&[&caller("a", "b"), &caller("b", "a")], cycle);
    assert_contained(&[&caller("a", "a")], cycle);
    assert_contained(&[&caller("a", "b")], "no active extension defines b.op");
}

#[test]
fn only_what_the_manifest_declares_is_within_reach() {
    let undeclared = "which its manifest does not declare";
    let get = |id| format!("(drop (call $get (i32.const {id}) (i64.const 0)))");
    let set = |id| format!("(call $set (i32.const {id}) (i64.const 0) (i64.const 50000))");
    assert_caught(
        "reads = ['now']",
        &get(9),
        &format!("it read rtt, {undeclared}"),
    );
    assert_caught("", &get(99), "there is no field 99");
    assert_caught(
        "reads = ['timer']",
        &set(18),
        &format!("it wrote timer, {undeclared}"),
    );
    let call = "(drop (call $call (i32.const 0) (i32.const 1) (i32.const 0) (i32.const 0)))";
    assert_caught("", call, &format!("it called \\x00, {undeclared}"));
    let passive = "this hook cannot write congestion_window";
    assert_caught("writes = ['congestion_window']", &set(15), passive);
    assert_caught("", RESERVE, "it does not replace write_frame(0x4242)");
}

#[test]
fn invalid_output_is_refused() {
    let no_such_path = armed("", "choose_path replace", "(i64.const 2)");
    assert_contained(
        &[&no_such_path],
        "choose_path: invalid output: 2 is out of range",
    );
    let third_bit = armed("", "spin_bit replace", "(i64.const 2)");
    assert_contained(&[&third_bit], "spin_bit: invalid output");
    let stop = "(call $set (i32.const 16) (i64.const 0) (i64.const 0)) (i64.const 0)";
    let no_rate = armed("writes = ['pacing_rate']", "congestion replace", stop);
    assert_contained(
        &[&no_rate],
        "invalid output: 0 is out of range for pacing_rate",
    );
    let hooks = [
        ("x.go external", &*format!("{RESERVE} (i64.const 0)")),
        (
            "write_frame replace 0x4242",
            "(call $output (i32.const 0) (i32.const 9000)) (i64.const 0)",
        ),
    ];
    let too_long = written("bad", FRAME, &hooks);
    assert_contained(
        &[&too_long],
        "write_frame(0x4242): invalid output: 9000 bytes for",
    );
}

#[test]
fn injected_frames_meet_every_check() {
    // HANDSHAKE_DONE, which no server may receive.
    let code = "(i32.store8 (i32.const 0) (i32.const 0x1e))
        (call $inject (i64.const 0) (i64.const 9999) (i32.const 0) (i32.const 1)) (i64.const 0)";
    let plugin = written(
        "bad",
        "permissions = ['inject-payloads']",
        &[("x.go external", code)],
    );
    let (mut sim, pair) = connect(1, Version::V1, &[&plugin]);
    call(&mut sim, (pair, Server), "x.go", &[]);
    sim.run_for(Duration::from_millis(1));
    let Some(ConnectionError::TransportError(error)) = sim.end(pair, Server).close_reason() else {
        panic!("it stayed open");
    };
    assert_eq!(error.code(), TransportErrorCode::PROTOCOL_VIOLATION);
}

/// Once set off, it reserves `more` frames of `size` for each that it writes. The receiver counts
/// their bytes.
fn flood(name: &str, frame_type: u32, size: u32, more: usize) -> Plugin {
    let reserve = format!("(call $reserve_frame (i64.const {frame_type}) (i32.const {size}))");
    let write = format!(
        "(call $output (i32.const 0) (i32.const {size})) {}",
        reserve.repeat(more)
    );
    let count = format!("(global.set $count (i64.add (global.get $count) (i64.const {size})))");
    let hooks = [
        (format!("{name}.go external"), reserve + "(i64.const 0)"),
        (
            format!("{name}.count external"),
            "(global.get $count)".into(),
        ),
        (
            format!("write_frame replace {frame_type}"),
            write + "(i64.const 0)",
        ),
        (
            format!("process_frame replace {frame_type}"),
            count + "(i64.const 0)",
        ),
    ];
    let hooks = hooks.each_ref().map(|(hook, code)| (&**hook, &**code));
    written(name, &format!("wire = '{name}'"), &hooks)
}

#[test]
fn a_growing_flood_of_frames_is_an_error() {
    let error = "x failed in write_frame(0x4242): a flood of frames";
    assert_contained(&[&flood("x", 0x4242, 1000, 2)], error);
}

#[test]
fn steady_floods_share_alike_and_leave_data_half_of_the_link() {
    let floods = [
        flood("big", 0x4242, 1100, 1),
        flood("small", 0x4243, 200, 1),
    ];
    for version in VERSIONS {
        let mut sim = Sim::new(
            1,
            Conditions::bottleneck(8_000_000, Duration::from_millis(20)),
        );
        sim.client_config.versions(&[version]);
        equip(&mut sim, &floods.each_ref(), &floods.each_ref());
        let pair = sim.connect();
        // The client floods too, in the way of its acknowledgements and window updates.
        for (side, go) in SIDES
            .into_iter()
            .flat_map(|s| [(s, "big.go"), (s, "small.go")])
        {
            call(&mut sim, (pair, side), go, &[]);
        }
        Transfer::new(pair, Server, &[1_500_000]).run(&mut sim);
        let [big, small] =
            ["big.count", "small.count"].map(|count| call(&mut sim, (pair, Client), count, &[]).0);
        assert!(
            (1_000_000..1_550_000).contains(&(big + small)),
            "{big} {small}"
        );
        assert!(big.abs_diff(small) < big / 10, "{big} {small}");
    }
}

#[test]
fn a_long_chain_of_calls_is_stopped_before_it_fills_the_stack() {
    let names: Vec<_> = ('a'..='j').map(String::from).collect();
    let chain: Vec<_> = names
        .windows(2)
        .map(|two| caller(&two[0], &two[1]))
        .collect();
    let (mut sim, pair) = connect(1, Version::V1, &Vec::from_iter(&chain));
    let (now, server) = (sim.now, sim.end(pair, Server));
    let error = server.call_extension(now, "x.go", &[]).unwrap_err();
    assert!(error.to_string().ends_with("i.op: calls nest over 8 deep"));
}

#[test]
fn a_chain_of_injections_comes_to_an_end() {
    // Each PING that is accepted brings another.
    let inject = "(global.set $count (i64.add (global.get $count) (i64.const 1)))
        (i32.store8 (i32.const 0) (i32.const 1))
        (call $inject (i64.const 0) (i64.add (global.get $count) (i64.const 9999)) (i32.const 0) (i32.const 1))
        (i64.const 0)";
    let hooks = [
        ("x.go external", inject),
        ("packet_recovered replace", inject),
    ];
    let plugin = written("bad", "permissions = ['inject-payloads']", &hooks);
    let (mut sim, pair) = connect(1, Version::V1, &[&plugin]);
    call(&mut sim, (pair, Server), "x.go", &[]);
    sim.run_for(Duration::from_millis(1));
    assert_eq!(sim.end(pair, Server).stats().packets_recovered, 1024);
}

#[test]
fn frames_that_are_never_written_earn_no_fuel() {
    let burn = "(global.set $count (i64.const 3000))
        (loop (global.set $count (i64.sub (global.get $count) (i64.const 1)))
              (br_if 0 (i64.ne (global.get $count) (i64.const 0))))";
    let hooks = [
        ("x.go external", &*format!("{RESERVE} (i64.const 0)")),
        (
            "write_frame replace 0x4242",
            &*format!("{RESERVE} {burn} (i64.const 0)"),
        ),
    ];
    let plugin = written("bad", FRAME, &hooks);
    assert_contained(&[&plugin], "it keeps using more than its share");
}

#[test]
fn neither_endless_waiting_nor_a_crawling_pace_stops_data() {
    let crawl =
        "(call $set (i32.const 16) (call $argument (i32.const 1)) (i64.const 1)) (i64.const 0)";
    for hook in [
        ("choose_path replace", "(i64.const -1)"),
        ("congestion replace", crawl),
    ] {
        let plugin = written("slow", "writes = ['pacing_rate']", &[hook]);
        let mut sim = Sim::with_networks(1, &Trial::reference(1, 2).networks);
        equip(&mut sim, &[], &[&plugin]);
        let pair = sim.connect();
        sim.open_path(pair, 1);
        let start = sim.now;
        Transfer::new(pair, Server, &[200_000]).run(&mut sim);
        assert!(sim.now - start < Duration::from_secs(3));
    }
}
