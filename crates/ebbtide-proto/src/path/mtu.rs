//! Path MTU discovery and black-hole detection (RFC 8899, RFC 9000 §14.3).

use std::time::{Duration, Instant};

use crate::limits::{BASE_MTU, MAX_BATCH_BYTES};
use crate::recovery::sent::Tally;

/// Payloads that fill common links: Ethernet and jumbo frames over IPv6, and loopback.
const COMMON_SIZES: [u16; 3] = [1452, 8952, MAX_BATCH_BYTES as u16];
/// RFC 8899 §5.1.2, MAX_PROBES.
const ATTEMPTS: u8 = 3;
/// RFC 8899 §5.1.1, PMTU_RAISE_TIMER.
const SEARCH_AGAIN: Duration = Duration::from_secs(600);
/// The same after a black hole, which may have been passing congestion.
const SEARCH_AGAIN_SOON: Duration = Duration::from_secs(5);
/// Large packets lost in a row that raise the suspicion of a black hole.
const SUSPICIOUS_LOSSES: u64 = 3;
/// A probe beyond Ethernet's size waits until the path has delivered this many times its size,
/// so that short connections do not pay for it.
const JUMBO_PROBE_SHARE: u64 = 8;

#[derive(Debug)]
pub(crate) struct Mtu {
    /// The largest size that is known to get through.
    confirmed: u16,
    /// The largest size that both ends allow.
    max: u16,
    /// The smallest size that is known not to get through.
    too_big: Option<u16>,
    probe_in_flight: bool,
    failures: u8,
    search_again: Option<Instant>,
    /// Large packets lost since the newest large one that arrived.
    large_lost: u64,
    newest_large_acked: u64,
    delivered: u64,
}

impl Mtu {
    pub(crate) fn new(max: u16) -> Self {
        Self {
            confirmed: BASE_MTU,
            max: max.min(MAX_BATCH_BYTES as u16),
            too_big: None,
            probe_in_flight: false,
            failures: 0,
            search_again: None,
            large_lost: 0,
            newest_large_acked: 0,
            delivered: 0,
        }
    }

    pub(crate) fn limit_to(&mut self, max: u64) {
        self.max = u64::from(self.max).min(max) as u16;
    }

    pub(crate) fn confirmed(&self) -> u16 {
        self.confirmed
    }

    /// The size to fill packets to. While a probe settles a suspicion, that is the safe size.
    #[inline]
    pub(crate) fn usable(&self) -> u16 {
        if self.is_suspect() {
            BASE_MTU
        } else {
            self.confirmed
        }
    }

    #[inline]
    fn is_suspect(&self) -> bool {
        self.large_lost >= SUSPICIOUS_LOSSES && self.confirmed > BASE_MTU
    }

    /// The size of the probe to send now, if any.
    pub(crate) fn probe_size(&mut self, now: Instant) -> Option<u16> {
        if self.probe_in_flight {
            return None;
        }
        if self.is_suspect() {
            return Some(self.confirmed);
        }
        if self.search_again.take_if(|at| *at <= now).is_some() {
            self.too_big = None;
        }
        let low = self.confirmed;
        let ceiling = self.too_big.map_or(self.max, |size| size - 1);
        let mut common = COMMON_SIZES.into_iter().map(|size| size.min(self.max));
        let size = common
            .find(|size| (low + 1..=ceiling).contains(size))
            .or_else(|| {
                let gap = ceiling.saturating_sub(low);
                (gap > low / 64).then_some(low + gap.div_ceil(2))
            })?;
        (size <= COMMON_SIZES[0] || self.delivered >= JUMBO_PROBE_SHARE * u64::from(size))
            .then_some(size)
    }

    pub(crate) fn on_probe_sent(&mut self) {
        self.probe_in_flight = true;
    }

    pub(crate) fn on_acked(&mut self, acked: &Tally) {
        self.delivered += acked.bytes;
        let mut newest_large = acked.newest_large;
        if let Some((number, size)) = acked.mtu_probe {
            (self.probe_in_flight, self.failures) = (false, 0);
            if self.too_big.is_none_or(|too_big| size < too_big) {
                self.confirmed = self.confirmed.max(size);
            }
            newest_large = newest_large.max(number);
        }
        if newest_large > self.newest_large_acked {
            (self.newest_large_acked, self.large_lost) = (newest_large, 0);
        }
    }

    pub(crate) fn on_lost(&mut self, now: Instant, lost: &Tally) {
        if lost.newest_large > self.newest_large_acked && !self.is_suspect() {
            self.large_lost += lost.large;
            if self.is_suspect() {
                self.failures = 0;
            }
        }
        let Some((_, size)) = lost.mtu_probe else {
            return;
        };
        self.probe_in_flight = false;
        // A probe of the confirmed size is moot once a large packet has arrived after all.
        if (size == self.confirmed) == self.is_suspect() {
            self.failures += 1;
            if self.failures == ATTEMPTS {
                self.on_too_big(now, size);
            }
        }
    }

    /// `size` does not get through, as probes or the local network stack have shown.
    pub(crate) fn on_too_big(&mut self, now: Instant, size: u16) {
        if size <= BASE_MTU {
            return;
        }
        let black_hole = size <= self.confirmed;
        if black_hole {
            self.confirmed = BASE_MTU;
        }
        self.too_big = Some(self.too_big.map_or(size, |known| known.min(size)));
        self.search_again.get_or_insert(now + SEARCH_AGAIN);
        if black_hole {
            self.search_again = Some(now + SEARCH_AGAIN_SOON);
        }
        (self.failures, self.large_lost) = (0, 0);
    }

    pub(crate) fn on_probe_withdrawn(&mut self) {
        self.probe_in_flight = false;
    }
}
