//! How streams open, wait and end.

use std::io::ErrorKind;

use ebbtide::{ReadError, WriteError};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

#[test]
fn stopping_wakes_a_blocked_writer_and_leaves_the_response_readable() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let pair = Setup::new().version(version).pair().await;
            let (mut upload, response) = pair.client.open_bi().await.unwrap();
            let writer = parked(async move {
                let outcome = upload.write_chunk(payload(4 * MIB)).await;
                (outcome, upload)
            });
            let writer = writer.await;

            let (answer, mut request) = pair.server.accept_bi().await.unwrap();
            send_all(answer, payload(100)).await;
            request.stop(code(7)).unwrap();
            assert_eq!(request.read_chunk(1).await, Err(ReadError::ClosedStream));

            let (outcome, mut upload) = writer.await.unwrap();
            assert_eq!(outcome, Err(WriteError::Stopped(code(7))));
            expect_all(response, payload(100)).await;
            // The reason outlasts the stream.
            pair.exchange(100).await;
            assert_eq!(upload.stopped().await, Ok(Some(code(7))));
            assert_eq!(upload.finish(), Err(WriteError::Stopped(code(7))));
        }
    });
}

#[test]
fn resetting_wakes_a_blocked_reader() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        let (mut send, mut recv) = pair.stream().await;
        let reader = parked(async move { (recv.read_contiguous(MIB).await, recv) }).await;
        send.write_all(b"part").await.unwrap();
        send.reset(code(9)).unwrap();
        assert_eq!(send.write(b"more").await, Err(WriteError::ClosedStream));

        let (outcome, mut recv) = reader.await.unwrap();
        assert_eq!(outcome, Err(ReadError::Reset(code(9))));
        let again = recv.read_u8().await.unwrap_err();
        assert_eq!(again.kind(), ErrorKind::ConnectionReset);
        assert_eq!(send.stopped().await, Ok(None));
    });
}

#[test]
fn a_writer_resumes_before_everything_is_acknowledged() {
    run_on_each_carrier(async || {
        let pair = Setup::new().window(32 * KIB).pair().await;
        let (send, mut recv) = pair.stream().await;
        let writer = parked(send_all(send, payload(1400 * KIB))).await;
        // The reader stops so early that the first write can never be acknowledged in full.
        recv.read_exact(&mut vec![0; 800 * KIB]).await.unwrap();
        writer.await.unwrap();
        assert!(pair.client.stats().send_memory > 500 * KIB as u64);
    });
}

#[test]
fn writers_share_a_small_send_buffer() {
    run_on_each_carrier(async || {
        let setup = Setup::new().transport(|config| config.send_buffer(32 * KIB as u64));
        let pair = setup.pair().await;
        let mut tasks = tokio::task::JoinSet::new();
        for extra in 0..8 {
            let (send, recv) = pair.stream().await;
            tasks.spawn(send_all(send, payload(100 * KIB + extra)));
            tasks.spawn(expect_all(recv, payload(100 * KIB + extra)));
        }
        tasks.join_all().await;
    });
}

#[test]
fn a_write_that_was_given_up_never_looks_complete() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let pair = Setup::new().version(version).pair().await;
            let (mut send, mut recv) = pair.stream().await;
            assert_eq!(poll_once(send.write_all(&payload(4 * MIB))).await, None);
            recv.read_exact(&mut [0; 100]).await.unwrap();
            drop(send);
            let outcome = recv.read_to_end(usize::MAX).await;
            assert_eq!(outcome, Err(ReadError::Reset(code(0))));
        }
    });
}

#[test]
fn dropping_a_reader_stops_even_a_finished_stream() {
    run_on_each_carrier(async || {
        let pair = Setup::new().window(16 * KIB).pair().await;
        let (mut send, recv) = pair.stream().await;
        send.write_chunk(payload(100 * KIB)).await.unwrap();
        send.finish().unwrap();
        assert_eq!(send.finish(), Err(WriteError::ClosedStream));
        drop(recv);
        // The window that the stream held is free again.
        pair.exchange(100 * KIB).await;
        assert_eq!(send.stopped().await, Ok(Some(code(0))));
    });
}

#[test]
fn reading_or_flushing_announces_a_stream_so_the_acceptor_can_speak_first() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let pair = Setup::new().version(version).pair().await;
            let (_send, recv) = pair.client.open_bi().await.unwrap();
            let reader = tokio::spawn(expect_all(recv, payload(20)));
            let (greeting, _recv) = pair.server.accept_bi().await.unwrap();
            send_all(greeting, payload(20)).await;
            reader.await.unwrap();

            let (mut send, _recv) = pair.server.open_bi().await.unwrap();
            send.flush().await.unwrap();
            assert_eq!(pair.client.accept_bi().await.unwrap().0.id(), send.id());
        }
    });
}

#[test]
fn opening_waits_for_credit_which_every_kind_of_end_returns() {
    run_on_each_carrier(async || {
        let setup = Setup::new().transport(|config| config.max_concurrent_uni_streams(1));
        let pair = setup.pair().await;
        for round in 0..30 {
            let (mut send, mut recv) = pair.stream().await;
            assert!(poll_once(pair.client.open_uni()).await.is_none());
            match round % 3 {
                0 => {
                    send.finish().unwrap();
                    assert_eq!(recv.read_chunk(1).await, Ok(None));
                }
                1 => drop(send),
                _ => {
                    drop(recv);
                    assert_eq!(send.stopped().await, Ok(Some(code(0))));
                }
            }
        }
    });
}

#[test]
fn a_stream_of_higher_priority_overtakes() {
    run_on_each_carrier(async || {
        let pair = Setup::new().window(4 * MIB).pair().await;
        let (low, mut low_recv) = pair.stream().await;
        let (high, high_recv) = pair.stream().await;
        high.set_priority(1);
        // Neither write waits, so both are queued before anything leaves.
        send_all(low, payload(60 * KIB)).await;
        send_all(high, payload(500 * KIB)).await;
        low_recv.read_chunk(1).await.unwrap();
        assert!(pair.server.stats().stream_bytes_received > 500 * KIB as u64);
        expect_all(high_recv, payload(500 * KIB)).await;
    });
}
