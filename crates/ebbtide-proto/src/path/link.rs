//! What we have learned about the network between one pair of hosts.

use std::time::{Duration, Instant};

use super::ecn::EcnState;
use super::mtu::Mtu;
use crate::TransportConfig;
use crate::congestion::{self, Controller, Pacer};
use crate::limits::BASE_MTU;
use crate::recovery::reordering::Reordering;
use crate::recovery::rtt::Rtt;

/// The estimates that start afresh when either IP address changes (RFC 9000 §9.4).
pub(crate) struct Link {
    pub(crate) rtt: Rtt,
    pub(crate) controller: Box<dyn Controller>,
    #[cfg(feature = "extension")]
    pub(crate) imposed: crate::extension::table::Imposed,
    pub(crate) reordering: Reordering,
    pub(crate) mtu: Mtu,
    pub(crate) ecn: EcnState,
    pub(crate) in_flight: u64,
    pacer: Pacer,
    /// When the pacer will let waiting data go.
    pub(crate) release_at: Option<Instant>,
    /// When the window or the pacer last held data back.
    limited_at: Option<Instant>,
}

impl Link {
    pub(crate) fn new(now: Instant, config: &TransportConfig, seed: u64) -> Self {
        Self {
            rtt: Rtt::new(config.initial_rtt),
            controller: (config.congestion)(&congestion::Start {
                now,
                mtu: BASE_MTU,
                seed,
            }),
            #[cfg(feature = "extension")]
            imposed: Default::default(),
            reordering: Reordering::default(),
            mtu: Mtu::new(config.max_udp_payload),
            ecn: EcnState::new(config.ecn),
            in_flight: 0,
            pacer: Pacer::new(now),
            release_at: None,
            limited_at: None,
        }
    }

    /// The most bytes that may be in flight.
    #[inline]
    pub(crate) fn window(&self) -> u64 {
        #[cfg(feature = "extension")]
        if let Some(window) = self.imposed.window {
            return window.max(2 * u64::from(self.mtu.confirmed()));
        }
        self.controller.window()
    }

    /// In bytes a second.
    #[inline]
    pub(crate) fn pacing_rate(&self) -> u64 {
        #[cfg(feature = "extension")]
        if let Some(rate) = self.imposed.pacing_rate {
            let least = f64::from(2 * u32::from(self.mtu.confirmed()))
                / self.rtt.smoothed.as_secs_f64().max(1e-3);
            return rate.max(least as u64);
        }
        self.controller.pacing_rate(self.rtt.smoothed)
    }

    /// The bytes that the congestion window has room for.
    #[inline]
    pub(crate) fn room(&self) -> u64 {
        self.window().saturating_sub(self.in_flight)
    }

    /// How many packets of `size` may leave now, for a sender that has data waiting.
    pub(crate) fn allowance(&mut self, now: Instant, size: u16) -> u64 {
        self.release_at = None;
        let mut packets = self.room() / u64::from(size);
        if packets > 0 {
            let rate = self.pacing_rate();
            packets = packets.min(self.pacer.allowance(now, rate, size) / u64::from(size));
            if packets == 0 {
                self.release_at = Some(self.pacer.next_release(rate, size));
            }
        }
        if packets == 0 {
            self.limited_at = Some(now);
        }
        packets
    }

    /// The same, but none until `run` bytes, or a third of the window, may leave together.
    pub(crate) fn run_allowance(&mut self, now: Instant, size: u16, run: u64) -> u64 {
        let (packets, size) = (self.allowance(now, size), u64::from(size));
        let least = run.min(self.window() / 3) / size;
        if packets == 0 || packets >= least {
            return packets;
        }
        if self.room() / size >= least {
            let rate = self.pacing_rate().max(1);
            let nanos = ((least - packets) * size * 1_000_000_000).div_ceil(rate);
            self.release_at = Some(now + Duration::from_nanos(nanos));
        }
        self.limited_at = Some(now);
        0
    }

    pub(crate) fn on_sent(&mut self, now: Instant, last_packet: Option<u64>, bytes: u64) {
        if bytes > 0 {
            self.in_flight += bytes;
            self.pacer.on_sent(bytes);
            self.controller.on_sent(&congestion::Sent {
                now,
                last_packet,
                bytes,
                in_flight: self.in_flight,
            });
        }
    }

    /// The window holds back data that is not paced.
    pub(crate) fn on_window_full(&mut self, now: Instant) {
        self.limited_at = Some(now);
    }

    /// The sender has run out of data, or of flow-control credit.
    pub(crate) fn on_idle(&mut self) {
        self.release_at = None;
        if self.room() >= self.mtu.usable().into() {
            self.controller.on_app_limited(self.in_flight);
        }
    }

    pub(crate) fn on_idle_unless_held(&mut self, now: Instant) {
        if !self.was_limited_since(now) {
            self.on_idle();
        }
    }

    pub(crate) fn was_limited_since(&self, sent_at: Instant) -> bool {
        self.limited_at.is_some_and(|at| at >= sent_at)
    }
}
