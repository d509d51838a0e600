//! Self-signed certificates, and the `cert` command.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use rustls::pki_types::ServerName;
use serde_json::json;

use super::algorithms::KeyKind;
use super::pem;
use super::pin::Pin;
use crate::args::CertArgs;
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
    let Generated { cert, key, pin } = self_signed(args.algorithm.value, &names)?;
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
        "algorithm": args.algorithm.name,
        "cert": args.cert.to_string_lossy(),
        "key": args.key.to_string_lossy(),
    });
    console::result(&format!("pin {pin}"), &object)
}

/// With no `names`, certifies the loopback ones.
pub(super) fn self_signed(kind: KeyKind, names: &[&str]) -> Result<Generated> {
    let key = match kind {
        KeyKind::Standard(algorithm) => KeyPair::generate_for(algorithm),
        KeyKind::Rsa(size) => KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size),
        // rcgen knows no such keys, so its certificate is only a template.
        KeyKind::Experimental(_) => KeyPair::generate(),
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
    let cert = params.self_signed(&key).map_err(failed)?;
    let KeyKind::Experimental(algorithm) = kind else {
        return Ok(Generated {
            cert: cert.pem(),
            key: key.serialize_pem(),
            pin: Pin::of(&key.subject_public_key_info()),
        });
    };
    let key = ebbtide_pq::Key::generate(algorithm).map_err(failed)?;
    let public = key.subject_public_key_info();
    let cert = key.certify(cert.der(), public).map_err(failed)?;
    Ok(Generated {
        cert: pem::encode("CERTIFICATE", &cert),
        key: pem::encode("PRIVATE KEY", key.to_pkcs8().secret_pkcs8_der()),
        pin: Pin::of(public),
    })
}

fn failed(error: impl std::fmt::Display) -> Error {
    let message = format!("cannot make the certificate: {error}; try another --algorithm");
    Error::new(Kind::Credentials, message)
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
