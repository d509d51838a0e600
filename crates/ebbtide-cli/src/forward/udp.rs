//! A forwarded UDP port. Each local sender gets a tunnel of its own, which brings its replies.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use ebbtide_h3::Code;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::sleep;

use super::Lane;
use crate::client::opener::{Wish, unreached};
use crate::tunnel::Dropped;
use crate::tunnel::datagram::{self, Arrival, Outlet};
use crate::{limits, tuning};

struct Flow {
    /// Bounded by the port's budget. Dropping it ends the flow.
    queue: mpsc::UnboundedSender<Waiting>,
    used: Instant,
}

struct Waiting {
    payload: Bytes,
    since: Instant,
    _room: OwnedSemaphorePermit,
}

pub(super) async fn dispatch(socket: UdpSocket, lane: Arc<Lane>) {
    // A small buffer only costs part of a burst.
    _ = socket2::SockRef::from(&socket).set_recv_buffer_size(limits::UDP_QUEUE_BYTES);
    let (socket, mut buffer) = (Arc::new(socket), vec![0; limits::UDP_PAYLOAD]);
    let budget = Arc::new(Semaphore::new(limits::UDP_QUEUE_BYTES));
    let mut flows = HashMap::<SocketAddr, Flow>::new();
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut buffer).await else {
            sleep(limits::MIN_BACKOFF).await;
            continue;
        };
        let cost = (length + size_of::<Waiting>()) as u32;
        let Ok(room) = budget.clone().try_acquire_many_owned(cost) else {
            lane.status.count(Dropped::Queued, 1);
            continue;
        };
        let now = Instant::now();
        if flows.get(&peer).is_none_or(|flow| flow.queue.is_closed()) {
            make_room(&mut flows);
            let (queue, waiting) = mpsc::unbounded_channel();
            tokio::spawn(carry(lane.clone(), socket.clone(), peer, waiting));
            flows.insert(peer, Flow { queue, used: now });
        }
        if let Some(flow) = flows.get_mut(&peer) {
            flow.used = now;
            _ = flow.queue.send(Waiting {
                payload: Bytes::copy_from_slice(&buffer[..length]),
                since: now,
                _room: room,
            });
        }
    }
}

/// A resolver uses a new port for each query, so the longest unused flow gives way.
fn make_room(flows: &mut HashMap<SocketAddr, Flow>) {
    flows.retain(|_, flow| !flow.queue.is_closed());
    if flows.len() >= limits::UDP_FLOWS
        && let Some((&oldest, _)) = flows.iter().min_by_key(|(_, flow)| flow.used)
    {
        flows.remove(&oldest);
    }
}

/// Ends with its tunnel. The sender's next datagram then starts another.
async fn carry(
    lane: Arc<Lane>,
    socket: Arc<UdpSocket>,
    peer: SocketAddr,
    mut queue: mpsc::UnboundedReceiver<Waiting>,
) {
    let Some((tunnel, connection)) = lane.open(Wish::Udp(&lane.target)).await else {
        return lane.status.count(Dropped::Undeliverable, queue.len());
    };
    let (outlet, mut inlet) = datagram::open(tunnel, connection.clone(), lane.status.clone());
    let mut batch = Vec::new();
    let mut replaced = pin!(lane.opener.replaced(&connection));
    let mut goes_on = true;
    while goes_on {
        goes_on = tokio::select! {
            count = queue.recv_many(&mut batch, tuning::PACKET_BATCH) => {
                send(&lane, &outlet, &batch);
                batch.clear();
                count > 0
            }
            arrival = inlet.recv() => deliver(&lane, &socket, peer, arrival).await,
            () = &mut replaced => false,
            () = sleep(limits::UDP_IDLE_TIMEOUT) => false,
        };
    }
}

fn send(lane: &Lane, outlet: &Outlet, batch: &[Waiting]) {
    let fresh = batch
        .iter()
        .filter(|waiting| waiting.since.elapsed() < limits::UDP_WAIT);
    let payloads: Vec<_> = fresh.map(|waiting| &waiting.payload[..]).collect();
    lane.status
        .count(Dropped::Queued, batch.len() - payloads.len());
    outlet.send(&payloads);
}

/// Returns whether the tunnel goes on.
async fn deliver(
    lane: &Lane,
    socket: &UdpSocket,
    peer: SocketAddr,
    arrival: Result<Arrival, ebbtide_h3::Error>,
) -> bool {
    match arrival {
        Ok(Arrival::Payloads(payloads)) => {
            for payload in payloads {
                if socket.send_to(&payload, peer).await.is_err() {
                    lane.status.count(Dropped::Undeliverable, 1);
                }
            }
            true
        }
        Ok(Arrival::Capsule(_)) => true,
        Err(error) if error.code() == Some(Code::CONNECT_ERROR) => {
            let refused = unreached(&lane.opener.server, &lane.target, "connection_refused");
            lane.status.warn(refused);
            false
        }
        Ok(Arrival::End) | Err(_) => false,
    }
}

#[cfg(test)]
mod tests;
