//! `serve` as any HTTP client sees it, and the TCP side of both ends.

use std::fs::File;
use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::proxy::Proxy;
use crate::support::relay::Relay;
use crate::support::wire::Client;
use crate::support::{Home, MIB, assert_has, random, snapshot};

const NOON: &str = "Thu, 01 Jan 1970 12:00:00 GMT";
const DAWN: &str = "Thu, 01 Jan 1970 06:00:00 GMT";

fn home_with_digits() -> Home {
    let home = Home::new();
    home.write("www/digits.txt", "0123456789");
    let file = File::options()
        .write(true)
        .open(home.path("www/digits.txt"))
        .unwrap();
    file.set_modified(UNIX_EPOCH + Duration::new(12 * 3600, 5))
        .unwrap();
    home
}

#[test]
fn ranges_and_conditions() {
    let home = home_with_digits();
    let server = home.serve("");
    let client = Client::new(&home, &server);
    let head = client.send("HEAD /digits.txt", &[], b"").unwrap();
    assert!(head.body.is_empty());
    for (name, value) in [
        ("content-length", Some("10")),
        ("content-type", Some("text/plain; charset=utf-8")),
        ("last-modified", Some(NOON)),
        (
            "alt-svc",
            Some(&format!("h3=\":{}\"; ma=86400", server.address.port())),
        ),
        ("repr-digest", None),
    ] {
        assert_eq!(head.field(name), value, "{name}");
    }
    let tag = head.field("etag").unwrap();
    for (fields, status) in [
        (format!("If-None-Match: \"other\", W/{tag}"), 304),
        (format!("If-Modified-Since: {NOON}"), 304),
        (format!("If-Modified-Since: {DAWN}"), 200),
        (
            format!("If-None-Match: \"other\"|If-Modified-Since: {NOON}"),
            200,
        ),
        (format!("If-Match: W/{tag}"), 412),
        (format!("If-Unmodified-Since: {DAWN}"), 412),
        (format!("If-Match: {tag}|If-Unmodified-Since: {DAWN}"), 200),
        (format!("Range: bytes=2-4|If-Range: {tag}"), 206),
        (format!("Range: bytes=2-4|If-Range: {DAWN}"), 200),
        ("Range: bytes=10-".into(), 416),
    ] {
        assert_eq!(
            client
                .get("/digits.txt", &fields.split('|').collect::<Vec<_>>())
                .status(),
            status,
            "{fields}"
        );
    }
    let part = client.get(
        "/digits.txt",
        &["Range: bytes=2-4", "Want-Repr-Digest: sha-256=1"],
    );
    assert_eq!(
        (&*part.text(), part.field("content-range")),
        ("234", Some("bytes 2-4/10"))
    );
    assert_eq!(
        part.field("repr-digest"),
        Some("sha-256=:hNiYd/DUBB77a/kaFvAkjy/Vc+avBcGflr7bn4gveII=:")
    );
    assert_eq!(
        client
            .send("DELETE /digits.txt", &[], b"")
            .unwrap()
            .field("allow"),
        Some("GET, HEAD")
    );
}

#[test]
fn folders_have_an_index_page_or_a_listing() {
    let home = home_with_digits();
    home.write("www/my site/index.html", "welcome");
    let server = home.serve("");
    let client = Client::new(&home, &server);
    assert_eq!(
        client.get("/my%20site", &[]).field("location"),
        Some("/my%20site/")
    );
    assert_eq!(
        client
            .get("/my%20site/", &["Accept: text/html, */*"])
            .text(),
        "welcome"
    );
    assert_eq!(client.get("/digits.txt/", &[]).status(), 404);
    assert_has(
        &client.get("/", &[]).text(),
        r#"<a href="my%20site/">my site/</a>"#,
    );
    let listing: Value =
        serde_json::from_slice(&client.get("/", &["Accept: application/json"]).body).unwrap();
    assert_eq!(
        listing["entries"][1],
        json!({ "name": "digits.txt", "type": "file", "size": 10, "modified": "43200.000000005" })
    );

    let without_files = home.server(&mut home.command("serve"));
    assert_eq!(
        Client::new(&home, &without_files).get("/", &[]).status(),
        404
    );
}

/// An address where neither QUIC nor TCPLS gets through.
fn tcp_only(server: SocketAddr) -> SocketAddr {
    Proxy {
        censors: true,
        ..Proxy::default()
    }
    .to(server)
}

#[test]
fn without_udp_trees_go_both_ways_over_http2_and_resume() {
    let home = Home::new();
    home.write("tree/large", random(1, 3 * MIB));
    (0..300)
        .for_each(|index| home.write(format!("tree/sub/{index}"), random(index, index as usize)));
    home.ok("token token");
    let cramped = home.server(&mut home.cramped("serve www --upload --token-file token"));
    let flags = format!("--pin {} --token-file token", cramped.pin);
    home.fails(
        "disk_full",
        &format!("put tree/large {}/copy/ {flags}", tcp_only(cramped.address)),
    );

    let server = home.serve_uploads();
    let remote = format!("{}/copy {flags} --json", tcp_only(server.address));
    for line in [format!("put -r tree {remote}"), format!("get -r {remote}")] {
        let outcome = home.run(&line);
        assert_eq!(outcome.ok()["transport"], "tls");
        assert_has(&outcome.stderr, "HTTP/2 over TCP");
        assert_eq!(
            outcome.stderr.contains("(1 resumed)"),
            line.starts_with("put")
        );
    }
    assert!(snapshot(&home.path("copy")) == snapshot(&home.path("tree")));
}

#[test]
fn a_signal_lets_the_requests_under_way_finish() {
    for signal in [Signal::INT, Signal::TERM] {
        let (home, content) = (Home::new(), random(1, 8 * MIB));
        home.write("www/file", &content);
        let mut server = home.serve("");
        let relay = Relay::to(&server);
        relay.cut_after(MIB);
        let get = home.start(&format!("get {} --json", relay.at("/file")));
        relay.await_cut();
        server.process.signal(signal);
        server.process.await_message("finishing the requests");
        assert!(!server.process.has_ended());
        relay.mend();
        assert_eq!(get.wait().ok()["files"][0]["status"], "downloaded");
        assert!(home.read("file") == content);
        server.process.wait().ok();
    }
}

#[test]
fn a_listing_heeds_conditions_and_no_file_is_dated_in_the_future() {
    let home = home_with_digits();
    let tomorrow = std::time::SystemTime::now() + Duration::from_secs(24 * 3600);
    let file = File::open(home.path("www/digits.txt")).unwrap();
    file.set_modified(tomorrow).unwrap();
    let server = home.serve("");
    let client = Client::new(&home, &server);
    for (condition, status) in [
        ("If-Match: \"other\"", 412),
        ("If-Match: *", 200),
        ("If-None-Match: \"other\"", 200),
        ("If-None-Match: *", 304),
    ] {
        assert_eq!(
            client.get("/", &[condition]).status(),
            status,
            "{condition}"
        );
    }
    let response = client.get("/digits.txt", &[]);
    let date = |name| httpdate::parse_http_date(response.field(name).unwrap()).unwrap();
    assert!(date("last-modified") <= date("date"));
}
