//! One end of a run over loopback. Each is a process with one thread, and all have the same packet
//! size, cipher, socket buffers and payload check.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::process::tell_parent;
use crate::stack::{Kind, Setup, Stack};

#[cfg(feature = "rivals")]
mod driver;
mod ours;
mod quinn;
#[cfg(feature = "rivals")]
mod s2n;
mod tcp;
mod udp;
mod workload;

pub const UDP_PAYLOAD: u16 = 1452;
/// What Ebbtide asks for by itself.
const SOCKET_BUFFER: usize = 4 << 20;
/// A throttled sender releases this much at each tick, which makes 1 Gbit/s.
const TICK_BYTES: u64 = 125_000;
const TICK: Duration = Duration::from_millis(1);
const ANY_PORT: &str = "127.0.0.1:0";

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Direction {
    Download,
    Upload,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Work {
    /// Each stream of each connection carries `bytes`. Only Ebbtide and quinn do more than one.
    Bulk { direction: Direction, bytes: u64 },
    /// A download at 1 Gbit/s. Unless it `batches`, the client has no GRO and reads one datagram
    /// a system call.
    Throttled { bytes: u64, batches: bool },
    /// `at_once` tasks each make `each` requests, one after the other.
    Requests { at_once: u32, each: u32 },
}

/// One end's part in a run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub setup: Setup,
    pub work: Work,
    pub connections: u32,
    /// Where the server listens, unless this is the server.
    pub server: Option<SocketAddr>,
}

/// What one end spent, from the end of the handshakes to the end of the work.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub bytes_copied: Option<u64>,
    /// The median, in seconds.
    pub latency: Option<f64>,
}

impl Job {
    /// Does the work, and tells the parent its [`Report`]. An end may then linger for its peer's
    /// sake, until the parent ends it.
    pub fn run(self) -> Result<()> {
        // aws-lc takes many milliseconds to seed itself. Within the handshake, that would pass for
        // the round-trip time and slow down every stack that paces.
        aws_lc_rs::rand::fill(&mut [0]).map_err(|_| anyhow!("no randomness"))?;
        match self.setup.stack {
            stack if stack.kind() == Kind::Ebbtide => on_tokio(ours::run(self)),
            #[cfg(feature = "rivals")]
            Stack::Quiche | Stack::Quiceh => driver::run(&self),
            #[cfg(feature = "rivals")]
            Stack::S2nQuic => on_tokio(s2n::run(self)),
            Stack::Quinn | Stack::QuinnRing => on_tokio(quinn::run(self)),
            Stack::RustlsTcp | Stack::RustlsTcpRing => tell_parent(&tcp::run(&self)?),
            Stack::RawUdp => tell_parent(&udp::run(&self)?),
            stack => bail!("{stack} has no sockets"),
        }
    }

    /// Whether this end sends the bulk data, and how much a stream carries.
    fn bulk(&self) -> Result<(bool, u64)> {
        let (direction, bytes) = match self.work {
            Work::Bulk { direction, bytes } => (direction, bytes),
            Work::Throttled { bytes, .. } => (Direction::Download, bytes),
            Work::Requests { .. } => bail!("{} does only bulk transfers here", self.setup.stack),
        };
        let sends = self.server.is_none() == (direction == Direction::Download);
        Ok((sends, bytes))
    }

    fn is_throttled(&self) -> bool {
        matches!(self.work, Work::Throttled { .. })
    }

    /// Whether this end may batch its socket calls.
    fn batches(&self) -> bool {
        self.server.is_none() || !matches!(self.work, Work::Throttled { batches: false, .. })
    }

    fn bind(&self) -> Result<UdpSocket> {
        let socket = bind()?;
        if self.server.is_none() {
            tell_parent(&socket.local_addr()?)?;
        }
        Ok(socket)
    }
}

fn bind() -> Result<UdpSocket> {
    let socket = UdpSocket::bind(ANY_PORT)?;
    let options = socket2::SockRef::from(&socket);
    options.set_recv_buffer_size(SOCKET_BUFFER)?;
    options.set_send_buffer_size(SOCKET_BUFFER)?;
    Ok(socket)
}

fn on_tokio(end: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        // A task of its own, as in a real program: `block_on` polls its future less directly.
        .block_on(async { tokio::spawn(end).await? })
}

struct Stopwatch {
    wall: Instant,
    cpu: Duration,
}

impl Stopwatch {
    fn start() -> Self {
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        Self {
            wall: Instant::now(),
            cpu: Duration::new(cpu.tv_sec as u64, cpu.tv_nsec as u32),
        }
    }

    fn report(&self) -> Report {
        let now = Self::start();
        Report {
            seconds: (now.wall - self.wall).as_secs_f64(),
            cpu_seconds: (now.cpu - self.cpu).as_secs_f64(),
            bytes_copied: None,
            latency: None,
        }
    }
}
