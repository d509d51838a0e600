//! TLS's exporter (RFC 8446 §7.5), for a connection that no longer has its rustls session.

use ring::{digest, hkdf};
use zeroize::Zeroizing;

use super::aead::Cipher;
use super::keys::{MAX_LABEL_LEN, Secret, expand_label, hash_of};
use crate::error::ExportError;

pub(crate) struct Exporter {
    hash: hkdf::Algorithm,
    secret: Secret,
}

impl Exporter {
    /// `secret` is what rustls logs as `EXPORTER_SECRET`.
    pub(crate) fn new(cipher: Cipher, secret: Secret) -> Self {
        let hash = hash_of(cipher);
        Self { hash, secret }
    }

    pub(crate) fn export(
        &self,
        out: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportError> {
        let algorithm = self.hash.hmac_algorithm().digest_algorithm();
        // RFC 5869 §2.3
        let lengths = 1..=255 * algorithm.output_len();
        if label.len() > MAX_LABEL_LEN || !lengths.contains(&out.len()) {
            return Err(ExportError);
        }
        let expand = |secret: &[u8], label: &[u8], context: &[u8], out: &mut [u8]| {
            let secret = hkdf::Prk::new_less_safe(self.hash, secret);
            let context = digest::digest(algorithm, context);
            expand_label(&secret, [label, b""], context.as_ref(), out);
        };
        let mut derived = Zeroizing::new(vec![0; algorithm.output_len()]);
        expand(&self.secret, label, b"", &mut derived);
        expand(&derived, b"exporter", context, out);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_that_tls_cannot_encode_are_refused() {
        let exporter = Exporter::new(Cipher::Aes128, vec![1; 32].into());
        let export = |len, label| exporter.export(&mut vec![0; len], &vec![b'a'; label], b"");
        assert!(export(255 * 32, 249).is_ok());
        assert!(export(255 * 32 + 1, 1).is_err());
        assert!(export(32, 250).is_err());
        assert!(export(0, 1).is_err());
    }
}
