//! The algorithms of the handshake, for programs that build their own rustls configuration.
//!
//! The default configurations use [`provider`]. To choose a key exchange, keep only that one:
//!
//! ```
//! use ebbtide_proto::rustls::{self, NamedGroup, RootCertStore};
//! use ebbtide_proto::{ClientConfig, tls};
//!
//! let mut provider = tls::provider();
//! provider.kx_groups.retain(|group| group.name() == NamedGroup::MLKEM1024);
//! let tls = rustls::ClientConfig::builder_with_provider(provider.into())
//!     .with_safe_default_protocol_versions()?
//!     .with_root_certificates(RootCertStore::empty())
//!     .with_no_client_auth();
//! let config = ClientConfig::new(tls.into())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use crate::crypto::groups::{MLKEM512, SECP521R1};
#[cfg(feature = "insecure-null-cipher")]
pub use crate::crypto::insecure::InsecureCipher;
pub use crate::crypto::provider::{CommonKeyShares, check_chain_size, provider, server_config};
