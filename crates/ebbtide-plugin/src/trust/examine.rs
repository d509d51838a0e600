//! A validator's checks of one plugin. They neither compile it nor run it.

use ebbtide_proto::extension::Field;

use super::termination::analyse;
use crate::Manifest;
use crate::internal::{Outcome, Termination};

/// Checks the module and its manifest, its imports, and the fields that its code names, and tries
/// to prove that each entry point terminates. One that stays unproved is bounded by its fuel.
pub fn examine(plugin: &[u8]) -> Outcome {
    check(plugin).unwrap_or_else(Outcome::Failed)
}

fn check(plugin: &[u8]) -> Result<Outcome, String> {
    let manifest = Manifest::of(plugin).map_err(|error| error.to_string())?;
    let analysis = analyse(plugin).map_err(|error| error.to_string())?;
    // A field that is computed at run time is checked then, by the host.
    for (import, id) in analysis.constant_calls {
        let (verb, declared) = match import {
            "get" => ("reads", &manifest.reads),
            "set" => ("writes", &manifest.writes),
            _ => continue,
        };
        let field = Field::from_id(id as u32)
            .ok_or(format!("it {verb} field {id}, which does not exist"))?;
        if !declared.contains(&field) {
            return Err(format!(
                "it {verb} {field}, which its manifest does not declare"
            ));
        }
    }
    let entry_points = manifest.hooks.into_iter().map(|hook| {
        let termination = analysis.exports.get(&hook.export).copied();
        (hook.export, termination.unwrap_or(Termination::TooComplex))
    });
    Ok(Outcome::Passed {
        entry_points: entry_points.collect(),
        fuel: manifest.fuel,
        rebuilt: false,
    })
}
