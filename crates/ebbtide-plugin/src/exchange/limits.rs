//! Every bound on what a peer can make an exchange hold or do.

/// Plugins that one end offers on a connection. They travel one after another.
/// Test: `only_four_plugins_can_be_offered`.
pub(crate) const OFFERS: usize = 4;
/// The data in one frame, which then fits in the smallest packet on any path.
/// Test: `a_chunk_is_as_long_as_its_place_says`.
pub(crate) const CHUNK_BYTES: usize = 1024;
/// Frames that wait for room in a packet: enough to fill a batch.
/// Test: `a_download_does_not_wait_for_a_large_plugin`.
pub(crate) const RESERVED_FRAMES: usize = 32;
/// The longest formula, with spaces, and the most validators with their keys.
/// Test: `a_long_request_is_refused_on_its_first_chunk_and_the_longest_honest_one_is_not`.
pub(crate) const REQUEST_BYTES: usize = 8 * 1024;
/// A proof of the deepest tree from each of the most validators.
/// Test: `long_proofs_and_code_are_refused_on_their_first_chunk`.
pub(crate) const PROOF_BYTES: usize = 48 * 1024;
/// What zlib can add to the largest plugin, if it does not compress at all.
/// Test: `long_proofs_and_code_are_refused_on_their_first_chunk`.
pub(crate) const COMPRESSION_SLACK: usize = 1024;
/// Plugins that have arrived and wait to be checked. Later ones are dropped, and come again on
/// the next connection.
/// Test: `deliveries_that_outrun_the_checks_are_dropped`.
pub(crate) const WAITING_DELIVERIES: usize = 16;
