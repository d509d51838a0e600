//! What passes between a session and whoever owns its sockets.

use std::time::Duration;

use bytes::Bytes;

use super::OptionId;
use crate::crypto::channel;
use crate::{Addresses, PathId};

/// The longest TLS record, header included. A buffer for reading or writing must hold one.
pub const MAX_RECORD: usize = channel::MAX_RECORD;

/// The length of the record that `data` starts with, once its header is there.
pub fn record_len(data: &[u8]) -> Option<usize> {
    channel::record_len(data)
}

/// Names a TCP socket within its session. None is used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SocketId(pub(super) u64);

impl SocketId {
    /// The socket that a session starts with.
    pub const FIRST: Self = Self(0);
}

/// Bytes at the start of the caller's buffer, to be written to a socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transmit {
    /// Where they go.
    pub socket: SocketId,
    /// How many there are.
    pub len: usize,
    /// How many unsent bytes the kernel should hold at most (`TCP_NOTSENT_LOWAT`). Whatever it
    /// holds can no longer yield to an urgent stream, or take another path.
    pub backlog: usize,
}

/// Something to do with a socket.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Open one, and report to [`on_connected`](super::Session::on_connected) or
    /// [`on_socket_error`](super::Session::on_socket_error).
    Connect {
        /// Its name.
        socket: SocketId,
        /// The path that it serves.
        path: PathId,
        /// Where to bind and where to connect.
        addresses: Addresses,
        /// Whether the first bytes may go with the SYN.
        fast_open: bool,
    },
    /// Report its state to [`on_tcp_info`](super::Session::on_tcp_info), where the system tells.
    Measure(SocketId),
    /// Write what is pending and then these bytes, and close it in good order.
    Close(SocketId, Vec<u8>),
    /// Close it at once, discarding what it has not sent.
    Abort(SocketId),
    /// Use this congestion controller on all of the session's sockets, present and future. If the
    /// peer asked, report to [`answer_option`](super::Session::answer_option).
    UseCongestion(String, Option<OptionId>),
    /// The same with an eBPF object, whose hash the configuration trusts.
    UseProgram(Bytes, OptionId),
}

/// What the kernel knows of a TCP connection. What a system does not tell stays zero or `None`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TcpInfo {
    /// The smoothed round-trip time.
    pub rtt: Duration,
    /// The least round-trip time.
    pub min_rtt: Duration,
    /// The congestion window in bytes.
    pub congestion_window: u64,
    /// The largest segment that is sent.
    pub segment_size: u32,
    /// Segments that were sent again.
    pub retransmissions: u32,
    /// The latest rate of delivery, in bytes a second.
    pub delivery_rate: u64,
    /// The window scales that the client and the server announced, as this end saw them.
    pub window_scales: Option<[u8; 2]>,
    /// The client's timestamp clock (RFC 7323) in milliseconds: on a client as it stands, and on a
    /// server as it was in the SYN.
    pub client_clock: Option<u32>,
    /// Whether the SYN carried data that was accepted.
    pub fast_open: bool,
}
