//! The policy file: whom a peer trusts, and for what.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::encoding::VERSION;
use super::limits::VALIDATORS;
use super::{Formula, Name, PublicKey};
use crate::{MAX_PLUGIN_BYTES, Permission};

const DEFAULT_EPOCH_SECONDS: u32 = 3600;
/// A validator can then be down for a day before its proofs lapse.
const DEFAULT_EPOCHS_OF_AGE: u32 = 24;

/// Which validators must vouch for a plugin, and what such a plugin may do. It is parsed from TOML:
///
/// ```
/// # use ebbtide_plugin::trust::TrustPolicy;
/// # let [a, b] = ["a", "b"].map(|digit| format!("ed25519:{}", digit.repeat(64)));
/// let policy: TrustPolicy = format!(
///     "require = 'a | b'
///      validators.a = {{ key = '{a}', url = 'https://a.example:4433' }}
///      validators.b = {{ key = '{b}' }}"
/// )
/// .parse()?;
/// # Ok::<(), ebbtide_plugin::trust::TrustPolicyError>(())
/// ```
#[derive(Clone, Debug)]
pub struct TrustPolicy(File);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<u32>,
    #[serde(default, deserialize_with = "some_parsed")]
    require: Option<Formula>,
    accept: Option<BTreeSet<Name>>,
    #[serde(default)]
    grant: Vec<Permission>,
    epoch_seconds: Option<u32>,
    max_root_age_seconds: Option<u32>,
    max_plugin_bytes: Option<usize>,
    cache: Option<PathBuf>,
    repository: Option<Service>,
    #[serde(default)]
    validators: BTreeMap<Name, Service>,
}

/// A validator or a repository.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Service {
    /// What it signs with, in TLS as well.
    #[serde(deserialize_with = "parsed")]
    pub key: PublicKey,
    /// Where it is. Without one, only proofs that peers bring speak for it.
    pub url: Option<String>,
    /// Holds the token that it asks for, if it asks for one.
    pub token_file: Option<PathBuf>,
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    String::deserialize(from)?.parse().map_err(D::Error::custom)
}

fn some_parsed<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Formula>, D::Error> {
    parsed(from).map(Some)
}

/// Why text is not a [`TrustPolicy`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TrustPolicyError {
    /// The TOML, or a value in it, is wrong.
    #[error("line {line}: {message}")]
    Syntax {
        /// From 1.
        line: usize,
        /// What is wrong there.
        message: String,
    },
    /// It has a version that this build does not know.
    #[error("it has version {0}, and this build reads version {VERSION}")]
    Version(u32),
    /// The formula names a validator that has no key.
    #[error("`require` names {0}, but there is no [validators.{0}]")]
    Undefined(Name),
    /// One validator would count as two.
    #[error("validators {0} and {1} have the same key")]
    SameKey(Name, Name),
    /// A number is out of its range.
    #[error("{0} must be from {1} to {2}")]
    Range(&'static str, u64, u64),
}

impl FromStr for TrustPolicy {
    type Err = TrustPolicyError;

    fn from_str(text: &str) -> Result<Self, TrustPolicyError> {
        #[derive(Deserialize)]
        struct Head {
            version: Option<u32>,
        }
        let syntax = |error: toml::de::Error| {
            let start = error.span().map_or(0, |span| span.start);
            TrustPolicyError::Syntax {
                line: text.bytes().take(start).filter(|b| *b == b'\n').count() + 1,
                message: error.message().to_owned(),
            }
        };
        // A later version's settings would otherwise be reported as mistakes.
        let head: Head = toml::from_str(text).map_err(syntax)?;
        if let Some(version) = head.version.filter(|version| *version != VERSION) {
            return Err(TrustPolicyError::Version(version));
        }
        let policy = Self(toml::from_str(text).map_err(syntax)?);
        policy.check().map(|()| policy)
    }
}

impl TrustPolicy {
    fn check(&self) -> Result<(), TrustPolicyError> {
        let validators = self.validators();
        let mut required = self.formula().into_iter().flat_map(Formula::names);
        if let Some(name) = required.find(|name| !validators.contains_key(*name)) {
            return Err(TrustPolicyError::Undefined(name.clone()));
        }
        let mut names = BTreeMap::new();
        for (name, validator) in validators {
            if let Some(first) = names.insert(validator.key, name) {
                return Err(TrustPolicyError::SameKey(first.clone(), name.clone()));
            }
        }
        let within = |what, value, least, most| match (least..=most).contains(&value) {
            true => Ok(()),
            false => Err(TrustPolicyError::Range(what, least, most)),
        };
        let (count, size) = (validators.len() as u64, self.max_plugin_bytes() as u64);
        let (epoch, age) = (self.epoch().as_secs(), self.max_root_age().as_secs());
        within("the number of validators", count, 0, VALIDATORS as u64)?;
        within("max_plugin_bytes", size, 1, MAX_PLUGIN_BYTES as u64)?;
        within("epoch_seconds", epoch, 1, u32::MAX.into())?;
        within("max_root_age_seconds", age, epoch, u32::MAX.into())
    }

    /// `require`. Without it, no plugin is accepted.
    pub fn formula(&self) -> Option<&Formula> {
        self.0.require.as_ref()
    }

    /// The validators, by the names that this policy gives them.
    pub fn validators(&self) -> &BTreeMap<Name, Service> {
        &self.0.validators
    }

    /// What this policy calls the validator with `key`.
    pub fn name_of(&self, key: PublicKey) -> Option<&Name> {
        let mut validators = self.validators().iter();
        validators.find_map(|(name, validator)| (validator.key == key).then_some(name))
    }

    /// The repository, whose word settles who owns a name.
    pub fn repository(&self) -> Option<&Service> {
        self.0.repository.as_ref()
    }

    /// Whether a peer may have this end use the plugin called `name`.
    pub fn accepts(&self, name: &Name) -> bool {
        let accepted = self.0.accept.as_ref();
        self.formula().is_some() && accepted.is_none_or(|names| names.contains(name))
    }

    /// The permissions that a plugin may ask for.
    pub fn grants(&self) -> &[Permission] {
        &self.0.grant
    }

    /// How long an epoch lasts: an hour unless set.
    pub fn epoch(&self) -> Duration {
        Duration::from_secs(self.epoch_seconds().into())
    }

    /// The age beyond which a root proves nothing: 24 epochs unless set.
    pub fn max_root_age(&self) -> Duration {
        let default = self.epoch_seconds().saturating_mul(DEFAULT_EPOCHS_OF_AGE);
        Duration::from_secs(self.0.max_root_age_seconds.unwrap_or(default).into())
    }

    /// The largest plugin that is accepted, once decompressed.
    pub fn max_plugin_bytes(&self) -> usize {
        self.0.max_plugin_bytes.unwrap_or(MAX_PLUGIN_BYTES)
    }

    /// Takes the policy's relative paths to start from `folder`, which is that of its file.
    pub fn resolve_paths(&mut self, folder: &Path) {
        let services = self.0.validators.values_mut().chain(&mut self.0.repository);
        let token_files = services.filter_map(|service| service.token_file.as_mut());
        for path in token_files.chain(&mut self.0.cache) {
            *path = folder.join(&*path);
        }
    }

    /// The folder for [`Verifier::open`](super::Verifier::open).
    pub fn cache(&self) -> Option<&Path> {
        self.0.cache.as_deref()
    }

    fn epoch_seconds(&self) -> u32 {
        self.0.epoch_seconds.unwrap_or(DEFAULT_EPOCH_SECONDS)
    }
}
