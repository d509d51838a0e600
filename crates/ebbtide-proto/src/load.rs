//! What an endpoint's connections take up together, which all of its shards count in one place.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::limits::{BUFFER_MEMORY, HOARDING_TIME, UNRATIONED_SEND_BYTES};
use crate::{ConnectionStats, EndpointStats, ServerConfig, lock};

/// Memory is counted in whole pages, so that small messages touch no shared counter.
const PAGE: u64 = 4096;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Over {
    Udp,
    Tcp,
}

#[derive(Debug)]
pub(crate) struct Load {
    max_memory: u64,
    connections: AtomicU64,
    /// By [`Over`]. Each has the whole cap, so that a flood of one kind leaves the other alone.
    handshakes: [AtomicU64; 2],
    memory: AtomicU64,
    /// The counters; the rest is filled in on request.
    totals: Mutex<EndpointStats>,
}

impl Load {
    pub(crate) fn new(max_memory: u64) -> Arc<Self> {
        Arc::new(Self {
            max_memory,
            connections: AtomicU64::new(0),
            handshakes: Default::default(),
            memory: AtomicU64::new(0),
            totals: Mutex::default(),
        })
    }

    pub(crate) fn count(&self, counter: impl FnOnce(&mut EndpointStats) -> &mut u64) {
        *counter(&mut lock(&self.totals)) += 1;
    }

    pub(crate) fn stats(&self) -> EndpointStats {
        EndpointStats {
            connections: self.connections.load(Relaxed),
            handshakes: self.handshakes.iter().map(|it| it.load(Relaxed)).sum(),
            buffer_memory: self.memory.load(Relaxed),
            ..lock(&self.totals).clone()
        }
    }

    /// Whether forged addresses could soon take the last places (RFC 9000 §8.1.2).
    pub(crate) fn wants_retry(&self, config: &ServerConfig) -> bool {
        let threshold = (config.retry_above).unwrap_or(config.max_handshakes.div_ceil(4));
        let crowd = config.max_connections - config.max_connections / 4;
        self.handshakes[Over::Udp as usize].load(Relaxed) >= threshold
            || self.connections.load(Relaxed) >= crowd
    }

    /// A seat for a connection of our own, which no cap holds back.
    pub(crate) fn outgoing(self: &Arc<Self>) -> Seat {
        let mut seat = Seat::new(self.clone());
        seat.is_connection = take(&self.connections, u64::MAX);
        seat
    }

    /// A seat for a client's handshake, unless there are too many.
    pub(crate) fn incoming(self: &Arc<Self>, over: Over, config: &ServerConfig) -> Option<Seat> {
        take(&self.handshakes[over as usize], config.max_handshakes).then(|| {
            let mut seat = Seat::new(self.clone());
            seat.handshake = Some(over);
            seat
        })
    }

    fn share(&self, of: u64) -> u64 {
        of / self.connections.load(Relaxed).max(1)
    }
}

fn take(count: &AtomicU64, limit: u64) -> bool {
    let next = |count: u64| (count < limit).then(|| count + 1);
    count.fetch_update(Relaxed, Relaxed, next).is_ok()
}

/// One connection's part of the load. Dropping it gives that back.
#[derive(Debug)]
pub(crate) struct Seat {
    load: Arc<Load>,
    is_connection: bool,
    /// Present until a client's handshake completes.
    handshake: Option<Over>,
    /// Whether a write has been cut short since memory last was plentiful.
    is_rationed: bool,
    memory: u64,
    /// Since when it has held more than its share while memory was scarce.
    hoarding_since: Option<Instant>,
    reported: Option<Box<Traffic>>,
}

type Traffic = [u64; 7];

/// What an endpoint's memory means for one connection.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Pressure {
    Unchanged,
    /// Writers that were held back may go on.
    Eased,
    /// The memory is running out, and this connection holds more than its share.
    Excess,
}

impl Seat {
    fn new(load: Arc<Load>) -> Self {
        Self {
            load,
            is_connection: false,
            handshake: None,
            hoarding_since: None,
            is_rationed: false,
            memory: 0,
            reported: None,
        }
    }

    /// Makes a handshake a connection too, if there is room for one.
    pub(crate) fn admit(&mut self, config: &ServerConfig) -> bool {
        let load = &self.load;
        self.is_connection = load.memory.load(Relaxed) <= load.max_memory
            && take(&load.connections, config.max_connections);
        self.is_connection
    }

    #[inline]
    pub(crate) fn is_handshake(&self) -> bool {
        self.handshake.is_some()
    }

    /// Whether only time can show what other connections have taken or freed.
    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_rationed || self.hoarding_since.is_some()
    }

    pub(crate) fn on_established(&mut self, resumed: bool) {
        if self.end_handshake() {
            let mut totals = lock(&self.load.totals);
            totals.accepted += 1;
            totals.resumed += u64::from(resumed);
        }
    }

    pub(crate) fn on_refused(&mut self) {
        self.load.count(|totals| &mut totals.refused);
        self.release();
    }

    /// How much of `wanted` a sender that has `held` bytes unacknowledged may add.
    ///
    /// Half of the memory goes to whoever comes first. After that each sender has its share of what
    /// is left of the third quarter, so peers that never read neither stop the others nor reach the cap.
    #[inline]
    pub(crate) fn ration(&mut self, held: u64, wanted: u64) -> u64 {
        if held.saturating_add(wanted) <= UNRATIONED_SEND_BYTES {
            return wanted;
        }
        let load = &self.load;
        let (used, quarter) = (load.memory.load(Relaxed), load.max_memory / 4);
        let spare = (2 * quarter).saturating_sub(used);
        if wanted <= spare {
            return wanted;
        }
        self.is_rationed = true;
        let share = load
            .share((3 * quarter + held).saturating_sub(used))
            .max(UNRATIONED_SEND_BYTES);
        spare.max(share.saturating_sub(held)).min(wanted)
    }

    /// Counts a write at once, since many connections may write before any is next driven.
    #[inline]
    pub(crate) fn on_written(&mut self, bytes: u64) {
        self.charge(self.memory + bytes / PAGE * PAGE);
    }

    /// Records all that the connection's buffers now hold.
    #[inline]
    pub(crate) fn hold(&mut self, now: Instant, bytes: u64) -> Pressure {
        self.charge(bytes / PAGE * PAGE);
        let used = self.load.memory.load(Relaxed);
        if used < self.load.max_memory / 2 && !self.is_waiting() {
            return Pressure::Unchanged;
        }
        self.judge(now, used)
    }

    /// Those that sit on more than their share go before the cap is reached, so that it does not
    /// fall on whoever happens to be receiving then.
    #[cold]
    fn judge(&mut self, now: Instant, used: u64) -> Pressure {
        let max = self.load.max_memory;
        let scarce = max - max / 8;
        if used > scarce && self.memory > self.load.share(scarce) {
            let since = *self.hoarding_since.get_or_insert(now);
            if used > max || now >= since + HOARDING_TIME {
                return Pressure::Excess;
            }
        } else {
            self.hoarding_since = None;
        }
        match used < max / 2 && std::mem::take(&mut self.is_rationed) {
            true => Pressure::Eased,
            false => Pressure::Unchanged,
        }
    }

    /// Its buffers go with its handles, and no other connection need end meanwhile.
    pub(crate) fn on_shed(&mut self, was_open: bool) {
        lock(&self.load.totals).shed += u64::from(was_open);
        self.release();
    }

    #[inline]
    fn charge(&mut self, memory: u64) {
        if memory != self.memory && self.is_connection {
            let change = memory.wrapping_sub(std::mem::replace(&mut self.memory, memory));
            self.load.memory.fetch_add(change, Relaxed);
        }
    }

    /// Adds to the endpoint's totals what the connection has moved since the last report.
    pub(crate) fn report(&mut self, stats: &ConnectionStats) {
        let totals = &mut *lock(&self.load.totals);
        let figures = [
            (&mut totals.stream_bytes_sent, stats.stream_bytes_sent),
            (&mut totals.stream_bytes_resent, stats.stream_bytes_resent),
            (
                &mut totals.stream_bytes_received,
                stats.stream_bytes_received,
            ),
            (&mut totals.packets_sent, stats.packets_sent),
            (&mut totals.packets_received, stats.packets_received),
            (&mut totals.packets_lost, stats.packets_lost),
            (&mut totals.migrations, stats.migrations),
        ];
        let reported = self.reported.get_or_insert_default();
        for ((total, figure), reported) in figures.into_iter().zip(reported.iter_mut()) {
            *total += figure.saturating_sub(*reported);
            *reported = figure.max(*reported);
        }
    }

    /// Gives everything back, for a connection that has ended.
    pub(crate) fn leave(&mut self, stats: &ConnectionStats) {
        self.report(stats);
        if self.is_handshake() {
            self.load.count(|totals| &mut totals.failed_handshakes);
        }
        self.release();
    }

    fn release(&mut self) {
        self.charge(0);
        self.end_handshake();
        if std::mem::take(&mut self.is_connection) {
            self.load.connections.fetch_sub(1, Relaxed);
        }
    }

    fn end_handshake(&mut self) -> bool {
        let count = |over| self.load.handshakes[over as usize].fetch_sub(1, Relaxed);
        self.handshake.take().map(count).is_some()
    }
}

impl Default for Seat {
    /// For a connection that shares nothing.
    fn default() -> Self {
        Load::new(BUFFER_MEMORY).outgoing()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.release();
    }
}
