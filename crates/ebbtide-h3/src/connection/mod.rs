//! What the requests of one connection share, and the tasks that keep it.
//!
//! Each request reads and writes its own QUIC stream directly. It takes a short lock here to
//! compress or decompress fields. None of these locks is taken while another is held.

mod compression;
mod control;
mod driver;
mod outbox;

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::BytesMut;
use ebbtide::{ConnectionError, Side};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use self::{
    compression::{Compressor, Decompressor},
    outbox::Outbox,
};
use crate::{
    Code, Config, Error, ErrorKind, Priority, QpackStats,
    error::Violation,
    frame, limits, lock,
    qpack::FieldRef,
    settings::{self, Settings},
    stream::Exchange,
};

// Unidirectional stream types: RFC 9114 section 6.2 and RFC 9204 section 4.2.
const CONTROL_STREAM: u64 = 0x00;
const PUSH_STREAM: u64 = 0x01;
const ENCODER_STREAM: u64 = 0x02;
const DECODER_STREAM: u64 = 0x03;

/// Counters of one HTTP/3 connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Request streams opened.
    pub requests: u64,
    /// Compression of the fields sent.
    pub encoder: QpackStats,
    /// Compression of the fields received.
    pub decoder: QpackStats,
}

pub(crate) struct Shared {
    pub(crate) quic: ebbtide::Connection,
    pub(crate) side: Side,
    pub(crate) config: Config,
    pub(crate) peer_settings: OnceLock<Settings>,
    control: Mutex<Outbox>,
    compressor: Mutex<Compressor>,
    decompressor: Mutex<Decompressor>,
    requests: Mutex<Requests>,
    /// Whether content may still be on its way to the peer after its request has ended here.
    sent_content: AtomicBool,
    violation: OnceLock<Violation>,
    /// Set once the connection has closed and its control and QPACK streams have been read out.
    ended: OnceLock<Error>,
    /// Signals settings, the start and the end of draining, and `ended`.
    changed: Notify,
}

#[derive(Default)]
struct Requests {
    active: FxHashMap<u64, Weak<Exchange>>,
    /// Updates that overtook their request.
    early_priorities: BTreeMap<u64, Priority>,
    /// The stream ID after the highest seen.
    next_id: u64,
    count: u64,
    /// No new requests start, and the connection closes when `active` is empty.
    draining: bool,
}

impl Requests {
    /// Keeps an update for a request yet to come. The furthest ahead is the first to be dropped.
    fn hold_priority(&mut self, id: u64, priority: Priority) {
        self.early_priorities.insert(id, priority);
        if self.early_priorities.len() > limits::EARLY_PRIORITIES {
            self.early_priorities.pop_last();
        }
    }
}

impl Shared {
    /// Starts HTTP/3 on `quic`. It runs until the connection closes or has drained.
    pub(crate) fn start(quic: ebbtide::Connection, config: Config) -> Arc<Self> {
        let side = quic.side();
        let mut control = Outbox::new(CONTROL_STREAM);
        settings::put_frame(&mut control.queued, &config, side);
        // Request streams are left ungreased: some servers refuse a request over it.
        if config.grease {
            frame::put_frame(&mut control.queued, frame::reserved_identifier(), &[]);
        }
        let shared = Arc::new(Self {
            quic,
            side,
            peer_settings: OnceLock::new(),
            control: Mutex::new(control),
            compressor: Mutex::new(Compressor::new()),
            decompressor: Mutex::new(Decompressor::new(&config)),
            requests: Mutex::default(),
            sent_content: AtomicBool::new(false),
            violation: OnceLock::new(),
            ended: OnceLock::new(),
            changed: Notify::new(),
            config,
        });
        tokio::spawn(driver::run(shared.clone()));
        shared
    }

    pub(crate) fn stats(&self) -> Stats {
        let requests = lock(&self.requests).count;
        let encoder = lock(&self.compressor).encoder.stats();
        let decoder = lock(&self.decompressor).decoder.stats();
        Stats {
            requests,
            encoder,
            decoder,
        }
    }

    /// Closes the connection because the peer broke the protocol.
    pub(crate) fn fail(&self, violation: Violation) -> Error {
        if self.violation.set(violation).is_ok() {
            tracing::debug!(code = %violation.code, violation.reason, "closing the connection");
            self.quic
                .close(violation.code.into(), violation.reason.as_bytes());
        }
        violation.into()
    }

    /// Explains a closed connection.
    pub(crate) fn lost(&self, error: ConnectionError) -> Error {
        self.violation
            .get()
            .map_or_else(|| Error::lost(error), |&violation| violation.into())
    }

    pub(crate) async fn ended(&self) -> Error {
        self.wait_for(|| self.ended.get().cloned()).await
    }

    pub(crate) async fn settings(&self) -> Result<Settings, Error> {
        self.wait_for(|| match self.peer_settings.get() {
            Some(settings) => Some(Ok(*settings)),
            None => self.ended.get().cloned().map(Err),
        })
        .await
    }

    /// Refuses a section that the peer has said it would refuse.
    pub(crate) fn check_section_size(&self, fields: &[FieldRef<'_>]) -> Result<(), Error> {
        match self
            .peer_settings
            .get()
            .and_then(|settings| settings.max_field_section_size)
        {
            Some(limit) if fields.iter().map(FieldRef::size).sum::<u64>() > limit => Err(
                Error::new(ErrorKind::TooLarge, "the fields exceed the peer's limit"),
            ),
            _ => Ok(()),
        }
    }

    /// Records a new request, and returns the priority that came ahead of it.
    pub(crate) fn register(&self, exchange: &Arc<Exchange>) -> Option<Priority> {
        let mut requests = lock(&self.requests);
        requests
            .active
            .insert(exchange.id, Arc::downgrade(exchange));
        requests.next_id = requests.next_id.max(exchange.id + 4);
        requests.count += 1;
        requests.early_priorities.remove(&exchange.id)
    }

    pub(crate) fn unregister(&self, id: u64) {
        let mut requests = lock(&self.requests);
        requests.active.remove(&id);
        if requests.draining && requests.active.is_empty() {
            self.changed.notify_waiters();
        }
    }

    /// Notes a body or tunnel, whose end may still be in flight when its exchange is over.
    pub(crate) fn deliver_before_closing(&self) {
        self.sent_content.store(true, Ordering::Relaxed);
    }

    /// Lets the requests under way finish, and then closes the connection.
    pub(crate) fn drain(&self) {
        lock(&self.requests).draining = true;
        self.changed.notify_waiters();
    }

    pub(crate) fn is_draining(&self) -> bool {
        lock(&self.requests).draining
    }

    pub(crate) async fn draining(&self) {
        self.wait_for(|| self.is_draining().then_some(())).await;
    }

    pub(crate) fn send_goaway(&self, id: u64) {
        self.send_control(frame::GOAWAY, id, &[]);
    }

    pub(crate) fn send_priority_update(&self, id: u64, priority: Priority) {
        self.send_control(frame::PRIORITY_UPDATE, id, priority.to_string().as_bytes());
    }

    fn send_control(&self, kind: u64, id: u64, rest: &[u8]) {
        let mut payload = BytesMut::new();
        frame::put_varint(&mut payload, id);
        payload.extend_from_slice(rest);
        let mut control = lock(&self.control);
        frame::put_frame(&mut control.queued, kind, &payload);
        if let Err(violation) = control.flush_within_limit() {
            self.fail(violation);
        }
    }

    fn exchange(&self, id: u64) -> Option<Arc<Exchange>> {
        lock(&self.requests).active.get(&id)?.upgrade()
    }

    fn on_settings(&self, settings: Settings) {
        let capacity = self
            .config
            .qpack_table_capacity
            .min(limits::QPACK_ENCODER_CAPACITY);
        lock(&self.compressor).encoder.enable_table(
            capacity.into(),
            settings.qpack_max_table_capacity,
            settings.qpack_blocked_streams,
        );
        self.peer_settings.get_or_init(|| settings);
        self.changed.notify_waiters();
    }

    /// The server will not act on requests from `first_refused` on.
    fn on_goaway(&self, first_refused: u64) {
        self.drain();
        let refused: Vec<_> = (lock(&self.requests).active.iter())
            .filter(|(id, _)| **id >= first_refused)
            .filter_map(|(_, exchange)| exchange.upgrade())
            .collect();
        for exchange in refused {
            exchange.abort(Code::REQUEST_CANCELLED, Error::going_away());
        }
    }

    fn on_priority_update(&self, id: u64, priority: Priority) {
        let mut requests = lock(&self.requests);
        if id >= requests.next_id {
            return requests.hold_priority(id, priority);
        }
        drop(requests);
        if let Some(exchange) = self.exchange(id) {
            exchange.update_priority(|_| Some(priority));
        }
    }

    async fn wait_for<T>(&self, ready: impl Fn() -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(value) = ready() {
                return value;
            }
            changed.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_early_priorities_keeps_those_of_the_next_requests() {
        let limit = limits::EARLY_PRIORITIES as u64;
        let mut requests = Requests::default();
        for request in (0..4 * limit).rev().chain(0..4 * limit) {
            requests.hold_priority(4 * request, Priority::default());
        }
        let held = requests.early_priorities.into_keys();
        assert!(held.eq((0..limit).map(|request| 4 * request)));
    }
}
