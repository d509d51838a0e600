//! `--plugin` and the `plugin` command.

use std::net::UdpSocket;
use std::time::Duration;

use ebbtide_plugin::shipped;
use serde_json::{Value, json};

use crate::support::{Home, assert_has, random};

#[test]
fn plugins_run_on_a_download_and_the_monitor_exports_json_lines() {
    let (home, content) = (Home::new(), random(1, 300_000));
    home.write("www/file", &content);
    let collector = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = collector.local_addr().unwrap();
    let server = home.serve(&format!(
        "--plugin monitor:udp={address} --plugin fec:protect=all --plugin congestion"
    ));
    let report = home.ok(&format!(
        "get {} --plugin monitor:file=log --plugin fec --plugin datagram",
        server.at("/file")
    ));
    assert_eq!(report["plugins"], json!(["monitor", "fec"]));
    assert_eq!(home.read("file"), content);

    let log = home.text("log");
    let lines: Vec<Value> = log.lines().flat_map(serde_json::from_str).collect();
    assert!(
        lines
            .iter()
            .map(|line| &line["event"])
            .eq(["handshake", "closed"])
    );
    assert!(lines[1]["stream_bytes_received"].as_u64() > Some(300_000));
    // A fifth more is repair symbols.
    assert!(lines[1]["bytes_received"].as_u64() > Some(350_000));

    let mut datagram = [0; 2000];
    collector
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let len = collector.recv(&mut datagram).unwrap();
    let line: Value = serde_json::from_slice(&datagram[..len]).unwrap();
    assert_eq!([&line["event"], &line["side"]], ["handshake", "server"]);
}

#[test]
fn a_plugin_that_stays_inactive_is_noticed() {
    let home = Home::new();
    home.write("www/file", "x");
    let server = home.serve("--plugin scheduler");
    let get = |flags| home.run(&format!("get {} -f --json {flags}", server.at("/file")));
    let over_tcp = get("--transport tcpls --plugin monitor");
    assert_eq!(over_tcp.ok()["plugins"], json!([]));
    assert_has(&over_tcp.stderr, "plugins are inactive over TCP: monitor");
    server
        .process
        .await_message("plugins are inactive over TCP: scheduler");
    assert_has(
        &get("--plugin datagram").stderr,
        "going on without datagram",
    );
}

#[test]
fn a_plugin_that_cannot_be_used_is_explained() {
    let home = Home::new();
    home.write("copy.wasm", shipped::FEC);
    home.write("twin.wasm", shipped::SCHEDULER);
    home.write("junk.wasm", "junk");
    for (kind, plugins, expected) in [
        ("not_found", "fecc", "see `ebbtide plugin list`"),
        ("plugin", "junk.wasm", "it is not WebAssembly"),
        (
            "plugin",
            "copy.wasm",
            "the permission read-payloads; if you trust it",
        ),
        (
            "plugin",
            "copy.wasm:grant=read-payloads",
            "the permission inject-payloads",
        ),
        ("usage", "copy.wasm:grant=keys", "there is no permission"),
        (
            "usage",
            "scheduler:policy=best",
            "policy=lowest-rtt|round-robin",
        ),
        (
            "usage",
            "scheduler --plugin twin.wasm",
            "scheduler is attached already",
        ),
        ("usage", "scheduler:udp=nowhere", "write HOST:PORT"),
    ] {
        let line = format!("perf --down 1 --plugin {plugins}");
        assert_has(&home.fails(kind, &line), expected);
    }
}

#[test]
fn plugins_are_listed_inspected_and_started() {
    let home = Home::new();
    let list = home.ok("plugin list");
    let names = list["plugins"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| &one["name"]);
    assert!(names.eq(["monitor", "datagram", "scheduler", "congestion", "fec"]));
    let fec = home.ok("plugin inspect fec");
    assert_eq!(
        fec["permissions"],
        json!(["read-payloads", "inject-payloads"])
    );
    let text = String::from_utf8(home.run("plugin inspect fec").stdout).unwrap();
    assert_has(&text, "\n             replace write_frame(0xebb71dea)\n");

    home.ok("plugin new my-probe");
    assert_has(&home.text("my-probe/plugin.toml"), "name = \"my-probe\"");
    assert_has(&home.text("my-probe/sdk/src/lib.rs"), "macro_rules! plugin");
    home.fails("exists", "plugin new my-probe");
    home.fails("usage", "plugin new Probe!");
}
