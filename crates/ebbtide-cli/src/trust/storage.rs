//! A service's state on disk: a journal of what it has done, and files named by their hash.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use ebbtide_plugin::internal::{Document, FormatError};
use ebbtide_plugin::trust::Digest;

use crate::console;
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace};

/// One document a line. Each is on the disk before anyone hears of it, so a crash can lose only a
/// last line that nobody has seen.
pub(super) struct Journal<T> {
    path: PathBuf,
    file: File,
    /// Of the whole lines.
    length: u64,
    lines: PhantomData<fn(T)>,
}

impl<T: Document> Journal<T> {
    /// Takes the journal in `folder` for this process, and passes each line to `replay`.
    pub(super) fn open(
        folder: &Path,
        mut replay: impl FnMut(T) -> Result<(), String>,
    ) -> Result<Self> {
        let path = folder.join("journal.jsonl");
        let failed = |error| Error::file("use", &path, &error);
        let mut options = File::options();
        let file = options.read(true).append(true).create(true).open(&path);
        let file = file.map_err(failed)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => failed(error),
            TryLockError::WouldBlock => Error::new(
                Kind::Busy,
                format!(
                    "another service is using {}; stop it first",
                    folder.display()
                ),
            ),
        })?;
        sync_folder(folder).map_err(failed)?;

        let (mut reader, mut line, mut length) = (BufReader::new(&file), Vec::new(), 0);
        for number in 1.. {
            line.clear();
            reader.read_until(b'\n', &mut line).map_err(failed)?;
            if !line.ends_with(b"\n") {
                break;
            }
            let document = T::from_json(&line);
            let remedy = match document {
                Err(FormatError::Version(_)) => "upgrade ebbtide",
                _ => "check the folder and the keys, or restore it from a copy",
            };
            let document = document.map_err(|error| error.to_string());
            document.and_then(&mut replay).map_err(|cause| {
                let message = format!(
                    "cannot use line {number} of {}: {cause}; {remedy}",
                    path.display()
                );
                Error::new(Kind::Trust, message)
            })?;
            length += line.len() as u64;
        }
        if !line.is_empty() {
            let path = path.display();
            console::warn(format_args!("dropping the unfinished last line of {path}"));
        }
        file.set_len(length).map_err(failed)?;
        Ok(Self {
            path,
            file,
            length,
            lines: PhantomData,
        })
    }

    /// In bytes.
    pub(super) fn length(&self) -> u64 {
        self.length
    }

    pub(super) fn append(&mut self, documents: &[T]) -> Result<()> {
        let lines = documents
            .iter()
            .map(|d| [d.to_json(), vec![b'\n']].concat());
        let lines: Vec<u8> = lines.flatten().collect();
        // A write that failed may have left part of a line.
        (self.file.set_len(self.length))
            .and_then(|()| self.file.write_all(&lines))
            .and_then(|()| self.file.sync_data())
            .map_err(|error| Error::file("write", &self.path, &error))?;
        self.length += lines.len() as u64;
        Ok(())
    }
}

/// Code and source. A file is stored before the journal names it.
#[derive(Clone)]
pub(super) struct Files(PathBuf);

impl Files {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("files");
        fs::create_dir_all(&path).map_err(|error| Error::file("create", &path, &error))?;
        Ok(Self(path))
    }

    pub(super) fn size(&self) -> u64 {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.flat_map(|e| e.metadata()).map(|m| m.len()).sum()
    }

    pub(super) fn put(&self, content: &[u8]) -> Result<()> {
        let path = self.0.join(Digest::of(content).to_string());
        files::write_whole(&path, content, 0o644, Replace::Allowed)
            .and_then(|()| sync_folder(&self.0))
            .map_err(|error| Error::file("write", &path, &error))
    }

    pub(super) fn get(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.0.join(digest.to_string());
        let content = fs::read(&path).map_err(|error| Error::file("read", &path, &error))?;
        if Digest::of(&content) != digest {
            let message = format!("{} is damaged; restore it from a copy", path.display());
            return Err(Error::new(Kind::Changed, message));
        }
        Ok(content)
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
