//! What developers and validators sign, and what validators answer.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::encoding::to_binary;
use super::{Binding, Digest, Name, PublicKey};
use crate::internal::{
    Blob, Document, Proof, ProofError, Signed, Statement, Termination, Tree, TreeHead,
};

/// A developer's word that some code is theirs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    /// The name and the code.
    pub binding: Binding,
    /// Rises with each release of a name, so that nobody can publish an old one again.
    pub serial: u64,
    /// The hash of the source, if that is published too.
    pub source: Option<Digest>,
}

impl Statement for Release {
    const LABEL: &'static str = "release";
}

/// A developer's word that they never released some code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial(pub Binding);

impl Statement for Denial {
    const LABEL: &'static str = "denial";
}

/// A validator's tree for one epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Root {
    /// Counts the validator's trees, from 1.
    pub epoch: u64,
    /// When the epoch began, in seconds since 1970.
    pub issued: u64,
    /// The tree.
    pub tree: TreeHead,
}

impl Root {
    /// The root of an epoch that begins at `now`.
    pub fn new(epoch: u64, now: SystemTime, tree: &Tree) -> Self {
        Self {
            epoch,
            issued: since_1970(now).as_secs(),
            tree: tree.head(),
        }
    }

    /// How long ago the epoch began, or as an error how far in the future that is.
    pub fn age(&self, now: SystemTime) -> Result<Duration, Duration> {
        let (now, issued) = (since_1970(now), Duration::from_secs(self.issued));
        now.checked_sub(issued).ok_or_else(|| issued - now)
    }
}

fn since_1970(time: SystemTime) -> Duration {
    let elapsed = time.duration_since(SystemTime::UNIX_EPOCH);
    elapsed.unwrap_or_default()
}

impl Statement for Root {
    const LABEL: &'static str = "root";
}

/// What a validator made of a release.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// The name and the code.
    pub binding: Binding,
    /// The release's serial number.
    pub serial: u64,
    /// Whether it enters the tree.
    pub outcome: Outcome,
}

impl Statement for Verdict {
    const LABEL: &'static str = "verdict";
}

/// The substance of a [`Verdict`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// Every check passed.
    #[non_exhaustive]
    Passed {
        /// What is known of each entry point.
        entry_points: BTreeMap<String, Termination>,
        /// The fuel at which a host stops any one call, proved or not.
        fuel: u64,
        /// Whether the validator built the same code from the source.
        rebuilt: bool,
    },
    /// Why it is left out.
    Failed(String),
}

/// What one validator's tree says of one name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attestation {
    /// The name.
    pub name: Name,
    /// The tree.
    pub root: Signed<Root>,
    /// The path between them.
    pub proof: Proof,
}

impl Attestation {
    /// Looks `name` up in the tree that `root` is of.
    pub fn new(name: &Name, root: &Signed<Root>, tree: &Tree) -> Self {
        Self {
            name: name.clone(),
            root: root.clone(),
            proof: tree.prove(name),
        }
    }

    /// Who signed the root.
    pub fn validator(&self) -> PublicKey {
        self.root.signer()
    }

    /// The hash of the code that the name is bound to, or `None` if the name is absent.
    pub fn check(&self) -> Result<Option<Digest>, ProofError> {
        (self.proof).check(self.validator(), &self.root.tree, &self.name)
    }

    /// As a PLUGIN_PROOF frame carries it.
    pub fn to_bytes(&self) -> Vec<u8> {
        to_binary(self)
    }
}

impl Document for Attestation {
    const FORMAT: &'static str = "attestation";
}

/// A plugin with its proofs: what a peer keeps, and all that it needs to pass the plugin on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    /// The name that it was published under.
    pub name: Name,
    /// At most one from each validator.
    pub proofs: Vec<Attestation>,
    /// The plugin's file.
    pub code: Blob,
}

impl Package {
    /// What the proofs must show.
    pub fn binding(&self) -> Binding {
        Binding::new(self.name.clone(), &self.code.0)
    }
}

impl Document for Package {
    const FORMAT: &'static str = "package";
}
