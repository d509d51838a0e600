//! Ebbtide, through its public API.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, TcpListener};
use std::task::{self, Poll, ready};

use anyhow::{Context, Result, ensure};
use ebbtide::socket::{Outgoing, Received, Socket};
use ebbtide::tcpls::Notice;
use ebbtide::{Carrier, Connection, Endpoint, EndpointConfig, PathOptions, RecvStream, SendStream};
use tokio::io::ReadBuf;
use tokio::net::UdpSocket;

use super::{ANY_PORT, Job, workload};
use crate::payload::Payload;
use crate::process::tell_parent;
use crate::stack::{SERVER_NAME, Stack};

pub(super) async fn run(job: Job) -> Result<()> {
    if job.setup.stack.carrier() == Carrier::Tcpls {
        return run_over_tcp(job).await;
    }
    let listens = job.server.is_none().then(|| job.setup.ebbtide_server());
    let (config, listens, socket) = (EndpointConfig::default(), listens.transpose()?, job.bind()?);
    let has_psp = job.setup.stack.psp().is_some();
    let endpoint = if job.batches() {
        Endpoint::new(config, listens, socket)?
    } else {
        socket.set_nonblocking(true)?;
        Endpoint::with_socket(config, listens, OneAtATime(socket.try_into()?))?
    };
    if has_psp && job.server.is_none() {
        endpoint.listen_psp(super::bind()?)?;
    }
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
            if has_psp {
                connection.wait_for_psp().await??;
            }
            Ok(connection)
        }
    };
    let connections = workload::establish(&job, handshake).await?;
    #[cfg(feature = "plugins")]
    for connection in &connections {
        ensure!(connection.extensions().len() == job.setup.plugins.len());
        if job.setup.is_scheduled {
            if job.server.is_some() {
                connection.close_path(connection.open_path(&PathOptions::new()).await?)?;
            }
            while job.server.is_none() && connection.stats().closed_paths.is_empty() {
                tokio::task::yield_now().await;
            }
        }
    }
    tell_parent(&workload::run(&job, &connections).await?)?;
    endpoint.wait_idle().await;
    Ok(())
}

async fn run_over_tcp(job: Job) -> Result<()> {
    let endpoint = Endpoint::server(job.setup.ebbtide_server()?, ANY_PORT.parse()?)?;
    let connection = match job.server {
        Some(server) => {
            endpoint
                .connect_with(job.setup.ebbtide_client()?, server, SERVER_NAME)?
                .await?
        }
        None => {
            tell_parent(&endpoint.listen_tcp(TcpListener::bind(ANY_PORT)?)?)?;
            endpoint.accept().await.context("closed")?.await?
        }
    };
    let controls = connection.tcpls().context("not TCPLS")?;
    if job.setup.stack == Stack::TcplsTwo {
        if job.server.is_some() {
            connection.open_path(&PathOptions::new()).await?;
        }
        ensure!(matches!(controls.notice().await?, Notice::Joined(_)));
    }
    let report = workload::run(&job, std::slice::from_ref(&connection)).await?;
    let paths = connection.paths();
    let carried = paths
        .iter()
        .map(|path| path.bytes_sent + path.bytes_received);
    let fair_share = carried.clone().sum::<u64>() / paths.len() as u64;
    ensure!(
        carried.min() >= Some(fair_share / 2),
        "a connection was nearly idle"
    );
    tell_parent(&report)?;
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
