//! Sizes and times that are chosen for speed or comfort. Those that bound a peer are in `limits`.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

// Connecting.

/// The wait before trying a name's next address (RFC 8305, section 5).
pub(crate) const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
/// QUIC's head start over TCP: most paths finish a handshake in it, and then see no TCP at all.
pub(crate) const QUIC_HEAD_START: Duration = Duration::from_millis(250);
/// What a second QUIC handshake is given once TCPLS has connected. With the head start, it is all
/// that blocked UDP costs.
pub(crate) const QUIC_CHANCE_AFTER_TCPLS: Duration = Duration::from_millis(150);
/// How long TCPLS may take before plain TLS is tried, in case something swallows its hello.
pub(crate) const TCPLS_PATIENCE: Duration = Duration::from_secs(4);
/// The least that a second QUIC handshake is given once plain TLS has connected. One lost packet should
/// not put a whole transfer on the slower carrier.
pub(crate) const QUIC_SECOND_CHANCE: Duration = Duration::from_millis(500);

// Files.

/// Up to this size, fetching a file again is cheaper than recording how to resume it.
pub(crate) const UNRESUMED_BYTES: u64 = 64 * KIB as u64;
/// Bytes hashed per visit to a disk thread, so that an unwanted digest stops soon.
pub(crate) const DIGEST_STEP: u64 = 16 * MIB as u64;
/// Threads for file operations that block.
pub(crate) const DISK_THREADS: usize = 32;

// Serving.

/// One read of a ClientHello.
pub(crate) const HELLO_READ: usize = 4 * KIB;
/// The kernel's queue of TCP connections.
pub(crate) const TCP_BACKLOG: i32 = 1024;
/// HTTP/2's default of 16 KiB costs a system call for every TLS record.
pub(crate) const HTTP2_FRAME: u32 = 256 * KIB as u32;
/// Tries at finding a port number that is free for both UDP and TCP.
pub(crate) const PORT_ATTEMPTS: u32 = 32;
/// How often certificate, key and token files are checked for changes.
pub(crate) const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

// Tunnels.

/// One read of a forwarded connection, which is all that waits outside flow control.
pub(crate) const SPLICE_READ: usize = 64 * KIB;
/// Packets handled together: two offloaded segments' worth, which still fit in the CPU's cache.
pub(crate) const PACKET_BATCH: usize = 96;
/// Fits a datagram on Ethernet, over IPv6 too.
pub(crate) const VPN_MTU: u16 = 1400;
/// How long a small MTU must last before senders are told: the time to probe a new path.
pub(crate) const VPN_MTU_SETTLING: Duration = Duration::from_secs(1);

// Measuring.

/// The one buffer that `perf` sends over and over.
pub(crate) const PERF_CHUNK: usize = 256 * KIB;
/// How long `perf` runs against a server when given no size or time.
pub(crate) const PERF_TIME: Duration = Duration::from_secs(5);
/// How long a bare `perf` gives each transport; the whole table is due within 15 s.
pub(crate) const PERF_COMPARISON_TIME: Duration = Duration::from_millis(2500);
