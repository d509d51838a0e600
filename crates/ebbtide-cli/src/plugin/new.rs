//! `plugin new`. The project holds a copy of the SDK, so it builds with no registry.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::console;
use crate::error::{Error, Kind, Result};

const FILES: [(&str, &str); 8] = [
    ("Cargo.toml", include_str!("../../template/package.toml")),
    ("plugin.toml", include_str!("../../template/plugin.toml")),
    ("src/lib.rs", include_str!("../../template/lib.rs")),
    (
        ".cargo/config.toml",
        include_str!("../../template/config.toml"),
    ),
    (".gitignore", "target/\n"),
    ("sdk/Cargo.toml", include_str!("../../template/sdk.toml")),
    ("sdk/src/lib.rs", include_str!("../../template/sdk.rs")),
    (
        "sdk/include/ebbtide_plugin.h",
        include_str!("../../template/ebbtide_plugin.h"),
    ),
];

pub(super) fn run(dir: &Path) -> Result<()> {
    let name = dir.file_name().and_then(|name| name.to_str());
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c);
    let is_valid = |name: &&str| {
        name.len() <= 64
            && name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(is_plain)
    };
    let name = name.filter(is_valid).ok_or_else(|| {
        Error::usage(
            "the folder names the plugin; use up to 64 of a-z, 0-9, dots, dashes and underscores, \
             starting with a letter",
        )
    })?;
    if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
        let message = format!("{} is not empty; name a new folder", dir.display());
        return Err(Error::new(Kind::Exists, message));
    }

    let library = name.replace(['.', '-'], "_");
    for (file, content) in FILES {
        let (path, content) = (dir.join(file), content.replace("{name}", name));
        fs::create_dir_all(path.parent().unwrap_or(dir))
            .and_then(|()| fs::write(&path, content.replace("{crate}", &library)))
            .map_err(|error| Error::file("write", &path, &error))?;
    }
    let module = format!("target/wasm32-unknown-unknown/release/{library}.wasm");
    let text = format!(
        "Made {}. To build it, in that folder:\n  \
         rustup target add wasm32-unknown-unknown\n  \
         cargo build --release\n  \
         ebbtide plugin inspect {module}",
        dir.display()
    );
    let (path, module) = (dir.to_string_lossy(), dir.join(module));
    let object =
        json!({ "ok": true, "name": name, "path": path, "module": module.to_string_lossy() });
    console::result(&text, &object)
}
