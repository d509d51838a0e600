//! The receiving half of streams, as the application drives it.

use bytes::Bytes;

use super::recv::{Recv, State};
use super::{Control, ReadError, StreamId, Streams};
use crate::VarInt;

impl Streams {
    /// Borrows the next bytes of a stream, as many as lie together in memory. `None` is the end
    /// of the stream, and is returned once.
    pub fn fill(&mut self, id: StreamId) -> Result<Option<&[u8]>, ReadError> {
        if !self.wait_for(id, 1)? {
            self.close_recv(id);
            return Ok(None);
        }
        Ok(self
            .receiver
            .streams
            .get(&id)
            .map(|stream| stream.buffer.peek()))
    }

    /// Frees the first `len` bytes that [`fill`](Self::fill) showed, or all of them if fewer.
    pub fn consume(&mut self, id: StreamId, len: usize) {
        if let Some(stream) = self.receiver.streams.get_mut(&id) {
            let len = len.min(stream.buffer.peek().len());
            stream.buffer.consume(len, &mut self.receiver.memory);
            self.on_consumed(id);
        }
    }

    /// Takes up to `max` of the bytes that [`fill`](Self::fill) would show, without copying them.
    pub fn read_chunk(&mut self, id: StreamId, max: usize) -> Result<Option<Bytes>, ReadError> {
        let Some(len) = self.fill(id)?.map(<[u8]>::len) else {
            return Ok(None);
        };
        self.lend(id, len.min(max)).map(Some)
    }

    /// Takes the next `len` bytes as one slice, once they have all arrived.
    ///
    /// The first call sets aside one block and raises the stream's window to fit, so the message
    /// may be larger than the window. Only the part that arrived before that call is copied.
    pub fn read_contiguous(&mut self, id: StreamId, len: usize) -> Result<Bytes, ReadError> {
        if len > self.config.max_contiguous_read {
            return Err(ReadError::TooLong);
        }
        let stream = self
            .receiver
            .streams
            .get_mut(&id)
            .ok_or(ReadError::ClosedStream)?;
        let end = stream.buffer.read_offset() + len as u64;
        if stream.state == State::Open && stream.final_size.is_none_or(|size| end <= size) {
            self.receiver.copied += stream.buffer.reserve(len, &mut self.receiver.memory);
            if end > stream.window.limit && !std::mem::replace(&mut stream.window.queued, true) {
                self.control.push_back(Control::MaxStreamData(id));
            }
            self.on_consumed(id);
        }
        match self.wait_for(id, len as u64)? {
            true => self.lend(id, len),
            false => Err(ReadError::FinishedEarly),
        }
    }

    /// Puts back the bytes that were read last, for a layer that read ahead. They are copied.
    pub(crate) fn unread(&mut self, id: StreamId, bytes: &[u8]) -> Result<(), ReadError> {
        let stream = self
            .receiver
            .streams
            .get_mut(&id)
            .ok_or(ReadError::ClosedStream)?;
        if bytes.len() as u64 > stream.buffer.read_offset() {
            return Err(ReadError::TooLong);
        }
        if stream.state == State::Open {
            stream.buffer.put_back(bytes, &mut self.receiver.memory);
            self.receiver.copied += bytes.len() as u64;
        }
        Ok(())
    }

    /// Discards a stream's data, and asks the peer to send no more of it.
    pub fn stop(&mut self, id: StreamId, code: VarInt) -> Result<(), ReadError> {
        let stream = self
            .receiver
            .streams
            .get_mut(&id)
            .ok_or(ReadError::ClosedStream)?;
        if matches!(stream.state, State::Stopped(_)) {
            return Err(ReadError::ClosedStream);
        }
        stream.state = State::Stopped(code);
        stream.buffer.clear(&mut self.receiver.memory);
        if stream.final_size.is_none() {
            self.control.push_back(Control::Stop(id));
        }
        self.on_unwanted(id);
        Ok(())
    }

    /// Succeeds with whether `len` more bytes are ready, or never will be.
    fn wait_for(&mut self, id: StreamId, len: u64) -> Result<bool, ReadError> {
        let stream = self
            .receiver
            .streams
            .get_mut(&id)
            .ok_or(ReadError::ClosedStream)?;
        let Recv {
            buffer,
            state,
            final_size,
            ..
        } = &**stream;
        let end = buffer.read_offset() + len;
        match *state {
            State::Open if end <= buffer.ready_offset() => Ok(true),
            State::Open if final_size.is_some_and(|size| size < end) => Ok(false),
            State::Open => {
                stream.wake_at = end;
                Err(ReadError::Blocked)
            }
            State::Reset(code) => {
                self.close_recv(id);
                Err(ReadError::Reset(code))
            }
            State::Stopped(_) => Err(ReadError::ClosedStream),
        }
    }

    fn lend(&mut self, id: StreamId, len: usize) -> Result<Bytes, ReadError> {
        let stream = self
            .receiver
            .streams
            .get_mut(&id)
            .ok_or(ReadError::ClosedStream)?;
        let bytes = stream.buffer.lend(len, &mut self.receiver.memory);
        self.on_consumed(id);
        Ok(bytes)
    }

    fn on_consumed(&mut self, id: StreamId) {
        let Some(stream) = self.receiver.streams.get_mut(&id) else {
            return;
        };
        if stream.final_size.is_none() && stream.window.claim_update(stream.buffer.read_offset()) {
            self.control.push_back(Control::MaxStreamData(id));
        }
        let released = stream.release_credit();
        self.return_credit(released);
    }
}
