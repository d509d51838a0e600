//! BBR on a model of a 100 Mbit/s bottleneck with a 50 ms round trip.

use super::*;
use crate::congestion::testing::{Flow, Link, start};

const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

struct Path {
    link: Link,
    flow: Flow<Bbr>,
}

impl Path {
    fn new(seed: u64) -> Self {
        let start = start(seed);
        let link = Link::new(100, 50 * MILLI, &start);
        let flow = Flow::new(Box::new(Bbr::new(&start)), &link);
        Self { link, flow }
    }

    fn bbr(&self) -> &Bbr {
        &self.flow.controller
    }

    /// Returns the share of the link that the flow got.
    fn run(&mut self, time: Duration) -> f64 {
        self.link.run([&mut self.flow], time)[0]
    }

    /// Returns the time taken.
    #[track_caller]
    fn run_until(&mut self, reached: impl Fn(Phase) -> bool) -> Duration {
        let began = self.link.now;
        while !reached(self.bbr().phase) {
            assert!(self.link.now < began + 6 * SECOND, "{:?}", self.bbr().phase);
            self.run(MILLI);
        }
        self.link.now - began
    }

    #[track_caller]
    fn assert_knows_bandwidth(&self) {
        let ratio = self.bbr().max_bw.get() as f64 / self.link.rate as f64;
        assert!((0.97..1.05).contains(&ratio), "{ratio}");
    }
}

#[test]
fn goes_through_its_phases_and_learns_the_path() {
    let mut path = Path::new(0);
    path.link.queue *= 4;
    assert!(path.run_until(|phase| matches!(phase, Phase::Drain { .. })) < SECOND);
    path.assert_knows_bandwidth();
    for next in [Phase::Cruise, Phase::Refill, Phase::Up, Phase::Down] {
        path.run_until(|phase| phase == next);
    }
    path.run_until(|phase| phase == Phase::Cruise);
    path.run(200 * MILLI);
    assert_eq!(path.bbr().min_rtt.get(), Some(51 * MILLI));
    assert!(path.flow.smoothed_rtt < 56 * MILLI);
    assert_eq!(path.flow.lost, 0);
    assert!(path.run(20 * SECOND) > 0.95);
}

#[test]
fn probes_the_rtt_with_half_a_bdp_every_five_seconds() {
    let probing = |phase| matches!(phase, Phase::ProbeRtt(_));
    let mut path = Path::new(0);
    path.run_until(probing);
    assert_eq!(path.bbr().window, path.bbr().bdp() / 2);
    let length = path.run_until(|phase| !probing(phase));
    assert!((200 * MILLI..300 * MILLI).contains(&length));
    assert!(path.bbr().window > path.bbr().bdp());
    assert!(path.run_until(probing) >= 5 * SECOND);
}

#[test]
fn tolerates_one_percent_random_loss() {
    for seed in 0..8 {
        let mut path = Path::new(seed);
        path.link.loss = 0.01;
        let share = path.run(10 * SECOND);
        assert!(share > 0.8, "{seed} {share}");
    }
}

#[test]
fn a_shallow_queue_bounds_the_flight() {
    let mut path = Path::new(0);
    path.link.queue = 5 * MILLI;
    path.run(2 * SECOND);
    assert!(path.bbr().bounds.long_term_flight < path.link.rate / 10);
    path.flow.lost = 0;
    let share = path.run(20 * SECOND);
    let loss = path.flow.lost as f64 / (20 * path.link.rate) as f64;
    assert!(share > 0.85 && loss < 0.01, "{share} {loss}");
}

#[test]
fn marks_keep_the_queue_from_overflowing() {
    let mut path = Path::new(0);
    path.link.mark_above = 5 * MILLI;
    path.run(2 * SECOND);
    path.flow.lost = 0;
    path.link.queue = 20 * MILLI;
    let share = path.run(20 * SECOND);
    assert!(share > 0.85, "{share}");
    assert_eq!(path.flow.lost, 0);
}

#[test]
fn follows_tenfold_changes_of_bandwidth() {
    let mut path = Path::new(0);
    path.run(2 * SECOND);
    for rate in [1_250_000, 12_500_000] {
        path.link.rate = rate;
        path.run(15 * SECOND);
        path.assert_knows_bandwidth();
        assert!(path.run(5 * SECOND) > 0.9);
    }
}

#[test]
fn a_slow_application_does_not_lower_the_estimate() {
    let mut path = Path::new(0);
    path.flow.supply = 1;
    path.run(3 * SECOND);
    assert_eq!(path.bbr().phase, Phase::Startup);
    path.flow.supply = u64::MAX;
    path.run(2 * SECOND);
    path.flow.supply = 1;
    path.run(20 * SECOND);
    path.assert_knows_bandwidth();
}

#[test]
fn spurious_loss_resumes_the_probe_that_it_ended() {
    for (probe, resumed) in [(Phase::Startup, Phase::Startup), (Phase::Up, Phase::Refill)] {
        let mut path = Path::new(0);
        path.link.queue *= 4;
        path.run(200 * MILLI);
        path.run_until(|phase| phase == probe);
        path.link.loss = 0.3;
        path.run(40 * MILLI);
        path.link.loss = 0.0;
        path.run_until(|phase| phase != probe);
        assert_ne!(path.bbr().bounds, Bounds::NONE);
        path.flow.controller.on_spurious_loss();
        assert_eq!(path.bbr().bounds, Bounds::NONE);
        assert_eq!(path.bbr().phase, resumed);
    }
}

#[test]
fn two_flows_share_the_link() {
    let Path { mut link, mut flow } = Path::new(0);
    link.run([&mut flow], 2 * SECOND);
    let late = Start {
        now: link.now,
        ..start(1)
    };
    let mut other = Flow::new(Box::new(Bbr::new(&late)), &link);
    link.run([&mut flow, &mut other], 30 * SECOND);
    // Shares move only a little at each probe, so they even out over minutes.
    let [a, b] = link.run([&mut flow, &mut other], 150 * SECOND);
    assert!(a.min(b) > 0.3 && a + b > 0.9, "{a} {b}");
}
