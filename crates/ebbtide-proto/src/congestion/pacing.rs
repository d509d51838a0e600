//! Spreads a path's packets over time (RFC 9002 §7.7).

use std::time::{Duration, Instant};

/// The initial window, which may always leave as one burst (RFC 9002 §7.7).
const MIN_BURST_PACKETS: u64 = 10;
/// The longest burst, in milliseconds of data: a quantum, and as much again for a late timer.
const BURST_MILLIS: u64 = 2;
/// The most that one segmented send can carry.
const MAX_QUANTUM: u64 = 64 * 1024;
/// How many times faster than the rate a sender may make up for a late timer.
const CATCH_UP_GAIN: f64 = 4.0;

/// A token bucket that releases its tokens in quanta, so that batches stay full.
///
/// A timer that is both coarse and late can leave more owed than one burst may carry. Up to a
/// millisecond of the excess is kept for the next release, so that the rate still holds.
#[derive(Debug)]
pub(crate) struct Pacer {
    /// Bytes released and not yet sent. Negative after sending more than was allowed.
    released: f64,
    /// Bytes earned and not yet released. Fractional, so that frequent calls lose nothing.
    earned: f64,
    updated: Instant,
    last_release: Option<Instant>,
    /// Whether the initial burst, whose size depends on the MTU, has been released.
    started: bool,
}

impl Pacer {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            released: 0.0,
            earned: 0.0,
            updated: now,
            last_release: None,
            started: false,
        }
    }

    /// The bytes that may leave now at `rate` bytes per second: a whole number of datagrams.
    pub(crate) fn allowance(&mut self, now: Instant, rate: u64, mtu: u16) -> u64 {
        let shape = Shape::new(rate, mtu);
        if !self.started {
            self.started = true;
            self.released += MIN_BURST_PACKETS as f64 * shape.mtu;
        }
        // A debt, or a remainder too small for a datagram, counts towards the next quantum.
        if self.released < shape.mtu {
            self.earned = self.balance(&shape);
            self.released = 0.0;
        }
        let elapsed = now.saturating_duration_since(self.updated);
        self.updated += elapsed;
        self.released = self.released.min(shape.burst);
        let room = shape.burst - self.released;
        self.earned += shape.rate * elapsed.as_secs_f64();
        self.earned = self.earned.min(room + shape.rate / 1000.0);

        if self.earned >= shape.quantum.min(room) && self.updated >= self.hold_until(&shape) {
            let release = self.earned.min(room);
            self.earned -= release;
            self.released += release;
            self.last_release = Some(self.updated);
        }
        let released = self.released as u64;
        released - released % u64::from(mtu)
    }

    /// Charges for bytes sent, whether or not the allowance covered them.
    pub(crate) fn on_sent(&mut self, bytes: u64) {
        self.released -= bytes as f64;
    }

    /// When there will be an allowance. If the last one was zero, this is later than its `now`.
    pub(crate) fn next_release(&self, rate: u64, mtu: u16) -> Instant {
        let shape = Shape::new(rate, mtu);
        if self.released >= shape.mtu {
            return self.updated;
        }
        let wait = shape.time_for((shape.quantum - self.balance(&shape)).max(0.0));
        self.hold_until(&shape).max(self.updated + wait)
    }

    /// The earliest time for another release, so that two do not merge into one burst.
    fn hold_until(&self, shape: &Shape) -> Instant {
        let gap = shape.time_for(shape.quantum / CATCH_UP_GAIN);
        self.last_release.map_or(self.updated, |last| last + gap)
    }

    /// All unspent bytes. Debt beyond one burst is forgiven, so that it cannot stall the path.
    fn balance(&self, shape: &Shape) -> f64 {
        (self.earned + self.released).max(-shape.burst)
    }
}

/// The bytes to release at a time: whole datagrams, about a millisecond's worth.
pub(super) fn quantum(rate: u64, mtu: u64) -> u64 {
    let bytes = (rate / 1000).max(2 * mtu).min(MAX_QUANTUM);
    (bytes / mtu).max(1) * mtu
}

/// The bucket's dimensions for one rate and MTU.
struct Shape {
    rate: f64,
    mtu: f64,
    quantum: f64,
    burst: f64,
}

impl Shape {
    fn new(rate: u64, mtu: u16) -> Self {
        let mtu = u64::from(mtu);
        let burst_packets = (rate / 1000 * BURST_MILLIS).div_ceil(mtu);
        Self {
            rate: rate.max(1) as f64,
            mtu: mtu as f64,
            quantum: quantum(rate, mtu) as f64,
            burst: (burst_packets.max(MIN_BURST_PACKETS) * mtu) as f64,
        }
    }

    /// The time in which `bytes` are earned. It errs long, so that a wake-up is never wasted.
    fn time_for(&self, bytes: f64) -> Duration {
        Duration::from_nanos((bytes / self.rate * 1e9) as u64 + 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Duration = Duration::from_millis(1);
    const RATES: [u64; 6] = [
        50_000,
        1_250_000,
        7_000_000,
        12_500_000,
        125_000_000,
        12_500_000_000,
    ];

    /// Sends all that the pacer allows at one instant.
    fn drain(pacer: &mut Pacer, now: Instant, rate: u64, mtu: u16) -> u64 {
        let mut sent = 0;
        while pacer.allowance(now, rate, mtu) > 0 {
            pacer.on_sent(mtu.into());
            sent += u64::from(mtu);
        }
        sent
    }

    #[test]
    fn starts_with_ten_packets() {
        for rate in RATES {
            let now = Instant::now();
            assert_eq!(drain(&mut Pacer::new(now), now, rate, 1200), 12_000);
        }
    }

    #[test]
    fn holds_the_rate_with_coarse_and_late_timers() {
        let mut rng = fastrand::Rng::with_seed(1);
        for rate in RATES {
            for lateness in [0..=0, 0..=1000, 999..=999, 1000..=1000] {
                let start = Instant::now();
                let (mut pacer, mut now, mut sent) = (Pacer::new(start), start, 0);
                drain(&mut pacer, now, rate, 1452);
                while now < start + 5000 * MILLI {
                    let due = pacer.next_release(rate, 1452) - start;
                    let tick = due.as_nanos().div_ceil(1_000_000) as u32;
                    now = start + tick * MILLI + Duration::from_micros(rng.u64(lateness.clone()));
                    let burst = pacer.allowance(now, rate, 1452);
                    let limit = (rate / 500).next_multiple_of(1452).max(14_520);
                    assert!((quantum(rate, 1452)..=limit).contains(&burst));
                    pacer.on_sent(burst);
                    assert_eq!(pacer.allowance(now, rate, 1452), 0);
                    sent += burst;
                }
                let share = sent as f64 / (now - start).as_secs_f64() / rate as f64;
                assert!((0.99..=1.0).contains(&share), "{rate} {lateness:?} {share}");
            }
        }
    }

    #[test]
    fn frequent_polls_still_get_whole_quanta() {
        for (rate, mtu, quantum) in [
            (500_000, 1200, 2400),
            (12_000_000, 1200, 12_000),
            (125_000_000, 1452, 45 * 1452),
            (125_000_000, 65_527, 65_527),
        ] {
            let mut now = Instant::now();
            let mut pacer = Pacer::new(now);
            drain(&mut pacer, now, rate, mtu);
            let mut releases = 0;
            for _ in 0..20_001 {
                now += Duration::from_micros(1);
                let sent = drain(&mut pacer, now, rate, mtu);
                assert!(sent == 0 || sent == quantum, "{rate} {sent}");
                releases += sent / quantum;
            }
            assert_eq!(releases, rate / 50 / quantum);
        }
    }

    #[test]
    fn idling_builds_one_bounded_burst() {
        for (rate, burst) in [(50_000, 12_000), (120_000_000, 240_000)] {
            let now = Instant::now();
            let mut pacer = Pacer::new(now);
            assert_eq!(drain(&mut pacer, now + 60_000 * MILLI, rate, 1200), burst);
        }
    }

    #[test]
    fn sending_beyond_the_allowance_delays_the_next_release() {
        let now = Instant::now();
        let mut pacer = Pacer::new(now);
        drain(&mut pacer, now, 120_000, 1200);
        pacer.on_sent(1200);
        assert_eq!((pacer.next_release(120_000, 1200) - now).as_millis(), 30);
    }

    #[test]
    fn a_refusal_names_a_later_time_that_is_not_refused() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut now = Instant::now();
        let mut pacer = Pacer::new(now);
        let mut refusals = 0;
        for _ in 0..50_000 {
            let rate = rng.u64(..).unbounded_shr(rng.u32(0..=64));
            let mtu = rng.u16(1200..=65_527);
            now += Duration::from_nanos(rng.u64(..1 << 30) >> rng.u32(..40));
            if pacer.allowance(now, rate, mtu) == 0 {
                refusals += 1;
                let release = pacer.next_release(rate, mtu);
                assert!(release > now);
                now = release;
                assert!(pacer.allowance(now, rate, mtu) > 0, "{rate} {pacer:?}");
            }
            pacer.on_sent(rng.u64(..) >> rng.u32(..64));
        }
        assert!(refusals > 1000);
    }
}
