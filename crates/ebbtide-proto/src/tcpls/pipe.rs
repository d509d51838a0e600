//! One TCP connection of a session, and the path that it serves.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::frame::{Frame, Join, Place};
use super::ledger::{Ledger, Receipts};
use super::{PathDetails, SocketId, TcpInfo};
use crate::crypto::channel::Channel;
use crate::recovery::rtt::Rtt;
use crate::tuning::{BURST_BYTES, BURST_TIME};
use crate::wire::frame::Chunk;
use crate::wire::params::Params;
use crate::{Addresses, ConnectionStats, PathClosure, PathHealth, PathId, PathStats, PathStatus};

pub(super) struct Pipe {
    pub(super) socket: SocketId,
    pub(super) tls: Channel,
    pub(super) stage: Stage,
    /// What both ends call it: 0 for a session's first, and otherwise the number of its token.
    pub(super) number: Option<u64>,
    /// Whether its socket takes nothing for now.
    pub(super) blocked: bool,
    pub(super) sent: Ledger,
    pub(super) received: Receipts,
    /// Where the next record's data will belong, as far as the records before it have said.
    pub(super) expected: Option<Place>,
    /// The same, as the peer sees it.
    pub(super) promised: Option<Place>,
    /// Data sent on another connection, to be repeated on this one.
    pub(super) copies: VecDeque<Chunk>,
    /// Stream bytes sent since we last asked for an acknowledgement.
    pub(super) unasked: u64,
    /// From sealing a record to its acknowledgement, so with the time in both kernels' queues.
    pub(super) rtt: Rtt,
    pub(super) heard: Instant,
    pub(super) spoke: Instant,
    pub(super) pinged: Instant,
    pub(super) ping_due: bool,
    pub(super) measured: Option<Instant>,
    /// A report to send, and whether it answers an echo.
    pub(super) report_due: Option<bool>,
    pub(super) echo: Echo,
    /// Whether our kernel has given its view, and whether that has been compared with the peer's.
    pub(super) has_own_view: bool,
    pub(super) inspected: bool,
    pub(super) drain_sent: bool,
    pub(super) drain_received: bool,
    /// The server's limits on this connection, which its tickets are good for.
    pub(super) server_params: Option<Box<Params>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// A client's first connection, until the server's settings arrive.
    Opening,
    /// A client's later one, until the server's proof arrives. Holds our claim once that is sent.
    Joining(Option<Join>),
    Open,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Echo {
    Idle,
    Due,
    Sent(Instant),
}

impl Pipe {
    pub(super) fn new(
        now: Instant,
        socket: SocketId,
        tls: Channel,
        stage: Stage,
        rtt: Duration,
    ) -> Box<Self> {
        Box::new(Self {
            socket,
            tls,
            stage,
            number: None,
            blocked: false,
            sent: Ledger::default(),
            received: Receipts::default(),
            expected: None,
            promised: None,
            copies: VecDeque::new(),
            unasked: 0,
            rtt: Rtt::new(rtt),
            heard: now,
            spoke: now,
            pinged: now,
            ping_due: false,
            measured: None,
            report_due: None,
            echo: Echo::Idle,
            has_own_view: false,
            inspected: false,
            drain_sent: false,
            drain_received: false,
            server_params: None,
        })
    }

    /// Queues a record with one frame, which needs no acknowledgement.
    pub(super) fn say(&mut self, frame: &Frame<'_>) {
        self.tls.write(&frame.to_bytes());
        self.sent.records += 1;
    }

    /// Whether data that the streams have freed may yet be lost with this connection. Plain TLS
    /// can know only whether the socket has taken it.
    pub(super) fn is_unconfirmed(&self, is_plain: bool) -> bool {
        self.sent.has_unkept() || (is_plain && (self.blocked || !self.tls.output.is_empty()))
    }

    pub(super) fn add_stats(&self, stats: &mut ConnectionStats) {
        stats.packets_sent += self.sent.records;
        stats.packets_received += self.received.records;
        stats.key_updates += self.tls.key_updates;
    }

    /// Moves as many of the queued records as fit to `out`, and returns how many bytes that was.
    pub(super) fn flush(&mut self, out: &mut [u8]) -> usize {
        let len = self.tls.output.len().min(out.len());
        if len > 0 {
            out[..len].copy_from_slice(&self.tls.output[..len]);
            self.tls.output = self.tls.output.split_off(len);
        }
        len
    }
}

/// A pair of addresses, served by one TCP connection after another.
pub(super) struct Path {
    pub(super) id: PathId,
    /// Where a client binds and connects.
    pub(super) route: Addresses,
    /// The ends of the latest connection.
    pub(super) addresses: Addresses,
    pub(super) link: Link,
    pub(super) status: PathStatus,
    pub(super) peer_status: PathStatus,
    /// Whether any connection has ever joined.
    pub(super) validated: bool,
    /// Set while it drains.
    pub(super) closure: Option<PathClosure>,
    /// Connections in a row that failed to join, and how many of the last were refused.
    pub(super) failures: u32,
    pub(super) refusals: u32,
    pub(super) details: PathDetails,
    pub(super) bytes_sent: u64,
    pub(super) bytes_received: u64,
}

pub(super) enum Link {
    /// A client tries again at this time.
    Down(Option<Instant>),
    Dialing(SocketId, Instant),
    Up(Box<Pipe>),
}

impl Path {
    pub(super) fn new(id: PathId, route: Addresses, link: Link) -> Self {
        Self {
            id,
            route,
            addresses: route,
            link,
            status: PathStatus::Available,
            peer_status: PathStatus::Available,
            validated: false,
            closure: None,
            failures: 0,
            refusals: 0,
            details: PathDetails::default(),
            bytes_sent: 0,
            bytes_received: 0,
        }
    }

    #[inline]
    pub(super) fn pipe(&self) -> Option<&Pipe> {
        match &self.link {
            Link::Up(pipe) => Some(pipe),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn pipe_mut(&mut self) -> Option<&mut Pipe> {
        match &mut self.link {
            Link::Up(pipe) => Some(pipe),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn open_pipe(&self) -> Option<&Pipe> {
        self.pipe().filter(|pipe| pipe.stage == Stage::Open)
    }

    #[inline]
    pub(super) fn socket(&self) -> Option<SocketId> {
        match &self.link {
            Link::Down(_) => None,
            Link::Dialing(socket, _) => Some(*socket),
            Link::Up(pipe) => Some(pipe.socket),
        }
    }

    /// Whether it may be given new data.
    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        self.closure.is_none() && self.open_pipe().is_some()
    }

    pub(super) fn health(&self) -> PathHealth {
        match (self.open_pipe(), self.validated) {
            (Some(_), _) => PathHealth::Working,
            (None, true) => PathHealth::Failing,
            (None, false) => PathHealth::Validating,
        }
    }

    #[inline]
    pub(super) fn joint_status(&self) -> PathStatus {
        match self.status {
            PathStatus::Available => self.peer_status,
            backup => backup,
        }
    }

    /// The smoothed and the least round-trip time: the kernel's, which no queue of ours inflates,
    /// or else our own.
    pub(super) fn rtts(&self) -> [Duration; 2] {
        let TcpInfo { rtt, min_rtt, .. } = self.details.tcp;
        match self.pipe() {
            Some(pipe) if rtt.is_zero() => [pipe.rtt.smoothed, pipe.rtt.min],
            _ => [rtt, min_rtt],
        }
    }

    /// How much to commit to it at a time: what it sends in a few milliseconds.
    pub(super) fn burst(&self) -> usize {
        let TcpInfo {
            rtt,
            congestion_window,
            ..
        } = self.details.tcp;
        if rtt.is_zero() || congestion_window == 0 {
            return *BURST_BYTES.end();
        }
        let bytes = congestion_window as f64 * BURST_TIME.div_duration_f64(rtt);
        (bytes as usize).clamp(*BURST_BYTES.start(), *BURST_BYTES.end())
    }

    pub(super) fn stats(&self) -> PathStats {
        let (tcp, [rtt, min_rtt]) = (&self.details.tcp, self.rtts());
        PathStats {
            id: self.id,
            status: self.joint_status(),
            health: self.health(),
            local: self.addresses.local,
            remote: self.addresses.remote,
            bytes_sent: self.bytes_sent,
            bytes_received: self.bytes_received,
            bytes_in_flight: self.pipe().map_or(0, |pipe| pipe.sent.in_flight),
            packets_lost: tcp.retransmissions.into(),
            rtt,
            min_rtt,
            congestion_window: tcp.congestion_window,
            mtu: tcp.segment_size.min(u16::MAX.into()) as u16,
            ecn: false,
        }
    }
}
