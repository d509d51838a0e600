//! What is derived from a TLS connection's secrets: record keys and join proofs.

use ring::{digest, hkdf, hmac};
use zeroize::Zeroizing;

use crate::Side;
use crate::crypto::aead::{Cipher, CryptoBackend, PacketKey};
use crate::crypto::exporter::Exporter;
use crate::crypto::keys::{Secret, expand_label, hash_of};

fn expand(cipher: Cipher, secret: &[u8], label: &[u8], out: &mut [u8]) {
    let secret = hkdf::Prk::new_less_safe(hash_of(cipher), secret);
    expand_label(&secret, [label, b""], b"", out);
}

/// Protects the records of one direction (RFC 8446 §5.3, §7.3).
pub(super) struct RecordKey {
    pub(super) aead: PacketKey,
    pub(super) sequence: u64,
    pub(super) cipher: Cipher,
    backend: CryptoBackend,
    secret: Secret,
}

impl RecordKey {
    pub(super) fn new(
        cipher: Cipher,
        backend: CryptoBackend,
        secret: Secret,
        sequence: u64,
    ) -> Self {
        let (mut key, mut iv) = (Zeroizing::new([0; 32]), [0; 12]);
        let key = &mut key[..cipher.key_len()];
        expand(cipher, &secret, b"key", key);
        expand(cipher, &secret, b"iv", &mut iv);
        Self {
            aead: PacketKey::new(cipher, backend, key, iv),
            sequence,
            cipher,
            backend,
            secret,
        }
    }

    /// RFC 8446 §7.2.
    pub(super) fn update(&mut self) {
        let mut next = Zeroizing::new(vec![0; self.secret.len()]);
        expand(self.cipher, &self.secret, b"traffic upd", &mut next);
        *self = Self::new(self.cipher, self.backend, next, 0);
    }

    #[inline]
    pub(super) fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence - 1
    }
}

impl Exporter {
    pub(crate) fn derive<const N: usize>(&self, label: &str) -> Zeroizing<[u8; N]> {
        let mut out = Zeroizing::new([0; N]);
        self.export(&mut *out, label.as_bytes(), &[])
            .expect("our labels and lengths are short");
        out
    }

    /// Shows that `prover` is an end both of this connection, a session's first, and of `joining`.
    pub(crate) fn join_proof(&self, joining: &Self, prover: Side, claim: &[u8]) -> [u8; 32] {
        let secret = self.derive::<32>("EXPORTER-tcpls join");
        let mut proof = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, &*secret));
        proof.update(&[prover as u8]);
        proof.update(&*joining.derive::<32>("EXPORTER-tcpls binding"));
        proof.update(claim);
        *proof
            .sign()
            .as_ref()
            .first_chunk()
            .expect("SHA-256's length")
    }
}

pub(crate) fn sha256(data: &[u8]) -> [u8; 32] {
    let hash = digest::digest(&digest::SHA256, data);
    *hash.as_ref().first_chunk().expect("SHA-256's length")
}
