//! Why a connection ended or could not start.

use std::borrow::Cow;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use thiserror::Error;

use crate::VarInt;
use crate::wire::frame::Close;

/// Why a connection ended, and which side ended it.
///
/// ```
/// # use ebbtide_proto::ConnectionError;
/// fn is_clean(error: &ConnectionError) -> bool {
///     match error {
///         ConnectionError::ApplicationClosed(close) => close.error_code == 0u32.into(),
///         ConnectionError::LocallyClosed => true,
///         _ => false,
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Error)]
#[non_exhaustive]
pub enum ConnectionError {
    /// The server speaks none of the versions that we accept.
    #[error("the server speaks none of the requested QUIC versions")]
    VersionMismatch,
    /// We closed: the peer broke the protocol, or our TLS refused it.
    #[error("we closed the connection: {0}")]
    TransportError(TransportError),
    /// The peer's transport closed.
    #[error("the peer closed the connection: {0}")]
    ConnectionClosed(TransportError),
    /// The peer's application closed.
    #[error("the peer's application closed the connection: {0}")]
    ApplicationClosed(ApplicationClose),
    /// Our application closed.
    #[error("the connection was closed locally")]
    LocallyClosed,
    /// The peer has lost the connection's state, most often by restarting.
    #[error("the peer no longer knows the connection")]
    Reset,
    /// The peer fell silent.
    #[error("{0}")]
    TimedOut(Timeout),
    /// A TCP connection could not be made, or was lost with none to take its place.
    #[error("the TCP connection failed: {0}")]
    Tcp(TcpFailure),
}

impl From<ConnectionError> for io::Error {
    fn from(error: ConnectionError) -> Self {
        let kind = match error {
            ConnectionError::TimedOut(_) => io::ErrorKind::TimedOut,
            ConnectionError::Reset => io::ErrorKind::ConnectionReset,
            ConnectionError::Tcp(ref failure) => failure.0.kind(),
            _ => io::ErrorKind::ConnectionAborted,
        };
        Self::new(kind, error)
    }
}

impl From<Close<'_>> for ConnectionError {
    fn from(close: Close<'_>) -> Self {
        let Some(frame_type) = close.frame_type else {
            return Self::ApplicationClosed(ApplicationClose {
                error_code: VarInt(close.code),
                reason: Bytes::copy_from_slice(close.reason),
            });
        };
        let text = String::from_utf8_lossy(close.reason).into_owned();
        Self::ConnectionClosed(
            TransportErrorCode(close.code)
                .because(text)
                .in_frame(frame_type),
        )
    }
}

/// What went wrong with a TCP connection.
#[derive(Debug, Clone)]
pub struct TcpFailure(Arc<io::Error>);

impl TcpFailure {
    /// What the socket reported, or what we found.
    pub fn io_error(&self) -> &io::Error {
        &self.0
    }
}

impl From<io::Error> for TcpFailure {
    fn from(error: io::Error) -> Self {
        Self(error.into())
    }
}

impl PartialEq for TcpFailure {
    fn eq(&self, other: &Self) -> bool {
        self.0.kind() == other.0.kind()
    }
}

impl std::error::Error for TcpFailure {}

impl fmt::Display for TcpFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The circumstances of a timeout.
#[derive(Debug, Clone)]
pub struct Timeout {
    pub(crate) handshake: bool,
    pub(crate) last_send_error: Option<Arc<io::Error>>,
}

impl Timeout {
    /// Whether the handshake had yet to complete.
    pub fn is_handshake(&self) -> bool {
        self.handshake
    }

    /// What the socket last reported when sending, since we last heard from the peer.
    pub fn last_send_error(&self) -> Option<&io::Error> {
        self.last_send_error.as_deref()
    }
}

impl PartialEq for Timeout {
    fn eq(&self, other: &Self) -> bool {
        let kind = |timeout: &Self| timeout.last_send_error().map(io::Error::kind);
        self.handshake == other.handshake && kind(self) == kind(other)
    }
}

impl std::error::Error for Timeout {}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.handshake {
            true => "the handshake timed out",
            false => "the connection timed out",
        })?;
        match &self.last_send_error {
            Some(error) => write!(f, " (sending failed: {error})"),
            None => Ok(()),
        }
    }
}

/// The code and reason with which an application closed its connection.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApplicationClose {
    /// A code whose meaning the application protocol defines.
    pub error_code: VarInt,
    /// Text for people. It comes from the peer: `Display` escapes it.
    pub reason: Bytes,
}

impl fmt::Display for ApplicationClose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "code {}", self.error_code)?;
        write_reason(f, &String::from_utf8_lossy(&self.reason))
    }
}

/// An error of the QUIC transport or of its TLS handshake.
#[derive(Debug, Clone, PartialEq)]
pub struct TransportError(Box<Details>);

/// Boxed, so that results on the packet path stay one word long.
#[derive(Debug, Clone, PartialEq)]
struct Details {
    code: TransportErrorCode,
    frame_type: u64,
    reason: Cow<'static, str>,
    tls: Option<rustls::Error>,
}

impl TransportError {
    /// The code that went on the wire.
    pub fn code(&self) -> TransportErrorCode {
        self.0.code
    }

    /// Text for people. It may come from the peer: `Display` escapes it.
    pub fn reason(&self) -> &str {
        &self.0.reason
    }

    /// The failure of our own TLS, such as a certificate that did not verify.
    pub fn tls_error(&self) -> Option<&rustls::Error> {
        self.0.tls.as_ref()
    }

    pub(crate) fn frame_type(&self) -> u64 {
        self.0.frame_type
    }

    pub(crate) fn in_frame(mut self, frame_type: u64) -> Self {
        self.0.frame_type = frame_type;
        self
    }

    pub(crate) fn caused_by(mut self, error: rustls::Error) -> Self {
        self.0.tls = Some(error);
        self
    }
}

impl fmt::Display for TransportError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.code().fmt(f)?;
        write_reason(f, self.reason())
    }
}

impl std::error::Error for TransportError {}

/// Ends a message with text that may be the peer's.
pub(crate) fn write_reason(f: &mut fmt::Formatter<'_>, reason: &str) -> fmt::Result {
    if !reason.is_empty() {
        f.write_str(": ")?;
    }
    reason.chars().try_for_each(|c| match c {
        '"' | '\'' => write!(f, "{c}"),
        _ => write!(f, "{}", c.escape_debug()),
    })
}

/// A transport error code (RFC 9000 §20.1).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TransportErrorCode(pub(crate) u64);

macro_rules! codes {
    ($($name:ident = $value:literal, $doc:literal;)*) => {
        impl TransportErrorCode {
            $(#[doc = $doc] pub const $name: Self = Self($value);)*

            fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    NO_ERROR = 0x00, "The connection ended without an error.";
    INTERNAL_ERROR = 0x01, "The endpoint cannot continue.";
    CONNECTION_REFUSED = 0x02, "The server refused the connection.";
    FLOW_CONTROL_ERROR = 0x03, "More data arrived than was allowed.";
    STREAM_LIMIT_ERROR = 0x04, "More streams were opened than was allowed.";
    STREAM_STATE_ERROR = 0x05, "A frame does not suit the state of its stream.";
    FINAL_SIZE_ERROR = 0x06, "A stream's final size changed or was exceeded.";
    FRAME_ENCODING_ERROR = 0x07, "A frame is malformed.";
    TRANSPORT_PARAMETER_ERROR = 0x08, "The transport parameters are malformed or invalid.";
    CONNECTION_ID_LIMIT_ERROR = 0x09, "More connection IDs arrived than was allowed.";
    PROTOCOL_VIOLATION = 0x0a, "A rule was broken that has no code of its own.";
    INVALID_TOKEN = 0x0b, "A Retry token is invalid.";
    APPLICATION_ERROR = 0x0c, "The application closed before the handshake completed.";
    CRYPTO_BUFFER_EXCEEDED = 0x0d, "More handshake data arrived than can be held.";
    KEY_UPDATE_ERROR = 0x0e, "A key update broke the rules.";
    AEAD_LIMIT_REACHED = 0x0f, "A key has been used as often as is safe.";
    NO_VIABLE_PATH = 0x10, "No network path can carry the connection.";
    VERSION_NEGOTIATION_ERROR = 0x11, "Version negotiation was tampered with (RFC 9368).";
}

impl TransportErrorCode {
    /// The TLS alert that this code carries, if any (RFC 9001 §4.8).
    pub fn tls_alert(self) -> Option<rustls::AlertDescription> {
        (self.0 >> 8 == 1).then(|| (self.0 as u8).into())
    }

    pub(crate) fn from_alert(alert: rustls::AlertDescription) -> Self {
        Self(0x100 | u64::from(u8::from(alert)))
    }

    #[cold]
    pub(crate) fn because(self, reason: impl Into<Cow<'static, str>>) -> TransportError {
        TransportError(Box::new(Details {
            code: self,
            frame_type: 0,
            reason: reason.into(),
            tls: None,
        }))
    }
}

impl From<TransportErrorCode> for u64 {
    fn from(code: TransportErrorCode) -> Self {
        code.0
    }
}

impl fmt::Display for TransportErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.name(), self.tls_alert()) {
            (Some(name), _) => f.write_str(name),
            (None, Some(alert)) => write!(f, "TLS alert {alert:?}"),
            (None, None) => write!(f, "error {:#x}", self.0),
        }
    }
}

impl fmt::Debug for TransportErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(crate) use TransportErrorCode as Code;

/// Why a connection could not be started.
#[derive(Debug, Clone, PartialEq, Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The server name is neither a DNS name nor an IP address.
    #[error("{0:?} is not a valid server name")]
    InvalidServerName(String),
    /// The address has no host or port, or no socket of the endpoint can reach its family.
    #[error("cannot connect to {0} from this endpoint")]
    InvalidRemoteAddress(std::net::SocketAddr),
    /// The endpoint has no default client configuration.
    #[error("no client configuration: set a default one or use `connect_with`")]
    NoDefaultClientConfig,
    /// The configuration lists no version.
    #[error("the client configuration lists no QUIC version")]
    NoVersion,
    /// The endpoint has been closed.
    #[error("the endpoint is closed")]
    EndpointClosed,
    /// rustls could not start a handshake.
    #[error("TLS could not start: {0}")]
    Tls(rustls::Error),
}

/// Why a connection could not move to another local address.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum MigrateError {
    /// Only a client migrates, and only if the server allows it.
    #[error("this end of the connection may not migrate")]
    NotAllowed,
    /// The handshake is unconfirmed, or the peer has supplied no spare connection ID yet.
    #[error("the connection is not ready to migrate")]
    NotReady,
    /// The peer did not answer on the new path; the connection stays on the old one.
    #[error("the peer cannot be reached from the new address")]
    Unreachable,
    /// The connection has ended.
    #[error("the connection is closed")]
    Closed,
}

/// Why a path could not be opened, closed or used.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum PathError {
    /// One of the ends did not offer multipath.
    #[error("multipath was not negotiated")]
    NotNegotiated,
    /// Only a client opens paths, and only a server announces addresses. A server that forbids
    /// migration forbids further paths to its first address too.
    #[error("this end of the connection may not do that with its paths")]
    NotAllowed,
    /// The handshake has yet to complete.
    #[error("the connection is not ready for more paths")]
    NotReady,
    /// One of the ends allows no more paths at once.
    #[error("the connection has as many paths as it may")]
    Limit,
    /// The remote address has no host or port, or is a multicast address.
    #[error("a path cannot lead to that address")]
    InvalidAddress,
    /// The path has closed, or was never opened.
    #[error("no such path is open")]
    UnknownPath,
    /// No other path is open. Close the connection instead.
    #[error("the last path cannot be closed")]
    LastPath,
    /// The connection has ended.
    #[error("the connection is closed")]
    Closed,
}

/// Keying material was asked for too early, or in too great a length.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[error("the handshake is incomplete or the requested length is too great")]
#[non_exhaustive]
pub struct ExportError;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peer_text_cannot_drive_a_terminal() {
        let close = ApplicationClose {
            error_code: 7u32.into(),
            reason: Bytes::from_static(b"it's \x1b[2J\n"),
        };
        assert_eq!(close.to_string(), r"code 7: it's \u{1b}[2J\n");
        let error = Code::INTERNAL_ERROR.because("a\u{202e}b");
        assert_eq!(error.to_string(), r"INTERNAL_ERROR: a\u{202e}b");
    }
}
