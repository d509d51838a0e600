//! The state that application tasks share with an endpoint's driver.
//!
//! There are three locks: the endpoint's, one for each connection, and the agenda's. Whoever holds
//! more than one takes them in that order.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Instant;

use ebbtide_proto::{self as proto, ConnectionHandle, Event, Reply};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::task::coop::cooperative;

use crate::carrier::Core;
use crate::path::{self, Listeners};
use crate::shards::{Siblings, Strays};
use crate::socket::Port;
use crate::tcpls::Sessions;
use crate::{ClientConfig, ConnectionError, StreamId, VarInt, lock, now};

/// Stateless replies that may wait for a socket. More are dropped, as the network might have.
const MAX_REPLIES: usize = 256;

pub(crate) struct EndpointShared {
    pub(crate) state: Mutex<EndpointState>,
    pub(crate) agenda: Mutex<Agenda>,
    /// An attempt has arrived, or the endpoint has closed.
    pub(crate) incoming: Notify,
    pub(crate) idle: Notify,
    pub(crate) siblings: Siblings,
}

pub(crate) struct EndpointState {
    pub(crate) proto: proto::Endpoint,
    pub(crate) connections: FxHashMap<ConnectionHandle, Arc<ConnectionShared>>,
    /// Connections whose close has yet to be sent.
    pub(crate) open_connections: usize,
    /// New connections prefer the first. The list is replaced whole, so the driver can use it unlocked.
    pub(crate) ports: Arc<[Arc<Port>]>,
    /// The socket that `rebind` replaced last, which still takes packets that were on their way.
    pub(crate) previous_port: Option<SocketAddr>,
    pub(crate) incoming: VecDeque<proto::Incoming>,
    pub(crate) replies: VecDeque<Reply>,
    pub(crate) tcp: Sessions,
    pub(crate) client_config: Option<ClientConfig>,
    pub(crate) closed: bool,
    /// Whether every `Endpoint` handle has been dropped.
    pub(crate) orphaned: bool,
}

/// What the driver should look at next.
#[derive(Default)]
pub(crate) struct Agenda {
    pub(crate) connections: Vec<Arc<ConnectionShared>>,
    pub(crate) strays: Strays,
    /// Whether anything was added since the driver last looked.
    pub(crate) changed: bool,
    /// Set only while the driver sleeps.
    pub(crate) driver: Option<Waker>,
}

impl EndpointShared {
    /// Has the driver take a turn, and look at `connection` in it.
    pub(crate) fn wake_driver(&self, connection: Option<Arc<ConnectionShared>>) {
        let mut agenda = lock(&self.agenda);
        agenda.connections.extend(connection);
        agenda.changed = true;
        let driver = agenda.driver.take();
        drop(agenda);
        if let Some(driver) = driver {
            driver.wake();
        }
    }

    /// Starts to drive a new connection.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        state: &mut EndpointState,
        (handle, proto): (ConnectionHandle, proto::Connection),
    ) -> Arc<ConnectionShared> {
        let connection = ConnectionShared::new(handle, self.clone(), Core::Quic(proto));
        state.connections.insert(handle, connection.clone());
        state.open_connections += 1;
        self.wake_driver(Some(connection.clone()));
        connection
    }
}

impl EndpointState {
    pub(crate) fn queue_reply(&mut self, reply: Reply) {
        if self.replies.len() < MAX_REPLIES {
            self.replies.push_back(reply);
        }
    }

    /// Follows a change that calls for connection IDs or PSP keys. The driver supplies them only at
    /// the start of a connection's turn, which may be under way on another thread.
    pub(crate) fn supply(&mut self, connection: &Arc<ConnectionShared>) {
        connection.update(|state| {
            if let Core::Quic(quic) = &mut state.proto {
                self.proto.maintain(now(), connection.handle, quic);
            }
        });
    }

    /// Refuses the waiting attempts, and all later ones.
    pub(crate) fn stop_accepting(&mut self) {
        self.proto.set_server_config(None);
        self.tcp.wind_down();
        while let Some(incoming) = self.incoming.pop_front() {
            let refusal = self.proto.refuse(incoming);
            self.queue_reply(refusal);
        }
    }

    /// The address of the socket from which a new connection would reach `remote`.
    pub(crate) fn address_towards(&self, remote: SocketAddr) -> Option<SocketAddr> {
        self.ports
            .iter()
            .filter(|port| port.owner.is_none() && Some(port.address) != self.previous_port)
            .filter(|port| !port.is_psp)
            .filter_map(|port| Some((port.reach(remote)?, port.local())))
            .min_by_key(|(reach, _)| *reach)
            .map(|(_, local)| local)
    }

    /// Keeps the sockets that `keep` accepts, and adds `new` after them.
    pub(crate) fn edit_ports(&mut self, keep: impl Fn(&Port) -> bool, new: Option<Arc<Port>>) {
        self.ports = self
            .ports
            .iter()
            .filter(|port| keep(port))
            .cloned()
            .chain(new)
            .collect();
    }
}

pub(crate) struct ConnectionShared {
    pub(crate) handle: ConnectionHandle,
    pub(crate) endpoint: Arc<EndpointShared>,
    state: Mutex<ConnectionState>,
    topics: [Notify; Topic::COUNT],
}

/// What any number of tasks can wait for on a connection.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Topic {
    /// The handshake, the paths, the MTU or the connection's end.
    Lifecycle,
    Accept,
    Open,
    ReadDatagram,
    SendDatagram,
}

impl Topic {
    const COUNT: usize = 5;
}

pub(crate) struct ConnectionState {
    pub(crate) proto: Core,
    pub(crate) readers: FxHashMap<StreamId, Waker>,
    /// An entry lasts until its `SendStream` is dropped.
    pub(crate) writers: FxHashMap<StreamId, Writer>,
    pub(crate) connecting: Option<Waker>,
    pub(crate) migration_failures: u32,
    pub(crate) path_listeners: Listeners,
    /// Whether any of its paths has had a socket of its own.
    pub(crate) owns_sockets: bool,
    /// The socket of a move under way, which need not have a path yet.
    pub(crate) moving_to: Option<SocketAddr>,
    pub(crate) on_agenda: bool,
    /// The connection's entry among the driver's timers.
    pub(crate) timer: Option<Instant>,
    pub(crate) counted_open: bool,
}

#[derive(Default)]
pub(crate) struct Writer {
    pub(crate) waker: Option<Waker>,
    /// Kept here because the core forgets a finished stream once it has been reset.
    pub(crate) stopped: Option<VarInt>,
}

impl ConnectionState {
    pub(crate) fn check_open(&self) -> Result<(), ConnectionError> {
        self.proto
            .close_reason()
            .map_or(Ok(()), |reason| Err(reason.clone()))
    }
}

impl ConnectionShared {
    pub(crate) fn new(
        handle: ConnectionHandle,
        endpoint: Arc<EndpointShared>,
        proto: Core,
    ) -> Arc<Self> {
        Arc::new(Self {
            handle,
            endpoint,
            state: Mutex::new(ConnectionState {
                proto,
                readers: FxHashMap::default(),
                writers: FxHashMap::default(),
                connecting: None,
                migration_failures: 0,
                path_listeners: Listeners::default(),
                owns_sockets: false,
                moving_to: None,
                on_agenda: true,
                timer: None,
                counted_open: true,
            }),
            topics: Default::default(),
        })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, ConnectionState> {
        lock(&self.state)
    }

    /// Changes the connection, and has the driver act on that.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut ConnectionState) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        self.schedule(state);
        result
    }

    /// The same for a change that cannot wait. While its socket is full, a connection stays on the
    /// agenda of a driver that sleeps.
    pub(crate) fn update_now(self: &Arc<Self>, change: impl FnOnce(&mut ConnectionState)) {
        self.update(change);
        self.endpoint.wake_driver(None);
    }

    /// The same for a change that calls for a [supply](EndpointState::supply).
    pub(crate) fn update_supplied(self: &Arc<Self>, change: impl FnOnce(&mut ConnectionState)) {
        change(&mut self.lock());
        lock(&self.endpoint.state).supply(self);
        self.endpoint.wake_driver(None);
    }

    /// The same for a change to streams, most of which leave the driver nothing to do.
    #[inline]
    pub(crate) fn update_streams<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut ConnectionState) -> T,
    ) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        if state.proto.streams().needs_driving() {
            self.schedule(state);
        }
        result
    }

    fn schedule(self: &Arc<Self>, mut state: MutexGuard<'_, ConnectionState>) {
        if let Core::Tcp(tcp) = &mut state.proto {
            let driver = tcp.driver.take();
            drop(state);
            driver.into_iter().for_each(Waker::wake);
        } else if !state.proto.quic().is_drained() && !std::mem::replace(&mut state.on_agenda, true)
        {
            drop(state);
            self.endpoint.wake_driver(Some(self.clone()));
        }
    }

    /// Completes at the first event on `topic` after this call, polled or not.
    pub(crate) fn next_event(&self, topic: Topic) -> Notified<'_> {
        self.topics[topic as usize].notified()
    }

    /// Tries `attempt` now and after each event on `topic`, until it yields or the connection ends.
    /// The future holds no state, so cancelling it loses nothing.
    pub(crate) async fn wait_for<T>(
        self: &Arc<Self>,
        topic: Topic,
        mut attempt: impl FnMut(&mut ConnectionState) -> Option<T>,
    ) -> Result<T, ConnectionError> {
        // A loop over calls that are always ready must not keep the driver from its thread.
        cooperative(async {
            loop {
                let event = self.next_event(topic);
                let outcome = |state: &mut ConnectionState| {
                    attempt(state)
                        .map(Ok)
                        .or_else(|| state.check_open().err().map(Err))
                };
                if let Some(outcome) = self.update_streams(outcome) {
                    return outcome;
                }
                event.await;
            }
        })
        .await
    }

    /// Turns the core's events into wake-ups. Those of streams go to `wakers`, for after the lock.
    pub(crate) fn dispatch_events(&self, state: &mut ConnectionState, wakers: &mut Vec<Waker>) {
        let notify = |topic: Topic| self.topics[topic as usize].notify_waiters();
        while let Some(event) = state.proto.poll_event() {
            match event {
                Event::Readable(id) => wakers.extend(state.readers.remove(&id)),
                Event::Writable(id) | Event::Finished(id) | Event::Stopped(id, _) => {
                    let Some(writer) = state.writers.get_mut(&id) else {
                        continue;
                    };
                    if let Event::Stopped(_, code) = event {
                        writer.stopped = Some(code);
                    }
                    wakers.extend(writer.waker.take());
                }
                Event::StreamOpened(_) => notify(Topic::Accept),
                Event::StreamAvailable(_) => notify(Topic::Open),
                Event::DatagramReceived => notify(Topic::ReadDatagram),
                Event::DatagramsUnblocked => notify(Topic::SendDatagram),
                Event::Closed(_) => {
                    state.path_listeners = Listeners::Ended;
                    self.topics.iter().for_each(Notify::notify_waiters);
                    wakers.extend(state.connecting.take());
                    wakers.extend(state.readers.drain().map(|(_, waker)| waker));
                    wakers.extend(
                        state
                            .writers
                            .values_mut()
                            .filter_map(|writer| writer.waker.take()),
                    );
                }
                _ => {
                    state.migration_failures += u32::from(event == Event::MigrationFailed);
                    if matches!(event, Event::Migrated | Event::MigrationFailed) {
                        state.moving_to = None;
                    }
                    state.path_listeners.tell(&event);
                    if state.owns_sockets && matches!(event, Event::PathClosed(..)) {
                        path::release_unused(self);
                    }
                    wakers.extend(state.connecting.take());
                    notify(Topic::Lifecycle);
                }
            }
        }
    }
}
