//! Drives a stack that has no sockets of its own: full GSO and GRO batches, and no runtime.

use std::time::Instant;

use anyhow::Result;
use ebbtide::Side;

use super::udp::{Backlog, SEGMENTS, Socket};
use super::{Job, Stopwatch, TICK, TICK_BYTES};
use crate::cores::{self, Batch, Core, Place};
use crate::payload::Payload;
use crate::process::tell_parent;

/// The receiver's word that it has everything. No QUIC packet is this short.
const DONE: &[u8] = &[0];

struct End {
    core: Box<dyn Core>,
    socket: Socket,
    batch: Batch,
}

pub(super) fn run(job: &Job) -> Result<()> {
    let socket = Socket::new(job)?;
    let place = Place {
        side: job.server.map_or(Side::Server, |_| Side::Client),
        local: socket.socket.local_addr()?,
        remote: socket.remote,
    };
    let mut end = End {
        core: cores::new(&job.setup, place)?,
        socket,
        batch: Batch::default(),
    };
    // A download's first packets may arrive with the last of the handshake, and wait to be read.
    end.handshake(place.side)?;

    let (sends, bytes) = job.bulk()?;
    let stopwatch = Stopwatch::start();
    if sends {
        end.send(bytes, job.is_throttled())?;
    } else {
        end.receive(bytes)?;
    }
    tell_parent(&stopwatch.report())
}

impl End {
    fn handshake(&mut self, side: Side) -> Result<()> {
        if side == Side::Client {
            self.core.connect(Instant::now())?;
        }
        loop {
            let deadline = self.transmit()?;
            if self.core.is_established() {
                return Ok(());
            }
            self.socket.wait(deadline)?;
            let now = Instant::now();
            (self.socket).receive(|data, stride| self.core.receive(now, data, stride))?;
        }
    }

    fn send(&mut self, bytes: u64, is_throttled: bool) -> Result<()> {
        let mut withheld = if is_throttled { bytes } else { 0 };
        let mut payload = Payload::new(bytes - withheld);
        let (mut next_tick, mut is_done) = (Instant::now(), false);
        while !is_done {
            let now = Instant::now();
            while withheld > 0 && next_tick <= now {
                let released = withheld.min(TICK_BYTES);
                payload.lengthen(released);
                withheld -= released;
                next_tick += TICK;
            }
            self.core.write(&mut payload)?;
            let deadline = self.transmit()?;
            let backlog = self.socket.receive(|data, stride| {
                if data == DONE {
                    is_done = true;
                    return Ok(());
                }
                self.core.receive(now, data, stride)
            })?;
            if backlog == Backlog::None {
                let tick = (withheld > 0).then_some(next_tick);
                self.socket.wait(deadline.into_iter().chain(tick).min())?;
            }
        }
        Ok(())
    }

    fn receive(&mut self, bytes: u64) -> Result<()> {
        let mut payload = Payload::new(bytes);
        self.core.read(&mut payload)?;
        while payload.remaining() > 0 {
            let now = Instant::now();
            let backlog = self.socket.receive(|data, stride| {
                self.core.receive(now, data, stride)?;
                // While the batch is in the cache.
                self.core.read(&mut payload)
            })?;
            let deadline = self.transmit()?;
            if backlog != Backlog::More && payload.remaining() > 0 {
                self.socket.wait(deadline)?;
            }
        }
        self.socket.send(DONE, DONE.len())
    }

    /// Sends all that there is, and returns when the next timer is due.
    fn transmit(&mut self) -> Result<Option<Instant>> {
        let now = Instant::now();
        self.core.run_timers(now);
        while self.core.transmit(now, &mut self.batch, SEGMENTS)? {
            let stride = self.batch.stride;
            self.socket.send(self.batch.data(), stride)?;
        }
        Ok(self.core.run_timers(now))
    }
}
