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
        let usage = Usage {
            records: self.log.records.len(),
            by_developers: self.log.release_count + self.log.reports.len(),
            log_bytes: self.journal.length(),
            stored_bytes: self.stored_bytes,
        };
        let full = || {
            Rejection(
                StatusCode::INSUFFICIENT_STORAGE,
                "the repository is full".into(),
            )
        };
        usage.has_room_for(entry).then_some(()).ok_or_else(full)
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

#[derive(Default)]
struct Usage {
    records: usize,
    by_developers: usize,
    log_bytes: u64,
    stored_bytes: u64,
}

impl Usage {
    fn has_room_for(&self, entry: &Entry) -> bool {
        let developers_have_room = self.by_developers < limits::DEVELOPER_RECORDS;
        let has_share = match entry {
            Entry::Release(_) => developers_have_room && self.stored_bytes < limits::STORED_BYTES,
            Entry::Report(evidence) if matches!(**evidence, Evidence::Spurious(_)) => {
                developers_have_room
            }
            _ => true,
        };
        has_share && self.records < limits::LOG_RECORDS && self.log_bytes < limits::LOG_BYTES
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

    fn key() -> SigningKey {
        SigningKey::generate().unwrap()
    }

    fn empty(validators: Vec<PublicKey>) -> (State, Files, tempfile::TempDir) {
        let (key, folder) = (key(), tempfile::tempdir().unwrap());
        let state = State {
            log: Log::new(key.public()),
            key,
            validators,
            developers: Vec::new(),
            journal: Journal::open(folder.path(), |_| Ok(())).unwrap(),
            stored_bytes: 0,
        };
        (state, Files::open(folder.path()).unwrap(), folder)
    }

    fn root_of(validator: &SigningKey, epoch: u64) -> Signed<Root> {
        let tree = Tree::new(validator.public(), []);
        validator.sign(Root::new(epoch, SystemTime::now(), &tree))
    }

    fn release_of(owner: &SigningKey, code: &[u8], source: Option<&[u8]>) -> Signed<Release> {
        let binding = Binding::new("p".parse().unwrap(), code);
        owner.sign(Release {
            binding,
            serial: 1,
            source: source.map(Digest::of),
        })
    }

    #[test]
    fn an_owner_can_disown_only_what_they_never_released() {
        let (owner, validator) = (key(), key());
        let (mut state, files, _folder) = empty(vec![validator.public()]);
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
        for (code, releases, is_taken) in [
            (1, 2, false),
            (3, 2, true),
            (4, limits::DEVELOPER_RECORDS, false),
        ] {
            state.log.release_count = releases;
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

    #[test]
    fn a_full_repository_refuses_developers_first() {
        let (release, root) = (
            Entry::Release(release_of(&key(), b"", None)),
            Entry::Root(root_of(&key(), 1)),
        );
        for spare in [0, 1] {
            for (usage, stops_validators) in [
                (
                    Usage {
                        by_developers: limits::DEVELOPER_RECORDS - spare,
                        ..Usage::default()
                    },
                    false,
                ),
                (
                    Usage {
                        stored_bytes: limits::STORED_BYTES - spare as u64,
                        ..Usage::default()
                    },
                    false,
                ),
                (
                    Usage {
                        records: limits::LOG_RECORDS - spare,
                        ..Usage::default()
                    },
                    true,
                ),
                (
                    Usage {
                        log_bytes: limits::LOG_BYTES - spare as u64,
                        ..Usage::default()
                    },
                    true,
                ),
            ] {
                assert_eq!(usage.has_room_for(&release), spare > 0);
                assert_eq!(usage.has_room_for(&root), spare > 0 || !stops_validators);
            }
        }
    }

    #[test]
    fn a_release_is_refused_if_it_is_too_large_or_there_is_no_room() {
        const MIB: usize = 1 << 20;
        for (code, source, stored_bytes, status) in [
            (MIB, MIB, 0, 200),
            (MIB + 1, 0, 0, 400),
            (0, MIB + 1, 0, 400),
            (0, 0, limits::STORED_BYTES, 507),
        ] {
            let (mut state, files, _folder) = empty(Vec::new());
            state.stored_bytes = stored_bytes;
            let (code, source) = (vec![0; code], vec![1; source]);
            let release = release_of(&key(), &code, Some(&source));
            let submission = Submission {
                release,
                code: Blob(code),
                source: Some(Blob(source)),
            };
            assert!(submission.to_json().len() < limits::REQUEST_BYTES);
            let refusal = state.publish(submission, &files).err();
            assert_eq!(refusal.map_or(200, |refusal| refusal.0.as_u16()), status);
        }
    }

    #[test]
    fn an_open_repository_takes_few_validators_and_short_entries_and_answers_in_pages() {
        let (mut state, files, _folder) = empty(Vec::new());
        let validators = Vec::from_iter((0..64).map(|_| key()));
        for (validator, epoch) in validators.iter().flat_map(|one| [(one, 1), (one, 2)]) {
            assert!(state.check_validator(validator.public()).is_ok());
            let record = state
                .log
                .chain
                .seal(&state.key, Entry::Root(root_of(validator, epoch)));
            state.log.add(record).unwrap();
        }
        let repository = Repository {
            files,
            state: state.into(),
        };
        for (validator, len, status) in [
            (&validators[0], 65_536, 200),
            (&validators[1], 65_537, 400),
            (&key(), 1000, 403),
        ] {
            let mut json = Entry::Root(root_of(validator, 3)).to_json();
            json.resize(len, b' ');
            let refusal = repository.answer(&["entries"], Some(&json)).err();
            assert_eq!(refusal.map_or(200, |refusal| refusal.0.as_u16()), status);
        }
        let page =
            |from| Page::from_json(&repository.answer(&["log", from], None).ok().unwrap()).unwrap();
        assert_eq!([page("0").0.len(), page("100").0.len()], [100, 29]);
    }

    #[test]
    fn one_owners_denials_push_no_other_out_of_the_news() {
        let (honest, flooder, validator) = (key(), key(), key());
        let release = release_of(&honest, b"", None);
        let link = Chain::new(honest.public())
            .seal(&honest, Entry::Release(release.clone()))
            .link;
        let tree = Tree::new(validator.public(), []);
        let attestation = Attestation::new(&release.binding.name, &root_of(&validator, 1), &tree);
        let report = |owner: &SigningKey, code: u32| {
            Evidence::Spurious(Box::new(Spurious {
                attestation: attestation.clone(),
                denial: owner.sign(Denial(Binding::new(
                    "p".parse().unwrap(),
                    &code.to_be_bytes(),
                ))),
                release: release.clone(),
                link: link.clone(),
            }))
        };
        let reports =
            Vec::from_iter((0..300).map(|n| report(if n == 0 { &honest } else { &flooder }, n)));
        let news = api::newsworthy(reports.iter());
        assert_eq!(news.len(), 256);
        assert_eq!(
            [0, 1, 299].map(|n| news.contains(&reports[n])),
            [true, false, true]
        );
    }
}
