//! Sends published plugins to a peer that lacks them, beside the application's data.
//!
//! Each end lists in its transport parameters the plugins that it has and those that it offers. One
//! that is offered and that the other end has runs at once. For a missing one, the receiver states
//! its formula, and the sender answers with proofs and the compressed code. The receiver checks them
//! on a thread of its own, compiles and caches the plugin, and lists it from the next connection on.
//!
//! ```no_run
//! use ebbtide_plugin::Host;
//! use ebbtide_plugin::exchange::Exchange;
//! use ebbtide_plugin::trust::Verifier;
//!
//! let policy = std::fs::read_to_string("policy.toml")?.parse()?;
//! let verifier = Verifier::open(policy, "cache")?;
//! let exchange = Exchange::builder(verifier, Host::new()?)
//!     .on_event(|event| eprintln!("{event:?}"))
//!     .build()?;
//! let mut config = ebbtide_proto::TransportConfig::default();
//! config.extension(exchange.definition())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod limits;
mod message;
mod receiver;
mod sender;
mod session;
mod shelf;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;
use std::{fmt, io, thread};

use ebbtide_proto::TransportConfig;
use ebbtide_proto::extension::Definition;

use self::limits::{OFFERS, WAITING_DELIVERIES};
use self::receiver::{Content, Delivery};
use self::shelf::{Offer, Shelf};
use crate::internal::{Blob, Package, VerifierExt};
use crate::trust::limits::{CACHED_PLUGINS, VALIDATORS};
use crate::trust::{Binding, Cause, Digest, Name, Party, Refusal, Verifier};
use crate::{Host, Policy};

/// One end's part in the exchange, on all of its connections. Clones share it.
#[derive(Clone)]
pub struct Exchange(Arc<Shared>);

/// What became of a plugin.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// A peer's plugin has passed, and is in the cache for the next connection.
    Received(Binding),
    /// A peer's plugin has not.
    Refused(Refusal),
    /// A plugin in the cache no longer passes, so it is neither run nor offered.
    Lapsed(Refusal),
}

/// Why an [`Exchange`] cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ExchangeError {
    /// A plugin to offer is not in the cache.
    #[error("plugin {0} is not in the cache")]
    Missing(Name),
    /// A plugin to offer does not meet this end's own policy.
    #[error(transparent)]
    Refused(Refusal),
    /// More plugins are offered than a peer would take.
    #[error("at most {OFFERS} plugins can be offered")]
    TooManyOffers,
    /// The thread that checks plugins cannot start.
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
}

/// Sets up an [`Exchange`].
#[must_use]
pub struct Builder {
    verifier: Verifier,
    host: Host,
    settings: Settings,
}

struct Settings {
    limits: Policy,
    offers: Vec<Name>,
    beside: TransportConfig,
    guarded: bool,
    on_event: Box<dyn Fn(Event) + Send + Sync>,
}

struct Shared {
    verifier: Verifier,
    host: Host,
    settings: Settings,
    shelf: Mutex<Arc<Shelf>>,
    /// Held while a shelf is stocked, so that a slow reload cannot undo a later one.
    stocking: Mutex<()>,
    deliveries: SyncSender<(Busy, Delivery, Party)>,
    busy: AtomicUsize,
}

/// Exists while a plugin is on its way, or is being checked.
struct Busy(Arc<Shared>);

impl Busy {
    fn new(shared: &Arc<Shared>) -> Self {
        shared.busy.fetch_add(1, Ordering::SeqCst);
        Self(shared.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Exchange {
    /// The operation by which a [guarded](Builder::guarded) server admits a client. Pass it to the
    /// connection's `call_extension`, with no input. No plugin can name it, since it has a space.
    pub const ADMIT: &str = "admit to the exchange";

    /// An exchange that takes what `verifier` passes, and runs it on `host`.
    pub fn builder(verifier: Verifier, host: Host) -> Builder {
        let settings = Settings {
            limits: Policy::default(),
            offers: Vec::new(),
            beside: TransportConfig::default(),
            guarded: false,
            on_event: Box::new(drop),
        };
        Builder {
            verifier,
            host,
            settings,
        }
    }

    /// For [`TransportConfig::extension`](ebbtide_proto::TransportConfig::extension).
    pub fn definition(&self) -> Definition {
        session::definition(self.0.clone())
    }

    /// Reads and verifies the cache again, for later connections. Call it once an epoch, after
    /// renewing the proofs, or plugins outlive theirs. It blocks, and may compile.
    pub fn reload(&self) {
        self.0.reload();
    }

    /// False while a plugin is on its way in either direction, or is being checked. A connection
    /// that is closed before then leaves the plugin for the next one to carry.
    pub fn is_idle(&self) -> bool {
        self.0.busy.load(Ordering::SeqCst) == 0
    }
}

impl Builder {
    /// Wants a plugin from the cache on every connection, and sends it to peers that lack it.
    pub fn offer(mut self, name: Name) -> Self {
        if !self.settings.offers.contains(&name) {
            self.settings.offers.push(name);
        }
        self
    }

    /// What published plugins may use, besides the permissions that the trust policy grants.
    pub fn limits(mut self, limits: Policy) -> Self {
        self.settings.limits = limits;
        self
    }

    /// Gives the configuration with the connections' other extensions, so that no plugin is agreed
    /// to that cannot run beside them.
    pub fn beside(mut self, config: TransportConfig) -> Self {
        self.settings.beside = config;
        self
    }

    /// Whether a server sends and takes plugins only on connections that it has
    /// [admitted](Exchange::ADMIT), as after checking their credentials. Off by default.
    ///
    /// The handshake comes before that, so any client still learns the names of the offers, and runs
    /// the plugins that both ends have already.
    pub fn guarded(mut self, enabled: bool) -> Self {
        self.settings.guarded = enabled;
        self
    }

    /// Hears what becomes of plugins. It is never called while a packet is being handled.
    pub fn on_event(mut self, on_event: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.settings.on_event = Box::new(on_event);
        self
    }

    /// Verifies and compiles the cache's plugins, which blocks.
    pub fn build(mut self) -> Result<Exchange, ExchangeError> {
        if self.settings.offers.len() > OFFERS {
            return Err(ExchangeError::TooManyOffers);
        }
        for permission in self.verifier.policy().grants() {
            self.settings.limits.grant(*permission);
        }
        let (deliveries, waiting) = sync_channel(WAITING_DELIVERIES);
        let shared = Arc::new(Shared {
            verifier: self.verifier,
            host: self.host,
            settings: self.settings,
            shelf: Mutex::default(),
            stocking: Mutex::default(),
            deliveries,
            busy: 0.into(),
        });
        for name in &shared.settings.offers {
            let found = shared
                .take_from_cache(name)
                .map_err(ExchangeError::Refused)?;
            found.ok_or_else(|| ExchangeError::Missing(name.clone()))?;
        }
        shared.reload();
        let check = move || {
            for (busy, delivery, peer) in waiting {
                busy.0.on_delivery(delivery, &peer);
            }
        };
        let thread = thread::Builder::new().name("plugin-exchange".into());
        thread.spawn(check).map_err(ExchangeError::Thread)?;
        Ok(Exchange(shared))
    }
}

impl Shared {
    fn shelf(&self) -> Arc<Shelf> {
        let shelf = self.shelf.lock();
        shelf.unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn deliver(self: &Arc<Self>, delivery: Delivery, peer: Party) {
        let _dropped_if_full = self.deliveries.try_send((Busy::new(self), delivery, peer));
    }

    fn on_delivery(self: &Arc<Self>, Delivery { name, content }: Delivery, peer: &Party) {
        let content = content.map_err(|cause| Refusal::new(name, cause, peer));
        let event = match content.and_then(|content| self.admit(content, peer)) {
            Ok(binding) => {
                self.reload();
                Event::Received(binding)
            }
            Err(refusal) => Event::Refused(refusal),
        };
        (self.settings.on_event)(event);
    }

    /// The proofs come first: until they hold, the code is not even decompressed.
    fn admit(self: &Arc<Self>, content: Content, peer: &Party) -> Result<Binding, Refusal> {
        let Content {
            binding,
            answer,
            compressed,
        } = content;
        let refuse = |cause| Refusal::new(&binding.name, cause, peer);
        // What this end offers is its own choice, which no peer may replace.
        if self.settings.offers.contains(&binding.name) {
            return Err(refuse(Cause::OfferedHere));
        }
        let proofs = answer.proofs.iter().take(VALIDATORS);
        let proofs: Option<Vec<_>> = proofs.map(|proof| wire::read(proof)).collect();
        let proofs = proofs.ok_or_else(|| refuse(Cause::Malformed("proof, or its signature,")))?;
        let proofs = (self.verifier).verify(&binding, &proofs, peer, SystemTime::now())?;

        let compressed = compressed.ok_or_else(|| refuse(Cause::Incomplete))?;
        let code = wire::decompress(&compressed, answer.size as usize).map_err(refuse)?;
        let (found, proved) = (Digest::of(&code), binding.code);
        if found != proved {
            return Err(refuse(Cause::AlteredCode { found, proved }));
        }
        let package = Package {
            name: binding.name.clone(),
            proofs,
            code: Blob(code),
        };
        self.compile(&package).map_err(refuse)?;
        let stored = self.verifier.cache().store(&package);
        stored.map_err(|error| refuse(Cause::Cache(error)))?;
        Ok(binding)
    }

    fn reload(self: &Arc<Self>) {
        let _turn = self.stocking.lock();
        let lapsed = |refusal| (self.settings.on_event)(Event::Lapsed(refusal));
        let (offers, policy) = (&self.settings.offers, self.verifier.policy());
        let mut others = self.verifier.cache().plugins().unwrap_or_else(|error| {
            lapsed(Refusal::new("*", Cause::Cache(error), &Party::Cache));
            Vec::new()
        });
        others.retain(|name| policy.accepts(name) && !offers.contains(name));
        let mut shelf = Shelf::default();
        for name in offers.iter().chain(&others).take(CACHED_PLUGINS) {
            if let Ok(Some((package, plugin))) = self.take_from_cache(name).map_err(lapsed) {
                shelf.plugins.push((package.binding(), plugin));
                if offers.contains(name) {
                    shelf.offers.push(Arc::new(Offer::new(package)));
                }
            }
        }
        *self.shelf.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(shelf);
    }

    fn take_from_cache(
        self: &Arc<Self>,
        name: &Name,
    ) -> Result<Option<(Package, Definition)>, Refusal> {
        let refuse = |cause| Refusal::new(name, cause, &Party::Cache);
        let package = self.verifier.cache().package(name);
        let Some(mut package) = package.map_err(|error| refuse(Cause::Cache(error)))? else {
            return Ok(None);
        };
        let (binding, now) = (package.binding(), SystemTime::now());
        package.proofs = (self.verifier).verify(&binding, &package.proofs, &Party::Cache, now)?;
        let plugin = self.compile(&package).map_err(refuse)?;
        Ok(Some((package, plugin)))
    }

    fn compile(
        self: &Arc<Self>,
        Package { name, code, .. }: &Package,
    ) -> Result<Definition, Cause> {
        let (size, limit) = (code.0.len(), self.verifier.policy().max_plugin_bytes());
        if size > limit {
            return Err(Cause::Oversized { size, limit });
        }
        let plugin = self.host.load(&code.0, &self.settings.limits);
        let mut plugin = plugin.map_err(|error| Cause::Unusable(error.to_string()))?;
        let definition = plugin.rename(name.as_str()).agreed_definition();
        let mut trial = self.settings.beside.clone();
        (trial.extension(session::definition(self.clone())))
            .and_then(|trial| trial.extension(definition.clone()))
            .map_err(|error| Cause::Unusable(error.to_string()))?;
        Ok(definition)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("offers", &self.0.settings.offers)
            .finish_non_exhaustive()
    }
}
