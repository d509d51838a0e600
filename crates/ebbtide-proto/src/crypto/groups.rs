//! The standard key exchanges that aws-lc-rs has and rustls does not expose.

use aws_lc_rs::agreement::{self, ECDH_P521, EphemeralPrivateKey, UnparsedPublicKey};
use aws_lc_rs::kem::{DecapsulationKey, EncapsulationKey, ML_KEM_512};
use aws_lc_rs::rand::SystemRandom;
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved, ProtocolVersion};

/// ML-KEM-512 (FIPS 203).
pub static MLKEM512: &dyn SupportedKxGroup = &MlKem512;
/// Diffie-Hellman on P-521.
pub static SECP521R1: &dyn SupportedKxGroup = &P521;

const BAD_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

fn no_key<E>(_: E) -> Error {
    Error::General("key generation failed".into())
}

/// A client's private key, and the share that goes with it.
struct Started<K> {
    key: K,
    share: Vec<u8>,
}

#[derive(Debug)]
struct MlKem512;

impl SupportedKxGroup for MlKem512 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let key = DecapsulationKey::generate(&ML_KEM_512).map_err(no_key)?;
        let public = key.encapsulation_key().map_err(no_key)?;
        let share = public.key_bytes().map_err(no_key)?.as_ref().to_vec();
        Ok(Box::new(Started { key, share }))
    }

    fn start_and_complete(&self, share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let public = EncapsulationKey::new(&ML_KEM_512, share).map_err(|_| BAD_SHARE)?;
        let (ciphertext, secret) = public.encapsulate().map_err(|_| BAD_SHARE)?;
        Ok(CompletedKeyExchange {
            group: self.name(),
            pub_key: ciphertext.as_ref().to_vec(),
            secret: secret.as_ref().into(),
        })
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::MLKEM512
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl ActiveKeyExchange for Started<DecapsulationKey> {
    fn complete(self: Box<Self>, ciphertext: &[u8]) -> Result<SharedSecret, Error> {
        let secret = self.key.decapsulate(ciphertext.into());
        Ok(secret.map_err(|_| BAD_SHARE)?.as_ref().into())
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::MLKEM512
    }
}

#[derive(Debug)]
struct P521;

impl SupportedKxGroup for P521 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let key = EphemeralPrivateKey::generate(&ECDH_P521, &SystemRandom::new());
        let key = key.map_err(no_key)?;
        let share = key.compute_public_key().map_err(no_key)?.as_ref().to_vec();
        Ok(Box::new(Started { key, share }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

impl ActiveKeyExchange for Started<EphemeralPrivateKey> {
    fn complete(self: Box<Self>, share: &[u8]) -> Result<SharedSecret, Error> {
        // aws-lc takes other encodings than the one that RFC 8446 §4.2.8.2 allows.
        const UNCOMPRESSED: u8 = 4;
        if share.first() != Some(&UNCOMPRESSED) {
            return Err(BAD_SHARE);
        }
        let peer = UnparsedPublicKey::new(&ECDH_P521, share);
        agreement::agree_ephemeral(self.key, peer, BAD_SHARE, |secret| Ok(secret.into()))
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
