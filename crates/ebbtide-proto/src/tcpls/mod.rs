//! TCPLS: QUIC's streams in the TLS records of one or more TCP connections.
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

mod attempt;
mod batch;
mod config;
mod frame;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod io;
mod ledger;
mod message;
mod notice;
mod pipe;
mod session;
mod token;
mod trace;

pub use self::attempt::{Acceptor, Attempt, Purpose};
pub use self::config::{Carrier, Config, is_tcpls_protocol, program_hash};
pub use self::io::{Action, MAX_RECORD, SocketId, TcpInfo, Transmit, record_len};
pub use self::notice::{Middlebox, Notice, OptionError, OptionId, PathDetails, TcpOption};
pub use self::session::Session;
pub use self::token::SessionId;
