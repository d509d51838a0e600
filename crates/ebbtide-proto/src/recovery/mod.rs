//! Acknowledgements, round-trip times and loss detection (RFC 9002).

pub(crate) mod ack_frequency;
pub(crate) mod received;
pub(crate) mod reordering;
pub(crate) mod rtt;
pub(crate) mod sent;

use self::received::ReceivedPackets;
use self::sent::SentPackets;

/// One packet number space, in both directions.
#[derive(Debug, Default)]
pub(crate) struct PacketSpace {
    pub(crate) sent: SentPackets,
    pub(crate) received: ReceivedPackets,
    /// Packets to send whatever the congestion window, after a probe timeout.
    pub(crate) probes: u8,
}
