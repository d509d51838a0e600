//! Congestion control: the [`Controller`] trait and the controllers that ship with Ebbtide.
//!
//! A controller hears of whole bursts and whole acknowledgements, never of single packets, so
//! its cost does not grow with the packet rate. Packet numbers are those of the path's 1-RTT
//! space; handshake packets have none.

mod bbr;
mod cubic;
mod hystart;
mod loss_based;
mod new_reno;
mod pacing;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use bbr::Bbr;
use cubic::Cubic;
use loss_based::LossBased;
use new_reno::NewReno;
pub(crate) use pacing::Pacer;

/// The congestion controllers that ship with Ebbtide.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// CUBIC (RFC 9438), starting with HyStart++ (RFC 9406).
    #[default]
    Cubic,
    /// BBRv3 (draft-ietf-ccwg-bbr), which keeps queues short and tolerates random loss.
    Bbr,
    /// NewReno (RFC 9002 §7).
    NewReno,
}

impl Algorithm {
    /// Makes a controller for a new path.
    pub fn build(self, start: &Start) -> Box<dyn Controller> {
        match self {
            Self::Cubic => Box::new(LossBased::new(Cubic::default(), start)),
            Self::Bbr => Box::new(Bbr::new(start)),
            Self::NewReno => Box::new(LossBased::new(NewReno, start)),
        }
    }
}

/// Decides how much a path may have in flight, and how fast to send it.
///
/// For one ACK frame the order of calls is [`on_spurious_loss`](Self::on_spurious_loss),
/// [`on_ecn`](Self::on_ecn), [`on_loss`](Self::on_loss), then [`on_ack`](Self::on_ack).
///
/// ```
/// # use ebbtide_proto::TransportConfig;
/// # use ebbtide_proto::congestion::{Acked, Controller, Lost};
/// # use std::time::{Duration, Instant};
/// /// For a link whose capacity is reserved.
/// struct FixedWindow(u64);
///
/// impl Controller for FixedWindow {
///     fn on_ack(&mut self, _: &Acked) {}
///     fn on_loss(&mut self, _: &Lost) {}
///     fn on_ecn(&mut self, _now: Instant, _sent_at: Instant) {}
///     fn on_mtu_change(&mut self, _mtu: u16) {}
///
///     fn window(&self) -> u64 {
///         self.0
///     }
///
///     fn pacing_rate(&self, smoothed_rtt: Duration) -> u64 {
///         (self.0 as f64 / smoothed_rtt.as_secs_f64()) as u64
///     }
/// }
///
/// TransportConfig::default().custom_congestion(|_| Box::new(FixedWindow(1 << 20)));
/// ```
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

/// Far beyond any real path (a terabit per second for eight seconds), and small enough that
/// arithmetic on windows neither overflows nor loses whole bytes in an `f64`.
const MAX_WINDOW: u64 = 1 << 40;

/// The window of a new path (RFC 9002 §7.2).
fn initial_window(mtu: u64) -> u64 {
    (10 * mtu).min(minimum_window(mtu).max(14_720))
}

/// The window that no congestion response goes below (RFC 9002 §7.2).
fn minimum_window(mtu: u64) -> u64 {
    2 * mtu
}

/// The rate, in bytes per second, that moves `bytes` in `interval`.
fn rate(bytes: u64, interval: Duration) -> u64 {
    // A coarse or virtual clock can measure an interval of zero.
    (bytes as f64 / interval.as_secs_f64().max(1e-6)) as u64
}

/// `value` times `gain`, saturating.
fn scale(value: u64, gain: f64) -> u64 {
    (value as f64 * gain) as u64
}
