use std::sync::Arc;

use ebbtide_pq::{Key, SIGNATURES, Signature};
use ebbtide_proto::{ConnectionError, Side};
use ebbtide_sim::{Conditions, Identity};
use rcgen::{KeyPair, RsaKeySize};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::{CertificateError, Error, RootCertStore, SignatureAlgorithm, SignatureScheme};

use crate::support::*;

fn template(key: &KeyPair) -> CertificateDer<'static> {
    let params = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
    params.self_signed(key).unwrap().into()
}

fn standard(key: KeyPair) -> CertifiedKey {
    load(vec![template(&key)], key.into())
}

fn experimental(algorithm: &'static Signature) -> CertifiedKey {
    let key = Key::generate(algorithm).unwrap();
    let template = &Identity::shared().certificate;
    let certificate = key.certify(template, key.subject_public_key_info());
    load(vec![certificate.unwrap()], key.to_pkcs8().into())
}

/// Signs with the real key and then tampers, or answers with an earlier signature.
#[derive(Debug, Clone)]
struct Forger {
    key: Arc<dyn SigningKey>,
    scheme: SignatureScheme,
    replay: Option<Vec<u8>>,
}

impl SigningKey for Forger {
    fn choose_scheme(&self, _: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        Some(Box::new(self.clone()))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.key.algorithm()
    }
}

impl Signer for Forger {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        if let Some(signature) = &self.replay {
            return Ok(signature.clone());
        }
        let mut signature = self
            .key
            .choose_scheme(&[self.scheme])
            .unwrap()
            .sign(message)?;
        let middle = signature.len() / 2;
        signature[middle] ^= 1;
        Ok(signature)
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}

/// The last `len` bytes of a certificate, which are its signature.
fn tail(key: &CertifiedKey, len: usize) -> Vec<u8> {
    key.cert[0][key.cert[0].len() - len..].to_vec()
}

#[track_caller]
fn assert_bad_signature(ends: &Ends) {
    for error in ends.failures(Side::Client) {
        let ConnectionError::TransportError(ours) = &error else {
            panic!("{error}");
        };
        let expected = Error::InvalidCertificate(CertificateError::BadSignature);
        assert_eq!(ours.tls_error(), Some(&expected));
    }
}

/// The key carries a connection, and no signature but its own, on the right bytes, does.
///
/// `signature` is a true one of some other message. Signing is what takes time, so an `is_slow` key
/// signs for no forgery.
fn check(key: CertifiedKey, signature: Vec<u8>, is_slow: bool) {
    Ends::with_key(key.clone()).work();

    let offered = provider()
        .signature_verification_algorithms
        .supported_schemes();
    let scheme = key.key.choose_scheme(&offered).unwrap().scheme();
    let forged = |replay| {
        let forger = Forger {
            key: key.key.clone(),
            scheme,
            replay,
        };
        Ends::with_key(CertifiedKey::new(key.cert.clone(), Arc::new(forger)))
    };
    let (short, zeros) = (signature[1..].to_vec(), vec![0; signature.len()]);
    for replay in [signature, short, zeros, Vec::new()] {
        assert_bad_signature(&forged(Some(replay)));
    }
    if !is_slow {
        assert_bad_signature(&forged(None));
    }
    check_certificate(&key.cert[0]);
}

/// A self-signed certificate verifies, and does not once its serial number or signature changes.
fn check_certificate(genuine: &CertificateDer<'static>) {
    let mut roots = RootCertStore::empty();
    roots.add(genuine.clone()).unwrap();
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().into());
    let (verifier, name) = (verifier.build().unwrap(), "localhost".try_into().unwrap());
    let verify = |der: &[u8]| {
        let verified = verifier.verify_server_cert(&der.into(), &[], &name, &[], UnixTime::now());
        verified.map(drop)
    };
    assert_eq!(verify(genuine), Ok(()));
    let version = genuine.windows(5).position(|it| it == [0xa0, 3, 2, 1, 2]);
    let serial = version.unwrap() + 7;
    for at in [serial, genuine.len() - 20] {
        let mut altered = genuine.to_vec();
        altered[at] ^= 2;
        assert_eq!(verify(&altered), Err(CertificateError::BadSignature.into()));
    }
}

#[test]
fn each_standard_one_works_and_cannot_be_forged() {
    let rsa = [RsaKeySize::_2048, RsaKeySize::_3072, RsaKeySize::_4096]
        .map(|size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size));
    let others = [
        &rcgen::PKCS_ECDSA_P256_SHA256,
        &rcgen::PKCS_ECDSA_P384_SHA384,
        &rcgen::PKCS_ECDSA_P521_SHA512,
        &rcgen::PKCS_ED25519,
        &rcgen::PKCS_ML_DSA_44,
        &rcgen::PKCS_ML_DSA_65,
        &rcgen::PKCS_ML_DSA_87,
    ];
    for key in rsa.into_iter().chain(others.map(KeyPair::generate_for)) {
        let key = key.unwrap();
        println!("{:?}", key.algorithm());
        let key = standard(key);
        let offered = provider()
            .signature_verification_algorithms
            .supported_schemes();
        let signature = key.key.choose_scheme(&offered).unwrap().sign(b"another");
        check(key, signature.unwrap(), false);
    }
}

#[test]
fn rsa_1024_is_refused_as_our_key_and_as_a_peers() {
    let pem = include_bytes!("rsa-1024.pem");
    let certificate = CertificateDer::from_pem_slice(pem).unwrap();
    let key = PrivateKeyDer::from_pem_slice(pem).unwrap();
    assert!(ebbtide_proto::ServerConfig::with_single_cert(vec![certificate.clone()], key).is_err());

    // Nothing here can sign with it. Its signature on the certificate is true, and is checked before
    // the handshake's, whose key of another kind would give another error.
    let signer = certified(Identity::shared()).key;
    assert_bad_signature(&Ends::with_key(CertifiedKey::new(
        vec![certificate],
        signer,
    )));
}

/// One test each, so that the slow ones run side by side.
macro_rules! experimental {
    ($($test:ident: $name:literal, $len:literal;)*) => {
        $(
            #[test]
            #[cfg_attr(not(feature = "experimental"), ignore = "needs --all-features")]
            fn $test() {
                let algorithm = SIGNATURES.iter().find(|it| it.name() == $name).unwrap();
                let key = experimental(algorithm);
                let signature = tail(&key, $len);
                check(key, signature, $name.ends_with('s'));
            }
        )*

        #[test]
        fn no_experimental_one_is_left_out() {
            assert!(SIGNATURES.iter().map(Signature::name).eq([$($name),*]));
        }
    };
}

experimental! {
    fn_dsa_512: "fn-dsa-512", 666;
    fn_dsa_1024: "fn-dsa-1024", 1280;
    slh_dsa_sha2_128s: "slh-dsa-sha2-128s", 7856;
    slh_dsa_sha2_128f: "slh-dsa-sha2-128f", 17088;
    slh_dsa_sha2_192s: "slh-dsa-sha2-192s", 16224;
    slh_dsa_sha2_192f: "slh-dsa-sha2-192f", 35664;
    slh_dsa_sha2_256s: "slh-dsa-sha2-256s", 29792;
    slh_dsa_sha2_256f: "slh-dsa-sha2-256f", 49856;
    slh_dsa_shake_128s: "slh-dsa-shake-128s", 7856;
    slh_dsa_shake_128f: "slh-dsa-shake-128f", 17088;
    slh_dsa_shake_192s: "slh-dsa-shake-192s", 16224;
    slh_dsa_shake_192f: "slh-dsa-shake-192f", 35664;
    slh_dsa_shake_256s: "slh-dsa-shake-256s", 29792;
    slh_dsa_shake_256f: "slh-dsa-shake-256f", 49856;
}

#[test]
#[cfg_attr(not(feature = "experimental"), ignore = "needs --all-features")]
fn the_largest_of_all_survive_loss_in_both_directions() {
    let largest = SIGNATURES
        .iter()
        .find(|it| it.name() == "slh-dsa-sha2-256f");
    let mut ends = Ends::with_key(experimental(largest.unwrap()));
    ends.client_key = Some(ends.key.clone());
    let mut groups = ebbtide_pq::KEY_EXCHANGES.iter();
    let group = groups.find(|it| it.name() == "P521-HQC-256").unwrap();
    ends.client = with_groups(&[group.code()]);
    ends.work();
    ends.survive_loss(6);
    let mut sim = ends.sim(1, Conditions::default());
    sim.connect();
    assert!(SIDES.iter().all(|side| bytes_sent(&sim, *side) > 100_000));
}

#[test]
fn an_algorithm_that_the_build_lacks_names_its_feature() {
    for algorithm in SIGNATURES.iter().filter(|it| !it.is_available()) {
        let error = Key::generate(algorithm).unwrap_err().to_string();
        assert!(error.ends_with(algorithm.feature()), "{error}");
        let offered = provider()
            .signature_verification_algorithms
            .supported_schemes();
        assert!(!offered.contains(&algorithm.code()));
    }
}

#[test]
fn with_none_in_common_both_ends_say_so() {
    let key = KeyPair::generate_for(&rcgen::PKCS_ML_DSA_65).unwrap();
    let mut ends = Ends::with_key(standard(key));
    let algorithms = &mut ends.client.signature_verification_algorithms;
    *algorithms = WebPkiSupportedAlgorithms {
        mapping: &algorithms.mapping[..2],
        ..*algorithms
    };
    assert_all_say(
        ends.failures(Side::Server),
        &["no signature algorithm in common"],
    );
    assert_all_say(
        ends.failures(Side::Client),
        &["signature algorithm", "in common"],
    );
}
