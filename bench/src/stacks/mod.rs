//! The contenders. Each moves one stream on one thread, with the same packet size, cipher, socket
//! buffers and payload check.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use ebbtide::{CryptoBackend, Version};
use rustix::time::{ClockId, clock_gettime};
use rustls::CipherSuite;
use rustls::crypto::{CryptoProvider, aws_lc_rs, ring};
use serde::{Deserialize, Serialize};

use crate::payload::Payload;

mod ours;
mod quinn;

const UDP_PAYLOAD: u16 = 1452;
/// What Ebbtide asks for by itself.
const SOCKET_BUFFER: usize = 4 << 20;
const SERVER_NAME: &str = "localhost";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Stack {
    Reverso,
    V1,
    /// v1 without its guess at where a packet's data belongs.
    V1InPlace,
    ReversoRing,
    Quinn,
    QuinnRing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Direction {
    Download,
    Upload,
}

/// What a client needs to reach the server.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    address: SocketAddr,
    certificate: Vec<u8>,
}

/// What one end spent, from the end of the handshake to the end of the stream.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub bytes_copied: Option<u64>,
}

/// One end's part in a run.
struct Job {
    socket: UdpSocket,
    role: Role,
    sends: bool,
    payload: Payload,
}

enum Role {
    Server(rustls::ServerConfig),
    Client(rustls::ClientConfig, SocketAddr),
}

impl Stack {
    pub fn is_rival(self) -> bool {
        matches!(self, Self::Quinn | Self::QuinnRing)
    }

    #[allow(
        deprecated,
        reason = "ring is a rival's fastest choice on some processors"
    )]
    fn provider(self) -> Arc<CryptoProvider> {
        let mut provider = if self == Self::QuinnRing {
            ring::default_provider()
        } else {
            aws_lc_rs::default_provider()
        };
        provider
            .cipher_suites
            .retain(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider.into()
    }

    fn run(self, job: Job) -> Result<()> {
        let report = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(async {
                // A task of its own, as in a real program: `block_on` polls its future less directly.
                let task = match self {
                    Self::Reverso => {
                        tokio::spawn(ours::run(job, Version::Reverso, |config| config))
                    }
                    Self::V1 => tokio::spawn(ours::run(job, Version::V1, |config| config)),
                    Self::V1InPlace => tokio::spawn(ours::run(job, Version::V1, |config| {
                        config.always_decrypt_in_place(true)
                    })),
                    Self::ReversoRing => tokio::spawn(ours::run(job, Version::Reverso, |config| {
                        config.crypto_backend(CryptoBackend::Ring)
                    })),
                    Self::Quinn | Self::QuinnRing => tokio::spawn(quinn::run(job)),
                };
                task.await?
            })?;
        println!("{}", serde_json::to_string(&report)?);
        Ok(())
    }
}

pub fn serve(stack: Stack, direction: Direction, bytes: u64) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed([SERVER_NAME.into()])?;
    let tls = rustls::ServerConfig::builder_with_provider(stack.provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(
            vec![identity.cert.der().clone()],
            identity.signing_key.into(),
        )?;
    let socket = bind()?;
    let invitation = Invitation {
        address: socket.local_addr()?,
        certificate: identity.cert.der().to_vec(),
    };
    println!("{}", serde_json::to_string(&invitation)?);
    stack.run(Job {
        socket,
        role: Role::Server(tls),
        sends: direction == Direction::Download,
        payload: Payload::new(bytes),
    })
}

pub fn connect(
    stack: Stack,
    direction: Direction,
    bytes: u64,
    invitation: &Invitation,
) -> Result<()> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(invitation.certificate.clone().into())?;
    let tls = rustls::ClientConfig::builder_with_provider(stack.provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let role = Role::Client(tls, invitation.address);
    stack.run(Job {
        socket: bind()?,
        role,
        sends: direction == Direction::Upload,
        payload: Payload::new(bytes),
    })
}

fn bind() -> Result<UdpSocket> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    let options = socket2::SockRef::from(&socket);
    options.set_recv_buffer_size(SOCKET_BUFFER)?;
    options.set_send_buffer_size(SOCKET_BUFFER)?;
    Ok(socket)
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

    fn report(&self, bytes_copied: Option<u64>) -> Report {
        let now = Self::start();
        Report {
            seconds: (now.wall - self.wall).as_secs_f64(),
            cpu_seconds: (now.cpu - self.cpu).as_secs_f64(),
            bytes_copied,
        }
    }
}
