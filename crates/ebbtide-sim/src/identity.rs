//! Certificates for simulated servers.

use std::sync::{Arc, OnceLock};

use ebbtide_proto::rustls::RootCertStore;
use ebbtide_proto::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use ebbtide_proto::{ClientConfig, ServerConfig};

/// A self-signed certificate for `localhost`, and its key.
#[derive(Debug)]
pub struct Identity {
    /// The certificate.
    pub certificate: CertificateDer<'static>,
    /// Its key.
    pub key: PrivateKeyDer<'static>,
}

impl Identity {
    /// The one that most tests share. Ed25519 signatures have one length, so runs repeat exactly.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Identity> = OnceLock::new();
        SHARED.get_or_init(|| Self::new(&rcgen::PKCS_ED25519, 0))
    }

    /// A new identity, whose certificate is about `padding` bytes longer than it need be.
    pub fn new(algorithm: &'static rcgen::SignatureAlgorithm, padding: usize) -> Self {
        let key = rcgen::KeyPair::generate_for(algorithm).expect("a supported algorithm");
        let mut params = rcgen::CertificateParams::new(["localhost".into()]).expect("a valid name");
        if padding > 0 {
            // Noise, since anything else would be compressed, under the arc for examples.
            let mut filler = vec![0; padding];
            fastrand::Rng::with_seed(0).fill(&mut filler);
            let extension = rcgen::CustomExtension::from_oid_content(&[2, 999], filler);
            params.custom_extensions.push(extension);
        }
        params.serial_number = Some(1.into());
        let certificate = params.self_signed(&key).expect("a valid certificate");
        Self {
            certificate: certificate.into(),
            key: key.into(),
        }
    }

    /// The roots that trust this identity.
    pub fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots
            .add(self.certificate.clone())
            .expect("a valid certificate");
        roots.into()
    }

    /// Default settings for a server with this identity.
    pub fn server(&self) -> ServerConfig {
        ServerConfig::with_single_cert(vec![self.certificate.clone()], self.key.clone_key())
            .expect("a matching key")
    }

    /// Default settings for a client that trusts it.
    pub fn client(&self) -> ClientConfig {
        ClientConfig::with_root_certificates(self.roots()).expect("default settings")
    }
}
