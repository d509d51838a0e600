//! Bytes arrive whole, by every method, and mostly without a copy.

use bytes::Bytes;
use ebbtide::congestion::Algorithm;
use ebbtide::{CryptoBackend, ReadError, Version};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::support::*;

async fn every_version_and_family() {
    let routes = [
        (V4, V4, "127.0.0.1"),
        (V6, V6, "::1"),
        (DUAL, DUAL, "127.0.0.1"),
        (DUAL, DUAL, "::1"),
        (V4, DUAL, "127.0.0.1"),
        (DUAL, V4, "::ffff:127.0.0.1"),
    ];
    for version in VERSIONS {
        let setup = Setup::new().version(version);
        for (client, server, ip) in routes {
            let server = setup.server_at(server);
            let address = port_at(ip, &server);
            let pair = Pair::via(&setup.client_at(client), &server, address).await;
            assert_eq!([pair.client.version(), pair.server.version()], [version; 2]);
            let ip = address.ip().to_canonical();
            assert_eq!(pair.server.remote_address().ip(), ip);
            assert_eq!(pair.server.local_ip(), Some(ip));
            pair.exchange(2 * MIB).await;
        }
    }
}

#[test]
fn every_version_and_family_transfers_on_one_thread() {
    run(every_version_and_family());
}

#[test]
fn every_version_and_family_transfers_on_many_threads() {
    run_on(&threads(4), every_version_and_family());
}

#[test]
fn the_default_is_reverso_unless_the_server_lacks_it() {
    run(async {
        let mut setup = Setup::new();
        setup.client.resumption(false);
        assert_eq!(setup.pair().await.client.version(), Version::Reverso);
        setup.server.versions(&[Version::V1]);
        assert_eq!(setup.pair().await.client.version(), Version::V1);
    });
}

#[test]
fn every_version_and_controller_survives_loss() {
    run(async {
        let algorithms = [Algorithm::Cubic, Algorithm::Bbr, Algorithm::NewReno];
        for (version, algorithm) in VERSIONS.into_iter().zip(algorithms) {
            let setup = Setup::new().version(version);
            let setup = setup.transport(|c| c.congestion(algorithm).max_udp_payload(1452));
            let (pair, socket) = setup.faulty_pair().await;
            socket.lose_one_in(20);
            pair.exchange(MIB).await;
            assert!(pair.client.stats().packets_lost > 0);
        }
    });
}

#[test]
fn every_way_to_write_joins_into_one_stream() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let pair = Setup::new().version(version).pair().await;
            let (mut send, recv) = pair.stream().await;
            let mut data = payload(8 * MIB);
            let reader = tokio::spawn(expect_all(recv, data.clone()));

            assert_eq!(send.write(&[]).await, Ok(0));
            let written = send.write(&data).await.unwrap();
            assert!((1..data.len()).contains(&written));
            _ = data.split_to(written);
            send.write_all(&data.split_to(MIB + 1)).await.unwrap();
            send.write_chunk(data.split_to(MIB + 2)).await.unwrap();
            let mut chunks = [data.split_to(3), Bytes::new(), data.split_to(MIB)];
            send.write_all_chunks(&mut chunks).await.unwrap();
            let polled = std::future::poll_fn(|cx| send.poll_write_chunk(cx, &mut data));
            assert!(polled.await.unwrap() > 0);
            tokio::io::copy(&mut &data[..], &mut send).await.unwrap();
            send.shutdown().await.unwrap();
            send.shutdown().await.unwrap();

            reader.await.unwrap();
            assert_eq!(send.stopped().await, Ok(None));
            assert_eq!(pair.client.stats().stream_bytes_sent, 8 * MIB as u64);
        }
    });
}

#[test]
fn every_way_to_read_takes_turns_on_one_stream() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let pair = Setup::new().version(version).pair().await;
            let (send, mut recv) = pair.stream().await;
            assert_eq!(recv.read(&mut []).await, Ok(Some(0)));
            let data = payload(16 * MIB);
            tokio::spawn(send_all(send, data.clone()));

            let mut rng = fastrand::Rng::with_seed(1);
            let mut got = Vec::new();
            while got.len() < 15 * MIB {
                let scale = rng.u32(..19);
                let len = rng.usize(1..=1 << scale);
                let mut buffer = vec![0; len];
                match rng.u8(..6) {
                    0 => {
                        let len = recv.read(&mut buffer).await.unwrap().unwrap();
                        buffer.truncate(len);
                    }
                    1 => recv.read_exact(&mut buffer).await.unwrap(),
                    2 => buffer = recv.read_chunk(len).await.unwrap().unwrap().into(),
                    3 => buffer = recv.read_contiguous(len).await.unwrap().into(),
                    4 => {
                        let len = AsyncReadExt::read(&mut recv, &mut buffer).await.unwrap();
                        buffer.truncate(len);
                    }
                    _ => {
                        let shown = recv.fill_buf().await.unwrap();
                        buffer = shown[..len.min(shown.len())].to_vec();
                        recv.consume(buffer.len());
                    }
                }
                assert!((1..=len).contains(&buffer.len()));
                got.extend(buffer);
            }
            got.extend(recv.read_to_end(MIB).await.unwrap());
            assert!(got == data, "wrong bytes in {version}");

            assert_eq!(recv.read(&mut [0]).await, Ok(None));
            assert_eq!(recv.read_chunk(1).await, Ok(None));
            assert_eq!(recv.fill_buf().await.unwrap(), b"");
            assert_eq!(recv.read_contiguous(1).await, Err(ReadError::FinishedEarly));
        }
    });
}

#[test]
fn a_message_arrives_as_one_slice_whatever_the_window() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            for window in [16 * KIB, 4 * MIB] {
                let pair = Setup::new().version(version).window(window).pair().await;
                let (send, mut recv) = pair.stream().await;
                let data = payload(2 * MIB + 4);
                tokio::spawn(send_all(send, data.clone()));
                assert!(recv.read_contiguous(MIB).await.unwrap() == data[..MIB]);

                // What `fill_buf` has shown but not given up belongs to the next message.
                assert_eq!(recv.fill_buf().await.unwrap()[0], data[MIB]);
                recv.consume(1);
                assert!(recv.read_contiguous(MIB).await.unwrap() == data[MIB + 1..][..MIB]);
                expect_all(recv, data.slice(2 * MIB + 1..)).await;
            }
        }
    });
}

#[test]
fn a_message_that_cannot_be_had_consumes_nothing() {
    run_on_each_carrier(async || {
        let setup = Setup::new().transport(|config| config.max_contiguous_read(100));
        let pair = setup.pair().await;
        let (send, mut recv) = pair.stream().await;
        send_all(send, payload(50)).await;
        assert_eq!(recv.fill_buf().await.unwrap(), payload(50));
        assert_eq!(recv.read_contiguous(101).await, Err(ReadError::TooLong));
        assert_eq!(
            recv.read_contiguous(51).await,
            Err(ReadError::FinishedEarly)
        );
        expect_all(recv, payload(50)).await;
    });
}

#[test]
fn copying_reads_report_a_stream_of_the_wrong_length() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        for (limit, outcome) in [(50, Ok(payload(50).into())), (49, Err(ReadError::TooLong))] {
            let (send, mut recv) = pair.stream().await;
            send_all(send, payload(50)).await;
            assert_eq!(recv.read_to_end(limit).await, outcome);
        }
        let (send, mut recv) = pair.stream().await;
        send_all(send, payload(50)).await;
        let outcome = recv.read_exact(&mut [0; 51]).await;
        assert_eq!(outcome, Err(ReadError::FinishedEarly));
    });
}

/// Sends `count` streams of `len` bytes at once, in packets of up to each of `mtus`.
async fn assert_uncopied(count: usize, len: usize, mtus: &[u16]) {
    for &mtu in mtus {
        let setup = Setup::new().version(Version::Reverso);
        let setup =
            setup.transport(|c| c.crypto_backend(CryptoBackend::AwsLc).max_udp_payload(mtu));
        let pair = setup.pair().await;
        let data = payload(len);
        let mut tasks = JoinSet::new();
        for _ in 0..count {
            let send = pair.client.open_uni().await.unwrap();
            tasks.spawn(send_all(send, data.clone()));
        }
        for _ in 0..count {
            let recv = pair.server.accept_uni().await.unwrap();
            tasks.spawn(expect_all(recv, data.clone()));
        }
        tasks.join_all().await;

        let (sender, receiver) = (pair.client.stats(), pair.server.stats());
        assert_eq!(receiver.stream_bytes_received, (count * len) as u64);
        // A host with small socket buffers drops packets, and what fills a gap is copied.
        let resent = sender.packets_lost * u64::from(sender.paths[0].mtu);
        assert!(
            receiver.bytes_copied <= receiver.stream_bytes_received / 100 + resent,
            "{} bytes copied at MTU {mtu}, with {} packets lost",
            receiver.bytes_copied,
            sender.packets_lost,
        );
    }
}

#[test]
fn one_reverso_stream_is_99_percent_uncopied() {
    run(assert_uncopied(1, 32 * MIB, &[1452, u16::MAX]));
}

#[test]
fn eighty_reverso_streams_are_99_percent_uncopied() {
    run(assert_uncopied(80, MIB, &[1452, u16::MAX]));
}
