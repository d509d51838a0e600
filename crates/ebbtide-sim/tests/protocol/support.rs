//! What the tests share: a simulation for each version, and ways to watch it.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbtide_proto::{
    Connection, ConnectionHandle, Event, HandshakeInfo, PathStats, ReadError, Side, StreamId,
    TransportConfig, Version,
};
use ebbtide_sim::{CLIENT, Conditions, Datagram, Link, Pair, Sim, Transfer};
use serde_json::Value;

pub(crate) const VERSIONS: [Version; 3] = [Version::V1, Version::V2, Version::Reverso];
pub(crate) const SIDES: [Side; 2] = [Side::Client, Side::Server];
/// The round trip of the default conditions.
pub(crate) const RTT: Duration = ms(20);

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A simulation whose client speaks only `version`, which a failing test's output then names.
pub(crate) fn sim_in(version: Version, conditions: Conditions) -> Sim {
    println!("in {version}");
    let mut sim = Sim::new(version.number().into(), conditions);
    sim.client_config.versions(&[version]);
    sim
}

/// One simulation for each version, on a flawless network.
pub(crate) fn sims() -> impl Iterator<Item = Sim> {
    sims_on(Conditions::default())
}

pub(crate) fn sims_on(conditions: Conditions) -> impl Iterator<Item = Sim> {
    VERSIONS
        .into_iter()
        .map(move |version| sim_in(version, conditions))
}

/// Connects, and waits for the tickets, tokens, IDs and MTU probes that follow the handshake.
#[track_caller]
pub(crate) fn settled(sim: &mut Sim) -> Pair {
    let pair = sim.connect();
    sim.run_for(ms(1000));
    pair
}

/// Moves `bytes` in each direction, and checks them.
#[track_caller]
pub(crate) fn exchange(sim: &mut Sim, pair: Pair, bytes: u64) {
    let [mut up, mut down] = SIDES.map(|side| Transfer::new(pair, side, &[bytes]));
    sim.run_until(|sim| up.pump(sim) & down.pump(sim));
}

/// Moves `bytes` from the server to the client, and returns how long that took.
#[track_caller]
pub(crate) fn download(sim: &mut Sim, pair: Pair, bytes: u64) -> Duration {
    let start = sim.now;
    Transfer::new(pair, Side::Server, &[bytes]).run(sim);
    sim.now - start
}

/// A download that never ends.
pub(crate) fn endless(pair: Pair) -> Transfer {
    Transfer::new(pair, Side::Server, &[1 << 40])
}

/// Keeps a transfer going for `time`, and returns the bytes that arrived.
pub(crate) fn pump_for(sim: &mut Sim, transfer: &mut Transfer, time: Duration) -> u64 {
    let before = transfer.received();
    sim.run_with(time, |sim| {
        transfer.pump(sim);
    });
    transfer.received() - before
}

/// Reads all that a stream has, and says why there is no more; `None` at its end.
pub(crate) fn drain(end: &mut Connection, id: StreamId) -> (Vec<u8>, Option<ReadError>) {
    let mut data = Vec::new();
    loop {
        match end.streams().read_chunk(id, usize::MAX) {
            Ok(Some(chunk)) => data.extend(chunk),
            outcome => return (data, outcome.err()),
        }
    }
}

pub(crate) fn path(sim: &mut Sim, pair: Pair, side: Side) -> PathStats {
    sim.end(pair, side).stats().paths.remove(0)
}

pub(crate) fn info(sim: &mut Sim, pair: Pair, side: Side) -> HandshakeInfo {
    sim.end(pair, side).handshake_info().unwrap()
}

/// A client whose handshake has not completed.
pub(crate) fn client(sim: &mut Sim, handle: ConnectionHandle) -> &mut Connection {
    sim.client.connections.get_mut(&handle).unwrap()
}

/// Whether an end has had `event` since this was last asked.
pub(crate) fn took(sim: &mut Sim, side: Side, event: &Event) -> bool {
    let host = match side {
        Side::Client => &mut sim.client,
        Side::Server => &mut sim.server,
    };
    host.events.extract_if(.., |seen| seen.1 == *event).count() > 0
}

/// The datagrams that have entered a link.
pub(crate) type Capture = Rc<RefCell<Vec<Datagram>>>;

pub(crate) fn capture(link: &mut Link) -> Capture {
    capture_if(link, |_| true)
}

/// Records every datagram, and lets through those whose index `passes`.
pub(crate) fn capture_if(link: &mut Link, passes: impl Fn(usize) -> bool + 'static) -> Capture {
    let capture = Capture::default();
    let seen = capture.clone();
    link.tap(move |datagram| {
        seen.borrow_mut().push(datagram.clone());
        passes(seen.borrow().len() - 1)
    });
    capture
}

/// Takes what the client sends next off the network.
pub(crate) fn intercept(sim: &mut Sim) -> Vec<Datagram> {
    let flight = capture_if(&mut sim.up, |_| false);
    sim.step(sim.now);
    sim.up.untap();
    flight.take()
}

/// The qlog output of each side's connections.
#[derive(Clone, Default)]
pub(crate) struct Traces([Sink; 2]);

#[derive(Clone, Default)]
struct Sink(Arc<Mutex<Vec<u8>>>);

impl Traces {
    pub(crate) fn attach<'a>(&self, config: &'a mut TransportConfig) -> &'a mut TransportConfig {
        let sinks = self.0.clone();
        config.qlog(move |side, _| Some(Box::new(sinks[side as usize].clone())))
    }

    pub(crate) fn text(&self, side: Side) -> String {
        String::from_utf8(self.0[side as usize].0.lock().unwrap().clone()).unwrap()
    }

    /// Every record but the headers.
    pub(crate) fn events(&self, side: Side) -> Vec<Value> {
        let text = self.text(side);
        let records = text.split('\x1e').skip(1);
        records
            .map(|record| serde_json::from_str::<Value>(record).unwrap())
            .filter(|record| record.get("name").is_some())
            .collect()
    }

    /// The frames of one type that a side has sent.
    pub(crate) fn frames_sent(&self, side: Side, frame_type: &str) -> Vec<Value> {
        let packets = self.events(side).into_iter();
        packets
            .filter(|event| event["name"] == "quic:packet_sent")
            .flat_map(|event| event["data"]["frames"].as_array().unwrap().clone())
            .filter(|frame| frame["frame_type"] == frame_type)
            .collect()
    }
}

impl io::Write for Sink {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An address on another host than the client's.
pub(crate) const ELSEWHERE: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 7)), 7000);

/// Translates the client's address, and drops whatever comes to an earlier translation.
pub(crate) struct Nat(Rc<Cell<SocketAddr>>);

impl Nat {
    pub(crate) fn install(sim: &mut Sim) -> Self {
        let outside = Rc::new(Cell::new(CLIENT));
        let (up, down) = (outside.clone(), outside.clone());
        sim.up.tap(move |datagram| {
            datagram.from = up.get();
            true
        });
        sim.down
            .tap(move |datagram| std::mem::replace(&mut datagram.to, CLIENT) == down.get());
        Self(outside)
    }

    pub(crate) fn set(&self, outside: SocketAddr) {
        self.0.set(outside);
    }
}

/// Closes one end with code 7 and the reason "done".
pub(crate) fn close(sim: &mut Sim, pair: Pair, side: Side) {
    let now = sim.now;
    sim.end(pair, side).close(now, 7u32.into(), b"done");
}
