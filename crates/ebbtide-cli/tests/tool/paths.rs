//! `--path`, `--scheduler`, and servers with several addresses.

use std::net::{SocketAddr, UdpSocket};

use ebbtide::{Endpoint, ServerConfig, TransportConfig};
use serde_json::Value;

use crate::support::relay::Relay;
use crate::support::*;

const SIZE: usize = 4 * MIB;
/// On loopback the default scheduler needs no second path, and the first one's head start in MTU
/// discovery would outweigh the turns.
const EVENLY: &str = "--scheduler round-robin --max-udp-payload 1452";

/// Each path's two addresses and its bytes.
fn paths(report: &Value) -> Vec<(SocketAddr, SocketAddr, usize)> {
    let address = |value: &Value| value.as_str().unwrap().parse().unwrap();
    let read = |path: &Value| {
        let bytes = path["bytes"].as_u64().unwrap() as usize;
        (address(&path["local"]), address(&path["remote"]), bytes)
    };
    report["paths"]
        .as_array()
        .unwrap()
        .iter()
        .map(read)
        .collect()
}

#[track_caller]
fn assert_shared_by_two(report: &Value) {
    let paths = paths(report);
    assert_eq!(paths.len(), 2, "{report}");
    // More than opening a path takes. The shares depend on how the windows happen to grow.
    assert!(paths.iter().all(|path| path.2 > 16 << 10), "{report}");
    assert!(paths.iter().map(|path| path.2).sum::<usize>() > SIZE);
}

fn home_with_file() -> Home {
    let home = Home::new();
    home.write("www/file", random(1, SIZE));
    home
}

#[test]
fn get_put_and_perf_share_their_bytes_among_the_paths() {
    let home = home_with_file();
    home.ok("token token");
    let both = format!("--token-file token {EVENLY}");
    let flags = format!("{both} --path 127.0.0.1 --path lo");
    let server = home.serve(&format!("--upload {both}"));
    assert_shared_by_two(&home.ok(&format!("get {} {flags}", server.at("/file"))));
    assert_shared_by_two(&home.ok(&format!("put file {} {flags}", server.at("/copy"))));
    assert!(home.read("www/copy") == home.read("www/file"));

    let server = home.server(&mut home.command(&format!("perf --serve {both}")));
    assert_shared_by_two(&home.ok(&format!("perf {} --down {SIZE} {flags}", server.at(""))));
}

#[test]
fn a_lone_path_shows_its_true_address() {
    let home = home_with_file();
    let server = home.serve("");
    let [(local, remote, _)] = paths(&home.ok(&format!("get {}", server.at("/file"))))[..] else {
        panic!("not one path");
    };
    assert_eq!((local.ip(), remote), (server.address.ip(), server.address));
}

#[test]
fn a_second_listening_address_is_announced_and_used() {
    let home = home_with_file();
    let server = home.serve(&format!("--listen [::1]:0 {EVENLY}"));
    for flags in ["", "--path 127.0.0.1 --path ::1"] {
        let report = home.ok(&format!("get {} --force {flags}", server.at("/file")));
        assert_shared_by_two(&report);
        assert!(paths(&report)[1].0.is_ipv6(), "{report}");
    }
    let report = home.ok(&format!("get {} -f --path 127.0.0.1", server.at("/file")));
    assert_eq!(paths(&report).len(), 1);
}

#[test]
fn a_backup_rests_until_the_other_path_is_cut() {
    let home = home_with_file();
    let server = home.serve(EVENLY);
    let relay = Relay::to(&server);
    relay.cut_after(SIZE / 2);
    let direct = server.address;
    let flags = format!("--path lo,{direct},backup --path 127.0.0.1 -v --json");
    let outcome = home.run(&format!("get {} {flags}", relay.at("/file")));
    let report = outcome.ok();
    assert!(relay.is_cut() && home.read("file") == home.read("www/file"));
    assert_eq!(outcome.stderr.matches("connected to").count(), 1);
    assert_shared_by_two(&report);
}

#[test]
fn a_dead_or_missing_first_path_does_not_stop_the_others() {
    let home = home_with_file();
    let (server, silent) = (home.serve(""), UdpSocket::bind("127.0.0.1:0").unwrap());
    let dead = silent.local_addr().unwrap();
    let flags = format!("--path ebbtide-none --path lo,{dead} --path lo --transport v1 --json");
    let outcome = home.run(&format!("get {} {flags}", server.at("/file")));
    let [(_, remote, _)] = paths(&outcome.ok())[..] else {
        panic!("not one path: {}", outcome.json());
    };
    assert_eq!(remote, server.address);
    assert_has(&outcome.stderr, "cannot use the path ebbtide-none yet");
}

#[tokio::test]
async fn a_server_without_multipath_gets_one_path_and_a_notice() {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let chain = vec![identity.cert.der().clone()];
    let mut config = ServerConfig::with_single_cert(chain, identity.signing_key.into()).unwrap();
    let transport = TransportConfig::default().max_paths(1).clone();
    config.alpn(&[b"perf"]).transport_config(transport.into());
    let server = Endpoint::server(config, "127.0.0.1:0".parse().unwrap()).unwrap();
    let address = server.local_addr().unwrap();

    let line = format!("perf {address} --up 1k --insecure --path lo --path 127.0.0.1 --json");
    let client = tokio::task::spawn_blocking(move || Home::new().run(&line));
    let connection = server.accept().await.unwrap().await.unwrap();
    let (mut send, mut recv) = connection.accept_bi().await.unwrap();
    recv.read_to_end(MIB).await.unwrap();
    send.finish().unwrap();
    let outcome = client.await.unwrap();
    assert_eq!(paths(&outcome.ok()).len(), 1);
    assert_has(&outcome.stderr, "does not speak multipath; using only");
}

#[test]
fn losing_every_path_is_a_clear_error() {
    let home = home_with_file();
    let server = home.serve("");
    let relays = [Relay::to(&server), Relay::to(&server)];
    relays.iter().for_each(|relay| relay.cut_after(MIB));
    let line = format!(
        "get {} --timeout 4 --path lo --path lo,{}",
        relays[0].at("/file"),
        relays[1].address
    );
    assert_has(&home.fails("timeout", &line), "no path to");
    assert!(!home.path("file").exists());
}

#[test]
fn unusable_paths_are_refused_with_their_reason() {
    let home = home_with_file();
    let server = home.serve("");
    let get = |flags: &str| format!("get {} {flags}", server.at("/file"));
    let message = home.fails("connect", &get("--path ebbtide-none --path ::1"));
    assert_has(&message, "ebbtide-none: No such device");
    assert_has(&message, "::1: the addresses are of different IP families");
    assert_has(&home.fails("usage", &get("--path lo,4433")), "--path");
    assert_has(&home.fails("usage", &get("--scheduler best")), "lowest-rtt");
    assert_has(
        &home.fails("usage", &get(&"--path lo ".repeat(9))),
        "8 paths",
    );
}
