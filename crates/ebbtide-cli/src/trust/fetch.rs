//! The `plugin fetch` command, and how a peer keeps its cache up to date.

use std::time::SystemTime;

use ebbtide_plugin::internal::{Attestation, Blob, Package, VerifierExt, refuse};
use ebbtide_plugin::trust::{Binding, Cause, Name, Party, Refusal, Verifier};
use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::api::News;
use super::args::FetchArgs;
use super::remote::Remote;
use super::{limits, policy};
use crate::console;
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace, blocking};

pub(super) async fn run(args: FetchArgs) -> Result<()> {
    let verifier = policy::strict_verifier(&args.plugin_policy)?;
    let replace = Replace::if_forced(args.force);
    if let Some(path) = &args.output {
        files::check_vacant(path, replace)?;
    }
    let package = fetch(&verifier, &args.name).await?;
    if let Some(path) = &args.output {
        files::write_whole(path, &package.code.0, 0o644, replace)
            .map_err(|error| Error::file("write", path, &error))?;
    }
    let validators = package.proofs.iter().map(Attestation::validator);
    let validators = validators.filter_map(|key| verifier.policy().name_of(key));
    let validators: Vec<_> = validators.map(Name::as_str).collect();
    let Binding { name, code } = package.binding();
    let text = format!(
        "fetched {name}, sha256:{code}, vouched for by {}",
        validators.join(", ")
    );
    let object = json!({
        "ok": true,
        "name": name,
        "sha256": code,
        "bytes": package.code.0.len(),
        "validators": validators,
    });
    console::result(&text, &object)
}

/// Asks every validator for `name`, and caches the version that meets the policy.
pub(super) async fn fetch(verifier: &Verifier, name: &Name) -> Result<Package> {
    let validators = Remote::validators(verifier.policy());
    let repository = Remote::repository(verifier.policy());
    let asking: FuturesUnordered<_> = (validators.iter().chain(&repository))
        .map(|service| ask(verifier, service, name))
        .collect();
    let suffice = |proofs: Vec<_>| async move { choose(verifier, name, &proofs).await.is_ok() };
    let (proofs, trouble) = gather(asking, suffice).await;
    let (binding, proofs) = match (choose(verifier, name, &proofs).await, trouble) {
        (Ok(chosen), _) => chosen,
        (Err(refusal), Some(error)) if matches!(*refusal.cause, Cause::Unmet { .. }) => {
            let message = format!("cannot fetch {name}: {}, and {error}", refusal.cause);
            return Err(Error::new(error.kind, message));
        }
        (Err(refusal), _) => return Err(refusal.into()),
    };

    let (cache, wanted) = (verifier.cache().clone(), name.clone());
    let cached = blocking(move || cache.package(&wanted)).await;
    let cached = cached
        .inspect_err(|error| console::warn(error))
        .ok()
        .flatten();
    let cached = cached.filter(|cached| cached.binding() == binding);
    let mut code = cached.map(|cached| cached.code.0).ok_or_else(|| {
        Error::new(
            Kind::Trust,
            format!("no validator serves {name}; check the policy"),
        )
    });
    for validator in &validators {
        if code.is_err()
            && proofs
                .iter()
                .any(|proof| proof.validator() == validator.key)
        {
            code = validator.file(binding.code).await;
        }
    }
    let (code, limit) = (code?, verifier.policy().max_plugin_bytes());
    if code.len() > limit {
        let cause = Cause::Oversized {
            size: code.len(),
            limit,
        };
        return Err(refuse(name, cause, &Party::Developer).into());
    }
    let (cache, name, code) = (verifier.cache().clone(), name.clone(), Blob(code));
    let package = Package { name, proofs, code };
    blocking(move || Ok(cache.store(&package).map(|()| package)?)).await
}

/// The proofs that come until those at hand `suffice` and shortly after, and the last failure.
async fn gather<T: Clone, F: Future<Output = bool>>(
    mut asking: impl Stream<Item = Result<Option<T>>> + Unpin,
    suffice: impl Fn(Vec<T>) -> F,
) -> (Vec<T>, Option<Error>) {
    let (mut proofs, mut trouble, mut deadline) = (Vec::new(), None, None);
    loop {
        let answer = match deadline {
            Some(deadline) => timeout_at(deadline, asking.next()).await.ok().flatten(),
            None => asking.next().await,
        };
        match answer {
            Some(Ok(proof)) => proofs.extend(proof),
            Some(Err(error)) => trouble = Some(error),
            None => break,
        }
        if deadline.is_none() && suffice(proofs.clone()).await {
            deadline = Some(Instant::now() + limits::STRAGGLER_TIMEOUT);
        }
    }
    (proofs, trouble)
}

/// A validator's proof; from the repository, only its news.
async fn ask(verifier: &Verifier, service: &Remote, name: &Name) -> Result<Option<Attestation>> {
    hear_news(verifier, service, "news").await?;
    if verifier.policy().name_of(service.key).is_none() {
        hear_news(verifier, service, &format!("news/{name}")).await?;
        return Ok(None);
    }
    let proof = service.get(format!("proofs/{name}")).await?;
    service.check(&proof, name).map(|_| Some(proof))
}

/// Validators may be at different releases, so each one that is proved gets its chance.
async fn choose(
    verifier: &Verifier,
    name: &Name,
    proofs: &[Attestation],
) -> Result<(Binding, Vec<Attestation>), Refusal> {
    let (verifier, name, proofs) = (verifier.clone(), name.clone(), proofs.to_vec());
    blocking(move || {
        let verify = |code| {
            let binding = Binding {
                name: name.clone(),
                code,
            };
            let held = verifier.verify(&binding, &proofs, &Party::Validators, SystemTime::now())?;
            Ok((binding, held))
        };
        let codes = proofs.iter().filter_map(|proof| proof.check().ok()?);
        // With none, any hash gets the reason.
        codes
            .map(verify)
            .reduce(Result::or)
            .unwrap_or_else(|| verify(Default::default()))
    })
    .await
}

/// Caches the roots and reports that `service` has of the policy's parties.
pub(super) async fn hear_news(verifier: &Verifier, service: &Remote, path: &str) -> Result<()> {
    let (news, verifier): (News, _) = (service.get(path).await?, verifier.clone());
    blocking(move || {
        let (policy, cache) = (verifier.policy(), verifier.cache());
        let mut found = Vec::new();
        for report in &news.reports {
            if policy::concerns(policy, report) && report.check().is_ok() {
                cache.keep(report)?;
            }
        }
        for root in news.roots.iter().take(limits::VALIDATORS) {
            if policy.name_of(root.signer()).is_some() {
                found.extend(cache.observe_root(root)?);
            }
        }
        if let Some((link, repository)) = news.link.zip(policy.repository())
            && link.signer() == repository.key
        {
            found.extend(cache.observe_link(&link)?);
        }
        for evidence in found {
            console::warn(format_args!(
                "{evidence}; `ebbtide plugin audit` reports it"
            ));
        }
        Ok(())
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stragglers_get_a_second_once_the_formula_is_met() {
        let answers = [5000, 5900, 6100].map(|millis| async move {
            tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
            Ok(Some(millis))
        });
        let gathered = gather(FuturesUnordered::from_iter(answers), |_| async { true }).await;
        assert_eq!(gathered.0, [5000, 5900]);
    }
}
