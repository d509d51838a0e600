//! A certificate chain with its private key: loaded from the user's files, or kept for them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::hmac;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SigningKey};
use x509_parser::prelude::{ASN1Time, X509Certificate};

use super::algorithms::KeyKind;
use super::generate::{self, Generated};
use super::pem::Bundle;
use super::pin::Pin;
use crate::console;
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace};

/// The first line of the stored identity, which PEM readers skip.
const STORED_FORMAT: &str = "# Ebbtide identity, format ";
const STORED_VERSION: &str = "1";

#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) key: Arc<CertifiedKey>,
    pub(crate) pin: Pin,
    /// Keyed with the private key, to derive secrets that outlive the process.
    deriver: hmac::Key,
}

impl Identity {
    /// Reads the user's files, and warns of what would make peers refuse them.
    pub(crate) fn load(cert_path: &Path, key_path: Option<&Path>) -> Result<Self> {
        let certificates = Bundle::read(cert_path)?;
        let identity = match key_path.filter(|path| *path != cert_path) {
            Some(path) => Self::pair(&certificates, &Bundle::read(path)?, cert_path, path)?,
            None => Self::pair(&certificates, &certificates, cert_path, cert_path)?,
        };
        for warning in identity.warnings() {
            console::warn(format_args!("{}: {warning}", cert_path.display()));
        }
        Ok(identity)
    }

    /// A self-signed identity that lasts as long as the process.
    pub(crate) fn temporary() -> Result<Self> {
        Self::temporary_with(KeyKind::default())
    }

    pub(crate) fn temporary_with(kind: KeyKind) -> Result<Self> {
        let Generated { cert, key, .. } = generate::self_signed(kind, &[])?;
        Self::parse(Path::new("the new identity"), (cert + &key).as_bytes())
    }

    pub(crate) fn stored_path() -> Option<PathBuf> {
        // `dirs` heeds this variable on Linux only.
        let chosen = crate::transport::path_from_env("XDG_DATA_HOME").filter(|p| p.is_absolute());
        Some(chosen.or_else(dirs::data_dir)?.join("ebbtide/identity.pem"))
    }

    /// The user's self-signed identity, made on first use so that its pin stays the same.
    pub(crate) fn stored() -> Result<Self> {
        let path = Self::stored_path().ok_or_else(|| "this user has no home folder".to_owned());
        let path = match path.and_then(|path| store_if_missing(&path).map(|()| path)) {
            Ok(path) => path,
            Err(cause) => {
                console::warn(format_args!(
                    "the pin will change at each start, since {cause}; use --cert and --key to keep it"
                ));
                return Self::temporary();
            }
        };
        let content = fs::read(&path).map_err(|error| Error::file("read", &path, &error))?;
        let text = files::text::decode(&content);
        let fault = match text
            .lines()
            .next()
            .and_then(|line| line.strip_prefix(STORED_FORMAT))
        {
            Some(STORED_VERSION) => match Self::parse(&path, &content) {
                Ok(identity) => return Ok(identity),
                Err(_) => "is damaged; restore it",
            },
            Some(_) => "was written by a newer ebbtide; upgrade",
            None => "is damaged; restore it",
        };
        let message = format!("{} {fault}, or delete it to get a new pin", path.display());
        Err(Error::new(Kind::Credentials, message))
    }

    /// A secret that depends only on the private key and `purpose`.
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        let mut secret = [0; 32];
        secret.copy_from_slice(hmac::sign(&self.deriver, purpose.as_bytes()).as_ref());
        secret
    }

    fn parse(path: &Path, content: &[u8]) -> Result<Self> {
        let bundle = Bundle::parse(path, content)?;
        Self::pair(&bundle, &bundle, path, path)
    }

    /// Finds the certificate that a key belongs to, wherever it is in the file, and puts it first.
    fn pair(
        certificates: &Bundle,
        keys: &Bundle,
        cert_path: &Path,
        key_path: &Path,
    ) -> Result<Self> {
        let mut chain = certificates.certificates()?;
        let keys = keys.keys()?;
        let deriver = hmac::Key::new(hmac::HMAC_SHA256, keys[0].secret_der());
        let loader = ebbtide_pq::provider().key_provider;
        let keys = keys
            .into_iter()
            .flat_map(|key| loader.load_private_key(key));
        let keys: Vec<_> = keys.collect();
        let (cert_path, key_path) = (cert_path.display(), key_path.display());
        if keys.is_empty() {
            let message = format!(
                "the key in {key_path} is damaged or of an unsupported kind; use ECDSA (P-256, \
                 P-384 or P-521), Ed25519, ML-DSA, or RSA of at least 2048 bits; FN-DSA and \
                 SLH-DSA need a build with --features fn-dsa or slh-dsa"
            );
            return Err(Error::new(Kind::Credentials, message));
        }
        let Some((index, key, pin)) = find_leaf(&chain, &keys) else {
            let message = format!(
                "the key in {key_path} does not match the certificate in {cert_path}; \
                 give the key that the certificate was issued for"
            );
            return Err(Error::new(Kind::Credentials, message));
        };
        chain[..=index].rotate_right(1);
        ebbtide::tls::check_chain_size(&chain).map_err(|error| {
            let message = format!("cannot use {cert_path}: {error}; leave out the root");
            Error::new(Kind::Credentials, message)
        })?;
        Ok(Self {
            key: Arc::new(CertifiedKey::new(chain, key)),
            pin,
            deriver,
        })
    }

    fn warnings(&self) -> Vec<String> {
        let chain: Vec<_> = self.key.cert.iter().filter_map(|der| parse(der)).collect();
        let mut warnings: Vec<String> = chain
            .iter()
            .filter_map(|cert| Some((cert.subject(), lapse(cert)?)))
            .map(|(subject, lapse)| format!("the certificate of {subject} {lapse}; renew it"))
            .collect();
        if let Some(leaf) = chain.first()
            && !chain.iter().any(|cert| cert.subject() == leaf.issuer())
        {
            warnings.push(format!(
                "the issuer's certificate ({}) is missing; unless peers trust it as a root, \
                 append the intermediate certificates",
                leaf.issuer()
            ));
        }
        warnings
    }
}

pub(crate) fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    x509_parser::parse_x509_certificate(der)
        .ok()
        .map(|(_, cert)| cert)
}

/// Says how a certificate is outside its period of validity, if it is.
pub(super) fn lapse(cert: &X509Certificate<'_>) -> Option<String> {
    let (validity, now) = (cert.validity(), ASN1Time::now());
    if now > validity.not_after {
        return Some(format!("expired on {}", validity.not_after));
    }
    (now < validity.not_before).then(|| format!("is not valid until {}", validity.not_before))
}

fn find_leaf(
    chain: &[CertificateDer<'_>],
    keys: &[Arc<dyn SigningKey>],
) -> Option<(usize, Arc<dyn SigningKey>, Pin)> {
    chain.iter().enumerate().find_map(|(index, der)| {
        let info = parse(der)?.tbs_certificate.subject_pki.raw;
        let key = keys
            .iter()
            .find(|key| key.public_key().is_some_and(|own| *own == *info))?;
        Some((index, key.clone(), Pin::of(info)))
    })
}

fn store_if_missing(path: &Path) -> Result<(), String> {
    if path.exists() {
        return Ok(());
    }
    let Generated { cert, key, .. } =
        generate::self_signed(KeyKind::default(), &[]).map_err(|error| error.message)?;
    let content = format!("{STORED_FORMAT}{STORED_VERSION}\n{cert}{key}");
    let stored = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path.parent().unwrap_or(path))
        .and_then(|()| files::write_whole(path, content.as_bytes(), 0o600, Replace::Never));
    match stored {
        // Another server that started at the same moment may have won; both then use its file.
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists || !path.exists() => {
            Err(format!("{} cannot be written: {error}", path.display()))
        }
        _ => Ok(()),
    }
}
