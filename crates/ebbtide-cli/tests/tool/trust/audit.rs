//! Services that misbehave: here, two processes that share one key, or one that follows another log.

use super::*;
use crate::support::{assert_has, wait_for};

/// Runs an audit that must find `party` at fault, and returns the file of evidence.
#[track_caller]
fn caught(home: &Home, flags: &str, kind: &str, party: &str) -> String {
    let outcome = home.run(&format!("plugin audit {flags} --json"));
    assert_has(&outcome.failed("trust"), "is at fault");
    let json = outcome.json();
    let findings = json["findings"].as_array().unwrap();
    let finding = findings.iter().find(|finding| finding["kind"] == kind);
    let finding = finding.unwrap_or_else(|| panic!("{json}"));
    assert_eq!(finding["party"], party);
    let file = finding["evidence"].as_str().unwrap();
    assert_eq!(
        home.ok(&format!("plugin audit --evidence {file}"))["kind"],
        kind
    );
    file.into()
}

/// A fetch waits only so long for the repository's news, so it may take several.
fn await_refusal(home: &Home, fetch: &str) -> String {
    wait_for("the report", || {
        let outcome = home.run(&format!("{fetch} --json"));
        (!outcome.status.success()).then(|| outcome.failed("trust"))
    })
}

fn other_repository(home: &Home) -> Service {
    Service::start(home, "repository", "other", "other.key")
}

#[test]
fn an_equivocating_validator_is_caught_by_an_audit_and_by_another_validator() {
    let home = Home::new();
    let (repository, other) = (Service::repository(&home), other_repository(&home));
    let public_face = Service::validator(&home, "a", "a.key", &repository);
    policy(
        &home,
        "alice",
        "require = 'a'",
        &repository,
        &[&public_face],
    );
    publish(&home, "alice", "monitor", "alice.monitor");
    let clean = home.ok("plugin audit --signing-key alice.key --plugin-policy alice.toml");
    assert_eq!(clean["plugins"][0]["name"], "alice.monitor");

    policy(&home, "mallory", "", &other, &[]);
    publish(&home, "mallory", "scheduler", "alice.monitor");
    let hidden_face = Service::validator(&home, "twin", "a.key", &other);
    policy(&home, "mallory", "", &other, &[&hidden_face]);
    publish(&home, "mallory", "scheduler", "alice.monitor");
    let logged = || home.text("other/journal.jsonl").contains("\"root\"");
    wait_for("a root", || logged().then_some(()));
    policy(&home, "b", "", &repository, &[&hidden_face]);
    let b = Service::start(&home, "validator --plugin-policy b.toml", "b", "b.key");
    b.server.process.await_message("signed two roots for epoch");
    repository
        .server
        .process
        .await_message("reported: validator");
    // Whoever hears the repository's news stops counting on it.
    let refused = await_refusal(
        &home,
        "plugin fetch alice.monitor --plugin-policy alice.toml",
    );
    assert_has(&refused, "at fault: validator a");

    // The other repository has had no report, so this audit finds it out for itself.
    policy(&home, "carol", "", &other, &[&public_face]);
    let file = caught(
        &home,
        "--plugin-policy carol.toml",
        "equivocation",
        "validator a",
    );
    home.write(
        "forged.json",
        home.text(&file).replace("\"issued\":", "\"issued\":1"),
    );
    assert_has(
        &home.fails("trust", "plugin audit --evidence forged.json"),
        "wrongly signed",
    );
}

#[test]
fn a_developer_catches_a_spurious_binding_and_peers_then_refuse_it() {
    let home = Home::new();
    let role = format!("repository --validator {}", keygen(&home, "a.key"));
    let repository = Service::start(&home, &role, "repository", "repository.key");
    policy(&home, "alice", "", &repository, &[]);
    publish(&home, "alice", "monitor", "alice.monitor");
    let other = other_repository(&home);
    let a = Service::validator(&home, "a", "a.key", &other);
    policy(&home, "mallory", "", &other, &[&a]);
    publish(&home, "mallory", "scheduler", "alice.monitor");

    for name in ["alice", "peer"] {
        policy(&home, name, "require = 'a'", &repository, &[&a]);
    }
    let fetch = "plugin fetch alice.monitor --plugin-policy peer.toml";
    home.ok(fetch);
    let by_anyone = home.fails(
        "trust",
        "plugin audit alice.monitor --plugin-policy peer.toml",
    );
    assert_has(&by_anyone, "which its owner did not sign");

    let file = caught(
        &home,
        "--signing-key alice.key --plugin-policy alice.toml",
        "spurious",
        "validator a",
    );
    let refused = await_refusal(&home, fetch);
    assert_has(&refused, "which its owner disowns; at fault: validator a");
    let heeded = |policy| {
        home.ok(&format!(
            "plugin audit --evidence {file} --plugin-policy {policy}"
        ))
    };
    assert_eq!(
        [
            &heeded("peer.toml")["heeded"],
            &heeded("mallory.toml")["heeded"]
        ],
        [true, false]
    );
}

#[test]
fn a_repository_that_shows_two_logs_is_caught() {
    let home = Home::new();
    let repository = Service::repository(&home);
    let twin = Service::start(&home, "repository", "twin", "repository.key");
    policy(&home, "alice", "", &repository, &[]);
    publish(&home, "alice", "monitor", "alice.monitor");

    policy(&home, "alice", "", &twin, &[]);
    let shortened = home.fails("trust", "plugin audit --plugin-policy alice.toml");
    assert_has(&shortened, "once signed record 0, but now shows only 0");
    policy(&home, "bob", "", &twin, &[]);
    publish(&home, "bob", "monitor", "bob.monitor");
    caught(
        &home,
        "--plugin-policy alice.toml",
        "fork",
        "the repository",
    );
}

#[test]
fn a_validator_that_answers_from_an_old_tree_is_caught() {
    let home = Home::new();
    let repository = Service::repository(&home);
    let a = Service::validator(&home, "a", "a.key", &repository);
    policy(&home, "alice", "", &repository, &[&a]);
    publish(&home, "alice", "monitor", "p");
    home.write("old/journal.jsonl", home.read("a/journal.jsonl"));
    for file in home.names("a/files") {
        home.write(
            format!("old/files/{file}"),
            home.read(&format!("a/files/{file}")),
        );
    }
    publish(&home, "alice", "scheduler", "p");
    home.ok("plugin audit p --plugin-policy alice.toml");

    home.write("old.toml", format!("repository = {}", repository.entry()));
    let old = Service::start(&home, "validator --plugin-policy old.toml", "old", "a.key");
    policy(&home, "alice", "", &repository, &[&old]);
    let outcome = home.run("plugin audit p --plugin-policy alice.toml --json");
    outcome.failed("trust");
    assert_has(&outcome.json()["findings"].to_string(), "which is over");
}
