//! Reaches the targets of tunnels.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ebbtide_h3::Code;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::tunnel::datagram::{Arrival, Inlet, Outlet};
use crate::tunnel::{Dropped, Status};
use crate::{limits, tuning};

/// Each address gets a head start over the next, which ends when it fails (RFC 8305, section 5).
/// Unlike a dial to a server, this is on every connection's way, so a refusal must cost no wait.
pub(super) async fn connect_tcp(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let (mut untried, mut attempts) = (addresses.iter().copied(), FuturesUnordered::new());
    let mut error = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        attempts.extend(untried.next().map(TcpStream::connect));
        match timeout(tuning::NEXT_ADDRESS_DELAY, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(None) => return Err(error),
            // A refusal says more than another family's lack of a route.
            Ok(Some(Err(next))) if error.kind() != io::ErrorKind::ConnectionRefused => error = next,
            _ => {}
        }
    }
}

/// UDP cannot tell which address works, and more targets listen on IPv4.
pub(super) fn connect_udp(mut addresses: Vec<SocketAddr>) -> io::Result<UdpSocket> {
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let connect = |remote: SocketAddr| {
        let socket = match remote {
            SocketAddr::V4(_) => std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?,
            SocketAddr::V6(_) => std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
        };
        socket.connect(remote)?;
        socket.set_nonblocking(true)?;
        UdpSocket::from_std(socket)
    };
    let unknown = Err(io::ErrorKind::AddrNotAvailable.into());
    (addresses.into_iter()).fold(unknown, |found, remote| found.or_else(|_| connect(remote)))
}

/// RFC 9298, section 3.1. The socket is connected, so it hears only the target.
pub(super) async fn relay(
    socket: UdpSocket,
    outlet: Outlet,
    mut inlet: Inlet,
    status: Arc<Status>,
) {
    let mut reply = Vec::with_capacity(limits::UDP_PAYLOAD);
    loop {
        let mut errors = Vec::new();
        tokio::select! {
            arrival = inlet.recv() => match arrival {
                Ok(Arrival::Payloads(payloads)) => {
                    for payload in payloads {
                        errors.extend(socket.send(&payload).await.err());
                    }
                }
                Ok(Arrival::Capsule(_)) => {}
                Ok(Arrival::End) | Err(_) => return,
            },
            received = socket.recv_buf(&mut reply) => match received {
                Ok(_) => outlet.send(&[&reply]),
                Err(error) => errors.push(error),
            },
        }
        reply.clear();
        status.count(Dropped::Undeliverable, errors.len());
        if errors
            .iter()
            .any(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            return outlet.abort(Code::CONNECT_ERROR);
        }
    }
}
