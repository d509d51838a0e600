//! Which published plugins to take from a peer.
//!
//! A developer publishes a plugin under a [`Name`]. Validators check it, and each signs proofs of
//! the [`Binding`] of that name to that code. A [`Verifier`] takes a plugin whose proofs meet the
//! [`Formula`] of its [`TrustPolicy`], and otherwise gives a [`Refusal`] that says who is at fault.
//!
//! Nothing here uses the network. The `ebbtide plugin` command publishes, validates, fetches and
//! audits; the manual's `plugin-trust.md` has the threat model, and `plugin-formats.md` the formats.

pub(crate) mod cache;
pub(crate) mod chain;
pub(crate) mod crypto;
pub(crate) mod encoding;
pub(crate) mod evidence;
pub(crate) mod examine;
mod formula;
pub(crate) mod limits;
mod name;
mod policy;
mod refusal;
pub(crate) mod statements;
pub(crate) mod termination;
pub(crate) mod tree;
mod verifier;

pub use self::cache::CacheError;
pub use self::crypto::{Digest, KeyError, PublicKey};
pub use self::formula::{Formula, FormulaError};
pub use self::name::{Name, NameError};
pub use self::policy::{Service, TrustPolicy, TrustPolicyError};
pub use self::refusal::{Cause, Party, Refusal};
pub use self::tree::Binding;
pub use self::verifier::Verifier;
