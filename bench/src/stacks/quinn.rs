//! quinn, through its chunk API, with the settings that measured fastest.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig};

use super::{Job, Report, Role, SERVER_NAME, Stopwatch, UDP_PAYLOAD};

/// Faster than its default of 1.25 MB. Asking for fewer acknowledgements made it slower.
const STREAM_WINDOW: u32 = 4_000_000;

fn transport() -> Arc<TransportConfig> {
    let mut config = TransportConfig::default();
    config
        .initial_mtu(UDP_PAYLOAD)
        .mtu_discovery_config(None)
        .stream_receive_window(STREAM_WINDOW.into());
    config.into()
}

pub(super) async fn run(job: Job) -> Result<Report> {
    let Job {
        socket,
        role,
        sends,
        mut payload,
    } = job;
    let (endpoint, connection);
    match role {
        Role::Server(tls) => {
            let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
            config.transport_config(transport());
            endpoint = Endpoint::new(
                EndpointConfig::default(),
                Some(config),
                socket,
                Arc::new(TokioRuntime),
            )?;
            connection = endpoint.accept().await.context("closed")?.await?;
        }
        Role::Client(tls, server) => {
            let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
            config.transport_config(transport());
            endpoint = Endpoint::new(
                EndpointConfig::default(),
                None,
                socket,
                Arc::new(TokioRuntime),
            )?;
            connection = endpoint.connect_with(config, server, SERVER_NAME)?.await?;
        }
    }

    let stopwatch = Stopwatch::start();
    if sends {
        let mut stream = connection.open_uni().await?;
        for chunk in payload {
            stream.write_chunk(chunk).await?;
        }
        stream.finish()?;
        connection.closed().await;
        return Ok(stopwatch.report(None));
    }
    let mut stream = connection.accept_uni().await?;
    let mut chunks = [const { Bytes::new() }; 64];
    while let Some(count) = stream.read_chunks(&mut chunks).await? {
        chunks[..count]
            .iter_mut()
            .try_for_each(|chunk| payload.check(&std::mem::take(chunk)))?;
    }
    payload.check_end()?;
    let report = stopwatch.report(None);
    connection.close(0u32.into(), b"");
    endpoint.wait_idle().await;
    Ok(report)
}
