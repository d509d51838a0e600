//! PSP between whole IP packets, for raw sockets and captures. A UDP socket writes the outer
//! headers itself, and needs none of this.

use std::net::IpAddr;
use std::time::Instant;

use super::{NextHeader, Opened, Reason, Receiver, Rejected, SealError, Sender};

const V4_LEN: usize = 20;
const V6_LEN: usize = 40;
const UDP_LEN: usize = 8;
const HOP_LIMIT: u8 = 64;

/// How much of an IP packet goes inside PSP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Its payload; the IP header stays outside. Fragments, IPv6 packets with headers that routers
    /// must see, and UDP datagrams that state another length than they have, cannot go this way.
    Transport,
    /// All of it, behind a new IP header with two addresses of one family.
    Tunnel {
        /// Our end of the tunnel.
        source: IpAddr,
        /// The other.
        destination: IpAddr,
    },
}

impl Sender {
    /// Writes an IP packet that carries `packet` in PSP to UDP port `port`, normally
    /// [`PORT`](super::PORT). Returns its length.
    ///
    /// The source port is a hash of the inner ports, and the UDP checksum is zero.
    pub fn encapsulate(
        &mut self,
        now: Instant,
        mode: Mode,
        port: u16,
        packet: &[u8],
        out: &mut [u8],
    ) -> Result<usize, SealError> {
        let mut fresh = [0; V6_LEN];
        let parts = Ip::read(packet).and_then(|ip| Some((ip, ip.split(mode, &mut fresh)?)));
        let Some((inner, (outer, next_header, payload))) = parts else {
            self.counters.send_errors += 1;
            return Err(SealError::NotIp);
        };
        let (start, end) = (outer.len() + UDP_LEN, out.len().min(u16::MAX.into()));
        let room = out.get_mut(start..end).unwrap_or_default();
        let udp_len = UDP_LEN + self.seal(now, next_header, payload, room)?;
        let udp = [inner.flow_hash(), port, udp_len as u16, 0].map(u16::to_be_bytes);
        out[outer.len()..start].copy_from_slice(udp.as_flattened());
        out[..outer.len()].copy_from_slice(outer);
        complete(&mut out[..outer.len()], NextHeader::UDP, udp_len);
        Ok(outer.len() + udp_len)
    }
}

impl Receiver {
    /// Opens an IP packet that carries PSP, whatever its UDP port and checksum. The payload is the
    /// original IP packet, rebuilt in place and without padding; that of a dummy packet is empty.
    pub fn decapsulate<'a>(&mut self, packet: &'a mut [u8]) -> Result<Opened<'a>, Rejected> {
        let outer = Ip::read(packet).filter(Ip::is_udp).map(|ip| ip.header_len);
        let ip_len = outer.ok_or_else(|| self.reject(Reason::Malformed, None))?;
        let opened = self.open(&mut packet[ip_len + UDP_LEN..])?;
        let Opened { header, cookie, .. } = opened;
        let len = opened.unpadded().map(<[u8]>::len);
        let len = len.ok_or_else(|| self.reject(Reason::Malformed, Some(header)))?;
        let start = ip_len + UDP_LEN + header.len;
        let from = match header.next_header {
            NextHeader::IPV4 | NextHeader::IPV6 | NextHeader::NONE => start,
            protocol => {
                packet.copy_within(..ip_len, start - ip_len);
                complete(&mut packet[start - ip_len..start], protocol, len);
                start - ip_len
            }
        };
        Ok(Opened {
            header,
            cookie,
            payload: &packet[from..start + len],
        })
    }
}

/// An IP packet of the length that it states.
#[derive(Clone, Copy)]
struct Ip<'a> {
    packet: &'a [u8],
    family: NextHeader,
    header_len: usize,
    protocol: NextHeader,
    /// Whether the payload is whole, and no router's business.
    is_plain: bool,
}

impl<'a> Ip<'a> {
    fn read(packet: &'a [u8]) -> Option<Self> {
        const HOP_BY_HOP_ROUTING_FRAGMENT: [u8; 3] = [0, 43, 44];
        let first: &[u8; V4_LEN] = packet.first_chunk()?;
        let (family, header_len, protocol, is_plain) = match first[0] >> 4 {
            4 => {
                let is_whole = first[6] & 0x3f == 0 && first[7] == 0;
                let header_len = 4 * usize::from(first[0] & 0x0f);
                (NextHeader::IPV4, header_len, first[9], is_whole)
            }
            6 => {
                let is_plain = !HOP_BY_HOP_ROUTING_FRAGMENT.contains(&first[6]);
                (NextHeader::IPV6, V6_LEN, first[6], is_plain)
            }
            _ => return None,
        };
        let fits = (V4_LEN..=packet.len()).contains(&header_len);
        (fits && family.stated_len(packet) == Some(packet.len())).then_some(Self {
            packet,
            family,
            header_len,
            protocol: NextHeader(protocol),
            is_plain,
        })
    }

    fn payload(&self) -> &'a [u8] {
        &self.packet[self.header_len..]
    }

    /// Whether the payload is one whole UDP datagram, and nothing more.
    fn is_udp(&self) -> bool {
        (self.protocol, self.is_plain) == (NextHeader::UDP, true)
            && self.protocol.stated_len(self.payload()) == Some(self.payload().len())
    }

    /// The outer IP header, for which `fresh` has room, and what goes inside PSP.
    fn split(
        &self,
        mode: Mode,
        fresh: &'a mut [u8; V6_LEN],
    ) -> Option<(&'a [u8], NextHeader, &'a [u8])> {
        let Mode::Tunnel {
            source,
            destination,
        } = mode
        else {
            // The receiver would take these for a tunnel or a dummy, and lose the outer header.
            let special = [NextHeader::IPV4, NextHeader::IPV6, NextHeader::NONE];
            let (header, payload) = self.packet.split_at(self.header_len);
            // It would also cut a datagram to the length that it states, as if the rest were padding.
            let is_exact = self.protocol != NextHeader::UDP || self.is_udp();
            let allowed = self.is_plain && is_exact && !special.contains(&self.protocol);
            return allowed.then_some((header, self.protocol, payload));
        };
        let len = match (source, destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                const DONT_FRAGMENT: u8 = 0x40;
                (fresh[0], fresh[6], fresh[8]) = (0x45, DONT_FRAGMENT, HOP_LIMIT);
                fresh[12..V4_LEN]
                    .copy_from_slice([source, destination].map(|ip| ip.octets()).as_flattened());
                V4_LEN
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                (fresh[0], fresh[7]) = (0x60, HOP_LIMIT);
                fresh[8..]
                    .copy_from_slice([source, destination].map(|ip| ip.octets()).as_flattened());
                V6_LEN
            }
            _ => return None,
        };
        Some((&fresh[..len], self.family, self.packet))
    }

    /// The exclusive or of the ports, as in Google's reference code.
    fn flow_hash(&self) -> u16 {
        let has_ports = self.is_plain && matches!(self.protocol, NextHeader::TCP | NextHeader::UDP);
        match self.payload() {
            [a, b, c, d, ..] if has_ports => u16::from_be_bytes([a ^ c, b ^ d]),
            _ => super::PORT,
        }
    }
}

/// Sets the protocol, the length and any checksum of an IP header.
fn complete(header: &mut [u8], protocol: NextHeader, payload_len: usize) {
    if header[0] >> 4 == 6 {
        header[4..6].copy_from_slice(&(payload_len as u16).to_be_bytes());
        header[6] = protocol.0;
        return;
    }
    let len = (header.len() + payload_len) as u16;
    header[2..4].copy_from_slice(&len.to_be_bytes());
    header[9..12].copy_from_slice(&[protocol.0, 0, 0]);
    // RFC 1071
    let words = header.as_chunks().0.iter().copied().map(u16::from_be_bytes);
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    header[10..12].copy_from_slice(&(!sum).to_be_bytes());
}
