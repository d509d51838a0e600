//! Peers that speak only TLS.

use std::io;
use std::time::Instant;

use ebbtide_proto::internal::tcpls::{Action, Session, SocketId};
use ebbtide_proto::tcpls::Carrier;
use ebbtide_proto::{ConnectionError, Dir, ReadError, StreamId};

use crate::net::{Setup, ms, route, settings};
use crate::stock::Stock;
use crate::traffic::noise;

const FIRST: SocketId = SocketId::FIRST;

pub(crate) fn lenient() -> Setup {
    let plain = settings(|config| config.allow_plain_tls(&[b"plain"]));
    Setup::new().transport(|config| {
        config
            .tcpls(plain)
            .initial_stream_window(5000)
            .max_receive_window(5000)
    })
}

pub(crate) fn dial(now: Instant, setup: &Setup) -> Session {
    let mut client = Session::connect(
        now,
        &setup.endpoint(now),
        setup.client.clone(),
        route(0),
        "localhost",
    )
    .unwrap();
    client.on_connected(now, FIRST, route(0));
    client
}

/// Sends a stream each way, through a window that is smaller than a record.
fn converse(now: Instant, session: &mut Session, id: StreamId, peer: &mut Stock) {
    assert_eq!(
        (session.carrier(), session.max_datagram_size()),
        (Carrier::Tls, None)
    );
    peer.say(&noise(100_000));
    peer.tls.send_close_notify();
    session.streams().write(id, &noise(50_000)).unwrap();
    session.streams().finish(id).unwrap();
    let mut read = Vec::new();
    let ended = (0..200).any(|_| {
        peer.exchange(now, session, FIRST);
        let chunk = session.streams().read_chunk(id, usize::MAX);
        read.extend(chunk.iter().flatten().flatten());
        chunk == Ok(None)
    });
    assert!(ended && read == noise(100_000));
    assert!(peer.has_heard_end && peer.heard == noise(50_000));
    assert!(matches!(
        session.close_reason(),
        Some(ConnectionError::ApplicationClosed(_))
    ));
}

#[test]
fn a_client_falls_back_to_one_stream() {
    for alpn in [&[&b"plain"[..]][..], &[]] {
        let (now, mut peer) = (Instant::now(), Stock::server(alpn));
        let mut client = dial(now, &lenient());
        peer.exchange(now, &mut client, FIRST);
        assert_eq!(
            client.handshake_info().unwrap().alpn.as_deref(),
            alpn.first().copied()
        );
        let id = client.streams().open(Dir::Bi).unwrap();
        assert_eq!(
            [Dir::Bi, Dir::Uni].map(|dir| client.streams().open(dir)),
            [None; 2]
        );
        converse(now, &mut client, id, &mut peer);
    }
}

#[test]
fn a_server_falls_back_to_one_stream() {
    for alpn in [&[&b"plain"[..]][..], &[]] {
        let now = Instant::now();
        let (mut peer, attempt) = Stock::knock(now, &lenient().endpoint(now), alpn);
        let mut server = attempt.into_session(now).unwrap();
        let id = server.streams().accept(Dir::Bi).unwrap();
        converse(now, &mut server, id, &mut peer);
    }
}

#[test]
fn neither_end_falls_back_unless_it_is_allowed_to() {
    let (now, setup) = (Instant::now(), Setup::new());
    let (peer, attempt) = Stock::knock(now, &setup.endpoint(now), &[]);
    assert!(attempt.purpose().is_none() && peer.error.is_some());

    let mut client = dial(now, &setup);
    Stock::server(&[]).exchange(now, &mut client, FIRST);
    assert!(
        client
            .close_reason()
            .unwrap()
            .to_string()
            .contains("does not speak TCPLS")
    );
}

#[test]
fn a_stream_that_is_cut_off_never_looks_whole() {
    let now = Instant::now();
    let [mut cut, mut reset] = [(); 2].map(|()| {
        let (mut peer, mut client) = (Stock::server(&[]), dial(now, &lenient()));
        peer.say(b"the server speaks first");
        peer.exchange(now, &mut client, FIRST);
        let id = client.streams().open(Dir::Bi).unwrap();
        peer.exchange(now, &mut client, FIRST);
        assert_eq!(
            client.streams().read_chunk(id, 100).unwrap().unwrap(),
            "the server speaks first"
        );
        (peer, client, id)
    });
    cut.1.on_end_of_input(now, FIRST);
    assert_eq!(cut.1.streams().fill(cut.2), Err(ReadError::Blocked));
    assert!(matches!(
        cut.1.close_reason(),
        Some(ConnectionError::Tcp(_))
    ));

    reset.1.streams().reset(reset.2, 0u32.into()).unwrap();
    reset.0.exchange(now, &mut reset.1, FIRST);
    assert!(reset.1.close_reason().is_some() && !reset.0.has_heard_end);
}

#[test]
fn data_is_not_delivered_while_its_socket_is_full() {
    let (now, mut peer) = (Instant::now(), Stock::server(&[]));
    let mut client = dial(now, &lenient());
    peer.exchange(now, &mut client, FIRST);
    let id = client.streams().open(Dir::Bi).unwrap();
    client.streams().write(id, b"tail").unwrap();
    peer.exchange(now, &mut client, FIRST);
    for blocked in [true, false] {
        client.set_blocked(FIRST, blocked);
        assert_eq!(client.is_delivered(), !blocked);
    }
}

#[test]
fn a_reset_or_unanswered_hello_is_retried_as_plain_tls_only_on_request() {
    for (retry, silent) in [(true, false), (true, true), (false, false)] {
        let setup = Setup::new().tcpls(|config| {
            config
                .allow_plain_tls(&[b"plain"])
                .retry_as_plain_tls(retry.then_some(ms(300)))
        });
        let (now, mut out) = (Instant::now(), [0; 20_000]);
        let mut client = dial(now, &setup);
        client.poll_transmit(now, &mut out).unwrap();
        match silent {
            true => client.handle_timeout(
                client
                    .poll_timeout()
                    .filter(|at| *at == now + ms(300))
                    .unwrap(),
            ),
            false => client.on_socket_error(now, FIRST, io::ErrorKind::ConnectionReset.into()),
        }
        assert_eq!(client.close_reason().is_none(), retry);
        if let Some(Action::Connect { socket, .. }) =
            std::iter::from_fn(|| client.poll_action()).last()
        {
            client.on_connected(now, socket, route(0));
            Stock::server(&[crate::stock::TCPLS, b"plain"]).exchange(now, &mut client, socket);
        }
        assert_eq!(client.carrier() == Carrier::Tls, retry);
    }
}
