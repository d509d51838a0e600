//! Why a plugin is not used, and whose fault that is.

use std::fmt::{self, Display};

use super::{CacheError, Digest, Formula, Name, NameError, PublicKey};

/// A plugin that this end will not use. The connection goes on without it.
#[derive(Debug, Clone, thiserror::Error)]
#[error("refused plugin {plugin:.80}: {cause}; at fault: {culprit}")]
#[non_exhaustive]
pub struct Refusal {
    /// The name that it came under, which may be any text: escape it before showing it.
    pub plugin: String,
    /// What is wrong.
    pub cause: Box<Cause>,
    /// Who is to blame.
    pub culprit: Party,
}

impl Refusal {
    /// Blames `source`, which supplied the plugin, unless `cause` points to another party.
    pub(crate) fn new(plugin: impl Display, cause: Cause, source: &Party) -> Self {
        let culprit = match &cause {
            Cause::Misbehaved(validator, _) | Cause::FromTheFuture { validator, .. } => {
                Party::Validator(validator.clone())
            }
            Cause::Cache(_) => Party::Cache,
            Cause::Unusable(_) => Party::Developer,
            _ => source.clone(),
        };
        Self {
            plugin: plugin.to_string(),
            cause: Box::new(cause),
            culprit,
        }
    }
}

/// Someone who can be at fault.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Party {
    /// The other end of a connection, as in `the server`.
    Peer(String),
    /// A validator, by its name in the policy.
    Validator(Name),
    /// The validators that were asked for the plugin.
    Validators,
    /// The plugin's developer.
    Developer,
    /// This end's cache.
    Cache,
}

impl Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Peer(peer) => write!(f, "{peer}, which offered it"),
            Self::Validator(name) => write!(f, "validator {name}"),
            Self::Validators => f.write_str("the validators, which do not vouch for it"),
            Self::Developer => f.write_str("its developer, or this end's policy"),
            Self::Cache => f.write_str("this end's cache"),
        }
    }
}

/// What is wrong with a plugin or its proofs. Validators go by their names in the policy.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// Its name is not a [`Name`].
    #[error("its name is unsafe: {0}")]
    Name(NameError),
    /// The policy does not take a plugin of this name.
    #[error("the policy's `accept` does not list it")]
    NotAccepted,
    /// This end offers other code under the same name.
    #[error("this end offers another version of it")]
    OfferedHere,
    /// It is larger than the policy allows.
    #[error("it is oversized: {size} bytes, where the policy allows {limit}")]
    Oversized {
        /// Its size in bytes.
        size: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// It expands beyond the number of bytes that was announced.
    #[error("it is a decompression bomb: it expands beyond the {0} bytes that were announced")]
    Bomb(usize),
    /// This part of what was sent cannot be read.
    #[error("its {0} is malformed")]
    Malformed(&'static str),
    /// It did not arrive in full.
    #[error("it did not arrive in full")]
    Incomplete,
    /// The code is not what the proof is for.
    #[error("its code was altered: it hashes to {found:.16}, but the proof is for {proved:.16}")]
    AlteredCode {
        /// The hash of the code.
        found: Digest,
        /// The hash in the proof.
        proved: Digest,
    },
    /// A proof is another plugin's.
    #[error("validator {validator}'s proof is for another name, {name}")]
    OtherName {
        /// The validator.
        validator: Name,
        /// The name in the proof.
        name: Name,
    },
    /// A proof does not lead to this validator's root.
    #[error("the proof does not lead from this name to validator {0}'s root")]
    WrongPath(Name),
    /// This validator does not vouch for it.
    #[error("validator {0}'s tree does not hold it")]
    Absent(Name),
    /// A proof is too old.
    #[error(
        "validator {validator}'s epoch {epoch} is stale: it began {age} s ago, and the policy \
         allows {limit} s"
    )]
    Stale {
        /// The validator.
        validator: Name,
        /// The epoch of its proof.
        epoch: u64,
        /// How many seconds ago that began.
        age: u64,
        /// How many the policy allows.
        limit: u64,
    },
    /// A proof is dated later than this end's clock.
    #[error("validator {validator}'s epoch {epoch} begins in the future, by this end's clock")]
    FromTheFuture {
        /// The validator.
        validator: Name,
        /// The epoch of its proof.
        epoch: u64,
    },
    /// A proof is from a tree that this end knows to have been replaced.
    #[error(
        "the proof is rolled back to validator {validator}'s epoch {epoch}, whose tree epoch \
         {latest} has replaced"
    )]
    RolledBack {
        /// The validator.
        validator: Name,
        /// The epoch of its proof.
        epoch: u64,
        /// The epoch that replaced it.
        latest: u64,
    },
    /// Its proof is signed by this key, which the policy does not list.
    #[error("its proof is from an unknown validator, {0}")]
    UnknownValidator(PublicKey),
    /// Too few of the required validators vouch for it.
    #[error("the formula {formula} is unmet: it has proofs from {}", list(proved))]
    Unmet {
        /// What the policy requires.
        formula: Formula,
        /// The validators whose proofs hold.
        proved: Vec<Name>,
    },
    /// This validator has been caught misbehaving, as the text says. The cache keeps the evidence.
    #[error("{1}")]
    Misbehaved(Name, String),
    /// The cache cannot be used.
    #[error(transparent)]
    Cache(CacheError),
    /// It cannot be loaded or attached here, for this reason.
    #[error("it cannot run here: {0}")]
    Unusable(String),
}

fn list(names: &[Name]) -> String {
    match names {
        [] => "no validator".into(),
        _ => Vec::from_iter(names.iter().map(Name::as_str)).join(" and ") + " only",
    }
}
