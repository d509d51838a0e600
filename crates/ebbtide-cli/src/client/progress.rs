//! Counts payload as it moves: for the bar, for the report, and to tell when a transfer is stuck.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep_until};

use crate::console;

pub(crate) struct Progress {
    bar: ProgressBar,
    started: Instant,
    state: Mutex<State>,
}

struct State {
    bytes: u64,
    last_byte: Option<Instant>,
    longest_stall: Duration,
    last_sign_of_life: Instant,
    /// Waits under way that are no fault of the network.
    excuses: usize,
}

impl Progress {
    pub(crate) fn new() -> Arc<Self> {
        let started = Instant::now();
        let state = State {
            bytes: 0,
            last_byte: None,
            longest_stall: Duration::ZERO,
            last_sign_of_life: started,
            excuses: 0,
        };
        let bar = console::progress_bar().with_style(style("{bytes}, {bytes_per_sec}"));
        Arc::new(Self {
            bar,
            started,
            state: state.into(),
        })
    }

    /// Starts counting one file or stream, of `size` bytes if that is known yet.
    pub(crate) fn meter(self: &Arc<Self>, size: Option<u64>) -> Arc<Meter> {
        let meter = Meter {
            progress: self.clone(),
            size: 0.into(),
            position: 0.into(),
            moved: 0.into(),
        };
        meter.restart(size, 0);
        Arc::new(meter)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.lock().bytes
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn longest_stall(&self) -> Duration {
        self.lock().longest_stall
    }

    /// Notes progress that is not payload, such as a listing or an empty file.
    pub(super) fn touch(&self) {
        self.lock().last_sign_of_life = Instant::now();
    }

    /// While the guard lives, the lack of progress is no stall.
    pub(super) fn excuse(&self) -> Excuse<'_> {
        self.lock().excuses += 1;
        Excuse(self)
    }

    /// Awaits local work, which no network can be blamed for.
    pub(super) async fn excused<T>(&self, work: impl Future<Output = T>) -> T {
        let _excuse = self.excuse();
        work.await
    }

    /// Resolves, with the limit, once there has been no progress for that long.
    pub(crate) async fn stalled(&self, limit: Option<Duration>) -> Duration {
        let Some(limit) = limit else {
            return std::future::pending().await;
        };
        loop {
            let now = Instant::now();
            let deadline = match &*self.lock() {
                State {
                    excuses: 0,
                    last_sign_of_life,
                    ..
                } => *last_sign_of_life + limit,
                _ => now + limit,
            };
            if deadline <= now {
                return limit;
            }
            sleep_until(deadline).await;
        }
    }

    pub(crate) fn hide(&self) {
        self.bar.finish_and_clear();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template)
        .expect("the template is well formed")
        .progress_chars("=> ")
}

pub(super) struct Excuse<'a>(&'a Progress);

impl Drop for Excuse<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.excuses -= 1;
        state.last_sign_of_life = Instant::now();
    }
}

/// One file's or stream's share of the [`Progress`].
pub(crate) struct Meter {
    progress: Arc<Progress>,
    size: AtomicU64,
    position: AtomicU64,
    moved: AtomicU64,
}

impl Meter {
    /// An attempt begins at `offset`.
    pub(super) fn restart(&self, size: Option<u64>, offset: u64) {
        let bar = &self.progress.bar;
        if let Some(size) = size {
            let others = bar.length().unwrap_or_else(|| {
                bar.set_style(style(
                    "[{wide_bar}] {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
                ));
                0
            });
            bar.set_length(
                others
                    .saturating_sub(self.size.swap(size, Relaxed))
                    .saturating_add(size),
            );
        }
        let before = self.position.swap(offset, Relaxed);
        if before != offset {
            bar.set_position(bar.position().saturating_sub(before).saturating_add(offset));
            // The jump says nothing about the rate.
            bar.reset_eta();
        }
    }

    pub(crate) fn advance(&self, bytes: usize) {
        let (bytes, now) = (bytes as u64, Instant::now());
        self.position.fetch_add(bytes, Relaxed);
        self.moved.fetch_add(bytes, Relaxed);
        self.progress.bar.inc(bytes);
        let mut state = self.progress.lock();
        if let Some(last) = state.last_byte.replace(now) {
            state.longest_stall = state.longest_stall.max(now - last);
        }
        state.bytes += bytes;
        state.last_sign_of_life = now;
    }

    /// Payload moved by this run, over all attempts.
    pub(crate) fn moved(&self) -> u64 {
        self.moved.load(Relaxed)
    }
}
