//! Decides which path sends next, and what. Each batch belongs to one path.

use std::mem;
use std::time::Instant;

use super::Connection;
use super::fill::push_ack_of;
use crate::limits::BASE_MTU;
use crate::path::Path;
use crate::quic::builder::{Builder, StreamSink};
use crate::recovery::sent::SentFrame;
use crate::scheduler::{Burst, PathView};
use crate::{PathHealth, PathId, Transmit};

/// Beside other paths, a path waits until it can send this much, or a third of its window. The
/// packet that ends a run may border stored data, and is then copied by the receiver.
const MIN_RUN: u64 = 12_000;

/// What the path in hand may send in one batch, besides acknowledgements.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Turn {
    pub(super) load: Load,
    pub(super) bytes: u64,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Load {
    /// Whatever any path may carry.
    #[default]
    Shared,
    Pinned,
    Copies,
}

/// The arguments of one call to `poll_transmit`.
pub(super) struct Outlet<'a> {
    pub(super) now: Instant,
    pub(super) buffer: &'a mut [u8],
    pub(super) max_segments: usize,
}

impl Connection {
    pub(super) fn send_on_paths(&mut self, out: &mut Outlet<'_>) -> Option<Transmit> {
        let (path, others) = (&self.path, &self.multipath.as_ref()?.others);
        self.streams.review_pins(|id| {
            let mut paths = std::iter::once(path).chain(others);
            paths
                .find(|path| path.id == id && path.is_live())
                .map(Path::works)
        });
        self.send_probes(out)
            .or_else(|| self.send_data(out))
            .or_else(|| self.send_acks(out))
    }

    /// Sends what tests a path, and so belongs to it.
    fn send_probes(&mut self, out: &mut Outlet<'_>) -> Option<Transmit> {
        let now = out.now;
        for path in self.all_paths_mut() {
            path.link.mtu.limit_to(out.buffer.len() as u64);
        }
        let transmit = self.try_paths(
            |_, path| path.is_routed() && path.routes().any(|(_, route)| route.has_frames()),
            |this| this.send_path_frames(now, out.buffer),
        );
        let transmit = transmit.or_else(|| {
            self.try_paths(
                |_, path| path.can_send() && (path.standing.ping_due || path.space.probes > 0),
                |this| match this.path.standing.ping_due {
                    true => this.send_ping(now, out.buffer),
                    false => {
                        let bytes = u64::from(this.path.space.probes) * u64::from(BASE_MTU);
                        this.take_turn(out, Load::Shared, bytes)
                    }
                },
            )
        });
        transmit.or_else(|| {
            let id = self.all_paths_mut().find_map(|path| {
                (path.works() && path.mtu_probe_size(now).is_some()).then_some(path.id)
            })?;
            self.with_path(id, |this| this.send_mtu_probe(now, out.buffer))?
        })
    }

    /// A probe that carries nothing which could be stuck with it.
    fn send_ping(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        self.prepare_path(now);
        let standing = &mut self.path.standing;
        (standing.ping_due, standing.checked_at) = (false, now);
        if !standing.stalled {
            standing.unanswered_since.get_or_insert(now);
        }
        self.send_lone_packet(now, buffer, Self::push_probe)
    }

    fn send_data(&mut self, out: &mut Outlet<'_>) -> Option<Transmit> {
        // Each path that holds data back sets its pacing timer again below.
        self.all_paths_mut()
            .for_each(|path| path.link.release_at = None);
        let shared = self.streams.shared_priority();
        // Or pinned data would take all the room that shared data is waiting to have.
        let run = if shared.is_some() { MIN_RUN } else { 0 };
        let goes_first = |this: &Self, path: &Path| {
            let pinned = this.streams.pinned_priority(path.id);
            pinned.is_some()
                && (pinned > shared || (pinned == shared && !path.standing.pinned_went_last))
        };
        let has_pinned = |this: &Self, path: &Path| this.streams.pinned_priority(path.id).is_some();
        let has_copies = |_: &Self, path: &Path| !path.standing.copies.is_empty();
        let transmit = self
            .try_paths(goes_first, |this| this.send_own(out, Load::Pinned, run))
            .or_else(|| self.try_paths(has_copies, |this| this.send_own(out, Load::Copies, 0)))
            .or_else(|| self.send_shared(out))
            .or_else(|| self.try_paths(has_pinned, |this| this.send_own(out, Load::Pinned, run)));
        if transmit.is_none() {
            let open = self.all_paths_mut().filter(|path| path.is_open());
            open.for_each(|path| path.link.on_idle_unless_held(out.now));
        }
        transmit
    }

    /// Sends what only the path in hand may.
    fn send_own(&mut self, out: &mut Outlet<'_>, load: Load, run: u64) -> Option<Transmit> {
        let room = self.path.room(out.now, run);
        (room > 0).then(|| self.take_turn(out, load, room))?
    }

    fn send_shared(&mut self, out: &mut Outlet<'_>) -> Option<Transmit> {
        let now = out.now;
        let datagrams = match self.has_datagram(now, u16::MAX) {
            true => self.outgoing_datagrams.cost() as u64,
            false => 0,
        };
        let waiting = (self.streams.waiting() + datagrams).max(self.has_signals().into());
        let has_company = self.all_paths().filter(|path| path.works()).count() > 1;
        if waiting == 0 {
            return has_company.then(|| self.send_hedge(out))?;
        }
        let run = if has_company { MIN_RUN.min(waiting) } else { 0 };
        self.survey(|path| path.room(now, run));
        let multipath = self.multipath.as_mut()?;
        let burst = multipath.scheduler.pick(&multipath.views, waiting);
        #[cfg(feature = "extension")]
        let burst = self.choose_path(burst, waiting);
        let (burst, multipath) = (burst?, self.multipath.as_ref()?);
        let room = multipath
            .views
            .iter()
            .find(|view| view.id == burst.path)?
            .room;
        let bytes = Some(burst.bytes.min(room)).filter(|bytes| *bytes > 0)?;
        self.with_path(burst.path, |this| {
            this.send_burst(out, Burst { bytes, ..burst })
        })?
    }

    /// Fills in what the scheduler sees.
    fn survey(&mut self, mut room: impl FnMut(&mut Path) -> u64) {
        let Some(multipath) = &mut self.multipath else {
            return;
        };
        let paths = std::iter::once(&mut self.path).chain(&mut multipath.others);
        let views = paths.filter(|path| path.is_open()).map(|path| PathView {
            id: path.id,
            status: path.standing.status(),
            health: match path.health() {
                PathHealth::Working if !path.works() => PathHealth::Failing,
                health => health,
            },
            rtt: path.link.rtt.smoothed,
            min_rtt: path.link.rtt.min,
            window: path.link.window(),
            in_flight: path.link.in_flight,
            room: room(path),
        });
        multipath.views.clear();
        multipath.views.extend(views);
        multipath.views.sort_unstable_by_key(|view| view.id);
    }

    fn send_burst(&mut self, out: &mut Outlet<'_>, burst: Burst) -> Option<Transmit> {
        let first = self.path.space.sent.next_number();
        let transmit = self.take_turn(out, Load::Shared, burst.bytes)?;
        if burst.duplicate {
            let (sent, status) = (&mut self.path.space.sent, self.path.standing.status());
            sent.copy_out(first, u64::MAX, &mut self.settled);
            let others = self.multipath.as_mut()?.others.iter_mut();
            for path in others.filter(|path| path.works() && path.standing.status() == status) {
                queue_copies(path, &self.settled.frames);
            }
            self.settled.frames.clear();
        }
        Some(transmit)
    }

    /// With nothing else to send, repeats on a fast path what a slow one has in flight.
    fn send_hedge(&mut self, out: &mut Outlet<'_>) -> Option<Transmit> {
        self.survey(|path| path.link.room());
        for at in 0..self.multipath.as_ref()?.views.len() {
            let slow = self.multipath.as_ref()?.views[at];
            if !self.find_path(slow.id)?.space.sent.has_uncopied() {
                continue;
            }
            let multipath = self.multipath.as_mut()?;
            let fast = multipath.scheduler.hedge(&multipath.views, &slow);
            if let Some(transmit) = fast.and_then(|fast| self.send_copies(out, slow.id, fast)) {
                return Some(transmit);
            }
        }
        None
    }

    fn send_copies(&mut self, out: &mut Outlet<'_>, from: PathId, to: PathId) -> Option<Transmit> {
        // Some of the data may have been acknowledged on another path, and yield nothing.
        while from != to && self.find_path(from)?.space.sent.has_uncopied() {
            let room = self
                .path_mut(to)
                .filter(|path| path.works())?
                .room(out.now, 0);
            if room == 0 {
                break;
            }
            let mut settled = mem::take(&mut self.settled);
            self.path_mut(from)?
                .space
                .sent
                .copy_out(0, room, &mut settled);
            queue_copies(self.path_mut(to)?, &settled.frames);
            settled.frames.clear();
            self.settled = settled;
            let transmit = self.with_path(to, |this| this.take_turn(out, Load::Copies, room))?;
            if transmit.is_some() {
                return transmit;
            }
        }
        None
    }

    /// An acknowledgement returns by the path that it is about, so that round trips are that
    /// path's own. If that path is in doubt, another carries it too (RFC 10069 §5.4).
    fn send_acks(&mut self, out: &mut Outlet<'_>) -> Option<Transmit> {
        let now = out.now;
        let is_due = |path: &Path| {
            path.space
                .received
                .ack_deadline()
                .is_some_and(|at| at <= now)
        };
        let transmit = self.try_paths(
            |_, path| is_due(path) && path.can_send(),
            |this| this.take_turn(out, Load::Shared, 0),
        );
        transmit.or_else(|| {
            let stranded = |path: &&Path| path.standing.ack_elsewhere || is_due(path);
            let mut paths = self.all_paths().filter(stranded);
            let (id, carrier) =
                paths.find_map(|path| Some((path.id, self.ack_carrier(path)?.id)))?;
            drop(paths);
            let fill = |this: &mut Self, builder: &mut Builder<'_>| {
                if let Some(path) = this.path_mut(id) {
                    path.standing.ack_elsewhere = false;
                    push_ack_of(
                        &mut path.space.received,
                        Some(id),
                        now,
                        builder,
                        builder.room(),
                    );
                }
            };
            self.with_path(carrier, |this| this.send_lone_packet(now, out.buffer, fill))?
        })
    }

    fn take_turn(&mut self, out: &mut Outlet<'_>, load: Load, bytes: u64) -> Option<Transmit> {
        self.prepare_path(out.now);
        self.multipath.as_mut()?.turn = Turn { load, bytes };
        let (first, in_flight) = (self.path.space.sent.next_number(), self.path.link.in_flight);
        let transmit = self.send_batch(out.now, out.buffer, out.max_segments);
        self.multipath.as_mut()?.turn = Turn::default();
        if self.path.link.in_flight > in_flight {
            self.path.standing.unanswered_since.get_or_insert(out.now);
            self.path.standing.pinned_went_last = load == Load::Pinned;
        }
        if load != Load::Shared {
            self.path
                .space
                .sent
                .copy_out(first, u64::MAX, &mut self.settled);
            self.settled.frames.clear();
        }
        transmit
    }

    /// Fills a packet of a turn that is not for shared data.
    pub(super) fn fill_own(&mut self, builder: &mut Builder<'_>, load: Load) {
        let sink = &mut StreamSink {
            builder,
            sent: &mut self.path.space.sent,
            strict: self.streams.is_strict(),
        };
        if load == Load::Pinned {
            return self.streams.write_pinned(self.path.id, sink);
        }
        let copies = &mut self.path.standing.copies;
        while copies
            .pop_front_if(|chunk| self.streams.write_copy(chunk, sink))
            .is_some()
        {}
    }

    /// Our close goes on every open path, since any of them may have just failed.
    pub(super) fn send_farewells(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        if let Some(farewell) = self.lifecycle.take_farewell() {
            let any_open = self.path.is_open();
            let carries = |path: &&Path| path.is_open() || (!any_open && path.id == self.path.id);
            let due = self
                .all_paths()
                .filter(carries)
                .map(|path| (path.id, farewell.clone()));
            let due = due.collect();
            self.multipath.as_mut()?.farewells = due;
        }
        loop {
            let (id, farewell) = self.multipath.as_mut()?.farewells.pop()?;
            let sent = self.with_path(id, |this| this.send_coalesced(now, buffer, Some(&farewell)));
            if let Some(transmit) = sent.flatten() {
                return Some(transmit);
            }
        }
    }
}

fn queue_copies(path: &mut Path, frames: &[SentFrame]) {
    let chunks = frames.iter().filter_map(|frame| match frame {
        SentFrame::Stream(chunk) => Some(*chunk),
        _ => None,
    });
    crate::scheduler::add_copies(&mut path.standing.copies, chunks);
}
