//! Fast QUIC for tokio: versions 1 and 2, and VReverso, whose packets decrypt straight into the
//! buffer that the application reads.
//!
//! An [`Endpoint`] owns UDP sockets and makes [`Connection`]s, which carry [`SendStream`]s,
//! [`RecvStream`]s and datagrams. The API is shaped like quinn's, with one difference to know
//! first: **dropping an unfinished [`SendStream`] resets it**, so that cut-off data never looks whole.
//! Where UDP does not get through, [`tcpls`] carries the same connections over TCP.
//!
//! ```
//! use ebbtide::{ClientConfig, Endpoint, ServerConfig, rustls};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
//! let certificate = identity.cert.der().clone();
//! let config = ServerConfig::with_single_cert(vec![certificate.clone()], identity.signing_key.into())?;
//! let server = Endpoint::server(config, "127.0.0.1:0".parse()?)?;
//!
//! let mut roots = rustls::RootCertStore::empty();
//! roots.add(certificate)?;
//! let client = Endpoint::client("127.0.0.1:0".parse()?)?;
//! client.set_default_client_config(ClientConfig::with_root_certificates(roots.into())?);
//!
//! let connecting = client.connect(server.local_addr()?, "localhost")?;
//! let accepted = server.accept().await.ok_or("closed")?.await?;
//! let mut send = connecting.await?.open_uni().await?;
//! send.write_all(b"hello").await?;
//! send.finish()?;
//! assert_eq!(accepted.accept_uni().await?.read_to_end(1024).await?, b"hello");
//! # Ok(())
//! # }
//! ```

use std::sync::{Mutex, MutexGuard, PoisonError};

mod budget;
mod carrier;
mod connecting;
mod connection;
mod driver;
mod endpoint;
mod error;
#[cfg(feature = "extension")]
mod extend;
#[doc(hidden)]
pub mod internal;
mod migration;
mod path;
pub mod psp;
mod recv_stream;
mod send_stream;
mod shards;
mod shared;
pub mod socket;
pub mod tcpls;

#[cfg(feature = "extension")]
pub use ebbtide_proto::extension;
pub use ebbtide_proto::{
    Addresses, ApplicationClose, Carrier, Cipher, ClientConfig, ConfigError, ConnectError,
    ConnectionError, ConnectionId, ConnectionIdGenerator, ConnectionStats, CryptoBackend, Dir,
    EndpointConfig, EndpointStats, ExportError, HandshakeInfo, PathClosure, PathHealth, PathId,
    PathStats, PathStatus, QuicLb, QuicLbError, ServerConfig, SharedKeys, Side, StreamId,
    TcpFailure, Timeout, TransportConfig, TransportError, TransportErrorCode, VarInt,
    VarIntBoundsExceeded, Version, bytes, congestion, rustls, scheduler, tls,
};

pub use self::connecting::{Connecting, Incoming, RetryError};
pub use self::connection::Connection;
pub use self::endpoint::Endpoint;
pub use self::error::{MigrateError, PathError, ReadError, SendDatagramError, WriteError};
pub use self::path::{PathEvent, PathEvents, PathOptions};
pub use self::recv_stream::RecvStream;
pub use self::send_stream::SendStream;
pub use self::shards::{Shard, Shards};

/// Errors must fit `Box<dyn Error + Send + Sync>`, and handles be shared among tasks.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Endpoint, Connection, Incoming, PathEvents)>();
    is_shareable::<(RetryError, MigrateError, PathError, ReadError, WriteError)>();
};

/// A panic in one task, such as in a user's congestion controller, must not make every later
/// `Drop` panic too.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// tokio's clock, so that tests can pause it.
fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
