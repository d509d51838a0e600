//! Congestion control: the [`Controller`] trait and the controllers that ship with Ebbtide.
//!
//! A controller hears of whole bursts and whole acknowledgements, never of single packets, so
//! its cost does not grow with the packet rate. Packet numbers are those of the path's 1-RTT
//! space; handshake packets have none.

use std::time::{Duration, Instant};

/// Decides how much a path may have in flight, and how fast to send it.
///
/// For one ACK frame the order of calls is [`on_spurious_loss`](Self::on_spurious_loss),
/// [`on_ecn`](Self::on_ecn), [`on_loss`](Self::on_loss), then [`on_ack`](Self::on_ack).
pub trait Controller: Send + 'static {
    /// A burst of packets that count as in flight has left.
    fn on_sent(&mut self, sent: &Sent) {
        let _ = sent;
    }

    /// The sender has nothing to send, although the window has room.
    fn on_app_limited(&mut self, in_flight: u64) {
        let _ = in_flight;
    }

    /// An ACK frame newly acknowledged packets that were in flight.
    fn on_ack(&mut self, acked: &Acked);

    /// Packets were declared lost. Lost MTU probes are not reported.
    fn on_loss(&mut self, lost: &Lost);

    /// The peer saw more congestion marks, on packets sent no later than `sent_at`.
    fn on_ecn(&mut self, now: Instant, sent_at: Instant);

    /// Every packet declared lost in the latest round of losses arrived after all.
    fn on_spurious_loss(&mut self) {}

    /// The path's largest datagram is now `mtu` bytes.
    fn on_mtu_change(&mut self, mtu: u16);

    /// The most bytes that may be in flight.
    fn window(&self) -> u64;

    /// The rate to send at, in bytes per second, given the smoothed round-trip time.
    fn pacing_rate(&self, smoothed_rtt: Duration) -> u64;
}

/// A burst of packets sent at one instant.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Sent {
    /// When the burst left.
    pub now: Instant,
    /// The number of the burst's last packet.
    pub last_packet: Option<u64>,
    /// The size of the burst.
    pub bytes: u64,
    /// Bytes in flight, the burst included.
    pub in_flight: u64,
}

/// What one ACK frame newly acknowledged.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Acked {
    /// When the frame arrived.
    pub now: Instant,
    /// The number of the newest of the packets.
    pub last_packet: Option<u64>,
    /// When the newest of the packets left.
    pub sent_at: Instant,
    /// The total size of the packets.
    pub bytes: u64,
    /// Bytes still in flight.
    pub in_flight: u64,
    /// Whether the window or the pacer held the sender back since these packets left. If not,
    /// the window should not grow (RFC 9002 §7.8).
    pub window_limited: bool,
    /// The round-trip sample that the frame gave, less the peer's reported delay.
    pub rtt_sample: Option<Duration>,
    /// The smoothed round-trip time.
    pub smoothed_rtt: Duration,
    /// The least round-trip time seen on the path.
    pub min_rtt: Duration,
}

/// Packets declared lost at one instant.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Lost {
    /// When the loss was detected.
    pub now: Instant,
    /// The number of the newest of the packets.
    pub last_packet: Option<u64>,
    /// When the newest of the packets left.
    pub sent_at: Instant,
    /// The total size of the packets.
    pub bytes: u64,
    /// Bytes still in flight.
    pub in_flight: u64,
    /// Whether the losses amount to persistent congestion (RFC 9002 §7.6).
    pub persistent: bool,
}

/// What a new controller knows of its path.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Start {
    /// When the path came into use.
    pub now: Instant,
    /// The path's largest datagram.
    pub mtu: u16,
    /// A seed for any random choices, so that simulations repeat.
    pub seed: u64,
}
