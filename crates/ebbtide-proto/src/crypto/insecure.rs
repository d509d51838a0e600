//! Cipher suites that leave out protection, to measure what it costs.
//!
//! Each combination has a code point of its own, so TLS itself sees to it that both ends asked.

use std::sync::LazyLock;

use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
    OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm,
    UnsupportedOperationError,
};
use rustls::{
    CipherSuite, ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion,
    SupportedCipherSuite, Tls13CipherSuite,
};

use super::aead::Cipher;
use crate::wire::header::TAG_LEN;

/// The tag that the authors of the NOOP suite chose.
const NULL_TAG: [u8; TAG_LEN] = [0x2a; TAG_LEN];

/// A cipher suite that gives up some or all protection. **For measurement only.**
///
/// To ask for one, put its [`Cipher::suite`] first among the provider's cipher suites, at both ends.
/// Records over TCP have no header protection, so there only the first word of each name counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InsecureCipher {
    /// The NOOP suite: a cipher that copies, and writes and checks a fixed tag.
    Null,
    /// The same, with headers protected by AES-128.
    NullAesHeaders,
    /// The same, with headers protected by ChaCha20.
    NullChaCha20Headers,
    /// NOENC: no cipher is called. The tag's place holds zeros, which nobody checks, so even
    /// damage and stateless resets go unnoticed.
    NoEncryption,
    /// AES-128-GCM without header protection.
    Aes128BareHeaders,
    /// AES-256-GCM without header protection.
    Aes256BareHeaders,
    /// ChaCha20-Poly1305 without header protection.
    ChaCha20BareHeaders,
}

impl InsecureCipher {
    /// Every one of them.
    pub const ALL: &[Self] = &[
        Self::Null,
        Self::NullAesHeaders,
        Self::NullChaCha20Headers,
        Self::NoEncryption,
        Self::Aes128BareHeaders,
        Self::Aes256BareHeaders,
        Self::ChaCha20BareHeaders,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::NullAesHeaders => "null-aes-hp",
            Self::NullChaCha20Headers => "null-chacha20-hp",
            Self::NoEncryption => "noenc",
            Self::Aes128BareHeaders => "aes128-no-hp",
            Self::Aes256BareHeaders => "aes256-no-hp",
            Self::ChaCha20BareHeaders => "chacha20-no-hp",
        }
    }

    /// NOOP has its authors' code point, and the others private ones.
    fn code(self) -> CipherSuite {
        CipherSuite::Unknown(match self {
            Self::Null => 0x4242,
            other => 0xffe0 + other as u16,
        })
    }

    /// What protects payloads.
    pub(super) fn payload(self) -> Option<Cipher> {
        match self {
            Self::Aes128BareHeaders => Some(Cipher::Aes128),
            Self::Aes256BareHeaders => Some(Cipher::Aes256),
            Self::ChaCha20BareHeaders => Some(Cipher::ChaCha20),
            _ => None,
        }
    }

    /// What protects headers.
    pub(super) fn headers(self) -> Option<Cipher> {
        match self {
            Self::NullAesHeaders => Some(Cipher::Aes128),
            Self::NullChaCha20Headers => Some(Cipher::ChaCha20),
            _ => None,
        }
    }

    /// The cipher whose hash, key length and limits this one has.
    pub(super) fn model(self) -> Cipher {
        self.payload().or(self.headers()).unwrap_or(Cipher::Aes128)
    }

    pub(super) fn plain(self) -> Plain {
        match self {
            Self::NoEncryption => Plain::Unchecked,
            _ => Plain::Tagged,
        }
    }

    pub(super) fn suite(self) -> SupportedCipherSuite {
        static SUITES: LazyLock<Vec<Tls13CipherSuite>> =
            LazyLock::new(|| Vec::from_iter(InsecureCipher::ALL.iter().map(|it| it.build_suite())));
        SupportedCipherSuite::Tls13(&SUITES[self as usize])
    }

    fn build_suite(self) -> Tls13CipherSuite {
        let model = self.model().suite().tls13().expect("a TLS 1.3 suite");
        Tls13CipherSuite {
            common: CipherSuiteCommon {
                suite: self.code(),
                ..model.common
            },
            aead_alg: match (self.payload(), self.plain()) {
                (Some(_), _) => model.aead_alg,
                (None, Plain::Tagged) => &Plain::Tagged,
                (None, Plain::Unchecked) => &Plain::Unchecked,
            },
            // rustls's QUIC keys are never used.
            ..*model
        }
    }
}

/// What stands in for an AEAD.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Plain {
    Tagged,
    Unchecked,
}

impl Plain {
    #[inline]
    pub(super) fn seal(self, tag: &mut [u8; TAG_LEN]) {
        match self {
            Self::Tagged => null_seal(tag),
            // The buffer may hold another connection's bytes.
            Self::Unchecked => *tag = [0; TAG_LEN],
        }
    }

    /// `body` is a payload and its tag.
    #[inline]
    pub(super) fn open(self, body: &[u8]) -> bool {
        body.last_chunk()
            .is_some_and(|tag| self == Self::Unchecked || null_open(tag))
    }
}

// Never inlined: the call is what sets NOOP apart from NOENC.
#[inline(never)]
fn null_seal(tag: &mut [u8; TAG_LEN]) {
    *tag = NULL_TAG;
}

#[inline(never)]
fn null_open(tag: &[u8; TAG_LEN]) -> bool {
    *tag == NULL_TAG
}

/// For the records that rustls handles before we take a TCP connection over.
impl Tls13AeadAlgorithm for Plain {
    fn encrypter(&self, _: AeadKey, _: Iv) -> Box<dyn MessageEncrypter> {
        Box::new(*self)
    }

    fn decrypter(&self, _: AeadKey, _: Iv) -> Box<dyn MessageDecrypter> {
        Box::new(*self)
    }

    fn key_len(&self) -> usize {
        16
    }

    /// The takeover needs the sequence numbers that come with these, and ignores the keys.
    fn extract_keys(
        &self,
        key: AeadKey,
        iv: Iv,
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Ok(ConnectionTrafficSecrets::Aes128Gcm { key, iv })
    }
}

impl MessageEncrypter for Plain {
    fn encrypt(
        &mut self,
        message: OutboundPlainMessage<'_>,
        _: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let mut tag = [0; TAG_LEN];
        self.seal(&mut tag);
        let len = self.encrypted_payload_len(message.payload.len());
        let mut body = PrefixedPayload::with_capacity(len);
        body.extend_from_chunks(&message.payload);
        body.extend_from_slice(&[message.typ.into()]);
        body.extend_from_slice(&tag);
        let (kind, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
        Ok(OutboundOpaqueMessage::new(kind, version, body))
    }

    fn encrypted_payload_len(&self, len: usize) -> usize {
        len + 1 + TAG_LEN
    }
}

impl MessageDecrypter for Plain {
    fn decrypt<'a>(
        &mut self,
        mut message: InboundOpaqueMessage<'a>,
        _: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        if !self.open(&message.payload) {
            return Err(Error::DecryptError);
        }
        let len = message.payload.len() - TAG_LEN;
        message.payload.truncate(len);
        message.into_tls13_unpadded_message()
    }
}
