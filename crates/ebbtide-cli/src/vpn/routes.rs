//! Turns networks into the ranges that a server advertises, and those into a client's routes.

use std::net::IpAddr;

use ipnet::{IpAdd, IpNet, IpSub, Ipv4Subnets, Ipv6Subnets};

use super::capsules::Range;
use crate::limits;

/// RFC 1918, RFC 6598 and RFC 4193.
const PRIVATE: [&str; 5] = [
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "fc00::/7",
];

/// In order and without overlaps, as a capsule needs them. Each subnet is a range of its own, so
/// that a client can take it and leave a wider route.
pub(super) fn ranges(subnets: &[IpNet], routes: &[IpNet]) -> Vec<Range> {
    let range = |start, end| Range {
        start,
        end,
        protocol: 0,
    };
    let mut ranges = Vec::new();
    for network in IpNet::aggregate(&[subnets, routes].concat()) {
        let (start, end) = (network.network(), network.broadcast());
        let Some(subnet) = subnets.iter().find(|subnet| network.contains(*subnet)) else {
            ranges.push(range(start, end));
            continue;
        };
        let (first, last) = (subnet.network(), subnet.broadcast());
        ranges.extend((start < first).then(|| range(start, neighbours(first)[0])));
        ranges.push(range(first, last));
        ranges.extend((last < end).then(|| range(neighbours(last)[1], end)));
    }
    ranges
}

fn neighbours(ip: IpAddr) -> [IpAddr; 2] {
    match ip {
        IpAddr::V4(ip) => [ip.saturating_sub(1u32), ip.saturating_add(1u32)].map(IpAddr::V4),
        IpAddr::V6(ip) => [ip.saturating_sub(1u128), ip.saturating_add(1u128)].map(IpAddr::V6),
    }
}

/// Whether a client takes an advertised range unasked: the VPN's own subnet, or a private network.
/// Either must stay clear of the `local` networks.
pub(super) fn is_modest(range: &Range, addresses: &[IpNet], local: &[IpNet]) -> bool {
    let site = |address: &IpNet| {
        let site = IpNet::new(
            address.addr(),
            if address.addr().is_ipv4() { 16 } else { 48 },
        );
        site.ok()
            .filter(|_| (range.start..=range.end).contains(&address.addr()))
    };
    let private = PRIVATE
        .iter()
        .filter_map(|network| network.parse::<IpNet>().ok());
    let mut bounds = private.chain(addresses.iter().filter_map(site));
    bounds.any(|bound| bound.contains(&range.start) && bound.contains(&range.end))
        && local
            .iter()
            .all(|network| range.end < network.network() || network.broadcast() < range.start)
}

/// A route cannot tell protocols apart, so a range for only one gets none.
pub(super) fn networks(ranges: &[Range]) -> Vec<IpNet> {
    let for_all = ranges.iter().filter(|range| range.protocol == 0);
    let networks = for_all.flat_map(|range| match (range.start, range.end) {
        (IpAddr::V4(start), IpAddr::V4(end)) => {
            Ipv4Subnets::new(start, end, 0).map(IpNet::V4).collect()
        }
        (IpAddr::V6(start), IpAddr::V6(end)) => {
            Ipv6Subnets::new(start, end, 0).map(IpNet::V6).collect()
        }
        _ => Vec::new(),
    });
    IpNet::aggregate(&networks.take(limits::VPN_RANGES).collect::<Vec<_>>())
}

/// Routes that cover `networks` but for the `server`'s addresses, and any `local` network of theirs.
///
/// The system's own routes go on deciding how those are reached, so nothing needs mending when the
/// network changes, and every route goes with the device. None is a default route, so each beats
/// the system's.
pub(super) fn around(networks: &[IpNet], server: &[IpAddr], local: &[IpNet]) -> Vec<IpNet> {
    let shared = local
        .iter()
        .filter(|network| server.iter().any(|ip| network.contains(ip)));
    let spared: Vec<_> = shared
        .copied()
        .chain(server.iter().copied().map(IpNet::from))
        .collect();
    let (mut undecided, mut routes) = (networks.to_vec(), Vec::new());
    while let Some(network) = undecided.pop() {
        if spared.iter().any(|spared| spared.contains(&network)) {
            continue;
        }
        match network.prefix_len() == 0 || spared.iter().any(|spared| network.contains(spared)) {
            true => undecided.extend(
                network
                    .subnets(network.prefix_len() + 1)
                    .into_iter()
                    .flatten(),
            ),
            false => routes.push(network),
        }
    }
    routes.sort();
    routes.dedup();
    routes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nets(text: &str) -> Vec<IpNet> {
        text.split_whitespace()
            .map(|net| net.parse().unwrap())
            .collect()
    }

    #[test]
    fn a_default_route_covers_all_but_the_server_and_a_network_shared_with_it() {
        for (server, hole) in [
            ("203.0.113.2", "203.0.113.2/32"),
            ("192.168.1.10", "192.168.1.0/24"),
        ] {
            let (all, hole) = (nets("0.0.0.0/0 ::/0"), nets(hole)[0]);
            let routes = around(&all, &[server.parse().unwrap()], &nets("192.168.1.0/24"));
            assert_eq!(routes.len(), usize::from(hole.prefix_len()) + 2);
            assert!(
                routes
                    .iter()
                    .all(|route| !route.contains(&hole) && !hole.contains(route))
            );
            assert_eq!(IpNet::aggregate(&[routes, vec![hole]].concat()), all);
        }
    }

    #[test]
    fn a_client_takes_only_modest_routes_unasked() {
        let (subnets, own) = (
            nets("10.7.0.1/24 2001:db8::1/64"),
            nets("10.7.0.2/32 2001:db8::2/128"),
        );
        for (advertised, taken) in [
            ("0.0.0.0/0 ::/0", "10.7.0.0/24 2001:db8::/64"),
            ("10.0.0.0/8 fd00::/64", "10.0.0.0/8 2001:db8::/64 fd00::/64"),
            ("192.168.1.1/32 192.0.2.0/24", "10.7.0.0/24 2001:db8::/64"),
        ] {
            let mut ranges = ranges(&subnets, &nets(advertised));
            assert_eq!(
                networks(&ranges),
                IpNet::aggregate(&[&subnets[..], &nets(advertised)].concat())
            );
            ranges.retain(|range| is_modest(range, &own, &nets("192.168.1.0/24")));
            assert_eq!(networks(&ranges), nets(taken));
        }
    }

    #[test]
    fn a_client_takes_only_so_many_ranges_and_routes() {
        use crate::vpn::capsules::{Message, advertise};

        // Each is two networks.
        let range = |n: u32| Range {
            start: IpAddr::V4(((10 << 24) + 8 * n + 1).into()),
            end: IpAddr::V4(((10 << 24) + 8 * n + 2).into()),
            protocol: 0,
        };
        let ranges = Vec::from_iter((0..1025).map(range));
        assert!(Message::decode(&advertise(&ranges)).is_none());
        assert!(Message::decode(&advertise(&ranges[1..])).is_some());
        assert_eq!(networks(&ranges[1..]).len(), 1024);
    }
}
