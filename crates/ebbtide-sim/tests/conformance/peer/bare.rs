//! A peer that is only rustls, so that a test decides every byte of its handshake.

use ebbtide_proto::Side;
use rustls::quic;

use super::frame::{self, Frame, varint};
use super::{Kind, Rig};

const LEVELS: [(Kind, quic::Space); 3] = [
    (Kind::Initial, quic::Space::Initial),
    (Kind::Handshake, quic::Space::Handshake),
    (Kind::OneRtt, quic::Space::ApplicationData),
];

/// Transport parameters, which need not make sense.
#[derive(Debug, Clone, Default)]
pub(crate) struct Parameters {
    pub(crate) list: Vec<(u64, Vec<u8>)>,
    /// Bytes to follow the last.
    pub(crate) tail: Vec<u8>,
}

impl Parameters {
    pub(crate) const ORIGINAL_DESTINATION_ID: u64 = 0x00;
    pub(crate) const RESET_TOKEN: u64 = 0x02;
    pub(crate) const MAX_DATA: u64 = 0x04;
    pub(crate) const PREFERRED_ADDRESS: u64 = 0x0d;
    pub(crate) const INITIAL_SOURCE_ID: u64 = 0x0f;
    pub(crate) const RETRY_SOURCE_ID: u64 = 0x10;
    pub(crate) const VERSION_INFORMATION: u64 = 0x11;
    pub(crate) const MAX_PATH_ID: u64 = 0x3e;

    /// Valid ones for the peer in `rig`, with room for streams and datagrams.
    fn new(rig: &Rig) -> Self {
        let mut parameters = Self::default();
        parameters.set(Self::INITIAL_SOURCE_ID, rig.session.id(!rig.target));
        if rig.target == Side::Client {
            parameters.set(Self::ORIGINAL_DESTINATION_ID, &rig.session.keyed_by);
        }
        for limit in (0x04..=0x09).chain([0x0e, 0x20]) {
            parameters.set_number(limit, 1 << 20);
        }
        parameters
    }

    pub(crate) fn remove(&mut self, id: u64) {
        self.list.retain(|parameter| parameter.0 != id);
    }

    pub(crate) fn set(&mut self, id: u64, value: &[u8]) {
        self.remove(id);
        self.list.push((id, value.to_vec()));
    }

    pub(crate) fn set_number(&mut self, id: u64, value: u64) {
        self.set(id, &varint(value, false));
    }

    /// The chosen version, then the available ones.
    pub(crate) fn set_versions(&mut self, versions: &[u32]) {
        let value: Vec<_> = versions.iter().flat_map(|v| v.to_be_bytes()).collect();
        self.set(Self::VERSION_INFORMATION, &value);
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let frames = self.list.iter().map(|(id, v)| Frame::new(*id, &[]).data(v));
        let encoded = frame::encode(&frames.collect::<Vec<_>>(), false);
        [encoded, self.tail.clone()].concat()
    }
}

pub(crate) struct BarePeer<'a> {
    pub(crate) rig: &'a mut Rig,
    pub(crate) parameters: Parameters,
    /// The TLS messages to send next, at the Initial, Handshake and 1-RTT level.
    pub(crate) flights: [Vec<u8>; 3],
    /// How much has been sent at each level.
    pub(crate) sent: [u64; 3],
    received: [u64; 3],
    write_level: usize,
    tls: Option<quic::Connection>,
}

impl<'a> BarePeer<'a> {
    /// Begins a connection. A client that is the target sends its first flight.
    pub(crate) fn new(rig: &'a mut Rig) -> Self {
        rig.start_bare();
        if rig.target == Side::Client {
            rig.session.ids[Side::Server as usize] = Some(b"a server".to_vec());
        }
        Self {
            parameters: Parameters::new(rig),
            rig,
            flights: Default::default(),
            sent: [0; 3],
            received: [0; 3],
            write_level: 0,
            tls: None,
        }
    }

    /// Makes this peer one that uses no connection IDs.
    pub(crate) fn use_empty_id(&mut self) {
        self.rig.session.ids[!self.rig.target as usize] = Some(Vec::new());
        self.parameters.set(Parameters::INITIAL_SOURCE_ID, &[]);
    }

    /// Makes this peer a server that takes 0-RTT data.
    pub(crate) fn allow_early_data(&mut self) {
        self.rig.server_tls.max_early_data_size = u32::MAX;
    }

    /// Makes this peer a server that takes an application protocol.
    pub(crate) fn agree_on(&mut self, protocol: &[u8]) {
        self.rig.server_tls.alpn_protocols = vec![protocol.to_vec()];
    }

    /// Makes this peer a server that sends nothing at the last level.
    pub(crate) fn send_no_tickets(&mut self) {
        self.rig.server_tls.send_tls13_tickets = 0;
    }

    pub(crate) fn has_handshake_keys(&self) -> bool {
        self.write_level > 0
    }

    /// Has TLS read what the target has sent, and adds its answer to `flights`. The first call
    /// fixes the parameters.
    pub(crate) fn think(&mut self) {
        let (rig, version) = (&self.rig, quic::Version::V1);
        let parameters = self.parameters.to_bytes();
        let tls = self.tls.get_or_insert_with(|| match rig.target {
            Side::Client => {
                let mut config = rig.server_tls.clone();
                // Brotli's encoder would take 32 MiB for each handshake.
                config.cert_compressors = vec![rustls::compress::ZLIB_COMPRESSOR];
                let server = quic::ServerConnection::new(config.into(), version, parameters);
                server.unwrap().into()
            }
            Side::Server => {
                let (config, name) = (rig.client_tls.clone(), "localhost".try_into().unwrap());
                let client = quic::ClientConnection::new(config.into(), version, name, parameters);
                client.unwrap().into()
            }
        });
        // This peer keeps no tickets, so it ignores the last level.
        for (level, (kind, space)) in LEVELS.into_iter().enumerate().take(2) {
            let packets = rig.heard.iter().filter(|packet| packet.kind == kind);
            for frame in packets.flat_map(|packet| packet.frames()) {
                if frame.kind == frame::CRYPTO && frame.numbers[0] == self.received[level] {
                    self.received[level] += frame.numbers[1];
                    // A test that has tampered with the handshake judges the target, not TLS.
                    _ = tls.read_hs_in_space(&frame.strings[0], space);
                }
            }
            while tls.write_hs(&mut self.flights[self.write_level]).is_some() {
                self.write_level += 1;
            }
        }
    }

    /// Sends `flights`, each in one packet.
    pub(crate) fn speak(&mut self) {
        for (level, (kind, _)) in LEVELS.into_iter().enumerate() {
            let flight = std::mem::take(&mut self.flights[level]);
            if !flight.is_empty() {
                let frame = Frame::crypto(self.sent[level], &flight);
                self.rig.send_in(kind, &[frame]);
                self.sent[level] += flight.len() as u64;
            }
        }
    }

    /// Goes on until the flight that ends in Finished is ready to send.
    pub(crate) fn prepare_finished(&mut self) {
        self.think();
        if self.rig.target == Side::Server {
            self.speak();
            self.think();
        }
    }

    /// Takes the handshake as far as the target lets it go.
    pub(crate) fn handshake(&mut self) {
        for _ in 0..2 {
            self.think();
            self.speak();
        }
    }
}

impl Rig {
    /// Completes a handshake between the target and a bare peer.
    pub(crate) fn bare(mut self) -> Self {
        self.connect_bare(|_| {});
        self
    }

    /// The same, after `prepare`.
    pub(crate) fn connect_bare(&mut self, prepare: impl FnOnce(&mut BarePeer<'_>)) {
        let mut peer = BarePeer::new(self);
        prepare(&mut peer);
        peer.handshake();
        assert_eq!(self.target().close_reason(), None);
        assert!(!self.target().is_handshaking());
        if self.target == Side::Client {
            self.send(&[Frame::new(frame::HANDSHAKE_DONE, &[])]);
        }
        self.acknowledge();
    }

    /// Acknowledges every 1-RTT packet of the target's.
    pub(crate) fn acknowledge(&mut self) {
        let numbers = self.numbers(Kind::OneRtt);
        if !numbers.is_empty() {
            self.send(&[Frame::ack(&numbers)]);
        }
    }
}
