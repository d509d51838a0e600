//! What the repository and the validator share: a key, a folder, and documents over HTTP/3.

use std::convert::Infallible;
use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use ebbtide_plugin::internal::{Blob, Document, SigningKey};
use ebbtide_plugin::trust::PublicKey;
use futures_util::future::BoxFuture;
use http::{Method, Request, Response, StatusCode, header};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::api::File;
use super::args::ServiceArgs;
use super::storage::Files;
use super::{keys, limits};
use crate::args::{CommonArgs, ServerArgs};
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace, blocking};
use crate::protocol::{self, Body};
use crate::serve::host::{Credentials, Host};
use crate::signals::Stop;
use crate::{console, token};

/// A service's answers. They run on a disk thread.
pub(super) trait Routes: Send + Sync + 'static {
    /// `path` follows `/v1/`. A POST has a `body`, and a GET has none.
    fn answer(&self, path: &[&str], body: Option<&[u8]>) -> Answer;
}

/// A document as JSON.
pub(super) type Answer = Result<Vec<u8>, Rejection>;

pub(super) struct Rejection(pub(super) StatusCode, pub(super) String);

impl Rejection {
    pub(super) fn not_found(what: impl Display) -> Self {
        Self(StatusCode::NOT_FOUND, format!("there is no such {what}"))
    }

    pub(super) fn bad(cause: impl Display) -> Self {
        Self(StatusCode::BAD_REQUEST, cause.to_string())
    }
}

/// The client learns nothing of the service's own paths.
impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        console::warn(error);
        let cause = "the service cannot use its disk";
        Self(StatusCode::INTERNAL_SERVER_ERROR, cause.into())
    }
}

pub(super) fn file(files: &Files, digest: &str) -> Answer {
    match files.get(digest.parse().map_err(Rejection::bad)?) {
        Err(error) if error.kind == Kind::NotFound => Err(Rejection::not_found("file")),
        // Asking again would not help, and a validator must be able to go on to other releases.
        Err(error) if error.kind == Kind::Changed => {
            console::warn(error);
            Err(Rejection::not_found("file any more"))
        }
        content => Ok(File(Blob(content?)).to_json()),
    }
}

/// Makes the service's folder, and its key if it was given none.
pub(super) fn prepare(args: &ServiceArgs) -> Result<SigningKey> {
    let mut addresses = args.listen.iter();
    if let Some(exposed) = addresses.find(|address| !address.ip().to_canonical().is_loopback())
        && !args.public
        && args.token_file.is_none()
    {
        return Err(Error::usage(format!(
            "listening on {exposed} would let anyone in; add --token-file, or --public if that is what you want"
        )));
    }
    fs::create_dir_all(&args.dir).map_err(|error| Error::file("create", &args.dir, &error))?;
    if args.signing_key.is_none() {
        keys::create_if_missing(&key_path(args))?;
    }
    keys::load(&key_path(args))
}

fn key_path(args: &ServiceArgs) -> PathBuf {
    let given = args.signing_key.clone();
    given.unwrap_or_else(|| args.dir.join("key.pem"))
}

/// Answers requests and does `work`, until a signal comes or `work` fails.
pub(super) async fn serve(
    args: &ServiceArgs,
    key: PublicKey,
    routes: Arc<dyn Routes>,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (path, certificate) = (
        args.dir.join("service-certificate.pem"),
        keys::certificate(&key_path(args))?,
    );
    files::write_whole(&path, certificate.as_bytes(), 0o644, Replace::Allowed)
        .map_err(|error| Error::file("write", &path, &error))?;
    let server = ServerArgs {
        listen: args.listen.clone(),
        public: args.public,
        ..ServerArgs::default()
    };
    let common = CommonArgs {
        cert: Some(path),
        key: Some(key_path(args)),
        token_file: args.token_file.clone(),
        ..CommonArgs::default()
    };
    let mut stop = Stop::listen()?;
    let mut host = Host::start(&server, &common, |config| {
        config.alpn(&[ebbtide_h3::ALPN]);
    })?;
    let listen = host.addresses.clone();
    let mut told = Ok(());
    host.announce(|address| {
        let (url, pin) = (format!("https://{address}"), keys::pin(key).to_string());
        console::note(format_args!(
            "for policies: {{ key = \"{key}\", url = \"{url}\" }}"
        ));
        let key = key.to_string();
        told = console::json(
            &json!({ "ok": true, "listen": listen, "pin": pin, "key": key, "url": url }),
        );
        format!("get {url}/v1/news -o -")
    })?;
    told?;

    let service = Service::new(routes, host.credentials.clone());
    // Only HTTP/3 is served, so the TCP ports are let go.
    let serving = host.spawn(|endpoint, _| {
        let service = service.clone();
        Ok(async move {
            ebbtide_h3::Server::default()
                .serve(&endpoint, service)
                .await
        })
    })?;
    // Whatever has been answered is on the disk, so there is nothing to wind down.
    let outcome = tokio::select! {
        _ = serving => Ok(()),
        () = stop.requested() => Ok(()),
        outcome = work => outcome,
    };
    host.close(ebbtide_h3::Code::NO_ERROR.into()).await;
    outcome
}

#[derive(Clone)]
struct Service {
    routes: Arc<dyn Routes>,
    credentials: Arc<Credentials>,
    uploads: Arc<Semaphore>,
    unread: Arc<Semaphore>,
}

/// A response's content, which counts against the limit until the transport lets go of it.
struct Unread {
    content: Vec<u8>,
    _share: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}

impl Service {
    fn new(routes: Arc<dyn Routes>, credentials: Arc<Credentials>) -> Self {
        Self {
            routes,
            credentials,
            uploads: Arc::new(Semaphore::new(limits::CONCURRENT_UPLOADS)),
            unread: Arc::new(Semaphore::new(limits::UNREAD_KIB)),
        }
    }

    async fn answer(self, request: Request<ebbtide_h3::Body>) -> Result<Bytes, Rejection> {
        let (head, body) = request.into_parts();
        let given = protocol::field(&head.headers, &header::AUTHORIZATION);
        if !self
            .credentials
            .admits(given.and_then(token::from_authorization).as_deref())
        {
            let cause = "it needs a valid token";
            return Err(Rejection(StatusCode::UNAUTHORIZED, cause.into()));
        }
        let (_turn, body) = match head.method {
            Method::GET | Method::HEAD => (None, None),
            Method::POST => {
                let turn = self.uploads.acquire().await;
                let body = timeout(limits::REQUEST_TIMEOUT, body.bytes(limits::REQUEST_BYTES));
                let body = body.await.map_err(Rejection::bad)?;
                (turn.ok(), Some(body.map_err(Rejection::bad)?))
            }
            _ => {
                let cause = "only GET and POST are served";
                return Err(Rejection(StatusCode::NOT_IMPLEMENTED, cause.into()));
            }
        };
        let (routes, unread) = (self.routes.clone(), self.unread.clone());
        blocking(move || {
            let path = head.uri.path().strip_prefix("/v1/");
            let path = path.ok_or_else(|| Rejection::not_found("path or version"))?;
            let content = routes.answer(&Vec::from_iter(path.split('/')), body.as_deref())?;
            let share = unread.try_acquire_many_owned(content.len().div_ceil(1024) as u32);
            let busy = |_| Rejection(StatusCode::SERVICE_UNAVAILABLE, "it is too busy".into());
            let _share = share.map_err(busy)?;
            Ok(Bytes::from_owner(Unread { content, _share }))
        })
        .await
    }
}

impl tower_service::Service<Request<ebbtide_h3::Body>> for Service {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ebbtide_h3::Body>) -> Self::Future {
        let (service, method) = (self.clone(), request.method().clone());
        let uri = request.uri().clone();
        Box::pin(async move {
            let (status, media_type, content) = match service.answer(request).await {
                Ok(json) => (StatusCode::OK, "application/json", json),
                Err(Rejection(status, cause)) => {
                    (status, "text/plain; charset=utf-8", cause.into())
                }
            };
            console::detail(format_args!("{method} {} {}", uri.path(), status.as_u16()));
            let mut response = Response::new(protocol::full(content));
            *response.status_mut() = status;
            let headers = response.headers_mut();
            headers.insert(header::CONTENT_TYPE, protocol::value(media_type));
            headers.insert(header::X_CONTENT_TYPE_OPTIONS, protocol::value("nosniff"));
            if status == StatusCode::UNAUTHORIZED {
                let challenge = protocol::value(r#"Bearer realm="ebbtide""#);
                headers.insert(header::WWW_AUTHENTICATE, challenge);
            }
            Ok(response)
        })
    }
}

#[cfg(test)]
mod tests;
