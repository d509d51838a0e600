//! Derives packet and header keys from TLS secrets (RFC 9001 §5, RFC 9369 §3.3).
//!
//! A handshake expands some thirty labels. ring does that without allocating, unlike aws-lc-rs.

use ring::hkdf;
use zeroize::Zeroizing;

use super::aead::{Cipher, CryptoBackend, PacketKey, Serial};
use super::mask::HeaderKey;
use crate::wire::header::TAG_LEN;
use crate::wire::protected::{self, Fields};
use crate::{Side, Version};

/// A TLS traffic secret, wiped when dropped.
pub(crate) type Secret = Zeroizing<Vec<u8>>;

const LABEL_PREFIX: &[u8] = b"tls13 ";
pub(super) const MAX_LABEL_LEN: usize = u8::MAX as usize - LABEL_PREFIX.len();

/// Everything besides a secret that decides a key.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Suite {
    pub(crate) version: Version,
    pub(crate) cipher: Cipher,
    pub(crate) backend: CryptoBackend,
}

impl Suite {
    pub(crate) fn keys(&self, secret: &[u8]) -> Keys {
        let mut key = Zeroizing::new([0; 32]);
        let key = &mut key[..self.cipher.key_len()];
        self.expand(secret, b"hp", key);
        Keys {
            header: HeaderKey::new(self.cipher, key),
            packet: self.packet_key(secret),
        }
    }

    pub(crate) fn packet_key(&self, secret: &[u8]) -> PacketKey {
        let (mut key, mut iv) = (Zeroizing::new([0; 32]), [0; 12]);
        let key = &mut key[..self.cipher.key_len()];
        self.expand(secret, b"key", key);
        self.expand(secret, b"iv", &mut iv);
        PacketKey::new(self.cipher, self.backend, key, iv)
    }

    /// The secret after a key update (RFC 9001 §6.1).
    pub(crate) fn next_secret(&self, secret: &[u8]) -> Secret {
        let mut next = Zeroizing::new(vec![0; secret.len()]);
        self.expand(secret, b"ku", &mut next);
        next
    }

    fn expand(&self, secret: &[u8], label: &[u8], out: &mut [u8]) {
        let prefix: &[u8] = if self.version == Version::V2 {
            b"quicv2 "
        } else {
            b"quic "
        };
        let secret = hkdf::Prk::new_less_safe(hash_of(self.cipher), secret);
        expand_label(&secret, [prefix, label], b"", out);
    }
}

/// The hash of a cipher's TLS suite.
pub(super) fn hash_of(cipher: Cipher) -> hkdf::Algorithm {
    match cipher.model() {
        Cipher::Aes256 => hkdf::HKDF_SHA384,
        _ => hkdf::HKDF_SHA256,
    }
}

/// HKDF-Expand-Label (RFC 8446 §7.1), for a label in two parts.
pub(super) fn expand_label(secret: &hkdf::Prk, label: [&[u8]; 2], context: &[u8], out: &mut [u8]) {
    struct Len(usize);
    impl hkdf::KeyType for Len {
        fn len(&self) -> usize {
            self.0
        }
    }

    let [high, low] = (out.len() as u16).to_be_bytes();
    let label_len = LABEL_PREFIX.len() + label[0].len() + label[1].len();
    let (lengths, context_len) = ([high, low, label_len as u8], [context.len() as u8]);
    let info = [
        &lengths,
        LABEL_PREFIX,
        label[0],
        label[1],
        &context_len,
        context,
    ];
    let expanded = secret
        .expand(&info, Len(out.len()))
        .and_then(|okm| okm.fill(out));
    expanded.expect("the output is within HKDF's limit");
}

/// The keys of one direction at one level.
pub(crate) struct Keys {
    pub(crate) header: HeaderKey,
    pub(crate) packet: PacketKey,
}

/// Whether two versions derive the same Initial keys, as v1 and VReverso do.
pub(crate) fn share_initial_keys(a: Version, b: Version) -> bool {
    (a == Version::V2) == (b == Version::V2)
}

impl Keys {
    /// The keys that protect `sender`'s Initial packets (RFC 9001 §5.2).
    pub(crate) fn initial(version: Version, destination_id: &[u8], sender: Side) -> Self {
        let salt = match version {
            Version::V1 | Version::Reverso => {
                b"\x38\x76\x2c\xf7\xf5\x59\x34\xb3\x4d\x17\x9a\xe6\xa4\xc8\x0c\xad\xcc\xbb\x7f\x0a"
            }
            Version::V2 => {
                b"\x0d\xed\xe3\xde\xf7\x00\xa6\xdb\x81\x93\x81\xbe\x6e\x26\x9d\xcb\xf9\xbd\x2e\xd9"
            }
        };
        let common = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(destination_id);
        let label = if sender == Side::Client {
            b"client"
        } else {
            b"server"
        };
        let mut secret = [0; 32];
        expand_label(&common, [label, b" in"], b"", &mut secret);
        let suite = Suite {
            version,
            cipher: Cipher::Aes128,
            backend: CryptoBackend::AwsLc,
        };
        suite.keys(&secret)
    }

    /// Encrypts one packet and protects its header.
    pub(crate) fn seal(&self, number: impl Into<Serial>, packet: &mut [u8], layout: Layout) {
        self.packet.seal(number, packet, layout.header_len);
        layout.protect(packet, &self.header.mask(layout.sample(packet)));
    }

    /// Removes both protections in place, and returns the header's fields and the packet number.
    pub(crate) fn open(
        &self,
        packet: &mut [u8],
        pn_offset: usize,
        extended: bool,
        expected: u64,
    ) -> Option<(Fields, u64)> {
        let mask = self
            .header
            .mask(protected::sample(packet, pn_offset, extended)?);
        let fields = protected::unprotect(packet, pn_offset, &mask, extended);
        let number = fields.number.expand(expected);
        let (header, body) = packet.split_at_mut(fields.header_len);
        self.packet
            .open_in_place(number, header, body)
            .then_some((fields, number))
    }
}

/// Where the protected fields lie in a packet that we built.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) pn_offset: usize,
    pub(crate) header_len: usize,
    pub(crate) extended: bool,
}

impl Layout {
    #[inline]
    pub(crate) fn sample<'a>(&self, packet: &'a [u8]) -> &'a protected::Mask {
        protected::sample(packet, self.pn_offset, self.extended).expect("padded to have a sample")
    }

    #[inline]
    pub(crate) fn protect(&self, packet: &mut [u8], mask: &protected::Mask) {
        protected::toggle_protection(
            packet,
            self.pn_offset,
            self.header_len - self.pn_offset,
            mask,
        );
    }
}

/// The tag that ends a Retry packet (RFC 9001 §5.8, RFC 9369 §3.3.3).
pub(crate) fn retry_tag(version: Version, original_id: &[u8], untagged: &[u8]) -> [u8; TAG_LEN] {
    let (key, nonce) = match version {
        Version::V1 | Version::Reverso => (
            0xbe0c690b9f66575a1d766b54e368c84e_u128,
            *b"\x46\x15\x99\xd3\x5d\x63\x2b\xf2\x23\x98\x25\xbb",
        ),
        Version::V2 => (
            0x8fb4b01b56ac48e260fbcbcead7ccc92_u128,
            *b"\xd8\x69\x69\xbc\x2d\x7c\x6d\x99\x90\xef\xb0\x4a",
        ),
    };
    let mut pseudo_packet = [
        &[original_id.len() as u8],
        original_id,
        untagged,
        &[0; TAG_LEN],
    ]
    .concat();
    let header_len = pseudo_packet.len() - TAG_LEN;
    let key = PacketKey::new(
        Cipher::Aes128,
        CryptoBackend::AwsLc,
        &key.to_be_bytes(),
        nonce,
    );
    key.seal(0, &mut pseudo_packet, header_len);
    *pseudo_packet.last_chunk().expect("ends in the tag")
}
