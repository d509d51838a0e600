//! The sending half of a stream.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use ebbtide_proto::{self as proto, Streams};
use tokio::io::AsyncWrite;

use crate::budget::Budget;
use crate::shared::ConnectionState;
use crate::{Connection, ConnectionError, PathError, PathId, StreamId, VarInt, WriteError};

/// The sending half of a stream.
///
/// Only [`finish`](Self::finish), or `shutdown` from `AsyncWrite`, ends it cleanly. **Dropping it
/// before that resets it** with code 0, so that the peer never takes cut-off data for the whole.
///
/// ```
/// # async fn example(connection: ebbtide::Connection, body: ebbtide::bytes::Bytes) -> Result<(), Box<dyn std::error::Error>> {
/// let mut send = connection.open_uni().await?;
/// send.write_all(b"a header, which is copied").await?;
/// send.write_chunk(body).await?;
/// send.finish()?;
/// match send.stopped().await? {
///     None => println!("the peer has acknowledged all of it"),
///     Some(code) => println!("the peer stopped the stream with code {code}"),
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct SendStream {
    connection: Connection,
    id: StreamId,
    finished: bool,
    budget: Budget,
}

impl SendStream {
    pub(crate) fn new(connection: Connection, id: StreamId) -> Self {
        Self {
            connection,
            id,
            finished: false,
            budget: Budget::default(),
        }
    }

    /// The stream's ID.
    pub fn id(&self) -> StreamId {
        self.id
    }

    /// Queues a copy of some of `data`, and returns how much.
    ///
    /// Cancel safe: nothing is written unless this returns.
    pub async fn write(&mut self, data: &[u8]) -> Result<usize, WriteError> {
        poll_fn(|cx| self.poll_with(cx, |streams, id| streams.write(id, data))).await
    }

    /// Queues a copy of all of `data`.
    ///
    /// Not cancel safe: part of it may have been written. Drop or reset the stream then.
    pub async fn write_all(&mut self, mut data: &[u8]) -> Result<(), WriteError> {
        while !data.is_empty() {
            data = &data[self.write(data).await?..];
        }
        Ok(())
    }

    /// Queues all of `data` without copying it. The bytes are kept until they are acknowledged.
    ///
    /// Not cancel safe: part of it may have been written.
    /// [`write_all_chunks`](Self::write_all_chunks) keeps track of how much.
    pub async fn write_chunk(&mut self, mut data: Bytes) -> Result<(), WriteError> {
        while !data.is_empty() {
            poll_fn(|cx| self.poll_write_chunk(cx, &mut data)).await?;
        }
        Ok(())
    }

    /// Queues each of `chunks` in turn without copying it, and leaves them all empty.
    ///
    /// Cancel safe: `chunks` holds exactly what has not been written, so a second call carries on.
    pub async fn write_all_chunks(&mut self, chunks: &mut [Bytes]) -> Result<(), WriteError> {
        for chunk in chunks {
            while !chunk.is_empty() {
                poll_fn(|cx| self.poll_write_chunk(cx, chunk)).await?;
            }
        }
        Ok(())
    }

    /// Takes as much off the front of `data` as there is room for, and returns how much.
    pub fn poll_write_chunk(
        &mut self,
        cx: &mut Context<'_>,
        data: &mut Bytes,
    ) -> Poll<Result<usize, WriteError>> {
        self.poll_with(cx, |streams, id| streams.write_chunk(id, data))
    }

    /// Ends the stream after what has been written. [`stopped`](Self::stopped) tells when the peer
    /// has it all.
    pub fn finish(&mut self) -> Result<(), WriteError> {
        self.connection.shared().update_streams(|state| {
            // The entry catches a STOP_SENDING that comes after this.
            state.writers.entry(self.id).or_default();
            attempt(state, self.id, Streams::finish).unwrap_or(Ok(()))
        })?;
        self.finished = true;
        Ok(())
    }

    /// Abandons the stream, even a finished one: the peer sees `code` instead of its end.
    pub fn reset(&mut self, code: VarInt) -> Result<(), WriteError> {
        self.connection.shared().update_streams(|state| {
            let stopped = state.proto.streams().stop_code(self.id).ok().flatten();
            if stopped.is_some() {
                state.writers.entry(self.id).or_default().stopped = stopped;
            }
            state
                .proto
                .streams()
                .reset(self.id, code)
                .map_err(|_| WriteError::ClosedStream)
        })
    }

    /// The bytes that have been written and have yet to leave for the first time.
    pub fn unsent(&self) -> u64 {
        self.connection
            .shared()
            .lock()
            .proto
            .streams()
            .unsent(self.id)
    }

    /// Streams of higher priority send first. The default is 0.
    pub fn set_priority(&self, priority: i32) {
        let mut state = self.connection.shared().lock();
        state.proto.streams().set_priority(self.id, priority);
    }

    /// An incremental stream, the default, takes turns with others of its priority. Any other
    /// sends all that it has in one run, ahead of younger streams.
    pub fn set_incremental(&self, incremental: bool) {
        let mut state = self.connection.shared().lock();
        state.proto.streams().set_incremental(self.id, incremental);
    }

    /// Sends the stream on one path only, or with `None` on any again. While that path does not
    /// work, the others stand in for it.
    pub fn pin_to_path(&self, path: Option<PathId>) -> Result<(), PathError> {
        self.connection
            .change_paths(|state| state.proto.pin_stream(self.id, path))
    }

    /// Waits for the stream's fate: `Some` with its code if the peer stopped it, or `None` once
    /// the peer has acknowledged its end or its reset.
    ///
    /// Cancel safe.
    pub async fn stopped(&mut self) -> Result<Option<VarInt>, ConnectionError> {
        poll_fn(|cx| self.poll_stopped(cx)).await
    }

    /// The polling form of [`stopped`](Self::stopped).
    pub fn poll_stopped(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<VarInt>, ConnectionError>> {
        let mut state = self.connection.shared().lock();
        // The stream may have been stopped and dropped in one batch, whose events are still queued.
        let mut wakers = Vec::new();
        self.connection
            .shared()
            .dispatch_events(&mut state, &mut wakers);
        let known = state
            .writers
            .get(&self.id)
            .and_then(|writer| writer.stopped);
        let outcome = match (state.proto.streams().stop_code(self.id), state.check_open()) {
            (Ok(Some(code)), _) => Poll::Ready(Ok(Some(code))),
            (Err(_), _) => Poll::Ready(Ok(known)),
            (Ok(None), Err(reason)) => Poll::Ready(Err(reason)),
            (Ok(None), Ok(())) => {
                state.writers.entry(self.id).or_default().waker = Some(cx.waker().clone());
                Poll::Pending
            }
        };
        drop(state);
        wakers.into_iter().for_each(std::task::Waker::wake);
        outcome
    }

    #[inline]
    fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(&mut Streams, StreamId) -> Result<T, proto::WriteError>,
    ) -> Poll<Result<T, WriteError>> {
        ready!(self.budget.poll_spend(cx));
        self.connection.shared().update_streams(|state| {
            let result = attempt(state, self.id, write);
            if result.is_none() {
                state.writers.entry(self.id).or_default().waker = Some(cx.waker().clone());
            }
            result.map_or(Poll::Pending, Poll::Ready)
        })
    }
}

/// `None` if the stream is full.
#[inline]
fn attempt<T>(
    state: &mut ConnectionState,
    id: StreamId,
    write: impl FnOnce(&mut Streams, StreamId) -> Result<T, proto::WriteError>,
) -> Option<Result<T, WriteError>> {
    if let Err(reason) = state.check_open() {
        return Some(Err(reason.into()));
    }
    let stopped = match write(state.proto.streams(), id) {
        Ok(done) => return Some(Ok(done)),
        Err(proto::WriteError::Blocked) => return None,
        Err(proto::WriteError::Stopped(code)) => {
            Some(*state.writers.entry(id).or_default().stopped.insert(code))
        }
        Err(_) => state.writers.get(&id).and_then(|writer| writer.stopped),
    };
    Some(Err(
        stopped.map_or(WriteError::ClosedStream, WriteError::Stopped)
    ))
}

impl AsyncWrite for SendStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_with(cx, |streams, id| streams.write(id, data))
            .map_err(Into::into)
    }

    /// Written data leaves as soon as it can anyway, so this only announces a stream that has none.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection
            .shared()
            .update_streams(|state| state.proto.streams().announce(self.id));
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(if self.finished {
            Ok(())
        } else {
            self.finish().map_err(Into::into)
        })
    }
}

impl Drop for SendStream {
    fn drop(&mut self) {
        // A waker may own a task that owns a stream, so it is dropped after the lock.
        let _writer = self.connection.shared().update_streams(|state| {
            if !self.finished {
                _ = state.proto.streams().reset(self.id, 0u32.into());
            }
            state.writers.remove(&self.id)
        });
    }
}
