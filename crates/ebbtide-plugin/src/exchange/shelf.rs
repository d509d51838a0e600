//! The plugins that an end can run just now: verified, compiled, and ready to be listed.

use std::sync::Arc;

use ebbtide_proto::TransportConfig;
use ebbtide_proto::extension::Definition;

use super::wire::{self, Listed};
use crate::internal::{Attestation, Package};
use crate::trust::Binding;

#[derive(Default)]
pub(super) struct Shelf {
    pub(super) plugins: Vec<(Binding, Definition)>,
    /// In the order of `plugins_to_inject`.
    pub(super) offers: Vec<Arc<Offer>>,
}

/// A plugin ready to be sent.
pub(super) struct Offer {
    pub(super) binding: Binding,
    pub(super) proofs: Vec<Attestation>,
    pub(super) size: u32,
    pub(super) compressed: Arc<[u8]>,
}

impl Offer {
    pub(super) fn new(package: Package) -> Self {
        Self {
            binding: package.binding(),
            size: package.code.0.len() as u32,
            compressed: wire::compress(&package.code.0).into(),
            proofs: package.proofs,
        }
    }
}

impl Shelf {
    pub(super) fn supported(&self) -> Vec<Listed> {
        self.plugins.iter().map(|(b, _)| b.into()).collect()
    }

    pub(super) fn offered(&self) -> Vec<Listed> {
        self.offers.iter().map(|o| (&o.binding).into()).collect()
    }

    /// Those of `agreed` that can run beside the earlier ones, which no second copy can.
    pub(super) fn compatible(&self, agreed: &[&Listed]) -> Vec<Definition> {
        let mut trial = TransportConfig::default();
        let find = |listed: &&Listed| self.plugins.iter().find(|p| Listed::from(&p.0) == **listed);
        let definitions = agreed.iter().filter_map(find).map(|found| found.1.clone());
        let fits = |definition: &Definition| trial.extension(definition.clone()).is_ok();
        definitions.filter(fits).collect()
    }
}
