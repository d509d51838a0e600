//! The task that moves one session's bytes.
//!
//! Each turn it reads a batch from each socket, runs the timers, sends a batch, and yields. The
//! session is not locked during reads and writes.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ebbtide_proto::internal::tcpls::{Action, MAX_RECORD, SocketId};
use tokio::time::Sleep;

use super::controller::Controller;
use super::dial::{Dial, race};
use super::wire::Wire;
use super::{Open, TcpCore, retire};
use crate::now;
use crate::shared::ConnectionShared;

/// What one socket may deliver, and the session may send, in a turn. More would push the data out
/// of the cache before the application reads it.
const TURN_BYTES: usize = 256 << 10;
/// One write: three of the kernel's batches of under 64 KiB, with nothing left over for a fourth.
/// Larger ones gain nothing, since they outgrow the cache.
const BATCH_BYTES: usize = 3 * 65_100;
/// The writes in a turn, however small.
const TURN_WRITES: usize = 16;
/// How long buffers outlast the last bulk data.
const BUFFER_TIME: Duration = Duration::from_millis(500);

pub(super) struct Driver {
    connection: Arc<ConnectionShared>,
    open: Arc<Open>,
    wires: Vec<(SocketId, Wire)>,
    dials: Vec<(SocketId, Dial)>,
    /// The addresses that the first socket may connect to.
    remotes: Vec<SocketAddr>,
    controller: Controller,
    batch: Vec<u8>,
    /// The size for `batch`, which grows once the session has a lot to send.
    batch_size: usize,
    /// When to free the buffers, and the bytes that have passed since that was last considered.
    release: Option<Instant>,
    moved: usize,
    /// The session's next deadline, as of the last turn.
    deadline: Option<Instant>,
    sleep: Pin<Box<Sleep>>,
    wakers: Vec<Waker>,
    /// Whether this turn left work undone.
    busy: bool,
}

enum Turn {
    Busy,
    Finished,
}

impl Driver {
    pub(super) fn new(
        connection: Arc<ConnectionShared>,
        open: Open,
        remotes: Vec<SocketAddr>,
        runtime: &tokio::runtime::Handle,
    ) -> Self {
        let _context = runtime.enter();
        Self {
            connection,
            open: open.into(),
            wires: Vec::new(),
            dials: Vec::new(),
            remotes,
            controller: Controller::default(),
            batch: Vec::new(),
            batch_size: MAX_RECORD,
            release: None,
            moved: 0,
            deadline: None,
            sleep: Box::pin(tokio::time::sleep_until(tokio::time::Instant::now())),
            wakers: Vec::new(),
            busy: false,
        }
    }

    pub(super) async fn run(mut self) {
        // Yielding lets the runtime poll the sockets, which waking ourselves would not.
        while let Turn::Busy = poll_fn(|cx| self.turn(cx)).await {
            tokio::task::yield_now().await;
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        self.busy = false;
        let connection = self.connection.clone();
        self.poll_dials(cx, &connection);
        for at in 0..self.wires.len() {
            self.wires[at].1.flush(cx);
            self.receive(cx, &connection, at);
        }
        let is_open = self.transmit(cx, &connection);
        self.wakers.drain(..).for_each(Waker::wake);
        if !is_open {
            return Poll::Ready(Turn::Finished);
        }
        let deadline = self.tend_buffers().into_iter().chain(self.deadline).min();
        if self.busy || deadline.is_some_and(|at| self.arm_timer(cx, at).is_ready()) {
            return Poll::Ready(Turn::Busy);
        }
        Poll::Pending
    }

    fn poll_dials(&mut self, cx: &mut Context<'_>, connection: &ConnectionShared) {
        self.dials.retain_mut(|(socket, dial)| {
            let Poll::Ready(outcome) = dial.as_mut().poll(cx) else {
                return true;
            };
            let mut state = connection.lock();
            let tcp = state.proto.tcp();
            match outcome {
                Ok((wire, addresses)) => {
                    tcp.session.on_connected(now(), *socket, addresses);
                    tcp.accepted.push((*socket, wire));
                }
                Err(error) => tcp.session.on_socket_error(now(), *socket, error),
            }
            false
        });
    }

    fn receive(&mut self, cx: &mut Context<'_>, connection: &ConnectionShared, at: usize) {
        let (socket, wire) = &mut self.wires[at];
        let mut bytes = 0;
        let ending = loop {
            if wire
                .owner
                .as_mut()
                .is_some_and(|owner| owner.poll_closed(cx).is_ready())
            {
                break Err(io::Error::new(
                    io::ErrorKind::ConnectionAborted,
                    "its owner dropped it",
                ));
            }
            if !wire.inbox.has_record() {
                let read = if wire.has_read_all {
                    Poll::Pending
                } else {
                    wire.poll_read(cx)
                };
                match read {
                    Poll::Ready(Ok(0)) => break Ok(()),
                    Poll::Ready(Ok(len)) => bytes += len,
                    Poll::Ready(Err(error)) => break Err(error),
                    Poll::Pending => match wire.broken.take() {
                        Some(error) => break Err(error),
                        None => return self.moved += bytes,
                    },
                }
            }
            let mut state = connection.lock();
            let session = &mut state.proto.tcp().session;
            let taken = session.receive(now(), *socket, wire.inbox.unread());
            wire.inbox.consume(taken);
            if bytes >= TURN_BYTES || !session.wants_input() {
                self.busy |= session.wants_input();
                return self.moved += bytes;
            }
        };
        wire.has_read_all = true;
        let mut state = connection.lock();
        let session = &mut state.proto.tcp().session;
        match ending {
            Ok(()) => session.on_end_of_input(now(), *socket),
            Err(error) => session.on_socket_error(now(), *socket, error),
        }
    }

    /// Runs the timers and sends. Returns whether the session goes on.
    fn transmit(&mut self, cx: &mut Context<'_>, connection: &ConnectionShared) -> bool {
        let (mut bytes, mut writes) = (0, 0);
        loop {
            let mut state = connection.lock();
            let (tcp, now) = (state.proto.tcp(), now());
            if self.deadline.take_if(|at| *at <= now).is_some() {
                tcp.session.handle_timeout(now);
            }
            self.act(cx, tcp);
            let has_turn = bytes < TURN_BYTES && writes < TURN_WRITES;
            if self.batch.len() < self.batch_size {
                self.batch = vec![0; self.batch_size];
            }
            let wanted_input = tcp.session.wants_input();
            let transmit = has_turn
                .then(|| tcp.session.poll_transmit(now, &mut self.batch))
                .flatten();
            self.busy |= !has_turn || (!wanted_input && tcp.session.wants_input());
            self.act(cx, tcp);
            let Some(transmit) = transmit else {
                let is_open = tcp.session.close_reason().is_none();
                self.deadline = tcp.session.poll_timeout();
                tcp.driver = Some(cx.waker().clone());
                connection.dispatch_events(&mut state, &mut self.wakers);
                self.moved += bytes;
                return is_open;
            };
            connection.dispatch_events(&mut state, &mut self.wakers);
            drop(state);
            self.wakers.drain(..).for_each(Waker::wake);
            (bytes, writes) = (bytes + transmit.len, writes + 1);
            if bytes > self.batch_size {
                self.batch_size = (4 * self.batch_size).min(BATCH_BYTES);
            }
            if let Some((_, wire)) = self
                .wires
                .iter_mut()
                .find(|(socket, _)| *socket == transmit.socket)
            {
                wire.send(cx, &mut self.batch, transmit.len, transmit.backlog);
                self.busy |= wire.broken.is_some();
            }
        }
    }

    /// Does what the session asks, and tells it which sockets are full.
    fn act(&mut self, cx: &mut Context<'_>, tcp: &mut TcpCore) {
        for (socket, wire) in tcp.accepted.drain(..) {
            self.controller.apply(&wire);
            self.wires.push((socket, wire));
            self.busy = true;
        }
        while let Some(action) = tcp.session.poll_action() {
            match action {
                Action::Connect {
                    socket,
                    path,
                    addresses,
                    fast_open,
                } => {
                    let mut remotes = std::mem::take(&mut self.remotes);
                    remotes.extend(remotes.is_empty().then_some(addresses.remote));
                    self.dials
                        .push((socket, Box::pin(race(tcp.route(path), remotes, fast_open))));
                    self.busy = true;
                }
                Action::Measure(measured) => {
                    if let Some((_, wire)) = self
                        .wires
                        .iter_mut()
                        .find(|(socket, _)| *socket == measured)
                    {
                        tcp.session.on_tcp_info(measured, wire.info());
                    }
                }
                Action::Close(socket, last) => {
                    if let Some(wire) = self.take(socket) {
                        tokio::spawn(wire.close(last, self.open.clone()));
                    }
                }
                Action::Abort(socket) => self.take(socket).into_iter().for_each(Wire::abort),
                Action::UseCongestion(name, id) => {
                    let outcome = self
                        .controller
                        .choose(name, self.wires.iter().map(|(_, wire)| wire));
                    id.into_iter()
                        .for_each(|id| tcp.session.answer_option(id, outcome.clone()));
                }
                Action::UseProgram(code, id) => self.controller.load(code, id),
                _ => {}
            }
        }
        if let Some((id, outcome)) = self
            .controller
            .poll_loaded(cx, self.wires.iter().map(|(_, wire)| wire))
        {
            tcp.session.answer_option(id, outcome);
            self.busy = true;
        }
        for (socket, wire) in &self.wires {
            tcp.session.set_blocked(*socket, wire.is_blocked());
        }
    }

    fn take(&mut self, wanted: SocketId) -> Option<Wire> {
        self.dials.retain(|(socket, _)| *socket != wanted);
        let at = self
            .wires
            .iter()
            .position(|(socket, _)| *socket == wanted)?;
        Some(self.wires.remove(at).1)
    }

    /// Frees the buffers of a session that has gone quiet. Returns when to look again.
    fn tend_buffers(&mut self) -> Option<Instant> {
        match self.release {
            Some(at) if now() < at => {}
            Some(_) if std::mem::take(&mut self.moved) < MAX_RECORD => {
                (self.batch, self.batch_size, self.release) = (Vec::new(), MAX_RECORD, None);
                self.wires
                    .iter_mut()
                    .for_each(|(_, wire)| wire.release_memory());
            }
            _ => self.release = Some(now() + BUFFER_TIME),
        }
        self.release
    }

    /// Ready if the time has come.
    fn arm_timer(&mut self, cx: &mut Context<'_>, at: Instant) -> Poll<()> {
        // Waking early is harmless, and cheaper than moving the timer.
        if self.sleep.is_elapsed() || at < self.sleep.deadline().into_std() {
            self.sleep.as_mut().reset(at.into());
        }
        self.sleep.as_mut().poll(cx)
    }
}

/// If the runtime shuts down or the task panics, nobody is left waiting for ever.
impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.connection.lock();
        state.proto.close(now(), 0u32.into(), &[]);
        self.connection
            .dispatch_events(&mut state, &mut self.wakers);
        let tcp = state.proto.tcp();
        // The waker holds this task, which holds the connection.
        let (id, _waker, _sockets) = (
            tcp.session.id(),
            tcp.driver.take(),
            std::mem::take(&mut tcp.accepted),
        );
        drop(state);
        retire(&self.connection, id);
        self.wakers.drain(..).for_each(Waker::wake);
    }
}
