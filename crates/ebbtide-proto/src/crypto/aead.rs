//! Packet protection, behind one seam for both cipher libraries.

use std::fmt;

use aws_lc_rs::aead as aws;
use rustls::SupportedCipherSuite;
use rustls::crypto::aws_lc_rs::cipher_suite;

#[cfg(feature = "insecure-null-cipher")]
use super::insecure::{InsecureCipher, Plain};
use crate::PathId;
use crate::wire::header::TAG_LEN;

const SHORT: &str = "a packet is within the cipher's length limit";
/// Room for a partial block and a STREAM frame's fields.
const LAST_PART: usize = 32;

/// The AEAD of a TLS 1.3 cipher suite.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cipher {
    /// AES-128-GCM.
    Aes128,
    /// AES-256-GCM.
    Aes256,
    /// ChaCha20-Poly1305.
    ChaCha20,
    /// One that gives up protection, for measurement.
    #[cfg(feature = "insecure-null-cipher")]
    Insecure(InsecureCipher),
}

impl Cipher {
    /// The ciphers of TLS 1.3. No feature adds to them.
    pub const ALL: &[Self] = &[Self::Aes128, Self::Aes256, Self::ChaCha20];

    /// What to list in a provider's `cipher_suites`.
    pub fn suite(self) -> SupportedCipherSuite {
        match self {
            Self::Aes128 => cipher_suite::TLS13_AES_128_GCM_SHA256,
            Self::Aes256 => cipher_suite::TLS13_AES_256_GCM_SHA384,
            Self::ChaCha20 => cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
            #[cfg(feature = "insecure-null-cipher")]
            Self::Insecure(cipher) => cipher.suite(),
        }
    }

    /// The standard cipher with the same hash and key length.
    pub(super) fn model(self) -> Self {
        #[cfg(feature = "insecure-null-cipher")]
        if let Self::Insecure(cipher) = self {
            return cipher.model();
        }
        self
    }

    pub(crate) fn key_len(self) -> usize {
        if self.model() == Self::Aes128 { 16 } else { 32 }
    }

    /// The packets that one key may protect (RFC 9001 §6.6).
    pub(crate) fn confidentiality_limit(self) -> u64 {
        if self == Self::ChaCha20 {
            1 << 62
        } else {
            1 << 23
        }
    }

    /// The forgeries that one connection may try to open (RFC 9001 §6.6).
    pub(crate) fn integrity_limit(self) -> u64 {
        if self == Self::ChaCha20 {
            1 << 36
        } else {
            1 << 52
        }
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Aes128 => "aes128",
            Self::Aes256 => "aes256",
            Self::ChaCha20 => "chacha20",
            #[cfg(feature = "insecure-null-cipher")]
            Self::Insecure(cipher) => cipher.name(),
        })
    }
}

/// The library that encrypts and decrypts packets.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CryptoBackend {
    /// ring for AES on processors that have VAES but no AVX-512, where it is much faster;
    /// otherwise aws-lc-rs.
    #[default]
    Auto,
    /// aws-lc-rs, which decrypts straight into stream buffers.
    AwsLc,
    /// ring, which decrypts within the buffer that the socket was read into. A stream keeps that
    /// buffer if it holds a long enough run of its data, and copies the data otherwise.
    Ring,
}

impl CryptoBackend {
    fn uses_ring(self, cipher: Cipher) -> bool {
        match self {
            Self::Auto => cipher != Cipher::ChaCha20 && has_vaes_without_avx512(),
            Self::AwsLc => false,
            Self::Ring => true,
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn has_vaes_without_avx512() -> bool {
    is_x86_feature_detected!("vaes")
        && is_x86_feature_detected!("vpclmulqdq")
        && !is_x86_feature_detected!("avx512f")
}

#[cfg(not(target_arch = "x86_64"))]
fn has_vaes_without_avx512() -> bool {
    false
}

impl fmt::Display for CryptoBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::AwsLc => "aws-lc",
            Self::Ring => "ring",
        })
    }
}

/// What makes a packet's nonce unique: its path and its number (RFC 10069 §2.4).
#[derive(Debug, Clone, Copy)]
pub(crate) struct Serial(pub(crate) PathId, pub(crate) u64);

impl From<u64> for Serial {
    /// On the initial path, the nonce is that of RFC 9001 §5.3.
    #[inline]
    fn from(number: u64) -> Self {
        Self(PathId::INITIAL, number)
    }
}

/// Protects the packets of one direction.
pub(crate) struct PacketKey {
    aead: Aead,
    iv: [u8; 12],
}

enum Aead {
    AwsLc(aws::LessSafeKey),
    Ring(Box<ring::aead::LessSafeKey>),
    #[cfg(feature = "insecure-null-cipher")]
    Plain(Plain),
}

impl PacketKey {
    pub(crate) fn new(cipher: Cipher, backend: CryptoBackend, key: &[u8], iv: [u8; 12]) -> Self {
        const LENGTH: &str = "the key has the cipher's length";
        let (aws_algorithm, ring_algorithm) = match cipher {
            Cipher::Aes128 => (&aws::AES_128_GCM, &ring::aead::AES_128_GCM),
            Cipher::Aes256 => (&aws::AES_256_GCM, &ring::aead::AES_256_GCM),
            Cipher::ChaCha20 => (&aws::CHACHA20_POLY1305, &ring::aead::CHACHA20_POLY1305),
            #[cfg(feature = "insecure-null-cipher")]
            Cipher::Insecure(cipher) => {
                let aead = Aead::Plain(cipher.plain());
                let real = |cipher| Self::new(cipher, backend, key, iv);
                return cipher.payload().map_or(Self { aead, iv }, real);
            }
        };
        let aead = if backend.uses_ring(cipher) {
            let key = ring::aead::UnboundKey::new(ring_algorithm, key).expect(LENGTH);
            Aead::Ring(Box::new(ring::aead::LessSafeKey::new(key)))
        } else {
            let key = aws::UnboundKey::new(aws_algorithm, key).expect(LENGTH);
            Aead::AwsLc(aws::LessSafeKey::new(key))
        };
        Self { aead, iv }
    }

    #[inline]
    fn nonce(&self, number: impl Into<Serial>) -> [u8; 12] {
        let Serial(path, number) = number.into();
        let mut nonce = self.iv;
        let high = nonce.first_chunk_mut().expect("four of twelve bytes");
        *high = (u32::from_be_bytes(*high) ^ path.0).to_be_bytes();
        let low = nonce.last_chunk_mut().expect("eight of twelve bytes");
        *low = (u64::from_be_bytes(*low) ^ number).to_be_bytes();
        nonce
    }

    /// Encrypts `packet` after its header, and fills its last bytes with the tag.
    #[inline]
    pub(crate) fn seal(&self, number: impl Into<Serial>, packet: &mut [u8], header_len: usize) {
        let (header, body) = packet.split_at_mut(header_len);
        let (payload, tag) = body
            .split_last_chunk_mut::<TAG_LEN>()
            .expect("room for the tag");
        let nonce = self.nonce(number);
        match &self.aead {
            Aead::AwsLc(key) => {
                let nonce = aws::Nonce::assume_unique_for_key(nonce);
                let sealed =
                    key.seal_in_place_scatter(nonce, aws::Aad::from(header), payload, &[], tag);
                sealed.expect(SHORT);
            }
            Aead::Ring(key) => {
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce);
                let sealed =
                    key.seal_in_place_separate_tag(nonce, ring::aead::Aad::from(header), payload);
                tag.copy_from_slice(sealed.expect(SHORT).as_ref());
            }
            #[cfg(feature = "insecure-null-cipher")]
            Aead::Plain(plain) => plain.seal(tag),
        }
    }

    /// The same for a payload that starts with `data`, of which only the rest is in `packet` yet.
    #[inline]
    pub(crate) fn seal_from(
        &self,
        number: Serial,
        packet: &mut [u8],
        header_len: usize,
        data: &[u8],
    ) {
        const BLOCK: usize = 16;
        let (header, body) = packet.split_at_mut(header_len);
        // The cipher takes the payload in two parts, and is quickest if the first is whole blocks.
        let (blocks, odd) = data.split_at(data.len() / BLOCK * BLOCK);
        let (sealed, rest) = body.split_at_mut(blocks.len());
        rest[..odd.len()].copy_from_slice(odd);
        match (&self.aead, rest.len() - TAG_LEN) {
            (Aead::AwsLc(key), len @ ..=LAST_PART) => {
                let mut last = [0; LAST_PART];
                last[..len].copy_from_slice(&rest[..len]);
                let nonce = aws::Nonce::assume_unique_for_key(self.nonce(number));
                let header = aws::Aad::from(header);
                key.seal_out_of_place_scatter(nonce, header, blocks, sealed, &last[..len], rest)
                    .expect(SHORT);
            }
            _ => {
                sealed.copy_from_slice(blocks);
                self.seal(number, packet, header_len);
            }
        }
    }

    /// Decrypts `body`, a payload and its tag. A failure wipes the payload but not the tag.
    #[inline]
    #[must_use]
    pub(crate) fn open_in_place(
        &self,
        number: impl Into<Serial>,
        header: &[u8],
        body: &mut [u8],
    ) -> bool {
        let nonce = self.nonce(number);
        match &self.aead {
            Aead::AwsLc(key) => {
                let nonce = aws::Nonce::assume_unique_for_key(nonce);
                key.open_in_place(nonce, aws::Aad::from(header), body)
                    .is_ok()
            }
            Aead::Ring(key) => {
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce);
                key.open_in_place(nonce, ring::aead::Aad::from(header), body)
                    .is_ok()
            }
            #[cfg(feature = "insecure-null-cipher")]
            Aead::Plain(plain) => plain.open(body),
        }
    }

    /// The same key as one that decrypts into another buffer, if its library can.
    #[inline]
    pub(crate) fn out_of_place(&self) -> Option<OutOfPlace<'_>> {
        match &self.aead {
            Aead::AwsLc(aead) => Some(OutOfPlace(Opener::AwsLc(self, aead))),
            #[cfg(feature = "insecure-null-cipher")]
            Aead::Plain(plain) => Some(OutOfPlace(Opener::Plain(*plain))),
            Aead::Ring(_) => None,
        }
    }

    /// The same key as one that decrypts to an earlier place in one buffer, if its library can.
    #[inline]
    pub(crate) fn sliding(&self) -> Option<Sliding<'_>> {
        match &self.aead {
            Aead::AwsLc(_) => None,
            #[cfg(feature = "insecure-null-cipher")]
            Aead::Plain(_) => None,
            Aead::Ring(aead) => Some(Sliding { key: self, aead }),
        }
    }
}

pub(crate) struct Sliding<'a> {
    key: &'a PacketKey,
    aead: &'a ring::aead::LessSafeKey,
}

impl Sliding<'_> {
    /// Decrypts the payload and tag at `span[body..]` to the start of `span`. A failure wipes as
    /// many bytes there.
    #[inline]
    #[must_use]
    pub(crate) fn open(&self, number: Serial, header: &[u8], span: &mut [u8], body: usize) -> bool {
        let nonce = ring::aead::Nonce::assume_unique_for_key(self.key.nonce(number));
        self.aead
            .open_within(nonce, ring::aead::Aad::from(header), span, body..)
            .is_ok()
    }
}

pub(crate) struct OutOfPlace<'a>(Opener<'a>);

enum Opener<'a> {
    AwsLc(&'a PacketKey, &'a aws::LessSafeKey),
    #[cfg(feature = "insecure-null-cipher")]
    Plain(Plain),
}

impl OutOfPlace<'_> {
    /// Decrypts `body` into `out`, which is as long as the payload. A failure wipes all of `out`.
    #[inline]
    #[must_use]
    pub(crate) fn open(
        &self,
        number: impl Into<Serial>,
        header: &[u8],
        body: &[u8],
        out: &mut [u8],
    ) -> bool {
        let (payload, tag) = body.split_at(out.len());
        match self.0 {
            Opener::AwsLc(key, aead) => {
                let nonce = aws::Nonce::assume_unique_for_key(key.nonce(number));
                aead.open_separate_gather(nonce, aws::Aad::from(header), payload, tag, out)
                    .is_ok()
            }
            #[cfg(feature = "insecure-null-cipher")]
            Opener::Plain(plain) => {
                out.copy_from_slice(payload);
                plain.open(body)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nonce_holds_the_path_as_in_the_rfcs_example() {
        let bytes = |text| <[u8; 12]>::try_from(hex::decode(text).unwrap()).unwrap();
        let iv = bytes("6b26114b9cba2b63a9e8dd4f");
        let key = PacketKey::new(Cipher::Aes128, CryptoBackend::AwsLc, &[0; 16], iv);
        let nonce = key.nonce(Serial(PathId(3), 54321));
        assert_eq!(nonce, bytes("6b2611489cba2b63a9e8097e"));
    }
}
