//! The peer's TLS, and records that no TLS library would send.

use std::sync::{Arc, Mutex};

use aws_lc_rs::{aead, hmac};
use ebbtide_proto::Side;
use ebbtide_sim::Identity;
use rustls::crypto::{CryptoProvider, aws_lc_rs as provider};

use crate::stock::{Stock, TCPLS};

/// The first secret under which the peer sends application data.
#[derive(Debug)]
pub(super) struct Secret {
    label: String,
    value: Mutex<Vec<u8>>,
}

impl rustls::KeyLog for Secret {
    fn log(&self, label: &str, _client_random: &[u8], secret: &[u8]) {
        if label == self.label {
            *self.value.lock().unwrap() = secret.to_vec();
        }
    }
}

/// A peer that uses AES-128-GCM.
pub(super) fn peer(side: Side) -> (Stock, Arc<Secret>) {
    let secret = Arc::new(Secret {
        label: format!("{side}_TRAFFIC_SECRET_0").to_uppercase(),
        value: Mutex::default(),
    });
    let provider = Arc::new(CryptoProvider {
        cipher_suites: vec![provider::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..provider::default_provider()
    });
    let (identity, alpn) = (Identity::shared(), vec![TCPLS.to_vec()]);
    if side == Side::Client {
        let config = rustls::ClientConfig::builder_with_provider(provider);
        let config = config.with_safe_default_protocol_versions().unwrap();
        let mut config = (config.with_root_certificates(identity.roots())).with_no_client_auth();
        (config.alpn_protocols, config.key_log) = (alpn, secret.clone());
        return (Stock::configured(&config.into()), secret);
    }
    let config = rustls::ServerConfig::builder_with_provider(provider);
    let config = config.with_safe_default_protocol_versions().unwrap();
    let (chain, key) = (vec![identity.certificate.clone()], identity.key.clone_key());
    let mut config = (config.with_no_client_auth().with_single_cert(chain, key)).unwrap();
    (config.alpn_protocols, config.key_log) = (alpn, secret.clone());
    // Brotli's encoder would take more memory than the target may.
    config.cert_compressors.clear();
    let mut peer = Stock::server(&[]);
    peer.tls = rustls::ServerConnection::new(config.into()).unwrap().into();
    (peer, secret)
}

impl Secret {
    /// A record of `inner` that takes the place of `record`, if that is an early one under this secret.
    pub(super) fn replace(&self, record: &[u8], mut inner: Vec<u8>) -> Option<Vec<u8>> {
        let key = aead::UnboundKey::new(&aead::AES_128_GCM, &self.expand("key", 16));
        let (key, iv) = (aead::LessSafeKey::new(key.unwrap()), self.expand("iv", 12));
        let nonce = |sequence: u8| {
            let nonce = [&iv[..11], &[iv[11] ^ sequence]].concat();
            aead::Nonce::try_assume_unique_for_key(&nonce).unwrap()
        };
        let (header, body) = record.split_at_checked(5)?;
        let sequence = (0..=u8::MAX).find(|sequence| {
            let (aad, mut body) = (aead::Aad::from(header), body.to_vec());
            key.open_in_place(nonce(*sequence), aad, &mut body).is_ok()
        })?;
        let header = [&header[..3], &(inner.len() as u16 + 16).to_be_bytes()].concat();
        (key.seal_in_place_append_tag(nonce(sequence), aead::Aad::from(&header), &mut inner))
            .ok()?;
        Some([header, inner].concat())
    }

    fn expand(&self, label: &str, len: u8) -> Vec<u8> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.value.lock().unwrap());
        let lengths = [0, len, 6 + label.len() as u8];
        let info = [&lengths[..], b"tls13 ", label.as_bytes(), &[0, 1]].concat();
        hmac::sign(&key, &info).as_ref()[..len.into()].to_vec()
    }
}
