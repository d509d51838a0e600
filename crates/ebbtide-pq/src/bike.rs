//! BIKE, from liboqs.

use oqs::kem::Algorithm;
use rustls::crypto::SharedSecret;
use zeroize::Zeroizing;

use crate::key_exchange::{Decapsulate, Kem};

pub(crate) static BIKE_L1: Bike = Bike(Algorithm::BikeL1);
pub(crate) static BIKE_L3: Bike = Bike(Algorithm::BikeL3);
pub(crate) static BIKE_L5: Bike = Bike(Algorithm::BikeL5);

pub(crate) struct Bike(Algorithm);

impl Bike {
    fn library(&self) -> Option<oqs::kem::Kem> {
        oqs::init();
        oqs::kem::Kem::new(self.0).ok()
    }
}

impl Kem for Bike {
    fn generate(&self) -> Option<(Vec<u8>, Decapsulate)> {
        let kem = self.library()?;
        let (public, private) = kem.keypair().ok()?;
        let private = Zeroizing::new(private.into_vec());
        let decapsulate = move |ciphertext: &[u8]| {
            let private = kem.secret_key_from_bytes(&private)?;
            let secret = kem.decapsulate(private, kem.ciphertext_from_bytes(ciphertext)?);
            Some(secret.ok()?.into_vec().into())
        };
        Some((public.into_vec(), Box::new(decapsulate)))
    }

    fn encapsulate(&self, public: &[u8]) -> Option<(Vec<u8>, SharedSecret)> {
        let kem = self.library()?;
        let (ciphertext, secret) = kem.encapsulate(kem.public_key_from_bytes(public)?).ok()?;
        Some((ciphertext.into_vec(), secret.into_vec().into()))
    }
}
