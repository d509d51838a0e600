//! The datagrams of `forward` and `vpn`, with any context ID and number, on a live tunnel.

#![no_main]
#![allow(dead_code, unexpected_cfgs)]

#[path = "../../crates/ebbtide-cli/src/tunnel/datagram.rs"]
mod datagram;
#[path = "../../crates/ebbtide-cli/src/limits.rs"]
mod limits;
#[path = "../../crates/ebbtide-cli/src/tunnel/order.rs"]
mod order;
#[path = "../../crates/ebbtide-cli/src/tuning.rs"]
mod tuning;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ebbtide_fuzz::requests::{self, Proxy};
use ebbtide_fuzz::{MIB, plant, script, steps, within};
use ebbtide_h3::Capsule;

use self::datagram::Arrival;

const TAKES_NUMBERED: u64 = 0xebb7_1dfa;

// Stand-ins for the tool's counters.
enum Dropped {
    MalformedCapsule,
    MalformedPacket,
    Undeliverable,
    Queued,
}

#[derive(Default)]
struct Status(AtomicUsize);

impl Status {
    fn count(&self, _: Dropped, number: usize) {
        self.0.fetch_add(number, Relaxed);
    }
}

/// What a second parser makes of the datagrams.
#[derive(Default)]
struct Expected {
    is_agreed: bool,
    numbers: BTreeSet<[u8; 2]>,
    /// How often each must come out, and how often it may: a number's second use can be dropped.
    payloads: BTreeMap<Vec<u8>, (usize, usize)>,
    malformed: usize,
}

impl Expected {
    fn note(&mut self, mut datagram: &[u8]) {
        let (is_due, payload) = match (requests::take_varint(&mut datagram), datagram) {
            (Some(0), payload) => (true, payload),
            (Some(2), [high, low, payload @ ..]) if self.is_agreed => {
                (self.numbers.insert([*high, *low]), payload)
            }
            _ => return self.malformed += 1,
        };
        let (least, most) = self.payloads.entry(payload.to_vec()).or_default();
        *least += usize::from(is_due);
        *most += 1;
    }
}

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| {
    within(24 * MIB, || requests::block_on(run(data)));
});

async fn run(script: &[u8]) {
    let (mut proxy, tunnel, connection) = Proxy::connect().await;
    let (status, mut expected) = (Arc::new(Status::default()), Expected::default());
    let (_outlet, mut inlet) = datagram::open(tunnel, connection, status.clone());
    let sending = async {
        for mut step in steps(script).take(120) {
            let (how, datagram) = (step.below(8), step.rest());
            let datagram = &datagram[..datagram.len().min(1000)];
            match how {
                0..6 => proxy.send_datagram(datagram),
                6 => proxy.send_capsule(Capsule::DATAGRAM, datagram).await,
                _ => proxy.send_capsule(TAKES_NUMBERED, datagram).await,
            }
            match how {
                7 => expected.is_agreed = true,
                _ => expected.note(datagram),
            }
        }
        proxy.finish().await;
    };
    let mut received = Vec::new();
    let receiving = async {
        while let Arrival::Payloads(payloads) = inlet.recv().await.expect("the tunnel is sound") {
            received.extend(payloads);
        }
    };
    tokio::join!(sending, receiving);

    assert_eq!(status.0.load(Relaxed), expected.malformed);
    for payload in &received {
        assert!(expected.payloads.contains_key(&payload[..]), "{payload:?}");
    }
    for (payload, (least, most)) in expected.payloads {
        let count = received.iter().filter(|one| one[..] == payload[..]).count();
        assert!((least..=most).contains(&count), "{count} of {payload:?}");
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let datagrams: [&[u8]; 8] = [
        b"\0\0plain",
        b"\0\x02\0\x01second",
        b"\0\x02\0\x01again",
        b"\0\x40\x02\0\0first",
        b"\x06\x02\x80\0far",
        b"\0\x02\0",
        b"\0\x04unknown",
        b"\0\xc0\0",
    ];
    let numbered = [&[7, 0xa5][..], &script(&datagrams)].concat();
    vec![script(&datagrams), numbered]
}
