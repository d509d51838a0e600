//! Version 1 of the interface, which plugins that exist rely on. These lists may only grow.

use ebbtide_plugin::Manifest;
use ebbtide_proto::extension::Field;

use crate::support::*;

/// In the order of their IDs.
const FIELDS: &str = "now side version stream_bytes_sent stream_bytes_resent stream_bytes_received
    unsent_bytes max_frame_size max_packet_size rtt rtt_variation min_rtt mtu bytes_in_flight
    oldest_in_flight congestion_window pacing_rate probes timer spare_room show_payloads";

/// Anchors, any parameter, and the operations that take them.
const OPERATIONS: [(&[&str], &str, &str); 5] = [
    (&["replace"], "", "init start timer packet_recovered"),
    (
        &["post"],
        "",
        "established closed packets_sent packets_received packets_acked packets_lost idle
        payload_sent payload_received",
    ),
    (
        &["pre", "replace", "post"],
        "",
        "update_rtt probe_timeout retransmit spin_bit choose_path choose_stream congestion x.inner",
    ),
    (
        &["pre", "replace", "post"],
        ", parameter = 0x4242",
        "write_parameter read_parameter write_frame parse_frame process_frame frame_acked frame_lost",
    ),
    (&["external"], "", "x.outer"),
];

const IMPORTS: &str = r#"
    (import "ebbtide_1" "arguments" (func (param i32 i32)))
    (import "ebbtide_1" "input" (func (param i32 i32 i32) (result i32)))
    (import "ebbtide_1" "output" (func (param i32 i32)))
    (import "ebbtide_1" "get" (func (param i32 i64) (result i64)))
    (import "ebbtide_1" "set" (func (param i32 i64 i64)))
    (import "ebbtide_1" "reserve_frame" (func (param i64 i32)))
    (import "ebbtide_1" "message" (func (param i32 i32)))
    (import "ebbtide_1" "call" (func (param i32 i32 i32 i32) (result i64)))
    (import "ebbtide_1" "reply" (func (param i32 i32) (result i32)))
    (import "ebbtide_1" "inject" (func (param i64 i64 i32 i32)))
    (import "ebbtide_1" "recovered" (func (param i64 i64)))
    (import "ebbtide_1" "gf_mul_add" (func (param i32 i32 i32 i32)))"#;

const KEYS: &str = "abi = 1
name = 'all'
version = '1'
description = 'All of it'
wire = 'all/1'
fuel = 1000000
memory = 4194304
permissions = ['read-payloads', 'inject-payloads']
calls = ['y.other']
settings = [{ name = 'n', default = 2, min = 1, max = 3 }, { name = 'w', choices = ['a', 'b'] }]
writes = ['max_packet_size', 'congestion_window', 'pacing_rate', 'probes', 'timer', 'spare_room',
    'show_payloads']
";

#[test]
fn fields_keep_their_ids() {
    for (id, name) in (0..).zip(FIELDS.split_whitespace()) {
        assert_eq!(Field::from_id(id).unwrap().to_string(), name);
    }
    // The sandbox has a bit for each.
    assert!((64..256).all(|id| Field::from_id(id).is_none()));
}

#[test]
fn a_plugin_that_uses_all_of_version_1_loads() {
    let mut hooks = String::new();
    for (anchors, parameter, names) in OPERATIONS {
        for name in names.split_whitespace() {
            for anchor in anchors {
                hooks += &format!(
                    "{{ operation = '{name}', anchor = '{anchor}', export = 'f'{parameter} }},"
                );
            }
        }
    }
    let fields = Vec::from_iter(FIELDS.split_whitespace()).join("', '");
    let manifest = format!("{KEYS}reads = ['{fields}']\nhooks = [{hooks}]").replace('\n', "\\n");
    let file = wat::parse_str(format!(
        r#"(module {IMPORTS}
            (memory (export "memory") 1)
            (func (export "f") (result i64)
                (memory.fill (i32.const 0) (i32.const 0) (i32.const 16))
                (i64x2.extract_lane 0 (v128.load (i32.const 0))))
            (@custom "ebbtide-manifest" "{manifest}"))"#
    ));
    assert_eq!(try_load(&file.unwrap()).unwrap().manifest().hooks.len(), 59);
}

#[test]
fn defaults_stay_as_they_are() {
    let manifest = Manifest::of(&assemble("m", "settings = [{ name = 'n' }]", &[])).unwrap();
    assert_eq!((manifest.fuel, manifest.memory), (100_000, 65_536));
    assert_eq!(
        manifest.settings[0].to_string(),
        "n=0..4294967295 (default 0)"
    );
}
