//! What Ebbtide's own crates and tests share. **It is not part of the public API**, and may change in
//! any release.

use std::net::SocketAddr;

use crate::socket::canonical;

/// Orders a server's addresses so that IPv4 and IPv6 take turns (RFC 8305 §4).
pub fn by_turns(addresses: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut turns = [0, 0];
    let rank = |address: SocketAddr| {
        let turn = &mut turns[usize::from(address.is_ipv6())];
        *turn += 1;
        (*turn, address)
    };
    let mut ranked: Vec<_> = addresses.into_iter().map(canonical).map(rank).collect();
    ranked.sort_by_key(|(turn, _)| *turn);
    ranked.into_iter().map(|(_, address)| address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_families_take_turns_starting_with_the_first() {
        let parse = |texts: [&str; 4]| texts.map(|text| text.parse::<SocketAddr>().unwrap());
        let given = parse(["[::1]:1", "[::1]:2", "[::1]:3", "[::ffff:127.0.0.1]:4"]);
        assert_eq!(
            by_turns(given),
            parse(["[::1]:1", "127.0.0.1:4", "[::1]:2", "[::1]:3"])
        );
    }
}
