//! What Ebbtide's own crates and tests share. **It is not part of the public API**, and may change in
//! any release.
//!
//! Most of it serves the tool's repository, validator and auditor. A developer signs a [`Release`],
//! which a repository appends to its [`Chain`]. Validators check it, put its [`Binding`] in a
//! [`Tree`], and sign one [`Root`] an epoch, from which peers get [`Attestation`]s. Whoever signs two
//! things that cannot both be true leaves [`Evidence`].

use std::time::SystemTime;

use ebbtide_proto::extension::Definition;

use crate::Plugin;
pub use crate::trust::cache::Cache;
pub use crate::trust::chain::{Chain, ChainError, Entry, Link, Record};
pub use crate::trust::crypto::{Signed, SigningKey, Statement};
pub use crate::trust::encoding::{Blob, Document, FormatError};
pub use crate::trust::evidence::{Evidence, EvidenceError, Spurious, take_turns};
pub use crate::trust::examine::examine;
pub use crate::trust::statements::{Attestation, Denial, Outcome, Package, Release, Root, Verdict};
pub use crate::trust::termination::{ModuleError, Termination, prove_termination};
pub use crate::trust::tree::{Proof, ProofError, Tree, TreeHead};
use crate::trust::{Binding, Cause, Name, Party, Refusal};

/// The workings of a [`Verifier`](crate::trust::Verifier).
pub trait VerifierExt {
    /// Where it keeps plugins, roots and evidence.
    fn cache(&self) -> &Cache;

    /// Returns those of `proofs` that hold, if they meet the formula. Their roots go into the
    /// cache either way. `source` is who supplied them.
    fn verify(
        &self,
        binding: &Binding,
        proofs: &[Attestation],
        source: &Party,
        now: SystemTime,
    ) -> Result<Vec<Attestation>, Refusal>;
}

/// Blames `source`, which supplied the plugin, unless `cause` points to another party.
pub fn refuse(plugin: &Name, cause: Cause, source: &Party) -> Refusal {
    Refusal::new(plugin, cause, source)
}

/// [`Plugin::definition`] for a connection whose peer is known by other means to run the plugin too.
pub fn agreed_definition(plugin: &Plugin) -> Definition {
    plugin.agreed_definition()
}
