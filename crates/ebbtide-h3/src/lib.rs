//! HTTP/3 on the [`ebbtide`] QUIC stack.
//!
//! [`Server`] serves any `tower::Service`, such as an axum `Router`. [`Client`] sends [`http`]
//! requests to any origin, and [`ClientConnection`] sends them over one connection that you made.
//! Bodies stream in both directions at once, and this crate copies none of their bytes.
//!
//! ```no_run
//! use axum::{Router, routing::get};
//!
//! # async fn run(mut config: ebbtide::ServerConfig) -> Result<(), ebbtide_h3::BoxError> {
//! config.alpn(&[ebbtide_h3::ALPN]);
//! let endpoint = ebbtide::Endpoint::server(config, "127.0.0.1:4433".parse()?)?;
//! let app = Router::new().route("/", get(async || "hello"));
//! ebbtide_h3::Server::default().serve(&endpoint, app).await;
//! # Ok(())
//! # }
//! ```
//!
//! The crate implements RFC 9114 without server push, QPACK (RFC 9204), priorities (RFC 9218),
//! extended CONNECT (RFC 9220), datagrams and capsules (RFC 9297), and early data (RFC 8470).
//!
//! [`Tunnel`] is where CONNECT, datagrams and capsules start. The versions of [`http`], [`http_body`],
//! [`tower_service`] and [`bytes`] that this API names are re-exported.

mod body;
mod capsule;
mod client;
mod config;
mod connection;
mod error;
mod frame;
#[cfg(fuzzing)]
#[allow(missing_debug_implementations)]
pub mod fuzzing;
#[doc(hidden)]
pub mod internal;
mod limits;
mod message;
mod priority;
mod qpack;
mod server;
mod settings;
mod stream;
mod tunnel;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use {bytes, http, http_body, tower_service};

pub use body::Body;
pub use capsule::{Capsule, CapsuleReceiver, CapsuleSender, DatagramSender};
pub use client::{Client, ClientConnection};
pub use config::{Config, EarlyRequests};
pub use connection::Stats;
pub use error::{BoxError, Code, Error, ErrorKind};
pub use message::Protocol;
pub use priority::Priority;
pub use qpack::QpackStats;
pub use server::{EarlyData, Peer, Server};
pub use tunnel::{PendingTunnel, Tunnel, TunnelReceiver, TunnelSender};

/// The name of HTTP/3 in the TLS handshake. List it in the transport's configuration.
pub const ALPN: &[u8] = b"h3";

/// Locks without regard to poison, since destructors must still reset their streams in a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
