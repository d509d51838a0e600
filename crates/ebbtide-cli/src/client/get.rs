//! The `get` command: where each URL goes, and the walk of a remote tree.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use cap_std::fs::Dir;

use super::Url;
use super::batch::{Batch, Job, Load};
use super::download::{Download, Sink};
use super::progress::Meter;
use crate::args::GetArgs;
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace, Target, blocking, folder};
use crate::protocol::{Entry, EntryKind, Timestamp};
use crate::{console, limits};

pub(crate) async fn run(args: GetArgs) -> Result<()> {
    let stream = open_stream(&args)?;
    let destinations = match &stream {
        Some((shown, _)) => vec![shown.clone(); args.urls.len()],
        None => destinations(&args)?,
    };
    let names_the_file = !args.recursive && args.output.as_ref() == destinations.first();
    let batch = Batch::new(&args.client, &args.common, args.force)?;
    let get = Get {
        batch: &batch,
        expects_file: stream.is_none() && !names_the_file,
        folder_times: RefCell::default(),
    };
    let wanted = args.urls.iter().cloned().zip(destinations);
    let command = async {
        if let Some((_, file)) = &stream {
            // One after another, and none after a failure, since nothing marks where one ends.
            let mut outcome: Result<()> = Ok(());
            for (url, shown) in wanted {
                if let Err(cause) = &outcome {
                    batch.record(&url, &shown, 0, Err(cause.clone()));
                    continue;
                }
                let sink = Sink::Stream(file.clone());
                outcome = get.file(FileJob::new(&batch, url, shown, sink)).await;
            }
            return outcome;
        }
        let jobs = wanted.filter_map(|(url, path)| match args.recursive {
            true => Some(Step::Folder(Box::new(FolderJob {
                url: url.as_folder(),
                shown: path,
                root: None,
                path: PathBuf::new(),
            }))),
            false => get.plan_file(url, path).map(|job| Step::File(job.into())),
        });
        batch
            .run(jobs.collect(), async |step| get.step(step).await)
            .await?;
        get.restore_folder_times().await;
        Ok(())
    };
    batch.conclude(command).await
}

/// Stdout, or a pipe or device that `-o` names, which must be written to and never replaced.
fn open_stream(args: &GetArgs) -> Result<Option<(PathBuf, Arc<File>)>> {
    let Some(path) = &args.output else {
        return Ok(None);
    };
    let is_stdout = path.as_os_str() == "-" || path == Path::new("/dev/stdout");
    if !is_stdout && !fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return Ok(None);
    }
    if args.recursive {
        return Err(Error::usage(
            "-r cannot write to a stream; give -o a folder",
        ));
    }
    if is_stdout && console::wants_json() {
        return Err(Error::usage(
            "--json and -o - both want stdout; drop one of them",
        ));
    }
    let (shown, file) = match is_stdout {
        true => (
            Path::new("stdout"),
            io::stdout().as_fd().try_clone_to_owned().map(File::from),
        ),
        false => (path.as_path(), File::options().write(true).open(path)),
    };
    let file = file.map_err(|error| Error::file("write", shown, &error))?;
    Ok(Some((shown.to_owned(), Arc::new(file))))
}

/// Names come from the command line alone: neither a redirect nor a header can choose one.
fn destinations(args: &GetArgs) -> Result<Vec<PathBuf>> {
    let parent = args.output.clone().unwrap_or_default();
    let names_folder = parent.as_os_str().as_bytes().ends_with(b"/") || parent.is_dir();
    if args.output.is_some() && args.urls.len() == 1 && (args.recursive || !names_folder) {
        return Ok(vec![parent]);
    }
    let mut seen = HashSet::new();
    let mut paths = Vec::new();
    for url in &args.urls {
        let name = default_name(url, args.recursive)?;
        if !seen.insert(name.clone()) {
            let name = name.display();
            return Err(Error::usage(format!(
                "two URLs would both be saved as {name}; fetch them apart"
            )));
        }
        paths.push(parent.join(name));
    }
    fs::create_dir_all(&parent).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => Error::usage("with several URLs, -o must name a folder"),
        _ => Error::file("create", &parent, &error),
    })?;
    Ok(paths)
}

fn default_name(url: &Url, recursive: bool) -> Result<OsString> {
    if url.is_folder() && !recursive {
        return Err(Error::usage(format!(
            "{url} names a folder; add -r, or save its page with -o FILE"
        )));
    }
    // A whole site gets a folder of its own, so that it cannot drop dotfiles into the current one.
    Some(url.name().unwrap_or_else(|| url.origin.host.clone().into()))
        .filter(|name| folder::is_plain_name(name))
        .ok_or_else(|| {
            Error::usage(format!(
                "{url} does not end in a usable name; give one with -o"
            ))
        })
}

enum Step {
    Folder(Box<FolderJob>),
    File(Box<FileJob>),
    Listed(ListedFile),
}

impl Job for Step {
    fn load(&self) -> Load {
        match self {
            Self::Folder(_) => Load::Folder,
            Self::File(_) => Load::File(None),
            Self::Listed(file) => Load::File(Some(file.size)),
        }
    }

    fn names(&self) -> Option<(Url, PathBuf)> {
        Some(match self {
            Self::Folder(job) => (job.url.clone(), job.shown.clone()),
            Self::File(job) => (job.url.clone(), job.shown.clone()),
            Self::Listed(file) => file.parent.names_of(&file.name),
        })
    }
}

struct FolderJob {
    url: Url,
    shown: PathBuf,
    /// The top of the copy, which is made only once the server has answered.
    root: Option<Arc<Dir>>,
    path: PathBuf,
}

struct FileJob {
    url: Url,
    shown: PathBuf,
    sink: Sink,
    meter: Arc<Meter>,
}

impl FileJob {
    fn new(batch: &Batch, url: Url, shown: PathBuf, sink: Sink) -> Self {
        Self {
            url,
            shown,
            sink,
            meter: batch.session.progress.meter(None),
        }
    }
}

/// A folder that has been listed, and made in the copy.
struct Parent {
    url: Url,
    shown: PathBuf,
    target: Target,
}

impl Parent {
    fn names_of(&self, name: &OsStr) -> (Url, PathBuf) {
        (self.url.child(name), self.shown.join(name))
    }

    fn target_of(&self, name: &OsStr) -> Target {
        Target {
            root: self.target.root.clone(),
            path: self.target.path.join(name),
        }
    }
}

/// A million of these may wait, so their paths are put together only when their turn comes.
struct ListedFile {
    parent: Rc<Parent>,
    name: Box<OsStr>,
    size: u64,
    replace: Replace,
    meter: Arc<Meter>,
}

impl From<ListedFile> for FileJob {
    fn from(file: ListedFile) -> Self {
        let (url, shown) = file.parent.names_of(&file.name);
        let sink = Sink::File(file.parent.target_of(&file.name), file.replace);
        Self {
            url,
            shown,
            sink,
            meter: file.meter,
        }
    }
}

struct Get<'a> {
    batch: &'a Batch,
    expects_file: bool,
    /// Set last, since every file that arrives moves its folder's time.
    folder_times: RefCell<Vec<(Target, Timestamp)>>,
}

impl Get<'_> {
    /// Refuses a file that is in the way before anything is fetched or touched.
    fn plan_file(&self, url: Url, shown: PathBuf) -> Option<FileJob> {
        let located = files::check_vacant(&shown, self.batch.replace).and_then(|()| {
            files::locate(&shown).map_err(|error| Error::file("write", &shown, &error))
        });
        let (folder, name) = located
            .map_err(|error| self.batch.record(&url, &shown, 0, Err(error)))
            .ok()?;
        let sink = Sink::File(
            Target {
                root: folder.into(),
                path: name.into(),
            },
            self.batch.replace,
        );
        Some(FileJob::new(self.batch, url, shown, sink))
    }

    async fn step(&self, step: Step) -> Vec<Step> {
        match step {
            // The batch has recorded a failure, and the other files go on.
            Step::File(job) => drop(self.file(*job).await),
            Step::Listed(file) => drop(self.file(file.into()).await),
            Step::Folder(job) => match self.folder(&job).await {
                Ok(steps) => return steps,
                Err(error) => self.batch.record(&job.url, &job.shown, 0, Err(error)),
            },
        }
        Vec::new()
    }

    async fn file(&self, job: FileJob) -> Result<()> {
        let FileJob {
            url,
            shown,
            sink,
            meter,
        } = job;
        let download = Download {
            url: &url,
            sink,
            shown: &shown,
            meter: &meter,
            expects_file: self.expects_file,
        };
        let outcome = download.run(&self.batch.session).await;
        self.batch
            .record(&url, &shown, meter.moved(), outcome.clone());
        outcome.map(drop)
    }

    async fn folder(&self, job: &FolderJob) -> Result<Vec<Step>> {
        if job.path.iter().count() > limits::TREE_DEPTH {
            let message = format!(
                "{} lies over {} folders deep; fetch it by itself",
                job.url,
                limits::TREE_DEPTH
            );
            return Err(Error::new(Kind::Protocol, message));
        }
        let entries = match self.batch.session.list(&job.url).await {
            Err(error) if error.kind == Kind::NotFound && job.root.is_none() => {
                let message = format!("{error}, or drop -r if it names a file");
                return Err(Error::new(error.kind, message));
            }
            listed => listed?,
        };
        let (root, shown, path) = (job.root.clone(), job.shown.clone(), job.path.clone());
        let surveyed = blocking(move || survey(root, &shown, &path, entries));
        let (root, entries) = self
            .batch
            .session
            .progress
            .excused(surveyed)
            .await
            .map_err(|error| match error.kind() {
                io::ErrorKind::AlreadyExists => Error::new(
                    Kind::Io,
                    format!(
                        "{} is in the way of a folder; move it aside",
                        job.shown.display()
                    ),
                ),
                _ => Error::file("write into", &job.shown, &error),
            })?;

        let target = Target {
            root,
            path: job.path.clone(),
        };
        let parent = Rc::new(Parent {
            url: job.url.clone(),
            shown: job.shown.clone(),
            target,
        });
        let plan =
            |(entry, copy): (Entry, Option<Entry>)| self.plan(&parent, &entry, copy.as_ref());
        let mut steps = Vec::new();
        steps.extend(entries.into_iter().filter_map(plan));
        Ok(steps)
    }

    fn plan(&self, parent: &Rc<Parent>, entry: &Entry, copy: Option<&Entry>) -> Option<Step> {
        // Spelling out the paths of a tree that is already too large would only take time.
        self.batch.session.budget.check().ok()?;
        let name = entry.name();
        let (url, shown) = parent.names_of(&name);
        if !self.batch.needs_copy(&url, &shown, entry, copy) {
            return None;
        }
        Some(match entry.kind {
            EntryKind::File => Step::Listed(ListedFile {
                parent: parent.clone(),
                name: name.into(),
                size: entry.size,
                replace: copy.map_or(Replace::Never, |_| self.batch.replace),
                meter: self.batch.session.progress.meter(Some(entry.size)),
            }),
            EntryKind::Folder => {
                let target = parent.target_of(&name);
                let (root, path) = (Some(target.root.clone()), target.path.clone());
                self.folder_times
                    .borrow_mut()
                    .push((target, entry.modified));
                Step::Folder(Box::new(FolderJob {
                    url: url.as_folder(),
                    shown,
                    root,
                    path,
                }))
            }
        })
    }

    async fn restore_folder_times(&self) {
        let times = self.folder_times.take();
        blocking(move || {
            for (Target { root, path }, time) in times {
                // Only its owner may date a folder, and no later run depends on it.
                if let Err(error) = folder::set_modified(&root, &path, time) {
                    console::detail(Error::file("set the time of", &path, &error));
                }
            }
        })
        .await;
    }
}

/// Each entry of a remote folder, with what the copy has under that name.
type Pairs = Vec<(Entry, Option<Entry>)>;

/// Makes the copy's folder, and looks at what it already holds.
fn survey(
    root: Option<Arc<Dir>>,
    shown: &Path,
    path: &Path,
    entries: Vec<Entry>,
) -> io::Result<(Arc<Dir>, Pairs)> {
    let root = match root {
        Some(root) => root,
        None => {
            fs::create_dir_all(shown)?;
            Arc::new(Dir::open_ambient_dir(shown, cap_std::ambient_authority())?)
        }
    };
    root.create_dir_all(path)?;
    let here = root.open_dir(folder::or_dot(path))?;
    let pair = |entry: Entry| {
        let name = entry.name();
        let copy = here
            .symlink_metadata(&name)
            .ok()
            .map(|found| folder::entry(&name, &found));
        (entry, copy)
    };
    Ok((root, entries.into_iter().map(pair).collect()))
}
