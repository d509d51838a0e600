//! A `perf` server on loopback, on a thread of its own.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::thread;

use ebbtide::{Endpoint, EndpointConfig, ServerConfig};
use socket2::SockRef;
use tokio_util::sync::CancellationToken;

use super::{ALPN, DONE, server};
use crate::error::{Error, Result};
use crate::serve::host::{Credentials, bind};
use crate::{console, transport};

/// Runs until dropped.
pub(crate) struct LocalServer {
    pub(crate) address: SocketAddr,
    stop: CancellationToken,
    thread: Option<thread::JoinHandle<()>>,
}

impl LocalServer {
    /// `segment` caps the size of TCP segments, as a smaller MTU than loopback's would.
    pub(crate) fn start(
        mut config: ServerConfig,
        credentials: Arc<Credentials>,
        segment: Option<u16>,
    ) -> Result<Self> {
        let failed = |error| Error::io("cannot start a server on loopback", &error);
        config.alpn(&[ALPN]);
        let (socket, listener) = bind((Ipv4Addr::LOCALHOST, 0).into(), false).map_err(failed)?;
        if let Some(bytes) = segment {
            let capped = SockRef::from(&listener).set_tcp_mss(bytes.into());
            capped.map_err(failed)?;
        }
        let address = socket.local_addr().map_err(failed)?;
        let stop = CancellationToken::new();
        let serving = serve(socket, listener, config, credentials, stop.clone());
        let thread = thread::Builder::new()
            .name("perf server".into())
            .spawn(move || {
                if let Err(error) = crate::block_on(serving) {
                    console::error(&error);
                }
            });
        Ok(Self {
            address,
            stop,
            thread: Some(thread.map_err(failed)?),
        })
    }
}

impl Drop for LocalServer {
    fn drop(&mut self) {
        self.stop.cancel();
        // Waiting lets it finish its qlog files. A panic there has printed itself.
        let _ = self.thread.take().map(thread::JoinHandle::join);
    }
}

async fn serve(
    socket: UdpSocket,
    listener: TcpListener,
    config: ServerConfig,
    credentials: Arc<Credentials>,
    stop: CancellationToken,
) -> Result<()> {
    let endpoint = Endpoint::new(EndpointConfig::default(), Some(config), socket)
        .and_then(|endpoint| endpoint.listen_tcp(listener).map(|_| endpoint))
        .and_then(|endpoint| {
            endpoint
                .listen_psp(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?)
                .map(|_| endpoint)
        })
        .map_err(|error| Error::io("cannot start a server on loopback", &error))?;
    stop.run_until_cancelled(server::serve(&endpoint, credentials))
        .await;
    transport::close(&endpoint, DONE).await;
    Ok(())
}
