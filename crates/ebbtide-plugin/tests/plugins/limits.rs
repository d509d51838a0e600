//! Each bound is met, and then passed. The figures are those of the crate's `limits.rs`.

use std::time::Duration;

use ebbtide_plugin::{Manifest, Plugin, Policy};
use ebbtide_proto::Side::Server;
use ebbtide_proto::Version;
use ebbtide_sim::{Conditions, Sim};

use crate::support::*;

const ZERO: &str = "(i64.const 0)";
const MESSAGE: &str = "(call $message (i32.const 0) (i32.const 1))";

/// Code that runs `code` so many times.
fn repeated(code: &str, times: u32) -> String {
    format!(
        "(global.set $count (i64.const {times}))
         (loop {code} (global.set $count (i64.sub (global.get $count) (i64.const 1)))
               (br_if 0 (i64.ne (global.get $count) (i64.const 0))))"
    )
}

/// Calls `code` up to `calls` times. An error says how many succeeded, and why the next did not.
fn run(manifest: &str, code: &str, calls: usize) -> Result<(), (usize, String)> {
    let plugin = written(
        "p",
        manifest,
        &[("x.go external", &format!("{code} {ZERO}"))],
    );
    let (mut sim, pair) = connect(1, Version::V1, &[&plugin]);
    let (now, server) = (sim.now, sim.end(pair, Server));
    (0..calls).try_for_each(|done| {
        let outcome = server.call_extension(now, "x.go", &[]);
        outcome.map(drop).map_err(|error| (done, error.to_string()))
    })
}

#[track_caller]
fn assert_ends_at(most: u32, manifest: &str, code: impl Fn(u32) -> String, expected: &str) {
    assert_eq!(run(manifest, &code(most), 1), Ok(()));
    let (_, error) = run(manifest, &code(most + 1), 1).unwrap_err();
    assert!(error.contains(expected), "{error}");
}

/// A plugin whose `x.go` runs `start`, and whose frames come from `write`.
fn framing(start: &str, write: &str) -> Plugin {
    let hooks = [
        ("x.go external", &*format!("{start} {ZERO}")),
        ("write_frame replace 0x4242", &*format!("{write} {ZERO}")),
        ("process_frame replace 0x4242", ZERO),
    ];
    written("p", "wire = 'test/1'", &hooks)
}

#[test]
fn a_manifest_is_bounded_in_every_way() {
    let hooks = |count| {
        let names = Vec::from_iter((0..count).map(|n| format!("x.op{n} external")));
        assemble(
            "m",
            "",
            &Vec::from_iter(names.iter().map(|name| (&**name, ZERO))),
        )
    };
    let settings = |count| {
        let list = String::from_iter((0..count).map(|n| format!("{{ name = 's{n}' }},")));
        assemble("m", &format!("settings = [{list}]"), &[])
    };
    let comment = |len| assemble("m", &"#".repeat(len), &[]);
    for (within, beyond, expected) in [
        (hooks(128), hooks(129), "it has over 128 hooks"),
        (settings(16), settings(17), "it has over 16 settings"),
        (comment(16_300), comment(16_384), "it is over 16384 bytes"),
    ] {
        Manifest::of(&within).unwrap();
        let error = Manifest::of(&beyond).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn no_policy_allows_more_than_16_mib() {
    let load = |bytes: u64| {
        let file = assemble("m", &format!("memory = {bytes}"), &[]);
        HOST.load(&file, Policy::default().max_memory(u64::MAX))
    };
    load(16 << 20).unwrap();
    let error = load((16 << 20) + (64 << 10)).unwrap_err().to_string();
    assert!(error.contains("16777216 bytes"), "{error}");
}

#[test]
fn output_and_spare_room_are_bounded() {
    let output = |len| format!("(call $output (i32.const 0) (i32.const {len}))");
    assert_ends_at(
        536,
        "",
        |len| output(65_000) + &output(len),
        "over 65536 bytes",
    );
    let spare = |len| format!("(call $set (i32.const 19) (i64.const 0) (i64.const {len}))");
    assert_ends_at(
        64,
        "writes = ['spare_room']",
        spare,
        "out of range for spare_room",
    );
}

#[test]
fn host_functions_are_paid_for() {
    let get = "(drop (call $get (i32.const 1) (i64.const 0)))";
    let multiply =
        "(call $gf_mul_add (i32.const 0) (i32.const 30000) (i32.const 16000) (i32.const 7))";
    for (code, cost) in [(get, 4 * 16), (multiply, 16 + 1000), (MESSAGE, 16 + 2000)] {
        let code = |times| repeated(code, times);
        assert_ends_at(
            100_000 / cost,
            "reads = ['side']",
            code,
            "it ran out of fuel",
        );
    }
}

#[test]
fn savings_cover_a_burst_of_dear_calls_but_no_more() {
    assert_eq!(run("", &repeated(MESSAGE, 15), 1000), Ok(()));
    // Each costs 99,000 and earns 32,000, and 1,600,000 were saved.
    let (calls, error) = run("", &repeated(MESSAGE, 49), 1000).unwrap_err();
    assert!(
        calls == 23 && error.ends_with("more than its share"),
        "{calls}: {error}"
    );
}

#[test]
fn a_frame_pays_for_work_by_its_size() {
    // A frame earns 4000 and 32 a byte, and a message costs 2016.
    for (size, messages, is_paid) in [
        (10, 2, true),
        (10, 3, false),
        (100, 3, true),
        (100, 4, false),
    ] {
        let reserve = format!("(call $reserve_frame (i64.const 0x4242) (i32.const {size}))");
        let output = format!("(call $output (i32.const 0) (i32.const {size}))");
        let plugin = framing(
            &reserve,
            &format!("{reserve} {output} {}", MESSAGE.repeat(messages)),
        );
        let mut sim = Sim::new(
            1,
            Conditions::bottleneck(size * 80_000, Duration::from_millis(20)),
        );
        equip(&mut sim, &[&plugin], &[&plugin]);
        let pair = sim.connect();
        call(&mut sim, (pair, Server), "x.go", &[]);
        sim.run_for(Duration::from_millis(500));
        let reason = sim
            .end(pair, Server)
            .close_reason()
            .map(ToString::to_string);
        match reason {
            Some(reason) => assert!(!is_paid && reason.contains("its share"), "{reason}"),
            None => assert!(is_paid, "{messages} messages for {size} bytes"),
        }
    }
}

#[test]
fn a_packet_serves_only_so_many_reservations() {
    let reserve = repeated(
        "(call $reserve_frame (i64.const 0x4242) (i32.const 1))",
        200,
    );
    let tell_packet = "(i64.store (i32.const 0) (call $argument (i32.const 2)))
        (call $message (i32.const 0) (i32.const 8)) (call $output (i32.const 0) (i32.const 1))";
    let (mut sim, pair) = connect(1, Version::V1, &[&framing(&reserve, tell_packet)]);
    call(&mut sim, (pair, Server), "x.go", &[]);
    sim.run_for(Duration::from_secs(1));
    let packets = messages(&mut sim, (pair, Server), "p");
    let frames = packets.chunk_by(|a, b| a == b).map(<[_]>::len);
    assert_eq!(Vec::from_iter(frames), [64, 64, 64, 8]);
}

#[test]
fn parameters_must_leave_room_in_the_hello() {
    for (len, fits) in [(8192, true), (8193, false)] {
        let write = format!("(call $output (i32.const 0) (i32.const {len})) (i64.const 1)");
        let plugin = written("p", "", &[("write_parameter replace 0x4242", &write)]);
        let mut sim = Sim::new(1, Conditions::default());
        equip(&mut sim, &[&plugin], &[]);
        let handle = sim.start();
        sim.run_for(Duration::from_secs(1));
        let client = &sim.client.connections[&handle];
        match client.close_reason().map(ToString::to_string) {
            Some(reason) => assert!(!fits && reason.contains("bytes are too many"), "{reason}"),
            None => assert!(fits && !client.is_handshaking()),
        }
    }
}
