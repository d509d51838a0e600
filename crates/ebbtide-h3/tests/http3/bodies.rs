use axum::response::IntoResponse;
use ebbtide_h3::{Code, ErrorKind};
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full};

use crate::{
    raw::{self, Raw},
    support::*,
};

#[test]
fn bodies_and_trailers_stream_both_ways_at_once() {
    run_on_each_carrier(async || {
        let client = Net::serving(echo()).connect().await;
        let (feed, body) = Feed::new();
        let mut echoed = client
            .send(request("POST", "/echo", body))
            .await
            .unwrap()
            .into_body();
        for word in ["ping", "pong"] {
            feed.data("");
            feed.data(word);
            assert_eq!(echoed.chunk().await.unwrap().unwrap(), word);
        }
        let trailers = HeaderMap::from_iter([(http::header::ETAG, "\"1\"".parse().unwrap())]);
        feed.0.send(Ok(Frame::trailers(trailers.clone()))).unwrap();
        assert_eq!(echoed.trailers().await.unwrap(), Some(trailers));
    });
}

#[test]
fn a_body_far_beyond_the_windows_comes_back_exactly() {
    run_on_each_carrier(async || {
        let client = Net::serving(echo()).connect().await;
        let sent = noise(1, 40 << 20);
        let response = client
            .send(request("POST", "/echo", Full::new(sent.clone())))
            .await
            .unwrap();
        assert!(content(response).await.unwrap() == sent);
    });
}

#[test]
fn chunks_are_slices_of_the_buffer_that_the_transport_filled() {
    run_on_each_carrier(async || {
        let (peer, client) = Raw::server(Default::default()).await;
        let response = start_get(&client, "/");
        let frames = [
            raw::frame(raw::DATA, b"first"),
            raw::frame(raw::DATA, b"second"),
        ]
        .concat();
        peer.respond(&[raw::headers(&[(":status", "200")]), frames].concat())
            .await;

        let mut body = response.await.unwrap().unwrap().into_body();
        let (first, second) = (
            body.chunk().await.unwrap().unwrap(),
            body.chunk().await.unwrap().unwrap(),
        );
        // The second frame's 16-byte header still lies between them.
        assert_eq!(second.as_ptr(), first.as_ptr_range().end.wrapping_add(16));
    });
}

#[test]
fn a_response_that_fails_half_way_never_looks_complete() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let client = Net::serving(app).connect().await;
        let endings: [(_, fn(Feed)); 4] = [
            (None, |feed| feed.fail()),
            (Some(4u32), |feed| feed.fail()),
            (Some(5), drop),
            (Some(5), |feed| feed.data("too much")),
        ];
        for (length, end) in endings {
            let response = start_get(&client, "/file");
            let (feed, body) = Feed::new();
            let length = length.map(|length| [("content-length", length)]);
            calls
                .next()
                .await
                .1
                .send((length, body).into_response())
                .unwrap();
            feed.data("half");
            let mut body = response.await.unwrap().unwrap().into_body();
            assert_eq!(body.chunk().await.unwrap().unwrap(), "half");

            end(feed);
            for _ in 0..2 {
                assert_eq!(
                    body.chunk().await.unwrap_err().code(),
                    Some(Code::INTERNAL_ERROR)
                );
            }
        }
    });
}

#[test]
fn an_upload_that_fails_half_way_is_an_error_at_both_ends() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let client = Net::serving(app).connect().await;
        let (feed, body) = Feed::new();
        feed.data("half");
        let response = start(&client, request("PUT", "/file", body));
        let (upload, _reply) = calls.next().await;
        feed.fail();

        let error = response.await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Body);
        assert_eq!(
            std::error::Error::source(&error).unwrap().to_string(),
            "disk on fire"
        );
        assert_eq!(
            body_error(upload).await.code(),
            Some(Code::REQUEST_CANCELLED)
        );
    });
}

#[test]
fn a_lost_connection_is_an_error_in_the_body() {
    run_on_each_carrier(async || {
        let net = Net::serving(echo());
        let (feed, body) = Feed::new();
        let response = net
            .connect()
            .await
            .send(request("POST", "/echo", body))
            .await
            .unwrap();
        net.server.close(Code::NO_ERROR.into(), b"");
        let error = content(response).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.is_unprocessed()),
            (ErrorKind::ConnectionLost, false)
        );
        feed.abandoned().await;
    });
}

#[test]
fn dropping_a_response_cancels_both_directions() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let client = Net::serving(app).connect().await;
        let ((upload_feed, upload), (download_feed, download)) = (Feed::new(), Feed::new());
        let response = start(&client, request("POST", "/both", upload));
        let (upload, reply) = calls.next().await;
        reply.send(download.into_response()).unwrap();

        drop(response.await.unwrap().unwrap());
        upload_feed.abandoned().await;
        download_feed.abandoned().await;
        assert_eq!(
            body_error(upload).await.code(),
            Some(Code::REQUEST_CANCELLED)
        );
    });
}

#[test]
fn a_response_survives_the_server_refusing_the_upload() {
    run_on_each_carrier(async || {
        let app = hello().fallback(async || (StatusCode::PAYLOAD_TOO_LARGE, "too large"));
        let client = Net::serving(app).connect().await;
        let (feed, body) = Feed::new();
        feed.data(noise(2, 32 << 20));
        let response = client.send(request("PUT", "/file", body)).await.unwrap();
        feed.abandoned().await;
        assert_eq!(content(response).await.unwrap(), "too large");
    });
}

#[test]
fn an_upload_outlives_a_complete_response_and_the_client() {
    run_on_each_carrier(async || {
        let (app, mut calls) = manual();
        let client = Net::serving(app).connect().await;
        let (feed, body) = Feed::new();
        let response = start(&client, request("PUT", "/file", body));
        let (upload, reply) = calls.next().await;
        reply.send(StatusCode::ACCEPTED.into_response()).unwrap();
        drop((response.await.unwrap().unwrap(), client));

        let sent = noise(3, 4 << 20);
        feed.data(sent.clone());
        drop(feed);
        assert!(upload.into_body().collect().await.unwrap().to_bytes() == sent);
    });
}

#[test]
fn collecting_stops_at_the_limit() {
    run_on_each_carrier(async || {
        let client = Net::serving(echo()).connect().await;
        for (limit, fits) in [(4, false), (5, true)] {
            let (feed, undeclared) = Feed::new();
            feed.data("hello");
            drop(feed);
            for body in [undeclared, "hello".into()] {
                let response = client.send(request("POST", "/echo", body)).await.unwrap();
                let collected = response
                    .into_body()
                    .bytes(limit)
                    .await
                    .map_err(|error| error.kind());
                assert_eq!(
                    collected,
                    if fits {
                        Ok("hello".into())
                    } else {
                        Err(ErrorKind::TooLarge)
                    }
                );
            }
        }
    });
}
