use std::sync::Arc;

use crate::crypto::random;
use crate::limits::BUFFER_MEMORY;
use crate::psp::Device;
use crate::{ConnectionIdGenerator, SharedKeys};

/// Settings that all of an endpoint's connections share.
///
/// ```
/// # use ebbtide_proto::EndpointConfig;
/// let mut config = EndpointConfig::default();
/// config.receive_budget(256 << 20);
/// ```
#[derive(Debug, Clone)]
pub struct EndpointConfig {
    /// `None` for random ones.
    pub(crate) ids: Option<Arc<dyn ConnectionIdGenerator>>,
    pub(crate) token_keys: SharedKeys,
    pub(crate) reset_keys: SharedKeys,
    pub(crate) max_buffer_memory: u64,
    pub(crate) receive_budget: u64,
    pub(crate) psp_device: Option<Arc<dyn Device>>,
    pub(crate) seed: Option<u64>,
}

impl Default for EndpointConfig {
    fn default() -> Self {
        Self {
            ids: None,
            token_keys: SharedKeys::new(&random()),
            reset_keys: SharedKeys::new(&random()),
            max_buffer_memory: BUFFER_MEMORY,
            receive_budget: 1 << 30,
            psp_device: None,
            seed: None,
        }
    }
}

impl EndpointConfig {
    /// Where connection IDs come from; by default they are eight random bytes. For a load
    /// balancer, see [`QuicLb`](crate::QuicLb).
    pub fn connection_ids(&mut self, generator: Arc<dyn ConnectionIdGenerator>) -> &mut Self {
        self.ids = Some(generator);
        self
    }

    /// The secrets behind address tokens; random by default. Servers that share them accept each
    /// other's, which spares a returning client its Retry.
    pub fn token_keys(&mut self, keys: &SharedKeys) -> &mut Self {
        self.token_keys = keys.clone();
        self
    }

    /// The secrets behind stateless resets; random by default. With them, a restarted server or a
    /// failed one's peer tells old clients at once that their connections are gone.
    ///
    /// Running servers may share them **only if no packet can reach any but its connection's
    /// server** while that lives. Any other would answer it with a valid reset (RFC 9000 §21.11).
    pub fn reset_keys(&mut self, keys: &SharedKeys) -> &mut Self {
        self.reset_keys = keys.clone();
        self
    }

    /// What the stream and datagram buffers of all connections may hold; 4 GiB by default.
    ///
    /// From half of it, writers wait for their share. From seven eighths, a connection that holds
    /// more than its share for a second is closed. Beyond all of it, such a one is closed at once,
    /// and clients are refused.
    pub fn max_buffer_memory(&mut self, bytes: u64) -> &mut Self {
        self.max_buffer_memory = bytes;
        self
    }

    /// How much the receive windows of all connections together may grow beyond their initial
    /// sizes; 1 GiB by default, and never over a quarter of the buffer memory.
    pub fn receive_budget(&mut self, bytes: u64) -> &mut Self {
        self.receive_budget = bytes;
        self
    }

    /// What holds the PSP master keys. By default the endpoint has random
    /// [`MasterKeys`](crate::psp::MasterKeys) of its own, which rotate daily.
    pub fn psp_device(&mut self, device: Arc<dyn Device>) -> &mut Self {
        self.psp_device = Some(device);
        self
    }

    /// Fixes the random choices that affect timing, so that a simulation repeats. Keys, tokens
    /// and connection IDs stay random.
    pub fn seed(&mut self, seed: u64) -> &mut Self {
        self.seed = Some(seed);
        self
    }
}
