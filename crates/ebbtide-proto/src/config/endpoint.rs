use std::sync::Arc;

use crate::ConnectionIdGenerator;
use crate::crypto::random;
use crate::crypto::token::TokenKey;
use crate::psp::Device;
use crate::quic::id_generator::RandomIds;

/// Settings that all of an endpoint's connections share.
#[derive(Debug, Clone)]
pub struct EndpointConfig {
    pub(crate) ids: Arc<dyn ConnectionIdGenerator>,
    pub(crate) token_key: TokenKey,
    pub(crate) receive_budget: u64,
    pub(crate) psp_device: Option<Arc<dyn Device>>,
    pub(crate) seed: Option<u64>,
}

impl Default for EndpointConfig {
    fn default() -> Self {
        Self {
            ids: Arc::new(RandomIds),
            token_key: TokenKey::new(&random()),
            receive_budget: 1 << 30,
            psp_device: None,
            seed: None,
        }
    }
}

impl EndpointConfig {
    /// Where connection IDs come from; by default they are eight random bytes.
    pub fn connection_ids(&mut self, generator: Arc<dyn ConnectionIdGenerator>) -> &mut Self {
        self.ids = generator;
        self
    }

    /// The secret behind address tokens and stateless resets; random by default. A server that
    /// keeps it across a restart can tell its old clients at once that their connections are gone.
    pub fn token_secret(&mut self, secret: &[u8; 32]) -> &mut Self {
        self.token_key = TokenKey::new(secret);
        self
    }

    /// How much the receive windows of all connections together may grow beyond their initial
    /// sizes; 1 GiB by default.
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
