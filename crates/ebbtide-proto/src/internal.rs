//! What Ebbtide's own crates and tests share. **It is not part of the public API**, and may change in
//! any release.

pub use crate::crypto::workload::Workload;
#[cfg(feature = "extension")]
use crate::extension::Definition;
use crate::{
    ClientConfig, ConnectionHandle, Endpoint, ReadError, StreamId, Streams, TransportConfig,
};

pub mod tcpls {
    //! TCPLS without I/O.
    //!
    //! A [`Session`] is to TCP what [`Connection`](crate::Connection) is to UDP. It owns no socket, and
    //! names each by a [`SocketId`]. To drive one:
    //!
    //! 1. Carry out what [`Session::poll_action`] yields: connect, measure or close a socket.
    //! 2. Pass what a socket has read to [`Session::receive`], and keep what that leaves for next time.
    //! 3. Call [`Session::handle_timeout`] when [`Session::poll_timeout`] has passed.
    //! 4. Write what [`Session::poll_transmit`] yields. While a socket has yet to take all of it, mark
    //!    it with [`Session::set_blocked`].
    //! 5. Act on [`Session::poll_event`].
    //!
    //! A server runs each TCP connection that it accepts as an [`Attempt`], until that shows whether it
    //! starts a session or joins one.

    pub use crate::tcpls::attempt::{Acceptor, Attempt, Purpose};
    pub use crate::tcpls::io::{Action, MAX_RECORD, SocketId, Transmit, record_len};
    pub use crate::tcpls::notice::OptionId;
    pub use crate::tcpls::session::Session;
    pub use crate::tcpls::token::SessionId;
}

/// Settings for tests.
pub trait TransportConfigExt {
    /// Whether to tell VReverso peers that we need none of quiceh's sender rules. On by default.
    fn relaxed_reverso(&mut self, enabled: bool) -> &mut Self;
}

impl TransportConfigExt for TransportConfig {
    fn relaxed_reverso(&mut self, enabled: bool) -> &mut Self {
        self.relaxed_reverso = enabled;
        self
    }
}

/// Puts back the bytes that were read last, for a layer that read ahead. They are copied.
pub fn unread(streams: &mut Streams, id: StreamId, bytes: &[u8]) -> Result<(), ReadError> {
    streams.unread(id, bytes)
}

/// A handle that no connection has, for a session that is kept beside them.
pub fn reserve_handle(endpoint: &mut Endpoint) -> ConnectionHandle {
    endpoint.reserve_handle()
}

/// Whether the configuration's [carrier](ClientConfig::carrier) runs over TCP.
pub fn uses_tcp(config: &ClientConfig) -> bool {
    config.uses_tcp()
}

/// Leaves an extension out of [`Connection::extensions`](crate::Connection::extensions).
#[cfg(feature = "extension")]
pub fn unlisted(mut definition: Definition) -> Definition {
    std::sync::Arc::make_mut(&mut definition.0).listed = false;
    definition
}
