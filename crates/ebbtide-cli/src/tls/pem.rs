//! Finds certificates and keys in files as people have them: PEM or DER, in any text encoding,
//! amid comments and unrelated blocks. When one is missing, it says what the file held instead.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use base64::prelude::*;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::error::{Error, Kind, Result};
use crate::files::text;

const ENCRYPTED_KEY: &str = "an encrypted private key";
const PKCS12: &str = "a PKCS#12 bundle";
const PKCS7: &str = "a PKCS#7 bundle";

/// What one file holds.
pub(super) struct Bundle {
    path: PathBuf,
    certificates: Vec<CertificateDer<'static>>,
    keys: Vec<PrivateKeyDer<'static>>,
    others: Vec<String>,
}

impl Bundle {
    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &text::read(path)?)
    }

    pub(super) fn parse(path: &Path, content: &[u8]) -> Result<Self> {
        let mut bundle = Self {
            path: path.into(),
            certificates: vec![],
            keys: vec![],
            others: vec![],
        };
        let text = text::decode(content);
        if !text.contains("-----BEGIN ") {
            // DER, or the inside of a PEM block without its markers.
            bundle.add_der(decode_base64(&text).as_deref().unwrap_or(content));
            return Ok(bundle);
        }
        let live: Vec<&str> = text
            .lines()
            .filter(|line| !is_commented_out(line))
            .collect();
        for block in live.join("\n").split("-----BEGIN ").skip(1) {
            let (label, rest) = block.split_once("-----").unwrap_or((block, ""));
            let label = label.lines().next().unwrap_or_default();
            let body = rest.split_once("-----END ").map(|(body, _)| body);
            bundle.add_block(label, body)?;
        }
        Ok(bundle)
    }

    /// Every certificate, of which there is at least one.
    pub(super) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        if self.certificates.is_empty() {
            return Err(self.lacks("certificate", "name a PEM or DER certificate"));
        }
        Ok(self.certificates.clone())
    }

    /// Every private key, of which there is at least one.
    pub(super) fn keys(&self) -> Result<Vec<PrivateKeyDer<'static>>> {
        if self.holds(ENCRYPTED_KEY) && self.keys.is_empty() {
            let path = self.path.display();
            return Err(self.fault(format_args!(
                "holds an encrypted key; decrypt it with `openssl pkey -in {path} -out key.pem`"
            )));
        }
        if self.keys.is_empty() {
            return Err(self.lacks("private key", "give --key a PKCS#8, SEC1 or PKCS#1 key"));
        }
        Ok(self.keys.iter().map(PrivateKeyDer::clone_key).collect())
    }

    pub(super) fn has_key(&self) -> bool {
        let is_key = |other: &String| other.to_ascii_lowercase().contains("private key");
        !self.keys.is_empty() || self.others.iter().any(is_key)
    }

    fn add_block(&mut self, label: &str, body: Option<&str>) -> Result<()> {
        let der = body.and_then(decode_base64);
        let usable = match label {
            "ENCRYPTED PRIVATE KEY" => self.add_other(ENCRYPTED_KEY),
            _ if body.is_some_and(|body| body.contains("4,ENCRYPTED")) => {
                self.add_other(ENCRYPTED_KEY)
            }
            "PKCS7" => self.add_other(PKCS7),
            "CERTIFICATE" | "X509 CERTIFICATE" | "TRUSTED CERTIFICATE" => {
                der.is_some_and(|der| self.add_certificate(&der).is_some())
            }
            // The content tells the form, since some tools write the wrong label.
            "PRIVATE KEY" | "EC PRIVATE KEY" | "RSA PRIVATE KEY" => {
                der.is_some_and(|der| self.add_key(&der))
            }
            _ => self.add_other(&format!("a block labelled {label}")),
        };
        match usable {
            true => Ok(()),
            false => Err(self.fault(format_args!(
                "has a {label} block that is damaged or cut short; copy the file again"
            ))),
        }
    }

    fn add_der(&mut self, der: &[u8]) {
        let mut rest = der;
        while let Some(after) = self.add_certificate(rest) {
            rest = after;
        }
        if rest.len() == der.len() {
            // A PKCS#12 bundle begins just as a key does.
            match recognise(der) {
                Some(container) => self.add_other(container),
                None => self.add_key(der),
            };
        }
    }

    /// Returns what follows the certificate: another, or OpenSSL's trust settings.
    fn add_certificate<'a>(&mut self, der: &'a [u8]) -> Option<&'a [u8]> {
        let (rest, _) = x509_parser::parse_x509_certificate(der).ok()?;
        self.certificates
            .push(der[..der.len() - rest.len()].to_vec().into());
        Some(rest)
    }

    fn add_key(&mut self, der: &[u8]) -> bool {
        let Ok(key) = PrivateKeyDer::try_from(der) else {
            return false;
        };
        self.keys.push(key.clone_key());
        true
    }

    fn add_other(&mut self, description: &str) -> bool {
        if !self.holds(description) {
            self.others.push(description.to_owned());
        }
        true
    }

    fn holds(&self, description: &str) -> bool {
        self.others.iter().any(|other| other == description)
    }

    fn lacks(&self, wanted: &str, remedy: &str) -> Error {
        let mut found = self.others.clone();
        found.extend(
            self.certificates
                .first()
                .map(|_| "a certificate".to_owned()),
        );
        found.extend(self.keys.first().map(|_| "a private key".to_owned()));
        let found = match found.is_empty() {
            true => "nor anything else in PEM or DER".to_owned(),
            false => format!("only {}", found.join(" and ")),
        };
        let remedy = match () {
            () if self.holds(PKCS12) => "convert it with `openssl pkcs12 -nodes -in FILE`",
            () if self.holds(PKCS7) => "convert it with `openssl pkcs7 -print_certs -in FILE`",
            () => remedy,
        };
        self.fault(format_args!("holds no {wanted}, {found}; {remedy}"))
    }

    fn fault(&self, what: impl Display) -> Error {
        Error::new(Kind::Credentials, format!("{} {what}", self.path.display()))
    }
}

pub(super) fn encode(label: &str, der: &[u8]) -> String {
    let lines = der
        .chunks(48)
        .map(|line| BASE64_STANDARD.encode(line) + "\n");
    let body: String = lines.collect();
    format!("-----BEGIN {label}-----\n{body}-----END {label}-----\n")
}

/// A root that someone has commented out must not be trusted.
fn is_commented_out(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

fn decode_base64(text: &str) -> Option<Vec<u8>> {
    // A key pasted through JSON or an environment variable has `\n` for its line breaks.
    let text = text.replace("\\n", "").replace("\\r", "");
    BASE64_STANDARD
        .decode(text.split_whitespace().collect::<String>())
        .ok()
}

/// Tells the DER containers that cannot be used by the first PKCS identifier in them.
fn recognise(der: &[u8]) -> Option<&'static str> {
    const PKCS: [u8; 7] = [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01]; // 1.2.840.113549.1
    match der
        .windows(9)
        .take(24)
        .find_map(|window| window.strip_prefix(&PKCS))?
    {
        [5 | 12, _] => Some(ENCRYPTED_KEY),
        [7, 1] => Some(PKCS12),
        [7, 2] => Some(PKCS7),
        _ => None,
    }
}
