//! The `plugin repository` service: who owns which name, and a log of all that it has accepted.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use ebbtide_plugin::MAX_PLUGIN_BYTES;
use ebbtide_plugin::internal::{
    Chain, ChainError, Document, Entry, Evidence, Record, Release, Root, Signed, SigningKey,
};
use ebbtide_plugin::trust::{Binding, Digest, Name, PublicKey};
use http::StatusCode;

use super::api::{self, News, Page, Submission};
use super::args::RepositoryArgs;
use super::limits;
use super::service::{self, Answer, Rejection, Routes};
use super::storage::{Files, Journal};
use crate::console;
use crate::error::Result;

pub(super) async fn run(args: RepositoryArgs) -> Result<()> {
    let key = service::prepare(&args.service)?;
    let (public, folder) = (key.public(), &args.service.dir);
    let mut log = Log::new(public);
    let journal = Journal::open(folder, |record| log.add(record).map_err(|e| e.to_string()))?;
    let files = Files::open(folder)?;
    let state = State {
        stored_bytes: files.size(),
        key,
        validators: args.validator,
        developers: args.developer,
        journal,
        log,
    };
    let repository = Arc::new(Repository {
        files,
        state: state.into(),
    });
    service::serve(&args.service, public, repository, std::future::pending()).await
}

struct Repository {
    files: Files,
    state: Mutex<State>,
}

struct State {
    key: SigningKey,
    /// Each is empty if anyone is welcome.
    validators: Vec<PublicKey>,
    developers: Vec<PublicKey>,
    journal: Journal<Record>,
    log: Log,
    stored_bytes: u64,
}

/// The records, and the ways to find one.
struct Log {
    chain: Chain,
    records: Vec<Record>,
    by_identity: HashMap<Digest, usize>,
    /// The latest of each name, which has the same signer as the first.
    releases: HashMap<Name, Signed<Release>>,
    /// The serial numbers under which each binding was released.
    released: HashMap<Binding, Vec<u64>>,
    release_count: usize,
    roots: BTreeMap<PublicKey, BTreeMap<u64, Signed<Root>>>,
    reports: Vec<Evidence>,
}

impl Log {
    fn new(repository: PublicKey) -> Self {
        Self {
            chain: Chain::new(repository),
            records: Vec::new(),
            by_identity: HashMap::new(),
            releases: HashMap::new(),
            released: HashMap::new(),
            release_count: 0,
            roots: BTreeMap::new(),
            reports: Vec::new(),
        }
    }

    fn add(&mut self, record: Record) -> Result<(), ChainError> {
        self.chain.follow(&record)?;
        match record.entry.clone() {
            Entry::Release(release) => {
                let serials = self.released.entry(release.binding.clone()).or_default();
                serials.push(release.serial);
                self.release_count += 1;
                self.releases.insert(release.binding.name.clone(), release);
            }
            Entry::Root(root) => {
                let roots = self.roots.entry(root.signer()).or_default();
                roots.insert(root.epoch, root);
            }
            Entry::Report(evidence) => self.reports.push(*evidence),
            _ => {}
        }
        self.by_identity
            .insert(api::identity(&record.entry), self.records.len());
        self.records.push(record);
        Ok(())
    }

    fn find(&self, entry: &Entry) -> Option<&Record> {
        let index = self.by_identity.get(&api::identity(entry))?;
        self.records.get(*index)
    }

    /// With a name, only its own denials compete for room, and only its owner can sign those.
    fn news(&self, name: Option<&Name>) -> News {
        let reports = self.reports.iter().filter(|report| match (report, name) {
            (Evidence::Spurious(case), Some(name)) => case.denial.0.name == *name,
            _ => true,
        });
        let latest = self.roots.values().flat_map(|r| r.values().next_back());
        News {
            roots: latest.cloned().collect(),
            reports: api::newsworthy(reports),
            link: self.chain.last().cloned(),
        }
    }
}

impl Routes for Repository {
    fn answer(&self, path: &[&str], body: Option<&[u8]>) -> Answer {
        let state = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        match (path, body) {
            (["news"], None) => Ok(state().log.news(None).to_json()),
            (["news", name], None) => {
                let (name, state) = (name.parse::<Name>().map_err(Rejection::bad)?, state());
                Ok(state.log.news(Some(&name)).to_json())
            }
            (["files", digest], None) => service::file(&self.files, digest),
            (["log", from], None) => {
                let (from, state) = (from.parse().map_err(Rejection::bad)?, state());
                let records = state.log.records.iter().skip(from);
                Ok(Page(records.take(limits::PAGE_RECORDS).cloned().collect()).to_json())
            }
            (["releases", name], None) => {
                let (name, state) = (name.parse::<Name>().map_err(Rejection::bad)?, state());
                let release = state.log.releases.get(&name);
                Ok(release
                    .ok_or_else(|| Rejection::not_found("plugin"))?
                    .to_json())
            }
            (["releases"], Some(body)) => {
                let submission = Submission::from_json(body).map_err(Rejection::bad)?;
                state().publish(submission, &self.files)
            }
            (["entries"], Some(body)) if body.len() <= limits::ENTRY_BYTES => {
                let entry = Entry::from_json(body).map_err(Rejection::bad)?;
                state().submit(entry)
            }
            (["entries"], Some(_)) => Err(Rejection::bad("the entry is too large")),
            _ => Err(Rejection::not_found("path")),
        }
    }
}

impl State {
    fn publish(&mut self, submission: Submission, files: &Files) -> Answer {
        let Submission {
            release,
            code,
            source,
        } = submission;
        let (name, developer) = (&release.binding.name, release.signer());
        let entry = Entry::Release(release.clone());
        if let Some(record) = self.log.find(&entry) {
            return Ok(record.to_json());
        }
        if !self.developers.is_empty() && !self.developers.contains(&developer) {
            return Err(forbidden(format!("{developer} may not publish here")));
        }
        // A shipped plugin's name would pass for that plugin in reports.
        if ebbtide_plugin::shipped::get(name.as_str()).is_some() {
            return Err(forbidden(format!("{name} is a shipped plugin's name")));
        }
        if let Some(last) = self.log.releases.get(name) {
            if last.signer() != developer {
                return Err(forbidden(format!("{name} belongs to {}", last.signer())));
            }
            if last.serial >= release.serial {
                let cause = format!("{name} is at release {} already", last.serial);
                return Err(Rejection(StatusCode::CONFLICT, cause));
            }
        }
        let source = source.map(|source| source.0);
        if Digest::of(&code.0) != release.binding.code
            || source.as_deref().map(Digest::of) != release.source
        {
            return Err(Rejection::bad(
                "the files are not those that the release names",
            ));
        }
        if code.0.len() > MAX_PLUGIN_BYTES
            || source
                .as_ref()
                .is_some_and(|s| s.len() > limits::SOURCE_BYTES)
        {
            return Err(Rejection::bad("the plugin or its source is too large"));
        }
        self.check_room(&entry)?;
        for content in source.iter().chain([&code.0]) {
            self.stored_bytes += content.len() as u64;
            files.put(content)?;
        }
        console::note(format_args!("{developer} published {name}"));
        self.append(entry)
    }

    fn submit(&mut self, entry: Entry) -> Answer {
        if let Some(record) = self.log.find(&entry) {
            return Ok(record.to_json());
        }
        match &entry {
            Entry::Release(_) => return Err(Rejection::bad("a release must come with its code")),
            Entry::Root(root) => {
                self.check_validator(root.signer())?;
                let logged = self.log.roots.get(&root.signer());
                let logged = logged.and_then(|roots| roots.get(&root.epoch));
                if let Some(evidence) = logged.and_then(|logged| Evidence::of_roots(logged, root)) {
                    let cause = evidence.to_string();
                    self.submit(Entry::Report(Box::new(evidence)))?;
                    return Err(Rejection(StatusCode::CONFLICT, cause));
                }
            }
            Entry::Verdict(verdict) => {
                self.check_validator(verdict.signer())?;
                let serials = self.log.released.get(&verdict.binding);
                if !serials.is_some_and(|serials| serials.contains(&verdict.serial)) {
                    return Err(Rejection::not_found("release"));
                }
            }
            Entry::Report(evidence) => {
                self.check_report(evidence)?;
                console::warn(format_args!("reported: {evidence}"));
            }
            _ => return Err(Rejection::bad("this repository takes no such entry")),
        }
        self.append(entry)
    }

    fn check_validator(&self, key: PublicKey) -> Result<(), Rejection> {
        let is_welcome = match self.validators.is_empty() {
            true => self.log.roots.contains_key(&key) || self.log.roots.len() < limits::VALIDATORS,
            false => self.validators.contains(&key),
        };
        let cause = || forbidden(format!("{key} is not a validator of this repository"));
        is_welcome.then_some(()).ok_or_else(cause)
    }

    /// Anyone can make a key and have it misbehave, so only known parties can be reported.
    fn check_report(&self, evidence: &Evidence) -> Result<(), Rejection> {
        evidence.check().map_err(Rejection::bad)?;
        if let Evidence::Spurious(case) = evidence
            && self.log.released.contains_key(&case.denial.0)
        {
            return Err(forbidden("the owner did release that code".into()));
        }
        let (accused, own) = (evidence.accused(), self.key.public());
        let is_validator =
            self.log.roots.contains_key(&accused) || self.validators.contains(&accused);
        let is_known = match evidence {
            Evidence::Fork(..) => accused == own,
            Evidence::Spurious(case) => is_validator && case.link.signer() == own,
            _ => is_validator,
        };
        let cause =
            || forbidden("the report is not about this repository or its validators".into());
        is_known.then_some(()).ok_or_else(cause)
    }

    fn check_room(&self, entry: &Entry) -> Result<(), Rejection> {
        let by_developers = self.log.release_count + self.log.reports.len();
        let is_full = match entry {
            Entry::Release(_) if self.stored_bytes >= limits::STORED_BYTES => true,
            Entry::Release(_) => by_developers >= limits::DEVELOPER_RECORDS,
            Entry::Report(evidence) if matches!(**evidence, Evidence::Spurious(_)) => {
                by_developers >= limits::DEVELOPER_RECORDS
            }
            _ => false,
        };
        if is_full || self.log.records.len() >= limits::LOG_RECORDS {
            let cause = "the repository is full";
            return Err(Rejection(StatusCode::INSUFFICIENT_STORAGE, cause.into()));
        }
        Ok(())
    }

    fn append(&mut self, entry: Entry) -> Answer {
        self.check_room(&entry)?;
        let record = self.log.chain.seal(&self.key, entry);
        self.journal.append(std::slice::from_ref(&record))?;
        let json = record.to_json();
        self.log.add(record).map_err(Rejection::bad)?;
        Ok(json)
    }
}

fn forbidden(cause: String) -> Rejection {
    Rejection(StatusCode::FORBIDDEN, cause)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use ebbtide_plugin::internal::{Attestation, Blob, Denial, Spurious, Tree};

    use super::*;

    #[test]
    fn an_owner_can_disown_only_what_they_never_released() {
        let folder = tempfile::tempdir().unwrap();
        let [key, owner, validator] = [(); 3].map(|()| SigningKey::generate().unwrap());
        let files = Files::open(folder.path()).unwrap();
        let mut state = State {
            log: Log::new(key.public()),
            key,
            validators: vec![validator.public()],
            developers: Vec::new(),
            journal: Journal::open(folder.path(), |_| Ok(())).unwrap(),
            stored_bytes: 0,
        };
        let binding = |code: u8| Binding::new("p".parse().unwrap(), &[code]);
        let release = |code: u8| {
            owner.sign(Release {
                binding: binding(code),
                serial: code.into(),
                source: None,
            })
        };
        for code in [1, 2] {
            let submission = Submission {
                release: release(code),
                code: Blob(vec![code]),
                source: None,
            };
            assert!(state.publish(submission, &files).is_ok());
        }
        for (code, is_taken) in [(1, false), (3, true)] {
            let tree = Tree::new(validator.public(), [binding(code)]);
            let root = validator.sign(Root::new(code.into(), SystemTime::now(), &tree));
            let evidence = Evidence::Spurious(Box::new(Spurious {
                attestation: Attestation::new(&binding(code).name, &root, &tree),
                denial: owner.sign(Denial(binding(code))),
                release: release(2),
                link: state.log.records[1].link.clone(),
            }));
            assert_eq!(
                state.submit(Entry::Report(Box::new(evidence))).is_ok(),
                is_taken
            );
        }
        let reports = |name: &str| state.log.news(Some(&name.parse().unwrap())).reports.len();
        assert_eq!((reports("p"), reports("q")), (1, 0));
    }
}
