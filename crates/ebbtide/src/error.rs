//! Why an operation on a connection or stream failed.

use std::io;
use std::sync::Arc;

use thiserror::Error;

use crate::{ConnectionError, VarInt};

/// Why a write failed.
#[derive(Debug, Clone, PartialEq, Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The peer wants no more of the stream.
    #[error("the peer stopped the stream with code {0}")]
    Stopped(VarInt),
    /// The connection has ended.
    #[error(transparent)]
    ConnectionLost(#[from] ConnectionError),
    /// The stream has already been finished or reset.
    #[error("the stream has been finished or reset")]
    ClosedStream,
}

impl From<WriteError> for io::Error {
    fn from(error: WriteError) -> Self {
        let kind = match error {
            WriteError::Stopped(_) => io::ErrorKind::ConnectionReset,
            WriteError::ConnectionLost(_) => io::ErrorKind::NotConnected,
            WriteError::ClosedStream => io::ErrorKind::BrokenPipe,
        };
        Self::new(kind, error)
    }
}

/// Why a read failed.
#[derive(Debug, Clone, PartialEq, Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The peer abandoned the stream, so what was read of it is incomplete.
    #[error("the peer reset the stream with code {0}")]
    Reset(VarInt),
    /// The connection ended before the data arrived.
    #[error(transparent)]
    ConnectionLost(#[from] ConnectionError),
    /// The stream has been stopped.
    #[error("the stream has been stopped")]
    ClosedStream,
    /// The stream ends before the requested length.
    #[error("the stream ends before the requested length")]
    FinishedEarly,
    /// The data is longer than the limit.
    #[error("the data is longer than the limit")]
    TooLong,
}

impl From<ReadError> for io::Error {
    fn from(error: ReadError) -> Self {
        let kind = match error {
            ReadError::Reset(_) => io::ErrorKind::ConnectionReset,
            ReadError::ConnectionLost(_) | ReadError::ClosedStream => io::ErrorKind::NotConnected,
            ReadError::FinishedEarly => io::ErrorKind::UnexpectedEof,
            ReadError::TooLong => io::ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}

/// Why a datagram was not queued.
#[derive(Debug, Clone, PartialEq, Error)]
#[non_exhaustive]
pub enum SendDatagramError {
    /// The peer takes no datagrams.
    #[error("the peer does not accept datagrams")]
    UnsupportedByPeer,
    /// The datagram is over [`max_datagram_size`](crate::Connection::max_datagram_size).
    #[error("the datagram is too large")]
    TooLarge,
    /// The connection has ended.
    #[error(transparent)]
    ConnectionLost(#[from] ConnectionError),
}

/// Why a connection did not move to another socket.
#[derive(Debug, Clone, Error)]
#[non_exhaustive]
pub enum MigrateError {
    /// Only a client migrates, and only if the server allows it.
    #[error("this end of the connection may not migrate")]
    NotAllowed,
    /// The peer did not answer at the new socket, or the connection was moved elsewhere first. It
    /// carries on where it is.
    #[error("the peer cannot be reached from the new socket")]
    Unreachable,
    /// The socket could not be set up.
    #[error("the socket is unusable: {0}")]
    Socket(Arc<io::Error>),
    /// The connection has ended.
    #[error(transparent)]
    ConnectionLost(#[from] ConnectionError),
}

/// Why a path was not opened or changed.
#[derive(Debug, Clone, Error)]
#[non_exhaustive]
pub enum PathError {
    /// One of the ends does not offer multipath.
    #[error("the connection does not have multipath")]
    NotNegotiated,
    /// Only a client opens paths, and only where the server allows; only a server announces.
    #[error("this end of the connection may not do that")]
    NotAllowed,
    /// The handshake has yet to complete.
    #[error("the handshake is not complete")]
    NotReady,
    /// As many paths are open as the ends allow.
    #[error("no more paths may be open at once")]
    Limit,
    /// No path can run between those addresses.
    #[error("the address is not one that a path can use")]
    InvalidAddress,
    /// The path has closed, or never was.
    #[error("there is no such path")]
    UnknownPath,
    /// A connection keeps one path. Close the connection instead.
    #[error("the last path cannot be closed")]
    LastPath,
    /// The peer did not answer on the new path.
    #[error("the peer did not answer on the path")]
    Unreachable,
    /// The system has no such interface, address or route.
    #[error("the path has no usable socket: {0}")]
    Socket(Arc<io::Error>),
    /// The connection has ended.
    #[error(transparent)]
    ConnectionLost(#[from] ConnectionError),
}

impl PathError {
    /// For a connection that is known to be open.
    pub(crate) fn from_core(error: ebbtide_proto::PathError) -> Self {
        use ebbtide_proto::PathError as Core;
        match error {
            Core::NotNegotiated => Self::NotNegotiated,
            Core::NotReady => Self::NotReady,
            Core::Limit => Self::Limit,
            Core::InvalidAddress => Self::InvalidAddress,
            Core::UnknownPath => Self::UnknownPath,
            Core::LastPath => Self::LastPath,
            _ => Self::NotAllowed,
        }
    }
}
