//! Shares packets between the core and the extensions' frames.
//!
//! While the core has anything to send, it gets a byte for each that the extensions get. They share
//! their part by deficit round robin, charged after the fact, since a frame may be shorter than its
//! reservation.

use std::collections::VecDeque;

use crate::limits::{BASE_MTU, RESERVED_FRAMES};

const QUANTUM: isize = BASE_MTU as isize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Reservation {
    pub(crate) frame_type: u64,
    pub(crate) size: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Share {
    /// By slot.
    queues: Vec<Queue>,
    turn: usize,
    waiting: usize,
    /// The bytes that the core has yet to make up.
    debt: usize,
}

#[derive(Debug, Default)]
struct Queue {
    frames: VecDeque<Reservation>,
    deficit: isize,
}

impl Share {
    /// Returns false if the extension has too many waiting.
    pub(crate) fn reserve(&mut self, slot: usize, reservation: Reservation) -> bool {
        if self.queues.len() <= slot {
            self.queues.resize_with(slot + 1, Queue::default);
        }
        let frames = &mut self.queues[slot].frames;
        let has_room = frames.len() < RESERVED_FRAMES;
        if has_room {
            frames.push_back(reservation);
            self.waiting += 1;
        }
        has_room
    }

    pub(crate) fn cancel(&mut self, slot: usize) {
        if let Some(queue) = self.queues.get_mut(slot) {
            self.waiting -= std::mem::take(queue).frames.len();
        }
    }

    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.waiting > 0
    }

    /// Whether extensions may open a packet with this much `room`.
    pub(crate) fn has_turn(&self, room: usize) -> bool {
        self.is_waiting() && self.debt < room
    }

    /// The reservation that goes next, and whose it is.
    pub(crate) fn peek(&mut self) -> Option<(usize, Reservation)> {
        while self.is_waiting() {
            let queue = &mut self.queues[self.turn];
            match queue.frames.front() {
                Some(next) if queue.deficit > 0 => return Some((self.turn, *next)),
                Some(_) => queue.deficit += QUANTUM,
                None => queue.deficit = queue.deficit.min(0),
            }
            self.turn = (self.turn + 1) % self.queues.len();
        }
        None
    }

    /// Removes what [`peek`](Self::peek) gave.
    pub(crate) fn pop(&mut self) {
        self.waiting -= usize::from(self.queues[self.turn].frames.pop_front().is_some());
    }

    pub(crate) fn charge(&mut self, slot: usize, bytes: usize) {
        self.queues[slot].deficit -= bytes as isize;
    }

    /// Notes how a packet was divided.
    pub(crate) fn on_packet(&mut self, extensions: usize, core: usize) {
        self.debt = (self.debt + extensions).saturating_sub(core);
    }

    /// The core had no use for its part.
    pub(crate) fn forgive(&mut self) {
        self.debt = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(size: usize) -> Reservation {
        Reservation {
            frame_type: 0x40,
            size,
        }
    }

    #[test]
    fn extensions_get_equal_bytes_whatever_their_frames() {
        let (mut share, sizes, mut sent) = (Share::default(), [10, 1100, 9000], [0usize; 3]);
        for (slot, size) in sizes.into_iter().enumerate() {
            share.reserve(slot, frame(size));
        }
        while sent[0] < 1_000_000 {
            let (slot, next) = share.peek().unwrap();
            share.pop();
            share.reserve(slot, next);
            share.charge(slot, next.size);
            sent[slot] += next.size;
        }
        assert!(sent.iter().all(|bytes| bytes.abs_diff(sent[0]) < 11_000));
    }

    #[test]
    fn reservations_are_bounded() {
        let mut share = Share::default();
        assert!((0..RESERVED_FRAMES).all(|_| share.reserve(1, frame(1))));
        assert!(!share.reserve(1, frame(1)) && share.reserve(0, frame(1)));
        share.cancel(1);
        assert_eq!(share.waiting, 1);
    }
}
