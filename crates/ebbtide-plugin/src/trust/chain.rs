//! A repository's log: a hash chain of everything that it has accepted, signed link by link.

use serde::{Deserialize, Serialize};

use super::{Digest, PublicKey};
use crate::internal::{Document, Evidence, Release, Root, Signed, SigningKey, Statement, Verdict};

/// One thing that a repository has accepted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Entry {
    /// The first release of a name makes its signer the name's owner.
    Release(Signed<Release>),
    /// A validator's tree.
    Root(Signed<Root>),
    /// A validator's finding.
    Verdict(Signed<Verdict>),
    /// Misbehaviour.
    Report(Box<Evidence>),
}

impl Entry {
    /// What a [`Link`] holds of it.
    pub fn digest(&self) -> Digest {
        Digest::of_value("entry", self)
    }
}

impl Document for Entry {
    const FORMAT: &'static str = "entry";
}

/// A repository's word that an entry has a place in its log, and what came before it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// The place, from 0.
    pub index: u64,
    /// The hash of the link before, or zeros.
    pub previous: Digest,
    /// The hash of the entry.
    pub entry: Digest,
}

impl Statement for Link {
    const LABEL: &'static str = "link";
}

/// An entry in its place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The place.
    pub link: Signed<Link>,
    /// The entry.
    pub entry: Entry,
}

impl Document for Record {
    const FORMAT: &'static str = "record";
}

/// The end of a log, as far as it has been read or written.
#[derive(Clone, Debug)]
pub struct Chain {
    repository: PublicKey,
    last: Option<Signed<Link>>,
}

/// Why a record does not continue a [`Chain`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ChainError {
    /// Another key signed it.
    #[error("record {0} is signed by another key than the repository's")]
    Signer(u64),
    /// It is not the next one, or not the entry that its link names.
    #[error("record {0} is missing or altered")]
    Broken(u64),
    /// It continues another history.
    #[error("{0}")]
    Fork(Box<Evidence>),
}

impl Chain {
    /// An empty log.
    pub fn new(repository: PublicKey) -> Self {
        Self {
            repository,
            last: None,
        }
    }

    /// The latest link, which commits the repository to all before it.
    pub fn last(&self) -> Option<&Signed<Link>> {
        self.last.as_ref()
    }

    /// The index of the next record.
    pub fn next_index(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.index + 1)
    }

    /// The record that would put `entry` next.
    pub fn seal(&self, key: &SigningKey, entry: Entry) -> Record {
        let link = key.sign(Link {
            index: self.next_index(),
            previous: self.last.as_ref().map(Signed::digest).unwrap_or_default(),
            entry: entry.digest(),
        });
        Record { link, entry }
    }

    /// Moves on to `record`, if it is the next.
    pub fn follow(&mut self, record: &Record) -> Result<(), ChainError> {
        let (link, index) = (&record.link, self.next_index());
        if link.signer() != self.repository {
            return Err(ChainError::Signer(index));
        }
        if link.index != index || link.entry != record.entry.digest() {
            return Err(ChainError::Broken(index));
        }
        if let Some(fork) = self.last().and_then(|last| Evidence::of_links(last, link)) {
            return Err(ChainError::Fork(Box::new(fork)));
        }
        self.last = Some(link.clone());
        Ok(())
    }
}
