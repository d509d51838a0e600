//! The `plugin publish` command.

use std::collections::BTreeMap;
use std::time::Duration;

use ebbtide_plugin::Manifest;
use ebbtide_plugin::internal::{
    Blob, Entry, Outcome, Record, Release, Signed, Termination, VerifierExt,
};
use ebbtide_plugin::trust::{Binding, Digest, Name, TrustPolicy};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::api::{Status, Submission};
use super::args::PublishArgs;
use super::remote::Remote;
use super::source::Source;
use super::{keys, policy};
use crate::error::{Error, Kind, Result};
use crate::{console, plugin};

pub(super) async fn run(args: PublishArgs) -> Result<()> {
    let verifier = policy::verifier(&args.plugin_policy)?;
    let repository = Remote::repository(verifier.policy())
        .ok_or_else(|| policy::mistake(&args.plugin_policy, "it has no [repository] with a url"))?;
    let key = keys::load(&args.signing_key)?;
    let code = plugin::read(&args.plugin)?.into_owned();
    let unfit = |cause: &dyn std::fmt::Display| {
        let message = format!(
            "cannot publish {}: {cause}; correct the plugin",
            args.plugin
        );
        Error::new(Kind::Plugin, message)
    };
    let manifest = Manifest::of(&code).map_err(|error| unfit(&error))?;
    let name = args.name.clone().map_or_else(|| manifest.name.parse(), Ok);
    let name: Name = name.map_err(|error| unfit(&error))?;
    if ebbtide_plugin::shipped::get(name.as_str()).is_some() {
        return Err(Error::usage(format!(
            "{name} is a shipped plugin's name; pick one with --name"
        )));
    }
    let source = args.source.as_deref().map(Source::pack).transpose()?;

    let last = repository
        .find::<Signed<Release>>(format!("releases/{name}"))
        .await?;
    let mut release = Release {
        binding: Binding::new(name.clone(), &code),
        serial: last.as_ref().map_or(1, |last| last.serial),
        source: source.as_deref().map(Digest::of),
    };
    // Publishing the same again changes nothing.
    if last.is_some_and(|last| *last != release) {
        release.serial = release.serial.saturating_add(1);
    }
    let submission = Submission {
        release: key.sign(release.clone()),
        code: Blob(code),
        source: source.map(Blob),
    };
    let record: Record = repository.post("releases", &submission).await?;
    let entry = Entry::Release(submission.release);
    if record.link.signer() != repository.key || record.link.entry != entry.digest() {
        return Err(repository.fault("has logged something else"));
    }
    // The receipt, by which an audit sees whether the release stays in the log.
    if let Some(fork) = verifier.cache().observe_link(&record.link)? {
        return Err(repository.fault(format_args!("has broken its log: {fork}")));
    }

    let (hash, serial) = (release.binding.code, release.serial);
    let mut text = format!("published {name}, release {serial}, sha256:{hash}");
    let verdicts = match args.wait {
        Some(patience) => await_validators(verifier.policy(), &release, patience).await?,
        None => BTreeMap::new(),
    };
    for (validator, outcome) in &verdicts {
        text += &format!(
            "\nvalidator {validator}: {}",
            console::escape(&describe(outcome))
        );
    }
    let object = json!({
        "ok": true,
        "name": name,
        "serial": serial,
        "sha256": hash,
        "record": record.link.index,
        "verdicts": verdicts,
    });
    console::result(&text, &object)
}

async fn await_validators(
    policy: &TrustPolicy,
    release: &Release,
    patience: Duration,
) -> Result<BTreeMap<Name, Outcome>> {
    let (validators, name) = (Remote::validators(policy), &release.binding.name);
    let pause = (policy.epoch() / 4).min(super::POLL_INTERVAL);
    let verdicts = validators.iter().map(async |validator| {
        let mut trouble = String::new();
        let polling = async {
            loop {
                match outcome_at(validator, release).await {
                    Ok(Some(outcome)) => return outcome,
                    Ok(None) => trouble.clear(),
                    Err(error) => trouble = format!(" ({error})"),
                }
                sleep(pause).await;
            }
        };
        let (kind, message) = match timeout(patience, polling).await {
            Ok(Outcome::Failed(reason)) => (
                Kind::Trust,
                format!("{validator} failed {name}: {reason}; correct that and publish it again"),
            ),
            Ok(passed) => return Ok(policy.name_of(validator.key).map(|n| (n.clone(), passed))),
            Err(_) => (
                Kind::Timeout,
                format!("{name} is published, but not yet in the tree of {validator}{trouble}; wait for its next epoch"),
            ),
        };
        Err(Error::new(kind, message))
    });
    Ok(try_join_all(verdicts)
        .await?
        .into_iter()
        .flatten()
        .collect())
}

/// `None` until the release has failed, or is in the tree.
async fn outcome_at(validator: &Remote, release: &Release) -> Result<Option<Outcome>> {
    let Binding { name, code } = &release.binding;
    let status: Status = validator.get(format!("verdicts/{name}")).await?;
    let is_in_tree = validator.check(&status.attestation, name)? == Some(*code);
    let verdict = status
        .verdict
        .filter(|verdict| verdict.serial == release.serial);
    let outcome = verdict.map(|verdict| verdict.outcome.clone());
    Ok(outcome.filter(|outcome| is_in_tree || matches!(outcome, Outcome::Failed(_))))
}

pub(super) fn describe(outcome: &Outcome) -> String {
    match outcome {
        Outcome::Failed(reason) => format!("failed: {reason}"),
        Outcome::Passed {
            entry_points,
            fuel,
            rebuilt,
            ..
        } => {
            let proved = entry_points.values().filter(|t| **t == Termination::Proved);
            format!(
                "passed, {} of {} entry points proved to terminate, at most {fuel} fuel a call, {}",
                proved.count(),
                entry_points.len(),
                if *rebuilt {
                    "rebuilt from source"
                } else {
                    "not rebuilt"
                },
            )
        }
        other => format!("{other:?}"),
    }
}
