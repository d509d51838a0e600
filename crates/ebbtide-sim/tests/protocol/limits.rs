//! Bounds that honest ends reach. The figures are those of `ebbtide-proto`'s `limits.rs`.

use std::time::Duration;

use ebbtide_proto::{PathError, PathStatus, Side};
use ebbtide_sim::{Admission, Conditions, Sim, addresses};

use crate::support::*;

#[test]
fn no_setting_allows_more_than_32_paths() {
    let mut sim = Sim::new(0, Conditions::default());
    sim.transport(|config| config.max_paths(u32::MAX));
    let pair = settled(&mut sim);
    (1..32).for_each(|n| _ = sim.open_path(pair, n));
    let (now, client) = (sim.now, sim.end(pair, Side::Client));
    let refusal = client.open_path(now, addresses(32), PathStatus::Available);
    assert_eq!(refusal, Err(PathError::Limit));
    exchange(&mut sim, pair, 200_000);
}

#[test]
fn a_token_spares_the_retry_for_one_day() {
    for (minutes, is_retried) in [(24 * 60 - 1, false), (24 * 60 + 1, true)] {
        let mut sim = Sim::new(0, Conditions::default());
        sim.server.admission = Admission::Validate;
        settled(&mut sim);
        sim.run_for(Duration::from_secs(60 * minutes));
        let pair = sim.connect();
        assert_eq!(info(&mut sim, pair, Side::Client).retried, is_retried);
    }
}

#[test]
fn a_client_remembers_only_its_latest_servers() {
    for (others, is_resumed) in [(255, true), (256, false)] {
        let mut sim = Sim::new(0, Conditions::default());
        settled(&mut sim);
        for n in 0..others {
            let (config, name) = (sim.client_config.clone(), format!("{n}.example"));
            let endpoint = &mut sim.client.endpoint;
            endpoint
                .connect(sim.now, config, addresses(0), &name)
                .unwrap();
        }
        let pair = sim.connect();
        assert_eq!(info(&mut sim, pair, Side::Client).resumed, is_resumed);
    }
}

#[test]
fn the_largest_datagram_is_taken_but_none_is_sent_that_linux_would_refuse() {
    let mtu = usize::from(u16::MAX);
    let mut sim = Sim::new(
        0,
        Conditions {
            mtu,
            ..Conditions::default()
        },
    );
    sim.transport(|config| config.max_udp_payload(u16::MAX));
    // Whatever follows an Initial packet in its datagram is ignored.
    sim.up.tap(|datagram| {
        datagram.data.resize(65_527, 0);
        true
    });
    let handle = sim.start();
    sim.run_for(ms(1));
    sim.up.untap();
    sim.run_for(RTT + ms(5));
    assert!(!client(&mut sim, handle).is_handshaking());

    let (pair, down) = (sim.establish(handle), capture(&mut sim.down));
    download(&mut sim, pair, 2_000_000);
    sim.run_for(ms(5000));
    let largest = down.borrow().iter().map(|sent| sent.data.len()).max();
    assert_eq!(largest, Some(65_487));
}
