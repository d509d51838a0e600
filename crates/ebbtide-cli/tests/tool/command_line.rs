//! The command line, and what the tool prints.

use std::net::UdpSocket;

use crate::support::{BINARY, Home, assert_has};

#[test]
fn a_wrong_command_line_says_why_in_one_line_and_exits_with_2() {
    let home = Home::new();
    home.ok("token token");
    for (line, cause) in [
        ("fetch", "fetch"),
        ("get", "<URL>"),
        ("get http://127.0.0.1/a", "https"),
        ("get https://127.0.0.1:99999/a", "port"),
        ("get https://127.0.0.1/a --pin 1234", "64 hex digits"),
        (
            "get https://127.0.0.1/a --transport carrier-pigeon",
            "reverso",
        ),
        ("get https://127.0.0.1/a -o -", "stdout"),
        ("get https://127.0.0.1/", "-r"),
        ("get https://127.0.0.1/a%2F..%2Fb", "-o"),
        ("get https://127.0.0.1/x/a https://127.0.0.1/y/a", "both"),
        (
            "get https://127.0.0.1/a --insecure --token-file token",
            "--pin",
        ),
        ("put www https://127.0.0.1/", "-r"),
        ("serve www --upload", "--token-file"),
        ("serve www --listen 0.0.0.0:0", "--public"),
        ("serve www --listen 4433", "port"),
        ("serve www --max-udp-payload 100", "1200"),
        ("perf --down 5x", "2GiB"),
        ("perf --streams 0", "--streams"),
        ("perf --serve --insecure", "--serve"),
        ("perf --public", "--serve"),
        ("cert --name host:443", "host name"),
    ] {
        assert_has(&home.fails("usage", line), cause);
    }
    let plain = home.run("get --fast");
    assert_eq!(
        (
            plain.status.code(),
            plain.stdout.len(),
            plain.stderr.lines().count()
        ),
        (Some(2), 0, 1)
    );
    assert_eq!(home.names(""), ["token", "www"]);
}

#[test]
fn the_command_that_a_server_prints_works_when_pasted() {
    let home = Home::new();
    home.write("www/file", "content");
    home.spawn(home.command("token").arg("it's mine")).wait();
    let server = home.server(home.command("serve www --token-file").arg("it's mine"));
    let said = server.process.stderr();
    let lines: Vec<_> = said.lines().collect();
    assert_eq!(
        lines[..2],
        [
            format!("listening on {}", server.address),
            format!("pin {}", server.pin)
        ]
    );

    let script = format!(r#"ebbtide() {{ "$0" "$@"; }}; {} --json"#, lines[2]);
    home.spawn(home.program("/bin/sh").args(["-c", &script, BINARY]))
        .wait()
        .ok();
    assert_eq!(home.text("127.0.0.1/file"), "content");
}

#[test]
fn a_server_answers_on_every_address_and_says_when_one_is_taken() {
    let home = Home::new();
    home.write("www/file", "content");
    let server = home.serve("--listen 127.0.0.1:0");
    let said = server.process.stderr();
    let addresses: Vec<_> = said
        .lines()
        .filter_map(|line| line.strip_prefix("listening on "))
        .collect();
    assert_eq!(addresses.len(), 2);
    for address in addresses {
        let report = home.ok(&format!(
            "get {address}/file --force --transport v1 --pin {}",
            server.pin
        ));
        assert_eq!(report["paths"][0]["remote"], address);
    }
    home.fails("listen", &format!("serve www --listen {}", server.address));
    home.fails("not_found", "serve absent --listen 127.0.0.1:0");
}

#[test]
fn a_silent_server_is_a_failure_that_leaves_nothing() {
    let home = Home::new();
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    for command in [
        format!("get {address}/file --transport v1"),
        format!("perf {address}"),
    ] {
        assert_has(
            &home.fails("connect", &format!("{command} --insecure --timeout 0.5")),
            "timed out",
        );
    }
    assert_eq!(home.names(""), ["www"]);
}

#[test]
fn completions_know_the_commands_and_flags() {
    let home = Home::new();
    for shell in ["bash", "zsh", "fish"] {
        let script = String::from_utf8(home.run(&format!("completions {shell}")).stdout).unwrap();
        assert_has(&script, "token-file");
        assert_eq!(home.ok(&format!("completions {shell}"))["script"], script);
    }
}

#[test]
fn traces_and_secrets_go_where_the_flag_and_the_environment_say() {
    let home = Home::new();
    home.write("www/file", "content");
    let server = home.serve("--qlog served");
    let mut get = home.command(&format!("get {} --json --transport v1", server.at("/file")));
    home.spawn(get.env("QLOGDIR", "fetched").env("SSLKEYLOGFILE", "keys"))
        .wait()
        .ok();
    assert_has(&home.text("keys"), "CLIENT_TRAFFIC_SECRET_0 ");
    assert_has(&home.names("served")[0], "_server.sqlog");
    assert_has(
        &home.text(&format!("fetched/{}", home.names("fetched")[0])),
        "packet_received",
    );
}
