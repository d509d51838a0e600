//! The tool at its bounds. The figures are those of `limits.rs`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;

use crate::support::wire::{Client, Mock, response};
use crate::support::{Home, MIB, Server, assert_has, wait_for};

/// A listing of `entries`, padded to `len` bytes.
fn listing(entries: &str, len: usize) -> Vec<u8> {
    let mut json = format!(r#"{{"version":1,"entries":[{entries}]}}"#).into_bytes();
    json.extend(vec![b' '; len.saturating_sub(json.len())]);
    response(200, &["Content-Type: application/json"], json)
}

fn entry(name: &str, kind: &str) -> String {
    format!(r#"{{"name":"{name}","type":"{kind}","size":0,"modified":"1"}}"#)
}

#[test]
fn a_large_listing_is_fetched_again_by_itself_and_an_endless_one_is_refused() {
    let home = Home::new();
    let mock = Mock::new(&home, |request| {
        listing("", request.target().trim_matches('/').parse().unwrap())
    });
    let get = |len: usize| format!("get -r {} -o copy", mock.at(&format!("/{len}/")));
    for (len, requests) in [(256 << 10, 1), ((256 << 10) + 1, 1 + 2)] {
        home.ok(&get(len));
        assert_eq!(mock.requests().len(), requests);
    }
    assert_has(
        &home.fails("protocol", &get(100 * MIB + 1)),
        "too large a listing",
    );
}

#[test]
fn a_listing_of_too_many_entries_is_refused_before_it_is_parsed() {
    let home = Home::new();
    let mock = Mock::new(&home, |_| listing(&"[],".repeat(3_000_000), 0));
    let refusal = home.fails("protocol", &format!("get -r {} -o copy", mock.at("/")));
    assert_has(&refusal, "too many entries");
}

#[test]
fn folders_inside_folders_come_to_an_end() {
    let home = Home::new();
    let mock = Mock::new(&home, |_| listing(&entry("a", "folder"), 0));
    let refusal = home.fails("protocol", &format!("get -r {} -o copy", mock.at("/")));
    assert_has(&refusal, "over 256 folders deep");
    assert_eq!(mock.requests().len(), 1 + 256);
}

#[test]
fn long_paths_fill_the_budget_of_a_tree_before_any_file_is_fetched() {
    let home = Home::new();
    let files = vec![entry("a", "file"); 25_000].join(",");
    let mock = Mock::new(&home, move |_| listing(&files, 0));
    let url = mock.at(&format!("/{}/", "a".repeat(30_000)));
    assert_has(
        &home.fails("protocol", &format!("get -r {url} -o copy")),
        "too many entries",
    );
    assert!(
        mock.requests()
            .iter()
            .all(|one| one.target().ends_with('/'))
    );
}

#[test]
fn http_1_takes_six_connections_and_twenty_failures_are_shown() {
    let (home, counts) = (Home::new(), Arc::new([const { AtomicUsize::new(0) }; 2]));
    let shared = counts.clone();
    let mock = Mock::concurrent(&home, move |_| {
        let [waiting, peak] = &*shared;
        peak.fetch_max(waiting.fetch_add(1, SeqCst) + 1, SeqCst);
        wait_for("six requests", || (peak.load(SeqCst) >= 6).then_some(()));
        // Time for a seventh to show.
        std::thread::sleep(Duration::from_millis(50));
        waiting.fetch_sub(1, SeqCst);
        response(404, &[], "")
    });
    let urls = String::from_iter((1..25).map(|n| format!(" {}/{n}", mock.address)));
    let outcome = home.run(&format!("get {}{urls} --json", mock.at("/0")));
    assert_eq!(counts[1].load(SeqCst), 6);
    assert_eq!(outcome.stderr.matches("404 Not Found").count(), 20);
    assert_has(&outcome.stderr, "25 of 25 files");
    assert_eq!(outcome.json()["files"].as_array().unwrap().len(), 25);
}

#[test]
fn a_flag_that_names_a_huge_file_is_refused() {
    let home = Home::new();
    let server = home.serve("");
    for (flag, len, kind, cause) in [
        (
            "--token-file",
            16 * MIB,
            "credentials",
            "too large to hold credentials",
        ),
        (
            "--transport tcpls --offer-ebpf",
            250 << 10,
            "usage",
            "is over 250",
        ),
    ] {
        home.write("huge", vec![b'\n'; len + 1]);
        assert_has(
            &home.fails(kind, &format!("get {} {flag} huge", server.at("/file"))),
            cause,
        );
    }
}

#[test]
fn oversized_hellos_and_headers_are_refused_over_tcp() {
    let home = Home::new();
    home.write("www/file", "text");
    let server = home.serve("");
    // Records of one byte each, of a hello that would take 390 kB in them.
    let hello = [1, 0, 0xff, 0xf0].into_iter().chain([0; 30_000]);
    let mut stream = TcpStream::connect(server.address).unwrap();
    let _cut_off = stream.write_all(&Vec::from_iter(
        hello.flat_map(|byte| [22, 3, 1, 0, 1, byte]),
    ));
    // Well before the handshake's deadline, which would close it too.
    stream
        .set_read_timeout(Some(Duration::from_secs(5)))
        .unwrap();
    let outcome = stream.read_to_end(&mut Vec::new());
    assert!(!outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));

    let client = Client::new(&home, &server);
    let get = |len| client.send("GET /file", &[&format!("Cookie: {}", "a".repeat(len))], b"");
    assert_eq!(get(60_000).unwrap().status(), 200);
    assert!(get(MIB).is_none_or(|refusal| refusal.status() == 431));
}

/// How many requests a client may open before it must wait.
async fn streams_allowed(home: &Home, server: &Server) -> usize {
    let mut config = ebbtide::ClientConfig::new(Client::new(home, server).config().into()).unwrap();
    config.alpn(&[ebbtide_h3::ALPN]);
    let endpoint = ebbtide::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
    let connection = endpoint
        .connect_with(config, server.address, "localhost")
        .unwrap()
        .await
        .unwrap();
    let open = || tokio::task::unconstrained(connection.open_bi()).now_or_never();
    Vec::from_iter(std::iter::from_fn(open).map(Result::unwrap)).len()
}

#[tokio::test]
async fn a_connection_has_only_so_many_requests_or_tunnels() {
    let (home, target) = (
        Home::new(),
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    home.ok("token token");
    let tunnels = format!(
        "--token-file token --allow {}",
        target.local_addr().unwrap()
    );
    for (flags, allowed) in [("", 1024), (&tunnels, 4096)] {
        assert_eq!(streams_allowed(&home, &home.serve(flags)).await, allowed);
    }
}

#[test]
fn http_2_announces_its_limits() {
    let home = Home::new();
    let server = home.serve("");
    let mut config = Client::new(&home, &server).config();
    config.alpn_protocols = vec![b"h2".into()];
    let tls = rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap());
    let mut stream =
        rustls::StreamOwned::new(tls.unwrap(), TcpStream::connect(server.address).unwrap());
    stream
        .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        .unwrap();
    let mut head = [0; 9];
    stream.read_exact(&mut head).unwrap();
    let mut settings = vec![0; head[2].into()];
    stream.read_exact(&mut settings).unwrap();
    // RFC 9113, section 6.5.2: streams, a stream's window, and a header section.
    for (id, value) in [(3, 1024u32), (4, 16 << 20), (6, 16 << 10)] {
        let setting = [&[0, id][..], &value.to_be_bytes()].concat();
        assert!(settings.chunks(6).any(|one| one == setting), "{settings:?}");
    }
}

#[test]
fn a_client_that_never_reads_cannot_keep_a_server_from_stopping() {
    let home = Home::new();
    std::fs::File::create(home.path("www/file"))
        .unwrap()
        .set_len(1 << 30)
        .unwrap();
    let server = home.serve("--drain-timeout 0.2");
    let mut unread = Client::new(&home, &server)
        .begin("GET /file", &[], b"")
        .unwrap();
    unread.read_exact(&mut [0]).unwrap();
    server.process.signal(rustix::process::Signal::TERM);
    assert_has(&server.process.wait().stderr, "have been cut off");
}
