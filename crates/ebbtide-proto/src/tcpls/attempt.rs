//! A TCP connection that a server has accepted, until it shows what it is for.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::AlertDescription as Alert;

use super::config::application_protocol;
use super::frame::{Frame, Frames, Join, Settings};
use super::pipe::{Pipe, Stage};
use super::{Session, SessionId, SocketId};
use crate::crypto::channel::{Channel, Content, failure};
use crate::crypto::resumption::tcp_label;
use crate::load::{Load, Over, Seat};
use crate::stream::Pool;
use crate::{Addresses, ConnectionError, Endpoint, ServerConfig};

/// What a client wants with its TCP connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To start a session: see [`Attempt::into_session`].
    Session,
    /// To join this one: see [`Session::join`].
    Join(SessionId),
}

/// A server's TLS handshake, and the client's first record.
///
/// Alternate between [`receive`](Self::receive) and writing what
/// [`take_output`](Self::take_output) yields, until there is a [`purpose`](Self::purpose).
pub struct Attempt {
    pub(super) config: Arc<ServerConfig>,
    pub(super) pool: Arc<Pool>,
    pub(super) seat: Seat,
    pub(super) addresses: Addresses,
    pub(super) pipe: Box<Pipe>,
    pub(super) first: Option<First>,
}

/// How a connection began.
pub(super) enum First {
    Join(Join),
    /// The plaintext of a record, which is empty if plain TLS sent no early data.
    Record(Vec<u8>),
}

/// A server's settings at one moment, from which attempts are made. It shares the endpoint's
/// receive memory.
#[derive(Debug, Clone)]
pub struct Acceptor {
    config: Arc<ServerConfig>,
    pool: Arc<Pool>,
    load: Arc<Load>,
}

impl Acceptor {
    /// `None` if the endpoint takes no connections.
    pub fn of(endpoint: &Endpoint) -> Option<Self> {
        Some(Self {
            config: endpoint.server.clone()?,
            pool: endpoint.pool.clone(),
            load: endpoint.load.clone(),
        })
    }

    /// Starts on a new TCP connection, unless too many handshakes are under way.
    pub fn attempt(&self, now: Instant, addresses: Addresses) -> Result<Attempt, ConnectionError> {
        let Some(seat) = self.load.incoming(Over::Tcp, &self.config) else {
            self.load.count(|totals| &mut totals.refused);
            return Err(ConnectionError::LocallyClosed);
        };
        let transport = &self.config.transport;
        let mut tls = (*self.config.tls).clone();
        tls.alpn_protocols = transport.tcpls.protocols(&tls.alpn_protocols, true);
        let label = tcp_label(transport.params().early_data_limits());
        let tls = Channel::server(tls, label, transport.backend).map_err(failure)?;
        Ok(Attempt {
            pipe: Pipe::new(
                now,
                SocketId::FIRST,
                tls,
                Stage::Open,
                transport.initial_rtt,
            ),
            config: self.config.clone(),
            pool: self.pool.clone(),
            seat,
            addresses,
            first: None,
        })
    }

    /// How long an attempt may take.
    pub fn timeout(&self) -> Option<Duration> {
        let transport = &self.config.transport;
        transport
            .handshake_timeout
            .into_iter()
            .chain(transport.idle_timeout)
            .min()
    }

    /// Whether a listening socket should accept data in a SYN.
    pub fn fast_open(&self) -> bool {
        self.config.transport.tcpls.fast_open
    }
}

impl Attempt {
    /// Takes whole records off the front of `data`, and returns how many bytes that was. After an
    /// error there may be an alert to send.
    pub fn receive(&mut self, mut data: &mut [u8]) -> Result<usize, ConnectionError> {
        let len = data.len();
        while self.first.is_none()
            && let Some(record) = self.pipe.tls.next_record(&mut data)?
        {
            let content = self.pipe.tls.read(record)?;
            self.on_content(&content)?;
        }
        Ok(len - data.len())
    }

    /// What to write to the socket.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.pipe.tls.output)
    }

    /// What the client wants, once it has said.
    pub fn purpose(&self) -> Option<Purpose> {
        self.first.as_ref().map(|first| match first {
            First::Join(join) => Purpose::Join(join.token.session()),
            First::Record(_) => Purpose::Session,
        })
    }

    /// Takes a place among the endpoint's connections, if there is one. A join needs none.
    pub fn admit(&mut self) -> bool {
        self.seat.admit(&self.config)
    }

    /// The new session, if that is the purpose. The connection is its [`SocketId::FIRST`].
    pub fn into_session(mut self, now: Instant) -> Option<Session> {
        match self.first.take()? {
            First::Record(first) => Some(Session::accept(now, self, &first)),
            First::Join(_) => None,
        }
    }

    /// Turns the client away. Returns what to write before closing the socket.
    pub fn refuse(mut self) -> Vec<u8> {
        self.pipe.tls.fail(Alert::AccessDenied, "refused");
        self.take_output()
    }

    pub(super) fn is_plain(&self) -> bool {
        let alpn = self
            .pipe
            .tls
            .info
            .as_ref()
            .and_then(|info| info.alpn.as_deref());
        alpn.and_then(application_protocol).is_none()
    }

    fn on_content(&mut self, content: &Content<'_>) -> Result<(), ConnectionError> {
        let Some(info) = &self.pipe.tls.info else {
            return Ok(());
        };
        let (transport, established) = (&self.config.transport, self.pipe.tls.is_established());
        let data = match content {
            Content::Data(data) => Some(*data),
            Content::Nothing => None,
            Content::End => return Err(self.pipe.tls.fail(Alert::CloseNotify, "the client left")),
        };
        if self.is_plain() {
            if established || data.is_some() {
                if transport.tcpls.plain.is_none() {
                    return Err(self.pipe.tls.fail(
                        Alert::NoApplicationProtocol,
                        "the client does not speak TCPLS",
                    ));
                }
                self.first = Some(First::Record(data.unwrap_or_default().to_vec()));
            }
            return Ok(());
        }
        // The settings go with our first flight, so that the client can send after one round trip.
        if self.pipe.sent.records == 0 {
            let early_data_accepted = info.early_data_accepted;
            self.pipe.say(&Frame::Settings(Settings {
                failover: transport.tcpls.failover,
                joins: transport.tcpls.join_tokens > 0,
                early_data_accepted,
                user_timeout: transport.tcpls.user_timeout,
                params: &transport.params().to_bytes(),
            }));
        }
        let Some(data) = data else {
            return Ok(());
        };
        let mut frames = Frames(data);
        self.first = Some(match (frames.next(), frames.next()) {
            (Some(Ok(Frame::Settings(_))), None) => First::Record(data.to_vec()),
            // Early data can be replayed, and has no exporter to bind a proof to.
            (Some(Ok(Frame::Join(join))), None) if established => First::Join(join),
            _ => {
                return Err(self.pipe.tls.fail(
                    Alert::UnexpectedMessage,
                    "the client sent neither settings nor a join",
                ));
            }
        });
        Ok(())
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("addresses", &self.addresses)
            .finish_non_exhaustive()
    }
}
