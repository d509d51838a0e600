//! What the services and their clients say to each other. `docs/plugin-formats.md` has the paths.

use ebbtide_plugin::internal::take_turns;
use ebbtide_plugin::internal::{
    Attestation, Blob, Document, Entry, Evidence, Link, Record, Release, Root, Signed, Verdict,
};
use ebbtide_plugin::trust::Digest;
use serde::{Deserialize, Serialize};

use super::limits;

/// A release, with the files that it names.
#[derive(Serialize, Deserialize)]
pub(super) struct Submission {
    pub(super) release: Signed<Release>,
    pub(super) code: Blob,
    pub(super) source: Option<Blob>,
}

/// A plugin's code or its source, which is asked for by its hash.
#[derive(Serialize, Deserialize)]
pub(super) struct File(pub(super) Blob);

/// Consecutive records of a log; none at its end.
#[derive(Serialize, Deserialize)]
pub(super) struct Page(pub(super) Vec<Record>);

/// The latest that a service knows of all parties.
#[derive(Serialize, Deserialize)]
pub(super) struct News {
    pub(super) roots: Vec<Signed<Root>>,
    pub(super) reports: Vec<Evidence>,
    /// The end of the repository's log.
    pub(super) link: Option<Signed<Link>>,
}

/// What a validator tells a developer of a name.
#[derive(Serialize, Deserialize)]
pub(super) struct Lookup {
    pub(super) attestation: Attestation,
    /// Every binding in the name's leaf, in clear.
    pub(super) leaf: Vec<Bound>,
}

/// A binding, and the release that a validator had for it.
#[derive(Serialize, Deserialize)]
pub(super) struct Bound {
    pub(super) release: Signed<Release>,
    pub(super) code: Blob,
}

/// A validator's latest verdict on a name, and what its tree holds so far.
#[derive(Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) verdict: Option<Signed<Verdict>>,
    pub(super) attestation: Attestation,
}

macro_rules! documents {
    ($($document:ident $format:literal),*) => {
        $(impl Document for $document {
            const FORMAT: &'static str = $format;
        })*
    };
}
documents!(
    Submission "submission", File "file", Page "page", News "news", Lookup "lookup", Status "status"
);

/// The same for two entries of which a log needs only one.
pub(super) fn identity(entry: &Entry) -> Digest {
    match entry {
        Entry::Release(release) => release.digest(),
        Entry::Root(root) => root.digest(),
        Entry::Verdict(verdict) => verdict.digest(),
        Entry::Report(evidence) => evidence.offence(),
        other => other.digest(),
    }
}

/// Of `reports`, which are oldest first, those that make the news.
pub(super) fn newsworthy<'a>(reports: impl Iterator<Item = &'a Evidence>) -> Vec<Evidence> {
    let (mut denials, others): (Vec<_>, Vec<_>) =
        reports.partition(|report| matches!(report, Evidence::Spurious(_)));
    denials.reverse();
    take_turns(&mut denials, |report| match report {
        Evidence::Spurious(case) => Some(case.denial.signer()),
        _ => None,
    });
    let denials = denials.into_iter().take(limits::NEWS_DENIALS);
    others.into_iter().chain(denials).cloned().collect()
}
