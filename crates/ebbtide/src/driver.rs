//! The one task that moves an endpoint's datagrams.
//!
//! Each turn it reads a few batches and hands them straight to their connections, runs the timers
//! that are due, lets every connection on its agenda send a few batches, and yields.

use std::collections::{BTreeSet, VecDeque};
use std::future::poll_fn;
use std::io::IoSliceMut;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ebbtide_proto::{Addresses, ConnectionHandle, Datagrams, Ecn, ReceiveBuffer, Routed, Transmit};
use tokio::time::Sleep;

use crate::shared::{ConnectionShared, ConnectionState, EndpointShared};
use crate::socket::{Port, Received, Sent, is_unreachable};
use crate::{lock, now};

/// Holds the largest datagram, or the largest GSO or GRO batch.
const BUFFER_BYTES: usize = 1 << 16;
const RECEIVE_BUFFERS: usize = 4;
/// What one socket may deliver, and one connection may send, in a turn. More would push the data
/// out of the cache before the application reads it, and delay acknowledgements.
const TURN_BYTES: usize = 256 << 10;
/// The same in system calls, for small datagrams and errors.
const TURN_CALLS: usize = 32;
/// How many of a connection's tasks are woken at a time. What the first ones write then leaves,
/// and the peer works on it, while the others have their turn.
const TURN_TASKS: usize = 32;
/// How often timers run while a socket is full.
const STALL_TICK: Duration = Duration::from_millis(1);

pub(crate) struct Driver {
    shared: Arc<EndpointShared>,
    receive_buffers: Vec<ReceiveBuffer>,
    send_buffer: Box<[u8]>,
    /// One batch for each socket that is full. Nothing else is built for that socket until it goes.
    stalled: Vec<Batch>,
    /// The connections to drive in this turn, and a spare list for the next.
    agenda: Vec<Arc<ConnectionShared>>,
    spare: Vec<Arc<ConnectionShared>>,
    timers: BTreeSet<(Instant, ConnectionHandle)>,
    /// When the PSP master keys rotate, with or without connections.
    rotation: Option<Instant>,
    sleep: Pin<Box<Sleep>>,
    wakers: Vec<Waker>,
    postponed: VecDeque<Waker>,
    /// Whether this turn left work undone, or ran so long that others deserve a look at their sockets.
    busy: bool,
}

/// Datagrams in `send_buffer`, or what is `left` of them once their socket has been found full.
struct Batch {
    port: Arc<Port>,
    connection: Arc<ConnectionShared>,
    transmit: Transmit,
    left: Vec<u8>,
}

enum Turn {
    Busy,
    Finished,
}

impl Driver {
    pub(crate) fn new(shared: Arc<EndpointShared>) -> Self {
        let buffer = |_| lock(&shared.state).proto.receive_buffer();
        Self {
            receive_buffers: (0..RECEIVE_BUFFERS).map(buffer).collect(),
            shared,
            send_buffer: vec![0; BUFFER_BYTES].into(),
            stalled: Vec::new(),
            agenda: Vec::new(),
            spare: Vec::new(),
            timers: BTreeSet::new(),
            rotation: None,
            sleep: Box::pin(tokio::time::sleep_until(tokio::time::Instant::now())),
            wakers: Vec::new(),
            postponed: VecDeque::new(),
            busy: false,
        }
    }

    pub(crate) async fn run(mut self) {
        // Yielding lets the runtime poll the sockets, which waking ourselves would not.
        while let Turn::Busy = poll_fn(|cx| self.turn(cx)).await {
            tokio::task::yield_now().await;
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        self.busy = false;
        let has_strays = {
            let mut agenda = lock(&self.shared.agenda);
            (agenda.changed, agenda.driver) = (false, None);
            self.agenda.append(&mut agenda.connections);
            !agenda.strays.is_empty()
        };
        if has_strays {
            self.receive_strays();
        }
        // A task that waits on many streams may be queued again and again, so a long queue
        // shrinks in proportion.
        let waiting = self.postponed.len();
        let due = waiting.min(TURN_TASKS.max(waiting / 4));
        self.postponed.drain(..due).for_each(Waker::wake);
        let ports = lock(&self.shared.state).ports.clone();
        for port in ports.iter() {
            self.receive(cx, port);
        }
        let now = now();
        self.run_timers(now);
        for batch in std::mem::take(&mut self.stalled) {
            if ports.iter().any(|port| Arc::ptr_eq(port, &batch.port)) {
                self.send(cx, batch);
            }
        }
        let mut agenda = std::mem::replace(&mut self.agenda, std::mem::take(&mut self.spare));
        for connection in agenda.drain(..) {
            self.drive(cx, connection);
        }
        self.spare = agenda;
        if self.tend_endpoint(cx, now) {
            return Poll::Ready(Turn::Finished);
        }

        if self.busy || !self.postponed.is_empty() || self.arm_timer(cx).is_ready() {
            return Poll::Ready(Turn::Busy);
        }
        let mut agenda = lock(&self.shared.agenda);
        if agenda.changed {
            return Poll::Ready(Turn::Busy);
        }
        agenda.driver = Some(cx.waker().clone());
        Poll::Pending
    }

    fn receive(&mut self, cx: &mut Context<'_>, port: &Port) {
        let mut buffers = std::mem::take(&mut self.receive_buffers);
        let mut received = [Received::empty(); RECEIVE_BUFFERS];
        let (mut bytes, mut calls) = (0, 0);
        while bytes < TURN_BYTES - BUFFER_BYTES / 2 && calls < TURN_CALLS {
            calls += 1;
            let mut parts = buffers.iter_mut().map(|b| IoSliceMut::new(b.space()));
            let mut parts: [_; RECEIVE_BUFFERS] =
                std::array::from_fn(|_| parts.next().expect("sized to match"));
            let count = match port.socket.poll_recv(cx, &mut parts, &mut received) {
                Poll::Ready(Ok(count)) => count,
                Poll::Ready(Err(error)) => {
                    // Some systems report one peer's ICMP error here; the socket is still good.
                    tracing::debug!(%error, "receive failed");
                    continue;
                }
                Poll::Pending => {
                    self.receive_buffers = buffers;
                    return;
                }
            };
            let now = now();
            for (buffer, received) in buffers.iter_mut().zip(&received).take(count) {
                let Received {
                    ecn,
                    len,
                    segment_size,
                    ..
                } = *received;
                bytes += len;
                let datagrams =
                    buffer.datagrams(port.addresses_of(received), ecn, len, segment_size);
                self.deliver(now, datagrams);
            }
        }
        self.receive_buffers = buffers;
        self.busy = true;
    }

    /// Takes as much from the other shards as from a socket.
    fn receive_strays(&mut self) {
        let (now, mut bytes) = (now(), 0);
        while bytes < TURN_BYTES {
            let Some(mut stray) = lock(&self.shared.agenda).strays.pop() else {
                return;
            };
            bytes += stray.size();
            self.deliver(now, stray.datagrams());
        }
        self.busy = true;
    }

    fn deliver(&mut self, now: Instant, mut datagrams: Datagrams<'_>) {
        while !datagrams.is_empty() {
            let mut endpoint = lock(&self.shared.state);
            match endpoint.proto.route(now, &mut datagrams) {
                Some(Routed::Connection(handle, run)) => {
                    let Some(connection) = endpoint.connections.get(&handle).cloned() else {
                        continue;
                    };
                    drop(endpoint);
                    let mut state = connection.lock();
                    state.proto.quic().receive(now, run);
                    if !std::mem::replace(&mut state.on_agenda, true) {
                        self.agenda.push(connection.clone());
                    }
                }
                Some(Routed::Incoming(incoming)) => {
                    endpoint.incoming.push_back(incoming);
                    self.shared.incoming.notify_waiters();
                }
                Some(Routed::Reply(reply)) => endpoint.queue_reply(reply),
                Some(Routed::Stray(stray)) => {
                    drop(endpoint);
                    self.shared.siblings.hand_over(stray);
                }
                _ => {}
            }
        }
    }

    fn run_timers(&mut self, now: Instant) {
        while let Some(&(at, handle)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.remove(&(at, handle));
            let Some(connection) = lock(&self.shared.state).connections.get(&handle).cloned()
            else {
                continue;
            };
            let mut state = connection.lock();
            state.timer = None;
            state.proto.quic().handle_timeout(now);
            if !std::mem::replace(&mut state.on_agenda, true) {
                self.agenda.push(connection.clone());
            }
        }
    }

    /// Ready if a timer is already due.
    fn arm_timer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let first = self.timers.first().map(|(at, _)| *at);
        let Some(at) = first.into_iter().chain(self.rotation).min() else {
            return Poll::Pending;
        };
        // Waking early is harmless, and cheaper than moving the timer.
        if self.sleep.is_elapsed() || at < self.sleep.deadline().into_std() {
            self.sleep.as_mut().reset(at.into());
        }
        self.sleep.as_mut().poll(cx)
    }

    /// Lets one connection send, wakes its tasks, and sets its timer.
    fn drive(&mut self, cx: &mut Context<'_>, connection: Arc<ConnectionShared>) {
        let mut ports = {
            let mut endpoint = lock(&self.shared.state);
            endpoint
                .proto
                .maintain(now(), connection.handle, connection.lock().proto.quic());
            endpoint.ports.clone()
        };
        let (mut bytes, mut calls) = (0, 0);
        loop {
            let mut state = connection.lock();
            let port = find_port(&ports, state.proto.addresses());
            let full = port.is_some_and(|port| self.is_full(port)) && self.are_full(&ports, &state);
            let has_turn = bytes < TURN_BYTES - BUFFER_BYTES / 2 && calls < TURN_CALLS && !full;
            let segments = port.map_or(1, |port| port.max_segments());
            let transmit = has_turn
                .then(|| {
                    state
                        .proto
                        .quic()
                        .poll_transmit(now(), &mut self.send_buffer, segments)
                })
                .flatten();
            connection.dispatch_events(&mut state, &mut self.wakers);
            let Some(transmit) = transmit else {
                let ending = self.settle(&connection, &mut state, has_turn);
                drop(state);
                self.wake_tasks();
                self.busy |= !full && (!has_turn || bytes >= BUFFER_BYTES);
                return self.retire(&connection, ending);
            };
            drop(state);
            self.wake_tasks();
            (bytes, calls) = (bytes + transmit.len, calls + 1);
            let mut port = find_port(&ports, transmit.addresses).cloned();
            if port.is_none() {
                // Another thread may have added its socket since the turn began.
                ports = lock(&self.shared.state).ports.clone();
                port = find_port(&ports, transmit.addresses).cloned();
            }
            if let Some(port) = port.filter(|port| !self.is_full(port)) {
                self.send(
                    cx,
                    Batch {
                        port,
                        connection: connection.clone(),
                        transmit,
                        left: Vec::new(),
                    },
                );
            }
        }
    }

    fn wake_tasks(&mut self) {
        let mut wakers = self.wakers.drain(..);
        wakers.by_ref().take(TURN_TASKS).for_each(Waker::wake);
        self.postponed.extend(wakers);
    }

    fn is_full(&self, port: &Arc<Port>) -> bool {
        self.stalled
            .iter()
            .any(|batch| Arc::ptr_eq(&batch.port, port))
    }

    /// One interface that has stopped sending must not hold up the other paths. What is built for
    /// it meanwhile is lost, as in a full queue.
    #[cold]
    fn are_full(&self, ports: &[Arc<Port>], state: &ConnectionState) -> bool {
        state.proto.paths().iter().all(|path| {
            let (local, remote) = (path.local, path.remote);
            find_port(ports, Addresses { local, remote }).is_none_or(|port| self.is_full(port))
        })
    }

    /// Ends a connection's turn. It stays on the agenda unless it has `sent_all`.
    fn settle(
        &mut self,
        connection: &Arc<ConnectionShared>,
        state: &mut ConnectionState,
        sent_all: bool,
    ) -> Ending {
        let drained = state.proto.quic().is_drained();
        state.on_agenda = !sent_all && !drained;
        if state.on_agenda {
            self.agenda.push(connection.clone());
        }
        // A later deadline waits until the earlier one fires, since most move with every packet.
        // While the socket is full nothing can be sent, so deadlines to send would only spin.
        let deadline = state.proto.quic().poll_timeout().map(|at| {
            if !sent_all && !self.stalled.is_empty() {
                at.max(now() + STALL_TICK)
            } else {
                at
            }
        });
        if drained || deadline.is_some_and(|at| state.timer.is_none_or(|armed| at < armed)) {
            if let Some(armed) = std::mem::replace(&mut state.timer, deadline) {
                self.timers.remove(&(armed, connection.handle));
            }
            self.timers
                .extend(deadline.map(|at| (at, connection.handle)));
        }
        let closed = !state.on_agenda
            && state.proto.close_reason().is_some()
            && std::mem::take(&mut state.counted_open);
        Ending { closed, drained }
    }

    fn retire(&mut self, connection: &ConnectionShared, Ending { closed, drained }: Ending) {
        if !closed && !drained {
            return;
        }
        let mut endpoint = lock(&self.shared.state);
        endpoint.open_connections -= usize::from(closed);
        if endpoint.open_connections == 0 {
            self.shared.idle.notify_waiters();
        }
        if drained {
            // This frees its seat, however long the application keeps a handle.
            (endpoint.proto).maintain(now(), connection.handle, connection.lock().proto.quic());
            endpoint.connections.remove(&connection.handle);
            endpoint.proto.remove(connection.handle);
            if endpoint
                .ports
                .iter()
                .any(|port| port.owner == Some(connection.handle))
            {
                endpoint.edit_ports(|port| port.owner != Some(connection.handle), None);
            }
        }
    }

    fn send(&mut self, cx: &mut Context<'_>, mut send: Batch) {
        let Transmit {
            addresses,
            ecn,
            len,
            segment_size,
            ..
        } = send.transmit;
        let left = std::mem::take(&mut send.left);
        let mut rest = match left.is_empty() {
            true => &self.send_buffer[..len],
            false => &left[..],
        };
        match send
            .port
            .poll_send(cx, addresses, ecn, segment_size, &mut rest)
        {
            Poll::Ready(Sent::Done) => {}
            Poll::Ready(Sent::TooLarge) => send
                .connection
                .lock()
                .proto
                .quic()
                .on_too_large(now(), &send.transmit),
            Poll::Ready(Sent::Failed(error)) => {
                tracing::debug!(%error, remote = %addresses.remote, "send failed");
                let mut state = send.connection.lock();
                if is_unreachable(&error) {
                    state.proto.quic().on_unreachable(now(), &send.transmit);
                }
                state.proto.quic().on_send_error(error);
            }
            Poll::Pending => {
                send.left = rest.to_vec();
                self.stalled.push(send);
            }
        }
    }

    /// Does what needs no connection. Returns whether the endpoint has no further use.
    fn tend_endpoint(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut endpoint = lock(&self.shared.state);
        self.rotation = endpoint.proto.advance_psp(now);
        while let Some(reply) = endpoint.replies.pop_front() {
            let Some(port) = find_port(&endpoint.ports, reply.addresses) else {
                continue;
            };
            if port
                .poll_send(
                    cx,
                    reply.addresses,
                    Ecn::NotEct,
                    reply.data.len(),
                    &mut &reply.data[..],
                )
                .is_pending()
            {
                endpoint.replies.push_front(reply);
                break;
            }
        }
        endpoint.orphaned && endpoint.connections.is_empty()
    }
}

/// What a connection has just become.
struct Ending {
    closed: bool,
    drained: bool,
}

fn find_port(ports: &[Arc<Port>], addresses: Addresses) -> Option<&Arc<Port>> {
    let candidates = ports.iter().filter(|port| port.is_at(addresses.local));
    candidates.min_by_key(|port| port.reach(addresses.remote).unwrap_or(u8::MAX))
}

/// If the runtime shuts down or the task panics, nobody is left waiting for ever.
impl Drop for Driver {
    fn drop(&mut self) {
        let mut endpoint = lock(&self.shared.state);
        endpoint.closed = true;
        endpoint.stop_accepting();
        endpoint.edit_ports(|_| false, None);
        endpoint.open_connections = 0;
        for (_, connection) in endpoint.connections.drain() {
            let mut state = connection.lock();
            state.on_agenda = true;
            state.proto.close(now(), 0u32.into(), &[]);
            connection.dispatch_events(&mut state, &mut self.wakers);
        }
        drop(endpoint);
        lock(&self.shared.agenda).connections.clear();
        let wakers = self.postponed.drain(..).chain(self.wakers.drain(..));
        wakers.for_each(Waker::wake);
        self.shared.incoming.notify_waiters();
        self.shared.idle.notify_waiters();
    }
}
