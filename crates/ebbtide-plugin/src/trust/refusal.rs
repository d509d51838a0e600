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
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum Cause {
    #[error("its name is unsafe: {0}")]
    Name(NameError),
    #[error("the policy's `accept` does not list it")]
    NotAccepted,
    #[error("this end offers another version of it")]
    OfferedHere,
    #[error("it is oversized: {size} bytes, where the policy allows {limit}")]
    Oversized { size: usize, limit: usize },
    #[error("it is a decompression bomb: it expands beyond the {0} bytes that were announced")]
    Bomb(usize),
    #[error("its {0} is malformed")]
    Malformed(&'static str),
    #[error("it did not arrive in full")]
    Incomplete,
    #[error("its code was altered: it hashes to {found:.16}, but the proof is for {proved:.16}")]
    AlteredCode { found: Digest, proved: Digest },
    #[error("validator {validator}'s proof is for another name, {name}")]
    OtherName { validator: Name, name: Name },
    #[error("the proof does not lead from this name to validator {0}'s root")]
    WrongPath(Name),
    #[error("validator {0}'s tree does not hold it")]
    Absent(Name),
    #[error(
        "validator {validator}'s epoch {epoch} is stale: it began {age} s ago, and the policy \
         allows {limit} s"
    )]
    Stale {
        validator: Name,
        epoch: u64,
        age: u64,
        limit: u64,
    },
    #[error("validator {validator}'s epoch {epoch} begins in the future, by this end's clock")]
    FromTheFuture { validator: Name, epoch: u64 },
    #[error(
        "the proof is rolled back to validator {validator}'s epoch {epoch}, whose tree epoch \
         {latest} has replaced"
    )]
    RolledBack {
        validator: Name,
        epoch: u64,
        latest: u64,
    },
    #[error("its proof is from an unknown validator, {0}")]
    UnknownValidator(PublicKey),
    #[error("the formula {formula} is unmet: it has proofs from {}", list(proved))]
    Unmet { formula: Formula, proved: Vec<Name> },
    #[error("{1}")]
    Misbehaved(Name, String),
    #[error(transparent)]
    Cache(CacheError),
    #[error("it cannot run here: {0}")]
    Unusable(String),
}

fn list(names: &[Name]) -> String {
    match names {
        [] => "no validator".into(),
        _ => Vec::from_iter(names.iter().map(Name::as_str)).join(" and ") + " only",
    }
}
