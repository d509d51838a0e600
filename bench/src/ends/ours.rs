//! Ebbtide, through its public API.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::task::{self, Poll, ready};

use anyhow::{Context, Result, ensure};
use ebbtide::socket::{Outgoing, Received, Socket};
use ebbtide::{Connection, Endpoint, EndpointConfig, RecvStream, SendStream};
use tokio::io::ReadBuf;
use tokio::net::UdpSocket;

use super::{Job, workload};
use crate::payload::Payload;
use crate::process::tell_parent;
use crate::stack::SERVER_NAME;

pub(super) async fn run(job: Job) -> Result<()> {
    let listens = job.server.is_none().then(|| job.setup.ebbtide_server());
    let (config, listens, socket) = (EndpointConfig::default(), listens.transpose()?, job.bind()?);
    let endpoint = if job.batches() {
        Endpoint::new(config, listens, socket)?
    } else {
        socket.set_nonblocking(true)?;
        Endpoint::with_socket(config, listens, OneAtATime(socket.try_into()?))?
    };
    let client = job.setup.ebbtide_client()?;
    let (server, version) = (job.server, job.setup.stack.version());
    let handshake = || {
        let (endpoint, client) = (endpoint.clone(), client.clone());
        async move {
            let connection = match server {
                Some(server) => endpoint.connect_with(client, server, SERVER_NAME)?.await?,
                None => endpoint.accept().await.context("closed")?.await?,
            };
            ensure!(connection.version() == version);
            Ok(connection)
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
        while let Some(chunk) = stream.read_chunk(usize::MAX).await? {
            payload.check(&chunk)?;
        }
        payload.check_end()
    }

    fn bytes_copied(&self) -> Option<u64> {
        Some(self.stats().bytes_copied)
    }
}

/// A socket that makes a system call for each datagram.
#[derive(Debug)]
struct OneAtATime(UdpSocket);

impl Socket for OneAtATime {
    fn poll_send(
        &self,
        cx: &mut task::Context<'_>,
        outgoing: &Outgoing<'_>,
    ) -> Poll<io::Result<()>> {
        (self
            .0
            .poll_send_to(cx, outgoing.contents, outgoing.destination))
        .map_ok(drop)
    }

    fn poll_recv(
        &self,
        cx: &mut task::Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        received: &mut [Received],
    ) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(&mut buffers[0]);
        let source = ready!(self.0.poll_recv_from(cx, &mut buffer))?;
        received[0] = Received::new(source, buffer.filled().len());
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
