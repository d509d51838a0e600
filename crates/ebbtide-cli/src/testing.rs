//! Endpoints on loopback, for unit tests.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ebbtide::{ClientConfig, Connection, Endpoint, TransportConfig};

use crate::args::{ClientArgs, CommonArgs};
use crate::serve::host::{Credentials, quic_config};
use crate::tls::{self, Identity};

pub(crate) const LOOPBACK: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Settings under which a connection outlives any jump of a paused clock.
pub(crate) fn patient() -> TransportConfig {
    TransportConfig::default().max_idle_timeout(None).clone()
}

/// An endpoint for HTTP/3, with a certificate of its own.
pub(crate) fn server(transport: TransportConfig) -> (Endpoint, Arc<Credentials>) {
    let (credentials, common) = (
        Credentials::fixed(Identity::temporary().unwrap()),
        CommonArgs::default(),
    );
    let tls = tls::server_config(credentials.clone(), None, &common).unwrap();
    let mut config = quic_config(tls, &common).unwrap();
    config
        .alpn(&[ebbtide_h3::ALPN])
        .transport_config(transport.into());
    (Endpoint::server(config, LOOPBACK).unwrap(), credentials)
}

/// The client's end of a connection, which `server` must accept.
pub(crate) async fn connect(server: &Endpoint, transport: TransportConfig) -> Connection {
    let trust = ClientArgs {
        insecure: true,
        ..ClientArgs::default()
    };
    let tls = tls::client_config(&trust, &CommonArgs::default()).unwrap();
    let mut config = ClientConfig::new(tls.into()).unwrap();
    config
        .alpn(&[ebbtide_h3::ALPN])
        .transport_config(transport.into());
    let (client, address) = (
        Endpoint::client(LOOPBACK).unwrap(),
        server.local_addr().unwrap(),
    );
    client
        .connect_with(config, address, "localhost")
        .unwrap()
        .await
        .unwrap()
}

/// A body that never comes.
pub(crate) fn silence() -> crate::protocol::Body {
    let frames = futures_util::stream::pending::<std::io::Result<http_body::Frame<bytes::Bytes>>>();
    crate::protocol::boxed(http_body_util::StreamBody::new(frames))
}
