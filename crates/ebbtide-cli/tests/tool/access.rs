//! Tokens and client certificates.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, OnceLock};

use base64::prelude::*;
use ebbtide::{ClientConfig, Endpoint};
use ebbtide_h3::{Body, ClientConnection, Config};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::support::wire::{Client, Mock, response};
use crate::support::{Home, assert_has};

#[test]
fn token_appends_to_a_private_file_and_never_to_a_key() {
    let home = Home::new();
    home.write("tokens", "first");
    fs::set_permissions(home.path("tokens"), Permissions::from_mode(0o644)).unwrap();
    let added = home.ok("token tokens")["token"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(
        (home.text("tokens"), added.len()),
        (format!("first\n{added}\n"), 64)
    );
    assert_ne!(home.ok("token fresh")["token"], added);
    for file in ["tokens", "fresh"] {
        assert_eq!(
            fs::metadata(home.path(file)).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
    home.ok("cert");
    assert_has(&home.fails("credentials", "token key.pem"), "line 1");
    home.write("empty", "# nobody yet\n\n");
    assert_has(
        &home.fails(
            "credentials",
            "serve --listen 127.0.0.1:0 --token-file empty",
        ),
        "no token",
    );
}

#[test]
fn every_request_needs_a_token_on_every_carrier_until_it_is_revoked() {
    let home = Home::new();
    home.write("www/file", "content");
    home.write("tokens", "\u{feff}# staff\r\nalpha\r\n\r\n beta \r\n");
    home.write(
        "beta",
        [0xff, 0xfe, b'b', 0, b'e', 0, b't', 0, b'a', 0, b'\n', 0],
    );
    home.write("wrong", "bet");
    let server = home.serve("--token-file tokens");
    let get = format!("get {} --force", server.at("/file"));
    home.ok(&format!("{get} --token-file beta"));
    home.fails("unauthorized", &format!("{get} --token-file wrong"));
    assert_has(
        &home.fails("unauthorized", &format!("get -r {}", server.at("/"))),
        "--token-file",
    );

    let client = Client::new(&home, &server);
    for request in [
        "GET /file",
        "GET /",
        "GET /absent",
        "HEAD /file",
        "PUT /file",
        "OPTIONS *",
    ] {
        for fields in [
            &[][..],
            &["Authorization: Bearer "],
            &["Authorization: Bearer # staff"],
        ] {
            assert_eq!(
                client.send(request, fields, b"").unwrap().status(),
                401,
                "{request}"
            );
        }
    }
    let password = format!(
        "Authorization: Basic {}",
        BASE64_STANDARD.encode("me:alpha")
    );
    assert_eq!(client.get("/file", &[&password]).text(), "content");

    home.write("tokens", "");
    server.process.await_message("admitting nobody");
    assert_eq!(client.get("/file", &[&password]).status(), 401);
}

#[test]
fn a_token_goes_only_to_the_named_origin_and_only_once_that_is_verified() {
    let home = Home::new();
    home.write("token", "secret\n");
    let away = Arc::new(OnceLock::<String>::new());
    let onward = away.clone();
    let named = Mock::new(&home, move |request| match request.target() {
        "/first" => response(302, &["Location: /second"], ""),
        "/second" => response(302, &[onward.get().unwrap()], ""),
        _ => response(200, &[], "done"),
    });
    let back = format!("Location: https://{}/back", named.address);
    let stranger = Mock::new(&home, move |_| response(302, &[&back], ""));
    away.set(format!("Location: https://{}/", stranger.address))
        .unwrap();

    home.fails(
        "certificate",
        &format!(
            "get {}/first --token-file token --pin {}",
            named.address,
            "0".repeat(64)
        ),
    );
    assert!(named.requests().is_empty());
    home.ok(&format!("get {} --token-file token", named.at("/first")));
    let carried = |mock: &Mock| -> Vec<_> {
        mock.requests()
            .iter()
            .map(|request| request.field("authorization") == Some("Bearer secret"))
            .collect()
    };
    assert_eq!(
        (carried(&named), carried(&stranger)),
        (vec![true, true, false], vec![false])
    );
}

#[test]
fn a_client_certificate_is_required_on_every_carrier() {
    let home = Home::new();
    home.write("www/file", "content");
    home.ok("cert --cert known.pem --key known.pem --name known");
    home.ok("cert --cert other.pem --key other.pem --name other");
    let server = home.serve("--client-ca known.pem");
    let get = format!("get {} --force", server.at("/file"));
    home.ok(&format!("{get} --cert known.pem"));
    assert_has(
        &home.fails("unauthorized", &format!("{get} --transport v1")),
        "--cert",
    );
    assert_has(
        &home.fails(
            "unauthorized",
            &format!("{get} --transport v1 --cert other.pem"),
        ),
        "--client-ca",
    );
    assert!(
        Client::new(&home, &server)
            .send("GET /file", &[], b"")
            .is_none()
    );
}

#[tokio::test]
async fn early_data_is_opt_in_and_needs_a_token_too() {
    let home = Home::new();
    home.ok("token token");
    let bearer = format!("Bearer {}", home.text("token").trim());
    for flag in ["", "--early-data"] {
        let server = home.serve(&format!("--token-file token {flag}"));
        let mut roots = RootCertStore::empty();
        let identity = home.path("home/data/ebbtide/identity.pem");
        roots
            .add(CertificateDer::from_pem_file(identity).unwrap())
            .unwrap();
        let mut config = ClientConfig::with_root_certificates(roots.into()).unwrap();
        config.alpn(&[ebbtide_h3::ALPN]).early_data(true);
        let endpoint = Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
        endpoint.set_default_client_config(config);

        // The first connection fetches the ticket.
        for (resumes, field, status) in [
            (false, &*bearer, 200),
            (true, "Bearer wrong", 401),
            (true, &*bearer, 200),
        ] {
            let connecting = endpoint.connect(server.address, "localhost").unwrap();
            let (quic, early) = match connecting.into_0rtt().await {
                Ok(quic) => (quic, true),
                Err(connecting) => (connecting.await.unwrap(), false),
            };
            assert_eq!(early, resumes && !flag.is_empty(), "{flag} {status}");
            let client = ClientConnection::new(quic, Config::default());
            let request = http::Request::get("https://localhost/").header("authorization", field);
            let response = client.send(request.body(Body::empty()).unwrap()).await;
            assert_eq!(response.unwrap().status(), status);
            client.shutdown().await;
        }
    }
}
