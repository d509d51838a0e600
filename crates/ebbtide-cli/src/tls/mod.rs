//! TLS settings, shared by QUIC and TCP.

pub(crate) mod generate;
mod identity;
mod pem;
mod pin;
mod verify;

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::ResolvesServerCert;
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription, CertificateError, CipherSuite, KeyLogFile, NamedGroup};

pub(crate) use self::identity::Identity;
pub(crate) use self::pin::Pin;
use self::verify::{ClientVerifier, Distrust, ServerVerifier};
use crate::args::{CipherChoice, ClientArgs, CommonArgs, name_of};
use crate::error::{Error, Kind, Result};

pub(crate) fn server_config(
    identity: Arc<dyn ResolvesServerCert>,
    client_ca: Option<&Path>,
    cipher: Option<CipherChoice>,
) -> Result<rustls::ServerConfig> {
    let mut provider = provider(cipher);
    // rustls would ask every client without ML-KEM to start again with P-384, whatever key shares
    // it sent. All of them have P-256 (RFC 8446, section 9.1).
    Arc::make_mut(&mut provider)
        .kx_groups
        .retain(|group| group.name() != NamedGroup::secp384r1);
    let builder = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(unusable)?;
    let builder = match client_ca {
        Some(path) => builder.with_client_cert_verifier(ClientVerifier::new(path, provider)?),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(identity);
    config.ignore_client_order = cipher.is_some();
    config.key_log = Arc::new(KeyLogFile::new());
    Ok(config)
}

/// Allows TLS 1.2 as well, for old servers over TCP; QUIC never offers it.
pub(crate) fn client_config(
    client: &ClientArgs,
    common: &CommonArgs,
) -> Result<rustls::ClientConfig> {
    let provider = provider(common.cipher);
    let builder = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(unusable)?
        .dangerous()
        .with_custom_certificate_verifier(ServerVerifier::new(client, provider)?);
    let mut config = match &common.cert {
        Some(cert) => {
            let identity = Identity::load(cert, common.key.as_deref())?;
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.key)))
        }
        None => builder.with_no_client_auth(),
    };
    config.key_log = Arc::new(KeyLogFile::new());
    Ok(config)
}

/// False only for a file of certificates with no key in it.
pub(crate) fn may_hold_key(path: &Path) -> bool {
    // Reading a pipe a second time could wait for ever.
    !path.is_file() || pem::Bundle::read(path).map_or(true, |bundle| bundle.has_key())
}

const CIPHERS: [(CipherChoice, [CipherSuite; 3]); 3] = {
    use CipherSuite::*;
    [
        (
            CipherChoice::Aes128,
            [
                TLS13_AES_128_GCM_SHA256,
                TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
                TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
            ],
        ),
        (
            CipherChoice::Aes256,
            [
                TLS13_AES_256_GCM_SHA384,
                TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
                TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
            ],
        ),
        (
            CipherChoice::Chacha20,
            [
                TLS13_CHACHA20_POLY1305_SHA256,
                TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
                TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
            ],
        ),
    ]
};

/// Prefers AES-128, the fastest, where rustls would put AES-256 first. QUIC's first packets need
/// its TLS 1.3 suite, so that stays behind a chosen cipher; see [`check_cipher`].
fn provider(only: Option<CipherChoice>) -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    provider.cipher_suites = CIPHERS
        .iter()
        .filter(|(cipher, _)| only.is_none_or(|only| only == *cipher))
        .flat_map(|(_, suites)| suites)
        .chain(
            only.filter(|only| *only != CipherChoice::Aes128)
                .map(|_| &CipherSuite::TLS13_AES_128_GCM_SHA256),
        )
        .filter_map(|id| {
            provider
                .cipher_suites
                .iter()
                .find(|suite| suite.suite() == *id)
                .copied()
        })
        .collect();
    Arc::new(provider)
}

/// Refuses a connection that has fallen back from the cipher that the user asked for.
pub(crate) fn check_cipher(
    server: &str,
    wanted: Option<CipherChoice>,
    used: Option<&str>,
) -> Result<()> {
    match wanted.map(name_of) {
        Some(wanted) if Some(&*wanted) != used => Err(Error::new(
            Kind::Connect,
            format!("{server} would not use the cipher {wanted}; change or drop --cipher"),
        )),
        _ => Ok(()),
    }
}

pub(crate) fn cipher_name(suite: CipherSuite) -> Option<String> {
    CIPHERS
        .iter()
        .find(|(_, suites)| suites.contains(&suite))
        .map(|(cipher, _)| name_of(*cipher))
}

pub(crate) fn key_exchange_name(group: NamedGroup) -> String {
    format!("{group:?}")
}

fn unusable(error: rustls::Error) -> Error {
    Error::usage(format!(
        "TLS cannot use these settings: {error}; see --help"
    ))
}

/// Explains why this end, or the server by an alert, ended the handshake.
pub(crate) fn explain(server: &str, error: &rustls::Error) -> Error {
    match error {
        rustls::Error::AlertReceived(alert) => explain_alert(server, *alert),
        rustls::Error::InvalidCertificate(CertificateError::Other(other))
            if other.0.is::<Distrust>() =>
        {
            Error::new(
                Kind::Certificate,
                format!("cannot trust {server}: {}", other.0),
            )
        }
        rustls::Error::InvalidCertificate(_) => Error::new(
            Kind::Certificate,
            format!("cannot trust {server}: {error}; check the server's certificate and key"),
        ),
        _ => Error::new(
            Kind::Connect,
            format!("TLS with {server} failed: {error}; check the port, and any --cipher"),
        ),
    }
}

pub(crate) fn explain_alert(server: &str, alert: AlertDescription) -> Error {
    use AlertDescription::*;
    let (kind, cause) = match alert {
        CertificateRequired => (
            Kind::Unauthorized,
            "requires a client certificate; give one with --cert and --key",
        ),
        CertificateExpired => (
            Kind::Unauthorized,
            "finds the client certificate expired or not yet valid; renew it",
        ),
        UnknownCA
        | BadCertificate
        | CertificateUnknown
        | UnsupportedCertificate
        | DecryptError
        | CertificateRevoked
        | AccessDenied => (
            Kind::Unauthorized,
            "refused the client certificate; use one that its --client-ca vouches for",
        ),
        NoApplicationProtocol => (
            Kind::Connect,
            "speaks another protocol; `perf` needs `perf --serve`, and `get` and `put` need `serve`",
        ),
        HandshakeFailure | InsufficientSecurity => (
            Kind::Connect,
            "shares no cipher or algorithm with this client; check --cipher",
        ),
        _ => (Kind::Connect, "broke the handshake off; check its log"),
    };
    Error::new(kind, format!("{server} {cause} (TLS alert {alert:?})"))
}
