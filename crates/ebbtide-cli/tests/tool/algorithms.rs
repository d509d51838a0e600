//! `--kx`, `--pad-hello`, post-quantum certificates, the null cipher and `crypto`.

use serde_json::Value;

use crate::support::{Home, assert_has};

const TRANSPORTS: [&str; 2] = ["reverso", "tcpls"];

fn home_with_file() -> Home {
    let home = Home::new();
    home.write("www/file", "content");
    home
}

#[test]
fn kx_chooses_in_any_spelling() {
    let home = home_with_file();
    let server = home.serve("");
    let mut cases = vec![
        ("SecP256r1MLKEM768", "secp256r1MLKEM768"),
        ("p384-ml-kem-1024", "secp384r1MLKEM1024"),
        ("ML-KEM-512", "MLKEM512"),
        ("x25519,p384", "X25519"),
        ("P-384", "secp384r1"),
        ("p521", "secp521r1"),
    ];
    if cfg!(feature = "experimental") {
        cases.extend([("hqc128", "HQC-128"), ("p256-bike-l1", "P256-BIKE-L1")]);
    }
    for ((asked, used), transport) in cases.into_iter().zip(TRANSPORTS.into_iter().cycle()) {
        let file = server.at("/file");
        let report = home.ok(&format!(
            "get {file} -f --kx {asked} --transport {transport}"
        ));
        assert_eq!(report["key_exchange"], used);
    }
    assert_has(&home.fails("usage", "get localhost --kx rot13"), "MLKEM768");
}

#[test]
fn a_server_insists_on_its_key_exchange() {
    let home = home_with_file();
    let server = home.serve("--kx mlkem1024");
    for transport in TRANSPORTS {
        let get = format!("get {} -f --transport {transport}", server.at("/file"));
        assert_eq!(home.ok(&get)["key_exchange"], "MLKEM1024");
        let message = home.fails("connect", &format!("{get} --kx x25519"));
        assert_has(&message, "no key exchange");
        assert_has(&message, "--kx");
    }
}

#[test]
fn post_quantum_certificates_serve_at_both_ends() {
    let home = home_with_file();
    let mut algorithms = vec!["ml-dsa-44", "ML-DSA-65", "mldsa87"];
    if cfg!(feature = "experimental") {
        algorithms.extend(["fn-dsa-512", "slh-dsa-sha2-256f"]);
    }
    for algorithm in algorithms {
        let made = home.ok(&format!("cert --algorithm {algorithm} --force"));
        let files = "--cert cert.pem --key key.pem";
        let server = home.serve(&format!("{files} --client-ca cert.pem"));
        assert_eq!(made["pin"], server.pin);
        for transport in TRANSPORTS {
            let file = server.at("/file");
            home.ok(&format!(
                "get {file} -f {files} --pad-hello 4800 --transport {transport}"
            ));
        }
    }
}

#[test]
fn weak_keys_and_overlong_chains_are_refused() {
    let home = home_with_file();
    assert_has(
        &home.fails("usage", "cert --algorithm rsa-1024"),
        "too weak",
    );
    home.ok("cert --algorithm ml-dsa-87");
    home.write("cert.pem", home.text("cert.pem").repeat(9));
    let serve = "serve --listen 127.0.0.1:0 --cert cert.pem --key key.pem";
    assert_has(&home.fails("credentials", serve), "over the limit of 65535");
}

#[test]
#[cfg(not(any(feature = "insecure-null-cipher", feature = "hqc", feature = "fn-dsa")))]
fn a_default_build_names_the_feature_that_an_algorithm_needs() {
    let home = Home::new();
    for (line, feature) in [
        ("get localhost --cipher null", "insecure-null-cipher"),
        (
            "serve --listen 127.0.0.1:0 --cipher noenc",
            "insecure-null-cipher",
        ),
        ("get localhost --kx hqc-128", "hqc"),
        ("cert --algorithm fn-dsa-512", "fn-dsa"),
    ] {
        assert_has(&home.fails("usage", line), &format!("--features {feature}"));
    }
    let line = "crypto --match null-aes,hqc-256";
    let expected = serde_json::json!({
        "insecure-null-cipher": ["null-aes-hp"],
        "hqc": ["HQC-256", "P521-HQC-256"],
    });
    assert_eq!(home.ok(line)["missing"], expected);
    let text = String::from_utf8(home.run(line).stdout).unwrap();
    assert_has(&text, "--features hqc adds: HQC-256");
}

#[test]
#[cfg(feature = "insecure-null-cipher")]
fn the_null_cipher_needs_both_ends_to_ask() {
    let home = home_with_file();
    let (willing, ordinary) = (home.serve("--cipher null"), home.serve(""));
    willing.process.await_message("measurement");
    for transport in TRANSPORTS {
        let get = |server: &crate::support::Server| {
            format!("get {} -f --transport {transport}", server.at("/file"))
        };
        let asking = |server| get(server) + " --cipher null";
        assert_eq!(home.ok(&asking(&willing))["cipher"], "null");
        assert_eq!(home.ok(&get(&willing))["cipher"], "aes128");
        assert_has(&home.fails("connect", &asking(&ordinary)), "--cipher");
    }
}

fn column(rows: &Value, name: &str) -> Vec<Value> {
    let rows = rows.as_array().unwrap().iter();
    rows.map(|row| row[name].clone()).collect()
}

#[test]
fn crypto_measures_transfers() {
    let home = Home::new();
    let study = home.ok("crypto --only ciphers,mtus --match aes128,noenc --rounds 1 --time 0.05");
    let is_aes = |row: &&Value| row["cipher"] == "aes128";
    let rows = |table: &str| {
        Value::from_iter(
            study[table]
                .as_array()
                .unwrap()
                .iter()
                .filter(is_aes)
                .cloned(),
        )
    };
    assert_eq!(
        column(&rows("ciphers"), "transport"),
        ["reverso", "v1", "tcpls"]
    );
    assert_eq!(
        column(&rows("mtus"), "mtu"),
        [1500, 3000, 6000, 9000].repeat(2)
    );
    let has_noenc = column(&study["ciphers"], "cipher").contains(&"noenc".into());
    assert_eq!(has_noenc, cfg!(feature = "insecure-null-cipher"));
    for row in study["ciphers"].as_array().unwrap() {
        assert!(row["bits_per_second"]["median"].as_f64().unwrap() > 0.0);
        for end in ["client", "server"] {
            assert!(
                row[end]["packet_protection"].as_f64().unwrap() > 0.0,
                "{row}"
            );
        }
    }
    // Loopback would allow 65,000. How soon probing reaches each MTU depends on the machine's load.
    let sizes = column(&rows("mtus"), "bytes_per_packet");
    for (size, mtu) in sizes.iter().zip([1500.0, 3000.0, 6000.0, 9000.0]) {
        assert!(size.as_f64().unwrap() < mtu, "{sizes:?}");
    }
    assert!(sizes[4..].iter().all(Value::is_null));
}

#[test]
fn crypto_measures_handshakes() {
    let home = Home::new();
    let line = "crypto --match x25519mlkem,ml-dsa-65 --rounds 2";
    let study = home.ok(&format!("{line} --svg costs.svg"));
    let (exchange, signature) = (&study["key_exchanges"][0], &study["signatures"][0]);
    for (row, field, expected) in [
        (exchange, "client_share_bytes", 1216),
        (exchange, "server_share_bytes", 1120),
        (exchange, "round_trips", 1),
        (&study["key_exchanges"][1], "client_datagrams", 3),
        (signature, "public_key_bytes", 1952),
        (signature, "signature_bytes", 3309),
        (signature, "round_trips", 2),
        (signature, "padded_round_trips", 1),
    ] {
        assert_eq!(row[field], expected, "{field} in {row}");
    }
    assert_eq!(signature["tcpls_first_byte_ms"]["samples"], 2);
    assert_has(&home.text("costs.svg"), ">ml-dsa-65</text>");
    home.fails("exists", &format!("{line} --svg costs.svg"));
    assert_has(
        &String::from_utf8(home.run(line).stdout).unwrap(),
        "\nml-dsa-65 ",
    );
    home.fails("usage", "crypto --match rot13");
}
