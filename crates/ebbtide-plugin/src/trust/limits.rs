//! Every bound on what a peer, a service or a plugin's author can make this end hold or do.

use std::time::Duration;

/// A name is also a file name, and many of them must fit in a ClientHello.
/// Test: `names_are_plain`.
pub(crate) const NAME_BYTES: usize = 64;
/// The validators of one policy, and so the proofs of one plugin.
/// Test: `a_policy_that_could_mislead_is_refused`.
pub(crate) const VALIDATORS: usize = 16;
/// Room to name every validator several times over.
/// Test: `mistakes_are_located`.
pub(crate) const FORMULA_BYTES: usize = 1024;
/// Parentheses within parentheses, which the parser follows on the stack.
/// Test: `mistakes_are_located`.
pub(crate) const FORMULA_DEPTH: usize = 16;
/// A tree deepens until no leaf holds more, so names made to collide cannot bloat a proof.
/// Test: `names_made_to_collide_deepen_the_tree_and_not_a_leaf`.
pub(crate) const LEAF_BINDINGS: usize = 4;
/// How far ahead of this end's clock a validator's may be.
/// Test: `a_validators_clock_may_be_a_little_ahead`.
pub(crate) const CLOCK_SKEW: Duration = Duration::from_secs(300);
/// Plugins in a cache. A handshake lists them all, and the oldest makes way for a new one.
/// Test: `a_cache_is_bounded_and_sets_damage_aside`.
pub(crate) const CACHED_PLUGINS: usize = 16;
/// Roots remembered of each validator, to compare with those that others were shown.
/// Test: `a_cache_is_bounded_and_sets_damage_aside`.
pub(crate) const CACHED_ROOTS: usize = 32;
/// Disowned bindings remembered. Any developer can make more, so the oldest of the owner who has
/// the most makes way.
/// Test: `a_flood_of_denials_pushes_out_only_its_owners`.
pub(crate) const CACHED_DENIALS: usize = 256;
/// A cached plugin in base64 with its proofs, and room to spare.
/// Test: `the_largest_plugin_is_cached_and_a_far_longer_file_is_not_read`.
pub(crate) const CACHE_FILE_BYTES: u64 = 4 * crate::MAX_PLUGIN_BYTES as u64;

/// Instructions read and values copied for one module's termination proof: about a second.
/// Test: `a_module_made_to_be_slow_is_given_up_on`.
pub(crate) const PROOF_STEPS: usize = 2_000_000;
/// Unknowns in one sum. A loop's test seldom has more than three.
/// Test: `long_sums_and_conditions_are_cut_short`.
pub(crate) const PROOF_TERMS: usize = 6;
/// Comparisons that one condition may stand for, as `a < b && c != d` does for two.
/// Test: `long_sums_and_conditions_are_cut_short`.
pub(crate) const PROOF_IMPLICATIONS: usize = 4;
/// Comparisons remembered along one path; the latest are the likeliest to end a loop.
/// Test: `a_comparison_is_forgotten_after_many_others`.
pub(crate) const PROOF_FACTS: usize = 24;
