//! Settings for endpoints and connections.

mod client;
mod endpoint;
mod server;
mod transport;

pub use self::client::ClientConfig;
pub use self::endpoint::EndpointConfig;
pub use self::server::ServerConfig;
pub use self::transport::TransportConfig;

/// A TLS configuration cannot be used for QUIC, or could not be built.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("unusable TLS configuration: {0}")]
pub struct ConfigError(#[from] rustls::Error);
