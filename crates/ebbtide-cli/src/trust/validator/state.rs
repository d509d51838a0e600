//! All that a validator knows, as the sum of the steps in its journal.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::{Duration, SystemTime};

use ebbtide_plugin::internal::{
    Attestation, Chain, Document, Entry, Evidence, Link, Outcome, Record, Release, Root, Signed,
    Tree, Verdict,
};
use ebbtide_plugin::trust::{Digest, Name, PublicKey};
use serde::{Deserialize, Serialize};

use crate::trust::api::{self, News};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    /// The next record of the repository's log.
    Read(Record),
    /// On the release that had waited longest.
    Judged(Signed<Verdict>),
    Sealed(Signed<Root>),
    Found(Evidence),
}

impl Document for Step {
    const FORMAT: &'static str = "validator-step";
}

pub(super) struct State {
    key: PublicKey,
    pub(super) chain: Chain,
    /// Every link that has been read, to compare with those that others were shown.
    links: Vec<Signed<Link>>,
    /// The owner of each name, and its latest serial number.
    owners: HashMap<Name, (PublicKey, u64)>,
    pub(super) waiting: VecDeque<Signed<Release>>,
    pub(super) verdicts: HashMap<Name, Signed<Verdict>>,
    /// What the current epoch's tree holds, and what has passed since it was sealed.
    pub(super) sealed: HashMap<Name, Signed<Release>>,
    passed: Vec<Signed<Release>>,
    /// Of `sealed`. Built when first needed, so that a restart builds only the last.
    tree: Option<Tree>,
    /// This validator's, from epoch 1.
    pub(super) roots: Vec<Signed<Root>>,
    /// Everyone's, as the repository has them.
    logged_roots: BTreeMap<PublicKey, BTreeMap<u64, Signed<Root>>>,
    reports: Vec<Evidence>,
    offences: HashSet<Digest>,
    /// What the repository has yet to log, oldest first.
    pub(super) outbox: VecDeque<(Digest, Entry)>,
}

impl State {
    pub(super) fn new(key: PublicKey, repository: PublicKey) -> Self {
        Self {
            key,
            chain: Chain::new(repository),
            links: Vec::new(),
            owners: HashMap::new(),
            waiting: VecDeque::new(),
            verdicts: HashMap::new(),
            sealed: HashMap::new(),
            passed: Vec::new(),
            tree: None,
            roots: Vec::new(),
            logged_roots: BTreeMap::new(),
            reports: Vec::new(),
            offences: HashSet::new(),
            outbox: VecDeque::new(),
        }
    }

    pub(super) fn apply(&mut self, step: Step) -> Result<(), String> {
        let entry = match step {
            Step::Read(record) => return self.read(record),
            Step::Judged(verdict) => {
                let release = self
                    .waiting
                    .pop_front()
                    .filter(|r| r.binding == verdict.binding);
                let release = release.ok_or("it judges a release that was not next")?;
                if matches!(verdict.outcome, Outcome::Passed { .. }) {
                    self.passed.push(release);
                }
                self.verdicts
                    .insert(verdict.binding.name.clone(), verdict.clone());
                Entry::Verdict(verdict)
            }
            Step::Sealed(root) => {
                if root.signer() != self.key || root.epoch != self.roots.len() as u64 + 1 {
                    return Err("it is a root of another key, or of another epoch".into());
                }
                for release in self.passed.drain(..) {
                    self.sealed.insert(release.binding.name.clone(), release);
                    self.tree = None;
                }
                self.roots.push(root.clone());
                Entry::Root(root)
            }
            Step::Found(evidence) => {
                self.note(&evidence);
                Entry::Report(Box::new(evidence))
            }
        };
        self.outbox.push_back((api::identity(&entry), entry));
        Ok(())
    }

    fn read(&mut self, record: Record) -> Result<(), String> {
        self.chain
            .follow(&record)
            .map_err(|error| error.to_string())?;
        self.mark_sent(api::identity(&record.entry));
        self.links.push(record.link);
        match record.entry {
            // The repository's own rules, in case it breaks them.
            Entry::Release(release) => {
                let owner = self.owners.get(&release.binding.name);
                if owner
                    .is_none_or(|(key, last)| *key == release.signer() && *last < release.serial)
                {
                    let owner = (release.signer(), release.serial);
                    self.owners.insert(release.binding.name.clone(), owner);
                    self.waiting.push_back(release);
                }
            }
            Entry::Root(root) => {
                let roots = self.logged_roots.entry(root.signer()).or_default();
                roots.entry(root.epoch).or_insert(root);
            }
            Entry::Report(evidence) if evidence.check().is_ok() => self.note(&evidence),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn mark_sent(&mut self, identity: Digest) {
        if let Some(index) = self.outbox.iter().position(|(id, _)| *id == identity) {
            self.outbox.remove(index);
        }
    }

    fn note(&mut self, evidence: &Evidence) {
        if self.offences.insert(evidence.offence()) {
            self.reports.push(evidence.clone());
        }
    }

    pub(super) fn knows(&self, evidence: &Evidence) -> bool {
        self.offences.contains(&evidence.offence())
    }

    /// What is left of the current epoch. A clock that was set back delays the next by one at most.
    pub(super) fn time_left(&self, epoch: Duration, now: SystemTime) -> Duration {
        let age = self.roots.last().map(|root| root.age(now));
        age.map_or(Duration::ZERO, |age| {
            epoch.saturating_sub(age.unwrap_or_default())
        })
    }

    /// The root of the next epoch, with all that has passed by now.
    pub(super) fn next_root(&mut self, now: SystemTime) -> Root {
        let epoch = self.roots.len() as u64 + 1;
        if self.passed.is_empty() {
            return Root::new(epoch, now, self.tree());
        }
        let releases = self.sealed.values().chain(&self.passed);
        Root::new(
            epoch,
            now,
            &Tree::new(self.key, releases.map(|r| r.binding.clone())),
        )
    }

    pub(super) fn tree(&mut self) -> &Tree {
        let bindings = self.sealed.values().map(|release| release.binding.clone());
        self.tree
            .get_or_insert_with(|| Tree::new(self.key, bindings))
    }

    /// `None` before the first epoch.
    pub(super) fn attest(&mut self, name: &Name) -> Option<Attestation> {
        let root = self.roots.last()?.clone();
        Some(Attestation::new(name, &root, self.tree()))
    }

    pub(super) fn latest_logged(&self, validator: PublicKey) -> Option<&Signed<Root>> {
        self.logged_roots.get(&validator)?.values().next_back()
    }

    pub(super) fn news(&self) -> News {
        let others = self.logged_roots.keys().filter(|key| **key != self.key);
        let others = others.filter_map(|key| self.latest_logged(*key));
        let roots = self.roots.last().into_iter().chain(others);
        News {
            roots: roots
                .take(crate::trust::limits::VALIDATORS)
                .cloned()
                .collect(),
            reports: api::newsworthy(self.reports.iter()),
            link: self.chain.last().cloned(),
        }
    }

    /// Evidence, if this validator has signed or been shown another root for that epoch.
    pub(super) fn contradict_root(&self, root: &Signed<Root>) -> Option<Evidence> {
        let logged = self.logged_roots.get(&root.signer());
        let logged = logged.and_then(|roots| roots.get(&root.epoch));
        let mut known = logged.into_iter().chain(self.root(root.epoch));
        known.find_map(|known| Evidence::of_roots(known, root))
    }

    /// Evidence, if this validator has been shown another log.
    pub(super) fn contradict_link(&self, link: &Signed<Link>) -> Option<Evidence> {
        let known = usize::try_from(link.index)
            .ok()
            .and_then(|index| self.links.get(index));
        Evidence::of_links(known.or(self.links.last())?, link)
    }

    pub(super) fn root(&self, epoch: u64) -> Option<&Signed<Root>> {
        self.roots.get(usize::try_from(epoch.checked_sub(1)?).ok()?)
    }
}
