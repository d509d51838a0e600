//! Decides whom to trust, and explains a refusal.
//!
//! A certificate that is itself in `--cacert` or `--client-ca` is trusted as it stands. Path
//! validation would refuse the ones that `openssl req -x509` makes, which claim to be a CA.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, OtherError, RootCertStore,
    SignatureScheme,
};
use x509_parser::prelude::X509Certificate;

use super::identity::{lapse, parse};
use super::pem::Bundle;
use super::pin::Pin;
use crate::args::ClientArgs;
use crate::error::{Error, Kind, Result};

type TlsResult<T> = Result<T, rustls::Error>;

/// Why a server's certificate was refused, and what to do about it.
#[derive(Debug)]
pub(super) struct Distrust(String);

impl Display for Distrust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Distrust {}

impl From<Distrust> for rustls::Error {
    fn from(distrust: Distrust) -> Self {
        CertificateError::Other(OtherError(Arc::new(distrust))).into()
    }
}

#[derive(Debug)]
pub(super) struct ServerVerifier {
    trust: Trust,
    provider: Arc<CryptoProvider>,
}

#[derive(Debug)]
enum Trust {
    Anyone,
    Pins(Vec<Pin>),
    Roots {
        listed: Vec<CertificateDer<'static>>,
        chains: Arc<dyn ServerCertVerifier>,
    },
}

impl ServerVerifier {
    pub(super) fn new(args: &ClientArgs, provider: Arc<CryptoProvider>) -> Result<Arc<Self>> {
        let trust = if args.insecure {
            Trust::Anyone
        } else if !args.pin.is_empty() {
            Trust::Pins(args.pin.clone())
        } else if let Some(path) = &args.cacert {
            let (listed, roots) = read_roots(path)?;
            let chains = WebPkiServerVerifier::builder_with_provider(roots, provider.clone())
                .build()
                .map_err(|error| unusable_roots(path, error))?;
            Trust::Roots { listed, chains }
        } else {
            let system =
                rustls_platform_verifier::Verifier::new(provider.clone()).map_err(|error| {
                    let message = format!(
                        "cannot load the system's root certificates: {error}; use --pin or --cacert"
                    );
                    Error::new(Kind::Certificate, message)
                })?;
            Trust::Roots {
                listed: Vec::new(),
                chains: Arc::new(system),
            }
        };
        Ok(Arc::new(Self { trust, provider }))
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        let cert = parse(der).ok_or(CertificateError::BadEncoding)?;
        let pin = Pin::of(cert.public_key().raw);
        let checked = match &self.trust {
            Trust::Anyone => Ok(()),
            Trust::Pins(pins) if pins.contains(&pin) => Ok(()),
            Trust::Pins(_) => Err(Distrust(format!(
                "its certificate has the pin {pin}, which does not match --pin; \
                 compare it with what the server printed at start-up"
            )))?,
            Trust::Roots { listed, .. } if listed.contains(der) => check_listed(der, &cert, name),
            Trust::Roots { chains, .. } => chains
                .verify_server_cert(der, intermediates, name, ocsp, now)
                .map(drop),
        };
        checked.map_err(|error| explain(&error, &cert, intermediates.is_empty(), pin))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls12_signature(message, cert, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        check_signature(message, cert, signature, &self.provider)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}

/// A listed certificate must be current, and must be for this host if it names any.
fn check_listed(
    der: &CertificateDer<'_>,
    cert: &X509Certificate<'_>,
    name: &ServerName<'_>,
) -> TlsResult<()> {
    if lapse(cert).is_some() {
        return Err(CertificateError::Expired.into());
    }
    match cert.subject_alternative_name() {
        Ok(None) => Ok(()),
        _ => verify_server_name(&ParsedCertificate::try_from(der)?, name),
    }
}

fn explain(error: &rustls::Error, cert: &X509Certificate<'_>, alone: bool, pin: Pin) -> Distrust {
    use CertificateError::*;
    let by_pin = format!("if the server printed this pin, use --pin {pin}");
    let issuer = cert.issuer();
    let rustls::Error::InvalidCertificate(error) = error else {
        return Distrust(format!(
            "its certificate cannot be checked ({error}); {by_pin}"
        ));
    };
    Distrust(match (error, lapse(cert)) {
        (_, Some(lapse)) => {
            format!("its certificate {lapse}; renew it, or check this machine's clock")
        }
        (NotValidForName | NotValidForNameContext { .. }, _) => {
            format!("{error}; use a name that the certificate has, or {by_pin}")
        }
        _ if issuer == cert.subject() => {
            format!(
                "its certificate is self-signed; name that certificate with --cacert, or {by_pin}"
            )
        }
        (UnknownIssuer, _) if alone => format!(
            "its certificate is from an unknown issuer ({issuer}) and came with no intermediate \
             certificate; give the server its whole chain, or name the issuer with --cacert"
        ),
        (UnknownIssuer, _) => format!(
            "its certificate chain ends at an unknown issuer; name the root with --cacert, or {by_pin}"
        ),
        _ => format!("its certificate chain is not valid ({error}); replace it, or {by_pin}"),
    })
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    listed: Vec<CertificateDer<'static>>,
    chains: Arc<dyn ClientCertVerifier>,
    provider: Arc<CryptoProvider>,
}

impl ClientVerifier {
    pub(super) fn new(path: &Path, provider: Arc<CryptoProvider>) -> Result<Arc<Self>> {
        let (listed, roots) = read_roots(path)?;
        let chains = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .build()
            .map_err(|error| unusable_roots(path, error))?;
        Ok(Arc::new(Self {
            listed,
            chains,
            provider,
        }))
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> TlsResult<ClientCertVerified> {
        if !self.listed.contains(der) {
            return self.chains.verify_client_cert(der, intermediates, now);
        }
        match lapse(&parse(der).ok_or(CertificateError::BadEncoding)?) {
            Some(_) => Err(CertificateError::Expired.into()),
            None => Ok(ClientCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        self.chains.verify_tls12_signature(message, cert, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        check_signature(message, cert, signature, &self.provider)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// Checks against the very key that the pin was taken from. That also admits X.509 version 1,
/// which `openssl x509 -req` writes and rustls does not parse.
fn check_signature(
    message: &[u8],
    der: &CertificateDer<'_>,
    signature: &DigitallySignedStruct,
    provider: &CryptoProvider,
) -> TlsResult<HandshakeSignatureValid> {
    let key = parse(der)
        .ok_or(CertificateError::BadEncoding)?
        .tbs_certificate
        .subject_pki
        .raw;
    let algorithms = &provider.signature_verification_algorithms;
    verify_tls13_signature_with_raw_key(message, &key.into(), signature, algorithms)
}

fn read_roots(path: &Path) -> Result<(Vec<CertificateDer<'static>>, Arc<RootCertStore>)> {
    let listed = Bundle::read(path)?.certificates()?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(listed.iter().cloned());
    Ok((listed, Arc::new(roots)))
}

fn unusable_roots(path: &Path, error: impl Display) -> Error {
    let message = format!(
        "cannot trust {}: {error}; name another certificate",
        path.display()
    );
    Error::new(Kind::Credentials, message)
}
