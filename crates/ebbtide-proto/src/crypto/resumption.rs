//! Keeps session tickets and address tokens, each bound to its QUIC version (RFC 9369 §5).

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rustls::NamedGroup;
use rustls::client::{ClientSessionStore, Tls12ClientSessionValue, Tls13ClientSessionValue};
use rustls::pki_types::ServerName;
use rustls::server::{ProducesTickets, StoresServerSessions};

use crate::limits::{REMEMBERED_SERVERS, TICKETS_PER_SERVER};
use crate::{Version, lock};

pub(crate) struct Ticket {
    pub(crate) version: Version,
    pub(crate) alpn: Option<Vec<u8>>,
    pub(crate) session: Tls13ClientSessionValue,
}

/// What a client remembers of the servers that it has met, most recent last.
#[derive(Default)]
pub(crate) struct SessionCache(Mutex<VecDeque<Remembered>>);

struct Remembered {
    name: ServerName<'static>,
    group: Option<NamedGroup>,
    tickets: Vec<Ticket>,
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
    pub(super) cache: Arc<SessionCache>,
    pub(super) offered: Mutex<Option<Tls13ClientSessionValue>>,
    pub(super) received: Mutex<Option<Tls13ClientSessionValue>>,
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

    // QUIC has no TLS 1.2.
    fn set_tls12_session(&self, _: ServerName<'static>, _: Tls12ClientSessionValue) {}

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {}
}

/// Wraps a server's session store or ticketer, so that a ticket is good only where its label is
/// the same. The label holds the version, and the limits that 0-RTT relies on.
#[derive(Debug)]
pub(super) struct Labelled<T: ?Sized> {
    pub(super) inner: Arc<T>,
    /// For the ticket that the client presents, which belongs to the version that it opened in.
    pub(super) presented: Label,
    /// For the tickets that we issue, which belong to the negotiated version.
    pub(super) issued: Label,
}

pub(super) type Label = [u8; 16];

pub(super) fn label(version: Version, limits: [u64; 8]) -> Label {
    use aws_lc_rs::digest::{Context, SHA256};

    let mut hash = Context::new(&SHA256);
    hash.update(&version.number().to_be_bytes());
    hash.update(limits.map(u64::to_be_bytes).as_flattened());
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
