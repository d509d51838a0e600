//! The `plugin validator` service. It follows a repository's log and judges each release
//! (`rounds`, `checks`), seals one tree an epoch, and answers for its trees.

mod checks;
mod rebuild;
mod rounds;
mod state;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ebbtide_plugin::internal::{Blob, Document, SigningKey};
use ebbtide_plugin::trust::Name;
use http::StatusCode;

use self::rebuild::Builder;
use self::state::{State, Step};
use super::api::{Bound, Lookup, Status};
use super::args::ValidatorArgs;
use super::policy;
use super::remote::Remote;
use super::service::{self, Answer, Rejection, Routes};
use super::storage::{Files, Journal};
use crate::error::{Error, Kind, Result};

struct Validator {
    key: SigningKey,
    files: Files,
    builder: Option<Builder>,
    /// Held from deciding on a step until it is applied. The state is locked second, and never
    /// while the disk is written.
    journal: Mutex<Journal<Step>>,
    state: Mutex<State>,
}

pub(super) async fn run(args: ValidatorArgs) -> Result<()> {
    let (path, folder) = (&args.plugin_policy, &args.service.dir);
    let policy = policy::load(path)?;
    let repository = Remote::repository(&policy)
        .ok_or_else(|| policy::mistake(path, "it has no [repository] with a url"))?;
    let key = service::prepare(&args.service)?;
    let (public, mut state) = (key.public(), State::new(key.public(), repository.key));
    let journal = Journal::open(folder, |step| state.apply(step))?;
    let builder = args
        .rebuild
        .as_deref()
        .map(|toolchain| Builder::new(toolchain, folder));
    let validator = Arc::new(Validator {
        key,
        files: Files::open(folder)?,
        builder: builder.transpose()?,
        journal: journal.into(),
        state: state.into(),
    });
    let work = rounds::run(validator.clone(), path, policy);
    service::serve(&args.service, public, validator, work).await
}

impl Validator {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts the steps that `decide` returns on the disk, and only then acts on them. No root is
    /// ever shown that a restart could forget, and so sign differently.
    fn commit(&self, decide: impl FnOnce(&mut State) -> Vec<Step>) -> Result<()> {
        let mut journal = self.journal.lock().unwrap_or_else(PoisonError::into_inner);
        let steps = decide(&mut self.state());
        if steps.is_empty() {
            return Ok(());
        }
        journal.append(&steps)?;
        let mut state = self.state();
        let applied = steps.into_iter().try_for_each(|step| state.apply(step));
        applied.map_err(|cause| Error::new(Kind::Trust, format!("{cause}; restart the validator")))
    }

    fn about(&self, question: &str, name: &Name) -> Answer {
        let mut state = self.state();
        let attestation = state.attest(name).ok_or_else(|| {
            let cause = "its first epoch has yet to begin";
            Rejection(StatusCode::SERVICE_UNAVAILABLE, cause.into())
        })?;
        match question {
            "proofs" => Ok(attestation.to_json()),
            "verdicts" => {
                let verdict = state.verdicts.get(name).cloned();
                Ok(Status {
                    verdict,
                    attestation,
                }
                .to_json())
            }
            _ => {
                let names: Vec<_> = state
                    .tree()
                    .neighbours(name)
                    .map(|b| b.name.clone())
                    .collect();
                let releases: Vec<_> = names.iter().map(|n| state.sealed[n].clone()).collect();
                drop(state);
                let leaf = releases.into_iter().map(|release| {
                    let code = Blob(self.files.get(release.binding.code)?);
                    Ok(Bound { release, code })
                });
                let leaf = leaf.collect::<Result<_>>()?;
                Ok(Lookup { attestation, leaf }.to_json())
            }
        }
    }
}

impl Routes for Validator {
    fn answer(&self, path: &[&str], body: Option<&[u8]>) -> Answer {
        match (path, body) {
            (["news"], None) => Ok(self.state().news().to_json()),
            (["files", digest], None) => service::file(&self.files, digest),
            (["roots", epoch], None) => {
                let (epoch, state) = (epoch.parse().map_err(Rejection::bad)?, self.state());
                let root = state.root(epoch).map(Document::to_json);
                root.ok_or_else(|| Rejection::not_found("epoch"))
            }
            ([question @ ("proofs" | "verdicts" | "lookups"), name], None) => {
                self.about(question, &name.parse().map_err(Rejection::bad)?)
            }
            _ => Err(Rejection::not_found("path")),
        }
    }
}
