//! What a router needs of an IP packet's header (RFC 791, RFC 8200).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::BufMut;

pub(super) const V4_HEADER: usize = 20;
pub(super) const V6_HEADER: usize = 40;
/// Every IPv6 link carries this much (RFC 8200, section 5).
pub(super) const V6_MIN_MTU: usize = 1280;

/// A packet whose header is whole, and agrees with its length.
#[derive(Clone, Copy)]
pub(super) struct Packet<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
}

impl<'a> Packet<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (source, destination) = match bytes.first()? >> 4 {
            4 => {
                let header = bytes.get(..v4_header_len(bytes))?;
                let is_sound = header.len() >= V4_HEADER
                    && usize::from(word(header, 2)) == bytes.len()
                    && checksum(&[header]) == 0;
                is_sound.then(|| (ip::<4>(header, 12), ip::<4>(header, 16)))?
            }
            6 => {
                let header = bytes.get(..V6_HEADER)?;
                let is_sound = V6_HEADER + usize::from(word(header, 4)) == bytes.len();
                is_sound.then(|| (ip::<16>(header, 8), ip::<16>(header, 24)))?
            }
            _ => return None,
        };
        Some(Self {
            bytes,
            source,
            destination,
        })
    }

    /// Whether its sender wants to hear that it is too big, rather than have it carried anyway.
    pub(super) fn forbids_fragments(&self) -> bool {
        self.source.is_ipv6() || self.bytes[6] & 0x40 != 0
    }

    /// A copy for the next hop, unless it has none left.
    pub(super) fn forwarded(&self) -> Option<Vec<u8>> {
        let mut copy = self.bytes.to_vec();
        let hops = &mut copy[if self.source.is_ipv4() { 8 } else { 7 }];
        *hops = hops.checked_sub(1).filter(|left| *left > 0)?;
        if self.source.is_ipv4() {
            seal_v4_header(&mut copy);
        }
        Some(copy)
    }

    /// The protocol above IP and its bytes. `None` in a later fragment, or if headers are cut off.
    pub(super) fn upper_layer(&self) -> Option<(u8, &'a [u8])> {
        let bytes = self.bytes;
        if self.source.is_ipv4() {
            let is_first = word(bytes, 6) & 0x1fff == 0;
            return is_first.then(|| (bytes[9], &bytes[v4_header_len(bytes)..]));
        }
        let (mut protocol, mut rest) = (bytes[6], &bytes[V6_HEADER..]);
        loop {
            let length = match protocol {
                // Hop-by-hop options, routing, and destination options.
                0 | 43 | 60 => 8 + 8 * usize::from(*rest.get(1)?),
                44 => (word(rest.get(..8)?, 2) >> 3 == 0).then_some(8)?,
                _ => return Some((protocol, rest)),
            };
            (protocol, rest) = (rest[0], rest.get(length..)?);
        }
    }
}

/// Whether it names one host, and means the same beyond a link.
pub(super) fn is_routable(ip: IpAddr) -> bool {
    let is_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_local || ip.is_multicast() || ip.is_loopback() || ip.is_unspecified())
}

/// The address of `like`'s version that stands for any, or for none.
pub(super) fn unspecified(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

pub(super) fn put_ip(out: &mut impl BufMut, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => out.put_u32(ip.into()),
        IpAddr::V6(ip) => out.put_u128(ip.into()),
    }
}

/// RFC 1071. Only the last part may have an odd length.
pub(super) fn checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = 0;
    for part in parts {
        let (words, odd) = part.as_chunks();
        sum += words
            .iter()
            .map(|word| u32::from(u16::from_be_bytes(*word)))
            .sum::<u32>();
        sum += odd.first().map_or(0, |byte| u32::from(*byte) << 8);
    }
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

/// Puts a header of no options before `payload`.
pub(super) fn build(source: IpAddr, destination: IpAddr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    const HOPS: u8 = 64;
    let header = if source.is_ipv4() { V4_HEADER } else { 0 };
    let [high, low] = ((header + payload.len()) as u16).to_be_bytes();
    let mut packet = match source {
        IpAddr::V4(_) => vec![0x45, 0, high, low, 0, 0, 0x40, 0, HOPS, protocol, 0, 0],
        IpAddr::V6(_) => vec![0x60, 0, 0, 0, high, low, protocol, HOPS],
    };
    put_ip(&mut packet, source);
    put_ip(&mut packet, destination);
    if source.is_ipv4() {
        seal_v4_header(&mut packet);
    }
    packet.extend_from_slice(payload);
    packet
}

pub(super) fn seal_v4_header(packet: &mut [u8]) {
    packet[10..12].fill(0);
    let sum = checksum(&[&packet[..v4_header_len(packet)]]);
    packet[10..12].copy_from_slice(&sum.to_be_bytes());
}

fn v4_header_len(packet: &[u8]) -> usize {
    4 * usize::from(packet[0] & 0xf)
}

fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn ip<const N: usize>(header: &[u8], at: usize) -> IpAddr
where
    IpAddr: From<[u8; N]>,
{
    let mut octets = [0; N];
    octets.copy_from_slice(&header[at..at + N]);
    octets.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vpn::icmp::{Problem, Reporter};

    #[test]
    fn the_checksum_is_that_of_rfc_1071() {
        assert_eq!(
            checksum(&[&[0, 1, 0xf2, 3], &[0xf4, 0xf5, 0xf6, 0xf7]]),
            !0xddf2
        );
        assert_eq!(checksum(&[&[0x12]]), !0x1200);
    }

    #[test]
    fn a_packet_of_any_other_length_is_malformed() {
        for address in ["10.0.0.1", "fd00::1"].map(|text| text.parse().unwrap()) {
            let mut bytes = build(address, address, 17, b"payload");
            assert_eq!(
                Packet::parse(&bytes).unwrap().upper_layer(),
                Some((17, &b"payload"[..]))
            );
            assert!((0..bytes.len()).all(|length| Packet::parse(&bytes[..length]).is_none()));
            bytes.push(0);
            assert!(Packet::parse(&bytes).is_none());
        }
    }

    #[test]
    fn whatever_parses_can_be_forwarded_and_answered() {
        let (mut rng, mut parsed) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let address = ["10.0.0.1", "fd00::1"][rng.usize(..2)].parse().unwrap();
            let protocol = [0, 1, 17, 43, 44, 58, 60][rng.usize(..7)];
            let payload: Vec<_> = (0..rng.usize(..30)).map(|_| rng.u8(..2)).collect();
            let mut bytes = build(address, address, protocol, &payload);
            bytes[rng.usize(..12)] ^= rng.u8(..) * u8::from(rng.bool());
            let Some(packet) = Packet::parse(&bytes) else {
                continue;
            };
            parsed += 1;
            let reply = Reporter::default().report(&packet, Problem::NoRoute, address);
            for made in reply.into_iter().chain(packet.forwarded()) {
                assert!(Packet::parse(&made).is_some());
            }
        }
        assert!((2500..5000).contains(&parsed));
    }
}
