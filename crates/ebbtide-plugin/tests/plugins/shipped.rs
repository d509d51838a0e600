//! The five shipped plugins, together and alone.

use std::collections::BTreeSet;
use std::time::Duration;

use ebbtide_plugin::shipped::{self, datagram, monitor::Report};
use ebbtide_proto::Side::{Client, Server};
use ebbtide_proto::congestion::Algorithm;
use ebbtide_proto::extension::CallError;
use ebbtide_proto::{PathStatus, TransportConfig, Version};
use ebbtide_sim::{Conditions, Pair, Sim, Transfer, Trial};

use crate::support::*;

fn numbered(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(1 + number as usize % 250)
}

#[test]
fn all_five_work_together_on_two_lossy_paths() {
    let specs = [
        "monitor",
        "datagram",
        "scheduler policy=round-robin",
        "congestion",
        "fec protect=all",
    ];
    let plugins = specs.map(plugin);
    for (seed, version) in (1..).zip(VERSIONS) {
        let mut sim = Sim::with_networks(seed, &Trial::reference(seed, 2).networks);
        sim.client_config.versions(&[version]);
        equip(&mut sim, &plugins.each_ref(), &plugins.each_ref());
        let pair = sim.connect();
        sim.open_path(pair, 1);
        (0..2).for_each(|n| sim.change_network(n, |network| network.loss = 0.02));

        let (mut transfer, mut sent) = (Transfer::new(pair, Server, &[2_000_000]), 0);
        sim.run_until(|sim| {
            if transfer.received() > u64::from(sent) * 5000 {
                let (result, _) = call(sim, (pair, Server), datagram::SEND, &numbered(sent));
                sent += u32::from(result == datagram::QUEUED);
            }
            transfer.pump(sim)
        });
        sim.run_for(Duration::from_secs(1));

        // Messages are never sent again, so without repair one in fifty would be missing.
        let arrived = messages(&mut sim, (pair, Client), datagram::NAME);
        assert!(
            sent > 300 && arrived.len() == sent as usize,
            "{sent} {}",
            arrived.len()
        );
        let arrived = BTreeSet::from_iter(arrived);
        assert_eq!(arrived, (0..sent).map(numbered).collect());
        assert!(sim.end(pair, Client).stats().packets_recovered > 20);
        let paths = sim.end(pair, Server).paths();
        assert!(paths.len() == 2 && paths.iter().all(|path| path.bytes_sent > 700_000));
        for side in SIDES {
            let names: Vec<_> = shipped::ALL.iter().map(|one| one.0).collect();
            assert_eq!(sim.end(pair, side).extensions(), names);
            assert_monitor_matches(&mut sim, pair, side);
        }
    }
}

fn assert_monitor_matches(sim: &mut Sim, pair: Pair, side: ebbtide_proto::Side) {
    let now = sim.now;
    let stats = sim.end(pair, side).stats();
    sim.end(pair, side).close(now, 0u32.into(), b"");
    let reports = messages(sim, (pair, side), "monitor");
    let reports: Vec<_> = reports.iter().flat_map(|one| Report::parse(one)).collect();
    let [handshake, last] = &reports[..] else {
        panic!("{reports:?}");
    };
    assert_eq!((handshake.event, last.event), ("handshake", "closed"));
    assert_eq!(last.side, side.to_string());
    assert!(handshake.packets_received > 0 && (10_000..40_000).contains(&handshake.time_us));
    let paths = stats.paths.iter();
    assert_eq!(
        [last.packets_sent, last.packets_received, last.packets_lost],
        [
            stats.packets_sent,
            stats.packets_received,
            stats.packets_lost
        ]
    );
    assert_eq!(
        [last.bytes_sent, last.bytes_received],
        [
            paths.clone().map(|path| path.bytes_sent).sum::<u64>(),
            paths.map(|path| path.bytes_received).sum()
        ]
    );
    assert_eq!(
        [
            last.stream_bytes_sent,
            last.stream_bytes_resent,
            last.stream_bytes_received
        ],
        [
            stats.stream_bytes_sent,
            stats.stream_bytes_resent,
            stats.stream_bytes_received
        ]
    );
}

#[test]
fn a_plugin_that_changes_the_wire_needs_both_ends() {
    let [monitor, datagram, fec] = ["monitor", "datagram", "fec"].map(plugin);
    for version in VERSIONS {
        let mut sim = Sim::new(1, Conditions::default());
        sim.client_config.versions(&[version]);
        equip(&mut sim, &[&monitor, &datagram], &[&fec]);
        let pair = sim.connect();
        Transfer::new(pair, Server, &[50_000]).run(&mut sim);
        assert_eq!(sim.end(pair, Client).extensions(), ["monitor"]);
        assert!(sim.end(pair, Server).extensions().is_empty());
        let now = sim.now;
        let sent = sim
            .end(pair, Client)
            .call_extension(now, datagram::SEND, b"x");
        assert_eq!(sent, Err(CallError::Unknown));
    }
}

#[test]
fn watching_and_scheduling_leave_data_uncopied() {
    let plugins = ["monitor", "scheduler", "congestion", "datagram"].map(plugin);
    let copied = |plugins: &[_]| {
        let (mut sim, pair) = connect(1, Version::Reverso, plugins);
        Transfer::new(pair, Server, &[2_000_000]).run(&mut sim);
        sim.end(pair, Client).stats().bytes_copied
    };
    let (plain, extended) = (copied(&[]), copied(&plugins.each_ref()));
    assert!(extended < plain + 100_000, "{extended} {plain}");
}

#[test]
fn the_monitor_reports_at_its_interval() {
    let (mut sim, pair) = connect(1, Version::V1, &[&plugin("monitor interval=500")]);
    let reports = messages(&mut sim, (pair, Client), "monitor");
    let times = reports
        .iter()
        .map(|one| Report::parse(one).unwrap().time_us);
    assert!(times.skip(1).eq([500_000, 1_000_000, 1_500_000, 2_000_000]));
}

#[test]
fn messages_are_bounded_in_size_and_number() {
    for version in VERSIONS {
        let (mut sim, pair) = connect(1, version, &[&plugin("datagram"), &plugin("fec")]);
        let client = (pair, Client);
        let max = call(&mut sim, client, datagram::MAX_SIZE, &[]).0 as usize;
        let mut send = |len| call(&mut sim, client, datagram::SEND, &vec![7; len]).0;
        assert_eq!(send(max + 1), datagram::TOO_LARGE);
        assert!((0..127).all(|_| send(max) == datagram::QUEUED));
        assert_eq!([send(0), send(1)], [datagram::QUEUED, datagram::FULL]);
        sim.run_for(Duration::from_secs(1));
        let arrived = messages(&mut sim, (pair, Server), datagram::NAME);
        assert!(
            arrived
                .iter()
                .map(Vec::len)
                .eq([max; 127].into_iter().chain([0]))
        );
    }
}

/// The share of a download that takes the second network, whose round trip is longer.
fn share_of_slow_path(policy: &str, status: PathStatus) -> f64 {
    let network = |delay| Conditions {
        delay: Duration::from_millis(delay),
        ..Conditions::default()
    };
    let mut sim = Sim::with_networks(1, &[network(5), network(8)]);
    equip(
        &mut sim,
        &[],
        &[&plugin(&format!("scheduler policy={policy}"))],
    );
    let pair = sim.connect();
    sim.request_path(pair, 1, status);
    sim.run_for(Duration::from_secs(2));
    let sent = |sim: &mut Sim| sim.end(pair, Server).paths()[1].bytes_sent;
    let before = sent(&mut sim);
    for _ in 0..40 {
        Transfer::new(pair, Server, &[1000]).run(&mut sim);
        sim.run_for(Duration::from_millis(100));
    }
    (sent(&mut sim) - before) as f64 / 40_000.0
}

#[test]
fn the_scheduler_follows_its_policy() {
    let available = PathStatus::Available;
    assert!(share_of_slow_path("lowest-rtt", available) < 0.05);
    let in_turn = share_of_slow_path("round-robin", available);
    assert!((0.4..0.7).contains(&in_turn), "{in_turn}");
    assert!(share_of_slow_path("round-robin", PathStatus::Backup) < 0.05);
}

#[test]
fn cubic_in_a_plugin_is_within_a_tenth_of_the_native_one() {
    // Were the plugin not in charge, BBR would be several times faster under random loss.
    let mut cubic = TransportConfig::default();
    cubic.congestion(Algorithm::Bbr);
    cubic.extension(plugin("congestion").definition()).unwrap();
    let link = |megabits: u64, rtt, loss| Conditions {
        loss,
        ..Conditions::bottleneck(megabits * 1_000_000, Duration::from_millis(rtt))
    };
    for conditions in [link(10, 40, 0.0), link(10, 200, 0.0), link(50, 20, 0.01)] {
        let goodput = |config: &TransportConfig| {
            let mut sim = Sim::new(3, conditions);
            sim.server_config.transport_config(config.clone().into());
            let mut transfer = Transfer::new(sim.connect(), Server, &[1 << 40]);
            let time = Duration::from_secs(5);
            sim.run_with(time, |sim| _ = transfer.pump(sim));
            transfer.received() as f64
        };
        let ratio = goodput(&cubic) / goodput(&TransportConfig::default());
        println!("{ratio:.3} on {conditions:?}");
        assert!((0.9..1.1).contains(&ratio), "{ratio} on {conditions:?}");
    }
}

#[test]
fn a_message_waits_for_a_packet_that_the_handshake_does_not_share() {
    let (mut sim, plugin) = (Sim::new(1, Conditions::default()), plugin("datagram"));
    equip(&mut sim, &[&plugin], &[&plugin]);
    // With its Finished lost, the client's next packets follow a Handshake packet in their datagram.
    let client = sim.start();
    sim.run_for(Duration::from_millis(15));
    sim.up.tap(|_| false);
    sim.run_until(|sim| !sim.client.connections[&client].is_handshaking());
    sim.up.untap();
    let end = sim.client.connections.get_mut(&client).unwrap();
    let max = end
        .call_extension(sim.now, datagram::MAX_SIZE, &[])
        .unwrap()
        .0;
    let message = vec![7; max as usize];
    let again = end.poll_timeout().unwrap() + Duration::from_secs(1);
    end.handle_timeout(again);
    end.call_extension(again, datagram::SEND, &message).unwrap();
    sim.now = again;
    let pair = sim.establish(client);
    sim.run_for(Duration::from_secs(1));
    assert_eq!(
        messages(&mut sim, (pair, Server), datagram::NAME),
        [message]
    );
}
