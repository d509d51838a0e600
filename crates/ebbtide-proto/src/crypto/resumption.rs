//! Keeps session tickets and address tokens, each bound to its QUIC version (RFC 9369 §5).

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rustls::NamedGroup;
use rustls::client::{ClientSessionStore, Tls12ClientSessionValue, Tls13ClientSessionValue};
use rustls::pki_types::ServerName;
use rustls::server::{ProducesTickets, StoresServerSessions};

use crate::limits::{REMEMBERED_SERVERS, TICKETS_PER_SERVER};
use crate::wire::params::Params;
use crate::{Version, lock};

pub(crate) struct Ticket {
    pub(crate) version: Version,
    pub(crate) alpn: Option<Vec<u8>>,
    pub(crate) session: Tls13ClientSessionValue,
}

/// The protocol name and the server's limits that a TCPLS ticket allows 0-RTT under.
pub(crate) type Terms = (Vec<u8>, Params);

/// A ticket from a connection over TCP, which is of no use to QUIC.
pub(crate) struct TcpTicket {
    /// `None` after plain TLS.
    pub(crate) terms: Option<Terms>,
    pub(crate) session: Tls13ClientSessionValue,
}

/// What a client remembers of the servers that it has met, most recent last.
#[derive(Default)]
pub(crate) struct SessionCache(Mutex<VecDeque<Remembered>>);

struct Remembered {
    name: ServerName<'static>,
    group: Option<NamedGroup>,
    tickets: Vec<Ticket>,
    tcp_tickets: Vec<TcpTicket>,
    tokens: Vec<(Version, Vec<u8>)>,
}

impl SessionCache {
    pub(crate) fn store_ticket(&self, name: &ServerName<'_>, ticket: Ticket) {
        self.with(name, |server| push_bounded(&mut server.tickets, ticket));
    }

    pub(crate) fn store_token(&self, name: &ServerName<'_>, version: Version, token: &[u8]) {
        self.with(name, |server| {
            push_bounded(&mut server.tokens, (version, token.to_vec()))
        });
    }

    /// Each ticket is used once, so that connections cannot be linked by it.
    pub(crate) fn take_ticket(
        &self,
        name: &ServerName<'_>,
        versions: &[Version],
    ) -> Option<Ticket> {
        self.with(name, |server| {
            take_last(&mut server.tickets, |t| versions.contains(&t.version))
        })
    }

    pub(crate) fn store_tcp_ticket(&self, name: &ServerName<'_>, ticket: TcpTicket) {
        self.with(name, |server| push_bounded(&mut server.tcp_tickets, ticket));
    }

    pub(crate) fn take_tcp_ticket(&self, name: &ServerName<'_>) -> Option<TcpTicket> {
        self.with(name, |server| server.tcp_tickets.pop())
    }

    /// Which of `versions` the newest token is for.
    pub(crate) fn token_version(
        &self,
        name: &ServerName<'_>,
        versions: &[Version],
    ) -> Option<Version> {
        self.with(name, |server| {
            let mut held = server.tokens.iter().map(|(version, _)| *version);
            held.rfind(|version| versions.contains(version))
        })
    }

    pub(crate) fn take_token(&self, name: &ServerName<'_>, version: Version) -> Option<Vec<u8>> {
        let token = self.with(name, |server| {
            take_last(&mut server.tokens, |t| t.0 == version)
        });
        token.map(|(_, token)| token)
    }

    pub(crate) fn forget(&self, name: &ServerName<'_>) {
        lock(&self.0).retain(|server| server.name != *name);
    }

    fn with<T>(&self, name: &ServerName<'_>, action: impl FnOnce(&mut Remembered) -> T) -> T {
        let mut servers = lock(&self.0);
        let known = servers.iter().rposition(|server| server.name == *name);
        let mut server = known
            .and_then(|at| servers.remove(at))
            .unwrap_or_else(|| Remembered {
                name: name.to_owned(),
                group: None,
                tickets: Vec::new(),
                tcp_tickets: Vec::new(),
                tokens: Vec::new(),
            });
        let result = action(&mut server);
        if servers.len() == REMEMBERED_SERVERS {
            servers.pop_front();
        }
        servers.push_back(server);
        result
    }
}

impl std::fmt::Debug for SessionCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SessionCache").finish_non_exhaustive()
    }
}

fn push_bounded<T>(list: &mut Vec<T>, item: T) {
    if list.len() == TICKETS_PER_SERVER {
        list.remove(0);
    }
    list.push(item);
}

fn take_last<T>(list: &mut Vec<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    list.iter().rposition(wanted).map(|at| list.remove(at))
}

/// One client connection's session store: it offers rustls the ticket that we chose, and holds
/// new ones until we label them.
#[derive(Debug)]
pub(super) struct TicketExchange {
    cache: Arc<SessionCache>,
    offered: Mutex<Option<Tls13ClientSessionValue>>,
    pub(super) received: Mutex<Option<Tls13ClientSessionValue>>,
}

impl TicketExchange {
    pub(super) fn new(
        cache: &Arc<SessionCache>,
        offered: Option<Tls13ClientSessionValue>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cache: cache.clone(),
            offered: Mutex::new(offered),
            received: Mutex::new(None),
        })
    }
}

impl ClientSessionStore for TicketExchange {
    fn set_kx_hint(&self, name: ServerName<'static>, group: NamedGroup) {
        self.cache.with(&name, |server| server.group = Some(group));
    }

    fn kx_hint(&self, name: &ServerName<'_>) -> Option<NamedGroup> {
        self.cache.with(name, |server| server.group)
    }

    fn insert_tls13_ticket(&self, _: ServerName<'static>, session: Tls13ClientSessionValue) {
        *lock(&self.received) = Some(session);
    }

    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        lock(&self.offered).take()
    }

    // Neither QUIC nor TCPLS has TLS 1.2.
    fn set_tls12_session(&self, _: ServerName<'static>, _: Tls12ClientSessionValue) {}

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {}
}

/// Wraps a server's session store or ticketer, so that a ticket is good only where its label is
/// the same. The label holds the version, and the limits that 0-RTT relies on.
#[derive(Debug)]
struct Labelled<T: ?Sized> {
    inner: Arc<T>,
    /// For the ticket that the client presents, which belongs to the version that it opened in.
    presented: Label,
    /// For the tickets that we issue, which belong to the negotiated version.
    issued: Label,
}

pub(crate) type Label = [u8; 16];

pub(super) fn label_tickets(config: &mut rustls::ServerConfig, presented: Label, issued: Label) {
    let inner = config.session_storage.clone();
    config.session_storage = Arc::new(Labelled {
        inner,
        presented,
        issued,
    });
    let inner = config.ticketer.clone();
    config.ticketer = Arc::new(Labelled {
        inner,
        presented,
        issued,
    });
}

/// Leaves a ticketer alone, since its tickets never allow 0-RTT.
pub(crate) fn bind_sessions(config: &mut rustls::ServerConfig, context: &[u8]) {
    let label = hash_label(&[context]);
    config.session_storage = Arc::new(Labelled {
        inner: config.session_storage.clone(),
        presented: label,
        issued: label,
    });
}

pub(super) fn label(version: Version, limits: [u64; 8]) -> Label {
    label_of(version.number(), limits)
}

/// No QUIC version has the number 0.
pub(crate) fn tcp_label(limits: [u64; 8]) -> Label {
    label_of(0, limits)
}

fn label_of(version: u32, limits: [u64; 8]) -> Label {
    hash_label(&[
        &version.to_be_bytes(),
        limits.map(u64::to_be_bytes).as_flattened(),
    ])
}

fn hash_label(parts: &[&[u8]]) -> Label {
    use aws_lc_rs::digest::{Context, SHA256};

    let mut hash = Context::new(&SHA256);
    parts.iter().for_each(|part| hash.update(part));
    *hash
        .finish()
        .as_ref()
        .first_chunk()
        .expect("half of the hash")
}

impl StoresServerSessions for Labelled<dyn StoresServerSessions> {
    fn put(&self, key: Vec<u8>, value: Vec<u8>) -> bool {
        self.inner.put([&self.issued, &key[..]].concat(), value)
    }

    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.inner.get(&[&self.presented, key].concat())
    }

    fn take(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.inner.take(&[&self.presented, key].concat())
    }

    fn can_cache(&self) -> bool {
        self.inner.can_cache()
    }
}

impl ProducesTickets for Labelled<dyn ProducesTickets> {
    fn enabled(&self) -> bool {
        self.inner.enabled()
    }

    fn lifetime(&self) -> u32 {
        self.inner.lifetime()
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        self.inner
            .encrypt(&zeroize::Zeroizing::new([&self.issued, plain].concat()))
    }

    fn decrypt(&self, cipher: &[u8]) -> Option<Vec<u8>> {
        let plain = zeroize::Zeroizing::new(self.inner.decrypt(cipher)?);
        plain.strip_prefix(&self.presented).map(<[u8]>::to_vec)
    }
}
