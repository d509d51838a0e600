//! Each async method keeps what its documentation promises about being cancelled.

use bytes::Bytes;
use ebbtide::{ConnectionError, ReadError, WriteError};
use tokio::io::AsyncBufReadExt;

use crate::faulty::Fate;
use crate::support::*;

/// Starts a call afresh, and cancels it, until it is ready at once.
async fn restless<T>(mut call: impl AsyncFnMut() -> T) -> T {
    loop {
        match poll_once(call()).await {
            Some(output) => return output,
            None => tick().await,
        }
    }
}

/// The same, for a call that is sure to be cancelled at least once.
async fn interrupted<T>(mut call: impl AsyncFnMut() -> T) -> T {
    assert!(poll_once(call()).await.is_none(), "the call did not wait");
    restless(call).await
}

#[test]
fn cancelled_reads_lose_nothing() {
    run_on_each_carrier(async || {
        let pair = Setup::new().window(16 * KIB).pair().await;
        for method in 0..4 {
            let (send, mut recv) = pair.stream().await;
            let data = payload(4 * 50 * KIB);
            tokio::spawn(send_all(send, data.clone()));
            let mut read = async || -> Bytes {
                match method {
                    0 => recv.read_chunk(usize::MAX).await.unwrap().unwrap(),
                    1 => recv.read_contiguous(50 * KIB).await.unwrap(),
                    2 => {
                        let mut buffer = [0; 5000];
                        let len = recv.read(&mut buffer).await.unwrap().unwrap();
                        Bytes::copy_from_slice(&buffer[..len])
                    }
                    _ => {
                        let shown = Bytes::copy_from_slice(recv.fill_buf().await.unwrap());
                        recv.consume(shown.len());
                        shown
                    }
                }
            };
            let mut got = interrupted(&mut read).await.to_vec();
            while got.len() < data.len() {
                got.extend(restless(&mut read).await);
            }
            assert!(got == data, "method {method}");
        }
    });
}

#[test]
fn a_cancelled_message_read_leaves_its_bytes_to_any_other_read() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        let (mut send, mut recv) = pair.stream().await;
        let mut data = payload(2 * MIB);
        let all = data.clone();
        send.write_chunk(data.split_to(100)).await.unwrap();
        recv.fill_buf().await.unwrap();
        assert_eq!(poll_once(recv.read_contiguous(MIB)).await, None);
        assert_eq!(recv.read_contiguous(100).await.unwrap(), all[..100]);

        // One byte wakes the next read, although the cancelled one asked for more.
        assert_eq!(poll_once(recv.read_contiguous(MIB)).await, None);
        let reader = parked(async move { (recv.read_chunk(10).await, recv) }).await;
        send.write_chunk(data.split_to(1)).await.unwrap();
        let (byte, recv) = reader.await.unwrap();
        assert_eq!(byte, Ok(Some(all.slice(100..101))));
        tokio::join!(send_all(send, data.clone()), expect_all(recv, data));
    });
}

#[test]
fn reads_that_are_not_cancel_safe_lose_only_what_they_took() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        for exact in [true, false] {
            let (mut send, mut recv) = pair.stream().await;
            send.write_all(b"taken").await.unwrap();
            recv.fill_buf().await.unwrap();
            match exact {
                true => assert_eq!(poll_once(recv.read_exact(&mut [0; 6])).await, None),
                false => assert_eq!(poll_once(recv.read_to_end(6)).await, None),
            }
            send_all(send, payload(9)).await;
            expect_all(recv, payload(9)).await;
        }
    });
}

#[test]
fn a_stream_can_be_stopped_after_a_cancelled_read() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        let (mut send, mut recv) = pair.stream().await;
        assert_eq!(poll_once(recv.read_contiguous(MIB)).await, None);
        recv.stop(code(3)).unwrap();
        assert_eq!(recv.stop(code(4)), Err(ReadError::ClosedStream));
        assert_eq!(
            interrupted(async || send.stopped().await).await,
            Ok(Some(code(3)))
        );
        assert_eq!(send.write(b"x").await, Err(WriteError::Stopped(code(3))));
    });
}

#[test]
fn cancelled_writes_repeat_and_drop_nothing() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        let (mut send, recv) = pair.stream().await;
        let mut data = payload(6 * MIB);
        let reader = tokio::spawn(expect_all(recv, data.clone()));

        let mut chunks = [data.split_to(2 * MIB), data.split_to(MIB)];
        let all = interrupted(async || send.write_all_chunks(&mut chunks).await);
        all.await.unwrap();
        while !data.is_empty() {
            let written = restless(async || send.write(&data).await).await.unwrap();
            _ = data.split_to(written);
        }
        send.finish().unwrap();
        reader.await.unwrap();
    });
}

#[test]
fn writes_that_are_not_cancel_safe_leave_a_prefix() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        let data = payload(4 * MIB);
        for copying in [true, false] {
            let (mut send, mut recv) = pair.stream().await;
            match copying {
                true => assert_eq!(poll_once(send.write_all(&data)).await, None),
                false => assert_eq!(poll_once(send.write_chunk(data.clone())).await, None),
            }
            send.finish().unwrap();
            let got = recv.read_to_end(data.len() - 1).await.unwrap();
            assert!(!got.is_empty() && data.starts_with(&got));
        }
    });
}

#[test]
fn cancelled_opens_and_accepts_skip_no_stream() {
    run_on_each_carrier(async || {
        let setup = Setup::new();
        let setup = setup.transport(|c| {
            c.max_concurrent_bidi_streams(1)
                .max_concurrent_uni_streams(1)
        });
        let Pair { client, server } = setup.pair().await;
        let mut uni = client.open_uni().await.unwrap();
        let mut bi = client.open_bi().await.unwrap();
        for _ in 0..5 {
            let (uni_id, bi_id) = (uni.id(), bi.0.id());
            drop(uni);
            let accepted = interrupted(async || server.accept_uni().await).await;
            assert_eq!(accepted.unwrap().id(), uni_id);
            uni = interrupted(async || client.open_uni().await).await.unwrap();
            assert_eq!(u64::from(uni.id()), u64::from(uni_id) + 4);

            drop(bi);
            let accepted = interrupted(async || server.accept_bi().await).await;
            assert_eq!(accepted.unwrap().0.id(), bi_id);
            bi = interrupted(async || client.open_bi().await).await.unwrap();
            assert_eq!(u64::from(bi.0.id()), u64::from(bi_id) + 4);
        }
    });
}

#[test]
fn a_waiter_that_is_cancelled_takes_no_wake_up_from_another() {
    run_on_each_carrier(async || {
        let Pair { client, server } = Setup::new().pair().await;
        let mut first = Box::pin(server.accept_uni());
        assert!(poll_once(&mut first).await.is_none());
        let other = server.clone();
        let second = parked(async move { other.accept_uni().await }).await;
        send_all(client.open_uni().await.unwrap(), payload(5)).await;
        let recv = second.await.unwrap().unwrap();
        drop(first);
        expect_all(recv, payload(5)).await;
    });
}

#[test]
fn cancelled_datagram_calls_repeat_and_drop_nothing() {
    run_on_each_carrier(async || {
        let setup = Setup::new().transport(|config| config.datagram_send_buffer(1));
        let Pair { client, server } = setup.pair().await;
        client.send_datagram(payload(1)).unwrap();
        let first = interrupted(async || server.read_datagram().await).await;
        assert_eq!(first, Ok(payload(1)));

        client.send_datagram(payload(2)).unwrap();
        assert_eq!(poll_once(client.send_datagram_wait(payload(9))).await, None);
        let sent = interrupted(async || client.send_datagram_wait(payload(3)).await);
        sent.await.unwrap();
        client.send_datagram_wait(payload(4)).await.unwrap();
        for len in 2..=4 {
            assert_eq!(server.read_datagram().await, Ok(payload(len)));
        }
    });
}

#[test]
fn a_connection_outlives_cancelled_waits_at_every_stage() {
    run(async {
        let setup = Setup::new();
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        let address = server.local_addr().unwrap();
        let mut connecting = client.connect(address, "localhost").unwrap();
        assert!(poll_once(&mut connecting).await.is_none());
        let incoming = interrupted(async || server.accept().await).await.unwrap();
        let accepted = incoming.accept().unwrap().into_0rtt().await.unwrap();
        assert_eq!(poll_once(accepted.established()).await, None);

        let connection = restless(async || (&mut connecting).await).await.unwrap();
        restless(async || accepted.established().await)
            .await
            .unwrap();
        let grown = restless(async || connection.max_datagram_size_changed(None).await);
        assert!(grown.await.unwrap().is_some());

        assert_eq!(poll_once(client.wait_idle()).await, None);
        connection.close(code(1), b"");
        assert_closed_by_peer(&interrupted(async || accepted.closed().await).await, 1, b"");
        restless(async || client.wait_idle().await).await;
    });
}

#[test]
fn abandoning_a_handshake_tells_the_peer() {
    run(async {
        let setup = Setup::new();
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        let address = server.local_addr().unwrap();
        let connecting = client.connect(address, "localhost").unwrap();
        let accepting = server.accept().await.unwrap().accept().unwrap();
        drop(accepting.into_0rtt());
        let error = match connecting.await {
            Ok(connection) => connection.closed().await,
            Err(error) => error,
        };
        assert!(
            matches!(error, ConnectionError::ConnectionClosed(_)),
            "{error}"
        );
        server.wait_idle().await;
    });
}

#[test]
fn a_cancelled_graceful_close_goes_ahead() {
    run(async {
        let (pair, socket) = Setup::new().faulty_pair().await;
        let (send, recv) = pair.stream().await;
        socket.set_rule(|_| Fate::Lost);
        send_all(send, payload(KIB)).await;
        let close = pair.client.close_gracefully(code(5), b"done", PATIENCE);
        assert_eq!(poll_once(close).await, None);
        tick().await;
        socket.set_rule(|_| Fate::Sent);
        assert_closed_by_peer(&pair.server.closed().await, 5, b"done");
        expect_all(recv, payload(KIB)).await;
    });
}

#[test]
fn a_cancelled_migration_goes_ahead_and_another_can_follow_at_once() {
    run(async {
        let pair = Setup::new().pair().await;
        pair.client.migrate(bind(V4)).await.unwrap();
        pair.exchange(100).await;
        assert!(poll_once(pair.client.migrate(bind(V4))).await.is_none());
        let last = bind(V4);
        let address = last.local_addr().unwrap();
        pair.client.migrate(last).await.unwrap();
        pair.exchange(100).await;
        assert_eq!(pair.server.remote_address(), address);
        assert_eq!(pair.client.stats().migrations, 3);
    });
}
