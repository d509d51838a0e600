//! The contenders, and the settings that they share.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use ebbtide::scheduler::Policy;
use ebbtide::{Carrier, CryptoBackend, TransportConfig, Version, psp, tcpls};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::crypto::{CryptoProvider, aws_lc_rs, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{CipherSuite, NamedGroup};
use serde::{Deserialize, Serialize};

pub const SERVER_NAME: &str = "localhost";
pub const ALPN: &[u8] = b"bench";
/// The rivals' stream window. Their defaults are slower, and a larger one overflows the socket.
pub const STREAM_WINDOW: u32 = 4_000_000;
/// Ebbtide's default. With quinn's own of 100, a hundred requests would wait for credit.
pub const BIDI_STREAMS: u32 = 256;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Stack {
    /// Ebbtide as it comes.
    Reverso,
    V1,
    /// v1 without its guess at where a packet's data belongs.
    V1InPlace,
    ReversoAwsLc,
    ReversoRing,
    V1Ring,
    Tcpls,
    TcplsAwsLc,
    TcplsNoFailover,
    /// Two TCP connections, which take turns.
    TcplsTwo,
    /// VReverso inside PSP.
    Psp,
    PspClearHeader,
    Quiche,
    Quiceh,
    S2nQuic,
    Quinn,
    QuinnRing,
    RustlsTcp,
    RustlsTcpRing,
    RawUdp,
    BareAwsLc,
    BareRing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ebbtide,
    /// Another QUIC stack.
    Rival,
    /// Something that does less than QUIC does.
    Yardstick,
}

impl Stack {
    pub fn kind(self) -> Kind {
        use Stack::*;
        match self {
            Reverso | V1 | V1InPlace | ReversoAwsLc | ReversoRing | V1Ring => Kind::Ebbtide,
            Tcpls | TcplsAwsLc | TcplsNoFailover | TcplsTwo => Kind::Ebbtide,
            Psp | PspClearHeader => Kind::Ebbtide,
            Quiche | Quiceh | S2nQuic | Quinn | QuinnRing => Kind::Rival,
            RustlsTcp | RustlsTcpRing | RawUdp | BareAwsLc | BareRing => Kind::Yardstick,
        }
    }

    pub fn is_built(self) -> bool {
        cfg!(feature = "rivals") || !matches!(self, Self::Quiche | Self::Quiceh | Self::S2nQuic)
    }

    /// Whether it is Ebbtide with a setting changed.
    pub fn is_variant(self) -> bool {
        self.kind() == Kind::Ebbtide && !matches!(self, Self::Reverso | Self::V1)
    }

    pub fn carrier(self) -> Carrier {
        match self {
            Self::Tcpls | Self::TcplsAwsLc | Self::TcplsNoFailover | Self::TcplsTwo => {
                Carrier::Tcpls
            }
            _ => Carrier::Quic,
        }
    }

    pub fn psp(self) -> Option<psp::Config> {
        let config = *psp::Config::default()
            .clear_header(self == Self::PspClearHeader)
            .required(true);
        matches!(self, Self::Psp | Self::PspClearHeader).then_some(config)
    }

    /// The version that Ebbtide speaks over QUIC.
    pub fn version(self) -> Version {
        match self {
            Self::V1 | Self::V1InPlace | Self::V1Ring => Version::V1,
            _ => Version::Reverso,
        }
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reverso => "Ebbtide VReverso",
            Self::V1 => "Ebbtide v1",
            Self::V1InPlace => "Ebbtide v1, in place",
            Self::ReversoAwsLc => "Ebbtide VReverso, aws-lc",
            Self::ReversoRing => "Ebbtide VReverso, ring",
            Self::V1Ring => "Ebbtide v1, ring",
            Self::Tcpls => "Ebbtide TCPLS",
            Self::TcplsAwsLc => "Ebbtide TCPLS, aws-lc",
            Self::TcplsNoFailover => "Ebbtide TCPLS, no failover",
            Self::TcplsTwo => "Ebbtide TCPLS, two connections",
            Self::Psp => "Ebbtide PSP",
            Self::PspClearHeader => "Ebbtide PSP, clear headers",
            Self::Quiche => "quiche",
            Self::Quiceh => "quiceh VReverso",
            Self::S2nQuic => "s2n-quic",
            Self::Quinn => "quinn",
            Self::QuinnRing => "quinn, ring",
            Self::RustlsTcp => "rustls over TCP",
            Self::RustlsTcpRing => "rustls over TCP, ring",
            Self::RawUdp => "Raw UDP",
            Self::BareAwsLc => "Bare cipher, aws-lc",
            Self::BareRing => "Bare cipher, ring",
        })
    }
}

/// What both ends of a run are configured from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub stack: Stack,
    pub udp_payload: u16,
    /// How many unidirectional streams must be able to be open at once.
    pub streams: u32,
    /// Shipped plugins for both ends, as `fec protect=all`.
    #[serde(default)]
    pub plugins: Vec<String>,
    /// Whether a second path opens and closes first, which brings the scheduler into use.
    #[serde(default)]
    pub is_scheduled: bool,
    /// A throwaway ECDSA P-256 identity, in PEM.
    pub certificate: String,
    pub key: String,
}

impl Setup {
    pub fn new(stack: Stack, udp_payload: u16) -> Result<Self> {
        // rcgen's default is P-384, which few servers use and only aws-lc has tuned.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = rcgen::CertificateParams::new([SERVER_NAME.into()])?.self_signed(&key)?;
        Ok(Self {
            stack,
            udp_payload,
            streams: 1,
            plugins: Vec::new(),
            is_scheduled: false,
            certificate: certificate.pem(),
            key: key.serialize_pem(),
        })
    }

    fn provider(&self) -> Arc<CryptoProvider> {
        #[allow(deprecated, reason = "ring is quinn's fastest on some processors")]
        let mut provider = match self.stack {
            Stack::QuinnRing | Stack::RustlsTcpRing => ring::default_provider(),
            _ => aws_lc_rs::default_provider(),
        };
        provider
            .cipher_suites
            .retain(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider
            .kx_groups
            .retain(|group| group.name() == NamedGroup::X25519);
        provider.into()
    }

    pub fn server_tls(&self) -> Result<Arc<rustls::ServerConfig>> {
        let mut tls = rustls::ServerConfig::builder_with_provider(self.provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?],
                PrivateKeyDer::from_pem_slice(self.key.as_bytes())?,
            )?;
        tls.alpn_protocols = vec![ALPN.into()];
        Ok(tls.into())
    }

    pub fn client_tls(&self) -> Result<Arc<rustls::ClientConfig>> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.certificate.as_bytes())?)?;
        let mut tls = rustls::ClientConfig::builder_with_provider(self.provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth();
        tls.alpn_protocols = vec![ALPN.into()];
        tls.resumption = rustls::client::Resumption::disabled();
        Ok(tls.into())
    }

    /// The defaults, but for the packet size and what the contender's name says.
    fn ebbtide_transport(&self) -> Result<Arc<TransportConfig>> {
        let mut config = TransportConfig::default();
        config
            .max_udp_payload(self.udp_payload)
            .psp(self.stack.psp());
        if self.streams > 1 {
            config.max_concurrent_uni_streams(self.streams);
        }
        match self.stack {
            Stack::V1InPlace => config.always_decrypt_in_place(true),
            Stack::ReversoAwsLc | Stack::TcplsAwsLc => config.crypto_backend(CryptoBackend::AwsLc),
            Stack::ReversoRing | Stack::V1Ring => config.crypto_backend(CryptoBackend::Ring),
            Stack::TcplsNoFailover => {
                config.tcpls(tcpls::Config::default().failover(false).clone())
            }
            Stack::TcplsTwo => config.scheduler(Policy::RoundRobin),
            _ => &mut config,
        };
        #[cfg(feature = "plugins")]
        crate::measures::plugins::install(&self.plugins, &mut config)?;
        Ok(config.into())
    }

    pub fn ebbtide_server(&self) -> Result<ebbtide::ServerConfig> {
        let mut config = ebbtide::ServerConfig::new(self.server_tls()?)?;
        config.transport_config(self.ebbtide_transport()?);
        Ok(config)
    }

    pub fn ebbtide_client(&self) -> Result<ebbtide::ClientConfig> {
        let mut config = ebbtide::ClientConfig::new(self.client_tls()?)?;
        config
            .transport_config(self.ebbtide_transport()?)
            .carrier(self.stack.carrier())
            .resumption(false);
        if self.stack.version() == Version::V1 {
            config.versions(&[Version::V1]);
        }
        Ok(config)
    }

    /// Asking for fewer acknowledgements made quinn slower.
    fn quinn_transport(&self) -> Arc<quinn::TransportConfig> {
        let mut config = quinn::TransportConfig::default();
        config
            .initial_mtu(self.udp_payload)
            .min_mtu(self.udp_payload)
            .mtu_discovery_config(None)
            .max_concurrent_bidi_streams(BIDI_STREAMS.into())
            .max_concurrent_uni_streams(self.streams.into())
            .stream_receive_window(STREAM_WINDOW.into());
        config.into()
    }

    pub fn quinn_server(&self) -> Result<quinn::ServerConfig> {
        let tls = QuicServerConfig::try_from(self.server_tls()?)?;
        let mut config = quinn::ServerConfig::with_crypto(Arc::new(tls));
        config.transport_config(self.quinn_transport());
        Ok(config)
    }

    pub fn quinn_client(&self) -> Result<quinn::ClientConfig> {
        let tls = QuicClientConfig::try_from(self.client_tls()?)?;
        let mut config = quinn::ClientConfig::new(Arc::new(tls));
        config.transport_config(self.quinn_transport());
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_identity_is_p256() {
        let setup = Setup::new(Stack::V1, 1350).unwrap();
        let key = rcgen::KeyPair::from_pem(&setup.key).unwrap();
        assert_eq!(key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
    }
}
