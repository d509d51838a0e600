//! The decision whether a plugin's proofs meet a policy.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use super::evidence::Offence;
use super::limits::CLOCK_SKEW;
use super::{Binding, CacheError, Cause, Name, Party, Refusal, TrustPolicy};
use crate::internal::{Attestation, Cache, VerifierExt};

/// A policy, and the cache that remembers what its validators have signed.
#[derive(Clone, Debug)]
pub struct Verifier {
    policy: TrustPolicy,
    cache: Cache,
}

impl VerifierExt for Verifier {
    fn cache(&self) -> &Cache {
        &self.cache
    }

    fn verify(
        &self,
        binding: &Binding,
        proofs: &[Attestation],
        source: &Party,
        now: SystemTime,
    ) -> Result<Vec<Attestation>, Refusal> {
        let refuse = |cause| Refusal::new(&binding.name, cause, source);
        let formula = self.policy.formula();
        let formula = formula.ok_or_else(|| refuse(Cause::NotAccepted))?;
        let (mut held, mut faults, mut stranger) = (BTreeMap::new(), BTreeMap::new(), None);
        for proof in proofs {
            let Some(validator) = self.policy.name_of(proof.validator()) else {
                stranger = Some(proof.validator());
                continue;
            };
            // One proof each, so that a sender cannot have the cache written over and over.
            if !held.contains_key(validator) && !faults.contains_key(validator) {
                match self.check(binding, proof, validator, now) {
                    Ok(()) => drop(held.insert(validator, proof)),
                    Err(cause) => drop(faults.insert(validator, cause)),
                }
            }
        }
        if formula.is_met(|name| held.contains_key(name)) {
            return Ok(held.into_values().cloned().collect());
        }
        let needed = formula.names();
        faults.retain(|name, _| needed.contains(name));
        Err(refuse(match (faults.pop_first(), stranger) {
            (Some((_, cause)), _) => cause,
            (None, Some(key)) if held.is_empty() => Cause::UnknownValidator(key),
            (None, _) => Cause::Unmet {
                formula: formula.clone(),
                proved: held.into_keys().cloned().collect(),
            },
        }))
    }
}

impl Verifier {
    /// Judges by `policy`, and by the roots and evidence in the folder `cache`, which is made if it
    /// is missing. `ebbtide plugin fetch` fills such a folder, and renews its proofs.
    pub fn open(policy: TrustPolicy, cache: impl Into<PathBuf>) -> Result<Self, CacheError> {
        let cache = Cache::open(cache)?;
        Ok(Self { policy, cache })
    }

    /// The policy that it was opened with.
    pub fn policy(&self) -> &TrustPolicy {
        &self.policy
    }

    fn check(
        &self,
        binding: &Binding,
        proof: &Attestation,
        validator: &Name,
        now: SystemTime,
    ) -> Result<(), Cause> {
        self.cache.observe_root(&proof.root).map_err(Cause::Cache)?;
        self.check_reputation(binding, proof, validator)?;
        let (validator, epoch) = (validator.clone(), proof.root.epoch);
        if proof.name != binding.name {
            let name = proof.name.clone();
            return Err(Cause::OtherName { validator, name });
        }
        match (proof.check(), binding.code) {
            (Err(_), _) => return Err(Cause::WrongPath(validator)),
            (Ok(None), _) => return Err(Cause::Absent(validator)),
            (Ok(Some(proved)), found) if proved != found => {
                return Err(Cause::AlteredCode { found, proved });
            }
            _ => {}
        }
        let limit = self.policy.max_root_age();
        match proof.root.age(now) {
            Ok(age) if age > limit => {
                return Err(Cause::Stale {
                    validator,
                    epoch,
                    age: age.as_secs(),
                    limit: limit.as_secs(),
                });
            }
            Err(ahead) if ahead > CLOCK_SKEW => {
                return Err(Cause::FromTheFuture { validator, epoch });
            }
            _ => {}
        }
        // A proof of an earlier epoch is as good as new while the tree stays the same.
        let roots = self.cache.roots(proof.validator()).map_err(Cause::Cache)?;
        match roots.last().filter(|latest| latest.tree != proof.root.tree) {
            Some(latest) => Err(Cause::RolledBack {
                validator,
                epoch,
                latest: latest.epoch,
            }),
            None => Ok(()),
        }
    }

    /// Equivocation voids all of a validator's proofs. A denial is only the developer's word, and
    /// voids just the binding that it names.
    fn check_reputation(
        &self,
        binding: &Binding,
        proof: &Attestation,
        validator: &Name,
    ) -> Result<(), Cause> {
        let denial = self.policy.repository().map(|owners| Offence::Spurious {
            validator: proof.validator(),
            binding,
            repository: owners.key,
        });
        let equivocation = Offence::Equivocation(proof.validator());
        for offence in [equivocation].into_iter().chain(denial) {
            if let Some(evidence) = self.cache.evidence_of(&offence).map_err(Cause::Cache)? {
                return Err(Cause::Misbehaved(validator.clone(), evidence.to_string()));
            }
        }
        Ok(())
    }
}
