use std::{sync::Arc, time::Duration};

use axum::{Router, routing::get};
use ebbtide::TransportConfig;
use ebbtide_h3::{Body, Code, Config, ErrorKind};
use tokio::time::{Instant, timeout};

use crate::{
    raw::{self, Raw},
    support::*,
};

/// The start of a HEADERS frame that promises a gigabyte.
fn endless_headers() -> Vec<u8> {
    [raw::varint(raw::HEADERS), raw::varint(1 << 30)].concat()
}

#[test]
fn a_long_header_section_is_refused_on_its_declared_length() {
    run_on_each_carrier(async || {
        let peer = Raw::client(&Net::serving(hello())).await;
        let mut stream = peer.open(&endless_headers()).await;
        assert_eq!(stream.status().await, 431);
        assert_eq!(stream.stop_code().await, Code::NO_ERROR);
        assert_eq!(
            peer.request(&raw::head("GET", "/", &[]))
                .await
                .content()
                .await,
            b"hello"
        );
    });
}

#[test]
fn a_short_section_that_decodes_to_megabytes_is_refused() {
    run_on_each_carrier(async || {
        let mut peer = Raw::client(&Net::serving(hello())).await;
        // A table of 4096 bytes, holding `x` with a value of 3967.
        peer.uni(
            &[
                &[2, 0x3f, 0xe1, 0x1f, 0x41, b'x', 0x7f, 0x80, 0x1e][..],
                &[b'a'; 3967],
            ]
            .concat(),
        )
        .await;
        for (references, status) in [(16, 200), (17, 431), (10_000, 431)] {
            let section = [
                vec![2, 0],
                raw::lines(&raw::target("GET", "/")),
                vec![0x80; references],
            ]
            .concat();
            assert_eq!(
                peer.request(&raw::frame(raw::HEADERS, &section))
                    .await
                    .status()
                    .await,
                status
            );
        }
    });
}

#[test]
fn long_trailers_are_refused_on_their_declared_length() {
    run_on_each_carrier(async || {
        let peer = Raw::client(&Net::serving(echo())).await;
        let mut stream = peer
            .open(&[raw::head("POST", "/echo", &[]), endless_headers()].concat())
            .await;
        assert_eq!(stream.reset_code().await, Code::EXCESSIVE_LOAD);
    });
}

#[test]
fn a_client_limits_responses_too() {
    run_on_each_carrier(async || {
        let (peer, client) = Raw::server(config(|c| c.max_field_section_size(100))).await;
        let dense = raw::frame(raw::HEADERS, &[0, 0, 0xd9, 0xe0, 0xe0]);
        let hints = raw::headers(&[(":status", "103")]).repeat(100);
        for bytes in [endless_headers(), dense, hints] {
            let response = start_get(&client, "/");
            let mut stream = peer.accept().await;
            stream.write(&bytes).await;
            assert_eq!(
                response.await.unwrap().unwrap_err().code(),
                Some(Code::EXCESSIVE_LOAD)
            );
            assert_eq!(stream.stop_code().await, Code::EXCESSIVE_LOAD);
        }
    });
}

#[test]
fn a_client_sends_large_fields_up_to_the_limit_of_the_server() {
    run_on_each_carrier(async || {
        let client = Net::serving(hello()).connect().await;
        fetch(&client, "/").await.unwrap();
        let send = async |len| {
            let mut request = request("GET", "/", Body::empty());
            request
                .headers_mut()
                .insert("cookie", "~".repeat(len).parse().unwrap());
            client.send(request).await
        };
        assert_eq!(send(65_000).await.unwrap().status(), 200);
        assert_eq!(send(66_000).await.unwrap_err().kind(), ErrorKind::TooLarge);
    });
}

#[test]
fn a_request_that_never_arrives_is_rejected() {
    run_on_each_carrier(async || {
        let net = Net::new();
        net.serve(
            config(|c| c.header_timeout(Duration::from_millis(20))),
            hello(),
        );
        let peer = Raw::client(&net).await;
        let mut stream = peer.open(&raw::head("GET", "/", &[])[..20]).await;
        assert_eq!(stream.reset_code().await, Code::REQUEST_REJECTED);
    });
}

#[test]
fn a_peer_that_never_reads_its_feedback_is_cut_off() {
    run_on_each_carrier(async || {
        let (server, mut client) = quic_configs();
        // The server can open its control and encoder streams, but not its decoder stream.
        client.transport_config(Arc::new(
            TransportConfig::default()
                .max_concurrent_uni_streams(2)
                .clone(),
        ));
        let net = Net::with((server, client));
        net.serve(Config::default(), hello());
        let peer = Raw::client(&net).await;
        // Each abandoned request adds a cancellation of up to four bytes to the backlog.
        for _ in 0..40_000 {
            let Ok((mut send, _recv)) = peer.quic.open_bi().await else {
                break;
            };
            send.reset(Code::REQUEST_CANCELLED.into()).ok();
        }
        assert_eq!(peer.close_code().await, Code::EXCESSIVE_LOAD);
    });
}

#[test]
fn a_peer_cannot_enlarge_our_table() {
    run(async {
        let mut peer = Raw::client(&Net::serving(hello())).await;
        // A capacity of 4097.
        peer.uni(&[2, 0x3f, 0xe2, 0x1f]).await;
        assert_eq!(peer.close_code().await, Code::QPACK_ENCODER_STREAM_ERROR);
    });
}

#[test]
fn the_encoder_uses_only_part_of_a_vast_table() {
    run(async {
        let net = Net::new();
        let app = Router::new().route("/", get(async || [("x-tag", "always the same")]));
        net.serve(config(|c| c.qpack_table_capacity(1 << 20)), app);
        let mut peer = Raw::silent(net.connect_quic().await);
        let settings = [vec![1], raw::varint(1 << 20), vec![7, 10]].concat();
        peer.uni(&[vec![0], raw::frame(raw::SETTINGS, &settings)].concat())
            .await;
        for _ in 0..5 {
            let mut stream = peer.request(&raw::head("GET", "/", &[])).await;
            stream.recv.read_to_end(1000).await.unwrap();
        }
        let mut instruction = [0; 3];
        loop {
            if let (2, encoder) = peer.accept_uni().await {
                break encoder.read_exact(&mut instruction).await.unwrap();
            }
        }
        // A capacity of 16,384.
        assert_eq!(instruction, [0x3f, 0xe1, 0x7f]);
    });
}

#[test]
fn only_a_hundred_requests_may_wait_for_table_entries() {
    run(async {
        let peer = Raw::client(&Net::serving(hello())).await;
        let (blocked, mut held) = (raw::frame(raw::HEADERS, &[2, 0, 0x80]), Vec::new());
        for _ in 0..100 {
            held.push(peer.open(&blocked).await);
        }
        assert_eq!(
            peer.request(&raw::head("GET", "/", &[]))
                .await
                .status()
                .await,
            200
        );
        held.push(peer.open(&blocked).await);
        assert_eq!(peer.close_code().await, Code::QPACK_DECOMPRESSION_FAILED);
    });
}

#[tokio::test]
async fn a_client_that_never_reads_its_response_cannot_put_off_a_shutdown_for_ever() {
    let (mut server, mut client) = quic_configs();
    let patient = Arc::new(TransportConfig::default().max_idle_timeout(None).clone());
    server.transport_config(patient.clone());
    client.transport_config(patient);
    let net = Net::with((server, client));
    // A little more than the stream's window.
    let app = Router::new().route("/", get(async || noise(0, 600_000)));
    let (server, serving) = net.serve(Config::default(), app);
    let peer = Raw::client(&net).await;
    let mut unread = peer.request(&raw::head("GET", "/", &[])).await;
    assert_eq!(unread.status().await, 200);

    tokio::time::pause();
    let start = Instant::now();
    server.shutdown();
    timeout(Duration::from_secs(3600), serving)
        .await
        .unwrap()
        .unwrap();
    assert!(start.elapsed() >= Duration::from_secs(600));
}
