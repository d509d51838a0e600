//! Joins a TCP connection to a CONNECT tunnel (RFC 9114, section 4.4).

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use ebbtide_h3::{Code, Tunnel, TunnelReceiver, TunnelSender};
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::tuning;

/// A connection that is reset unless it reaches its proper end, even if this process is killed.
/// Its other end can therefore never take a transfer that was cut off for a whole one.
pub(crate) struct Guarded(TcpStream);

impl Guarded {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        Ok(Self(stream))
    }

    /// Copies until both directions have ended. An end is passed on as an end of that direction
    /// alone, and a failure of either side as a reset of the other.
    pub(crate) async fn splice(mut self, tunnel: Tunnel) -> io::Result<()> {
        let (mut sender, mut receiver) = tunnel.split();
        let (reader, mut writer) = self.0.split();
        let outcome = {
            let inward = to_socket(&mut receiver, &mut writer);
            let outward = to_tunnel(&reader, &mut sender);
            let both = async { tokio::try_join!(inward, outward) };
            tokio::select! {
                biased;
                outcome = both => outcome.map(drop),
                // Neither direction need be using the socket when it is reset.
                _ = reader.ready(Interest::ERROR) => Err(io::ErrorKind::ConnectionReset.into()),
            }
        };
        match outcome {
            Ok(()) => SockRef::from(&self.0).set_linger(None),
            Err(error) => {
                sender.abort(Code::CONNECT_ERROR);
                Err(error)
            }
        }
    }
}

async fn to_tunnel(socket: &ReadHalf<'_>, tunnel: &mut TunnelSender) -> io::Result<()> {
    loop {
        tokio::select! {
            biased;
            ready = socket.readable() => ready?,
            error = tunnel.interrupted() => return Err(error.into()),
        }
        // Made only now, so that an idle connection holds no buffer.
        let mut buffer = BytesMut::with_capacity(tuning::SPLICE_READ);
        let data = match socket.try_read_buf(&mut buffer) {
            Ok(0) => return Ok(tunnel.finish().await?),
            // The transport keeps the whole buffer until its data is acknowledged.
            Ok(read) if read < tuning::SPLICE_READ / 2 => Bytes::copy_from_slice(&buffer),
            Ok(_) => buffer.split().freeze(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            Err(error) => return Err(error),
        };
        drop(buffer);
        tunnel.send(data).await?;
    }
}

async fn to_socket(tunnel: &mut TunnelReceiver, socket: &mut WriteHalf<'_>) -> io::Result<()> {
    while let Some(data) = tunnel.recv().await? {
        socket.write_all(&data).await?;
    }
    socket.shutdown().await
}
