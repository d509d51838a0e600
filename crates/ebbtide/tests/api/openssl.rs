//! The plain TLS stream, against OpenSSL's command-line ends.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use ebbtide::{Carrier, tcpls};

use crate::support::*;

/// Ended when dropped.
struct OpenSsl(Child);

impl OpenSsl {
    fn start(args: &[&str]) -> Self {
        let mut command = Command::new("openssl");
        command
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        Self(command.spawn().expect("openssl is installed"))
    }
}

impl Drop for OpenSsl {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn lenient() -> Setup {
    let mut plain = tcpls::Config::default();
    plain.allow_plain_tls(&[b"plain"]);
    let mut setup = Setup::new().transport(|config| config.tcpls(plain).key_update_interval(3));
    setup.client.carrier(Carrier::Tcpls);
    setup
}

#[test]
fn a_client_falls_back_against_s_server() {
    let setup = lenient();
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    let files = [
        ("cert", &setup.identity.certificate[..]),
        ("key", setup.identity.key.secret_der()),
    ];
    let [cert, key] = files.map(|(name, der)| {
        let path = folder.join(format!("{name}-{}.der", std::process::id()));
        std::fs::write(&path, der).unwrap();
        path.to_str().unwrap().to_owned()
    });
    // It answers each line with its reverse.
    let fixed = [
        "s_server",
        "-rev",
        "-accept",
        "127.0.0.1:0",
        "-alpn",
        "plain",
        "-certform",
        "DER",
        "-keyform",
        "DER",
    ];
    let mut openssl = OpenSsl::start(&[&fixed[..], &["-cert", &cert, "-key", &key]].concat());
    let mut lines = BufReader::new(openssl.0.stdout.take().unwrap()).lines();
    let address = lines
        .find_map(|line| line.unwrap().strip_prefix("ACCEPT ")?.parse().ok())
        .unwrap();
    [cert, key]
        .iter()
        .for_each(|path| std::fs::remove_file(path).unwrap());
    run(async {
        let client = setup.client_at(V4);
        for resumed in [false, true] {
            let connection = client.connect(address, "localhost").unwrap().await.unwrap();
            let info = connection.handshake_info().unwrap();
            assert_eq!(
                (connection.carrier(), info.alpn.unwrap(), info.resumed),
                (Carrier::Tls, b"plain".into(), resumed)
            );
            let (mut send, mut recv) = connection.open_bi().await.unwrap();
            for _ in 0..10 {
                send.write_all(b"ebb tide\n").await.unwrap();
                assert_eq!(recv.read_contiguous(9).await.unwrap(), "edit bbe\n");
            }
            assert!(connection.stats().key_updates >= 3);
            send.finish().unwrap();
            connection.closed().await;
        }
    });
}

#[test]
fn a_server_falls_back_against_s_client() {
    run(async {
        let server = lenient().server_at(V4);
        let mut openssl = OpenSsl::start(&[
            "s_client",
            "-quiet",
            "-connect",
            &server.local_addr().unwrap().to_string(),
        ]);
        openssl
            .0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(&payload(4000))
            .unwrap();
        let mut output = openssl.0.stdout.take().unwrap();
        let printed = tokio::task::spawn_blocking(move || {
            let mut printed = Vec::new();
            output.read_to_end(&mut printed).map(|_| printed)
        });
        let connection = server.accept().await.unwrap().await.unwrap();
        assert_eq!(connection.carrier(), Carrier::Tls);
        let (send, mut recv) = connection.accept_bi().await.unwrap();
        assert_eq!(recv.read_contiguous(4000).await.unwrap(), payload(4000));
        send_all(send, payload(MIB)).await;
        assert!(printed.await.unwrap().unwrap() == payload(MIB));
    });
}
