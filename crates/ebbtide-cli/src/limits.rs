//! Every bound of the tool, each with its reason.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

// Connecting and retrying.

/// A server that has not answered by now is more likely absent than slow.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a transfer goes on trying without progress: enough for a server to reboot.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(600);
/// Silence after which a client gives a connection up and makes another. Resuming is cheap, and a
/// server that was killed says nothing.
pub(crate) const CLIENT_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The least that a short `--timeout` cuts the above to: a few round trips of a slow path.
pub(crate) const MIN_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The wait before trying a name's next address (RFC 8305, section 5).
pub(crate) const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
/// QUIC's head start over TCP: most paths finish a handshake in it, and then see no TCP at all.
pub(crate) const QUIC_HEAD_START: Duration = Duration::from_millis(250);
/// What a second QUIC handshake is given once TCPLS has connected. With the head start, it is all
/// that blocked UDP costs.
pub(crate) const QUIC_CHANCE_AFTER_TCPLS: Duration = Duration::from_millis(150);
/// How long TCPLS may take before plain TLS is tried, in case something swallows its hello.
pub(crate) const TCPLS_PATIENCE: Duration = Duration::from_secs(4);
/// The largest eBPF object that TCPLS carries.
pub(crate) const PROGRAM_BYTES: u64 = 250 * KIB as u64;
/// The least that a second QUIC handshake is given once plain TLS has connected. One lost packet should
/// not put a whole transfer on the slower carrier.
pub(crate) const QUIC_SECOND_CHANCE: Duration = Duration::from_millis(500);
/// The first pause between attempts, which then doubles.
pub(crate) const MIN_BACKOFF: Duration = Duration::from_millis(50);
/// The longest pause between attempts, and so the longest that a server's return goes unnoticed.
pub(crate) const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// Attempts at a request that a reachable server keeps breaking off, and fresh starts of a file
/// that keeps changing. Waiting cures neither.
pub(crate) const ATTEMPTS: u32 = 5;
/// Refusals that a first connection takes. If half of a balancer's servers refuse, one client in
/// 100,000 meets no other.
/// Test: `a_full_server_refuses_and_says_so`.
pub(crate) const REFUSALS: u32 = 16;
/// Paths of one connection: as many as a server allows by default.
pub(crate) const PATHS: usize = 8;
/// More than an honest chain of redirects has.
pub(crate) const REDIRECTS: usize = 10;
/// Bytes per second at which even a slow server hashes or syncs a file; that wait is no stall.
pub(crate) const SLOW_DISK_RATE: u64 = 10 * MIB as u64;
/// How long saying goodbye may delay the exit.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

// Many files at once.

/// The bytes that the files in flight may add up to. Many small files then share each round trip,
/// while a few large ones are enough to fill the path.
pub(crate) const BYTES_IN_FLIGHT: u64 = 32 * MIB as u64;
/// The most files in flight, where the process may open that many.
pub(crate) const FILES_IN_FLIGHT: u64 = 512;
/// The most that one file counts toward [`BYTES_IN_FLIGHT`], and so what one of unknown size does.
pub(crate) const LARGE_FILE: u64 = 4 * MIB as u64;
/// What a request for a listing counts toward [`BYTES_IN_FLIGHT`].
pub(crate) const LISTING_WEIGHT: u64 = 256 * KIB as u64;
/// Room for the listing of a folder with a million entries.
pub(crate) const LISTING_BYTES: usize = 128 * MIB;
/// Larger listings are fetched one at a time.
pub(crate) const SHARED_LISTING_BYTES: usize = 2 * MIB;
/// Stops a server that invents folders inside folders without end.
pub(crate) const TREE_DEPTH: usize = 256;
/// Stops a server that invents entries without end, since each is remembered for the report.
/// It is room for about two million ordinary ones.
pub(crate) const TREE_BYTES: usize = 1024 * MIB;
/// What remembering an entry costs, besides the copies of its path.
pub(crate) const ENTRY_BYTES: usize = 256;
/// HTTP/1.1 carries one request at a time; browsers open this many connections.
pub(crate) const HTTP1_CONNECTIONS: usize = 6;
/// What is read of an error response, for the reason in it.
pub(crate) const REASON_BYTES: usize = 200;
/// Failures beyond these appear only in the JSON report, lest they scroll the summary away.
pub(crate) const FAILURES_SHOWN: usize = 20;

// Files.

/// One read of a file being sent: small enough to stay in the CPU's cache until it is encrypted.
pub(crate) const READ_CHUNK: usize = 128 * KIB;
/// Read buffers kept for reuse; a fresh one must be zeroed and faulted in.
pub(crate) const POOLED_CHUNKS: usize = 128;
/// Every response holds a chunk while its client is not reading. Beyond this many bytes in all,
/// reads shrink to [`LEAN_READ_CHUNK`].
pub(crate) const LENT_BYTES: usize = 256 * MIB;
/// Keeps a connection's [`REQUESTS_PER_CONNECTION`] stalled responses within a few megabytes.
pub(crate) const LEAN_READ_CHUNK: usize = 8 * KIB;
/// Received bytes that may wait for the disk, per file. Flow control holds back the rest.
pub(crate) const WRITE_QUEUE: usize = MIB;
/// The least that a chunk counts toward [`WRITE_QUEUE`], since each keeps a receive block alive.
pub(crate) const LEAST_QUEUED_CHUNK: usize = 4 * KIB;
/// Up to this size, fetching a file again is cheaper than recording how to resume it.
pub(crate) const UNRESUMED_BYTES: u64 = 64 * KIB as u64;
/// Bytes hashed per visit to a disk thread, so that an unwanted digest stops soon.
pub(crate) const DIGEST_STEP: u64 = 16 * MIB as u64;
/// Threads for file operations that block.
pub(crate) const DISK_THREADS: usize = 32;
/// The longest file name on common file systems.
pub(crate) const NAME_BYTES: usize = 255;
/// The longest name taken from a peer, whose file system may count characters instead.
pub(crate) const PEER_NAME_BYTES: usize = 4 * NAME_BYTES;
/// Far beyond any bundle of certificates or tokens; catches a flag that names the wrong file.
pub(crate) const CREDENTIAL_FILE_BYTES: u64 = 16 * MIB as u64;
/// Keeps a token well inside every server's limit on header fields.
pub(crate) const TOKEN_BYTES: usize = 4 * KIB;

// Serving.

/// Requests per connection: room for [`FILES_IN_FLIGHT`] while credit for more is on its way.
pub(crate) const REQUESTS_PER_CONNECTION: u32 = 1024;
/// A listing stays in memory until its client has read it. Beyond this many bytes in all, those
/// above [`LEAN_READ_CHUNK`] are refused for the time being.
pub(crate) const UNREAD_LISTING_BYTES: usize = 256 * MIB;
/// Open TCP connections. Later ones displace those that have shown no credentials, or else wait.
pub(crate) const TCP_CONNECTIONS: usize = 1024;
/// What is read in search of a whole ClientHello, and how much at a time. TLS allows 64 KiB.
pub(crate) const HELLO_BYTES: usize = 128 * KIB;
pub(crate) const HELLO_READ: usize = 4 * KIB;
/// The kernel's queue of TCP connections.
pub(crate) const TCP_BACKLOG: i32 = 1024;
/// A TCP connection with no new request for this long is closed once its responses are done.
pub(crate) const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// HTTP/2's windows do not grow by themselves; this one fills 1 Gbit/s at 100 ms.
pub(crate) const HTTP2_WINDOW: u32 = 16 * MIB as u32;
/// HTTP/2's default of 16 KiB costs a system call for every TLS record.
pub(crate) const HTTP2_FRAME: u32 = 256 * KIB as u32;
/// Keys in a `--ticket-key` file, each of which is tried on a ticket. A rotation needs three.
/// Test: `unusable_operating_flags_say_why`.
pub(crate) const TICKET_KEYS: usize = 8;
/// Open connections to the metrics port; further ones are closed at once.
/// Test: `the_metrics_port_takes_few_connections_at_once`.
pub(crate) const METRICS_CONNECTIONS: usize = 16;
/// Tries at finding a port number that is free for both UDP and TCP.
pub(crate) const PORT_ATTEMPTS: u32 = 32;
/// How long requests under way may take to finish after SIGINT or SIGTERM.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How often certificate, key and token files are checked for changes.
pub(crate) const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Files hashed at once, so that requests for digests cannot take every disk thread.
pub(crate) const CONCURRENT_DIGESTS: usize = 4;
/// Digests remembered, so that a client that resumes often has its file hashed once.
pub(crate) const CACHED_DIGESTS: usize = 1024;
/// An upload that is silent for this long gives its file up; what arrived is kept.
pub(crate) const UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a new upload waits for the one that it displaces to leave the disk.
pub(crate) const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);

// Tunnels.

/// How long the streams of a silent connection wait for it: enough to change networks.
pub(crate) const TUNNEL_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a local connection waits for its tunnel: an outage's start, a redial and the target.
pub(crate) const TUNNEL_PATIENCE: Duration = Duration::from_secs(30);
/// Streams of one connection, and so the open connections of one forwarded port.
pub(crate) const TUNNELS_PER_CONNECTION: u32 = 4096;
/// Tunnels of one server, most of which hold a socket.
pub(crate) const TUNNELS: usize = 16 * 1024;
/// One read of a forwarded connection, which is all that waits outside flow control.
pub(crate) const SPLICE_READ: usize = 64 * KIB;
/// How long a datagram may wait to be sent, besides one round trip for the window to open.
pub(crate) const QUEUE_DELAY: Duration = Duration::from_millis(50);
/// Unsent datagrams of one connection: the largest burst of a TCP sender with Linux's defaults.
pub(crate) const DATAGRAM_QUEUE_BYTES: usize = 4 * MIB;
/// Unsent capsules of one tunnel: a few of the largest.
pub(crate) const CAPSULE_QUEUE_BYTES: usize = 256 * KIB;
/// Packets handled together: two offloaded segments' worth, which still fit in the CPU's cache.
pub(crate) const PACKET_BATCH: usize = 96;
/// How far one path may get ahead of another, and for how long, before order is given up.
pub(crate) const REORDERED_PACKETS: u16 = 4096;
pub(crate) const REORDERING_WAIT: Duration = Duration::from_millis(100);
/// The largest UDP payload (RFC 9298, section 5).
pub(crate) const UDP_PAYLOAD: usize = 65_527;
/// Senders that one forwarded UDP port tracks.
pub(crate) const UDP_FLOWS: usize = 512;
/// What one forwarded UDP port holds while tunnels open, and for how long: a long round trip.
pub(crate) const UDP_QUEUE_BYTES: usize = MIB;
pub(crate) const UDP_WAIT: Duration = Duration::from_secs(1);
/// A silent sender keeps its tunnel as long as it would a NAT's mapping (RFC 4787, section 4.3).
pub(crate) const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The least time between two warnings with the same text.
pub(crate) const REPEATED_WARNING: Duration = Duration::from_secs(10);
/// Fits a datagram on Ethernet, over IPv6 too.
pub(crate) const VPN_MTU: u16 = 1400;
/// How long a small MTU must last before senders are told: the time to probe a new path.
pub(crate) const VPN_MTU_SETTLING: Duration = Duration::from_secs(1);
/// Addresses that one subnet remembers, and so its clients.
pub(crate) const VPN_LEASES: usize = 4096;
/// How long the address of a client that vanished is kept from others.
pub(crate) const VPN_LEASE_HOLD: Duration = Duration::from_secs(600);
/// Addresses in one capsule. A client has one of each IP version.
pub(crate) const VPN_ADDRESSES: usize = 16;
/// Ranges in one advertisement, and networks that a client takes from it.
pub(crate) const VPN_RANGES: usize = 1024;
/// Batches of PSP packets that wait for one tunnel: twice what its socket delivers in a turn.
pub(crate) const PSP_BATCHES: usize = 64;
/// Keys of a peer that are remembered, so that none is used twice by mistake.
pub(crate) const PSP_PAST_KEYS: usize = 64;
/// ICMP errors about one peer's packets; Linux allows itself as many.
pub(crate) const ICMP_PER_SECOND: u32 = 1000;

// Measuring.

/// The one buffer that `perf` sends over and over.
pub(crate) const PERF_CHUNK: usize = 256 * KIB;
/// How long `perf` runs against a server when given no size or time.
pub(crate) const PERF_TIME: Duration = Duration::from_secs(5);
/// How long a bare `perf` gives each transport; the whole table is due within 15 s.
pub(crate) const PERF_COMPARISON_TIME: Duration = Duration::from_millis(2500);
