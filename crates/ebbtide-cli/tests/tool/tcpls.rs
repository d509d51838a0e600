//! The tool where UDP does not get through.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Stdio;

use crate::support::proxy::{Proxy, terminating};
use crate::support::relay::Relay;
use crate::support::{Home, MIB, assert_has, random};

const IDENTITY: &str = "home/data/ebbtide/identity.pem";

fn home_with_file(size: usize) -> (Home, Vec<u8>) {
    let (home, content) = (Home::new(), random(1, size));
    home.write("www/file", &content);
    (home, content)
}

#[test]
fn auto_carries_on_over_tcpls_through_a_proxy_that_resegments_and_says_so() {
    let (home, content) = home_with_file(MIB);
    let server = home.serve_uploads();
    let proxy = Proxy {
        piece: 700,
        ..Proxy::default()
    }
    .to(server.address);
    let flags = format!("--pin {} --token-file token --json", server.pin);
    for line in [
        format!("get {proxy}/file"),
        format!("put file {proxy}/copy --record-size 1500"),
    ] {
        let outcome = home.run(&format!("{line} {flags}"));
        assert_eq!(outcome.ok()["transport"], "tcpls");
        assert_has(&outcome.stderr, "carrying on over TCPLS");
        if cfg!(target_os = "linux") {
            assert_has(&outcome.stderr, "a proxy splits the TCP connection");
        }
    }
    assert!(home.read("www/copy") == content);
    home.fails(
        "unauthorized",
        &format!(
            "get {proxy}/file -o other --pin {} --transport tcpls",
            server.pin
        ),
    );
}

#[test]
fn a_download_fails_over_without_asking_again() {
    let (home, content) = home_with_file(3 * MIB);
    let server = home.serve("");
    let proxy = Proxy {
        share: 700_001,
        ..Proxy::default()
    }
    .to(server.address);
    let outcome = home.run(&format!(
        "get {proxy}/file --pin {} --transport tcpls --json -v",
        server.pin
    ));
    assert_eq!(outcome.ok()["bytes"], content.len());
    assert!(home.read("file") == content);
    assert!(
        outcome.stderr.matches("the TCP connection failed").count() >= 4,
        "{}",
        outcome.stderr
    );
    assert!(
        !outcome.stderr.contains("trying again"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_draining_server_still_takes_joins() {
    let (home, content) = home_with_file(8 * MIB);
    let server = home.serve("");
    let proxy = Proxy {
        share: 700_001,
        ..Proxy::default()
    }
    .to(server.address);
    // Nothing reads the pipe at first, so the download is under way when the signal comes.
    let mut get = home.command(&format!(
        "get {proxy}/file --pin {} --transport tcpls -o - --timeout 20",
        server.pin
    ));
    let mut get = get
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut pipe, mut received) = (get.stdout.take().unwrap(), vec![0]);
    pipe.read_exact(&mut received).unwrap();
    server.process.signal(rustix::process::Signal::TERM);
    server.process.await_message("finishing the requests");
    pipe.read_to_end(&mut received).unwrap();
    assert!(get.wait().unwrap().success() && received == content);
    server.process.wait().ok();
}

#[test]
fn when_udp_dies_in_mid_transfer_get_and_put_resume_over_tcpls() {
    let (home, content) = home_with_file(3 * MIB);
    let server = home.serve_uploads();
    for (line, copy) in [
        ("get ADDRESS/file", "file"),
        ("put file ADDRESS/copy", "www/copy"),
    ] {
        let relay = Relay::to(&server);
        relay.cut_after(MIB);
        let line = line.replace("ADDRESS", &relay.address.to_string());
        // Until UDP has died, the port is taken for TCP and refuses it.
        let tcp = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        tcp.set_reuse_address(true).unwrap();
        tcp.bind(&relay.address.into()).unwrap();
        let transfer = home.start(&format!(
            "{line} --pin {} --token-file token --timeout 9 --json",
            server.pin
        ));
        relay.await_cut();
        tcp.listen(8).unwrap();
        Proxy::default().serve(TcpListener::from(tcp), server.address);
        let report = transfer.wait().ok();
        assert_eq!(report["transport"], "tcpls");
        let over_tcp = report["paths"][0]["bytes"].as_u64().unwrap();
        assert!(over_tcp < 11 * MIB as u64 / 4, "it started over: {report}");
        assert!(home.read(copy) == content);
    }
}

#[test]
fn each_path_is_a_tcp_connection() {
    let (home, content) = home_with_file(16 * MIB);
    let server = home.serve("--scheduler round-robin");
    let second = Proxy::default().to(server.address);
    let paths = format!("--path 127.0.0.1 --path 127.0.0.1,{second}");
    let report = home.ok(&format!(
        "get {} --transport tcpls {paths}",
        server.at("/file")
    ));
    assert!(home.read("file") == content);
    let remotes = report["paths"]
        .as_array()
        .unwrap()
        .iter()
        .map(|path| path["remote"].as_str().unwrap());
    assert_eq!(
        remotes.collect::<Vec<_>>(),
        [server.address.to_string(), second.to_string()]
    );
}

#[test]
fn a_proxy_that_ends_tls_gets_http2_unless_tcpls_was_named() {
    let (home, content) = home_with_file(MIB);
    let server = home.serve("");
    let get = format!(
        "get {}/file --pin {}",
        terminating(&home, IDENTITY, "h2", server.address),
        server.pin
    );
    assert_has(
        &home.fails("connect", &format!("{get} --transport tcpls")),
        "does not speak TCPLS",
    );
    assert_eq!(home.ok(&get)["transport"], "tls");
    assert!(home.read("file") == content);
}

#[test]
fn perf_runs_over_tcpls_by_name_or_as_a_last_resort() {
    let home = Home::new();
    let server = home.server(&mut home.command("perf --serve"));
    let only_tcp = Proxy::default().to(server.address);
    for line in [
        format!("{} --transport tcpls", server.address),
        only_tcp.to_string(),
    ] {
        let report = home.ok(&format!(
            "perf {line} --pin {} --down 2MB --up 1MB --streams 3",
            server.pin
        ));
        assert_eq!(
            (&report["transport"], &report["bytes"]),
            (&"tcpls".into(), &3_000_000.into())
        );
    }
}

#[test]
fn a_server_declines_a_program_that_it_does_not_trust_and_the_download_goes_on() {
    let (home, content) = home_with_file(4 * MIB);
    home.write("controller.o", random(2, 9000));
    let server = home.serve("");
    let outcome = home.run(&format!(
        "get {} --transport tcpls --offer-ebpf controller.o --json",
        server.at("/file")
    ));
    outcome.ok();
    assert_has(&outcome.stderr, "is not trusted");
    assert!(home.read("file") == content);
}

#[test]
fn get_falls_back_against_openssl_s_server() {
    let (home, content) = home_with_file(100_000);
    let pin = home.serve("").pin.clone();
    let mut command = home.program("openssl");
    command.args([
        "s_server",
        "-accept",
        "127.0.0.1:0",
        "-WWW",
        "-naccept",
        "2",
        "-cert",
        IDENTITY,
    ]);
    let mut openssl = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .expect("openssl is installed");
    let mut lines = BufReader::new(openssl.stdout.take().unwrap()).lines();
    let address: SocketAddr = lines
        .find_map(|line| line.unwrap().strip_prefix("ACCEPT ")?.parse().ok())
        .unwrap();
    let outcome = home.run(&format!("get {address}/www/file --pin {pin} --json"));
    let _already_gone = openssl.kill();
    openssl.wait().unwrap();
    assert_eq!(outcome.ok()["transport"], "tls");
    assert!(home.read("file") == content);
}

#[test]
fn openssl_s_client_gets_http_from_the_same_port() {
    let (home, content) = home_with_file(100_000);
    let server = home.serve("");
    let mut command = home.program("openssl");
    command.args([
        "s_client",
        "-quiet",
        "-connect",
        &server.address.to_string(),
    ]);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let (mut openssl, mut response) = (command.spawn().expect("openssl is installed"), Vec::new());
    let request = b"GET /file HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
    openssl.stdin.take().unwrap().write_all(request).unwrap();
    openssl
        .stdout
        .take()
        .unwrap()
        .read_to_end(&mut response)
        .unwrap();
    openssl.wait().unwrap();
    assert!(response.starts_with(b"HTTP/1.1 200") && response.ends_with(&content));
}
