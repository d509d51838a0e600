//! Streams whose every byte is checked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ebbtide_proto::{Dir, ReadError, Side, StreamId, WriteError};

use crate::net::Net;

pub(crate) fn noise(len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes.into()
}

/// One-way streams from one side.
pub(crate) struct Traffic {
    from: Side,
    pub(crate) ids: Vec<StreamId>,
    unsent: BTreeMap<StreamId, Bytes>,
    unread: BTreeMap<StreamId, Bytes>,
    accepted: Vec<StreamId>,
    last_progress: Instant,
    pub(crate) longest_stall: Duration,
}

impl Traffic {
    pub(crate) fn new(net: &mut Net, from: Side, sizes: &[usize]) -> Self {
        let open = |len: &usize| (net.end(from).streams().open(Dir::Uni).unwrap(), noise(*len));
        let unsent: BTreeMap<_, _> = sizes.iter().map(open).collect();
        Self {
            from,
            ids: unsent.keys().copied().collect(),
            unread: unsent.clone(),
            unsent,
            accepted: Vec::new(),
            last_progress: net.now,
            longest_stall: Duration::ZERO,
        }
    }

    /// Writes and reads what it can. Returns whether every stream has arrived whole.
    pub(crate) fn pump(&mut self, net: &mut Net) -> bool {
        let streams = net.end(self.from).streams();
        self.unsent.retain(|id, data| {
            assert!(matches!(
                streams.write_chunk(*id, data),
                Ok(_) | Err(WriteError::Blocked)
            ));
            !data.is_empty() || streams.finish(*id).is_err()
        });
        let Some(receiver) = &mut net.sessions[!self.from as usize] else {
            return false;
        };
        let streams = receiver.streams();
        self.accepted
            .extend(std::iter::from_fn(|| streams.accept(Dir::Uni)));
        self.accepted.retain(|id| {
            loop {
                let expected = self.unread.get_mut(id).expect("a stream that was sent");
                match streams.read_chunk(*id, usize::MAX) {
                    Ok(Some(chunk)) => {
                        assert!(chunk == expected.split_to(chunk.len()), "wrong bytes")
                    }
                    Ok(None) => {
                        assert_eq!(
                            self.unread.remove(id).unwrap().len(),
                            0,
                            "the stream ended early"
                        );
                        return false;
                    }
                    Err(ReadError::Blocked) => return true,
                    Err(error) => panic!("{error}"),
                }
                self.longest_stall = self.longest_stall.max(net.now - self.last_progress);
                self.last_progress = net.now;
            }
        });
        self.unread.is_empty()
    }

    pub(crate) fn pump_for(&mut self, net: &mut Net, time: Duration) {
        let end = net.now + time;
        net.until("time to pass", |net| {
            assert!(!self.pump(net), "the transfer was over too soon");
            net.now >= end
        });
    }

    #[track_caller]
    pub(crate) fn finish(&mut self, net: &mut Net) -> Duration {
        net.until("the streams to arrive", |net| self.pump(net))
    }
}

#[track_caller]
pub(crate) fn transfer(net: &mut Net, from: Side, sizes: &[usize]) -> Duration {
    Traffic::new(net, from, sizes).finish(net)
}
