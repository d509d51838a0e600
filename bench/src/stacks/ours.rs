//! Ebbtide, through its public API. Only the packet size differs from the default settings.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ebbtide::{ClientConfig, Endpoint, EndpointConfig, ServerConfig, TransportConfig, Version};

use super::{Job, Report, Role, SERVER_NAME, Stopwatch, UDP_PAYLOAD};

pub(super) async fn run(
    job: Job,
    version: Version,
    vary: fn(&mut TransportConfig) -> &mut TransportConfig,
) -> Result<Report> {
    let Job {
        socket,
        role,
        sends,
        mut payload,
    } = job;
    let transport = Arc::new(vary(TransportConfig::default().max_udp_payload(UDP_PAYLOAD)).clone());
    let (endpoint, connection);
    match role {
        Role::Server(tls) => {
            let config = ServerConfig::new(tls.into())?
                .transport_config(transport)
                .clone();
            endpoint = Endpoint::new(EndpointConfig::default(), Some(config), socket)?;
            connection = endpoint.accept().await.context("closed")?.await?;
        }
        Role::Client(tls, server) => {
            let config = ClientConfig::new(tls.into())?
                .transport_config(transport)
                .versions(&[version, Version::V1])
                .clone();
            endpoint = Endpoint::new(EndpointConfig::default(), None, socket)?;
            connection = endpoint.connect_with(config, server, SERVER_NAME)?.await?;
        }
    }
    ensure!(
        connection.version() == version,
        "negotiated {}",
        connection.version()
    );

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
    while let Some(chunk) = stream.read_chunk(usize::MAX).await? {
        payload.check(&chunk)?;
    }
    payload.check_end()?;
    let report = stopwatch.report(Some(connection.stats().bytes_copied));
    connection.close(0u32.into(), b"");
    endpoint.wait_idle().await;
    Ok(report)
}
