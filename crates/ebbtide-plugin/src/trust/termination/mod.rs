//! Static proofs that a plugin's entry points return.
//!
//! A function returns if it makes no indirect call, no chain of its calls leads back to it, and
//! each of its loops has a test that must fail in the end. `flow` follows a function's locals as
//! sums of unknowns (`value`), and `rank` looks for such a test. Host functions are taken to return.

mod flow;
mod rank;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use wasmparser::{ExternalKind, Parser, Payload, TypeRef, ValidPayload, Validator, WasmFeatures};

use super::limits::PROOF_STEPS;

/// What is known of one entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Termination {
    /// It returns or traps, whatever its input and its memory hold.
    Proved,
    /// It reaches a loop, at this offset in the module, for which no bound was found.
    Loop(u64),
    /// It reaches a function that may call itself.
    Recursion,
    /// It reaches a call through a table.
    IndirectCall,
    /// The prover ran out of steps.
    TooComplex,
}

impl Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proved => f.write_str("proved to terminate"),
            Self::Loop(offset) => write!(f, "no bound found for the loop at {offset:#x}"),
            Self::Recursion => f.write_str("may recurse"),
            Self::IndirectCall => f.write_str("makes an indirect call"),
            Self::TooComplex => f.write_str("too complex to analyse"),
        }
    }
}

/// The bytes are not a WebAssembly 2.0 module.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the module is not valid WebAssembly 2.0: {0}")]
pub struct ModuleError(String);

/// A function on its own, and those that it calls.
struct Summary {
    own: Termination,
    callees: BTreeSet<u32>,
    /// Each callee whose first argument is a constant, with that constant.
    constant_calls: BTreeSet<(u32, u64)>,
}

pub(super) struct Analysis<'a> {
    pub(super) exports: BTreeMap<String, Termination>,
    /// Each import that is called with a constant as its first argument, with that constant.
    pub(super) constant_calls: BTreeSet<(&'a str, u64)>,
}

/// Tries to prove that each exported function terminates, and the start function, as `(start)`.
pub fn prove_termination(module: &[u8]) -> Result<BTreeMap<String, Termination>, ModuleError> {
    analyse(module).map(|analysis| analysis.exports)
}

pub(super) fn analyse(module: &[u8]) -> Result<Analysis<'_>, ModuleError> {
    read(module).map_err(|error| ModuleError(error.to_string()))
}

fn read(module: &[u8]) -> wasmparser::Result<Analysis<'_>> {
    // Later proposals add ways to jump that `flow` does not follow.
    let mut validator = Validator::new_with_features(WasmFeatures::WASM2 | WasmFeatures::LIME1);
    let (mut entry_points, mut functions) = (Vec::new(), BTreeMap::new());
    let (mut imports, mut steps) = (Vec::new(), PROOF_STEPS);
    for payload in Parser::new(0).parse_all(module) {
        let payload = payload?;
        if let ValidPayload::Func(function, body) = validator.payload(&payload)? {
            let function = function.into_validator(Default::default());
            let index = function.index();
            functions.insert(index, flow::summarise(function, &body, &mut steps)?);
        }
        match payload {
            Payload::StartSection { func, .. } => entry_points.push(("(start)", func)),
            Payload::ImportSection(section) => {
                for import in section.into_imports() {
                    let import = import?;
                    imports.extend(matches!(import.ty, TypeRef::Func(_)).then_some(import.name));
                }
            }
            Payload::ExportSection(exports) => {
                for export in exports {
                    let export = export?;
                    if export.kind == ExternalKind::Func {
                        entry_points.push((export.name, export.index));
                    }
                }
            }
            _ => {}
        }
    }
    let settled = settle(&functions);
    let mut results = BTreeMap::new();
    for (name, index) in entry_points {
        let result = match functions.contains_key(&index) {
            true => *settled.get(&index).unwrap_or(&Termination::Recursion),
            false => Termination::Proved,
        };
        // An export may be called `(start)` too, and must not hide the real one.
        let known = results.entry(name.to_owned()).or_insert(result);
        if *known == Termination::Proved {
            *known = result;
        }
    }
    let calls = functions.values().flat_map(|f| &f.constant_calls);
    let calls = calls.filter_map(|&(callee, first)| Some((*imports.get(callee as usize)?, first)));
    Ok(Analysis {
        exports: results,
        constant_calls: calls.collect(),
    })
}

/// Works up the call graph from its leaves. Whatever is left out is on a cycle, or calls into one.
fn settle(functions: &BTreeMap<u32, Summary>) -> BTreeMap<u32, Termination> {
    let (mut callers, mut waiting) = (BTreeMap::<u32, Vec<u32>>::new(), BTreeMap::new());
    let mut ready = Vec::new();
    for (&index, function) in functions {
        let defined = (function.callees.iter()).filter(|callee| functions.contains_key(callee));
        let mut count = 0;
        for callee in defined {
            callers.entry(*callee).or_default().push(index);
            count += 1;
        }
        waiting.insert(index, count);
        ready.extend((count == 0).then_some(index));
    }
    let mut settled = BTreeMap::new();
    while let Some(index) = ready.pop() {
        let Summary { own, callees, .. } = &functions[&index];
        let below = callees.iter().filter_map(|callee| settled.get(callee));
        let obstacle = [own].into_iter().chain(below);
        let obstacle = obstacle.copied().find(|t| *t != Termination::Proved);
        settled.insert(index, obstacle.unwrap_or(Termination::Proved));
        for caller in callers.remove(&index).unwrap_or_default() {
            let count = waiting.entry(caller).or_default();
            *count -= 1;
            ready.extend((*count == 0).then_some(caller));
        }
    }
    settled
}
