//! Streams and datagrams inside PSP, and what the wire shows of them.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ebbtide_proto::psp::{Config, Device, Status};
use ebbtide_proto::{Dir, Side, Version, WhenFull};
use ebbtide_sim::{Conditions, Transfer, content};

use crate::support::{Net, SECOND, SIDES, is_psp, master_key, open, spi, statuses};

#[test]
fn a_gibibyte_survives_rotations_loss_and_reordering_and_a_master_key_reads_it() {
    const SIZE: u64 = 1 << 30;
    let conditions = Conditions {
        delay: Duration::from_micros(100),
        mtu: 8972,
        loss: 0.01,
        reorder: 0.02,
        reorder_delay: Duration::from_micros(300),
        ..Conditions::default()
    };
    let mut net = Net::new(Version::Reverso, Config::default(), conditions);
    let pair = net.connect();
    let (samples, mut spis) = (Rc::new(RefCell::new(Vec::new())), HashSet::new());
    let seen = samples.clone();
    net.sim.down.tap(move |datagram| {
        assert!(is_psp(datagram));
        if datagram.data.len() > 8000 && spis.insert(spi(datagram)) {
            seen.borrow_mut().push(datagram.data.clone());
        }
        true
    });
    let mut transfer = Transfer::new(pair, Side::Server, &[SIZE]);
    for eighth in 1..8 {
        net.sim
            .run_until(|sim| transfer.pump(sim) || transfer.received() >= eighth * SIZE / 8);
        SIDES.into_iter().for_each(|side| net.rotate(side));
    }
    transfer.run(&mut net.sim);

    let [client, server] = SIDES.map(|side| net.sim.end(pair, side).stats());
    assert_eq!(
        (transfer.received(), client.psp.unwrap().rotations),
        (SIZE, 7)
    );
    assert!(server.packets_lost > 1000 && server.false_losses > 0);
    assert!(client.psp.unwrap().bytes_received > SIZE);
    assert_eq!(
        client.psp.unwrap().rejected() + server.psp.unwrap().rejected(),
        0
    );

    assert_eq!(samples.borrow().len(), 8);
    let id = transfer.streams()[0];
    let period = [
        content(id, 0, usize::MAX),
        content(id, content(id, 0, usize::MAX).len() as u64, usize::MAX),
    ]
    .concat();
    for (generation, packet) in (0..).zip(samples.take()) {
        assert_eq!(
            open(&master_key(Side::Client, generation + 2), &packet),
            None
        );
        let plain = open(&master_key(Side::Client, generation), &packet).unwrap();
        // After the PSP, UDP and QUIC headers comes the data itself, with no second encryption.
        // A packet that only probed the MTU has none.
        let data = &plain[16 + 8 + 17..][..32];
        assert!(
            period.windows(32).any(|window| window == data) || generation == 0 && data == [0; 32]
        );
    }
}

#[test]
fn every_layout_delivers_whatever_the_network_does() {
    let conditions = Conditions {
        loss: 0.03,
        reorder: 0.03,
        duplicate: 0.03,
        corrupt: 0.03,
        ..Conditions::default()
    };
    for mut net in Net::all(conditions) {
        let pair = net.connect();
        let sizes = [1 << 20, 0, 1, 300_000, 1400, 700_000];
        let [mut up, mut down] = SIDES.map(|side| Transfer::new(pair, side, &sizes).erratic(3));
        net.sim.run_until(|sim| up.pump(sim) & down.pump(sim));
        for side in SIDES {
            let counters = net.counters(pair, side);
            assert!(counters.replays > 0 && counters.authentication_failures > 0);
            assert!(counters.bytes_received > 2_000_000 && counters.bytes_sent > 2_000_000);
        }
    }
}

#[test]
fn damage_within_a_run_spoils_no_data_around_it() {
    for mut net in Net::all(Conditions::default()) {
        let (pair, mut count) = (net.connect(), 0);
        net.sim.down.tap(move |datagram| {
            count += 1;
            let at = 16 + count % (datagram.data.len() - 16);
            datagram.data[at] ^= u8::from(count % 97 == 0);
            true
        });
        Transfer::new(pair, Side::Server, &[4 << 20]).run(&mut net.sim);
        assert!(net.counters(pair, Side::Client).authentication_failures > 20);
    }
}

#[test]
fn clear_headers_keep_the_receive_free_of_copies_and_encrypted_ones_nearly() {
    for mtu in [1472, 65_487] {
        let nets = Net::all(Conditions {
            mtu,
            ..Conditions::default()
        });
        for (mut net, percent) in nets.zip([6, 1, 6]) {
            let pair = net.connect();
            Transfer::new(pair, Side::Server, &[8 << 20]).run(&mut net.sim);
            let before = net.sim.end(pair, Side::Client).stats().bytes_copied;
            Transfer::new(pair, Side::Server, &[32 << 20]).run(&mut net.sim);
            let copied = net.sim.end(pair, Side::Client).stats().bytes_copied - before;
            assert!(
                copied < percent * (32 << 20) / 100,
                "{copied} at an MTU of {mtu}"
            );
        }
    }
}

#[test]
fn headers_are_clear_only_if_both_ends_ask() {
    for asking in [&[][..], &[Side::Client], &[Side::Server], &SIDES] {
        let mut net = Net::plain();
        let [client, server] = SIDES.map(|side| {
            let config = *Config::default()
                .aes256(false)
                .clear_header(asking.contains(&side));
            ebbtide_proto::TransportConfig::default()
                .psp(Some(config))
                .clone()
                .into()
        });
        net.sim.client_config.transport_config(client);
        net.sim.server_config.transport_config(server);
        let pair = net.connect();
        let capture = net.capture(Side::Client);
        let mut transfer = Transfer::new(pair, Side::Server, &[100_000]);
        transfer.run(&mut net.sim);

        let (id, mut packets) = (transfer.streams()[0], capture.take());
        packets.retain(|datagram| (1400..=1472).contains(&datagram.data.len()));
        let wire = &packets[20].data;
        let plain = open(&master_key(Side::Client, 0), wire).unwrap();
        let field = |at: usize, len: usize| {
            plain[at..][..len]
                .iter()
                .fold(0, |n, b| n << 8 | u64::from(*b))
        };
        assert_eq!([field(16, 2), field(18, 2)], [1000, 50_000]);
        assert_eq!((field(20, 2), plain[24]), (plain.len() as u64 - 16, 0x40));
        if asking.len() < 2 {
            assert_eq!(wire[..4], [17, 1, 0, 1]);
            continue;
        }
        assert_eq!(
            (&wire[..4], &wire[..56]),
            (&[17, 1, 10, 1][..], &plain[..56])
        );
        assert_eq!(field(41, 4), u64::from(id));
        assert_eq!(plain[56..][..1000], content(id, field(45, 8), 1000));
        assert_ne!(wire[56..][..1000], plain[56..][..1000]);
    }
}

#[test]
fn the_largest_datagram_fits_before_the_move_and_after_it() {
    for mut net in Net::all(Conditions {
        mtu: 1200,
        ..Conditions::default()
    }) {
        let pair = net.sim.connect();
        let size = net.sim.end(pair, Side::Client).max_datagram_size().unwrap();
        net.sim.run_for(SECOND);
        assert_eq!(statuses(&mut net.sim, pair), [Status::Active; 2]);
        for side in SIDES {
            let (end, data) = (net.sim.end(pair, side), Bytes::from(vec![7; size]));
            assert_eq!(end.max_datagram_size(), Some(size));
            end.send_datagram(data.clone(), WhenFull::Block, None)
                .unwrap();
            net.sim.run_for(SECOND);
            assert_eq!(net.sim.end(pair, !side).read_datagram(), Some(data));
        }
    }
}

#[test]
fn early_data_is_ordinary_quic_and_the_rest_follows_in_psp() {
    let mut net = Net::plain();
    net.sim.client_config.early_data(true);
    net.sim.server_config.early_data(true);
    net.connect();
    let capture = net.capture(Side::Server);
    let client = net.sim.start();
    let streams = net
        .sim
        .client
        .connections
        .get_mut(&client)
        .unwrap()
        .streams();
    let id = streams.open(Dir::Bi).unwrap();
    streams.write(id, b"early").unwrap();
    let pair = net.sim.establish(client);
    let server = net.sim.end(pair, Side::Server);
    assert!(server.handshake_info().unwrap().early_data_accepted);
    assert_eq!(server.streams().accept(Dir::Bi), Some(id));
    assert_eq!(
        server.streams().read_chunk(id, 9).unwrap().unwrap(),
        "early"
    );
    assert!(!capture.take().iter().any(is_psp));
    net.exchange(pair, 1 << 20);
    assert_eq!(statuses(&mut net.sim, pair), [Status::Active; 2]);
    assert_eq!(net.devices[0].generation(), 0);
}

#[test]
fn a_close_travels_in_psp() {
    for side in SIDES {
        let mut net = Net::plain();
        let (pair, now) = (net.connect(), net.sim.now);
        let capture = net.capture(!side);
        net.sim.end(pair, side).close(now, 7u32.into(), b"done");
        net.sim.run_for(SECOND);
        let reason = net.sim.end(pair, !side).close_reason().unwrap().to_string();
        let host = [&net.sim.client, &net.sim.server][side as usize];
        assert!(host.endpoint.psp_counters().packets_received > 0);
        assert!(
            reason.contains("done") && capture.take().iter().all(is_psp),
            "{reason}"
        );
    }
}

#[test]
fn nothing_depends_on_runs_or_on_landing() {
    let config = *Config::default().clear_header(true);
    for (config, traced) in [(config, true), (config, false), (Config::default(), true)] {
        let mut net = Net::plain();
        net.sim.client.receive_buffer = None;
        net.sim.transport(|transport| match traced {
            true => transport
                .psp(Some(config))
                .qlog(|_, _| Some(Box::new(std::io::sink()))),
            false => transport.psp(Some(config)).always_decrypt_in_place(true),
        });
        let pair = net.connect();
        net.exchange(pair, 500_000);
        assert!(net.counters(pair, Side::Client).bytes_received > 500_000);
    }
}
