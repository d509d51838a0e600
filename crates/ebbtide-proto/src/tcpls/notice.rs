//! What an application can ask of TCPLS, and learn from it, beyond what QUIC offers too.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::TcpInfo;
use crate::error::write_reason;
use crate::{Addresses, ConnectionError, PathId};

/// Something that happened to a session's TCP connections.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Notice {
    /// A TCP connection has joined, as a new path or in place of one that was lost.
    Joined(PathId),
    /// A TCP connection could not join: it was blocked, or its token or proof was refused.
    JoinFailed(PathId, ConnectionError),
    /// A path has lost its TCP connection. What that had not delivered is sent again.
    Lost(PathId, ConnectionError),
    /// Something on a path alters its TCP connection.
    Middlebox(PathId, Middlebox),
    /// The peer has sent an option, which we applied or declined.
    OptionReceived(TcpOption, Result<(), OptionError>),
    /// The peer has switched failover on or off.
    Failover(bool),
}

/// What stands between the two ends of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Middlebox {
    /// The ends see different addresses, and nothing shows more than a NAT.
    Translator,
    /// The ends are on different TCP connections. `TCP_INFO` and the choice of congestion
    /// controller then concern only the leg to the proxy.
    Proxy,
}

impl fmt::Display for Middlebox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Translator => "address translator",
            Self::Proxy => "TCP proxy",
        })
    }
}

/// A setting for the peer's end of all of a session's TCP connections.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum TcpOption {
    /// How long a connection may be silent before it counts as lost. It applies to both ends, but
    /// does not lengthen one that its receiver has configured.
    UserTimeout(Duration),
    /// The congestion controller that the peer's kernel knows by this name.
    Congestion(String),
    /// An eBPF object that holds a congestion controller.
    Program(Bytes),
}

/// Names an option that awaits its answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct OptionId(pub(super) u64);

/// Why an option did not take effect.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OptionError {
    /// Its receiver declined. The text may come from the peer: `Display` escapes it.
    #[error("the option was declined{}", fmt::from_fn(|f| write_reason(f, .0)))]
    Declined(String),
    /// The name or the program is too long.
    #[error("the option is too large")]
    TooLarge,
    /// Too many earlier options await their answers.
    #[error("too many options are under way")]
    Busy,
    /// The connection has ended, is still in its handshake, or is plain TLS.
    #[error("the connection cannot carry options")]
    Unavailable,
}

/// A snapshot of one path's TCP connection.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathDetails {
    /// Our kernel's view, when it was last asked.
    pub tcp: TcpInfo,
    /// The view of the peer's kernel, at the connection's start or at the last echo.
    pub peer_tcp: Option<TcpInfo>,
    /// The peer's own address and ours, as the peer sees them.
    pub peer_addresses: Option<Addresses>,
    /// What the two views showed to stand between the ends.
    pub middlebox: Option<Middlebox>,
    /// How long the last echo took, including the time in both ends' queues.
    pub echo_time: Option<Duration>,
    /// How many echoes have been answered.
    pub echoes: u64,
}
