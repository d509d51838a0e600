//! UDP payloads and IP packets on a tunnel: HTTP datagrams with context ID 0 (RFC 9298, section 5;
//! RFC 9484, section 6).

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use ebbtide::Connection;
use ebbtide_h3::{
    Capsule, CapsuleReceiver, CapsuleSender, Code, DatagramSender, Error, ErrorKind, Tunnel, varint,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::{Dropped, Status};
use crate::limits;

const CONTEXT: &[u8] = &[0];

pub(crate) fn open(tunnel: Tunnel, connection: Connection, status: Arc<Status>) -> (Outlet, Inlet) {
    let (sender, receiver) = tunnel.into_capsules();
    let (stream, queue) = mpsc::unbounded_channel();
    let outlet = Outlet {
        datagrams: sender.datagrams(),
        stream,
        room: Arc::new(Semaphore::new(limits::CAPSULE_QUEUE_BYTES)),
        connection,
        status: status.clone(),
    };
    tokio::spawn(write_capsules(sender, queue, status.clone()));
    let inlet = Inlet {
        receiver,
        status,
        counted: 0,
    };
    (outlet, inlet)
}

/// The sending half. It drops payloads rather than wait. Dropping it ends the tunnel cleanly.
pub(crate) struct Outlet {
    datagrams: DatagramSender,
    /// Bounded by `room`.
    stream: mpsc::UnboundedSender<Order>,
    room: Arc<Semaphore>,
    connection: Connection,
    status: Arc<Status>,
}

enum Order {
    /// With the time after which it is not worth sending.
    Send(Capsule, Option<Instant>, OwnedSemaphorePermit),
    Abort(Code),
}

impl Outlet {
    /// The largest payload that needs no capsule, unless the peer takes only capsules.
    pub(crate) fn max_payload(&self) -> Option<usize> {
        Some(self.datagrams.max_size()?.saturating_sub(CONTEXT.len()))
    }

    /// Sends what fits as QUIC datagrams, and the rest as capsules.
    pub(crate) fn send(&self, payloads: &[&[u8]]) {
        let limit = self.max_payload();
        let fits = |payload: &[u8]| limit.is_some_and(|limit| payload.len() <= limit);
        let lifetime = limits::QUEUE_DELAY + self.connection.rtt();
        for run in payloads.chunk_by(|a, b| fits(a) == fits(b)) {
            if !fits(run[0]) {
                run.iter()
                    .for_each(|payload| self.send_on_stream(payload, lifetime));
                continue;
            }
            let framed = run.iter().map(|payload| CONTEXT.chain(*payload));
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
            _ = self.stream.send(Order::Send(capsule, None, room));
        }
    }

    pub(crate) fn abort(&self, code: Code) {
        _ = self.stream.send(Order::Abort(code));
    }

    fn send_on_stream(&self, payload: &[u8], lifetime: Duration) {
        let Ok(room) = self.room.clone().try_acquire_many_owned(cost(payload)) else {
            return self.status.count(Dropped::Queued, 1);
        };
        let capsule = Capsule::new(Capsule::DATAGRAM, [CONTEXT, payload].concat().into());
        _ = self
            .stream
            .send(Order::Send(capsule, Some(Instant::now() + lifetime), room));
    }
}

fn cost(value: &[u8]) -> u32 {
    (value.len() + size_of::<Order>()).min(limits::CAPSULE_QUEUE_BYTES) as u32
}

async fn write_capsules(
    mut sender: CapsuleSender,
    mut queue: mpsc::UnboundedReceiver<Order>,
    status: Arc<Status>,
) -> Result<(), Error> {
    while let Some(order) = queue.recv().await {
        match order {
            Order::Send(_, Some(expiry), _) if expiry < Instant::now() => {
                status.count(Dropped::Queued, 1);
            }
            Order::Send(capsule, _, _room) => sender.send_capsule(capsule).await?,
            Order::Abort(code) => {
                sender.abort(code);
                return Ok(());
            }
        }
    }
    sender.finish().await
}

/// The receiving half.
pub(crate) struct Inlet {
    receiver: CapsuleReceiver,
    status: Arc<Status>,
    /// How many of the receiver's own drops `status` has.
    counted: u64,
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
            match self.receiver.recv().await {
                Ok(Some(capsule)) if capsule.kind == Capsule::DATAGRAM => {
                    return Ok(Arrival::Payloads(self.gather(capsule.value)));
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

        let waiting = std::iter::from_fn(|| self.receiver.try_recv_datagram());
        let datagrams = std::iter::once(first).chain(waiting);
        let payloads = datagrams
            .take(limits::PACKET_BATCH)
            .filter_map(|mut datagram| {
                let mut payload = &datagram[..];
                if varint::take(&mut payload) != Some(0u8.into()) {
                    self.status.count(Dropped::MalformedPacket, 1);
                    return None;
                }
                datagram.advance(datagram.len() - payload.len());
                Some(datagram)
            });
        payloads.collect()
    }
}
