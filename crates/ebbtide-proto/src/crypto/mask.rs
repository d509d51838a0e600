//! Header protection masks (RFC 9001 §5.4), a batch at a time.

use aes::cipher::{BlockCipherEncrypt, KeyInit, KeyIvInit, StreamCipherCore};
use zeroize::Zeroizing;

use super::aead::Cipher;
use crate::wire::protected::Mask;

pub(crate) enum HeaderKey {
    Aes128(Box<aes::Aes128Enc>),
    Aes256(Box<aes::Aes256Enc>),
    ChaCha20(Zeroizing<[u8; 32]>),
    #[cfg(feature = "insecure-null-cipher")]
    None,
}

impl HeaderKey {
    pub(crate) fn new(cipher: Cipher, key: &[u8]) -> Self {
        const LENGTH: &str = "the key has the cipher's length";
        match cipher {
            Cipher::Aes128 => Self::Aes128(Box::new(KeyInit::new_from_slice(key).expect(LENGTH))),
            Cipher::Aes256 => Self::Aes256(Box::new(KeyInit::new_from_slice(key).expect(LENGTH))),
            Cipher::ChaCha20 => Self::ChaCha20(Zeroizing::new(key.try_into().expect(LENGTH))),
            #[cfg(feature = "insecure-null-cipher")]
            Cipher::Insecure(cipher) => {
                cipher.headers().map_or(Self::None, |it| Self::new(it, key))
            }
        }
    }

    /// Replaces each sample with its mask.
    pub(crate) fn masks(&self, samples: &mut [Mask]) {
        match self {
            Self::Aes128(key) => key.encrypt_blocks(aes::Block::cast_slice_from_core_mut(samples)),
            Self::Aes256(key) => key.encrypt_blocks(aes::Block::cast_slice_from_core_mut(samples)),
            Self::ChaCha20(key) => samples
                .iter_mut()
                .for_each(|sample| chacha_mask(key, sample)),
            #[cfg(feature = "insecure-null-cipher")]
            Self::None => samples.fill(Mask::default()),
        }
    }

    pub(crate) fn mask(&self, sample: &Mask) -> Mask {
        let mut masks = [*sample];
        self.masks(&mut masks);
        masks[0]
    }
}

/// Uses the block function, because the stream cipher refuses the last counter value and a
/// sample can hold any.
fn chacha_mask(key: &[u8; 32], sample: &mut Mask) {
    use chacha20::{ChaChaCore, R20, variants::Ietf};

    let [a, b, c, d, nonce @ ..] = *sample;
    let mut core = ChaChaCore::<R20, Ietf>::new(key.into(), &nonce.into());
    core.set_block_pos(u32::from_le_bytes([a, b, c, d]));
    let mut block = Default::default();
    core.write_keystream_block(&mut block);
    sample.copy_from_slice(&block[..size_of::<Mask>()]);
}
