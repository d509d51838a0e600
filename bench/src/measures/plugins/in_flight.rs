//! Forward erasure correction on simulated in-flight links, as in §4.4 of the Pluginized QUIC paper.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ebbtide::{Side, TransportConfig};
use ebbtide_sim::{Conditions, Sim, Transfer};

use super::install;
use crate::chart;
use crate::ends::UDP_PAYLOAD;
use crate::measures::Plan;
use crate::summary::Median;

/// The first is what the others are compared with.
const MODES: [&[&str]; 3] = [&[], &["fec protect=end"], &["fec protect=all"]];
const LABELS: [&str; 3] = ["End of stream", "Whole stream", "Perfect tail repair"];
const REQUEST: u64 = 100;

/// The downloads on each link, and the quantile of their times that stands for it.
struct Load {
    title: &'static str,
    chart: Option<&'static str>,
    sizes: RangeInclusive<u64>,
    /// Whether each download draws a size. Otherwise each link does, and its times differ by luck alone.
    is_mixed: bool,
    downloads: usize,
    quantile: f64,
}

const SHORT: Load = Load {
    title: "10–50 kB, a size a link, 90th percentile",
    chart: Some("fec-short"),
    sizes: 10_000..=50_000,
    is_mixed: false,
    downloads: 50,
    quantile: 0.9,
};
const LOADS: [Load; 3] = [
    SHORT,
    Load {
        title: "10–50 kB, sizes mixed, 90th percentile",
        chart: None,
        is_mixed: true,
        ..SHORT
    },
    Load {
        title: "1 MB, median",
        chart: Some("fec-long"),
        sizes: 1_000_000..=1_000_000,
        is_mixed: false,
        downloads: 9,
        quantile: 0.5,
    },
];

pub fn compare(plan: &Plan, points: u64) -> Result<()> {
    let mut configs = Vec::new();
    for mode in MODES {
        let mut config = TransportConfig::default();
        // On the worst of these links, the defaults would give up on a few handshakes.
        config.handshake_timeout(None).max_idle_timeout(None);
        // The plugin stops MTU discovery here, which alone would spare it some lost probes.
        config.max_udp_payload(UDP_PAYLOAD);
        install(mode, &mut config)?;
        configs.push(Arc::new(config));
    }
    println!("### Completion time with FEC, as a share of that without, over {points} links\n");
    println!("| Downloads | Protected | Median link | Best tenth | Worst tenth |");
    println!("|---|---|--:|--:|--:|");
    for load in LOADS {
        let run = |config| (0..points).map(|point| load.time(point, config)).unzip();
        let runs: Vec<(Vec<_>, Vec<_>)> = configs.iter().map(run).collect();
        let (plain, floor) = &runs[0];
        let mut rows = Vec::new();
        for (label, ours) in LABELS.into_iter().zip([&runs[1].0, &runs[2].0, floor]) {
            let ratios: Vec<_> = ours.iter().zip(plain).map(|(a, b)| a / b).collect();
            let [best, worst] = [0.1, 0.9].map(|share| quantile(ratios.clone(), share));
            let (title, median) = (load.title, Median::of_ratios(ours, plain));
            println!("| {title} | {label} | {median:.3} | {best:.2} | {worst:.2} |");
            rows.push((label, ratios));
        }
        if let Some(name) = load.chart {
            let title = format!("{}: share of links up to each ratio", load.title);
            let axis = "Completion time with FEC ÷ without";
            plan.save(name, &chart::distributions(&title, axis, &rows[..2]))?;
        }
    }
    println!();
    Ok(())
}

impl Load {
    /// Every mode meets the same links, sizes and seeds. Returns the time, and what perfect tail repair
    /// at no cost would make of it: the request is never lost, and nothing is missing once
    /// the last new byte has crossed the link.
    fn time(&self, point: u64, config: &Arc<TransportConfig>) -> (f64, f64) {
        let mut rng = fastrand::Rng::with_seed(point);
        let rtt = 2 * Duration::from_millis(rng.u64(100..=400));
        let mut link = Conditions::bottleneck(rng.u64(300_000..=10_000_000), rtt);
        (link.queue, link.loss) = (link.queue.max(15_000), 0.01 + 0.07 * rng.f64());
        let mut size = rng.u64(self.sizes.clone());
        let download = |_| {
            let mut sim = Sim::new(rng.u64(..), link);
            sim.client_config.transport_config(config.clone());
            sim.server_config.transport_config(config.clone());
            if self.is_mixed {
                size = rng.u64(self.sizes.clone());
            }
            let (pair, start) = (sim.connect(), sim.now);
            Transfer::new(pair, Side::Client, &[REQUEST]).run(&mut sim);
            let (mut response, asked_at) = (Transfer::new(pair, Side::Server, &[size]), sim.now);
            // The first flight leaves before the clock moves on.
            response.pump(&mut sim);
            sim.step(asked_at);
            sim.run_until(|sim| {
                response.pump(sim);
                sim.end(pair, Side::Server).stats().stream_bytes_sent == size
            });
            let floor = sim.now - asked_at + rtt;
            response.run(&mut sim);
            ((sim.now - start).as_secs_f64(), floor.as_secs_f64())
        };
        let (times, floors) = (0..self.downloads).map(download).unzip();
        (
            quantile(times, self.quantile),
            quantile(floors, self.quantile),
        )
    }
}

/// By nearest rank.
fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((share * samples.len() as f64).ceil() as usize).max(1) - 1]
}
