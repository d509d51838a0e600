//! The receiving half of streams, as the peer's frames drive it (RFC 9000 §3.2, §4).

use std::sync::Arc;

use bytes::BytesMut;

use super::pool::{Block, Memory, Pool};
use super::recv_buffer::{RecvBuffer, Supply};
use super::window::Window;
use super::{Control, Half, StreamId, StreamMap, Streams};
use crate::error::{Code, TransportError};
use crate::limits::{STREAM_GAPS, WINDOW_GROWTH_PER_BYTE, WINDOW_PER_GAP};
use crate::tuning::LARGE_FRAME;
use crate::wire::frame::Chunk;
use crate::wire::protected::Truncated;
use crate::{Event, TransportConfig, VarInt};

pub(super) struct Receiver {
    pub(super) streams: StreamMap<Recv>,
    pub(super) window: Window,
    /// The sum of every stream's highest offset, which the connection's limit applies to.
    pub(super) received: u64,
    /// The sum of every stream's `credited`.
    pub(super) credited: u64,
    /// The data that has really come. Gaps and resets raise the two above at no cost to the peer.
    arrived: u64,
    pub(super) memory: Memory,
    pub(super) copied: u64,
    /// Where a large packet lands if its stream has no room ready, as when the packet opens the
    /// stream or the MTU has just risen. The stream then takes the block over.
    spare: Option<Block>,
}

pub(super) struct Recv {
    pub(super) buffer: RecvBuffer,
    pub(super) window: Window,
    pub(super) state: State,
    pub(super) final_size: Option<u64>,
    /// One past the highest offset that the peer has used.
    highest: u64,
    /// How much of the stream has been returned to the connection's window. It only rises, so
    /// each byte is returned once, whether it is read, stopped or reset.
    credited: u64,
    /// The gap-free length at which the application wants to hear of the stream.
    pub(super) wake_at: u64,
    /// Whether data has arrived since the last search for idle streams.
    busy: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Open,
    /// The peer reset the stream, and the application has yet to learn of it.
    Reset(VarInt),
    /// The application stopped the stream, whose final size is still to come.
    Stopped(VarInt),
}

/// Where a STREAM frame's data is.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Arrival<'a> {
    /// Outside the stream's buffer.
    Elsewhere(&'a [u8]),
    /// In a [`Vacancy`] of its stream, at its own offset.
    InPlace,
    /// At the start of the connection's spare block.
    InSpare,
}

/// Where the data of a run of STREAM frames is.
pub(crate) enum RunData<'a> {
    /// In its stream's [`room`](Streams::room).
    InPlace,
    /// The same, and one more frame has landed right after it.
    BeforeMore,
    Borrowed(&'a [u8]),
    /// In a receive buffer, which the stream may keep.
    Owned(BytesMut),
}

/// What became of a STREAM frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum Outcome {
    Taken,
    /// The stream has too many gaps. The frame must go unacknowledged, so that it comes again.
    Refused,
}

/// Stream memory that a packet can be decrypted into before it is authenticated.
pub(crate) struct Vacancy<'a> {
    pub(crate) bytes: &'a mut [u8],
    /// The stream offset of the first byte after the borrowed ones.
    pub(crate) offset: u64,
    /// How many leading bytes hold unread data, which must be put back whatever happens.
    pub(crate) borrowed: usize,
    /// How to report data that lands here.
    pub(crate) arrival: Arrival<'static>,
}

impl Receiver {
    pub(super) fn new(config: &TransportConfig, pool: Arc<Pool>) -> Self {
        Self {
            streams: StreamMap::default(),
            window: Window::new(config.connection_window),
            received: 0,
            credited: 0,
            arrived: 0,
            memory: Memory::new(pool),
            copied: 0,
            spare: None,
        }
    }

    pub(super) fn create(&mut self, id: StreamId, window: u64) {
        let stream = self.memory.pool().receiving.boxed(|spare| Recv {
            buffer: spare
                .map(|spare| std::mem::take(&mut spare.buffer))
                .unwrap_or_default(),
            window: Window::new(window),
            state: State::Open,
            final_size: None,
            highest: 0,
            credited: 0,
            wake_at: 1,
            busy: false,
        });
        self.streams.insert(id, stream);
    }

    fn drop_spare(&mut self) {
        if let Some(block) = self.spare.take() {
            self.memory.give(block);
        }
    }

    /// Grows the connection's window towards `wanted`, as far as the peer has earned that and the
    /// endpoint's budget allows.
    pub(super) fn grow(&mut self, wanted: u64, config: &TransportConfig) {
        let earned = self.arrived.saturating_mul(WINDOW_GROWTH_PER_BYTE);
        let more = wanted
            .min(earned.saturating_add(config.connection_window))
            .min(config.max_receive_window)
            .saturating_sub(self.window.size);
        if more > 0 {
            self.window.size += self.memory.reserve(more);
        }
    }
}

impl Recv {
    /// Checks and records that the stream reaches `end`. `credit` is what the connection's limit
    /// has left. Returns how much of that is newly used.
    #[inline]
    fn reach(&mut self, end: u64, is_final: bool, credit: u64) -> Result<u64, TransportError> {
        let bad_size = match self.final_size {
            Some(size) => end > size || (is_final && end != size),
            None => is_final && end < self.highest,
        };
        if bad_size {
            return Err(Code::FINAL_SIZE_ERROR.because("the stream's final size changed"));
        }
        let new = end.saturating_sub(self.highest);
        if end > self.window.limit || new > credit {
            return Err(Code::FLOW_CONTROL_ERROR.because("more data than allowed"));
        }
        self.highest += new;
        if is_final {
            self.final_size = Some(end);
        }
        Ok(new)
    }

    /// Returns the connection credit that the stream no longer ties up. Bytes of an awaited
    /// message tie up none, since the application has already set memory aside for them.
    #[inline]
    pub(super) fn release_credit(&mut self) -> u64 {
        let free = match self.state {
            State::Open => self
                .buffer
                .read_offset()
                .max(self.buffer.reserved_until().min(self.highest)),
            State::Reset(_) | State::Stopped(_) => self.highest,
        };
        let released = free.saturating_sub(self.credited);
        self.credited += released;
        released
    }

    /// Marks an event as sent if the reader has something new to see.
    #[inline]
    fn claim_wake(&mut self) -> bool {
        let ready = self.buffer.ready_offset();
        let ended = self.state != State::Open || self.final_size == Some(ready);
        let due = self.wake_at != u64::MAX && (ready >= self.wake_at || ended);
        if due {
            self.wake_at = u64::MAX;
        }
        due
    }
}

impl Streams {
    /// Where a packet whose header names this stream and offset can be decrypted. The header is
    /// not authenticated, so this allocates nothing and changes nothing.
    #[inline]
    pub(crate) fn vacancy(
        &mut self,
        id: StreamId,
        offset: Truncated,
        len: usize,
    ) -> Option<Vacancy<'_>> {
        let Receiver { streams, spare, .. } = &mut self.receiver;
        let buffer = streams.get_mut(&id).map(|stream| &mut stream.buffer);
        let offset = offset.expand(buffer.as_ref().map_or(0, |buffer| buffer.ready_offset()));
        let (bytes, arrival) = match buffer.and_then(|buffer| buffer.vacancy(offset, len)) {
            Some(bytes) => (bytes, Arrival::InPlace),
            None if len < LARGE_FRAME || id.0 == 0 => return None,
            None => (spare.as_mut()?.data.get_mut(..len)?, Arrival::InSpare),
        };
        Some(Vacancy {
            bytes,
            offset,
            borrowed: 0,
            arrival,
        })
    }

    /// The same for a forward packet that is guessed to continue `id` after `lead` bytes of fields.
    #[inline]
    pub(crate) fn guessed_vacancy(
        &mut self,
        id: StreamId,
        lead: usize,
        len: usize,
    ) -> Option<Vacancy<'_>> {
        let buffer = &mut self.receiver.streams.get_mut(&id)?.buffer;
        let offset = buffer.ready_offset();
        let (bytes, borrowed) = buffer.vacancy_after(lead, len)?;
        Some(Vacancy {
            bytes,
            offset,
            borrowed,
            arrival: Arrival::InPlace,
        })
    }

    /// The bytes from `offset` on that the stream has allocated in one piece, and that hold nothing.
    #[inline]
    pub(crate) fn room(&mut self, id: StreamId, offset: u64) -> &mut [u8] {
        let stream = self.receiver.streams.get_mut(&id);
        stream
            .and_then(|stream| stream.buffer.room(offset))
            .unwrap_or_default()
    }

    /// Moves an empty block's start past `lead` bytes, so that the data after them is in place.
    #[inline]
    pub(crate) fn skip_lead(&mut self, id: StreamId, lead: usize) {
        if let Some(stream) = self.receiver.streams.get_mut(&id) {
            stream.buffer.skip_lead(lead);
        }
    }

    /// Counts stream bytes that were decrypted to the wrong place and had to be moved out again.
    pub(crate) fn count_misplaced(&mut self, bytes: u64) {
        self.receiver.copied += bytes;
    }

    #[inline]
    pub(crate) fn on_data(
        &mut self,
        chunk: Chunk,
        arrival: Arrival<'_>,
    ) -> Result<Outcome, TransportError> {
        let range = chunk.offset..chunk.end();
        self.store(chunk, chunk.len, |buffer, supply, spare| match arrival {
            Arrival::InPlace => {
                buffer.commit(range, supply);
                0
            }
            Arrival::InSpare => {
                buffer.adopt(spare.take().expect("the data landed in it"), range, supply)
            }
            Arrival::Elsewhere(data) => buffer.insert(chunk.offset, data, supply),
        })
    }

    /// Takes consecutive frames, each of about `frame_len` bytes, as one.
    #[inline]
    pub(crate) fn on_run(
        &mut self,
        chunk: Chunk,
        frame_len: u32,
        data: RunData<'_>,
    ) -> Result<Outcome, TransportError> {
        let range = chunk.offset..chunk.end();
        self.store(chunk, frame_len, |buffer, supply, _| {
            match data {
                RunData::InPlace => buffer.commit(range, supply),
                RunData::BeforeMore => buffer.record(range),
                RunData::Borrowed(data) => return buffer.insert(chunk.offset, data, supply),
                RunData::Owned(data) => return buffer.keep(chunk.offset, data, supply),
            }
            0
        })
    }

    /// Checks a frame, and has `place` store its data and say how much of it was copied.
    #[inline]
    fn store(
        &mut self,
        chunk: Chunk,
        frame_len: u32,
        place: impl FnOnce(&mut RecvBuffer, &mut Supply<'_>, &mut Option<Block>) -> u64,
    ) -> Result<Outcome, TransportError> {
        if !self.receiver.streams.contains_key(&chunk.id) {
            self.admit(chunk.id, Half::Receiving)?;
        }
        let receiver = &mut self.receiver;
        let Some(stream) = receiver.streams.get_mut(&chunk.id) else {
            return Ok(Outcome::Taken);
        };
        let credit = receiver.window.limit - receiver.received;
        receiver.received += stream.reach(chunk.end(), chunk.fin, credit)?;
        if stream.state != State::Open {
            self.on_unwanted(chunk.id);
            return Ok(Outcome::Taken);
        }

        let range = chunk.offset..chunk.end();
        let gaps = STREAM_GAPS + (stream.window.size / WINDOW_PER_GAP) as usize;
        if chunk.len > 0 && stream.buffer.would_exceed_gaps(range, gaps) {
            return Ok(Outcome::Refused);
        }
        let supply = &mut Supply {
            memory: &mut receiver.memory,
            window: receiver.window.size,
            final_size: stream.final_size,
            frame_len: frame_len as usize,
        };
        receiver.copied += place(&mut stream.buffer, supply, &mut receiver.spare);
        if supply.frame_len >= LARGE_FRAME {
            supply.renew_spare(&mut receiver.spare);
        }
        receiver.arrived += u64::from(chunk.len);
        stream.busy = true;
        if stream.claim_wake() {
            self.events.push_back(Event::Readable(chunk.id));
        }
        let released = stream.release_credit();
        self.return_credit(released);
        Ok(Outcome::Taken)
    }

    pub(crate) fn on_reset(
        &mut self,
        id: StreamId,
        code: VarInt,
        final_size: u64,
    ) -> Result<(), TransportError> {
        self.admit(id, Half::Receiving)?;
        let receiver = &mut self.receiver;
        let Some(stream) = receiver.streams.get_mut(&id) else {
            return Ok(());
        };
        let complete = stream.final_size == Some(stream.buffer.ready_offset());
        let credit = receiver.window.limit - receiver.received;
        receiver.received += stream.reach(final_size, true, credit)?;
        // A stream that has arrived whole is still delivered (RFC 9000 §3.2).
        if stream.state == State::Open && !complete {
            stream.state = State::Reset(code);
            stream.buffer.clear(&mut receiver.memory);
            if stream.claim_wake() {
                self.events.push_back(Event::Readable(id));
            }
        }
        self.on_unwanted(id);
        Ok(())
    }

    pub(crate) fn on_stream_data_blocked(&mut self, id: StreamId) -> Result<(), TransportError> {
        self.admit(id, Half::Receiving)
    }

    /// Returns the credit of bytes that nobody will read, and drops a stopped stream at its end.
    pub(super) fn on_unwanted(&mut self, id: StreamId) {
        let Some(stream) = self.receiver.streams.get_mut(&id) else {
            return;
        };
        let released = stream.release_credit();
        if matches!(stream.state, State::Stopped(_)) && stream.final_size.is_some() {
            self.close_recv(id);
        }
        self.return_credit(released);
    }

    pub(super) fn close_recv(&mut self, id: StreamId) {
        if let Some(mut stream) = self.receiver.streams.remove(&id) {
            stream.buffer.recycle(&mut self.receiver.memory);
            self.receiver.memory.pool().receiving.keep(stream);
            if self.receiver.streams.is_empty() {
                self.receiver.drop_spare();
            }
            self.on_half_closed(id);
        }
    }

    /// Stream windows are what holds a sender back. The connection's only caps memory, so it grows
    /// when unread data clogs it: otherwise unread streams could starve the one being read.
    #[inline]
    pub(super) fn return_credit(&mut self, bytes: u64) {
        let receiver = &mut self.receiver;
        receiver.credited += bytes;
        let due = if receiver.received - receiver.credited > receiver.window.size / 2 {
            receiver.grow(2 * receiver.window.size, &self.config);
            // If it cannot grow, the usual quarter may never come free.
            receiver.window.claim_update_of(receiver.credited, 32)
        } else {
            receiver.window.claim_update(receiver.credited)
        };
        if due {
            self.control.push_back(Control::MaxData);
        }
    }

    /// Whether any stream holds a block, so that [`trim`](Self::trim) may have work later.
    pub(crate) fn holds_blocks(&self) -> bool {
        self.receiver.memory.allocated() > 0
    }

    /// Takes the blocks from drained streams that have had no data since the last call.
    pub(crate) fn trim(&mut self) {
        if !self.receiver.streams.values().any(|stream| stream.busy) {
            self.receiver.drop_spare();
        }
        for stream in self.receiver.streams.values_mut() {
            if !std::mem::take(&mut stream.busy) && stream.buffer.is_drained() {
                stream.buffer.clear(&mut self.receiver.memory);
            }
        }
    }
}
