//! TLS settings, shared by QUIC and TCP.

pub(crate) mod algorithms;
pub(crate) mod generate;
mod identity;
mod pem;
mod pin;
mod verify;

use std::path::Path;
use std::sync::Arc;

use ebbtide::Cipher;
use rustls::crypto::CryptoProvider;
use rustls::server::{ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription, CertificateError, CipherSuite, InvalidMessage, KeyLogFile};

pub(crate) use self::algorithms::key_exchange_name;
pub(crate) use self::identity::{Identity, parse as parse_certificate};
pub(crate) use self::pin::Pin;
use self::verify::{ClientVerifier, Distrust, ServerVerifier};
use crate::args::{ClientArgs, CommonArgs};
use crate::console;
use crate::error::{Error, Kind, Result};

pub(crate) fn server_config(
    identity: Arc<dyn ResolvesServerCert>,
    client_ca: Option<&Path>,
    common: &CommonArgs,
) -> Result<rustls::ServerConfig> {
    let provider = provider(common);
    let clients = match client_ca {
        Some(path) => ClientVerifier::new(path, provider.clone().into())?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ebbtide::tls::server_config(provider, clients, identity)
        .map_err(crate::transport::refused)?;
    config.ignore_client_order = common.cipher.is_some();
    config.key_log = Arc::new(KeyLogFile::new());
    Ok(config)
}

/// Allows TLS 1.2 as well, for old servers over TCP; QUIC never offers it.
pub(crate) fn client_config(
    client: &ClientArgs,
    common: &CommonArgs,
) -> Result<rustls::ClientConfig> {
    let provider = Arc::new(provider(common));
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
    config.kx_selector = &ebbtide::tls::CommonKeyShares;
    config.key_log = Arc::new(KeyLogFile::new());
    Ok(config)
}

/// Those in a file, which may be none.
#[cfg(feature = "plugins")]
pub(crate) fn private_keys(path: &Path) -> Result<Vec<rustls::pki_types::PrivateKeyDer<'static>>> {
    let bundle = pem::Bundle::read(path)?;
    match bundle.has_key() {
        true => bundle.keys(),
        false => Ok(Vec::new()),
    }
}

/// False only for a file of certificates with no key in it.
pub(crate) fn may_hold_key(path: &Path) -> bool {
    // Reading a pipe a second time could wait for ever.
    !path.is_file() || pem::Bundle::read(path).map_or(true, |bundle| bundle.has_key())
}

/// The standard ciphers, fastest first, each with its suites for TLS 1.2.
const CIPHERS: [(Cipher, [CipherSuite; 2]); 3] = {
    use CipherSuite::*;
    [
        (
            Cipher::Aes128,
            [
                TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
                TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
            ],
        ),
        (
            Cipher::Aes256,
            [
                TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
                TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
            ],
        ),
        (
            Cipher::ChaCha20,
            [
                TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
                TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
            ],
        ),
    ]
};

/// Prefers AES-128, the fastest, where rustls would put AES-256 first. QUIC's first packets need
/// its TLS 1.3 suite, so that stays behind a chosen cipher; see [`check_cipher`].
fn provider(args: &CommonArgs) -> CryptoProvider {
    let mut provider = ebbtide_pq::provider();
    let standard = CIPHERS.map(|(cipher, _)| cipher);
    let ciphers = args
        .cipher
        .as_ref()
        .map_or(&standard[..], std::slice::from_ref);
    let mut suites: Vec<_> = ciphers.iter().map(|cipher| cipher.suite()).collect();
    if !ciphers.contains(&Cipher::Aes128) {
        suites.push(Cipher::Aes128.suite());
    }
    for (_, older) in CIPHERS
        .iter()
        .filter(|(cipher, _)| ciphers.contains(cipher))
    {
        let all = provider.cipher_suites.iter();
        suites.extend(all.filter(|suite| older.contains(&suite.suite())));
    }
    provider.cipher_suites = suites;
    if let Some(cipher) = args.cipher.filter(|cipher| !standard.contains(cipher)) {
        console::warn(format_args!(
            "--cipher {cipher} gives up protection, and is for measurement only"
        ));
    }
    if !args.kx.is_empty() {
        provider.kx_groups.clear();
    }
    for group in &args.kx {
        if !provider
            .kx_groups
            .iter()
            .any(|it| it.name() == group.name())
        {
            provider.kx_groups.push(*group);
        }
    }
    provider
}

/// Refuses a connection that has fallen back from the cipher that the user asked for.
pub(crate) fn check_cipher(server: &str, wanted: Option<Cipher>, used: Option<&str>) -> Result<()> {
    match wanted.map(|cipher| cipher.to_string()) {
        Some(wanted) if Some(&*wanted) != used => Err(Error::new(
            Kind::Connect,
            format!("{server} would not use the cipher {wanted}; change or drop --cipher"),
        )),
        _ => Ok(()),
    }
}

pub(crate) fn cipher_name(suite: CipherSuite) -> Option<String> {
    let older = CIPHERS.iter().find(|(_, suites)| suites.contains(&suite));
    let mut current = algorithms::ciphers().into_iter();
    let cipher = current.find(|it| it.suite().suite() == suite);
    Some(cipher.or(older.map(|it| it.0))?.to_string())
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
        rustls::Error::InvalidMessage(
            InvalidMessage::HandshakePayloadTooLarge | InvalidMessage::CertificatePayloadTooLarge,
        ) => Error::new(
            Kind::Certificate,
            format!(
                "{server} sent a certificate chain or other handshake message over the limit of \
                 65535 bytes; give it a shorter chain"
            ),
        ),
        _ => Error::new(
            Kind::Connect,
            format!("TLS with {server} failed: {error}; check the port, and any --cipher or --kx"),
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
            "has no key exchange, signature algorithm or cipher in common with this client; check \
             --kx, --cipher and the kinds of key",
        ),
        _ => (Kind::Connect, "broke the handshake off; check its log"),
    };
    Error::new(kind, format!("{server} {cause} (TLS alert {alert:?})"))
}
