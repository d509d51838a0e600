//! Asks the server for tunnels, on whichever connection is current, and explains its refusals.

use ebbtide::Connection;
use ebbtide_h3::{Body, ClientConnection, ErrorKind, Protocol, Tunnel};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use tokio::sync::watch;

use super::Origin;
use super::fault::Fault;
use super::session::USER_AGENT;
use crate::error::{Error, Kind, Result};
use crate::protocol::field;
use crate::tunnel::{CAPSULE_PROTOCOL, IP_PATH, PROXY_STATUS, Target};

#[derive(Clone)]
pub(crate) struct Opener {
    pub(crate) server: Origin,
    authorization: Option<HeaderValue>,
    current: watch::Receiver<Option<ClientConnection>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Wish<'a> {
    Tcp(&'a Target),
    Udp(&'a Target),
    /// With further fields for the request.
    Ip(&'a HeaderMap),
}

impl Opener {
    pub(super) fn new(
        server: Origin,
        authorization: Option<HeaderValue>,
        current: watch::Receiver<Option<ClientConnection>>,
    ) -> Self {
        Self {
            server,
            authorization,
            current,
        }
    }

    /// Outlasts any outage. Asking again is safe, since nothing is sent before the answer.
    pub(crate) async fn open(&self, wish: Wish<'_>) -> Result<(Tunnel, Connection)> {
        loop {
            let link = self.link().await;
            let connection = link.connection();
            let answer = tokio::select! {
                answer = link.tunnel(self.request(wish)?) => answer,
                () = self.replaced(connection) => continue,
            };
            match answer {
                Ok((_, Some(tunnel))) => return Ok((tunnel, connection.clone())),
                Ok((response, None)) => return Err(self.refusal(wish, &response)),
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    return Err(self.unsupported(wish));
                }
                Err(error) => match Fault::of_request(&self.server, &error) {
                    Fault::Lost(_) => self.replaced(connection).await,
                    fault => return Err(fault.into_error()),
                },
            }
        }
    }

    /// Finds out whether the server would refuse the credentials or the target, which hears nothing
    /// of it. Other proxies do not know the question, and get the benefit of the doubt.
    pub(crate) async fn check(&self, target: &Target) -> Result<()> {
        let wish = Wish::Udp(target);
        let mut request = self.request(wish)?;
        *request.method_mut() = Method::OPTIONS;
        request.extensions_mut().clear();
        request.headers_mut().remove(CAPSULE_PROTOCOL);
        let response = (self
            .link()
            .await
            .send(request.map(|()| Body::empty()))
            .await)
            .map_err(|error| Fault::of_request(&self.server, &error).into_error())?;
        match response.status() {
            StatusCode::UNAUTHORIZED => Err(self.refusal(wish, &response)),
            StatusCode::FORBIDDEN if response.headers().contains_key(PROXY_STATUS) => {
                Err(self.refusal(wish, &response))
            }
            _ => Ok(()),
        }
    }

    /// Waits until another connection has taken the place of `old`.
    pub(crate) async fn replaced(&self, old: &Connection) {
        self.link_where(|link| link.connection().stable_id() != old.stable_id())
            .await;
    }

    async fn link(&self) -> ClientConnection {
        self.link_where(|_| true).await
    }

    async fn link_where(&self, suits: impl Fn(&ClientConnection) -> bool) -> ClientConnection {
        let mut current = self.current.clone();
        let found = current.wait_for(|link| link.as_ref().is_some_and(&suits));
        let found = found.await.ok().and_then(|link| link.clone());
        match found {
            Some(link) => link,
            // The command is ending.
            None => std::future::pending().await,
        }
    }

    fn request(&self, wish: Wish<'_>) -> Result<Request<()>> {
        let extended = |protocol: Protocol, path: &str| {
            Request::connect(format!("https://{}{path}", self.server.authority()))
                .extension(protocol)
                .header(CAPSULE_PROTOCOL, "?1")
        };
        let mut request = match wish {
            Wish::Tcp(target) => Request::connect(target.to_string()),
            Wish::Udp(target) => extended(Protocol::CONNECT_UDP, &target.udp_path()),
            Wish::Ip(fields) => (fields.iter()).fold(
                extended(Protocol::CONNECT_IP, IP_PATH),
                |request, (name, value)| request.header(name, value),
            ),
        };
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let request = request.header(header::USER_AGENT, USER_AGENT).body(());
        request
            .map_err(|error| Error::usage(format!("cannot ask for that: {error}; check the names")))
    }

    fn refusal(&self, wish: Wish<'_>, response: &Response<Body>) -> Error {
        let (server, status) = (&self.server, response.status());
        let cause = field(response.headers(), &PROXY_STATUS).unwrap_or_default();
        let (kind, message) = match (status.as_u16(), wish) {
            (401 | 407, _) => (
                Kind::Unauthorized,
                format!("{server} needs a valid token; give --token-file one that it accepts"),
            ),
            (403, Wish::Tcp(target) | Wish::Udp(target)) => (
                Kind::Unauthorized,
                format!(
                    "{server} does not allow the target {target}; run `ebbtide serve` there with \
                     --allow {target}"
                ),
            ),
            (404 | 405 | 501, _) => return self.unsupported(wish),
            (502 | 504, Wish::Tcp(target) | Wish::Udp(target)) => {
                (Kind::Connect, unreached(server, target, cause))
            }
            _ => (
                Kind::Http,
                format!(
                    "{server} answered {status} to a tunnel; check its log, or try again later"
                ),
            ),
        };
        Error::new(kind, message)
    }

    fn unsupported(&self, wish: Wish<'_>) -> Error {
        let remedy = match wish {
            Wish::Ip(_) => "runs no VPN; run `ebbtide vpn --serve` there",
            _ => "forwards no ports; run `ebbtide serve` there with --allow",
        };
        Error::new(Kind::Http, format!("{} {remedy}", self.server))
    }
}

/// `cause` names an error type of RFC 9209, section 2.3.
pub(crate) fn unreached(server: &Origin, target: &Target, cause: &str) -> String {
    if cause.contains("connection_refused") {
        format!("{target} refused the connection from {server}; check that something listens there")
    } else if cause.contains("dns_") {
        format!("{server} cannot look up the target {target}; check the name")
    } else {
        format!("{server} cannot reach {target}; check the target, and the server's network")
    }
}
