//! The `plugin audit` command: compares what every service says with what the others and this
//! end's cache say, and looks a developer's names up in each validator's tree.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::time::{Duration, SystemTime};

use ebbtide_plugin::trust::{
    Attestation, Binding, Chain, ChainError, Denial, Digest, Document, Entry, Evidence, Link, Name,
    PublicKey, Record, Release, Root, Signed, SigningKey, Spurious, Verifier,
};
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::json;

use super::api::{Lookup, News, Page, Status};
use super::args::AuditArgs;
use super::remote::Remote;
use super::{keys, limits, policy, publish};
use crate::error::{Error, Kind, Result};
use crate::files::text;
use crate::{console, units};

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
        (Some(path), verifier) => return check_file(path, verifier.as_ref()),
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

    async fn read_log(&mut self, repository: &Remote) -> Result<()> {
        let mut chain = Chain::new(repository.key);
        while self.links.len() <= limits::LOG_RECORDS {
            let Page(records) = repository
                .get(format!("log/{}", chain.next_index()))
                .await?;
            if records.is_empty() {
                return Ok(());
            }
            for record in records {
                if let Err(error) = chain.follow(&record) {
                    if let ChainError::Fork(evidence) = &error {
                        self.see_evidence((**evidence).clone());
                    }
                    return Err(repository.fault(format_args!("has broken its log: {error}")));
                }
                self.read_record(repository, record);
            }
        }
        Err(repository.fault("has a longer log than a repository may"))
    }

    fn read_record(&mut self, repository: &Remote, Record { link, entry }: Record) {
        match entry {
            Entry::Release(release) => {
                let name = release.binding.name.clone();
                let known = self.releases.entry(name.clone());
                let (_, releases) = known.or_insert_with(|| (link.clone(), Vec::new()));
                match releases
                    .first()
                    .is_none_or(|r| r.signer() == release.signer())
                {
                    true => releases.push(release),
                    false => {
                        let cause = format!("{repository} let a stranger publish {name}");
                        self.find(repository, format!("{cause}, in record {}", link.index));
                    }
                }
            }
            Entry::Root(root) => self.see_root(&root),
            Entry::Report(evidence) => self.see_evidence(*evidence),
            _ => {}
        }
        self.links.push(link);
    }

    /// Every link that the repository has shown anyone must be in its log.
    fn compare_links(&mut self, repository: &Remote, shown: &[Signed<Link>]) {
        let shown = shown.iter().filter(|link| link.signer() == repository.key);
        let (shown, mut forks) = (Vec::from_iter(shown), Vec::new());
        for link in &shown {
            let logged = self.links.get(link.index as usize).or(self.links.last());
            let others = logged.into_iter().chain(shown.iter().copied());
            forks.extend(others.filter_map(|other| Evidence::of_links(other, link)));
        }
        forks.into_iter().for_each(|fork| self.see_evidence(fork));
        let length = self.links.len() as u64;
        if let Some(lost) = shown
            .iter()
            .find(|link| self.has_whole_log && link.index >= length)
        {
            let cause = format!("{repository} once signed record {}", lost.index);
            self.find(repository, format!("{cause}, but now shows only {length}"));
        }
    }

    /// The names to look up: those given, or else all that `key` owns.
    fn names(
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
    async fn compare_roots(&mut self, validator: &Remote) -> Result<()> {
        let known = self.roots.keys().filter(|(key, _)| *key == validator.key);
        let epochs: BTreeSet<u64> = known.map(|(_, epoch)| *epoch).collect();
        for epoch in epochs.into_iter().rev().take(limits::AUDITED_ROOTS) {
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
    async fn look_up(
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

    fn conclude(self) -> Result<()> {
        let mut lines = Vec::new();
        for sighting in &self.sightings {
            let Sighting {
                name,
                validator,
                epoch,
                ..
            } = sighting;
            let code = sighting
                .sha256
                .map_or("absent".into(), |code| format!("{code:.16}"));
            let verdict = sighting.verdict.as_deref().unwrap_or("not judged");
            lines.push(format!(
                "{name} at {validator}, epoch {epoch}: {code}; {verdict}"
            ));
        }
        for finding in &self.findings {
            lines.push(format!(
                "{} is at fault: {}",
                finding.party, finding.message
            ));
            lines.extend(
                finding
                    .evidence
                    .iter()
                    .map(|path| format!("  evidence: {path}")),
            );
        }
        lines.push(format!(
            "checked {} and {}: {}",
            units::count(self.links.len(), "record"),
            units::count(self.roots.len(), "root"),
            units::count(self.findings.len(), "finding"),
        ));
        let mut gaps = self.gaps.into_iter();
        let error = match self.findings.first() {
            Some(Finding { party, message, .. }) => Some(Error::new(
                Kind::Trust,
                format!(
                    "{party} is at fault: {message}; stop relying on it, and pass any evidence on"
                ),
            )),
            None => gaps
                .next()
                .map(|gap| Error::new(gap.kind, format!("the audit is incomplete: {gap}"))),
        };
        gaps.for_each(console::warn);
        let mut object = json!({
            "ok": error.is_none(),
            "records": self.links.len(),
            "roots": self.roots.len(),
            "plugins": self.sightings,
            "findings": self.findings,
        });
        if let Some(error) = &error {
            object["error"] = json!(error);
        }
        let lines: Vec<_> = lines.iter().map(|line| console::escape(line)).collect();
        console::result(&lines.join("\n"), &object)?;
        error.map_or(Ok(()), Err)
    }
}

/// Checks someone else's evidence, with no network.
fn check_file(path: &Path, verifier: Option<&Verifier>) -> Result<()> {
    let unsound = |cause: &dyn std::fmt::Display| {
        let message = format!("{} is not evidence: {cause}; disregard it", path.display());
        Error::new(Kind::Trust, message)
    };
    let json = text::decode(&text::read(path)?);
    let evidence = Evidence::from_json(json.as_bytes()).map_err(|error| unsound(&error))?;
    evidence.check().map_err(|error| unsound(&error))?;
    let mut text = format!("the evidence holds: {evidence}");
    if let Evidence::Spurious(case) = &evidence {
        text += &format!(
            ", if repository {} is right about the owner",
            case.link.signer()
        );
    }
    let heeded = verifier.filter(|verifier| policy::concerns(verifier.policy(), &evidence));
    heeded
        .map(|verifier| verifier.cache().keep(&evidence))
        .transpose()?;
    let object = json!({
        "ok": true,
        "kind": evidence.kind(),
        "accused": evidence.accused().to_string(),
        "message": evidence.to_string(),
        "heeded": heeded.is_some(),
    });
    console::result(&text, &object)
}
