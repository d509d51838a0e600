//! The TLS handshake of one connection.

use std::fmt;
use std::sync::{Arc, Mutex};

use rustls::client::{Resumption, Tls13ClientSessionValue};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{AlertDescription, CipherSuite, HandshakeKind, KeyLog, NamedGroup, quic};

use super::aead::{Cipher, CryptoBackend};
use super::exporter::Exporter;
use super::failure::describe;
use super::key_update::OneRttKeys;
use super::keys::{Keys, MAX_LABEL_LEN, Secret, Suite};
use super::resumption::{SessionCache, TicketExchange, label, label_tickets};
use crate::error::{Code, ExportError, TransportError};
use crate::wire::header::Space;
use crate::wire::params::Params;
use crate::{Side, Version, lock};

/// What the handshake settled.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct HandshakeInfo {
    /// The application protocol.
    pub alpn: Option<Vec<u8>>,
    /// The name that the client asked for; known to servers only.
    pub server_name: Option<String>,
    /// The cipher that protects packets.
    pub cipher: Cipher,
    /// The key exchange.
    pub key_exchange: Option<NamedGroup>,
    /// Whether an earlier session was resumed.
    pub resumed: bool,
    /// Whether the server took 0-RTT data. A client knows once the handshake completes.
    pub early_data_accepted: bool,
    /// Whether the server sent a Retry packet.
    pub retried: bool,
}

/// Keys for a new level. What TLS writes afterwards belongs to that level.
pub(crate) enum NewKeys {
    Handshake { send: Keys, receive: Keys },
    OneRtt(Box<OneRttKeys>),
}

pub(crate) enum Tls {
    Running(Box<Session>),
    /// After the handshake, TLS has nothing more to send or take for a QUIC server, which then keeps
    /// only the results. A client waits for tickets.
    Concluded(Box<Conclusion>),
}

pub(crate) struct Session {
    session: quic::Connection,
    secrets: Arc<Secrets>,
    tickets: Option<Arc<TicketExchange>>,
}

pub(crate) struct Conclusion {
    info: HandshakeInfo,
    peer_identity: Option<Vec<CertificateDer<'static>>>,
    exporter: Exporter,
}

impl Tls {
    pub(crate) fn client(
        config: &rustls::ClientConfig,
        cache: &Arc<SessionCache>,
        ticket: Option<Tls13ClientSessionValue>,
        name: ServerName<'static>,
        params: &Params,
    ) -> Result<Self, rustls::Error> {
        let secrets = Secrets::new(&config.key_log);
        let tickets = TicketExchange::new(cache, ticket);
        let mut config = config.clone();
        config.key_log = secrets.clone();
        config.resumption = Resumption::store(tickets.clone());
        let session =
            quic::ClientConnection::new(config.into(), quic::Version::V1, name, params.to_bytes())?;
        Ok(Self::Running(Box::new(Session {
            session: session.into(),
            secrets,
            tickets: Some(tickets),
        })))
    }

    /// The client opened in `original`, and the connection goes on in `negotiated`.
    pub(crate) fn server(
        config: &rustls::ServerConfig,
        original: Version,
        negotiated: Version,
        params: &Params,
    ) -> Result<Self, rustls::Error> {
        let secrets = Secrets::new(&config.key_log);
        let presented = label(original, params.early_data_limits());
        let issued = label(negotiated, params.early_data_limits());
        let mut config = config.clone();
        config.key_log = secrets.clone();
        label_tickets(&mut config, presented, issued);
        let mut session =
            quic::ServerConnection::new(config.into(), quic::Version::V1, params.to_bytes())?;
        if original != negotiated {
            // Early data would be in a version whose streams are numbered differently.
            session.reject_early_data();
        }
        Ok(Self::Running(Box::new(Session {
            session: session.into(),
            secrets,
            tickets: None,
        })))
    }

    /// Takes one whole handshake message.
    pub(crate) fn read(&mut self, space: Space, message: &[u8]) -> Result<(), TransportError> {
        match self {
            Self::Running(running) => running.read(space, message),
            // RFC 9001 §4.4, §6
            Self::Concluded(_) => Err(Code::from_alert(AlertDescription::UnexpectedMessage)
                .because("a TLS message after the handshake")),
        }
    }

    /// Appends what TLS has to send at the current level. Call it until it yields nothing.
    pub(crate) fn write(
        &mut self,
        out: &mut Vec<u8>,
        version: Version,
        backend: CryptoBackend,
    ) -> Result<Option<NewKeys>, TransportError> {
        let Self::Running(running) = self else {
            return Ok(None);
        };
        let before = out.len();
        let Some(change) = running.session.write_hs(out) else {
            if out.len() == before
                && let Some(conclusion) = running.conclude()
            {
                *self = Self::Concluded(conclusion.into());
            }
            return Ok(None);
        };
        let keys = running.new_keys(&change, version, backend).ok_or_else(|| {
            Code::from_alert(AlertDescription::HandshakeFailure).because("unsupported cipher suite")
        })?;
        Ok(Some(keys))
    }

    /// The 0-RTT keys, once. rustls logs their secret even when it refuses early data.
    pub(crate) fn take_early_keys(&self, version: Version, backend: CryptoBackend) -> Option<Keys> {
        let running = self.running()?;
        let secret = running.secrets.take(CLIENT_EARLY)?;
        running.session.zero_rtt_keys()?;
        let suite = Suite {
            version,
            cipher: running.cipher()?,
            backend,
        };
        Some(suite.keys(&secret))
    }

    pub(crate) fn take_ticket(&self) -> Option<Tls13ClientSessionValue> {
        lock(&self.running()?.tickets.as_ref()?.received).take()
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        self.running()
            .is_some_and(|running| running.session.is_handshaking())
    }

    /// Whether the server took our early data. False on a server.
    pub(crate) fn early_data_accepted(&self) -> bool {
        let session = self.running().map(|running| &running.session);
        matches!(session, Some(quic::Connection::Client(c)) if c.is_early_data_accepted())
    }

    /// For a client. A server reads them from the ClientHello before TLS starts.
    pub(crate) fn peer_params(&self) -> Option<&[u8]> {
        self.running()?.session.quic_transport_parameters()
    }

    pub(crate) fn alpn(&self) -> Option<&[u8]> {
        match self {
            Self::Running(running) => running.session.alpn_protocol(),
            Self::Concluded(conclusion) => conclusion.info.alpn.as_deref(),
        }
    }

    pub(crate) fn peer_identity(&self) -> Option<&[CertificateDer<'static>]> {
        match self {
            Self::Running(running) => running.session.peer_certificates(),
            Self::Concluded(conclusion) => conclusion.peer_identity.as_deref(),
        }
    }

    pub(crate) fn info(&self, early_data_accepted: bool, retried: bool) -> Option<HandshakeInfo> {
        let info = match self {
            Self::Running(running) => running.info()?,
            Self::Concluded(conclusion) => conclusion.info.clone(),
        };
        Some(HandshakeInfo {
            early_data_accepted,
            retried,
            ..info
        })
    }

    pub(crate) fn export(
        &self,
        out: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportError> {
        match self {
            Self::Concluded(conclusion) => conclusion.exporter.export(out, label, context),
            Self::Running(running) if label.len() <= MAX_LABEL_LEN => (running.session)
                .export_keying_material(out, label, Some(context))
                .map(drop)
                .map_err(|_| ExportError),
            Self::Running(_) => Err(ExportError),
        }
    }

    fn running(&self) -> Option<&Session> {
        match self {
            Self::Running(running) => Some(running),
            Self::Concluded(_) => None,
        }
    }
}

impl Session {
    fn read(&mut self, space: Space, message: &[u8]) -> Result<(), TransportError> {
        const CERTIFICATE_REQUEST: u8 = 13;
        let level = match space {
            Space::Initial => quic::Space::Initial,
            Space::Handshake => quic::Space::Handshake,
            Space::Data if message[0] == CERTIFICATE_REQUEST && self.side() == Side::Client => {
                // RFC 9001 §4.4
                return Err(Code::PROTOCOL_VIOLATION.because("post-handshake authentication"));
            }
            Space::Data => quic::Space::ApplicationData,
        };
        self.session
            .read_hs_in_space(message, level)
            .map_err(|error| {
                let alert = match error {
                    // RFC 9001 §8.1 names another alert than the one that rustls picks.
                    rustls::Error::PeerMisbehaved(
                        rustls::PeerMisbehaved::SelectedUnofferedApplicationProtocol,
                    ) => Some(AlertDescription::NoApplicationProtocol),
                    _ => self.session.alert(),
                };
                let code = alert.map_or(Code::PROTOCOL_VIOLATION, Code::from_alert);
                code.because(describe(&error)).caused_by(error)
            })
    }

    fn new_keys(
        &self,
        change: &quic::KeyChange,
        version: Version,
        backend: CryptoBackend,
    ) -> Option<NewKeys> {
        let suite = Suite {
            version,
            cipher: self.cipher()?,
            backend,
        };
        let pair = |client: usize| {
            let take = |side: Side| self.secrets.take(client + side as usize);
            take(self.side()).zip(take(!self.side()))
        };
        Some(match change {
            quic::KeyChange::Handshake { .. } => {
                let (send, receive) = pair(CLIENT_HANDSHAKE)?;
                NewKeys::Handshake {
                    send: suite.keys(&send),
                    receive: suite.keys(&receive),
                }
            }
            quic::KeyChange::OneRtt { .. } => {
                let (send, receive) = pair(CLIENT_TRAFFIC)?;
                NewKeys::OneRtt(Box::new(OneRttKeys::new(suite, send, &receive)))
            }
        })
    }

    /// What TLS knows of the handshake.
    fn info(&self) -> Option<HandshakeInfo> {
        Some(HandshakeInfo {
            alpn: self.session.alpn_protocol().map(<[u8]>::to_vec),
            server_name: match &self.session {
                quic::Connection::Server(server) => server.server_name().map(str::to_owned),
                quic::Connection::Client(_) => None,
            },
            cipher: self.cipher()?,
            key_exchange: self
                .session
                .negotiated_key_exchange_group()
                .map(|group| group.name()),
            resumed: self.session.handshake_kind() == Some(HandshakeKind::Resumed),
            early_data_accepted: false,
            retried: false,
        })
    }

    /// The results, if this is a server whose handshake is over.
    fn conclude(&self) -> Option<Conclusion> {
        if self.side() == Side::Client || self.session.is_handshaking() {
            return None;
        }
        let info = self.info()?;
        Some(Conclusion {
            exporter: Exporter::new(info.cipher, self.secrets.take(EXPORTER)?),
            peer_identity: self.session.peer_certificates().map(<[_]>::to_vec),
            info,
        })
    }

    fn cipher(&self) -> Option<Cipher> {
        cipher_of(self.session.negotiated_cipher_suite()?.suite())
    }

    fn side(&self) -> Side {
        match self.session {
            quic::Connection::Client(_) => Side::Client,
            quic::Connection::Server(_) => Side::Server,
        }
    }
}

pub(super) fn cipher_of(suite: CipherSuite) -> Option<Cipher> {
    let ciphers = Cipher::ALL.iter().copied();
    #[cfg(feature = "insecure-null-cipher")]
    let ciphers = ciphers.chain(
        super::insecure::InsecureCipher::ALL
            .iter()
            .copied()
            .map(Cipher::Insecure),
    );
    { ciphers }.find(|cipher| cipher.suite().suite() == suite)
}

/// The secrets that we keep, with each server's right after its client's.
const LABELS: [&str; 6] = [
    "CLIENT_EARLY_TRAFFIC_SECRET",
    "CLIENT_HANDSHAKE_TRAFFIC_SECRET",
    "SERVER_HANDSHAKE_TRAFFIC_SECRET",
    "CLIENT_TRAFFIC_SECRET_0",
    "SERVER_TRAFFIC_SECRET_0",
    "EXPORTER_SECRET",
];
const CLIENT_EARLY: usize = 0;
pub(super) const CLIENT_HANDSHAKE: usize = 1;
pub(super) const CLIENT_TRAFFIC: usize = 3;
pub(super) const EXPORTER: usize = 5;

/// Catches one connection's secrets, and passes them on to the user's own key log.
pub(super) struct Secrets {
    caught: Mutex<[Option<Secret>; LABELS.len()]>,
    user: Arc<dyn KeyLog>,
}

impl Secrets {
    pub(super) fn new(user: &Arc<dyn KeyLog>) -> Arc<Self> {
        Arc::new(Self {
            caught: Mutex::default(),
            user: user.clone(),
        })
    }

    pub(super) fn take(&self, index: usize) -> Option<Secret> {
        lock(&self.caught)[index].take()
    }

    pub(super) fn has(&self, index: usize) -> bool {
        lock(&self.caught)[index].is_some()
    }

    pub(super) fn forget(&self) {
        *lock(&self.caught) = Default::default();
    }
}

impl KeyLog for Secrets {
    fn log(&self, label: &str, client_random: &[u8], secret: &[u8]) {
        if let Some(index) = LABELS.iter().position(|known| *known == label) {
            lock(&self.caught)[index] = Some(secret.to_vec().into());
        }
        if self.user.will_log(label) {
            self.user.log(label, client_random, secret);
        }
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}
