//! Tells a packet's sender why it went no further (RFC 792, RFC 4443; RFC 9484, section 7.2.1).

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::packet::{
    self, Packet, V4_HEADER, V6_HEADER, V6_MIN_MTU, checksum, is_routable, put_ip,
};
use crate::limits;
use crate::tunnel::{Dropped, lock};

const ICMP_V4: u8 = 1;
const ICMP_V6: u8 = 58;
const HEADER: usize = 8;
/// The longest error message (RFC 1812, section 4.3.2.3).
const V4_LONGEST: usize = 576;

#[derive(Clone, Copy, Debug)]
pub(super) enum Problem {
    TooBig(u16),
    ForeignSource,
    NoRoute,
    HopLimit,
}

impl Problem {
    pub(super) fn cause(self) -> Dropped {
        match self {
            Self::TooBig(_) => Dropped::TooBig,
            Self::ForeignSource => Dropped::ForeignSource,
            Self::NoRoute | Self::HopLimit => Dropped::Undeliverable,
        }
    }
}

/// Makes error messages, at a bounded rate.
#[derive(Default)]
pub(super) struct Reporter {
    /// When the current second began, and how many it has had.
    spent: Mutex<Option<(Instant, u32)>>,
}

impl Reporter {
    /// A packet from `from`, unless none may be sent about `packet`.
    pub(super) fn report(
        &self,
        packet: &Packet<'_>,
        problem: Problem,
        from: IpAddr,
    ) -> Option<Vec<u8>> {
        if !deserves_report(packet) || !self.spend() {
            return None;
        }
        let (v4, v6, mtu) = match problem {
            Problem::TooBig(mtu) => ([3, 4], [2, 0], mtu),
            Problem::ForeignSource => ([3, 13], [1, 5], 0),
            Problem::NoRoute => ([3, 1], [1, 3], 0),
            Problem::HopLimit => ([11, 0], [3, 0], 0),
        };
        let (protocol, kind, room) = match from {
            IpAddr::V4(_) => (ICMP_V4, v4, V4_LONGEST - V4_HEADER),
            IpAddr::V6(_) => (ICMP_V6, v6, V6_MIN_MTU - V6_HEADER),
        };
        let quoted = &packet.bytes[..packet.bytes.len().min(room - HEADER)];
        let mut message = [&kind[..], &[0; 4], &mtu.to_be_bytes(), quoted].concat();
        let mut pseudo_header = Vec::new();
        if from.is_ipv6() {
            put_ip(&mut pseudo_header, from);
            put_ip(&mut pseudo_header, packet.source);
            pseudo_header.extend((message.len() as u16).to_be_bytes());
            pseudo_header.extend([0, ICMP_V6]);
        }
        let sum = checksum(&[&pseudo_header, &message]);
        message[2..4].copy_from_slice(&sum.to_be_bytes());
        Some(packet::build(from, packet.source, protocol, &message))
    }

    fn spend(&self) -> bool {
        let mut spent = lock(&self.spent);
        spent.take_if(|(since, _)| since.elapsed() >= Duration::from_secs(1));
        let (_, count) = spent.get_or_insert_with(|| (Instant::now(), 0));
        *count = count.saturating_add(1);
        *count <= limits::ICMP_PER_SECOND
    }
}

/// An error is never about another error, or a packet without one sender and one receiver.
fn deserves_report(packet: &Packet<'_>) -> bool {
    let is_error = match (packet.upper_layer(), packet.source.is_ipv4()) {
        (None, _) => return false,
        (Some((ICMP_V4, message)), true) => matches!(message.first(), None | Some(3..=5 | 11 | 12)),
        (Some((ICMP_V6, message)), false) => message.first().is_none_or(|kind| *kind < 128),
        _ => false,
    };
    !is_error && is_routable(packet.source) && is_routable(packet.destination)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_short_and_draws_no_error_itself() {
        for (address, longest) in [("10.0.0.1", 576), ("fd00::1", 1280)] {
            let (address, reporter) = (address.parse().unwrap(), Reporter::default());
            let large = packet::build(address, address, 17, &[0; 1400]);
            let large = Packet::parse(&large).unwrap();
            let error = reporter
                .report(&large, Problem::TooBig(1300), address)
                .unwrap();
            assert_eq!(error.len(), longest);
            let error = Packet::parse(&error).unwrap();
            assert_eq!(reporter.report(&error, Problem::NoRoute, address), None);
        }
    }

    #[test]
    fn a_flood_gets_a_bounded_number_of_errors() {
        let reporter = Reporter::default();
        // A second that never ends, however slow the machine is.
        *lock(&reporter.spent) = Some((Instant::now() + Duration::from_secs(3600), 0));
        let allowed = (0..10_000).filter(|_| reporter.spend()).count();
        assert_eq!(allowed, limits::ICMP_PER_SECOND as usize);
    }
}
