//! Compares a validator's roots, and looks a developer's names up in its tree.

use std::collections::BTreeSet;
use std::time::SystemTime;

use ebbtide_plugin::internal::{
    Attestation, Denial, Evidence, Release, Root, Signed, SigningKey, Spurious,
};
use ebbtide_plugin::trust::{Binding, Name, PublicKey};

use super::{Audit, Sighting};
use crate::error::Result;
use crate::trust::api::{Lookup, Status};
use crate::trust::remote::Remote;
use crate::trust::{limits, publish};

impl Audit {
    /// The names to look up: those given, or else all that `key` owns.
    pub(super) fn names(
        &mut self,
        given: Vec<Name>,
        key: Option<&SigningKey>,
        repository: Option<&Remote>,
    ) -> BTreeSet<Name> {
        let Some(key) = key.map(SigningKey::public) else {
            return given.into_iter().collect();
        };
        for name in &given {
            if let Some((owner, repository)) = self.owner(name).zip(repository)
                && owner != key
            {
                self.find(
                    repository,
                    format!("{repository} says that {name} belongs to {owner}"),
                );
            }
        }
        let owned = self
            .releases
            .keys()
            .filter(|name| self.owner(name) == Some(key));
        match given.is_empty() {
            true => owned.cloned().collect(),
            false => given.into_iter().collect(),
        }
    }

    fn owner(&self, name: &Name) -> Option<PublicKey> {
        Some(self.releases.get(name)?.1.first()?.signer())
    }

    /// Asks the validator itself for the latest roots that others have of it.
    pub(super) async fn compare_roots(&mut self, validator: &Remote) -> Result<()> {
        let known = self.roots.keys().filter(|(key, _)| *key == validator.key);
        for epoch in latest(known.map(|(_, epoch)| *epoch).collect()) {
            let root = validator
                .find::<Signed<Root>>(format!("roots/{epoch}"))
                .await?;
            let root = root.filter(|root| root.signer() == validator.key && root.epoch == epoch);
            match root {
                Some(root) => self.see_root(&root),
                None => {
                    let cause = format!("{validator} signed a root for epoch {epoch}");
                    self.find(validator, format!("{cause}, but now shows none"));
                }
            }
        }
        Ok(())
    }

    /// The developer's lookup.
    pub(super) async fn look_up(
        &mut self,
        validator: &Remote,
        repository: Option<&Remote>,
        name: &Name,
        key: Option<&SigningKey>,
    ) -> Result<()> {
        let Lookup { attestation, leaf } = validator.get(format!("lookups/{name}")).await?;
        let code = validator.check(&attestation, name)?;
        self.check_current(validator, &attestation.root)?;
        let clear = leaf
            .iter()
            .map(|b| Binding::new(b.release.binding.name.clone(), &b.code.0));
        let is_in_clear = attestation.proof.has_leaf(&Vec::from_iter(clear));
        let epoch = attestation.root.epoch;

        let mut owner = self.owner(name).or(key.map(SigningKey::public));
        // It may have been published since the log was read.
        if let Some(repository) = repository.filter(|_| owner.is_none() && self.has_whole_log) {
            let latest = repository.find::<Signed<Release>>(format!("releases/{name}"));
            owner = self
                .note(repository, latest.await)
                .flatten()
                .map(|r| r.signer());
        }
        if let Some(code) = code {
            let binding = Binding {
                name: name.clone(),
                code,
            };
            let logged = self.releases.get(name).into_iter().flat_map(|(_, all)| all);
            let mut releases = logged.chain(leaf.iter().map(|bound| &bound.release));
            let is_owned = releases.any(|r| r.binding == binding && Some(r.signer()) == owner);
            // With no log and no key, there is no telling who the owner is.
            if !is_owned && (owner.is_some() || self.has_whole_log) {
                self.disown(validator, attestation, binding, key);
            }
        }
        if !is_in_clear {
            return Err(validator.fault(format_args!("hides what shares a leaf with {name}")));
        }
        let status: Status = validator.get(format!("verdicts/{name}")).await?;
        self.sightings.push(Sighting {
            name: name.clone(),
            validator: validator.title.clone(),
            epoch,
            sha256: code,
            verdict: status
                .verdict
                .map(|verdict| publish::describe(&verdict.outcome)),
        });
        Ok(())
    }

    /// An old tree could hide what a later one holds.
    fn check_current(&mut self, validator: &Remote, root: &Signed<Root>) -> Result<()> {
        self.see_root(root);
        let known = self.roots.keys().filter(|(key, _)| *key == validator.key);
        let (latest, epoch) = (known.map(|(_, epoch)| *epoch).max(), root.epoch);
        let is_stale = root
            .age(SystemTime::now())
            .is_ok_and(|age| age > self.max_root_age);
        match is_stale || latest > Some(epoch) {
            true => Err(validator.fault(format_args!("answers from epoch {epoch}, which is over"))),
            false => Ok(()),
        }
    }

    /// Only the owner can turn a spurious binding into evidence.
    fn disown(
        &mut self,
        validator: &Remote,
        attestation: Attestation,
        binding: Binding,
        key: Option<&SigningKey>,
    ) {
        let key = key.filter(|key| self.owner(&binding.name) == Some(key.public()));
        let Some((key, (link, releases))) = key.zip(self.releases.get(&binding.name)) else {
            let Binding { name, code } = binding;
            let cause = format!("{validator} binds {name} to code {code:.16}");
            return self.find(validator, format!("{cause}, which its owner did not sign"));
        };
        let case = Spurious {
            attestation,
            denial: key.sign(Denial(binding)),
            release: releases[0].clone(),
            link: link.clone(),
        };
        self.see_evidence(Evidence::Spurious(Box::new(case)));
    }
}

/// Each costs a request, and a repository may have logged any number.
fn latest(epochs: BTreeSet<u64>) -> impl Iterator<Item = u64> {
    epochs.into_iter().rev().take(limits::AUDITED_ROOTS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_audit_asks_a_validator_only_for_its_latest_roots() {
        assert!(latest((1..=1000).collect()).eq((937..=1000).rev()));
    }
}
