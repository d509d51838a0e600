//! Protocol operations: the places at which other code can extend a QUIC connection.
//!
//! An [`Extension`] is native code. The `ebbtide-plugin` crate runs sandboxed WebAssembly through
//! the same interface. A [`Definition`] says which [`Operation`]s an extension hooks, and at which
//! [`Anchor`]s; [`TransportConfig::extension`](crate::TransportConfig::extension) gives it to every
//! new connection, and [`Connection::attach_extension`](crate::Connection::attach_extension) to a
//! live one.
//!
//! ```
//! use ebbtide_proto::TransportConfig;
//! use ebbtide_proto::extension::{Anchor, Call, Context, Definition, Extension, Fault, Operation};
//!
//! struct Losses(u64);
//!
//! impl Extension for Losses {
//!     fn run(&mut self, _: &mut Context<'_>, call: Call<'_>) -> Result<u64, Fault> {
//!         if *call.operation == Operation::PacketsLost {
//!             self.0 += call.arguments[1];
//!         }
//!         Ok(self.0)
//!     }
//! }
//!
//! let losses = Definition::new("losses", || Ok(Box::new(Losses(0))))
//!     .hook(Operation::PacketsLost, Anchor::Post)
//!     .hook(Operation::Named("losses.count".into()), Anchor::External);
//! TransportConfig::default().extension(losses)?;
//! # Ok::<(), ebbtide_proto::extension::AttachError>(())
//! ```

use std::borrow::Cow;

use thiserror::Error;

mod definition;
mod field;
mod operation;
pub(crate) mod share;
pub(crate) mod table;

pub use self::definition::Definition;
pub use self::field::Field;
pub use self::operation::{Anchor, Operation};
pub use crate::quic::connection::Context;

/// The version of the operations and fields. Within one version they are only ever added to, and
/// so are the arguments of an event.
pub const VERSION: u32 = 1;

/// The transport parameter in which each end lists the [agreements](Definition::agreement) that it
/// supports, each after its length.
pub(crate) const AGREEMENTS: u64 = 0xebb7_1de8;

/// One connection's instance of an extension.
pub trait Extension: Send + 'static {
    /// Runs one hook, and returns its result. An error closes the connection.
    fn run(&mut self, context: &mut Context<'_>, call: Call<'_>) -> Result<u64, Fault>;
}

/// What a hook is given. [`Operation`] says what each part means.
#[derive(Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The hook's place among those of its [`Definition`].
    pub hook: usize,
    /// What is happening.
    pub operation: &'a Operation,
    /// Where the hook is attached.
    pub anchor: Anchor,
    /// Its numbers.
    pub arguments: &'a [u64],
    /// Its bytes.
    pub input: &'a [u8],
    /// Where to put the bytes that it yields. It starts empty.
    pub output: &'a mut Vec<u8>,
}

/// What an extension did wrong, or could not do.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[error("{0}")]
pub struct Fault(Cow<'static, str>);

impl Fault {
    /// A fault with this description.
    #[cold]
    pub fn new(description: impl Into<Cow<'static, str>>) -> Self {
        Self(description.into())
    }
}

/// Why an extension was not attached. Nothing of it remains.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum AttachError {
    /// An operation can have only one replacer.
    #[error("{other} already replaces {operation}")]
    Replaced {
        /// The operation.
        operation: Operation,
        /// The extension that came first.
        other: String,
    },
    /// The operation has no such anchor, or its parameter belongs to the core.
    #[error("{0} cannot be hooked at {1}")]
    Anchor(Operation, Anchor),
    /// One extension has the same hook twice.
    #[error("{0} is hooked twice at {1}")]
    Repeated(Operation, Anchor),
    /// An extension of this name is there already.
    #[error("{0} is attached already")]
    Duplicate(String),
    /// A connection takes 32 extensions in its life.
    #[error("a connection takes no more extensions")]
    TooMany,
    /// Only the handshake can settle an agreement.
    #[error("it changes the wire, so both ends must have it when the connection begins")]
    TooLate,
    /// Over PSP, packets carry keys.
    #[error("it reads payloads, which no extension may do over PSP")]
    Psp,
    /// The connection has closed, or is not carried by QUIC.
    #[error("only an open QUIC connection takes extensions")]
    Unavailable,
    /// It could not be instantiated, or its [`Operation::Init`] failed.
    #[error("it failed to start: {0}")]
    Failed(Fault),
}

/// Why an application's call had no result.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum CallError {
    /// No active extension has the operation at [`Anchor::External`].
    #[error("no active extension offers the operation")]
    Unknown,
    /// The connection has closed.
    #[error("the connection has closed")]
    Closed,
    /// The extension failed, which has closed the connection.
    #[error("{0}")]
    Failed(Fault),
}
