//! Goodput by cipher and MTU, and the share of each end's CPU time that protection takes.
//!
//! The share needs no profiler: straight after a transfer, the same calls to the cipher are timed by
//! themselves and multiplied by the packets that it took. Caches are warm then, so it errs low.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use ebbtide::{Cipher, ConnectionStats, CryptoBackend, RecvStream, Version};
use ebbtide_proto::internal::Workload;
use rustix::time::{ClockId, clock_gettime};
use rustls::crypto::aws_lc_rs::kx_group::X25519;
use serde::Serialize;

use super::estimate::Estimate;
use super::rig::{Rig, Transport, failed};
use super::{CryptoArgs, Subject};
use crate::console;
use crate::error::Result;
use crate::perf::DONE;
use crate::protocol::BoxError;
use crate::tls::Identity;

pub(super) const ETHERNET: u16 = 1500;
const MTUS: [u16; 4] = [ETHERNET, 3000, 6000, 9000];
/// With and without a cipher.
pub(super) const AT_EACH_MTU: [&str; 2] = ["aes128", "null"];
/// Lets a transfer find its MTU and windows before it is timed.
const WARM_UP: Duration = Duration::from_millis(30);
const RECORD: u16 = 16_384;

#[derive(Clone, Copy, PartialEq)]
struct Case {
    transport: Transport,
    cipher: Cipher,
    mtu: u16,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) transport: Transport,
    pub(super) cipher: String,
    pub(super) mtu: u16,
    pub(super) bits_per_second: Estimate,
    /// Over that of AES-128 in the same round, on the same transport and MTU.
    pub(super) relative: Estimate,
    /// The size of an average QUIC packet.
    pub(super) bytes_per_packet: Option<f64>,
    pub(super) client: Shares,
    pub(super) server: Shares,
}

/// Fractions of one end's CPU time, the kernel's included.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Shares {
    pub(super) packet_protection: f64,
    /// Records have none.
    pub(super) header_protection: Option<f64>,
}

#[derive(Clone, Copy)]
struct Sample {
    bits_per_second: f64,
    bytes_per_packet: Option<f64>,
    client: Shares,
    server: Shares,
}

/// Returns the rows by cipher, and those by MTU. Each round takes every case in turn.
pub(super) async fn measure(
    args: &CryptoArgs,
    ciphers: &[Subject<Cipher>],
    at_each_mtu: &[Subject<Cipher>],
) -> Result<[Vec<Row>; 2]> {
    use Transport::{Reverso, Tcpls, V1};
    let tables = [
        cases(&[Reverso, V1, Tcpls], &[ETHERNET], ciphers),
        cases(&[Reverso, Tcpls], &MTUS, at_each_mtu),
    ];
    let (identity, backend) = (Identity::temporary()?, args.crypto_backend.into());
    let (mut rigs, mut runs) = (BTreeMap::new(), Vec::<(Case, Vec<Sample>)>::new());
    for case in tables.iter().flatten().flat_map(|it| [it.baseline(), *it]) {
        if !runs.iter().any(|(known, _)| *known == case) {
            runs.push((case, Vec::new()));
        }
        if let Entry::Vacant(entry) = rigs.entry(case.mtu) {
            entry.insert(Rig::new(&identity, backend, case.mtu)?);
        }
    }
    for round in (1..=args.rounds).filter(|_| !rigs.is_empty()) {
        console::detail(format_args!("transfers, round {round} of {}", args.rounds));
        for (case, samples) in &mut runs {
            let sample = case.run(&rigs[&case.mtu], backend, args.time).await;
            samples.push(sample.map_err(|error| failed(&case.cipher.to_string(), error))?);
        }
    }
    let samples = |case| {
        let run = runs.iter().find(|(known, _)| *known == case);
        &run.expect("every case has run").1
    };
    let row = |case: Case| case.row(samples(case), samples(case.baseline()));
    Ok(tables.map(|cases| cases.into_iter().map(row).collect()))
}

fn cases(transports: &[Transport], mtus: &[u16], ciphers: &[Subject<Cipher>]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &transport in transports {
        for &mtu in mtus {
            // Records have no header protection to vary.
            let suits =
                |it: &&Subject<_>| transport != Transport::Tcpls || !it.0.name.ends_with("-hp");
            cases.extend(ciphers.iter().filter(suits).map(|(cipher, _)| Case {
                transport,
                cipher: cipher.value,
                mtu,
            }));
        }
    }
    cases
}

impl Case {
    fn baseline(self) -> Self {
        Self {
            cipher: Cipher::Aes128,
            ..self
        }
    }

    async fn run(
        self,
        rig: &Rig,
        backend: CryptoBackend,
        time: Duration,
    ) -> Result<Sample, BoxError> {
        let config = rig.client(self.transport, self.cipher, Some(X25519))?;
        let (connection, mut recv) = rig.request(config, u64::MAX).await?;
        if connection.handshake_info().map(|info| info.cipher) != Some(self.cipher) {
            return Err("the ends agreed on another cipher".into());
        }
        read_for(&mut recv, WARM_UP).await?;
        let read_all = || (Instant::now(), cpu_times(), connection.stats());
        let (start, cpu_before, before) = read_all();
        let bytes = read_for(&mut recv, time).await? as f64;
        let (end, cpu_after, after) = read_all();
        connection.close(DONE, b"");
        // The close must leave, or the server would send on while the cipher is timed.
        tokio::time::sleep(Duration::from_millis(2)).await;

        let is_quic = self.transport != Transport::Tcpls;
        let (size, packets) = match is_quic {
            true => {
                let packets = after.packets_received - before.packets_received;
                let received = |it: &ConnectionStats| {
                    it.paths.iter().map(|path| path.bytes_received).sum::<u64>()
                };
                let size = (received(&after) - received(&before)) / packets.max(1);
                (size as u16, packets.max(1) as f64)
            }
            false => (RECORD, bytes / f64::from(RECORD)),
        };
        // Records are sealed as VReverso's packets are.
        let version = match self.transport {
            Transport::V1 => Version::V1,
            _ => Version::Reverso,
        };
        let [seal, open, mask] =
            seconds_per_packet(Workload::new(version, self.cipher, backend, size))?;
        let shares = |end: usize, protect: f64| {
            let per_packet = (cpu_after[end] - cpu_before[end]) / packets;
            Shares {
                packet_protection: protect / per_packet,
                header_protection: is_quic.then_some(mask / per_packet),
            }
        };
        Ok(Sample {
            bits_per_second: (8.0 * bytes / (end - start).as_secs_f64()).round(),
            bytes_per_packet: is_quic.then_some(size.into()),
            client: shares(0, open),
            server: shares(1, seal),
        })
    }

    fn row(self, samples: &[Sample], baseline: &[Sample]) -> Row {
        let median = |of: &dyn Fn(&Sample) -> f64| Estimate::of(samples.iter().map(of)).median;
        let shares = |end: fn(&Sample) -> Shares| Shares {
            packet_protection: median(&|it| end(it).packet_protection),
            header_protection: (self.transport != Transport::Tcpls)
                .then(|| median(&|it| end(it).header_protection.unwrap_or_default())),
        };
        let pairs = samples.iter().zip(baseline);
        Row {
            transport: self.transport,
            cipher: self.cipher.to_string(),
            mtu: self.mtu,
            bits_per_second: Estimate::of(samples.iter().map(|it| it.bits_per_second)),
            relative: Estimate::of(
                pairs.map(|(it, base)| it.bits_per_second / base.bits_per_second),
            ),
            bytes_per_packet: (self.transport != Transport::Tcpls)
                .then(|| median(&|it| it.bytes_per_packet.unwrap_or_default())),
            client: shares(|it| it.client),
            server: shares(|it| it.server),
        }
    }
}

/// Reads at least once, and returns the bytes that came.
async fn read_for(recv: &mut RecvStream, time: Duration) -> Result<usize, BoxError> {
    let (deadline, mut bytes) = (Instant::now() + time, 0);
    while bytes == 0 || Instant::now() < deadline {
        let chunk = recv.read_chunk(usize::MAX).await?;
        bytes += chunk.ok_or("the server ended the stream")?.len();
    }
    Ok(bytes)
}

/// The CPU seconds of the client, which is this thread, and of the rest: the one busy server.
fn cpu_times() -> [f64; 2] {
    let [thread, process] = [ClockId::ThreadCPUTime, ClockId::ProcessCPUTime].map(|clock| {
        let time = clock_gettime(clock);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    });
    [thread, process - thread]
}

/// To seal, to open, and to protect a header.
fn seconds_per_packet(mut workload: Workload) -> Result<[f64; 3], BoxError> {
    const BATCHES: usize = 25;
    let mut batches = Vec::new();
    for _ in 0..BATCHES {
        let start = Instant::now();
        workload.seal();
        let sealed = Instant::now();
        if !workload.open() {
            return Err("a packet failed authentication".into());
        }
        let opened = Instant::now();
        workload.protect_headers();
        batches.push([sealed - start, opened - sealed, opened.elapsed()]);
    }
    Ok([0, 1, 2].map(|step| {
        let times = batches.iter().map(|batch| batch[step].as_secs_f64());
        Estimate::of(times).median / workload.packets() as f64
    }))
}
