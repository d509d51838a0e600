//! What a connection tells its application.

use crate::{ConnectionError, Dir, PathClosure, PathId, StreamId, VarInt};

/// Something that the application may want to act on.
///
/// Events report changes, not states: after [`Readable`](Self::Readable), read until the stream
/// blocks, and only then expect another.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A server has handled the ClientHello: it knows the application protocol, and may send.
    HelloReceived,
    /// The handshake has completed.
    Connected,
    /// The connection has ended. Data that arrived before can still be read.
    Closed(ConnectionError),
    /// The peer has opened one or more streams.
    StreamOpened(Dir),
    /// More streams may be opened.
    StreamAvailable(Dir),
    /// A stream has data, or has ended.
    Readable(StreamId),
    /// A stream has room for more.
    Writable(StreamId),
    /// The peer has acknowledged all of a finished stream, or its reset.
    Finished(StreamId),
    /// The peer wants no more of a stream.
    Stopped(StreamId, VarInt),
    /// One or more datagrams have arrived.
    DatagramReceived,
    /// The datagram queue has room again.
    DatagramsUnblocked,
    /// The path's MTU has changed, and with it the largest datagram.
    MtuChanged,
    /// The connection has moved to another pair of addresses.
    Migrated,
    /// The peer did not answer at the addresses that we wanted to move to.
    MigrationFailed,
    /// A migration that was not ready may be tried again.
    MigrationPossible,
    /// A further path has been validated, and can carry data.
    PathOpened(PathId),
    /// A path's health, status or addresses have changed.
    PathChanged(PathId),
    /// A path has closed, or could not be opened.
    PathClosed(PathId, PathClosure),
    /// A path that met [`PathError::Limit`](crate::PathError::Limit) may be tried again.
    PathsAvailable,
    /// The server has sent a new list of its addresses.
    AddressesAnnounced,
    /// An extension has one or more messages for the application.
    ExtensionMessage,
    /// The connection's [PSP status](crate::Connection::psp_status) has changed.
    PspChanged,
    /// A [TCPLS](crate::tcpls) session has a notice, or the answer to an option or an echo.
    Tcpls,
}
