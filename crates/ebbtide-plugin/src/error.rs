//! Why a plugin cannot be used.

use thiserror::Error;

use crate::MAX_PLUGIN_BYTES;

/// Why a plugin was not loaded. Text that came from the plugin is escaped.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The file is over [`MAX_PLUGIN_BYTES`].
    #[error("the plugin is larger than {MAX_PLUGIN_BYTES} bytes")]
    TooLarge,
    /// It is not WebAssembly, or not of the form that a plugin has.
    #[error("the plugin's module is invalid: {}", printable(.0))]
    Module(String),
    /// Its manifest is missing or wrong.
    #[error("the plugin's manifest is invalid: {}", printable(.0))]
    Manifest(String),
    /// It was built for another version of the interface.
    #[error("the plugin needs version {0} of the plugin interface, and this host has version 1")]
    Abi(u32),
    /// Local policy does not allow something that it asks for.
    #[error("local policy does not allow the plugin {0}")]
    Refused(String),
    /// This machine cannot run WebAssembly, or ran out of something.
    #[error("the WebAssembly runtime failed: {}", printable(.0))]
    Runtime(String),
}

/// A setting that a plugin does not have, or a value that it does not take.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[error("{}", printable(.0))]
pub struct SettingError(pub(crate) String);

fn printable(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}
