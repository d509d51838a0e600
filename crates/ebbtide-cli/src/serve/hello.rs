//! Reads a ClientHello, which says whether its TCP connection is for TCPLS or for HTTP.

use rustls::server::{Accepted, Acceptor};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::protocol::BoxError;
use crate::tuning;

pub(super) enum Hello {
    /// With all that has been read.
    Tcpls(Vec<u8>),
    Other(Box<Accepted>),
}

/// rustls refuses a hello above 64 KiB, which bounds what is read.
pub(super) async fn read(stream: &mut TcpStream) -> Result<Hello, BoxError> {
    let (mut acceptor, mut read) = (Acceptor::default(), Vec::new());
    loop {
        let before = read.len();
        read.reserve(tuning::HELLO_READ);
        if stream.read_buf(&mut read).await? == 0 {
            return Err("left before its TLS handshake".into());
        }
        let mut new = &read[before..];
        while !new.is_empty() && acceptor.read_tls(&mut new)? > 0 {}
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let mut offered = accepted.client_hello().alpn().into_iter().flatten();
                let is_tcpls = offered.any(ebbtide::tcpls::is_tcpls_protocol);
                drop(offered);
                return Ok(match is_tcpls {
                    true => Hello::Tcpls(read),
                    false => Hello::Other(accepted.into()),
                });
            }
            Err((error, mut alert)) => {
                let mut answer = Vec::new();
                alert.write_all(&mut answer)?;
                stream.write_all(&answer).await?;
                return Err(error.into());
            }
        }
    }
}
