//! `get`, for single files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use rustix::process::Signal;

use crate::support::relay::Relay;
use crate::support::wire::{Mock, response};
use crate::support::{Home, MIB, Process, assert_has, random, wait_for};

const SIZE: usize = 4 * MIB;
const PARTIAL: &str = ".file.ebbtide-part";

fn home_with_file(size: usize) -> (Home, Vec<u8>) {
    let (home, content) = (Home::new(), random(1, size));
    home.write("www/file", &content);
    (home, content)
}

/// A download that is stuck partway, until the relay is mended.
fn stuck(home: &Home, relay: &Relay, flags: &str) -> Process {
    relay.cut_after(2 * MIB);
    let get = home.start(&format!("get {} --json {flags}", relay.at("/file")));
    relay.await_cut();
    wait_for("content to arrive", || {
        (home.size(PARTIAL) > 100).then_some(())
    });
    get
}

fn abandon(home: &Home, relay: &Relay) {
    drop(stuck(home, relay, ""));
    relay.mend();
}

#[test]
fn a_file_arrives_whole_on_every_transport_and_cipher() {
    let (home, content) = home_with_file(SIZE + 1);
    let server = home.serve("");
    for (asked, used, cipher) in [
        ("auto", "reverso", "aes128"),
        ("reverso", "reverso", "chacha20"),
        ("v1", "v1", "aes256"),
        ("v2", "v2", "aes128"),
        ("tcpls", "tcpls", "aes256"),
        ("tcpls", "tcpls", "chacha20"),
    ] {
        let report = home.ok(&format!(
            "get {} --transport {asked} --cipher {cipher}",
            server.at("/file")
        ));
        assert!(home.read("file") == content);
        assert_eq!(
            [
                &report["transport"],
                &report["cipher"],
                &report["key_exchange"]
            ],
            [used, cipher, "X25519MLKEM768"]
        );
        assert_eq!(
            [&report["bytes"], &report["files"][0]["bytes"]],
            [content.len(); 2]
        );
        assert_eq!(
            [&report["files"][0]["path"], &report["files"][0]["status"]],
            ["file", "downloaded"]
        );
        assert!(report["paths"][0]["bytes"].as_u64().unwrap() > content.len() as u64);
        let modified = |path| fs::metadata(home.path(path)).unwrap().modified().unwrap();
        assert_eq!(modified("file"), modified("www/file"));
        assert_eq!(home.names(""), ["file", "home", "www"]);
        fs::remove_file(home.path("file")).unwrap();
    }
}

#[test]
fn a_client_insists_on_its_cipher() {
    let (home, _) = home_with_file(1);
    let server = home.serve("--cipher aes256");
    assert_has(
        &home.fails(
            "connect",
            &format!("get {} --cipher chacha20", server.at("/file")),
        ),
        "--cipher",
    );
    assert_eq!(
        home.ok(&format!("get {}", server.at("/file")))["cipher"],
        "aes256"
    );
}

#[test]
fn several_urls_go_into_a_folder_or_in_order_to_stdout() {
    let (home, content) = home_with_file(SIZE);
    home.write("www/small", "small");
    let server = home.serve("-v");
    let urls = format!(
        "{} {}/small --transport v1",
        server.at("/file"),
        server.address
    );
    home.ok(&format!("get {urls} -o into"));
    assert_eq!(home.names("into"), ["file", "small"]);
    let log = server.process.stderr();
    let peers: Vec<_> = log
        .lines()
        .filter_map(|line| line.split_once(" GET "))
        .map(|(peer, _)| peer)
        .collect();
    assert!(peers.len() == 2 && peers[0] == peers[1], "{log}");

    let piped = home.run(&format!("get {urls} -o - -q"));
    assert!(piped.stdout == [&content[..], b"small"].concat() && piped.stderr.is_empty());
}

#[test]
fn an_existing_file_is_touched_only_with_consent_and_keeps_its_permissions() {
    let (home, content) = home_with_file(SIZE);
    let server = home.serve("");
    home.write("file", "mine");
    fs::set_permissions(home.path("file"), Permissions::from_mode(0o400)).unwrap();
    assert_has(
        &home.fails("exists", &format!("get {}", server.at("/file"))),
        "--force",
    );
    assert_has(
        &home.fails(
            "not_found",
            &format!("get {} -o file --force", server.at("/absent")),
        ),
        "404",
    );
    home.write("www/sub/a", "");
    assert_has(
        &home.fails("http", &format!("get {}", server.at("/sub"))),
        "-r",
    );
    assert_eq!(
        (home.text("file"), home.names("").len()),
        ("mine".into(), 3)
    );

    home.ok(&format!("get {} --force", server.at("/file")));
    assert!(home.read("file") == content);
    assert_eq!(
        fs::metadata(home.path("file"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o400
    );
}

#[test]
fn a_full_disk_is_named_and_the_download_resumes_once_there_is_room() {
    let (home, content) = home_with_file(SIZE);
    let server = home.serve("");
    let line = format!("get {} --force", server.at("/file"));
    home.write("file", "mine");
    assert_has(
        &home
            .spawn(&mut home.cramped(&format!("{line} --json")))
            .wait()
            .failed("disk_full"),
        "room",
    );
    assert_eq!(home.text("file"), "mine");
    let held = home.size(PARTIAL);
    assert!(held > 0);
    assert_eq!(home.ok(&line)["bytes"], SIZE - held);
    assert!(home.read("file") == content);
    if cfg!(target_os = "linux") {
        assert_has(
            &home.fails("disk_full", &format!("{line} -o /dev/full")),
            "disk is full",
        );
    }
}

#[test]
fn a_download_outlives_a_restart_of_the_server() {
    let (home, content) = home_with_file(SIZE);
    let server = home.serve("");
    let relay = Relay::to(&server);
    let get = stuck(&home, &relay, "--timeout 15");
    home.fails("busy", &format!("get {}", server.at("/file")));
    drop(server);
    let server = home.serve("");
    relay.switch_to(&server);
    relay.mend();
    let report = get.wait().ok();
    assert_eq!(
        (&report["bytes"], &report["files"][0]["status"]),
        (&SIZE.into(), &"resumed".into())
    );
    assert!(home.read("file") == content);
}

#[test]
fn a_stall_or_a_signal_ends_the_run_and_keeps_its_progress() {
    let (home, content) = home_with_file(2 * SIZE);
    let server = home.serve("");
    let relay = Relay::to(&server);
    stuck(&home, &relay, "--timeout 3").wait().failed("timeout");
    let get = stuck(&home, &relay, "");
    get.signal(Signal::INT);
    get.wait().failed("interrupted");
    relay.mend();
    let held = home.size(PARTIAL);
    assert_eq!(
        home.ok(&format!("get {}", relay.at("/file")))["bytes"],
        content.len() - held
    );
    assert!(home.read("file") == content);
}

#[test]
fn a_source_that_changed_is_fetched_anew_even_with_its_old_size_and_time() {
    let (home, mut content) = home_with_file(SIZE);
    let server = home.serve("");
    let relay = Relay::to(&server);
    abandon(&home, &relay);
    let source = File::options()
        .write(true)
        .open(home.path("www/file"))
        .unwrap();
    let modified = source.metadata().unwrap().modified().unwrap();
    content[0] ^= 1;
    source.write_all_at(&content[..1], 0).unwrap();
    source.set_modified(modified).unwrap();
    assert_eq!(
        home.ok(&format!("get {}", relay.at("/file")))["bytes"],
        SIZE
    );
    assert!(home.read("file") == content);
}

#[test]
fn a_damaged_partial_file_fails_the_digest_and_is_fetched_anew() {
    let (home, content) = home_with_file(SIZE);
    let server = home.serve("");
    let relay = Relay::to(&server);
    abandon(&home, &relay);
    File::options()
        .write(true)
        .open(home.path(PARTIAL))
        .unwrap()
        .write_all_at(&[!content[5]], 5)
        .unwrap();
    let outcome = home.run(&format!("get {} --json", relay.at("/file")));
    outcome.ok();
    assert_has(&outcome.stderr, "failed its check");
    assert!(home.read("file") == content);
}

#[test]
fn a_file_that_changes_or_shrinks_under_way_never_arrives_mixed() {
    for new_size in [32 * MIB, MIB] {
        let (home, old) = home_with_file(32 * MIB);
        let server = home.serve("");
        let (saving, piping) = (Relay::to(&server), Relay::to(&server));
        let save = stuck(&home, &saving, "");
        piping.cut_after(MIB);
        let pipe = home.start(&format!("get {} -o -", piping.at("/file")));
        piping.await_cut();

        let new = random(2, new_size);
        let source = File::options()
            .write(true)
            .open(home.path("www/file"))
            .unwrap();
        source
            .write_all_at(&new, 0)
            .and_then(|()| source.set_len(new_size as u64))
            .unwrap();
        saving.mend();
        piping.mend();
        save.wait().ok();
        assert!(home.read("file") == new);
        let piped = pipe.wait();
        assert!(
            !piped.status.success() && old.starts_with(&piped.stdout),
            "{}",
            piped.stderr
        );
        assert_has(&piped.stderr, "cut short");
    }
}

#[test]
fn a_server_without_http3_is_reached_over_tcp_through_its_redirects() {
    let home = Home::new();
    let mock = Mock::new(&home, |request| match request.target() {
        "/start" => response(302, &["Location: deeper/.profile"], ""),
        "/deeper/.profile" => response(
            200,
            &["Content-Disposition: attachment; filename=x"],
            "content",
        ),
        "/plain" => response(301, &["Location: http://127.0.0.1/"], ""),
        _ => response(307, &["Location: /loop"], ""),
    });
    let outcome = home.run(&format!("get {} --json", mock.at("/start")));
    assert_eq!(outcome.ok()["transport"], "tls");
    assert_has(&outcome.stderr, "HTTP/1.1 over TCP");
    assert_has(
        &home.fails("http", &format!("get {}", mock.at("/plain"))),
        "https",
    );
    assert_has(
        &home.fails("http", &format!("get {}", mock.at("/loop"))),
        "more than 10",
    );
    home.fails(
        "connect",
        &format!(
            "get {} -o named --transport v1 --timeout 1",
            mock.at("/start")
        ),
    );
    assert_eq!(
        (home.names(""), home.text("start")),
        (
            vec!["mock.pem".into(), "start".into(), "www".into()],
            "content".into()
        )
    );
}

#[test]
fn a_response_that_is_always_cut_short_never_gets_the_final_name() {
    let home = Home::new();
    let mock = Mock::new(&home, |_| {
        let mut whole = response(200, &[], [7; 1000]);
        whole.truncate(whole.len() - 1);
        whole
    });
    home.fails("changed", &format!("get {}", mock.at("/file")));
    assert_eq!(home.names(""), ["mock.pem", "www"]);
}

#[test]
fn a_range_that_does_not_continue_the_partial_file_is_not_used() {
    const SIZE: usize = 200_000;
    for (start, tag) in [(1, "ETag: \"one\""), (SIZE / 2, "ETag: \"two\"")] {
        let (home, content) = (Home::new(), random(1, SIZE));
        let (served, mut first) = (content.clone(), true);
        let mock = Mock::new(&home, move |request| {
            if request.field("range").is_some() {
                let range = format!("Content-Range: bytes {start}-{}/{SIZE}", SIZE - 1);
                return response(206, &[tag, &range], &[0; SIZE][start..]);
            }
            let mut whole = response(200, &["ETag: \"one\""], &served);
            whole.truncate(
                whole.len()
                    - if std::mem::take(&mut first) {
                        SIZE / 2
                    } else {
                        0
                    },
            );
            whole
        });
        home.ok(&format!("get {}", mock.at("/file")));
        assert_eq!(mock.requests()[1].field("if-range"), Some("\"one\""));
        assert!(home.read("file") == content);
    }
}

#[test]
fn the_page_of_a_folder_is_saved_only_under_a_name_that_the_user_gave() {
    let home = Home::new();
    home.write("www/sub/file", "");
    let server = home.serve("");
    let line = format!("get {}", server.at("/sub"));
    for more in [String::new(), format!("{}/sub/file", server.address)] {
        assert_has(
            &home.fails("http", &format!("{line} {more} -o into/")),
            "-r",
        );
    }
    assert_eq!(home.names("into"), ["file"]);

    home.ok(&format!("{line} -o page"));
    assert_has(&home.text("page"), "Index of /sub/");
}

#[test]
fn a_part_that_comes_with_200_is_not_taken_for_the_whole() {
    let (home, content) = (Home::new(), random(1, 100_000));
    let (served, mut is_first) = (content.clone(), true);
    let mock = Mock::new(&home, move |request| {
        let mut whole = response(200, &["ETag: \"one\""], &served);
        if request.field("range").is_some() {
            return response(
                200,
                &["Content-Range: bytes 90000-99999/100000"],
                &served[90_000..],
            );
        }
        if std::mem::take(&mut is_first) {
            whole.truncate(whole.len() - 10_000);
        }
        whole
    });
    home.ok(&format!("get {}", mock.at("/file")));
    assert!(home.read("file") == content);
    assert_eq!(mock.requests()[1].field("range"), Some("bytes=90000-"));
}

#[test]
fn coded_content_is_not_asked_for_and_never_saved_in_silence() {
    let home = Home::new();
    let mock = Mock::new(&home, |request| {
        match request.target() {
        "/content" => response(200, &["Content-Encoding: gzip"], "coded"),
        _ => "HTTP/1.1 200 X\r\nConnection: close\r\nTransfer-Encoding: gzip, chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n".into(),
    }
    });
    let outcome = home.run(&format!("get {} --json", mock.at("/content")));
    outcome.ok();
    assert_has(&outcome.stderr, "has a Content-Encoding");
    assert_eq!(
        mock.requests()[0].field("accept-encoding"),
        Some("identity")
    );
    assert_has(
        &home.fails("protocol", &format!("get {}", mock.at("/transfer"))),
        "transfer coding",
    );
    assert_eq!(home.size("transfer"), 0);
}

#[test]
fn the_report_has_the_files_that_never_started() {
    let (home, _) = home_with_file(SIZE);
    let names = Vec::from_iter((0..20).map(|index| format!("/file{index}")));
    for name in &names {
        fs::hard_link(home.path("www/file"), home.path(format!("www{name}"))).unwrap();
    }
    let server = home.serve("");
    let relay = Relay::to(&server);
    let urls = names.iter().map(|name| format!("{}{name} ", relay.address));
    let line = format!(
        "get {} --pin {} --json",
        String::from_iter(urls),
        server.pin
    );
    let all_fail = |get: Process, kind: &str| {
        let outcome = get.wait();
        let report = outcome.json();
        let files = report["files"].as_array().unwrap();
        assert_eq!(
            (report["error"]["kind"].as_str(), files.len()),
            (Some(kind), names.len())
        );
        assert!(
            files
                .iter()
                .all(|file| file["status"] == "failed" && file["error"]["kind"] == kind)
        );
    };
    all_fail(home.spawn(&mut home.cramped(&line)), "disk_full");
    if cfg!(target_os = "linux") {
        all_fail(home.start(&format!("{line} -o /dev/full")), "disk_full");
    }
    relay.cut_after(MIB);
    let get = home.start(&line);
    relay.await_cut();
    get.signal(Signal::INT);
    all_fail(get, "interrupted");
}

#[test]
fn a_listing_of_a_later_version_asks_for_an_upgrade() {
    let home = Home::new();
    let listing = r#"{"version":2,"pages":[]}"#;
    let mock = Mock::new(&home, move |_| {
        response(200, &["Content-Type: application/json"], listing)
    });
    assert_has(
        &home.fails("protocol", &format!("get -r {}", mock.at("/folder/"))),
        "upgrade",
    );
}

#[test]
fn a_handshake_too_long_for_plain_tls_is_named() {
    let (home, key) = (Home::new(), rcgen::KeyPair::generate().unwrap());
    let certificate = |size| {
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
        let filler = rcgen::CustomExtension::from_oid_content(&[2, 25, 1], random(1, size));
        params.custom_extensions.push(filler);
        params.self_signed(&key).unwrap()
    };
    // The chain is within the limit, and the rest of the flight takes it beyond.
    let overhead = certificate(1000).der().len() - 1000;
    home.write(
        "mock.pem",
        certificate(65_450 - overhead).pem() + &key.serialize_pem(),
    );
    let mock = Mock::new(&home, |_| response(200, &[], ""));
    assert_has(
        &home.fails("certificate", &format!("get {}", mock.at("/file"))),
        "over 64 KiB",
    );
}
