//! Both ends' settings, and the handshake.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use ebbtide_proto::congestion::Algorithm;
use ebbtide_proto::scheduler::Policy;
use ebbtide_proto::{Addresses, CryptoBackend, Dir, Ecn, Side, TransportConfig, Version};
use ebbtide_sim::{Conditions, Datagram, Host, Link};

use super::Fuzzer;
use super::extension::Framing;
use crate::peer::{Kind, Parameters, Rig};
use crate::speaker::Speaker;
use crate::{Input, psp};

/// How many of its own streams the peer names often.
pub(super) const PEER_STREAMS: usize = 6;
/// Where the packet number is in a PSP packet, after the UDP header and an ID of eight bytes.
pub(super) const PSP_NUMBER_AT: usize = 16 + 8 + 1 + 8;

/// What one end has sent.
pub(super) type Outbox = Rc<RefCell<Vec<Datagram>>>;

pub(super) struct PspRoute {
    pub(super) route: Addresses,
    /// Whether the headers are clear, and name a stream and an offset.
    pub(super) is_clear: bool,
    /// The headers of the real peer's last packet, up to its number.
    pub(super) start: Vec<u8>,
}

impl Fuzzer {
    pub(super) fn new(input: &mut Input<'_>) -> Self {
        let version = input.pick(&[Version::Reverso, Version::V1, Version::Reverso, Version::V2]);
        let target = input.pick(&[Side::Server, Side::Client]);
        let framing = input.below(4);
        let (mut rig, psp) = match input.below(8) {
            layout @ 6.. => inside_psp(version, target, layout == 7, input),
            _ => (bare(version, target, input), None),
        };
        let outbox = divert(rig.link_from(target));
        rig.host().record_all_events = true;
        if input.rarely() {
            rig.host().receive_buffer = None;
        }
        let extension = (framing >= 2).then(|| {
            // Over PSP no extension may parse frames, since it would see keys.
            let extension =
                Framing::new(version == Version::Reverso, framing == 3 && psp.is_none());
            let (now, definition) = (rig.sim.now, extension.definition());
            rig.target().attach_extension(now, definition).unwrap();
            extension
        });
        let kinds = [Dir::Bi, Dir::Bi, Dir::Uni].into_iter().cycle();
        let streams = kinds.zip([0, 1, 0, 0, 70, 3]);
        let streams = streams.map(|(dir, earlier)| rig.peer_stream(dir, earlier));
        let (speaker, route) = (Speaker::new(streams.collect()), rig.target().addresses());
        let route = psp.as_ref().map_or(route, |psp: &PspRoute| psp.route);
        let mut fuzzer = Self {
            outbox,
            speaker,
            extension,
            route,
            first_route: route,
            psp,
            first_number: rig.next_number,
            next_numbers: [(0, rig.next_number)].into(),
            validated: [route.remote, rig.peer_address].into(),
            rig,
            path: 0,
            ecn: Ecn::NotEct,
            updated: false,
            heard: Default::default(),
            ledger: Default::default(),
            application: Default::default(),
            pending: Default::default(),
            carried: Default::default(),
            sealed: Default::default(),
            credit: Default::default(),
        };
        for packet in std::mem::take(&mut fuzzer.rig.heard) {
            fuzzer.on_packet(&packet, route);
        }
        fuzzer
    }
}

impl Rig {
    pub(crate) fn host(&mut self) -> &mut Host {
        match self.target {
            Side::Client => &mut self.sim.client,
            Side::Server => &mut self.sim.server,
        }
    }

    pub(super) fn link_from(&mut self, side: Side) -> &mut Link {
        match side {
            Side::Client => &mut self.sim.up,
            Side::Server => &mut self.sim.down,
        }
    }
}

/// Keeps what is sent on `link`, and lets none of it arrive.
fn divert(link: &mut Link) -> Outbox {
    let outbox = Outbox::default();
    let shared = outbox.clone();
    link.tap(move |datagram| {
        shared.borrow_mut().push(datagram.clone());
        false
    });
    outbox
}

fn bare(version: Version, target: Side, input: &mut Input<'_>) -> Rig {
    let mut rig = Rig::new(version, target).with(|config| configure(config, input));
    rig.connect_bare(|peer| {
        let (parameters, flags) = (&mut peer.parameters, input.byte());
        if flags & 7 != 7 {
            parameters.set_number(Parameters::MAX_PATH_ID, 3);
        }
        // Small limits on data and streams.
        for id in (0x04..=0x09).filter(|_| flags & 8 != 0) {
            parameters.set_number(id, if id < 0x08 { 3000 } else { 2 });
        }
        // ACK frequency; then relaxed VReverso, and announced addresses.
        if flags & 16 != 0 {
            parameters.set_number(0xff04_de1b, 1000);
        }
        for id in [0xebb7_1de0, 0xebb7_1de1]
            .into_iter()
            .filter(|_| flags & 32 != 0)
        {
            parameters.set(id, &[]);
        }
    });
    rig
}

/// Two real ends move into PSP, and then the fuzzer takes the place of one.
fn inside_psp(
    version: Version,
    target: Side,
    is_clear: bool,
    input: &mut Input<'_>,
) -> (Rig, Option<PspRoute>) {
    let is_clear = is_clear && version == Version::Reverso;
    let psp = *ebbtide_proto::psp::Config::default().clear_header(is_clear);
    let hosts = psp::Net::new(version, psp, Conditions::default()).sim;
    let mut rig = Rig::new(version, target).with(|config| configure(config, input).psp(Some(psp)));
    (rig.sim.client, rig.sim.server) = (hosts.client, hosts.server);
    let mut rig = rig.real(Kind::OneRtt);

    let last_words = divert(rig.link_from(!target));
    rig.end(!target).expect("a real peer").ping();
    rig.sim.run_for(Duration::from_micros(1));
    let last = last_words.take().pop().expect("a ping");
    rig.link_from(!target).tap(|_| false);
    let plain = psp::open(&psp::master_key(target, 0), &last.data).expect("a PSP packet");
    let (start, number) = plain.split_at(PSP_NUMBER_AT);
    rig.next_number = crate::peer::frame::big_endian(&number[..8]) + 1;
    let psp = PspRoute {
        route: Addresses {
            local: last.to,
            remote: last.from,
        },
        is_clear,
        start: start.to_vec(),
    };
    (rig, Some(psp))
}

pub(crate) fn configure<'a>(
    config: &'a mut TransportConfig,
    input: &mut Input<'_>,
) -> &'a mut TransportConfig {
    let window = input.pick(&[512 << 10, 512 << 10, 64 << 10, 16 << 10]);
    if input.rarely() {
        config.qlog(|_, _| Some(Box::new(Qlog)));
    }
    config
        .initial_stream_window(window)
        .initial_connection_window(2 * window)
        .max_receive_window(4 << 20)
        .crypto_backend(input.pick(&[CryptoBackend::AwsLc, CryptoBackend::Ring]))
        .always_decrypt_in_place(input.rarely())
        .max_udp_payload(input.pick(&[1452, 1452, 1200, 9000]))
        .congestion(input.pick(&[Algorithm::Cubic, Algorithm::Bbr, Algorithm::NewReno]))
        .scheduler(input.pick(Policy::ALL))
}

/// Each record must be JSON, whatever the peer put into it.
struct Qlog;

impl io::Write for Qlog {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        let parsed = serde_json::from_slice::<serde::de::IgnoredAny>(&record[1..]);
        assert!(parsed.is_ok(), "{}", record.escape_ascii());
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
