//! Delivery rate sampling, with one record for each burst in place of one for each packet.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::congestion::{Acked, Lost, Sent, rate};

/// Bursts closer together than this fraction of a round trip share a record.
const RECORDS_PER_RTT: u32 = 256;
/// Twice what a steady path needs, since a record lives for about two round trips.
const MAX_RECORDS: usize = 4 * RECORDS_PER_RTT as usize;

pub(super) struct Sampler {
    /// In the order of their packet numbers.
    bursts: VecDeque<Burst>,
    /// The last packet whose record has been dropped.
    forgotten: Option<u64>,
    resolution: Duration,
    delivered: u64,
    delivered_at: Instant,
    /// When the newest of the delivered packets left.
    first_sent_at: Instant,
    lost: u64,
    /// Samples understate the path until more than this has been delivered.
    app_limited_until: Option<u64>,
}

/// The sampler's state when a burst left.
struct Burst {
    last_packet: u64,
    sent_at: Instant,
    delivered: u64,
    delivered_at: Instant,
    first_sent_at: Instant,
    lost: u64,
    in_flight: u64,
    app_limited: bool,
}

/// What happened between the sending of a packet and its acknowledgement.
pub(super) struct Sample {
    /// Bytes per second, unless the interval was too short to trust.
    pub(super) rate: Option<u64>,
    pub(super) delivered: u64,
    /// The total delivered when the packet left.
    pub(super) prior_delivered: u64,
    pub(super) flight: Flight,
}

/// How the flight that a packet left in has fared.
pub(super) struct Flight {
    /// Bytes in flight when the packet left.
    pub(super) size: u64,
    /// Bytes declared lost since.
    pub(super) lost: u64,
    pub(super) app_limited: bool,
}

impl Sampler {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            bursts: VecDeque::new(),
            forgotten: None,
            resolution: Duration::ZERO,
            delivered: 0,
            delivered_at: now,
            first_sent_at: now,
            lost: 0,
            app_limited_until: None,
        }
    }

    pub(super) fn on_sent(&mut self, sent: &Sent) {
        if sent.in_flight <= sent.bytes {
            self.first_sent_at = sent.now;
            self.delivered_at = sent.now;
        }
        let Some(last_packet) = sent.last_packet else {
            return;
        };
        let app_limited = self.is_app_limited();
        let full = self.bursts.len() >= MAX_RECORDS;
        // A shared record still gives true samples, over a somewhat longer interval.
        if let Some(last) = self.bursts.back_mut()
            && (full || sent.now.saturating_duration_since(last.sent_at) <= self.resolution)
        {
            last.last_packet = last_packet;
            last.in_flight = sent.in_flight;
            last.app_limited |= app_limited;
            return;
        }
        self.bursts.push_back(Burst {
            last_packet,
            sent_at: sent.now,
            delivered: self.delivered,
            delivered_at: self.delivered_at,
            first_sent_at: self.first_sent_at,
            lost: self.lost,
            in_flight: sent.in_flight,
            app_limited,
        });
    }

    /// Handshake packets and long-overdue ones count as delivered, but give no sample.
    pub(super) fn on_ack(&mut self, acked: &Acked) -> Option<Sample> {
        self.delivered = self.delivered.saturating_add(acked.bytes);
        self.delivered_at = acked.now;
        self.first_sent_at = self.first_sent_at.max(acked.sent_at);
        self.app_limited_until.take_if(|end| self.delivered > *end);
        self.resolution = acked.smoothed_rtt / RECORDS_PER_RTT;

        let packet = acked.last_packet?;
        let burst = self.find(packet)?;
        // The longer interval, since bunched ACKs would suggest a rate above the sending rate.
        let sending = acked.sent_at.saturating_duration_since(burst.first_sent_at);
        let interval = sending.max(acked.now.saturating_duration_since(burst.delivered_at));
        let delivered = self.delivered - burst.delivered;
        let sample = Sample {
            rate: (interval >= acked.min_rtt).then(|| rate(delivered, interval)),
            delivered,
            prior_delivered: burst.delivered,
            flight: self.flight(burst),
        };

        // Earlier packets may yet be declared lost, so their records stay for a round trip more.
        while let Some(old) = self.bursts.pop_front_if(|old| {
            old.last_packet < packet
                && acked.sent_at.saturating_duration_since(old.sent_at) >= acked.smoothed_rtt
        }) {
            self.forgotten = Some(old.last_packet);
        }
        Some(sample)
    }

    pub(super) fn on_loss(&mut self, lost: &Lost) -> Option<Flight> {
        self.lost = self.lost.saturating_add(lost.bytes);
        Some(self.flight(self.find(lost.last_packet?)?))
    }

    pub(super) fn mark_app_limited(&mut self, in_flight: u64) {
        self.app_limited_until = Some(self.delivered.saturating_add(in_flight));
    }

    pub(super) fn is_app_limited(&self) -> bool {
        self.app_limited_until.is_some()
    }

    /// The bytes acknowledged over the life of the path.
    pub(super) fn delivered(&self) -> u64 {
        self.delivered
    }

    fn find(&self, packet: u64) -> Option<&Burst> {
        if Some(packet) <= self.forgotten {
            return None;
        }
        let index = self.bursts.partition_point(|b| b.last_packet < packet);
        self.bursts.get(index)
    }

    fn flight(&self, burst: &Burst) -> Flight {
        Flight {
            size: burst.in_flight,
            lost: self.lost - burst.lost,
            app_limited: burst.app_limited,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::testing::acked;

    const GAP: Duration = Duration::from_micros(10);

    /// Sends 1000 bytes every `GAP`, which is 100 MB/s, with `flight` packets to a round trip.
    fn stream(flight: u64, ack_every: u64, mut check: impl FnMut(&Sampler, u64, Sample)) {
        let start = Instant::now();
        let mut sampler = Sampler::new(start);
        for packet in 0..8 * flight {
            let now = start + GAP * packet as u32;
            if packet >= flight && (packet - flight + 1).is_multiple_of(ack_every) {
                let sample = sampler.on_ack(&Acked {
                    last_packet: Some(packet - flight),
                    ..acked(now, GAP * flight as u32, 1000 * ack_every)
                });
                check(&sampler, packet / flight, sample.unwrap());
            }
            sampler.on_sent(&Sent {
                now,
                last_packet: Some(packet),
                bytes: 1000,
                in_flight: 1000 * (packet + 1) - sampler.delivered,
            });
        }
    }

    #[test]
    fn measures_the_rate_in_bounded_memory() {
        for (flight, ack_every) in [(10, 1), (1000, 300), (20_000, 2)] {
            stream(flight, ack_every, |sampler, round, sample| {
                assert!(sampler.bursts.capacity() <= MAX_RECORDS);
                let rate = sample.rate.unwrap();
                assert!(rate <= 100_000_001, "{rate}");
                assert!(round < 4 || rate >= 99_000_000, "{flight} {round} {rate}");
            });
        }
    }

    #[test]
    fn a_forgotten_packet_gives_no_sample() {
        stream(10, 1, |sampler, round, _| {
            assert_eq!(sampler.find(0).is_some(), round < 2);
        });
    }
}
