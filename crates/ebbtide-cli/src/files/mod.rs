//! Local files: reading, writing and naming them without losing or exposing anything.

mod digest;
pub(crate) mod folder;
mod partial;
mod reader;
pub(crate) mod text;
mod writer;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::SHA256;
use cap_std::ambient_authority;
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) use self::digest::Hasher;
pub(crate) use self::partial::{Partial, Source, Target, is_partial};
pub(crate) use self::reader::FileBody;
pub(crate) use self::writer::Writer;
use crate::error::{Error, Kind, Result};
use crate::protocol::Timestamp;

/// Runs file operations that may block where they do not hold up the network.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| error.try_into_panic())
    {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and will drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Lets the process open as many files as the system allows it, and returns that number.
pub(crate) fn raise_open_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    // macOS calls the maximum unlimited, yet refuses more than this.
    let wanted = limit.maximum.unwrap_or(10_240);
    let current = limit.current.unwrap_or(u64::MAX);
    let raise = || {
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(wanted),
                ..limit
            },
        )
        .is_ok()
    };
    if wanted > current && raise() {
        wanted
    } else {
        current
    }
}

/// One state of one file. Any write gives another, even one that puts the modification time back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Version {
    pub(crate) id: FileId,
    pub(crate) size: u64,
    pub(crate) modified: Timestamp,
    changed: Timestamp,
    links: u64,
}

/// Device and inode numbers.
pub(crate) type FileId = (u64, u64);

/// The file that `path` leads to just now, if any.
pub(crate) fn id_at(path: &Path) -> Option<FileId> {
    Some(Version::of(&fs::metadata(path).ok()?).id)
}

impl Version {
    pub(crate) fn of(metadata: &fs::Metadata) -> Self {
        Self::of_entry(&Metadata::from_just_metadata(metadata.clone()))
    }

    pub(crate) fn of_entry(metadata: &Metadata) -> Self {
        Self {
            id: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: Timestamp::new(metadata.mtime(), metadata.mtime_nsec()),
            changed: Timestamp::new(metadata.ctime(), metadata.ctime_nsec()),
            links: metadata.nlink(),
        }
    }

    /// A strong validator. It leaves the device number out, which a reboot may change.
    pub(crate) fn tag(&self) -> String {
        let Self {
            id: (_, inode),
            size,
            modified,
            changed,
            ..
        } = self;
        let digest = aws_lc_rs::digest::digest(
            &SHA256,
            format!("{inode} {size} {modified} {changed}").as_bytes(),
        );
        format!("\"{}\"", hex::encode(&digest.as_ref()[..12]))
    }

    /// Fails if the open `file` no longer has this content.
    pub(crate) fn confirm(&self, file: &File) -> io::Result<()> {
        let now = Self::of(&file.metadata()?);
        // Renaming a new file over this one also moves the change time, but leaves it whole.
        let untouched = now.changed == self.changed || now.links == 0;
        match untouched && now.size == self.size && now.modified == self.modified {
            true => Ok(()),
            false => Err(changed()),
        }
    }
}

fn changed() -> io::Error {
    io::Error::other("the file changed while it was being read")
}

/// Whether the user has agreed to lose what is under a name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Replace {
    Never,
    Allowed,
}

impl Replace {
    pub(crate) fn if_forced(force: bool) -> Self {
        if force { Self::Allowed } else { Self::Never }
    }
}

/// Fails early if a file could not be put at `path`.
pub(crate) fn check_vacant(path: &Path, replace: Replace) -> Result<()> {
    let resolved = resolve(path).map_err(|error| Error::file("write", path, &error))?;
    let cause = match fs::symlink_metadata(resolved) {
        Ok(found) if !found.is_file() && !found.is_symlink() => "is not a file; name another path",
        Ok(_) if replace == Replace::Never => "already exists; add --force to replace it",
        _ => return Ok(()),
    };
    Err(Error::new(
        Kind::Exists,
        format!("{} {cause}", path.display()),
    ))
}

/// Where a path that the user gave leads, through any links, whether or not a file is there yet.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|error| {
        let parent = path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        let name = path.file_name().ok_or(error)?;
        Ok(fs::canonicalize(parent.unwrap_or(Path::new(".")))?.join(name))
    })
}

/// The folder and the name that a path from the user stands for.
pub(crate) fn locate(path: &Path) -> io::Result<(Dir, OsString)> {
    let path = resolve(path)?;
    let (folder, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::IsADirectory)?;
    Ok((
        Dir::open_ambient_dir(folder, ambient_authority())?,
        name.to_owned(),
    ))
}

/// Writes a small file so that it appears whole or not at all.
pub(crate) fn write_whole(
    path: &Path,
    content: &[u8],
    mode: u32,
    replace: Replace,
) -> io::Result<()> {
    let (folder, name) = locate(path)?;
    let temporary = partial::scratch_name(format!("{:x}", fastrand::u64(..)).as_ref());
    let mut options = OpenOptions::new();
    let mut file = folder.open_with(&temporary, options.write(true).create_new(true).mode(mode))?;
    let written = file
        .write_all(content)
        .and_then(|()| file.sync_all())
        .and_then(|()| rename(&folder, &temporary, &name, replace));
    if written.is_err() {
        // The first error is the one to report.
        let _ = folder.remove_file(&temporary);
    }
    written
}

fn rename(folder: &Dir, from: &OsStr, to: &OsStr, replace: Replace) -> io::Result<()> {
    if replace == Replace::Never {
        #[cfg(any(target_os = "linux", target_vendor = "apple"))]
        {
            use rustix::fs::{RenameFlags, renameat_with};
            use rustix::io::Errno;
            match renameat_with(folder, from, folder, to, RenameFlags::NOREPLACE) {
                Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {}
                outcome => return Ok(outcome?),
            }
        }
        // This file system cannot check and rename in one step.
        if folder.symlink_metadata(to).is_ok() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
    }
    folder.rename(from, folder, to)
}
