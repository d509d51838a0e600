//! The packets that have arrived in one space, and when to acknowledge them (RFC 9000 §13.2).

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::Ecn;
use crate::limits::{ACK_RANGES, RECEIVED_RANGES};
use crate::range_set::RangeSet;
use crate::wire::ack::{Ack, EcnCounts};
use crate::wire::frame::AckFrequency;

/// We keep the defaults of both transport parameters (RFC 9000 §18.2).
const MAX_ACK_DELAY: Duration = Duration::from_millis(25);
const ACK_DELAY_EXPONENT: u32 = 3;
/// Timers fire late, and the delay that we promise includes that.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// The shortest delay that a peer may ask of us.
pub(crate) const MIN_ACK_DELAY: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct ReceivedPackets {
    ranges: RangeSet,
    /// Whether lower numbers were seen has been forgotten, so they count as duplicates.
    floor: u64,
    largest_at: Option<Instant>,
    ecn: EcnCounts,
    /// The peer knows of every range that ends at or below this.
    known_below: u64,
    /// Counts packets that arrived out of order, to tell whether an ACK predates one.
    late_arrivals: u32,
    /// Ack-eliciting packets since the last ACK, and when the first of them arrived.
    waiting: u64,
    waiting_since: Option<Instant>,
    /// The lowest missing number that the peer could not yet declare lost from our ACKs.
    unreported_gap: Option<u64>,
    reported_end: u64,
    urgent: bool,
    policy: Policy,
}

/// As the peer's last ACK_FREQUENCY frame set it.
#[derive(Debug, Clone, Copy)]
struct Policy {
    sequence: Option<u64>,
    threshold: u64,
    max_delay: Duration,
    reordering: u64,
}

/// What an ACK frame told the peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Report {
    end: u64,
    late_arrivals: u32,
}

impl Default for ReceivedPackets {
    fn default() -> Self {
        Self {
            ranges: RangeSet::default(),
            floor: 0,
            largest_at: None,
            ecn: EcnCounts::default(),
            known_below: 0,
            late_arrivals: 0,
            waiting: 0,
            waiting_since: None,
            unreported_gap: None,
            reported_end: 0,
            urgent: false,
            policy: Policy {
                sequence: None,
                threshold: 1,
                max_delay: MAX_ACK_DELAY - TIMER_SLACK,
                reordering: 1,
            },
        }
    }
}

impl ReceivedPackets {
    /// One past the largest number received.
    #[inline]
    pub(crate) fn expected(&self) -> u64 {
        self.ranges.end()
    }

    #[inline]
    pub(crate) fn is_duplicate(&self, number: u64) -> bool {
        number < self.floor || self.ranges.contains(number)
    }

    #[inline]
    pub(crate) fn insert(&mut self, now: Instant, number: u64, ack_eliciting: bool, ecn: Ecn) {
        self.insert_run(now, number..number + 1, ack_eliciting, ecn);
    }

    /// Several packets must all be newer than any before.
    #[inline]
    pub(crate) fn insert_run(
        &mut self,
        now: Instant,
        numbers: Range<u64>,
        ack_eliciting: bool,
        ecn: Ecn,
    ) {
        let (expected, number, last) = (self.expected(), numbers.start, numbers.end - 1);
        let count = numbers.end - numbers.start;
        self.ranges.insert(numbers);
        if number >= expected {
            self.largest_at = Some(now);
        }
        if number != expected {
            self.on_out_of_order(number, expected, ack_eliciting);
        }
        match ecn {
            Ecn::NotEct => {}
            Ecn::Ect0 => self.ecn.ect0 += count,
            Ecn::Ect1 => self.ecn.ect1 += count,
            Ecn::Ce => self.ecn.ce += count,
        }
        if ack_eliciting {
            self.waiting += count;
            self.waiting_since.get_or_insert(now);
            let gap_is_loss =
                |gap| self.policy.reordering > 0 && last >= gap + self.policy.reordering;
            self.urgent |= self.waiting > self.policy.threshold
                || ecn == Ecn::Ce
                || self.unreported_gap.is_some_and(gap_is_loss);
        }
    }

    #[cold]
    fn on_out_of_order(&mut self, number: u64, expected: u64, ack_eliciting: bool) {
        if number > expected {
            self.unreported_gap.get_or_insert(expected);
        } else {
            self.late_arrivals = self.late_arrivals.wrapping_add(1);
            self.known_below = self.known_below.min(number);
            self.unreported_gap = self.unreported_gap.and_then(|gap| self.first_gap_from(gap));
            // The peer may already have declared it lost, and should hear otherwise at once.
            let reordering = self.policy.reordering;
            let declared_lost = number + reordering < self.reported_end;
            self.urgent |= ack_eliciting && (reordering == 1 || (reordering > 1 && declared_lost));
        }
        if self.ranges.len() > RECEIVED_RANGES {
            self.floor = self
                .ranges
                .pop_first()
                .map_or(self.floor, |oldest| oldest.end);
        }
    }

    fn first_gap_from(&self, from: u64) -> Option<u64> {
        self.ranges
            .first_missing(from..self.expected())
            .map(|gap| gap.start)
    }

    pub(crate) fn ack_now(&mut self) {
        self.urgent = true;
    }

    pub(crate) fn set_policy(&mut self, request: AckFrequency) {
        if Some(request.sequence) > self.policy.sequence {
            self.policy = Policy {
                sequence: Some(request.sequence),
                threshold: request.threshold,
                max_delay: Duration::from_micros(request.max_delay_micros),
                reordering: request.reordering,
            };
        }
    }

    pub(crate) fn copy_policy(&mut self, from: &Self) {
        self.policy = from.policy;
    }

    /// Whether there is anything to acknowledge, if a packet leaves anyway.
    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        self.waiting > 0
    }

    /// When an ACK must leave, even alone.
    #[inline]
    pub(crate) fn ack_deadline(&self) -> Option<Instant> {
        let delay = if self.urgent {
            Duration::ZERO
        } else {
            self.policy.max_delay
        };
        self.waiting_since.map(|since| since + delay)
    }

    /// An ACK frame of at most `max_ranges` ranges, the newest first.
    pub(crate) fn ack(
        &self,
        now: Instant,
        max_ranges: usize,
    ) -> Option<Ack<impl Iterator<Item = Range<u64>> + Clone>> {
        let delay = now.saturating_duration_since(self.largest_at?);
        let known_below = self.known_below.min(self.expected() - 1);
        let unknown = self
            .ranges
            .iter()
            .rev()
            .take_while(move |range| range.end > known_below);
        Some(Ack {
            delay: delay.as_micros() as u64 >> ACK_DELAY_EXPONENT,
            ranges: unknown.take(max_ranges.min(ACK_RANGES)),
            ecn: (self.ecn != EcnCounts::default()).then_some(self.ecn),
        })
    }

    pub(crate) fn on_ack_sent(&mut self) -> Report {
        (self.waiting, self.waiting_since, self.urgent) = (0, None, false);
        self.reported_end = self.expected();
        let declarable = self.reported_end.saturating_sub(self.policy.reordering);
        self.unreported_gap = self
            .unreported_gap
            .and_then(|gap| self.first_gap_from(gap.max(declarable)));
        Report {
            end: self.reported_end,
            late_arrivals: self.late_arrivals,
        }
    }

    /// Stops repeating what the peer has heard (RFC 9000 §13.2.4), unless a gap has filled since.
    pub(crate) fn on_ack_delivered(&mut self, report: Report) {
        if report.late_arrivals == self.late_arrivals {
            self.known_below = self.known_below.max(report.end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The numbers after which an ACK is due at once.
    fn acked_at(reordering: u64, arrivals: &[u64]) -> Vec<u64> {
        let (now, mut received) = (Instant::now(), ReceivedPackets::default());
        received.set_policy(AckFrequency {
            sequence: 0,
            threshold: 100,
            max_delay_micros: 9000,
            reordering,
        });
        let due = |&number: &u64| {
            received.insert(now, number, true, Ecn::NotEct);
            let due = received.ack_deadline() == Some(now);
            due.then(|| received.on_ack_sent()).is_some()
        };
        arrivals.iter().copied().filter(due).collect()
    }

    #[test]
    fn reordering_draws_acks_as_in_the_drafts_example() {
        assert_eq!(acked_at(3, &[0, 1, 3, 4, 5, 8, 9, 10]), [5, 9, 10]);
        assert_eq!(acked_at(1, &[0, 1, 3, 4, 2]), [3, 2]);
        assert!(acked_at(0, &[0, 1, 3, 4, 2]).is_empty());
    }

    #[test]
    fn a_packet_thousands_of_places_late_is_still_new() {
        let (now, mut received) = (Instant::now(), ReceivedPackets::default());
        (0..100_000)
            .filter(|n| *n != 7)
            .for_each(|n| received.insert(now, n, true, Ecn::NotEct));
        assert!(!received.is_duplicate(7) && received.is_duplicate(8));
    }

    #[test]
    fn endless_gaps_take_bounded_memory_and_admit_no_duplicate() {
        let (now, mut received) = (Instant::now(), ReceivedPackets::default());
        (0..10_000).for_each(|n| received.insert(now, 2 * n, true, Ecn::NotEct));
        assert_eq!(received.ranges.len(), RECEIVED_RANGES);
        assert!((0..10_000).all(|n| received.is_duplicate(2 * n)));
        assert_eq!(
            received.ack(now, usize::MAX).unwrap().ranges.count(),
            ACK_RANGES
        );
    }
}
