use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::quic;

use super::{ConfigError, TransportConfig, provider};
use crate::Version;

/// Settings for incoming connections.
#[derive(Debug, Clone)]
pub struct ServerConfig {
    pub(crate) tls: Arc<rustls::ServerConfig>,
    pub(crate) transport: Arc<TransportConfig>,
    pub(crate) versions: Vec<Version>,
    pub(crate) preferred_v4: Option<SocketAddrV4>,
    pub(crate) preferred_v6: Option<SocketAddrV6>,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) migration: bool,
    pub(crate) max_incoming: usize,
}

impl ServerConfig {
    /// Uses a rustls configuration of your own. It must allow TLS 1.3 and list
    /// `TLS13_AES_128_GCM_SHA256`.
    pub fn new(tls: Arc<rustls::ServerConfig>) -> Result<Self, ConfigError> {
        // rustls has no way to check a configuration but to use it.
        quic::ServerConnection::new(tls.clone(), quic::Version::V1, Vec::new())?;
        Ok(Self {
            tls,
            transport: Arc::default(),
            versions: Version::ALL.to_vec(),
            preferred_v4: None,
            preferred_v6: None,
            addresses: Vec::new(),
            migration: true,
            max_incoming: 4096,
        })
    }

    /// Presents one certificate chain, leaf first, and asks for none.
    pub fn with_single_cert(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, ConfigError> {
        // rustls ranks P-384 above X25519 whatever key share a client sent, which would cost every
        // client without ML-KEM a round trip, and its 0-RTT.
        let mut provider = provider();
        provider
            .kx_groups
            .retain(|group| group.name() != rustls::NamedGroup::secp384r1);
        let tls = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        Self::new(tls.into())
    }

    /// The application protocols to accept, most preferred first.
    pub fn alpn(&mut self, protocols: &[&[u8]]) -> &mut Self {
        Arc::make_mut(&mut self.tls).alpn_protocols =
            protocols.iter().map(|p| p.to_vec()).collect();
        self
    }

    /// Whether to accept 0-RTT data. Off by default.
    ///
    /// Each ticket works once, so a replayed flight is not accepted twice. That needs rustls's
    /// session store: with a ticketer, early data is always refused.
    pub fn early_data(&mut self, enabled: bool) -> &mut Self {
        Arc::make_mut(&mut self.tls).max_early_data_size = if enabled { u32::MAX } else { 0 };
        self
    }

    /// The transport settings.
    pub fn transport_config(&mut self, config: Arc<TransportConfig>) -> &mut Self {
        self.transport = config;
        self
    }

    /// The versions to speak; by default all. The client's order of preference decides among them.
    pub fn versions(&mut self, versions: &[Version]) -> &mut Self {
        self.versions = versions.to_vec();
        self
    }

    /// An address that clients should move to after the handshake; one for each IP family. The
    /// endpoint must receive on it too.
    pub fn preferred_address(&mut self, address: SocketAddr) -> &mut Self {
        match address {
            SocketAddr::V4(v4) => self.preferred_v4 = Some(v4),
            SocketAddr::V6(v6) => self.preferred_v6 = Some(v6),
        }
        self
    }

    /// Further addresses that Ebbtide clients may open paths to; the first eight count. The
    /// endpoint must receive on them too.
    pub fn announce_addresses(
        &mut self,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> &mut Self {
        self.addresses = addresses.into_iter().collect();
        self
    }

    /// Whether clients may change address on purpose. On by default. NAT rebinding always works.
    pub fn migration(&mut self, allowed: bool) -> &mut Self {
        self.migration = allowed;
        self
    }

    /// How many connection attempts may await the application's decision; 4096 by default.
    /// Further ones are refused.
    pub fn max_incoming(&mut self, count: usize) -> &mut Self {
        self.max_incoming = count;
        self
    }
}
