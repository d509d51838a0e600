//! Sizes and times that are chosen for speed. Those that bound a peer are in `limits`.

use std::ops::RangeInclusive;
use std::time::Duration;

/// The smallest datagram that holds any short header, a tag and a few frames.
pub(crate) const MIN_SHORT_DATAGRAM: u64 = 80;
/// A shorter chain is not worth compressing: with the rest of its flight, it is within the
/// amplification limit of one datagram.
pub(crate) const MIN_COMPRESSED_CHAIN: usize = 2000;
/// Sizes of pooled receive blocks. The largest holds four packets of the largest size.
pub(crate) const BLOCK_SIZES: [usize; 4] = [4 << 10, 16 << 10, 64 << 10, 256 << 10];
/// From this size on, a frame is worth a packet of its own, and a spare block to land in.
pub(crate) const LARGE_FRAME: usize = 4 << 10;
/// The size of a pooled buffer for socket reads, which holds the largest datagram or GRO batch.
pub(crate) const RECEIVE_BUFFER: usize = BLOCK_SIZES[2];
/// From this size on, data stays in the buffer that the socket was read into, and keeps all of it
/// alive. Less is copied out.
pub(crate) const MIN_KEPT_RUN: usize = RECEIVE_BUFFER / 8;

// TCPLS

/// From this size on, a record is worth decrypting into a stream's buffer, and announcing.
pub(crate) const LANDED_RECORD: usize = 512;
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
/// Milliseconds by which two readings of one TCP timestamp clock may differ: the SYN's, and one
/// after the handshake. Two connections' clocks are offset at random.
pub(crate) const CLOCK_TOLERANCE: u32 = 120_000;
/// The least that a step may take on a path that has worked before.
pub(crate) const MIN_REJOIN_TIME: Duration = Duration::from_millis(250);
/// The pause after a failed join, which doubles up to a limit: the first while another path works,
/// and the second while none does.
pub(crate) const REDIAL_DELAY: Duration = Duration::from_millis(50);
pub(crate) const REDIAL_DELAYS: [Duration; 2] =
    [Duration::from_secs(2), Duration::from_millis(100)];
/// How long both paths of a migration carry data: enough for slow start, within [`OVERLAP_TIME`].
pub(crate) const OVERLAP_ROUND_TRIPS: u32 = 10;
pub(crate) const OVERLAP_TIME: RangeInclusive<Duration> =
    Duration::from_millis(50)..=Duration::from_secs(2);
