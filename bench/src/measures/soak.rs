//! `ebbtide serve` under many connections, and under long churn.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ebbtide::{Carrier, ClientConfig, Endpoint, TransportConfig};
use ebbtide_h3::{Body, ClientConnection};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::Plan;
use crate::process::{Cpu, Process, pinned};
use crate::summary::{Median, interleave};

const COUNTS: [usize; 2] = [1_000, 10_000];
/// Each opens and replaces its own part of the connections, one at a time.
const WORKERS: usize = 50;
/// How often each worker replaces a connection.
const PACE: Duration = Duration::from_millis(200);
const SMALL: usize = 1_000;
const LARGE: usize = 1 << 20;
/// How much memory may rise in the churn's second half and still count as flat.
const MAX_RISE: f64 = 1.03;
/// How much more a connection may cost among ten times as many. Quadratic growth would give 10.
const MAX_RATIO: f64 = 1.1;
/// No step takes this long unless it hangs.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(plan: &Plan, tool: &Path, minutes: u32) -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("small"), [1; SMALL])?;
    std::fs::write(folder.path().join("large"), vec![2; LARGE])?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let start = || Server::start(tool, folder.path());

    let costs = interleave(&COUNTS, plan.rounds, |&count| {
        let server = start()?;
        pinned(
            Cpu::Client,
            || Ok(runtime.block_on(cost_of(&server, count))),
        )?
    })?;
    println!("| For each connection | Of 1,000 | Of 10,000 | Ratio |\n|---|--:|--:|--:|");
    let mut is_linear = true;
    let names = [
        "Time until all are open, µs",
        "Server's CPU until all have gone, µs",
        "Server's memory, kB",
    ];
    for (at, name) in names.into_iter().enumerate() {
        let [few, many] = [0, 1].map(|row| Vec::from_iter(costs[row].iter().map(|cost| cost[at])));
        let ratio = Median::of_ratios(&many, &few);
        is_linear &= ratio.low <= MAX_RATIO;
        println!(
            "| {name} | {:.1} | {:.1} | {ratio} |",
            Median::of(few),
            Median::of(many)
        );
    }
    let server = start()?;
    let churning = || Ok(runtime.block_on(churn(&server, minutes)));
    pinned(Cpu::Client, churning)??;
    ensure!(is_linear, "a cost grew faster than the connections");
    Ok(())
}

/// Opens `count` connections, which each fetch a file, and closes them once all are open.
async fn cost_of(server: &Server, count: usize) -> Result<[f64; 3]> {
    // The first connections pay for the random generator and the disk threads. They stay, so that
    // the others cannot reuse their memory.
    let mut crowds = open_all(server, WORKERS).await?;
    let (before, start) = (server.sample()?, Instant::now());
    crowds.extend(open_all(server, count).await?);
    let (time, full) = (start.elapsed(), server.sample()?);
    let open = full.connections - before.connections;
    ensure!(open == count as f64, "only {open} stayed open");
    let after = server.await_none(crowds).await?;
    let totals = [
        time.as_secs_f64() * 1e6,
        after.cpu - before.cpu,
        full.memory - before.memory,
    ];
    Ok(totals.map(|total| total / count as f64))
}

async fn churn(server: &Server, minutes: u32) -> Result<()> {
    println!("\n| When | Connections | Replaced | Aborted streams | Memory, MB | Descriptors |");
    println!("|---|--:|--:|--:|--:|--:|");
    let counts = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    let show = |when: &str, at: Sample| {
        let [replaced, aborted] = counts.each_ref().map(|count| count.load(Relaxed));
        let (open, memory, files) = (at.connections, at.memory / 1e3, at.descriptors);
        println!("| {when} | {open} | {replaced} | {aborted} | {memory:.1} | {files} |");
        at
    };
    let idle = show("Idle", server.sample()?);
    let crowds = open_all(server, COUNTS[1]).await?;
    show("All open", server.sample()?);

    let end = Instant::now() + Duration::from_secs(60) * minutes;
    let workers = crowds
        .into_iter()
        .map(|crowd| crowd.churn(end, counts.clone()));
    let (mut workers, mut samples) = (JoinSet::from_iter(workers), Vec::new());
    let mut crowds = Vec::new();
    for minute in 1..=minutes {
        sleep(Duration::from_secs(60)).await;
        while let Some(crowd) = workers.try_join_next() {
            crowds.push(crowd??);
        }
        let sample = show(&format!("Minute {minute}"), server.sample()?);
        ensure!(
            sample.connections >= COUNTS[1] as f64,
            "connections were lost"
        );
        samples.push(sample.memory);
    }
    while let Some(crowd) = workers.join_next().await {
        crowds.push(crowd??);
    }
    let after = show("All closed", server.await_none(crowds).await?);

    // A server that crawls would have flat memory too.
    let turns = WORKERS as f64 * f64::from(60 * minutes) / PACE.as_secs_f64();
    ensure!(
        counts[0].load(Relaxed) as f64 >= turns / 2.0,
        "the churn fell behind"
    );
    // A burst raises one sample and is given back. A leak is still there at the end.
    let settled = |minute: usize| samples[minute - 1].min(samples[minute]);
    let [halfway, last] = [samples.len() / 2, samples.len() - 1].map(settled);
    let rise = last.max(after.memory) / halfway;
    println!("\nMemory at the end, against that halfway: {rise:.3}");
    ensure!(rise <= MAX_RISE, "memory kept growing");
    ensure!(
        after.descriptors == idle.descriptors,
        "descriptors were left open"
    );
    ensure!(after.buffers == 0.0, "buffers were left counted");
    Ok(())
}

async fn open_all(server: &Server, count: usize) -> Result<Vec<Crowd>> {
    let crowds = (0..WORKERS).map(|seed| Crowd::open(server.target.clone(), count / WORKERS, seed));
    let crowds = timeout(PATIENCE, JoinSet::from_iter(crowds).join_all()).await?;
    crowds.into_iter().collect()
}

/// Connections from one socket.
struct Crowd {
    target: Target,
    endpoint: Endpoint,
    clients: Vec<ClientConnection>,
    rng: fastrand::Rng,
}

impl Crowd {
    async fn open(target: Target, count: usize, seed: usize) -> Result<Self> {
        let mut crowd = Self {
            target,
            endpoint: Endpoint::client(([127, 0, 0, 1], 0).into())?,
            clients: Vec::new(),
            rng: fastrand::Rng::with_seed(seed as u64),
        };
        for _ in 0..count {
            let client = crowd.connect(Carrier::Quic).await?;
            crowd.clients.push(client);
        }
        Ok(crowd)
    }

    /// Always a full handshake, and then one small file.
    async fn connect(&self, carrier: Carrier) -> Result<ClientConnection> {
        let mut transport = TransportConfig::default();
        transport.keep_alive_interval(Some(Duration::from_secs(20)));
        let mut config = ClientConfig::with_root_certificates(self.target.roots.clone())?;
        config
            .alpn(&[ebbtide_h3::ALPN])
            .carrier(carrier)
            .transport_config(transport.into());
        let connecting = self
            .endpoint
            .connect_with(config, self.target.address, "localhost")?;
        let client = ClientConnection::new(connecting.await?, Default::default());
        let content = get(&client, "small").await?.bytes(SMALL).await?;
        ensure!(content == [1; SMALL][..], "wrong bytes");
        Ok(client)
    }

    async fn churn(mut self, end: Instant, counts: Arc<[AtomicU64; 2]>) -> Result<Self> {
        let mut turns = interval(PACE);
        turns.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while turns.tick().await.into_std() < end {
            timeout(PATIENCE, self.take_turn()).await??;
            counts[0].fetch_add(1, Relaxed);
            counts[1].fetch_add(2, Relaxed);
        }
        Ok(self)
    }

    /// Replaces a connection, or every tenth time makes a brief one over TCPLS. Aborts two downloads:
    /// one on a connection that stays, and one by a reset or by the close.
    async fn take_turn(&mut self) -> Result<()> {
        let old = match self.rng.u8(..10) {
            0 => self.connect(Carrier::Tcpls).await?,
            _ => {
                let at = self.rng.usize(..self.clients.len());
                let new = self.connect(Carrier::Quic).await?;
                std::mem::replace(&mut self.clients[at], new)
            }
        };
        let staying = &self.clients[self.rng.usize(..self.clients.len())];
        drop(get(staying, "large").await?);
        let mut body = get(&old, "large").await?;
        body.chunk().await?;
        let _unread = self.rng.bool().then_some(body);
        old.connection().close(0x100u32.into(), b"");
        Ok(())
    }
}

async fn get(client: &ClientConnection, name: &str) -> Result<Body> {
    let request = http::Request::get(format!("https://localhost/{name}")).body(String::new())?;
    let response = client.send(request).await?;
    ensure!(response.status() == 200, "status {}", response.status());
    Ok(response.into_body())
}

#[derive(Clone)]
struct Target {
    address: SocketAddr,
    roots: Arc<RootCertStore>,
}

struct Server {
    process: Process,
    target: Target,
    metrics: SocketAddr,
}

#[derive(Clone, Copy)]
struct Sample {
    connections: f64,
    buffers: f64,
    /// Anonymous resident kilobytes.
    memory: f64,
    /// Microseconds, over the threads that still run.
    cpu: f64,
    descriptors: usize,
}

impl Server {
    fn start(tool: &Path, folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Hello {
            listen: [SocketAddr; 1],
            metrics: SocketAddr,
        }
        let mut command = Command::new(tool);
        command
            .arg("serve")
            .arg(folder)
            .env("XDG_DATA_HOME", folder);
        command.args([
            "--listen=127.0.0.1:0",
            "--metrics=127.0.0.1:0",
            "--json",
            "-q",
        ]);
        let mut process = Process::start(Cpu::Server, command.arg("--max-udp-payload=1452"))?;
        let Hello {
            listen: [address],
            metrics,
        } = process.read()?;
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(
            folder.join("ebbtide/identity.pem"),
        )?)?;
        let target = Target {
            address,
            roots: roots.into(),
        };
        Ok(Self {
            process,
            target,
            metrics,
        })
    }

    async fn await_none(&self, crowds: Vec<Crowd>) -> Result<Sample> {
        for crowd in crowds {
            crowd.endpoint.close(0x100u32.into(), b"");
            timeout(PATIENCE, crowd.endpoint.wait_idle()).await?;
        }
        // One whose close was lost takes its idle timeout.
        for _ in 0..600 {
            sleep(Duration::from_millis(100)).await;
            let sample = self.sample()?;
            if sample.connections == 0.0 {
                return Ok(sample);
            }
        }
        anyhow::bail!("connections were left open")
    }

    fn sample(&self) -> Result<Sample> {
        let number = |text: &str, label: &str| -> Result<f64> {
            let rest = text.lines().find_map(|line| line.strip_prefix(label));
            let word = rest.and_then(|rest| rest.split_whitespace().next());
            Ok(word.with_context(|| format!("no {label}"))?.parse()?)
        };
        let system = Path::new("/proc").join(self.process.id().to_string());
        let descriptors = std::fs::read_dir(system.join("fd"))?.count();
        let mut cpu = 0.0;
        for thread in std::fs::read_dir(system.join("task"))? {
            let times = std::fs::read_to_string(thread?.path().join("schedstat"));
            cpu += times.map_or(Ok(0.0), |times| number(&times, ""))? / 1e3;
        }
        let (mut stream, mut page) = (TcpStream::connect(self.metrics)?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page)?;
        Ok(Sample {
            connections: number(&page, "ebbtide_connections ")?,
            buffers: number(&page, "ebbtide_buffer_memory_bytes ")?,
            memory: number(&std::fs::read_to_string(system.join("status"))?, "RssAnon:")? * 1.024,
            cpu,
            descriptors,
        })
    }
}
