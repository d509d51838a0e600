//! A simulation in which the test speaks for the peer of one end, the target.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_proto::{
    Addresses, ClientConfig, Connection, ConnectionError, CryptoBackend, Dir, Ecn, ServerConfig,
    Side, TransportConfig, Version,
};
use ebbtide_sim::{CLIENT, Conditions, Datagram, Identity, SERVER, Sim};
use rustls::crypto::{CryptoProvider, aws_lc_rs};

use super::frame::{self, Frame};
use super::packet::{Kind, Packet, Session};

/// The address of a peer that is no Ebbtide connection. What is sent there is only recorded.
const BARE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 4000);

pub(crate) struct Rig {
    pub(crate) sim: Sim,
    pub(crate) version: Version,
    pub(crate) target: Side,
    pub(crate) session: Session,
    /// Every packet that the target has sent on this connection.
    pub(crate) heard: Vec<Packet>,
    /// Where forged packets come from.
    pub(crate) peer_address: SocketAddr,
    pub(crate) next_number: u64,
    pub(super) client_tls: rustls::ClientConfig,
    pub(super) server_tls: rustls::ServerConfig,
    has_real_peer: bool,
    /// How many connections each host had before this one.
    earlier: [usize; 2],
    /// Datagrams yet to be decoded, each with its sender.
    unread: Rc<RefCell<Vec<(Side, Datagram)>>>,
}

impl Rig {
    /// Hosts with no connection yet, whose clients offer only `version`.
    pub(crate) fn new(version: Version, target: Side) -> Self {
        eprintln!("testing a {target} in {version}");
        let session = Session::default();
        let (mut client_tls, mut server_tls) = tls_configs();
        client_tls.key_log = session.secrets.clone();
        server_tls.key_log = session.secrets.clone();

        let mut sim = Sim::new(1, Conditions::default());
        sim.client_config = ClientConfig::new(client_tls.clone().into()).unwrap();
        sim.client_config.versions(&[version]).resumption(false);
        sim.server_config = ServerConfig::new(server_tls.clone().into()).unwrap();
        let unread = Rc::new(RefCell::new(Vec::new()));
        for (sender, link) in [(Side::Client, &mut sim.up), (Side::Server, &mut sim.down)] {
            let unread = unread.clone();
            link.tap(move |datagram| {
                unread.borrow_mut().push((sender, datagram.clone()));
                datagram.to.ip() != BARE.ip()
            });
        }
        let rig = Self {
            sim,
            version,
            target,
            session,
            heard: Vec::new(),
            peer_address: BARE,
            next_number: 0,
            client_tls,
            server_tls,
            has_real_peer: false,
            earlier: [0; 2],
            unread,
        };
        rig.with(|config| config)
    }

    /// Changes the settings of both hosts. By default packets land in stream buffers on any CPU.
    pub(crate) fn with(
        mut self,
        change: impl FnOnce(&mut TransportConfig) -> &mut TransportConfig,
    ) -> Self {
        self.sim
            .transport(|config| change(config.crypto_backend(CryptoBackend::AwsLc)));
        self
    }

    /// Forgets any earlier connection. The peer of the next is not Ebbtide.
    pub(crate) fn start_bare(&mut self) {
        self.forget();
        (self.has_real_peer, self.peer_address) = (false, BARE);
        let sim = &mut self.sim;
        let config = Some(sim.server_config.clone());
        sim.server.endpoint.set_server_config(config);
        if self.target == Side::Server {
            let serial = self.earlier[Side::Server as usize] as u64;
            self.session.keyed_by = serial.to_be_bytes().to_vec();
            self.session.ids[Side::Client as usize] = Some(b"a client".to_vec());
            return;
        }
        let (local, remote, config) = (CLIENT, BARE, sim.client_config.clone());
        let endpoint = &mut sim.client.endpoint;
        let started = endpoint.connect(sim.now, config, Addresses { local, remote }, "localhost");
        sim.client.connections.extend([started.unwrap()]);
        self.wait(1);
    }

    /// Forgets any earlier connection, and sends the first flight of one between the two hosts.
    pub(crate) fn start(&mut self) {
        self.forget();
        (self.has_real_peer, self.peer_address) = (true, address(!self.target));
        // Beyond the numbers that a real handshake uses.
        self.next_number = 50;
        self.sim.start();
        self.wait(1);
    }

    fn forget(&mut self) {
        self.unread.take();
        (self.heard, self.next_number) = (Vec::new(), 0);
        (self.session.ids, self.session.keyed_by) = Default::default();
        self.earlier = [&self.sim.client, &self.sim.server].map(|host| host.connections.len());
    }

    /// Connects the two hosts, and stops when the target reads packets of `kind`. Each direction
    /// of the link takes 10 ms.
    pub(crate) fn real(mut self, kind: Kind) -> Self {
        if kind == Kind::ZeroRtt {
            self.sim.client_config.resumption(true).early_data(true);
            self.sim.server_config.early_data(true);
            self = self.real(Kind::OneRtt);
            // Or its packets would be mistaken for those of the next.
            self.close();
        }
        self.start();
        self.wait(match (kind, self.target) {
            (Kind::OneRtt, _) => 2000,
            (Kind::Handshake, Side::Client) => 24,
            _ => 14,
        });
        self
    }

    /// Closes the target's connection from its application, and lets it drain.
    pub(crate) fn close(&mut self) {
        let now = self.sim.now;
        if let Some(target) = self.end(self.target) {
            target.close(now, 0u32.into(), b"");
        }
        self.wait(100);
    }

    pub(crate) fn end(&mut self, side: Side) -> Option<&mut Connection> {
        let host = match side {
            Side::Client => &mut self.sim.client,
            Side::Server => &mut self.sim.server,
        };
        host.connections
            .values_mut()
            .nth(self.earlier[side as usize])
    }

    pub(crate) fn target(&mut self) -> &mut Connection {
        self.end(self.target).expect("a connection")
    }

    /// The ID of the stream that `initiator` opens after `earlier` others of its kind.
    pub(crate) fn stream(&self, initiator: Side, dir: Dir, earlier: u64) -> u64 {
        let kind = initiator as u64 + if dir == Dir::Uni { 2 } else { 0 };
        let skips_zero = kind == 0 && self.version == Version::Reverso;
        4 * (earlier + u64::from(skips_zero)) + kind
    }

    pub(crate) fn peer_stream(&self, dir: Dir, earlier: u64) -> u64 {
        self.stream(!self.target, dir, earlier)
    }

    /// Lets time pass, and decodes what the hosts send meanwhile.
    pub(crate) fn wait(&mut self, milliseconds: u64) {
        self.sim.run_for(Duration::from_millis(milliseconds));
        for (sender, datagram) in self.unread.take() {
            let packets = self.session.open(sender, self.version, &datagram.data);
            if sender == self.target {
                self.heard.extend(packets);
            }
        }
    }

    /// The peer's next packet. A server takes no Initial that is short.
    pub(crate) fn packet(&mut self, kind: Kind, frames: &[Frame]) -> Packet {
        let number = match kind {
            Kind::OneRtt if self.has_real_peer => self.borrow_number(),
            _ => self.next_number,
        };
        self.next_number += 1;
        let padded = kind == Kind::Initial && self.target == Side::Server && !frames.is_empty();
        let padding = Vec::from_iter(padded.then(|| Frame::padding(1200)));
        Packet::new(self.version, kind, number, &[&padding, frames].concat())
    }

    /// Takes the number of a packet from the real peer, which then accepts an ACK of the forgery.
    fn borrow_number(&mut self) -> u64 {
        let (peer, now, mut buffer) = (!self.target, self.sim.now, [0; 1500]);
        let connection = self.end(peer).unwrap();
        connection.ping();
        let sent = connection.poll_transmit(now, &mut buffer, 1).unwrap();
        self.session.open(peer, self.version, &buffer[..sent.len])[0].number
    }

    pub(crate) fn seal(&self, packet: &Packet) -> Vec<u8> {
        self.session.seal(!self.target, packet)
    }

    /// Makes a datagram arrive as soon as time next passes.
    pub(crate) fn inject(&mut self, data: Vec<u8>) {
        let link = match self.target {
            Side::Client => &mut self.sim.down,
            Side::Server => &mut self.sim.up,
        };
        let datagram = Datagram {
            from: self.peer_address,
            to: address(self.target),
            ecn: Ecn::NotEct,
            data,
        };
        link.inject(self.sim.now, datagram);
    }

    pub(crate) fn deliver(&mut self, packet: &Packet) {
        self.inject(self.seal(packet));
        self.wait(1);
    }

    /// Delivers one packet, and returns its number.
    pub(crate) fn send_in(&mut self, kind: Kind, frames: &[Frame]) -> u64 {
        let packet = self.packet(kind, frames);
        self.deliver(&packet);
        packet.number
    }

    pub(crate) fn send(&mut self, frames: &[Frame]) -> u64 {
        self.send_in(Kind::OneRtt, frames)
    }

    fn heard_in(&self, kind: Kind) -> impl Iterator<Item = &Packet> {
        self.heard.iter().filter(move |packet| packet.kind == kind)
    }

    /// The frames of one type that the target has sent.
    pub(crate) fn frames(&self, kind: u64) -> Vec<Frame> {
        let frames = self.heard.iter().flat_map(Packet::frames);
        frames.filter(|frame| frame.kind == kind).collect()
    }

    /// The numbers that the target has sent, in packets of `kind`.
    pub(crate) fn numbers(&self, kind: Kind) -> BTreeSet<u64> {
        self.heard_in(kind).map(|packet| packet.number).collect()
    }

    /// The numbers that the target has acknowledged, once any delay has passed.
    pub(crate) fn acked(&mut self, kind: Kind) -> BTreeSet<u64> {
        self.wait(30);
        let frames = self.heard_in(kind).flat_map(Packet::frames);
        frames.flat_map(|frame| frame.acked()).flatten().collect()
    }

    #[track_caller]
    pub(crate) fn assert_open(&mut self) {
        self.wait(30);
        assert_eq!(self.target().close_reason(), None);
        if self.has_real_peer {
            assert_eq!(self.end(!self.target).unwrap().close_reason(), None);
        }
    }

    /// Checks that the target closed with `code`: by its own account, on the wire, and by the
    /// account of a real peer.
    #[track_caller]
    pub(crate) fn assert_closed(&mut self, code: u64) {
        self.wait(100);
        match self.target().close_reason() {
            Some(ConnectionError::TransportError(error)) => {
                assert_eq!(u64::from(error.code()), code, "{error}");
            }
            other => panic!("expected error {code:#x}, but the target has {other:?}"),
        }
        self.assert_told(code);
    }

    /// Checks that the target sent a close with `code`, and that a real peer understood it.
    #[track_caller]
    pub(crate) fn assert_told(&mut self, code: u64) {
        let closes = self.frames(frame::TRANSPORT_CLOSE);
        let codes: BTreeSet<_> = closes.iter().map(|close| close.numbers[0]).collect();
        assert_eq!(codes, [code].into(), "the codes on the wire");
        if self.has_real_peer {
            match self.end(!self.target).unwrap().close_reason() {
                Some(ConnectionError::ConnectionClosed(error)) => {
                    assert_eq!(u64::from(error.code()), code, "{error}");
                }
                other => panic!("expected error {code:#x}, but the peer has {other:?}"),
            }
        }
    }
}

fn address(side: Side) -> SocketAddr {
    [CLIENT, SERVER][side as usize]
}

/// Settings that agree on the only cipher that `packet` knows.
fn tls_configs() -> (rustls::ClientConfig, rustls::ServerConfig) {
    let provider = Arc::new(CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..aws_lc_rs::default_provider()
    });
    let (identity, versions) = (Identity::shared(), &[&rustls::version::TLS13]);
    let client = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(versions)
        .unwrap()
        .with_root_certificates(identity.roots())
        .with_no_client_auth();
    let server = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.certificate.clone()], identity.key.clone_key());
    (client, server.unwrap())
}
