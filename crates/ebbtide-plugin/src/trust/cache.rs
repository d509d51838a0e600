//! What a peer keeps on disk: plugins, the roots and links that it has seen, and evidence.
//!
//! Each file is replaced whole, so a crash leaves the old one or the new. Several processes may
//! share a cache.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::evidence::{Offence, take_turns};
use super::limits::{CACHE_FILE_BYTES, CACHED_DENIALS, CACHED_PLUGINS, CACHED_ROOTS};
use super::{Digest, Name, PublicKey};
use crate::internal::{Document, Evidence, FormatError, Link, Package, Root, Signed};

const PLUGINS: &str = "plugins";
const ROOTS: &str = "roots";
const LINKS: &str = "links";
const EVIDENCE: &str = "evidence";
const DENIALS: &str = "denials";
const REFRESHES: &str = "refreshes";

/// A folder of plugins and of what their validators have signed. It vouches for nothing: a
/// [`Verifier`](super::Verifier) checks what comes out of it.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

/// Why a cache cannot be used.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// A file cannot be read or written.
    #[error("cannot use the cache file {}: {}", .0.display(), .1)]
    Io(PathBuf, Arc<io::Error>),
    /// A file is damaged, and has been renamed so that it can be made again.
    #[error("the cache file {} is damaged, and has been set aside ({})", .0.display(), .1)]
    Damaged(PathBuf, String),
    /// A later build wrote the file, which is left alone.
    #[error("the cache file {} has format version {}, which is too new", .0.display(), .1)]
    Version(PathBuf, u32),
}

type Result<T> = std::result::Result<T, CacheError>;

/// One validator's latest roots, oldest first.
#[derive(Default, Serialize, Deserialize)]
struct Roots(Vec<Signed<Root>>);

impl Document for Roots {
    const FORMAT: &'static str = "roots";
}

impl Cache {
    /// Makes the folder if it is missing.
    pub fn open(folder: impl Into<PathBuf>) -> Result<Self> {
        let folder = folder.into();
        for part in [PLUGINS, ROOTS, LINKS, EVIDENCE, DENIALS, REFRESHES] {
            let path = folder.join(part);
            fs::create_dir_all(&path).map_err(failed(&path))?;
        }
        Ok(Self { folder })
    }

    /// The names of the plugins, the last stored first.
    pub fn plugins(&self) -> Result<Vec<Name>> {
        let files = self.list(PLUGINS)?;
        let name = |path: &PathBuf| path.file_stem()?.to_str()?.parse().ok();
        Ok(files.iter().filter_map(name).take(CACHED_PLUGINS).collect())
    }

    /// The plugin called `name`, if the code is still what its proofs are for.
    pub fn package(&self, name: &Name) -> Result<Option<Package>> {
        let path = self.path(PLUGINS, name.as_str());
        let Some(package) = read::<Package>(&path)? else {
            return Ok(None);
        };
        let code = Some(package.binding().code);
        let mut proofs = package.proofs.iter();
        match package.name == *name && proofs.all(|p| p.name == *name && p.check() == Ok(code)) {
            true => Ok(Some(package)),
            false => Err(set_aside(&path, "it no longer matches its proofs".into())),
        }
    }

    /// Stores a plugin in place of any of its name. In a full cache, the oldest makes way.
    pub fn store(&self, package: &Package) -> Result<()> {
        let path = self.path(PLUGINS, package.name.as_str());
        if let Err(newer @ CacheError::Version(..)) = read::<Package>(&path) {
            return Err(newer);
        }
        write(&path, package)?;
        prune(&self.list(PLUGINS)?, CACHED_PLUGINS);
        Ok(())
    }

    /// The latest roots seen of `validator`, oldest first.
    pub fn roots(&self, validator: PublicKey) -> Result<Vec<Signed<Root>>> {
        let roots = read::<Roots>(&self.path_of(ROOTS, validator))?;
        Ok(roots.unwrap_or_default().0)
    }

    /// Remembers a root. If it contradicts one seen before, keeps and returns the evidence.
    pub fn observe_root(&self, root: &Signed<Root>) -> Result<Option<Evidence>> {
        let _lock = self.lock()?;
        let mut roots = self.roots(root.signer())?;
        match roots.binary_search_by_key(&root.epoch, |known| known.epoch) {
            Ok(index) => self.keep_any(Evidence::of_roots(&roots[index], root)),
            Err(index) => {
                roots.insert(index, root.clone());
                roots.drain(..roots.len().saturating_sub(CACHED_ROOTS));
                write(&self.path_of(ROOTS, root.signer()), &Roots(roots)).map(|()| None)
            }
        }
    }

    /// The furthest link seen of `repository`'s log.
    pub fn link(&self, repository: PublicKey) -> Result<Option<Signed<Link>>> {
        read(&self.path_of(LINKS, repository))
    }

    /// Remembers a link. If it contradicts the one seen before, keeps and returns the evidence.
    pub fn observe_link(&self, link: &Signed<Link>) -> Result<Option<Evidence>> {
        let _lock = self.lock()?;
        let known = self.link(link.signer())?;
        if known.as_ref().is_none_or(|known| known.index < link.index) {
            write(&self.path_of(LINKS, link.signer()), link)?;
        }
        self.keep_any(known.and_then(|known| Evidence::of_links(&known, link)))
    }

    /// Keeps evidence that the caller has checked, and says where.
    pub fn keep(&self, evidence: &Evidence) -> Result<PathBuf> {
        let disowned = match evidence {
            Evidence::Spurious(case) => Some(&case.denial.0.name),
            _ => None,
        };
        let path = self.path_of_offence(disowned, evidence.offence());
        if !path.exists() {
            write(&path, evidence)?;
            self.prune_denials()?;
        }
        Ok(path)
    }

    /// All evidence of equivocation and forks.
    pub fn evidence(&self) -> Result<Vec<Evidence>> {
        let files = self.list(EVIDENCE)?;
        let found = files.iter().filter_map(|path| read(path).transpose());
        found.collect()
    }

    pub(super) fn evidence_of(&self, offence: &Offence<'_>) -> Result<Option<Evidence>> {
        let disowned = match offence {
            Offence::Spurious { binding, .. } => Some(&binding.name),
            _ => None,
        };
        read(&self.path_of_offence(disowned, offence.digest()))
    }

    /// How long ago [`Self::mark_refreshed`] was called for `service`, if ever.
    pub fn since_refresh(&self, service: PublicKey) -> Option<Duration> {
        let mark = fs::metadata(self.mark_of(service)).ok()?;
        mark.modified().ok()?.elapsed().ok()
    }

    /// Notes that `service` has just been asked for its news.
    pub fn mark_refreshed(&self, service: PublicKey) -> Result<()> {
        let path = self.mark_of(service);
        let marked = File::create(&path).and_then(|file| file.set_modified(SystemTime::now()));
        marked.map_err(failed(&path))
    }

    fn keep_any(&self, evidence: Option<Evidence>) -> Result<Option<Evidence>> {
        evidence.as_ref().map(|e| self.keep(e)).transpose()?;
        Ok(evidence)
    }

    fn path(&self, part: &str, stem: &str) -> PathBuf {
        self.folder.join(part).join(format!("{stem}.json"))
    }

    fn path_of(&self, part: &str, key: PublicKey) -> PathBuf {
        self.path(part, &hex::encode(key.as_bytes()))
    }

    /// Any developer can disown a binding, and must not push other evidence out that way.
    fn path_of_offence(&self, disowned: Option<&Name>, offence: Digest) -> PathBuf {
        match disowned {
            Some(name) => self.path(DENIALS, &format!("{offence}.{name}")),
            None => self.path(EVIDENCE, &offence.to_string()),
        }
    }

    fn mark_of(&self, service: PublicKey) -> PathBuf {
        self.path_of(REFRESHES, service).with_extension("")
    }

    /// Keeps other threads and processes from undoing an update.
    fn lock(&self) -> Result<File> {
        let path = self.folder.join("lock");
        let locked = File::create(&path).and_then(|file| file.lock().map(|()| file));
        locked.map_err(failed(&path))
    }

    /// The last written first.
    fn list(&self, part: &str) -> Result<Vec<PathBuf>> {
        let folder = self.folder.join(part);
        let entries = fs::read_dir(&folder).map_err(failed(&folder))?;
        let mut files: Vec<_> = (entries.flatten())
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .filter(|(_, path)| path.extension().is_some_and(|ending| ending == "json"))
            .collect();
        files.sort();
        Ok(files.into_iter().rev().map(|(_, path)| path).collect())
    }

    /// Those of cached plugins go last. Within each group owners lose theirs in turn, so that a flood
    /// under one key pushes out only itself.
    fn prune_denials(&self) -> Result<()> {
        let (mut files, cached) = (self.list(DENIALS)?, self.plugins()?);
        if files.len() > CACHED_DENIALS {
            take_turns(&mut files, |path| owner_of_denial(path));
        }
        let name = |path: &Path| -> Option<Name> {
            path.file_stem()?.to_str()?.split_once('.')?.1.parse().ok()
        };
        files.sort_by_cached_key(|path| !name(path).is_some_and(|name| cached.contains(&name)));
        prune(&files, CACHED_DENIALS);
        Ok(())
    }
}

/// Checks no signature, since it reads every denial for each that is added to a full cache.
fn owner_of_denial(path: &Path) -> Option<String> {
    let file = File::open(path).ok()?.take(CACHE_FILE_BYTES);
    let document: serde_json::Value = serde_json::from_reader(io::BufReader::new(file)).ok()?;
    let owner = document.pointer("/content/spurious/denial/signer")?;
    owner.as_str().map(str::to_owned)
}

fn prune(files: &[PathBuf], kept: usize) {
    for path in files.iter().skip(kept) {
        // Another process may have been quicker.
        let _ = fs::remove_file(path);
    }
}

fn failed(path: &Path) -> impl Fn(io::Error) -> CacheError {
    |error| CacheError::Io(path.into(), Arc::new(error))
}

fn read<T: Document>(path: &Path) -> Result<Option<T>> {
    let mut json = Vec::new();
    match File::open(path).and_then(|file| file.take(CACHE_FILE_BYTES).read_to_end(&mut json)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        outcome => outcome.map_err(failed(path))?,
    };
    T::from_json(&json).map(Some).map_err(|error| match error {
        FormatError::Version(version) => CacheError::Version(path.into(), version),
        error => set_aside(path, error.to_string()),
    })
}

fn set_aside(path: &Path, reason: String) -> CacheError {
    match fs::rename(path, path.with_extension("damaged")) {
        Ok(()) => CacheError::Damaged(path.into(), reason),
        Err(error) => failed(path)(error),
    }
}

fn write(path: &Path, document: &impl Document) -> Result<()> {
    let attempt = || {
        let folder = path.parent().unwrap_or(path);
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&document.to_json())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().map_err(failed(path))
}
