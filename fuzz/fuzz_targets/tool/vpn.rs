//! What comes out of a tunnel.

#[path = "../../../crates/ebbtide-cli/src/vpn/capsules.rs"]
mod capsules;
#[path = "../../../crates/ebbtide-cli/src/vpn/icmp.rs"]
mod icmp;
#[path = "../../../crates/ebbtide-cli/src/vpn/packet.rs"]
mod packet;

use std::collections::BTreeSet;
use std::time::Instant;

use bytes::Bytes;
use ebbtide_fuzz::Input;
use ebbtide_h3::Capsule;

use self::capsules::Message;
use self::icmp::{Problem, Reporter};
use self::packet::Packet;
use crate::order::Order;

/// Whatever parses is still sound once forwarded, and an error about it draws no error.
pub(crate) fn packet(input: &mut Input<'_>) -> Option<()> {
    let problem = input.pick(&[Problem::TooBig(1300), Problem::NoRoute, Problem::HopLimit]);
    let (is_sealed, mut bytes) = (input.flag(), input.rest().to_vec());
    if is_sealed && bytes.len() >= 60 && bytes[0] >> 4 == 4 {
        packet::seal_v4_header(&mut bytes);
    }
    let packet = Packet::parse(&bytes)?;
    packet.forbids_fragments();
    if let Some(forwarded) = packet.forwarded() {
        let next = Packet::parse(&forwarded).expect("we wrote it");
        assert_eq!(
            (next.source, next.destination),
            (packet.source, packet.destination)
        );
        assert_eq!(next.upper_layer(), packet.upper_layer());
    }
    let report =
        |packet: &Packet<'_>| Reporter::default().report(packet, problem, packet.destination);
    let error = report(&packet)?;
    let error = Packet::parse(&error).expect("we wrote it");
    assert!(error.destination == packet.source && error.bytes.len() <= 1280);
    assert_eq!(report(&error), None);
    Some(())
}

/// A capsule reads back the same.
pub(crate) fn capsule(input: &mut Input<'_>) -> Option<()> {
    let message = Message::decode(&Capsule::new(input.number(), input.rest().to_vec().into()))?;
    let written = match &message {
        Message::Assign(addresses) => capsules::assign(addresses),
        Message::Request(addresses) => capsules::request(addresses),
        Message::Routes(ranges) => capsules::advertise(ranges),
        Message::Other => return None,
    };
    assert_eq!(Message::decode(&written), Some(message));
    Some(())
}

/// Whatever their numbers, no payload comes out twice, and none is lost unless its number is taken.
pub(crate) fn reorder(input: &mut Input<'_>) {
    let (mut order, now, mut out) = (Order::default(), Instant::now(), Vec::new());
    let (mut numbers, mut count) = (BTreeSet::new(), 0u32);
    while !input.0.is_empty() {
        let number = input.word() as u16;
        numbers.insert(number);
        order.push(
            number,
            Bytes::copy_from_slice(&count.to_be_bytes()),
            now,
            &mut out,
        );
        count += 1;
    }
    order.release(now, &mut out);
    assert_eq!(order.waiting_since(), None);
    assert!(out.len() >= numbers.len() && BTreeSet::from_iter(&out).len() == out.len());
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![
        b"\x01\x01\x01\x04\xc0\0\x02\x0b\x20".to_vec(),
        [&[1, 2, 1, 6][..], &[0; 16], &[64]].concat(),
        b"\x01\x03\x04\0\0\0\x01\0\0\0\x05\0\x04\0\0\0\x07\0\0\0\x09\0".to_vec(),
        vec![2, 1, 0, 0, 0, 5, 0],
    ];
    for address in [[10; 4].into(), [0xfd; 16].into()] {
        let packet = |protocol| packet::build(address, address, protocol, &[0; 48]);
        seeds
            .extend([1, 17, 44, 58, 60].map(|protocol| [vec![0, 0, 1], packet(protocol)].concat()));
    }
    seeds
}
