//! Every bound, with its reason.

use std::time::Duration;

/// Holds the largest cookie jars and tokens in use, at 16 MiB for a connection's 256 requests.
pub(crate) const DEFAULT_FIELD_SECTION_SIZE: u32 = 64 * 1024;

/// HPACK's default, which holds the fields that a browser repeats.
pub(crate) const DEFAULT_QPACK_CAPACITY: u32 = 4096;

/// The encoder searches its table in order, so it uses no more than this of a larger one.
pub(crate) const QPACK_ENCODER_CAPACITY: u32 = 16 * 1024;

/// Lets a whole page of requests use the table in the round trip that fills it.
pub(crate) const DEFAULT_QPACK_BLOCKED_STREAMS: u16 = 100;

/// Fields remembered to notice a repeat: several messages' worth of those that never do.
pub(crate) const QPACK_HISTORY: usize = 64;

/// Sections tracked for a peer that withholds acknowledgments. Later ones avoid the table.
pub(crate) const QPACK_UNACKNOWLEDGED_SECTIONS: usize = 512;

/// Cancelled streams remembered, in case their response is encoded before STOP_SENDING is seen.
pub(crate) const QPACK_CANCELLED_STREAMS: usize = 64;

/// Ends streams that never deliver a request, which would otherwise hold up a shutdown.
pub(crate) const DEFAULT_HEADER_TIMEOUT: Duration = Duration::from_secs(30);

/// Read at a time before a message's content, so that the rest stays under flow control.
pub(crate) const HEAD_READ: usize = 16 * 1024;

/// Real SETTINGS and PRIORITY_UPDATE frames are tens of bytes.
pub(crate) const CONTROL_FRAME: u64 = 4096;

/// Bytes queued for a control or QPACK stream that the peer does not read: thousands of requests.
pub(crate) const CRITICAL_BACKLOG: usize = 64 * 1024;

/// Priority updates kept for requests that have not arrived; the default stream limit.
pub(crate) const EARLY_PRIORITIES: usize = 256;

/// Servers send a 100 and a few 103s. An endless run would keep a request from ever ending.
pub(crate) const INTERIM_RESPONSES: usize = 32;

/// The largest IP packet, with room for what a tunnel puts before it.
pub(crate) const CAPSULE: u64 = 64 * 1024 + 64;

/// Datagrams waiting on one tunnel, so that a stalled reader leaves room for the others.
pub(crate) const TUNNEL_DATAGRAMS: usize = 1024;

/// Datagrams handed out at a time: more than the transport reads in a turn at Ethernet's size.
pub(crate) const DATAGRAM_BATCH: usize = TUNNEL_DATAGRAMS / 2;

/// Bytes of datagrams waiting on all the tunnels of a connection.
pub(crate) const CONNECTION_DATAGRAM_BYTES: usize = 8 * 1024 * 1024;

/// Copied by one `AsyncWrite` call, which bounds what a tunnel holds outside flow control.
pub(crate) const TUNNEL_WRITE: usize = 64 * 1024;

/// Added to two round trips between the two GOAWAY frames, for the client to act on the first.
pub(crate) const GOAWAY_SLACK: Duration = Duration::from_millis(25);

/// The peer's acknowledgments set the round-trip time, so they must not set this wait freely.
pub(crate) const GOAWAY_WAIT: Duration = Duration::from_secs(2);

/// For the last bytes written to be acknowledged, on the slowest link. A peer that has gone
/// silent meets the idle timeout long before.
pub(crate) const FINAL_DELIVERY: Duration = Duration::from_secs(600);

/// Enough to get past a restart, without hammering a server that refuses everything.
pub(crate) const REQUEST_ATTEMPTS: usize = 3;

/// The head start of each address over the next, as RFC 8305 section 5 recommends.
pub(crate) const CONNECT_STAGGER: Duration = Duration::from_millis(250);

/// Addresses tried for one name.
pub(crate) const CONNECT_ADDRESSES: usize = 8;
