//! Where an endpoint's connection IDs come from.

use std::fmt::Debug;

use crate::ConnectionId;

/// Makes connection IDs, for instance ones that tell a load balancer where to route.
///
/// Observers must be unable to link two IDs of one connection (RFC 9000 §5.1).
pub trait ConnectionIdGenerator: Debug + Send + Sync + 'static {
    /// A new ID of [`id_len`](Self::id_len) bytes. The endpoint asks again if it is in use, or
    /// if it would belong to another [shard](crate::Endpoint::shards).
    fn generate(&self) -> ConnectionId;

    /// The length of every ID, from 4 to 20 bytes.
    fn id_len(&self) -> usize;
}
