//! An application that sends streams of known content and checks every byte that arrives.

use std::collections::HashMap;
use std::sync::OnceLock;

use bytes::Bytes;
use ebbtide_proto::{Dir, ReadError, Side, StreamId, Streams, WriteError};

use crate::{Pair, Sim};

/// A prime, so that no wrong offset that a truncated field could give holds the same bytes.
const PERIOD: u64 = 1_048_573;

/// Up to `max` bytes of what stream `id` holds from `offset` on; at least one.
pub fn content(id: StreamId, offset: u64, max: usize) -> Bytes {
    static NOISE: OnceLock<Vec<u8>> = OnceLock::new();
    let noise = NOISE.get_or_init(|| {
        let mut noise = vec![0; PERIOD as usize];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        noise
    });
    let rest = &noise[((offset + u64::from(id) * 7919) % PERIOD) as usize..];
    Bytes::from_static(&rest[..max.min(rest.len())])
}

/// Unidirectional streams from one end of a connection to the other. It takes all such streams
/// that arrive, so one transfer at a time may run in each direction.
#[derive(Debug)]
pub struct Transfer {
    pair: Pair,
    sender: Side,
    /// In reverse order.
    unopened: Vec<u64>,
    sizes: HashMap<StreamId, u64>,
    writing: Vec<(StreamId, u64)>,
    reading: Vec<(StreamId, u64)>,
    unfinished: usize,
    received: u64,
    /// Chunks that are held on to, and checked again later.
    loans: Vec<(StreamId, u64, Bytes)>,
    erratic: Option<fastrand::Rng>,
}

impl Transfer {
    /// One stream of each of `sizes`, written and read as fast as possible.
    pub fn new(pair: Pair, sender: Side, sizes: &[u64]) -> Self {
        Self {
            pair,
            sender,
            unopened: sizes.iter().rev().copied().collect(),
            sizes: HashMap::new(),
            writing: Vec::new(),
            reading: Vec::new(),
            unfinished: sizes.len(),
            received: 0,
            loans: Vec::new(),
            erratic: None,
        }
    }

    /// Uses every way of writing and reading, in random sizes, and holds on to some chunks.
    pub fn erratic(self, seed: u64) -> Self {
        Self {
            erratic: Some(fastrand::Rng::with_seed(seed)),
            ..self
        }
    }

    /// The bytes read so far.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The streams opened so far, in order.
    pub fn streams(&self) -> Vec<StreamId> {
        let mut ids: Vec<_> = self.sizes.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// Runs the simulation until every stream has arrived whole.
    #[track_caller]
    pub fn run(&mut self, sim: &mut Sim) {
        sim.run_until(|sim| self.pump(sim));
    }

    /// Writes and reads all that can be, and returns whether every stream has arrived whole.
    pub fn pump(&mut self, sim: &mut Sim) -> bool {
        let seed = sim.seed();
        self.write(sim.end(self.pair, self.sender).streams());
        self.read(sim.end(self.pair, !self.sender).streams(), seed);
        for side in [self.sender, !self.sender]
            .into_iter()
            .filter(|_| self.unfinished > 0)
        {
            assert_eq!(
                sim.end(self.pair, side).close_reason(),
                None,
                "the {side} closed with seed {seed}"
            );
        }
        self.unfinished == 0
    }

    /// Picks one of `ways`, and a size.
    fn choose(&mut self, ways: u8) -> (u8, usize) {
        let Some(rng) = &mut self.erratic else {
            return (0, usize::MAX);
        };
        let scale = rng.u32(4..18);
        (rng.u8(..ways), rng.usize(1..1 << scale))
    }

    fn write(&mut self, streams: &mut Streams) {
        while let Some(&size) = self.unopened.last()
            && let Some(id) = streams.open(Dir::Uni)
        {
            self.unopened.pop();
            self.sizes.insert(id, size);
            self.writing.push((id, 0));
        }
        let mut writing = std::mem::take(&mut self.writing);
        writing.retain_mut(|(id, offset)| {
            while *offset < self.sizes[id] {
                let (way, max) = self.choose(2);
                let mut data = content(
                    *id,
                    *offset,
                    (self.sizes[id] - *offset).min(max as u64) as usize,
                );
                match if way == 0 {
                    streams.write_chunk(*id, &mut data)
                } else {
                    streams.write(*id, &data)
                } {
                    Ok(len) => *offset += len as u64,
                    Err(WriteError::Blocked) => return true,
                    Err(error) => panic!("writing stream {id}: {error}"),
                }
            }
            streams.finish(*id).expect("an open stream");
            false
        });
        self.writing = writing;
    }

    fn read(&mut self, streams: &mut Streams, seed: u64) {
        self.reading
            .extend(std::iter::from_fn(|| streams.accept(Dir::Uni)).map(|id| (id, 0)));
        let mut reading = std::mem::take(&mut self.reading);
        reading.retain_mut(|(id, offset)| {
            loop {
                match self.read_some(streams, *id, *offset, seed) {
                    Ok(Some(len)) => {
                        (*offset, self.received) =
                            (*offset + len as u64, self.received + len as u64)
                    }
                    Err(ReadError::Blocked) => return true,
                    Err(error) => panic!("reading stream {id} with seed {seed}: {error}"),
                    Ok(None) => {
                        assert_eq!(
                            *offset, self.sizes[id],
                            "the length of stream {id} with seed {seed}"
                        );
                        self.unfinished -= 1;
                        return false;
                    }
                }
            }
        });
        self.reading = reading;
        if self.loans.len() > 16 || self.unfinished == 0 {
            self.loans
                .drain(..)
                .for_each(|(id, offset, loan)| check(id, offset, &loan, seed));
        }
    }

    fn read_some(
        &mut self,
        streams: &mut Streams,
        id: StreamId,
        offset: u64,
        seed: u64,
    ) -> Result<Option<usize>, ReadError> {
        let left = (self.sizes[&id] - offset) as usize;
        let chunk = match self.choose(8) {
            (1..=3, max) => {
                let Some(ready) = streams.fill(id)? else {
                    return Ok(None);
                };
                let len = ready.len().min(max);
                check(id, offset, ready, seed);
                streams.consume(id, len);
                return Ok(Some(len));
            }
            (4, len) if left > 0 => streams.read_contiguous(id, len.min(left))?,
            (_, max) => match streams.read_chunk(id, max)? {
                Some(chunk) => chunk,
                None => return Ok(None),
            },
        };
        check(id, offset, &chunk, seed);
        if self.erratic.is_some() {
            self.loans.push((id, offset, chunk.clone()));
        }
        Ok(Some(chunk.len()))
    }
}

fn check(id: StreamId, mut offset: u64, mut data: &[u8], seed: u64) {
    while !data.is_empty() {
        let expected = content(id, offset, data.len());
        assert!(
            data.starts_with(&expected),
            "wrong bytes in stream {id} from {offset} with seed {seed}"
        );
        data = &data[expected.len()..];
        offset += expected.len() as u64;
    }
}
