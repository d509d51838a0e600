//! HQC, from the hqc-kem crate.

use std::marker::PhantomData;

use hqc_kem::{
    Ciphertext, EncapsulationKey, Hqc128Params, Hqc192Params, Hqc256Params, HqcKem, HqcParams,
};
use rustls::crypto::SharedSecret;

use crate::key_exchange::{Decapsulate, Kem};
use crate::random::SystemRng;

pub(crate) static HQC_128: Hqc<Hqc128Params> = Hqc(PhantomData);
pub(crate) static HQC_192: Hqc<Hqc192Params> = Hqc(PhantomData);
pub(crate) static HQC_256: Hqc<Hqc256Params> = Hqc(PhantomData);

pub(crate) struct Hqc<P>(PhantomData<fn() -> P>);

impl<P: HqcParams> Kem for Hqc<P>
where
    hqc_kem::DecapsulationKey<P>: Send + Sync,
{
    fn generate(&self) -> Option<(Vec<u8>, Decapsulate)> {
        let (public, private) = HqcKem::<P>::generate_key(&mut SystemRng);
        let decapsulate = move |ciphertext: &[u8]| {
            let ciphertext = Ciphertext::<P>::try_from(ciphertext).ok()?;
            Some(private.decapsulate(&ciphertext).as_ref().into())
        };
        Some((public.as_ref().to_vec(), Box::new(decapsulate)))
    }

    fn encapsulate(&self, public: &[u8]) -> Option<(Vec<u8>, SharedSecret)> {
        let public = EncapsulationKey::<P>::try_from(public).ok()?;
        let (ciphertext, secret) = public.encapsulate(&mut SystemRng);
        Some((ciphertext.as_ref().to_vec(), secret.as_ref().into()))
    }
}
