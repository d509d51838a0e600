//! The schedulers that [`Policy`](super::Policy) names.

use std::time::Duration;

use super::{Burst, PathView, Scheduler};
use crate::{PathHealth, PathId, PathStatus};

/// The paths of the best kind there is: available ones, else backups, else those that fail.
fn candidates(paths: &[PathView]) -> impl Iterator<Item = &PathView> + Clone {
    let rank = |path: &PathView| {
        (
            path.health != PathHealth::Working,
            path.status == PathStatus::Backup,
        )
    };
    let validated = paths
        .iter()
        .filter(|path| path.health != PathHealth::Validating);
    let best = validated.clone().map(rank).min();
    validated.filter(move |path| Some(rank(path)) == best)
}

fn fastest_with_room(paths: &[PathView]) -> Option<&PathView> {
    candidates(paths)
        .filter(|path| path.room > 0)
        .min_by_key(|path| path.rtt)
}

pub(super) struct LowestRtt;

impl Scheduler for LowestRtt {
    /// What the faster paths deliver within their head start is left to them. `waiting` ends where
    /// the data or the peer's window does, so neither the end of a transfer nor flow control waits
    /// for the slower path.
    fn pick(&mut self, paths: &[PathView], waiting: u64) -> Option<Burst> {
        let chosen = fastest_with_room(paths)?;
        let delivered_sooner = |faster: &PathView| {
            // With no room now, it must first wait for an acknowledgement: half a round trip, say.
            let head_start = chosen.rtt.saturating_sub(faster.rtt * 3 / 2);
            let round_trips = head_start.div_duration_f64(faster.rtt);
            let overdrawn = faster.in_flight.saturating_sub(faster.window);
            ((faster.window as f64 * round_trips) as u64).saturating_sub(overdrawn)
        };
        let surplus = candidates(paths)
            .filter(|path| path.rtt < chosen.rtt)
            .map(delivered_sooner)
            .fold(waiting, u64::saturating_sub);
        (surplus > 0).then(|| Burst::new(chosen.id, surplus.min(chosen.room)))
    }

    /// The estimates above can be wrong, and a loss on a slow path is slow to repair.
    fn hedge(&mut self, paths: &[PathView], slow: &PathView) -> Option<PathId> {
        /// A smaller gain is not worth sending anything twice.
        const LEAST_GAIN: Duration = Duration::from_millis(5);
        let fastest = candidates(paths).min_by_key(|path| path.rtt)?;
        (slow.rtt > fastest.rtt * 3 / 2 + LEAST_GAIN).then_some(fastest.id)
    }
}

#[derive(Default)]
pub(super) struct RoundRobin {
    last: Option<PathId>,
}

impl Scheduler for RoundRobin {
    fn pick(&mut self, paths: &[PathView], _waiting: u64) -> Option<Burst> {
        let next = candidates(paths)
            .filter(|path| path.room > 0)
            .min_by_key(|path| (Some(path.id) <= self.last, path.id))?;
        self.last = Some(next.id);
        Some(Burst::new(next.id, next.room))
    }
}

pub(super) struct Redundant;

impl Scheduler for Redundant {
    fn pick(&mut self, paths: &[PathView], _waiting: u64) -> Option<Burst> {
        fastest_with_room(paths).map(|path| Burst {
            duplicate: true,
            ..Burst::new(path.id, path.room)
        })
    }
}

pub(super) struct Backup;

impl Scheduler for Backup {
    fn pick(&mut self, paths: &[PathView], _waiting: u64) -> Option<Burst> {
        let oldest = candidates(paths).next().filter(|path| path.room > 0)?;
        Some(Burst::new(oldest.id, oldest.room))
    }
}
