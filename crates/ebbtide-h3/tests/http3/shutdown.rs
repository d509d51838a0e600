use std::time::Duration;

use axum::{Router, response::IntoResponse, routing::get};
use ebbtide::Version;
use ebbtide_h3::{Code, Config, ErrorKind, Server};
use tokio::task::JoinSet;

use crate::{
    raw::{self, GOAWAY, Raw},
    support::*,
};

#[test]
fn responses_under_way_are_delivered_whole() {
    run_on_each_carrier(async || {
        let net = Net::new();
        let (app, mut calls) = manual();
        let (server, serving) = net.serve(Config::default(), app);
        let client = net.connect().await;
        let response = start_get(&client, "/file");
        let (_, reply) = calls.next().await;

        server.shutdown();
        while client.is_open() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let refused = fetch(&client, "/").await.unwrap_err();
        assert_eq!(
            (refused.kind(), refused.is_unprocessed()),
            (ErrorKind::GoingAway, true)
        );
        assert!(!serving.is_finished());

        let file = noise(1, 16 << 20);
        reply.send(file.clone().into_response()).unwrap();
        // As if the process exited the moment that `serve` returns.
        let exit = async {
            serving.await.unwrap();
            net.server.close(Code::INTERNAL_ERROR.into(), b"");
        };
        let ((), received) = tokio::join!(exit, content(response.await.unwrap().unwrap()));
        assert!(received.unwrap() == file);
    });
}

#[test]
fn goaway_names_the_first_stream_refused() {
    run(async {
        for (version, first_id) in [(Version::V1, 0), (Version::Reverso, 4)] {
            for requests in [0, 2] {
                let (server, mut client) = quic_configs();
                client.versions(&[version]);
                let net = Net::with((server, client));
                let (app, mut calls) = manual();
                let (server, serving) = net.serve(Config::default(), app);
                let mut peer = Raw::client(&net).await;
                let mut held = Vec::new();
                for _ in 0..requests {
                    held.push((
                        peer.request(&raw::head("GET", "/held", &[])).await,
                        calls.next().await.1,
                    ));
                }

                let (_, control) = peer.accept_uni().await;
                server.shutdown();
                let mut ids = Vec::new();
                while ids.len() < 2 {
                    if let (GOAWAY, id) = raw::read_frame(control).await.unwrap() {
                        ids.extend(raw::varints(&id));
                    }
                }
                assert_eq!(ids, [(1 << 62) - 4, first_id + 4 * requests]);

                for (mut stream, reply) in held {
                    let mut late = peer.request(&raw::head("GET", "/late", &[])).await;
                    assert_eq!(late.reset_code().await, Code::REQUEST_REJECTED);
                    reply.send("done".into_response()).unwrap();
                    assert_eq!(stream.content().await, b"done");
                }
                assert_eq!(peer.close_code().await, Code::NO_ERROR);
                serving.await.unwrap();
                assert!(calls.is_empty());
            }
        }
    });
}

#[test]
fn a_new_server_takes_over_the_endpoint_and_no_request_is_lost() {
    run_on_each_carrier(async || {
        let net = Net::new();
        let named = |name| Router::new().route("/", get(async move || name));
        let (old, drained) = net.serve(Config::default(), named("old"));
        let (pool, uri) = (net.pool(), net.uri("/"));
        assert_eq!(
            content(pool.get(uri.clone()).await.unwrap()).await.unwrap(),
            "old"
        );

        let mut users = JoinSet::new();
        for _ in 0..20 {
            let (pool, uri) = (pool.clone(), uri.clone());
            users.spawn(async move {
                while content(pool.get(uri.clone()).await.unwrap()).await.unwrap() == "old" {}
            });
        }
        pool.get(uri).await.unwrap();
        old.shutdown();
        net.serve(Config::default(), named("new"));
        users.join_all().await;
        drained.await.unwrap();
    });
}

#[test]
fn only_requests_that_the_server_disowned_are_unprocessed() {
    run_on_each_carrier(async || {
        let (mut peer, client) = Raw::server(Config::default()).await;
        let mut requests = Vec::new();
        for _ in 0..4 {
            requests.push((start_get(&client, "/"), peer.accept().await));
        }
        requests[0]
            .1
            .send
            .reset(Code::REQUEST_REJECTED.into())
            .unwrap();
        requests[1]
            .1
            .send
            .reset(Code::REQUEST_CANCELLED.into())
            .unwrap();
        peer.control(&raw::frame(GOAWAY, &raw::varint(requests[3].1.id())))
            .await;
        peer.quic
            .close_gracefully(Code::NO_ERROR.into(), b"", Duration::from_secs(20))
            .await
            .unwrap();

        let expected = [
            (ErrorKind::Reset, true),
            (ErrorKind::Reset, false),
            (ErrorKind::ConnectionLost, false),
            (ErrorKind::GoingAway, true),
        ];
        for ((response, _), expected) in requests.into_iter().zip(expected) {
            let error = response.await.unwrap().unwrap_err();
            assert_eq!((error.kind(), error.is_unprocessed()), expected);
        }
    });
}

#[test]
fn the_pool_retries_a_rejected_request_only_if_it_still_has_the_body() {
    run_on_each_carrier(async || {
        let net = Net::new();
        let endpoint = net.server.clone();
        tokio::spawn(async move {
            let peer = Raw::new(endpoint.accept().await.unwrap().await.unwrap()).await;
            peer.accept()
                .await
                .send
                .reset(Code::REQUEST_REJECTED.into())
                .unwrap();
            peer.respond(&raw::headers(&[(":status", "204")])).await;
            loop {
                peer.accept()
                    .await
                    .send
                    .reset(Code::REQUEST_REJECTED.into())
                    .unwrap();
            }
        });
        let pool = net.pool();
        let post = |body: &str| {
            pool.send(
                http::Request::post(net.uri("/"))
                    .body(body.to_owned())
                    .unwrap(),
            )
        };
        let connection = pool.connection(&net.uri("/")).await.unwrap();

        assert_eq!(post("").await.unwrap().status(), 204);
        assert!(post("content").await.unwrap_err().is_unprocessed());
        assert_eq!(connection.stats().requests, 3);
        assert!(post("").await.unwrap_err().is_unprocessed());
        assert_eq!(connection.stats().requests, 6);
    });
}

#[test]
fn a_client_closes_cleanly_after_its_last_response() {
    run_on_each_carrier(async || {
        let net = Net::new();
        let endpoint = net.server.clone();
        let serving = tokio::spawn(async move {
            let connection = endpoint.accept().await.unwrap().await.unwrap();
            Server::default().serve_connection(connection, echo()).await
        });
        let (feed, body) = Feed::new();
        let client = net.connect().await;
        let response = client.send(request("POST", "/echo", body)).await.unwrap();
        drop(client);

        feed.data("still here");
        drop(feed);
        assert_eq!(content(response).await.unwrap(), "still here");
        serving.await.unwrap().unwrap();
    });
}
