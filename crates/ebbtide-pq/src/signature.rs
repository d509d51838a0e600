//! The signature algorithms, their names in TLS and X.509, and their verification.

use std::fmt;
use std::sync::LazyLock;

use rustls::SignatureScheme;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm};
use zeroize::Zeroizing;

/// A signature algorithm on raw keys. Each method copes with input of any length.
pub(crate) trait Scheme: Sync {
    fn generate(&self) -> Zeroizing<Vec<u8>>;

    fn public_key(&self, private: &[u8]) -> Option<Vec<u8>>;

    fn sign(&self, private: &[u8], message: &[u8]) -> Option<Vec<u8>>;

    fn verify(&self, public: &[u8], message: &[u8], signature: &[u8]) -> bool;
}

/// An experimental signature algorithm, which this build may lack.
pub struct Signature {
    name: &'static str,
    code: u16,
    level: u8,
    /// The object identifier in DER, for keys and signatures alike.
    pub(crate) oid: &'static [u8],
    feature: &'static str,
    scheme: Option<&'static dyn Scheme>,
}

/// FN-DSA has no identifiers yet. These are under 2.25.255466968878774864747710613521049750442, an
/// arc made from a UUID.
macro_rules! fn_dsa {
    ($name:literal, $code:literal, $level:literal, $last:literal, $scheme:ident) => {
        Signature {
            name: $name,
            code: $code,
            level: $level,
            oid: &[
                6, 21, 0x69, 0x83, 0x80, 0xb1, 0x93, 0x81, 0xa5, 0xe3, 0x92, 0x80, 0x9f, 0x94,
                0x81, 0x98, 0xf0, 0xac, 0x8c, 0xba, 0x97, 0x2a, $last,
            ],
            feature: "fn-dsa",
            scheme: with_feature!("fn-dsa", &crate::falcon::$scheme),
        }
    };
}

/// The identifiers are NIST's, under 2.16.840.1.101.3.4.3.
macro_rules! slh_dsa {
    ($name:literal, $code:literal, $level:literal, $last:literal, $set:ident) => {
        Signature {
            name: $name,
            code: $code,
            level: $level,
            oid: &[6, 9, 0x60, 0x86, 0x48, 1, 0x65, 3, 4, 3, $last],
            feature: "slh-dsa",
            scheme: with_feature!("slh-dsa", &crate::sphincs::SlhDsa::<slh_dsa::$set>::SET),
        }
    };
}

/// Every experimental signature algorithm. FN-DSA's code points are from TLS's private range, and
/// SLH-DSA's are those of its Internet-Draft.
pub static SIGNATURES: &[Signature] = &[
    fn_dsa!("fn-dsa-512", 0xfe11, 1, 1, FN_DSA_512),
    fn_dsa!("fn-dsa-1024", 0xfe15, 5, 2, FN_DSA_1024),
    slh_dsa!("slh-dsa-sha2-128s", 0x0911, 1, 20, Sha2_128s),
    slh_dsa!("slh-dsa-sha2-128f", 0x0912, 1, 21, Sha2_128f),
    slh_dsa!("slh-dsa-sha2-192s", 0x0913, 3, 22, Sha2_192s),
    slh_dsa!("slh-dsa-sha2-192f", 0x0914, 3, 23, Sha2_192f),
    slh_dsa!("slh-dsa-sha2-256s", 0x0915, 5, 24, Sha2_256s),
    slh_dsa!("slh-dsa-sha2-256f", 0x0916, 5, 25, Sha2_256f),
    slh_dsa!("slh-dsa-shake-128s", 0x0917, 1, 26, Shake128s),
    slh_dsa!("slh-dsa-shake-128f", 0x0918, 1, 27, Shake128f),
    slh_dsa!("slh-dsa-shake-192s", 0x0919, 3, 28, Shake192s),
    slh_dsa!("slh-dsa-shake-192f", 0x091a, 3, 29, Shake192f),
    slh_dsa!("slh-dsa-shake-256s", 0x091b, 5, 30, Shake256s),
    slh_dsa!("slh-dsa-shake-256f", 0x091c, 5, 31, Shake256f),
];

impl Signature {
    /// Such as `slh-dsa-sha2-128f`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its code point.
    pub fn code(&self) -> SignatureScheme {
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

    /// Whether this build has it.
    pub fn is_available(&self) -> bool {
        self.scheme.is_some()
    }

    pub(crate) fn scheme(&self) -> Result<&'static dyn Scheme, rustls::Error> {
        self.scheme
            .ok_or_else(|| crate::lacks(self.name, self.feature))
    }
}

impl SignatureVerificationAlgorithm for Signature {
    fn verify_signature(
        &self,
        public: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        match self.scheme {
            Some(scheme) if scheme.verify(public, message, signature) => Ok(()),
            _ => Err(InvalidSignature),
        }
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        AlgorithmIdentifier::from_slice(self.oid)
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.public_key_alg_id()
    }
}

impl fmt::Debug for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// The standard algorithms, and then this build's.
pub(crate) fn verifiers() -> WebPkiSupportedAlgorithms {
    static VERIFIERS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
        let standard = ebbtide_proto::tls::provider().signature_verification_algorithms;
        let (mut all, mut mapping) = (standard.all.to_vec(), standard.mapping.to_vec());
        for signature in SIGNATURES.iter().filter(|it| it.is_available()) {
            let verifier: &dyn SignatureVerificationAlgorithm = signature;
            all.push(verifier);
            mapping.push((signature.code(), vec![verifier].leak()));
        }
        WebPkiSupportedAlgorithms {
            all: all.leak(),
            mapping: mapping.leak(),
        }
    });
    *VERIFIERS
}
