//! A file on its way in. It grows beside its final name, and gets that name only when complete.
//!
//! `.NAME.ebbtide-part` holds a prefix of the content, so its length is the progress.
//! `.NAME.ebbtide-state` says what it is a prefix of. The state is removed before the content is
//! cut and written before any content is, so whenever the process dies the two agree.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt as _, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use cap_std::fs::{Dir, MetadataExt as _};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::Replace;
use crate::protocol::{Timestamp, version_of};
use crate::{limits, tuning};

const CONTENT_SUFFIX: &str = ".ebbtide-part";
const STATE_SUFFIX: &str = ".ebbtide-state";
const STATE_VERSION: u32 = 1;
/// Room for any validator that fits in a header.
const STATE_BYTES: u64 = 256 * 1024;

/// Which content a partial file is the start of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Source {
    /// Where it comes from, as a digest, since a URL can hold a secret.
    origin: String,
    /// A strong entity tag, or failing that a date.
    pub(crate) validator: String,
    pub(crate) size: u64,
}

impl Source {
    pub(crate) fn new(origin: &str, validator: &str, size: u64) -> Self {
        Self {
            origin: short_digest(origin.as_bytes()),
            validator: validator.to_owned(),
            size,
        }
    }

    pub(crate) fn is_from(&self, origin: &str) -> bool {
        self.origin == short_digest(origin.as_bytes())
    }
}

#[derive(Serialize, Deserialize)]
struct State {
    version: u32,
    #[serde(flatten)]
    source: Source,
}

/// Where a file is to end up: at `path`, which cannot lead out of `root`.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) root: Arc<Dir>,
    pub(crate) path: PathBuf,
}

impl Target {
    /// What an earlier run left, and how many bytes of it. This takes no lock.
    pub(crate) fn progress(&self) -> Option<(Source, u64)> {
        let (folder, name) = self.open_folder().ok()?;
        let length = folder.symlink_metadata(scratch_name(name)).ok()?.len();
        Some((read_state(&folder, name).ok()??, length))
    }

    pub(crate) fn open_folder(&self) -> io::Result<(Dir, &OsStr)> {
        let name = self.path.file_name().ok_or(io::ErrorKind::IsADirectory)?;
        let parent = self.path.parent().unwrap_or(Path::new(""));
        Ok((self.root.open_dir(super::folder::or_dot(parent))?, name))
    }
}

/// The locked partial file of a [`Target`]. Dropping it keeps what can be resumed.
pub(crate) struct Partial {
    folder: Dir,
    name: OsString,
    file: Arc<File>,
    /// Whether the scratch files would be mere litter if the transfer stopped now.
    worthless: bool,
}

impl Partial {
    /// Opens the partial file to write at `offset`.
    ///
    /// At zero it starts afresh, and can be resumed later if it has a `source`. Otherwise it must
    /// already hold that many bytes of `source`, or the result is `None`. What another version of
    /// the format has left stays as it is, and fails as [`io::ErrorKind::InvalidData`].
    pub(crate) fn open(
        target: &Target,
        source: Option<&Source>,
        offset: u64,
    ) -> io::Result<Option<Self>> {
        let (folder, name) = target.open_folder()?;
        read_state(&folder, name)?;
        let file = Arc::new(lock_content(&folder, name)?);
        let length = file.metadata()?.len();
        let mut partial = Self {
            folder,
            name: name.to_owned(),
            file,
            worthless: length == 0,
        };
        if offset == 0 {
            partial.start(source, length)?;
        } else if length >= offset
            && source.is_some()
            && read_state(&partial.folder, name)?.as_ref() == source
        {
            partial.file.set_len(offset)?;
            partial.file.as_ref().seek(SeekFrom::Start(offset))?;
        } else {
            return Ok(None);
        }
        Ok(Some(partial))
    }

    pub(crate) fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    /// Gives the complete file its time and its name.
    pub(crate) fn commit(
        mut self,
        modified: Option<Timestamp>,
        replace: Replace,
    ) -> io::Result<()> {
        if let Some(time) = modified.and_then(Timestamp::to_system_time) {
            self.file.set_modified(time)?;
        }
        let inherited = self.inherit_mode()?;
        // Otherwise a power cut could leave the name on a file whose content never reached the disk.
        self.file.sync_data()?;
        super::rename(&self.folder, &scratch_name(&self.name), &self.name, replace)?;
        self.worthless = false;
        if let Some(mode) = inherited {
            self.file.set_permissions(Permissions::from_mode(mode))?;
        }
        self.remove_state()
    }

    /// Deletes content that turned out to be wrong.
    pub(crate) fn discard(mut self) {
        self.worthless = true;
    }

    fn start(&mut self, source: Option<&Source>, length: u64) -> io::Result<()> {
        self.worthless = true;
        self.remove_state()?;
        if length > 0 {
            self.file.set_len(0)?;
        }
        // The successor of a private file is private from its first byte.
        self.inherit_mode()?;
        if let Some(source) = source.filter(|source| source.size > tuning::UNRESUMED_BYTES) {
            let state = serde_json::to_vec(&State {
                version: STATE_VERSION,
                source: source.clone(),
            })?;
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
            open_plain(&self.folder, &sibling(&self.name, STATE_SUFFIX), flags)?
                .write_all(&state)?;
            self.worthless = false;
        }
        Ok(())
    }

    /// Takes on and returns the permissions of the file to be replaced, if there is one. The owner
    /// keeps access until the rename, or no later run could resume.
    fn inherit_mode(&self) -> io::Result<Option<u32>> {
        let mode = match self.folder.symlink_metadata(&self.name) {
            Ok(existing) if existing.is_file() => existing.mode() & 0o777,
            _ => return Ok(None),
        };
        self.file
            .set_permissions(Permissions::from_mode(mode | 0o600))?;
        Ok(Some(mode))
    }

    fn remove_state(&self) -> io::Result<()> {
        match self.folder.remove_file(sibling(&self.name, STATE_SUFFIX)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if self.worthless {
            // Whatever stays behind is reused by the next run.
            let _ = self.remove_state();
            let _ = self.folder.remove_file(scratch_name(&self.name));
        }
    }
}

/// Whether `name` is one of the scratch files, on a file system that ignores case too.
pub(crate) fn is_partial(name: &OsStr) -> bool {
    // Through upper case, so that the long s, which such systems take for an s, becomes one.
    let name = name.to_string_lossy().to_uppercase().to_lowercase();
    name.starts_with('.') && (name.ends_with(CONTENT_SUFFIX) || name.ends_with(STATE_SUFFIX))
}

pub(super) fn scratch_name(name: &OsStr) -> OsString {
    sibling(name, CONTENT_SUFFIX)
}

fn sibling(name: &OsStr, suffix: &str) -> OsString {
    let mut sibling = OsString::from(".");
    match 1 + name.len() + STATE_SUFFIX.len() <= limits::NAME_BYTES {
        true => sibling.push(name),
        false => sibling.push(short_digest(name.as_bytes())),
    }
    sibling.push(suffix);
    sibling
}

fn short_digest(bytes: &[u8]) -> String {
    hex::encode(&digest(&SHA256, bytes).as_ref()[..16])
}

/// State that is missing or torn means starting over, which is always safe.
fn read_state(folder: &Dir, name: &OsStr) -> io::Result<Option<Source>> {
    let (name, mut json) = (sibling(name, STATE_SUFFIX), Vec::new());
    let read = open_plain(folder, &name, OFlags::RDONLY)
        .and_then(|file| file.take(STATE_BYTES).read_to_end(&mut json));
    match read.ok().and_then(|_| version_of(&json)) {
        None => Ok(None),
        Some(STATE_VERSION) => Ok(serde_json::from_slice(&json)
            .ok()
            .map(|state: State| state.source)),
        Some(version) => {
            let cause = format!(
                "{} has format version {version}, so it needs a newer ebbtide or must be deleted",
                name.display()
            );
            Err(io::Error::new(io::ErrorKind::InvalidData, cause))
        }
    }
}

fn lock_content(folder: &Dir, name: &OsStr) -> io::Result<File> {
    let busy = || {
        io::Error::new(
            io::ErrorKind::ResourceBusy,
            "another transfer is writing it",
        )
    };
    let name = scratch_name(name);
    let file = open_plain(folder, &name, OFlags::RDWR | OFlags::CREATE)?;
    // Some network file systems have no locks, which is no reason to refuse them.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(busy());
    }
    // The last holder may have just renamed this very file into place.
    let opened = file.metadata()?;
    if !folder
        .symlink_metadata(&name)
        .is_ok_and(|named| named.ino() == opened.ino())
    {
        return Err(busy());
    }
    if !opened.is_file() || opened.nlink() > 1 {
        return Err(io::Error::other(format!(
            "{} is in the way",
            name.display()
        )));
    }
    Ok(file)
}

/// Opens one name in `folder`, never through a link and never waiting on a pipe.
fn open_plain(folder: &Dir, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, Mode::from_raw_mode(0o666))?.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// A target that holds the first four bytes of the returned source.
    fn begun(folder: &Path, name: &str) -> (Target, Source) {
        let root = Dir::open_ambient_dir(folder, cap_std::ambient_authority()).unwrap();
        let target = Target {
            root: root.into(),
            path: name.into(),
        };
        let source = Source::new("here", "\"one\"", 1 << 20);
        let partial = Partial::open(&target, Some(&source), 0).unwrap().unwrap();
        partial.file().write_all(b"abcd").unwrap();
        (target, source)
    }

    #[test]
    fn only_the_same_source_is_resumed_and_only_as_far_as_it_came() {
        let folder = tempfile::tempdir().unwrap();
        let name = "n".repeat(limits::NAME_BYTES);
        let (target, source) = begun(folder.path(), &name);
        assert_eq!(target.progress(), Some((source.clone(), 4)));
        let other = Source::new("here", "\"two\"", source.size);
        assert!(Partial::open(&target, Some(&other), 4).unwrap().is_none());
        assert!(Partial::open(&target, Some(&source), 5).unwrap().is_none());

        let partial = Partial::open(&target, Some(&source), 3).unwrap().unwrap();
        partial.file().write_all(b"!").unwrap();
        partial.commit(None, Replace::Never).unwrap();
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), b"abc!");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn torn_state_means_starting_over() {
        let folder = tempfile::tempdir().unwrap();
        let (target, source) = begun(folder.path(), "file");
        fs::write(
            folder.path().join(".file.ebbtide-state"),
            r#"{"version":1,"or"#,
        )
        .unwrap();
        assert_eq!(target.progress(), None);
        Partial::open(&target, Some(&source), 0).unwrap().unwrap();
        assert_eq!(target.progress(), Some((source, 0)));
    }

    /// A download's state names its URL, so no test's server could match a stored one.
    #[test]
    fn a_download_that_the_first_release_began_is_recognised() {
        let folder = tempfile::tempdir().unwrap();
        let root = Dir::open_ambient_dir(folder.path(), cap_std::ambient_authority()).unwrap();
        let state = r#"{"version":1,"origin":"2acf893695e3e584e62a831a7065317a","validator":"\"one\"","size":70000}"#;
        let url: crate::client::Url = "Example.com:443/a b?c".parse().unwrap();
        let long = "n".repeat(limits::NAME_BYTES);
        for (name, stem) in [
            ("file", "file"),
            (&long, "3bb555e4ed3e8c6e1818a52c8917ddaa"),
        ] {
            root.write(format!(".{stem}.ebbtide-part"), "abcd").unwrap();
            root.write(format!(".{stem}.ebbtide-state"), state).unwrap();
            let target = Target {
                root: root.try_clone().unwrap().into(),
                path: name.into(),
            };
            let source = Source::new(&url.to_string(), "\"one\"", 70_000);
            assert_eq!(target.progress(), Some((source, 4)));
        }
    }

    #[test]
    fn a_second_writer_and_a_file_that_appeared_meanwhile_are_both_respected() {
        let folder = tempfile::tempdir().unwrap();
        let (target, source) = begun(folder.path(), "file");
        let partial = Partial::open(&target, Some(&source), 4).unwrap().unwrap();
        let second = Partial::open(&target, None, 0).map(drop);
        assert_eq!(second.unwrap_err().kind(), io::ErrorKind::ResourceBusy);

        fs::write(folder.path().join("file"), "theirs").unwrap();
        let refusal = partial.commit(None, Replace::Never).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(fs::read(folder.path().join("file")).unwrap(), b"theirs");
        assert_eq!(target.progress(), Some((source, 4)));
    }

    #[test]
    fn a_link_under_the_scratch_name_is_not_written_through() {
        let folder = tempfile::tempdir().unwrap();
        let (target, _) = begun(folder.path(), "file");
        let (scratch, precious) = (
            folder.path().join(".file.ebbtide-part"),
            folder.path().join("p"),
        );
        fs::write(&precious, "precious").unwrap();
        let links: [fn(PathBuf, PathBuf) -> io::Result<()>; 2] =
            [std::os::unix::fs::symlink, fs::hard_link];
        for link in links {
            fs::remove_file(&scratch).unwrap();
            link(precious.clone(), scratch.clone()).unwrap();
            assert!(Partial::open(&target, None, 0).is_err());
            assert_eq!(fs::read(&precious).unwrap(), b"precious");
        }
    }

    #[test]
    fn the_successor_of_a_read_only_file_can_be_resumed_until_it_has_the_name() {
        let folder = tempfile::tempdir().unwrap();
        let (target, source) = begun(folder.path(), "file");
        let path = folder.path().join("file");
        fs::write(&path, "theirs").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o440)).unwrap();
        let mode = |name| {
            fs::metadata(folder.path().join(name))
                .unwrap()
                .permissions()
                .mode()
                & 0o777
        };
        let commit = |replace| {
            let partial = Partial::open(&target, Some(&source), 4).unwrap().unwrap();
            partial.commit(None, replace)
        };
        commit(Replace::Never).unwrap_err();
        assert_eq!(mode(".file.ebbtide-part"), 0o640);
        commit(Replace::Allowed).unwrap();
        assert_eq!(mode("file"), 0o440);
    }
}
