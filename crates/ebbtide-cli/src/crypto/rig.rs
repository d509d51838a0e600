//! The two ends that every measurement uses.

use std::fmt::Display;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ebbtide::{
    Carrier, Cipher, ClientConfig, Connection, CryptoBackend, Endpoint, RecvStream, ServerConfig,
    TransportConfig, Version,
};
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use serde::Serialize;

use crate::error::{Error, Kind, Result};
use crate::perf::{ALPN, LocalServer};
use crate::protocol::BoxError;
use crate::serve::host::Credentials;
use crate::tls::Identity;
use crate::tls::algorithms::{Group, ciphers};
use crate::transport::refused;

pub(super) const SERVER_NAME: &str = "localhost";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Transport {
    Reverso,
    V1,
    Tcpls,
}

impl Transport {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Reverso => "reverso",
            Self::V1 => "v1",
            Self::Tcpls => "tcpls",
        }
    }
}

/// A server that takes any of this build's algorithms, so that each client can pick.
pub(super) struct Rig {
    pub(super) server_config: ServerConfig,
    server: LocalServer,
    roots: Arc<RootCertStore>,
    transport: Arc<TransportConfig>,
    endpoint: Endpoint,
}

impl Rig {
    /// `mtu` is that of an IPv4 link to imitate.
    pub(super) fn new(identity: &Identity, backend: CryptoBackend, mtu: u16) -> Result<Self> {
        let mut transport = TransportConfig::default();
        transport
            .crypto_backend(backend)
            .max_udp_payload(mtu - 28)
            .handshake_timeout(None);
        let transport = Arc::new(transport);
        let credentials = Credentials::fixed(identity.clone());
        let no_clients = WebPkiClientVerifier::no_client_auth();
        let tls =
            ebbtide::tls::server_config(provider(&ciphers()), no_clients, credentials.clone());
        let mut server_config = ServerConfig::new(tls.map_err(refused)?.into()).map_err(refused)?;
        server_config.alpn(&[ALPN]);
        server_config.transport_config(transport.clone());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(identity.key.cert.iter().cloned());
        Ok(Self {
            server: LocalServer::start(server_config.clone(), credentials, Some(mtu - 40))?,
            server_config,
            roots: roots.into(),
            transport,
            endpoint: Endpoint::client((Ipv4Addr::LOCALHOST, 0).into())
                .map_err(|error| Error::io("cannot open a socket on loopback", &error))?,
        })
    }

    /// A client that has no ticket or token, and that verifies the server's certificate. Without
    /// a `group`, it sends the default shares.
    pub(super) fn client(
        &self,
        transport: Transport,
        cipher: Cipher,
        group: Option<Group>,
    ) -> Result<ClientConfig> {
        let mut ciphers = vec![cipher, Cipher::Aes128];
        ciphers.dedup();
        let mut provider = provider(&ciphers);
        if let Some(group) = group {
            provider.kx_groups = vec![group];
        }
        let mut tls = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(|error| refused(error.into()))?
            .with_root_certificates(self.roots.clone())
            .with_no_client_auth();
        tls.kx_selector = &ebbtide::tls::CommonKeyShares;
        let mut config = ClientConfig::new(tls.into()).map_err(refused)?;
        config.alpn(&[ALPN]).resumption(false);
        config.transport_config(self.transport.clone());
        match transport {
            Transport::Reverso => config.versions(&[Version::Reverso]),
            Transport::V1 => config.versions(&[Version::V1]),
            Transport::Tcpls => config.carrier(Carrier::Tcpls),
        };
        Ok(config)
    }

    /// Connects, and asks for `bytes`.
    pub(super) async fn request(
        &self,
        config: ClientConfig,
        bytes: u64,
    ) -> Result<(Connection, RecvStream), BoxError> {
        let address = self.server.address;
        let connecting = self.endpoint.connect_with(config, address, SERVER_NAME)?;
        let connection = connecting.await?;
        let (mut send, recv) = connection.open_bi().await?;
        send.write_all(&bytes.to_be_bytes()).await?;
        send.finish()?;
        Ok((connection, recv))
    }
}

fn provider(ciphers: &[Cipher]) -> CryptoProvider {
    CryptoProvider {
        cipher_suites: ciphers.iter().map(|cipher| cipher.suite()).collect(),
        ..ebbtide_pq::provider()
    }
}

pub(super) fn failed(name: &str, cause: impl Display) -> Error {
    let message = format!("cannot measure {name}: {cause}; leave it out with --only or --match");
    Error::new(Kind::Protocol, message)
}
