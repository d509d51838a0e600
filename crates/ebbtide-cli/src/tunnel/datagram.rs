//! UDP payloads and IP packets on a tunnel: HTTP datagrams with context ID 0 (RFC 9298, section 5;
//! RFC 9484, section 6).
//!
//! Over several paths, two Ebbtide ends use a context that numbers the payloads, to keep their order.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use ebbtide::{Connection, PathStats};
use ebbtide_h3::internal::take_varint;
use ebbtide_h3::{
    Capsule, CapsuleReceiver, CapsuleSender, Code, DatagramSender, Error, ErrorKind, Tunnel,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::sleep_until;

use super::order::{self, Order};
use super::{Dropped, Status};
use crate::{limits, tuning};

const PLAIN: u8 = 0;
/// A context whose payloads follow a 16-bit number.
const NUMBERED: u8 = 2;
const LONGEST_PREFIX: usize = 3;
/// An empty capsule, by which an end says that it takes that context.
const TAKES_NUMBERED: u64 = 0xebb7_1dfa;

pub(crate) fn open(tunnel: Tunnel, connection: Connection, status: Arc<Status>) -> (Outlet, Inlet) {
    let (sender, receiver) = tunnel.into_capsules();
    let (stream, queue) = mpsc::unbounded_channel();
    let outlet = Outlet {
        datagrams: sender.datagrams(),
        stream,
        room: Arc::new(Semaphore::new(limits::CAPSULE_QUEUE_BYTES)),
        connection: connection.clone(),
        may_number: Arc::default(),
        next_number: AtomicU16::new(0),
        status: status.clone(),
    };
    tokio::spawn(write_capsules(
        sender,
        queue,
        connection.clone(),
        status.clone(),
    ));
    let inlet = Inlet {
        receiver,
        status,
        counted: 0,
        connection,
        may_number: outlet.may_number.clone(),
        order: Order::default(),
    };
    (outlet, inlet)
}

/// The sending half. It drops payloads rather than wait. Dropping it ends the tunnel cleanly.
pub(crate) struct Outlet {
    datagrams: DatagramSender,
    /// Bounded by `room`.
    stream: mpsc::UnboundedSender<Errand>,
    room: Arc<Semaphore>,
    connection: Connection,
    may_number: Arc<AtomicBool>,
    next_number: AtomicU16,
    status: Arc<Status>,
}

enum Errand {
    /// With the time after which it is not worth sending.
    Send(Capsule, Option<Instant>, OwnedSemaphorePermit),
    Abort(Code),
}

impl Outlet {
    /// The largest payload that needs no capsule, unless the peer takes only capsules.
    pub(crate) fn max_payload(&self) -> Option<usize> {
        Some(self.datagrams.max_size()?.saturating_sub(LONGEST_PREFIX))
    }

    /// Sends what fits as QUIC datagrams, and the rest as capsules.
    pub(crate) fn send(&self, payloads: &[&[u8]]) {
        let limit = self.max_payload();
        let fits = |payload: &[u8]| limit.is_some_and(|limit| payload.len() <= limit);
        let lifetime = limits::QUEUE_DELAY + self.connection.rtt();
        let is_numbered = self.may_number.load(Relaxed) && self.connection.paths().len() > 1;
        for run in payloads.chunk_by(|a, b| fits(a) == fits(b)) {
            if !fits(run[0]) {
                run.iter()
                    .for_each(|payload| self.send_on_stream(payload, lifetime));
                continue;
            }
            let first = is_numbered.then(|| self.next_number.fetch_add(run.len() as u16, Relaxed));
            let framed = run.iter().enumerate().map(|(index, payload)| {
                prefix(first.map(|first| first.wrapping_add(index as u16))).chain(*payload)
            });
            if self.datagrams.send_expiring(framed, lifetime).is_err() {
                self.status.count(Dropped::Undeliverable, run.len());
            }
        }
    }

    /// Waits for room. If the tunnel has failed, its [`Inlet`] says so.
    pub(crate) async fn send_capsule(&self, capsule: Capsule) {
        if let Ok(room) = self
            .room
            .clone()
            .acquire_many_owned(cost(&capsule.value))
            .await
        {
            _ = self.stream.send(Errand::Send(capsule, None, room));
        }
    }

    pub(crate) fn abort(&self, code: Code) {
        _ = self.stream.send(Errand::Abort(code));
    }

    fn send_on_stream(&self, payload: &[u8], lifetime: Duration) {
        let Ok(room) = self.room.clone().try_acquire_many_owned(cost(payload)) else {
            return self.status.count(Dropped::Queued, 1);
        };
        let capsule = Capsule::new(Capsule::DATAGRAM, [&[PLAIN], payload].concat().into());
        _ = self
            .stream
            .send(Errand::Send(capsule, Some(Instant::now() + lifetime), room));
    }
}

fn prefix(number: Option<u16>) -> impl Buf {
    let [high, low] = number.unwrap_or(0).to_be_bytes();
    match number {
        Some(_) => Cursor::new([NUMBERED, high, low]).take(LONGEST_PREFIX),
        None => Cursor::new([PLAIN; LONGEST_PREFIX]).take(1),
    }
}

fn cost(value: &[u8]) -> u32 {
    (value.len() + size_of::<Errand>()).min(limits::CAPSULE_QUEUE_BYTES) as u32
}

async fn write_capsules(
    mut sender: CapsuleSender,
    mut queue: mpsc::UnboundedReceiver<Errand>,
    connection: Connection,
    status: Arc<Status>,
) -> Result<(), Error> {
    sender
        .send_capsule(Capsule::new(TAKES_NUMBERED, Bytes::new()))
        .await?;
    while let Some(errand) = queue.recv().await {
        match errand {
            Errand::Send(_, Some(expiry), _)
                if expiry < Instant::now() + delay(sender.unsent(), &connection) =>
            {
                status.count(Dropped::Queued, 1);
            }
            Errand::Send(capsule, _, _room) => sender.send_capsule(capsule).await?,
            Errand::Abort(code) => {
                sender.abort(code);
                return Ok(());
            }
        }
    }
    sender.finish().await
}

/// About how long `bytes` take to leave, if each path sends a window in a round trip.
fn delay(bytes: u64, connection: &Connection) -> Duration {
    let rate = |path: &PathStats| path.congestion_window as f64 / path.rtt.as_secs_f64().max(1e-6);
    let rate: f64 = connection.paths().iter().map(rate).sum();
    Duration::from_secs_f64(bytes as f64 / rate.max(1.0))
}

/// The receiving half.
pub(crate) struct Inlet {
    receiver: CapsuleReceiver,
    status: Arc<Status>,
    /// How many of the receiver's own drops `status` has.
    counted: u64,
    connection: Connection,
    may_number: Arc<AtomicBool>,
    order: Order,
}

pub(crate) enum Arrival {
    Payloads(Vec<Bytes>),
    /// Of any type but a datagram's.
    Capsule(Capsule),
    End,
}

impl Inlet {
    /// Cancel-safe.
    pub(crate) async fn recv(&mut self) -> Result<Arrival, Error> {
        loop {
            let received = match self.order.waiting_since() {
                None => self.receiver.recv().await,
                Some(since) => {
                    let patience = order::patience(&self.connection.paths());
                    tokio::select! {
                        biased;
                        // What waits to be received may fill the gap, however late this end is.
                        received = self.receiver.recv() => received,
                        () = sleep_until((since + patience).into()) => {
                            let mut payloads = Vec::new();
                            self.order.release(since, &mut payloads);
                            return Ok(Arrival::Payloads(payloads));
                        }
                    }
                }
            };
            match received {
                Ok(Some(capsule)) if capsule.kind == Capsule::DATAGRAM => {
                    return Ok(Arrival::Payloads(self.gather(capsule.value)));
                }
                Ok(Some(capsule)) if capsule.kind == TAKES_NUMBERED => {
                    self.may_number.store(true, Relaxed)
                }
                Ok(other) => return Ok(other.map_or(Arrival::End, Arrival::Capsule)),
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    self.status.count(Dropped::MalformedCapsule, 1);
                }
                Err(error) => {
                    let is_truncated = error.kind() == ErrorKind::Protocol;
                    self.status
                        .count(Dropped::MalformedCapsule, is_truncated.into());
                    return Err(error);
                }
            }
        }
    }

    /// The payloads of `first`, and of the datagrams that wait behind it.
    fn gather(&mut self, first: Bytes) -> Vec<Bytes> {
        let dropped = self.receiver.datagrams_dropped();
        let new = dropped - std::mem::replace(&mut self.counted, dropped);
        self.status.count(Dropped::Queued, new as usize);

        let (mut payloads, now) = (Vec::with_capacity(tuning::PACKET_BATCH), Instant::now());
        let waiting = std::iter::from_fn(|| self.receiver.try_recv_datagram());
        for mut datagram in std::iter::once(first)
            .chain(waiting)
            .take(tuning::PACKET_BATCH)
        {
            let mut payload = &datagram[..];
            let is_agreed = self.may_number.load(Relaxed);
            let number = match take_varint(&mut payload) {
                Some(context) if context == PLAIN.into() => None,
                Some(context) if context == NUMBERED.into() && is_agreed && payload.len() >= 2 => {
                    Some(payload.get_u16())
                }
                _ => {
                    self.status.count(Dropped::MalformedPacket, 1);
                    continue;
                }
            };
            datagram.advance(datagram.len() - payload.len());
            match number {
                Some(number) => self.order.push(number, datagram, now, &mut payloads),
                None => payloads.push(datagram),
            }
        }
        payloads
    }
}
