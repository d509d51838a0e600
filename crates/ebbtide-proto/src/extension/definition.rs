//! What is known of an extension before a connection has an instance of it.

use std::fmt;
use std::sync::Arc;

use super::{Anchor, AttachError, Extension, Fault, Operation};
use crate::limits::EXTENSIONS;

type Factory = dyn Fn() -> Result<Box<dyn Extension>, Fault> + Send + Sync;

/// An extension's name and hooks, and the way to make an instance of it. Clones are cheap.
#[derive(Clone)]
pub struct Definition(pub(crate) Arc<Parts>);

#[derive(Clone)]
pub(crate) struct Parts {
    pub(crate) name: String,
    pub(crate) hooks: Vec<(Operation, Anchor)>,
    pub(crate) agreement: Option<String>,
    pub(crate) listed: bool,
    pub(crate) instantiate: Arc<Factory>,
}

impl Definition {
    /// An extension with no hooks yet. Each connection calls `instantiate` once.
    pub fn new(
        name: impl Into<String>,
        instantiate: impl Fn() -> Result<Box<dyn Extension>, Fault> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Parts {
            name: name.into(),
            hooks: Vec::new(),
            agreement: None,
            listed: true,
            instantiate: Arc::new(instantiate),
        }))
    }

    /// Adds a hook.
    pub fn hook(mut self, operation: Operation, anchor: Anchor) -> Self {
        Arc::make_mut(&mut self.0).hooks.push((operation, anchor));
        self
    }

    /// Marks it as changing the wire. It is offered under `identifier` in the handshake, and
    /// dropped unless the peer offers the same. Until then it only initialises and writes its
    /// transport parameters.
    pub fn agreement(mut self, identifier: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).agreement = Some(identifier.into());
        self
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether it sees frames other than its own. Over PSP, some of those hold keys.
    pub(crate) fn reads_payloads(&self) -> bool {
        use Operation::{ParseFrame, PayloadReceived, PayloadSent};
        let mut operations = self.0.hooks.iter().map(|hook| &hook.0);
        operations.any(|one| matches!(one, PayloadSent | PayloadReceived | ParseFrame(_)))
    }

    /// Checks that it can be attached beside `others`.
    pub(crate) fn check<'a>(
        &self,
        others: impl Iterator<Item = &'a Self> + Clone,
    ) -> Result<(), AttachError> {
        if others.clone().count() >= EXTENSIONS {
            return Err(AttachError::TooMany);
        }
        if others.clone().any(|other| other.name() == self.name()) {
            return Err(AttachError::Duplicate(self.name().into()));
        }
        for (at, (operation, anchor)) in self.0.hooks.iter().enumerate() {
            if !operation.allows(*anchor) {
                return Err(AttachError::Anchor(operation.clone(), *anchor));
            }
            if self.0.hooks[..at].contains(&self.0.hooks[at]) {
                return Err(AttachError::Repeated(operation.clone(), *anchor));
            }
            let replace_it = |hooks: &[(Operation, Anchor)]| {
                let mut active = hooks.iter().filter(|hook| !hook.1.is_passive());
                active.any(|hook| hook.0 == *operation)
            };
            let is_rival = |other: &&Self| !operation.is_own() && replace_it(&other.0.hooks);
            let rival = match replace_it(&self.0.hooks[..at]) {
                true => Some(self.name()),
                false => others.clone().find(is_rival).map(Self::name),
            };
            if let Some(rival) = rival.filter(|_| !anchor.is_passive()) {
                return Err(AttachError::Replaced {
                    operation: operation.clone(),
                    other: rival.into(),
                });
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Definition")
            .field("name", &self.0.name)
            .field("hooks", &self.0.hooks)
            .field("agreement", &self.0.agreement)
            .finish_non_exhaustive()
    }
}
