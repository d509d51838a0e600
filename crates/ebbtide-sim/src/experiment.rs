//! Bulk flows through one bottleneck, and the share of it that each gets.

use std::ops::Range;
use std::time::Duration;

use ebbtide_proto::congestion::Algorithm;
use ebbtide_proto::{Side, Version};

use crate::{Conditions, Sim, Transfer};

/// The link's largest IP packet.
const PACKET: f64 = 1500.0;
/// The least that a packet spends on headers: IPv4, UDP, a short header and the tag.
const HEADERS: f64 = 20.0 + 8.0 + (1.0 + 8.0 + 1.0) + 16.0;

/// Endless downloads, one stream a connection, with default settings but for the controller.
#[derive(Debug, Clone)]
pub struct Experiment {
    /// The link, which must have a rate. Both directions behave alike.
    pub conditions: Conditions,
    /// Each flow's controller, and when its handshake begins.
    pub flows: Vec<(Algorithm, Duration)>,
    /// The time over which to count what the applications read.
    pub span: Range<Duration>,
}

impl Experiment {
    /// 1 Gbit/s at 100 ms, during the fifth second.
    pub fn long_fat_path(algorithm: Algorithm) -> Self {
        Self {
            conditions: Conditions::bottleneck(1_000_000_000, Duration::from_millis(100)),
            flows: vec![(algorithm, Duration::ZERO)],
            span: seconds(4..5),
        }
    }

    /// 100 Mbit/s at 50 ms with 1% random loss, over the first 20 seconds.
    pub fn random_loss(algorithm: Algorithm) -> Self {
        let mut experiment = Self::shared(&[(algorithm, 0)], 0..20);
        experiment.conditions.loss = 0.01;
        experiment
    }

    /// 100 Mbit/s at 50 ms with 5% of packets delayed by 10 ms, over the first 20 seconds.
    pub fn reordering(algorithm: Algorithm) -> Self {
        let mut experiment = Self::shared(&[(algorithm, 0)], 0..20);
        experiment.conditions.reorder = 0.05;
        experiment.conditions.reorder_delay = Duration::from_millis(10);
        experiment
    }

    /// 100 Mbit/s at 50 ms, with start times in milliseconds and the span in seconds.
    pub fn shared(flows: &[(Algorithm, u64)], span: Range<u64>) -> Self {
        Self {
            conditions: Conditions::bottleneck(100_000_000, Duration::from_millis(50)),
            flows: flows
                .iter()
                .map(|&(algorithm, start)| (algorithm, Duration::from_millis(start)))
                .collect(),
            span: seconds(span),
        }
    }

    /// Each flow's goodput, as a share of the link's rate less headers.
    pub fn run(&self, seed: u64, version: Version) -> Vec<f64> {
        let mut sim = Sim::new(seed, self.conditions);
        sim.client_config.versions(&[version]).resumption(false);
        let start = sim.now;
        let mut flows: Vec<_> = self.flows.iter().map(|_| Flow::Waiting).collect();
        let mut read_by = |time: Duration| {
            while sim.now < start + time {
                let mut limit = start + time;
                for (flow, &(algorithm, delay)) in flows.iter_mut().zip(&self.flows) {
                    match flow {
                        Flow::Waiting if sim.now < start + delay => {
                            limit = limit.min(start + delay);
                        }
                        _ => flow.advance(&mut sim, algorithm),
                    }
                }
                sim.step(limit);
            }
            flows.iter().map(Flow::received).collect::<Vec<_>>()
        };
        let (before, after) = (read_by(self.span.start), read_by(self.span.end));
        let rate = self.conditions.rate.expect("a bottleneck") as f64 / 8.0;
        let capacity =
            rate * (1.0 - HEADERS / PACKET) * (self.span.end - self.span.start).as_secs_f64();
        std::iter::zip(before, after)
            .map(|(before, after)| (after - before) as f64 / capacity)
            .collect()
    }
}

/// Jain's fairness index: 1 for equal shares, and 1/n when one of n flows takes everything.
pub fn jain_index(shares: &[f64]) -> f64 {
    let squares: f64 = shares.iter().map(|share| share * share).sum();
    shares.iter().sum::<f64>().powi(2) / (shares.len() as f64 * squares)
}

fn seconds(span: Range<u64>) -> Range<Duration> {
    Duration::from_secs(span.start)..Duration::from_secs(span.end)
}

enum Flow {
    Waiting,
    Connecting(ebbtide_proto::ConnectionHandle),
    Running(Box<Transfer>),
}

impl Flow {
    fn advance(&mut self, sim: &mut Sim, algorithm: Algorithm) {
        match self {
            Self::Waiting => {
                sim.transport(|config| config.congestion(algorithm));
                *self = Self::Connecting(sim.start());
            }
            Self::Connecting(client) => {
                if let Some(pair) = sim.pair_of(*client) {
                    *self = Self::Running(Transfer::new(pair, Side::Server, &[1 << 50]).into());
                    self.advance(sim, algorithm);
                }
            }
            Self::Running(transfer) => {
                transfer.pump(sim);
            }
        }
    }

    fn received(&self) -> u64 {
        match self {
            Self::Running(transfer) => transfer.received(),
            _ => 0,
        }
    }
}
