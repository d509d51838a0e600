//! A peer that has the keys of an established QUIC connection, and says anything.

mod extension;
mod hearing;
mod setup;
mod speaking;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use ebbtide_proto::{
    Addresses, ConnectionError, Dir, Ecn, PathStatus, TransportErrorCode, WhenFull,
};
use ebbtide_sim::Datagram;

use self::extension::Framing;
use self::hearing::Heard;
pub(crate) use self::setup::configure;
use self::setup::{Outbox, PspRoute};
use crate::application::Application;
use crate::ledger::{Ledger, Span};
use crate::peer::Rig;
use crate::peer::frame::Frame;
use crate::speaker::{self, Speaker};
use crate::{Input, noise, script, steps};

struct Fuzzer {
    rig: Rig,
    outbox: Outbox,
    heard: Heard,
    speaker: Speaker,
    ledger: Ledger,
    application: Application,
    /// If the target has the extension.
    extension: Option<Framing>,
    /// For the next packet.
    pending: Vec<Frame>,
    /// The path, the addresses as the target sees them, and the mark of the next packet.
    path: u64,
    route: Addresses,
    ecn: Ecn,
    first_route: Addresses,
    /// If there is one, every packet goes inside PSP.
    psp: Option<PspRoute>,
    /// Whether they use the keys after the first update.
    updated: bool,
    next_numbers: BTreeMap<u64, u64>,
    /// The numbers on the first path from here on are the fuzzer's, not the handshake's.
    first_number: u64,
    /// By path and number, the stream data that the target has yet to acknowledge.
    carried: BTreeMap<(u64, u64), Vec<Span>>,
    /// Every authentic datagram, including those that were held back.
    sealed: Vec<Datagram>,
    /// The bytes from each address, and the addresses that may have been validated.
    credit: BTreeMap<SocketAddr, usize>,
    validated: BTreeSet<SocketAddr>,
}

pub fn run(script: &[u8]) {
    let mut steps = steps(script);
    let mut fuzzer = Fuzzer::new(&mut steps.next().unwrap_or(Input(&[])));
    for mut step in steps.take(300) {
        fuzzer.step(&mut step);
    }
    fuzzer.wait(Duration::from_millis(100));
    let target = fuzzer.rig.target();
    if let Some(ConnectionError::TransportError(error)) = target.close_reason() {
        assert_ne!(error.code(), TransportErrorCode::INTERNAL_ERROR, "{error}");
    }
    fuzzer.application.finish(target.streams(), &fuzzer.ledger);
}

pub fn seeds() -> Vec<Vec<u8>> {
    // The second path opens, whichever end is the client.
    let paths: [&[u8]; 7] = [&[20], &[29, 0], &[22, 1, 1], &[20], &[20], &[20], &[18]];
    let mut seeds = [noise(0..40, 14, &[]), noise(40..80, 14, &paths)].concat();
    // Then, with data under way, each frame and each request about either path, and a second's pause.
    let frames = (0..speaker::FRAME_TYPES).map(|kind| [9, kind]);
    for (seed, [how, kind]) in (0..).zip(frames.chain((0..16).map(|kind| [29, kind]))) {
        for path in [0, 1] {
            let rest: [&[u8]; 4] = [&[16, 0, 0, 0, 200], &[how, kind, path], &[18], &[25, 3, 99]];
            let seed = 2 * seed + u64::from(path);
            seeds.extend(noise(seed..seed + 1, 2, &[&paths[..], &rest].concat()));
        }
    }
    // An extension's frames around data, in each direction and framing; then a cut or refused one.
    for setup in [[0, 0, 2], [0, 0, 3], [1, 0, 2], [1, 0, 3]] {
        let start: [&[u8]; 6] = [&setup, b"\x0f\x02hi", &[7], &[15], &[10], &[25, 3]];
        let cut: [&[u8]; 2] = [b"\x0f\x02hi", &[10, 23, 10]];
        let refused: [&[u8]; 2] = [b"\x0f\x02no", &[10]];
        seeds.extend([cut, refused].map(|end| script(&[&start[..], &end].concat())));
    }
    seeds
}

impl Fuzzer {
    fn step(&mut self, input: &mut Input<'_>) {
        match input.below(32) {
            0..4 => {
                self.pending.push(self.speaker.data(input));
                self.send(input);
            }
            4..7 => self.burst(input),
            7 => self.pending.push(self.speaker.data(input)),
            8 => self.pending.push(self.speaker.any(input)),
            9 => {
                self.pending.push(self.speaker.any(input));
                self.send(input);
            }
            10 => self.send(input),
            11 => self.repeat(input),
            15 if self.extension.is_some() => {
                (self.pending).extend(self.extension.as_ref().map(|it| it.frame(input)));
            }
            12..16 => self.read(input),
            16..18 => {
                (self.application).write(input, self.rig.target().streams());
                self.speaker.streams.truncate(setup::PEER_STREAMS);
                let writers = self.application.writers().filter(|id| id.dir() == Dir::Bi);
                self.speaker.streams.extend(writers.map(u64::from));
            }
            18..20 => self.acknowledge(input),
            20..22 => self.cooperate(input),
            22..24 => self.switch(input),
            24 => self.rekey(input),
            25..29 => {
                let unit = input.pick(&[1000, 1000, 50, 10_000, 1000, 1000, 1, 100_000]);
                return self.wait(Duration::from_micros(unit * (1 + input.byte() as u64)));
            }
            _ => self.steer(input),
        }
        // Otherwise what was sent arrives in one batch with what follows.
        if !input.flag() {
            self.wait(Duration::from_micros(200));
        }
    }

    fn read(&mut self, input: &mut Input<'_>) {
        let target = self.rig.target();
        while let Some(datagram) = target.read_datagram() {
            self.ledger.check_datagram(&datagram);
        }
        (self.application).read(input, target.streams(), &self.ledger);
    }

    /// What an application can ask of the connection as a whole.
    fn steer(&mut self, input: &mut Input<'_>) {
        let (now, how, n) = (self.rig.sim.now, input.below(16), input.byte());
        let (path, route) = (u32::from(n % 4).into(), self.route(1 + n % 4));
        let status = input.pick(&[PathStatus::Available, PathStatus::Backup]);
        let target = self.rig.target();
        match how {
            0..3 => _ = target.open_path(now, route, status),
            3 => _ = target.close_path(now, path),
            4 => _ = target.set_path_status(path, status),
            5 => _ = target.migrate(now, route.local),
            6 => target.rebind(now, route.local),
            7 => target.rotate_connection_ids(),
            8 => target.force_key_update(),
            9 => target.ping(),
            10 => _ = target.announce_addresses(&[route.local]),
            11 => {
                let stream = input.recent(self.application.writers());
                _ = stream.map(|stream| target.pin_stream(stream, Some(path)));
            }
            12 if n == 0xff => target.close(now, 0u32.into(), input.bytes()),
            12 | 13 => _ = (target.paths(), target.stats()),
            _ => {
                let data = vec![n; input.word() % 1500].into();
                _ = target.send_datagram(data, WhenFull::DropOldest, None);
            }
        }
    }

    /// One of a few routes that differ in the client's address, or only in its port.
    fn route(&self, n: u8) -> Addresses {
        let mut route = self.first_route;
        let client = match self.rig.target {
            ebbtide_proto::Side::Client => &mut route.local,
            ebbtide_proto::Side::Server => &mut route.remote,
        };
        match n % 8 {
            0 => {}
            n @ 1..6 => client.set_ip([192, 0, 2, 10 + n].into()),
            n => client.set_port(n.into()),
        }
        route
    }
}
