//! The target's application, which uses its streams in every way and checks all that it gets.

use std::collections::BTreeMap;

use bytes::Bytes;
use ebbtide_proto::fuzzing::Piece;
use ebbtide_proto::{Dir, Event, ReadError, StreamId, Streams};

use crate::Input;
use crate::ledger::Ledger;
use crate::peer::frame::content;

/// Keeps a run short, and its packet numbers within what the peer can expand.
const WRITTEN_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Application {
    readers: BTreeMap<StreamId, Reader>,
    written: BTreeMap<StreamId, u64>,
    /// Chunks that are still held, each with a copy.
    loans: Vec<(Bytes, Vec<u8>)>,
}

#[derive(Default)]
struct Reader {
    offset: u64,
    /// What the latest read gave.
    last: Vec<u8>,
    /// Whether a read has blocked, and no event has come since.
    is_waiting: bool,
    is_over: bool,
}

impl Application {
    pub(crate) fn on_event(&mut self, event: &Event) {
        match event {
            Event::Readable(id) => _ = self.readers.entry(*id).and_modify(|r| r.is_waiting = false),
            Event::Closed(_) => (self.readers.values_mut()).for_each(|r| r.is_waiting = false),
            _ => {}
        }
    }

    /// The streams that it can write, or once could.
    pub(crate) fn writers(&self) -> impl Iterator<Item = StreamId> {
        self.written.keys().copied()
    }

    pub(crate) fn read(&mut self, input: &mut Input<'_>, streams: &mut Streams, ledger: &Ledger) {
        self.accept(streams);
        let open = self.readers.iter_mut().filter(|(_, r)| !r.is_over);
        let Some((&id, reader)) = input.recent(open) else {
            return;
        };
        let (how, len) = (input.below(16), input.word() + 1);
        let read = match how {
            0..4 => return reader.drain(id, streams, ledger),
            4..8 => streams.read_chunk(id, len),
            8..11 => streams
                .fill(id)
                .map(|data| data.map(|data| Bytes::copy_from_slice(&data[..len.min(data.len())]))),
            11..14 => {
                reader.is_waiting = false;
                match streams.read_contiguous(id, len * (how - 10)) {
                    Err(ReadError::Blocked | ReadError::FinishedEarly) => return,
                    read => read.map(Some),
                }
            }
            14 => return reader.unread(id, len, streams),
            _ => return reader.is_over = streams.stop(id, 1u32.into()).is_ok(),
        };
        if (8..11).contains(&how) {
            streams.consume(id, len);
        }
        if let Some(chunk) = reader.check(id, read, ledger) {
            self.loans.push((chunk.clone(), chunk.to_vec()));
        }
        if input.rarely() {
            self.return_loans();
        }
    }

    pub(crate) fn write(&mut self, input: &mut Input<'_>, streams: &mut Streams) {
        self.accept(streams);
        let how = input.below(16);
        if (how >= 14 || self.written.is_empty())
            && let Some(id) = streams.open([Dir::Bi, Dir::Uni][how % 2])
        {
            self.adopt(id, true);
        }
        let room = WRITTEN_BYTES - self.written.values().sum::<u64>();
        let Some((&id, written)) = input.recent(&mut self.written) else {
            return;
        };
        let len = (input.word() as u64 + 1).min(room);
        let data = content(id.into(), *written..*written + len);
        match how {
            10 => _ = streams.finish(id),
            11 => _ = streams.reset(id, 1u32.into()),
            12 => streams.set_priority(id, len as i32 % 3),
            13 => streams.set_incremental(id, len.is_multiple_of(2)),
            0..5 => *written += streams.write(id, &data).unwrap_or(0) as u64,
            _ => *written += streams.write_chunk(id, &mut data.into()).unwrap_or(0) as u64,
        }
    }

    /// What the target sends must be what was written.
    pub(crate) fn check_sent(&self, piece: &Piece) {
        let Some(id) = piece.stream else { return };
        let range = piece.offset..piece.offset + piece.data.len() as u64;
        let mut writers = self.written.iter();
        let (_, written) = (writers.find(|w| u64::from(*w.0) == id)).expect("an open stream");
        assert!(range.end <= *written && (!piece.fin || range.end == *written));
        assert!(piece.data == content(id, range), "{id} was sent wrong");
    }

    /// All that was acknowledged can be read, and nothing that was lent has changed.
    pub(crate) fn finish(mut self, streams: &mut Streams, ledger: &Ledger) {
        self.accept(streams);
        for (&id, reader) in self.readers.iter_mut().filter(|(_, r)| !r.is_over) {
            reader.drain(id, streams, ledger);
            let (read, due) = (reader.offset, ledger.acknowledged(id.into()));
            assert!(reader.is_over || read >= due, "{id}: {read} of {due} bytes");
        }
        self.return_loans();
    }

    fn accept(&mut self, streams: &mut Streams) {
        while let Some(id) = streams.accept(Dir::Uni).or_else(|| streams.accept(Dir::Bi)) {
            self.adopt(id, false);
        }
    }

    fn adopt(&mut self, id: StreamId, is_ours: bool) {
        if id.dir() == Dir::Bi || is_ours {
            self.written.insert(id, 0);
        }
        if id.dir() == Dir::Bi || !is_ours {
            self.readers.insert(id, Reader::default());
        }
    }

    fn return_loans(&mut self) {
        for (loan, copy) in self.loans.drain(..) {
            assert!(loan == copy, "bytes changed while they were lent");
        }
    }
}

impl Reader {
    fn drain(&mut self, id: StreamId, streams: &mut Streams, ledger: &Ledger) {
        while (self.check(id, streams.read_chunk(id, usize::MAX), ledger)).is_some() {}
    }

    fn unread(&mut self, id: StreamId, len: usize, streams: &mut Streams) {
        let tail = self.last.split_off(self.last.len().saturating_sub(len));
        if ebbtide_proto::internal::unread(streams, id, &tail).is_ok() {
            (self.offset, self.is_waiting) = (self.offset - tail.len() as u64, false);
        }
    }

    fn check(
        &mut self,
        id: StreamId,
        read: Result<Option<Bytes>, ReadError>,
        ledger: &Ledger,
    ) -> Option<Bytes> {
        let is_blocked = read == Err(ReadError::Blocked);
        assert!(is_blocked || !self.is_waiting, "{id} woke with no event");
        (self.is_waiting, self.is_over) = (is_blocked, !is_blocked);
        let Some(chunk) = read.ok()? else {
            ledger.check_end(id.into(), self.offset);
            return None;
        };
        assert!(!chunk.is_empty());
        ledger.check_data(id.into(), self.offset, &chunk);
        self.offset += chunk.len() as u64;
        (self.last, self.is_over) = (chunk.to_vec(), false);
        Some(chunk)
    }
}
