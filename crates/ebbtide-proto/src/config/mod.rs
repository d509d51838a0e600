//! Settings for endpoints and connections.

mod client;
mod endpoint;
mod server;
mod transport;

use rustls::crypto::CryptoProvider;

pub use self::client::ClientConfig;
pub use self::endpoint::EndpointConfig;
pub use self::server::ServerConfig;
pub use self::transport::TransportConfig;

/// A TLS configuration cannot be used for QUIC, or could not be built.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("unusable TLS configuration: {0}")]
pub struct ConfigError(#[from] rustls::Error);

/// Always named, never the process's default: rustls panics if it cannot tell which that is.
fn provider() -> CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}
