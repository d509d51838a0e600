//! The `plugin audit` command: compares what every service says with what the others and this
//! end's cache say, and looks a developer's names up in each validator's tree.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use ebbtide_plugin::internal::{Entry, Evidence, Link, Record, Release, Root, Signed, VerifierExt};
use ebbtide_plugin::trust::{Digest, Name, PublicKey, Verifier};
use futures_util::future::join_all;
use serde::Serialize;

use super::api::News;
use super::args::AuditArgs;
use super::remote::Remote;
use super::{keys, policy};
use crate::error::{Error, Kind, Result};

mod log;
mod lookup;
mod report;

#[derive(Serialize)]
struct Finding {
    /// An [`Evidence::kind`], or `inconsistent` for what only the auditor has seen.
    kind: &'static str,
    party: String,
    message: String,
    /// The file with which others can check it.
    evidence: Option<String>,
}

/// What one validator's tree has under one name.
#[derive(Serialize)]
struct Sighting {
    name: Name,
    validator: String,
    epoch: u64,
    sha256: Option<Digest>,
    verdict: Option<String>,
}

#[derive(Default)]
struct Audit {
    max_root_age: Duration,
    /// The repository's log, and whether its end was reached.
    links: Vec<Signed<Link>>,
    has_whole_log: bool,
    /// The owner's releases of each name, the first with its link.
    releases: BTreeMap<Name, (Signed<Link>, Vec<Signed<Release>>)>,
    roots: HashMap<(PublicKey, u64), Signed<Root>>,
    evidence: BTreeMap<Digest, Evidence>,
    findings: Vec<Finding>,
    sightings: Vec<Sighting>,
    /// Why some of it could not be done.
    gaps: Vec<Error>,
}

pub(super) async fn run(args: AuditArgs) -> Result<()> {
    let verifier = args
        .plugin_policy
        .as_deref()
        .map(policy::verifier)
        .transpose()?;
    let verifier = match (&args.evidence, verifier) {
        (Some(path), verifier) => return report::check_file(path, verifier.as_ref()),
        (None, Some(verifier)) => verifier,
        (None, None) => return Err(Error::usage("an audit needs --plugin-policy; see --help")),
    };
    let key = args.signing_key.as_deref().map(keys::load).transpose()?;
    let repository = Remote::repository(verifier.policy());
    let validators = Remote::validators(verifier.policy());
    if validators.is_empty() && repository.is_none() {
        return Err(Error::usage(
            "the policy has no service with a url; add one to audit",
        ));
    }

    let mut audit = Audit {
        max_root_age: verifier.policy().max_root_age(),
        ..Audit::default()
    };
    // All links before the log, which must then reach as far as any of them.
    let cached = verifier
        .policy()
        .repository()
        .map(|r| verifier.cache().link(r.key));
    let mut links = Vec::from_iter(cached.transpose()?.flatten());
    let (news, mut reached) = (validators.iter().map(|v| v.get::<News>("news")), Vec::new());
    for (validator, news) in validators.iter().zip(join_all(news).await) {
        if let Some(news) = audit.note(validator, news) {
            news.roots.iter().for_each(|root| audit.see_root(root));
            news.reports
                .into_iter()
                .for_each(|report| audit.see_evidence(report));
            links.extend(news.link);
            reached.push(validator);
        }
    }
    if let Some(repository) = &repository {
        let read = audit.read_log(repository).await;
        audit.has_whole_log = audit.note(repository, read).is_some();
        audit.compare_links(repository, &links);
    }
    let names = audit.names(args.names, key.as_ref(), repository.as_ref());
    for service in verifier.policy().validators().values() {
        let cached = verifier.cache().roots(service.key)?;
        cached.iter().for_each(|root| audit.see_root(root));
    }
    for validator in reached {
        let compared = audit.compare_roots(validator).await;
        audit.note(validator, compared);
        for name in &names {
            let looked_up = audit
                .look_up(validator, repository.as_ref(), name, key.as_ref())
                .await;
            audit.note(validator, looked_up);
        }
    }
    audit.file_evidence(&verifier, repository.as_ref()).await?;
    audit.conclude()
}

impl Audit {
    /// A wrong answer is a finding, and no answer is a gap.
    fn note<T>(&mut self, service: &Remote, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => {}
            Err(error) if error.kind == Kind::Trust => self.find(service, error.message.clone()),
            Err(error) => self.gaps.push(error.clone()),
        }
        outcome.ok()
    }

    fn find(&mut self, service: &Remote, message: String) {
        self.findings.push(Finding {
            kind: "inconsistent",
            party: service.title.clone(),
            message,
            evidence: None,
        });
    }

    fn see_evidence(&mut self, evidence: Evidence) {
        if evidence.check().is_ok() {
            self.evidence.entry(evidence.offence()).or_insert(evidence);
        }
    }

    fn see_root(&mut self, root: &Signed<Root>) {
        let first = self.roots.entry((root.signer(), root.epoch));
        if let Some(evidence) = Evidence::of_roots(first.or_insert_with(|| root.clone()), root) {
            self.see_evidence(evidence);
        }
    }

    /// Keeps what has been seen for the next audit, and tells the repository of the evidence.
    async fn file_evidence(
        &mut self,
        verifier: &Verifier,
        repository: Option<&Remote>,
    ) -> Result<()> {
        let (policy, cache) = (verifier.policy(), verifier.cache());
        for service in policy.validators().values() {
            let roots = self
                .roots
                .values()
                .filter(|root| root.signer() == service.key);
            if let Some(latest) = roots.max_by_key(|root| root.epoch) {
                cache.observe_root(latest)?;
            }
        }
        self.links
            .last()
            .map(|link| cache.observe_link(link))
            .transpose()?;
        cache
            .evidence()?
            .into_iter()
            .for_each(|kept| self.see_evidence(kept));
        let mut found = Vec::from_iter(std::mem::take(&mut self.evidence).into_values());
        found.retain(|evidence| policy::concerns(policy, evidence) && !self.refutes(evidence));
        for evidence in &found {
            let validator = policy.name_of(evidence.accused());
            self.findings.push(Finding {
                kind: evidence.kind(),
                party: validator
                    .map_or("the repository".into(), |name| format!("validator {name}")),
                message: evidence.to_string(),
                evidence: Some(cache.keep(evidence)?.to_string_lossy().into()),
            });
            let report = Entry::Report(Box::new(evidence.clone()));
            if let Some(repository) = repository.filter(|_| self.has_whole_log)
                && let Err(error) = repository.post::<Record>("entries", &report).await
            {
                self.gaps.push(error);
            }
        }
        Ok(())
    }

    /// A developer cannot disown what the log shows them to have released.
    fn refutes(&self, evidence: &Evidence) -> bool {
        let Evidence::Spurious(case) = evidence else {
            return false;
        };
        let denied = &case.denial.0;
        let logged = self.releases.get(&denied.name);
        logged.is_some_and(|(_, all)| all.iter().any(|release| release.binding == *denied))
    }
}
