//! Trust in plugins that anyone can audit.
//!
//! A developer signs a [`Release`], which a repository appends to its [`Chain`]. Validators check
//! it, put its [`Binding`] in a [`Tree`], and sign one [`Root`] an epoch. A peer's [`Verifier`]
//! takes a plugin whose [`Attestation`]s meet the [`Formula`] of its [`TrustPolicy`]. Whoever signs
//! two things that cannot both be true leaves [`Evidence`].
//!
//! Nothing here uses the network. `docs/plugin-trust.md` has the threat model, and
//! `docs/plugin-formats.md` the formats.

mod cache;
mod chain;
mod crypto;
pub(crate) mod encoding;
mod evidence;
mod examine;
mod formula;
pub(crate) mod limits;
mod name;
mod policy;
mod refusal;
mod statements;
mod termination;
mod tree;
mod verifier;

pub use self::cache::{Cache, CacheError};
pub use self::chain::{Chain, ChainError, Entry, Link, Record};
pub use self::crypto::{Digest, KeyError, PublicKey, Signed, SigningKey, Statement};
pub use self::encoding::{Blob, Document, FormatError};
pub use self::evidence::{Evidence, EvidenceError, Spurious};
pub use self::examine::examine;
pub use self::formula::{Formula, FormulaError};
pub use self::name::{Name, NameError};
pub use self::policy::{Service, TrustPolicy, TrustPolicyError};
pub use self::refusal::{Cause, Party, Refusal};
pub use self::statements::{Attestation, Denial, Outcome, Package, Release, Root, Verdict};
pub use self::termination::Termination;
#[doc(hidden)]
pub use self::termination::{ModuleError, prove_termination};
pub use self::tree::{Binding, Proof, ProofError, Tree, TreeHead};
pub use self::verifier::Verifier;
