//! Fills a buffer with the records of one connection.
//!
//! Stream data starts a record, and its frame's fields follow it. A record is sealed only when the
//! next begins, so that its footer can say where the next one's data belongs.

use std::time::Instant;

use bytes::Bytes;

use super::frame::Frame;
use super::ledger::Item;
use super::pipe::Pipe;
use super::trace;
use crate::crypto::channel::{RECORD_HEADER, RECORD_OVERHEAD};
use crate::qlog::Qlog;
use crate::stream::{DataSink, Offer, SendBuffer};
use crate::tuning::LANDED_RECORD;
use crate::wire::cursor::Encode;
use crate::wire::frame::{Chunk, StreamHead};

/// From this size on, sealing data where the application left it is quicker than copying it first.
const SEALED_FROM_SOURCE: u32 = 2 << 10;

pub(super) struct Batch<'a> {
    pub(super) pipe: &'a mut Pipe,
    pub(super) now: Instant,
    /// The stream bytes after which no more records of data are begun.
    pub(super) budget: u64,
    /// False for plain TLS, whose records hold nothing but data.
    pub(super) framed: bool,
    pub(super) qlog: Option<&'a mut Qlog>,
    out: &'a mut [u8],
    record_size: usize,
    sealed: usize,
    /// The plaintext in the record that follows the sealed ones.
    open: usize,
    /// The data that starts that record, if it has not been copied there.
    source: Option<Bytes>,
    data: u64,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        now: Instant,
        pipe: &'a mut Pipe,
        out: &'a mut [u8],
        record_size: usize,
    ) -> Self {
        let room = out.len().min(pipe.tls.room());
        Self {
            pipe,
            now,
            budget: u64::MAX,
            framed: true,
            qlog: None,
            out: &mut out[..room],
            record_size,
            sealed: 0,
            open: 0,
            source: None,
            data: 0,
        }
    }

    /// The plaintext that a new record could hold, once the open one has ended with a NEXT frame.
    #[inline]
    fn space(&self) -> usize {
        let taken = self.sealed + self.open + Frame::MAX_PLACE_LEN + 2 * RECORD_OVERHEAD;
        self.out.len().saturating_sub(taken)
    }

    /// Whether a frame of `len` bytes can be sent and remembered.
    #[inline]
    pub(super) fn takes(&self, len: usize) -> bool {
        len <= self.space() && !self.pipe.sent.is_full()
    }

    /// Adds a frame for which there is room.
    pub(super) fn frame(&mut self, frame: &Frame<'_>, item: Item) {
        if self.open + frame.encoded_len() + Frame::MAX_PLACE_LEN > self.record_size {
            self.seal();
        }
        self.append(frame);
        self.pipe.sent.push(self.now, item);
    }

    /// Adds a frame in a record of its own. A record's frames are read last first, which would
    /// reverse their order.
    pub(super) fn lone_frame(&mut self, frame: &Frame<'_>, item: Item) {
        self.seal();
        self.frame(frame, item);
        self.seal();
    }

    /// Acknowledges what has arrived, if anything asked for that.
    pub(super) fn ack(&mut self) {
        if self.space() >= Frame::MAX_PLACE_LEN
            && let Some(ack) = self.pipe.received.take_ack(self.now)
        {
            self.append(&ack);
        }
    }

    /// Calls `write` until it adds nothing. The streams stop at each record that they have filled.
    #[inline]
    pub(super) fn fill(&mut self, mut write: impl FnMut(&mut Self)) {
        let mut before = None;
        while before.replace(self.data) != Some(self.data) {
            write(self);
        }
    }

    /// Returns the length of the batch. The peer is asked to acknowledge at once after each
    /// `ack_interval` bytes of data.
    pub(super) fn finish(mut self, ack_interval: u64) -> usize {
        self.pipe.unasked += self.data;
        if self.pipe.unasked >= ack_interval && self.data > 0 && self.open > 0 {
            self.pipe.unasked = 0;
            self.append(&crate::wire::frame::Frame::ImmediateAck);
        }
        self.seal();
        self.sealed
    }

    #[inline]
    fn append(&mut self, fields: &impl Encode) {
        let len = fields.encoded_len();
        let start = self.sealed + RECORD_HEADER + self.open;
        fields.write(&mut self.out[start..start + len], true);
        self.open += len;
    }

    #[inline]
    fn seal(&mut self) {
        let len = std::mem::take(&mut self.open);
        if len == 0 {
            return;
        }
        let record = &mut self.out[self.sealed..][..len + RECORD_OVERHEAD];
        if let Some(qlog) = &mut self.qlog {
            let place = (self.pipe.number, self.pipe.sent.records);
            trace::record(
                qlog,
                self.now,
                "record_sent",
                place,
                &record[RECORD_HEADER..][..len],
            );
        }
        match self.source.take() {
            Some(data) => self.pipe.tls.seal_from(record, &data),
            None => self.pipe.tls.seal(record),
        }
        self.pipe.sent.records += 1;
        self.sealed += record.len();
    }
}

impl DataSink for Batch<'_> {
    #[inline]
    fn room(&self, offer: &Offer) -> Option<usize> {
        let footer = if self.framed {
            2 * Frame::MAX_PLACE_LEN
        } else {
            0
        };
        let whole = offer.len.min((self.record_size - footer) as u64) as usize;
        // But for the first, a record that would have to be cut by much waits for the next batch.
        let least = match self.data {
            0 => whole.min(1),
            _ => whole - whole / 8,
        };
        (self.data < self.budget && self.takes(least + footer))
            .then(|| whole.min(self.space() - footer))
    }

    #[inline]
    fn put(&mut self, chunk: Chunk) -> &mut [u8] {
        let (len, place) = (chunk.len as usize, (chunk.id, chunk.offset));
        if self.framed && len >= LANDED_RECORD && self.pipe.promised != Some(place) {
            self.append(&Frame::Next(place));
        }
        self.seal();
        self.pipe.promised = Some((chunk.id, chunk.end()));
        self.pipe.sent.push(self.now, Item::Data(chunk));
        self.data += u64::from(chunk.len);
        self.open = len;
        if self.framed {
            self.append(&StreamHead {
                chunk,
                with_len: false,
            });
        }
        &mut self.out[self.sealed + RECORD_HEADER..][..len]
    }

    #[inline]
    fn put_from(&mut self, chunk: Chunk, buffer: &mut SendBuffer) {
        let place = self.put(chunk);
        let shared = (chunk.len >= SEALED_FROM_SOURCE)
            .then(|| buffer.transmit_shared(chunk.offset..chunk.end()));
        match shared.flatten() {
            None => buffer.transmit(chunk.offset, place),
            data => self.source = data,
        }
    }
}
