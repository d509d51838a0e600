//! Why a stream operation did not happen.

use thiserror::Error;

use crate::VarInt;

/// Why nothing was read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The data has yet to arrive. [`Event::Readable`](crate::Event::Readable) will follow.
    #[error("no data is ready")]
    Blocked,
    /// The peer abandoned the stream, so what was read of it is incomplete.
    #[error("the peer reset the stream with code {0}")]
    Reset(VarInt),
    /// The stream ends before the requested length. What there is can still be read.
    #[error("the stream ends before the requested length")]
    FinishedEarly,
    /// The requested length is over the configured limit.
    #[error("the requested length is over the limit")]
    TooLong,
    /// The stream does not exist, or has already been read to its end or stopped.
    #[error("the stream is closed")]
    ClosedStream,
}

/// Why nothing was written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum WriteError {
    /// Enough is queued already. [`Event::Writable`](crate::Event::Writable) will follow.
    #[error("the send buffer is full")]
    Blocked,
    /// The peer wants no more of the stream.
    #[error("the peer stopped the stream with code {0}")]
    Stopped(VarInt),
    /// The stream does not exist, or has already been finished or reset.
    #[error("the stream is closed")]
    ClosedStream,
}
