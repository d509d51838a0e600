//! SLH-DSA (FIPS 205), from the slh-dsa crate: the pure variant, with an empty context.

use std::marker::PhantomData;

use slh_dsa::signature::{RandomizedSigner, Verifier};
use slh_dsa::{ParameterSet, Signature, SigningKey, VerifyingKey};
use zeroize::Zeroizing;

use crate::random::SystemRng;
use crate::signature::Scheme;

pub(crate) struct SlhDsa<P>(PhantomData<fn() -> P>);

impl<P> SlhDsa<P> {
    pub(crate) const SET: Self = Self(PhantomData);
}

impl<P: ParameterSet> Scheme for SlhDsa<P> {
    fn generate(&self) -> Zeroizing<Vec<u8>> {
        SigningKey::<P>::new(&mut SystemRng).to_vec().into()
    }

    fn public_key(&self, private: &[u8]) -> Option<Vec<u8>> {
        let key = SigningKey::<P>::try_from(private).ok()?;
        Some(key.as_ref().to_vec())
    }

    fn sign(&self, private: &[u8], message: &[u8]) -> Option<Vec<u8>> {
        let key = SigningKey::<P>::try_from(private).ok()?;
        let signature = key.try_sign_with_rng(&mut SystemRng, message).ok()?;
        Some(signature.to_vec())
    }

    fn verify(&self, public: &[u8], message: &[u8], signature: &[u8]) -> bool {
        let key = VerifyingKey::<P>::try_from(public);
        match (key, Signature::<P>::try_from(signature)) {
            (Ok(key), Ok(signature)) => key.verify(message, &signature).is_ok(),
            _ => false,
        }
    }
}
