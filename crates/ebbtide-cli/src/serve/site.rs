//! The served folder as a `tower` service, the same on every carrier.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use cap_std::fs::Dir;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, header};
use rustix::io::Errno;

use super::download::{self, Digests};
use super::listing::Listings;
use super::reload::Credentials;
use super::secrets::Secrets;
use super::tunnels::Tunnels;
use super::upload::{self, Uploads};
use crate::files::folder;
use crate::protocol::{self, Body, BoxError, field};
use crate::{console, token};

pub(super) type Response = http::Response<Body>;

pub(super) struct Site {
    root: Option<Arc<Dir>>,
    credentials: Arc<Credentials>,
    pub(super) secrets: Secrets,
    pub(super) digests: Digests,
    pub(super) listings: Listings,
    pub(super) uploads: Option<Uploads>,
    tunnels: Tunnels,
}

impl Site {
    pub(super) fn new(
        root: Option<Arc<Dir>>,
        secrets: Secrets,
        credentials: Arc<Credentials>,
        uploads: bool,
        tunnels: Tunnels,
    ) -> Self {
        let uploads = uploads.then(Uploads::default);
        Self {
            root,
            credentials,
            secrets,
            digests: Digests::default(),
            listings: Listings::default(),
            uploads,
            tunnels,
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Body>) -> Response {
        let (head, body) = request.into_parts();
        let mut response = match self.route(&head, body).await {
            Ok(response) => response,
            Err(refusal) => self.explain(refusal),
        };
        set(&mut response, header::X_CONTENT_TYPE_OPTIONS, "nosniff");
        if head.method == Method::HEAD {
            *response.body_mut() = Body::default();
        }
        super::metrics::count_response(response.status());
        if console::is_verbose() {
            let peer = head
                .extensions
                .get::<ebbtide_h3::Peer>()
                .map(|peer| peer.remote_address());
            let peer = peer.or(head.extensions.get::<SocketAddr>().copied());
            let peer = peer.map(|peer| peer.to_string()).unwrap_or_default();
            let path = match (head.uri.path(), head.uri.authority()) {
                ("", Some(target)) => target.as_str(),
                (path, _) => path,
            };
            let (method, status) = (&head.method, response.status().as_u16());
            let version = format!("{:?}", head.version);
            console::detail_with(
                format_args!("{peer} {method} {path} {version} {status}"),
                serde_json::json!({
                    "peer": peer, "method": method.as_str(), "path": path,
                    "version": version, "status": status,
                }),
            );
        }
        response
    }

    async fn route(self: &Arc<Self>, head: &Parts, body: Body) -> Result<Response, Refusal> {
        if !self.admits(&head.headers) {
            return Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "this server needs a valid token",
            ));
        }
        #[cfg(feature = "plugins")]
        if let Some(peer) = head.extensions.get::<ebbtide_h3::Peer>() {
            crate::trust::admit(peer.connection());
        }
        if let Some(response) = self.tunnels.answer(head, &self.credentials).await {
            return Ok(response);
        }
        let place = || {
            Place::new(
                self.root.clone().ok_or(Refusal::NOT_FOUND)?,
                head.uri.path(),
            )
        };
        match (&head.method, &self.uploads) {
            (&Method::HEAD, Some(_)) if head.headers.contains_key(protocol::UPLOAD) => {
                let place = place()?;
                let offset = upload::offset(&place, &head.headers).await;
                let response = download::respond(self, place, head).await;
                let mut response = response.unwrap_or_else(|refusal| self.explain(refusal));
                set(&mut response, protocol::OFFSET, offset);
                Ok(response)
            }
            (&Method::GET | &Method::HEAD, _) => download::respond(self, place()?, head).await,
            (&Method::PUT, Some(uploads)) => {
                uploads.receive(self, place()?, &head.headers, body).await
            }
            (&Method::PUT, None) => Err(Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this server accepts no uploads",
            )),
            _ => Err(Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this server only serves files",
            )),
        }
    }

    pub(super) fn admits(&self, headers: &HeaderMap) -> bool {
        self.credentials.admits(token_in(headers).as_deref())
    }

    fn explain(&self, refusal: Refusal) -> Response {
        let mut response = refusal.into_response();
        match response.status() {
            StatusCode::UNAUTHORIZED => {
                // Basic makes a browser ask for the token, as the password.
                for challenge in [r#"Bearer realm="ebbtide""#, r#"Basic realm="ebbtide""#] {
                    let challenge = HeaderValue::from_static(challenge);
                    response
                        .headers_mut()
                        .append(header::WWW_AUTHENTICATE, challenge);
                }
            }
            StatusCode::UNSUPPORTED_MEDIA_TYPE => {
                set(&mut response, header::ACCEPT_ENCODING, "identity")
            }
            StatusCode::METHOD_NOT_ALLOWED => {
                let allowed = if self.uploads.is_some() {
                    "GET, HEAD, PUT"
                } else {
                    "GET, HEAD"
                };
                set(&mut response, header::ALLOW, allowed);
            }
            _ => {}
        }
        response
    }
}

/// Clients that take this server for a proxy use the second field.
pub(super) fn token_in(headers: &HeaderMap) -> Option<Vec<u8>> {
    let given = field(headers, &header::AUTHORIZATION);
    token::from_authorization(given.or_else(|| field(headers, &header::PROXY_AUTHORIZATION))?)
}

#[derive(Clone)]
pub(super) struct Service(pub(super) Arc<Site>);

impl<B> tower_service::Service<Request<B>> for Service
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (site, request) = (self.0.clone(), request.map(protocol::boxed));
        Box::pin(async move { Ok(site.answer(request).await) })
    }
}

/// What a request's path names.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) root: Arc<Dir>,
    /// Made of plain names only.
    pub(super) path: PathBuf,
    /// The request's path ended in a slash.
    pub(super) is_folder: bool,
}

impl Place {
    fn new(root: Arc<Dir>, path: &str) -> Result<Self, Refusal> {
        let segments = path.strip_prefix('/').ok_or(Refusal::NOT_FOUND)?.split('/');
        let names = segments
            .filter(|segment| !segment.is_empty())
            .map(protocol::decode_segment);
        let checked = names.map(|name| folder::is_plain_name(&name).then_some(name));
        let relative = checked
            .collect::<Option<PathBuf>>()
            .ok_or(Refusal::NOT_FOUND)?;
        Ok(Self {
            root,
            path: relative,
            is_folder: path.ends_with('/'),
        })
    }
}

/// An error status, with a reason that gives away nothing about the server's own paths.
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    status: StatusCode,
    reason: &'static str,
}

impl Refusal {
    pub(super) const NOT_FOUND: Self = Self::new(StatusCode::NOT_FOUND, "no such file or folder");
    pub(super) const CHANGED: Self =
        Self::new(StatusCode::PRECONDITION_FAILED, "the file has changed");

    pub(super) const fn new(status: StatusCode, reason: &'static str) -> Self {
        Self { status, reason }
    }

    pub(super) fn into_response(self) -> Response {
        content(
            self.status,
            "text/plain; charset=utf-8",
            format!("{}\n", self.reason).into(),
        )
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        let (status, reason) = match (error.kind(), Errno::from_io_error(&error)) {
            // Without an error number, it is cap-std refusing a link that leads outside.
            (NotFound | NotADirectory | InvalidFilename, _)
            | (PermissionDenied, None)
            | (_, Some(Errno::LOOP)) => return Self::NOT_FOUND,
            (PermissionDenied | ReadOnlyFilesystem, _) => (
                StatusCode::FORBIDDEN,
                "the server has no permission for that",
            ),
            (StorageFull | QuotaExceeded | FileTooLarge, _) => (
                StatusCode::INSUFFICIENT_STORAGE,
                "the server's disk is full",
            ),
            (_, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                (StatusCode::SERVICE_UNAVAILABLE, "the server is too busy")
            }
            _ => (
                StatusCode::INTERNAL_SERVER_ERROR,
                "the server cannot use that file",
            ),
        };
        if status.is_server_error() {
            console::warn(format_args!("answering {status}: {error}"));
        }
        Self { status, reason }
    }
}

pub(super) fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

pub(super) fn content(status: StatusCode, media_type: &str, content: Bytes) -> Response {
    let mut response = empty(status);
    set(&mut response, header::CONTENT_TYPE, media_type);
    set(&mut response, header::CONTENT_LENGTH, content.len());
    *response.body_mut() = protocol::full(content);
    response
}

pub(super) fn set(response: &mut Response, name: HeaderName, value: impl std::fmt::Display) {
    response.headers_mut().insert(name, protocol::value(value));
}
