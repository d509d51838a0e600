//! The repository's rules, a validator's verdicts, and their state on disk.

use super::*;
use crate::support::assert_has;

const REPOSITORY: &str =
    "plugin repository repository --signing-key repository.key --listen 127.0.0.1:0";

#[test]
fn a_name_belongs_to_its_first_publisher() {
    let home = Home::new();
    let repository = Service::repository(&home);
    for name in ["alice", "mallory"] {
        policy(&home, name, "", &repository, &[]);
    }
    let serial = |plugin| publish(&home, "alice", plugin, "p")["serial"].clone();
    assert_eq!(
        [serial("monitor"), serial("monitor"), serial("scheduler")],
        [1, 1, 2]
    );
    keygen(&home, "mallory.key");
    let owner = format!("p belongs to {}", keygen(&home, "alice.key"));
    for plugin in ["fec", "scheduler"] {
        assert_has(
            &home.fails("unauthorized", &publishing("mallory", plugin, "p")),
            &owner,
        );
    }
    home.fails("usage", &publishing("alice", "monitor", "fec"));
    home.fails("usage", &publishing("alice", "monitor", "../p"));

    let stranger = keygen(&home, "mallory.key");
    home.write(
        "alice.toml",
        home.text("alice.toml").replace(&repository.key, &stranger),
    );
    let impostor = home.fails("certificate", &publishing("alice", "monitor", "p"));
    assert_has(&impostor, "has another key");
}

#[test]
fn a_release_that_fails_is_told_why_and_leaves_the_last_good_one_in_place() {
    let home = Home::new();
    let repository = Service::repository(&home);
    let a = Service::validator(&home, "a", "a.key", &repository);
    policy(&home, "alice", "require = 'a'", &repository, &[&a]);
    let good = publish(&home, "alice", "monitor", "p");
    let nosy = r#"(module (import "ebbtide_1" "get" (func $get (param i32 i64) (result i64)))
        (memory (export "memory") 1)
        (func (export "run") (result i64) (call $get (i32.const 1) (i64.const 0)))
        (@custom "ebbtide-manifest" "abi = 1\nname = 'p'\n"
          "hooks = [{ operation = 'established', anchor = 'post', export = 'run' }]"))"#;
    home.write("nosy.wasm", wat::parse_str(nosy).unwrap());
    let failed = home.fails("trust", &publishing("alice", "nosy.wasm", "p"));
    assert_has(
        &failed,
        "failed p: it reads side, which its manifest does not declare",
    );
    assert_eq!(
        home.ok("plugin fetch p --plugin-policy alice.toml")["sha256"],
        good["sha256"]
    );
}

#[test]
fn services_carry_on_after_a_crash_without_contradicting_themselves() {
    let home = Home::new();
    for name in ["first", "second"] {
        let repository = Service::repository(&home);
        let a = Service::validator(&home, "a", "a.key", &repository);
        policy(&home, "alice", "require = 'a'", &repository, &[&a]);
        publish(&home, "alice", "monitor", name);
        home.ok("plugin fetch first --plugin-policy alice.toml");
        home.ok("plugin audit --signing-key alice.key --plugin-policy alice.toml");
        home.fails("busy", REPOSITORY);
        drop((a, repository));
        for journal in ["repository/journal.jsonl", "a/journal.jsonl"] {
            home.write(journal, home.text(journal) + "{\"format\":\"rec");
        }
    }
    let altered = home
        .text("repository/journal.jsonl")
        .replacen("first", "third", 1);
    home.write("repository/journal.jsonl", altered);
    let damage = home.fails("trust", REPOSITORY);
    assert_has(&damage, "wrongly signed");
    home.fails(
        "trust",
        "plugin validator a --plugin-policy a.toml --signing-key alice.key --listen 127.0.0.1:0",
    );
}

#[test]
fn services_are_not_exposed_or_unconfined_by_accident() {
    let home = Home::new();
    // Its folder cannot be made, so it would not listen even without the guard.
    home.write("file", "");
    let open = "plugin repository file/r --listen 0.0.0.0:0";
    assert_has(&home.fails("usage", open), "--public");
    assert_has(
        &home.fails("usage", "plugin repository file/r --public"),
        "--validator",
    );
    policy(&home, "a", "", &Service::repository(&home), &[]);
    let no_toolchain = home
        .run("plugin validator a --plugin-policy a.toml --rebuild www --listen 127.0.0.1:0 --json");
    assert_has(
        &no_toolchain.failed("usage"),
        "--rebuild does not work here",
    );
}

#[test]
fn a_damaged_file_in_the_repository_holds_up_no_later_release() {
    let home = Home::new();
    let repository = Service::repository(&home);
    policy(&home, "alice", "", &repository, &[]);
    let lost = publish(&home, "alice", "monitor", "lost");
    home.write(
        format!("repository/files/{}", lost["sha256"].as_str().unwrap()),
        "damage",
    );
    let a = Service::validator(&home, "a", "a.key", &repository);
    policy(&home, "alice", "", &repository, &[&a]);
    publish(&home, "alice", "scheduler", "later");
    a.server.process.await_message("lost failed");
}
