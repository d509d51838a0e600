//! Checks a module against the interface and its manifest, without compiling it.

use wasmparser::ValType::{self, I32, I64};
use wasmparser::types::{EntityType, TypesRef};
use wasmparser::{Parser, Payload, Validator, WasmFeatures};

use crate::limits::{MANIFEST_BYTES, MAX_PLUGIN_BYTES, TABLE_ELEMENTS};
use crate::{LoadError, Manifest, Permission};

pub(crate) const PAGE: u64 = 64 << 10;
/// The module that all imports come from.
pub(crate) const HOST: &str = "ebbtide_1";
pub(crate) const MEMORY: &str = "memory";
const MANIFEST_SECTION: &str = "ebbtide-manifest";

/// What Rust and clang emit by default, and vectors. No threads, references or exceptions.
const FEATURES: WasmFeatures = WasmFeatures::LIME1
    .union(WasmFeatures::BULK_MEMORY)
    .union(WasmFeatures::SIMD)
    .difference(WasmFeatures::GC_TYPES);

/// The name, parameters and results of each function in `sandbox::imports`.
const IMPORTS: [(&str, &[ValType], &[ValType]); 12] = [
    ("arguments", &[I32, I32], &[]),
    ("input", &[I32, I32, I32], &[I32]),
    ("output", &[I32, I32], &[]),
    ("get", &[I32, I64], &[I64]),
    ("set", &[I32, I64, I64], &[]),
    ("reserve_frame", &[I64, I32], &[]),
    ("message", &[I32, I32], &[]),
    ("call", &[I32, I32, I32, I32], &[I64]),
    ("reply", &[I32, I32], &[I32]),
    ("inject", &[I64, I64, I32, I32], &[]),
    ("recovered", &[I64, I64], &[]),
    ("gf_mul_add", &[I32, I32, I32, I32], &[]),
];

pub(crate) fn manifest_text(plugin: &[u8]) -> Result<&str, LoadError> {
    if plugin.len() > MAX_PLUGIN_BYTES {
        return Err(LoadError::TooLarge);
    }
    if !Parser::is_core_wasm(plugin) {
        return Err(LoadError::Module("it is not WebAssembly".into()));
    }
    let mut sections = Vec::new();
    for payload in Parser::new(0).parse_all(plugin) {
        match payload.map_err(|error| LoadError::Module(error.to_string()))? {
            Payload::CustomSection(section) if section.name() == MANIFEST_SECTION => {
                sections.push(section.data());
            }
            Payload::StartSection { .. } => {
                return Err(LoadError::Module("it has a start function".into()));
            }
            _ => {}
        }
    }
    let text = match sections[..] {
        [text] if text.len() <= MANIFEST_BYTES => {
            str::from_utf8(text).map_err(|_| "it is not UTF-8".into())
        }
        [_] => Err(format!("it is over {MANIFEST_BYTES} bytes")),
        _ => Err(format!("there must be one section {MANIFEST_SECTION}")),
    };
    text.map_err(LoadError::Manifest)
}

pub(crate) fn check(plugin: &[u8], manifest: &Manifest) -> Result<(), LoadError> {
    let types = Validator::new_with_features(FEATURES).validate_all(plugin);
    let types = types.map_err(|error| LoadError::Module(error.to_string()))?;
    check_imports(&types.as_ref(), manifest)
        .and_then(|()| check_exports(&types.as_ref(), manifest))
        .map_err(LoadError::Module)
}

/// The bytes that a checked module's memory starts with.
pub(crate) fn initial_memory(plugin: &[u8]) -> u64 {
    let mut payloads = Parser::new(0).parse_all(plugin).map_while(Result::ok);
    let memory = payloads.find_map(|payload| match payload {
        Payload::MemorySection(memories) => memories.into_iter().next()?.ok(),
        _ => None,
    });
    memory.map_or(0, |memory| memory.initial * PAGE)
}

fn check_imports(types: &TypesRef<'_>, manifest: &Manifest) -> Result<(), String> {
    for (module, name, entity) in types.core_imports().into_iter().flatten() {
        let known = IMPORTS
            .iter()
            .find(|known| (HOST, known.0) == (module, name));
        if !known.is_some_and(|known| is_function(types, entity, known.1, known.2)) {
            return Err(format!("the host has no such import as {module}.{name}"));
        }
        let needs = Permission::InjectPayloads;
        if matches!(name, "inject" | "recovered") && !manifest.permissions.contains(&needs) {
            return Err(format!("it imports {name} without the permission {needs}"));
        }
    }
    Ok(())
}

fn check_exports(types: &TypesRef<'_>, manifest: &Manifest) -> Result<(), String> {
    let export = |name: &str| Some(types.core_exports()?.find(|export| export.0 == name)?.1);
    let Some(EntityType::Memory(memory)) = export(MEMORY) else {
        return Err(format!("it does not export its memory as \"{MEMORY}\""));
    };
    let (needed, declared) = (memory.initial * PAGE, manifest.memory);
    if needed > declared {
        return Err(format!(
            "it starts with {needed} bytes of memory, and declares {declared}"
        ));
    }
    if (0..types.table_count()).any(|at| types.table_at(at).initial > TABLE_ELEMENTS as u64) {
        return Err(format!("its table has over {TABLE_ELEMENTS} entries"));
    }
    for name in manifest.hooks.iter().map(|hook| &hook.export) {
        if !export(name).is_some_and(|entity| is_function(types, entity, &[], &[I64])) {
            return Err(format!("it exports no function {name} of type () -> i64"));
        }
    }
    Ok(())
}

fn is_function(
    types: &TypesRef<'_>,
    entity: EntityType,
    parameters: &[ValType],
    results: &[ValType],
) -> bool {
    let EntityType::Func(id) = entity else {
        return false;
    };
    let function = types[id].unwrap_func();
    (function.params(), function.results()) == (parameters, results)
}
