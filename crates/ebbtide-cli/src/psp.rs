//! QUIC inside PSP: a server's `--psp`, and a client's `--transport psp`.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};

use ebbtide::psp::{Config, Counters, Unavailable};
use ebbtide::{Connection, Endpoint};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use socket2::Type;

use crate::args::{ClientArgs, CommonArgs, ServerArgs, TransportChoice};
use crate::client::Origin;
use crate::error::{Error, Kind, Result};
use crate::serve::host;

pub(crate) fn client_config(client: &ClientArgs, common: &CommonArgs) -> Result<Option<Config>> {
    let refusal = match client.transport == TransportChoice::Psp {
        false if common.psp_clear_header => {
            "--psp-clear-header does nothing by itself; add --transport psp"
        }
        false => return Ok(None),
        true if client.paths.len() > 1 => "PSP uses one path; give --path at most once",
        true if common.cipher.is_some_and(|cipher| {
            !matches!(cipher, ebbtide::Cipher::Aes128 | ebbtide::Cipher::Aes256)
        }) =>
        {
            "PSP has only AES; use --cipher aes128 or aes256"
        }
        true => return Ok(Some(*config(common).required(true))),
    };
    Err(Error::usage(refusal))
}

pub(crate) fn config(common: &CommonArgs) -> Config {
    *Config::default().clear_header(common.psp_clear_header)
}

pub(crate) fn check_server(server: &ServerArgs, common: &CommonArgs) -> Result<()> {
    match common.psp_clear_header && !server.psp {
        true => Err(Error::usage(
            "--psp-clear-header does nothing by itself; add --psp",
        )),
        false => Ok(()),
    }
}

/// Opens PSP sockets, if asked to, for the IP addresses that the server was told to listen on.
pub(crate) fn listen(
    endpoint: &Endpoint,
    ordinary: &[SocketAddr],
    server: &ServerArgs,
    shard: u16,
) -> Result<Vec<SocketAddr>> {
    let (wanted, v6_only) = hosts(if server.psp { ordinary } else { &[] });
    let open = |mut address: SocketAddr| {
        // A packet's SPI does not say which shard it is for, so each has its own port.
        let chosen = server.psp_port.filter(|port| *port > 0);
        address.set_port(chosen.map_or(0, |port| port.saturating_add(shard)));
        host::open(address, Type::DGRAM, v6_only)
            .and_then(|socket| endpoint.listen_psp(UdpSocket::from(socket)))
            .map_err(|error| cannot_listen(address, &error))
    };
    wanted.into_iter().map(open).collect()
}

/// The fewest of `ordinary` whose IP addresses cover them all, so that they can share a port
/// number, and whether `[::]` then leaves out IPv4.
fn hosts(ordinary: &[SocketAddr]) -> (Vec<SocketAddr>, bool) {
    let is_dual = ordinary.iter().any(|address| {
        address.ip() == Ipv6Addr::UNSPECIFIED && !host::is_v6_only(*address, ordinary)
    });
    let covers = |wide: &SocketAddr, other: SocketAddr| {
        let takes_family = wide.is_ipv6() == other.is_ipv6() || (wide.is_ipv6() && is_dual);
        wide.ip() == other.ip() || (wide.ip().is_unspecified() && takes_family)
    };
    let (mut widest_first, mut hosts) = (ordinary.to_vec(), Vec::new());
    widest_first.sort_by_key(|address| (!address.ip().is_unspecified(), address.is_ipv4()));
    for address in widest_first {
        if !hosts.iter().any(|wide| covers(wide, address)) {
            hosts.push(address);
        }
    }
    (hosts, !is_dual)
}

/// What a server says as it exits.
pub(crate) fn summary(counters: &Counters) -> String {
    let dropped = [
        (counters.authentication_failures, "failed authentication"),
        (counters.framing_errors, "malformed"),
        (counters.wrong_version, "of a wrong version"),
        (counters.unknown_spi, "under an unknown SPI"),
        (counters.wrong_connection, "for another connection"),
        (counters.replays, "replayed"),
    ];
    let reasons = dropped.iter().filter(|(count, _)| *count > 0);
    let reasons: String = reasons
        .map(|(count, why)| format!("; {count} {why}"))
        .collect();
    format!(
        "PSP packets: {} sent, {} received, {} dropped{reasons}",
        counters.packets_sent,
        counters.packets_received,
        counters.rejected(),
    )
}

pub(crate) fn cannot_listen(address: SocketAddr, error: &io::Error) -> Error {
    let message = format!(
        "cannot listen for PSP on {address}: {error}; pick a free port above 1023 with --psp-port"
    );
    Error::new(Kind::Listen, message)
}

/// Waits until the connection is inside PSP, so that no request leaves outside it. One that ends
/// meanwhile fails at its first use, like any other.
pub(crate) async fn enter(connection: &Connection, server: &Origin) -> Result<()> {
    let Ok(Err(why)) = connection.wait_for_psp().await else {
        return Ok(());
    };
    let remedy = match why {
        Unavailable::Blocked(_) => "open that port, have the server pick another with --psp-port",
        _ => "start the server with --psp",
    };
    let message = format!("cannot use PSP with {server}: {why}; {remedy}, or use --transport auto");
    Err(Error::new(Kind::Connect, message))
}

pub(crate) fn serialize<S: Serializer>(
    counters: &Option<Counters>,
    out: S,
) -> Result<S::Ok, S::Error> {
    counters.as_ref().map(report).serialize(out)
}

/// Scripts rely on these names.
pub(crate) fn report(counters: &Counters) -> Value {
    json!({
        "packets_sent": counters.packets_sent,
        "bytes_sent": counters.bytes_sent,
        "send_errors": counters.send_errors,
        "packets_received": counters.packets_received,
        "bytes_received": counters.bytes_received,
        "authentication_failures": counters.authentication_failures,
        "framing_errors": counters.framing_errors,
        "other_errors": counters.other_errors,
        "wrong_version": counters.wrong_version,
        "unknown_spi": counters.unknown_spi,
        "wrong_connection": counters.wrong_connection,
        "replays": counters.replays,
        "rotations": counters.rotations,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_listening_host_gets_one_socket_of_its_own_family() {
        let parse = |list: &str| Vec::from_iter(list.split(' ').map(|at| at.parse().unwrap()));
        for (ordinary, expected, v6_only) in [
            ("[::]:1 0.0.0.0:1", "[::]:1 0.0.0.0:1", true),
            ("127.0.0.1:2 [::]:1", "[::]:1", false),
            ("127.0.0.1:2 0.0.0.0:1 [::1]:1", "0.0.0.0:1 [::1]:1", true),
            ("127.0.0.1:1 127.0.0.1:2", "127.0.0.1:1", true),
        ] {
            assert_eq!(hosts(&parse(ordinary)), (parse(expected), v6_only));
        }
    }
}
