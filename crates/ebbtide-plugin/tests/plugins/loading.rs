//! Plugin files, manifests and policy.

use ebbtide_plugin::{LoadError, MAX_PLUGIN_BYTES, Manifest, Permission, Policy, shipped};
use ebbtide_proto::extension::Field;

use crate::support::*;

const ZERO: &str = "(i64.const 0)";

#[track_caller]
fn assert_refused(file: &[u8], expected: &str) {
    let error = try_load(file).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
    assert!(!error.contains(char::is_control), "{error}");
}

fn module(parts: &str) -> Vec<u8> {
    let manifest =
        "abi = 1\\nname = 'm'\\nhooks = [{operation = 'init', anchor = 'replace', export = 'f'}]";
    wat::parse_str(format!(
        r#"(module {parts} (@custom "ebbtide-manifest" "{manifest}"))"#
    ))
    .unwrap()
}

#[test]
fn a_malformed_or_oversized_module_is_refused() {
    assert_refused(b"", "it is not WebAssembly");
    assert_refused(b"\x7fELF\x02\x01\x01\x00", "it is not WebAssembly");
    assert_refused(
        b"\0asm\x01\0\0\0",
        "there must be one section ebbtide-manifest",
    );
    let mut padded = shipped::MONITOR.to_vec();
    padded.resize(MAX_PLUGIN_BYTES + 1, 0);
    assert_eq!(try_load(&padded).unwrap_err(), LoadError::TooLarge);
    assert_refused(&shipped::MONITOR[..300], "the plugin's module is invalid");
    assert_refused(
        &assemble("m", "", &[("init replace", "(i32.const 0)")]),
        "type mismatch",
    );
}

#[test]
fn no_damage_to_a_file_makes_the_check_panic() {
    let mut file = shipped::SCHEDULER.to_vec();
    let is_refused = |at: &usize| {
        file[*at] ^= 0x41;
        let outcome = Manifest::of(&file);
        file[*at] ^= 0x41;
        outcome.is_err()
    };
    let refused = (0..shipped::SCHEDULER.len()).filter(is_refused).count();
    assert!(refused > shipped::SCHEDULER.len() / 2);
}

#[test]
fn a_module_must_keep_to_the_interface() {
    let sound = r#"(memory (export "memory") 1) (func (export "f") (result i64) (i64.const 0))"#;
    try_load(&module(sound)).unwrap();
    let with = |first: &str| module(&format!("{first} {sound}"));
    let files = r#"(import "wasi_snapshot_preview1" "fd_write" (func))"#;
    assert_refused(
        &with(files),
        "no such import as wasi_snapshot_preview1.fd_write",
    );
    assert_refused(
        &with(r#"(import "ebbtide_1" "get" (func))"#),
        "no such import",
    );
    assert_refused(&with(r#"(import "\1b[2J" "x" (func))"#), "no such import");
    let inject = r#"(import "ebbtide_1" "recovered" (func (param i64 i64)))"#;
    assert_refused(&with(inject), "without the permission inject-payloads");
    assert_refused(&with("(func $s) (start $s)"), "it has a start function");
    assert_refused(
        &with("(table 9999 funcref)"),
        "its table has over 1024 entries",
    );
    assert_refused(&with("(memory 1)"), "multiple memories");
    assert_refused(
        &module(&sound.replace(") 1)", ") 2)")),
        "131072 bytes of memory",
    );
    assert_refused(
        &module(&sound.replace("\"f\"", "\"g\"")),
        "it exports no function f",
    );
}

#[test]
fn a_manifest_must_make_sense() {
    let refused =
        |keys, hook, expected| assert_refused(&assemble("m", keys, &[(hook, ZERO)]), expected);
    refused(
        "colour = 1",
        "init replace",
        "line 4: unknown field `colour`",
    );
    refused(
        "reads = ['keys']",
        "init replace",
        "there is no field \"keys\"",
    );
    refused("writes = ['rtt']", "init replace", "rtt cannot be written");
    refused(
        "settings = [{ name = 'n', min = 1 }]",
        "init replace",
        "default of n is out of range",
    );
    refused(
        "settings = [{ name = 'n' }, { name = 'n' }]",
        "init replace",
        "it has two settings called n",
    );
    refused("", "launch replace", "there is no operation \"launch\"");
    refused("", "write_frame replace", "write_frame needs a parameter");
    refused(
        "",
        "packets_sent replace",
        "packets_sent cannot be hooked at replace",
    );
    refused("", "write_frame replace 0x4242", "changes the wire");
    refused(
        "wire = 'w'",
        "write_frame replace 8",
        "write_frame(0x8) cannot be hooked",
    );
    refused(
        "",
        "read_parameter post 2",
        "read_parameter(0x2) cannot be hooked",
    );
    refused(
        "",
        "payload_sent post",
        "needs the permission read-payloads",
    );
    refused(
        "",
        "packets_sent pre",
        "packets_sent cannot be hooked at pre",
    );
    assert_refused(
        &assemble("m", "", &[("idle post", ZERO); 2]),
        "hooked twice",
    );
    assert_refused(&assemble("../m", "", &[]), "a name is up to 64");
    let later = wat::parse_str(r#"(module (@custom "ebbtide-manifest" "abi = 2\nnew = 1"))"#);
    assert_eq!(try_load(&later.unwrap()).unwrap_err(), LoadError::Abi(2));
}

#[test]
fn policy_can_refuse_what_a_manifest_asks_for_even_once_it_is_cached() {
    let refused = |name, change: fn(&mut Policy) -> &mut Policy, expected: &str| {
        plugin(name);
        let loaded = HOST.load(shipped::get(name).unwrap(), change(&mut Policy::default()));
        assert_eq!(loaded.unwrap_err(), LoadError::Refused(expected.into()));
    };
    refused("fec", |policy| policy, "the permission read-payloads");
    refused(
        "fec",
        |p| p.grant(Permission::ReadPayloads),
        "the permission inject-payloads",
    );
    refused("monitor", |p| p.deny_read(Field::Rtt), "to read rtt");
    refused(
        "congestion",
        |p| p.deny_write(Field::PacingRate),
        "to write pacing_rate",
    );
    refused(
        "scheduler",
        |p| p.deny_operation("choose_path"),
        "the operation choose_path",
    );
    refused("scheduler", |p| p.max_fuel(10), "more than 10 fuel a call");
    refused(
        "datagram",
        |p| p.max_memory(65536),
        "more than 65536 bytes of memory",
    );
}

#[test]
fn settings_are_checked() {
    let error = |key, value| plugin("fec").set(key, value).unwrap_err().to_string();
    assert_eq!(
        error("code", "rs"),
        "\"rs\" is no value for code=rlc|xor (default rlc)"
    );
    assert_eq!(
        error("repair", "0"),
        "\"0\" is no value for repair=1..16 (default 5)"
    );
    assert!(error("rate", "1").starts_with("it has no setting \"rate\", only protect, code"));
}

#[test]
fn the_sdk_and_the_header_number_the_fields_as_the_core_does() {
    let sdk = concat!(env!("CARGO_MANIFEST_DIR"), "/../../plugins/sdk");
    let read = |file| std::fs::read_to_string(format!("{sdk}/{file}")).unwrap();
    let (rust, c) = (read("src/lib.rs"), read("include/ebbtide_plugin.h"));
    for field in (0..).map_while(Field::from_id) {
        let (id, name) = (field as u32, field.to_string().to_uppercase());
        assert!(rust.contains(&format!(" {field:?} = {id},")), "{field}");
        assert!(c.contains(&format!("EBBTIDE_{name} = {id},")), "{field}");
    }
}
