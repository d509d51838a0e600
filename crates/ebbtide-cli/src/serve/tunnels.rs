//! Answers CONNECT: TCP and UDP to the targets of `--allow`, and IP for `vpn --serve`.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use ebbtide_h3::{Peer, PendingTunnel, Protocol, Tunnel};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Method, StatusCode};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::reload::Credentials;
use super::site::{Refusal, Response, empty, set, token_in};
use super::targets::{connect_tcp, connect_udp, relay};
use crate::client::dial::resolve;
use crate::tunnel::datagram::{self, Inlet, Outlet};
use crate::tunnel::splice::Guarded;
use crate::tunnel::{CAPSULE_PROTOCOL, IP_PATH, PROXY_STATUS, Status, Target};
use crate::vpn::{Hub, Visit};
use crate::{console, limits, tuning};

pub(crate) struct Tunnels {
    pub(super) allowed: Vec<Target>,
    pub(super) hub: Option<Arc<Hub>>,
    pub(super) status: Arc<Status>,
    pub(crate) places: Arc<Semaphore>,
    /// Ends the tunnels for UDP and IP, which have no end of their own to wait for.
    pub(super) draining: CancellationToken,
}

/// What runs once the response has been sent.
type Work = Box<dyn FnOnce(Tunnel) -> BoxFuture<'static, ()> + Send>;

/// A status, a reason for people, and an error type of RFC 9209, section 2.3.
struct Failure(StatusCode, &'static str, &'static str);

const DENIED: &str = "http_request_denied";
const MALFORMED: Failure = Failure(
    StatusCode::BAD_REQUEST,
    "that names no target",
    "http_request_error",
);

impl Tunnels {
    pub(crate) fn new(allowed: Vec<Target>, hub: Option<Arc<Hub>>, status: Arc<Status>) -> Self {
        Self {
            allowed,
            hub,
            status,
            places: Arc::new(Semaphore::new(limits::TUNNELS)),
            draining: CancellationToken::new(),
        }
    }

    pub(super) fn are_offered(&self) -> bool {
        !self.allowed.is_empty() || self.hub.is_some()
    }

    /// For a request whose credentials are good. `None` if it is not about a tunnel.
    pub(crate) async fn answer(
        &self,
        head: &Parts,
        credentials: &Arc<Credentials>,
    ) -> Option<Response> {
        let outcome = match head.method {
            Method::CONNECT => self.connect(head, credentials).await,
            Method::OPTIONS => self
                .permit(Some(Target::from_udp_path(head.uri.path())?))
                .map(|_| empty(StatusCode::NO_CONTENT)),
            _ => return None,
        };
        Some(outcome.unwrap_or_else(|Failure(status, reason, cause)| {
            let mut response = Refusal::new(status, reason).into_response();
            set(
                &mut response,
                PROXY_STATUS,
                format_args!("ebbtide; error={cause}"),
            );
            response
        }))
    }

    async fn connect(
        &self,
        head: &Parts,
        credentials: &Arc<Credentials>,
    ) -> Result<Response, Failure> {
        let unknown = |reason| Failure(StatusCode::NOT_IMPLEMENTED, reason, DENIED);
        let (Some(pending), Some(peer)) = (
            head.extensions.get::<PendingTunnel>(),
            head.extensions.get::<Peer>(),
        ) else {
            return Err(unknown("tunnels need HTTP/3"));
        };
        let place = self.places.clone().try_acquire_owned().map_err(|_| {
            let reason = "the server has too many tunnels";
            Failure(
                StatusCode::SERVICE_UNAVAILABLE,
                reason,
                "connection_limit_reached",
            )
        })?;
        let (token, protocol) = (token_in(&head.headers), head.extensions.get::<Protocol>());
        let work = match (protocol, &self.hub) {
            (None, _) => self.tcp(head).await?,
            (Some(udp), _) if *udp == Protocol::CONNECT_UDP => self.udp(head, peer).await?,
            (Some(ip), Some(hub)) if *ip == Protocol::CONNECT_IP => {
                if head.uri.path().replace("%2A", "*").replace("%2a", "*") != IP_PATH {
                    return Err(unknown("this server has only unscoped IP tunnels"));
                }
                self.ip(head, peer, hub, token.as_deref())
            }
            _ => return Err(unknown("this server has no such tunnels")),
        };

        self.status.follow(peer.connection());
        let (pending, credentials) = (pending.clone(), credentials.clone());
        tokio::spawn(async move {
            let Ok(tunnel) = pending.established().await else {
                return;
            };
            // A tunnel can outlive its token by months.
            let revoked = async {
                while credentials.admits(token.as_deref()) {
                    sleep(tuning::RELOAD_INTERVAL).await;
                }
            };
            tokio::select! {
                () = work(tunnel) => {}
                () = revoked, if credentials.needs_token() => {}
            }
            drop(place);
        });
        let mut response = empty(StatusCode::OK);
        if protocol.is_some() {
            set(&mut response, CAPSULE_PROTOCOL, "?1");
        }
        Ok(response)
    }

    /// Names are compared as names: what a client's resolver makes of them does not count.
    fn permit(&self, target: Option<Target>) -> Result<Target, Failure> {
        let target = target.ok_or(MALFORMED)?;
        match self.allowed.contains(&target) {
            true => Ok(target),
            false => Err(Failure(
                StatusCode::FORBIDDEN,
                "that target is not allowed",
                DENIED,
            )),
        }
    }

    async fn tcp(&self, head: &Parts) -> Result<Work, Failure> {
        let target = self.permit(head.uri.authority().and_then(|at| at.as_str().parse().ok()))?;
        let addresses = look_up(&target).await?;
        let stream = timeout(limits::CONNECT_TIMEOUT, connect_tcp(&addresses)).await;
        let stream = stream.unwrap_or_else(|late| Err(late.into()));
        let stream = stream
            .and_then(Guarded::new)
            .map_err(|error| unreached(&target, &error))?;
        Ok(Box::new(move |tunnel| {
            Box::pin(async move {
                if let Err(error) = stream.splice(tunnel).await {
                    console::detail(format_args!("a tunnel to {target} broke off: {error}"));
                }
            })
        }))
    }

    async fn udp(&self, head: &Parts, peer: &Peer) -> Result<Work, Failure> {
        let target = self.permit(Target::from_udp_path(head.uri.path()))?;
        let socket =
            connect_udp(look_up(&target).await?).map_err(|error| unreached(&target, &error))?;
        let status = self.status.clone();
        Ok(self.with_datagrams(peer, move |outlet, inlet| {
            relay(socket, outlet, inlet, status).boxed()
        }))
    }

    fn ip(&self, head: &Parts, peer: &Peer, hub: &Arc<Hub>, token: Option<&[u8]>) -> Work {
        let mut credential = Context::new(&SHA256);
        credential.update(token.unwrap_or_default());
        if let Some(certificate) = peer.certificates().unwrap_or_default().first() {
            credential.update(certificate);
        }
        let visit = Visit::new(hub.clone(), credential, &head.headers, peer.connection());
        self.with_datagrams(peer, move |outlet, inlet| visit.run(outlet, inlet).boxed())
    }

    fn with_datagrams(
        &self,
        peer: &Peer,
        run: impl FnOnce(Outlet, Inlet) -> BoxFuture<'static, ()> + Send + 'static,
    ) -> Work {
        let (connection, status) = (peer.connection().clone(), self.status.clone());
        let draining = self.draining.clone();
        Box::new(move |tunnel| {
            let (outlet, inlet) = datagram::open(tunnel, connection, status);
            draining
                .run_until_cancelled_owned(run(outlet, inlet))
                .map(drop)
                .boxed()
        })
    }
}

async fn look_up(target: &Target) -> Result<Vec<SocketAddr>, Failure> {
    resolve(&target.0).await.map_err(|error| {
        console::detail(error);
        Failure(
            StatusCode::BAD_GATEWAY,
            "the target's name has no address",
            "dns_error",
        )
    })
}

fn unreached(target: &Target, error: &io::Error) -> Failure {
    console::detail(format_args!("cannot reach {target}: {error}"));
    let (status, cause) = match error.kind() {
        io::ErrorKind::ConnectionRefused => (StatusCode::BAD_GATEWAY, "connection_refused"),
        io::ErrorKind::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "connection_timeout"),
        _ => (StatusCode::BAD_GATEWAY, "destination_ip_unroutable"),
    };
    Failure(status, "the target cannot be reached", cause)
}
