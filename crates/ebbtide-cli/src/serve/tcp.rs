//! The TCP port: TCPLS, which the endpoint takes over, and HTTP/2 and HTTP/1.1 for
//! clients without HTTP/3 and for browsers to learn of it.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use ebbtide::{Carrier, Connection, Endpoint};
use futures_util::future::{BoxFuture, join, join_all};
use http::{Request, header};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::server::StartHandshake;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tower_service::Service as _;

use super::hello::{self, Hello};
use super::places::{Place, Places};
use super::site::{Response, Service, set};
use crate::protocol::BoxError;
use crate::{console, limits, tuning};

/// What the shards of a server share.
pub(super) struct Ports {
    shared: Arc<Shared>,
    /// Each shard holds this until its HTTP/3 has drained.
    busy: Arc<DropGuard>,
}

struct Shared {
    tls: Arc<rustls::ServerConfig>,
    service: Service,
    draining: CancellationToken,
    /// Cancelled once HTTP/3 has drained on every shard. Until then, its TCPLS sessions may need
    /// new connections, which any shard may take.
    drained: CancellationToken,
    places: Arc<Places>,
}

impl Ports {
    pub(super) fn new(
        mut tls: rustls::ServerConfig,
        service: Service,
        draining: CancellationToken,
        places: usize,
    ) -> Self {
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        let shared = Arc::new(Shared {
            tls: Arc::new(tls),
            service,
            draining,
            drained: CancellationToken::new(),
            places: Places::new(places),
        });
        let busy = Arc::new(shared.drained.clone().drop_guard());
        Self { shared, busy }
    }

    /// Serves one shard's clients on every carrier, until it has drained and `self` is dropped.
    pub(super) fn serve(
        &self,
        http3: &ebbtide_h3::Server,
        endpoint: Endpoint,
        listeners: Vec<std::net::TcpListener>,
    ) -> io::Result<impl Future<Output = ()> + use<>> {
        let adopt = |listener| {
            endpoint.prepare_tcp_listener(&listener);
            TcpListener::from_std(listener)
        };
        let listeners: Vec<_> = listeners
            .into_iter()
            .map(adopt)
            .collect::<io::Result<_>>()?;
        let (shared, busy, http3) = (self.shared.clone(), self.busy.clone(), http3.clone());
        let server = Server { shared, endpoint };
        Ok(async move {
            let over_tcp = join_all(listeners.into_iter().map(|listener| server.serve(listener)));
            let over_streams = async {
                server.serve_http3(&http3).await;
                drop(busy);
            };
            tokio::select! {
                _ = join(over_streams, over_tcp) => {}
                () = server.refuse_newcomers() => {}
            }
        })
    }
}

#[derive(Clone)]
struct Server {
    shared: Arc<Shared>,
    endpoint: Endpoint,
}

impl Server {
    async fn serve_http3(&self, http3: &ebbtide_h3::Server) {
        let (service, places) = (self.shared.service.clone(), self.shared.places.clone());
        http3
            .serve(&self.endpoint, Http3Handler { service, places })
            .await;
    }

    /// A client that is told at once can try another server.
    async fn refuse_newcomers(&self) {
        self.shared.draining.cancelled().await;
        while let Some(incoming) = self.endpoint.accept().await {
            incoming.refuse();
        }
    }

    /// Returns once HTTP/3 has drained and every connection has ended.
    async fn serve(&self, listener: TcpListener) {
        let connections = TaskTracker::new();
        self.shared
            .drained
            .run_until_cancelled(self.accept(listener, &connections))
            .await;
        connections.close();
        connections.wait().await;
    }

    async fn accept(&self, listener: TcpListener, connections: &TaskTracker) {
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                // Out of descriptors, most likely; trying at once would spin.
                sleep(limits::MIN_BACKOFF).await;
                continue;
            };
            let (server, place) = (self.clone(), Arc::new(self.shared.places.take(peer).await));
            connections.spawn(async move {
                let conversation = server.converse(stream, peer, place.clone());
                if let Some(Err(error)) = place.eviction.run_until_cancelled(conversation).await {
                    console::detail(format_args!("{peer} {error}"));
                }
            });
        }
    }

    async fn converse(
        &self,
        mut stream: TcpStream,
        peer: SocketAddr,
        place: Arc<Place>,
    ) -> Result<(), BoxError> {
        stream.set_nodelay(true)?;
        // A client that stops reading for good must not keep its place.
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(limits::STALL_TIMEOUT))?;
        let port = stream.local_addr()?.port();
        let deadline = Instant::now() + limits::CONNECT_TIMEOUT;
        let hello = timeout_at(deadline, hello::read(&mut stream));
        let Some(hello) = self.shared.drained.run_until_cancelled(hello).await else {
            return Ok(());
        };
        let hello = hello??;
        #[cfg(feature = "plugins")]
        crate::plugin::note_tcp();
        let accepted = match hello {
            Hello::Tcpls(read) => {
                let serving = self.endpoint.serve_tcp(stream, &read);
                return Ok(self
                    .shared
                    .drained
                    .run_until_cancelled(serving)
                    .await
                    .unwrap_or(Ok(()))?);
            }
            Hello::Other(accepted) => StartHandshake::from_parts(*accepted, stream),
        };
        let handshake = timeout_at(deadline, accepted.into_stream(self.shared.tls.clone()));
        let Some(stream) = self.shared.draining.run_until_cancelled(handshake).await else {
            return Ok(());
        };
        let stream = stream??;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");

        let (requested, requests) = watch::channel(false);
        let service = Handler {
            service: self.shared.service.clone(),
            peer,
            port,
            requested,
            place,
        };
        if is_http2 {
            let connection = http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .keep_alive_interval(limits::TCP_IDLE_TIMEOUT)
                .max_concurrent_streams(limits::REQUESTS_PER_CONNECTION)
                .initial_stream_window_size(limits::HTTP2_WINDOW)
                .initial_connection_window_size(limits::HTTP2_WINDOW)
                .max_frame_size(tuning::HTTP2_FRAME)
                .serve_connection(TokioIo::new(stream), service);
            self.supervise(connection, requests, http2::Connection::graceful_shutdown)
                .await
        } else {
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(stream), service);
            self.supervise(connection, requests, http1::Connection::graceful_shutdown)
                .await
        }
    }

    /// Runs a connection, and winds it down when the server drains or the client stops asking.
    async fn supervise<C: Future<Output = hyper::Result<()>>>(
        &self,
        connection: C,
        mut requests: watch::Receiver<bool>,
        wind_down: fn(Pin<&mut C>),
    ) -> Result<(), BoxError> {
        let mut connection = pin!(connection);
        let idle = until_idle(&mut requests);
        tokio::select! {
            outcome = connection.as_mut() => return Ok(outcome?),
            _ = self.shared.draining.run_until_cancelled(idle) => {}
        }
        // One that never asked for anything may never finish its preface either.
        if *requests.borrow() {
            wind_down(connection.as_mut());
            connection.await?;
        }
        Ok(())
    }
}

async fn until_idle(requests: &mut watch::Receiver<bool>) {
    while let Ok(Ok(())) = timeout(limits::TCP_IDLE_TIMEOUT, requests.changed()).await {}
}

/// The site as one TCP connection sees it.
struct Handler {
    service: Service,
    peer: SocketAddr,
    port: u16,
    requested: watch::Sender<bool>,
    place: Arc<Place>,
}

impl hyper::service::Service<Request<Incoming>> for Handler {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        self.requested.send_replace(true);
        request.extensions_mut().insert(self.peer);
        if self.service.0.admits(request.headers()) {
            self.place.keep();
        }
        let (response, port) = (self.service.clone().call(request), self.port);
        Box::pin(async move {
            let mut response = response.await?;
            set(
                &mut response,
                header::ALT_SVC,
                format_args!("h3=\":{port}\"; ma=86400"),
            );
            Ok(response)
        })
    }
}

/// The site as HTTP/3 sees it. An admitted request keeps the places of its TCPLS session.
#[derive(Clone)]
struct Http3Handler {
    service: Service,
    places: Arc<Places>,
}

impl tower_service::Service<Request<ebbtide_h3::Body>> for Http3Handler {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ebbtide_h3::Body>) -> Self::Future {
        if let Some(peer) = request.extensions().get::<ebbtide_h3::Peer>()
            && peer.connection().carrier() == Carrier::Tcpls
            && self.service.0.admits(request.headers())
            && self.places.keep(peer.remote_address())
        {
            tokio::spawn(keep_places(self.places.clone(), peer.connection().clone()));
        }
        self.service.call(request)
    }
}

/// Keeps the place of every TCP connection that a session has or gains.
async fn keep_places(places: Arc<Places>, connection: Connection) {
    let mut events = connection.path_events();
    loop {
        for path in connection.paths() {
            places.keep(path.remote);
        }
        if events.next().await.is_none() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_idle_a_minute_after_its_last_request() {
        let ((requested, mut requests), start) = (watch::channel(false), Instant::now());
        let ask = async {
            sleep(std::time::Duration::from_secs(59)).await;
            requested.send_replace(true);
        };
        tokio::join!(until_idle(&mut requests), ask);
        assert_eq!(start.elapsed().as_secs(), 59 + 60);
    }
}
