//! One end of a run over loopback. Each is a process with one thread, and all have the same packet
//! size, cipher, socket buffers and payload check.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::ValueEnum;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::process::tell_parent;
use crate::stack::{Kind, Setup, Stack};

mod ours;
mod quinn;
mod tcp;
mod udp;
mod workload;

pub const UDP_PAYLOAD: u16 = 1452;
/// What Ebbtide asks for by itself.
const SOCKET_BUFFER: usize = 4 << 20;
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
    pub fn run(self) -> Result<Report> {
        match self.setup.stack {
            stack if stack.kind() == Kind::Ebbtide => on_tokio(ours::run(self)),
            Stack::Quinn | Stack::QuinnRing => on_tokio(quinn::run(self)),
            Stack::RustlsTcp => tcp::run(&self),
            Stack::RawUdp => udp::run(&self),
            stack => bail!("{stack} has no sockets"),
        }
    }

    /// Whether this end sends the bulk data, and how much a stream carries.
    fn bulk(&self) -> Result<(bool, u64)> {
        let Work::Bulk { direction, bytes } = self.work else {
            bail!("{} does only bulk transfers here", self.setup.stack);
        };
        let sends = self.server.is_none() == (direction == Direction::Download);
        Ok((sends, bytes))
    }

    fn bind(&self) -> Result<UdpSocket> {
        let socket = UdpSocket::bind(ANY_PORT)?;
        let options = socket2::SockRef::from(&socket);
        options.set_recv_buffer_size(SOCKET_BUFFER)?;
        options.set_send_buffer_size(SOCKET_BUFFER)?;
        if self.server.is_none() {
            tell_parent(&socket.local_addr()?)?;
        }
        Ok(socket)
    }
}

fn on_tokio(end: impl Future<Output = Result<Report>> + Send + 'static) -> Result<Report> {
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
