//! `ebbtide-h3`, with a task for each request and a runtime for each end.

use std::future::{Ready, ready};
use std::io::{self, IoSliceMut};
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use ebbtide::socket::{Outgoing, Received, Socket};
use ebbtide::{Endpoint, EndpointConfig, Side};
use ebbtide_h3::{Body, ClientConnection, Config, Server};
use http::{Request, Response};
use http_body_util::Full;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::{RESOURCES, Site, Wire, resource};
use crate::cores::{MAX_BATCH_BYTES, Place, pair::UDP_PAYLOAD};
use crate::stack::{SERVER_NAME, Setup};

pub struct Ends {
    connection: ClientConnection,
    requests: JoinSet<Result<()>>,
    client: Runtime,
    server: Runtime,
}

impl Ends {
    pub fn new(setup: &Setup, up: &Wire, down: &Wire) -> Result<Self> {
        let (client, server) = (Runtime::new()?, Runtime::new()?);
        let endpoint = |runtime: &Runtime, side, listens, to: &Wire, from: &Wire| {
            let _context = runtime.tokio.enter();
            let (place, to, from) = (Place::in_memory(side), to.clone(), from.clone());
            Endpoint::with_socket(EndpointConfig::default(), listens, Plug { place, to, from })
        };
        let listens = Some(setup.ebbtide_server()?);
        let listener = endpoint(&server, Side::Server, listens, down, up)?;
        (server.tokio).spawn(async move { Server::default().serve(&listener, Resources).await });

        let dialer = endpoint(&client, Side::Client, None, up, down)?;
        let (config, address) = (
            setup.ebbtide_client()?,
            Place::in_memory(Side::Server).local,
        );
        let version = setup.stack.version();
        let connecting = client.tokio.spawn(async move {
            let connection = dialer.connect_with(config, address, SERVER_NAME)?.await?;
            ensure!(connection.version() == version);
            Ok(ClientConnection::new(connection, Config::default()))
        });
        // A handshake that stalls ends by its own timeout.
        while !connecting.is_finished() {
            client.run_until_idle();
            server.run_until_idle();
        }
        Ok(Self {
            connection: client.tokio.block_on(connecting)??,
            requests: JoinSet::new(),
            client,
            server,
        })
    }
}

impl Site for Ends {
    fn request_page(&mut self) -> Result<()> {
        for index in 0..RESOURCES {
            let request = fetch(self.connection.clone(), index);
            self.requests.spawn_on(request, self.client.tokio.handle());
        }
        self.client.run_until_idle();
        Ok(())
    }

    fn serve(&mut self) -> Result<()> {
        self.server.run_until_idle();
        Ok(())
    }

    fn receive(&mut self) -> Result<bool> {
        self.client.run_until_idle();
        while let Some(result) = self.requests.try_join_next() {
            result??;
        }
        Ok(self.requests.is_empty())
    }
}

async fn fetch(connection: ClientConnection, index: u32) -> Result<()> {
    let request = Request::get(format!("https://{SERVER_NAME}/{index}")).body(Body::empty())?;
    let response = connection.send(request).await?;
    ensure!(response.status() == 200);
    let (mut body, mut payload) = (response.into_body(), resource(index));
    while let Some(chunk) = body.chunk().await? {
        payload.check(&chunk)?;
    }
    payload.check_end()
}

#[derive(Clone)]
struct Resources;

impl tower_service::Service<Request<Body>> for Resources {
    type Response = Response<Full<Bytes>>;
    type Error = anyhow::Error;
    type Future = Ready<Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let index = request.uri().path()[1..].parse().ok();
        let body = index.and_then(|index| resource(index).next());
        ready((body.map(|body| Response::new(body.into()))).context("no such resource"))
    }
}

struct Runtime {
    tokio: tokio::runtime::Runtime,
    idle: Arc<Notify>,
}

impl Runtime {
    fn new() -> Result<Self> {
        let idle = Arc::new(Notify::new());
        let signal = idle.clone();
        let tokio = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .on_thread_park(move || signal.notify_waiters())
            .build()?;
        Ok(Self { tokio, idle })
    }

    fn run_until_idle(&self) {
        self.tokio.block_on(async {
            // Yielding fires the timers that are due.
            tokio::task::yield_now().await;
            self.idle.notified().await;
        });
    }
}

/// One end of two wires.
#[derive(Debug)]
struct Plug {
    place: Place,
    to: Wire,
    from: Wire,
}

impl Socket for Plug {
    fn poll_send(&self, _: &mut Context<'_>, outgoing: &Outgoing<'_>) -> Poll<io::Result<()>> {
        self.to.send(outgoing.contents, outgoing.segment_size);
        Poll::Ready(Ok(()))
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        received: &mut [Received],
    ) -> Poll<io::Result<usize>> {
        let mut count = 0;
        for (buffer, received) in buffers.iter_mut().zip(received) {
            let Some((len, stride)) = self.from.receive(buffer) else {
                break;
            };
            *received = Received::new(self.place.remote, len);
            received.segment_size = stride;
            count += 1;
        }
        if count == 0 {
            self.from.lock().reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<std::net::SocketAddr> {
        Ok(self.place.local)
    }

    fn max_segments(&self) -> usize {
        MAX_BATCH_BYTES / UDP_PAYLOAD
    }
}
