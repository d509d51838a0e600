//! A client of one repository or validator.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, PoisonError};

use ebbtide::{ClientConfig, Endpoint, TransportConfig};
use ebbtide_h3::ClientConnection;
use ebbtide_plugin::internal::{Attestation, Document};
use ebbtide_plugin::trust::{Digest, Name, PublicKey, Service, TrustPolicy};
use futures_util::future::select_ok;
use http::{Method, Request, StatusCode, header};
use tokio::net::lookup_host;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::api::File;
use super::{keys, limits};
use crate::args::{ClientArgs, CommonArgs};
use crate::client::Url;
use crate::client::fault::Fault;
use crate::error::{Error, Kind, Result};
use crate::files::blocking;
use crate::token::Token;
use crate::{console, protocol, tls, transport};

/// Only the holder of `key` can answer, since TLS is pinned to it.
pub(super) struct Remote {
    /// `validator a`, or `the repository`.
    pub(super) title: String,
    pub(super) key: PublicKey,
    url: Url,
    /// Read for each request, so that a peer that runs for months follows a change.
    token_file: Option<PathBuf>,
    connection: Mutex<Option<ClientConnection>>,
}

impl Remote {
    pub(super) fn repository(policy: &TrustPolicy) -> Option<Self> {
        Self::new("the repository".into(), policy.repository()?)
    }

    /// Those that have a URL.
    pub(super) fn validators(policy: &TrustPolicy) -> Vec<Self> {
        let remote = |(name, service)| Self::new(format!("validator {name}"), service);
        policy.validators().iter().filter_map(remote).collect()
    }

    fn new(title: String, service: &Service) -> Option<Self> {
        Some(Self {
            title,
            key: service.key,
            url: service.url.as_ref()?.parse().ok()?,
            token_file: service.token_file.clone(),
            connection: Mutex::default(),
        })
    }

    pub(super) async fn get<T: Document + Send + 'static>(&self, path: impl Display) -> Result<T> {
        self.request(Method::GET, path.to_string(), Vec::new())
            .await
    }

    /// `None` if the service has no such thing.
    pub(super) async fn find<T: Document + Send + 'static>(
        &self,
        path: impl Display,
    ) -> Result<Option<T>> {
        match self.get(path).await {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub(super) async fn post<T: Document + Send + 'static>(
        &self,
        path: &str,
        body: &impl Document,
    ) -> Result<T> {
        self.request(Method::POST, path.into(), body.to_json())
            .await
    }

    /// The code or the source with this hash.
    pub(super) async fn file(&self, digest: Digest) -> Result<Vec<u8>> {
        let File(content) = self.get(format!("files/{digest}")).await?;
        match Digest::of(&content.0) == digest {
            true => Ok(content.0),
            false => Err(self.fault(format_args!("sent altered code for {digest:.16}"))),
        }
    }

    /// What this validator's tree binds `name` to, if `attestation` shows that.
    pub(super) fn check(&self, attestation: &Attestation, name: &Name) -> Result<Option<Digest>> {
        let is_its_own = attestation.validator() == self.key && attestation.name == *name;
        let code = attestation.check().ok().filter(|_| is_its_own);
        code.ok_or_else(|| self.fault(format_args!("sent a proof for {name} that does not hold")))
    }

    pub(super) fn fault(&self, cause: impl Display) -> Error {
        Error::new(Kind::Trust, format!("{self} {cause}; tell its operator"))
    }

    async fn request<T: Document + Send + 'static>(
        &self,
        method: Method,
        path: String,
        body: Vec<u8>,
    ) -> Result<T> {
        let unreachable = |kind, cause: &dyn Display| {
            let message = format!("no answer from {self}: {cause}; check that it is running");
            Error::new(kind, message)
        };
        let exchange = async {
            let mut request = Request::builder();
            if let Some(path) = &self.token_file {
                request = request.header(header::AUTHORIZATION, Token::load(path)?.authorization());
            }
            let request = request
                .method(method)
                .uri(format!("{}v1/{path}", self.url.as_folder()))
                .body(protocol::full(body))
                .map_err(|error| unreachable(Kind::Http, &error))?;
            let lost = |error: ebbtide_h3::Error| unreachable(Kind::Connect, &error);
            let response = self.connection().await?.send(request).await.map_err(lost)?;
            let (status, body) = (response.status(), response.into_body());
            Ok::<_, Error>((
                status,
                body.bytes(limits::RESPONSE_BYTES).await.map_err(lost)?,
            ))
        };
        let (status, body) = timeout(limits::REQUEST_TIMEOUT, exchange)
            .await
            .map_err(|elapsed| unreachable(Kind::Timeout, &elapsed))??;
        let (kind, remedy) = match status {
            StatusCode::OK => {
                let unreadable =
                    |e| self.fault(format_args!("sent an unusable {}: {e}", T::FORMAT));
                // Checking its signatures could hold up a transfer on this thread.
                return blocking(move || T::from_json(&body))
                    .await
                    .map_err(unreadable);
            }
            StatusCode::NOT_FOUND => (Kind::NotFound, "check the name and the policy"),
            StatusCode::UNAUTHORIZED => (Kind::Unauthorized, "give it a token_file in the policy"),
            StatusCode::FORBIDDEN => (Kind::Unauthorized, "check the name and the key"),
            StatusCode::SERVICE_UNAVAILABLE => (Kind::Busy, "try again shortly"),
            _ if status.is_server_error() => (Kind::Io, "check its log"),
            _ => (Kind::Http, "correct that and try again"),
        };
        let (status, reason) = (status.as_u16(), String::from_utf8_lossy(&body));
        let message = format!("{self} answers {status}: {:.300}; {remedy}", reason.trim());
        Err(Error::new(kind, message))
    }

    async fn connection(&self) -> Result<ClientConnection> {
        let mut slot = self.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|connection| connection.is_open()) {
            return Ok(open.clone());
        }
        let origin = &self.url.origin;
        let addresses = lookup_host((origin.host.as_str(), origin.port)).await;
        let addresses = addresses.into_iter().flatten();
        let attempts: Vec<_> = addresses.map(|at| Box::pin(self.connect(at))).collect();
        let connected = match attempts.is_empty() {
            true => Err(Error::new(
                Kind::Connect,
                "its host name has no address; check its url",
            )),
            false => select_ok(attempts).await.map(|(connection, _)| connection),
        };
        let connection = connected.map_err(|error| {
            Error::new(error.kind, format!("cannot reach {}: {error}", self.title))
        })?;
        Ok(slot.insert(connection).clone())
    }

    async fn connect(&self, address: SocketAddr) -> Result<ClientConnection> {
        let trust = ClientArgs {
            pin: vec![keys::pin(self.key)],
            ..ClientArgs::default()
        };
        let tls = tls::client_config(&trust, &CommonArgs::default())?;
        let mut settings = TransportConfig::default();
        settings
            .handshake_timeout(Some(crate::limits::CONNECT_TIMEOUT))
            .max_idle_timeout(Some(crate::limits::CLIENT_IDLE_TIMEOUT));
        let mut config = ClientConfig::new(Arc::new(tls)).map_err(transport::refused)?;
        config
            .alpn(&[ebbtide_h3::ALPN])
            .transport_config(Arc::new(settings));

        let local: SocketAddr = match address {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let unusable = |error: &dyn Display| {
            Error::new(
                Kind::Connect,
                format!("{error}; check its url in the policy"),
            )
        };
        let endpoint = Endpoint::client(local).map_err(|error| unusable(&error))?;
        let connecting = endpoint.connect_with(config, address, &self.url.origin.host);
        let connection = connecting.map_err(|error| unusable(&error))?.await;
        let connection = connection.map_err(|error| {
            match Fault::of_quic(&self.url.origin, &error).into_error() {
                // The advice on pins does not apply here.
                error if error.kind == Kind::Certificate => Error::new(
                    Kind::Certificate,
                    format!(
                        "{} has another key than {}; check the policy",
                        self.url, self.key
                    ),
                ),
                error => error,
            }
        })?;
        Ok(ClientConnection::new(connection, Default::default()))
    }
}

impl Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.title, self.url.origin)
    }
}

/// Warns when something that is done over and over starts to fail, and not each time that it does.
#[derive(Default)]
pub(super) struct Troubles(std::sync::Mutex<HashSet<String>>);

impl Troubles {
    pub(super) fn note<T>(&self, task: &str, outcome: Result<T>) -> Option<T> {
        let mut failing = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match &outcome {
            Ok(_) => drop(failing.remove(task)),
            Err(error) if failing.insert(task.into()) => console::warn(error),
            Err(_) => {}
        }
        outcome.ok()
    }
}
