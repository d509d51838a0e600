//! What the first release stored, which every later one must go on reading.
//!
//! The files in `tests/stored` are never edited: a new version of a format gets a folder of its own.
//! Their keys and tokens were made for these tests, and guard nothing.

use std::path::Path;

use crate::support::fleet::{Visitor, block_on};
use crate::support::wire::Client;
use crate::support::{Home, assert_has, snapshot};

const PIN: &str = "sha256:188122e30f5b078bba09eaac4f722635b7ac6c7f491bf866289d939f56349e58";

/// A home with a copy of the stored files.
pub(crate) fn restored() -> Home {
    let (home, stored) = (
        Home::new(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v1"),
    );
    for (path, (_, content)) in snapshot(&stored) {
        content
            .into_iter()
            .for_each(|content| home.write(&path, content));
    }
    home
}

#[test]
fn an_identity_keeps_its_pin_and_a_partial_upload_its_progress() {
    let home = restored();
    let server = home.serve_uploads();
    assert_eq!(server.pin, PIN);
    let client = Client::new(&home, &server).with_token(&home, "token");
    let name = r#"Ebbtide-Upload: "one""#;
    let held = client.send("HEAD /file", &[name], b"").unwrap();
    assert_eq!(held.field("ebbtide-offset"), Some("4"));

    let fields = [
        name,
        "Content-Range: bytes 4-69999/70000",
        "Repr-Digest: sha-256=:Q1kAOCiylvO2T8FTh/pqW8mloraYlaTyWWF5GA+u1ig=:",
    ];
    assert_eq!(client.put("/file", &fields, &[0; 69_996]).status(), 201);
    assert!(home.read("www/file").starts_with(b"abcd\0"));
}

#[test]
fn a_file_of_ticket_keys_is_still_shared() {
    let home = restored();
    home.write("www/file", "content");
    let servers = [(); 2].map(|()| home.serve("--ticket-key ticket.key"));
    let visitor = Visitor::new(&home);
    let resumed = (servers.each_ref()).map(|it| block_on(visitor.visit(it.address)).resumed);
    assert_eq!(resumed, [false, true]);
}

#[test]
fn a_partial_transfer_of_a_later_version_is_refused_and_kept() {
    let home = restored();
    home.write("www/source", "content");
    for folder in ["www", "copy"] {
        home.write(
            format!("{folder}/.file.ebbtide-state"),
            r#"{"version":2,"pieces":[]}"#,
        );
        home.write(format!("{folder}/.file.ebbtide-part"), "abcd");
    }
    let all = || ["www", "copy"].map(|folder| snapshot(&home.path(folder)));
    let (before, server) = (all(), home.serve_uploads());
    let get = format!(
        "get {} -o copy/file --token-file token",
        server.at("/source")
    );
    assert_has(&home.fails("io", &get), "has format version 2");
    let put = format!("put www/source {} --token-file token", server.at("/file"));
    assert_has(&home.fails("http", &put), "a newer version");
    assert_eq!(all(), before);
}
