use std::sync::Arc;

use axum::response::IntoResponse;
use ebbtide::TransportConfig;
use ebbtide_h3::{ClientConnection, Config, Priority};

use crate::{
    raw::{self, Raw},
    support::*,
};

const SIZE: usize = 4 << 20;

/// Windows so wide that only the scheduler decides what is sent.
fn wide_open() -> (Net, Calls) {
    let (server, mut client) = quic_configs();
    let mut transport = TransportConfig::default();
    transport
        .initial_stream_window(2 * SIZE as u64)
        .initial_connection_window(4 * SIZE as u64);
    client.transport_config(Arc::new(transport));
    let net = Net::with((server, client));
    let (app, calls) = manual();
    net.serve(Config::default(), app);
    (net, calls)
}

#[derive(Clone, Copy, Debug)]
enum Signal {
    Request,
    Response,
    Update,
}

/// Starts two equal downloads, gives the second `priority`, and says whether it ends first.
async fn second_wins(
    client: &ClientConnection,
    calls: &mut Calls,
    signal: Signal,
    priority: Priority,
) -> bool {
    let mut downloads = Vec::new();
    for stated in [Priority::default(), priority] {
        let (feed, body) = Feed::new();
        let (mut request, mut response) = (
            request("GET", "/file", Default::default()),
            body.into_response(),
        );
        let asked = if matches!(signal, Signal::Request) {
            stated
        } else {
            Priority::default()
        };
        request.headers_mut().insert(Priority::HEADER, asked.into());
        if matches!(signal, Signal::Response) {
            response
                .headers_mut()
                .insert(Priority::HEADER, stated.into());
        }
        let pending = start(client, request);
        calls.next().await.1.send(response).unwrap();
        let response = pending.await.unwrap().unwrap();
        if matches!(signal, Signal::Update) {
            response.body().set_priority(stated);
        }
        downloads.push((feed, response));
    }
    fetch(client, "/").await.unwrap();

    let [first, second] = <[_; 2]>::try_from(downloads)
        .ok()
        .unwrap()
        .map(|(feed, response)| {
            feed.data(noise(0, SIZE));
            content(response)
        });
    tokio::select! {
        content = first => content.map(|_| false).unwrap(),
        content = second => content.map(|_| true).unwrap(),
    }
}

#[test]
fn the_more_urgent_response_ends_first() {
    run_on_each_carrier(async || {
        for signal in [Signal::Request, Signal::Response, Signal::Update] {
            for (urgency, wins) in [(0, true), (7, false)] {
                let (net, mut calls) = wide_open();
                let won = second_wins(
                    &net.connect().await,
                    &mut calls,
                    signal,
                    Priority::new(urgency),
                )
                .await;
                assert_eq!(won, wins, "{signal:?}, urgency {urgency}");
            }
        }
    });
}

#[test]
fn an_update_that_overtakes_its_request_overrides_the_header() {
    run_on_each_carrier(async || {
        let (net, mut calls) = wide_open();
        let mut peer = Raw::client(&net).await;
        let mut barrier = peer.request(&raw::head("GET", "/", &[])).await;
        let update = [raw::varint(barrier.id() + 8), b"u=0".to_vec()].concat();
        peer.control(&raw::frame(raw::PRIORITY_UPDATE, &update))
            .await;
        barrier.content().await;

        let mut first = peer
            .request(&raw::head("GET", "/file", &[("priority", "u=3")]))
            .await;
        let mut second = peer
            .request(&raw::head("GET", "/file", &[("priority", "u=7")]))
            .await;
        for (_, reply) in [calls.next().await, calls.next().await] {
            reply.send(noise(0, SIZE).into_response()).unwrap();
        }
        tokio::select! {
            _ = first.content() => panic!("the update was ignored"),
            content = second.content() => assert_eq!(content.len(), SIZE),
        }
    });
}
