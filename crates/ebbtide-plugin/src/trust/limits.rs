//! Every bound on what a peer, a service or a plugin's author can make this end hold or do.

use std::time::Duration;

/// A name is also a file name, and many of them must fit in a ClientHello.
pub(crate) const NAME_BYTES: usize = 64;
/// The validators of one policy, and so the proofs of one plugin.
pub(crate) const VALIDATORS: usize = 16;
/// Room to name every validator several times over.
pub(crate) const FORMULA_BYTES: usize = 1024;
/// Parentheses within parentheses, which the parser follows on the stack.
pub(crate) const FORMULA_DEPTH: usize = 16;
/// A tree deepens until no leaf holds more, so names made to collide cannot bloat a proof.
pub(crate) const LEAF_BINDINGS: usize = 4;
/// How far ahead of this end's clock a validator's may be.
pub(crate) const CLOCK_SKEW: Duration = Duration::from_secs(300);
/// Plugins in a cache. A handshake lists them all, and the oldest makes way for a new one.
pub(crate) const CACHED_PLUGINS: usize = 16;
/// Roots remembered of each validator, to compare with those that others were shown.
pub(crate) const CACHED_ROOTS: usize = 32;
/// Disowned bindings remembered. Any developer can make more, so the oldest make way.
pub(crate) const CACHED_DENIALS: usize = 256;
/// A cached plugin in base64 with its proofs, and room to spare.
pub(crate) const CACHE_FILE_BYTES: u64 = 4 * crate::MAX_PLUGIN_BYTES as u64;

/// Instructions read and values copied for one module's termination proof: about a second.
pub(crate) const PROOF_STEPS: usize = 2_000_000;
/// Unknowns in one sum. A loop's test seldom has more than three.
pub(crate) const PROOF_TERMS: usize = 6;
/// Comparisons that one condition may stand for, as `a < b && c != d` does for two.
pub(crate) const PROOF_IMPLICATIONS: usize = 4;
/// Comparisons remembered along one path; the latest are the likeliest to end a loop.
pub(crate) const PROOF_FACTS: usize = 24;
