//! A plugin's source, as it is published: the text files of one crate.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ebbtide_plugin::internal::Document;
use serde::{Deserialize, Serialize};

use super::limits::{SOURCE_BYTES, SOURCE_DEPTH, SOURCE_FILES};
use crate::error::{Error, Result};
use crate::files::folder;

/// Each file's text, by its path with slashes.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Source(BTreeMap<String, String>);

impl Document for Source {
    const FORMAT: &'static str = "source";
}

impl Source {
    /// Takes only what a build reads, so that no key lying nearby gets published. Links are left out.
    pub(super) fn pack(root: &Path) -> Result<Vec<u8>> {
        let unfit = |what: &str| Error::usage(format!("{} {what}; check --source", root.display()));
        let (mut source, mut folders) = (Self::default(), vec![String::new()]);
        while let Some(prefix) = folders.pop() {
            let failed = |error| Error::file("read", &root.join(&prefix), &error);
            for entry in fs::read_dir(root.join(&prefix)).map_err(failed)? {
                let entry = entry.map_err(failed)?;
                let (name, found) = (entry.file_name(), entry.metadata().map_err(failed)?);
                let name = name.to_string_lossy();
                if found.is_dir()
                    && name != "target"
                    && (name == ".cargo" || !name.starts_with('.'))
                {
                    folders.push(format!("{prefix}{name}/"));
                }
                let is_read = match prefix.ends_with(".cargo/") {
                    true => name == "config.toml",
                    false => {
                        name.ends_with(".rs") || name.ends_with(".toml") || name == "Cargo.lock"
                    }
                };
                if found.is_file() && is_read {
                    if source.0.len() == SOURCE_FILES || found.len() > SOURCE_BYTES as u64 {
                        return Err(unfit("has too many files, or too large a one"));
                    }
                    let text = fs::read_to_string(entry.path());
                    let text = text.map_err(|error| Error::file("read", &entry.path(), &error))?;
                    source.0.insert(format!("{prefix}{name}"), text);
                }
            }
        }
        match source.to_json() {
            _ if !source.0.contains_key("Cargo.toml") => Err(unfit("has no Cargo.toml")),
            json if json.len() > SOURCE_BYTES => Err(unfit("holds over 1 MiB of source")),
            json => Ok(json),
        }
    }

    /// Reads a stranger's source, none of whose paths may lead out of its folder.
    pub(super) fn read(json: &[u8]) -> Result<Self, String> {
        let source = Self::from_json(json).map_err(|error| error.to_string())?;
        let is_plain = |path: &str| path.split('/').all(|n| folder::is_plain_name(n.as_ref()));
        match source.0.keys().find(|path| !is_plain(path)) {
            Some(path) => Err(format!("it has the unsafe path {path:.80}")),
            None if source.0.len() > SOURCE_FILES => Err("it has too many files".into()),
            None if source
                .0
                .keys()
                .any(|path| path.split('/').count() > SOURCE_DEPTH) =>
            {
                Err(format!("it has a path of over {SOURCE_DEPTH} names"))
            }
            None => Ok(source),
        }
    }

    pub(super) fn unpack(&self, root: &Path) -> std::io::Result<()> {
        self.0.iter().try_for_each(|(path, text)| {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap_or(root))?;
            fs::write(path, text)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_stay_inside_the_folder() {
        let read =
            |path: &str| Source::read(&Source([(path.into(), String::new())].into()).to_json());
        assert!(read(".cargo/config.toml").is_ok());
        for path in [
            "../a.rs",
            "/a.rs",
            "src/../../a.rs",
            "",
            "src//a.rs",
            "1/2/3/4/5/6/7/8/a.rs",
            "a\0.rs",
        ] {
            assert!(read(path).is_err(), "{path}");
        }
    }

    #[test]
    fn neither_a_publisher_nor_a_validator_takes_too_much_source() {
        for (files, len, is_packed) in [(256, 4000, true), (257, 0, false), (2, 600_000, false)] {
            let paths = (1..files)
                .map(|n| format!("{n}.rs"))
                .chain(["Cargo.toml".into()]);
            let source = Source(paths.map(|path| (path, "a".repeat(len))).collect());
            let folder = tempfile::tempdir().unwrap();
            source.unpack(folder.path()).unwrap();
            assert_eq!(Source::pack(folder.path()).is_ok(), is_packed);
            assert_eq!(Source::read(&source.to_json()).is_ok(), files <= 256);
        }
    }
}
