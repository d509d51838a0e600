//! The sending half of streams, as the application drives it.

use bytes::Bytes;

use super::send::{Announce, Fin, Send};
use super::send_buffer::SendBuffer;
use super::{StreamId, Streams, WriteError};
use crate::VarInt;

impl Streams {
    /// Queues a copy of as much of `data` as there is room for, and returns how much that was.
    pub fn write(&mut self, id: StreamId, data: &[u8]) -> Result<usize, WriteError> {
        self.append(id, data.len(), |buffer, len| buffer.push_copy(&data[..len]))
    }

    /// Takes as much off the front of `data` as there is room for, without copying it. The bytes
    /// are kept until the peer acknowledges them.
    pub fn write_chunk(&mut self, id: StreamId, data: &mut Bytes) -> Result<usize, WriteError> {
        self.append(id, data.len(), |buffer, len| {
            buffer.push(data.split_to(len))
        })
    }

    /// Ends a stream after what has been written. [`Event::Finished`](crate::Event::Finished)
    /// follows when the peer has acknowledged all of it.
    pub fn finish(&mut self, id: StreamId) -> Result<(), WriteError> {
        let stream = self.writable(id)?;
        stream.fin = Fin::Pending;
        stream.released = true;
        self.schedule(id);
        Ok(())
    }

    /// Abandons a stream, even a finished one: the peer sees an error instead of its end.
    pub fn reset(&mut self, id: StreamId, code: VarInt) -> Result<(), WriteError> {
        let stream = self
            .sender
            .streams
            .get_mut(&id)
            .ok_or(WriteError::ClosedStream)?;
        if std::mem::replace(&mut stream.released, true) && stream.reset.is_some() {
            return Err(WriteError::ClosedStream);
        }
        self.abandon(id, code);
        self.close_if_abandoned(id);
        Ok(())
    }

    /// Lets the peer know of a stream that we opened, even if nothing is written to it.
    pub fn announce(&mut self, id: StreamId) {
        if let Some(stream) = self.sender.streams.get_mut(&id)
            && stream.announce == Announce::Unasked
            && stream.buffer.written() == 0
            && id.initiator() == self.side
        {
            stream.announce = Announce::Pending;
            self.schedule(id);
        }
    }

    /// The code with which the peer stopped a stream, if it has. Fails once the stream is gone.
    pub fn stop_code(&self, id: StreamId) -> Result<Option<VarInt>, WriteError> {
        self.sender
            .streams
            .get(&id)
            .map(|stream| stream.stopped)
            .ok_or(WriteError::ClosedStream)
    }

    /// The bytes that have been written to a stream and have yet to leave for the first time.
    pub fn unsent(&self, id: StreamId) -> u64 {
        let stream = self.sender.streams.get(&id);
        stream.map_or(0, |stream| stream.buffer.unsent())
    }

    /// Streams of higher priority send first. The default is 0.
    pub fn set_priority(&mut self, id: StreamId, priority: i32) {
        self.reorder(id, |stream| stream.priority = priority);
    }

    /// An incremental stream, the default, takes turns with others of its priority. Any other
    /// sends all that it has in one run, ahead of younger streams.
    pub fn set_incremental(&mut self, id: StreamId, incremental: bool) {
        self.reorder(id, |stream| stream.in_one_run = !incremental);
    }

    fn reorder(&mut self, id: StreamId, change: impl FnOnce(&mut Send)) {
        if let Some(stream) = self.sender.streams.get_mut(&id) {
            let (pin, priority) = (stream.pin, stream.priority);
            change(stream);
            if std::mem::take(&mut stream.is_fresh) {
                self.sender.queues(pin).0.remove(priority, id);
            }
            self.schedule(id);
        }
    }

    fn writable(&mut self, id: StreamId) -> Result<&mut Send, WriteError> {
        if let Some(code) = self.stop_code(id)? {
            // The application now knows how the stream ended, so it can go.
            let _already_released = self.reset(id, code);
            return Err(WriteError::Stopped(code));
        }
        let stream = self
            .sender
            .streams
            .get_mut(&id)
            .filter(|stream| !stream.released);
        stream
            .map(|stream| &mut **stream)
            .ok_or(WriteError::ClosedStream)
    }

    fn append(
        &mut self,
        id: StreamId,
        wanted: usize,
        push: impl FnOnce(&mut SendBuffer, usize),
    ) -> Result<usize, WriteError> {
        let backlog_limit = self.sender.backlog_limit();
        let memory = self.config.send_buffer.saturating_sub(self.sender.held);
        let memory = (self.seat).ration(self.sender.held, memory.min(wanted as u64));
        let stream = self.writable(id)?;
        let backlog = stream.buffer.unsent();
        let len = backlog_limit.saturating_sub(backlog).min(memory);
        if wanted == 0 {
            return Ok(0);
        }
        if len == 0 {
            if memory > 0 {
                stream.writer_waiting = true;
            } else if !std::mem::replace(&mut stream.is_starved, true) {
                self.sender.starved.push(id);
            }
            return Err(WriteError::Blocked);
        }
        push(&mut stream.buffer, len as usize);
        self.sender.held += len;
        self.seat.on_written(len);
        if backlog == 0 {
            self.sender.backlogged += 1;
            self.schedule(id);
        }
        Ok(len as usize)
    }
}
