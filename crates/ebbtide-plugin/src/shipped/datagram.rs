//! The application's side of the `datagram` plugin.
//!
//! Pass a message to the connection's `call_extension` as the input of [`SEND`]. The peer's
//! application gets it as a message from the extension [`NAME`], unless it is lost.

/// The extension whose messages are those that have arrived.
pub const NAME: &str = "datagram";
/// Queues its input. The result is [`QUEUED`], [`TOO_LARGE`] or [`FULL`].
pub const SEND: &str = "datagram.send";
/// Its result is the size of the largest message that can be sent now.
pub const MAX_SIZE: &str = "datagram.max_size";

/// The message will be sent once.
pub const QUEUED: u64 = 0;
/// It does not fit in a packet.
pub const TOO_LARGE: u64 = 1;
/// 128 messages are waiting for the congestion window already.
pub const FULL: u64 = 2;
