//! How a connection begins: the first flight, and the Retry and Version Negotiation packets that
//! make a client begin again.

use std::sync::Arc;
use std::time::Instant;

use rustls::pki_types::ServerName;

use super::handshake::{ClientRole, Handshake, Role};
use super::{Connection, Setup};
use crate::crypto::keys::retry_tag;
use crate::crypto::resumption::Ticket;
use crate::crypto::tls::Tls;
use crate::crypto::token::RetryIds;
use crate::limits::TOKEN_BYTES;
use crate::quic::crypto_stream::CryptoStream;
use crate::quic::negotiation;
use crate::wire::header::{Invariants, LongHeader, Space, TAG_LEN, version_list};
use crate::wire::params::{Params, PreferredAddress};
use crate::{
    ClientConfig, ConnectError, ConnectionError, ConnectionId, ServerConfig, Side, Version,
};

/// The client's first destination ID keys its Initial packets, and must be unpredictable.
const FIRST_ID_LEN: u8 = 16;

/// What an endpoint knows of a connection that it accepts.
pub(in crate::quic) struct Accepted {
    pub(in crate::quic) config: Arc<ServerConfig>,
    pub(in crate::quic) first: LongHeader,
    pub(in crate::quic) retry: Option<RetryIds>,
    pub(in crate::quic) validated: bool,
    pub(in crate::quic) preferred_address: Option<PreferredAddress>,
}

impl Connection {
    pub(in crate::quic) fn client(
        setup: Setup,
        config: ClientConfig,
        name: ServerName<'static>,
    ) -> Result<Self, ConnectError> {
        let sessions = config.resumption.then_some(&config.sessions);
        let ticket = sessions.and_then(|sessions| sessions.take_ticket(&name, &config.versions));
        let version = ticket
            .as_ref()
            .map(|ticket| ticket.version)
            .or_else(|| sessions?.token_version(&name, &config.versions))
            .or(negotiation::opening(&config.versions));
        let version = version.ok_or(ConnectError::NoVersion)?;
        let token = sessions
            .and_then(|sessions| sessions.take_token(&name, version))
            .unwrap_or_default();

        let (transport, destination) =
            (config.transport.clone(), ConnectionId::random(FIRST_ID_LEN));
        let role = Role::Client(Box::new(ClientRole {
            config,
            name,
            server_address: setup.addresses.remote,
            token,
            offered: Vec::new(),
            early_alpn: None,
            after_negotiation_packet: false,
            pad_until: 0,
        }));
        let handshake = Handshake::new(role, version, setup.local_id, destination);
        let now = setup.now;
        let mut connection = Self::new(setup, transport, handshake, destination);
        connection.path.route.validated = true;
        #[cfg(feature = "extension")]
        connection.attach_configured(now);
        connection
            .send_hello(now, ticket)
            .map_err(ConnectError::Tls)?;
        Ok(connection)
    }

    pub(in crate::quic) fn server(setup: Setup, accepted: Accepted) -> Self {
        let Accepted {
            config,
            first,
            retry,
            validated,
            preferred_address,
        } = accepted;
        let original_destination = retry.map_or(first.destination, |ids| ids.original_destination);
        let extra_id = preferred_address
            .as_ref()
            .map(|address| (address.id, address.reset_token));
        let params = Params {
            original_destination_id: Some(original_destination),
            initial_source_id: Some(setup.local_id),
            retry_source_id: retry.map(|ids| ids.retry_source),
            reset_token: Some(setup.reset_token),
            preferred_address: preferred_address.map(Box::new),
            disable_migration: !config.migration,
            psp: setup.psp.as_ref().map(|psp| psp.offer()),
            ..config.transport.params()
        };
        let transport = config.transport.clone();
        let role = Role::Server {
            config,
            params: Some(Box::new(params)),
        };
        let mut handshake = Handshake::new(role, first.version, setup.local_id, first.destination);
        handshake.original_destination = original_destination;
        handshake.retry_source = retry.map(|ids| ids.retry_source);
        handshake.remote_id = Some(first.source);

        #[cfg(feature = "extension")]
        let now = setup.now;
        let mut connection = Self::new(setup, transport, handshake, first.source);
        #[cfg(feature = "extension")]
        connection.attach_configured(now);
        connection.path.route.validated = validated;
        if let Some((id, token)) = extra_id {
            connection.path.local_ids.add(id, token);
        }
        connection
    }

    /// Starts a TLS handshake in the current version.
    fn send_hello(&mut self, now: Instant, ticket: Option<Ticket>) -> Result<(), rustls::Error> {
        #[cfg(feature = "extension")]
        let of_extensions = self.write_extension_parameters();
        let Role::Client(client) = &mut self.handshake.role else {
            return Ok(());
        };
        let config = &client.config;
        client.pad_until = self.path.bytes_sent + u64::from(config.first_flight);
        let early = ticket
            .as_ref()
            .filter(|t| config.tls.enable_early_data && t.session.max_early_data_size() > 0);
        let remembered =
            early.and_then(|ticket| Params::read(&ticket.session.quic_params(), Side::Server).ok());
        // Streams that are opened for 0-RTT are numbered for this version, so it must not change.
        client.offered = if early.is_some() {
            vec![self.version]
        } else {
            config.versions.clone()
        };
        client.early_alpn = early.and_then(|ticket| ticket.alpn.clone());

        let params = Params {
            initial_source_id: Some(self.handshake.local_id),
            versions: Some(negotiation::information(self.version, &client.offered)),
            psp: self.psp.as_ref().map(|psp| psp.offer()),
            takes_addresses: self.config.max_paths > 1,
            #[cfg(feature = "extension")]
            of_extensions,
            ..self.config.params()
        };
        let session = ticket.map(|ticket| ticket.session);
        let tls = Tls::client(
            &config.tls,
            &config.sessions,
            session,
            client.name.clone(),
            &params,
        )?;
        if let Some((keys, remembered)) = tls
            .take_early_keys(self.version, self.config.backend)
            .zip(remembered)
        {
            self.handshake.early_keys = Some(keys);
            self.streams.start(&remembered, self.version.is_reversed());
            self.peer = remembered.for_early_data();
        }
        self.handshake.tls = Some(tls);
        self.write_tls(now)
            .map_err(|error| rustls::Error::General(error.to_string()))
    }

    /// Whether a client's first flight is shorter than was asked for. A token lifts the server's
    /// limit anyway.
    pub(super) fn owes_padding(&self) -> bool {
        matches!(&self.handshake.role, Role::Client(client)
            if self.path.bytes_sent < client.pad_until && client.token.is_empty())
            && self.handshake.is_unanswered()
    }

    /// RFC 9000 §17.2.5.2. Only the first Retry counts, and only before any other answer.
    pub(super) fn on_retry(
        &mut self,
        now: Instant,
        packet: &[u8],
        version: Version,
        source: ConnectionId,
        token: &[u8],
    ) {
        let handshake = &mut self.handshake;
        let unanswered = handshake.is_unanswered();
        let Role::Client(client) = &mut handshake.role else {
            return;
        };
        let (untagged, tag) = packet.split_at(packet.len() - TAG_LEN);
        if !unanswered
            || version != self.version
            || source == handshake.original_destination
            || !(1..=TOKEN_BYTES).contains(&token.len())
            || *tag != retry_tag(version, &handshake.original_destination, untagged)
        {
            return;
        }
        client.token = token.to_vec();
        handshake.retry_source = Some(source);
        handshake.keyed_by = source;
        handshake.rekey_initial(version);
        self.path.set_first_remote_id(source);
        self.resend_space(Space::Initial);
        self.resend_space(Space::Data);
        self.path.pto_count = 0;
        self.clock.on_received(now);
    }

    /// RFC 9000 §6.2 and RFC 9368 §4.
    pub(super) fn on_version_negotiation(&mut self, now: Instant, packet: &Invariants<'_>) {
        let handshake = &mut self.handshake;
        let unanswered = handshake.is_unanswered();
        let (Role::Client(client), Some(listed)) = (&mut handshake.role, version_list(packet.rest))
        else {
            return;
        };
        if !unanswered
            || client.after_negotiation_packet
            || *packet.source != *handshake.original_destination
            || listed.contains(&self.version.number())
            // RFC 8999 §6
            || listed.is_empty()
        {
            return;
        }
        client.after_negotiation_packet = true;
        client.token.clear();
        client.config.sessions.forget(&client.name);
        // Streams that were opened for 0-RTT cannot be carried into another version.
        let choice = negotiation::preferred(&client.config.versions, &listed);
        let Some(version) = choice.filter(|_| self.streams.rewind(&Params::default())) else {
            return self.abort(now, ConnectionError::VersionMismatch);
        };

        (self.version, handshake.original_version) = (version, version);
        handshake.rekey_initial(version);
        handshake.early_keys = None;
        self.peer = Params::default();
        self.resend_space(Space::Initial);
        self.resend_space(Space::Data);
        self.handshake.crypto[Space::Initial as usize] = CryptoStream::default().into();
        self.path.pto_count = 0;
        if self.send_hello(now, None).is_err() {
            self.abort(now, ConnectionError::VersionMismatch);
        }
    }
}
