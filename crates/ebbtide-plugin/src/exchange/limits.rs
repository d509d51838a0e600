//! Every bound on what a peer can make an exchange hold or do.

/// Plugins that one end offers on a connection. They travel one after another.
pub(crate) const OFFERS: usize = 4;
/// The data in one frame, which then fits in the smallest packet on any path.
pub(crate) const CHUNK_BYTES: usize = 1024;
/// Frames that wait for room in a packet: enough to fill a batch.
pub(crate) const RESERVED_FRAMES: usize = 32;
/// The longest formula, with spaces, and the most validators with their keys.
pub(crate) const REQUEST_BYTES: usize = 8 * 1024;
/// A proof of the deepest tree from each of the most validators.
pub(crate) const PROOF_BYTES: usize = 48 * 1024;
/// What zlib can add to the largest plugin, if it does not compress at all.
pub(crate) const COMPRESSION_SLACK: usize = 1024;
/// Plugins that have arrived and wait to be checked. Later ones are dropped, and come again on
/// the next connection.
pub(crate) const WAITING_DELIVERIES: usize = 16;
