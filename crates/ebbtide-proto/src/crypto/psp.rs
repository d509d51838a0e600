//! PSP's key derivation and ciphers. They use aws-lc alone, since ring does not wipe its keys.

use aws_lc_rs::cmac;
use zeroize::Zeroizing;

use super::aead::{CryptoBackend, PacketKey, Serial};
use crate::psp::header::{HEADER_LEN, IV_AT};
use crate::psp::{Association, Opener, Sealer, Spi, Version};

pub(crate) struct MasterKey(cmac::Key);

impl MasterKey {
    pub(crate) fn new(key: &[u8; 32]) -> Self {
        Self(cmac::Key::new(cmac::AES_256, key).expect("the key has AES-256's length"))
    }

    pub(crate) fn random() -> Self {
        Self(
            cmac::Key::generate(cmac::AES_256).expect("the system's random number generator works"),
        )
    }

    /// NIST SP 800-108 in counter mode, with the label "Pv0", "Pv1" and so on.
    pub(crate) fn derive(&self, version: Version, spi: Spi) -> Association {
        let label = u32::from_be_bytes([b'P', b'v', b'0' | version.number(), 0]);
        let mut key = Zeroizing::new([0; 32]);
        let key = &mut key[..version.key_len()];
        let bits = 8 * key.len() as u32;
        for (counter, block) in (1..).zip(key.chunks_mut(16)) {
            let input = [counter, label, spi.get(), bits].map(u32::to_be_bytes);
            cmac::sign_to_buffer(&self.0, input.as_flattened(), block)
                .expect("the block holds a tag");
        }
        Association::new(version, spi, key).expect("the key has the version's length")
    }
}

/// The key of one association. The nonce is the SPI and then the IV.
pub(crate) struct AssociationKey {
    key: PacketKey,
    last_iv: u64,
}

impl AssociationKey {
    pub(crate) fn new(association: &Association) -> Self {
        let mut nonce = [0; 12];
        nonce[..4].copy_from_slice(&association.spi().get().to_be_bytes());
        let cipher = association.version().cipher();
        Self {
            key: PacketKey::new(cipher, CryptoBackend::AwsLc, association.key(), nonce),
            last_iv: 0,
        }
    }

    #[inline]
    fn stamp(&mut self, packet: &mut [u8]) -> Serial {
        self.last_iv += 1;
        packet[IV_AT..HEADER_LEN].copy_from_slice(&self.last_iv.to_be_bytes());
        self.last_iv.into()
    }
}

impl Sealer for AssociationKey {
    fn seal(&mut self, packet: &mut [u8], clear: usize) {
        let iv = self.stamp(packet);
        self.key.seal(iv, packet, clear);
    }

    fn seal_from(&mut self, packet: &mut [u8], clear: usize, data: &[u8]) {
        let iv = self.stamp(packet);
        self.key.seal_from(iv, packet, clear, data);
    }
}

impl Opener for AssociationKey {
    fn open(&self, packet: &mut [u8], clear: usize) -> bool {
        let (header, body) = packet.split_at_mut(clear);
        self.key.open_in_place(iv_of(header), header, body)
    }

    fn open_into(&self, packet: &mut [u8], clear: usize, out: &mut [u8]) -> bool {
        let (header, body) = packet.split_at(clear);
        let key = self.key.out_of_place().expect("the key is aws-lc's");
        key.open(iv_of(header), header, body, out)
    }
}

#[inline]
fn iv_of(header: &[u8]) -> u64 {
    u64::from_be_bytes(*header[IV_AT..].first_chunk().expect("a whole header"))
}
