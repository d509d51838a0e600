//! KEMs as TLS groups, alone or after a curve.
//!
//! A hybrid's share is the curve's and then the KEM's, and so is its secret, as in SecP256r1MLKEM768.

use std::fmt;

use ebbtide_proto::tls::SECP521R1;
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1};
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved, ProtocolVersion};

const BAD_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

/// Holds a private key, and turns a ciphertext into the secret.
pub(crate) type Decapsulate = Box<dyn FnOnce(&[u8]) -> Option<SharedSecret> + Send + Sync>;

pub(crate) trait Kem: Sync {
    /// Returns a new public key, and the means to finish with it.
    fn generate(&self) -> Option<(Vec<u8>, Decapsulate)>;

    /// Returns a ciphertext and its secret, unless `public` is no key.
    fn encapsulate(&self, public: &[u8]) -> Option<(Vec<u8>, SharedSecret)>;
}

impl Kem for &'static dyn SupportedKxGroup {
    fn generate(&self) -> Option<(Vec<u8>, Decapsulate)> {
        let started = self.start().ok()?;
        let public = started.pub_key().to_vec();
        Some((public, Box::new(|share| started.complete(share).ok())))
    }

    fn encapsulate(&self, public: &[u8]) -> Option<(Vec<u8>, SharedSecret)> {
        let done = self.start_and_complete(public).ok()?;
        Some((done.pub_key, done.secret))
    }
}

/// An experimental key exchange, which this build may lack.
pub struct KeyExchange {
    name: &'static str,
    code: u16,
    level: u8,
    is_hybrid: bool,
    feature: &'static str,
    kem: Option<&'static dyn Kem>,
}

macro_rules! key_exchanges {
    ($($name:literal, $code:literal, $level:literal, $hybrid:literal, $feature:literal, $kem:expr;)*) => {
        &[$(KeyExchange {
            name: $name,
            code: $code,
            level: $level,
            is_hybrid: $hybrid,
            feature: $feature,
            kem: with_feature!($feature, &$kem),
        },)*]
    };
}

/// Every experimental key exchange. The code points are from TLS's private range.
pub static KEY_EXCHANGES: &[KeyExchange] = key_exchanges! {
    "P256-MLKEM512",  0xfe01, 1, true,  "ml-kem-hybrids", ebbtide_proto::tls::MLKEM512;
    "P384-MLKEM768",  0xfe03, 3, true,  "ml-kem-hybrids", rustls::crypto::aws_lc_rs::kx_group::MLKEM768;
    "P521-MLKEM1024", 0xfe05, 5, true,  "ml-kem-hybrids", rustls::crypto::aws_lc_rs::kx_group::MLKEM1024;
    "HQC-128",        0xfe11, 1, false, "hqc", crate::hqc::HQC_128;
    "HQC-192",        0xfe13, 3, false, "hqc", crate::hqc::HQC_192;
    "HQC-256",        0xfe15, 5, false, "hqc", crate::hqc::HQC_256;
    "P256-HQC-128",   0xfe21, 1, true,  "hqc", crate::hqc::HQC_128;
    "P384-HQC-192",   0xfe23, 3, true,  "hqc", crate::hqc::HQC_192;
    "P521-HQC-256",   0xfe25, 5, true,  "hqc", crate::hqc::HQC_256;
    "BIKE-L1",        0xfe31, 1, false, "bike", crate::bike::BIKE_L1;
    "BIKE-L3",        0xfe33, 3, false, "bike", crate::bike::BIKE_L3;
    "BIKE-L5",        0xfe35, 5, false, "bike", crate::bike::BIKE_L5;
    "P256-BIKE-L1",   0xfe41, 1, true,  "bike", crate::bike::BIKE_L1;
    "P384-BIKE-L3",   0xfe43, 3, true,  "bike", crate::bike::BIKE_L3;
    "P521-BIKE-L5",   0xfe45, 5, true,  "bike", crate::bike::BIKE_L5;
};

impl KeyExchange {
    /// Such as `P256-HQC-128`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its code point.
    pub fn code(&self) -> NamedGroup {
        self.code.into()
    }

    /// NIST's security category: 1, 3 or 5.
    pub fn level(&self) -> u8 {
        self.level
    }

    /// The Cargo feature that adds it.
    pub fn feature(&self) -> &'static str {
        self.feature
    }

    /// What to list in a provider's `kx_groups`, if this build has it.
    pub fn group(&'static self) -> Option<&'static dyn SupportedKxGroup> {
        self.kem.map(|_| self as _)
    }

    fn kem(&self) -> Result<&'static dyn Kem, Error> {
        self.kem
            .ok_or_else(|| crate::lacks(self.name, self.feature))
    }

    /// A hybrid's curve, and the length of a point on it.
    fn curve(&self) -> Option<(&'static dyn SupportedKxGroup, usize)> {
        self.is_hybrid.then_some(match self.level {
            1 => (SECP256R1, 65),
            3 => (SECP384R1, 97),
            _ => (SECP521R1, 133),
        })
    }
}

impl SupportedKxGroup for KeyExchange {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let curve = self.curve().map(|(curve, _)| curve.start()).transpose()?;
        let generated = self.kem()?.generate();
        let (public, decapsulate) =
            generated.ok_or_else(|| Error::General("key generation failed".into()))?;
        let point = curve.as_ref().map_or(&[][..], |curve| curve.pub_key());
        Ok(Box::new(Started {
            code: self.code(),
            share: [point, &public].concat(),
            curve,
            decapsulate,
        }))
    }

    fn start_and_complete(&self, share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let (point, public) = share
            .split_at_checked(self.curve().map_or(0, |(_, len)| len))
            .ok_or(BAD_SHARE)?;
        let (mut pub_key, mut secret) = self.kem()?.encapsulate(public).ok_or(BAD_SHARE)?;
        if let Some((curve, _)) = self.curve() {
            let first = curve.start_and_complete(point)?;
            pub_key = [first.pub_key, pub_key].concat();
            secret = join(&first.secret, &secret);
        }
        Ok(CompletedKeyExchange {
            group: self.code(),
            pub_key,
            secret,
        })
    }

    fn name(&self) -> NamedGroup {
        self.code()
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl fmt::Debug for KeyExchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

struct Started {
    code: NamedGroup,
    share: Vec<u8>,
    curve: Option<Box<dyn ActiveKeyExchange>>,
    decapsulate: Decapsulate,
}

impl ActiveKeyExchange for Started {
    fn complete(self: Box<Self>, share: &[u8]) -> Result<SharedSecret, Error> {
        let len = self.curve.as_ref().map_or(0, |curve| curve.pub_key().len());
        let (point, ciphertext) = share.split_at_checked(len).ok_or(BAD_SHARE)?;
        let secret = (self.decapsulate)(ciphertext).ok_or(BAD_SHARE)?;
        match self.curve {
            Some(curve) => Ok(join(&curve.complete(point)?, &secret)),
            None => Ok(secret),
        }
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        self.code
    }
}

fn join(first: &SharedSecret, second: &SharedSecret) -> SharedSecret {
    [first.secret_bytes(), second.secret_bytes()]
        .concat()
        .into()
}
