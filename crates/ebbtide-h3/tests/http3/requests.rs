use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Path, Request},
    response::IntoResponse,
    routing::get,
};
use ebbtide::{ClientConfig, ServerConfig, TransportConfig, Version, rustls};
use ebbtide_h3::{Body, ClientConnection, Code, Config, ErrorKind, Peer};
use http::StatusCode;
use tokio::task::JoinSet;

use crate::{
    raw::{self, Raw},
    support::*,
};

#[test]
fn an_axum_app_is_served_over_every_version() {
    run(async {
        for version in [Version::V1, Version::V2, Version::Reverso] {
            let (server, mut client) = quic_configs();
            client.versions(&[version]);
            let net = Net::with((server, client));
            net.serve(Config::default(), hello());
            let client = net.connect().await;
            assert_eq!(client.connection().version(), version);

            let response = client
                .send(request("GET", "/", Body::empty()))
                .await
                .unwrap();
            assert_eq!(
                (response.status(), response.version()),
                (StatusCode::OK, http::Version::HTTP_3)
            );
            assert_eq!(response.headers()["content-length"], "5");
            httpdate::parse_http_date(response.headers()["date"].to_str().unwrap()).unwrap();
            assert_eq!(content(response).await.unwrap(), "hello");

            let missing = client
                .send(request("GET", "/missing", Body::empty()))
                .await
                .unwrap();
            assert_eq!(missing.status(), 404);
        }
    });
}

#[test]
fn bodiless_responses_keep_their_length_and_send_no_content() {
    run_on_each_carrier(async || {
        let net =
            Net::serving(hello().route("/same", get(async || (StatusCode::NOT_MODIFIED, "stale"))));
        let client = net.connect().await;
        let response = client
            .send(request("HEAD", "/", Body::empty()))
            .await
            .unwrap();
        assert_eq!(response.headers()["content-length"], "5");
        assert_eq!(content(response).await.unwrap(), "");
        assert_eq!(fetch(&client, "/same").await.unwrap(), "");
    });
}

#[test]
fn handlers_see_the_address_and_certificate_of_the_client() {
    run_on_each_carrier(async || {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier =
            rustls::server::WebPkiClientVerifier::builder_with_provider(roots(), provider.clone());
        let server = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![IDENTITY.0.clone()], IDENTITY.1.clone_key());
        let client = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots())
            .with_client_auth_cert(vec![IDENTITY.0.clone()], IDENTITY.1.clone_key());
        let net = Net::with((
            ServerConfig::new(Arc::new(server.unwrap())).unwrap(),
            ClientConfig::new(Arc::new(client.unwrap())).unwrap(),
        ));
        let (app, mut calls) = manual();
        net.serve(Config::default(), app);

        let client = net.connect().await;
        let _response = start_get(&client, "/who?am=i");
        let (request, _reply) = calls.next().await;
        assert_eq!(request.uri(), "https://localhost/who?am=i");
        let peer = request.extensions().get::<Peer>().unwrap();
        assert_eq!(peer.remote_address(), client.connection().paths()[0].local);
        assert_eq!(
            peer.certificates().unwrap(),
            std::slice::from_ref(&IDENTITY.0)
        );
    });
}

/// Answers with the request's `x-tag` field, and its path as content.
fn tagged() -> Router {
    let handler = async |Path(name): Path<String>, request: Request| {
        ([("x-tag", request.headers()["x-tag"].clone())], name)
    };
    Router::new().route("/{name}", get(handler))
}

async fn fetch_tagged(client: &ClientConnection, count: usize) {
    let mut requests = JoinSet::new();
    for number in 0..count {
        let client = client.clone();
        requests.spawn(async move {
            let tag = format!("{:0>100}", number / 5);
            let mut request = request("GET", &format!("/{number}"), Body::empty());
            request.headers_mut().insert("x-tag", tag.parse().unwrap());
            let response = client.send(request).await.unwrap();
            assert_eq!(response.headers()["x-tag"], tag);
            assert_eq!(content(response).await.unwrap(), number.to_string());
        });
    }
    requests.join_all().await;
}

#[test]
fn the_dynamic_table_is_used_in_both_directions_unless_either_end_declines() {
    run_on_each_carrier(async || {
        for (server_capacity, client_capacity) in [(4096, 4096), (0, 4096), (4096, 0)] {
            let net = Net::new();
            net.serve(
                config(|c| c.qpack_table_capacity(server_capacity)),
                tagged(),
            );
            let client = ClientConnection::new(
                net.connect_quic().await,
                config(|c| c.qpack_table_capacity(client_capacity)),
            );
            for _ in 0..2 {
                fetch_tagged(&client, 80).await;
            }
            let stats = client.stats();
            assert_eq!(stats.requests, 160);
            for direction in [stats.encoder, stats.decoder] {
                assert_eq!(direction.sections, 160);
                match server_capacity.min(client_capacity) {
                    0 => assert_eq!((direction.inserts, direction.dynamic_references), (0, 0)),
                    _ => assert!(
                        direction.inserts > 0 && direction.dynamic_references > 80,
                        "{stats:?}"
                    ),
                }
            }
        }
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn thousands_of_requests_queue_for_a_few_streams() {
    let (mut server, client) = quic_configs();
    server.transport_config(Arc::new(
        TransportConfig::default()
            .max_concurrent_bidi_streams(20)
            .clone(),
    ));
    let net = Net::with((server, client));
    net.serve(Config::default(), tagged());
    let client = net.connect().await;
    fetch_tagged(&client, 3000).await;
    assert!(
        client.stats().decoder.inserts > 100,
        "the table has turned over many times"
    );
}

#[test]
fn the_pool_shares_one_connection_and_replaces_it_when_it_closes() {
    run_on_each_carrier(async || {
        let count = async |Extension(peer): Extension<Peer>| peer.stats().requests.to_string();
        let net = Net::serving(Router::new().route("/", get(count)));
        let (pool, uri) = (net.pool(), net.uri("/"));
        let (first, second) = tokio::join!(pool.get(uri.clone()), pool.get(uri.clone()));
        drop((first.unwrap(), second.unwrap()));
        assert_eq!(
            content(pool.get(uri.clone()).await.unwrap()).await.unwrap(),
            "3"
        );

        pool.connection(&uri).await.unwrap().shutdown().await;
        assert_eq!(content(pool.get(uri).await.unwrap()).await.unwrap(), "1");
    });
}

#[test]
fn the_pool_explains_what_it_cannot_reach() {
    run_on_each_carrier(async || {
        let (server, _) = quic_configs();
        let distrustful = ClientConfig::with_root_certificates({
            let mut roots = rustls::RootCertStore::empty();
            roots
                .add(rcgen::generate_simple_self_signed([]).unwrap().cert.into())
                .unwrap();
            Arc::new(roots)
        });
        let net = Net::with((server, distrustful.unwrap()));
        net.serve(Config::default(), hello());
        let error = net.pool().get(net.uri("/")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Connect);
        assert!(
            error.is_unprocessed() && error.to_string().contains("certificate"),
            "{error}"
        );

        for uri in ["/relative", "http://127.0.0.1/", "https://127.0.0.1:99999/"] {
            let error = net.pool().get(uri.parse().unwrap()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidMessage, "{uri}");
        }
    });
}

#[test]
fn dropping_the_future_drops_the_handler() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let client = Net::serving(app).connect().await;
        let response = start_get(&client, "/slow");
        let (_request, mut reply) = calls.next().await;
        response.abort();
        reply.closed().await;
        assert_eq!(fetch(&client, "/").await.unwrap(), "hello");
    });
}

#[test]
fn a_handler_that_fails_costs_only_its_own_request() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let client = Net::serving(app).connect().await;

        // Without an answer, the handler panics.
        let response = start_get(&client, "/panic");
        drop(calls.next().await);
        let error = response.await.unwrap().unwrap_err();
        assert_eq!(
            (error.kind(), error.code()),
            (ErrorKind::Reset, Some(Code::INTERNAL_ERROR))
        );
        assert!(!error.is_unprocessed());

        let oversized = [("x-big", "a".repeat(70_000))].into_response();
        for unsendable in [StatusCode::SWITCHING_PROTOCOLS.into_response(), oversized] {
            let response = start_get(&client, "/unsendable");
            calls.next().await.1.send(unsendable).unwrap();
            assert_eq!(response.await.unwrap().unwrap().status(), 500);
        }
    });
}

#[test]
fn continue_is_sent_when_the_handler_reads() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let peer = Raw::client(&Net::serving(app)).await;
        let head = raw::head("PUT", "/file", &[("expect", "100-continue")]);

        let mut unread = peer.open(&head).await;
        calls.next().await.1.send(().into_response()).unwrap();
        assert_eq!(unread.status().await, 200);

        let mut read = peer.open(&head).await;
        let (request, _reply) = calls.next().await;
        tokio::spawn(axum::body::to_bytes(request.into_body(), 10));
        assert_eq!(read.status().await, 100);
    });
}
