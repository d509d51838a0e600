//! From a developer to a running connection.

use serde_json::json;

use super::*;
use crate::support::{BINARY, MIB, assert_has, random};

#[test]
fn a_client_receives_fec_on_its_first_connection_and_uses_it_on_its_second() {
    let home = Home::new();
    let repository = Service::repository(&home);
    let [a, b, c] =
        ["a", "b", "c"].map(|n| Service::validator(&home, n, &format!("{n}.key"), &repository));
    let settings = format!("require = 'a & (b | c)'\n{GRANT}");
    for name in ["alice", "server", "client", "late-server", "late-client"] {
        policy(&home, name, &settings, &repository, &[&a, &b, &c]);
    }
    let published = publish(&home, "alice", "fec", "alice.fec");
    assert_eq!(published["verdicts"].as_object().unwrap().len(), 3);
    let content = random(1, MIB);
    home.write("www/file", &content);

    let exchange = |server: &str, client: &str| {
        let server = home.serve(&format!(
            "--offer-plugin alice.fec --plugin-policy {server}.toml"
        ));
        let get = |flags: &str| {
            let outcome = home.run(&format!(
                "get {} --force --json {flags}",
                server.at("/file")
            ));
            assert!(home.read("file") == content);
            (outcome.ok()["plugins"].clone(), outcome.stderr)
        };
        let flags = format!("--plugin-policy {client}.toml");
        let (plugins, said) = get(&flags);
        assert_eq!(plugins, json!([]));
        assert_has(&said, "received plugin alice.fec");
        let (plugins, said) = get(&flags);
        assert_eq!(plugins, json!(["alice.fec"]));
        assert!(
            !said.contains("received") && !said.contains("warning"),
            "{said}"
        );
        assert_eq!(get("").0, json!([]));
    };
    exchange("server", "client");
    drop((repository, c));
    exchange("late-server", "late-client");
}

#[test]
fn a_client_can_offer_a_plugin_and_anyone_can_fetch_it() {
    let home = Home::new();
    let repository = Service::repository(&home);
    let a = Service::validator(&home, "a", "a.key", &repository);
    for name in ["alice", "server", "client"] {
        policy(&home, name, "require = 'a'", &repository, &[&a]);
    }
    publish(&home, "alice", "scheduler", "alice.paths");
    home.write("www/file", "text");
    let server = home.serve("--plugin-policy server.toml");
    let flags = "--force --offer-plugin alice.paths --plugin-policy client.toml";
    let get = || home.ok(&format!("get {} {flags}", server.at("/file")))["plugins"].clone();
    assert_eq!(get(), json!([]));
    server.process.await_message("received plugin alice.paths");
    assert_eq!(get(), json!(["alice.paths"]));

    home.ok("plugin fetch alice.paths -o paths.wasm --plugin-policy alice.toml");
    assert!(home.read("paths.wasm") == ebbtide_plugin::shipped::get("scheduler").unwrap());
    let absent = home.fails("trust", "plugin fetch other --plugin-policy alice.toml");
    assert_has(&absent, "validator a's tree does not hold it");
    home.fails(
        "trust",
        "serve --offer-plugin other --plugin-policy server.toml --listen 127.0.0.1:0",
    );
    home.fails(
        "usage",
        "serve --offer-plugin alice.paths --listen 127.0.0.1:0",
    );
}

#[test]
fn the_walk_through_ends_with_the_plugin_in_use_and_leaves_nothing() {
    let home = Home::new();
    let tools = std::path::Path::new(BINARY).parent().unwrap().display();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/plugin-trust.sh");
    let mut command = home.program(script);
    command.env(
        "PATH",
        format!("{tools}:{}", std::env::var("PATH").unwrap()),
    );
    let outcome = home.spawn(command.env("TMPDIR", home.path("www"))).wait();
    assert!(outcome.status.success(), "{}", outcome.stderr);
    let stdout = String::from_utf8(outcome.stdout).unwrap();
    let report: Value = serde_json::from_str(stdout.lines().last().unwrap()).unwrap();
    assert_eq!(report["plugins"], json!(["alice.fec"]));
    assert_eq!(
        (home.names(""), home.names("www")),
        (vec!["www".into()], vec![])
    );
}
