use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{RootCertStore, quic};

use super::{ConfigError, TransportConfig};
use crate::crypto::compression;
use crate::crypto::provider::{CommonKeyShares, provider};
use crate::crypto::resumption::SessionCache;
use crate::limits::PADDED_FLIGHT_BYTES;
use crate::{Carrier, Version};

/// Settings for outgoing connections.
///
/// Session tickets and address tokens are kept in memory, and shared by clones.
///
/// ```
/// # use ebbtide_proto::{ClientConfig, Version, rustls};
/// # let certificate = rcgen::generate_simple_self_signed([])?.cert.into();
/// let mut roots = rustls::RootCertStore::empty();
/// roots.add(certificate)?;
/// let mut config = ClientConfig::with_root_certificates(roots.into())?;
/// config.alpn(&[b"chat/1"]).versions(&[Version::V1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct ClientConfig {
    pub(crate) tls: Arc<rustls::ClientConfig>,
    pub(crate) transport: Arc<TransportConfig>,
    pub(crate) versions: Vec<Version>,
    pub(crate) sessions: Arc<SessionCache>,
    pub(crate) resumption: bool,
    pub(crate) carrier: Carrier,
    pub(crate) first_flight: u16,
}

impl ClientConfig {
    /// Uses a rustls configuration of your own, apart from its session store. It must allow
    /// TLS 1.3 and list `TLS13_AES_128_GCM_SHA256`.
    pub fn new(mut tls: Arc<rustls::ClientConfig>) -> Result<Self, ConfigError> {
        let own = Arc::make_mut(&mut tls);
        compression::tune(&mut own.cert_compressors, &mut own.cert_decompressors);
        // rustls has no way to check a configuration but to use it.
        let mut trial = (*tls).clone();
        trial.resumption = rustls::client::Resumption::disabled();
        let name = ServerName::IpAddress(std::net::Ipv4Addr::LOCALHOST.into());
        quic::ClientConnection::new(trial.into(), quic::Version::V1, name, Vec::new())?;
        Ok(Self {
            tls,
            transport: Arc::default(),
            versions: Version::ALL.to_vec(),
            sessions: Arc::default(),
            resumption: true,
            carrier: Carrier::Quic,
            first_flight: 0,
        })
    }

    /// Trusts the given roots.
    pub fn with_root_certificates(roots: Arc<RootCertStore>) -> Result<Self, ConfigError> {
        Self::anonymous(builder()?.with_root_certificates(roots))
    }

    /// Trusts what the operating system trusts.
    #[cfg(feature = "platform-verifier")]
    pub fn with_platform_verifier() -> Result<Self, ConfigError> {
        use rustls_platform_verifier::BuilderVerifierExt;
        Self::anonymous(builder()?.with_platform_verifier()?)
    }

    fn anonymous(
        builder: rustls::ConfigBuilder<rustls::ClientConfig, rustls::client::WantsClientCert>,
    ) -> Result<Self, ConfigError> {
        let mut tls = builder.with_no_client_auth();
        tls.kx_selector = &CommonKeyShares;
        Self::new(tls.into())
    }

    /// The application protocols to offer, most preferred first.
    pub fn alpn(&mut self, protocols: &[&[u8]]) -> &mut Self {
        Arc::make_mut(&mut self.tls).alpn_protocols =
            protocols.iter().map(|p| p.to_vec()).collect();
        self
    }

    /// Whether to send 0-RTT data when resuming. Off by default, since it can be replayed.
    pub fn early_data(&mut self, enabled: bool) -> &mut Self {
        Arc::make_mut(&mut self.tls).enable_early_data = enabled;
        self
    }

    /// Whether to use tickets and address tokens from earlier connections. On by default.
    pub fn resumption(&mut self, enabled: bool) -> &mut Self {
        self.resumption = enabled;
        self
    }

    /// Pads QUIC's first flight to this many bytes, up to 12,000, in whole datagrams of 1200. Off
    /// by default.
    ///
    /// A server may answer an unproven address with only three times what it received, and must wait
    /// a round trip to send the rest. 4800 makes room for an ML-DSA-65 certificate. A client that
    /// holds an address token from an earlier connection needs no padding, and sends none.
    pub fn pad_first_flight(&mut self, bytes: u16) -> &mut Self {
        self.first_flight = bytes.min(PADDED_FLIGHT_BYTES);
        self
    }

    /// The timeouts, windows and limits of each connection.
    pub fn transport_config(&mut self, config: Arc<TransportConfig>) -> &mut Self {
        self.transport = config;
        self
    }

    /// What to connect over; QUIC by default. [`Carrier::Tls`] offers only the protocols of
    /// [`allow_plain_tls`](crate::tcpls::Config::allow_plain_tls).
    ///
    /// Only the `ebbtide` crate heeds this. The sans-I/O endpoint always speaks QUIC.
    pub fn carrier(&mut self, carrier: Carrier) -> &mut Self {
        self.carrier = carrier;
        self
    }

    /// Whether the [`carrier`](Self::carrier) runs over TCP.
    pub(crate) fn uses_tcp(&self) -> bool {
        self.carrier != Carrier::Quic
    }

    /// The acceptable versions, most preferred first; by default VReverso, v1 and v2.
    ///
    /// A connection opens in v1 if that is listed, and offers the others through RFC 9368. If not,
    /// it opens in the first: `[Version::Reverso]` reaches quiceh. A later connection opens in
    /// the version of its ticket or address token.
    pub fn versions(&mut self, versions: &[Version]) -> &mut Self {
        self.versions = versions.to_vec();
        self
    }
}

fn builder()
-> Result<rustls::ConfigBuilder<rustls::ClientConfig, rustls::WantsVerifier>, rustls::Error> {
    rustls::ClientConfig::builder_with_provider(provider().into())
        .with_protocol_versions(&[&rustls::version::TLS13])
}
