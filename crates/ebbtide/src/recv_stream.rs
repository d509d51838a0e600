//! The receiving half of a stream.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use ebbtide_proto::{self as proto, Streams};
use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};

use crate::budget::Budget;
use crate::{Connection, ReadError, StreamId, VarInt};

/// The receiving half of a stream.
///
/// [`read_chunk`](Self::read_chunk), [`read_contiguous`](Self::read_contiguous) and `AsyncBufRead`
/// hand out the bytes where they were decrypted; the other reads copy them. Data that arrived before
/// the connection closed stays readable.
///
/// Dropping it before its end asks the peer to stop sending, with code 0.
///
/// ```
/// # async fn example(mut recv: ebbtide::RecvStream) -> Result<(), Box<dyn std::error::Error>> {
/// use tokio::io::AsyncReadExt;
///
/// // A message after its length, as one slice.
/// let len = recv.read_u32().await?;
/// let message = recv.read_contiguous(len as usize).await?;
///
/// // The rest, as it comes.
/// while let Some(chunk) = recv.read_chunk(usize::MAX).await? {
///     println!("{} bytes", chunk.len());
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct RecvStream {
    connection: Connection,
    id: StreamId,
    early: bool,
    /// What `poll_fill_buf` has taken and the application has not consumed.
    ahead: Bytes,
    /// How the stream ended. The core says so only once.
    end: Option<End>,
    budget: Budget,
}

#[derive(Debug, Clone, Copy)]
enum End {
    Finished,
    Reset(VarInt),
    Stopped,
}

impl RecvStream {
    pub(crate) fn new(connection: Connection, id: StreamId, early: bool) -> Self {
        Self {
            connection,
            id,
            early,
            ahead: Bytes::new(),
            end: None,
            budget: Budget::default(),
        }
    }

    /// The stream's ID.
    pub fn id(&self) -> StreamId {
        self.id
    }

    /// Whether the stream was opened before the handshake completed. On a server, its data may then
    /// be a replay, until the connection is [`established`](Connection::established).
    pub fn is_0rtt(&self) -> bool {
        self.early
    }

    /// The next bytes, as many as lie together in memory and at most `max`; `None` at the end.
    ///
    /// They share a block of up to 256 KiB, which is freed once all of its chunks are dropped.
    ///
    /// Cancel safe: no data is lost.
    pub async fn read_chunk(&mut self, max: usize) -> Result<Option<Bytes>, ReadError> {
        poll_fn(|cx| self.poll_read_chunk(cx, max)).await
    }

    /// The polling form of [`read_chunk`](Self::read_chunk).
    pub fn poll_read_chunk(
        &mut self,
        cx: &mut Context<'_>,
        max: usize,
    ) -> Poll<Result<Option<Bytes>, ReadError>> {
        if !self.ahead.is_empty() {
            return Poll::Ready(Ok(Some(self.ahead.split_to(max.min(self.ahead.len())))));
        }
        self.poll_with(cx, |streams, id| streams.read_chunk(id, max))
    }

    /// The next `len` bytes as one slice, even if that is more than the flow-control window.
    ///
    /// Only what arrived before the call is copied. Fails with [`ReadError::TooLong`] above
    /// [`max_contiguous_read`](crate::TransportConfig::max_contiguous_read), and with
    /// [`ReadError::FinishedEarly`] if the stream is shorter; neither consumes anything.
    ///
    /// Cancel safe: no data is lost.
    pub async fn read_contiguous(&mut self, len: usize) -> Result<Bytes, ReadError> {
        if len <= self.ahead.len() {
            return Ok(self.ahead.split_to(len));
        }
        if !self.ahead.is_empty() {
            let ahead = std::mem::take(&mut self.ahead);
            let mut state = self.connection.shared().lock();
            _ = proto::internal::unread(state.proto.streams(), self.id, &ahead);
        }
        let message = poll_fn(|cx| {
            self.poll_with(cx, |streams, id| streams.read_contiguous(id, len).map(Some))
        });
        message.await?.ok_or(ReadError::FinishedEarly)
    }

    /// Copies the next bytes into `buffer`, and returns how many; `None` at the end.
    ///
    /// Cancel safe: no data is lost.
    pub async fn read(&mut self, buffer: &mut [u8]) -> Result<Option<usize>, ReadError> {
        if buffer.is_empty() {
            return Ok(Some(0));
        }
        let mut buffer = ReadBuf::new(buffer);
        let more = poll_fn(|cx| self.poll_copy(cx, &mut buffer)).await?;
        Ok(more.map(|()| buffer.filled().len()))
    }

    /// Fills all of `buffer`.
    ///
    /// Not cancel safe: part of it may have been read.
    /// [`read_contiguous`](Self::read_contiguous) is the cancel-safe way.
    pub async fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ReadError> {
        let mut buffer = ReadBuf::new(buffer);
        while buffer.remaining() > 0 {
            poll_fn(|cx| self.poll_copy(cx, &mut buffer))
                .await?
                .ok_or(ReadError::FinishedEarly)?;
        }
        Ok(())
    }

    /// Copies out the rest of the stream, unless that is more than `limit` bytes.
    ///
    /// Not cancel safe: what has been read so far is lost.
    pub async fn read_to_end(&mut self, limit: usize) -> Result<Vec<u8>, ReadError> {
        let mut all = Vec::new();
        while let Some(chunk) = self.read_chunk(usize::MAX).await? {
            if chunk.len() > limit - all.len() {
                return Err(ReadError::TooLong);
            }
            all.extend_from_slice(&chunk);
        }
        Ok(all)
    }

    /// Discards the stream's data, and asks the peer to send no more of it.
    pub fn stop(&mut self, code: VarInt) -> Result<(), ReadError> {
        if self.end.is_some() {
            return Err(ReadError::ClosedStream);
        }
        (self.end, self.ahead) = (Some(End::Stopped), Bytes::new());
        // A waker may own a task that owns a stream, so it is dropped after the lock.
        let (stopped, _waker) = self.connection.shared().update_streams(|state| {
            (
                state.proto.streams().stop(self.id, code),
                state.readers.remove(&self.id),
            )
        });
        stopped.map_err(|_| ReadError::ClosedStream)
    }

    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<Result<Option<()>, ReadError>> {
        // The copy happens outside the connection's lock.
        let chunk = ready!(self.poll_read_chunk(cx, out.remaining()))?;
        Poll::Ready(Ok(chunk.map(|chunk| out.put_slice(&chunk))))
    }

    #[inline]
    fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&mut Streams, StreamId) -> Result<Option<T>, proto::ReadError>,
    ) -> Poll<Result<Option<T>, ReadError>> {
        ready!(self.budget.poll_spend(cx));
        let Self {
            connection,
            id,
            end,
            ..
        } = self;
        if end.is_none() {
            let outcome = connection.shared().update_streams(|state| {
                *end = Some(match read(state.proto.streams(), *id) {
                    Ok(Some(data)) => return Some(Poll::Ready(Ok(Some(data)))),
                    Err(proto::ReadError::Blocked) => {
                        if let Err(reason) = state.check_open() {
                            return Some(Poll::Ready(Err(reason.into())));
                        }
                        // The peer may be the one to speak first.
                        state.proto.streams().announce(*id);
                        state.readers.insert(*id, cx.waker().clone());
                        return Some(Poll::Pending);
                    }
                    Err(proto::ReadError::FinishedEarly) => {
                        return Some(Poll::Ready(Err(ReadError::FinishedEarly)));
                    }
                    Err(proto::ReadError::TooLong) => {
                        return Some(Poll::Ready(Err(ReadError::TooLong)));
                    }
                    Ok(None) => End::Finished,
                    Err(proto::ReadError::Reset(code)) => End::Reset(code),
                    Err(_) => End::Stopped,
                });
                state.readers.remove(id);
                None
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
        Poll::Ready(match *end {
            Some(End::Finished) => Ok(None),
            Some(End::Reset(code)) => Err(ReadError::Reset(code)),
            _ => Err(ReadError::ClosedStream),
        })
    }
}

impl AsyncRead for RecvStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if out.remaining() > 0 {
            ready!(self.poll_copy(cx, out))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for RecvStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        if this.ahead.is_empty() {
            this.ahead = ready!(this.poll_read_chunk(cx, usize::MAX))?.unwrap_or_default();
        }
        Poll::Ready(Ok(&this.ahead))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        match len < self.ahead.len() {
            true => self.ahead.advance(len),
            // An empty remainder would still pin its block.
            false => self.ahead = Bytes::new(),
        }
    }
}

impl Drop for RecvStream {
    fn drop(&mut self) {
        _ = self.stop(0u32.into());
    }
}
