//! What plugins cost, in goodput and in time to attach.

use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ebbtide::{Side, TransportConfig};
use ebbtide_plugin::internal::agreed_definition;
use ebbtide_plugin::{Host, LoadError, Permission, Plugin, Policy, shipped};
use ebbtide_sim::{Conditions, Sim};

use super::Plan;
use crate::cores::pair::Pair;
use crate::ends::{Direction, Job, Report, UDP_PAYLOAD, Work};
use crate::process::{Cpu, Process};
use crate::stack::{Setup, Stack};
use crate::summary::{Median, interleave};
use crate::targets::verdict;

pub mod in_flight;

/// The rows of table 3 of the Pluginized QUIC paper, and the most goodput that each may cost.
const ROWS: [(&[&str], Option<f64>); 9] = [
    (&[], Some(0.01)),
    (&["monitor"], Some(0.03)),
    (&[NATIVE], None),
    (&["scheduler"], Some(0.05)),
    (&["monitor", "scheduler"], None),
    (&["fec code=xor protect=end"], None),
    (&["fec code=rlc protect=end"], None),
    (&["fec code=xor protect=all"], Some(0.6)),
    (&["fec code=rlc protect=all"], Some(0.6)),
];
/// No plugin, and no row of the paper's: it shows how much of the scheduler's cost is multipath's.
const NATIVE: &str = "native scheduler";
const WARM_UP: u64 = 1 << 20;
const ATTACHMENTS: u32 = 20;

/// A shipped plugin, as `fec protect=all code=xor`.
fn load(spec: &str) -> Result<Plugin> {
    static HOST: LazyLock<Result<Host, LoadError>> = LazyLock::new(Host::new);
    let mut policy = Policy::default();
    policy
        .grant(Permission::ReadPayloads)
        .grant(Permission::InjectPayloads);
    let mut words = spec.split(' ');
    let file = words.next().and_then(shipped::get).context("no plugin")?;
    let mut plugin = HOST.clone()?.load(file, &policy)?;
    for (key, value) in words.filter_map(|word| word.split_once('=')) {
        plugin.set(key, value)?;
    }
    Ok(plugin)
}

pub fn install(specs: &[impl AsRef<str>], config: &mut TransportConfig) -> Result<()> {
    for spec in specs {
        config.extension(load(spec.as_ref())?.definition())?;
    }
    Ok(())
}

/// A server and a client that last through a round, so that each compiles a plugin only once.
struct Ends([Process; 2]);

impl Ends {
    fn of(build: &Path) -> Result<Self> {
        let start = |cpu| Process::listening(build, cpu, "ends");
        Ok(Self([start(Cpu::Server)?, start(Cpu::Client)?]))
    }

    /// Returns the goodput in Gbit/s.
    fn download(&mut self, plugins: &[&str], bytes: u64) -> Result<f64> {
        let [server, client] = &mut self.0;
        let direction = Direction::Download;
        let mut job = Job {
            setup: Setup::new(Stack::Reverso, UDP_PAYLOAD)?,
            work: Work::Bulk { direction, bytes },
            connections: 1,
            server: None,
        };
        let loaded = plugins.iter().filter(|name| **name != NATIVE);
        job.setup.plugins = loaded.map(ToString::to_string).collect();
        job.setup.is_scheduled = plugins.iter().any(|name| name.ends_with("scheduler"));
        server.send(&job)?;
        job.server = Some(server.read()?);
        client.send(&job)?;
        let report: Report = client.read()?;
        server.read::<Report>()?;
        Ok(bytes as f64 * 8e-9 / report.seconds)
    }
}

/// A download with the same plugins at both ends, beside one in the build `without` them.
pub fn goodput(plan: &Plan, without: &Path) -> Result<()> {
    let mut runs = ROWS.map(|_| Vec::new());
    for round in 0..usize::from(plan.rounds) {
        // One process can be a tenth faster than the next for all its life, so each round has new ones.
        let mut ends = [Ends::of(&std::env::current_exe()?)?, Ends::of(without)?];
        for (plugins, _) in ROWS {
            ends[0].download(plugins, WARM_UP)?;
            ends[1].download(&[], WARM_UP)?;
        }
        for row in (0..ROWS.len()).map(|turn| (round + turn) % ROWS.len()) {
            // Each run has one of the other build beside it, since the machine's speed drifts.
            let mut pair = [0.0; 2];
            for build in [0, 1].map(|turn| (round + row + turn) % 2) {
                pair[build] = ends[build].download([ROWS[row].0, &[]][build], plan.bytes(128))?;
            }
            runs[row].push(pair);
        }
    }

    println!("### Loopback download, against a build without plugin support\n");
    println!("| Plugins | Gbit/s | Without support | Goodput lost, % | Target, % | Verdict |");
    println!("|---|--:|--:|--:|--:|---|");
    for ((plugins, most), runs) in ROWS.iter().zip(runs) {
        let [ours, theirs] = [0, 1].map(|at| Median::of(runs.iter().map(|run| run[at])).value);
        let kept = Median::of(runs.iter().map(|[ours, theirs]| ours / theirs));
        let lost = Median::of(runs.iter().map(|run| 100.0 * (1.0 - run[0] / run[1])));
        let judge = |most: f64| format!("{:.0} | {}", 100.0 * most, verdict(kept, 1.0 - most));
        let name = Some(plugins.join(", ")).filter(|name| !name.is_empty());
        let (name, target) = (
            name.unwrap_or("none".into()),
            most.map_or("|".into(), judge),
        );
        println!("| {name} | {ours:.1} | {theirs:.1} | {lost:.1} | {target} |");
    }
    println!();
    Ok(())
}

/// The time to give a live connection a compiled plugin, beside a server's time for a handshake.
pub fn attach(plan: &Plan) -> Result<()> {
    let plugins = shipped::ALL.iter().map(|(name, _)| load(name));
    let plugins = plugins.collect::<Result<Vec<_>>>()?;
    let mut pair = Pair::new(Stack::Reverso)?;
    let runs = interleave(&plugins, plan.rounds, |plugin| {
        let (definition, mut spent) = (agreed_definition(plugin), [Duration::ZERO; 3]);
        for _ in 0..ATTACHMENTS {
            spent[0] += pair.handshake()?;
            pair.server.forget();
            pair.client.forget();
        }
        for seed in 0..ATTACHMENTS {
            let mut sim = Sim::new(seed.into(), Conditions::default());
            let (ends, now) = (sim.connect(), sim.now);
            let (server, start) = (sim.end(ends, Side::Server), Instant::now());
            server.attach_extension(now, definition.clone())?;
            spent[1] += start.elapsed();
            server.close(now, 0u32.into(), b"");
            spent[2] += start.elapsed();
        }
        Ok(spent.map(|time| (time / ATTACHMENTS).as_secs_f64() * 1e6))
    })?;

    println!("### Attaching a compiled plugin\n");
    println!(
        "| Plugin | µs | With freeing it | Handshake, µs | Share of that, % | Under a quarter |"
    );
    println!("|---|--:|--:|--:|--:|---|");
    for (plugin, runs) in plugins.iter().zip(runs) {
        let [handshake, attach, both] =
            [0, 1, 2].map(|at| Median::of(runs.iter().map(|run| run[at])).value);
        let share = Median::of(runs.iter().map(|run| 100.0 * run[1] / run[0]));
        let verdict = verdict(Median::of(runs.iter().map(|run| run[0] / run[1])), 4.0);
        let name = plugin.name();
        println!("| {name} | {attach:.0} | {both:.0} | {handshake:.0} | {share:.0} | {verdict} |");
    }
    println!();
    Ok(())
}
