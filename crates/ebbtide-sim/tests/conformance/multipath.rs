//! The rules of Multipath QUIC. Sections are RFC 10069's.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use ebbtide_proto::{
    Addresses, Datagrams, Dir, Ecn, Event, PathClosure, PathError, PathHealth, PathStatus, Side,
    Version,
};
use ebbtide_sim::{Conditions, Sim, addresses};

use crate::peer::code::*;
use crate::peer::frame::*;
use crate::peer::{BarePeer, Kind, Packet, Parameters, Rig, VERSIONS, every_target};

/// The highest path ID that the target allows at first, and that its peer does.
const OUR_LIMIT: u64 = 7;
const PEER_LIMIT: u64 = 3;

/// A target whose bare peer has offered multipath.
fn offered(version: Version, target: Side) -> Rig {
    offer(Rig::new(version, target))
}

fn offer(mut rig: Rig) -> Rig {
    rig.connect_bare(|peer| {
        peer.parameters
            .set_number(Parameters::MAX_PATH_ID, PEER_LIMIT)
    });
    rig
}

fn targets() -> impl Iterator<Item = Rig> {
    every_target().map(|(version, target)| offered(version, target))
}

fn servers() -> impl Iterator<Item = Rig> {
    VERSIONS
        .into_iter()
        .map(|version| offered(version, Side::Server))
}

fn new_id(path: u64, sequence: u64) -> Frame {
    let id = (path << 32 | sequence).to_be_bytes();
    Frame::new_connection_id(sequence, 0, &id).for_path(path)
}

fn abandon(path: u64) -> Frame {
    Frame::new(PATH_ABANDON, &[path, 0])
}

/// One frame of each type that names a path.
fn about(path: u64) -> [Frame; 8] {
    [
        Frame::ack(&[0].into()).for_path(path),
        abandon(path),
        Frame::new(PATH_STATUS_BACKUP, &[path, 0]),
        Frame::new(PATH_STATUS_AVAILABLE, &[path, 0]),
        new_id(path, 1),
        Frame::new(RETIRE_CONNECTION_ID, &[0]).for_path(path),
        Frame::new(PATHS_BLOCKED, &[path]),
        Frame::new(PATH_CIDS_BLOCKED, &[path, 0]),
    ]
}

fn every_frame() -> impl Iterator<Item = Frame> {
    about(0)
        .into_iter()
        .chain([Frame::new(MAX_PATH_ID, &[OUR_LIMIT])])
}

impl Rig {
    fn issue_id(&mut self, path: u64) {
        let frames = [new_id(path, 0)];
        self.session.note_ids(!self.target, &frames);
        self.send(&frames);
    }

    fn address_of(&self, path: u64) -> SocketAddr {
        SocketAddr::new(
            self.peer_address.ip(),
            self.peer_address.port() + path as u16,
        )
    }

    /// Sends on a path from that path's address. Every path counts on from the same numbers.
    fn send_on(&mut self, path: u64, frames: &[Frame]) -> Packet {
        let packet = Packet {
            path,
            ..self.packet(Kind::OneRtt, frames)
        };
        self.deliver_on(path, &packet);
        packet
    }

    fn deliver_on(&mut self, path: u64, packet: &Packet) {
        let first = self.peer_address;
        self.peer_address = self.address_of(path);
        self.deliver(packet);
        self.peer_address = first;
    }

    fn heard_on(&self, path: u64) -> impl Iterator<Item = &Packet> {
        self.heard
            .iter()
            .filter(move |packet| packet.kind == Kind::OneRtt && packet.path == path)
    }

    fn frames_on(&self, path: u64, kind: u64) -> Vec<Frame> {
        let frames = self.heard_on(path).flat_map(Packet::frames);
        frames.filter(|frame| frame.kind == kind).collect()
    }

    /// The paths that the target has named in frames of one type.
    fn named(&self, kind: u64) -> BTreeSet<u64> {
        self.frames(kind)
            .iter()
            .map(|frame| frame.numbers[0])
            .collect()
    }

    /// Acknowledges, on the initial path, all that the target has sent on `path`.
    fn acknowledge_path(&mut self, path: u64) {
        let numbers = self.heard_on(path).map(|packet| packet.number).collect();
        self.send(&[Frame::ack(&numbers).for_path(path)]);
    }

    fn request(&mut self, path: u64) -> Result<u64, PathError> {
        let (now, remote) = (self.sim.now, self.address_of(path));
        let addresses = Addresses {
            remote,
            ..addresses(0)
        };
        let id = self
            .target()
            .open_path(now, addresses, PathStatus::Available);
        self.wait(1);
        id.map(u64::from)
    }

    fn answer_challenge(&mut self, path: u64) {
        let challenge = self.frames_on(path, PATH_CHALLENGE).pop().unwrap();
        self.send_on(
            path,
            &[Frame {
                kind: PATH_RESPONSE,
                ..challenge
            }],
        );
    }

    /// Opens a path, whichever end the target is.
    fn open(&mut self, path: u64) {
        self.issue_id(path);
        if self.target == Side::Client {
            assert_eq!(self.request(path), Ok(path));
            self.acknowledge_path(0);
        } else {
            self.send_on(path, &[Frame::padding(1200), Frame::ping()]);
        }
        self.answer_challenge(path);
        assert_eq!(
            self.target().paths().pop().unwrap().health,
            PathHealth::Working
        );
    }
}

/// §2.1
#[test]
fn the_parameter_must_fit_the_nonce_and_needs_connection_ids() {
    for (version, target) in every_target() {
        let cases = [
            (1 << 32, false, TRANSPORT_PARAMETER_ERROR),
            (1, true, PROTOCOL_VIOLATION),
        ];
        for (limit, empty_id, code) in cases {
            let mut rig = Rig::new(version, target);
            let mut peer = BarePeer::new(&mut rig);
            peer.parameters.set_number(Parameters::MAX_PATH_ID, limit);
            if empty_id {
                peer.use_empty_id();
            }
            peer.handshake();
            rig.assert_closed(code);
        }
        let mut rig = Rig::new(version, target);
        rig.connect_bare(|peer| {
            peer.parameters
                .set_number(Parameters::MAX_PATH_ID, (1 << 32) - 1)
        });
        rig.issue_id(1);
        assert_eq!(rig.named(PATH_NEW_CONNECTION_ID), (1..=OUR_LIMIT).collect());
    }
}

/// §2.1
#[test]
fn the_parameter_is_not_remembered_for_early_data() {
    let mut rig = Rig::new(Version::V1, Side::Server).real(Kind::ZeroRtt);
    let client = rig.end(Side::Client).unwrap();
    assert!(client.has_early_keys() && !client.is_multipath());
    rig.wait(100);
    assert!(rig.end(Side::Client).unwrap().is_multipath());
}

/// §2
#[test]
fn the_frames_are_unknown_unless_both_ends_offer_multipath() {
    for (frame, (version, target)) in every_frame().zip(every_target().chain(every_target())) {
        let mut silent_peer = Rig::new(version, target).bare();
        let unwilling = Rig::new(version, target).with(|config| config.max_paths(1));
        for rig in [&mut silent_peer, &mut unwilling.real(Kind::OneRtt)] {
            rig.send(std::slice::from_ref(&frame));
            rig.assert_closed(FRAME_ENCODING_ERROR);
        }
    }
}

/// §4
#[test]
fn the_frames_belong_in_one_rtt_packets() {
    for kind in [Kind::Initial, Kind::Handshake, Kind::ZeroRtt] {
        for (frame, version) in every_frame().zip(VERSIONS.into_iter().cycle()) {
            let mut rig = Rig::new(version, Side::Server).real(kind);
            rig.send_in(kind, &[frame]);
            rig.assert_closed(PROTOCOL_VIOLATION);
        }
    }
}

/// §4, §4.7
#[test]
fn a_path_id_beyond_the_limit_is_an_error() {
    for beyond in [OUR_LIMIT + 1, 1 << 32, MAX_VARINT] {
        for (frame, (version, target)) in about(beyond)
            .into_iter()
            .zip(every_target().chain(every_target()))
        {
            let mut rig = offered(version, target);
            rig.send(&about(OUR_LIMIT)[2..5]);
            rig.assert_open();
            rig.send(&[frame]);
            rig.assert_closed(PROTOCOL_VIOLATION);
        }
    }
}

/// §4.6, §4.7, and RFC 9000's rules for each path.
#[test]
fn values_out_of_range_are_errors() {
    let too_many_ids = (0..6).map(|sequence| new_id(1, sequence)).collect();
    let cases = [
        (
            vec![Frame::new(MAX_PATH_ID, &[1 << 32])],
            PROTOCOL_VIOLATION,
        ),
        (
            vec![Frame::new(MAX_PATH_ID, &[PEER_LIMIT - 1])],
            PROTOCOL_VIOLATION,
        ),
        (
            vec![Frame::new(PATH_CIDS_BLOCKED, &[1, 2])],
            PROTOCOL_VIOLATION,
        ),
        (
            vec![Frame::new(PATH_RETIRE_CONNECTION_ID, &[1, 1])],
            PROTOCOL_VIOLATION,
        ),
        (
            vec![Frame::ack(&[0].into()).for_path(1)],
            PROTOCOL_VIOLATION,
        ),
        (too_many_ids, CONNECTION_ID_LIMIT_ERROR),
    ];
    for (frames, code) in cases {
        for mut rig in targets() {
            rig.send(&Vec::from_iter((0..5).map(|sequence| new_id(2, sequence))));
            rig.send(&[Frame::new(PATH_CIDS_BLOCKED, &[1, 1])]);
            rig.assert_open();
            rig.send(&frames);
            rig.assert_closed(code);
        }
    }
}

/// §3.2.1, §4.6
#[test]
fn no_frame_names_a_path_beyond_the_peers_limit_which_only_rises() {
    for mut rig in targets() {
        rig.send(&[abandon(5)]);
        assert_eq!(rig.named(PATH_NEW_CONNECTION_ID), [1, 2, 3].into());
        assert_eq!(rig.named(PATH_ABANDON), [].into());
        rig.send(&[6, 4].map(|limit| Frame::new(MAX_PATH_ID, &[limit])));
        assert_eq!(rig.named(PATH_NEW_CONNECTION_ID), [1, 2, 3, 4, 6].into());
        assert_eq!(rig.named(PATH_ABANDON), [5].into());
    }
}

/// §2.4, §3.1
#[test]
fn each_path_has_its_own_numbers_and_nonces() {
    for mut rig in targets() {
        rig.open(1);
        assert_eq!(rig.heard_on(1).next().unwrap().number, 0);
        let mut packet = rig.packet(Kind::OneRtt, &[Frame::datagram(b"twice")]);
        for path in [0, 1, 1] {
            packet.path = path;
            rig.deliver_on(path, &packet);
        }
        let target = rig.target();
        assert_eq!(std::iter::from_fn(|| target.read_datagram()).count(), 2);
        rig.wait(30);
        let acks = rig.frames_on(1, PATH_ACK);
        assert_eq!(acks.last().unwrap().numbers[..2], [1, packet.number]);
    }
}

/// §3.1
#[test]
fn a_server_answers_on_the_new_path_and_sends_no_data_there_before_it_is_validated() {
    for mut rig in servers() {
        rig.issue_id(1);
        let id = rig.target().streams().open(Dir::Uni).unwrap();
        rig.target().streams().write(id, &[7; 100_000]).unwrap();
        rig.send_on(
            1,
            &[
                Frame::padding(30),
                Frame::new(PATH_CHALLENGE, &[]).bytes(b"8 bytes!"),
            ],
        );
        rig.wait(500);
        assert_eq!(rig.frames_on(1, PATH_RESPONSE)[0].strings, [b"8 bytes!"]);
        let path = rig.target().paths().remove(1);
        assert!(path.bytes_sent <= 3 * path.bytes_received, "{path:?}");

        // That challenge was too small to prove the MTU.
        rig.answer_challenge(1);
        assert_eq!(rig.frames_on(1, STREAM), []);
        assert!(rig.heard_on(1).any(|packet| packet.payload.len() > 1150));
        rig.answer_challenge(1);
        assert_ne!(rig.frames_on(1, STREAM), []);
    }
}

/// §3.1
#[test]
fn a_server_with_no_id_for_a_path_waits_for_one_and_then_gives_up() {
    for mut rig in servers() {
        rig.issue_id(1);
        let challenge = [
            Frame::padding(1200),
            Frame::new(PATH_CHALLENGE, &[]).bytes(&[1; 8]),
        ];
        for path in [2, 3] {
            rig.send_on(path, &challenge);
        }
        rig.wait(100);
        assert!(
            rig.target().paths()[1..]
                .iter()
                .all(|path| path.bytes_sent == 0)
        );
        rig.issue_id(2);
        assert_eq!(rig.frames_on(2, PATH_RESPONSE).len(), 1);
        for _ in 0..8 {
            rig.wait(500);
            rig.acknowledge_path(0);
        }
        let closed = rig
            .frames(PATH_ABANDON)
            .into_iter()
            .map(|frame| frame.numbers);
        assert_eq!(
            BTreeSet::from_iter(closed),
            [vec![2, 0x3e76], vec![3, 0x3e77]].into()
        );
    }
}

/// §3, §3.1
#[test]
fn a_client_takes_no_path_from_the_server_and_abandons_one_that_fails_validation() {
    for version in VERSIONS {
        let mut rig = offered(version, Side::Client);
        rig.issue_id(1);
        rig.send_on(
            1,
            &[
                Frame::padding(1200),
                Frame::new(PATH_CHALLENGE, &[]).bytes(&[1; 8]),
            ],
        );
        assert_eq!(
            (rig.heard_on(1).count(), rig.target().paths().len()),
            (0, 1)
        );
        assert_eq!(rig.request(1), Ok(1));
        for _ in 0..8 {
            rig.acknowledge_path(0);
            rig.wait(500);
        }
        let probes = Vec::from_iter(rig.heard_on(1));
        assert!((3..10).contains(&probes.len()));
        assert!(
            probes
                .iter()
                .all(|p| p.payload.len() > 1150 && p.frames().len() == 1)
        );
        assert_eq!(rig.named(PATH_ABANDON), [1].into());
        let ids = [2, 3, 4].map(|path| rig.request(path));
        assert_eq!(ids, [Ok(2), Ok(3), Err(PathError::Limit)]);
        assert_eq!(rig.named(PATHS_BLOCKED), [PEER_LIMIT].into());
    }
}

/// The simulator fails if a deadline stays in the past.
#[test]
fn a_packet_on_a_path_that_waits_for_confirmation_sets_no_timer_spinning() {
    let mut rig = Rig::new(Version::V1, Side::Client);
    let mut peer = BarePeer::new(&mut rig);
    peer.parameters
        .set_number(Parameters::MAX_PATH_ID, PEER_LIMIT);
    peer.handshake();
    assert_eq!(rig.request(1), Ok(1));
    rig.send_on(1, &[Frame::ping()]);
    rig.wait(5000);
    assert!(rig.target().poll_timeout() > Some(rig.sim.now));
}

/// §4.3
#[test]
fn only_the_newest_status_counts_even_if_it_comes_before_the_path() {
    use PathStatus::{Available, Backup};
    for mut rig in targets() {
        rig.send(&[Frame::new(PATH_STATUS_BACKUP, &[1, 5])]);
        rig.open(1);
        for (sequence, expected) in [(4, Backup), (5, Backup), (6, Available)] {
            rig.send(&[Frame::new(PATH_STATUS_AVAILABLE, &[1, sequence])]);
            assert_eq!(rig.target().paths()[1].status, expected);
        }
        for status in [Backup, Available] {
            rig.target().set_path_status(1.into(), status).unwrap();
            rig.wait(1);
        }
        let [first, second] =
            [PATH_STATUS_BACKUP, PATH_STATUS_AVAILABLE].map(|kind| rig.frames(kind));
        assert!(first[0].numbers[1] < second[0].numbers[1]);
    }
}

/// §2.3, §3.2
#[test]
fn the_frames_of_rfc_9000_are_about_the_initial_path_on_any_path() {
    for (version, target) in every_target() {
        // No MTU probe is then in flight.
        let mut rig = offer(Rig::new(version, target).with(|config| config.max_udp_payload(1200)));
        rig.open(1);
        rig.target()
            .set_path_status(1.into(), PathStatus::Backup)
            .unwrap();
        rig.wait(1);
        assert!(rig.target().paths()[0].bytes_in_flight > 0);
        let numbers = rig.heard_on(0).map(|packet| packet.number).collect();
        rig.send_on(1, &[Frame::ack(&numbers)]);
        assert_eq!(rig.target().paths()[0].bytes_in_flight, 0);
        rig.send_on(1, &[Frame::new(RETIRE_CONNECTION_ID, &[1])]);
        let replacement = rig.frames(PATH_NEW_CONNECTION_ID).pop().unwrap();
        assert_eq!(replacement.numbers[..2], [0, 5]);
    }
}

/// §3.4, §3.4.2, §3.4.3, §4
#[test]
fn an_abandoned_path_is_answered_in_kind_falls_silent_and_is_then_forgotten() {
    for mut rig in targets() {
        rig.open(1);
        let sent = rig.heard_on(1).count();
        rig.send(&[abandon(1)]);
        assert_eq!(rig.frames_on(0, PATH_ABANDON)[0].numbers[0], 1);
        let late = rig.send_on(1, &[Frame::datagram(b"late")]);
        rig.wait(30);
        assert_eq!(rig.target().read_datagram().unwrap(), b"late"[..]);
        let acks = rig.frames_on(0, PATH_ACK);
        assert!(acks.iter().any(|ack| ack.numbers[..2] == [1, late.number]));
        // The token of the path's ID, which is retired.
        rig.inject([&[0x40; 30][..], &new_id(1, 0).strings[2]].concat());
        rig.acknowledge_path(0);
        rig.wait(1000);
        assert_eq!(rig.named(MAX_PATH_ID), [OUR_LIMIT + 1].into());
        rig.send(&about(1));
        rig.send(&[Frame::ack(&[1000].into()).for_path(1)]);
        rig.assert_open();
        assert_eq!(
            (rig.heard_on(1).count(), rig.target().paths().len()),
            (sent, 1)
        );
    }
}

/// §3.4
#[test]
fn abandoning_the_only_path_closes_the_connection() {
    for mut rig in targets() {
        rig.send(&[abandon(0)]);
        rig.assert_closed(NO_VIABLE_PATH);
    }
}

/// §7.1
#[test]
fn a_peer_that_acknowledges_no_abandonment_gets_no_more_paths() {
    for mut rig in targets() {
        rig.send(&[Frame::new(MAX_PATH_ID, &[1000])]);
        rig.send(&Vec::from_iter((1..=OUR_LIMIT).map(abandon)));
        rig.wait(5000);
        assert_eq!(rig.named(MAX_PATH_ID), [].into());
        rig.send(&[abandon(OUR_LIMIT + 1)]);
        rig.assert_closed(PROTOCOL_VIOLATION);
    }
}

/// §7.1. The simulator takes events at every step, so these packets go straight in.
#[test]
fn events_about_paths_are_bounded_if_nobody_takes_them() {
    let mut sim = Sim::new(0, Conditions::default());
    let pair = sim.connect();
    sim.run_for(Duration::from_secs(1));
    let mut server = sim.server.connections.remove(&pair.server).unwrap();
    let mut client = sim.client.connections.remove(&pair.client).unwrap();
    let (mut now, mut buffer, mut newest) = (sim.now, [0; 1500], 0.into());
    while u32::from(newest) < 200 {
        while client.poll_event().is_some() {}
        let paths = client.paths();
        match paths.get(1) {
            Some(path) if path.health == PathHealth::Working => {
                client.close_path(now, path.id).unwrap()
            }
            Some(_) => {}
            None => {
                newest = client
                    .open_path(now, addresses(1), PathStatus::Available)
                    .unwrap_or(newest)
            }
        }
        for sender in [Side::Client, Side::Server] {
            let (from, to, host, handle) = match sender {
                Side::Client => (&mut client, &mut server, &mut sim.client, pair.client),
                Side::Server => (&mut server, &mut client, &mut sim.server, pair.server),
            };
            from.handle_timeout(now);
            host.endpoint.maintain(now, handle, from);
            while let Some(sent) = from.poll_transmit(now, &mut buffer, 1) {
                let Addresses {
                    local: remote,
                    remote: local,
                } = sent.addresses;
                let data = &mut buffer[..sent.len];
                to.receive(
                    now,
                    Datagrams::new(Addresses { local, remote }, Ecn::NotEct, data, 1500),
                );
            }
        }
        now += Duration::from_millis(10);
    }
    let events = Vec::from_iter(std::iter::from_fn(|| server.poll_event()));
    assert_eq!(events.len(), 128);
    let closure = PathClosure::Peer(0x3e_u32.into());
    assert_eq!(events.last(), Some(&Event::PathClosed(199.into(), closure)));
}

#[test]
fn only_a_server_announces_addresses_and_only_well_formed_ones() {
    let announce = |sequence, list: &[u8]| [Frame::new(ADDRESSES, &[sequence]).data(list)];
    let address = |port: u8| [4, 203, 0, 113, 9, 0, port];
    for mut rig in targets() {
        rig.send(&announce(1, &Vec::from_iter((1..100).flat_map(address))));
        if rig.target == Side::Server {
            rig.assert_closed(PROTOCOL_VIOLATION);
            continue;
        }
        rig.send(&announce(0, &address(200)));
        let ports = rig
            .target()
            .announced_addresses()
            .iter()
            .map(SocketAddr::port);
        assert_eq!(Vec::from_iter(ports), Vec::from_iter(1..=8));
        rig.send(&announce(2, &address(1)[..6]));
        rig.assert_closed(FRAME_ENCODING_ERROR);
    }
}

/// Whatever the frames and wherever they come, the target goes on for as long as it has a path.
#[test]
fn random_frames_about_paths_do_no_harm() {
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (version, target) = every_target().nth(seed as usize % 6).unwrap();
        let mut rig = offered(version, target);
        (1..=2).for_each(|path| rig.open(path));
        let id = rig.target().streams().open(Dir::Uni).unwrap();
        rig.target().streams().write(id, &[7; 200_000]).unwrap();
        for sequence in 0..60 {
            let (path, on) = (rng.u64(..=PEER_LIMIT), rng.u64(..3));
            let heard: BTreeSet<_> = rig.heard_on(path).map(|packet| packet.number).collect();
            let frame = match rng.u8(..20) {
                0 => abandon(path),
                1..=3 => Frame::new(PATH_STATUS_BACKUP + rng.u64(..2), &[path, sequence]),
                4 | 5 => {
                    let mut frame = new_id(path, sequence + 1);
                    frame.numbers[2] = sequence;
                    frame
                }
                6 => Frame::new(PATH_CHALLENGE, &[]).bytes(&[0; 8]),
                7..=14 if !heard.is_empty() => Frame::ack(&heard).for_path(path),
                _ => Frame::ping(),
            };
            let packet = Packet {
                path: on,
                ..rig.packet(Kind::OneRtt, &[frame])
            };
            rig.deliver_on(if rng.u8(..8) == 0 { rng.u64(..6) } else { on }, &packet);
            rig.wait(rng.u64(..100));
        }
        let target = rig.target();
        let reason = target.close_reason();
        assert_eq!(
            reason.is_some(),
            target.paths().is_empty(),
            "{reason:?} with seed {seed}"
        );
    }
}

/// RFC 9001 §4.9.2: the Handshake packets leave the flight of the path that carried them.
#[test]
fn handshake_done_may_come_on_another_path() {
    for version in VERSIONS {
        let mut rig = Rig::new(version, Side::Client);
        let mut peer = BarePeer::new(&mut rig);
        peer.parameters
            .set_number(Parameters::MAX_PATH_ID, PEER_LIMIT);
        peer.handshake();
        assert_eq!(rig.request(1), Ok(1));
        rig.send_on(1, &[Frame::new(HANDSHAKE_DONE, &[])]);
        rig.assert_open();
        rig.acknowledge_path(0);
        let paths = rig.target().paths();
        assert_eq!(paths[1].bytes_in_flight, 0);
        assert!(paths[1].bytes_received > 0);
    }
}
