//! The `put` command: one file, or the walk of a local tree.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cap_std::fs::Dir;
use http::{HeaderMap, StatusCode, header};

use super::Url;
use super::batch::{Batch, Job, Load};
use super::progress::Meter;
use super::upload::Upload;
use crate::args::PutArgs;
use crate::error::{Error, Result};
use crate::files::{self, FileId, blocking, folder};
use crate::protocol::{self, Body, Entry, EntryKind, Timestamp};

pub(crate) async fn run(args: PutArgs) -> Result<()> {
    let batch = Batch::new(&args.client, &args.common, args.force)?;
    batch.conclude(put(&batch, &args)).await
}

async fn put(batch: &Batch, args: &PutArgs) -> Result<()> {
    let shown = args.path.clone();
    let unreadable = |error| Error::file("read", &args.path, &error);
    let found = fs::metadata(&shown).map_err(unreadable)?;
    let (root, first) = if !found.is_dir() {
        let (folder, name) = files::locate(&shown).map_err(unreadable)?;
        let url = match args.url.is_folder() {
            true => args.url.child(shown.file_name().unwrap_or(&name)),
            false => args.url.clone(),
        };
        let work = Work::File(found.len(), batch.session.progress.meter(Some(found.len())));
        (
            folder.into(),
            Step {
                url,
                shown,
                path: name.into(),
                work,
            },
        )
    } else if args.recursive {
        let root = folder::open(&shown)?;
        (
            root,
            Step {
                url: args.url.as_folder(),
                shown,
                path: PathBuf::new(),
                work: Work::Folder { exists: false },
            },
        )
    } else {
        return Err(Error::usage(format!(
            "{} is a folder; add -r",
            shown.display()
        )));
    };
    let key = args.common.key.as_ref().or(args.common.cert.as_ref());
    let secrets = key.into_iter().chain(&args.common.token_file).cloned();
    #[cfg(feature = "plugins")]
    let secrets = secrets.chain(crate::trust::token_files());
    let put = Put {
        batch,
        root,
        secrets: secrets.filter_map(|path| files::id_at(&path)).collect(),
        folder_times: RefCell::default(),
    };
    batch
        .run(vec![first], async |step| put.step(step).await)
        .await?;
    batch
        .run(put.folder_times.take(), async |step| put.step(step).await)
        .await
}

struct Step {
    url: Url,
    shown: PathBuf,
    /// Relative to the root.
    path: PathBuf,
    work: Work,
}

enum Work {
    /// `exists` if the server is known to have the folder.
    Folder {
        exists: bool,
    },
    File(u64, Arc<Meter>),
    FolderTime(Timestamp),
}

impl Job for Step {
    fn load(&self) -> Load {
        match self.work {
            Work::Folder { .. } => Load::Folder,
            Work::File(size, _) => Load::File(Some(size)),
            Work::FolderTime(_) => Load::File(Some(0)),
        }
    }

    fn names(&self) -> Option<(Url, PathBuf)> {
        (!matches!(self.work, Work::FolderTime(_))).then(|| (self.url.clone(), self.shown.clone()))
    }
}

struct Put<'a> {
    batch: &'a Batch,
    root: Arc<Dir>,
    /// This command's own key and token file, which the server would offer to its other clients.
    secrets: Arc<[FileId]>,
    /// Set last, since every file that arrives moves its folder's time.
    folder_times: RefCell<Vec<Step>>,
}

impl Put<'_> {
    async fn step(&self, step: Step) -> Vec<Step> {
        let Step {
            url,
            shown,
            path,
            work,
        } = &step;
        let further = match work {
            Work::Folder { exists } => self.folder(&step, *exists).await,
            Work::FolderTime(time) => self.make_folder(url, Some(*time)).await.map(|_| Vec::new()),
            Work::File(_, meter) => {
                let upload = Upload {
                    root: &self.root,
                    path,
                    shown,
                    url,
                    replace: self.batch.replace,
                    meter,
                };
                let outcome = upload.run(&self.batch.session).await;
                self.batch.record(url, shown, meter.moved(), outcome);
                Ok(Vec::new())
            }
        };
        further
            .map_err(|error| self.batch.record(url, shown, 0, Err(error)))
            .unwrap_or_default()
    }

    async fn folder(&self, step: &Step, exists: bool) -> Result<Vec<Step>> {
        let (root, path, secrets) = (self.root.clone(), step.path.clone(), self.secrets.clone());
        let listed = self
            .batch
            .session
            .progress
            .excused(blocking(move || folder::list(&root, &path, &secrets)));
        let contents = listed
            .await
            .map_err(|error| Error::file("read", &step.shown, &error))?;
        let is_new = !exists && self.make_folder(&step.url, None).await?;
        let theirs = if is_new {
            Vec::new()
        } else {
            self.batch.session.list(&step.url).await?
        };
        // Those that the server has listed have been counted.
        let unlisted = contents.entries.len().saturating_sub(theirs.len());
        self.batch.session.budget.charge(unlisted, 0);
        let theirs: HashMap<OsString, Entry> = theirs
            .into_iter()
            .map(|entry| (entry.name(), entry))
            .collect();

        let ignore = |names: &[OsString], what| {
            for name in names {
                self.batch
                    .ignore(&step.url.child(name), &step.shown.join(name), what);
            }
        };
        ignore(
            &contents.left_out,
            "a pipe, a device, or a link that is broken or leads outside",
        );
        ignore(&contents.withheld, "this command's own key or token file");
        let plan = |entry: &Entry| self.plan(step, entry, theirs.get(&entry.name()));
        Ok(contents.entries.iter().filter_map(plan).collect())
    }

    fn plan(&self, parent: &Step, entry: &Entry, copy: Option<&Entry>) -> Option<Step> {
        let name = entry.name();
        let (url, shown) = (parent.url.child(&name), parent.shown.join(&name));
        if !self.batch.needs_copy(&url, &shown, entry, copy) {
            return None;
        }
        let step = |url, work| Step {
            url,
            shown: shown.clone(),
            path: parent.path.join(Path::new(&name)),
            work,
        };
        Some(match entry.kind {
            EntryKind::File => step(
                url,
                Work::File(
                    entry.size,
                    self.batch.session.progress.meter(Some(entry.size)),
                ),
            ),
            EntryKind::Folder => {
                self.folder_times
                    .borrow_mut()
                    .push(step(url.as_folder(), Work::FolderTime(entry.modified)));
                let exists = copy.is_some_and(|copy| copy.kind == EntryKind::Folder);
                step(url.as_folder(), Work::Folder { exists })
            }
        })
    }

    /// Returns whether the folder is new.
    async fn make_folder(&self, url: &Url, modified: Option<Timestamp>) -> Result<bool> {
        let session = &self.batch.session;
        let mut headers = HeaderMap::from_iter([(header::CONTENT_LENGTH, 0.into())]);
        headers.extend(modified.map(|time| (protocol::MODIFIED, protocol::value(time))));
        let attempt = async || match session.put(url, headers.clone(), Body::default()).await? {
            reply if reply.status.is_success() => Ok(reply.status == StatusCode::CREATED),
            reply => Err(reply.refusal().await),
        };
        session.persist(attempt).await
    }
}
