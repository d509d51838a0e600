//! Pairs of configurations, and what becomes of them on each carrier.

use std::sync::Arc;
use std::time::Duration;

use ebbtide_proto::{
    ClientConfig, ConnectionError, Event, HandshakeInfo, ServerConfig, Side, Version, tls,
};
use ebbtide_sim::{Conditions, Identity, Sim, Transfer};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{NamedGroup, RootCertStore};

use crate::net::Setup;
use crate::traffic;

/// The round trip of the default conditions.
const RTT: Duration = Duration::from_millis(20);
pub(crate) const SIDES: [Side; 2] = [Side::Client, Side::Server];

pub(crate) fn provider() -> CryptoProvider {
    ebbtide_pq::provider()
}

pub(crate) fn with_groups(names: &[NamedGroup]) -> CryptoProvider {
    CryptoProvider {
        kx_groups: names.iter().copied().map(group).collect(),
        ..provider()
    }
}

pub(crate) fn group(name: NamedGroup) -> &'static dyn SupportedKxGroup {
    let mut groups = provider().kx_groups.into_iter();
    groups.find(|group| group.name() == name).unwrap()
}

pub(crate) fn load(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> CertifiedKey {
    CertifiedKey::from_der(chain, key, &provider()).unwrap()
}

pub(crate) fn certified(identity: &Identity) -> CertifiedKey {
    load(vec![identity.certificate.clone()], identity.key.clone_key())
}

/// How to build both ends. Each trusts the first certificate of the other, unless `root` is set.
pub(crate) struct Ends {
    pub(crate) client: CryptoProvider,
    pub(crate) server: CryptoProvider,
    pub(crate) key: CertifiedKey,
    pub(crate) root: Option<CertificateDer<'static>>,
    pub(crate) client_key: Option<CertifiedKey>,
    pub(crate) compression: bool,
}

impl Ends {
    pub(crate) fn new() -> Self {
        Self::with_key(certified(Identity::shared()))
    }

    pub(crate) fn with_key(key: CertifiedKey) -> Self {
        Self {
            client: provider(),
            server: provider(),
            key,
            root: None,
            client_key: None,
            compression: true,
        }
    }

    pub(crate) fn setup(&self) -> Setup {
        let roots = |key: &CertifiedKey| {
            let mut roots = RootCertStore::empty();
            let root = self.root.as_ref().unwrap_or(&key.cert[0]);
            roots.add(root.clone()).unwrap();
            Arc::new(roots)
        };
        let resolver = |key: &CertifiedKey| Arc::new(SingleCertAndKey::from(key.clone()));
        let client = rustls::ClientConfig::builder_with_provider(self.client.clone().into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_root_certificates(roots(&self.key));
        let (mut client, clients) = match &self.client_key {
            None => (
                client.with_no_client_auth(),
                WebPkiClientVerifier::no_client_auth(),
            ),
            Some(key) => (
                client.with_client_cert_resolver(resolver(key)),
                WebPkiClientVerifier::builder_with_provider(roots(key), provider().into())
                    .build()
                    .unwrap(),
            ),
        };
        if !self.compression {
            client.cert_decompressors.clear();
            client.cert_compressors.clear();
        }
        let mut server =
            tls::server_config(self.server.clone(), clients, resolver(&self.key)).unwrap();
        // So that a second connection is a full handshake too.
        server.send_tls13_tickets = 0;
        let mut setup = Setup::new();
        setup.client = ClientConfig::new(client.into()).unwrap();
        setup.server = ServerConfig::new(server.into()).unwrap();
        setup.client.alpn(&[b"test"]);
        setup.server.alpn(&[b"test"]);
        setup
    }

    pub(crate) fn sim(&self, seed: u64, conditions: Conditions) -> Sim {
        let (mut sim, setup) = (Sim::new(seed, conditions), self.setup());
        (sim.client_config, sim.server_config) = (setup.client, setup.server);
        sim
    }

    /// Connects and moves data each way, over QUIC and over TCPLS. Returns what both settled on.
    #[track_caller]
    pub(crate) fn work(&self) -> HandshakeInfo {
        let info = transfer(&mut self.sim(1, Conditions::default()));
        let mut net = self.setup().connect(1);
        for side in SIDES {
            traffic::transfer(&mut net, side, &[50_000]);
        }
        let over_tcp = net.client().handshake_info().unwrap();
        assert_eq!(
            (over_tcp.cipher, over_tcp.key_exchange),
            (info.cipher, info.key_exchange)
        );
        info
    }

    /// Why `side` ended the connection, over QUIC and over TCPLS.
    #[track_caller]
    pub(crate) fn failures(&self, side: Side) -> [ConnectionError; 2] {
        let mut sim = self.sim(1, Conditions::default());
        sim.start();
        let reason = |sim: &Sim| {
            let host = [&sim.client, &sim.server][side as usize];
            host.connections.values().next()?.close_reason().cloned()
        };
        sim.run_until(|sim| reason(sim).is_some());
        assert!(!sim.server.events.iter().any(|it| it.1 == Event::Connected));

        let mut net = self.setup().start(1);
        let over_tcp = match side {
            Side::Client => net.ending(side),
            Side::Server => {
                net.until("a refusal", |net| !net.attempt_errors.is_empty());
                net.attempt_errors.remove(0)
            }
        };
        assert!(!net.has_seen(Side::Server, &Event::Connected));
        [reason(&sim).unwrap(), over_tcp]
    }

    /// Connects and moves data in each version, at 10% loss with reordering and duplicates, with
    /// and without a Retry.
    #[track_caller]
    pub(crate) fn survive_loss(&self, seeds: u64) {
        let conditions = Conditions {
            loss: 0.1,
            reorder: 0.1,
            duplicate: 0.02,
            ..Conditions::default()
        };
        let mut lost = 0;
        for seed in 0..seeds {
            let mut sim = self.sim(seed, conditions);
            let version = [Version::V1, Version::V2, Version::Reverso][seed as usize % 3];
            sim.client_config.versions(&[version]);
            if seed % 2 == 1 {
                sim.server.admission = ebbtide_sim::Admission::Validate;
            }
            assert_eq!(transfer(&mut sim).retried, seed % 2 == 1);
            let ends = sim.server.connections.values();
            lost += ends.map(|end| end.stats().packets_lost).sum::<u64>();
        }
        assert!(lost > seeds);
    }
}

#[track_caller]
pub(crate) fn transfer(sim: &mut Sim) -> HandshakeInfo {
    let pair = sim.connect();
    for side in SIDES {
        Transfer::new(pair, side, &[50_000]).run(sim);
    }
    sim.end(pair, Side::Client).handshake_info().unwrap()
}

/// Connects, and returns how many round trips the client waited.
#[track_caller]
pub(crate) fn round_trips(sim: &mut Sim) -> f64 {
    let (start, handle) = (sim.now, sim.start());
    sim.run_until(|sim| !sim.client.connections[&handle].is_handshaking());
    let waited = (sim.now - start).div_duration_f64(RTT);
    sim.establish(handle);
    waited
}

/// The bytes that `side` has sent on its newest connection.
pub(crate) fn bytes_sent(sim: &Sim, side: Side) -> u64 {
    let host = [&sim.client, &sim.server][side as usize];
    let end = host.connections.values().next_back().unwrap();
    end.stats().paths[0].bytes_sent
}

#[track_caller]
pub(crate) fn assert_all_say(errors: [ConnectionError; 2], parts: &[&str]) {
    for error in errors {
        let text = error.to_string();
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    }
}
