//! A client and a server, joined by TCP connections that deliver in pieces of any size.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ebbtide_proto::internal::tcpls::{Acceptor, Action, Attempt, Purpose, Session, SocketId};
use ebbtide_proto::tcpls::{self, Notice, TcpInfo};
use ebbtide_proto::{
    Addresses, ClientConfig, ConnectionError, Endpoint, EndpointConfig, Event, PathId, PathStatus,
    ServerConfig, Side, TransportConfig,
};
use ebbtide_sim::Identity;

pub(crate) const TICK: Duration = Duration::from_millis(1);
/// What a socket holds before it is full.
const SOCKET_BUFFER: usize = 32 << 10;

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The client's view of one of the ways to the server.
pub(crate) fn route(number: u8) -> Addresses {
    Addresses {
        local: SocketAddr::from(([10, 0, number, 1], 0)),
        remote: SocketAddr::from(([10, 0, 0, 2], 443)),
    }
}

pub(crate) struct Setup {
    pub(crate) client: ClientConfig,
    pub(crate) server: ServerConfig,
}

impl Setup {
    pub(crate) fn new() -> Self {
        let (mut client, mut server) = (Identity::shared().client(), Identity::shared().server());
        client.alpn(&[b"test"]);
        server.alpn(&[b"test"]);
        Self { client, server }
    }

    pub(crate) fn transport(
        mut self,
        edit: impl FnOnce(&mut TransportConfig) -> &mut TransportConfig,
    ) -> Self {
        let config = Arc::new(edit(&mut TransportConfig::default()).clone());
        self.client.transport_config(config.clone());
        self.server.transport_config(config);
        self
    }

    pub(crate) fn tcpls(self, edit: impl FnOnce(&mut tcpls::Config) -> &mut tcpls::Config) -> Self {
        self.transport(|config| config.tcpls(settings(edit)))
    }

    pub(crate) fn endpoint(&self, now: Instant) -> Endpoint {
        Endpoint::new(
            EndpointConfig::default(),
            Some(self.server.clone()),
            now,
            SystemTime::now(),
        )
    }

    pub(crate) fn start(&self, seed: u64) -> Net {
        let now = Instant::now();
        let endpoint = self.endpoint(now);
        let client = Session::connect(now, &endpoint, self.client.clone(), route(0), "localhost");
        Net {
            now,
            rng: fastrand::Rng::with_seed(seed),
            endpoint,
            sessions: [Some(client.unwrap()), None],
            wires: Vec::new(),
            events: Default::default(),
            notices: Default::default(),
            requests: Default::default(),
            dark: Vec::new(),
            rate: 20_000,
            tcp: Default::default(),
            attempt_errors: Vec::new(),
        }
    }

    /// A session whose client holds its tokens and tickets.
    pub(crate) fn connect(&self, seed: u64) -> Net {
        let mut net = self.start(seed);
        net.until("the handshake", |net| {
            net.has_seen(Side::Server, &Event::Connected)
        });
        net.wait(ms(40));
        net
    }
}

pub(crate) fn settings(
    edit: impl FnOnce(&mut tcpls::Config) -> &mut tcpls::Config,
) -> tcpls::Config {
    edit(&mut tcpls::Config::default()).clone()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    Reset,
    /// The receiver sees a FIN.
    End,
    Silence,
    /// One bit is flipped.
    Corruption,
}

pub(crate) struct Wire {
    addresses: Addresses,
    /// By the side that owns the socket.
    sockets: [Option<SocketId>; 2],
    attempt: Option<Attempt>,
    /// By the side that receives.
    lanes: [Lane; 2],
    is_reset: bool,
    is_silent: bool,
    /// Nothing reaches this side.
    pub(crate) deaf: Option<Side>,
    /// Strikes once that side has received so many more bytes.
    pub(crate) fault: Option<(Side, usize, Fault)>,
}

#[derive(Default)]
struct Lane {
    travelling: VecDeque<u8>,
    unread: Vec<u8>,
    /// Whether any of that has arrived since it was last offered.
    is_fresh: bool,
    is_ended: bool,
}

pub(crate) struct Net {
    pub(crate) now: Instant,
    pub(crate) rng: fastrand::Rng,
    endpoint: Endpoint,
    pub(crate) sessions: [Option<Session>; 2],
    /// Every connection that was ever made, oldest first.
    pub(crate) wires: Vec<Wire>,
    pub(crate) events: [Vec<Event>; 2],
    pub(crate) notices: [Vec<Notice>; 2],
    /// The actions that are about options.
    pub(crate) requests: [Vec<Action>; 2],
    /// The routes that drop everything.
    pub(crate) dark: Vec<u8>,
    /// The most bytes that a connection delivers in a tick.
    pub(crate) rate: usize,
    /// What each side's kernel says.
    pub(crate) tcp: [TcpInfo; 2],
    pub(crate) attempt_errors: Vec<ConnectionError>,
}

impl Net {
    pub(crate) fn end(&mut self, side: Side) -> &mut Session {
        self.sessions[side as usize].as_mut().expect("a session")
    }

    pub(crate) fn client(&mut self) -> &mut Session {
        self.end(Side::Client)
    }

    pub(crate) fn server(&mut self) -> &mut Session {
        self.end(Side::Server)
    }

    pub(crate) fn has_seen(&self, side: Side, event: &Event) -> bool {
        self.events[side as usize].contains(event)
    }

    pub(crate) fn count(&self, side: Side, wanted: impl Fn(&Notice) -> bool) -> usize {
        self.notices[side as usize]
            .iter()
            .filter(|notice| wanted(notice))
            .count()
    }

    pub(crate) fn open(&mut self, number: u8, status: PathStatus) -> PathId {
        let now = self.now;
        let id = self.client().open_path(now, route(number), status).unwrap();
        self.until("a join", |net| {
            net.has_seen(Side::Client, &Event::PathOpened(id))
        });
        id
    }

    pub(crate) fn ending(&mut self, side: Side) -> ConnectionError {
        self.until("the end", |net| net.end(side).close_reason().is_some());
        self.end(side).close_reason().unwrap().clone()
    }

    #[track_caller]
    pub(crate) fn until(
        &mut self,
        what: &str,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> Duration {
        let start = self.now;
        while !done(self) {
            if self.now > start + Duration::from_secs(60) {
                let ends = self
                    .sessions
                    .each_ref()
                    .map(|end| end.as_ref().map(Session::close_reason));
                panic!(
                    "waited in vain for {what}: {ends:?}, {:?}",
                    self.attempt_errors
                );
            }
            self.step();
        }
        self.now - start
    }

    pub(crate) fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.until("time to pass", |net| net.now >= end);
    }

    pub(crate) fn step(&mut self) {
        self.now += TICK;
        for at in 0..self.wires.len() {
            for side in [Side::Client, Side::Server] {
                self.deliver(at, side);
            }
        }
        for side in [Side::Client, Side::Server] {
            if let Some(mut session) = self.sessions[side as usize].take() {
                self.drive(side, &mut session);
                self.sessions[side as usize] = Some(session);
            }
        }
    }

    fn is_dark(&self, addresses: Addresses) -> bool {
        self.dark
            .iter()
            .any(|number| route(*number).local.ip() == addresses.local.ip())
    }

    fn deliver(&mut self, at: usize, side: Side) {
        if self.wires[at].is_silent || self.is_dark(self.wires[at].addresses) {
            return;
        }
        let piece = if self.rng.u8(..8) == 0 {
            self.rng.usize(1..8)
        } else {
            self.rng.usize(1..=self.rate)
        };
        self.wires[at].carry(side, piece);
        if side == Side::Server {
            self.advance_attempt(at);
        }
        let wire = &mut self.wires[at];
        let (Some(socket), Some(session)) = (
            wire.sockets[side as usize],
            &mut self.sessions[side as usize],
        ) else {
            return;
        };
        let lane = &mut wire.lanes[side as usize];
        if lane.is_fresh {
            let taken = session.receive(self.now, socket, &mut lane.unread);
            lane.unread.drain(..taken);
        }
        lane.is_fresh = false;
        if wire.is_reset {
            session.on_socket_error(self.now, socket, io::ErrorKind::ConnectionReset.into());
        } else if lane.is_ended && lane.travelling.is_empty() {
            session.on_end_of_input(self.now, socket);
        }
    }

    fn advance_attempt(&mut self, at: usize) {
        let wire = &mut self.wires[at];
        let Some(mut attempt) = wire.attempt.take() else {
            return;
        };
        let [to_client, to_server] = &mut wire.lanes;
        let outcome = attempt.receive(&mut to_server.unread);
        to_client.travelling.extend(attempt.take_output());
        match outcome {
            Ok(taken) => drop(to_server.unread.drain(..taken)),
            Err(error) => {
                to_client.is_ended = true;
                return self.attempt_errors.push(error);
            }
        }
        let joined = match (attempt.purpose(), &mut self.sessions[1]) {
            (None, _) => return wire.attempt = Some(attempt),
            (Some(Purpose::Session), server) => {
                *server = attempt.into_session(self.now);
                Ok(SocketId::FIRST)
            }
            (Some(Purpose::Join(id)), Some(server)) if server.id() == Some(id) => {
                server.join(self.now, attempt)
            }
            (Some(Purpose::Join(_)), _) => Err(attempt.refuse()),
        };
        match joined {
            Ok(socket) => wire.sockets[1] = Some(socket),
            Err(refusal) => {
                to_client.travelling.extend(refusal);
                to_client.is_ended = true;
            }
        }
    }

    fn drive(&mut self, side: Side, session: &mut Session) {
        if session.poll_timeout().is_some_and(|at| at <= self.now) {
            session.handle_timeout(self.now);
        }
        let mut out = vec![0; 40_000];
        loop {
            self.act(side, session);
            for wire in &self.wires {
                if let Some(socket) = wire.sockets[side as usize] {
                    session.set_blocked(
                        socket,
                        wire.lanes[!side as usize].travelling.len() > SOCKET_BUFFER,
                    );
                }
            }
            let Some(transmit) = session.poll_transmit(self.now, &mut out) else {
                break;
            };
            let wire = self
                .wire(side, transmit.socket)
                .expect("a socket that is open");
            wire.lanes[!side as usize]
                .travelling
                .extend(&out[..transmit.len]);
        }
        self.act(side, session);
        self.events[side as usize].extend(std::iter::from_fn(|| session.poll_event()));
        self.notices[side as usize].extend(std::iter::from_fn(|| session.poll_notice()));
    }

    fn act(&mut self, side: Side, session: &mut Session) {
        while let Some(action) = session.poll_action() {
            match action {
                Action::Connect { addresses, .. } if self.is_dark(addresses) => {}
                Action::Connect {
                    socket,
                    mut addresses,
                    ..
                } => {
                    addresses.local.set_port(40_000 + self.wires.len() as u16);
                    let seen = Addresses {
                        local: addresses.remote,
                        remote: addresses.local,
                    };
                    self.wires.push(Wire {
                        addresses,
                        sockets: [Some(socket), None],
                        attempt: Acceptor::of(&self.endpoint)
                            .unwrap()
                            .attempt(self.now, seen)
                            .ok(),
                        lanes: Default::default(),
                        is_reset: false,
                        is_silent: false,
                        deaf: None,
                        fault: None,
                    });
                    session.on_connected(self.now, socket, addresses);
                }
                Action::Measure(socket) => session.on_tcp_info(socket, self.tcp[side as usize]),
                Action::Close(socket, last) => {
                    if let Some(wire) = self.wire(side, socket) {
                        wire.sockets[side as usize] = None;
                        wire.lanes[!side as usize].travelling.extend(last);
                        wire.lanes[!side as usize].is_ended = true;
                    }
                }
                Action::Abort(socket) => {
                    if let Some(wire) = self.wire(side, socket) {
                        (wire.sockets[side as usize], wire.is_reset) = (None, true);
                    }
                }
                request => self.requests[side as usize].push(request),
            }
        }
    }

    fn wire(&mut self, side: Side, socket: SocketId) -> Option<&mut Wire> {
        self.wires
            .iter_mut()
            .rfind(|wire| wire.sockets[side as usize] == Some(socket))
    }
}

impl Wire {
    pub(crate) fn is_live(&self) -> bool {
        self.sockets[0].is_some() && !self.is_reset && !self.is_silent
    }

    /// Moves up to `len` bytes to where `side` reads them.
    fn carry(&mut self, side: Side, len: usize) {
        let lane = &mut self.lanes[side as usize];
        let mut len =
            len.min(lane.travelling.len()) * usize::from(!self.is_reset && self.deaf != Some(side));
        if let Some((_, left, _)) = self.fault.as_mut().filter(|fault| fault.0 == side) {
            len = len.min(*left);
            *left -= len;
        }
        lane.unread.extend(lane.travelling.drain(..len));
        lane.is_fresh |= len > 0;
        match self
            .fault
            .filter(|fault| (fault.0, fault.1) == (side, 0))
            .map(|fault| fault.2)
        {
            None => return,
            Some(Fault::Reset) => self.is_reset = true,
            Some(Fault::Silence) => self.is_silent = true,
            Some(Fault::End) => (lane.travelling, lane.is_ended) = (VecDeque::new(), true),
            Some(Fault::Corruption) => match lane.travelling.front_mut() {
                Some(byte) => *byte ^= 4,
                None => return,
            },
        }
        self.fault = None;
    }
}
