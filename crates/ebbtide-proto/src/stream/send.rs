//! The sending half of streams, as the carrier and the peer drive it (RFC 9000 §3.1, §4).

use std::collections::VecDeque;

use super::pinned::Lane;
use super::pool::Pool;
use super::queue::SendQueue;
use super::send_buffer::SendBuffer;
use super::{Control, Dir, Half, StreamId, StreamMap, Streams};
use crate::error::TransportError;
use crate::limits::{MIN_CONNECTION_BACKLOG, MIN_STREAM_BACKLOG};
use crate::wire::frame::Chunk;
use crate::wire::params::Params;
use crate::{Event, PathId, Side, VarInt};

/// What a stream sends before the next of equal priority has its turn. A run of packets keeps the
/// receiver's writes in one place.
const TURN_BYTES: u32 = 16 << 10;

/// Data that a stream has ready.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) id: StreamId,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// Whether the receiver will copy the data wherever it sits: it opens the stream or fills a gap.
    pub(crate) copied_anyway: bool,
}

/// The carrier's unit of transmission, as it is being filled.
pub(crate) trait DataSink {
    /// The most of `offer` that fits, or `None` if it should wait for the next unit.
    fn room(&self, offer: &Offer) -> Option<usize>;

    /// Writes a STREAM frame's fields, and returns the place for its data.
    fn put(&mut self, chunk: Chunk) -> &mut [u8];

    /// Writes a whole STREAM frame, whose data is in `buffer`.
    #[inline]
    fn put_from(&mut self, chunk: Chunk, buffer: &mut SendBuffer) {
        buffer.transmit(chunk.offset, self.put(chunk));
    }
}

#[derive(Default)]
pub(super) struct Sender {
    pub(super) streams: StreamMap<Send>,
    /// Streams with new data and credit of their own.
    pub(super) fresh: SendQueue,
    /// Streams with frames that need no credit: retransmissions and empty ones.
    pub(super) urgent: VecDeque<StreamId>,
    pub(super) lanes: Vec<Lane>,
    turn_used: u32,
    /// Whether to keep quiceh's rules: one STREAM frame a packet, retransmitted with its original
    /// boundaries and FIN bit, and a late FIN in an empty frame once all data has arrived.
    pub(super) strict: bool,
    /// The peer's initial stream limits: for its own bidirectional streams, ours, and one-way ones.
    initial_limits: [u64; 3],
    pub(super) limit: u64,
    pub(super) sent: u64,
    pub(super) resent: u64,
    /// The limit at which we last said that we were blocked.
    blocked_at: Option<u64>,
    /// Bytes written and not yet acknowledged.
    pub(super) held: u64,
    /// The number of streams with unsent data, which share the backlog.
    pub(super) backlogged: u64,
    congestion_window: u64,
    /// Writers that wait for `held` to fall.
    pub(super) starved: Vec<StreamId>,
}

#[derive(Debug, Default)]
pub(super) struct Send {
    pub(super) buffer: SendBuffer,
    pub(super) limit: u64,
    blocked_at: Option<u64>,
    pub(super) fin: Fin,
    pub(super) reset: Option<Reset>,
    /// The code of the peer's STOP_SENDING.
    pub(super) stopped: Option<VarInt>,
    /// Whether the application needs nothing more from this half.
    pub(super) released: bool,
    pub(super) announce: Announce,
    pub(super) priority: i32,
    pub(super) in_one_run: bool,
    pub(super) is_fresh: bool,
    pub(super) is_urgent: bool,
    pub(super) pin: Option<PathId>,
    /// The last bytes first went out with the FIN, so quiceh cannot have them without it.
    fin_with_data: bool,
    pub(super) writer_waiting: bool,
    pub(super) is_starved: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fin {
    #[default]
    Open,
    Pending,
    Sent,
    Acked,
}

/// An empty frame that tells the peer of a stream with no data yet.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Announce {
    #[default]
    Unasked,
    Pending,
    Sent,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Reset {
    pub(super) code: VarInt,
    pub(super) acked: bool,
}

impl Send {
    /// The next frame that needs no credit.
    fn urgent_offer(&self, id: StreamId, strict: bool) -> Option<Offer> {
        let sent = self.buffer.sent();
        // An empty FIN beyond a gap stalls quiceh's HTTP/3 for good.
        let awaited = if strict {
            self.buffer.held()
        } else {
            self.buffer.unsent()
        };
        let lone_fin = self.fin == Fin::Pending && awaited == 0;
        let empty = lone_fin || (self.announce == Announce::Pending && sent == 0);
        let range = self.buffer.first_lost().or(empty.then_some(sent..sent))?;
        let offer = Offer {
            id,
            offset: range.start,
            len: range.end - range.start,
            copied_anyway: true,
        };
        self.reset.is_none().then_some(offer)
    }

    #[inline]
    pub(super) fn credit(&self) -> u64 {
        self.limit.saturating_sub(self.buffer.sent())
    }

    /// Writes as much of `offer` as fits, and returns its length.
    #[inline]
    fn emit(&mut self, offer: &Offer, strict: bool, sink: &mut impl DataSink) -> Option<u32> {
        let len = offer.len.min(sink.room(offer)? as u64) as u32;
        let mut chunk = Chunk {
            id: offer.id,
            offset: offer.offset,
            len,
            fin: false,
        };
        let is_new = chunk.offset == self.buffer.sent();
        chunk.fin = self.fin == Fin::Pending
            && chunk.end() == self.buffer.written()
            && (!strict || is_new || self.fin_with_data);
        sink.put_from(chunk, &mut self.buffer);
        if chunk.fin {
            self.fin = Fin::Sent;
            self.fin_with_data |= len > 0;
        }
        if strict {
            self.buffer.mark_boundary(chunk.end());
        }
        self.announce = Announce::Sent;
        Some(len)
    }

    pub(super) fn is_delivered(&self) -> bool {
        self.buffer.held() == 0 && !matches!(self.fin, Fin::Pending | Fin::Sent)
    }
}

/// A stream whose data still matters.
#[inline]
pub(super) fn unless_reset(streams: &mut StreamMap<Send>, id: StreamId) -> Option<&mut Send> {
    let stream = streams.get_mut(&id)?;
    stream.reset.is_none().then_some(stream)
}

impl Sender {
    pub(super) fn create(&mut self, id: StreamId, side: Side, pool: &Pool) {
        let stream = pool.sending.boxed(|spare| Send {
            buffer: spare
                .map(|spare| std::mem::take(&mut spare.buffer))
                .unwrap_or_default(),
            limit: self.initial_limit(id, side),
            ..Send::default()
        });
        self.streams.insert(id, stream);
    }

    fn initial_limit(&self, id: StreamId, side: Side) -> u64 {
        self.initial_limits[usize::from(id.initiator() == side) + usize::from(id.dir() == Dir::Uni)]
    }

    /// The unsent bytes that one stream may queue.
    #[inline]
    pub(super) fn backlog_limit(&self) -> u64 {
        let shared = self.congestion_window.max(MIN_CONNECTION_BACKLOG);
        (shared / self.backlogged.max(1)).max(MIN_STREAM_BACKLOG)
    }

    pub(super) fn rewind(&mut self) {
        (self.limit, self.sent, self.blocked_at, self.backlogged) = (0, 0, None, 0);
        for stream in self.streams.values_mut() {
            match stream.reset {
                Some(_) => stream.buffer = SendBuffer::default(),
                None => stream.buffer.rewind(),
            }
            (stream.limit, stream.blocked_at) = (0, None);
            if stream.fin == Fin::Sent {
                stream.fin = Fin::Pending;
            }
            if stream.announce == Announce::Sent {
                stream.announce = Announce::Pending;
            }
            self.backlogged += u64::from(stream.buffer.unsent() > 0);
        }
    }
}

impl Streams {
    /// Whether [`write_data`](Self::write_data) may have something to write.
    #[inline]
    pub(crate) fn has_data(&self) -> bool {
        let sender = &self.sender;
        !sender.urgent.is_empty() || (sender.fresh.first().is_some() && sender.sent < sender.limit)
    }

    #[inline]
    pub(crate) fn is_strict(&self) -> bool {
        self.sender.strict
    }

    /// Writers may queue about a window of data, so that the network never waits for them.
    pub(crate) fn set_congestion_window(&mut self, bytes: u64) {
        self.sender.congestion_window = bytes;
    }

    /// Writes STREAM frames until `sink` takes no more. Retransmissions go first.
    #[inline]
    pub(crate) fn write_data(&mut self, sink: &mut impl DataSink) {
        let sender = &mut self.sender;
        while let Some(&id) = sender.urgent.front() {
            if let Some(stream) = sender.streams.get_mut(&id) {
                while let Some(offer) = stream.urgent_offer(id, sender.strict) {
                    let Some(len) = stream.emit(&offer, sender.strict, sink) else {
                        return;
                    };
                    sender.resent += u64::from(len);
                }
                stream.is_urgent = false;
            }
            sender.urgent.pop_front();
        }
        while self.write_fresh(sink) {}
    }

    /// Offers `write` a slice of what [`write_data`](Self::write_data) would write next, for
    /// units of `size` bytes that hold nothing else. `write` returns how much of it it took.
    ///
    /// The last byte that may be sent is left out, so that the FIN, running dry and running out of
    /// credit are all left to `write_data`.
    #[inline]
    pub(crate) fn write_run(
        &mut self,
        size: usize,
        write: impl FnOnce((StreamId, u64, &[u8])) -> usize,
    ) {
        let sender = &mut self.sender;
        let next = sender
            .fresh
            .first()
            .filter(|_| sender.urgent.is_empty() && !sender.strict);
        let Some((id, stream)) = next.and_then(|id| Some((id, sender.streams.get_mut(&id)?)))
        else {
            return;
        };
        let credit = stream
            .credit()
            .min(sender.limit.saturating_sub(sender.sent));
        let mut max = stream.buffer.unsent().min(credit).saturating_sub(1);
        if !stream.in_one_run && sender.fresh.has_rivals() {
            max = max.min(u64::from(TURN_BYTES - sender.turn_used) + size as u64);
        }
        if max < size as u64 {
            return;
        }
        let offset = stream.buffer.sent();
        let taken = stream
            .buffer
            .transmit_slice(max, |data| write((id, offset, data)));
        sender.sent += taken as u64;
        sender.turn_used += taken as u32;
        if sender.turn_used >= TURN_BYTES {
            self.end_turn(id);
        }
    }

    fn end_turn(&mut self, id: StreamId) {
        let sender = &mut self.sender;
        if sender
            .streams
            .get(&id)
            .is_some_and(|stream| !stream.in_one_run)
        {
            sender.fresh.rotate();
        }
        sender.turn_used = 0;
        self.wake_writer(id);
    }

    /// Returns whether `sink` may take more.
    #[inline]
    fn write_fresh(&mut self, sink: &mut impl DataSink) -> bool {
        let sender = &mut self.sender;
        let Some(id) = sender.fresh.first().filter(|_| sender.sent < sender.limit) else {
            return false;
        };
        let Some(stream) = sender.streams.get_mut(&id) else {
            sender.fresh.pop();
            return true;
        };
        let offset = stream.buffer.sent();
        let len = stream
            .buffer
            .unsent()
            .min(stream.credit())
            .min(sender.limit - sender.sent);
        let offer = Offer {
            id,
            offset,
            len,
            copied_anyway: offset == 0,
        };
        let mut taken = 0;
        if len > 0 {
            let Some(emitted) = stream.emit(&offer, sender.strict, sink) else {
                return false;
            };
            taken = emitted;
            sender.sent += u64::from(taken);
            sender.turn_used += taken;
            sender.backlogged -= u64::from(stream.buffer.unsent() == 0);
        }

        if stream.buffer.unsent() == 0 || stream.credit() == 0 {
            stream.is_fresh = false;
            sender.fresh.pop();
            sender.turn_used = 0;
            self.schedule(id);
            self.wake_writer(id);
        } else if sender.turn_used >= TURN_BYTES {
            self.end_turn(id);
        }
        if self.sender.sent == self.sender.limit {
            self.report_blocked();
        }
        u64::from(taken) == len
    }

    /// Queues whatever a stream has to send.
    pub(super) fn schedule(&mut self, id: StreamId) {
        let sender = &mut self.sender;
        let Some(stream) = sender.streams.get_mut(&id) else {
            return;
        };
        let turns_urgent = !stream.is_urgent && stream.urgent_offer(id, sender.strict).is_some();
        let has_new = !stream.is_fresh && stream.buffer.unsent() > 0;
        let turns_fresh = has_new && stream.credit() > 0;
        stream.is_urgent |= turns_urgent;
        stream.is_fresh |= turns_fresh;
        if has_new && !turns_fresh && stream.blocked_at.replace(stream.limit) != Some(stream.limit)
        {
            self.control.push_back(Control::StreamDataBlocked(id));
        }
        let (pin, priority, in_one_run) = (stream.pin, stream.priority, stream.in_one_run);
        let (fresh, urgent) = sender.queues(pin);
        if turns_urgent {
            urgent.push_back(id);
        }
        if turns_fresh {
            match in_one_run {
                true => fresh.push_by_age(priority, id),
                false => fresh.push(priority, id),
            }
            self.report_blocked();
        }
    }

    fn report_blocked(&mut self) {
        let sender = &mut self.sender;
        let blocked = sender.sent >= sender.limit && sender.has_fresh();
        if blocked && sender.blocked_at.replace(sender.limit) != Some(sender.limit) {
            self.control.push_back(Control::DataBlocked);
        }
    }

    /// Wakes a writer once half of its backlog has gone.
    fn wake_writer(&mut self, id: StreamId) {
        let low_water = self.sender.backlog_limit() / 2;
        if let Some(stream) = self.sender.streams.get_mut(&id)
            && stream.writer_waiting
            && stream.buffer.unsent() <= low_water
        {
            stream.writer_waiting = false;
            self.events.push_back(Event::Writable(id));
        }
    }

    pub(super) fn on_freed(&mut self, bytes: u64) {
        let sender = &mut self.sender;
        sender.held -= bytes;
        if sender.held <= self.config.send_buffer - self.config.send_buffer.div_ceil(8) {
            for id in sender.starved.drain(..) {
                if let Some(stream) = sender.streams.get_mut(&id) {
                    stream.is_starved = false;
                    self.events.push_back(Event::Writable(id));
                }
            }
        }
    }

    pub(crate) fn on_data_acked(&mut self, chunk: Chunk) {
        let Some(stream) = unless_reset(&mut self.sender.streams, chunk.id) else {
            return;
        };
        let range = chunk.offset..chunk.end();
        if self.sender.strict && stream.buffer.was_split(&range) {
            // quiceh acknowledges, but discards whole, a frame that starts in bytes that it has.
            return self.on_data_lost(chunk);
        }
        let held = stream.buffer.held();
        stream.buffer.on_acked(range);
        if chunk.fin {
            stream.fin = Fin::Acked;
        }
        let freed = held - stream.buffer.held();
        if stream.fin == Fin::Acked && stream.buffer.held() == 0 {
            self.close_send(chunk.id);
        } else if stream.fin == Fin::Pending && self.sender.strict {
            self.schedule(chunk.id);
        }
        self.on_freed(freed);
    }

    pub(crate) fn on_data_lost(&mut self, chunk: Chunk) {
        let Some(stream) = unless_reset(&mut self.sender.streams, chunk.id) else {
            return;
        };
        stream.buffer.on_lost(chunk.offset..chunk.end());
        if chunk.fin && stream.fin == Fin::Sent {
            stream.fin = Fin::Pending;
        } else if chunk.end() == 0 && stream.buffer.sent() == 0 {
            stream.announce = Announce::Pending;
        }
        self.schedule(chunk.id);
    }

    pub(crate) fn on_max_data(&mut self, limit: u64) {
        self.sender.limit = self.sender.limit.max(limit);
    }

    pub(crate) fn on_max_stream_data(
        &mut self,
        id: StreamId,
        limit: u64,
    ) -> Result<(), TransportError> {
        self.admit(id, Half::Sending)?;
        if let Some(stream) = self.sender.streams.get_mut(&id) {
            stream.limit = stream.limit.max(limit);
            self.schedule(id);
        }
        Ok(())
    }

    /// Answers with a reset of the same code (RFC 9000 §3.5).
    pub(crate) fn on_stop_sending(
        &mut self,
        id: StreamId,
        code: VarInt,
    ) -> Result<(), TransportError> {
        self.admit(id, Half::Sending)?;
        if let Some(stream) = unless_reset(&mut self.sender.streams, id) {
            stream.stopped = Some(code);
            self.events.push_back(Event::Stopped(id, code));
            self.abandon(id, code);
        }
        Ok(())
    }

    pub(super) fn abandon(&mut self, id: StreamId, code: VarInt) {
        let Some(stream) = unless_reset(&mut self.sender.streams, id) else {
            return;
        };
        let freed = stream.buffer.held();
        self.sender.backlogged -= u64::from(stream.buffer.unsent() > 0);
        stream.buffer.abandon();
        stream.fin = Fin::Open;
        stream.reset = Some(Reset { code, acked: false });
        if std::mem::take(&mut stream.is_fresh) {
            let (pin, priority) = (stream.pin, stream.priority);
            self.sender.queues(pin).0.remove(priority, id);
        }
        self.control.push_back(Control::Reset(id));
        self.on_freed(freed);
    }

    /// Drops a reset stream once both the peer and the application know of its end.
    pub(super) fn close_if_abandoned(&mut self, id: StreamId) {
        let stream = self.sender.streams.get(&id);
        if stream.is_some_and(|s| s.released && s.reset.is_some_and(|reset| reset.acked)) {
            self.close_send(id);
        }
    }

    fn close_send(&mut self, id: StreamId) {
        self.events.push_back(Event::Finished(id));
        if let Some(mut stream) = self.sender.streams.remove(&id) {
            if stream.is_starved {
                self.sender.starved.retain(|other| *other != id);
            }
            stream.buffer = stream.buffer.recycle();
            self.receiver.memory.pool().sending.keep(stream);
        }
        self.on_half_closed(id);
    }

    pub(super) fn apply_send_limits(&mut self, peer: &Params) {
        self.sender.initial_limits = [
            peer.max_stream_data_bidi_local,
            peer.max_stream_data_bidi_remote,
            peer.max_stream_data_uni,
        ];
        self.on_max_data(peer.max_data);
        let mut ids: Vec<_> = self.sender.streams.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            let limit = self.sender.initial_limit(id, self.side);
            self.sender
                .streams
                .entry(id)
                .and_modify(|stream| stream.limit = stream.limit.max(limit));
            self.schedule(id);
        }
    }

    /// Whether the peer has acknowledged everything that was written.
    pub(crate) fn is_delivered(&self) -> bool {
        self.sender.held == 0
            && self
                .sender
                .streams
                .values()
                .all(|stream| stream.is_delivered())
    }
}
