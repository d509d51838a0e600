//! Forward erasure correction.

use std::time::Duration;

use bytes::Bytes;
use ebbtide_plugin::shipped;
use ebbtide_proto::Side::{Client, Server};
use ebbtide_proto::{Version, WhenFull};
use ebbtide_sim::{Conditions, Sim, Transfer};

use crate::support::*;

const SCHEMES: [&str; 4] = [
    "code=rlc window=sliding",
    "code=rlc window=block",
    "code=xor window=sliding",
    "code=xor window=block",
];

#[test]
fn a_lost_tail_is_rebuilt_and_not_sent_again_but_still_counts_as_loss() {
    for (version, code) in VERSIONS.into_iter().flat_map(|v| [(v, "rlc"), (v, "xor")]) {
        let (mut sim, pair) = connect(1, version, &[&plugin(&format!("fec code={code}"))]);
        let before = sim.end(pair, Server).stats();
        // The last two of five packets.
        drop_large(&mut sim, &[3, 4]);
        let start = sim.now;
        Transfer::new(pair, Server, &[6500]).run(&mut sim);
        assert!(sim.now - start < Duration::from_millis(20), "{code}");
        sim.run_for(Duration::from_secs(1));

        assert_eq!(sim.end(pair, Client).stats().packets_recovered, 2);
        let after = sim.end(pair, Server).stats();
        assert_eq!(after.stream_bytes_resent, 0);
        assert_eq!(after.packets_lost - before.packets_lost, 2);
        assert_eq!(after.false_losses, 0);
        assert!(after.paths[0].congestion_window < before.paths[0].congestion_window);
    }
}

#[test]
fn a_late_original_is_a_duplicate_of_the_packet_that_was_rebuilt() {
    let (mut sim, pair) = connect(1, Version::Reverso, &[&plugin("fec protect=all")]);
    let (held, keep) = std::sync::mpsc::channel();
    let mut is_first = true;
    sim.down.tap(move |datagram| {
        !std::mem::take(&mut is_first) || held.send(datagram.clone()).is_err()
    });
    let once = Bytes::from_static(b"once");
    let server = sim.end(pair, Server);
    server
        .send_datagram(once.clone(), WhenFull::Block, None)
        .unwrap();
    sim.run_for(Duration::from_millis(100));
    assert_eq!(sim.end(pair, Client).read_datagram(), Some(once));

    let dropped = sim.end(pair, Client).stats().packets_dropped;
    sim.down.inject(sim.now, keep.recv().unwrap());
    sim.run_for(Duration::from_millis(100));
    assert_eq!(sim.end(pair, Client).read_datagram(), None);
    assert_eq!(sim.end(pair, Client).stats().packets_dropped, dropped + 1);
}

#[test]
fn an_acknowledgement_in_a_rebuilt_packet_gives_no_rtt_sample() {
    let (mut sim, pair) = connect(1, Version::V1, &[&plugin("fec protect=all")]);
    let send = |sim: &mut Sim, side| {
        let end = sim.end(pair, side);
        end.send_datagram(vec![0; 500].into(), WhenFull::Block, None)
            .unwrap();
    };
    let rtt = sim.end(pair, Client).rtt();
    send(&mut sim, Client);
    sim.run_until(|sim| sim.end(pair, Server).read_datagram().is_some());
    // The answer carries the acknowledgement, and nothing else that could gets through.
    sim.up.tap(|_| false);
    drop_large(&mut sim, &[0]);
    send(&mut sim, Server);
    sim.run_until(|sim| sim.end(pair, Client).stats().packets_recovered == 1);
    assert_eq!(sim.end(pair, Client).rtt(), rtt);
    assert!(sim.end(pair, Client).paths()[0].bytes_in_flight < 1000);
}

#[test]
fn every_scheme_rebuilds_datagrams_of_the_largest_size() {
    for (version, scheme) in VERSIONS.into_iter().cycle().zip(SCHEMES) {
        let fec = plugin(&format!("fec protect=all {scheme}"));
        let (mut sim, pair) = connect(1, version, &[&fec]);
        drop_large(&mut sim, &[3, 40, 77]);
        let server = sim.end(pair, Server);
        let size = server.max_datagram_size().unwrap();
        for fill in 0..100 {
            let datagram = vec![fill; size].into();
            server
                .send_datagram(datagram, WhenFull::Block, None)
                .unwrap();
        }
        sim.run_for(Duration::from_secs(2));
        let mut arrived: Vec<_> =
            std::iter::from_fn(|| sim.end(pair, Client).read_datagram()).collect();
        arrived.sort();
        let expected = (0..100).map(|fill| vec![fill; size]);
        assert!(arrived.into_iter().eq(expected), "{scheme}");
        assert!(sim.end(pair, Client).stats().packets_recovered > 0);
    }
}

#[test]
fn a_linear_code_rebuilds_as_many_packets_as_it_has_repair_symbols() {
    let fec = plugin("fec protect=all window=block");
    let (mut sim, pair) = connect(1, Version::Reverso, &[&fec]);
    drop_large(&mut sim, &[0, 1, 2, 5, 7]);
    for _ in 0..25 {
        let server = sim.end(pair, Server);
        server
            .send_datagram(vec![1; 1000].into(), WhenFull::Block, None)
            .unwrap();
    }
    sim.run_for(Duration::from_secs(2));
    assert_eq!(sim.end(pair, Client).stats().packets_recovered, 5);
}

#[test]
fn data_stays_intact_whatever_the_network_does() {
    let conditions = Conditions {
        loss: 0.1,
        reorder: 0.1,
        duplicate: 0.03,
        corrupt: 0.02,
        ..Conditions::default()
    };
    for seed in 0..16 {
        let (scheme, protect) = (SCHEMES[seed % 4], ["all", "end"][seed / 8]);
        let fec = plugin(&format!("fec protect={protect} {scheme}"));
        let mut sim = Sim::new(seed as u64, conditions);
        sim.client_config.versions(&[VERSIONS[seed / 4 % 2]]);
        equip(&mut sim, &[&fec], &[&fec]);
        let pair = sim.connect();
        let mut transfers = SIDES
            .map(|side| Transfer::new(pair, side, &[150_000, 20_000, 1, 0]).erratic(seed as u64));
        sim.run_until(|sim| transfers.each_mut().map(|one| one.pump(sim)) == [true; 2]);
        let recovered = SIDES.map(|side| sim.end(pair, side).stats().packets_recovered);
        assert!(protect == "end" || recovered[0] > 3 && recovered[1] > 3);
    }
}

#[test]
fn protecting_the_end_adds_little_to_a_long_stream() {
    let sent = |plugins: &[_]| {
        let (mut sim, pair) = connect(1, Version::Reverso, plugins);
        Transfer::new(pair, Server, &[2_000_000]).run(&mut sim);
        sim.end(pair, Server).paths()[0].bytes_sent as f64
    };
    let plain = sent(&[]);
    let (end, all) = (sent(&[&plugin("fec")]), sent(&[&plugin("fec protect=all")]));
    assert!(
        end / plain < 1.02 && (1.2..1.27).contains(&(all / plain)),
        "{plain} {end} {all}"
    );
}

#[test]
fn only_the_last_flights_of_a_stream_leave_room_for_repair() {
    let fec = plugin("fec");
    // The stream bytes in a first flight, which the initial window bounds.
    let first_flight = |plugins: &[_], size| {
        let (mut sim, pair) = connect(1, Version::Reverso, plugins);
        Transfer::new(pair, Server, &[size]).pump(&mut sim);
        sim.run_for(Duration::from_millis(1));
        sim.end(pair, Server).stats().stream_bytes_sent
    };
    let unused = |size| first_flight(&[], size) - first_flight(&[&fec], size);
    // The plugin learns from the first packet that more follows.
    assert_eq!(unused(60_000), 37);
    assert!(unused(20_000) >= 7 * 37);
}

#[test]
fn a_retransmission_goes_before_the_repair_symbols_that_wait_for_the_window() {
    let (mut sim, pair) = connect(1, Version::Reverso, &[&plugin("fec repair=16")]);
    // The data fills the window. Its first packet is soon known to be lost, and its last is not.
    let window = sim.end(pair, Server).paths()[0].congestion_window as usize / 1452;
    // The second flight loses its second packet, which must not be the only copy of the first.
    drop_large(&mut sim, vec![0, window - 1, window + 1].leak());
    let start = sim.now;
    Transfer::new(pair, Server, &[window as u64 * 1372]).run(&mut sim);
    assert_eq!(sim.now - start, Duration::from_millis(30));
    assert_eq!(sim.end(pair, Client).stats().packets_recovered, 1);
}

/// More would have to be cleared, or mapped, for every connection.
#[test]
fn it_starts_with_one_page_of_memory() {
    let types = wasmparser::validate(shipped::FEC).unwrap();
    assert_eq!(types.as_ref().memory_at(0).initial, 1);
}

#[test]
fn a_malformed_frame_is_blamed_on_the_peer() {
    for (frame_type, len) in [("0xebb71dea", 5), ("0xebb71dea", 60), ("0xebb71deb", 13)] {
        let hooks = [
            (
                "x.send external",
                &*format!(
                    "(call $reserve_frame (i64.const {frame_type}) (i32.const {len})) (i64.const 0)"
                ),
            ),
            (
                &*format!("write_frame replace {frame_type}"),
                &*format!("(call $output (i32.const 0) (i32.const {len})) (i64.const 0)"),
            ),
        ];
        let impostor = written("impostor", "wire = 'fec/1'", &hooks);
        let mut sim = Sim::new(1, Conditions::default());
        equip(&mut sim, &[&impostor], &[&plugin("fec")]);
        let pair = sim.connect();
        call(&mut sim, (pair, Client), "x.send", &[]);
        sim.run_for(Duration::from_millis(100));
        let reason = sim.end(pair, Server).close_reason().unwrap().to_string();
        assert!(reason.contains("PROTOCOL_VIOLATION: a frame that its extension refuses"));
    }
}

#[test]
fn well_formed_frames_that_cost_the_most_do_not_make_it_trap() {
    let reserve = |id| {
        format!(
        "(global.set $count (i64.extend_i32_u (call $input (i32.const 0) (i32.const 0) (i32.const 999))))
        (call $reserve_frame (i64.const {id}) (i32.wrap_i64 (global.get $count))) (i64.const 0)"
    )
    };
    let write = "(call $output (i32.const 0) (i32.wrap_i64 (global.get $count))) (i64.const 0)";
    let hooks = [
        ("x.repair external", &*reserve("0xebb71dea")),
        ("write_frame replace 0xebb71dea", write),
        ("process_frame replace 0xebb71deb", "(i64.const 0)"),
    ];
    let mut sim = Sim::new(1, Conditions::default());
    sim.client_config.versions(&[Version::V1]);
    equip(
        &mut sim,
        &[&written("x", "wire = 'fec/1'", &hooks)],
        &[&plugin("fec")],
    );
    let pair = sim.connect();
    sim.run_for(Duration::from_secs(1));
    let mut send = |newest: u64, mask: u64, symbol: &[u8]| {
        let body = [
            &[0; 4][..],
            &newest.to_be_bytes(),
            &mask.to_be_bytes(),
            &[0; 2],
            symbol,
        ];
        call(&mut sim, (pair, Client), "x.repair", &body.concat());
        sim.run_for(Duration::from_millis(1));
    };
    // Twice, a chain of equal packets that its last link releases all at once: first a PING each,
    // and then a RECOVERED frame of 64 names.
    let names = [
        &[0x03, 0x0a, 0xc0, 0, 0, 0, 0xeb, 0xb7, 0x1d, 0xeb, 0x43, 0][..],
        &[0; 768],
    ];
    for (first, symbol) in [(1000, &[0, 1, 1][..]), (2000, &names.concat())] {
        (1..24).for_each(|link| send(first + link, 0b11, &[0, 0]));
        send(first, 1, symbol);
    }
    sim.run_for(Duration::from_millis(30));
    assert_eq!(sim.end(pair, Server).close_reason(), None);
    assert_eq!(sim.end(pair, Server).stats().packets_recovered, 48);
}
