//! Tokens at the services, and on a server that exchanges plugins.

use serde_json::json;

use super::*;
use crate::support::assert_has;
use crate::support::wire::Client;

/// Has the policy `NAME.toml` show the token in `file` to each of its services.
fn add_token(home: &Home, name: &str, file: &str) {
    let text = home.text(&format!("{name}.toml"));
    let text = text.replace(" }", &format!(", token_file = '{file}' }}"));
    home.write(format!("{name}.toml"), text);
}

#[test]
fn services_can_ask_for_a_token_which_the_policy_names() {
    let home = Home::new();
    home.ok("token token");
    home.ok("token wrong");
    let role = "repository --token-file token";
    let repository = Service::start(&home, role, "repository", "repository.key");
    policy(&home, "a", "", &repository, &[]);
    add_token(&home, "a", "token");
    let role = "validator --plugin-policy a.toml --token-file token";
    let a = Service::start(&home, role, "a", "a.key");
    for name in ["alice", "bare", "wrong"] {
        policy(&home, name, "require = 'a'", &repository, &[&a]);
    }
    add_token(&home, "wrong", "wrong");
    add_token(&home, "alice", "token");
    publish(&home, "alice", "monitor", "p");

    // The token's path starts from the policy's folder.
    home.write(
        "elsewhere/policy.toml",
        home.text("alice.toml").replace("'token'", "'../token'"),
    );
    home.ok("plugin fetch p --plugin-policy elsewhere/policy.toml");
    for name in ["bare", "wrong"] {
        keygen(&home, &format!("{name}.key"));
        let fetch = format!("plugin fetch p --plugin-policy {name}.toml");
        for line in [fetch, publishing(name, "monitor", "q")] {
            assert_has(&home.fails("unauthorized", &line), "token_file");
        }
    }
}

#[test]
fn a_server_with_tokens_exchanges_plugins_only_with_clients_that_have_one() {
    let home = Home::new();
    let repository = Service::repository(&home);
    let a = Service::validator(&home, "a", "a.key", &repository);
    for name in ["alice", "server", "client"] {
        policy(&home, name, "require = 'a'", &repository, &[&a]);
    }
    publish(&home, "alice", "scheduler", "down");
    publish(&home, "alice", "monitor", "up");
    home.write("www/file", "text");
    home.ok("token token");
    let server = home.serve("--token-file token --offer-plugin down --plugin-policy server.toml");
    let get = format!(
        "get {} -f --offer-plugin up --plugin-policy client.toml",
        server.at("/file")
    );
    home.fails("unauthorized", &get);
    assert_eq!(home.names("client.cache/plugins"), ["up.json"]);
    assert!(!server.process.stderr().contains("plugin up"));

    let get = || home.ok(&format!("{get} --token-file token"))["plugins"].clone();
    assert_eq!(get(), json!([]));
    server.process.await_message("received plugin up");
    assert_eq!(get(), json!(["down", "up"]));
}

#[test]
fn no_client_replaces_the_policy_or_a_plugin_or_reads_a_token_for_a_service() {
    let home = Home::new();
    home.ok("token token");
    home.ok("token www/theirs");
    let key = keygen(&home, "a.key");
    let policy =
        format!("require = 'a'\nvalidators.a = {{ key = '{key}', token_file = 'theirs' }}");
    home.write("www/policy.toml", policy);
    home.write(
        "www/own.wasm",
        ebbtide_plugin::shipped::get("scheduler").unwrap(),
    );
    let flags = "--plugin-policy www/policy.toml --plugin www/own.wasm";
    let server = home.serve(&format!("--upload --token-file token {flags}"));
    let client = Client::new(&home, &server).with_token(&home, "token");
    for target in ["/policy.toml", "/own.wasm", "/theirs"] {
        assert_eq!(client.put(target, &[], b"").status(), 403, "{target}");
    }
    assert_eq!(client.get("/theirs", &[]).status(), 404);
}

#[test]
fn a_service_leaves_a_certificate_in_its_folder_alone() {
    let home = Home::new();
    home.write("repository/cert.pem", "mine");
    Service::repository(&home);
    assert_eq!(home.text("repository/cert.pem"), "mine");
}
