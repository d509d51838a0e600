//! One connection's extensions, and their hooks by operation.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::share::Share;
use super::{Anchor, Definition, Extension, Operation};
use crate::PathId;
use crate::quic::datagram::DatagramQueue;

pub(crate) struct Extensions {
    /// A slot is never reused, so that the records of sent frames can name it.
    pub(crate) slots: Vec<Slot>,
    /// By [`Operation::kind`].
    hooks: [Vec<(Operation, Hook)>; Operation::KINDS],
    pub(crate) share: Share,
    pub(crate) deferred: VecDeque<Deferred>,
    /// How much of that extensions have asked for since the queue was last empty.
    pub(crate) requests: usize,
    /// The time of the call into the connection that is under way.
    pub(crate) now: Instant,
    /// Whether the peer's transport parameters have been applied.
    pub(crate) started: bool,
    /// Whether the frames being processed are those of a recovered packet.
    pub(crate) replaying: bool,
    /// Whether anything has left since the last [`Operation::Idle`].
    pub(crate) was_busy: bool,
    /// Whether any hook wants to see sent payloads now.
    pub(crate) shows_payloads: bool,
    /// The room that packets leave now, and the most that they ever did.
    pub(crate) spare_room: usize,
    pub(crate) most_spare_room: usize,
    pub(crate) reported: Reported,
    /// Kept between calls for its allocation.
    pub(crate) scratch: Vec<u8>,
}

pub(crate) struct Slot {
    pub(crate) definition: Definition,
    /// `None` while it runs, and once it has gone.
    pub(crate) instance: Option<Box<dyn Extension>>,
    pub(crate) state: State,
    pub(crate) timer: Option<Instant>,
    pub(crate) spare_room: usize,
    pub(crate) shows_payloads: bool,
    pub(crate) messages: DatagramQueue,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// It waits for the peer to agree.
    Offered,
    Active,
    Dropped,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Hook {
    pub(crate) slot: usize,
    /// Its place in the definition.
    pub(crate) index: usize,
    pub(crate) anchor: Anchor,
}

/// What cannot be done while a packet is half built or half read, or while an extension runs.
pub(crate) enum Deferred {
    Fate(Operation, u64),
    Inject {
        slot: usize,
        path: PathId,
        number: u64,
        payload: Vec<u8>,
    },
    Recovered(PathId, u64),
    Probe(PathId, u8),
}

/// The connection's counters as events last left them.
#[derive(Debug, Default)]
pub(crate) struct Reported {
    pub(crate) sent: u64,
    pub(crate) received: u64,
    pub(crate) lost: u64,
    /// The path and size of the batch that is being received.
    pub(crate) batch: Option<(PathId, u64)>,
}

/// What extensions have put in place of a link's own estimates.
#[derive(Debug, Default)]
pub(crate) struct Imposed {
    pub(crate) window: Option<u64>,
    pub(crate) pacing_rate: Option<u64>,
    pub(crate) probe_timeout: Option<Duration>,
    /// Whether [`Operation::Congestion`] has heard of the link.
    pub(crate) announced: bool,
}

impl Extensions {
    pub(crate) fn new(now: Instant, reported: Reported, started: bool) -> Self {
        Self {
            slots: Vec::new(),
            hooks: Default::default(),
            share: Share::default(),
            deferred: VecDeque::new(),
            requests: 0,
            now,
            started,
            replaying: false,
            was_busy: false,
            shows_payloads: false,
            spare_room: 0,
            most_spare_room: 0,
            reported,
            scratch: Vec::new(),
        }
    }

    /// Returns its slot.
    pub(crate) fn add(&mut self, definition: Definition, instance: Box<dyn Extension>) -> usize {
        let slot = self.slots.len();
        for (index, (operation, anchor)) in definition.0.hooks.iter().cloned().enumerate() {
            let hook = Hook {
                slot,
                index,
                anchor,
            };
            self.hooks[operation.kind()].push((operation, hook));
        }
        self.slots.push(Slot {
            state: match definition.0.agreement {
                Some(_) => State::Offered,
                None => State::Active,
            },
            definition,
            instance: Some(instance),
            timer: None,
            spare_room: 0,
            shows_payloads: true,
            messages: DatagramQueue::default(),
        });
        self.review();
        slot
    }

    /// Frees an instance and all that it has asked for. Its messages can still be read.
    pub(crate) fn retire(&mut self, slot: usize) {
        for hooks in &mut self.hooks {
            hooks.retain(|(_, hook)| hook.slot != slot);
        }
        self.share.cancel(slot);
        let slot = &mut self.slots[slot];
        (slot.instance, slot.timer, slot.spare_room) = (None, None, 0);
        self.review();
    }

    /// Makes it as if an extension had never been attached.
    pub(crate) fn drop_slot(&mut self, slot: usize) {
        self.retire(slot);
        self.slots[slot].state = State::Dropped;
    }

    /// Works out again what the packet loops look at.
    pub(crate) fn review(&mut self) {
        let mut watchers = self.hooks[Operation::PayloadSent.kind()].iter();
        self.shows_payloads = watchers.any(|(_, hook)| self.slots[hook.slot].shows_payloads);
        let active = self.slots.iter().filter(|slot| slot.state == State::Active);
        self.spare_room = active.map(|slot| slot.spare_room).max().unwrap_or(0);
        self.most_spare_room = self.most_spare_room.max(self.spare_room);
    }

    /// Whether any operation of this kind is hooked, whatever its parameter.
    #[inline]
    pub(crate) fn has_kind(&self, operation: &Operation) -> bool {
        !self.hooks[operation.kind()].is_empty()
    }

    /// The hooks of an operation, in the order in which they were attached.
    #[inline]
    pub(crate) fn hooks(&self, operation: &Operation) -> impl Iterator<Item = Hook> {
        let all = self.hooks[operation.kind()].iter();
        let same = all.filter(move |(hooked, _)| hooked == operation);
        same.map(|(_, hook)| *hook).filter(move |hook| {
            let slot = &self.slots[hook.slot];
            match operation {
                Operation::Init | Operation::WriteParameter(_) => true,
                Operation::PayloadSent => slot.state == State::Active && slot.shows_payloads,
                _ => slot.state == State::Active,
            }
        })
    }

    pub(crate) fn find(&self, operation: &Operation, anchor: Anchor) -> Option<Hook> {
        self.hooks(operation).find(|hook| hook.anchor == anchor)
    }

    /// The transport parameters that extensions write.
    pub(crate) fn parameters(&self) -> Vec<u64> {
        let hooks = self.hooks[Operation::WriteParameter(0).kind()].iter();
        let writers = hooks.filter(|(_, hook)| hook.anchor == Anchor::Replace);
        let ids = writers.filter_map(|(operation, _)| operation.parameter());
        ids.collect()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let active = self.slots.iter().filter(|slot| slot.state == State::Active);
        active.filter_map(|slot| slot.timer).min()
    }
}
