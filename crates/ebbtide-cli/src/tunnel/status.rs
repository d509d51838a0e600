//! What a process can say of its tunnels: what carries them, how fast, and what was dropped.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ebbtide::{Connection, PathHealth, PathStats};

use super::lock;
use crate::error::Result;
use crate::{console, limits, signals, transport, units};

/// Why something was dropped.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Dropped {
    MalformedCapsule,
    MalformedPacket,
    ForeignSource,
    Undeliverable,
    TooBig,
    Queued,
    Forged,
    Replayed,
}

/// In the order of [`Dropped`].
const CAUSES: [&str; 8] = [
    "malformed capsules",
    "malformed packets",
    "from a wrong source",
    "undeliverable",
    "too big",
    "from full queues",
    "not authentic",
    "replayed",
];

#[derive(Default)]
pub(crate) struct Status {
    dropped: [AtomicU64; CAUSES.len()],
    connections: Mutex<BTreeMap<usize, Connection>>,
    warnings: Mutex<BTreeMap<String, Instant>>,
}

impl Status {
    /// One that reports on SIGUSR1.
    pub(crate) fn listen() -> Result<Arc<Self>> {
        let (status, mut asked) = (Arc::<Self>::default(), signals::inquiry()?);
        let reporter = status.clone();
        tokio::spawn(async move {
            while asked.recv().await.is_some() {
                reporter.report();
            }
        });
        Ok(status)
    }

    pub(crate) fn count(&self, cause: Dropped, number: usize) {
        self.dropped[cause as usize].fetch_add(number as u64, Relaxed);
    }

    #[cfg(test)]
    pub(crate) fn dropped(&self, cause: Dropped) -> u64 {
        self.dropped[cause as usize].load(Relaxed)
    }

    /// Reports on `connection` too, until it closes.
    pub(crate) fn follow(self: &Arc<Self>, connection: &Connection) {
        let id = connection.stable_id();
        if lock(&self.connections)
            .insert(id, connection.clone())
            .is_none()
        {
            let (status, connection) = (self.clone(), connection.clone());
            tokio::spawn(async move {
                connection.closed().await;
                lock(&status.connections).remove(&id);
                status.count(Dropped::Queued, queue_drops(&connection) as usize);
            });
        }
    }

    /// Warns, unless it has just said the same. A program that retries would flood the log.
    pub(crate) fn warn(&self, line: impl Display) {
        let mut recent = lock(&self.warnings);
        recent.retain(|_, said| said.elapsed() < limits::REPEATED_WARNING);
        recent.entry(line.to_string()).or_insert_with(|| {
            console::warn(line);
            Instant::now()
        });
    }

    /// For the end of a run.
    pub(crate) fn report_drops(&self) {
        if let Some(drops) = self.drops() {
            console::note(drops);
        }
    }

    fn report(&self) {
        for connection in lock(&self.connections).values() {
            let carrier = transport::name(connection);
            for path in connection.paths() {
                console::answer(format_args!(
                    "{} over {carrier}: {}",
                    path.remote,
                    describe(&path)
                ));
            }
        }
        console::answer(self.drops().unwrap_or("dropped: nothing".into()));
    }

    fn drops(&self) -> Option<String> {
        let mut counts = self.dropped.each_ref().map(|count| count.load(Relaxed));
        counts[Dropped::Queued as usize] += lock(&self.connections)
            .values()
            .map(queue_drops)
            .sum::<u64>();
        let parts: Vec<_> = (counts.into_iter().zip(CAUSES))
            .filter(|(count, _)| *count > 0)
            .map(|(count, cause)| format!("{count} {cause}"))
            .collect();
        (!parts.is_empty()).then(|| format!("dropped: {}", parts.join(", ")))
    }
}

fn queue_drops(connection: &Connection) -> u64 {
    let stats = connection.stats();
    stats.datagrams_dropped_sending + stats.datagrams_dropped_receiving
}

fn describe(path: &PathStats) -> String {
    if path.health != PathHealth::Working {
        return format!("path {} gets no answer", path.id);
    }
    let seconds = path.rtt.as_secs_f64().max(1e-6);
    format!(
        "path {}, {:.1} ms, {} sent, {} received, {} packets lost; its congestion window limits \
         sending to {}",
        path.id,
        seconds * 1e3,
        units::size(path.bytes_sent),
        units::size(path.bytes_received),
        path.packets_lost,
        units::rate(path.congestion_window as f64 * 8.0 / seconds),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_repeated_only_after_a_pause() {
        let (status, line) = (Status::default(), "a test's warning");
        // A time that lies ahead stays recent, however slowly this runs.
        let (ahead, long_ago) = (
            Instant::now() + 100 * limits::REPEATED_WARNING,
            Instant::now() - limits::REPEATED_WARNING,
        );
        for (said, is_repeated) in [(ahead, false), (long_ago, true)] {
            lock(&status.warnings).insert(line.into(), said);
            status.warn(line);
            assert_eq!(lock(&status.warnings)[line] != said, is_repeated);
        }
    }
}
