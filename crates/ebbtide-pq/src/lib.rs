//! **Experimental** post-quantum key exchanges and signatures for Ebbtide, or for any rustls program.
//!
//! Most have private code points, so they work only between two ends that use this crate, and some
//! predate their standards. Their libraries are unaudited. Use them to measure, not to protect.
//!
//! | Feature | Adds |
//! |---|---|
//! | `ml-kem-hybrids` | ML-KEM-512, -768 and -1024, each with the NIST curve of its level |
//! | `hqc` | HQC-128, -192 and -256, alone and with those curves |
//! | `bike` | BIKE-L1, -L3 and -L5, likewise. It builds liboqs, with CMake and libclang |
//! | `fn-dsa` | FN-DSA-512 and -1024 (Falcon) |
//! | `slh-dsa` | The twelve sets of SLH-DSA (SPHINCS+) |
//!
//! Build both ends' rustls configurations on [`provider`]. [`KEY_EXCHANGES`] and [`SIGNATURES`] list
//! every algorithm, whether or not its feature is on.
//!
//! ```
//! use ebbtide_pq::rustls::{ClientConfig, RootCertStore};
//!
//! let mut provider = ebbtide_pq::provider();
//! let hybrid = ebbtide_pq::KEY_EXCHANGES.iter().find(|it| it.name() == "P256-HQC-128");
//! match hybrid.and_then(|it| it.group()) {
//!     Some(group) => provider.kx_groups = vec![group],
//!     None => eprintln!("this build lacks the feature hqc"),
//! }
//! let tls = ClientConfig::builder_with_provider(provider.into())
//!     .with_safe_default_protocol_versions()?
//!     .with_root_certificates(RootCertStore::empty())
//!     .with_no_client_auth();
//! # Ok::<(), ebbtide_pq::rustls::Error>(())
//! ```

use rustls::crypto::CryptoProvider;

/// `Some($value)` in a build with `$feature`; otherwise `None`, and `$value` need not compile.
macro_rules! with_feature {
    ($feature:literal, $value:expr) => {{
        #[cfg(feature = $feature)]
        let value = Some($value as _);
        #[cfg(not(feature = $feature))]
        let value = None;
        value
    }};
}

#[cfg(feature = "bike")]
mod bike;
#[cfg(feature = "fn-dsa")]
mod falcon;
#[cfg(feature = "hqc")]
mod hqc;
mod key;
mod key_exchange;
#[cfg(any(feature = "fn-dsa", feature = "hqc", feature = "slh-dsa"))]
mod random;
mod signature;
#[cfg(feature = "slh-dsa")]
mod sphincs;

pub use rustls;

pub use self::key::Key;
pub use self::key_exchange::{KEY_EXCHANGES, KeyExchange};
pub use self::signature::{SIGNATURES, Signature};

/// Ebbtide's provider, with this build's algorithms after the standard ones. It loads their private
/// keys too.
pub fn provider() -> CryptoProvider {
    let mut provider = ebbtide_proto::tls::provider();
    let groups = KEY_EXCHANGES.iter().filter_map(KeyExchange::group);
    provider.kx_groups.extend(groups);
    provider.signature_verification_algorithms = signature::verifiers();
    provider.key_provider = &key::Loader;
    provider
}

fn lacks(name: &str, feature: &str) -> rustls::Error {
    rustls::Error::General(format!("{name} needs a build with the feature {feature}"))
}
