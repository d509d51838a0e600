//! Private keys: making, storing and loading them, and signing handshakes and certificates.

use std::fmt;
use std::sync::Arc;

use rustls::crypto::KeyProvider;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer,
};
use rustls::sign::{Signer, SigningKey, public_key_to_spki};
use rustls::{CertificateError, Error, SignatureAlgorithm, SignatureScheme};
use zeroize::Zeroizing;

use crate::{SIGNATURES, Signature};

/// A private key for one of the [`SIGNATURES`].
///
/// ```
/// # fn example(template: rustls::pki_types::CertificateDer<'_>) -> Result<(), Box<dyn std::error::Error>> {
/// use ebbtide_pq::{Key, SIGNATURES};
///
/// let algorithm = SIGNATURES.iter().find(|it| it.is_available()).ok_or("no feature is on")?;
/// let key = Key::generate(algorithm)?;
/// let self_signed = key.certify(&template, key.subject_public_key_info())?;
/// let private = key.to_pkcs8();
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Key {
    algorithm: &'static Signature,
    private: Arc<Zeroizing<Vec<u8>>>,
    public: SubjectPublicKeyInfoDer<'static>,
}

impl Key {
    /// Makes a key. It fails if this build lacks the algorithm.
    pub fn generate(algorithm: &'static Signature) -> Result<Self, Error> {
        Self::new(algorithm, algorithm.scheme()?.generate())
    }

    fn new(algorithm: &'static Signature, private: Zeroizing<Vec<u8>>) -> Result<Self, Error> {
        let public = algorithm.scheme()?.public_key(&private);
        let public = public.ok_or_else(|| damaged(algorithm))?;
        Ok(Self {
            algorithm,
            private: private.into(),
            public: public_key_to_spki(&AlgorithmIdentifier::from_slice(algorithm.oid), public),
        })
    }

    /// The key as [`provider`](crate::provider) loads it. OpenSSL stores SLH-DSA keys the same way.
    pub fn to_pkcs8(&self) -> PrivatePkcs8KeyDer<'static> {
        let der = yasna::construct_der(|out| {
            out.write_sequence(|out| {
                out.next().write_u8(0);
                out.next().write_der(&self.identifier());
                out.next().write_bytes(&self.private);
            });
        });
        der.into()
    }

    /// The public key, as a certificate holds it.
    pub fn subject_public_key_info(&self) -> &SubjectPublicKeyInfoDer<'static> {
        &self.public
    }

    /// Issues a certificate for `subject`'s key, which may be this one or of any other kind.
    ///
    /// All else comes from `template`: the names, dates and extensions. It is a version 3 certificate
    /// made with throwaway keys, as by rcgen, which cannot be taught new algorithms.
    pub fn certify(
        &self,
        template: &CertificateDer<'_>,
        subject: &SubjectPublicKeyInfoDer<'_>,
    ) -> Result<CertificateDer<'static>, Error> {
        // The places in a TBSCertificate (RFC 5280 §4.1).
        const SIGNATURE: usize = 2;
        const SUBJECT_KEY: usize = 6;
        const VERSION_TAG: u8 = 0xa0;
        let mut fields = split(template)
            .and_then(|parts| split(parts.first()?))
            .filter(|fields| fields.len() > SUBJECT_KEY && fields[0][0] == VERSION_TAG)
            .ok_or(CertificateError::BadEncoding)?;
        fields[SIGNATURE] = self.identifier();
        fields[SUBJECT_KEY] = subject.to_vec();
        let signed = join(&fields);
        let bits = self.sign(&signed)?;
        let bits = yasna::construct_der(|out| out.write_bitvec_bytes(&bits, 8 * bits.len()));
        Ok(join(&[signed, self.identifier(), bits]).into())
    }

    fn identifier(&self) -> Vec<u8> {
        join(&[self.algorithm.oid.to_vec()])
    }
}

/// The elements of a DER sequence.
fn split(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    yasna::parse_der(der, |from| from.collect_sequence_of(|item| item.read_der())).ok()
}

fn join(elements: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|out| {
        out.write_sequence(|out| elements.iter().for_each(|der| out.next().write_der(der)));
    })
}

fn damaged(algorithm: &Signature) -> Error {
    Error::General(format!("the {} key is damaged", algorithm.name()))
}

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let is_offered = offered.contains(&self.scheme());
        is_offered.then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.public[..].into())
    }

    /// Only TLS 1.2 asks.
    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::Unknown(0)
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature = self.algorithm.scheme()?.sign(&self.private, message);
        signature.ok_or_else(|| damaged(self.algorithm))
    }

    fn scheme(&self) -> SignatureScheme {
        self.algorithm.code()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key")
            .field("algorithm", self.algorithm)
            .finish_non_exhaustive()
    }
}

/// Loads our kinds of key, and leaves the others to rustls.
#[derive(Debug)]
pub(crate) struct Loader;

impl KeyProvider for Loader {
    fn load_private_key(&self, der: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        let Some((algorithm, private)) = read_pkcs8(der.secret_der()) else {
            return default_provider().key_provider.load_private_key(der);
        };
        drop(Zeroizing::new(der));
        Ok(Arc::new(Key::new(algorithm, private)?))
    }
}

/// RFC 5958 §2, where attributes and a public key may follow.
fn read_pkcs8(der: &[u8]) -> Option<(&'static Signature, Zeroizing<Vec<u8>>)> {
    let fields = Zeroizing::new(split(der)?);
    let [_version, identifier, private, ..] = &fields[..] else {
        return None;
    };
    let identifier = split(identifier)?;
    let algorithm = SIGNATURES.iter().find(|it| identifier == [it.oid])?;
    let private = yasna::parse_der(private, |from| from.read_bytes()).ok()?;
    Some((algorithm, private.into()))
}
