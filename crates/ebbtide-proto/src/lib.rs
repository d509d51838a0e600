//! Sans-I/O QUIC with contiguous zero-copy receive: versions 1 and 2, and VReverso.
//!
//! This crate has no sockets, clocks or threads. Most programs want the `ebbtide` crate, which
//! drives it with tokio. To drive it yourself:
//!
//! 1. Pass received [`Datagrams`] to [`Endpoint::route`], and what it returns for a connection to
//!    [`Connection::receive`].
//! 2. Call [`Connection::handle_timeout`] when [`Connection::poll_timeout`] has passed.
//! 3. After either, or after using [`Connection::streams`], call [`Endpoint::maintain`], send
//!    what [`Connection::poll_transmit`] yields, and act on [`Connection::poll_event`].
//! 4. Once [`Connection::is_drained`], call [`Endpoint::remove`].
//!
//! [`Endpoint`] and [`Connection`] each show their part, and `examples/std_socket.rs` is a whole
//! client and server. [`psp`] also has a codec that needs no QUIC, and [`tcpls`] the settings with
//! which `ebbtide` carries the same streams over TCP.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `platform-verifier` | `ClientConfig::with_platform_verifier`, which trusts what the system trusts |
//! | `extension` | The `extension` module: the operations that plugins attach to |
//! | `insecure-null-cipher` | Cipher suites that protect nothing, for measurement |

#![cfg_attr(docsrs, feature(doc_cfg))]

use std::sync::{Mutex, MutexGuard, PoisonError};

mod config;
pub mod congestion;
mod crypto;
mod error;
mod event;
#[cfg(feature = "extension")]
pub mod extension;
#[cfg(fuzzing)]
pub mod fuzzing;
#[doc(hidden)]
pub mod internal;
mod limits;
mod load;
mod path;
pub mod psp;
mod qlog;
mod quic;
mod range_set;
mod recovery;
pub mod scheduler;
mod stats;
mod stream;
pub mod tcpls;
pub mod tls;
mod tuning;
mod version;
mod wire;

pub use {bytes, rustls};

pub use self::config::{ClientConfig, ConfigError, EndpointConfig, ServerConfig, TransportConfig};
pub use self::crypto::aead::{Cipher, CryptoBackend};
pub use self::crypto::quic_lb::{QuicLb, QuicLbError};
pub use self::crypto::shared_keys::SharedKeys;
pub use self::crypto::tls::HandshakeInfo;
pub use self::error::{
    ApplicationClose, ConnectError, ConnectionError, ExportError, MigrateError, PathError,
    TcpFailure, Timeout, TransportError, TransportErrorCode,
};
pub use self::event::Event;
pub use self::path::ecn::Ecn;
pub use self::path::route::Addresses;
pub use self::path::status::{PathClosure, PathHealth, PathId, PathStatus};
pub use self::quic::connection::Connection;
pub use self::quic::datagram::{SendDatagramError, WhenFull};
pub use self::quic::endpoint::{ConnectionHandle, Endpoint, Routed};
pub use self::quic::id_generator::ConnectionIdGenerator;
pub use self::quic::incoming::Incoming;
pub use self::quic::io::{Datagrams, ReceiveBuffer, Reply, Transmit};
pub use self::quic::shard::Stray;
pub use self::stats::{ConnectionStats, EndpointStats, PathStats};
pub use self::stream::{Dir, ReadError, StreamId, Streams, WriteError};
pub use self::tcpls::Carrier;
pub use self::version::{Side, Version};
pub use self::wire::connection_id::ConnectionId;
pub use self::wire::varint::{VarInt, VarIntBoundsExceeded};

/// Our locks guard caches and pools, which stay valid whatever panics while they are held.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
