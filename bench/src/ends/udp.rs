//! UDP with GSO and GRO and no runtime: the floor over loopback.

use std::io::{ErrorKind, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::event::{PollFd, PollFlags, poll};

use super::{Job, Report, Stopwatch, UDP_PAYLOAD};
use crate::cores::MAX_BATCH_BYTES;
use crate::payload::Payload;

/// The most datagrams in one send.
pub const SEGMENTS: usize = MAX_BATCH_BYTES / UDP_PAYLOAD as usize;
/// The GRO batches that one system call reads.
const BUFFERS: usize = 8;
const BUFFER_BYTES: usize = 64 << 10;
/// How long the peer may be silent before the run has failed.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// What raw UDP may have unread. It fits the socket's buffer, so nothing is lost.
const WINDOW: u64 = 2 << 20;

/// What a read found.
#[derive(Clone, Copy, PartialEq)]
pub enum Backlog {
    None,
    /// It took all that there was.
    Drained,
    /// It reached its limit.
    More,
}

pub struct Socket {
    pub socket: UdpSocket,
    /// Absent if each system call is to carry one datagram.
    state: Option<UdpSocketState>,
    buffers: Vec<u8>,
    pub remote: SocketAddr,
}

impl Socket {
    /// A server waits here for its client's first datagram.
    pub fn new(job: &Job) -> Result<Self> {
        let socket = job.bind()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let remote = match job.server {
            Some(server) => server,
            None => socket.peek_from(&mut [0])?.1,
        };
        socket.set_nonblocking(true)?;
        let state = job.batches().then(|| UdpSocketState::new((&socket).into()));
        Ok(Self {
            state: state.transpose()?,
            buffers: vec![0; BUFFERS * BUFFER_BYTES],
            remote,
            socket,
        })
    }

    pub fn send(&self, contents: &[u8], stride: usize) -> Result<()> {
        let Some(state) = &self.state else {
            for datagram in contents.chunks(stride) {
                self.socket.send_to(datagram, self.remote)?;
            }
            return Ok(());
        };
        let transmit = Transmit {
            destination: self.remote,
            ecn: None,
            contents,
            segment_size: Some(stride),
            src_ip: None,
        };
        // Loopback frees the send buffer within the call, so this never has to wait.
        Ok(state.try_send((&self.socket).into(), &transmit)?)
    }

    /// Passes on what has arrived, up to a limit, with the stride of each batch.
    pub fn receive(
        &mut self,
        mut take: impl FnMut(&mut [u8], usize) -> Result<()>,
    ) -> Result<Backlog> {
        let Some(state) = &self.state else {
            return self.receive_singly(take);
        };
        let mut buffers = self.buffers.chunks_mut(BUFFER_BYTES);
        let mut buffers: [_; BUFFERS] =
            std::array::from_fn(|_| IoSliceMut::new(buffers.next().unwrap_or_default()));
        let mut metas = [RecvMeta::default(); BUFFERS];
        let count = match state.recv((&self.socket).into(), &mut buffers, &mut metas) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Backlog::None),
            count => count?,
        };
        for (buffer, meta) in buffers.iter_mut().zip(&metas[..count]) {
            take(&mut buffer[..meta.len], meta.stride)?;
        }
        Ok(if count < BUFFERS {
            Backlog::Drained
        } else {
            Backlog::More
        })
    }

    fn receive_singly(
        &mut self,
        mut take: impl FnMut(&mut [u8], usize) -> Result<()>,
    ) -> Result<Backlog> {
        let mut backlog = Backlog::None;
        for _ in 0..BUFFERS * SEGMENTS {
            let len = match self.socket.recv(&mut self.buffers) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(backlog),
                len => len?,
            };
            take(&mut self.buffers[..len], len)?;
            backlog = Backlog::Drained;
        }
        Ok(Backlog::More)
    }

    /// Sleeps until a datagram arrives or `deadline` passes.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        let timeout = deadline.map_or(PATIENCE, |deadline| {
            PATIENCE.min(deadline.saturating_duration_since(Instant::now()))
        });
        let readable = PollFd::new(&self.socket, PollFlags::IN);
        let ready = poll(&mut [readable], Some(&timeout.try_into()?))?;
        ensure!(ready > 0 || timeout < PATIENCE, "the peer fell silent");
        Ok(())
    }
}

/// No cipher, no headers and no recovery. The receiver only reports how much is still to come.
pub(super) fn run(job: &Job) -> Result<Report> {
    let (sends, bytes) = job.bulk()?;
    let (mut socket, mut payload) = (Socket::new(job)?, Payload::new(bytes));
    let report_progress = |socket: &Socket, left: u64| socket.send(&left.to_le_bytes(), 8);
    if job.server.is_some() {
        report_progress(&socket, bytes)?;
    } else {
        socket.socket.recv(&mut [0; 8])?;
    }

    let stopwatch = Stopwatch::start();
    let mut undelivered = bytes;
    while undelivered > 0 {
        let backlog = if sends {
            while undelivered - payload.remaining() < WINDOW
                && let Some(chunk) = payload.take_chunk(SEGMENTS * usize::from(UDP_PAYLOAD))
            {
                socket.send(&chunk, UDP_PAYLOAD.into())?;
            }
            socket.receive(|progress, _| {
                undelivered = u64::from_le_bytes((&*progress).try_into()?);
                Ok(())
            })?
        } else {
            let backlog = socket.receive(|data, _| payload.check(data))?;
            if undelivered - payload.remaining() >= undelivered.min(WINDOW / 4) {
                undelivered = payload.remaining();
                report_progress(&socket, undelivered)?;
            }
            backlog
        };
        if backlog == Backlog::None {
            socket.wait(None)?;
        }
    }
    Ok(stopwatch.report())
}
