//! Settings and outcomes of QUIC inside PSP.

use super::Version;

/// How a connection uses PSP; see [`TransportConfig::psp`](crate::TransportConfig::psp).
#[derive(Debug, Default, Clone, Copy)]
pub struct Config {
    pub(crate) version: Option<Version>,
    pub(crate) clear_header: bool,
    pub(crate) required: bool,
}

impl Config {
    /// Whether the packets that we receive use version 1, AES-256-GCM, instead of version 0. By
    /// default they do unless the handshake settled on AES-128.
    pub fn aes256(&mut self, enabled: bool) -> &mut Self {
        self.version = Some(match enabled {
            true => Version::Aes256Gcm,
            false => Version::Aes128Gcm,
        });
        self
    }

    /// Whether to leave the inner headers unencrypted, if the peer asks for that too and the
    /// version is VReverso. Off by default.
    ///
    /// Data then decrypts straight into place, but **observers see each packet's connection ID,
    /// packet number, stream ID and offset**, and so the size of every message.
    pub fn clear_header(&mut self, enabled: bool) -> &mut Self {
        self.clear_header = enabled;
        self
    }

    /// Whether to close the connection if PSP turns out to be [`Unavailable`]. By default it stays
    /// on ordinary QUIC.
    pub fn required(&mut self, enabled: bool) -> &mut Self {
        self.required = enabled;
        self
    }
}

/// Whether a connection's packets travel in PSP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Not yet: keys are being exchanged, or the PSP port tried.
    Pending,
    /// They do.
    Active,
    /// They do not. A client tries no more; a server that has stopped waiting still lets it come.
    Unavailable(Unavailable),
}

/// Why a connection does without PSP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// Its settings do not ask for PSP, it runs over TCP, or it is a server's with no PSP port.
    #[error("PSP is not enabled")]
    Disabled,
    /// The peer did not offer it.
    #[error("the peer does not offer PSP")]
    NotOffered,
    /// The handshake settled on a cipher for experiments, under which no key may be sent.
    #[error("the cipher is too weak to carry PSP's keys")]
    InsecureCipher,
    /// Nothing answered at the server's PSP port, though ordinary QUIC got through.
    #[error("PSP packets do not get through to UDP port {0}")]
    Blocked(u16),
}
