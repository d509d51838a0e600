//! `plugin list` and `plugin inspect`. Neither compiles or runs anything.

use aws_lc_rs::digest::{SHA256, digest};
use ebbtide_plugin::{Hook, Manifest, shipped};
use serde::Serialize;
use serde_json::json;

use super::{read, unusable};
use crate::console;
use crate::error::Result;

#[derive(Serialize)]
struct Description {
    name: String,
    version: String,
    description: String,
    abi: u32,
    bytes: usize,
    sha256: String,
    wire: Option<String>,
    fuel: u64,
    memory: u64,
    permissions: Vec<String>,
    reads: Vec<String>,
    writes: Vec<String>,
    calls: Vec<String>,
    settings: Vec<String>,
    hooks: Vec<String>,
}

impl Description {
    fn of(source: &str) -> Result<Self> {
        let file = read(source)?;
        let manifest = Manifest::of(&file).map_err(|error| unusable(source, &error))?;
        let hook = |hook: &Hook| format!("{} {}", hook.anchor, hook.operation);
        Ok(Self {
            name: manifest.name,
            version: manifest.version,
            description: manifest.description,
            abi: manifest.abi,
            bytes: file.len(),
            sha256: hex::encode(digest(&SHA256, &file)),
            wire: manifest.wire,
            fuel: manifest.fuel,
            memory: manifest.memory,
            permissions: texts(&manifest.permissions),
            reads: texts(&manifest.reads),
            writes: texts(&manifest.writes),
            calls: manifest.calls,
            settings: texts(&manifest.settings),
            hooks: manifest.hooks.iter().map(hook).collect(),
        })
    }
}

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

pub(super) fn list() -> Result<()> {
    let all = shipped::ALL.iter().map(|(name, _)| Description::of(name));
    let all = all.collect::<Result<Vec<_>>>()?;
    let row = |one: &Description| {
        let ends = one.wire.as_ref().map_or("either end", |_| "both ends");
        format!("{:<12}{ends:<12}{}", one.name, one.description)
    };
    let rows: Vec<_> = all.iter().map(row).collect();
    console::result(&rows.join("\n"), &json!({ "ok": true, "plugins": all }))
}

pub(super) fn inspect(source: &str) -> Result<()> {
    let plugin = Description::of(source)?;
    let lines = format!("\n{:13}", "");
    let limits = format!(
        "{} fuel a call, {} bytes of memory",
        plugin.fuel, plugin.memory
    );
    let rows = [
        ("name", format!("{} {}", plugin.name, plugin.version)),
        ("description", plugin.description.clone()),
        (
            "file",
            format!("{} bytes, sha256:{}", plugin.bytes, plugin.sha256),
        ),
        ("wire", plugin.wire.clone().unwrap_or("unchanged".into())),
        ("limits", limits),
        ("permissions", plugin.permissions.join(", ")),
        ("reads", plugin.reads.join(", ")),
        ("writes", plugin.writes.join(", ")),
        ("calls", plugin.calls.join(", ")),
        ("settings", plugin.settings.join(&lines)),
        ("hooks", plugin.hooks.join(&lines)),
    ];
    let rows = rows.iter().filter(|(_, value)| !value.is_empty());
    let rows: Vec<_> = rows
        .map(|(key, value)| format!("{key:<13}{value}"))
        .collect();
    let mut object = json!(plugin);
    object["ok"] = true.into();
    console::result(&rows.join("\n"), &object)
}
