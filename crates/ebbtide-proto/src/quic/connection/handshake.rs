//! The handshake: TLS messages in and out, keys as they come and go, and transport parameters.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rustls::AlertDescription;
use rustls::pki_types::ServerName;

use super::Connection;
use crate::crypto::hello;
use crate::crypto::keys::{Keys, share_initial_keys};
use crate::crypto::resumption::Ticket;
use crate::crypto::tls::{NewKeys, Tls};
use crate::error::{Code, TransportError};
use crate::limits::{CRYPTO_BUFFER, INITIAL_CRYPTO_BUFFER};
use crate::quic::crypto_stream::CryptoStream;
use crate::quic::negotiation;
use crate::recovery::PacketSpace;
use crate::wire::frame::NewConnectionId;
use crate::wire::header::Space;
use crate::wire::params::Params;
use crate::{Addresses, ClientConfig, ConnectionId, Ecn, Event, ServerConfig, Side, Version};

pub(super) struct Handshake {
    pub(super) role: Role,
    /// A server has none until the whole ClientHello is here.
    pub(super) tls: Option<Tls>,
    /// The Initial and Handshake levels, while their keys exist.
    pub(super) levels: [Option<Box<Level>>; 2],
    /// By [`Space`].
    pub(super) crypto: [Box<CryptoStream>; 3],
    /// The levels that TLS reads and writes at now.
    pub(super) read_space: Space,
    write_space: Space,
    /// 0-RTT keys: a client's for sending, a server's for receiving.
    pub(super) early_keys: Option<Keys>,
    pub(super) early_data_accepted: bool,
    /// Packets that came before their keys.
    pub(super) early_packets: Vec<EarlyPacket>,
    /// Whether there are new keys to try on them.
    pub(super) has_new_keys: bool,
    /// The version of the client's first flight.
    pub(super) original_version: Version,
    pub(super) original_destination: ConnectionId,
    pub(super) retry_source: Option<ConnectionId>,
    /// The ID that the Initial keys derive from.
    pub(super) keyed_by: ConnectionId,
    /// The source IDs in long headers: ours, and the peer's once we have seen it.
    pub(super) local_id: ConnectionId,
    pub(super) remote_id: Option<ConnectionId>,
    pub(super) complete: bool,
    pub(super) confirmed: bool,
}

pub(super) enum Role {
    Client(Box<ClientRole>),
    Server {
        config: Arc<ServerConfig>,
        /// Our parameters, until the ClientHello has settled the version.
        params: Option<Box<Params>>,
    },
}

pub(super) struct ClientRole {
    pub(super) config: ClientConfig,
    pub(super) name: ServerName<'static>,
    pub(super) server_address: SocketAddr,
    /// What Initial packets carry, from a Retry or from an earlier connection.
    pub(super) token: Vec<u8>,
    /// The versions that the server may switch to; emptied once it has decided.
    pub(super) offered: Vec<Version>,
    /// The application protocol that 0-RTT data is written in.
    pub(super) early_alpn: Option<Vec<u8>>,
    pub(super) after_negotiation_packet: bool,
    /// What the path must have sent before the first flight is over.
    pub(super) pad_until: u64,
}

pub(super) struct Level {
    pub(super) space: PacketSpace,
    pub(super) send: Keys,
    pub(super) receive: Keys,
}

pub(super) struct EarlyPacket {
    pub(super) addresses: Addresses,
    pub(super) ecn: Ecn,
    pub(super) data: Vec<u8>,
}

impl Handshake {
    pub(super) fn new(
        role: Role,
        version: Version,
        local_id: ConnectionId,
        destination: ConnectionId,
    ) -> Self {
        let mut handshake = Self {
            role,
            tls: None,
            levels: [None, None],
            crypto: Default::default(),
            read_space: Space::Initial,
            write_space: Space::Initial,
            early_keys: None,
            early_data_accepted: false,
            early_packets: Vec::new(),
            has_new_keys: false,
            original_version: version,
            original_destination: destination,
            retry_source: None,
            keyed_by: destination,
            local_id,
            remote_id: None,
            complete: false,
            confirmed: false,
        };
        handshake.rekey_initial(version);
        handshake
    }

    pub(super) fn side(&self) -> Side {
        match self.role {
            Role::Client(_) => Side::Client,
            Role::Server { .. } => Side::Server,
        }
    }

    /// Where a client sent its first packet.
    pub(super) fn server_address(&self) -> Option<SocketAddr> {
        match &self.role {
            Role::Client(client) => Some(client.server_address),
            Role::Server { .. } => None,
        }
    }

    /// Whether a client has heard nothing yet that came from the server it is talking to.
    pub(super) fn is_unanswered(&self) -> bool {
        self.remote_id.is_none() && self.retry_source.is_none()
    }

    /// Derives the Initial keys afresh. Packet numbers go on, since the keys may be the same.
    pub(super) fn rekey_initial(&mut self, version: Version) {
        let [send, receive] =
            [self.side(), !self.side()].map(|side| Keys::initial(version, &self.keyed_by, side));
        let level = &mut self.levels[Space::Initial as usize];
        let space = level.take().map(|level| level.space).unwrap_or_default();
        *level = Some(Box::new(Level {
            space,
            send,
            receive,
        }));
    }

    /// The space of a handshake level, or `data`.
    pub(super) fn space_or<'a>(
        &'a mut self,
        space: Space,
        data: &'a mut PacketSpace,
    ) -> Option<&'a mut PacketSpace> {
        match space {
            Space::Data => Some(data),
            _ => self.levels[space as usize]
                .as_mut()
                .map(|level| &mut level.space),
        }
    }
}

impl Connection {
    pub(super) fn on_crypto(
        &mut self,
        now: Instant,
        space: Space,
        offset: u64,
        data: &[u8],
    ) -> Result<(), TransportError> {
        let stale =
            || Code::PROTOCOL_VIOLATION.because("handshake data at a level that TLS has left");
        let stream = &mut self.handshake.crypto[space as usize];
        if space < self.handshake.read_space {
            // RFC 9001 §4.1.3
            return if offset + data.len() as u64 > stream.received_end() {
                Err(stale())
            } else {
                Ok(())
            };
        }
        stream.insert(
            offset,
            data,
            if space == Space::Initial {
                INITIAL_CRYPTO_BUFFER
            } else {
                CRYPTO_BUFFER
            },
        )?;
        if let Role::Client(client) = &mut self.handshake.role {
            // The server sends all handshake data in the version that it settled on.
            client.offered = Vec::new();
        }
        while let Some(message) = self.handshake.crypto[space as usize].next_message()? {
            self.on_tls_message(now, space, &message)?;
            if self.handshake.read_space != space
                && self.handshake.crypto[space as usize].has_unread()
            {
                return Err(stale());
            }
        }
        Ok(())
    }

    fn on_tls_message(
        &mut self,
        now: Instant,
        space: Space,
        message: &[u8],
    ) -> Result<(), TransportError> {
        self.accept_hello(message)?;
        let Some(tls) = &mut self.handshake.tls else {
            return Ok(());
        };
        tls.read(space, message)?;
        if let (Some(session), Role::Client(client)) = (tls.take_ticket(), &self.handshake.role) {
            let ticket = Ticket {
                version: self.version,
                alpn: tls.alpn().map(<[u8]>::to_vec),
                session,
            };
            client.config.sessions.store_ticket(&client.name, ticket);
        }
        let completes = !self.handshake.complete && !tls.is_handshaking();
        self.write_tls(now)?;
        if completes {
            self.complete_handshake(now)?;
        }
        Ok(())
    }

    /// Picks the version from a server's first message, and only then starts TLS.
    fn accept_hello(&mut self, message: &[u8]) -> Result<(), TransportError> {
        let Role::Server { config, params } = &mut self.handshake.role else {
            return Ok(());
        };
        let Some(mut ours) = params.take() else {
            return Ok(());
        };
        let (config, encoded) = (config.clone(), hello::transport_parameters(message)?);
        let peer = Params::read(encoded, Side::Client)?;
        #[cfg(feature = "extension")]
        {
            self.read_extension_parameters(encoded, &peer)?;
            ours.of_extensions = self.write_extension_parameters();
        }
        let original = self.handshake.original_version;
        let version = negotiation::select(original, peer.versions.as_ref(), &config.versions)?;
        ours.versions = Some(negotiation::information(version, &config.versions));
        let tls = Tls::server(&config.tls, original, version, &ours);
        self.handshake.tls =
            Some(tls.map_err(|error| Code::INTERNAL_ERROR.because("TLS failed").caused_by(error))?);
        self.check_ids(&peer)?;
        if version != original {
            self.switch_version(version);
        }
        self.apply_params(peer)
    }

    pub(super) fn switch_version(&mut self, version: Version) {
        tracing::debug!(from = %self.version, to = %version, "switching version");
        if !share_initial_keys(std::mem::replace(&mut self.version, version), version) {
            self.handshake.rekey_initial(version);
        }
        if let Role::Client(client) = &mut self.handshake.role {
            client.offered = Vec::new();
        }
    }

    /// Queues what TLS has to send, and installs keys as it moves between levels.
    pub(super) fn write_tls(&mut self, now: Instant) -> Result<(), TransportError> {
        let handshake = &mut self.handshake;
        let Some(tls) = &mut handshake.tls else {
            return Ok(());
        };
        let had_keys = self.keys.is_some();
        loop {
            let mut out = Vec::new();
            let keys = tls.write(&mut out, self.version, self.config.backend)?;
            let done = keys.is_none() && out.is_empty();
            handshake.crypto[handshake.write_space as usize]
                .outgoing
                .push(out.into());
            match keys {
                None if done => break,
                None => continue,
                Some(NewKeys::Handshake { send, receive }) => {
                    let level = Level {
                        space: PacketSpace::default(),
                        send,
                        receive,
                    };
                    handshake.levels[Space::Handshake as usize] = Some(Box::new(level));
                    (handshake.read_space, handshake.write_space) =
                        (Space::Handshake, Space::Handshake);
                }
                Some(NewKeys::OneRtt(keys)) => {
                    self.keys = Some(keys);
                    handshake.write_space = Space::Data;
                }
            }
            handshake.has_new_keys = true;
        }
        if self.side == Side::Server && !had_keys && self.keys.is_some() {
            handshake.early_keys = tls.take_early_keys(self.version, self.config.backend);
            handshake.early_data_accepted = handshake.early_keys.is_some();
            self.clock.on_received(now);
            self.notify(Event::HelloReceived);
        }
        Ok(())
    }

    fn complete_handshake(&mut self, now: Instant) -> Result<(), TransportError> {
        // RFC 9001 §4.1.3. A server is about to discard the level, and the evidence with it.
        if self.handshake.crypto[Space::Handshake as usize].has_unread() {
            return Err(Code::PROTOCOL_VIOLATION.because("handshake data after Finished"));
        }
        self.check_alpn()?;
        self.handshake.read_space = Space::Data;
        match self.side {
            Side::Client => self.accept_server_params()?,
            Side::Server => {
                (self.pending.handshake_done, self.pending.token_wanted) = (true, true);
                // RFC 9001 §4.9.3: 0-RTT packets may still be on their way.
                self.schedule_key_discard(now);
                self.confirm_handshake(now);
            }
        }
        (self.handshake.complete, self.handshake.has_new_keys) = (true, true);
        self.streams.on_handshake_complete();
        self.announce_configured_addresses();
        self.path
            .local_ids
            .set_peer_limit(self.peer.active_connection_ids);
        tracing::debug!(side = %self.side, version = %self.version, remote = %self.addresses().remote, "connected");
        if let Some(qlog) = &mut self.qlog {
            qlog.established(now, self.version);
        }
        self.notify(Event::Connected);
        #[cfg(feature = "extension")]
        self.report_established();
        Ok(())
    }

    /// RFC 9001 §8.1: an end that names protocols must end up with one.
    fn check_alpn(&self) -> Result<(), TransportError> {
        let ours = match &self.handshake.role {
            Role::Client(client) => &client.config.tls.alpn_protocols,
            Role::Server { config, .. } => &config.tls.alpn_protocols,
        };
        if ours.is_empty()
            || self
                .handshake
                .tls
                .as_ref()
                .is_some_and(|tls| tls.alpn().is_some())
        {
            return Ok(());
        }
        Err(Code::from_alert(AlertDescription::NoApplicationProtocol)
            .because("no application protocol was agreed"))
    }

    fn accept_server_params(&mut self) -> Result<(), TransportError> {
        let (Role::Client(client), Some(tls)) = (&self.handshake.role, &self.handshake.tls) else {
            return Ok(());
        };
        let peer = Params::read(tls.peer_params().unwrap_or_default(), Side::Server)?;
        #[cfg(feature = "extension")]
        let encoded = tls.peer_params().filter(|_| self.extensions.is_some());
        #[cfg(feature = "extension")]
        let encoded = encoded.unwrap_or_default().to_vec();
        self.check_ids(&peer)?;
        let (original, acceptable) = (self.handshake.original_version, &client.config.versions);
        negotiation::verify(
            peer.versions.as_ref(),
            original,
            self.version,
            client.after_negotiation_packet,
            acceptable,
        )?;

        let (accepted, same_protocol) = (
            tls.early_data_accepted(),
            client.early_alpn.as_deref() == tls.alpn(),
        );
        if self.handshake.early_keys.take().is_some() {
            self.handshake.early_data_accepted = accepted;
            self.settle_early_data(&peer, same_protocol)?;
        }
        if let Some(token) = peer.reset_token {
            self.path.remote_ids.set_first_token(token);
        }
        if let Some(address) = &peer.preferred_address {
            if self.path.route.remote_id.id.is_empty() {
                return Err(Code::TRANSPORT_PARAMETER_ERROR
                    .because("a preferred address needs connection IDs"));
            }
            let (id, reset_token) = (address.id, address.reset_token);
            self.path.remote_ids.on_new(&NewConnectionId {
                sequence: 1,
                retire_prior_to: 0,
                id,
                reset_token,
            })?;
        }
        #[cfg(feature = "extension")]
        self.read_extension_parameters(&encoded, &peer)?;
        self.apply_params(peer)
    }

    /// Refused early data is written afresh, as if the application had reset every stream and
    /// started over (RFC 9001 §4.6.2). That is sound only if the server still speaks the same protocol.
    fn settle_early_data(
        &mut self,
        peer: &Params,
        same_protocol: bool,
    ) -> Result<(), TransportError> {
        if self.handshake.early_data_accepted {
            let mut limits = peer
                .early_data_limits()
                .into_iter()
                .zip(self.peer.early_data_limits());
            return match limits.any(|(new, remembered)| new < remembered) {
                true => Err(Code::PROTOCOL_VIOLATION
                    .because("the server accepted 0-RTT but lowered its limits")),
                false => Ok(()),
            };
        }
        self.resend_space(Space::Data);
        let none = Params::default();
        match self
            .streams
            .rewind(if same_protocol { peer } else { &none })
        {
            true => Ok(()),
            false => Err(Code::NO_ERROR.because(
                "the server refused 0-RTT and changed its protocol or limits; connect again",
            )),
        }
    }

    /// The parameters authenticate the IDs that went in the clear (RFC 9000 §7.3).
    fn check_ids(&self, peer: &Params) -> Result<(), TransportError> {
        let handshake = &self.handshake;
        let has_no_id = handshake.remote_id.is_some_and(|id| id.is_empty());
        if has_no_id && peer.max_path_id.is_some() && self.config.max_paths > 1 {
            // RFC 10069 §2.1
            return Err(Code::PROTOCOL_VIOLATION.because("multipath needs connection IDs"));
        }
        let from_server = (Some(handshake.original_destination), handshake.retry_source);
        let matches = peer.initial_source_id == handshake.remote_id
            && (self.side == Side::Server
                || (peer.original_destination_id, peer.retry_source_id) == from_server);
        match matches {
            true => Ok(()),
            false => Err(Code::TRANSPORT_PARAMETER_ERROR
                .because("connection IDs are missing or do not match the packets")),
        }
    }

    fn apply_params(&mut self, mut peer: Params) -> Result<(), TransportError> {
        self.agree_on_psp(&mut peer)?;
        self.streams.start(&peer, self.version.is_reversed());
        self.path.link.mtu.limit_to(peer.max_udp_payload);
        self.peer = peer;
        #[cfg(feature = "extension")]
        self.start_extensions();
        Ok(())
    }

    /// RFC 9001 §4.1.2.
    pub(super) fn confirm_handshake(&mut self, now: Instant) {
        if std::mem::replace(&mut self.handshake.confirmed, true) {
            return;
        }
        self.discard_level(Space::Initial);
        self.discard_level(Space::Handshake);
        if self.pending.rebind.is_none() {
            self.try_preferred_address(now);
        }
        self.offer_migration();
    }

    /// RFC 9001 §4.9, RFC 9002 §6.4.
    pub(super) fn discard_level(&mut self, space: Space) {
        if self.handshake.levels[space as usize].is_some() {
            self.resend_space(space);
            self.handshake.levels[space as usize] = None;
            self.handshake.crypto[space as usize].discard();
            self.path.pto_count = 0;
        }
    }
}
