//! The stacks that can be driven without sockets, behind one interface.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Result, bail};
use ebbtide::Side;
use ebbtide_proto::ReceiveBuffer;

use crate::payload::Payload;
use crate::stack::{Kind, Setup, Stack};

mod ours;
pub mod pair;
#[cfg(feature = "rivals")]
pub mod quiche;
mod quinn;

/// The most that one UDP send takes.
pub const MAX_BATCH_BYTES: usize = 65_507;

/// Datagrams laid end to end, as GSO takes them and GRO delivers them.
#[derive(Default)]
pub struct Batch {
    buffer: Vec<u8>,
    /// Takes the place of `buffer` on the way to Ebbtide, whose driver reads sockets into these.
    kept: Option<ReceiveBuffer>,
    len: usize,
    /// The length of each datagram; the last may be shorter.
    pub stride: usize,
}

impl Batch {
    pub fn data(&mut self) -> &mut [u8] {
        let len = self.len;
        match &mut self.kept {
            Some(kept) => &mut kept.space()[..len],
            None => &mut self.buffer[..len],
        }
    }

    pub fn count(&self) -> usize {
        self.len.div_ceil(self.stride)
    }

    fn space(&mut self) -> &mut [u8] {
        if let Some(kept) = &mut self.kept {
            return &mut kept.space()[..MAX_BATCH_BYTES];
        }
        self.buffer.resize(MAX_BATCH_BYTES, 0);
        &mut self.buffer
    }
}

/// Which end a core is, and where both ends are.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub side: Side,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl Place {
    pub fn in_memory(side: Side) -> Self {
        let address = |side| ([127, 0, 0, 1], if side == Side::Client { 1 } else { 2 }).into();
        Self {
            side,
            local: address(side),
            remote: address(!side),
        }
    }
}

/// An endpoint that works on one connection at a time, and one unidirectional stream of it.
pub trait Core {
    fn connect(&mut self, now: Instant) -> Result<()>;

    /// A server that has no connection accepts one.
    fn receive(&mut self, now: Instant, datagrams: &mut [u8], stride: usize) -> Result<()>;

    /// The same for a batch from [`new_batch`](Self::new_batch).
    fn receive_batch(&mut self, now: Instant, batch: &mut Batch) -> Result<()> {
        let stride = batch.stride;
        self.receive(now, batch.data(), stride)
    }

    /// Memory for datagrams on their way to this end.
    fn new_batch(&self) -> Batch {
        Batch::default()
    }

    /// Fills `batch` with up to `count` datagrams, and returns whether there were any.
    fn transmit(&mut self, now: Instant, batch: &mut Batch, count: usize) -> Result<bool>;

    /// Handles any timer that is due, and returns when the next one is.
    fn run_timers(&mut self, now: Instant) -> Option<Instant>;

    fn is_established(&self) -> bool;

    /// Queues as much as the stream takes.
    fn write(&mut self, payload: &mut Payload) -> Result<()>;

    /// Reads and checks all that has arrived.
    fn read(&mut self, payload: &mut Payload) -> Result<()>;

    /// Keeps the connection as it is, and makes way for another.
    fn set_aside(&mut self);

    /// Frees the connection, and makes way for another.
    fn forget(&mut self);

    /// Whether it ignores the time that it is given, so that no wait can be skipped.
    fn reads_the_clock(&self) -> bool {
        false
    }

    /// For a stack that counts the received bytes that it copied.
    fn bytes_copied(&self) -> Option<u64> {
        None
    }
}

pub fn new(setup: &Setup, place: Place) -> Result<Box<dyn Core>> {
    Ok(match setup.stack {
        stack if stack.kind() == Kind::Ebbtide => Box::new(ours::Ours::new(setup, place)?),
        Stack::Quinn | Stack::QuinnRing => Box::new(quinn::Quinn::new(setup, place)?),
        #[cfg(feature = "rivals")]
        Stack::Quiche => Box::new(quiche::Driver::<quiche::Quiche>::new(setup, place)?),
        #[cfg(feature = "rivals")]
        Stack::Quiceh => Box::new(quiche::Driver::<quiche::Quiceh>::new(setup, place)?),
        stack => bail!("{stack} cannot be driven without sockets"),
    })
}
