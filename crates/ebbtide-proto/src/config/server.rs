use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::quic;
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::{ConfigError, TransportConfig};
use crate::crypto::provider::{check_chain_size, provider, server_config};
use crate::crypto::{compression, resumption};
use crate::limits::{CONNECTIONS, HANDSHAKES};
use crate::{SharedKeys, Version};

/// Settings for incoming connections.
///
/// ```no_run
/// # use ebbtide_proto::{ServerConfig, rustls};
/// use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
///
/// let chain = CertificateDer::pem_file_iter("cert.pem")?.collect::<Result<_, _>>()?;
/// let key = PrivateKeyDer::from_pem_file("key.pem")?;
/// let mut config = ServerConfig::with_single_cert(chain, key)?;
/// config.alpn(&[b"chat/1"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct ServerConfig {
    pub(crate) tls: Arc<rustls::ServerConfig>,
    pub(crate) transport: Arc<TransportConfig>,
    pub(crate) versions: Vec<Version>,
    pub(crate) preferred_v4: Option<SocketAddrV4>,
    pub(crate) preferred_v6: Option<SocketAddrV6>,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) migration: bool,
    pub(crate) max_connections: u64,
    pub(crate) max_handshakes: u64,
    pub(crate) retry_above: Option<u64>,
}

impl ServerConfig {
    /// Uses a rustls configuration of your own. It must allow TLS 1.3 and list
    /// `TLS13_AES_128_GCM_SHA256`. [`tls::server_config`](crate::tls::server_config) makes a good one.
    pub fn new(mut tls: Arc<rustls::ServerConfig>) -> Result<Self, ConfigError> {
        let own = Arc::make_mut(&mut tls);
        compression::tune(&mut own.cert_compressors, &mut own.cert_decompressors);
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
            max_connections: CONNECTIONS,
            max_handshakes: HANDSHAKES,
            retry_above: None,
        })
    }

    /// Presents one certificate chain, leaf first, and asks for none.
    pub fn with_single_cert(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, ConfigError> {
        check_chain_size(&chain)?;
        let provider = provider();
        let key = SingleCertAndKey::from(CertifiedKey::from_der(chain, key, &provider)?);
        let clients = WebPkiClientVerifier::no_client_auth();
        Self::new(server_config(provider, clients, Arc::new(key))?.into())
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
    /// session store: with [`ticket_keys`](Self::ticket_keys) or another ticketer, early data is
    /// always refused.
    pub fn early_data(&mut self, enabled: bool) -> &mut Self {
        Arc::make_mut(&mut self.tls).max_early_data_size = if enabled { u32::MAX } else { 0 };
        self
    }

    /// Ties the sessions in the store to `context`: those settings of the application protocol that
    /// a client may remember and rely on in 0-RTT. Under another context, it gets a full handshake.
    ///
    /// A second call adds to the context.
    pub fn early_data_context(&mut self, context: &[u8]) -> &mut Self {
        resumption::bind_sessions(Arc::make_mut(&mut self.tls), context);
        self
    }

    /// Seals sessions into tickets, so that a client can resume with any server that has these keys
    /// and the same transport limits. By default only this process knows its sessions.
    ///
    /// A resumed client shows no certificate again, so share keys only among servers that admit
    /// the same clients.
    pub fn ticket_keys(&mut self, keys: &SharedKeys) -> &mut Self {
        Arc::make_mut(&mut self.tls).ticketer = Arc::new(keys.clone());
        self
    }

    /// The timeouts, windows and limits of each connection.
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

    /// How many connections the endpoint may have, over QUIC and TCP; 100,000 by default. Further
    /// clients are refused. A connection counts until a few round trips after its close.
    pub fn max_connections(&mut self, count: u64) -> &mut Self {
        self.max_connections = count;
        self
    }

    /// How many clients may be between their first packet and the end of their handshake; 4096 by
    /// default, and as many again over TCP. Further ones are refused.
    pub fn max_handshakes(&mut self, count: u64) -> &mut Self {
        self.max_handshakes = count;
        self
    }

    /// With this many handshakes under way, a further client must first prove its address by a
    /// Retry; with 0 it always must. The default is a quarter of the handshakes allowed. Retry also
    /// starts at three quarters of the connections.
    pub fn retry_above(&mut self, handshakes: u64) -> &mut Self {
        self.retry_above = Some(handshakes);
        self
    }
}
