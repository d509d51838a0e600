//! `put`, for single files, and PUT from other clients.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::support::relay::Relay;
use crate::support::wire::Client;
use crate::support::{Home, MIB, Process, assert_has, random, wait_for};

const SIZE: usize = 4 * MIB;
const PARTIAL: &str = "www/.file.ebbtide-part";

fn home_with_file(size: usize) -> (Home, Vec<u8>) {
    let (home, content) = (Home::new(), random(1, size));
    home.write("file", &content);
    (home, content)
}

fn put(target: String) -> String {
    format!("put file {target} --token-file token")
}

/// An upload that is stuck partway, until the relay is mended.
fn stuck(home: &Home, relay: &Relay, flags: &str) -> Process {
    relay.cut_after(2 * MIB);
    let process = home.start(&format!("{} --json {flags}", put(relay.at("/file"))));
    relay.await_cut();
    wait_for("content to arrive", || {
        (home.size(PARTIAL) > 100).then_some(())
    });
    process
}

#[test]
fn a_file_arrives_with_its_time_and_replaces_another_only_with_consent() {
    for size in [0, 10, SIZE] {
        let (home, content) = home_with_file(size);
        let server = home.serve_uploads();
        let report = home.ok(&put(server.at("/new/folder/")));
        assert_eq!(
            (&report["bytes"], &report["files"][0]["status"]),
            (&size.into(), &"uploaded".into())
        );
        assert!(home.read("www/new/folder/file") == content);
        let modified = |path| fs::metadata(home.path(path)).unwrap().modified().unwrap();
        assert_eq!(modified("www/new/folder/file"), modified("file"));

        home.write("www/taken", "theirs");
        assert_has(&home.fails("exists", &put(server.at("/taken"))), "--force");
        assert_has(
            &home.fails("http", &put(server.at("/new --force"))),
            "in the way",
        );
        assert_eq!(home.text("www/taken"), "theirs");
        home.ok(&put(server.at("/taken --force")));
        assert!(home.read("www/taken") == content);
        assert_eq!(home.names("www"), ["new", "taken"]);
    }
}

#[test]
fn an_upload_needs_the_flag_and_a_token() {
    let (home, _) = home_with_file(SIZE);
    let open = home.serve_uploads();
    home.fails("unauthorized", &format!("put file {}", open.at("/")));
    home.fails("not_found", &format!("put absent {}", open.at("/")));
    let closed = home.serve("--token-file token");
    assert_has(&home.fails("http", &put(closed.at("/"))), "--upload");
    assert!(home.names("www").is_empty());
}

#[test]
fn a_full_disk_on_the_server_is_named_and_the_upload_resumes_once_there_is_room() {
    let (home, content) = home_with_file(SIZE);
    home.ok("token token");
    home.write("www/file", "theirs");
    let cramped = home.server(&mut home.cramped("serve www --upload --token-file token"));
    assert_has(
        &home.fails("disk_full", &put(cramped.at("/file --force"))),
        "disk is full",
    );
    assert_eq!(home.text("www/file"), "theirs");
    drop(cramped);

    let (held, server) = (home.size(PARTIAL), home.serve_uploads());
    assert!(held > 0);
    assert_eq!(
        home.ok(&put(server.at("/file --force")))["bytes"],
        SIZE - held
    );
    assert!(home.read("www/file") == content);
}

#[test]
fn an_upload_outlives_a_restart_of_the_server() {
    let (home, content) = home_with_file(SIZE);
    let server = home.serve_uploads();
    let relay = Relay::to(&server);
    let process = stuck(&home, &relay, "--timeout 15");
    drop(server);
    let server = home.serve_uploads();
    relay.switch_to(&server);
    relay.mend();
    assert_eq!(process.wait().ok()["files"][0]["status"], "resumed");
    assert!(home.read("www/file") == content);
}

#[test]
fn a_source_that_changes_under_way_is_sent_anew() {
    let (home, _) = home_with_file(32 * MIB);
    let server = home.serve_uploads();
    let relay = Relay::to(&server);
    let process = stuck(&home, &relay, "");
    let new = random(2, 32 * MIB);
    File::options()
        .write(true)
        .open(home.path("file"))
        .unwrap()
        .write_all_at(&new, 0)
        .unwrap();
    relay.mend();
    assert_eq!(process.wait().ok()["files"][0]["status"], "uploaded");
    assert!(home.read("www/file") == new);
}

#[test]
fn a_damaged_partial_upload_fails_the_digest_and_is_sent_anew() {
    let (home, content) = home_with_file(SIZE);
    let server = home.serve_uploads();
    let relay = Relay::to(&server);
    drop(stuck(&home, &relay, ""));
    File::options()
        .write(true)
        .open(home.path(PARTIAL))
        .unwrap()
        .write_all_at(&[!content[5]], 5)
        .unwrap();
    let report = home.ok(&put(server.at("/file")));
    assert!(report["bytes"].as_u64().unwrap() > SIZE as u64);
    assert!(home.read("www/file") == content);
}

#[test]
fn a_plain_put_is_whole_or_nothing() {
    let home = Home::new();
    let server = home.serve_uploads();
    let client = Client::new(&home, &server).with_token(&home, "token");
    assert_eq!(client.put("/file", &[], b"one").status(), 201);
    let tag = format!(
        "If-Match: {}",
        client.get("/file", &[]).field("etag").unwrap()
    );
    assert_eq!(client.put("/file", &[&tag], b"two").status(), 204);
    let wrong_digest = format!("Repr-Digest: sha-256=:{}=:", "A".repeat(43));
    for (fields, status) in [
        (&[&*tag][..], 412),
        (&["If-None-Match: *"], 412),
        (&[&wrong_digest], 422),
        (&["Content-Range: bytes 1-3/4"], 400),
        (
            &["Content-Range: bytes 1-3/4", "Ebbtide-Upload: unknown"],
            416,
        ),
    ] {
        assert_eq!(
            client.put("/file", fields, b"bad").status(),
            status,
            "{fields:?}"
        );
    }
    let unfinished = client.begin("PUT /file", &["Content-Length: 100"], b"short");
    wait_for("the upload to begin", || {
        (home.size(PARTIAL) == 5).then_some(())
    });
    drop(unfinished);
    wait_for("the upload to be cleared away", || {
        (home.names("www") == ["file"]).then_some(())
    });
    assert_eq!(home.text("www/file"), "two");

    client
        .send(
            "PUT /file",
            &["Transfer-Encoding: chunked"],
            b"2\r\nth\r\n3\r\nree\r\n0\r\n\r\n",
        )
        .unwrap();
    assert_eq!(home.text("www/file"), "three");
}
