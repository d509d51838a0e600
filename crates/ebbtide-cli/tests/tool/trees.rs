//! `get -r` and `put -r`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use serde_json::Value;

use crate::support::relay::Relay;
use crate::support::{Home, MIB, assert_has, random, snapshot, wait_for};

/// The status of each file, by the last part of its path.
fn statuses(report: &Value) -> Vec<String> {
    let describe = |file: &Value| {
        let name = file["path"].as_str().unwrap().rsplit('/').next().unwrap();
        format!("{name} {}", file["status"].as_str().unwrap())
    };
    let mut all: Vec<_> = report["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect();
    all.sort();
    all
}

#[test]
fn ten_thousand_files_round_trip_exactly_without_a_round_trip_each() {
    const FILES: usize = 10_000;
    let names = [
        "plain",
        "two words ",
        "100%",
        "%41",
        "#tag",
        "what?",
        "naïve 日本語",
        ".dot",
        "-o",
        "a+b&c=d;e:f",
        "back\\slash",
        "line\nbreak",
    ];
    let (home, mut rng) = (Home::new(), fastrand::Rng::with_seed(1));
    for index in 0..FILES - 1 {
        let mut name = || names[rng.usize(..names.len())];
        let path = format!("tree/{}/{}/{}{index}", name(), name(), name());
        home.write(
            path,
            random(
                index as u64,
                if index % 10 == 0 {
                    0
                } else {
                    rng.usize(..2000)
                },
            ),
        );
    }
    // Only Linux stores names that are not UTF-8.
    let long = if cfg!(target_os = "linux") {
        [0xe9; 255]
    } else {
        [b'e'; 255]
    };
    home.write(home.path("tree").join(OsStr::from_bytes(&long)), "long");
    fs::create_dir_all(home.path("tree/empty/all the way/down")).unwrap();

    let server = home.serve_uploads();
    let relay = Relay::to(&server);
    let remote = format!("{} --token-file token", relay.at("/copy"));
    for line in [format!("put -r tree {remote}"), format!("get -r {remote}")] {
        relay.count_flights();
        assert_eq!(home.ok(&line)["files"].as_array().unwrap().len(), FILES);
        // One file at a time would take two flights each.
        assert!(relay.flights() < FILES / 2, "{} flights", relay.flights());
        assert_eq!(home.ok(&line)["bytes"], 0);
    }
    let original = snapshot(&home.path("tree"));
    assert!(
        snapshot(&home.path("www/copy")) == original && snapshot(&home.path("copy")) == original
    );
}

#[test]
fn a_second_run_skips_what_matches_resumes_what_is_partial_and_reports_what_differs() {
    for (from, to, verb) in [("www", "local", "downloaded"), ("local", "www", "uploaded")] {
        let home = Home::new();
        let server = home.serve_uploads();
        let relay = Relay::to(&server);
        let line = match from {
            "www" => format!("get -r {} -o local --token-file token", relay.at("/")),
            _ => format!("put -r local {} --token-file token", relay.at("/")),
        };
        home.write(format!("{from}/same"), "same");
        home.write(format!("{from}/sub/edited"), "first");
        home.ok(&line);
        home.write(format!("{from}/large"), random(1, 4 * MIB));
        relay.cut_after(2 * MIB);
        let doomed = home.start(&line);
        wait_for("content to arrive", || {
            (home.size(&format!("{to}/.large.ebbtide-part")) > 0).then_some(())
        });
        drop(doomed);
        relay.mend();

        home.write(format!("{to}/sub/edited"), "other");
        home.write(format!("{from}/new"), "new");
        let outcome = home.run(&format!("{line} --json"));
        assert_has(&outcome.failed("exists"), "edited");
        assert_eq!(
            statuses(&outcome.json()),
            [
                "edited differs",
                "large resumed",
                &format!("new {verb}"),
                "same skipped"
            ]
        );
        assert_eq!(home.text(&format!("{to}/sub/edited")), "other");

        assert_eq!(home.ok(&format!("{line} --force"))["bytes"], "first".len());
        assert!(snapshot(&home.path("local")) == snapshot(&home.path("www")));
    }
}

#[test]
fn links_to_folders_and_out_of_the_tree_are_left_out() {
    let home = Home::new();
    home.write("outside", "private");
    home.write("tree/file", "content");
    home.link("tree/alias", "file");
    home.link("tree/cycle", ".");
    home.link("tree/escape", "../outside");
    let server = home.serve_uploads();
    let report = home.ok(&format!(
        "put -r tree {} --token-file token",
        server.at("/")
    ));
    assert_eq!(
        statuses(&report),
        [
            "alias uploaded",
            "cycle ignored",
            "escape ignored",
            "file uploaded"
        ]
    );

    home.link("www/cycle", ".");
    let report = home.ok(&format!(
        "get -r {} -o back --token-file token",
        server.at("/")
    ));
    assert_eq!(
        statuses(&report),
        ["alias downloaded", "cycle ignored", "file downloaded"]
    );
    assert_eq!(home.text("back/alias"), "content");
}

#[test]
fn a_tree_goes_up_without_the_credentials_that_sent_it() {
    let home = Home::new();
    let server = home.serve_uploads();
    home.write("tree/token", home.read("token"));
    home.ok("cert --cert tree/cert.pem --key tree/key.pem");
    let report = home.ok(&format!(
        "put -r tree {} --token-file tree/token --cert tree/cert.pem --key tree/key.pem",
        server.at("/")
    ));
    assert_eq!(
        statuses(&report),
        ["cert.pem uploaded", "key.pem ignored", "token ignored"]
    );
    assert_eq!(home.names("www"), ["cert.pem"]);
}

#[test]
fn a_file_where_a_folder_should_be_has_a_remedy_that_fits() {
    let home = Home::new();
    home.write("www/file", "");
    let server = home.serve_uploads();
    let remote = format!("{} --token-file token", server.at("/file"));
    assert_has(
        &home.fails("not_found", &format!("get -r {remote}")),
        "drop -r",
    );
    assert_has(
        &home.fails("http", &format!("put -r www {remote}")),
        "another name for the folder",
    );
}
