//! `put`, for single files, and PUT from other clients.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::support::proxy::terminating;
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

#[test]
fn an_upload_resumes_where_trailers_do_not_get_through() {
    let (home, content) = home_with_file(MIB);
    home.ok("token token");
    let cramped = home.server(&mut home.cramped("serve www --upload --token-file token"));
    home.fails("disk_full", &put(cramped.at("/file")));
    let (held, server) = (home.size(PARTIAL), home.serve_uploads());
    let proxy = terminating(
        &home,
        "home/data/ebbtide/identity.pem",
        "http/1.1",
        server.address,
    );
    let report = home.ok(&put(format!("{proxy}/file --pin {}", server.pin)));
    assert_eq!(report["files"][0]["status"], "resumed");
    assert_eq!(report["bytes"], MIB - held + 1);
    assert!(home.read("www/file") == content);
}

#[test]
fn a_refused_put_leaves_nothing() {
    let home = Home::new();
    let server = home.serve_uploads();
    let client = Client::new(&home, &server).with_token(&home, "token");
    let coded = client.put("/file", &["Content-Encoding: gzip"], b"");
    assert_eq!(
        (coded.status(), coded.field("accept-encoding")),
        (415, Some("identity"))
    );
    let coded = client.send(
        "PUT /file",
        &["Transfer-Encoding: gzip, chunked"],
        b"0\r\n\r\n",
    );
    assert_eq!(coded.unwrap().status(), 501);
    for (target, condition) in [
        ("/new/file", "If-Match: *"),
        ("/new/", "If-Match: *"),
        ("/", "If-None-Match: *"),
    ] {
        assert_eq!(client.put(target, &[condition], b"").status(), 412);
    }
    assert!(home.names("www").is_empty());
}

/// With no length, only HTTP/2's own end of the stream says that the content is whole.
#[tokio::test]
async fn a_put_that_http2_cancels_is_not_stored() {
    let home = Home::new();
    let server = home.serve_uploads();
    let mut tls = Client::new(&home, &server).config();
    tls.alpn_protocols = vec!["h2".into()];
    let stream = tokio::net::TcpStream::connect(server.address)
        .await
        .unwrap();
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(tls));
    let stream = connector.connect("localhost".try_into().unwrap(), stream);
    let (mut client, connection) = h2::client::handshake(stream.await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    let await_partial = async |size| {
        let reached = async {
            while home.size(PARTIAL) != size {
                tokio::time::sleep(std::time::Duration::from_millis(4)).await;
            }
        };
        let deadline = std::time::Duration::from_secs(180);
        tokio::time::timeout(deadline, reached).await.unwrap();
    };
    for reason in [h2::Reason::CANCEL, h2::Reason::NO_ERROR] {
        let request = http::Request::put("https://localhost/file").header(
            "authorization",
            format!("Bearer {}", home.text("token").trim()),
        );
        client = client.ready().await.unwrap();
        let (_response, mut body) = client
            .send_request(request.body(()).unwrap(), false)
            .unwrap();
        body.send_data("half".into(), false).unwrap();
        await_partial(4).await;
        body.send_reset(reason);
        await_partial(0).await;
        assert!(home.names("www").is_empty());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_that_hides_its_size_does_not_arrive_empty() {
    let home = Home::new();
    let server = home.serve_uploads();
    let line = format!("put /proc/version {} --token-file token", server.at("/"));
    assert_has(&home.fails("io", &line), "content but no size");
    assert!(home.names("www").is_empty());
}
