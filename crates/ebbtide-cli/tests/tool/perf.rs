//! `perf`. Only what it counts is checked here, never how fast it is.

use crate::support::{Home, assert_has};

#[test]
fn a_bare_perf_compares_the_transports() {
    let home = Home::new();
    let answer = home.ok("perf --down 3MB");
    let results = answer["results"].as_array().unwrap();
    let rows: Vec<_> = results
        .iter()
        .map(|row| {
            (
                row["transport"].as_str().unwrap(),
                row["bytes"].as_u64().unwrap(),
            )
        })
        .collect();
    assert_eq!(
        rows,
        [
            ("v1", 3_000_000),
            ("v2", 3_000_000),
            ("reverso", 3_000_000),
            ("tcpls", 3_000_000)
        ]
    );

    let table = String::from_utf8(home.run("perf --time 0.1").stdout).unwrap();
    let first_column: Vec<_> = table
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(first_column, ["transport", "v1", "v2", "reverso", "tcpls"]);
    assert_eq!(home.names(""), ["www"]);
}

#[test]
fn sizes_are_shared_among_streams_and_a_time_cuts_them_short() {
    let home = Home::new();
    let server = home.server(&mut home.command("perf --serve"));
    let perf = |flags: &str| {
        home.ok(&format!(
            "perf {} --pin {} {flags}",
            server.address, server.pin
        ))
    };
    assert_eq!(
        perf("--up 1000001 --down 2MiB --streams 7")["bytes"],
        1_000_001 + (2 << 20)
    );
    assert_eq!(perf("--down 3000 --streams 1500")["bytes"], 3000);
    for direction in ["--up", "--down"] {
        assert!(
            perf(&format!("{direction} 1PB --time 0.2"))["bytes"]
                .as_u64()
                .unwrap()
                < 1 << 40
        );
    }
    for flags in [
        "--cc bbr --crypto-backend ring",
        "--cc reno --crypto-backend aws-lc",
    ] {
        let report = perf(&format!("--up 1MB --max-udp-payload 1300 {flags}"));
        assert!(report["paths"][0]["udp_payload"].as_u64().unwrap() <= 1300);
    }
}

#[test]
fn each_server_speaks_only_its_own_protocol() {
    let home = Home::new();
    let (files, perf) = (
        home.serve(""),
        home.server(&mut home.command("perf --serve")),
    );
    let message = home.fails("connect", &format!("perf {}", files.at("")));
    assert!(
        message.contains("perf --serve") && !message.contains("timed out"),
        "{message}"
    );
    assert_has(
        &home.fails("connect", &format!("get {} --transport v1", perf.at("/a"))),
        "another protocol",
    );
}

#[test]
fn a_token_guards_the_perf_server_too() {
    let home = Home::new();
    home.ok("token right");
    home.ok("token wrong");
    let server = home.server(&mut home.command("perf --serve --token-file right"));
    let line = format!("perf {} --down 1k", server.at(""));
    assert_eq!(
        home.ok(&format!("{line} --token-file right"))["bytes"],
        1000
    );
    home.fails("unauthorized", &format!("{line} --token-file wrong"));
    home.fails("unauthorized", &line);

    let open = home.server(&mut home.command("perf --serve"));
    assert_eq!(
        home.ok(&format!(
            "perf {} --down 1k --token-file right",
            open.at("")
        ))["bytes"],
        1000
    );
}
