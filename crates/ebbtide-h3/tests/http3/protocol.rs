//! What a peer may do, and the error code for what it may not.

use ebbtide_h3::{Code, Config, ErrorKind};

use crate::{
    raw::{
        self, DATA, GOAWAY, HEADERS, PRIORITY_UPDATE, RESERVED, Raw, SETTINGS, frame, head, headers,
    },
    support::*,
};

/// The frames, with reserved ones around each. The last of those sits just before the FIN.
fn greased(frames: &[Vec<u8>], filler: &[u8]) -> Vec<u8> {
    let reserved = frame(RESERVED, filler);
    [&reserved[..], &frames.join(&reserved[..]), &reserved].concat()
}

#[test]
fn a_server_skips_unknown_frames_and_streams() {
    run_on_each_carrier(async || {
        let mut peer = Raw::client(&Net::serving(echo())).await;
        peer.uni(&raw::varint(RESERVED)).await;
        peer.quic.open_uni().await.unwrap().finish().unwrap();
        peer.control(
            &[
                frame(RESERVED, &[7; 100_000]),
                frame(0x0d, &[8]),
                frame(GOAWAY, &[3]),
            ]
            .concat(),
        )
        .await;
        for filler in [&[][..], &[1; 100_000]] {
            let frames = [
                head("POST", "/echo", &[]),
                frame(DATA, b"a"),
                frame(DATA, b""),
                frame(DATA, b"b"),
            ];
            assert_eq!(
                peer.request(&greased(&frames, filler))
                    .await
                    .content()
                    .await,
                b"ab"
            );
        }
    });
}

#[test]
fn a_client_skips_unknown_frames_and_interim_responses() {
    run_on_each_carrier(async || {
        let (peer, client) = Raw::server(Config::default()).await;
        let frames = [
            headers(&[(":status", "103")]),
            headers(&[(":status", "200")]),
            frame(DATA, b"ab"),
            headers(&[("a", "b")]),
        ];
        for (count, expected) in [(2, ""), (3, "ab"), (4, "ab")] {
            for filler in [&[][..], b"grease"] {
                let response = start_get(&client, "/");
                peer.respond(&greased(&frames[..count], filler)).await;
                assert_eq!(
                    content(response.await.unwrap().unwrap()).await.unwrap(),
                    expected
                );
            }
        }
    });
}

#[test]
fn greasing_spares_requests_and_can_be_turned_off() {
    run_on_each_carrier(async || {
        let is_reserved = |id: u64| id >= 0x21 && (id - 0x21).is_multiple_of(0x1f);
        for grease in [true, false] {
            let (mut peer, client) = Raw::server(config(|c| c.grease(grease))).await;
            let _response = start(&client, request("POST", "/", "content".into()));
            let mut stream = peer.accept().await;
            for kind in [HEADERS, DATA] {
                assert_eq!(raw::read_frame(&mut stream.recv).await.unwrap().0, kind);
            }
            assert_eq!(stream.recv.read_to_end(100).await.unwrap(), b"");

            let (stream_type, control) = peer.accept_uni().await;
            let (kind, settings) = raw::read_frame(control).await.unwrap();
            assert_eq!((stream_type, kind), (0, SETTINGS));
            assert_eq!(
                raw::varints(&settings)
                    .into_iter()
                    .step_by(2)
                    .any(is_reserved),
                grease
            );
            if grease {
                assert!(is_reserved(raw::read_frame(control).await.unwrap().0));
            } else {
                client.connection().close(Code::NO_ERROR.into(), b"");
                assert!(raw::read_frame(control).await.is_err());
                continue;
            }
            assert_eq!(
                [peer.accept_uni().await.0, peer.accept_uni().await.0],
                [2, 3]
            );
            assert!(is_reserved(peer.accept_uni().await.0));
        }
    });
}

#[test]
fn a_malformed_request_resets_only_its_stream() {
    run_on_each_carrier(async || {
        let peer = Raw::client(&Net::serving(echo())).await;
        let post = |length| head("POST", "/echo", &[("content-length", length)]);
        for (frames, code) in [
            (vec![], Code::REQUEST_INCOMPLETE),
            (vec![headers(&[(":method", "GET")])], Code::MESSAGE_ERROR),
            (
                vec![head("GET", "/", &[("Upper", "case")])],
                Code::MESSAGE_ERROR,
            ),
            (
                vec![head("CONNECT", "/", &[(":protocol", "websocket")])],
                Code::MESSAGE_ERROR,
            ),
            (vec![post("one")], Code::MESSAGE_ERROR),
            (vec![post("2")], Code::MESSAGE_ERROR),
            (vec![post("2"), frame(DATA, b"a")], Code::MESSAGE_ERROR),
            (vec![post("2"), frame(DATA, b"abc")], Code::MESSAGE_ERROR),
            (
                vec![post("2"), frame(DATA, b"a"), headers(&[("a", "b")])],
                Code::MESSAGE_ERROR,
            ),
            (vec![post("0"), head("GET", "/", &[])], Code::MESSAGE_ERROR),
        ] {
            assert_eq!(
                peer.request(&frames.concat()).await.reset_code().await,
                code,
                "{frames:x?}"
            );
        }
        assert_eq!(
            peer.request(&head("GET", "/", &[])).await.content().await,
            b"hello"
        );
    });
}

#[test]
fn a_bad_response_is_never_accepted() {
    run_on_each_carrier(async || {
        let ok = |length| headers(&[(":status", "200"), ("content-length", length)]);
        for (frames, code) in [
            (vec![], Code::MESSAGE_ERROR),
            (vec![headers(&[("a", "b")])], Code::MESSAGE_ERROR),
            (vec![headers(&[(":status", "100")])], Code::MESSAGE_ERROR),
            (vec![ok("2"), frame(DATA, b"a")], Code::MESSAGE_ERROR),
            (vec![ok("2"), frame(DATA, b"abc")], Code::MESSAGE_ERROR),
            (vec![ok("0"), ok("0")], Code::MESSAGE_ERROR),
            (vec![ok("2"), vec![0, 2, b'a']], Code::FRAME_ERROR),
            (
                vec![headers(&[(":status", "100")]), frame(DATA, b"a")],
                Code::FRAME_UNEXPECTED,
            ),
            (vec![frame(5, &[0, 0, 0])], Code::ID_ERROR),
        ] {
            let (peer, client) = Raw::server(Config::default()).await;
            let bytes = frames.concat();
            let (result, ()) = tokio::join!(fetch(&client, "/"), peer.respond(&bytes));
            let error = result.unwrap_err();
            assert_eq!(
                (error.kind(), error.code()),
                (ErrorKind::Protocol, Some(code)),
                "{frames:x?}"
            );
            assert_eq!(client.is_open(), code == Code::MESSAGE_ERROR);
        }
    });
}

#[test]
fn bad_framing_on_a_request_closes_the_connection() {
    run_on_each_carrier(async || {
        let net = Net::serving(echo());
        let (post, trailers) = (head("POST", "/echo", &[]), headers(&[("a", "b")]));
        for (frames, code) in [
            (vec![frame(DATA, b"a")], Code::FRAME_UNEXPECTED),
            (
                vec![post.clone(), trailers.clone(), frame(DATA, b"a")],
                Code::FRAME_UNEXPECTED,
            ),
            (
                vec![post.clone(), trailers.clone(), trailers],
                Code::FRAME_UNEXPECTED,
            ),
            (
                vec![post.clone(), frame(SETTINGS, b"")],
                Code::FRAME_UNEXPECTED,
            ),
            (vec![frame(6, b"")], Code::FRAME_UNEXPECTED),
            (vec![frame(5, &[0, 0, 0])], Code::FRAME_UNEXPECTED),
            (vec![frame(PRIORITY_UPDATE, &[4])], Code::FRAME_UNEXPECTED),
            (vec![post[..20].to_vec()], Code::FRAME_ERROR),
            (vec![post.clone(), vec![0]], Code::FRAME_ERROR),
            (vec![post, vec![0x21, 5, 0]], Code::FRAME_ERROR),
            (
                vec![frame(HEADERS, &[0, 0, 0x80])],
                Code::QPACK_DECOMPRESSION_FAILED,
            ),
        ] {
            let peer = Raw::client(&net).await;
            let _stream = peer.request(&frames.concat()).await;
            assert_eq!(peer.close_code().await, code, "{frames:x?}");
        }
    });
}

#[test]
fn a_bad_unidirectional_stream_closes_the_connection() {
    run_on_each_carrier(async || {
        let net = Net::serving(hello());
        let settings = |payload: &[u8]| vec![[vec![0], frame(SETTINGS, payload)].concat()];
        let control = |frames: &[Vec<u8>]| vec![[vec![0, 4, 0], frames.concat()].concat()];
        for (streams, code) in [
            (vec![vec![0, 7, 1, 0]], Code::MISSING_SETTINGS),
            (vec![vec![0, 0x21, 0]], Code::MISSING_SETTINGS),
            (settings(&[2, 0]), Code::SETTINGS_ERROR),
            (settings(&[6, 1, 6, 1]), Code::SETTINGS_ERROR),
            (settings(&[0x33, 2]), Code::SETTINGS_ERROR),
            (settings(&[6]), Code::FRAME_ERROR),
            (
                vec![[vec![0, 4], raw::varint(1 << 30)].concat()],
                Code::EXCESSIVE_LOAD,
            ),
            (control(&[frame(SETTINGS, b"")]), Code::FRAME_UNEXPECTED),
            (control(&[frame(DATA, b"")]), Code::FRAME_UNEXPECTED),
            (control(&[frame(GOAWAY, &[0, 0])]), Code::FRAME_ERROR),
            (
                control(&[frame(GOAWAY, &[1]), frame(GOAWAY, &[2])]),
                Code::ID_ERROR,
            ),
            (
                control(&[frame(0x0d, &[2]), frame(0x0d, &[1])]),
                Code::ID_ERROR,
            ),
            (control(&[frame(3, &[0])]), Code::ID_ERROR),
            (control(&[frame(PRIORITY_UPDATE, &[2])]), Code::ID_ERROR),
            (control(&[frame(PRIORITY_UPDATE + 1, &[0])]), Code::ID_ERROR),
            (vec![vec![0], vec![0]], Code::STREAM_CREATION_ERROR),
            (vec![vec![2], vec![2]], Code::STREAM_CREATION_ERROR),
            (vec![vec![1, 0]], Code::STREAM_CREATION_ERROR),
            (vec![vec![2, 0]], Code::QPACK_ENCODER_STREAM_ERROR),
            (vec![vec![3, 0x84]], Code::QPACK_DECODER_STREAM_ERROR),
        ] {
            let mut peer = Raw::silent(net.connect_quic().await);
            for bytes in &streams {
                peer.uni(bytes).await;
            }
            assert_eq!(peer.close_code().await, code, "{streams:x?}");
        }
    });
}

#[test]
fn closing_a_critical_stream_from_either_end_closes_the_connection() {
    run_on_each_carrier(async || {
        let net = Net::serving(hello());
        for (position, stream_type) in [0, 2, 3].into_iter().enumerate() {
            let mut peer = Raw::silent(net.connect_quic().await);
            peer.uni(&[stream_type]).await;
            peer.sent[0].finish().unwrap();
            assert_eq!(peer.close_code().await, Code::CLOSED_CRITICAL_STREAM);

            let mut peer = Raw::client(&net).await;
            for _ in 0..position {
                peer.accept_uni().await;
            }
            peer.accept_uni()
                .await
                .1
                .stop(Code::NO_ERROR.into())
                .unwrap();
            assert_eq!(peer.close_code().await, Code::CLOSED_CRITICAL_STREAM);
        }
    });
}

#[test]
fn a_client_refuses_what_only_clients_may_send() {
    run_on_each_carrier(async || {
        for (bytes, code) in [
            (frame(0x0d, &[0]), Code::FRAME_UNEXPECTED),
            (frame(PRIORITY_UPDATE, &[4]), Code::FRAME_UNEXPECTED),
            (frame(GOAWAY, &[1]), Code::ID_ERROR),
        ] {
            let (mut peer, client) = Raw::server(Config::default()).await;
            peer.control(&bytes).await;
            assert_eq!(peer.close_code().await, code);
            assert_eq!(client.closed().await.code(), Some(code));
        }
        let (peer, _client) = Raw::server(Config::default()).await;
        let _stream = peer.open(b"a").await;
        assert_eq!(peer.close_code().await, Code::STREAM_CREATION_ERROR);

        let (mut peer, _client) = Raw::server(Config::default()).await;
        peer.uni(&[1, 0]).await;
        assert_eq!(peer.close_code().await, Code::ID_ERROR);
    });
}

#[test]
fn a_response_waits_for_its_table_entry_but_not_past_the_close() {
    run_on_each_carrier(async || {
        for arrives in [true, false] {
            let (mut peer, client) = Raw::server(Config::default()).await;
            let blocked = start_get(&client, "/");
            peer.respond(&frame(HEADERS, &[2, 0, 0xd9, 0x80])).await;
            let ok = headers(&[(":status", "200")]);
            tokio::join!(fetch(&client, "/"), peer.respond(&ok))
                .0
                .unwrap();
            assert!(!blocked.is_finished());

            if arrives {
                peer.uni(&[2, 0x3f, 0x45, 0x41, b'a', 1, b'b']).await;
                assert_eq!(blocked.await.unwrap().unwrap().headers()["a"], "b");
            } else {
                peer.quic.close(Code::NO_ERROR.into(), b"");
                assert_eq!(
                    blocked.await.unwrap().unwrap_err().kind(),
                    ErrorKind::ConnectionLost
                );
            }
        }
    });
}
