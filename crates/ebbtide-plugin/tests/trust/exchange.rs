//! The exchange between two honest ends, on a simulated network.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use ebbtide_plugin::Host;
use ebbtide_plugin::exchange::{Event, Exchange};
use ebbtide_plugin::internal::{Blob, Package, SigningKey, VerifierExt};
use ebbtide_proto::{Side, TransportConfig, Version};
use ebbtide_sim::{Conditions, Pair, Sim, Transfer};
use tempfile::TempDir;

use crate::support::*;

struct End {
    exchange: Exchange,
    events: mpsc::Receiver<Event>,
    _folder: TempDir,
}

/// A plugin that does nothing, and has `size` bytes that do not compress.
fn padded(size: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(size as u64);
    let noise: String = (0..size).map(|_| format!("\\{:02x}", rng.u8(..))).collect();
    plugin(
        "",
        &format!(r#"(func (export "run") (result i64) i64.const 0) (@custom "noise" "{noise}")"#),
    )
}

/// Plugins that one validator has in its tree.
struct Published {
    validator: [SigningKey; 1],
    epoch: Epoch,
    plugins: Vec<(&'static str, Vec<u8>)>,
}

impl Published {
    fn new(sizes: &[(&'static str, usize)]) -> Self {
        let plugins: Vec<_> = sizes.iter().map(|(n, size)| (*n, padded(*size))).collect();
        let bindings: Vec<_> = plugins.iter().map(|(n, code)| binding(n, code)).collect();
        let validator = [key()];
        let epoch = Epoch::new(&validator[0], 1, &bindings);
        Self {
            validator,
            epoch,
            plugins,
        }
    }

    fn end(&self, settings: &str, offers: &[&str]) -> End {
        self.guarded_end(settings, offers, false)
    }

    fn guarded_end(&self, settings: &str, offers: &[&str], guarded: bool) -> End {
        let (verifier, _folder) = verifier(&format!("require = 'a'\n{settings}"), &self.validator);
        let (sender, events) = mpsc::channel();
        let mut builder = Exchange::builder(verifier.clone(), Host::new().unwrap());
        for (text, code) in self.plugins.iter().filter(|(n, _)| offers.contains(n)) {
            let (name, code) = (name(text), Blob(code.clone()));
            builder = builder.offer(name.clone());
            let proofs = vec![self.epoch.attest(&name)];
            verifier
                .cache()
                .store(&Package { name, proofs, code })
                .unwrap();
        }
        let exchange = builder
            .guarded(guarded)
            .on_event(move |event| drop(sender.send(event)))
            .build()
            .unwrap();
        End {
            exchange,
            events,
            _folder,
        }
    }
}

impl End {
    fn next_event(&self) -> String {
        match self.events.recv_timeout(Duration::from_secs(180)).unwrap() {
            Event::Received(binding) => binding.name.to_string(),
            Event::Refused(refusal) => refusal.to_string(),
            event => panic!("{event:?}"),
        }
    }

    /// The deadline only keeps a hang from lasting for ever.
    fn await_idle(&self) {
        for _ in 0..60_000 {
            if self.exchange.is_idle() {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        panic!("the exchange never ended");
    }
}

fn sim(seed: u64, conditions: Conditions, client: Option<&End>, server: &End) -> Sim {
    let config = |end: Option<&End>| {
        let mut config = TransportConfig::default();
        if let Some(end) = end {
            config.extension(end.exchange.definition()).unwrap();
        }
        Arc::new(config)
    };
    let mut sim = Sim::new(seed, conditions);
    sim.client_config.transport_config(config(client));
    sim.server_config.transport_config(config(Some(server)));
    sim
}

#[track_caller]
fn assert_active(sim: &mut Sim, pair: Pair, names: &[&str]) {
    for side in [Side::Client, Side::Server] {
        assert_eq!(sim.end(pair, side).extensions(), names, "{side:?}");
    }
}

#[test]
fn plugins_cross_in_both_directions_under_loss_and_run_from_the_next_connection() {
    let published = Published::new(&[("down", 90_000), ("small", 0), ("up", 20_000)]);
    for (seed, version) in [(1, Version::V1), (2, Version::Reverso)] {
        let (client, server) = (
            published.end("", &["up"]),
            published.end("", &["down", "small"]),
        );
        let (loss, reorder, duplicate) = (0.1, 0.1, 0.05);
        let conditions = Conditions {
            loss,
            reorder,
            duplicate,
            ..Conditions::default()
        };
        let mut sim = sim(seed, conditions, Some(&client), &server);
        sim.client_config.versions(&[version]);
        let first = sim.connect();
        Transfer::new(first, Side::Server, &[200_000]).run(&mut sim);
        sim.run_for(Duration::from_secs(15));
        let events = [
            client.next_event(),
            client.next_event(),
            server.next_event(),
        ];
        assert_eq!(events, ["down", "small", "up"]);
        client.await_idle();
        server.await_idle();
        assert_active(&mut sim, first, &[]);

        let second = sim.connect();
        assert_active(&mut sim, second, &["down", "small", "up"]);
        assert!(client.exchange.is_idle() && server.exchange.is_idle());
    }
}

#[test]
fn a_download_does_not_wait_for_a_large_plugin() {
    let published = Published::new(&[("large", 500_000)]);
    let (client, server) = (published.end("", &[]), published.end("", &["large"]));
    let [alone, beside] = [None, Some(&client)].map(|client| {
        let conditions = Conditions::bottleneck(2_000_000, Duration::from_millis(40));
        let mut sim = sim(3, conditions, client, &server);
        let (pair, start) = (sim.connect(), sim.now);
        Transfer::new(pair, Side::Server, &[100_000]).run(&mut sim);
        let taken = sim.now - start;
        sim.run_for(Duration::from_secs(10));
        taken
    });
    assert_eq!(client.next_event(), "large");
    // Waiting for the plugin would take six times as long.
    assert!(beside < alone * 2, "{beside:?} beside it, {alone:?} alone");
}

#[test]
fn a_refusal_spares_the_code_and_lets_the_next_plugin_through() {
    let published = Published::new(&[("large", 90_000), ("unlisted", 90_001), ("small", 0)]);
    let client = published.end("max_plugin_bytes = 9000\naccept = ['large', 'small']", &[]);
    let server = published.end("", &["large", "unlisted", "small"]);
    let mut sim = sim(4, Conditions::default(), Some(&client), &server);
    let pair = sim.connect();
    sim.run_for(Duration::from_secs(5));
    assert_has(client.next_event(), "unlisted: the policy's `accept`");
    assert_has(client.next_event(), "large: it is oversized");
    assert_eq!(client.next_event(), "small");
    assert!(sim.end(pair, Side::Server).stats().paths[0].bytes_sent < 30_000);
    server.await_idle();
}

#[test]
fn a_peer_without_a_policy_is_sent_nothing() {
    let server = Published::new(&[("p", 90_000)]).end("", &["p"]);
    let mut sim = sim(5, Conditions::default(), None, &server);
    let pair = sim.connect();
    sim.run_for(Duration::from_secs(5));
    assert_active(&mut sim, pair, &[]);
    assert!(server.exchange.is_idle());
    assert!(sim.end(pair, Side::Server).stats().paths[0].bytes_sent < 30_000);
}

#[test]
fn a_guarded_server_exchanges_nothing_until_it_admits_the_client() {
    let published = Published::new(&[("down", 90_000), ("up", 90_001)]);
    let client = published.guarded_end("", &["up"], true);
    let server = published.guarded_end("", &["down"], true);
    let mut sim = sim(6, Conditions::default(), Some(&client), &server);
    let pair = sim.connect();
    sim.run_for(Duration::from_secs(5));
    for side in [Side::Client, Side::Server] {
        assert!(sim.end(pair, side).stats().paths[0].bytes_sent < 30_000);
    }

    let now = sim.now;
    let connection = sim.end(pair, Side::Server);
    connection
        .call_extension(now, Exchange::ADMIT, &[])
        .unwrap();
    sim.run_for(Duration::from_secs(5));
    assert_eq!([client.next_event(), server.next_event()], ["down", "up"]);
}

#[test]
fn only_four_plugins_can_be_offered() {
    let names = ["a", "b", "c", "d"];
    let published = Published::new(&names.map(|name| (name, 0)));
    let (client, server) = (published.end("", &[]), published.end("", &names));
    let mut sim = sim(6, Conditions::default(), Some(&client), &server);
    sim.connect();
    sim.run_for(Duration::from_secs(5));
    assert_eq!(names.map(|_| client.next_event()), names);

    let (verifier, _folder) = verifier("require = 'a'", &published.validator);
    let builder = Exchange::builder(verifier, Host::new().unwrap());
    let builder = (0..5).fold(builder, |builder, n| builder.offer(name(&format!("p{n}"))));
    assert_has(builder.build().err().unwrap(), "at most 4 plugins");
}

#[test]
fn deliveries_that_outrun_the_checks_are_dropped() {
    let published = Published::new(&[("p", 0)]);
    let (verifier, _folder) = verifier("require = 'a'\naccept = ['q']", &published.validator);
    // The checks get no further until an event is taken.
    let (sender, events) = mpsc::sync_channel(0);
    let builder = Exchange::builder(verifier, Host::new().unwrap());
    let exchange = builder
        .on_event(move |event| drop(sender.send(event)))
        .build()
        .unwrap();
    let client = End {
        exchange,
        events,
        _folder,
    };
    let server = published.end("", &["p"]);
    let mut sim = sim(7, Conditions::default(), Some(&client), &server);
    (0..30).for_each(|_| _ = sim.connect());
    sim.run_for(Duration::from_secs(5));
    let mut checked = 0;
    while !client.exchange.is_idle() {
        checked += usize::from(client.events.recv_timeout(Duration::from_millis(1)).is_ok());
    }
    // One more may have been under way.
    assert!((16..=17).contains(&checked), "{checked}");
}
