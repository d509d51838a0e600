use ebbtide_proto::{ServerConfig, Side, tls};
use ebbtide_sim::{Conditions, Identity, Sim};
use rustls::NamedGroup::{self, *};

use crate::support::*;

#[test]
fn each_carries_data() {
    let standard = [0x11ec, 29, 0x11eb, 0x11ed, 0x201, 0x202, 0x200, 23, 24, 25];
    let names = |provider: rustls::crypto::CryptoProvider| {
        Vec::from_iter(provider.kx_groups.iter().map(|group| group.name()))
    };
    assert_eq!(names(tls::provider()), standard.map(NamedGroup::from));
    let experimental = if cfg!(feature = "experimental") {
        15
    } else {
        0
    };
    assert!(names(provider()).len() >= standard.len() + experimental);
    for name in names(provider()) {
        println!("{:?}", group(name));
        let mut ends = Ends::new();
        ends.client = with_groups(&[name]);
        assert_eq!(ends.work().key_exchange, Some(name));
    }
}

#[test]
fn a_server_that_insists_on_one_gets_it_from_a_default_client() {
    for group in provider().kx_groups {
        let mut ends = Ends::new();
        ends.server = with_groups(&[group.name()]);
        let info = transfer(&mut ends.sim(1, Conditions::default()));
        assert_eq!(info.key_exchange, Some(group.name()));
    }
}

#[test]
fn the_largest_survives_loss() {
    let size =
        |group: &&dyn rustls::crypto::SupportedKxGroup| group.start().unwrap().pub_key().len();
    let largest = provider().kx_groups.into_iter().max_by_key(size).unwrap();
    let mut ends = Ends::new();
    ends.client = with_groups(&[largest.name()]);
    ends.survive_loss(12);
}

#[test]
fn a_client_without_ml_kem_gets_its_favourite_in_one_round_trip() {
    for offer in [
        &[X25519, secp256r1, secp384r1, secp521r1][..],
        &[secp256r1, secp521r1, secp384r1],
        &[secp384r1, X25519, secp256r1],
        &[secp521r1, secp384r1],
    ] {
        let mut ends = Ends::new();
        ends.client = with_groups(offer);
        assert_eq!(ends.work().key_exchange, Some(offer[0]));
        let mut sim = ends.sim(1, Conditions::default());
        sim.server_config = Identity::shared().server();
        sim.server_config.alpn(&[b"test"]);
        assert_eq!(round_trips(&mut sim), 1.0, "{offer:?}");
    }
}

#[test]
fn a_server_without_ml_kem_costs_the_default_client_no_round_trip() {
    let Identity { certificate, key } = Identity::shared();
    for (groups, expected) in [
        (&[secp384r1, X25519, secp256r1][..], secp384r1),
        (&[X25519, secp256r1], X25519),
        (&[secp256r1], secp256r1),
    ] {
        // With rustls's own way of choosing, as another stack has it.
        let tls = rustls::ServerConfig::builder_with_provider(with_groups(groups).into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.clone()], key.clone_key());
        let mut sim = Sim::new(1, Conditions::default());
        sim.server_config = ServerConfig::new(tls.unwrap().into()).unwrap();
        assert_eq!(round_trips(&mut sim), 1.0, "{groups:?}");
        assert_eq!(transfer(&mut sim).key_exchange, Some(expected));
    }
}

#[test]
fn a_server_prefers_ml_kem_whatever_the_clients_order() {
    let mut ends = Ends::new();
    ends.client = with_groups(&[secp384r1, MLKEM1024]);
    assert_eq!(ends.work().key_exchange, Some(MLKEM1024));
}

#[test]
fn with_none_in_common_both_ends_say_so() {
    let mut ends = Ends::new();
    (ends.client, ends.server) = (with_groups(&[MLKEM512]), with_groups(&[secp521r1]));
    assert_all_say(ends.failures(Side::Server), &["no key exchange in common"]);
    assert_all_say(
        ends.failures(Side::Client),
        &["no key exchange", "in common"],
    );
}

#[test]
fn a_damaged_share_is_refused_or_gives_another_secret() {
    for group in provider().kx_groups {
        println!("{group:?}");
        let exchange = |damage: &dyn Fn(Side, &mut Vec<u8>)| {
            let client = group.start().unwrap();
            let mut share = client.pub_key().to_vec();
            damage(Side::Client, &mut share);
            let mut server = group.start_and_complete(&share).ok()?;
            damage(Side::Server, &mut server.pub_key);
            let secret = client.complete(&server.pub_key).ok()?;
            Some(secret.secret_bytes() == server.secret.secret_bytes())
        };
        assert_eq!(exchange(&|_, _| {}), Some(true));
        for victim in SIDES {
            let with = |damage: fn(&mut Vec<u8>)| {
                exchange(&|side, share| _ = (side == victim).then(|| damage(share)))
            };
            assert_eq!(with(Vec::clear), None);
            assert_eq!(with(|share| share.push(0)), None);
            assert_eq!(with(|share| _ = share.pop()), None);
            assert_ne!(with(|share| share.fill(0xff)), Some(true));
            // One in each half of a hybrid.
            assert_ne!(with(|share| share[9] ^= 1), Some(true));
            assert_ne!(
                with(|share| *share.iter_mut().nth_back(9).unwrap() ^= 1),
                Some(true)
            );
        }
    }
}
