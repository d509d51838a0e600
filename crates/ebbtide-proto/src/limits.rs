//! Every bound on what a peer can make us hold or do, each with its reason.

use std::ops::RangeInclusive;
use std::time::Duration;

/// The smallest datagram that every QUIC path carries (RFC 9000 §14).
pub(crate) const BASE_MTU: u16 = 1200;
/// The smallest datagram that holds any short header, a tag and a few frames.
pub(crate) const MIN_SHORT_DATAGRAM: u64 = 80;
/// The largest UDP payload (RFC 9000 §18.2).
pub(crate) const MAX_UDP_PAYLOAD: u16 = 65_527;
/// The largest datagram or GSO batch that we send: what Linux's loopback carries over IPv6.
pub(crate) const MAX_BATCH_BYTES: usize = 65_487;
/// Linux takes at most 64 segments in one GSO call.
pub(crate) const MAX_BATCH_PACKETS: usize = 64;
/// An unvalidated address gets at most this multiple of what it sent (RFC 9000 §8.1).
pub(crate) const AMPLIFICATION_FACTOR: u64 = 3;

/// The longest first flight that a client pads to: an initial window (RFC 9002 §7.2).
pub(crate) const PADDED_FLIGHT_BYTES: u16 = 10 * BASE_MTU;
/// The body of a TLS handshake message, and so a certificate chain: the most that rustls takes.
pub(crate) const TLS_MESSAGE_BYTES: usize = 0xffff;
/// A shorter chain is not worth compressing: with the rest of its flight, it is within the
/// amplification limit of one datagram.
pub(crate) const MIN_COMPRESSED_CHAIN: usize = 2000;
/// The largest window in which a compressed chain is decoded. Its 256 KiB exceed any chain.
pub(crate) const BROTLI_WINDOW_BITS: u8 = 18;

/// Unread CRYPTO bytes in Initial packets, which anyone can forge. The largest post-quantum
/// hellos take about half of this.
pub(crate) const INITIAL_CRYPTO_BUFFER: u64 = 32 << 10;
/// Unread CRYPTO bytes at later levels: TLS's largest message, and as much again out of order.
pub(crate) const CRYPTO_BUFFER: u64 = 128 << 10;
/// Gaps in a CRYPTO stream. Losing every other packet of a full buffer makes about 55.
pub(crate) const CRYPTO_GAPS: usize = 256;
/// Bytes of packets held until their keys exist: a little over an initial window.
pub(crate) const EARLY_PACKET_BYTES: usize = 32 << 10;
/// Packets held until their keys exist, however small.
pub(crate) const EARLY_PACKETS: usize = 32;

/// Ranges of received packet numbers kept to spot duplicates. Only gaps use them up, so a packet
/// may be any number of places late.
pub(crate) const RECEIVED_RANGES: usize = 1024;
/// Ranges in one ACK frame, which must leave room in a packet of the base size.
pub(crate) const ACK_RANGES: usize = 64;
/// Sent packets remembered per space: twice the default send buffer in packets of the base size.
/// A peer that acknowledges nothing cannot make the record longer.
pub(crate) const SENT_PACKETS: usize = 1 << 17;
/// Packets that need no acknowledgement, remembered in case one comes.
pub(crate) const SENT_ACK_ONLY_PACKETS: usize = 1024;
/// Lost packets remembered, so that a late acknowledgement can show the loss to be false.
pub(crate) const LOST_PACKETS: usize = 4096;
/// The most reordering, in packets, that loss detection learns to tolerate.
pub(crate) const MAX_PACKET_THRESHOLD: u64 = 1 << 14;
/// The most packets that we ask a peer to take before it acknowledges.
pub(crate) const MAX_ACK_THRESHOLD: u64 = 128;

/// Gaps that a stream may have whatever its window. A packet that would open one too many is
/// left unacknowledged and comes again, so no honest transfer fails on this bound.
pub(crate) const STREAM_GAPS: usize = 64;
/// Window bytes that earn a stream one more gap: less than two full packets.
pub(crate) const WINDOW_PER_GAP: u64 = 2048;
/// Sizes of pooled receive blocks. The largest holds four packets of the largest size.
pub(crate) const BLOCK_SIZES: [usize; 4] = [4 << 10, 16 << 10, 64 << 10, 256 << 10];
/// From this size on, a frame is worth a packet of its own, and a spare block to land in.
pub(crate) const LARGE_FRAME: usize = 4 << 10;
/// The size of a pooled buffer for socket reads, which holds the largest datagram or GRO batch.
pub(crate) const RECEIVE_BUFFER: usize = BLOCK_SIZES[2];
/// From this size on, data stays in the buffer that the socket was read into, and keeps all of it
/// alive. Less is copied out.
pub(crate) const MIN_KEPT_RUN: usize = RECEIVE_BUFFER / 8;
/// Free blocks that an endpoint keeps of each size.
pub(crate) const POOLED_BLOCKS: usize = 64;
/// Receive capacity that a connection may hold beyond its window before blocks get smaller.
pub(crate) const SPARE_BLOCK_BYTES: u64 = 4 << 20;
/// How long a drained stream keeps its block.
pub(crate) const IDLE_BLOCK_TIME: Duration = Duration::from_millis(500);
/// Unsent bytes that any one stream may queue, so that no stream starves another's writer.
pub(crate) const MIN_STREAM_BACKLOG: u64 = 64 << 10;
/// Unsent bytes that a connection's streams share when the congestion window is smaller.
pub(crate) const MIN_CONNECTION_BACKLOG: u64 = 1 << 20;
/// The most streams of one kind (RFC 9000 §4.6).
pub(crate) const MAX_STREAM_COUNT: u64 = 1 << 60;
/// What a queued datagram costs besides its bytes, so that empty ones are bounded too.
pub(crate) const DATAGRAM_OVERHEAD: usize = 32;

/// Connection IDs that we issue, and that we store for the peer: one in use, one for the previous
/// address, and spares for probing.
pub(crate) const ACTIVE_CONNECTION_IDS: u64 = 5;
/// Unacknowledged retirements of the peer's IDs; RFC 9000 §5.1.2 asks for twice the active limit.
pub(crate) const PENDING_RETIREMENTS: usize = 64;
/// Gaps in the sequence numbers of the peer's IDs. Honest ones are consecutive.
pub(crate) const CONNECTION_ID_GAPS: usize = 64;
/// Address pairs tracked besides the one in use.
pub(crate) const ALTERNATE_ROUTES: usize = 3;
/// Unanswered PATH_CHALLENGE frames per address pair; the newest are kept.
pub(crate) const PATH_RESPONSES: usize = 4;
/// Our own PATH_CHALLENGE frames per address pair whose answer still counts.
pub(crate) const PATH_CHALLENGES: usize = 8;

/// The most paths that a configuration may allow at once. Each burst looks at all of them.
pub(crate) const MAX_PATHS: u32 = 32;
/// Closed paths whose figures are kept; a peer may open and close any number.
pub(crate) const CLOSED_PATHS: usize = 16;
/// Events that may wait before those about paths displace each other: four for every path.
pub(crate) const PATH_EVENTS: usize = 4 * MAX_PATHS as usize;
/// Runs of data that wait for a path to carry a copy of them.
pub(crate) const PENDING_COPIES: usize = 1024;
/// Addresses that a server announces, and that a client keeps. Each may draw our probes.
pub(crate) const ANNOUNCED_ADDRESSES: usize = 8;

/// Connections of a server, by default. Idle, they take about a gigabyte.
/// Test: `connections_beyond_the_cap_are_refused_until_one_ends`.
pub(crate) const CONNECTIONS: u64 = 100_000;
/// Clients' handshakes under way, by default: a second's work for one core.
/// Test: `forged_handshakes_switch_retry_on_and_never_fill_the_server`.
pub(crate) const HANDSHAKES: u64 = 4096;
/// The buffers of all of an endpoint's connections, by default: four times the windows' growth.
/// Test: `peers_that_never_read_cannot_take_all_of_the_memory`.
pub(crate) const BUFFER_MEMORY: u64 = 4 << 30;
/// What a connection may have unacknowledged however scarce memory is: an initial window.
/// Test: `peers_that_never_read_cannot_take_all_of_the_memory`.
pub(crate) const UNRATIONED_SEND_BYTES: u64 = 16 << 10;
/// How long a connection may hold more than its share of scarce memory: a few losses' repair.
/// Test: `quiet_hoarders_go_before_an_honest_transfer_meets_the_cap`.
pub(crate) const HOARDING_TIME: Duration = Duration::from_secs(1);
/// Endpoints that one server may be split into. One byte of a connection ID can pick among them.
/// Test: `a_server_has_from_one_to_256_shards`.
pub(crate) const SHARDS: usize = 256;
/// How long a ticket under shared keys lasts, whether or not they are rotated.
/// Test: `a_ticket_expires_although_its_key_does_not`.
pub(crate) const TICKET_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// Bytes that follow a first packet while the application decides on the connection.
pub(crate) const INCOMING_BYTES: usize = 32 << 10;
/// The same, over all undecided connections.
pub(crate) const TOTAL_INCOMING_BYTES: usize = 32 << 20;
/// The least time between stateless resets, which anyone can trigger.
pub(crate) const STATELESS_RESET_INTERVAL: Duration = Duration::from_millis(1);
/// A Retry token need only outlast a few retransmissions.
pub(crate) const RETRY_TOKEN_LIFETIME: Duration = Duration::from_secs(30);
/// A NEW_TOKEN token is good for this long; addresses change hands.
pub(crate) const ADDRESS_TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// Spent NEW_TOKEN tokens that a server remembers, to refuse their replay.
pub(crate) const SPENT_TOKENS: usize = 1 << 14;
/// The longest token that a client echoes; an Initial packet must keep room for frames.
pub(crate) const TOKEN_BYTES: usize = 768;
/// Servers for which a client keeps tickets and tokens.
pub(crate) const REMEMBERED_SERVERS: usize = 256;
/// Tickets, and tokens, that a client keeps for one server.
pub(crate) const TICKETS_PER_SERVER: usize = 8;
/// The longest reason that we send with a close, so that it fits beside other packets.
pub(crate) const CLOSE_REASON_BYTES: usize = 256;

// PSP

/// Derived keys that a receiver keeps by default, however many associations there are.
pub(crate) const PSP_CACHED_KEYS: usize = 1024;
/// How far a packet may be overtaken and still be told from a replay; a kibibyte of bits.
pub(crate) const PSP_REPLAY_WINDOW: u64 = 8128;
/// Keys that a connection issues at a time: one to use, and spares for new routes and for wear.
pub(crate) const PSP_KEYS_PER_SET: usize = 3;
/// Sets whose SPIs a connection accepts: the newest, and earlier ones for packets under way.
pub(crate) const PSP_KEY_SETS: usize = 3;
/// How often a client tries to validate the server's PSP port, for a second or more each time.
pub(crate) const PSP_PROBES: u8 = 3;
/// How long either end waits for the move to PSP.
pub(crate) const PSP_SETUP_TIME: Duration = Duration::from_secs(10);

#[cfg(feature = "extension")]
pub(crate) use self::extension::*;

#[cfg(feature = "extension")]
mod extension {
    /// Extensions that one connection takes in its life. Each event looks at all of them.
    pub(crate) const EXTENSIONS: usize = 32;
    /// Frames that one extension may have waiting. More is a flood.
    pub(crate) const RESERVED_FRAMES: usize = 256;
    /// Reservations that one packet serves, so that empty ones cannot keep it open for ever.
    pub(crate) const EXTENSION_FRAMES_PER_PACKET: usize = 64;
    /// Injections, recoveries and probes that one packet or call may set off, directly or not.
    pub(crate) const EXTENSION_REQUESTS: usize = 1024;
    /// Unread messages that one extension has for the application; the newest are kept.
    pub(crate) const EXTENSION_MESSAGE_BYTES: usize = 1 << 20;
    /// The transport parameters of all extensions, which must leave a hello within its bound.
    pub(crate) const EXTENSION_PARAMETER_BYTES: usize = 8 << 10;
    /// Padding that an extension may have each packet leave: a twentieth of the base size.
    pub(crate) const SPARE_ROOM: usize = 64;
}

// TCPLS

/// Handshake records that a client holds until their message is whole: TLS's largest, with room
/// for records of a few bytes each.
pub(crate) const HANDSHAKE_RECORD_BYTES: usize = 256 << 10;
/// Bytes of 0-RTT records. It is what a rustls server skips once early data has been switched off.
pub(crate) const EARLY_RECORD_BYTES: usize = 16 << 10;
/// A handshake message after the handshake: as much as rustls takes during it.
pub(crate) const TICKET_MESSAGE_BYTES: usize = 0xffff;
/// The smallest record size, which holds the longest message and its fields.
pub(crate) const MIN_RECORD_SIZE: usize = 1200;
/// From this size on, a record is worth decrypting into a stream's buffer, and announcing.
pub(crate) const LANDED_RECORD: usize = 512;
/// Unacknowledged frames on one TCP connection: the default send buffer in the smallest records,
/// twice over. A peer that acknowledges nothing cannot make the record longer.
pub(crate) const SENT_FRAMES: usize = 1 << 17;
/// Unacknowledged reports, echoes and heartbeats on one TCP connection. A peer can ask for any
/// number of reports; an honest one leaves a few outstanding.
pub(crate) const UPKEEP_FRAMES: usize = 64;
/// Lost TCP connections whose data is remembered until the peer says how much of it arrived.
pub(crate) const DEPARTED_CONNECTIONS: usize = 4;
/// How long an acknowledgement waits for other frames to go with.
pub(crate) const RECORD_ACK_DELAY: Duration = Duration::from_millis(10);
/// Stream bytes after which a sender asks to be acknowledged at once, so that it can free them.
pub(crate) const ACK_REQUEST_BYTES: u64 = 2 << 20;
/// What a TCP connection is given at a time: this long's worth, within [`BURST_BYTES`]. More could
/// not change paths; less would cost system calls.
pub(crate) const BURST_TIME: Duration = Duration::from_millis(4);
pub(crate) const BURST_BYTES: RangeInclusive<usize> = 8 << 10..=256 << 10;
/// Unsent bytes that the kernel may always hold, so that a late wake-up idles no slow path.
pub(crate) const MIN_KERNEL_BACKLOG: usize = 32 << 10;
/// How stale the kernel's figures may be while a connection sends.
pub(crate) const MEASURE_INTERVAL: Duration = Duration::from_millis(10);

/// The longest message. A program goes in parts of this size.
pub(crate) const MESSAGE_BYTES: usize = 1024;
/// How far a message may be ahead of the oldest that is missing.
pub(crate) const MESSAGE_WINDOW: u64 = 128;
/// Unacknowledged messages of ours beyond which a peer may cause no more. The application's own
/// options stop at a quarter of it, and a program adds at most another quarter.
pub(crate) const MESSAGE_BACKLOG: usize = 1024;
/// The largest eBPF object; a congestion controller with its type information takes a tenth.
pub(crate) const PROGRAM_BYTES: usize = 250 << 10;
/// The longest name that Linux allows a congestion controller.
pub(crate) const CONTROLLER_NAME_BYTES: usize = 15;
/// Notices, and answers to options, that wait for the application; the newest are kept.
pub(crate) const QUEUED_NOTICES: usize = 64;
/// Join tokens that a server keeps fresh, and that a client keeps.
pub(crate) const JOIN_TOKENS: usize = 32;
/// Milliseconds by which two readings of one TCP timestamp clock may differ: the SYN's, and one
/// after the handshake. Two connections' clocks are offset at random.
pub(crate) const CLOCK_TOLERANCE: u32 = 120_000;

/// The silence that loses a TCP connection by default: in a session with one path, and with more.
pub(crate) const USER_TIMEOUTS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(1)];
/// The shortest user timeout, which bounds how often a peer can have us ping.
pub(crate) const MIN_USER_TIMEOUT: Duration = Duration::from_millis(100);
/// Times are capped at this, far beyond any use, so that sums of them cannot overflow.
pub(crate) const MAX_TCPLS_TIME: Duration = Duration::from_secs(1 << 30);
/// How long each step of a join may take. It outlasts two lost SYNs.
pub(crate) const JOIN_TIMEOUT: Duration = Duration::from_secs(4);
/// The least that a step may take on a path that has worked before.
pub(crate) const MIN_REJOIN_TIME: Duration = Duration::from_millis(250);
/// The pause after a failed join, which doubles up to a limit: the first while another path works,
/// and the second while none does.
pub(crate) const REDIAL_DELAY: Duration = Duration::from_millis(50);
pub(crate) const REDIAL_DELAYS: [Duration; 2] =
    [Duration::from_secs(2), Duration::from_millis(100)];
/// Joins in a row that every path must have had refused before the session counts as forgotten.
pub(crate) const JOIN_REFUSALS: u32 = 3;
/// How long a session that has no idle timeout outlives its last TCP connection.
pub(crate) const ORPHAN_TIME: Duration = Duration::from_secs(60);
/// How long both paths of a migration carry data: enough for slow start, within [`OVERLAP_TIME`].
pub(crate) const OVERLAP_ROUND_TRIPS: u32 = 10;
pub(crate) const OVERLAP_TIME: RangeInclusive<Duration> =
    Duration::from_millis(50)..=Duration::from_secs(2);
