//! Threads, caps, metrics and logs.

use std::io::Read;
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::fleet::{Monitored, Visitor, block_on};
use crate::support::wire::Client;
use crate::support::*;

#[test]
fn threads_serve_every_transport_and_count_together() {
    let home = Home::new();
    let content = random(1, 300_000);
    home.write("www/file", &content);
    let server = Monitored::start(&home, "--threads 3 --psp");
    let ways = [
        "reverso",
        "v1",
        "tcpls",
        "psp",
        "tcpls --threads 2",
        "v2 --threads 2",
    ];
    for way in ways {
        let url = server.at("/file");
        home.ok(&format!("get {url} -o got --force --transport {way}"));
        assert!(home.read("got") == content);
    }
    let paths = "--path 127.0.0.1 --path 127.0.0.2 --path 127.0.0.3";
    home.ok(&format!("get {} -o spread {paths}", server.at("/file")));
    assert!(home.read("spread") == content);
    assert_eq!(Client::new(&home, &server).get("/none", &[]).status(), 404);

    server.await_figure("connections", 0);
    assert!(server.figure("connections_accepted_total") >= 7);
    assert!(server.figure("stream_sent_bytes_total") >= 7 * 300_000);
    assert_eq!(server.figure(r#"http_responses_total{status="2xx"}"#), 7);
    assert_eq!(server.figure(r#"http_responses_total{status="4xx"}"#), 1);
    assert_eq!(server.figure("buffer_memory_bytes"), 0);

    let busy = format!("serve --threads 2 --listen {}", server.address);
    assert_has(&home.fails("listen", &busy), "in use");
    server.server.process.signal(Signal::TERM);
    server.server.process.wait().ok();
}

#[test]
fn a_perf_server_has_threads_too() {
    let home = Home::new();
    let server = home.server(&mut home.command("perf --serve --threads 2"));
    for transport in ["reverso", "tcpls"] {
        let (address, pin) = (server.address, &server.pin);
        let line = format!("perf {address} --pin {pin} --down 1MB --transport {transport}");
        assert_eq!(home.ok(&line)["bytes"], 1_000_000);
    }
}

#[test]
fn a_full_server_refuses_and_says_so() {
    let home = Home::new();
    home.write("www/file", "content");
    let server = Monitored::start(&home, "--max-connections 1 --retry-above 0");
    let get = format!("get {} --transport v1", server.at("/file"));
    block_on(async {
        let first = Visitor::new(&home).connect(server.address).await;
        assert!(first.connection().handshake_info().unwrap().retried);
        assert_has(&home.fails("busy", &get), "full or shutting down");
        first.connection().close(0u32.into(), b"");
        server.await_figure("connections", 0);
    });
    // Each of 17 attempts may be refused once for each of its first datagrams.
    assert!((17..=4 * 17).contains(&server.figure("refusals_total")));
    home.ok(&get);
}

#[test]
fn a_log_line_is_one_object_whatever_a_peer_sends() {
    let home = Home::new();
    let server = home.serve("--log-format json -vv");
    home.fails("not_found", &format!("get {}", server.at("/a")));
    Client::new(&home, &server).get("/\u{9b}2J\u{202e}\\", &[]);
    server.process.signal(Signal::TERM);
    let log = server.process.wait().stderr;
    assert!(!log.contains(['\u{9b}', '\u{202e}']), "{log}");
    let lines = log.lines().map(|line| serde_json::from_str(line).unwrap());
    let lines: Vec<Value> = lines.collect();
    for line in &lines {
        assert!(line["time"].as_str().unwrap().ends_with('Z'), "{line}");
        assert!(line["level"].is_string() && line["message"].is_string());
    }
    let request = lines.iter().find(|line| line["path"] == "/a").unwrap();
    assert_eq!(
        (&request["method"], &request["status"]),
        (&"GET".into(), &404.into())
    );
    let ended = |line: &&Value| line["message"] == "connection ended";
    assert!(lines.iter().find(ended).unwrap()["reason"].is_string());

    let failure = home.run("serve absent --log-format json").stderr;
    let failure: Value = serde_json::from_str(&failure).unwrap();
    assert!(failure["level"] == "error" && failure["kind"].is_string());
}

#[test]
fn unusable_operating_flags_say_why() {
    let home = Home::new();
    home.ok("token keys");
    home.write("short", "secret\n");
    home.write("many", home.text("keys").repeat(9));
    for (kind, flags, cause) in [
        ("usage", "--ticket-key keys --early-data", "replayed"),
        ("credentials", "--ticket-key short", "32 characters"),
        ("credentials", "--ticket-key many", "over 8 keys"),
        (
            "credentials",
            "--ticket-key keys --token-file keys",
            "clients know",
        ),
        ("usage", "--lb-server-id 2a --lb-config 7", "from 0 to 6"),
        ("usage", "--lb-server-id 2a --lb-nonce 19", "at most 19"),
        ("usage", "--lb-server-id 2", "hex digits"),
        (
            "credentials",
            "--lb-server-id 2a --lb-key keys",
            "32 hex digits",
        ),
        ("usage", "--metrics 0.0.0.0:0", "--public"),
        ("usage", "--max-memory 1MB", "16MiB"),
        ("usage", "--threads 0", "1..=256"),
    ] {
        let line = format!("serve --listen 127.0.0.1:0 {flags}");
        assert_has(&home.fails(kind, &line), cause);
    }
}

#[test]
fn ticket_keys_rotate_while_servers_run_and_are_never_served() {
    let home = Home::new();
    home.write("www/file", "content");
    let [old, new] = ["old", "new"].map(|name| {
        home.ok(&format!("token {name}"));
        home.text(name)
    });
    home.write("www/keys", &old);
    let [first, second] = [(); 2].map(|()| home.serve("--ticket-key www/keys"));
    home.fails("not_found", &format!("get {}", first.at("/keys")));
    let resumes_after = |keys: &str, message: &str| {
        let visitor = Visitor::new(&home);
        block_on(visitor.visit(first.address));
        let count = |server: &Server| server.process.stderr().matches(message).count();
        let before = [&first, &second].map(count);
        home.write("next", keys);
        std::fs::rename(home.path("next"), home.path("www/keys")).unwrap();
        for (server, before) in [&first, &second].into_iter().zip(before) {
            server.process.signal(Signal::HUP);
            wait_for(message, || (count(server) > before).then_some(()));
        }
        block_on(visitor.visit(second.address)).resumed
    };
    assert!(resumes_after(
        &(new.clone() + &old),
        "reloaded the ticket keys"
    ));
    assert!(resumes_after("", "keeping the old ticket keys"));
    assert!(!resumes_after(&old, "reloaded the ticket keys"));
}

#[test]
fn a_ticket_from_an_open_server_opens_no_guarded_one() {
    let home = Home::new();
    home.write("www/file", "content");
    home.ok("token keys");
    home.ok("cert --cert ca.pem --key ca.key");
    let open = home.serve("--ticket-key keys");
    let guarded = home.serve("--ticket-key keys --client-ca ca.pem");
    let visitor = Visitor::new(&home);
    block_on(async {
        visitor.visit(open.address).await;
        let intruder = visitor.connect(guarded.address).await;
        assert!(!intruder.connection().handshake_info().unwrap().resumed);
    });
}

#[test]
fn the_metrics_port_takes_few_connections_at_once() {
    let home = Home::new();
    let server = Monitored::start(&home, "");
    let connect = || TcpStream::connect(server.metrics).unwrap();
    let silent: Vec<_> = (0..16).map(|_| connect()).collect();
    assert_eq!(connect().read(&mut [0]).unwrap_or(0), 0);
    silent[0].set_nonblocking(true).unwrap();
    assert!(
        (&silent[0]).read(&mut [0]).is_err(),
        "it outlasts the one refused"
    );
    drop(silent);
    assert_has(&server.page("/ready"), "200 OK");
    assert_has(&server.page("/other"), "404");
}
