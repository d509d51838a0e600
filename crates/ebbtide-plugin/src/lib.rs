//! Sandboxed WebAssembly plugins for Ebbtide connections.
//!
//! A plugin is one WebAssembly file that holds its own [`Manifest`]. A [`Host`] checks it against a
//! [`Policy`] and compiles it, and the resulting [`Plugin`] is attached like any other
//! [extension]. Five are [`shipped`].
//!
//! ```no_run
//! use ebbtide_plugin::{Host, Permission, Policy, shipped};
//! use ebbtide_proto::TransportConfig;
//!
//! let mut policy = Policy::default();
//! policy.grant(Permission::ReadPayloads).grant(Permission::InjectPayloads);
//! let mut fec = Host::new()?.load(shipped::FEC, &policy)?;
//! fec.set("protect", "all")?;
//!
//! let mut config = TransportConfig::default();
//! config.extension(fec.definition())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A plugin has its own memory on each connection, and reaches nothing but the fields that it
//! declares: no keys, files or sockets. Each call has a ration of fuel. Whatever it does wrong
//! closes that one connection, with an error that names the plugin and the fault.
//!
//! A plugin can also come from the peer: [`exchange`] carries it, and [`trust`] decides whether to
//! take it.

mod error;
pub mod exchange;
mod host;
#[doc(hidden)]
pub mod internal;
mod limits;
mod manifest;
mod module;
mod policy;
mod sandbox;
pub mod shipped;
pub mod trust;

pub use ebbtide_proto::extension;

pub use self::error::{LoadError, SettingError};
pub use self::host::{Host, Plugin};
pub use self::limits::MAX_PLUGIN_BYTES;
pub use self::manifest::{Hook, Manifest, Permission, Setting};
pub use self::policy::Policy;
