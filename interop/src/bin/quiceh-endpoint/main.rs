//! quiceh, the reference stack for VReverso, as a peer that speaks only that version.

mod client;
mod server;

use std::fs::File;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use ebbtide_interop::{Options, PATIENCE, Role};
use quiceh::{Config, Connection, ConnectionId, RecvInfo, h3};

const MAX_DATAGRAM: usize = 1350;
/// Closed before its handshake is confirmed, a quiceh connection never runs out of ACKs to send.
const MAX_BURST: usize = 200;
const ID_LENGTH: usize = 16;

fn main() -> Result<()> {
    let options = Options::parse();
    match &options.role {
        Role::Client(client) => client::run(&options, client),
        Role::Server(server) => server::run(&options, server),
    }
}

fn config(options: &Options) -> Result<Config> {
    let mut config = Config::new(quiceh::PROTOCOL_VERSION_VREVERSO)?;
    config.set_application_protos(&[options.alpn()])?;
    config.set_max_idle_timeout(PATIENCE.as_millis().try_into()?);
    config.set_max_send_udp_payload_size(MAX_DATAGRAM);
    config.set_initial_max_data(10_000_000);
    config.set_initial_max_stream_data_bidi_local(1_000_000);
    config.set_initial_max_stream_data_bidi_remote(1_000_000);
    config.set_initial_max_stream_data_uni(1_000_000);
    config.set_initial_max_streams_bidi(100);
    config.set_initial_max_streams_uni(100);
    // Also bounds how many addresses the peer may appear from.
    config.set_active_connection_id_limit(8);
    config.log_keys();
    if options.early_data {
        config.enable_early_data();
    }
    Ok(config)
}

fn random_id() -> ConnectionId<'static> {
    ConnectionId::from_vec(fastrand::u128(..).to_be_bytes().to_vec())
}

fn log_keys(connection: &mut Connection) -> Result<()> {
    if let Some(path) = std::env::var_os("SSLKEYLOGFILE") {
        let file = File::options().create(true).append(true).open(path)?;
        connection.set_keylog(Box::new(std::io::LineWriter::new(file)));
    }
    Ok(())
}

/// Waits for a datagram, until the timeout at most.
fn receive(socket: &UdpSocket, timeout: Option<Duration>) -> Result<Option<(Vec<u8>, RecvInfo)>> {
    // The socket refuses a timeout of zero.
    socket.set_read_timeout(timeout.map(|timeout| timeout.max(Duration::from_millis(1))))?;
    let mut datagram = vec![0; 2048];
    match socket.recv_from(&mut datagram) {
        Ok((length, from)) => {
            datagram.truncate(length);
            let to = socket.local_addr()?;
            Ok(Some((datagram, RecvInfo { from, to })))
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn deliver(connection: &mut Connection, datagram: &mut [u8], info: RecvInfo) {
    if let Err(error) = connection.recv(datagram, info) {
        eprintln!("dropped a datagram: {error}");
    }
}

fn transmit(connection: &mut Connection, socket: &UdpSocket) -> Result<()> {
    let mut datagram = [0; MAX_DATAGRAM];
    for _ in 0..MAX_BURST {
        match connection.send(&mut datagram) {
            Ok((length, info)) => socket.send_to(&datagram[..length], info.to)?,
            Err(quiceh::Error::Done) => break,
            Err(error) => return Err(error.into()),
        };
    }
    Ok(())
}

/// Appends what has arrived on a stream. Returns whether the stream has ended.
fn read_stream(connection: &mut Connection, stream: u64, into: &mut Vec<u8>) -> Result<bool> {
    loop {
        let (data, length, fin) = match connection.stream_peek(stream) {
            Err(quiceh::Error::Done) => return Ok(false),
            other => other?,
        };
        into.extend_from_slice(data);
        connection.stream_consumed(stream, length)?;
        if fin || length == 0 {
            return Ok(fin);
        }
    }
}

fn next_event(
    http3: &mut h3::Connection,
    connection: &mut Connection,
) -> Result<Option<(u64, h3::Event)>> {
    match http3.poll(connection) {
        Err(h3::Error::Done) => Ok(None),
        other => Ok(Some(other?)),
    }
}
