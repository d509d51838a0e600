//! Failures of one attempt, sorted by whether another attempt could help.

use std::error::Error as StdError;
use std::io;

use ebbtide::{ConnectionError, TransportErrorCode};
use ebbtide_h3::ErrorKind;
use rustls::AlertDescription;

use super::Origin;
use crate::error::{Error, Kind};
use crate::tls;

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// Trying again would change nothing.
    Final(Error),
    /// The server or the path is gone, and may come back in time.
    Lost(Error),
    /// The server is there but the request failed, which is worth a few more tries.
    Broken(Error),
}

impl Fault {
    pub(crate) fn into_error(self) -> Error {
        let (Self::Final(error) | Self::Lost(error) | Self::Broken(error)) = self;
        error
    }

    /// Whether the server turned us away. Behind a balancer, the next try may meet another.
    pub(super) fn is_refusal(&self) -> bool {
        matches!(self, Self::Lost(error) if error.kind == Kind::Busy)
    }

    pub(crate) fn of_quic(server: &Origin, error: &ConnectionError) -> Self {
        let name = server.to_string();
        match error {
            ConnectionError::TransportError(ours) => match ours.tls_error() {
                Some(error) => Self::Final(tls::explain(&name, error)),
                None => Self::broken(server, error),
            },
            ConnectionError::ConnectionClosed(theirs)
                if theirs.code() == TransportErrorCode::CONNECTION_REFUSED =>
            {
                let message = format!(
                    "{server} refused the connection, and is full or shutting down; try again later"
                );
                Self::Lost(Error::new(Kind::Busy, message))
            }
            ConnectionError::ConnectionClosed(theirs) => match theirs.code().tls_alert() {
                // TCPLS says this of a TCP connection that something has tampered with.
                Some(AlertDescription::BadRecordMac | AlertDescription::RecordOverflow) => {
                    Self::lost(server, error)
                }
                Some(alert) => Self::Final(tls::explain_alert(&name, alert)),
                None => Self::lost(server, error),
            },
            ConnectionError::VersionMismatch => Self::Final(Error::new(
                Kind::Connect,
                format!("{server} does not speak that QUIC version; try --transport auto"),
            )),
            ConnectionError::TimedOut(_) => {
                let message = format!(
                    "no path to {server} gets an answer: {error}; check the network, and that \
                     the server is running"
                );
                Self::Lost(Error::new(Kind::Connect, message))
            }
            _ => Self::lost(server, error),
        }
    }

    /// For a handshake. A server that answers it in TLS and has no TCPLS will not gain any.
    pub(super) fn of_tcpls(server: &Origin, error: &ConnectionError) -> Self {
        let alert = match error {
            ConnectionError::TransportError(error) | ConnectionError::ConnectionClosed(error) => {
                error.code().tls_alert()
            }
            _ => None,
        };
        match alert {
            Some(AlertDescription::NoApplicationProtocol | AlertDescription::ProtocolVersion) => {
                let message = format!(
                    "{server} does not speak TCPLS for this command; try --transport auto, and check that \
                     `perf` meets `perf --serve`, and `get` and `put` meet `serve`"
                );
                Self::Final(Error::new(Kind::Connect, message))
            }
            _ => Self::of_quic(server, error),
        }
    }

    pub(super) fn of_tcp(server: &Origin, error: &io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(error) => Self::Final(tls::explain(&server.to_string(), error)),
            // rustls has no type for this.
            None if error.to_string() == "message buffer full" => {
                let message = format!(
                    "{server} sent a TLS handshake over 64 KiB, the limit for HTTP/2 and 1.1; give \
                     it a shorter chain, or let QUIC through"
                );
                Self::Final(Error::new(Kind::Certificate, message))
            }
            None => Self::lost(server, error),
        }
    }

    /// Sorts what a request or a response body failed with, on any carrier.
    pub(super) fn of_request(server: &Origin, error: &(dyn StdError + 'static)) -> Self {
        if let Some(error) = error.downcast_ref::<ebbtide_h3::Error>() {
            return match (error.kind(), error.connection_error()) {
                (ErrorKind::Protocol, _) => Self::broken(server, error),
                (_, Some(cause)) => Self::of_quic(server, cause),
                (ErrorKind::ConnectionLost | ErrorKind::GoingAway, _) => Self::lost(server, error),
                _ => Self::broken(server, error),
            };
        }
        for cause in causes(error) {
            if let Some(error) = cause.downcast_ref::<io::Error>() {
                return Self::of_tcp(server, error);
            }
            let over_http2 = cause.downcast_ref::<h2::Error>();
            let in_hyper = cause.downcast_ref::<hyper::Error>();
            if over_http2.is_some_and(|error| error.is_io() || error.is_go_away())
                || in_hyper.is_some_and(|error| {
                    error.is_canceled()
                        || error.is_closed()
                        || error.is_timeout()
                        || error.is_incomplete_message()
                })
            {
                return Self::lost(server, error);
            }
        }
        Self::broken(server, error)
    }

    fn lost(server: &Origin, cause: &(dyn StdError + 'static)) -> Self {
        let message = format!(
            "the connection to {server} failed: {}; check that the server is running and reachable",
            describe(cause)
        );
        Self::Lost(Error::new(Kind::Connect, message))
    }

    fn broken(server: &Origin, cause: &(dyn StdError + 'static)) -> Self {
        let message = format!(
            "the exchange with {server} broke off: {}; check the server's log, and that the file is \
             not being written",
            describe(cause)
        );
        Self::Broken(Error::new(Kind::Protocol, message))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// The error with those of its causes that it does not already quote.
fn describe(error: &(dyn StdError + 'static)) -> String {
    causes(error)
        .skip(1)
        .map(ToString::to_string)
        .fold(error.to_string(), |all, cause| {
            if all.contains(&cause) {
                all
            } else {
                format!("{all}: {cause}")
            }
        })
}
