//! QUIC inside PSP: a server's `--psp`, and a client's `--transport psp`.

use std::io;
use std::net::{SocketAddr, UdpSocket};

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

/// Opens a PSP socket, if asked to, at each IP address that the server listens on.
pub(crate) fn listen(
    endpoint: &Endpoint,
    ordinary: &[SocketAddr],
    server: &ServerArgs,
) -> Result<Vec<SocketAddr>> {
    let mut addresses = Vec::<SocketAddr>::new();
    let has_v4 = ordinary.iter().any(SocketAddr::is_ipv4);
    for mut address in ordinary.iter().copied().filter(|_| server.psp) {
        if addresses.iter().all(|other| other.ip() != address.ip()) {
            address.set_port(server.psp_port.unwrap_or(0));
            let socket = host::open(address, Type::DGRAM, has_v4).map(UdpSocket::from);
            let listening = socket.and_then(|socket| endpoint.listen_psp(socket));
            addresses.push(listening.map_err(|error| cannot_listen(address, &error))?);
        }
    }
    Ok(addresses)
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
