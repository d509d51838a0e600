//! A peer that has the keys of a TCPLS session, and puts anything into its records.

mod tls;

use std::io;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_proto::internal::tcpls::{Action, MAX_RECORD, Session, SocketId, record_len};
use ebbtide_proto::tcpls::TcpOption;
use ebbtide_proto::{Dir, Endpoint, PathStatus, Side, WhenFull, fuzzing};

use crate::application::Application;
use crate::connection::configure;
use crate::ledger::{Ledger, Span};
use crate::net::{Setup, route};
use crate::peer::Parameters;
use crate::peer::frame::{Frame, MAX_VARINT};
use crate::speaker::{self, Speaker};
use crate::stock::{self, Stock, TCPLS};
use crate::{Input, noise, steps};

const ACK: u64 = 0x20;
const NEXT: u64 = 0x21;
const SETTINGS: u64 = 0x22;
const MESSAGE: u64 = 0x25;
const ECHO: u64 = 0x26;
const REPORT: u64 = 0x27;
const DRAIN: u64 = 0x28;
const MAX_PLAINTEXT: usize = 1 << 14;

struct Fuzzer {
    now: Instant,
    endpoint: Endpoint,
    target: Session,
    wires: Vec<Wire>,
    /// That of the first wire.
    secret: Arc<tls::Secret>,
    /// The one that the next record takes.
    current: usize,
    pending: Vec<Frame>,
    next_message: u64,
    tokens: Vec<[u8; 32]>,
    speaker: Speaker,
    ledger: Ledger,
    application: Application,
}

/// One TCP connection.
struct Wire {
    socket: SocketId,
    peer: Stock,
    /// What has yet to arrive, and what has arrived but was not taken.
    travelling: Vec<u8>,
    unread: Vec<u8>,
    records_heard: u64,
    carried: Vec<Span>,
    is_open: bool,
}

pub fn run(script: &[u8]) {
    let mut steps = steps(script);
    let mut fuzzer = Fuzzer::new(&mut steps.next().unwrap_or(Input(&[])));
    for mut step in steps.take(300) {
        fuzzer.step(&mut step);
    }
    fuzzer.exchange(usize::MAX);
    let is_open = fuzzer.target.close_reason().is_none();
    for wire in fuzzer
        .wires
        .into_iter()
        .filter(|wire| is_open && wire.is_open)
    {
        if wire.unread.is_empty() {
            fuzzer.ledger.acknowledge(wire.carried);
        }
    }
    (fuzzer.application).finish(fuzzer.target.streams(), &fuzzer.ledger);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let ticket = b"\x18\0\0\x04\0\0\x17\0\0\x01\0\0\0\0\0\x01n\0\x01t\0\x08\0\x2a\0\x04\0\0\x40\0";
    let key_update = [24, 0, 0, 24, 0, 0, 1, 1];
    let mut seeds = [noise(0..30, 10, &[]), noise(30..60, 10, &[&[22], &[23, 1]])].concat();
    seeds.extend([noise(0..4, 1, &[ticket]), noise(4..8, 1, &[&key_update])].concat());
    // Each message, while data is under way on two connections.
    for kind in 0..12 {
        let steps: [&[u8]; 3] = [&[22], &[16, 0, 0, 0, 200], &[9, 8, kind, 1, 1]];
        seeds.extend(noise(
            u64::from(kind) * 3..u64::from(kind) * 3 + 3,
            1,
            &steps,
        ));
    }
    seeds
}

impl Fuzzer {
    fn new(input: &mut Input<'_>) -> Self {
        let (now, side) = (Instant::now(), input.pick(&[Side::Server, Side::Client]));
        let setup = Setup::new().transport(|config| configure(config, input));
        let (endpoint, mut parameters) = (setup.endpoint(now), Parameters::default());
        let limit = input.pick(&[1 << 20, 3000]);
        (0x04..=0x09)
            .chain([0x20])
            .for_each(|id| parameters.set_number(id, limit));
        let flags = u64::from(!input.rarely()) | if side == Side::Client { 2 } else { 0 };
        let settings = Frame::new(SETTINGS, &[flags, 0]).data(&parameters.to_bytes());
        let settings = speaker::payload(&[settings], true, false);

        let (mut peer, secret) = tls::peer(!side);
        peer.say(&settings);
        let target = match side {
            Side::Server => {
                let mut attempt = stock::attempt(now, &endpoint);
                peer.attempt(&mut attempt);
                attempt.into_session(now).expect("a session")
            }
            Side::Client => {
                let session = Session::connect(now, &endpoint, setup.client, route(0), "localhost");
                let mut session = session.expect("usable settings");
                session.poll_action();
                session.on_connected(now, SocketId::FIRST, route(0));
                session
            }
        };
        let first = !side as u64;
        let mut fuzzer = Self {
            now,
            endpoint,
            target,
            wires: vec![Wire::new(SocketId::FIRST, peer)],
            secret,
            current: 0,
            pending: Vec::new(),
            next_message: 0,
            tokens: Vec::new(),
            speaker: Speaker::new([0, 4, 2, 0, 280].map(|id| id + first).into()),
            ledger: Ledger::default(),
            application: Application::default(),
        };
        (0..3).for_each(|_| fuzzer.exchange(usize::MAX));
        assert!(!fuzzer.target.is_handshaking() && fuzzer.target.close_reason().is_none());
        fuzzer
    }

    fn step(&mut self, input: &mut Input<'_>) {
        match input.below(32) {
            0..5 => {
                self.pending.push(self.speaker.data(input));
                self.send(input);
            }
            5 | 6 => {
                let (id, len) = (self.speaker.stream(input), speaker::length(input));
                for _ in 0..input.below(16) {
                    let frame = self.speaker.data_at(id, self.speaker.end(id), len);
                    self.pending.push(frame);
                    self.send(&mut Input(&[]));
                }
            }
            7 => self.pending.push(self.speaker.data(input)),
            8 => self.pending.push(self.speaker.any(input)),
            9..12 => {
                let frame = self.own_frame(input);
                self.pending.push(frame);
                self.send(input);
            }
            12..16 => {
                while let Some(datagram) = self.target.read_datagram() {
                    self.ledger.check_datagram(&datagram);
                }
                (self.application).read(input, self.target.streams(), &self.ledger);
            }
            16..19 => {
                self.application.write(input, self.target.streams());
                self.speaker.streams.truncate(5);
                let writers = self.application.writers().filter(|id| id.dir() == Dir::Bi);
                self.speaker.streams.extend(writers.map(u64::from));
            }
            19..22 => {
                let heard = self.wires[self.current].records_heard;
                let records = heard.saturating_sub(input.below(3) as u64);
                (self.pending).push(Frame::new(ACK, &[records, input.number()]));
                self.send(input);
            }
            22 => self.join(input),
            23 => self.current = input.below(self.wires.len()),
            24 => self.send_tls(input),
            25 => self.disturb(input),
            26..29 => {
                let unit = input.pick(&[1, 1, 1, 20]);
                self.now += Duration::from_millis(unit * (1 + input.byte() as u64));
            }
            _ => self.steer(input),
        }
        match input.below(4) {
            0 | 1 => self.exchange(usize::MAX),
            2 => self.exchange(input.word()),
            _ => {}
        }
    }

    /// One of the frames that QUIC does not have.
    fn own_frame(&mut self, input: &mut Input<'_>) -> Frame {
        match input.below(16) {
            0..4 => {
                let id = self.speaker.stream(input);
                let offset = (self.speaker.end(id) + input.number()).saturating_sub(input.number());
                Frame::new(NEXT, &[id, offset.min(MAX_VARINT)])
            }
            4 => Frame::new(input.pick(&[ECHO, ECHO, DRAIN]), &[]),
            5 => Frame::new(ACK, &[input.number(), input.number()]),
            6 => {
                let mut report = Frame::new(REPORT, &[input.number()]);
                for _ in 0..2 {
                    report = report.bytes(&[4]).bytes(&[input.byte(); 4]).bytes(&[1, 1]);
                }
                let numbers = [(); 7].map(|()| Frame::new(input.number(), &[]));
                let numbers = speaker::payload(&numbers, true, false);
                report.bytes(&numbers).bytes(&[input.byte(); 2])
            }
            7 => Frame::new(MESSAGE, &[self.next_message + input.below(200) as u64])
                .data(input.bytes()),
            _ => {
                self.next_message += 1;
                Frame::new(MESSAGE, &[self.next_message - 1]).data(&message(input))
            }
        }
    }

    fn send(&mut self, input: &mut Input<'_>) {
        let (frames, how) = (mem::take(&mut self.pending), input.below(32));
        let mut record = speaker::payload(&frames, true, how % 2 == 0);
        let mut pieces = Vec::from_iter(frames.iter().filter_map(speaker::piece));
        if how == 31 {
            input.damage(&mut record);
            pieces = fuzzing::record_pieces(&record);
        }
        if record.len() > MAX_PLAINTEXT {
            return;
        }
        let wire = &mut self.wires[self.current];
        wire.peer.say(&record);
        wire.flush();
        if how == 30 && !record.is_empty() {
            let at = wire.travelling.len() - 1 - input.word() % record.len();
            wire.travelling[at] ^= 1;
        } else {
            wire.carried.extend(self.ledger.note(pieces));
        }
    }

    /// Sends an authentic record of another type than application data, with any content.
    fn send_tls(&mut self, input: &mut Input<'_>) {
        let (kind, padding) = (input.pick(&[22, 22, 22, 21, 20, 24]), input.below(4));
        let (wire, inner) = (
            &mut self.wires[0],
            [input.rest(), &[kind], &vec![0; padding]].concat(),
        );
        wire.flush();
        let start = wire.travelling.len();
        wire.peer.say(&[0]);
        wire.flush();
        if let Some(record) = self.secret.replace(&wire.travelling[start..], inner) {
            wire.travelling.splice(start.., record);
        }
    }

    /// Adds a connection to a server's session.
    fn join(&mut self, input: &mut Input<'_>) {
        let Some(token) = input.recent(&self.tokens).filter(|_| self.wires.len() < 5) else {
            return;
        };
        let path = input.pick(&[1, 2, 0, 1000]);
        if self.target.side() == Side::Client {
            return;
        }
        if input.rarely() {
            let (mut hello, mut attempt) = (Vec::new(), stock::attempt(self.now, &self.endpoint));
            _ = Stock::client(&[TCPLS]).tls.write_tls(&mut hello);
            input.damage(&mut hello);
            _ = (attempt.receive(&mut hello), attempt.take_output());
            return assert!(attempt.purpose().is_none());
        }
        let (mut peer, mut attempt) = Stock::knock(self.now, &self.endpoint, &[TCPLS]);
        let proof = self.wires[0].peer.proof(&peer, 0, token, path);
        peer.say(&stock::join_frame(token, path, &proof));
        peer.attempt(&mut attempt);
        if let Ok(socket) = self.target.join(self.now, attempt) {
            self.wires.push(Wire::new(socket, peer));
        }
    }

    /// What can happen to a connection beneath its frames.
    fn disturb(&mut self, input: &mut Input<'_>) {
        let (wire, now) = (&mut self.wires[self.current], self.now);
        match input.below(8) {
            0..3 => return drop(wire.peer.tls.refresh_traffic_keys()),
            3 | 4 => return self.target.set_blocked(wire.socket, input.flag()),
            5 => (self.target).on_socket_error(now, wire.socket, io::ErrorKind::Other.into()),
            6 => self.target.on_end_of_input(now, wire.socket),
            _ => {
                wire.travelling.extend(input.rest());
                return;
            }
        }
        wire.is_open = false;
    }

    /// What an application can ask of the session as a whole.
    fn steer(&mut self, input: &mut Input<'_>) {
        let (target, now, how, n) = (&mut self.target, self.now, input.below(12), input.byte());
        let path = u32::from(n % 3).into();
        let status = input.pick(&[PathStatus::Available, PathStatus::Backup]);
        match how {
            0 => _ = target.echo(path),
            1 => _ = target.open_path(now, route(n % 3), status),
            2 => _ = target.close_path(now, path),
            3 => _ = target.set_path_status(path, status),
            4 => _ = target.migrate(now, route(n % 3)),
            5 => target.force_key_update(),
            6 => target.set_failover(now, n % 2 == 0),
            7 => target.set_record_size(input.word()),
            8 => _ = target.send_option(now, &TcpOption::Congestion("bbr".into())),
            9 => _ = (target.paths(), target.stats(), target.path_details(path)),
            10 => {
                let stream = input.recent(self.application.writers());
                _ = stream.map(|stream| target.pin_stream(stream, Some(path)));
            }
            _ => _ = target.send_datagram(vec![n; 100].into(), WhenFull::DropOldest, None),
        }
    }

    /// Lets up to `len` bytes arrive on each connection, and takes all that the target has to say.
    fn exchange(&mut self, len: usize) {
        let (target, now) = (&mut self.target, self.now);
        for wire in self.wires.iter_mut().filter(|wire| wire.is_open) {
            wire.flush();
            let len = len.min(wire.travelling.len());
            if len > 0 {
                wire.unread.extend(wire.travelling.drain(..len));
                let taken = target.receive(now, wire.socket, &mut wire.unread);
                wire.unread.drain(..taken);
            }
        }
        if target.poll_timeout().is_some_and(|at| at <= now) {
            target.handle_timeout(now);
        }
        let mut out = vec![0; 2 * MAX_RECORD];
        while let Some(transmit) = self.target.poll_transmit(now, &mut out) {
            self.hear(transmit.socket, &out[..transmit.len]);
        }
        while let Some(action) = self.target.poll_action() {
            self.act(action);
        }
        while let Some(event) = self.target.poll_event() {
            self.application.on_event(&event);
        }
        while self.target.poll_notice().is_some() {}
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Connect { socket, .. } => {
                let error = io::ErrorKind::ConnectionRefused.into();
                self.target.on_socket_error(self.now, socket, error);
            }
            Action::Close(socket, _) | Action::Abort(socket) => {
                let wires = self.wires.iter_mut().filter(|wire| wire.socket == socket);
                wires.for_each(|wire| wire.is_open = false);
            }
            _ => {}
        }
    }

    fn hear(&mut self, socket: SocketId, mut records: &[u8]) {
        let mut wires = self.wires.iter_mut();
        let wire = wires.find(|wire| wire.socket == socket).expect("a socket");
        while let Some(record) = record_len(records).and_then(|len| records.split_off(..len)) {
            wire.peer.hear(record);
            assert_eq!(wire.peer.error, None);
            self.tokens.extend(wire.peer.tokens());
            let plaintext = mem::take(&mut wire.peer.heard);
            wire.records_heard += u64::from(!plaintext.is_empty());
            for piece in fuzzing::record_pieces(&plaintext) {
                self.application.check_sent(&piece);
            }
        }
        assert!(records.is_empty());
    }
}

impl Wire {
    fn new(socket: SocketId, mut peer: Stock) -> Self {
        Self {
            socket,
            // A server's settings come with its handshake.
            records_heard: u64::from(!mem::take(&mut peer.heard).is_empty()),
            peer,
            travelling: Vec::new(),
            unread: Vec::new(),
            carried: Vec::new(),
            is_open: true,
        }
    }

    fn flush(&mut self) {
        while self.peer.tls.wants_write() {
            let written = self.peer.tls.write_tls(&mut self.travelling);
            written.expect("a vector has room");
        }
    }
}

/// A well-formed message of any type.
fn message(input: &mut Input<'_>) -> Vec<u8> {
    let kind = 1 + input.below(12) as u8;
    let numbers = [1, 0, 2, 2, 0, 2, 1, 0, 1, 1, 1, 1][usize::from(kind - 1)];
    let numbers = Vec::from_iter((0..numbers).map(|_| Frame::new(input.number(), &[])));
    let rest = match kind {
        1 => vec![input.byte(); 32],
        2 => vec![1, 4, 10, 0, 0, input.byte(), 1, 187],
        5 => vec![input.byte()],
        7 | 8 | 11 => input.bytes().to_vec(),
        _ => Vec::new(),
    };
    [vec![kind], speaker::payload(&numbers, false, false), rest].concat()
}
