//! Puts numbered payloads back in order. Paths overtake each other, and TCP takes that for loss.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ebbtide::{PathHealth, PathStats};

use crate::limits;

#[derive(Default)]
pub(super) struct Order {
    /// The number of the first place in `held`.
    next: u16,
    /// Empty, or from a gap to a payload. Each has its time of arrival.
    held: VecDeque<Option<(Bytes, Instant)>>,
    bytes: usize,
}

impl Order {
    /// Appends to `out` what has nothing missing before it. A latecomer is passed on too.
    pub(super) fn push(&mut self, number: u16, payload: Bytes, now: Instant, out: &mut Vec<Bytes>) {
        if (1..=limits::REORDERED_PACKETS).contains(&self.next.wrapping_sub(number)) {
            return out.push(payload);
        }
        if number.wrapping_sub(self.next) >= limits::REORDERED_PACKETS {
            self.release(now, out);
            self.next = number;
        }
        let place = usize::from(number.wrapping_sub(self.next));
        if self.held.len() <= place {
            self.held.resize(place + 1, None);
        }
        if self.held[place].is_none() {
            self.bytes += payload.len();
            self.held[place] = Some((payload, now));
        }
        while self.held.front().is_some_and(Option::is_some)
            || self.bytes > limits::DATAGRAM_QUEUE_BYTES
        {
            self.advance(out);
        }
    }

    /// When the first payload that waits behind a gap arrived.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        Some(self.held.iter().flatten().next()?.1)
    }

    /// Gives up on the gaps before payloads that arrived by `time`.
    pub(super) fn release(&mut self, time: Instant, out: &mut Vec<Bytes>) {
        let is_due =
            |place: &Option<(Bytes, Instant)>| place.as_ref().is_some_and(|(_, at)| *at <= time);
        for _ in 0..self
            .held
            .iter()
            .rposition(is_due)
            .map_or(0, |last| last + 1)
        {
            self.advance(out);
        }
        while self.held.front().is_some_and(Option::is_some) {
            self.advance(out);
        }
    }

    fn advance(&mut self, out: &mut Vec<Bytes>) {
        self.next = self.next.wrapping_add(1);
        if let Some(Some((payload, _))) = self.held.pop_front() {
            self.bytes -= payload.len();
            out.push(payload);
        }
    }
}

/// How long a gap is worth waiting for: by how much one path may trail another.
pub(super) fn patience(paths: &[PathStats]) -> Duration {
    let working = paths
        .iter()
        .filter(|path| path.health == PathHealth::Working);
    patience_among(working.map(|path| path.rtt))
}

fn patience_among(rtts: impl Iterator<Item = Duration> + Clone) -> Duration {
    let (fastest, slowest) = (
        rtts.clone().min().unwrap_or_default(),
        rtts.max().unwrap_or_default(),
    );
    // The averages lag behind a queue that is growing.
    (slowest - fastest / 4).min(limits::REORDERING_WAIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(order: &mut Order, numbers: impl IntoIterator<Item = u16>, now: Instant) -> Vec<u16> {
        let mut out = Vec::new();
        for number in numbers {
            order.push(number, number.to_be_bytes().to_vec().into(), now, &mut out);
        }
        read(&out)
    }

    fn read(out: &[Bytes]) -> Vec<u16> {
        out.iter()
            .map(|bytes| u16::from_be_bytes([bytes[0], bytes[1]]))
            .collect()
    }

    #[test]
    fn shuffled_payloads_come_out_in_order_across_the_wrap() {
        let sent: Vec<_> = (0..70_000u32).map(|count| count as u16).collect();
        let (mut shuffled, mut rng) = (sent.clone(), fastrand::Rng::with_seed(1));
        shuffled
            .chunks_mut(100)
            .for_each(|chunk| rng.shuffle(chunk));
        assert!(feed(&mut Order::default(), shuffled, Instant::now()) == sent);
    }

    #[test]
    fn a_gap_holds_payloads_only_until_their_time_and_loses_none() {
        let (mut order, start, mut out) = (Order::default(), Instant::now(), Vec::new());
        let later = start + Duration::from_millis(5);
        assert_eq!(feed(&mut order, [0, 2], start), [0]);
        assert!(feed(&mut order, [3, 5], later).is_empty());
        assert_eq!(order.waiting_since(), Some(start));
        order.release(start, &mut out);
        assert_eq!(
            (read(&out), order.waiting_since()),
            (vec![2, 3], Some(later))
        );
        assert_eq!(
            feed(&mut order, [1, 40_000, 40_001], later),
            [1, 5, 40_000, 40_001]
        );
    }

    #[test]
    fn what_is_held_is_bounded() {
        let (mut order, mut out, now) = (Order::default(), Vec::new(), Instant::now());
        let large = Bytes::from(vec![0; 60_000]);
        for number in (1..u16::MAX).step_by(2) {
            order.push(number, large.clone(), now, &mut out);
            assert!(order.bytes <= limits::DATAGRAM_QUEUE_BYTES);
            assert!(order.held.len() <= limits::REORDERED_PACKETS.into());
        }
    }

    #[test]
    fn no_gap_holds_back_many_payloads_or_for_long() {
        let (mut order, now) = (Order::default(), Instant::now());
        assert!(feed(&mut order, 1..limits::REORDERED_PACKETS, now).is_empty());
        assert_eq!(
            feed(&mut order, [limits::REORDERED_PACKETS], now).len(),
            4096
        );
        let patience = |rtts: [u64; 2]| patience_among(rtts.into_iter().map(Duration::from_millis));
        assert_eq!(
            [[20, 60], [20, 5000]].map(|rtts| patience(rtts).as_millis()),
            [55, 100]
        );
    }
}
