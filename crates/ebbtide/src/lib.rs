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
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | Set timeouts, windows and limits | [`TransportConfig`], [`EndpointConfig`] |
//! | Read without copying | [`RecvStream`] |
//! | Send unreliable messages | [`Connection::send_datagram`] |
//! | Send before the handshake completes | [`Connecting::into_0rtt`] |
//! | Use several paths, or change network | [`Connection::open_path`], [`scheduler`], [`Connection::migrate`] |
//! | Choose or write a congestion controller | [`congestion`] |
//! | Choose algorithms, or bring a rustls configuration | [`tls`] |
//! | Run over TCP, inside PSP, or on a transport of your own | [`tcpls`], [`psp`], [`socket`] |
//!
//! The crate `ebbtide-h3` adds HTTP/3, and `ebbtide-plugin` sandboxed plugins. `ebbtide-proto` is the
//! same QUIC without tokio. The versions of [`rustls`] and [`bytes`] that this API names are
//! re-exported.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `platform-verifier` | `ClientConfig::with_platform_verifier`, which trusts what the system trusts |
//! | `extension` | The `extension` module: the operations that plugins attach to |
//! | `ebpf` | Loading the congestion controllers that trusted TCPLS peers send. It needs Linux |
//! | `insecure-null-cipher` | Cipher suites that protect nothing, for measurement |

#![cfg_attr(docsrs, feature(doc_cfg))]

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

/// A panic in one task, such as in a user's congestion controller, must not make every later
/// `Drop` panic too.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// tokio's clock, so that tests can pause it.
fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
