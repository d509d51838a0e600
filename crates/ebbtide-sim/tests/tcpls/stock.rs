//! Unmodified rustls as a peer, and TCPLS written out by hand on top of it from `docs/tcpls.md`.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Instant;

use aws_lc_rs::hmac;
use ebbtide_proto::Endpoint;
use ebbtide_proto::internal::tcpls::{Acceptor, Action, Attempt, MAX_RECORD, Session, SocketId};
use ebbtide_proto::rustls::crypto::CryptoProvider;
use ebbtide_proto::rustls::{self, ConfigBuilder, WantsVerifier};
use ebbtide_sim::Identity;

use crate::net::{Setup, route};

pub(crate) const TCPLS: &[u8] = b"tcpls1/test";

pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub(crate) fn client_builder() -> ConfigBuilder<rustls::ClientConfig, WantsVerifier> {
    rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
}

pub(crate) fn server_builder() -> ConfigBuilder<rustls::ServerConfig, WantsVerifier> {
    rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
}

/// A frame whose fields, given in the order in which they are read, are all below 2^14.
pub(crate) fn frame(fields: &[u16]) -> Vec<u8> {
    let varint = |field: &u16| match field {
        0..64 => vec![(field << 2) as u8],
        _ => (field << 2 | 1).to_be_bytes().to_vec(),
    };
    fields.iter().rev().flat_map(varint).collect()
}

pub(crate) struct Stock {
    pub(crate) tls: rustls::Connection,
    /// The plaintext that has arrived.
    pub(crate) heard: Vec<u8>,
    pub(crate) error: Option<rustls::Error>,
    pub(crate) has_heard_end: bool,
    /// Records that the other end has yet to take.
    unread: Vec<u8>,
}

impl Stock {
    pub(crate) fn client(alpn: &[&[u8]]) -> Self {
        let mut config = client_builder()
            .with_root_certificates(Identity::shared().roots())
            .with_no_client_auth();
        config.alpn_protocols = alpn.iter().map(|name| name.to_vec()).collect();
        Self::new(
            rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap())
                .unwrap()
                .into(),
        )
    }

    pub(crate) fn server(alpn: &[&[u8]]) -> Self {
        let Identity { certificate, key } = Identity::shared();
        let config = server_builder()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.clone()], key.clone_key());
        let mut config = config.unwrap();
        config.alpn_protocols = alpn.iter().map(|name| name.to_vec()).collect();
        Self::new(rustls::ServerConnection::new(config.into()).unwrap().into())
    }

    pub(crate) fn configured(config: &Arc<rustls::ClientConfig>) -> Self {
        let tls = rustls::ClientConnection::new(config.clone(), "localhost".try_into().unwrap());
        Self::new(tls.unwrap().into())
    }

    pub(crate) fn new(mut tls: rustls::Connection) -> Self {
        tls.set_buffer_limit(None);
        Self {
            tls,
            heard: Vec::new(),
            error: None,
            has_heard_end: false,
            unread: Vec::new(),
        }
    }

    pub(crate) fn say(&mut self, plaintext: &[u8]) {
        self.tls.writer().write_all(plaintext).unwrap();
    }

    pub(crate) fn hear(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.error.is_none() && !self.has_heard_end {
            self.tls.read_tls(&mut bytes).unwrap();
            self.error = self.tls.process_new_packets().err();
            self.has_heard_end = self.tls.reader().read_to_end(&mut self.heard).is_ok();
        }
    }

    fn flush(&mut self) {
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.unread).unwrap();
        }
    }

    /// Runs a server's attempt for as long as it gets anywhere.
    pub(crate) fn attempt(&mut self, attempt: &mut Attempt) {
        for _ in 0..3 {
            self.flush();
            let taken = attempt.receive(&mut self.unread).unwrap_or(0);
            self.unread.drain(..taken);
            self.hear(&attempt.take_output());
        }
    }

    /// A client that has completed its handshake, and the server's side of that.
    pub(crate) fn knock(now: Instant, endpoint: &Endpoint, alpn: &[&[u8]]) -> (Self, Attempt) {
        let (mut client, mut attempt) = (Self::client(alpn), attempt(now, endpoint));
        client.attempt(&mut attempt);
        (client, attempt)
    }

    /// Trades records with a session, and returns its actions.
    pub(crate) fn exchange(
        &mut self,
        now: Instant,
        session: &mut Session,
        socket: SocketId,
    ) -> Vec<Action> {
        let (mut out, mut actions) = ([0; 2 * MAX_RECORD], Vec::new());
        for _ in 0..3 {
            self.flush();
            let taken = session.receive(now, socket, &mut self.unread);
            self.unread.drain(..taken);
            while let Some(transmit) = session.poll_transmit(now, &mut out) {
                if transmit.socket == socket {
                    self.hear(&out[..transmit.len]);
                }
            }
            actions.extend(std::iter::from_fn(|| session.poll_action()));
        }
        for action in &actions {
            if let Action::Close(closed, last) = action
                && *closed == socket
            {
                self.hear(last);
            }
        }
        actions
    }

    /// The tokens among what was heard: each is a message of 34 bytes in a MESSAGE frame.
    pub(crate) fn tokens(&self) -> Vec<[u8; 32]> {
        let frames = self
            .heard
            .windows(37)
            .filter(|frame| (frame[0], frame[34], frame[36]) == (1, 34 << 2, 0x25 << 2));
        frames
            .map(|frame| frame[2..34].try_into().unwrap())
            .collect()
    }

    pub(crate) fn export(&self, label: &str) -> [u8; 32] {
        self.tls
            .export_keying_material([0; 32], label.as_bytes(), None)
            .unwrap()
    }

    /// The proof of the client (0) or the server (1) for a join of `new` to this connection's session.
    pub(crate) fn proof(&self, new: &Self, role: u8, token: &[u8; 32], path: u16) -> Vec<u8> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.export("EXPORTER-tcpls join"));
        let input = [
            &[role][..],
            &new.export("EXPORTER-tcpls binding"),
            token,
            &u32::from(path).to_be_bytes(),
        ];
        hmac::sign(&key, &input.concat()).as_ref().to_vec()
    }
}

pub(crate) fn attempt(now: Instant, endpoint: &Endpoint) -> Attempt {
    Acceptor::of(endpoint)
        .unwrap()
        .attempt(now, route(0))
        .unwrap()
}

pub(crate) fn join_frame(token: &[u8; 32], path: u16, proof: &[u8]) -> Vec<u8> {
    [proof, &frame(&[path, 0]), token, &frame(&[0x23])].concat()
}

/// A server's session with a hand-written client.
pub(crate) struct Rig {
    pub(crate) now: Instant,
    pub(crate) endpoint: Endpoint,
    pub(crate) client: Stock,
    pub(crate) server: Session,
}

impl Rig {
    pub(crate) fn new(setup: &Setup) -> Self {
        Self::with(setup, Stock::client(&[TCPLS]))
    }

    pub(crate) fn with(setup: &Setup, mut client: Stock) -> Self {
        let now = Instant::now();
        let endpoint = setup.endpoint(now);
        let mut attempt = attempt(now, &endpoint);
        // SETTINGS with failover, no user timeout and no transport parameters.
        client.say(&frame(&[0x22, 1, 0, 0]));
        client.attempt(&mut attempt);
        let mut rig = Self {
            now,
            endpoint,
            client,
            server: attempt.into_session(now).unwrap(),
        };
        rig.exchange();
        rig
    }

    pub(crate) fn exchange(&mut self) -> Vec<Action> {
        self.client
            .exchange(self.now, &mut self.server, SocketId::FIRST)
    }

    /// Checks that the session still takes a stream.
    pub(crate) fn assert_works(&mut self) {
        self.client
            .say(&[&b"hello"[..], &frame(&[0x08, 0])].concat());
        self.exchange();
        assert_eq!(self.server.close_reason(), None);
        let id = self
            .server
            .streams()
            .accept(ebbtide_proto::Dir::Bi)
            .unwrap();
        assert_eq!(self.server.streams().fill(id), Ok(Some(&b"hello"[..])));
    }
}
