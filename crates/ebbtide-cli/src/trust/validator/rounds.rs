//! A validator's three duties, each in a loop of its own, so that a service that is down or a slow
//! rebuild holds up neither of the others.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ebbtide_plugin::internal::{
    ChainError, Entry, Evidence, Outcome, Record, Release, Root, Signed, Verdict,
};
use ebbtide_plugin::trust::TrustPolicy;
use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::state::{State, Step};
use super::{Validator, checks};
use crate::console;
use crate::error::{Error, Kind, Result};
use crate::files::blocking;
use crate::trust::api::{News, Page};
use crate::trust::remote::{Remote, Troubles};
use crate::trust::{limits, policy};

/// How long a validator that has just started may read the log before it seals a tree that is due.
const FIRST_EPOCH_DELAY: Duration = Duration::from_secs(5);

struct Rounds<'a> {
    validator: Arc<Validator>,
    path: &'a Path,
    policy: RefCell<TrustPolicy>,
    /// The first pass over the repository's log has ended.
    caught_up: Notify,
    /// There is a new root for the repository.
    sealed: Notify,
    troubles: Troubles,
}

pub(super) async fn run(validator: Arc<Validator>, path: &Path, policy: TrustPolicy) -> Result<()> {
    let rounds = Rounds {
        validator,
        path,
        policy: policy.into(),
        caught_up: Notify::new(),
        sealed: Notify::new(),
        troubles: Troubles::default(),
    };
    tokio::join!(rounds.seal(), rounds.follow(), rounds.cross_check());
    Ok(())
}

impl Rounds<'_> {
    async fn seal(&self) {
        // What has been published need not wait out an epoch that begins just before it is read.
        let _ = timeout(FIRST_EPOCH_DELAY, self.caught_up.notified()).await;
        loop {
            let epoch = self.policy.borrow().epoch();
            let left = self.validator.state().time_left(epoch, SystemTime::now());
            sleep(left).await;
            let validator = self.validator.clone();
            let next = move |state: &mut State| {
                let root = state.next_root(SystemTime::now());
                console::detail(format_args!("epoch {} begins", root.epoch));
                vec![Step::Sealed(validator.key.sign(root))]
            };
            if self
                .troubles
                .note("sealing", self.commit(next).await)
                .is_none()
            {
                sleep(self.pause()).await;
            }
            self.sealed.notify_one();
        }
    }

    async fn follow(&self) {
        loop {
            self.troubles.note("the policy", self.read_policy());
            let repository = Remote::repository(&self.policy.borrow());
            if let Some(repository) = repository {
                self.troubles
                    .note("reading", self.read_log(&repository).await);
                self.troubles
                    .note("judging", self.judge_waiting(&repository).await);
                self.caught_up.notify_one();
                self.troubles
                    .note("submitting", self.submit(&repository).await);
            }
            let _ = timeout(self.pause(), self.sealed.notified()).await;
        }
    }

    async fn cross_check(&self) {
        loop {
            sleep(self.pause()).await;
            let mut others = Remote::validators(&self.policy.borrow());
            others.retain(|other| other.key != self.validator.key.public());
            join_all(others.iter().map(async |other| {
                self.troubles
                    .note(&other.title, self.compare_with(other).await);
            }))
            .await;
        }
    }

    fn pause(&self) -> Duration {
        self.policy
            .borrow()
            .epoch()
            .min(crate::trust::POLL_INTERVAL)
    }

    fn read_policy(&self) -> Result<()> {
        let new = policy::load(self.path)?;
        let key = |policy: &TrustPolicy| policy.repository().map(|repository| repository.key);
        if key(&new) != key(&self.policy.borrow()) {
            return Err(policy::mistake(
                self.path,
                "a validator keeps to one repository's key",
            ));
        }
        self.policy.replace(new);
        Ok(())
    }

    async fn commit(
        &self,
        decide: impl FnOnce(&mut State) -> Vec<Step> + Send + 'static,
    ) -> Result<()> {
        let validator = self.validator.clone();
        blocking(move || validator.commit(decide)).await
    }

    async fn read_log(&self, repository: &Remote) -> Result<()> {
        loop {
            let mut chain = self.validator.state().chain.clone();
            if chain.next_index() >= limits::LOG_RECORDS as u64 {
                return Err(repository.fault("has a full log"));
            }
            let Page(records) = repository
                .get(format!("log/{}", chain.next_index()))
                .await?;
            match records.iter().try_for_each(|record| chain.follow(record)) {
                Ok(()) if records.is_empty() => return Ok(()),
                Ok(()) => {}
                Err(error) => {
                    if let ChainError::Fork(evidence) = &error {
                        self.record(vec![(**evidence).clone()]).await?;
                    }
                    return Err(repository.fault(format_args!("has broken its log: {error}")));
                }
            }
            for record in records {
                let conflict = match &record.entry {
                    Entry::Root(root) => self.validator.state().contradict_root(root),
                    _ => None,
                };
                self.record(Vec::from_iter(conflict)).await?;
                self.commit(|_| vec![Step::Read(record)]).await?;
            }
        }
    }

    async fn judge_waiting(&self, repository: &Remote) -> Result<()> {
        loop {
            let Some(release) = self.validator.state().waiting.front().cloned() else {
                return Ok(());
            };
            let outcome = match self.judge(&release, repository).await {
                // One file that the repository has lost must not hold up every later release.
                Err(error) if matches!(error.kind, Kind::NotFound | Kind::Trust) => {
                    checks::failed(error)
                }
                outcome => outcome?,
            };
            let name = &release.binding.name;
            match &outcome {
                Outcome::Failed(reason) => console::note(format_args!("{name} failed: {reason}")),
                _ => console::note(format_args!("{name} passed")),
            }
            let verdict = self.validator.key.sign(Verdict {
                binding: release.binding.clone(),
                serial: release.serial,
                outcome,
            });
            self.commit(|_| vec![Step::Judged(verdict)]).await?;
        }
    }

    async fn judge(&self, release: &Release, repository: &Remote) -> Result<Outcome> {
        let code = repository.file(release.binding.code).await?;
        let source = match release.source.filter(|_| self.validator.builder.is_some()) {
            Some(digest) => Some(repository.file(digest).await?),
            None => None,
        };
        let validator = self.validator.clone();
        blocking(move || {
            let outcome = checks::run(&code, validator.builder.as_ref().zip(source.as_deref()))?;
            if matches!(outcome, Outcome::Passed { .. }) {
                validator.files.put(&code)?;
            }
            Ok(outcome)
        })
        .await
    }

    async fn submit(&self, repository: &Remote) -> Result<()> {
        let (outbox, mut outcome) = (self.validator.state().outbox.clone(), Ok::<_, Error>(()));
        for (identity, entry) in outbox {
            match repository.post::<Record>("entries", &entry).await {
                Ok(_) => self.validator.state().mark_sent(identity),
                // An entry that it turns down must not keep back the others.
                Err(error)
                    if matches!(error.kind, Kind::Http | Kind::NotFound | Kind::Unauthorized) =>
                {
                    // If it is the token that is refused, this fails too and the entry waits.
                    repository.get::<News>("news").await?;
                    self.validator.state().mark_sent(identity);
                    outcome = Err(error);
                }
                Err(error) => return Err(error),
            }
        }
        outcome
    }

    /// Compares what `other` says of itself and of the repository with what the repository says.
    async fn compare_with(&self, other: &Remote) -> Result<()> {
        let News {
            mut roots,
            mut reports,
            link,
        } = other.get("news").await?;
        let logged = self
            .validator
            .state()
            .latest_logged(other.key)
            .map(|root| root.epoch);
        if let Some(epoch) = logged {
            roots.extend(other.find::<Signed<Root>>(format!("roots/{epoch}")).await?);
        }
        let policy = self.policy.borrow().clone();
        reports.retain(|report| policy::concerns(&policy, report) && report.check().is_ok());
        {
            let state = self.validator.state();
            reports.extend(roots.iter().filter_map(|root| state.contradict_root(root)));
            reports.extend(link.and_then(|link| state.contradict_link(&link)));
        }
        self.record(reports).await
    }

    async fn record(&self, found: Vec<Evidence>) -> Result<()> {
        for evidence in found {
            if !self.validator.state().knows(&evidence) {
                console::warn(format_args!("caught: {evidence}"));
                self.commit(|_| vec![Step::Found(evidence)]).await?;
            }
        }
        Ok(())
    }
}
