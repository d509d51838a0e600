//! Turns networks into the ranges that a server advertises, and those into a client's routes.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

use super::capsules::Range;

/// In order and without overlaps, as a capsule needs them.
pub(super) fn ranges(networks: &[IpNet]) -> Vec<Range> {
    let range = |network: IpNet| Range {
        start: network.network(),
        end: network.broadcast(),
        protocol: 0,
    };
    IpNet::aggregate(&networks.to_vec())
        .into_iter()
        .map(range)
        .collect()
}

/// A route cannot tell protocols apart, so a range for only one gets none.
pub(super) fn networks(ranges: &[Range]) -> impl Iterator<Item = IpNet> {
    let for_all = ranges.iter().filter(|range| range.protocol == 0);
    for_all.flat_map(|range| match (range.start, range.end) {
        (IpAddr::V4(start), IpAddr::V4(end)) => {
            Ipv4Subnets::new(start, end, 0).map(IpNet::V4).collect()
        }
        (IpAddr::V6(start), IpAddr::V6(end)) => {
            Ipv6Subnets::new(start, end, 0).map(IpNet::V6).collect()
        }
        _ => Vec::new(),
    })
}

/// Routes that cover `networks` but for the addresses in `spared`.
///
/// The system's own routes go on deciding how those are reached, so nothing needs mending when the
/// network changes, and every route goes with the device. None is a default route, so each beats
/// the system's.
pub(super) fn around(networks: impl IntoIterator<Item = IpNet>, spared: &[IpAddr]) -> Vec<IpNet> {
    let (mut undecided, mut routes) = (Vec::from_iter(networks), Vec::new());
    while let Some(network) = undecided.pop() {
        if network.prefix_len() > 0 && !spared.iter().any(|ip| network.contains(ip)) {
            routes.push(network);
        } else if let Ok(halves) = network.subnets(network.prefix_len() + 1) {
            undecided.extend(halves);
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
        text.split(' ').map(|net| net.parse().unwrap()).collect()
    }

    #[test]
    fn a_default_route_covers_all_but_the_server() {
        let server: IpAddr = "203.0.113.2".parse().unwrap();
        let routes = around(nets("0.0.0.0/0 ::/0"), &[server]);
        assert_eq!(routes.len(), 32 + 2);
        assert!(
            routes
                .iter()
                .all(|route| !route.contains(&server) && route.prefix_len() > 0)
        );
        let whole = [routes, vec![server.into()]].concat();
        assert_eq!(IpNet::aggregate(&whole), nets("0.0.0.0/0 ::/0"));
    }

    #[test]
    fn networks_survive_being_advertised() {
        for (given, meant) in [
            ("fd00::1/64 10.0.0.1/24 10.0.0.0/8", "10.0.0.0/8 fd00::/64"),
            ("::/0 10.7.0.1/24 0.0.0.0/0", "0.0.0.0/0 ::/0"),
        ] {
            assert_eq!(
                networks(&ranges(&nets(given))).collect::<Vec<_>>(),
                nets(meant)
            );
        }
    }
}
