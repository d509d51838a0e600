//! The tool's readers of names and text, with stand-ins for the rest of its module.

#[path = "../../../crates/ebbtide-cli/src/files/folder.rs"]
pub(crate) mod folder;
#[path = "../../../crates/ebbtide-cli/src/files/text.rs"]
pub(crate) mod text;

use std::ffi::OsStr;
use std::{fs, io};

use crate::protocol::Timestamp;

pub(crate) type FileId = (u64, u64);

/// The real one only makes more names unacceptable.
fn is_partial(_: &OsStr) -> bool {
    false
}

pub(crate) struct Version {
    pub(crate) size: u64,
    pub(crate) modified: Timestamp,
}

impl Version {
    pub(crate) fn tag(&self) -> String {
        "\"tag\"".into()
    }

    fn of(_: &fs::Metadata) -> Self {
        unreachable!("no file is opened here")
    }

    fn of_entry(_: &cap_std::fs::Metadata) -> Self {
        unreachable!("no file is opened here")
    }

    fn confirm(&self, _: &fs::File) -> io::Result<()> {
        unreachable!("no file is opened here")
    }
}
