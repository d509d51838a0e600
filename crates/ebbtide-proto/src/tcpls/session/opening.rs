//! A session's first connection: negotiation, settings, resumption and 0-RTT.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rustls::AlertDescription as Alert;
use rustls::pki_types::ServerName;

use super::{Client, Role, Session};
use crate::crypto::channel::{Channel, RECORD_OVERHEAD};
use crate::crypto::resumption::{TcpTicket, Terms};
use crate::error::{Code, TransportError};
use crate::qlog::Qlog;
use crate::tcpls::config::application_protocol;
use crate::tcpls::frame::{Frame, Settings};
use crate::tcpls::ledger::{Item, Ledger};
use crate::tcpls::pipe::{Link, Path, Pipe, Stage};
use crate::tcpls::token::Issuer;
use crate::tcpls::{Action, Attempt, Carrier, SessionId, SocketId};
use crate::wire::params::Params;
use crate::{
    Addresses, ClientConfig, ConnectError, ConnectionError, ConnectionId, Endpoint, Event, PathId,
    TransportConfig,
};

/// What a client offers in a ClientHello.
pub(super) struct Hello {
    pub(super) protocols: Vec<Vec<u8>>,
    pub(super) early_data: bool,
}

impl Client {
    /// Starts a handshake. Also returns the protocol and limits for 0-RTT, if that can be sent.
    pub(super) fn start_tls(
        &self,
        hello: Hello,
    ) -> Result<(Channel, Option<Terms>), rustls::Error> {
        let ClientConfig {
            sessions,
            transport,
            ..
        } = &self.config;
        let ticket = self
            .config
            .resumption
            .then(|| sessions.take_tcp_ticket(&self.name));
        let (session, terms) = ticket
            .flatten()
            .map(|ticket| (ticket.session, ticket.terms))
            .unzip();
        let mut tls = (*self.config.tls).clone();
        let terms = terms.flatten().filter(|(protocol, _)| {
            hello.early_data && tls.enable_early_data && hello.protocols.contains(protocol)
        });
        (tls.enable_early_data, tls.alpn_protocols) = (terms.is_some(), hello.protocols);
        let channel =
            Channel::client(tls, self.name.clone(), sessions, session, transport.backend)?;
        Ok((channel, terms))
    }

    fn first_hello(&self) -> Hello {
        let tcpls = &self.config.transport.tcpls;
        let protocols = match self.offers_tcpls {
            true => tcpls.protocols(&self.config.tls.alpn_protocols, true),
            false => tcpls.plain_protocols().collect(),
        };
        Hello {
            protocols,
            early_data: self.offers_tcpls,
        }
    }
}

fn client_settings(config: &TransportConfig) -> Vec<u8> {
    Frame::Settings(Settings {
        failover: config.tcpls.failover,
        joins: false,
        early_data_accepted: false,
        user_timeout: config.tcpls.user_timeout,
        params: &config.params().to_bytes(),
    })
    .to_bytes()
}

fn send_settings(pipe: &mut Pipe, config: &TransportConfig) {
    pipe.tls.write(&client_settings(config));
    pipe.sent.records += 1;
}

impl Session {
    /// Starts a session with the server at `addresses.remote`, whose certificate must be for
    /// `server_name`. It shares the endpoint's receive memory.
    pub fn connect(
        now: Instant,
        endpoint: &Endpoint,
        config: ClientConfig,
        addresses: Addresses,
        server_name: &str,
    ) -> Result<Self, ConnectError> {
        if !super::paths::is_dialable(addresses) {
            return Err(ConnectError::InvalidRemoteAddress(addresses.remote));
        }
        let name = ServerName::try_from(server_name.to_owned())
            .map_err(|_| ConnectError::InvalidServerName(server_name.into()))?;
        let transport = config.transport.clone();
        let client = Client {
            offers_tcpls: config.carrier != Carrier::Tls,
            config,
            name,
            early: None,
            tokens: VecDeque::new(),
            announced: Vec::new(),
            last_path: 0,
            handover: None,
        };
        let path = Path::new(PathId::INITIAL, addresses, Link::Down(None));
        let mut session = Self::new(
            now,
            Role::Client(client.into()),
            transport,
            (endpoint.pool.clone(), endpoint.load.outgoing()),
            path,
        );
        session
            .start_first(now, SocketId::FIRST)
            .map_err(ConnectError::Tls)?;
        Ok(session)
    }

    /// The handshake starts before the socket connects, so that 0-RTT streams can be opened at once.
    fn start_first(&mut self, now: Instant, socket: SocketId) -> Result<(), rustls::Error> {
        let Role::Client(client) = &mut self.role else {
            return Ok(());
        };
        let (tls, terms) = client.start_tls(client.first_hello())?;
        let mut pipe = Pipe::new(now, socket, tls, Stage::Opening, self.config.initial_rtt);
        (pipe.number, pipe.blocked) = (Some(0), true);
        if let Some((protocol, params)) = terms
            && pipe.tls.room() >= client_settings(&self.config).len() + RECORD_OVERHEAD
        {
            send_settings(&mut pipe, &self.config);
            client.early = Some(protocol);
            self.peer = params.for_early_data();
            self.streams.start(&self.peer, false);
        }
        self.paths[0].link = Link::Up(pipe);
        self.actions.push_back(Action::Connect {
            socket,
            path: PathId::INITIAL,
            addresses: self.paths[0].route,
            fast_open: self.config.tcpls.fast_open,
        });
        Ok(())
    }

    pub(in crate::tcpls) fn accept(now: Instant, attempt: Attempt, first: &[u8]) -> Self {
        let is_plain = attempt.is_plain();
        let Attempt {
            config,
            pool,
            seat,
            addresses,
            mut pipe,
            ..
        } = attempt;
        let id = SessionId::random();
        let role = Role::Server(id, Issuer::new(id, &config.transport.tcpls));
        (pipe.number, pipe.heard) = (Some(0), now);
        let mut path = Path::new(PathId::INITIAL, addresses, Link::Up(pipe));
        path.validated = true;
        let mut session = Self::new(now, role, config.transport.clone(), (pool, seat), path);
        session.note_handshake();
        session.notify(Event::HelloReceived);
        let started = match is_plain {
            true => session.start_plain(first),
            false => session.on_client_settings(now, first, &config.addresses),
        };
        match started {
            Ok(()) => session.on_tls_progress(now, 0),
            Err(error) => session.fail(now, error),
        }
        session
    }

    fn on_client_settings(
        &mut self,
        now: Instant,
        record: &[u8],
        announced: &[std::net::SocketAddr],
    ) -> Result<(), TransportError> {
        let Some(Ok(Frame::Settings(settings))) = crate::tcpls::frame::Frames(record).next() else {
            return Err(Code::PROTOCOL_VIOLATION.because("no settings"));
        };
        self.adopt(
            &settings,
            Params::read(settings.params, crate::Side::Client)?,
        );
        if let Some(pipe) = self.paths[0].pipe_mut() {
            pipe.received.records = 1;
        }
        self.queue_report(now, 0, false);
        if !announced.is_empty() {
            self.post_addresses(announced);
        }
        Ok(())
    }

    fn adopt(&mut self, settings: &Settings<'_>, params: Params) {
        self.failover &= settings.failover;
        self.user_timeout = self
            .user_timeout
            .into_iter()
            .chain(settings.user_timeout)
            .min();
        self.streams.start(&params, false);
        self.peer = params;
    }

    /// Acts on whatever the last record of a connection may have done for its handshake.
    pub(super) fn on_tls_progress(&mut self, now: Instant, at: usize) {
        let Some(pipe) = self.paths[at]
            .pipe_mut()
            .filter(|pipe| pipe.tls.is_established())
        else {
            return;
        };
        match (pipe.stage, &self.role) {
            // A refusal may remove the path. Its tickets wait for the server's settings anyway.
            (Stage::Joining(None), _) => return self.send_join(now, at),
            (Stage::Opening, Role::Client(client)) => {
                let protocol = pipe.tls.info.as_ref().and_then(|info| info.alpn.as_deref());
                let is_plain = protocol.and_then(application_protocol).is_none();
                let refusal = match &client.early {
                    Some(early) if protocol != Some(early) => {
                        Some("the server changed the protocol of our early data")
                    }
                    _ if is_plain && client.offers_tcpls && self.config.tcpls.plain.is_none() => {
                        Some("the server does not speak TCPLS")
                    }
                    _ => None,
                };
                if let Some(reason) = refusal {
                    let error = pipe.tls.fail(Alert::NoApplicationProtocol, reason);
                    return self.end(now, error);
                } else if is_plain {
                    pipe.stage = Stage::Open;
                    self.note_handshake();
                    match self.start_plain(&[]) {
                        Ok(()) => self.establish(now),
                        Err(error) => self.fail(now, error),
                    }
                } else if pipe.sent.records == 0 {
                    send_settings(pipe, &self.config);
                }
            }
            (Stage::Open, Role::Server(..)) if self.exporter.is_none() => self.establish(now),
            _ => {}
        }
        self.store_tickets(at);
    }

    pub(super) fn on_server_settings(
        &mut self,
        now: Instant,
        at: usize,
        settings: &Settings<'_>,
    ) -> Result<(), TransportError> {
        let params = Params::read(settings.params, crate::Side::Server)?;
        let (Some(pipe), Role::Client(client)) = (self.paths[at].pipe_mut(), &mut self.role) else {
            return Ok(());
        };
        pipe.server_params = Some(params.clone().into());
        if pipe.stage != Stage::Opening {
            self.store_tickets(at);
            return Ok(());
        }
        pipe.stage = Stage::Open;
        let was_early = client.early.take().is_some();
        if was_early && !settings.early_data_accepted {
            while let Some(entry) = pipe.sent.pop_within(u64::MAX) {
                if let Item::Control(control) = entry.item {
                    self.streams.on_control_lost(control);
                }
            }
            (pipe.sent, pipe.promised) = (Ledger::default(), None);
            send_settings(pipe, &self.config);
            if !self.streams.rewind(&params) {
                return Err(Code::STREAM_LIMIT_ERROR
                    .because("the server allows fewer streams than 0-RTT opened"));
            }
        } else if was_early {
            let (fresh, remembered) = (params.early_data_limits(), self.peer.early_data_limits());
            if fresh
                .iter()
                .zip(remembered)
                .any(|(fresh, remembered)| *fresh < remembered)
            {
                return Err(Code::PROTOCOL_VIOLATION
                    .because("the server lowered a limit that 0-RTT relied on"));
            }
        }
        self.joins = settings.joins;
        self.adopt(settings, params);
        self.note_handshake();
        if let Some(info) = &mut self.info {
            info.early_data_accepted = was_early && settings.early_data_accepted;
        }
        self.queue_report(now, at, false);
        self.store_tickets(at);
        self.establish(now);
        Ok(())
    }

    fn note_handshake(&mut self) {
        self.info = self.paths[0].pipe().and_then(|pipe| pipe.tls.info.clone());
        if let Some(alpn) = self.info.as_mut().map(|info| &mut info.alpn)
            && let Some(name) = alpn.as_deref().and_then(application_protocol)
        {
            *alpn = (!name.is_empty()).then(|| name.to_vec());
        }
    }

    fn establish(&mut self, now: Instant) {
        let path = &mut self.paths[0];
        path.validated = true;
        if let Some(pipe) = path.pipe_mut() {
            self.certificates = pipe.tls.certificates.take();
            self.exporter = pipe.tls.exporter.as_ref().map(Arc::clone);
        }
        if let (Some(open), Some(exporter)) = (&self.config.qlog, &self.exporter)
            && let Some(id) = ConnectionId::new(&*exporter.derive::<8>("EXPORTER-tcpls trace"))
        {
            let side = self.side();
            self.qlog = open(side, &id).map(|out| Qlog::new(out, now, side, &id).into());
        }
        let resumed = self.info.as_ref().is_some_and(|info| info.resumed);
        self.streams.seat.on_established(resumed);
        self.streams.on_handshake_complete();
        self.clock.on_activity(now);
        self.issue_tokens(now);
        self.notify(Event::Connected);
    }

    /// Tickets may come before the settings that they go with.
    fn store_tickets(&mut self, at: usize) {
        let (Some(pipe), Role::Client(client)) = (self.paths[at].pipe_mut(), &self.role) else {
            return;
        };
        if pipe.server_params.is_none() && self.plain.is_none() {
            return;
        }
        let protocol = pipe.tls.info.as_ref().and_then(|info| info.alpn.as_ref());
        for session in std::mem::take(&mut pipe.tls.tickets) {
            let terms = protocol
                .cloned()
                .zip(pipe.server_params.as_deref().cloned());
            client
                .config
                .sessions
                .store_tcp_ticket(&client.name, TcpTicket { terms, session });
        }
    }

    /// When to give up on an answer to a hello that offers TCPLS, if plain TLS is then tried.
    pub(super) fn hello_deadline(&self) -> Option<Instant> {
        let (tcpls, client) = (&self.config.tcpls, self.client()?);
        let pipe = self.paths[0]
            .pipe()
            .filter(|pipe| pipe.stage == Stage::Opening)?;
        let has_said_hello = self.paths[0].bytes_sent > 0 && !pipe.tls.is_established();
        let may_retry = tcpls.plain.is_some() && client.offers_tcpls && client.early.is_none();
        Some(pipe.spoke + tcpls.retry_plain.filter(|_| may_retry && has_said_hello)?)
    }

    pub(super) fn on_first_failed(&mut self, now: Instant, error: ConnectionError) {
        // A certificate that we refused would be the same again.
        let is_ours = matches!(error, ConnectionError::TransportError(_));
        if is_ours || self.hello_deadline().is_none() {
            return self.end(now, error);
        }
        self.release(0, false);
        if let Some(client) = self.client_mut() {
            client.offers_tcpls = false;
        }
        let socket = self.new_socket();
        if self.start_first(now, socket).is_err() {
            self.end(now, error);
        }
    }
}
