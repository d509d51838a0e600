//! SHA-256 and Ed25519. Everything hashed or signed starts with a label that says what it is.

use std::fmt::{self, Debug, Display};
use std::ops::Deref;
use std::str::FromStr;

use aws_lc_rs::digest::{Context, SHA256};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::encoding::{Document, VERSION, hex32, to_binary};

/// A SHA-256 hash.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex32")] pub(crate) [u8; 32]);

impl Digest {
    /// As `sha256sum` computes it.
    pub fn of(bytes: &[u8]) -> Self {
        Self::of_parts([bytes])
    }

    pub(crate) fn of_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut context = Context::new(&SHA256);
        parts.into_iter().for_each(|part| context.update(part));
        let mut bytes = [0; 32];
        bytes.copy_from_slice(context.finish().as_ref());
        Self(bytes)
    }

    pub(crate) fn of_value(label: &str, value: &impl Serialize) -> Self {
        Self::of(&labelled(label, value))
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:.16}")
    }
}

impl FromStr for Digest {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

fn labelled(label: &str, value: &impl Serialize) -> Vec<u8> {
    to_binary(&("ebbtide plugin trust", VERSION, label, value))
}

/// The identity of a developer, a validator or a repository.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PublicKey(#[serde(with = "hex32")] [u8; 32]);

impl PublicKey {
    /// The key as RFC 8032 encodes it.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ed25519:{}", hex::encode(self.0))
    }
}

impl Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.strip_prefix("ed25519:").unwrap_or(&text);
        let bytes = hex::FromHex::from_hex(digits);
        bytes.map(Self).map_err(|_| KeyError::Public)
    }
}

/// Why a key cannot be read or made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The text is no public key.
    #[error("expected ed25519: and 64 hex digits")]
    Public,
    /// The bytes are no private key of the right kind.
    #[error("it is not an Ed25519 key in PKCS #8")]
    Private,
    /// The system gave no random bytes.
    #[error("the system's random number generator failed")]
    Random,
}

/// The private half of a [`PublicKey`].
#[derive(Debug)]
pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// A new random key.
    pub fn generate() -> Result<Self, KeyError> {
        let pair = Ed25519KeyPair::generate();
        pair.map(Self).map_err(|_| KeyError::Random)
    }

    /// Reads PKCS #8 DER of either version.
    pub fn from_pkcs8(der: &[u8]) -> Result<Self, KeyError> {
        let pair = Ed25519KeyPair::from_pkcs8(der);
        pair.map(Self).map_err(|_| KeyError::Private)
    }

    /// The public half.
    pub fn public(&self) -> PublicKey {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.0.public_key().as_ref());
        PublicKey(bytes)
    }

    /// Signs `body`, together with its kind and this key's public half.
    pub fn sign<T: Statement>(&self, body: T) -> Signed<T> {
        let signer = self.public();
        let bytes = self.0.sign(&labelled(T::LABEL, &(signer, &body)));
        let (halves, _) = bytes.as_ref().as_chunks();
        Signed(Unchecked {
            signer,
            body,
            signature: Signature(halves[0], halves[1]),
        })
    }
}

/// Something that a party can sign.
pub trait Statement: Serialize + serde::de::DeserializeOwned {
    /// Signed along with the value, so that no signature serves for another kind of statement.
    const LABEL: &'static str;
}

/// A statement whose signature is right: decoding a forged one fails. Whether its signer deserves
/// trust is for the reader to check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Signed<T>(Unchecked<T>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Unchecked<T> {
    signer: PublicKey,
    body: T,
    signature: Signature,
}

/// R and S (RFC 8032, section 5.1.6).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Signature(
    #[serde(with = "hex32")] [u8; 32],
    #[serde(with = "hex32")] [u8; 32],
);

impl<T: Statement> Signed<T> {
    /// Who made the statement.
    pub fn signer(&self) -> PublicKey {
        self.0.signer
    }

    /// Identifies what was said and by whom. It leaves out the signature, of which a signer can
    /// make many.
    pub fn digest(&self) -> Digest {
        Digest::of_value(T::LABEL, &(self.0.signer, &self.0.body))
    }
}

impl<T> Deref for Signed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.body
    }
}

impl<'de, T: Statement> Deserialize<'de> for Signed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read = Unchecked::<T>::deserialize(deserializer)?;
        let message = labelled(T::LABEL, &(read.signer, &read.body));
        let signature = [read.signature.0, read.signature.1];
        UnparsedPublicKey::new(&ED25519, read.signer.0)
            .verify(&message, signature.as_flattened())
            .map_err(|_| D::Error::custom(format_args!("a {} is wrongly signed", T::LABEL)))?;
        Ok(Self(read))
    }
}

impl<T: Statement> Document for Signed<T> {
    const FORMAT: &'static str = T::LABEL;
}
