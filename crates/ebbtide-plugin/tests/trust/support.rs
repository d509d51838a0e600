//! Validators that live in memory.

use std::time::SystemTime;

use ebbtide_plugin::internal::{Attestation, Root, Signed, SigningKey, Tree};
use ebbtide_plugin::trust::{Binding, Name, Verifier};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

pub(crate) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        ..Config::default()
    }
}

pub(crate) fn key() -> SigningKey {
    SigningKey::generate().unwrap()
}

pub(crate) fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub(crate) fn binding(text: &str, code: &[u8]) -> Binding {
    Binding::new(name(text), code)
}

/// One validator's signed tree.
pub(crate) struct Epoch {
    pub(crate) root: Signed<Root>,
    tree: Tree,
}

impl Epoch {
    pub(crate) fn new(key: &SigningKey, epoch: u64, bindings: &[Binding]) -> Self {
        Self::at(SystemTime::now(), key, epoch, bindings)
    }

    pub(crate) fn at(time: SystemTime, key: &SigningKey, epoch: u64, bindings: &[Binding]) -> Self {
        let tree = Tree::new(key.public(), bindings.to_vec());
        let root = key.sign(Root::new(epoch, time, &tree));
        Self { root, tree }
    }

    pub(crate) fn attest(&self, name: &Name) -> Attestation {
        Attestation::new(name, &self.root, &self.tree)
    }
}

/// A policy that starts with `settings` and calls `validators` a, b and so on, with an empty cache.
pub(crate) fn verifier(settings: &str, validators: &[SigningKey]) -> (Verifier, TempDir) {
    let mut policy = format!("{settings}\n");
    for (key, name) in validators.iter().zip('a'..) {
        policy += &format!("validators.{name}.key = '{}'\n", key.public());
    }
    let folder = tempfile::tempdir().unwrap();
    let verifier = Verifier::open(policy.parse().unwrap(), folder.path());
    (verifier.unwrap(), folder)
}

/// A plugin that hooks `established`, with `body` in its module and `manifest` in its manifest.
pub(crate) fn plugin(manifest: &str, body: &str) -> Vec<u8> {
    let hook = "{ operation = 'established', anchor = 'post', export = 'run' }";
    let text = format!(
        r#"(module {body} (memory (export "memory") 1)
             (@custom "ebbtide-manifest" "abi = 1\nname = 'test'\nhooks = [{hook}]\n{manifest}"))"#
    );
    wat::parse_str(text).unwrap()
}

#[track_caller]
pub(crate) fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "no {part:?} in {text:?}");
}
