//! Two encodings of the same values: JSON for files and HTTP, and postcard for what is hashed,
//! signed or sent in frames.

use base64::prelude::*;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The version of every format of the trust system.
pub(crate) const VERSION: u32 = 1;

/// A value that is stored or served on its own, as JSON that states its format and version.
pub trait Document: Serialize + DeserializeOwned {
    /// Tells this document from the other kinds.
    const FORMAT: &'static str;

    /// One line, without a line ending.
    fn to_json(&self) -> Vec<u8> {
        let envelope = Envelope {
            format: Self::FORMAT.into(),
            version: VERSION,
            content: self,
        };
        serde_json::to_vec(&envelope).expect("documents have only strings as keys")
    }

    /// Also checks every signature inside.
    fn from_json(json: &[u8]) -> Result<Self, FormatError> {
        fn read<T: DeserializeOwned>(json: &[u8]) -> Result<Envelope<T>, FormatError> {
            serde_json::from_slice(json).map_err(|error| FormatError::Malformed(error.to_string()))
        }
        let head = read::<serde::de::IgnoredAny>(json)?;
        if head.format != Self::FORMAT {
            return Err(FormatError::Kind(Self::FORMAT));
        }
        if head.version != VERSION {
            return Err(FormatError::Version(head.version));
        }
        Ok(read(json)?.content)
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: String,
    version: u32,
    content: T,
}

/// Why bytes are not the [`Document`] that was expected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// It is another kind of document.
    #[error("it is not of the format {0}")]
    Kind(&'static str),
    /// It has a version that this build does not know.
    #[error("it has format version {0}, and this build reads version {VERSION}")]
    Version(u32),
    /// It is broken, or a signature in it is wrong.
    #[error("{0:.200}")]
    Malformed(String),
}

pub(crate) fn to_binary(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("every sequence has a known length")
}

pub(crate) fn from_binary<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    rest.is_empty().then_some(value)
}

/// Bytes of any length, which JSON holds as base64.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blob(pub Vec<u8>);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        bytes.map(Self).map_err(D::Error::custom)
    }
}

/// 32 bytes, which JSON holds as hex.
pub(crate) mod hex32 {
    use super::*;

    pub(crate) fn serialize<S: Serializer>(bytes: &[u8; 32], to: S) -> Result<S::Ok, S::Error> {
        match to.is_human_readable() {
            true => to.serialize_str(&hex::encode(bytes)),
            false => bytes.serialize(to),
        }
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<[u8; 32], D::Error> {
        match from.is_human_readable() {
            true => hex::FromHex::from_hex(String::deserialize(from)?).map_err(D::Error::custom),
            false => Deserialize::deserialize(from),
        }
    }
}
