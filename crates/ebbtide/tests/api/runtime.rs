//! Living in a tokio runtime: threads, fairness and shutdown.

use ebbtide::{Connection, ConnectionError, Endpoint, ReadError};
use tokio::task::JoinSet;

use crate::faulty::Faulty;
use crate::support::*;

async fn echo(connection: Connection) {
    while let Ok((mut send, mut recv)) = connection.accept_bi().await {
        tokio::spawn(async move {
            // Whatever fails, dropping the halves passes it on.
            tokio::io::copy_buf(&mut recv, &mut send).await.ok()?;
            send.finish().ok()
        });
    }
}

async fn make_requests(connection: Connection, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..40 {
        let (mut send, recv) = connection.open_bi().await.unwrap();
        let scale = rng.u32(..18);
        let data = payload(rng.usize(..1 << scale));
        match rng.u8(..5) {
            0 => send.write_chunk(data).await.unwrap(),
            _ => _ = tokio::join!(send_all(send, data.clone()), expect_all(recv, data)),
        }
    }
}

#[test]
fn many_tasks_on_many_threads_share_few_streams() {
    for_each_carrier(|| {
        run_on(&threads(4), async {
            let setup = Setup::new().transport(|config| config.max_concurrent_bidi_streams(3));
            let (client, server) = (setup.client_at(V4), setup.server_at(V4));
            let mut tasks = JoinSet::new();
            for connection in 0..6 {
                let pair = Pair::between(&client, &server).await;
                tokio::spawn(echo(pair.server));
                for task in 0..8 {
                    tasks.spawn(make_requests(pair.client.clone(), 8 * connection + task));
                }
            }
            tasks.join_all().await;
            tokio::join!(client.wait_idle(), server.wait_idle());
        })
    });
}

#[test]
fn a_loop_over_calls_that_never_wait_still_yields() {
    run_on_each_carrier(async || {
        let setup = Setup::new();
        let server = setup.server_at(V4);
        let pair = Pair::between(&setup.client_at(V4), &server).await;
        server.close(code(0), b"");
        server.wait_idle().await;
        for call in 0..4 {
            let calls = async {
                for _ in 0..1000 {
                    match call {
                        0 => assert!(pair.server.accept_bi().await.is_err()),
                        1 => assert!(pair.server.read_datagram().await.is_err()),
                        2 => assert!(server.accept().await.is_none()),
                        _ => server.wait_idle().await,
                    }
                }
            };
            tokio::select! {
                biased;
                () = calls => panic!("call {call} never yielded"),
                () = async {} => tick().await,
            }
        }
    });
}

#[test]
fn reads_and_writes_that_never_wait_still_yield_and_lose_nothing() {
    async fn yields(calls: impl Future<Output = ()>) -> bool {
        let mut calls = std::pin::pin!(calls);
        tokio::select! {
            biased;
            () = &mut calls => return false,
            () = async {} => calls.await,
        }
        true
    }

    run_on_each_carrier(async || {
        let (pair, data) = (Setup::new().pair().await, payload(5000));
        let (mut send, mut recv) = pair.stream().await;
        let writes = async {
            for byte in data.chunks(1) {
                send.write_all(byte).await.unwrap();
            }
        };
        assert!(yields(writes).await);
        send.finish().unwrap();
        assert_eq!(send.stopped().await, Ok(None));
        let reads = async {
            for byte in data.chunks(1) {
                assert_eq!(recv.read_chunk(1).await.unwrap().unwrap(), byte);
            }
        };
        assert!(yields(reads).await);
    });
}

#[test]
fn an_endpoint_needs_a_runtime() {
    assert!(Endpoint::client(V4.parse().unwrap()).is_err());
}

#[test]
fn a_runtime_that_shuts_down_wakes_the_tasks_of_others() {
    run_on_each_carrier(async || {
        let (setup, doomed) = (Setup::new(), threads(1));
        let server = {
            let _inside = doomed.enter();
            setup.server_at(V4)
        };
        let pair = Pair::between(&setup.client_at(V4), &server).await;
        let (_send, mut recv) = pair.stream().await;
        let reader = parked(async move { recv.read_chunk(1).await }).await;
        let (listener, idler) = (server.clone(), server.clone());
        let listener = parked(async move { listener.accept().await }).await;
        let idler = parked(async move { idler.wait_idle().await }).await;

        doomed.shutdown_background();
        let lost = ReadError::ConnectionLost(ConnectionError::LocallyClosed);
        assert_eq!(reader.await.unwrap(), Err(lost));
        assert!(listener.await.unwrap().is_none());
        idler.await.unwrap();
        assert!(server.add_socket(bind(V4)).is_err());
        assert!(server.rebind(bind(V4)).is_err());
        assert!(server.local_addr().is_err());
    });
}

#[test]
fn handles_can_be_dropped_after_their_runtime() {
    let mut kept = None;
    run(async {
        let pair = Setup::new().pair().await;
        kept = Some((pair.stream().await, pair));
    });
    let (_streams, pair) = kept.unwrap();
    assert_eq!(
        pair.client.close_reason(),
        Some(ConnectionError::LocallyClosed)
    );
}

#[test]
fn nothing_is_left_once_every_handle_is_gone() {
    run(async {
        let (pair, socket) = Setup::new().faulty_pair().await;
        let (mut send, recv) = pair.stream().await;
        let data = payload(MIB);
        send.write_chunk(data.clone()).await.unwrap();
        pair.client.close(code(0), b"");
        assert!(!socket.is_released());
        drop((pair, send, recv));
        until(|| socket.is_released() && data.is_unique()).await;

        let unused = Faulty::new();
        drop(Setup::new().endpoint_on(&unused));
        until(|| unused.is_released()).await;
    });
}
