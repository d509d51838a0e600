//! FN-DSA, from the fn-dsa crate, which follows Falcon and predates the standard.

use fn_dsa::{
    DOMAIN_NONE, HASH_ID_RAW, KeyPairGenerator, KeyPairGeneratorStandard, SigningKey,
    SigningKeyStandard, VerifyingKey, VerifyingKeyStandard,
};
use zeroize::Zeroizing;

use crate::random::SystemRng;
use crate::signature::Scheme;

pub(crate) static FN_DSA_512: FnDsa = FnDsa(fn_dsa::FN_DSA_LOGN_512);
pub(crate) static FN_DSA_1024: FnDsa = FnDsa(fn_dsa::FN_DSA_LOGN_1024);

/// Holds the logarithm of the degree.
pub(crate) struct FnDsa(u32);

impl FnDsa {
    fn decode(&self, private: &[u8]) -> Option<SigningKeyStandard> {
        SigningKeyStandard::decode(private).filter(|key| key.get_logn() == self.0)
    }
}

impl Scheme for FnDsa {
    fn generate(&self) -> Zeroizing<Vec<u8>> {
        let mut private = Zeroizing::new(vec![0; fn_dsa::sign_key_size(self.0)]);
        let mut public = vec![0; fn_dsa::vrfy_key_size(self.0)];
        let mut generator = KeyPairGeneratorStandard::default();
        generator.keygen(self.0, &mut SystemRng, &mut private, &mut public);
        private
    }

    fn public_key(&self, private: &[u8]) -> Option<Vec<u8>> {
        let mut public = vec![0; fn_dsa::vrfy_key_size(self.0)];
        self.decode(private)?.to_verifying_key(&mut public);
        Some(public)
    }

    fn sign(&self, private: &[u8], message: &[u8]) -> Option<Vec<u8>> {
        let (mut key, rng) = (self.decode(private)?, &mut SystemRng);
        let mut signature = vec![0; fn_dsa::signature_size(self.0)];
        key.sign(rng, &DOMAIN_NONE, &HASH_ID_RAW, message, &mut signature)?;
        Some(signature)
    }

    fn verify(&self, public: &[u8], message: &[u8], signature: &[u8]) -> bool {
        // The library takes a key of either degree, and the weaker must not pass for the stronger.
        public.len() == fn_dsa::vrfy_key_size(self.0)
            && VerifyingKeyStandard::decode(public)
                .is_some_and(|key| key.verify(signature, &DOMAIN_NONE, &HASH_ID_RAW, message))
    }
}
