//! Which algorithms the default configurations offer, and how a server picks among them.

use std::cell::Cell;
use std::sync::Arc;

use rustls::client::{KeyShareSelection, KeyShareSelector};
use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use rustls::crypto::{ActiveKeyExchange, CryptoProvider, SupportedKxGroup};
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{Error, NamedGroup, ProtocolVersion};

use super::compression;
use super::groups::{MLKEM512, SECP521R1};
use crate::ConfigError;
use crate::limits::TLS_MESSAGE_BYTES;

/// rustls's aws-lc-rs provider, with every standard key exchange.
///
/// They are X25519MLKEM768 first, the P-256 and P-384 hybrids, ML-KEM-512, -768 and -1024, X25519,
/// P-256, P-384 and P-521.
pub fn provider() -> CryptoProvider {
    // Never the process's default: rustls panics if it cannot tell which that is.
    CryptoProvider {
        kx_groups: vec![
            kx_group::X25519MLKEM768,
            // rustls sends a share for the first group that it takes for classical, and it takes
            // the P-384 hybrid for that.
            kx_group::X25519,
            kx_group::SECP256R1MLKEM768,
            kx_group::SECP384R1MLKEM1024,
            kx_group::MLKEM768,
            kx_group::MLKEM1024,
            MLKEM512,
            kx_group::SECP256R1,
            kx_group::SECP384R1,
            SECP521R1,
        ],
        ..default_provider()
    }
}

/// A client's `kx_selector` that costs servers without ML-KEM no round trip.
///
/// It sends shares for the provider's first group, and for X25519, P-256 and P-384 where listed, since
/// each is some server's choice. To a server that it has met before, it sends only what that chose.
#[derive(Debug, Clone, Copy)]
pub struct CommonKeyShares;

impl KeyShareSelector for CommonKeyShares {
    fn select_key_shares(
        &self,
        hint: Option<usize>,
        groups: &[&'static dyn SupportedKxGroup],
    ) -> KeyShareSelection {
        use NamedGroup::{X25519, secp256r1, secp384r1};
        let first = KeyShareSelection::new().with(hint.unwrap_or(0));
        let is_common = |at: &usize| matches!(groups[*at].name(), X25519 | secp256r1 | secp384r1);
        let others = (0..groups.len()).filter(|at| hint.is_none() && is_common(at));
        others.fold(first, KeyShareSelection::with)
    }
}

/// A TLS 1.3 server's configuration that costs clients without ML-KEM no round trip.
///
/// Left to itself, rustls asks every such client that knows P-384 or P-521 to start again with it.
/// This server uses those two only for a client that prefers them. It learns that as it looks up
/// the certificate, so do not replace `cert_resolver` afterwards.
///
/// To ask for no client certificates, pass `WebPkiClientVerifier::no_client_auth()`.
pub fn server_config(
    mut provider: CryptoProvider,
    clients: Arc<dyn ClientCertVerifier>,
    certificates: Arc<dyn ResolvesServerCert>,
) -> Result<rustls::ServerConfig, ConfigError> {
    static ON_REQUEST: [OnRequest; 2] = [OnRequest(&kx_group::SECP384R1), OnRequest(&SECP521R1)];
    for group in &mut provider.kx_groups {
        if let Some(wrapped) = ON_REQUEST.iter().find(|it| it.name() == group.name()) {
            *group = wrapped;
        }
    }
    let resolver = NoteFavourite {
        groups: provider.kx_groups.iter().map(|it| it.name()).collect(),
        certificates,
    };
    let mut config = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(Arc::new(resolver));
    compression::tune(&mut config.cert_compressors, &mut config.cert_decompressors);
    Ok(config)
}

/// Fails for a chain that no peer built on rustls would take: one whose Certificate message is over
/// 65,535 bytes before compression. That is the certificates, five bytes for each, and four more.
pub fn check_chain_size(chain: &[CertificateDer<'_>]) -> Result<(), ConfigError> {
    let len = 4 + chain.iter().map(|der| 5 + der.len()).sum::<usize>();
    if len > TLS_MESSAGE_BYTES {
        let excess = format!(
            "the certificate chain takes {len} bytes, over the limit of {TLS_MESSAGE_BYTES}"
        );
        return Err(Error::General(excess).into());
    }
    Ok(())
}

thread_local! {
    /// Of the groups in common, the first in the ClientHello that this thread is answering: the one
    /// that a client sends a share for. rustls shows a hello only to the certificate resolver, picks
    /// the group later in the same call, and lets no connection have a provider of its own.
    static FAVOURITE: Cell<Option<NamedGroup>> = const { Cell::new(None) };
}

#[derive(Debug)]
struct NoteFavourite {
    groups: Vec<NamedGroup>,
    certificates: Arc<dyn ResolvesServerCert>,
}

impl ResolvesServerCert for NoteFavourite {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut offered = hello.named_groups().unwrap_or_default().iter().copied();
        FAVOURITE.set(offered.find(|group| self.groups.contains(group)));
        self.certificates.resolve(hello)
    }

    fn only_raw_public_keys(&self) -> bool {
        self.certificates.only_raw_public_keys()
    }
}

/// A curve that is usable only as a client's favourite.
#[derive(Debug)]
struct OnRequest(&'static &'static dyn SupportedKxGroup);

impl SupportedKxGroup for OnRequest {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        self.0.start()
    }

    fn name(&self) -> NamedGroup {
        self.0.name()
    }

    fn usable_for_version(&self, _: ProtocolVersion) -> bool {
        FAVOURITE.get().is_none_or(|group| group == self.name())
    }
}
