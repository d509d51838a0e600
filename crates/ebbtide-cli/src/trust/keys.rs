//! Signing keys. A service also uses its key in TLS, so that the key alone identifies it.

use std::io;
use std::path::Path;

use ebbtide_plugin::internal::SigningKey;
use ebbtide_plugin::trust::PublicKey;
use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use serde_json::json;

use crate::console;
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace};
use crate::tls::{self, Pin};

/// What comes before the key in its SubjectPublicKeyInfo (RFC 8410, section 4).
const KEY_INFO_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// The `plugin keygen` command.
pub(super) fn run(path: &Path) -> Result<()> {
    let created = create_if_missing(path)?;
    let key = load(path)?.public();
    if !created {
        console::note(format_args!("{} exists, and is kept", path.display()));
    }
    let file = path.to_string_lossy();
    let object = json!({ "ok": true, "key": key.to_string(), "file": file, "created": created });
    console::result(&key.to_string(), &object)
}

/// Whether it was missing.
pub(super) fn create_if_missing(path: &Path) -> Result<bool> {
    if path.exists() {
        return Ok(false);
    }
    let key = KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(failed)?;
    match files::write_whole(path, key.serialize_pem().as_bytes(), 0o600, Replace::Never) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(Error::file("write", path, &error)),
    }
}

pub(super) fn load(path: &Path) -> Result<SigningKey> {
    read(path).map(|(key, _)| key)
}

/// A self-signed certificate in PEM for the key at `path`.
pub(super) fn certificate(path: &Path) -> Result<String> {
    let key = KeyPair::try_from(&read(path)?.1).map_err(failed)?;
    let certificate = CertificateParams::default().self_signed(&key);
    Ok(certificate.map_err(failed)?.pem())
}

pub(super) fn pin(key: PublicKey) -> Pin {
    Pin::of(&[KEY_INFO_PREFIX, key.as_bytes()].concat())
}

fn read(path: &Path) -> Result<(SigningKey, PrivateKeyDer<'static>)> {
    let usable =
        |der: PrivateKeyDer<'static>| Some((SigningKey::from_pkcs8(der.secret_der()).ok()?, der));
    let keys = tls::private_keys(path)?;
    keys.into_iter().find_map(usable).ok_or_else(|| {
        let path = path.display();
        let message = format!("{path} holds no Ed25519 key; make one with `ebbtide plugin keygen`");
        Error::new(Kind::Credentials, message)
    })
}

fn failed(error: rcgen::Error) -> Error {
    let message = format!("cannot make or use an Ed25519 key: {error}; run this again");
    Error::new(Kind::Credentials, message)
}
