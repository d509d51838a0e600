//! The capsules that assign addresses and advertise routes (RFC 9484, section 4.7).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::{Buf, BufMut, BytesMut};
use ebbtide::VarInt;
use ebbtide_h3::Capsule;
use ebbtide_h3::internal::{put_varint, take_varint};
use ipnet::IpNet;

use super::packet::put_ip;
use crate::limits;

const ADDRESS_ASSIGN: u64 = 0x01;
const ADDRESS_REQUEST: u64 = 0x02;
const ROUTE_ADVERTISEMENT: u64 = 0x03;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Message {
    /// All the receiver's addresses.
    Assign(Vec<Address>),
    Request(Vec<Address>),
    /// All that the sender routes.
    Routes(Vec<Range>),
    /// A type that is none of ours, and is ignored.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Address {
    /// Zero in an assignment that answers no request.
    pub(super) request: VarInt,
    /// All zeros to ask for any address, or to refuse one.
    pub(super) prefix: IpNet,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Range {
    pub(super) start: IpAddr,
    pub(super) end: IpAddr,
    /// Zero for all.
    pub(super) protocol: u8,
}

impl Message {
    /// `None` if it is malformed.
    pub(super) fn decode(capsule: &Capsule) -> Option<Self> {
        let value = &capsule.value[..];
        Some(match capsule.kind {
            ADDRESS_ASSIGN => Self::Assign(list(value, limits::VPN_ADDRESSES, Address::take)?),
            ADDRESS_REQUEST => {
                let wanted = list(value, limits::VPN_ADDRESSES, Address::take)?;
                let has_ids = wanted.iter().all(|address| address.request != 0u8.into());
                (has_ids && !wanted.is_empty()).then_some(Self::Request(wanted))?
            }
            ROUTE_ADVERTISEMENT => {
                let ranges = list(value, limits::VPN_RANGES, Range::take)?;
                let in_order = ranges.is_sorted_by(Range::precedes);
                in_order.then_some(Self::Routes(ranges))?
            }
            _ => Self::Other,
        })
    }
}

pub(super) fn assign(addresses: &[Address]) -> Capsule {
    encode(ADDRESS_ASSIGN, addresses, Address::put)
}

pub(super) fn request(addresses: &[Address]) -> Capsule {
    encode(ADDRESS_REQUEST, addresses, Address::put)
}

pub(super) fn advertise(ranges: &[Range]) -> Capsule {
    encode(ROUTE_ADVERTISEMENT, ranges, Range::put)
}

impl Address {
    fn take(input: &mut &[u8]) -> Option<Self> {
        let request = take_varint(input)?;
        let version = input.try_get_u8().ok()?;
        let prefix = IpNet::new(take_ip(input, version)?, input.try_get_u8().ok()?).ok()?;
        (prefix == prefix.trunc()).then_some(Self { request, prefix })
    }

    fn put(&self, out: &mut BytesMut) {
        put_varint(out, self.request);
        out.put_u8(version(self.prefix.addr()));
        put_ip(out, self.prefix.addr());
        out.put_u8(self.prefix.prefix_len());
    }
}

impl Range {
    fn take(input: &mut &[u8]) -> Option<Self> {
        let version = input.try_get_u8().ok()?;
        let range = Self {
            start: take_ip(input, version)?,
            end: take_ip(input, version)?,
            protocol: input.try_get_u8().ok()?,
        };
        (range.start <= range.end).then_some(range)
    }

    fn put(&self, out: &mut BytesMut) {
        out.put_u8(version(self.start));
        put_ip(out, self.start);
        put_ip(out, self.end);
        out.put_u8(self.protocol);
    }

    fn precedes(&self, next: &Self) -> bool {
        (version(self.start), self.protocol, self.end)
            < (version(next.start), next.protocol, next.start)
    }
}

fn list<T>(mut input: &[u8], most: usize, take: fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    let mut items = Vec::new();
    while !input.is_empty() && items.len() < most {
        items.push(take(&mut input)?);
    }
    input.is_empty().then_some(items)
}

fn encode<T>(kind: u64, items: &[T], put: fn(&T, &mut BytesMut)) -> Capsule {
    let mut value = BytesMut::new();
    items.iter().for_each(|item| put(item, &mut value));
    Capsule::new(kind, value.freeze())
}

fn version(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 4 } else { 6 }
}

fn take_ip(input: &mut &[u8], version: u8) -> Option<IpAddr> {
    match version {
        4 => Some(Ipv4Addr::from(input.try_get_u32().ok()?).into()),
        6 => Some(Ipv6Addr::from(input.try_get_u128().ok()?).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(kind: u64, value: &str) -> Option<Message> {
        let value = hex::decode(value.replace(' ', "")).unwrap();
        Message::decode(&Capsule::new(kind, value.into()))
    }

    /// RFC 9484, section 8.1.
    #[test]
    fn the_rfcs_example_has_the_rfcs_layout() {
        let address = Address {
            request: 1u8.into(),
            prefix: "192.0.2.11/32".parse().unwrap(),
        };
        let everything = Range {
            start: Ipv4Addr::UNSPECIFIED.into(),
            end: Ipv4Addr::BROADCAST.into(),
            protocol: 0,
        };
        for (capsule, kind, value, message) in [
            (
                assign(&[address]),
                1,
                "0104c000020b20",
                Message::Assign(vec![address]),
            ),
            (
                request(&[address]),
                2,
                "0104c000020b20",
                Message::Request(vec![address]),
            ),
            (
                advertise(&[everything]),
                3,
                "0400000000ffffffff00",
                Message::Routes(vec![everything]),
            ),
        ] {
            assert_eq!((capsule.kind, &*hex::encode(&capsule.value)), (kind, value));
            assert_eq!(decode(kind, value), Some(message));
        }
        assert_eq!(decode(0x2a, "ff"), Some(Message::Other));
    }

    #[test]
    fn each_rule_of_the_format_is_checked() {
        for (why, kind, value) in [
            ("cut short", 1, "01 04 c000020b"),
            ("no such version", 1, "01 05 c000020b 20"),
            ("prefix too long", 1, "01 04 c000020b 21"),
            ("bits beyond the prefix", 1, "01 04 c000020b 18"),
            (
                "too many",
                1,
                &"01 04 c000020b 20".repeat(limits::VPN_ADDRESSES + 1),
            ),
            ("nothing requested", 2, ""),
            ("request ID zero", 2, "00 04 00000000 20"),
            ("backwards", 3, "04 00000002 00000001 00"),
            (
                "overlapping",
                3,
                "04 00000001 00000005 00 04 00000005 00000009 00",
            ),
            (
                "protocols out of order",
                3,
                "04 00000001 00000002 11 04 00000005 00000009 06",
            ),
        ] {
            assert_eq!(decode(kind, value), None, "{why}");
        }
        assert!(decode(3, "04 00000001 00000009 06 04 00000001 00000009 11").is_some());
    }
}
