//! Pins: a server's identity in one line.

use std::fmt::{self, Display};
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};

/// The SHA-256 of a certificate's public key info, which outlives a renewal with the same key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pin([u8; 32]);

impl Pin {
    pub(crate) fn of(public_key_info: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, public_key_info).as_ref());
        Self(bytes)
    }
}

impl Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}

impl FromStr for Pin {
    type Err = &'static str;

    /// Also takes capitals, colons between bytes, and no prefix, as OpenSSL prints digests.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let digits = text
            .strip_prefix("sha256:")
            .unwrap_or(&text)
            .replace(':', "");
        let mut bytes = [0; 32];
        hex::decode_to_slice(digits, &mut bytes)
            .map_err(|_| "expected sha256: and 64 hex digits, as the server prints at start-up")?;
        Ok(Self(bytes))
    }
}
