//! Suits a connection to traffic that has congestion control of its own.
//!
//! Such traffic seldom fills every path's window. The ordinary scheduler then sends all of it on
//! whichever path was quickest a round trip ago, so the paths take turns instead of adding up.

use std::collections::BTreeMap;

use ebbtide::congestion::Algorithm;
use ebbtide::scheduler::{Burst, PathView, Policy, Scheduler};
use ebbtide::{PathHealth, PathId, PathStatus, TransportConfig};

use crate::args::{CommonArgs, CongestionChoice};

/// Ethernet's, with which the first window holds TCP's own (RFC 9002, section 7.2).
const FULL_PAYLOAD: u16 = 1472;
/// Two packets, or at high rates this share of what is in flight.
const LEAST_BURST: u64 = 2800;
const BURSTS_PER_FLIGHT: u64 = 32;
/// How much of a difference in delay is corrected in a round trip. Delays are known only a round
/// trip late, so much more would overshoot.
const GAIN: f64 = 0.25;
/// A path that is only slower gets its share back within a few round trips of being needed.
const MOST_COST: f64 = 32.0;

/// Refines the default controller and scheduler, and leaves any others alone.
pub(crate) fn tune(transport: &mut TransportConfig, common: &CommonArgs) {
    if matches!(common.cc, CongestionChoice::Cubic) {
        transport.custom_congestion(|start| {
            let mut start = *start;
            start.mtu = FULL_PAYLOAD;
            Algorithm::Cubic.build(&start)
        });
    }
    if common.scheduler == Policy::LowestRtt {
        transport.custom_scheduler(|| Box::new(Spread::new()));
    }
}

/// Keeps the delays of like paths equal. The rest is the ordinary scheduler's.
struct Spread {
    ordinary: Box<dyn Scheduler>,
    /// What a byte in flight counts for on each path, from 1. It rises while the path trails.
    costs: BTreeMap<PathId, f64>,
}

impl Spread {
    fn new() -> Self {
        Self {
            ordinary: Policy::LowestRtt.build(),
            costs: BTreeMap::new(),
        }
    }

    /// For a burst that is this `share` of a round trip's data.
    fn adjust<'a>(&mut self, paths: impl Iterator<Item = &'a PathView> + Clone, share: f64) {
        self.costs
            .retain(|id, _| paths.clone().any(|path| path.id == *id));
        for path in paths {
            let delay = path.rtt.as_secs_f64().max(1e-6);
            *self.costs.entry(path.id).or_insert(1.0) *= delay.powf(GAIN * share);
        }
        let least = self.costs.values().copied().fold(f64::MAX, f64::min);
        for cost in self.costs.values_mut() {
            *cost = (*cost / least).min(MOST_COST);
        }
    }
}

impl Scheduler for Spread {
    fn pick(&mut self, paths: &[PathView], waiting: u64) -> Option<Burst> {
        let usable = paths.iter().filter(|path| {
            path.health == PathHealth::Working && path.status == PathStatus::Available
        });
        let quickest = usable
            .clone()
            .map(|path| path.rtt)
            .min()
            .unwrap_or_default();
        let near = usable.filter(|path| path.min_rtt <= quickest * 5 / 4);
        let load = |path: &&PathView| {
            (path.in_flight + LEAST_BURST) as f64 * self.costs.get(&path.id).unwrap_or(&1.0)
        };
        let with_room = near.clone().filter(|path| path.room > 0);
        let lightest = with_room.min_by(|a, b| load(a).total_cmp(&load(b)));
        let Some(lightest) = lightest.filter(|_| near.clone().count() > 1) else {
            return self.ordinary.pick(paths, waiting);
        };
        let flight: u64 = near.clone().map(|path| path.in_flight).sum();
        let bytes = LEAST_BURST.max(flight / BURSTS_PER_FLIGHT).min(waiting);
        // The delays of an idle spell say little about the next busy one.
        self.adjust(
            near,
            bytes as f64 / flight.max(BURSTS_PER_FLIGHT * LEAST_BURST) as f64,
        );
        Some(Burst::new(lightest.id, bytes))
    }

    fn hedge(&mut self, paths: &[PathView], slow: &PathView) -> Option<PathId> {
        self.ordinary.hedge(paths, slow)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn paths(second_rtt: u64) -> [PathView; 2] {
        [(0, 20), (1, second_rtt)].map(|(id, rtt)| {
            let mut path = PathView::new(PathId::from(id));
            (path.rtt, path.min_rtt) = (Duration::from_millis(rtt), Duration::from_millis(rtt));
            (path.window, path.room) = (1 << 20, 1 << 20);
            path
        })
    }

    /// Puts `bursts` in flight, and returns the second path's part.
    fn load(scheduler: &mut Spread, paths: &mut [PathView; 2], bursts: u64) -> u64 {
        paths.iter_mut().for_each(|path| path.in_flight = 0);
        for _ in 0..bursts {
            let burst = scheduler.pick(paths, LEAST_BURST).unwrap();
            paths[usize::from(burst.path == paths[1].id)].in_flight += burst.bytes;
        }
        paths[1].in_flight / LEAST_BURST
    }

    #[test]
    fn like_paths_share_a_light_load_and_others_are_spared_it() {
        let mut with_backup = paths(20);
        with_backup[1].status = PathStatus::Backup;
        for (mut paths, part) in [(paths(20), 20), (paths(60), 0), (with_backup, 0)] {
            assert_eq!(load(&mut Spread::new(), &mut paths, 40), part);
        }
    }

    #[test]
    fn paths_of_unlike_rates_settle_at_like_delays() {
        let (mut scheduler, mut paths) = (Spread::new(), paths(20));
        for round in 0..40 {
            load(&mut scheduler, &mut paths, 60);
            for (path, bytes_per_ms) in paths.iter_mut().zip([3000, 600]) {
                path.rtt = path
                    .min_rtt
                    .max(Duration::from_millis(path.in_flight / bytes_per_ms));
            }
            let ratio = paths[1].rtt.div_duration_f64(paths[0].rtt);
            assert!(
                round < 20 || (0.8..1.25).contains(&ratio),
                "{round}: {ratio}"
            );
        }
    }
}
