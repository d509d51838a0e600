//! Accepts connections and requests, and shuts down gracefully.

mod request;
mod response;

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use ebbtide::{ConnectionError, Endpoint, Incoming, Version, rustls::pki_types::CertificateDer};
use http::{Request, Response};
use tokio::{sync::watch, task::JoinSet, time::sleep};
use tower_service::Service;

use crate::{
    Body, BoxError, Code, Config, Error, ErrorKind, Stats, connection::Shared, frame, limits,
    stream,
};

/// Added to two round trips between the two GOAWAY frames, for the client to act on the first.
const GOAWAY_SLACK: Duration = Duration::from_millis(25);

/// Serves a `tower::Service` over HTTP/3. Clones share one shutdown signal.
///
/// Each request runs in its own task on a clone of the service. As with hyper, the service's
/// future is dropped if the client cancels the request or the connection is lost. If the service
/// fails, the client gets a 500.
///
/// A request has an absolute URI. Its extensions hold a [`Peer`], and where they apply
/// [`EarlyData`], a [`Protocol`](crate::Protocol) and a [`PendingTunnel`](crate::PendingTunnel).
///
/// ```
/// # async fn example(endpoint: ebbtide::Endpoint, app: axum::Router) -> Result<(), Box<dyn std::error::Error>> {
/// let server = ebbtide_h3::Server::default();
/// let handle = server.clone();
/// tokio::spawn(async move {
///     _ = tokio::signal::ctrl_c().await;
///     handle.shutdown();
/// });
/// server.serve(&endpoint, app).await;
/// endpoint.wait_idle().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Server {
    config: Config,
    shutdown: watch::Sender<bool>,
}

impl Server {
    /// A server with these settings.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            shutdown: watch::Sender::default(),
        }
    }

    /// Accepts connections until [`shutdown`](Self::shutdown) is called or the endpoint closes,
    /// and returns when all of them have ended.
    ///
    /// It leaves the endpoint open, so that another server can take over while this one drains.
    pub async fn serve<S, B>(&self, endpoint: &Endpoint, service: S)
    where
        S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let mut connections = JoinSet::new();
        loop {
            let incoming = tokio::select! {
                biased;
                () = self.shutting_down() => break,
                Some(_) = connections.join_next() => continue,
                incoming = endpoint.accept() => incoming,
            };
            let Some(incoming) = incoming else { break };
            let (server, service) = (self.clone(), service.clone());
            connections.spawn(async move {
                let remote = incoming.remote_address();
                let result = match handshake(incoming).await {
                    Ok(connection) => server.serve_connection(connection, service).await,
                    Err(error) => Err(Error::handshake_failed(error)),
                };
                if let Err(error) = result {
                    tracing::debug!(%remote, %error, "connection failed");
                }
            });
        }
        while connections.join_next().await.is_some() {}
    }

    /// Serves one connection from your own accept loop, until it ends.
    ///
    /// A close without an error, or an idle timeout, is `Ok`. If the future is dropped, the
    /// requests under way finish and the connection then closes.
    pub async fn serve_connection<S, B>(
        &self,
        connection: ebbtide::Connection,
        service: S,
    ) -> Result<(), Error>
    where
        S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let shared = Shared::start(connection, self.config.clone());
        // RFC 9114 section 5.2: the first GOAWAY stops new requests, and those already in flight
        // are still served. The second names the last one.
        let grace_over = async {
            self.shutting_down().await;
            shared.send_goaway(frame::MAX_VARINT - 3);
            sleep(goaway_grace(shared.quic.rtt())).await;
        };
        let mut admission = Admission::new(&shared);
        let accept = async {
            let service = service;
            while let Ok(streams) = shared.quic.accept_bi().await {
                let (writer, reader) = stream::open(&shared, streams);
                admission.next_id = reader.exchange.id + 4;
                tokio::spawn(request::serve(writer, reader, service.clone()));
            }
        };
        tokio::select! {
            () = accept => {}
            () = grace_over => {}
        }
        drop(admission);

        while let Ok(streams) = shared.quic.accept_bi().await {
            let (_writer, reader) = stream::open(&shared, streams);
            reader.exchange.cancel(Code::REQUEST_REJECTED);
        }
        let error = shared.ended().await;
        if is_clean_close(&error) {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// Starts a graceful shutdown of this server and its clones.
    ///
    /// Every connection gets a GOAWAY, and closes once its responses and tunnels have ended and
    /// the client has acknowledged them. There is no deadline: for one, put a timeout on
    /// [`serve`](Self::serve) and then close the endpoint.
    pub fn shutdown(&self) {
        self.shutdown.send_replace(true);
    }

    async fn shutting_down(&self) {
        // This cannot fail, since `self` is a sender.
        self.shutdown
            .subscribe()
            .wait_for(|&requested| requested)
            .await
            .ok();
    }
}

/// Completes no more of the handshake than 0-RTT needs.
async fn handshake(incoming: Incoming) -> Result<ebbtide::Connection, ConnectionError> {
    match incoming.accept()?.into_0rtt().await {
        Ok(connection) => Ok(connection),
        Err(connecting) => connecting.await,
    }
}

fn is_clean_close(error: &Error) -> bool {
    match error.connection_error() {
        Some(ConnectionError::LocallyClosed) => true,
        Some(ConnectionError::TimedOut(timeout)) => !timeout.is_handshake(),
        Some(ConnectionError::ConnectionClosed(close)) => {
            close.code() == ebbtide::TransportErrorCode::NO_ERROR
        }
        _ => {
            error.kind() == ErrorKind::ConnectionLost
                && error.code().is_some_and(|code| !code.is_error())
        }
    }
}

/// Exists while a connection takes requests. Dropping it says which were taken, and drains.
struct Admission<'a> {
    shared: &'a Shared,
    next_id: u64,
}

impl<'a> Admission<'a> {
    fn new(shared: &'a Shared) -> Self {
        // VReverso has no stream 0.
        let next_id = if shared.quic.version() == Version::Reverso {
            4
        } else {
            0
        };
        Self { shared, next_id }
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.shared.send_goaway(self.next_id);
        self.shared.drain();
    }
}

/// The client behind a request, in the request's extensions.
///
/// ```
/// use axum::Extension;
/// use ebbtide_h3::Peer;
///
/// async fn whoami(Extension(peer): Extension<Peer>) -> String {
///     peer.remote_address().to_string()
/// }
/// # let _: axum::Router = axum::Router::new().route("/", axum::routing::get(whoami));
/// ```
#[derive(Clone)]
pub struct Peer(Arc<Shared>);

impl Peer {
    /// The client's current address. It is unproven while the request has [`EarlyData`].
    pub fn remote_address(&self) -> SocketAddr {
        self.0.quic.remote_address()
    }

    /// The chain that the client authenticated with, leaf first.
    pub fn certificates(&self) -> Option<Vec<CertificateDer<'static>>> {
        self.0.quic.peer_identity()
    }

    /// The transport's connection, for its statistics and handshake details.
    pub fn connection(&self) -> &ebbtide::Connection {
        &self.0.quic
    }

    /// The connection's HTTP/3 counters.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.remote_address()).finish()
    }
}

/// Marks a request that may be a replay, in the request's extensions.
///
/// It is there if the service is called before the handshake has completed, or if a proxy has
/// added `Early-Data`. Answer 425 (Too Early) to have the client send the request again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EarlyData;

/// The time between the two GOAWAY frames.
fn goaway_grace(rtt: Duration) -> Duration {
    (2 * rtt + GOAWAY_SLACK).min(limits::GOAWAY_WAIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_fakes_a_long_round_trip_cannot_put_off_a_shutdown() {
        let grace = |millis| goaway_grace(Duration::from_millis(millis)).as_millis();
        assert_eq!([grace(600), grace(30_000)], [1225, 2000]);
    }
}
