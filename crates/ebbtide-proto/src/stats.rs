//! Counters and estimates that connections and endpoints keep.

use std::net::SocketAddr;
use std::time::Duration;

use crate::{PathHealth, PathId, PathStatus, psp};

/// A snapshot of an endpoint, or of all the shards of a server together. The first three figures
/// rise and fall; the others count from the start.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointStats {
    /// Connections, from their first packet until a few round trips after their close.
    pub connections: u64,
    /// Clients' handshakes under way.
    pub handshakes: u64,
    /// The bytes that the connections' stream and datagram buffers hold.
    pub buffer_memory: u64,
    /// Clients that completed a handshake.
    pub accepted: u64,
    /// Those of them that resumed a TLS session.
    pub resumed: u64,
    /// Accepted attempts that ended before their handshake did. Over TCP, a handshake comes first.
    pub failed_handshakes: u64,
    /// Refusals, at a cap or by the application. A client's first flight may draw several.
    pub refused: u64,
    /// Retry packets sent.
    pub retries: u64,
    /// Stateless resets sent.
    pub stateless_resets: u64,
    /// Connections closed because the buffer memory was running out.
    pub shed: u64,
    /// Batches of datagrams that came to one shard and belonged to another.
    pub strays: u64,
    /// Stream bytes sent, each counted once.
    pub stream_bytes_sent: u64,
    /// Stream bytes sent again.
    pub stream_bytes_resent: u64,
    /// Stream bytes received, each counted once.
    pub stream_bytes_received: u64,
    /// Packets and TCPLS records sent.
    pub packets_sent: u64,
    /// Packets and TCPLS records received and processed.
    pub packets_received: u64,
    /// Packets declared lost.
    pub packets_lost: u64,
    /// Changes of address, by either end.
    pub migrations: u64,
}

/// A snapshot of one connection.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// Stream bytes sent, each counted once.
    pub stream_bytes_sent: u64,
    /// Stream bytes sent again: after a loss, after a path failed, or as a copy on another path.
    pub stream_bytes_resent: u64,
    /// Stream bytes received, each counted once, and gaps as if filled.
    pub stream_bytes_received: u64,
    /// Received stream bytes that were moved by anything but decryption, counted at each move.
    /// A copy into a buffer that the application passed to a read is not included.
    pub bytes_copied: u64,
    /// Packets sent.
    pub packets_sent: u64,
    /// Packets received and processed.
    pub packets_received: u64,
    /// Packets that failed authentication, or that were duplicates.
    pub packets_dropped: u64,
    /// Ack-eliciting packets declared lost, MTU probes included.
    pub packets_lost: u64,
    /// Packets declared lost that the peer then acknowledged.
    pub false_losses: u64,
    /// Packets that never arrived, and that an extension rebuilt.
    pub packets_recovered: u64,
    /// Acknowledgements that reported congestion marks.
    pub congestion_marks: u64,
    /// Probe timeouts.
    pub probe_timeouts: u64,
    /// Key updates, by either end.
    pub key_updates: u64,
    /// Changes of address, by either end.
    pub migrations: u64,
    /// Datagrams that never left: displaced, expired, or too large after the MTU fell.
    pub datagrams_dropped_sending: u64,
    /// Datagrams that arrived and were displaced before they were read.
    pub datagrams_dropped_receiving: u64,
    /// The size of the connection's receive window.
    pub receive_window: u64,
    /// The capacity of the blocks that hold received stream data.
    pub receive_memory: u64,
    /// Stream bytes written and not yet acknowledged.
    pub send_memory: u64,
    /// The paths that are open or being opened, in order of ID.
    pub paths: Vec<PathStats>,
    /// The last figures of the 16 paths that closed last, oldest first.
    pub closed_paths: Vec<PathStats>,
    /// The packets inside PSP, if both ends offered it.
    pub psp: Option<psp::Counters>,
}

/// A snapshot of one path.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathStats {
    /// Its name.
    pub id: PathId,
    /// [`PathStatus::Backup`] if either end says so.
    pub status: PathStatus,
    /// Whether it delivers.
    pub health: PathHealth,
    /// Our current address. On a wildcard socket it is the one that the peer last wrote to, if
    /// the socket tells.
    pub local: SocketAddr,
    /// The peer's current address.
    pub remote: SocketAddr,
    /// UDP payload bytes sent.
    pub bytes_sent: u64,
    /// UDP payload bytes received.
    pub bytes_received: u64,
    /// Ack-eliciting packets declared lost, MTU probes included.
    pub packets_lost: u64,
    /// The smoothed round-trip time.
    pub rtt: Duration,
    /// The least round-trip time.
    pub min_rtt: Duration,
    /// The congestion window in bytes.
    pub congestion_window: u64,
    /// Bytes sent and not yet acknowledged or declared lost.
    pub bytes_in_flight: u64,
    /// The largest UDP payload that is known to get through.
    pub mtu: u16,
    /// Whether the path has been shown to carry ECN marks.
    pub ecn: bool,
}
