//! A congestion controller that the peer sends. These need clang. With the privilege to load eBPF
//! they check that it is used, and without it that it is declined.

use std::process::Command;

use bytes::Bytes;
use ebbtide::Carrier;
use ebbtide::tcpls::{self, TcpOption};

use crate::support::*;

fn cubic() -> Bytes {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/ebpf/cubic.bpf.c");
    let flags = [
        "-O2", "-g", "-Wall", "-Werror", "-target", "bpf", "-c", source, "-o", "-",
    ];
    let output = Command::new("clang")
        .args(flags)
        .output()
        .expect("clang is installed");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout.into()
}

async fn trusting(code: &[u8]) -> Pair {
    let mut config = tcpls::Config::default();
    config.trust_program(tcpls::program_hash(code));
    let mut setup = Setup::new().transport(|transport| transport.tcpls(config));
    setup.client.carrier(Carrier::Tcpls);
    setup.pair().await
}

fn registered() -> Vec<String> {
    let names = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_available_congestion_control");
    let names = names.unwrap();
    names
        .split_whitespace()
        .filter(|name| name.starts_with("ebbtide"))
        .map(Into::into)
        .collect()
}

#[test]
fn trusted_cubic_is_attached_in_mid_transfer_and_unregistered_afterwards() {
    let (code, before) = (cubic(), registered());
    let ours = || {
        registered()
            .iter()
            .filter(|name| !before.contains(name))
            .count()
    };
    run(async {
        let pair = trusting(&code).await;
        let [client, server] = [&pair.client, &pair.server].map(|end| end.tcpls().unwrap());
        let option = TcpOption::Program(code.clone());
        let offers = async {
            [
                server.send_option(&option).await,
                client.send_option(&option).await,
            ]
        };
        match tokio::join!(offers, pair.exchange(8 * MIB)).0 {
            [Ok(()), Ok(())] => assert_eq!(ours(), 2),
            [outcome, _] => {
                let refusal = outcome.unwrap_err().to_string();
                assert!(
                    refusal.contains("CAP_BPF") && refusal.contains("not permitted"),
                    "{refusal}"
                );
            }
        }
        pair.exchange(8 * MIB).await;
        drop(pair);
        until(|| ours() == 0).await;
    });
}

#[test]
fn a_trusted_file_that_is_no_controller_is_declined() {
    run(async {
        let pair = trusting(&payload(3000)).await;
        let outcome = pair
            .server
            .tcpls()
            .unwrap()
            .send_option(&TcpOption::Program(payload(3000)))
            .await;
        assert!(outcome.unwrap_err().to_string().contains("did not take"));
        pair.exchange(1000).await;
    });
}
