//! Ebbtide, through its public API.

use anyhow::{Context, Result, ensure};
use ebbtide::{Connection, Endpoint, EndpointConfig, RecvStream, SendStream};

use super::{Job, Report, workload};
use crate::payload::Payload;
use crate::stack::SERVER_NAME;

pub(super) async fn run(job: Job) -> Result<Report> {
    let listens = job.server.is_none().then(|| job.setup.ebbtide_server());
    let endpoint = Endpoint::new(EndpointConfig::default(), listens.transpose()?, job.bind()?)?;
    let client = job.setup.ebbtide_client()?;
    let mut connections = Vec::new();
    for _ in 0..job.connections {
        let connection = match job.server {
            Some(server) => (endpoint.connect_with(client.clone(), server, SERVER_NAME)?).await?,
            None => endpoint.accept().await.context("closed")?.await?,
        };
        ensure!(connection.version() == job.setup.stack.version());
        connections.push(connection);
    }
    let report = workload::run(&job, &connections).await?;
    endpoint.wait_idle().await;
    Ok(report)
}

impl workload::Connection for Connection {
    workload::shared_calls!();

    async fn read(mut stream: RecvStream, mut payload: Payload) -> Result<()> {
        while let Some(chunk) = stream.read_chunk(usize::MAX).await? {
            payload.check(&chunk)?;
        }
        payload.check_end()
    }

    fn bytes_copied(&self) -> Option<u64> {
        Some(self.stats().bytes_copied)
    }
}
