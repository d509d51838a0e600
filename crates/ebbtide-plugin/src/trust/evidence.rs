//! Misbehaviour, shown by the culprit's own signatures.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{Binding, Digest, PublicKey};
use crate::internal::{Attestation, Denial, Document, Entry, Link, Release, Root, Signed};

/// Anyone can [`check`](Self::check) it, with no network and no trust in whoever found it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Evidence {
    /// A validator signed two roots for one epoch.
    Equivocation(Signed<Root>, Signed<Root>),
    /// A repository signed links of two different logs.
    Fork(Signed<Link>, Signed<Link>),
    /// A validator bound a name to code that the name's owner disowns. This rests on the owner's
    /// word, which the validator can refute by showing the owner's release.
    Spurious(Box<Spurious>),
}

/// The parts of [`Evidence::Spurious`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spurious {
    /// The binding in the validator's tree.
    pub attestation: Attestation,
    /// The owner's denial of it.
    pub denial: Signed<Denial>,
    /// Any release of that name by the owner.
    pub release: Signed<Release>,
    /// The link with which a repository accepted that release, and so its owner.
    pub link: Signed<Link>,
}

/// What a piece of evidence shows, by which a cache looks it up.
#[derive(Serialize)]
pub(super) enum Offence<'a> {
    Equivocation(PublicKey),
    Fork(PublicKey),
    Spurious {
        validator: PublicKey,
        binding: &'a Binding,
        repository: PublicKey,
    },
}

impl Offence<'_> {
    pub(super) fn digest(&self) -> Digest {
        Digest::of_value("offence", self)
    }
}

/// The statements do not show what they are said to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the statements in it do not show any misbehaviour")]
#[non_exhaustive]
pub struct EvidenceError;

impl Evidence {
    /// Evidence, if no honest validator would have signed both.
    pub fn of_roots(a: &Signed<Root>, b: &Signed<Root>) -> Option<Self> {
        let conflict = a.signer() == b.signer() && a.epoch == b.epoch && **a != **b;
        conflict.then(|| Self::Equivocation(a.clone(), b.clone()))
    }

    /// Evidence, if no one log can hold both.
    pub fn of_links(a: &Signed<Link>, b: &Signed<Link>) -> Option<Self> {
        let (a, b) = if a.index <= b.index { (a, b) } else { (b, a) };
        let conflict = match b.index - a.index {
            0 => **a != **b,
            1 => b.previous != a.digest(),
            _ => false,
        };
        (conflict && a.signer() == b.signer()).then(|| Self::Fork(a.clone(), b.clone()))
    }

    /// Checks that the statements contradict each other.
    pub fn check(&self) -> Result<(), EvidenceError> {
        let holds = match self {
            Self::Equivocation(a, b) => Self::of_roots(a, b).is_some(),
            Self::Fork(a, b) => Self::of_links(a, b).is_some(),
            Self::Spurious(case) => {
                let Binding { name, code } = &case.denial.0;
                case.attestation.name == *name
                    && case.attestation.check() == Ok(Some(*code))
                    && case.release.binding.name == *name
                    && case.release.binding.code != *code
                    && case.release.signer() == case.denial.signer()
                    && case.link.entry == Entry::Release(case.release.clone()).digest()
            }
        };
        holds.then_some(()).ok_or(EvidenceError)
    }

    /// The party at fault.
    pub fn accused(&self) -> PublicKey {
        match self {
            Self::Equivocation(root, _) => root.signer(),
            Self::Fork(link, _) => link.signer(),
            Self::Spurious(case) => case.attestation.validator(),
        }
    }

    /// The same for all evidence of one offence, of which one piece is enough to keep.
    pub fn offence(&self) -> Digest {
        match self {
            Self::Equivocation(root, _) => Offence::Equivocation(root.signer()),
            Self::Fork(link, _) => Offence::Fork(link.signer()),
            Self::Spurious(case) => Offence::Spurious {
                validator: case.attestation.validator(),
                binding: &case.denial.0,
                repository: case.link.signer(),
            },
        }
        .digest()
    }

    /// `equivocation`, `fork` or `spurious`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Equivocation(..) => "equivocation",
            Self::Fork(..) => "fork",
            Self::Spurious(_) => "spurious",
        }
    }
}

impl Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let accused = self.accused();
        match self {
            Self::Equivocation(root, _) => write!(
                f,
                "validator {accused} signed two roots for epoch {}",
                root.epoch
            ),
            Self::Fork(link, _) => write!(
                f,
                "repository {accused} signed two logs that differ at or before record {}",
                link.index
            ),
            Self::Spurious(case) => write!(
                f,
                "validator {accused} bound {} to code {:.16} in epoch {}, which its owner disowns",
                case.denial.0.name, case.denial.0.code, case.attestation.root.epoch
            ),
        }
    }
}

impl Document for Evidence {
    const FORMAT: &'static str = "evidence";
}

/// Orders `denials` so that each owner's first comes before any owner's second, and so on.
pub fn take_turns<T, K: Ord>(denials: &mut Vec<T>, owner: impl Fn(&T) -> K) {
    let mut counts = BTreeMap::<K, usize>::new();
    let mut ranked = Vec::from_iter(denials.drain(..).map(|denial| {
        let count = counts.entry(owner(&denial)).or_default();
        *count += 1;
        (*count, denial)
    }));
    ranked.sort_by_key(|(turn, _)| *turn);
    denials.extend(ranked.into_iter().map(|(_, denial)| denial));
}
