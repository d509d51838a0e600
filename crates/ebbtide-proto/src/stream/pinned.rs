//! Streams that are pinned to a path. They queue apart from the others while that path works.

use std::collections::VecDeque;
use std::mem;

use super::queue::SendQueue;
use super::send::Sender;
use super::{DataSink, StreamId, Streams};
use crate::PathId;

/// The queues of one path's streams, as [`Sender`] has them for all others.
pub(super) struct Lane {
    path: PathId,
    /// If not, its streams queue with the others.
    is_open: bool,
    fresh: SendQueue,
    urgent: VecDeque<StreamId>,
}

impl Sender {
    /// Where a stream with this pin queues its new data, and its frames that need no credit.
    #[inline]
    pub(super) fn queues(
        &mut self,
        pin: Option<PathId>,
    ) -> (&mut SendQueue, &mut VecDeque<StreamId>) {
        let mut lanes = self.lanes.iter_mut();
        match lanes.find(|lane| Some(lane.path) == pin && lane.is_open) {
            Some(lane) => (&mut lane.fresh, &mut lane.urgent),
            None => (&mut self.fresh, &mut self.urgent),
        }
    }

    /// Whether any stream has new data and credit of its own.
    pub(super) fn has_fresh(&self) -> bool {
        self.fresh.first().is_some() || self.lanes.iter().any(|lane| lane.fresh.first().is_some())
    }

    fn top_priority(&self, fresh: &SendQueue, urgent: &VecDeque<StreamId>) -> Option<i32> {
        match urgent.is_empty() {
            true => fresh.top_priority().filter(|_| self.sent < self.limit),
            false => Some(i32::MAX),
        }
    }

    fn swap_lane(&mut self, at: usize) {
        mem::swap(&mut self.fresh, &mut self.lanes[at].fresh);
        mem::swap(&mut self.urgent, &mut self.lanes[at].urgent);
    }

    fn dequeue(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let (pin, priority) = (stream.pin, stream.priority);
        let was_fresh = mem::take(&mut stream.is_fresh);
        let was_urgent = mem::take(&mut stream.is_urgent);
        let (fresh, urgent) = self.queues(pin);
        if was_fresh {
            fresh.remove(priority, id);
        }
        if was_urgent {
            urgent.retain(|other| *other != id);
        }
    }
}

impl Streams {
    /// Takes effect once [`review_pins`](Self::review_pins) hears that the path works. A stream
    /// with nothing left to send is left alone.
    pub(crate) fn pin(&mut self, id: StreamId, pin: Option<PathId>) {
        let sender = &mut self.sender;
        sender.dequeue(id);
        if let Some(stream) = sender.streams.get_mut(&id) {
            stream.pin = pin;
        }
        if let Some(path) = pin.filter(|path| sender.lanes.iter().all(|lane| lane.path != *path)) {
            sender.lanes.push(Lane {
                path,
                is_open: false,
                fresh: SendQueue::default(),
                urgent: VecDeque::new(),
            });
        }
        self.schedule(id);
    }

    /// Asks whether each path with pins works; `None` means that it has closed.
    pub(crate) fn review_pins(&mut self, works: impl Fn(PathId) -> Option<bool>) {
        for at in (0..self.sender.lanes.len()).rev() {
            let Lane { path, is_open, .. } = self.sender.lanes[at];
            let verdict = works(path);
            if verdict == Some(is_open) {
                continue;
            }
            let streams = self.sender.streams.iter();
            let mut pinned: Vec<_> = streams
                .filter_map(|(id, stream)| (stream.pin == Some(path)).then_some(*id))
                .collect();
            pinned.sort_unstable();
            pinned.iter().for_each(|id| self.sender.dequeue(*id));
            match verdict {
                Some(works) => self.sender.lanes[at].is_open = works,
                None => drop(self.sender.lanes.swap_remove(at)),
            }
            for id in pinned {
                self.pin(id, verdict.map(|_| path));
            }
        }
    }

    /// The priority of what [`write_data`](Self::write_data) would write.
    pub(crate) fn shared_priority(&self) -> Option<i32> {
        let sender = &self.sender;
        sender.top_priority(&sender.fresh, &sender.urgent)
    }

    /// The priority of what [`write_pinned`](Self::write_pinned) would write.
    pub(crate) fn pinned_priority(&self, path: PathId) -> Option<i32> {
        let lane = self.sender.lanes.iter().find(|lane| lane.path == path)?;
        self.sender.top_priority(&lane.fresh, &lane.urgent)
    }

    #[inline]
    pub(super) fn has_pinned_data(&self) -> bool {
        let mut lanes = self.sender.lanes.iter();
        lanes.any(|lane| {
            self.sender
                .top_priority(&lane.fresh, &lane.urgent)
                .is_some()
        })
    }

    /// As [`write_data`](Self::write_data), for the streams that are pinned to `path`.
    pub(crate) fn write_pinned(&mut self, path: PathId, sink: &mut impl DataSink) {
        if let Some(at) = self.sender.lanes.iter().position(|lane| lane.path == path) {
            // A stream that is queued again meanwhile must find its queues where they are then.
            let was_open = mem::take(&mut self.sender.lanes[at].is_open);
            self.sender.swap_lane(at);
            self.write_data(sink);
            self.sender.swap_lane(at);
            self.sender.lanes[at].is_open = was_open;
        }
    }
}
