//! Sessions whose TCP connections are cut.

use std::time::Duration;

use ebbtide_proto::scheduler::Policy;
use ebbtide_proto::tcpls::Notice;
use ebbtide_proto::{ConnectionError, CryptoBackend, PathStatus, Side};

use crate::net::{Fault, Net, Setup, ms, settings};
use crate::traffic::{Traffic, transfer};

const FAULTS: [Fault; 4] = [Fault::Reset, Fault::End, Fault::Silence, Fault::Corruption];

fn impatient() -> Setup {
    Setup::new().tcpls(|config| config.user_timeout(Some(ms(250))))
}

fn losses(net: &Net) -> usize {
    net.count(Side::Client, |notice| {
        matches!(notice, Notice::Lost(..) | Notice::JoinFailed(..))
    })
}

/// Returns how many connections were lost.
fn cut_at_random(seed: u64) -> usize {
    let mut rng = fastrand::Rng::with_seed(seed);
    let records = settings(|config| {
        config
            .user_timeout(Some(ms(100)))
            .record_size(rng.usize(..20_000))
    });
    let setup = Setup::new().transport(|config| {
        config
            .tcpls(records)
            .scheduler(*rng.choice(Policy::ALL).unwrap())
            .crypto_backend(
                [CryptoBackend::AwsLc, CryptoBackend::Ring][usize::from(seed.is_multiple_of(4))],
            )
            .initial_stream_window(rng.u64(5000..300_000))
            .key_update_interval(rng.u64(1..200))
    });
    let mut net = setup.connect(seed);
    for route in 1..rng.u8(1..4) {
        net.open(
            route,
            [PathStatus::Available, PathStatus::Backup][rng.usize(..2)],
        );
    }
    let mut sizes = || {
        [
            rng.usize(..400_000),
            rng.usize(..200_000),
            rng.usize(..3000),
            0,
        ]
    };
    let mut traffic =
        [Side::Client, Side::Server].map(|from| Traffic::new(&mut net, from, &sizes()));
    let (mut cuts, mut doomed) = (6, 0);
    net.until(&format!("seed {seed}"), |net| {
        // Joins are cut too, from their handshake's first byte on.
        while cuts > 0 && doomed < net.wires.len() {
            let side = [Side::Client, Side::Server][rng.usize(..2)];
            let reach = [4000, 150_000, 150_000][rng.usize(..3)];
            net.wires[doomed].fault = Some((side, rng.usize(..reach), rng.choice(FAULTS).unwrap()));
            (cuts, doomed) = (cuts - 1, doomed + 1);
        }
        assert_eq!(net.client().close_reason(), None, "seed {seed}");
        let arrived = traffic.each_mut().map(|traffic| traffic.pump(net));
        arrived == [true; 2] && net.client().is_delivered() && net.server().is_delivered()
    });
    losses(&net)
}

#[test]
fn streams_arrive_exactly_once_wherever_connections_are_cut() {
    let lost: usize = (0..200).map(cut_at_random).sum();
    assert!(lost > 400, "only {lost} connections were lost");
}

#[test]
fn a_cut_at_every_offset_of_a_few_records_loses_nothing() {
    let setup = Setup::new().transport(|config| config.crypto_backend(CryptoBackend::AwsLc));
    let mut net = setup.connect(1);
    for offset in 0..700 {
        net.wires.last_mut().unwrap().fault = Some((Side::Client, offset, FAULTS[offset % 2]));
        transfer(&mut net, Side::Server, &[10, 600, 100]);
        net.wait(ms(15));
        assert_eq!(losses(&net), offset + 1);
        net.wires.retain(|wire| wire.is_live());
    }
}

#[test]
fn a_standby_takes_over_at_once_after_a_reset_and_after_the_timeout_on_silence() {
    for (fault, stall) in [
        (Fault::Reset, ms(0)..ms(30)),
        (Fault::Silence, ms(230)..ms(280)),
    ] {
        let mut net = impatient().connect(2);
        net.open(1, PathStatus::Backup);
        net.wires[0].fault = Some((Side::Client, 500_000, fault));
        let mut traffic = Traffic::new(&mut net, Side::Server, &[2 << 20]);
        traffic.finish(&mut net);
        assert!(
            stall.contains(&traffic.longest_stall),
            "{fault:?}: {:?}",
            traffic.longest_stall
        );
    }
}

#[test]
fn data_that_arrived_is_not_sent_again_for_want_of_acknowledgements() {
    let mut net = Setup::new().connect(10);
    net.wires[0].deaf = Some(Side::Server);
    transfer(&mut net, Side::Server, &[500_000]);
    net.wires[0].fault = Some((Side::Client, 0, Fault::Reset));
    net.until("the server to know", |net| net.server().is_delivered());
    let resent = net.server().stats().stream_bytes_resent;
    assert!(resent < 150_000, "{resent}");
}

#[test]
fn a_pure_receiver_notices_silence_while_idle() {
    let mut net = impatient().connect(3);
    net.wait(Duration::from_secs(2));
    assert_eq!(losses(&net), 0);
    net.wires[0].fault = Some((Side::Client, 0, Fault::Silence));
    assert!(net.until("the loss", |net| losses(net) == 1) <= ms(250));
    transfer(&mut net, Side::Server, &[1000]);
}

#[test]
fn rotating_outages_on_four_paths_are_survived() {
    let mut net = impatient().connect(4);
    (1..4).for_each(|route| _ = net.open(route, PathStatus::Available));
    net.rate = 2000;
    let mut traffic = Traffic::new(&mut net, Side::Server, &[12 << 20]);
    for working in (0..4).cycle().take(8) {
        net.dark = (0..4).filter(|route| *route != working).collect();
        traffic.pump_for(&mut net, ms(1200));
    }
    traffic.finish(&mut net);
    assert!(
        traffic.longest_stall < ms(600),
        "{:?}",
        traffic.longest_stall
    );
}

#[test]
fn without_failover_a_lost_connection_ends_the_session() {
    let mut net = Setup::new()
        .tcpls(|config| config.failover(false))
        .connect(5);
    net.open(1, PathStatus::Backup);
    net.wires[0].fault = Some((Side::Client, 100_000, Fault::Reset));
    let mut traffic = Traffic::new(&mut net, Side::Server, &[1 << 20]);
    net.until("the end", |net| {
        traffic.pump(net) || net.server().close_reason().is_some()
    });
    assert!(matches!(net.ending(Side::Server), ConnectionError::Tcp(_)));
    assert!(matches!(
        net.ending(Side::Client),
        ConnectionError::ConnectionClosed(_)
    ));
    assert!(!net.server().is_delivered() && !traffic.pump(&mut net));
}

#[test]
fn failover_can_be_switched_off_and_on_in_mid_transfer() {
    let mut net = impatient().connect(6);
    let mut traffic = Traffic::new(&mut net, Side::Server, &[4 << 20]);
    for enabled in [false, true] {
        let now = net.now;
        net.client().set_failover(now, enabled);
        traffic.pump_for(&mut net, ms(80));
        assert_eq!(net.server().has_failover(), enabled);
        assert_eq!(net.notices[1].last(), Some(&Notice::Failover(enabled)));
    }
    net.wires[0].fault = Some((Side::Client, 777, Fault::Reset));
    traffic.finish(&mut net);
    assert_eq!(losses(&net), 1);
}

#[test]
fn a_server_that_has_forgotten_the_session_resets_it() {
    // A dark path is never refused, so there the tokens run out.
    for has_dark_path in [false, true] {
        let mut net = impatient().connect(7);
        if has_dark_path {
            net.open(1, PathStatus::Backup);
            net.dark = vec![1];
        }
        net.sessions[1] = None;
        net.wires[0].fault = Some((Side::Client, 0, Fault::Reset));
        assert_eq!(net.ending(Side::Client), ConnectionError::Reset);
    }
}

#[test]
fn a_session_whose_last_connection_is_lost_while_it_drains_still_ends() {
    let mut net = Setup::new()
        .transport(|config| config.max_idle_timeout(None))
        .connect(9);
    net.open(1, PathStatus::Available);
    net.dark = vec![0, 1];
    let now = net.now;
    net.server().close_path(now, 0.into()).unwrap();
    net.wait(Duration::from_secs(30));
    assert!(matches!(
        net.ending(Side::Server),
        ConnectionError::TimedOut(_)
    ));
}

#[test]
fn a_session_with_no_path_ends_even_without_an_idle_timeout() {
    let mut net = Setup::new()
        .transport(|config| config.max_idle_timeout(None))
        .connect(8);
    net.dark = vec![0];
    net.wait(Duration::from_secs(30));
    for side in [Side::Client, Side::Server] {
        assert!(matches!(net.ending(side), ConnectionError::TimedOut(_)));
    }
}
