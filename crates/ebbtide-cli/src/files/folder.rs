//! Reading inside a folder. Every path here is relative to a `cap_std` handle, which refuses
//! whatever would lead out of it, links included.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;

use super::{FileId, Version, is_partial};
use crate::error::{Error, Result};
use crate::limits;
use crate::protocol::{Entry, EntryKind, Timestamp};

/// Opens a folder that the user named.
pub(crate) fn open(path: &Path) -> Result<Arc<Dir>> {
    match Dir::open_ambient_dir(path, cap_std::ambient_authority()) {
        Ok(folder) => Ok(Arc::new(folder)),
        Err(error) => Err(Error::file("open the folder", path, &error)),
    }
}

/// Whether a name from a peer is exactly one step down, and none of our scratch files.
pub(crate) fn is_plain_name(name: &OsStr) -> bool {
    let bytes = name.as_bytes();
    !matches!(bytes, b"" | b"." | b"..")
        && !bytes.iter().any(|byte| matches!(byte, b'/' | 0))
        && bytes.len() <= limits::PEER_NAME_BYTES
        && !is_partial(name)
}

/// The empty path is the root itself.
pub(crate) fn or_dot(path: &Path) -> &Path {
    if path.as_os_str().is_empty() {
        Path::new(".")
    } else {
        path
    }
}

pub(crate) fn id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

/// Whatever is no folder counts as a file.
pub(crate) fn entry(name: &OsStr, metadata: &Metadata) -> Entry {
    let Version { size, modified, .. } = Version::of_entry(metadata);
    match metadata.is_dir() {
        true => Entry::new(name, EntryKind::Folder, 0, modified),
        false => Entry::new(name, EntryKind::File, size, modified),
    }
}

pub(crate) fn set_modified(root: &Dir, path: &Path, time: Timestamp) -> io::Result<()> {
    let Some(time) = time.to_system_time() else {
        return Ok(());
    };
    let mut options = OpenOptions::new();
    options
        .read(true)
        .custom_flags(OFlags::DIRECTORY.bits() as i32);
    root.open_with(or_dot(path), &options)?
        .into_std()
        .set_modified(time)
}

/// Opens a regular file. Anything else is refused unopened, as opening a device can act on it.
pub(crate) fn open_file(root: &Dir, path: &Path) -> io::Result<(Arc<File>, Version)> {
    let path = or_dot(path);
    let special = || io::Error::new(io::ErrorKind::NotFound, "it is not a regular file");
    match follow(root, path)? {
        found if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        found if !found.is_file() => return Err(special()),
        _ => {}
    }
    // It could have become a pipe since, which would wait for a writer.
    let mut options = OpenOptions::new();
    options
        .read(true)
        .custom_flags(OFlags::NONBLOCK.bits() as i32);
    let file = root.open_with(path, &options)?.into_std();
    let version = match file.metadata()? {
        opened if opened.is_file() => Version::of(&opened),
        _ => return Err(special()),
    };
    // Those in /proc claim to be empty, and would be copied as such.
    if version.size == 0 && file.read_at(&mut [0], 0)? > 0 && version.confirm(&file).is_ok() {
        let cause = "it has content but no size, so it must be copied to an ordinary file first";
        return Err(io::Error::other(cause));
    }
    Ok((Arc::new(file), version))
}

/// A folder's entries, folders first and then by name.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) entries: Vec<Entry>,
    /// Devices, pipes, and links that are broken or lead outside.
    pub(crate) left_out: Vec<OsString>,
    /// The names under which hidden files were found.
    pub(crate) withheld: Vec<OsString>,
}

/// Lists all but scratch files and the `hidden` ones.
pub(crate) fn list(root: &Dir, path: &Path, hidden: &[FileId]) -> io::Result<Contents> {
    let mut contents = Contents::default();
    for item in root.read_dir(or_dot(path))? {
        let item = item?;
        let name = item.file_name();
        if is_partial(&name) {
            continue;
        }
        let own = match item.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        let link = own.is_symlink();
        match if link {
            follow(root, &path.join(&name))
        } else {
            Ok(own)
        } {
            Ok(found) if hidden.contains(&id(&found)) => contents.withheld.push(name),
            Ok(found) if found.is_dir() || found.is_file() => {
                let mut entry = entry(&name, &found);
                entry.link = link;
                contents.entries.push(entry);
            }
            _ => contents.left_out.push(name),
        }
    }
    contents
        .entries
        .sort_by_cached_key(|entry| (entry.kind, entry.name()));
    Ok(contents)
}

/// What `path` leads to, unless that is a scratch file behind a link.
fn follow(root: &Dir, path: &Path) -> io::Result<Metadata> {
    let own = root.symlink_metadata(path)?;
    if !own.is_symlink() {
        return Ok(own);
    }
    match root.canonicalize(path)?.file_name().is_some_and(is_partial) {
        true => Err(io::ErrorKind::NotFound.into()),
        false => root.metadata(path),
    }
}
