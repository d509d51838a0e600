//! Streams and datagrams on connections that stay up.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbtide_proto::scheduler::Policy;
use ebbtide_proto::{
    ConnectionError, CryptoBackend, Dir, PathStatus, ReadError, SendDatagramError, Side, WhenFull,
};

use crate::net::{Setup, ms, settings};
use crate::traffic::{Traffic, noise, transfer};

#[test]
fn streams_of_any_size_arrive_with_either_back_end_and_any_record_size() {
    for backend in [CryptoBackend::AwsLc, CryptoBackend::Ring] {
        for size in [0, 1500, usize::MAX] {
            let records = settings(|config| config.record_size(size));
            let mut net = Setup::new()
                .transport(|config| config.crypto_backend(backend).tcpls(records))
                .connect(1);
            for from in [Side::Client, Side::Server] {
                transfer(&mut net, from, &[0, 1, 1166, 1167, 16_350, 16_351, 700_000]);
            }
            let stats = net.server().stats();
            let per_record = stats.paths[0].bytes_sent / stats.packets_sent;
            assert!(
                per_record as usize <= size.clamp(1200, 16_384) + 22,
                "{per_record}"
            );
        }
    }
}

#[test]
fn interleaved_streams_are_decrypted_into_their_own_buffers() {
    for sizes in [&[8 << 20][..], &[2 << 20; 4]] {
        let mut net = Setup::new()
            .transport(|config| config.crypto_backend(CryptoBackend::AwsLc))
            .connect(2);
        transfer(&mut net, Side::Server, sizes);
        let copied = net.client().stats().bytes_copied;
        assert!(copied < (8 << 20) / 100, "{copied} bytes were copied");
    }
}

#[test]
fn one_write_holds_as_many_records_as_fit() {
    let mut net = Setup::new().connect(2);
    Traffic::new(&mut net, Side::Server, &[1 << 20]).pump(&mut net);
    let now = net.now;
    let transmit = net.server().poll_transmit(now, &mut [0; 100_000]);
    assert_eq!(transmit.unwrap().len / 16_350, 6);
}

#[test]
fn every_scheduler_delivers_over_three_connections() {
    for (seed, &policy) in (0..).zip(Policy::ALL) {
        let mut net = Setup::new()
            .transport(|config| {
                config
                    .scheduler(policy)
                    .crypto_backend(CryptoBackend::AwsLc)
            })
            .connect(seed);
        (1..3).for_each(|route| _ = net.open(route, PathStatus::Available));
        transfer(&mut net, Side::Server, &[3 << 20, 100]);
        let stats = net.server().stats();
        let busy = stats
            .paths
            .iter()
            .filter(|path| path.bytes_sent > 300_000)
            .count();
        assert_eq!(
            busy,
            if policy == Policy::Backup { 1 } else { 3 },
            "{policy}"
        );
        assert_eq!(
            stats.stream_bytes_resent > 0,
            policy == Policy::Redundant,
            "{policy}"
        );
    }
}

#[test]
fn keys_are_updated_on_request_and_as_they_wear() {
    let mut net = Setup::new().connect(3);
    net.client().force_key_update();
    transfer(&mut net, Side::Server, &[100_000]);
    assert_eq!(
        [
            net.client().stats().key_updates,
            net.server().stats().key_updates
        ],
        [2, 2]
    );

    let mut net = Setup::new()
        .transport(|config| config.key_update_interval(5))
        .connect(3);
    transfer(&mut net, Side::Server, &[1 << 20]);
    assert!(net.client().stats().key_updates >= 10);
}

#[test]
fn datagrams_arrive_in_order_up_to_the_record_size() {
    let mut net = Setup::new().connect(4);
    let largest = net.client().max_datagram_size().unwrap();
    assert_eq!(largest, 16_379);
    let sizes = [0, 1, 2, largest, 600, 3];
    for len in sizes {
        net.client()
            .send_datagram(noise(len), WhenFull::Block, None)
            .unwrap();
    }
    let refused = net
        .client()
        .send_datagram(noise(largest + 1), WhenFull::Block, None);
    assert_eq!(refused, Err(SendDatagramError::TooLarge));
    net.wait(ms(50));
    let arrived: Vec<_> = std::iter::from_fn(|| net.server().read_datagram()).collect();
    assert_eq!(arrived, sizes.map(noise));
}

#[test]
fn records_shrink_in_mid_transfer_and_a_datagram_that_no_longer_fits_is_dropped() {
    let mut net = Setup::new().connect(4);
    let mut traffic = Traffic::new(&mut net, Side::Server, &[4 << 20]);
    traffic.pump_for(&mut net, ms(5));
    for len in [9000, 1000] {
        net.server()
            .send_datagram(noise(len), WhenFull::Block, None)
            .unwrap();
    }
    net.server().set_record_size(1500);
    let before = net.server().stats();
    traffic.finish(&mut net);
    let after = net.server().stats();
    let bytes = after.paths[0].bytes_sent - before.paths[0].bytes_sent;
    let per_record = bytes / (after.packets_sent - before.packets_sent);
    assert!(
        bytes > 1 << 20 && per_record <= 1522,
        "{bytes} {per_record}"
    );
    let arrived: Vec<_> = std::iter::from_fn(|| net.client().read_datagram()).collect();
    assert_eq!(arrived, [noise(1000)]);
}

#[test]
fn a_reset_stream_never_looks_whole() {
    let mut net = Setup::new().connect(5);
    let id = net.client().streams().open(Dir::Uni).unwrap();
    net.client().streams().write(id, &[1; 50_000]).unwrap();
    net.wait(ms(2));
    net.client().streams().reset(id, 9u32.into()).unwrap();
    net.wait(ms(50));
    assert_eq!(
        net.server().streams().fill(id),
        Err(ReadError::Reset(9u32.into()))
    );
}

#[test]
fn a_small_send_buffer_does_not_wait_for_delayed_acknowledgements() {
    let mut net = Setup::new()
        .transport(|config| config.send_buffer(4000))
        .connect(6);
    let took = transfer(&mut net, Side::Client, &[400_000]);
    assert!(took < ms(100 * 5), "{took:?}");
}

#[test]
fn a_graceful_close_delivers_first_and_carries_its_reason() {
    let mut net = Setup::new().connect(7);
    let mut traffic = Traffic::new(&mut net, Side::Client, &[300_000]);
    traffic.pump(&mut net);
    let deadline = net.now + ms(1000);
    net.client()
        .close_when_delivered(7u32.into(), b"done", deadline);
    let ConnectionError::ApplicationClosed(close) = net.ending(Side::Server) else {
        panic!("another ending");
    };
    assert_eq!(
        (close.error_code, &*close.reason),
        (7u32.into(), &b"done"[..])
    );
    assert!(net.client().is_delivered() && traffic.pump(&mut net));
}

#[test]
fn heartbeats_do_not_keep_a_session_from_idling_but_keep_alives_do() {
    let idle = Some(Duration::from_secs(5));
    let quick = || settings(|config| config.user_timeout(Some(ms(300))));
    let mut net = Setup::new()
        .transport(|config| config.max_idle_timeout(idle).tcpls(quick()))
        .connect(8);
    let took = net.until("the end", |net| net.client().close_reason().is_some());
    assert!((ms(4900)..ms(5100)).contains(&took), "{took:?}");
    assert_eq!(
        net.wires.len(),
        1,
        "an idle connection was taken for a lost one"
    );

    let setup = Setup::new().transport(|config| {
        config
            .max_idle_timeout(idle)
            .keep_alive_interval(Some(ms(60_000)))
    });
    let mut net = setup.connect(8);
    net.wait(Duration::from_secs(20));
    assert_eq!(net.server().close_reason(), None);
    assert_eq!(net.server().stats().receive_memory, 0);
}

#[derive(Clone, Default)]
struct Trace(Arc<Mutex<Vec<u8>>>);

impl Write for Trace {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_trace_accounts_for_every_stream_byte_and_every_join() {
    let trace = Trace::default();
    let out = trace.clone();
    let setup = Setup::new().transport(|config| {
        config.qlog(move |side, _| (side == Side::Client).then(|| Box::new(out.clone()) as _))
    });
    let mut net = setup.connect(9);
    net.open(1, PathStatus::Available);
    transfer(&mut net, Side::Server, &[200_000]);

    let text = String::from_utf8(trace.0.lock().unwrap().clone()).unwrap();
    let parse = |record| serde_json::from_str::<serde_json::Value>(record).unwrap();
    let events: Vec<_> = text.split('\x1e').skip(1).map(parse).collect();
    let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
    let frames = named("tcpls:record_received")
        .flat_map(|event| event["data"]["frames"].as_array().unwrap());
    let streams = frames.filter(|frame| frame["frame_type"] == "stream");
    assert_eq!(
        streams
            .map(|frame| frame["raw"]["payload_length"].as_u64().unwrap())
            .sum::<u64>(),
        200_000
    );
    assert_eq!(named("tcpls:connection_joined").count(), 1);
    assert!(named("tcpls:record_sent").count() > 0);
}
