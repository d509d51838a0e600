//! Certificates and keys as people have them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use x509_parser::der_parser::parse_der;

use crate::support::relay::Relay;
use crate::support::wire::Client;
use crate::support::{Home, MIB, assert_has, random};

const SERVE: &str = "serve --listen 127.0.0.1:0";

fn home_with_file() -> Home {
    let home = Home::new();
    home.write("www/file", "content");
    home
}

fn pem(label: &str, der: &[u8]) -> String {
    format!(
        "-----BEGIN {label}-----\n{}\n-----END {label}-----\n",
        BASE64_STANDARD.encode(der)
    )
}

fn der(pem: &str) -> Vec<u8> {
    BASE64_STANDARD
        .decode(
            pem.lines()
                .filter(|line| !line.starts_with('-'))
                .collect::<String>(),
        )
        .unwrap()
}

/// The SEC1 or PKCS#1 key that a PKCS#8 key wraps.
fn unwrapped(pkcs8: &[u8]) -> Vec<u8> {
    parse_der(pkcs8).unwrap().1.as_sequence().unwrap()[2]
        .as_slice()
        .unwrap()
        .to_vec()
}

fn params(name: &str, hosts: &[&str], is_ca: bool) -> CertificateParams {
    let mut params = CertificateParams::new(
        hosts
            .iter()
            .map(|host| host.to_string())
            .collect::<Vec<_>>(),
    )
    .unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = if is_ca {
        IsCa::Ca(BasicConstraints::Unconstrained)
    } else {
        IsCa::NoCa
    };
    params
}

fn write_self_signed(home: &Home, params: &CertificateParams) {
    let key = KeyPair::generate().unwrap();
    home.write("cert.pem", params.self_signed(&key).unwrap().pem());
    home.write("key.pem", key.serialize_pem());
}

#[test]
fn cert_makes_each_algorithm_and_replaces_nothing_unasked() {
    let home = home_with_file();
    for algorithm in [
        "ecdsa-p256",
        "ecdsa-p384",
        "ecdsa-p521",
        "ed25519",
        "rsa-2048",
    ] {
        let made = home.ok(&format!(
            "cert --algorithm {algorithm} --name 127.0.0.1 --force"
        ));
        let server = home.serve("--cert cert.pem --key key.pem");
        assert_eq!(made["pin"], server.pin);
        home.ok(&format!(
            "get {}/file --cacert cert.pem --force",
            server.address
        ));
    }
    assert_eq!(
        fs::metadata(home.path("key.pem"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    home.fails("exists", "cert --key other.pem");
    assert_eq!(home.names(""), ["cert.pem", "file", "key.pem", "www"]);
}

#[test]
fn keys_are_read_in_every_form() {
    let home = home_with_file();
    for (algorithm, label) in [
        ("ecdsa-p256", "EC PRIVATE KEY"),
        ("rsa-2048", "RSA PRIVATE KEY"),
    ] {
        let pin = home.ok(&format!("cert --algorithm {algorithm} --force"))["pin"].clone();
        let (cert, key) = (home.text("cert.pem"), home.text("key.pem"));
        let bare = unwrapped(&der(&key));
        let cluttered = format!(
            "\u{feff}Bag Attributes\n{}# mine\n{}\n{cert}",
            pem("EC PARAMETERS", b"curve"),
            pem(label, &bare)
        );
        let utf16 = |text: &str| {
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        };
        let forms: [(Vec<u8>, Option<Vec<u8>>); 6] = [
            (der(&cert), Some(der(&key))),
            (cert.clone().into(), Some(bare.clone())),
            (utf16(&cert), Some(utf16(&pem(label, &bare)))),
            (
                cert.replace('\n', "  \n\t").into(),
                Some(key.replace('\n', "\\n").into()),
            ),
            (cluttered.replace('\n', "\r\n").into(), None),
            ((cert.trim().to_owned() + key.trim()).into(), None),
        ];
        for (cert, key) in forms {
            home.write("c", cert);
            home.write("k", key.as_deref().unwrap_or_default());
            let server = home.serve(if key.is_some() {
                "--cert c --key k"
            } else {
                "--cert c"
            });
            assert_eq!(server.pin, pin);
            home.ok(&format!("get {}/file --cacert c --force", server.address));
        }
    }
}

#[test]
fn an_unusable_key_is_explained_by_what_the_file_holds() {
    let home = Home::new();
    home.ok("cert");
    let key = home.text("key.pem");
    let pbes2 = [
        0x30, 0x0f, 0x30, 0x0b, 0x06, 0x09, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x05, 0x0d,
        0x04, 0x00,
    ];
    let legacy = pem("RSA PRIVATE KEY", b"sealed").replacen(
        '\n',
        "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n",
        1,
    );
    let cases: [(Vec<u8>, &str); 9] = [
        (
            [
                &[0x30, 0x10, 0x02, 0x01, 0x03],
                &pbes2[2..13],
                &[0x07, 0x01],
            ]
            .concat(),
            "openssl pkcs12",
        ),
        (pem("ENCRYPTED PRIVATE KEY", &pbes2).into(), "encrypted key"),
        (pbes2.into(), "encrypted key"),
        (legacy.into(), "encrypted key"),
        (
            KeyPair::generate().unwrap().serialize_pem().into(),
            "does not match",
        ),
        (home.read("cert.pem"), "no private key, only a certificate"),
        (
            pem("PUBLIC KEY", b"public").into(),
            "only a block labelled PUBLIC KEY",
        ),
        (key[..key.len() / 2].into(), "cut short"),
        (Vec::new(), "no private key"),
    ];
    for (content, cause) in cases {
        home.write("bad", content);
        assert_has(
            &home.fails("credentials", &format!("{SERVE} --cert cert.pem --key bad")),
            cause,
        );
    }
    assert_has(
        &home.fails("credentials", &format!("{SERVE} --cert key.pem")),
        "no certificate, only a private key",
    );
}

#[test]
fn a_self_signed_certificate_that_claims_to_be_a_ca_works_by_pin_and_as_its_own_root() {
    let home = home_with_file();
    // What `openssl req -x509` makes by default: a CA with no alternative name.
    write_self_signed(&home, &params("localhost", &[], true));
    let server = home.serve("--cert cert.pem --key key.pem");
    let get = format!("get {}/file --force", server.address);
    for trust in [
        &format!("--pin {}", server.pin),
        "--cacert cert.pem",
        "--insecure",
    ] {
        home.ok(&format!("{get} {trust}"));
    }
    home.ok("cert --cert other.pem --key other.pem");
    let mut by_system_roots = home.command(&format!("{get} --json"));
    let refusal = home
        .spawn(by_system_roots.env("SSL_CERT_FILE", "other.pem"))
        .wait()
        .failed("certificate");
    assert_has(&refusal, "self-signed");
    assert_has(&refusal, &format!("--pin {}", server.pin));
    assert_has(
        &home.fails("certificate", &format!("{get} --pin {}", "0".repeat(64))),
        "does not match",
    );
}

#[test]
fn a_trusted_certificate_must_still_be_current_and_for_this_host() {
    let home = home_with_file();
    let mut expired = params("old", &["127.0.0.1"], true);
    expired.not_after = rcgen::date_time_ymd(2001, 2, 3);
    for (params, cause) in [
        (expired, "expired on Feb  3"),
        (params("other", &["other.test"], true), "other.test"),
    ] {
        write_self_signed(&home, &params);
        let server = home.serve("--cert cert.pem --key key.pem");
        assert_eq!(
            server.process.stderr().contains("expired on"),
            cause.starts_with("expired")
        );
        assert_has(
            &home.fails(
                "certificate",
                &format!("get {}/file --cacert cert.pem", server.address),
            ),
            cause,
        );
    }
}

#[test]
fn the_whole_chain_is_sent_and_a_missing_intermediate_is_named_at_both_ends() {
    let home = home_with_file();
    let new_key = || KeyPair::generate().unwrap();
    let root = CertifiedIssuer::self_signed(params("Root", &[], true), new_key()).unwrap();
    let middle = CertifiedIssuer::signed_by(params("Middle", &[], true), new_key(), &root).unwrap();
    let key = new_key();
    let leaf = params("Leaf", &["127.0.0.1"], false)
        .signed_by(&key, &middle)
        .unwrap()
        .pem();
    home.write("root.pem", root.pem());
    home.write("key.pem", key.serialize_pem());
    home.write("chain.pem", middle.pem() + &leaf);
    home.write("leaf.pem", leaf);

    let server = home.serve("--cert chain.pem --key key.pem --client-ca root.pem");
    assert!(!server.process.stderr().contains("warning"));
    home.ok(&format!(
        "get {}/file --cacert root.pem --cert chain.pem --key key.pem",
        server.address
    ));
    let server = home.serve("--cert leaf.pem --key key.pem");
    assert_has(&server.process.stderr(), "(CN=Middle) is missing");
    assert_has(
        &home.fails(
            "certificate",
            &format!("get {}/file --force --cacert root.pem", server.address),
        ),
        "no intermediate",
    );
}

#[test]
fn a_renewed_certificate_reaches_both_carriers_and_drops_no_connection() {
    let (home, content) = (home_with_file(), random(1, 4 * MIB));
    home.write("www/large", &content);
    home.ok("cert");
    let mut server = home.serve("--cert cert.pem --key key.pem");
    let relay = Relay::to(&server);
    relay.cut_after(MIB);
    // It knows only the old pin, so it could not come back if it were dropped.
    let under_way = home.start(&format!("get {} --json", relay.at("/large")));
    relay.await_cut();

    home.write("key.pem", "half written");
    server.process.await_message("keeping the old certificate");
    home.ok(&format!("get {}", server.at("/file")));
    server.pin = home.ok("cert --force")["pin"].as_str().unwrap().into();
    server.process.await_message(&server.pin);
    relay.mend();
    under_way.wait().ok();
    assert!(home.read("large") == content);
    home.ok(&format!(
        "get {} --force --transport v1",
        server.at("/file")
    ));
    assert_eq!(
        Client::trusting(&home, "cert.pem", &server)
            .get("/file", &[])
            .text(),
        "content"
    );
}

#[test]
fn the_stored_identity_is_private_stable_versioned_and_optional() {
    const PATH: &str = "home/data/ebbtide/identity.pem";
    let home = Home::new();
    assert_eq!(home.serve("").pin, home.serve("").pin);
    assert_eq!(
        fs::metadata(home.path(PATH)).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let newer = home.text(PATH).replace("format 1", "format 2");
    home.write(PATH, &newer);
    assert_has(&home.fails("credentials", SERVE), "newer");
    assert_eq!(home.text(PATH), newer);

    let homeless = home.server(home.command("serve").env("XDG_DATA_HOME", home.path(PATH)));
    assert_has(&homeless.process.stderr(), "the pin will change");
}
