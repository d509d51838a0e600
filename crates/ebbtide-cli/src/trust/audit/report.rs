//! Prints what an audit has found, or what a file of evidence shows.

use std::path::Path;

use ebbtide_plugin::internal::{Document, Evidence, VerifierExt};
use ebbtide_plugin::trust::Verifier;
use serde_json::json;

use super::{Audit, Finding, Sighting};
use crate::error::{Error, Kind, Result};
use crate::files::text;
use crate::trust::policy;
use crate::{console, units};

impl Audit {
    pub(super) fn conclude(self) -> Result<()> {
        let mut lines = Vec::new();
        for sighting in &self.sightings {
            let Sighting {
                name,
                validator,
                epoch,
                ..
            } = sighting;
            let code = sighting
                .sha256
                .map_or("absent".into(), |code| format!("{code:.16}"));
            let verdict = sighting.verdict.as_deref().unwrap_or("not judged");
            lines.push(format!(
                "{name} at {validator}, epoch {epoch}: {code}; {verdict}"
            ));
        }
        for finding in &self.findings {
            lines.push(format!(
                "{} is at fault: {}",
                finding.party, finding.message
            ));
            lines.extend(
                finding
                    .evidence
                    .iter()
                    .map(|path| format!("  evidence: {path}")),
            );
        }
        lines.push(format!(
            "checked {} and {}: {}",
            units::count(self.links.len(), "record"),
            units::count(self.roots.len(), "root"),
            units::count(self.findings.len(), "finding"),
        ));
        let mut gaps = self.gaps.into_iter();
        let error = match self.findings.first() {
            Some(Finding { party, message, .. }) => Some(Error::new(
                Kind::Trust,
                format!(
                    "{party} is at fault: {message}; stop relying on it, and pass any evidence on"
                ),
            )),
            None => gaps
                .next()
                .map(|gap| Error::new(gap.kind, format!("the audit is incomplete: {gap}"))),
        };
        gaps.for_each(console::warn);
        let mut object = json!({
            "ok": error.is_none(),
            "records": self.links.len(),
            "roots": self.roots.len(),
            "plugins": self.sightings,
            "findings": self.findings,
        });
        if let Some(error) = &error {
            object["error"] = json!(error);
        }
        let lines: Vec<_> = lines.iter().map(|line| console::escape(line)).collect();
        console::result(&lines.join("\n"), &object)?;
        error.map_or(Ok(()), Err)
    }
}

/// Checks someone else's evidence, with no network.
pub(super) fn check_file(path: &Path, verifier: Option<&Verifier>) -> Result<()> {
    let unsound = |cause: &dyn std::fmt::Display| {
        let message = format!("{} is not evidence: {cause}; disregard it", path.display());
        Error::new(Kind::Trust, message)
    };
    let json = text::decode(&text::read(path)?);
    let evidence = Evidence::from_json(json.as_bytes()).map_err(|error| unsound(&error))?;
    evidence.check().map_err(|error| unsound(&error))?;
    let mut text = format!("the evidence holds: {evidence}");
    if let Evidence::Spurious(case) = &evidence {
        text += &format!(
            ", if repository {} is right about the owner",
            case.link.signer()
        );
    }
    let heeded = verifier.filter(|verifier| policy::concerns(verifier.policy(), &evidence));
    heeded
        .map(|verifier| verifier.cache().keep(&evidence))
        .transpose()?;
    let object = json!({
        "ok": true,
        "kind": evidence.kind(),
        "accused": evidence.accused().to_string(),
        "message": evidence.to_string(),
        "heeded": heeded.is_some(),
    });
    console::result(&text, &object)
}
