//! Reads `--plugin-policy`, and opens the cache that goes with it.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use ebbtide_plugin::internal::Evidence;
use ebbtide_plugin::trust::{CacheError, Refusal, Service, TrustPolicy, Verifier};

use crate::client::Url;
use crate::error::{Error, Kind, Result};
use crate::files::text;
use crate::tls::Identity;

pub(super) fn load(path: &Path) -> Result<TrustPolicy> {
    let policy = text::decode(&text::read(path)?).parse::<TrustPolicy>();
    let mut policy = policy.map_err(|error| mistake(path, error))?;
    policy.resolve_paths(&path.with_file_name(""));
    for url in services(&policy).filter_map(|service| service.url.as_deref()) {
        let parsed = url.parse::<Url>();
        parsed.map_err(|cause| mistake(path, format_args!("url {url}: {cause}")))?;
    }
    Ok(policy)
}

pub(super) fn services(policy: &TrustPolicy) -> impl Iterator<Item = &Service> {
    policy.validators().values().chain(policy.repository())
}

pub(super) fn verifier(path: &Path) -> Result<Verifier> {
    let policy = load(path)?;
    let folder = match policy.cache() {
        Some(folder) => folder.to_owned(),
        None => default_cache()
            .ok_or_else(|| mistake(path, "this user has no home folder, so it must set `cache`"))?,
    };
    Ok(Verifier::open(policy, folder)?)
}

/// The same, for a command that accepts plugins.
pub(super) fn strict_verifier(path: &Path) -> Result<Verifier> {
    let verifier = verifier(path)?;
    match verifier.policy().formula() {
        Some(_) => Ok(verifier),
        None => Err(mistake(
            path,
            "it has no `require`, such as \"a & (b | c)\"",
        )),
    }
}

/// With the user's data, since losing it means forgetting which roots have been seen.
fn default_cache() -> Option<PathBuf> {
    Some(Identity::stored_path()?.with_file_name("plugin-cache"))
}

/// Whether `evidence` is about a party of the policy, and rests on no other repository's word.
pub(super) fn concerns(policy: &TrustPolicy, evidence: &Evidence) -> bool {
    let is_repository = |key| policy.repository().is_some_and(|known| known.key == key);
    let is_validator = policy.name_of(evidence.accused()).is_some();
    match evidence {
        Evidence::Fork(..) => is_repository(evidence.accused()),
        Evidence::Spurious(case) => is_validator && is_repository(case.link.signer()),
        _ => is_validator,
    }
}

pub(super) fn mistake(path: &Path, cause: impl Display) -> Error {
    let message = format!(
        "cannot use the policy {}: {cause}; correct the file",
        path.display()
    );
    Error::new(Kind::Credentials, message)
}

impl From<CacheError> for Error {
    fn from(error: CacheError) -> Self {
        let remedy = match &error {
            CacheError::Io(path, error) => return Self::file("use", path, error),
            CacheError::Damaged(..) => "run this again",
            _ => "upgrade ebbtide, or set another `cache` in the policy",
        };
        Self::new(Kind::Io, format!("{error}; {remedy}"))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let message = format!("{refusal}; check the policy, or ask `ebbtide plugin audit` why");
        Self::new(Kind::Trust, message)
    }
}
