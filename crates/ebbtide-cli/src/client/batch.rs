//! Runs many transfers at once within a budget, and keeps the record of how each ended.

use std::cell::{OnceCell, RefCell};
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::pin::pin;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Serialize;
use tokio::time::timeout;

use super::Url;
use super::report::Report;
use super::session::Session;
use crate::args::{ClientArgs, CommonArgs};
use crate::error::{Error, Kind, Result};
use crate::files::{self, Replace};
use crate::protocol::{Entry, EntryKind};
use crate::signals::Stop;
use crate::{console, limits, units};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    Downloaded,
    Uploaded,
    Resumed,
    /// The other side has a file of the same size and time.
    Skipped,
    /// Neither a file nor a folder that can be copied.
    Ignored,
    Differs,
    Failed,
}

#[derive(Serialize)]
struct Record {
    url: String,
    path: String,
    bytes: u64,
    status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

pub(super) trait Job: Sized {
    fn load(&self) -> Load;

    /// The names that the report has for it, if it copies anything.
    fn names(&self) -> Option<(Url, PathBuf)>;
}

/// How much of the budget a job takes while it runs.
pub(super) enum Load {
    /// Goes first, so that the queue of files never runs dry while a listing is on its way.
    Folder,
    File(Option<u64>),
}

pub(super) struct Batch {
    pub(super) session: Session,
    pub(super) replace: Replace,
    records: RefCell<Vec<Record>>,

    /// A failure that shows that the jobs still waiting would fail too.
    halted: OnceCell<Error>,
    /// What the smallest file counts, which sets how many are open at once.
    least_weight: u64,
}

impl Batch {
    pub(super) fn new(client: &ClientArgs, common: &CommonArgs, force: bool) -> Result<Self> {
        // Each file takes up to three descriptors.
        let files = (files::raise_open_limit() / 4).clamp(1, limits::FILES_IN_FLIGHT);
        Ok(Self {
            session: Session::new(client, common)?,
            replace: Replace::if_forced(force),
            records: RefCell::default(),

            halted: OnceCell::new(),
            least_weight: limits::BYTES_IN_FLIGHT / files,
        })
    }

    /// Runs `jobs`, and the further jobs that each of them returns.
    pub(super) async fn run<J: Job>(
        &self,
        jobs: Vec<J>,
        work: impl AsyncFn(J) -> Vec<J>,
    ) -> Result<()> {
        let work = &work;
        let (mut waiting, mut running, mut load) =
            (VecDeque::from(jobs), FuturesUnordered::new(), 0);
        loop {
            while load < limits::BYTES_IN_FLIGHT
                && self.halted.get().is_none()
                && let Some(job) = waiting.pop_front()
            {
                let weight = self.least_weight.max(match job.load() {
                    Load::Folder => limits::LISTING_WEIGHT,
                    Load::File(size) => size.unwrap_or(u64::MAX).min(limits::LARGE_FILE),
                });
                load += weight;
                running.push(async move { (work(job).await, weight) });
            }
            let Some((further, weight)) = running.next().await else {
                if let Some(cause) = self.halted.get() {
                    for (url, path) in waiting.iter().filter_map(J::names) {
                        self.record(&url, &path, 0, Err(cause.clone()));
                        self.session.budget.check().map_err(|_| cause.clone())?;
                    }
                }
                return Ok(());
            };
            load -= weight;
            self.session.budget.check()?;
            for job in further {
                match job.load() {
                    Load::Folder => waiting.push_front(job),
                    Load::File(_) => waiting.push_back(job),
                }
            }
        }
    }

    /// Decides about an entry of a tree, given what the other side has under its name. Returns
    /// whether to copy it, and records why not.
    pub(super) fn needs_copy(
        &self,
        url: &Url,
        path: &Path,
        original: &Entry,
        copy: Option<&Entry>,
    ) -> bool {
        // A file's record holds both names. A folder's job, its files and its time each keep them.
        let text = url.to_string().len() + path.as_os_str().len();
        let (budget, folders) = (
            &self.session.budget,
            usize::from(original.kind == EntryKind::Folder),
        );
        budget.charge(folders, text * (1 + 2 * folders));
        if budget.check().is_err() {
            return false;
        }
        let outcome = match (original.kind, copy) {
            // It could lead back up the tree, and so never end.
            (EntryKind::Folder, _) if original.link => {
                self.ignore(url, path, "a link to a folder");
                return false;
            }
            (EntryKind::Folder, _) | (_, None) => return true,
            (_, Some(copy)) if copy.is_copy_of(original) => Ok(Status::Skipped),
            _ if self.replace == Replace::Allowed => return true,
            _ => Err(Error::new(
                Kind::Exists,
                format!(
                    "{} differs from {url} in size or time; add --force to replace the copy",
                    path.display()
                ),
            )),
        };
        self.record(url, path, 0, outcome);
        false
    }

    pub(super) fn ignore(&self, url: &Url, path: &Path, what: &str) {
        console::warn(format_args!(
            "leaving out {}, which is {what}",
            path.display()
        ));
        self.record(url, path, 0, Ok(Status::Ignored));
    }

    pub(super) fn record(&self, url: &Url, path: &Path, bytes: u64, outcome: Result<Status>) {
        let status = match &outcome {
            Ok(status) => *status,
            Err(error) if error.kind == Kind::Exists => Status::Differs,
            Err(error) => {
                if matches!(
                    error.kind,
                    Kind::DiskFull | Kind::Timeout | Kind::Interrupted
                ) {
                    self.halted.get_or_init(|| error.clone());
                }
                Status::Failed
            }
        };
        if console::is_verbose() {
            let word = serde_json::json!(status);
            console::detail(format_args!(
                "{} {}",
                word.as_str().unwrap_or_default(),
                path.display()
            ));
        }
        if let Err(error) = &outcome {
            self.session.budget.charge(0, error.message.capacity());
        }
        let (url, path) = (url.to_string(), path.to_string_lossy().into_owned());
        self.records.borrow_mut().push(Record {
            url,
            path,
            bytes,
            status,
            error: outcome.err(),
        });
    }

    async fn until_stopped(&self, command: impl Future<Output = Result<()>>) -> Result<()> {
        let (mut command, mut stop) = (pin!(command), Stop::listen()?);
        tokio::select! {
            outcome = &mut command => return outcome,
            () = stop.requested() => self.session.interruption.cancel(),
        }
        // Each file now fails, and so gets its place in the report.
        let _ = timeout(limits::CLOSE_TIMEOUT, command).await;
        Err(Error::interrupted())
    }

    /// Runs the whole command until it ends or is interrupted, and reports.
    pub(super) async fn conclude(&self, command: impl Future<Output = Result<()>>) -> Result<()> {
        #[derive(Serialize)]
        struct Answer<'a> {
            #[serde(flatten)]
            report: &'a Report,
            files: &'a [Record],
        }

        let outcome = self.until_stopped(command).await;
        let files = self.records.take();
        self.session.progress.hide();
        let failure = outcome.err().or_else(|| verdict(&files));
        let report = Report::new(&self.session.progress, self.session.usage(), failure);
        #[cfg(feature = "plugins")]
        if report.ok {
            crate::trust::settle().await;
        }
        self.session.close().await;
        console::json(&Answer {
            report: &report,
            files: &files,
        })?;
        if let Some(error) = report.error {
            return Err(error);
        }
        console::note(format_args!("{}, {}", tally(&files), report.summary()));
        Ok(())
    }
}

/// One cause is the command's error. Several are each printed, and then summed up.
fn verdict(records: &[Record]) -> Option<Error> {
    let errors: Vec<&Error> = records
        .iter()
        .filter_map(|record| record.error.as_ref())
        .collect();
    let first = *errors.first()?;
    if errors.iter().all(|error| error.message == first.message) {
        return Some(first.clone());
    }
    errors
        .iter()
        .take(limits::FAILURES_SHOWN)
        .for_each(|error| console::error(error));
    let remedy = match errors.iter().all(|error| error.kind == Kind::Exists) {
        true => "add --force to replace what differs",
        false => "run this again once the causes are fixed",
    };
    let message = format!(
        "{} of {} files were not copied; {remedy}",
        errors.len(),
        records.len()
    );
    Some(Error::new(first.kind, message))
}

/// `3 files (1 resumed, 1 up to date)`.
fn tally(records: &[Record]) -> String {
    let notable = [
        (Status::Resumed, "resumed"),
        (Status::Skipped, "up to date"),
        (Status::Ignored, "left out"),
    ];
    let remarks: Vec<String> = notable
        .into_iter()
        .map(|(status, word)| {
            (
                records
                    .iter()
                    .filter(|record| record.status == status)
                    .count(),
                word,
            )
        })
        .filter(|(count, _)| *count > 0)
        .map(|(count, word)| format!("{count} {word}"))
        .collect();
    let files = units::count(records.len(), "file");
    if remarks.is_empty() {
        files
    } else {
        format!("{files} ({})", remarks.join(", "))
    }
}

/// Notices a file that keeps moving bytes without coming nearer to its end.
#[derive(Default)]
pub(super) struct Setbacks {
    /// The last attempt's offset, and the bytes moved before it.
    last: Option<(u64, u64)>,
    /// Attempts that began behind the one before.
    restarts: u32,
    /// Attempts in a row whose bytes were all for nothing.
    standstills: u32,
}

impl Setbacks {
    /// An attempt starts at `offset`, after earlier ones have `moved` that many bytes.
    pub(super) fn check(&mut self, what: impl Display, offset: u64, moved: u64) -> Result<()> {
        if let Some((last_offset, moved_before)) = self.last.replace((offset, moved)) {
            match offset.cmp(&last_offset) {
                Ordering::Less => self.restarts += 1,
                Ordering::Equal => self.standstills += u32::from(moved > moved_before),
                Ordering::Greater => self.standstills = 0,
            }
        }
        if self.restarts.max(self.standstills) < limits::ATTEMPTS {
            return Ok(());
        }
        let message =
            format!("{what} keeps changing or breaking off; run this again once it is at rest");
        Err(Error::new(Kind::Changed, message))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use clap::Parser;

    use super::*;
    use crate::args::{Cli, Command};
    use crate::protocol::Timestamp;

    impl Job for &Url {
        fn load(&self) -> Load {
            Load::File(None)
        }

        fn names(&self) -> Option<(Url, PathBuf)> {
            Some((Url::clone(self), "job".into()))
        }
    }

    fn batch() -> (Batch, Url) {
        let cli = Cli::parse_from(["ebbtide", "get", "localhost/", "--insecure"]);
        let Command::Get(mut args) = cli.command else {
            panic!("another command");
        };
        let batch = Batch::new(&args.client, &args.common, false).unwrap();
        (batch, args.urls.remove(0))
    }

    fn attempts_allowed(offset: impl Fn(u64) -> u64) -> usize {
        let mut setbacks = Setbacks::default();
        (0..100)
            .take_while(|attempt| setbacks.check("", offset(*attempt), *attempt).is_ok())
            .count()
    }

    #[test]
    fn only_a_transfer_that_gets_nowhere_is_given_up() {
        assert_eq!(attempts_allowed(|attempt| attempt / 3), 100);
        assert_eq!(attempts_allowed(|_| 7), 5);
        assert_eq!(attempts_allowed(|attempt| attempt % 2), 10);
    }

    #[tokio::test]
    async fn files_that_a_full_disk_keeps_from_starting_are_reported() {
        let (batch, url) = batch();
        let started = Cell::new(0);
        let fail = async |url| {
            started.set(started.get() + 1);
            let full = Error::new(Kind::DiskFull, "the disk is full");
            batch.record(url, Path::new("job"), 0, Err(full));
            Vec::new()
        };
        batch.run(vec![&url; 100], fail).await.unwrap();
        let records = batch.records.take();
        assert!(started.get() < 100 && records.len() == 100);
        assert_eq!(verdict(&records).unwrap().message, "the disk is full");
    }

    #[tokio::test]
    async fn entries_that_need_no_copy_count_toward_the_size_of_a_tree() {
        let (batch, url) = batch();
        let entry = Entry::new("same".as_ref(), EntryKind::File, 0, Timestamp::new(0, 0));
        let list = async |url| {
            assert!(!batch.needs_copy(url, Path::new("same"), &entry, Some(&entry)));
            Vec::new()
        };
        batch.session.budget.charge(0, limits::TREE_BYTES - 30);
        batch.run(vec![&url], &list).await.unwrap();
        let refusal = batch.run(vec![&url], &list).await.unwrap_err();
        assert_eq!(refusal.kind, Kind::Protocol);
    }

    #[tokio::test]
    async fn a_servers_words_in_errors_count_toward_the_size_of_a_tree() {
        let (batch, url) = batch();
        batch
            .session
            .budget
            .charge(0, limits::TREE_BYTES - 1_000_000);
        let fail = async |url| {
            let error = Error::new(Kind::Http, "a".repeat(60_000));
            batch.record(url, Path::new("job"), 0, Err(error));
            Vec::new()
        };
        let refusal = batch.run(vec![&url; 100], fail).await.unwrap_err();
        assert_eq!(
            (refusal.kind, batch.records.take().len()),
            (Kind::Protocol, 17)
        );
    }

    /// A file of some size, or else a folder.
    impl Job for Option<u64> {
        fn load(&self) -> Load {
            self.map_or(Load::Folder, |size| Load::File(Some(size)))
        }

        fn names(&self) -> Option<(Url, PathBuf)> {
            None
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_larger_the_jobs_the_fewer_run_at_once() {
        let (batch, _) = batch();
        let descriptors = files::raise_open_limit();
        for (job, most) in [
            (Some(0), 512),
            (None, 128),
            (Some(1 << 20), 32),
            (Some(1 << 40), 8),
        ] {
            let (running, peak) = (Cell::new(0), Cell::new(0));
            let work = async |_| {
                running.set(running.get() + 1);
                peak.set(peak.get().max(running.get()));
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                running.set(running.get() - 1);
                Vec::new()
            };
            batch.run(vec![job; 1000], work).await.unwrap();
            assert_eq!(peak.get(), u64::min(most, descriptors / 4));
        }
    }
}
