//! A plugin of one's own, from `plugin new` to a peer. This needs bubblewrap, and in
//! `EBBTIDE_WASM_TOOLCHAIN` the folder of a Rust toolchain that has the WebAssembly target.

use serde_json::json;

use super::*;
use crate::support::assert_has;

#[test]
#[ignore = "needs bubblewrap and EBBTIDE_WASM_TOOLCHAIN"]
fn a_new_plugin_is_rebuilt_in_confinement_and_reaches_a_peer() {
    let (home, toolchain) = (
        Home::new(),
        std::env::var("EBBTIDE_WASM_TOOLCHAIN").unwrap(),
    );
    home.ok("plugin new mine");
    let mut cargo = home.program(&format!("{toolchain}/bin/cargo"));
    cargo
        .env_clear()
        .env("PATH", format!("{toolchain}/bin:/usr/bin:/bin"));
    cargo
        .env("CARGO_HOME", home.path("cargo"))
        .current_dir(home.path("mine"));
    let built = home
        .spawn(cargo.args(["build", "--release", "--offline"]))
        .wait();
    assert!(built.status.success(), "{}", built.stderr);

    let repository = Service::repository(&home);
    policy(&home, "a", "", &repository, &[]);
    let role = format!("validator --plugin-policy a.toml --rebuild {toolchain}");
    let a = Service::start(&home, &role, "a", "a.key");
    for name in ["alice", "server", "client"] {
        policy(&home, name, "require = 'a'", &repository, &[&a]);
    }
    let plugin = "mine/target/wasm32-unknown-unknown/release/mine.wasm --source mine";
    let published = publish(&home, "alice", plugin, "mine");
    assert_eq!(published["verdicts"]["a"]["passed"]["rebuilt"], true);

    home.write("www/file", "text");
    let server = home.serve("--offer-plugin mine --plugin-policy server.toml");
    let get = format!(
        "get {} --force --plugin-policy client.toml",
        server.at("/file")
    );
    assert_eq!(home.ok(&get)["plugins"], json!([]));
    assert_eq!(home.ok(&get)["plugins"], json!(["mine"]));

    let other = home.fails(
        "trust",
        &publishing("alice", "monitor --source mine", "other"),
    );
    assert_has(&other, "its source builds other code");
    // The verdict quotes the compiler, so a build that could read the key could publish it.
    let theft = format!("compile_error!(include_str!({:?}));", home.path("a.key"));
    home.write("mine/src/lib.rs", home.text("mine/src/lib.rs") + &theft);
    let thwarted = home.fails("trust", &publishing("alice", plugin, "thief"));
    assert_has(&thwarted, "its source does not build");
    assert_has(&thwarted, "No such file");

    // A build script does run, but on a loopback of its own.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let call = format!(
        "std::net::TcpStream::connect(\"{}\")",
        listener.local_addr().unwrap()
    );
    home.write("mine/build.rs", format!("fn main() {{ {call}.unwrap(); }}"));
    let config = home.text("mine/.cargo/config.toml") + "\n[target.'cfg(unix)']\nlinker = 'gcc'\n";
    home.write("mine/.cargo/config.toml", config);
    let cut_off = home.fails("trust", &publishing("alice", plugin, "caller"));
    assert_has(&cut_off, "ConnectionRefused");
}
