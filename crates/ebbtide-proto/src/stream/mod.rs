//! The stream engine: stream states, flow control and buffers. It knows frames but not packets,
//! so any carrier can drive it.
//!
//! - `recv` and `read` are the receiving half, as the peer and the application see it.
//! - `send` and `write` are the sending half, likewise.
//! - `pinned` and `spread` serve a carrier that has several paths.
//! - `control` turns pending flow-control and reset signals into frames.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use self::id::Numbering;
use self::recv::Receiver;
use self::send::Sender;
use crate::error::{Code, TransportError};
use crate::limits::MAX_STREAM_COUNT;
use crate::load::{Pressure, Seat};
use crate::wire::params::Params;
use crate::wire::protected::HEADER_STREAM_IDS;
use crate::{Event, Side, TransportConfig};

#[cfg(feature = "extension")]
mod choice;
mod control;
mod error;
mod id;
mod pinned;
mod pool;
mod queue;
mod read;
mod recv;
mod recv_buffer;
mod send;
mod send_buffer;
mod spares;
mod spread;
mod window;
mod write;

pub(crate) use self::control::Control;
pub use self::error::{ReadError, WriteError};
pub use self::id::{Dir, StreamId};
pub(crate) use self::pool::{Block, Pool};
pub(crate) use self::recv::{Arrival, Outcome, RunData, Vacancy};
pub(crate) use self::send::{DataSink, Offer};
pub(crate) use self::send_buffer::SendBuffer;

/// Stream IDs are consecutive and limited by us, so a fast unkeyed hash is safe.
type StreamMap<T> = FxHashMap<StreamId, Box<T>>;

/// The streams of one connection.
///
/// Reading borrows and then consumes: [`fill`](Self::fill) shows the bytes where they were
/// decrypted, and [`consume`](Self::consume) frees them.
///
/// ```
/// use ebbtide_proto::{ReadError, StreamId, Streams};
///
/// /// Handles `Event::Readable`, and returns whether the stream has ended.
/// fn count_lines(streams: &mut Streams, id: StreamId, lines: &mut usize) -> Result<bool, ReadError> {
///     loop {
///         let bytes = match streams.fill(id) {
///             Ok(Some(bytes)) => bytes,
///             Ok(None) => return Ok(true),
///             Err(ReadError::Blocked) => return Ok(false),
///             Err(error) => return Err(error),
///         };
///         *lines += bytes.iter().filter(|byte| **byte == b'\n').count();
///         let len = bytes.len();
///         streams.consume(id, len);
///     }
/// }
/// ```
pub struct Streams {
    side: Side,
    config: Arc<TransportConfig>,
    numbering: Numbering,
    sender: Sender,
    receiver: Receiver,
    /// The streams that we open, by [`Dir`].
    local: [LocalCount; 2],
    /// The streams that the peer opens, by [`Dir`].
    remote: [RemoteCount; 2],
    control: VecDeque<Control>,
    events: VecDeque<Event>,
    pub(crate) seat: Seat,
}

#[derive(Debug, Default)]
struct LocalCount {
    opened: u64,
    limit: u64,
    /// Whether an `open` has failed at this limit.
    blocked: bool,
}

#[derive(Debug)]
struct RemoteCount {
    opened: u64,
    accepted: u64,
    /// How many were opened before the handshake completed; `None` until then.
    early: Option<u64>,
    closed: u64,
    /// The limit that the peer has been told.
    limit: u64,
    concurrent: u64,
    update_queued: bool,
}

impl RemoteCount {
    fn new(concurrent: u32) -> Self {
        let concurrent = concurrent.into();
        Self {
            opened: 0,
            accepted: 0,
            early: None,
            closed: 0,
            limit: concurrent,
            concurrent,
            update_queued: false,
        }
    }

    fn next_limit(&self) -> u64 {
        (self.closed + self.concurrent).min(MAX_STREAM_COUNT)
    }

    /// Credit goes out in batches, unless the peer is about to run out.
    fn claim_update(&mut self) -> bool {
        let (gain, batch) = (self.next_limit() - self.limit, self.concurrent / 8);
        let due =
            !self.update_queued && gain > 0 && (gain > batch || self.limit - self.opened <= batch);
        self.update_queued |= due;
        due
    }
}

/// Which half of a stream a frame from the peer is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Half {
    Sending,
    Receiving,
}

impl Streams {
    pub(crate) fn new(
        side: Side,
        config: Arc<TransportConfig>,
        pool: Arc<Pool>,
        seat: Seat,
    ) -> Self {
        Self {
            side,
            numbering: Numbering::default(),
            sender: Sender::default(),
            receiver: Receiver::new(&config, pool),
            local: Default::default(),
            remote: [config.max_bidi_streams, config.max_uni_streams].map(RemoteCount::new),
            control: VecDeque::new(),
            events: VecDeque::new(),
            seat,
            config,
        }
    }

    /// Opens a stream, if the peer allows one more. If not,
    /// [`Event::StreamAvailable`] will follow.
    ///
    /// The peer learns of the stream when something is written, or on [`announce`](Self::announce).
    pub fn open(&mut self, dir: Dir) -> Option<StreamId> {
        let count = &mut self.local[dir as usize];
        let id = self.numbering.id(self.side, dir, count.opened);
        let unnameable = self.sender.strict && id.0 >= HEADER_STREAM_IDS;
        if count.opened >= count.limit || unnameable {
            if !std::mem::replace(&mut count.blocked, true) {
                self.control.push_back(Control::StreamsBlocked(dir));
            }
            return None;
        }
        count.opened += 1;
        self.create(id);
        Some(id)
    }

    /// Takes the next stream that the peer has opened. If there is none,
    /// [`Event::StreamOpened`] will follow.
    pub fn accept(&mut self, dir: Dir) -> Option<StreamId> {
        let count = &mut self.remote[dir as usize];
        (count.accepted < count.opened).then(|| {
            count.accepted += 1;
            self.numbering.id(!self.side, dir, count.accepted - 1)
        })
    }

    /// Whether the peer opened a stream before the handshake completed, in 0-RTT packets.
    pub fn is_0rtt(&self, id: StreamId) -> bool {
        let early = self.remote[id.dir() as usize].early;
        id.initiator() != self.side
            && early.is_none_or(|count| self.numbering.ordinal(id) < Some(count))
    }

    pub(crate) fn on_handshake_complete(&mut self) {
        self.remote
            .iter_mut()
            .for_each(|count| count.early = Some(count.opened));
    }

    /// Applies the peer's limits, whether remembered for 0-RTT or fresh. No stream exists before.
    pub(crate) fn start(&mut self, peer: &Params, reversed: bool) {
        self.numbering.skips_zero = reversed;
        self.sender.strict = reversed && !peer.relaxed_reverso;
        self.apply_send_limits(peer);
        self.on_max_streams(Dir::Bi, peer.max_streams_bidi);
        self.on_max_streams(Dir::Uni, peer.max_streams_uni);
    }

    /// Forgets all that was sent as 0-RTT, to send it afresh under the limits that
    /// [`start`](Self::start) brings next. Fails if those would not allow the streams that are open.
    pub(crate) fn rewind(&mut self, peer: &Params) -> bool {
        let limits = [peer.max_streams_bidi, peer.max_streams_uni];
        if self
            .local
            .iter()
            .zip(limits)
            .any(|(count, limit)| count.opened > limit)
        {
            return false;
        }
        self.local
            .iter_mut()
            .for_each(|count| count.limit = count.opened);
        self.sender.rewind();
        true
    }

    /// Whether there may be frames to send or events to poll. If not, a read or write need not be
    /// followed by driving the connection.
    #[inline]
    pub fn needs_driving(&self) -> bool {
        self.has_control()
            || self.has_data()
            || self.has_pinned_data()
            || !self.events.is_empty()
            || self.seat.is_waiting()
    }

    pub(crate) fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub(crate) fn on_max_streams(&mut self, dir: Dir, limit: u64) {
        let count = &mut self.local[dir as usize];
        if limit > count.limit {
            count.limit = limit;
            if std::mem::take(&mut count.blocked) {
                self.events.push_back(Event::StreamAvailable(dir));
            }
        }
    }

    fn has(&self, id: StreamId, half: Half) -> bool {
        id.dir() == Dir::Bi || (id.initiator() == self.side) == (half == Half::Sending)
    }

    fn create(&mut self, id: StreamId) {
        if self.has(id, Half::Sending) {
            self.sender
                .create(id, self.side, self.receiver.memory.pool());
        }
        if self.has(id, Half::Receiving) {
            self.receiver.create(id, self.config.stream_window);
        }
    }

    /// Checks a stream that an authenticated frame names, and opens it, with all lower ones of its
    /// kind, if it is the peer's and new (RFC 9000 §3.2). Success may mean that it has closed.
    fn admit(&mut self, id: StreamId, half: Half) -> Result<(), TransportError> {
        let bad_state = |reason| Err(Code::STREAM_STATE_ERROR.because(reason));
        if !self.has(id, half) {
            return bad_state("frame for the wrong direction of a stream");
        }
        let Some(ordinal) = self.numbering.ordinal(id) else {
            return bad_state("VReverso has no stream 0");
        };
        let dir = id.dir();
        if id.initiator() == self.side {
            return match ordinal < self.local[dir as usize].opened {
                true => Ok(()),
                false => bad_state("frame for a stream that we have not opened"),
            };
        }
        let count = &mut self.remote[dir as usize];
        if ordinal >= count.limit {
            return Err(Code::STREAM_LIMIT_ERROR.because("too many streams"));
        }
        let new = count.opened..ordinal + 1;
        if !new.is_empty() {
            if count.accepted == count.opened {
                self.events.push_back(Event::StreamOpened(dir));
            }
            count.opened = new.end;
            new.for_each(|ordinal| self.create(self.numbering.id(!self.side, dir, ordinal)));
            self.offer_streams(dir);
        }
        Ok(())
    }

    /// Lets the peer open another stream once both halves of one of its own are gone.
    fn on_half_closed(&mut self, id: StreamId) {
        let gone =
            !self.sender.streams.contains_key(&id) && !self.receiver.streams.contains_key(&id);
        if gone && id.initiator() != self.side {
            self.remote[id.dir() as usize].closed += 1;
            self.offer_streams(id.dir());
        }
    }

    fn offer_streams(&mut self, dir: Dir) {
        if self.remote[dir as usize].claim_update() {
            self.control.push_back(Control::MaxStreams(dir));
        }
    }

    /// Tells the endpoint what the buffers hold, with `others` bytes that the carrier has. Fails if
    /// the connection must make room.
    #[inline]
    pub(crate) fn settle_memory(
        &mut self,
        now: Instant,
        others: usize,
    ) -> Result<(), TransportError> {
        let held = self.receiver.memory.allocated() + self.sender.held + others as u64;
        match self.seat.hold(now, held) {
            Pressure::Unchanged => {}
            Pressure::Eased => self.on_freed(0),
            Pressure::Excess => {
                return Err(Code::INTERNAL_ERROR.because("the buffer memory is used up"));
            }
        }
        Ok(())
    }

    pub(crate) fn add_stats(&self, stats: &mut crate::ConnectionStats) {
        stats.stream_bytes_sent = self.sender.sent;
        stats.stream_bytes_resent = self.sender.resent;
        stats.stream_bytes_received = self.receiver.received;
        stats.bytes_copied = self.receiver.copied;
        stats.receive_window = self.receiver.window.size;
        stats.receive_memory = self.receiver.memory.allocated();
        stats.send_memory = self.sender.held;
    }
}

impl std::fmt::Debug for Streams {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut streams = f.debug_struct("Streams");
        streams
            .field("local", &self.local)
            .field("remote", &self.remote)
            .finish_non_exhaustive()
    }
}
