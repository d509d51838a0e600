//! quinn, through its chunk API.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use quinn::{Connection, Endpoint, EndpointConfig, RecvStream, SendStream, TokioRuntime};

use super::{Job, workload};
use crate::payload::Payload;
use crate::process::tell_parent;
use crate::stack::SERVER_NAME;

pub(super) async fn run(job: Job) -> Result<()> {
    let listens = job.server.is_none().then(|| job.setup.quinn_server());
    let endpoint = Endpoint::new(
        EndpointConfig::default(),
        listens.transpose()?,
        job.bind()?,
        Arc::new(TokioRuntime),
    )?;
    let client = job.setup.quinn_client()?;
    let handshake = || {
        let (endpoint, client, server) = (endpoint.clone(), client.clone(), job.server);
        async move {
            Ok(match server {
                Some(server) => endpoint.connect_with(client, server, SERVER_NAME)?.await?,
                None => endpoint.accept().await.context("closed")?.await?,
            })
        }
    };
    let connections = workload::establish(&job, handshake).await?;
    tell_parent(&workload::run(&job, &connections).await?)?;
    endpoint.wait_idle().await;
    Ok(())
}

impl workload::Connection for Connection {
    workload::shared_calls!();

    async fn read(mut stream: RecvStream, mut payload: Payload) -> Result<()> {
        if payload.remaining() < super::UDP_PAYLOAD.into() {
            // A short message should not pay for setting up and dropping many chunks.
            while let Some(chunk) = stream.read_chunk(usize::MAX, true).await? {
                payload.check(&chunk.bytes)?;
            }
            return payload.check_end();
        }
        let mut chunks = vec![Bytes::new(); 64];
        while let Some(count) = stream.read_chunks(&mut chunks).await? {
            chunks[..count]
                .iter_mut()
                .try_for_each(|chunk| payload.check(&std::mem::take(chunk)))?;
        }
        payload.check_end()
    }

    fn bytes_copied(&self) -> Option<u64> {
        None
    }
}
