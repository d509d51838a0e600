//! A bare `perf`: each transport in turn, against a server on a second thread.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::thread;

use ebbtide::{Endpoint, EndpointConfig, ServerConfig};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::client::{Load, measure};
use super::{ALPN, DONE, server, table};
use crate::args::{ClientArgs, CommonArgs, PerfArgs, TransportChoice};
use crate::client::Origin;
use crate::client::dial::Dialer;
use crate::error::{Error, Result};
use crate::serve::host::{Credentials, bind, quic_config};
use crate::signals::Stop;
use crate::tls::{self, Identity, Pin};
use crate::{console, limits, transport};

pub(super) async fn run(args: &PerfArgs, stop: &mut Stop) -> Result<()> {
    let CommonArgs {
        cert, token_file, ..
    } = &args.common;
    let ClientArgs {
        pin,
        cacert,
        insecure,
        ..
    } = &args.client;
    if cert.is_some() || token_file.is_some() || cacert.is_some() || *insecure || !pin.is_empty() {
        return Err(Error::usage(
            "a bare `perf` makes its own credentials; give HOST:PORT, or add --serve",
        ));
    }
    let transports = match args.client.transport {
        TransportChoice::Auto => vec![
            TransportChoice::V1,
            TransportChoice::V2,
            TransportChoice::Reverso,
            TransportChoice::Tcpls,
        ],
        named => vec![named],
    };
    let server = LocalServer::start(&args.common)?;
    let origin = Origin {
        host: server.address.ip().to_string(),
        port: server.address.port(),
    };
    let load = Load::new(args, limits::PERF_COMPARISON_TIME);
    console::note("measuring over loopback, with one thread at each end");

    let mut results = Vec::new();
    for transport in transports {
        let client = ClientArgs {
            pin: vec![server.pin],
            transport,
            ..args.client.clone()
        };
        let report = measure(
            &Dialer::new(&client, &args.common, ALPN)?,
            &origin,
            load,
            stop,
        )
        .await;
        if let Some(error) = report.error {
            return Err(error);
        }
        results.push(report);
    }
    console::result(&table(&results), &json!({ "ok": true, "results": results }))
}

/// Runs until dropped.
struct LocalServer {
    address: SocketAddr,
    pin: Pin,
    stop: CancellationToken,
    thread: Option<thread::JoinHandle<()>>,
}

impl LocalServer {
    fn start(common: &CommonArgs) -> Result<Self> {
        let failed = |error| Error::io("cannot start a server on loopback", &error);
        let credentials = Credentials::fixed(Identity::temporary()?);
        let mut config = quic_config(
            tls::server_config(credentials.clone(), None, common.cipher)?,
            common,
        )?;
        config.alpn(&[ALPN]);
        let (socket, listener) = bind((Ipv4Addr::LOCALHOST, 0).into(), false).map_err(failed)?;
        let (address, pin) = (socket.local_addr().map_err(failed)?, credentials.pin());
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
            pin,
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
