//! Shares data among paths: the [`Scheduler`] trait and the schedulers that ship with Ebbtide.
//!
//! A scheduler decides once for each burst, from a few numbers about each path. It knows nothing
//! of packets, so any carrier can use it.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use thiserror::Error;

use self::policies::{Backup, LowestRtt, Redundant, RoundRobin};
use crate::limits::PENDING_COPIES;
use crate::wire::frame::Chunk;
use crate::{PathHealth, PathId, PathStatus};

mod policies;
#[cfg(test)]
mod tests;

/// Decides which path carries the next burst of data.
///
/// ```
/// # use ebbtide_proto::scheduler::{Burst, PathView, Scheduler};
/// # use ebbtide_proto::{PathHealth, TransportConfig};
/// struct Roomiest;
///
/// impl Scheduler for Roomiest {
///     fn pick(&mut self, paths: &[PathView], waiting: u64) -> Option<Burst> {
///         let working = paths.iter().filter(|path| path.health == PathHealth::Working);
///         let path = working.max_by_key(|path| path.room)?;
///         Some(Burst::new(path.id, waiting.min(path.room)))
///     }
/// }
///
/// TransportConfig::default().custom_scheduler(|| Box::new(Roomiest));
/// ```
pub trait Scheduler: Send + 'static {
    /// Picks among `paths`, which are in order of ID, for `waiting` bytes that flow control allows.
    ///
    /// `None`, or a path with no room, holds the data back until the connection is next driven.
    fn pick(&mut self, paths: &[PathView], waiting: u64) -> Option<Burst>;

    /// Nothing waits, but `slow` has data in flight: names a path to repeat that data on, as far
    /// as it has room. By default there is none.
    fn hedge(&mut self, paths: &[PathView], slow: &PathView) -> Option<PathId> {
        let _ = (paths, slow);
        None
    }
}

/// What a scheduler sees of one path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathView {
    /// Its name.
    pub id: PathId,
    /// [`PathStatus::Backup`] if either end says so.
    pub status: PathStatus,
    /// Whether it delivers.
    pub health: PathHealth,
    /// The smoothed round-trip time.
    pub rtt: Duration,
    /// The least round-trip time.
    pub min_rtt: Duration,
    /// The congestion window in bytes.
    pub window: u64,
    /// Bytes sent and not yet acknowledged.
    pub in_flight: u64,
    /// The bytes that it takes right now: 0 while its window or its pacing holds it back.
    pub room: u64,
}

impl PathView {
    /// An available, working path whose numbers are all zero.
    pub fn new(id: PathId) -> Self {
        Self {
            id,
            status: PathStatus::Available,
            health: PathHealth::Working,
            rtt: Duration::ZERO,
            min_rtt: Duration::ZERO,
            window: 0,
            in_flight: 0,
            room: 0,
        }
    }
}

/// A scheduler's decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Burst {
    /// Where to send.
    pub path: PathId,
    /// The most to send before asking again. The carrier rounds it up to its own unit.
    pub bytes: u64,
    /// Whether the other working paths of the same status carry a copy.
    pub duplicate: bool,
}

impl Burst {
    /// Up to `bytes` on `path` alone.
    pub fn new(path: PathId, bytes: u64) -> Self {
        Self {
            path,
            bytes,
            duplicate: false,
        }
    }
}

/// The schedulers that ship with Ebbtide. Each uses backup paths only while no other works.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// Fills the path with the shortest round trip, and gives a slower one only what the faster
    /// ones could not deliver as soon. When it runs out of data it repeats what a much slower path
    /// still has in flight.
    #[default]
    LowestRtt,
    /// Gives each path that has room a burst in turn.
    RoundRobin,
    /// Sends everything on every path, so that a loss or a failure costs no time.
    Redundant,
    /// Uses the oldest path alone, and the next while that one fails.
    Backup,
}

impl Policy {
    /// All of them, the default first.
    pub const ALL: &[Self] = &[
        Self::LowestRtt,
        Self::RoundRobin,
        Self::Redundant,
        Self::Backup,
    ];

    /// Makes a scheduler for one connection.
    pub fn build(self) -> Box<dyn Scheduler> {
        match self {
            Self::LowestRtt => Box::new(LowestRtt),
            Self::RoundRobin => Box::new(RoundRobin::default()),
            Self::Redundant => Box::new(Redundant),
            Self::Backup => Box::new(Backup),
        }
    }

    /// The name that [`FromStr`] takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::LowestRtt => "lowest-rtt",
            Self::RoundRobin => "round-robin",
            Self::Redundant => "redundant",
            Self::Backup => "backup",
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(name: &str) -> Result<Self, UnknownPolicy> {
        let mut all = Self::ALL.iter().copied();
        all.find(|policy| policy.name() == name)
            .ok_or(UnknownPolicy)
    }
}

/// A name that no [`Policy`] has.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[error("the schedulers are {}", Vec::from_iter(Policy::ALL.iter().map(|it| it.name())).join(", "))]
#[non_exhaustive]
pub struct UnknownPolicy;

/// A path that cannot keep up loses the oldest copies, which are the least likely to help.
pub(crate) fn add_copies(pending: &mut VecDeque<Chunk>, chunks: impl Iterator<Item = Chunk>) {
    pending.extend(chunks);
    pending.drain(..pending.len().saturating_sub(PENDING_COPIES));
}
