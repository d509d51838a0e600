//! Compiles plugins, and keeps what it has compiled.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use aws_lc_rs::digest::{SHA256, digest};
use ebbtide_proto::extension::Definition;

use crate::limits::CACHED_MODULES;
use crate::sandbox::{Compiled, Instance, Runtime};
use crate::{LoadError, Manifest, Policy, SettingError};

pub(crate) type Listener = dyn Fn(u64, &[u8]) + Send + Sync;

/// The WebAssembly runtime, and a cache of compiled modules. Clones share both.
#[derive(Clone)]
pub struct Host(Arc<Shared>);

struct Shared {
    runtime: Runtime,
    /// By SHA-256.
    cache: Mutex<HashMap<[u8; 32], Arc<Compiled>>>,
}

impl Host {
    /// A host with an empty cache.
    pub fn new() -> Result<Self, LoadError> {
        Ok(Self(Arc::new(Shared {
            runtime: Runtime::new()?,
            cache: Mutex::default(),
        })))
    }

    /// Checks a plugin file against `policy`, and only then compiles it, unless that has been done
    /// before. Compiling takes milliseconds or more, so keep it off a thread that handles packets.
    pub fn load(&self, plugin: &[u8], policy: &Policy) -> Result<Plugin, LoadError> {
        let cache = || self.0.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, plugin).as_ref());
        let cached = cache().get(&hash).cloned();
        let compiled = match cached {
            Some(compiled) => policy.check(&compiled.manifest).map(|()| compiled)?,
            None => {
                let manifest = Manifest::of(plugin)?;
                policy.check(&manifest)?;
                let compiled = Arc::new(self.0.runtime.compile(plugin, manifest)?);
                let mut cache = cache();
                if cache.len() >= CACHED_MODULES {
                    cache.retain(|_, compiled| Arc::strong_count(compiled) > 1);
                }
                cache.entry(hash).or_insert(compiled).clone()
            }
        };
        let manifest = &compiled.manifest;
        Ok(Plugin {
            name: manifest.name.clone(),
            settings: manifest.settings.iter().map(|one| one.default).collect(),
            listener: None,
            hash,
            compiled,
        })
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}

/// A compiled plugin and its settings.
///
/// ```no_run
/// use ebbtide_plugin::shipped::{self, monitor::Report};
/// use ebbtide_plugin::{Host, Policy};
///
/// let mut monitor = Host::new()?.load(shipped::MONITOR, &Policy::default())?;
/// monitor.set("interval", "1000")?.on_message(|connection, message| {
///     if let Some(report) = Report::parse(message) {
///         println!("connection {connection} has lost {} packets", report.packets_lost);
///     }
/// });
/// # let mut transport_config = ebbtide_proto::TransportConfig::default();
/// transport_config.extension(monitor.definition())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Plugin {
    name: String,
    hash: [u8; 32],
    pub(crate) compiled: Arc<Compiled>,
    pub(crate) settings: Vec<u64>,
    pub(crate) listener: Option<Arc<Listener>>,
}

impl Plugin {
    /// What it says of itself.
    pub fn manifest(&self) -> &Manifest {
        &self.compiled.manifest
    }

    /// The SHA-256 of its file.
    pub fn hash(&self) -> [u8; 32] {
        self.hash
    }

    /// The name that connections know it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Gives it another name than its manifest's.
    pub fn rename(&mut self, name: &str) -> &mut Self {
        self.name = name.into();
        self
    }

    /// Changes one of the settings that its manifest lists.
    pub fn set(&mut self, key: &str, value: &str) -> Result<&mut Self, SettingError> {
        let all = &self.compiled.manifest.settings;
        let Some(at) = all.iter().position(|setting| setting.name == key) else {
            let names: Vec<_> = all.iter().map(|setting| &*setting.name).collect();
            return Err(SettingError(match names.is_empty() {
                true => "it has no settings".into(),
                false => format!("it has no setting \"{key}\", only {}", names.join(", ")),
            }));
        };
        self.settings[at] = all[at].parse(value)?;
        Ok(self)
    }

    /// Sends the messages of all its instances to `listener`, in place of each connection's queue.
    /// It is also given a number that tells the instances apart. It is called with the connection
    /// locked, so it must be quick and leave connections alone.
    pub fn on_message(
        &mut self,
        listener: impl Fn(u64, &[u8]) + Send + Sync + 'static,
    ) -> &mut Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    /// What a `TransportConfig` or a connection takes. Each connection gets an instance with clean
    /// memory. If the plugin changes the wire, it is active only where the peer has it too.
    pub fn definition(&self) -> Definition {
        match &self.manifest().wire {
            Some(identifier) => self.agreed_definition().agreement(identifier),
            None => self.agreed_definition(),
        }
    }

    /// The same for a connection whose peer is known by other means to run the plugin too.
    pub(crate) fn agreed_definition(&self) -> Definition {
        let plugin = Arc::new(self.clone());
        let definition = Definition::new(&self.name, move || {
            Ok(Box::new(Instance::new(plugin.clone())?))
        });
        self.manifest().add_hooks(definition)
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plugin")
            .field("name", &self.name)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_keeps_only_the_modules_in_use() {
        let host = Host::new().unwrap();
        let load = |number: usize| {
            let manifest = format!(r"abi = 1\nname = 'p{number}'\nhooks = []");
            let text = format!(
                r#"(module (memory (export "memory") 1) (@custom "ebbtide-manifest" "{manifest}"))"#
            );
            host.load(&wat::parse_str(text).unwrap(), &Policy::default())
                .unwrap()
        };
        let (in_use, cached) = (load(0), || host.0.cache.lock().unwrap().len());
        (1..CACHED_MODULES).for_each(|number| drop(load(number)));
        assert_eq!(cached(), CACHED_MODULES);
        load(CACHED_MODULES);
        assert!(cached() == 2 && Arc::ptr_eq(&in_use.compiled, &load(0).compiled));
    }
}
