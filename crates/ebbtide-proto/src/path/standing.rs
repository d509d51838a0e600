//! Where a path stands in its connection: its phase, its health, and what it has to tell the peer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Path;
use super::ecn::EcnState;
use crate::limits::BASE_MTU;
use crate::tuning::MIN_SHORT_DATAGRAM;
use crate::wire::frame::{Chunk, Frame};
use crate::wire::multipath::PathFrame;
use crate::{PathHealth, PathStats, PathStatus, VarInt};

/// From this many probe timeouts in a row, a path counts as failing. Its probes are then small and
/// unmarked, in case it has started to drop others.
pub(crate) const CAUTIOUS_PROBES: u32 = 2;

/// The life of a path ID (RFC 10069 §3).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It has connection IDs at most.
    Unused,
    /// It has addresses, and waits until each end has a connection ID of the other's.
    Requested {
        deadline: Instant,
    },
    Validating {
        deadline: Instant,
    },
    Open,
    /// It takes stray packets, and sends nothing.
    Abandoned {
        code: VarInt,
        /// Whether the peer has acknowledged our PATH_ABANDON.
        delivered: bool,
        /// Set by the peer's.
        keep_until: Option<Instant>,
    },
}

#[derive(Debug)]
pub(crate) struct Standing {
    pub(crate) phase: Phase,
    /// Each end's wish, and its sequence number.
    pub(crate) our_status: (PathStatus, u64),
    pub(crate) peer_status: Option<(PathStatus, u64)>,
    pub(crate) status_due: bool,
    pub(crate) abandon_due: bool,
    pub(crate) ping_due: bool,
    /// Whether the newest ACK should be repeated on a path that works.
    pub(crate) ack_elsewhere: bool,
    /// Whether an acknowledgement is so late that the data has gone to other paths.
    pub(crate) stalled: bool,
    /// When the oldest packet left that the peer has yet to report on, unless it was resent.
    pub(crate) unanswered_since: Option<Instant>,
    /// The last sign of life, or the last attempt to get one.
    pub(crate) checked_at: Instant,
    /// What the application was last told.
    pub(crate) reported: PathHealth,
    /// Data that is in flight elsewhere, to send here too.
    pub(crate) copies: VecDeque<Chunk>,
    /// Whether the last burst was of pinned streams, which take turns with the others.
    pub(crate) pinned_went_last: bool,
}

/// A frame about one path, which any path may carry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    NewId(u64),
    RetireId(u64),
    Status(u64),
    Abandon,
}

impl Standing {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Open,
            our_status: (PathStatus::Available, 0),
            peer_status: None,
            status_due: false,
            abandon_due: false,
            ping_due: false,
            ack_elsewhere: false,
            stalled: false,
            unanswered_since: None,
            checked_at: now,
            reported: PathHealth::Working,
            copies: VecDeque::new(),
            pinned_went_last: false,
        }
    }

    pub(crate) fn status(&self) -> PathStatus {
        match self.peer_status {
            Some((PathStatus::Backup, _)) => PathStatus::Backup,
            _ => self.our_status.0,
        }
    }

    pub(crate) fn set_status(&mut self, status: PathStatus) {
        if status != self.our_status.0 {
            (self.our_status, self.status_due) = ((status, self.our_status.1 + 1), true);
        }
    }
}

impl Path {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.standing.phase == Phase::Open
    }

    /// Whether it is open or about to be.
    pub(crate) fn is_live(&self) -> bool {
        !matches!(self.standing.phase, Phase::Unused | Phase::Abandoned { .. })
    }

    /// Whether it has addresses and a connection ID to send to.
    #[inline]
    pub(crate) fn is_routed(&self) -> bool {
        matches!(self.standing.phase, Phase::Validating { .. } | Phase::Open)
    }

    pub(crate) fn can_send(&self) -> bool {
        self.is_routed() && self.route.send_budget() >= MIN_SHORT_DATAGRAM
    }

    /// Whether data may be entrusted to it.
    pub(crate) fn works(&self) -> bool {
        self.health() == PathHealth::Working && !self.standing.stalled
    }

    pub(crate) fn health(&self) -> PathHealth {
        if !self.is_open() || !self.route.validated {
            PathHealth::Validating
        } else if self.pto_count >= CAUTIOUS_PROBES {
            PathHealth::Failing
        } else {
            PathHealth::Working
        }
    }

    /// The size to fill packets to.
    #[inline]
    pub(crate) fn packet_size(&self) -> u16 {
        match self.pto_count >= CAUTIOUS_PROBES {
            true => BASE_MTU,
            false => self.link.mtu.usable(),
        }
    }

    /// How long a packet may go unanswered, besides the peer's delay. Unlike a probe timeout this
    /// runs from the oldest packet, so under load it notices silence a round trip sooner.
    pub(crate) fn answer_time(&self) -> Duration {
        let rtt = &self.link.rtt;
        rtt.smoothed.max(rtt.latest) + (4 * rtt.variation).max(rtt.smoothed / 4)
    }

    #[inline]
    pub(crate) fn has_signal(&self) -> bool {
        self.local_ids.has_announcement()
            || self.remote_ids.next_retirement().is_some()
            || self.standing.status_due
            || self.standing.abandon_due
    }

    /// The next signal and its frame, in RFC 9000's form unless it is to name the path.
    pub(crate) fn next_signal(&self, named: bool) -> Option<(Signal, Frame<'static>)> {
        let framed = |frame| Frame::Path(self.id.into(), frame);
        let standing = &self.standing;
        if let (Phase::Abandoned { code, .. }, true) = (standing.phase, standing.abandon_due) {
            return Some((Signal::Abandon, framed(PathFrame::Abandon(code))));
        }
        if standing.status_due {
            let (status, sequence) = standing.our_status;
            let frame = framed(PathFrame::Status(status, sequence));
            return Some((Signal::Status(sequence), frame));
        }
        if let Some(new) = self.local_ids.next_announcement() {
            let frame = match named {
                true => framed(PathFrame::NewConnectionId(new)),
                false => Frame::NewConnectionId(new),
            };
            return Some((Signal::NewId(new.sequence), frame));
        }
        let sequence = self.remote_ids.next_retirement()?;
        let frame = match named {
            true => framed(PathFrame::RetireConnectionId(sequence)),
            false => Frame::RetireConnectionId(sequence),
        };
        Some((Signal::RetireId(sequence), frame))
    }

    pub(crate) fn on_signal_sent(&mut self, signal: Signal) {
        match signal {
            Signal::NewId(_) => self.local_ids.on_announced(),
            Signal::RetireId(_) => self.remote_ids.on_retirement_sent(),
            Signal::Status(_) => self.standing.status_due = false,
            Signal::Abandon => self.standing.abandon_due = false,
        }
    }

    pub(crate) fn on_signal_acked(&mut self, signal: Signal) {
        match (signal, &mut self.standing.phase) {
            (Signal::NewId(_), _) => self.local_ids.peer_has_one = true,
            (Signal::RetireId(sequence), _) => self.remote_ids.on_retirement_acked(sequence),
            (Signal::Abandon, Phase::Abandoned { delivered, .. }) => *delivered = true,
            (Signal::Abandon | Signal::Status(_), _) => {}
        }
    }

    pub(crate) fn on_signal_lost(&mut self, signal: Signal) {
        let standing = &mut self.standing;
        match (signal, standing.phase) {
            (Signal::Abandon, Phase::Abandoned { delivered, .. }) => {
                standing.abandon_due = !delivered;
            }
            (Signal::Abandon, _) | (_, Phase::Abandoned { .. }) => {}
            (Signal::NewId(sequence), _) => self.local_ids.on_announcement_lost(sequence),
            (Signal::RetireId(sequence), _) => self.remote_ids.on_retirement_lost(sequence),
            (Signal::Status(sequence), _) => {
                standing.status_due |= sequence == standing.our_status.1;
            }
        }
    }

    /// Stops all sending, and retires the peer's connection IDs without a word (RFC 10069 §3.4).
    pub(crate) fn abandon(&mut self, code: VarInt) {
        self.standing = Standing {
            phase: Phase::Abandoned {
                code,
                delivered: false,
                keep_until: None,
            },
            abandon_due: true,
            ..Standing::new(self.standing.checked_at)
        };
        self.alternates
            .iter_mut()
            .for_each(|route| route.wanted = false);
        self.local_ids.stop_issuing();
        self.remote_ids.forget();
    }

    pub(crate) fn stats(&self) -> PathStats {
        let Self { route, link, .. } = self;
        let mut local = route.addresses.local;
        local.set_ip(route.reached_at);
        PathStats {
            id: self.id,
            status: self.standing.status(),
            health: self.health(),
            local,
            remote: route.addresses.remote,
            bytes_sent: self.bytes_sent,
            bytes_received: self.bytes_received,
            packets_lost: self.packets_lost,
            rtt: link.rtt.smoothed,
            min_rtt: link.rtt.min,
            congestion_window: link.window(),
            bytes_in_flight: link.in_flight,
            mtu: link.mtu.confirmed(),
            ecn: link.ecn == EcnState::Capable,
        }
    }
}
