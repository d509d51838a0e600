//! PSP, Google's packet encryption for data centres: a codec for any payload, which starts at
//! [`Sender`] and [`Receiver`], and QUIC inside it.
//!
//! A connection starts as ordinary QUIC, and moves to the server's PSP port if both ends ask for
//! that. It then lacks forward secrecy until both ends' master keys are evicted.
//!
//! ```no_run
//! # async fn example(mut server: ebbtide::ServerConfig, mut client: ebbtide::ClientConfig)
//! # -> Result<(), Box<dyn std::error::Error>> {
//! use std::{net::UdpSocket, sync::Arc};
//! use ebbtide::{Endpoint, TransportConfig, psp};
//!
//! let transport = Arc::new(TransportConfig::default().psp(Some(psp::Config::default())).clone());
//! server.transport_config(transport.clone());
//! let listener = Endpoint::server(server, "127.0.0.1:4433".parse()?)?;
//! listener.listen_psp(UdpSocket::bind("127.0.0.1:4434")?)?;
//!
//! client.transport_config(transport);
//! let endpoint = Endpoint::client("127.0.0.1:0".parse()?)?;
//! let connection = endpoint.connect_with(client, listener.local_addr()?, "localhost")?.await?;
//! if let Err(why) = connection.wait_for_psp().await? {
//!     eprintln!("staying on ordinary QUIC: {why}");
//! }
//! # Ok(())
//! # }
//! ```

use std::io;
use std::net::SocketAddr;

pub use ebbtide_proto::psp::*;

use crate::carrier::Core;
use crate::shared::{ConnectionState, Topic};
use crate::socket::{Port, UdpSocket};
use crate::{Connection, ConnectionError, Endpoint, lock};

impl Endpoint {
    /// Takes PSP, and nothing else, on `socket`, and returns its address. A server offers PSP to
    /// later clients that reach it at that socket's IP address. A client needs no such socket, but
    /// uses one if it has it.
    pub fn listen_psp(&self, socket: std::net::UdpSocket) -> io::Result<SocketAddr> {
        let mut port = Port::new(UdpSocket::new(socket)?, None)?;
        port.is_psp = true;
        let address = port.address;
        self.update(|state| {
            state.ports.first().ok_or_else(crate::endpoint::stopped)?;
            state.proto.add_psp_address(port.local());
            state.edit_ports(|_| true, Some(port.into()));
            Ok(address)
        })
    }

    /// Rotates the PSP master keys now, ahead of their schedule, and has every connection issue
    /// new keys. A second call evicts the key that was active before the first.
    pub fn rotate_psp_keys(&self) {
        self.update(|state| {
            state.proto.rotate_psp_keys();
            for connection in Vec::from_iter(state.connections.values().cloned()) {
                state.supply(&connection);
            }
        });
    }

    /// All PSP packets so far: those of every connection, and those that reached none.
    pub fn psp_counters(&self) -> Counters {
        lock(&self.shared().state).proto.psp_counters()
    }
}

impl Connection {
    /// Whether packets travel in PSP. If they stop getting through, a client goes back to ordinary
    /// QUIC and tries once more.
    pub fn psp_status(&self) -> Status {
        status(&self.shared().lock())
    }

    /// Waits until packets travel in PSP, or it is clear why they will not. Until then, whatever is
    /// written goes as ordinary QUIC.
    ///
    /// Cancel safe.
    pub async fn wait_for_psp(&self) -> Result<Result<(), Unavailable>, ConnectionError> {
        let outcome = |state: &mut ConnectionState| match status(state) {
            Status::Active => Some(Ok(())),
            Status::Unavailable(why) => Some(Err(why)),
            _ => None,
        };
        self.shared().wait_for(Topic::Lifecycle, outcome).await
    }
}

fn status(state: &ConnectionState) -> Status {
    match &state.proto {
        Core::Quic(quic) => quic.psp_status(),
        Core::Tcp(_) => Status::Unavailable(Unavailable::Disabled),
    }
}
