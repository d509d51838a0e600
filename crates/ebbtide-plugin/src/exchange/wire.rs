//! The exchange's transport parameters and messages, as `docs/plugin-formats.md` lays them out.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zlib_rs::{DeflateConfig, InflateConfig, ReturnCode};

use crate::trust::encoding::{VERSION, from_binary, to_binary};
use crate::trust::{Binding, Cause, Digest, Name, PublicKey};

/// The published plugins that an end can run. Sending it says that the end takes offers.
pub(super) const SUPPORTED_PLUGINS: u64 = 0xebb7_1df0;
/// The published plugins that an end wants on the connection.
pub(super) const PLUGINS_TO_INJECT: u64 = 0xebb7_1df1;
/// Carries a [`Request`].
pub(super) const PLUGIN_VALIDATE: u64 = 0xebb7_1df2;
/// Carries an [`Answer`].
pub(super) const PLUGIN_PROOF: u64 = 0xebb7_1df3;
/// Carries a plugin in the zlib format.
pub(super) const PLUGIN: u64 = 0xebb7_1df4;

/// A binding whose name has yet to be checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) code: Digest,
}

impl From<&Binding> for Listed {
    fn from(binding: &Binding) -> Self {
        Self {
            name: binding.name.to_string(),
            code: binding.code,
        }
    }
}

pub(super) fn write_list(list: &[Listed]) -> Vec<u8> {
    to_binary(&(VERSION, list))
}

/// `None` for another version, which counts as no parameter at all.
pub(super) fn read_list(value: &[u8]) -> Option<Vec<Listed>> {
    let (version, list): (u32, _) = from_binary(value)?;
    (version == VERSION).then_some(list)
}

/// What a receiver asks for, once on a connection.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Request {
    /// Places in the sender's `plugins_to_inject`. With none, the sender knows not to wait.
    pub(super) wanted: Vec<u8>,
    pub(super) max_size: u32,
    pub(super) formula: String,
    pub(super) validators: Vec<(Name, PublicKey)>,
}

/// What a sender has to show for one plugin.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Answer {
    /// Of the plugin, decompressed.
    pub(super) size: u32,
    /// False if the request shows that the plugin would be refused.
    pub(super) code_follows: bool,
    /// Attestations, still encoded: their signatures are checked away from the packets.
    pub(super) proofs: Vec<Vec<u8>>,
}

pub(super) fn read<T: DeserializeOwned>(message: &[u8]) -> Option<T> {
    from_binary(message)
}

pub(super) fn compress(code: &[u8]) -> Vec<u8> {
    let mut room = vec![0; zlib_rs::compress_bound(code.len())];
    let (compressed, _) = zlib_rs::compress_slice(&mut room, code, DeflateConfig::new(9));
    compressed.to_vec()
}

/// Never writes more than one byte beyond `size`.
pub(super) fn decompress(compressed: &[u8], size: usize) -> Result<Vec<u8>, Cause> {
    let mut room = vec![0; size + 1];
    match zlib_rs::decompress_slice(&mut room, compressed, InflateConfig::default()) {
        (code, _) if code.len() > size => Err(Cause::Bomb(size)),
        (code, ReturnCode::Ok) if code.len() == size => Ok(code.to_vec()),
        _ => Err(Cause::Malformed("compressed code")),
    }
}
