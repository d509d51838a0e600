//! Settings, and the application protocol names that negotiate TCPLS.

use std::fmt;
use std::time::Duration;

use crate::crypto::channel::{MAX_PLAINTEXT, sha256};
use crate::limits::{JOIN_TOKENS, MAX_TCPLS_TIME, MIN_RECORD_SIZE, MIN_USER_TIMEOUT};

/// Goes before the application's protocol name. The digit is the version of the wire format.
const ALPN_PREFIX: &[u8] = b"tcpls1/";

/// What carries a connection's streams.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Carrier {
    /// QUIC, over UDP.
    #[default]
    Quic,
    /// TCPLS, over one or more TCP connections.
    Tcpls,
    /// Plain TLS over TCP: one bidirectional stream, which the client opens.
    Tls,
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Quic => "quic",
            Self::Tcpls => "tcpls",
            Self::Tls => "tls",
        })
    }
}

/// Whether a name in a ClientHello's ALPN list asks for TCPLS.
pub fn is_tcpls_protocol(name: &[u8]) -> bool {
    application_protocol(name).is_some()
}

/// The SHA-256 of an eBPF object, by which it is [trusted](Config::trust_program).
pub fn program_hash(object: &[u8]) -> [u8; 32] {
    sha256(object)
}

pub(super) fn application_protocol(name: &[u8]) -> Option<&[u8]> {
    name.strip_prefix(ALPN_PREFIX)
}

/// The settings that only connections over TCP have. Pass them to
/// [`TransportConfig::tcpls`](crate::TransportConfig::tcpls).
///
/// ```
/// # use ebbtide_proto::{TransportConfig, tcpls};
/// # use std::time::Duration;
/// let mut tcp = tcpls::Config::default();
/// tcp.user_timeout(Some(Duration::from_millis(250))).record_size(1500);
/// let mut transport = TransportConfig::default();
/// transport.tcpls(tcp);
/// ```
#[derive(Debug, Clone)]
pub struct Config {
    pub(super) record_size: usize,
    pub(super) failover: bool,
    pub(super) user_timeout: Option<Duration>,
    pub(super) join_tokens: usize,
    pub(super) token_lifetime: Duration,
    pub(super) plain: Option<Vec<Vec<u8>>>,
    pub(super) retry_plain: Option<Duration>,
    pub(super) fast_open: bool,
    pub(super) congestion: Option<String>,
    pub(super) accepted_congestion: Vec<String>,
    pub(super) trusted_programs: Vec<[u8; 32]>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            record_size: MAX_PLAINTEXT,
            failover: true,
            user_timeout: None,
            join_tokens: 8,
            token_lifetime: Duration::from_secs(20 * 60),
            plain: None,
            retry_plain: None,
            fast_open: false,
            congestion: None,
            accepted_congestion: ["cubic", "bbr", "reno"].map(String::from).into(),
            trusted_programs: Vec::new(),
        }
    }
}

impl Config {
    /// The most plaintext in a record that we send, from 1200 bytes to the default of 16384. A
    /// record is of no use until all of it has arrived, so small ones smooth a slow path.
    pub fn record_size(&mut self, bytes: usize) -> &mut Self {
        self.record_size = bounded_record_size(bytes);
        self
    }

    /// Whether to keep data until it is acknowledged, and send it again if its TCP connection is
    /// lost. On by default; a session starts with it only if both ends do, and either may
    /// switch it for both later.
    pub fn failover(&mut self, enabled: bool) -> &mut Self {
        self.failover = enabled;
        self
    }

    /// How long a TCP connection may be silent before it counts as lost: at least 100 ms and three
    /// round trips. The shorter of the two ends' values applies. If neither has one, it is 1 s
    /// while a session has several paths, and otherwise 10 s.
    pub fn user_timeout(&mut self, timeout: Option<Duration>) -> &mut Self {
        self.user_timeout = timeout.map(bounded_user_timeout);
        self
    }

    /// How many unspent join tokens a server keeps each client supplied with; 8 by default, and at
    /// most 32. With none, a session has one TCP connection and ends with it.
    pub fn join_tokens(&mut self, count: usize) -> &mut Self {
        self.join_tokens = count.min(JOIN_TOKENS);
        self
    }

    /// How long a join token is good for; 20 minutes by default. It is replaced after half of that.
    pub fn token_lifetime(&mut self, lifetime: Duration) -> &mut Self {
        self.token_lifetime = lifetime.clamp(Duration::from_secs(1), MAX_TCPLS_TIME);
        self
    }

    /// Accepts a peer that speaks only TLS 1.3, under one of these application protocols or under
    /// none. The connection is then a [`Carrier::Tls`]. Off by default.
    pub fn allow_plain_tls(&mut self, protocols: &[&[u8]]) -> &mut Self {
        self.plain = Some(protocols.iter().map(|name| name.to_vec()).collect());
        self
    }

    /// Has a client that [allows plain TLS](Self::allow_plain_tls) connect again without offering
    /// TCPLS, if its hello is refused, reset or unanswered for `patience`. Off by default, since
    /// anyone on the path can then force plain TLS.
    pub fn retry_as_plain_tls(&mut self, patience: Option<Duration>) -> &mut Self {
        self.retry_plain = patience.map(|time| time.min(MAX_TCPLS_TIME));
        self
    }

    /// Whether to use TCP Fast Open (RFC 7413), where the system allows it. Off by default: its
    /// cookie links a client's connections, and some networks drop it.
    pub fn fast_open(&mut self, enabled: bool) -> &mut Self {
        self.fast_open = enabled;
        self
    }

    /// The kernel's name for the congestion controller of our TCP connections. By default, or if
    /// the kernel refuses it, the system's choice stands.
    pub fn congestion(&mut self, name: Option<&str>) -> &mut Self {
        self.congestion = name.map(str::to_owned);
        self
    }

    /// The congestion controllers that a peer may have us use; by default `cubic`, `bbr` and `reno`.
    pub fn accept_congestion(&mut self, names: &[&str]) -> &mut Self {
        self.accepted_congestion = names.iter().map(|name| (*name).to_owned()).collect();
        self
    }

    /// Lets a peer have us load the eBPF congestion controller with this SHA-256 hash into the
    /// kernel. None is trusted by default.
    pub fn trust_program(&mut self, hash: [u8; 32]) -> &mut Self {
        self.trusted_programs.push(hash);
        self
    }

    /// The names to offer or accept, most preferred first.
    pub(super) fn protocols(&self, application: &[Vec<u8>], plain: bool) -> Vec<Vec<u8>> {
        let unnamed = application.is_empty().then(|| ALPN_PREFIX.to_vec());
        let named = application.iter().map(|name| [ALPN_PREFIX, name].concat());
        let plain = self.plain_protocols().filter(|_| plain);
        unnamed
            .into_iter()
            .chain(named.filter(fits_alpn))
            .chain(plain)
            .collect()
    }

    pub(super) fn plain_protocols(&self) -> impl Iterator<Item = Vec<u8>> {
        self.plain.iter().flatten().filter(fits_alpn).cloned()
    }
}

fn fits_alpn(name: &impl AsRef<[u8]>) -> bool {
    (1..=255).contains(&name.as_ref().len())
}

pub(super) fn bounded_record_size(bytes: usize) -> usize {
    bytes.clamp(MIN_RECORD_SIZE, MAX_PLAINTEXT)
}

pub(super) fn bounded_user_timeout(timeout: Duration) -> Duration {
    timeout.clamp(MIN_USER_TIMEOUT, MAX_TCPLS_TIME)
}
