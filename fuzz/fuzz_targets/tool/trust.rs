//! A plugin's source, which a validator unpacks for a stranger.

#[path = "../../../crates/ebbtide-cli/src/trust/limits.rs"]
mod limits;
#[path = "../../../crates/ebbtide-cli/src/trust/source.rs"]
mod source;

use std::collections::BTreeMap;
use std::path::{Component, Path};

use ebbtide_fuzz::Input;
use serde_json::json;

use self::limits::{SOURCE_DEPTH, SOURCE_FILES};
use self::source::Source;

/// As the system reads them, an accepted source's paths only lead down, and no two name one file.
pub(crate) fn source(input: &mut Input<'_>) -> Option<()> {
    let json = match input.flag() {
        true => input.rest().to_vec(),
        false => document(str::from_utf8(input.rest()).ok()?),
    };
    let files = serde_json::to_value(Source::read(&json).ok()?).unwrap();
    let files = files.as_object().expect("a map");
    assert!(files.len() <= SOURCE_FILES);
    for path in files.keys() {
        let names = Vec::from_iter(Path::new(path).components().map(|step| match step {
            Component::Normal(name) => name.to_str().unwrap(),
            _ => panic!("{path:?} does not lead down"),
        }));
        assert!((1..=SOURCE_DEPTH).contains(&names.len()) && !path.contains('\0'));
        assert_eq!(names.join("/"), *path);
    }
    Some(())
}

/// A source with a file for each line, so that few mutations are spent on breaking JSON.
fn document(paths: &str) -> Vec<u8> {
    let files = BTreeMap::from_iter(paths.split('\n').map(|path| (path, "")));
    let document = json!({ "format": "source", "version": 1, "content": files });
    document.to_string().into_bytes()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let paths = "Cargo.toml\n.cargo/config.toml\n1/2/3/4/5/6/7/a.rs";
    assert!(Source::read(&document(paths)).is_ok());
    let many = Vec::from_iter((0..=SOURCE_FILES).map(|n| n.to_string())).join("\n");
    let lists = [paths, &many, "a/../../b", "/a", "a/./b", "a//b", "a\0"];
    let mut seeds = Vec::from(lists.map(|paths| [&[8, 0][..], paths.as_bytes()].concat()));
    seeds.push([vec![8, 1], document(paths)].concat());
    seeds
}
