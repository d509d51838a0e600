//! A client and a server on one thread, with nothing between them, and a clock on each step.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ebbtide::Side;
use serde::{Deserialize, Serialize};

use super::{Batch, Core, MAX_BATCH_BYTES, Place};
use crate::payload::Payload;
use crate::stack::{Setup, Stack};

/// The packet size of the Reverso paper.
pub const UDP_PAYLOAD: usize = 1350;
/// Longer than any stack delays an acknowledgement.
const ACK_DELAY: Duration = Duration::from_millis(30);
/// How far the clock jumps when neither end has anything to send.
const IDLE_STEP: Duration = Duration::from_micros(100);
const MAX_IDLE_STEPS: u32 = 100_000;

pub struct Pair {
    pub client: Box<dyn Core>,
    pub server: Box<dyn Core>,
    clock: Clock,
    sent: Payload,
    received: Payload,
    /// The datagrams on their way to each end.
    data: Flight,
    acks: Flight,
    rng: fastrand::Rng,
}

/// What a download cost.
#[derive(Default, Serialize, Deserialize)]
pub struct Cost {
    /// The server queues data and builds packets.
    pub send: Duration,
    /// The client takes packets, and the application reads and checks their data.
    pub receive: Duration,
    /// The client builds its acknowledgements and window updates.
    pub acknowledge: Duration,
    /// The server takes those.
    pub handle_acks: Duration,
    /// The bytes sent, in full packets.
    pub packets: f64,
    pub flights: u32,
    pub share_copied: Option<f64>,
}

impl Pair {
    pub fn new(stack: Stack) -> Result<Self> {
        let setup = Setup::new(stack, UDP_PAYLOAD as u16)?;
        Ok(Self {
            client: super::new(&setup, Place::in_memory(Side::Client))?,
            server: super::new(&setup, Place::in_memory(Side::Server))?,
            clock: Clock::new(),
            sent: Payload::new(u64::MAX),
            received: Payload::new(u64::MAX),
            data: Flight::default(),
            acks: Flight::default(),
            rng: fastrand::Rng::with_seed(1),
        })
    }

    /// Connects, and goes on until both ends are idle. Returns the server's time.
    pub fn handshake(&mut self) -> Result<Duration> {
        let mut spent = Duration::ZERO;
        self.clock.lap();
        self.client.connect(self.clock.now)?;
        for _ in 0..2 {
            loop {
                (self.acks).collect(&mut *self.client, self.clock.now, usize::MAX)?;
                if self.acks.is_empty() {
                    break;
                }
                self.clock.lap();
                self.acks.deliver(&mut *self.server, self.clock.now)?;
                (self.data).collect(&mut *self.server, self.clock.now, usize::MAX)?;
                spent += self.clock.lap();
                self.data.deliver(&mut *self.client, self.clock.now)?;
            }
            // Those that read the clock acknowledge at once.
            if !self.server.reads_the_clock() {
                self.clock.skip(ACK_DELAY);
            }
        }
        ensure!(
            self.client.is_established() && self.server.is_established(),
            "the handshake stalled"
        );
        Ok(spent)
    }

    /// Moves about `packets` packets to the client, `flight` at a time. Each changes places with
    /// the next with the probability `reordering`.
    pub fn download(&mut self, packets: u64, flight: usize, reordering: f64) -> Result<Cost> {
        let Self { clock, .. } = self;
        let (client, server) = (&mut *self.client, &mut *self.server);
        let (unread, copied) = (self.received.remaining(), client.bytes_copied());
        let (mut cost, mut idle_steps) = (Cost::default(), 0);
        // One more than the flight fills, since a short packet ends a batch early.
        let batches = 0..=flight.div_ceil(MAX_BATCH_BYTES / UDP_PAYLOAD);
        self.data.batches = batches.map(|_| client.new_batch()).collect();
        clock.lap();
        while cost.packets < packets as f64 {
            server.write(&mut self.sent)?;
            self.data.collect(server, clock.now, flight)?;
            if reordering > 0.0 {
                self.data.reorder(reordering, &mut self.rng);
            }
            cost.send += clock.lap();

            self.data.deliver(client, clock.now)?;
            client.read(&mut self.received)?;
            cost.receive += clock.lap();

            self.acks.collect(client, clock.now, usize::MAX)?;
            cost.acknowledge += clock.lap();

            self.acks.deliver(server, clock.now)?;
            cost.handle_acks += clock.lap();

            if self.data.is_empty() {
                idle_steps += 1;
                ensure!(idle_steps < MAX_IDLE_STEPS, "the download stalled");
                if server.reads_the_clock() {
                    std::thread::sleep(IDLE_STEP);
                    clock.lap();
                } else {
                    clock.skip(IDLE_STEP);
                }
            } else {
                idle_steps = 0;
                cost.flights += 1;
                cost.packets += self.data.bytes() as f64 / UDP_PAYLOAD as f64;
            }
        }
        let read = (unread - self.received.remaining()) as f64;
        ensure!(
            read > 0.9 * cost.packets * UDP_PAYLOAD as f64,
            "the packets carried too little data"
        );
        cost.share_copied = (client.bytes_copied().zip(copied))
            .map(|(after, before)| (after - before) as f64 / read);
        Ok(cost)
    }
}

/// Real time, with the waits cut out.
struct Clock {
    now: Instant,
    skipped: Duration,
}

impl Clock {
    fn new() -> Self {
        Self {
            now: Instant::now(),
            skipped: Duration::ZERO,
        }
    }

    /// The real time since the last lap.
    fn lap(&mut self) -> Duration {
        let now = Instant::now() + self.skipped;
        now - std::mem::replace(&mut self.now, now)
    }

    fn skip(&mut self, wait: Duration) {
        self.skipped += wait;
        self.now += wait;
    }
}

#[derive(Default)]
struct Flight {
    batches: Vec<Batch>,
    filled: usize,
}

impl Flight {
    /// Takes up to `count` datagrams from `core`, in place of those that were here.
    fn collect(&mut self, core: &mut dyn Core, now: Instant, mut count: usize) -> Result<()> {
        core.run_timers(now);
        self.filled = 0;
        while count > 0 {
            if self.filled == self.batches.len() {
                self.batches.push(Batch::default());
            }
            let batch = &mut self.batches[self.filled];
            if !core.transmit(now, batch, count.min(MAX_BATCH_BYTES / UDP_PAYLOAD))? {
                break;
            }
            ensure!(batch.stride <= UDP_PAYLOAD, "an oversized packet");
            count -= batch.count();
            self.filled += 1;
        }
        Ok(())
    }

    fn deliver(&mut self, core: &mut dyn Core, now: Instant) -> Result<()> {
        self.batches[..self.filled]
            .iter_mut()
            .try_for_each(|batch| core.receive_batch(now, batch))
    }

    fn reorder(&mut self, probability: f64, rng: &mut fastrand::Rng) {
        for batch in &mut self.batches[..self.filled] {
            let stride = batch.stride;
            let mut datagrams = batch.data().chunks_exact_mut(stride).peekable();
            while let (Some(this), Some(next)) = (datagrams.next(), datagrams.peek_mut()) {
                if rng.f64() < probability {
                    this.swap_with_slice(next);
                }
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.filled == 0
    }

    fn bytes(&self) -> usize {
        let batches = &self.batches[..self.filled];
        batches.iter().map(|batch| batch.len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_copied_tells_the_receive_paths_apart() {
        let share_copied = |stack| {
            let mut pair = Pair::new(stack).unwrap();
            pair.handshake().unwrap();
            pair.download(2000, 10, 0.0).unwrap().share_copied
        };
        assert!(share_copied(Stack::ReversoAwsLc).unwrap() < 0.05);
        assert!(share_copied(Stack::ReversoRing).unwrap() < 0.05);
        assert!(share_copied(Stack::V1InPlace).unwrap() > 0.95);
        assert_eq!(share_copied(Stack::Quinn), None);
    }
}
