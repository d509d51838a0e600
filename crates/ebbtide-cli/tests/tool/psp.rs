//! `--psp` and `--transport psp`.

use std::net::UdpSocket;

use rustix::process::Signal;

use crate::support::relay::Relay;
use crate::support::{Home, MIB, Server, assert_has, random};

fn psp_port(server: &Server) -> u16 {
    let log = server.process.stderr();
    let (_, rest) = log.split_once("PSP on 127.0.0.1:").unwrap();
    rest.lines().next().unwrap().parse().unwrap()
}

#[test]
fn files_go_both_ways_inside_psp_but_only_on_request() {
    let (home, content) = (Home::new(), random(1, 2 * MIB));
    home.write("www/file", &content);
    home.ok("token token");
    let server = home.serve("--psp --psp-clear-header --upload --token-file token");
    server.process.await_message("PSP on 127.0.0.1:");
    let (get, put) = (server.at("/file"), server.at("/copy"));
    for (line, counter) in [
        (format!("get {get}"), "bytes_received"),
        (format!("put file {put} --psp-clear-header"), "bytes_sent"),
    ] {
        let report = home.ok(&format!("{line} --transport psp --token-file token"));
        assert_eq!(report["transport"], "psp");
        assert!(report["psp"][counter].as_u64().unwrap() > MIB as u64);
    }
    assert!(home.read("file") == content && home.read("www/copy") == content);
    let report = home.ok(&format!("get {get} -f --token-file token"));
    assert!(report["transport"] != "psp" && report["psp"].is_null());
}

#[test]
fn perf_runs_inside_psp_with_either_key_length() {
    let home = Home::new();
    let server = home.server(&mut home.command("perf --serve --psp"));
    for cipher in ["aes128", "aes256"] {
        let flags = format!("--transport psp --cipher {cipher} --up 1MB --down 1MB");
        let report = home.ok(&format!("perf {} {flags}", server.at("")));
        assert_eq!([&report["transport"], &report["cipher"]], ["psp", cipher]);
        assert_eq!(report["bytes"], 2_000_000);
        let counter = |name: &str| report["psp"][name].as_u64().unwrap();
        for direction in ["sent", "received"] {
            let bytes = counter(&format!("bytes_{direction}"));
            assert!(
                bytes > 500_000 && (1..bytes).contains(&counter(&format!("packets_{direction}")))
            );
        }
        assert_eq!(counter("authentication_failures") + counter("replays"), 0);
    }
    let bare = home.ok("perf --transport psp --down 1MB");
    assert_eq!(bare["results"][0]["transport"], "psp");
    assert!(
        bare["results"][0]["psp"]["bytes_received"]
            .as_u64()
            .unwrap()
            > 500_000
    );
}

#[test]
fn a_server_without_psp_is_an_error_that_names_the_flag() {
    let home = Home::new();
    let server = home.serve("");
    let message = home.fails(
        "connect",
        &format!("get {} --transport psp", server.at("/a")),
    );
    assert_has(&message, "does not offer PSP");
    assert_has(&message, "--psp");
}

#[test]
fn a_psp_port_that_cannot_be_reached_is_an_error_that_names_it() {
    let home = Home::new();
    let server = home.serve("--psp");
    let port = psp_port(&server);
    // The relay forwards the ordinary port alone; the PSP port at its address leads nowhere.
    let _sink = UdpSocket::bind(format!("127.0.0.2:{port}")).unwrap();
    let relay = Relay::at_host("127.0.0.2", &server);
    let line = format!(
        "get https://{}/a --pin {} --transport psp",
        relay.address, server.pin
    );
    let reason = format!("PSP packets do not get through to UDP port {port}");
    assert_has(&home.fails("connect", &line), &reason);
}

#[test]
fn flags_that_do_not_go_with_psp_are_refused() {
    let home = Home::new();
    for (flags, cause) in [
        ("--transport psp --cipher chacha20", "AES"),
        (
            "--transport psp --path 127.0.0.1 --path 127.0.0.2",
            "one path",
        ),
        ("--psp-clear-header", "--transport psp"),
    ] {
        assert_has(
            &home.fails("usage", &format!("get https://127.0.0.1:1/a {flags}")),
            cause,
        );
    }
    assert_has(&home.fails("usage", "serve --psp-port 4434"), "--psp");
    assert_has(&home.fails("usage", "serve --psp-clear-header"), "--psp");
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let line = format!("serve --listen 127.0.0.1:0 --psp --psp-port {port}");
    assert_has(&home.fails("listen", &line), "--psp-port");
}

#[test]
fn a_server_reports_its_counters_as_it_exits() {
    let home = Home::new();
    let server = home.server(&mut home.command("perf --serve --psp"));
    let stray = UdpSocket::bind("127.0.0.1:0").unwrap();
    stray
        .send_to(b"short", ("127.0.0.1", psp_port(&server)))
        .unwrap();
    home.ok(&format!("perf {} --transport psp --down 1k", server.at("")));
    server.process.signal(Signal::TERM);
    let log = server.process.wait().stderr;
    assert_has(&log, " 1 malformed");
    assert!(!log.contains(" 0 received"), "{log}");
}
