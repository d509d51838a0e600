//! The ciphers that give up protection, and their absence from a default build.

use ebbtide_proto::Cipher;
use rustls::crypto::CryptoProvider;
use rustls::{CipherSuite, SupportedCipherSuite};

use crate::support::*;

const NOOP: CipherSuite = CipherSuite::Unknown(0x4242);

fn asking_for(suite: SupportedCipherSuite) -> CryptoProvider {
    CryptoProvider {
        cipher_suites: vec![suite, Cipher::Aes128.suite()],
        ..provider()
    }
}

#[test]
fn no_default_offers_more_than_the_three_of_tls_1_3() {
    assert_eq!(Cipher::ALL.len(), 3);
    for provider in [ebbtide_proto::tls::provider(), provider()] {
        let suites = provider
            .cipher_suites
            .iter()
            .filter(|it| it.tls13().is_some());
        let codes = suites.map(|suite| u16::from(suite.suite()));
        assert_eq!(Vec::from_iter(codes), [0x1302, 0x1301, 0x1303]);
    }
}

#[cfg(not(feature = "insecure-null-cipher"))]
mod default_build {
    use ebbtide_proto::Side;
    use ebbtide_sim::{Conditions, Identity};
    use rustls::Tls13CipherSuite;
    use rustls::crypto::CipherSuiteCommon;

    use super::*;

    /// What a peer with the null cipher would put in its hello.
    fn noop() -> SupportedCipherSuite {
        let model = Cipher::Aes128.suite().tls13().unwrap();
        let common = CipherSuiteCommon {
            suite: NOOP,
            ..model.common
        };
        SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite { common, ..*model })))
    }

    #[test]
    fn the_null_cipher_is_not_accepted() {
        let mut ends = Ends::new();
        ends.client = asking_for(noop());
        assert_eq!(ends.work().cipher, Cipher::Aes128);
        let mut sim = ends.sim(1, Conditions::default());
        sim.server_config = Identity::shared().server().alpn(&[b"test"]).clone();
        assert_eq!(transfer(&mut sim).cipher, Cipher::Aes128);
    }

    #[test]
    fn the_null_cipher_is_not_offered() {
        let mut ends = Ends::new();
        ends.server = asking_for(noop());
        let mut tls = ebbtide_proto::tls::server_config(
            ends.server,
            rustls::server::WebPkiClientVerifier::no_client_auth(),
            std::sync::Arc::new(rustls::sign::SingleCertAndKey::from(ends.key)),
        )
        .unwrap();
        // It would take the null cipher from anywhere in the client's list.
        tls.ignore_client_order = true;
        let mut sim = ebbtide_sim::Sim::new(1, Conditions::default());
        sim.server_config = ebbtide_proto::ServerConfig::new(tls.into()).unwrap();
        assert_eq!(transfer(&mut sim).cipher, Cipher::Aes128);
    }

    #[test]
    fn not_even_configurations_that_both_list_it_can_use_it() {
        let mut ends = Ends::new();
        (ends.client, ends.server) = (asking_for(noop()), asking_for(noop()));
        assert_all_say(ends.failures(Side::Client), &["cipher"]);
    }
}

#[cfg(feature = "insecure-null-cipher")]
mod insecure_build {
    use std::cell::RefCell;
    use std::rc::Rc;

    use ebbtide_proto::tls::InsecureCipher;
    use ebbtide_proto::{Dir, Side, Version};
    use ebbtide_sim::{Conditions, Transfer};

    use super::*;

    fn insecure() -> impl Iterator<Item = Cipher> {
        InsecureCipher::ALL.iter().copied().map(Cipher::Insecure)
    }

    fn agreed(cipher: Cipher) -> Ends {
        let mut ends = Ends::new();
        (ends.client, ends.server) = (asking_for(cipher.suite()), asking_for(cipher.suite()));
        ends
    }

    #[test]
    fn each_is_used_only_if_both_ends_ask() {
        assert_eq!(Cipher::Insecure(InsecureCipher::Null).suite().suite(), NOOP);
        for cipher in insecure() {
            assert_eq!(agreed(cipher).work().cipher, cipher);
            let mut ends = agreed(cipher);
            ends.server = provider();
            assert_eq!(ends.work().cipher, Cipher::Aes128);
            let mut ends = agreed(cipher);
            ends.client = provider();
            assert_eq!(ends.work().cipher, Cipher::Aes128);
        }
    }

    #[test]
    fn each_survives_loss_and_key_updates() {
        for cipher in insecure() {
            agreed(cipher).survive_loss(3);
            let mut sim = agreed(cipher).sim(1, Conditions::default());
            sim.transport(|config| config.key_update_interval(20));
            let pair = sim.connect();
            Transfer::new(pair, Side::Server, &[500_000]).run(&mut sim);
            assert!(sim.end(pair, Side::Client).stats().key_updates > 0);
        }
    }

    #[test]
    fn none_carries_psps_keys() {
        use ebbtide_proto::psp::{Config, Status, Unavailable};
        for &cipher in &Cipher::ALL[3..] {
            let mut sim = agreed(cipher).sim(1, Conditions::default());
            sim.transport(|config| config.psp(Some(Config::default())));
            let port = (ebbtide_sim::SERVER.ip(), 1000).into();
            sim.server.endpoint.add_psp_address(port);
            let pair = sim.connect();
            Transfer::new(pair, Side::Server, &[500_000]).run(&mut sim);
            for side in [Side::Client, Side::Server] {
                let status = sim.end(pair, side).psp_status();
                assert_eq!(status, Status::Unavailable(Unavailable::InsecureCipher));
            }
        }
    }

    #[test]
    fn each_leaves_out_what_its_name_says_and_no_more() {
        const TEXT: &[u8] = b"for all to read";
        for cipher in Cipher::ALL.iter().copied().chain(insecure()) {
            let name = cipher.to_string();
            let mut sim = agreed(cipher).sim(1, Conditions::default());
            sim.client_config.versions(&[Version::V1]);
            let pair = sim.connect();
            sim.run_for(std::time::Duration::from_secs(1));
            let packets = Rc::new(RefCell::new(Vec::new()));
            let seen = packets.clone();
            sim.up.tap(move |datagram| {
                seen.borrow_mut().push(datagram.data.clone());
                true
            });
            for _ in 0..32 {
                let streams = sim.end(pair, Side::Client).streams();
                let id = streams.open(Dir::Uni).unwrap();
                streams.write_chunk(id, &mut TEXT.into()).unwrap();
                sim.run_for(std::time::Duration::from_millis(5));
            }
            let packets = packets.take();
            let is_readable =
                (packets.iter()).any(|it| it.windows(TEXT.len()).any(|it| it == TEXT));
            // The reserved bits are zero unless they are masked.
            let is_masked = packets.iter().any(|packet| packet[0] & 0x18 != 0);
            let is_tagged = packets.iter().all(|packet| packet.ends_with(&[0x2a; 16]));
            let (is_null, is_bare) = (name.starts_with("null"), name.ends_with("no-hp"));
            assert_eq!(is_readable, is_null || name == "noenc", "{name}");
            assert_eq!(is_tagged, is_null, "{name}");
            assert_eq!(
                is_masked,
                !is_bare && name != "null" && name != "noenc",
                "{name}"
            );
        }
    }
}
