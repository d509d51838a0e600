//! s2n-quic with rustls, through its chunk API.

use anyhow::{Context, Result};
use bytes::Bytes;
use s2n_quic::client::Connect;
use s2n_quic::provider::limits::Limits;
use s2n_quic::provider::{io, tls};
use s2n_quic::{Client, Connection, Server};

use super::udp::PATIENCE;
use super::{Job, Stopwatch, UDP_PAYLOAD};
use crate::payload::Payload;
use crate::process::tell_parent;
use crate::stack::{SERVER_NAME, STREAM_WINDOW};

/// s2n-quic counts the IPv4 and UDP headers.
const MTU: u16 = UDP_PAYLOAD + 28;

pub(super) async fn run(job: Job) -> Result<()> {
    let socket = job.bind()?;
    socket.set_nonblocking(true)?;
    let io = io::tokio::Builder::default()
        .with_rx_socket(socket)?
        .with_base_mtu(MTU)?
        .with_initial_mtu(MTU)?
        .with_max_mtu(MTU)?
        .build()?;
    let window = u64::from(STREAM_WINDOW);
    let limits = Limits::new()
        .with_data_window(4 * window)?
        .with_unidirectional_data_window(window)?;
    if let Some(server) = job.server {
        let client = Client::builder()
            .with_tls(tls::rustls::Client::from(job.setup.client_tls()?))?
            .with_io(io)?
            .with_limits(limits)?
            .start()?;
        let attempt = Connect::new(server).with_server_name(SERVER_NAME);
        transfer(&job, client.connect(attempt).await?).await
    } else {
        let mut server = Server::builder()
            .with_tls(tls::rustls::Server::from(job.setup.server_tls()?))?
            .with_io(io)?
            .with_limits(limits)?
            .start()?;
        transfer(&job, server.accept().await.context("closed")?).await
    }
}

async fn transfer(job: &Job, mut connection: Connection) -> Result<()> {
    let (sends, bytes) = job.bulk()?;
    let mut payload = Payload::new(bytes);
    let stopwatch = Stopwatch::start();
    if sends {
        let mut stream = connection.open_send_stream().await?;
        for chunk in payload {
            stream.send(chunk).await?;
        }
        stream.close().await?;
    } else {
        let stream = connection.accept_receive_stream().await?;
        let mut stream = stream.context("closed")?;
        let (mut chunks, mut is_open) = (vec![Bytes::new(); 64], true);
        while is_open {
            let count;
            (count, is_open) = stream.receive_vectored(&mut chunks).await?;
            chunks[..count]
                .iter_mut()
                .try_for_each(|chunk| payload.check(&std::mem::take(chunk)))?;
        }
        payload.check_end()?;
    }
    tell_parent(&stopwatch.report())?;
    // The sender still waits for its last acknowledgement.
    tokio::time::sleep(PATIENCE).await;
    Ok(())
}
