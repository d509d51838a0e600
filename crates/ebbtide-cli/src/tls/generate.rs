//! Self-signed certificates, and the `cert` command.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData, RsaKeySize};
use rustls::pki_types::ServerName;
use serde_json::json;

use super::pin::Pin;
use crate::args::{CertArgs, KeyAlgorithm, name_of};
use crate::console;
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace};

const DEFAULT_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const VALID_DAYS: u32 = 3650;

/// A certificate and its key, in PEM.
pub(super) struct Generated {
    pub(super) cert: String,
    pub(super) key: String,
    pub(super) pin: Pin,
}

pub(crate) fn run(args: &CertArgs) -> Result<()> {
    let names = args
        .name
        .iter()
        .map(|name| checked_name(name))
        .collect::<Result<Vec<_>>>()?;
    let replace = Replace::if_forced(args.force);
    // Both are checked first, so that a refusal never leaves a key without its certificate.
    for path in [&args.key, &args.cert] {
        files::check_vacant(path, replace)?;
    }
    let Generated { cert, key, pin } = self_signed(args.algorithm, &names)?;
    let write = |path: &Path, content: &str, mode| {
        files::write_whole(path, content.as_bytes(), mode, replace)
            .map_err(|error| Error::file("write", path, &error))
    };
    if files::resolve(&args.cert).ok() == files::resolve(&args.key).ok() {
        write(&args.key, &(cert + &key), 0o600)?;
        console::note(format_args!("wrote {}", args.key.display()));
    } else {
        write(&args.key, &key, 0o600)?;
        write(&args.cert, &cert, 0o644)?;
        console::note(format_args!(
            "wrote {} and {}",
            args.cert.display(),
            args.key.display()
        ));
    }
    let object = json!({
        "ok": true,
        "pin": pin.to_string(),
        "algorithm": name_of(args.algorithm),
        "cert": args.cert.to_string_lossy(),
        "key": args.key.to_string_lossy(),
    });
    console::result(&format!("pin {pin}"), &object)
}

/// With no `names`, certifies the loopback ones.
pub(super) fn self_signed(algorithm: KeyAlgorithm, names: &[&str]) -> Result<Generated> {
    let failed = |error: rcgen::Error| {
        let message = format!("cannot make the certificate: {error}; try another --algorithm");
        Error::new(Kind::Credentials, message)
    };
    let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
    let key = match algorithm {
        KeyAlgorithm::EcdsaP256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        KeyAlgorithm::EcdsaP384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
        KeyAlgorithm::EcdsaP521 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
        KeyAlgorithm::Ed25519 => KeyPair::generate_for(&rcgen::PKCS_ED25519),
        KeyAlgorithm::Rsa2048 => rsa(RsaKeySize::_2048),
        KeyAlgorithm::Rsa3072 => rsa(RsaKeySize::_3072),
        KeyAlgorithm::Rsa4096 => rsa(RsaKeySize::_4096),
    }
    .map_err(failed)?;

    let names = if names.is_empty() {
        &DEFAULT_NAMES
    } else {
        names
    };
    let owned: Vec<String> = names.iter().map(|name| (*name).to_owned()).collect();
    let mut params = CertificateParams::new(owned).map_err(failed)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, names[0]);
    let now = rcgen::date_time_ymd(1970, 1, 1)
        + SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
    // A peer's clock may be behind.
    params.not_before = now - DAY;
    params.not_after = now + DAY * VALID_DAYS;
    Ok(Generated {
        cert: params.self_signed(&key).map_err(failed)?.pem(),
        key: key.serialize_pem(),
        pin: Pin::of(&key.subject_public_key_info()),
    })
}

fn checked_name(name: &str) -> Result<&str> {
    let bare = name.trim_start_matches('[').trim_end_matches(']');
    match ServerName::try_from(bare.strip_prefix("*.").unwrap_or(bare)) {
        Ok(_) => Ok(bare),
        Err(_) => Err(Error::usage(format!(
            "'{name}' is no host name or IP address; give each --name alone, without a port"
        ))),
    }
}
