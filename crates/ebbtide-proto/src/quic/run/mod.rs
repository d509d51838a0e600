//! Runs: consecutive 1-RTT packets that each hold nothing but the next data of one stream.
//!
//! Nearly every byte of a bulk transfer travels in one. Each packet is still protected and checked
//! on its own, but the streams and the packet records hear of a run once, as of one large frame.

pub(crate) mod incoming;
pub(crate) mod outgoing;

/// A shorter packet is more likely an acknowledgement than more of the same stream.
pub(crate) const MIN_PACKET: usize = 512;
