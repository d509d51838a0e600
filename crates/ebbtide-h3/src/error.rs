use std::{fmt, io, sync::Arc};

use ebbtide::{ConnectionError, VarInt};

/// Any error from a service or a body.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a request or a connection failed.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    unprocessed: bool,
    detail: Arc<Detail>,
}

#[derive(Debug)]
struct Detail {
    reason: &'static str,
    code: Option<Code>,
    cause: Cause,
}

#[derive(Debug)]
enum Cause {
    None,
    Connection(ConnectionError),
    Other(BoxError),
}

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The HTTP/3 error code that either end sent, if any.
    pub fn code(&self) -> Option<Code> {
        self.detail.code
    }

    /// Whether the server is known not to have acted on the request, so that it is safe to send
    /// again on a new connection, whatever its method.
    pub fn is_unprocessed(&self) -> bool {
        self.unprocessed
    }

    /// The transport's error, if the connection failed or closed.
    pub fn connection_error(&self) -> Option<&ConnectionError> {
        match &self.detail.cause {
            Cause::Connection(error) => Some(error),
            _ => None,
        }
    }

    pub(crate) fn new(kind: ErrorKind, reason: &'static str) -> Self {
        Self::build(kind, reason, None, Cause::None)
    }

    pub(crate) fn with_code(kind: ErrorKind, reason: &'static str, code: Code) -> Self {
        Self::build(kind, reason, Some(code), Cause::None)
    }

    pub(crate) fn with_source(
        kind: ErrorKind,
        reason: &'static str,
        source: impl Into<BoxError>,
    ) -> Self {
        Self::build(kind, reason, None, Cause::Other(source.into()))
    }

    pub(crate) fn lost(error: ConnectionError) -> Self {
        let code = match &error {
            ConnectionError::ApplicationClosed(close) => Some(close.error_code.into()),
            _ => None,
        };
        Self::build(
            ErrorKind::ConnectionLost,
            "connection lost",
            code,
            Cause::Connection(error),
        )
    }

    pub(crate) fn handshake_failed(error: ConnectionError) -> Self {
        Self::build(
            ErrorKind::Connect,
            "cannot connect",
            None,
            Cause::Connection(error),
        )
    }

    pub(crate) fn going_away() -> Self {
        Self::new(
            ErrorKind::GoingAway,
            "the connection is shutting down and takes no more requests",
        )
    }

    pub(crate) fn unprocessed(self) -> Self {
        Self {
            unprocessed: true,
            ..self
        }
    }

    fn build(kind: ErrorKind, reason: &'static str, code: Option<Code>, cause: Cause) -> Self {
        Self {
            kind,
            unprocessed: false,
            detail: Arc::new(Detail {
                reason,
                code,
                cause,
            }),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind == ErrorKind::Protocol {
            f.write_str("the peer broke the rules of HTTP/3: ")?;
        }
        f.write_str(self.detail.reason)?;
        if let Some(error) = self.connection_error() {
            write!(f, ": {error}")?;
        }
        match self.detail.code {
            Some(code) => write!(f, " ({code})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.detail.cause {
            Cause::Other(source) => Some(&**source),
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Reset => io::ErrorKind::ConnectionReset,
            ErrorKind::ConnectionLost | ErrorKind::GoingAway | ErrorKind::Cancelled => {
                io::ErrorKind::ConnectionAborted
            }
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::InvalidMessage => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Connect | ErrorKind::TooLarge | ErrorKind::Body => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl From<Violation> for Error {
    fn from(violation: Violation) -> Self {
        Self::with_code(ErrorKind::Protocol, violation.reason, violation.code)
    }
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The origin could not be resolved or reached.
    Connect,
    /// The connection closed, timed out or was reset.
    ConnectionLost,
    /// The connection is shutting down, and the server has not acted on the request.
    GoingAway,
    /// The peer reset the stream or stopped reading it.
    Reset,
    /// This end gave the request up.
    Cancelled,
    /// The peer broke the protocol or sent a malformed message.
    Protocol,
    /// A field section, body, capsule or datagram exceeds a limit.
    TooLarge,
    /// The body being sent failed, or disagreed with its `Content-Length`.
    Body,
    /// HTTP/3 cannot carry what this end was asked to send.
    InvalidMessage,
    /// The server does not offer extended CONNECT.
    Unsupported,
}

/// The reason given for resetting a stream or closing a connection (RFC 9114 section 8.1).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Code(VarInt);

macro_rules! codes {
    ($(#[$doc:meta] $name:ident = $value:literal, $text:literal;)*) => {
        impl Code {
            $(#[$doc] pub const $name: Self = Self(VarInt::from_u32($value));)*

            fn name(self) -> Option<&'static str> {
                match self.0.into_inner() {
                    $($value => Some($text),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    /// Nothing is wrong.
    NO_ERROR = 0x100, "H3_NO_ERROR";
    /// A violation that has no code of its own.
    GENERAL_PROTOCOL_ERROR = 0x101, "H3_GENERAL_PROTOCOL_ERROR";
    /// The sender failed.
    INTERNAL_ERROR = 0x102, "H3_INTERNAL_ERROR";
    /// A stream that is not allowed was opened.
    STREAM_CREATION_ERROR = 0x103, "H3_STREAM_CREATION_ERROR";
    /// A control or QPACK stream was closed.
    CLOSED_CRITICAL_STREAM = 0x104, "H3_CLOSED_CRITICAL_STREAM";
    /// A frame came on the wrong stream or at the wrong time.
    FRAME_UNEXPECTED = 0x105, "H3_FRAME_UNEXPECTED";
    /// A frame has the wrong layout or size.
    FRAME_ERROR = 0x106, "H3_FRAME_ERROR";
    /// A limit was exceeded.
    EXCESSIVE_LOAD = 0x107, "H3_EXCESSIVE_LOAD";
    /// A stream ID or push ID was misused.
    ID_ERROR = 0x108, "H3_ID_ERROR";
    /// The SETTINGS frame is invalid.
    SETTINGS_ERROR = 0x109, "H3_SETTINGS_ERROR";
    /// The control stream did not start with SETTINGS.
    MISSING_SETTINGS = 0x10a, "H3_MISSING_SETTINGS";
    /// The server refused the request without acting on it.
    REQUEST_REJECTED = 0x10b, "H3_REQUEST_REJECTED";
    /// The request or its response was given up.
    REQUEST_CANCELLED = 0x10c, "H3_REQUEST_CANCELLED";
    /// The stream ended without a whole request.
    REQUEST_INCOMPLETE = 0x10d, "H3_REQUEST_INCOMPLETE";
    /// The message is malformed.
    MESSAGE_ERROR = 0x10e, "H3_MESSAGE_ERROR";
    /// The connection behind a tunnel failed.
    CONNECT_ERROR = 0x10f, "H3_CONNECT_ERROR";
    /// The request should be retried over HTTP/1.1.
    VERSION_FALLBACK = 0x110, "H3_VERSION_FALLBACK";
    /// An HTTP datagram is invalid or not expected.
    DATAGRAM_ERROR = 0x33, "H3_DATAGRAM_ERROR";
    /// A field section cannot be decoded.
    QPACK_DECOMPRESSION_FAILED = 0x200, "QPACK_DECOMPRESSION_FAILED";
    /// An encoder instruction is invalid.
    QPACK_ENCODER_STREAM_ERROR = 0x201, "QPACK_ENCODER_STREAM_ERROR";
    /// A decoder instruction is invalid.
    QPACK_DECODER_STREAM_ERROR = 0x202, "QPACK_DECODER_STREAM_ERROR";
}

impl Code {
    /// Whether the code reports a fault. An unknown one does not (RFC 9114 section 8).
    pub(crate) fn is_error(self) -> bool {
        self != Self::NO_ERROR && self.name().is_some()
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "code {:#x}", u64::from(*self)),
        }
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<VarInt> for Code {
    fn from(code: VarInt) -> Self {
        Self(code)
    }
}

impl From<Code> for VarInt {
    fn from(code: Code) -> Self {
        code.0
    }
}

impl From<Code> for u64 {
    fn from(code: Code) -> Self {
        code.0.into_inner()
    }
}

/// A rule that the peer broke, with the code that answers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation {
    pub(crate) code: Code,
    pub(crate) reason: &'static str,
}

impl Violation {
    pub(crate) const fn new(code: Code, reason: &'static str) -> Self {
        Self { code, reason }
    }

    pub(crate) const fn malformed(reason: &'static str) -> Self {
        Self::new(Code::MESSAGE_ERROR, reason)
    }
}
