//! TCPLS: QUIC's streams in the TLS records of one or more TCP connections.
//!
//! These are its settings and reports. The `ebbtide` crate makes and drives its connections.

pub(crate) mod attempt;
mod batch;
mod config;
mod frame;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod io;
mod ledger;
mod message;
pub(crate) mod notice;
mod pipe;
pub(crate) mod session;
pub(crate) mod token;
mod trace;

use self::attempt::Attempt;
pub use self::config::{Carrier, Config, is_tcpls_protocol, program_hash};
pub use self::io::TcpInfo;
use self::io::{Action, MAX_RECORD, SocketId, Transmit};
use self::notice::OptionId;
pub use self::notice::{Middlebox, Notice, OptionError, PathDetails, TcpOption};
use self::session::Session;
use self::token::SessionId;
