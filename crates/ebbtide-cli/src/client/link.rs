//! One way to send HTTP requests, whatever carries them.

use ebbtide::Connection;
use ebbtide_h3::ClientConnection;
use http::{Request, Response};

use super::report::Usage;
use super::tcp;
use crate::protocol::{Body, BoxError, boxed};

#[derive(Clone)]
pub(super) enum Link {
    Http3(ClientConnection),
    Tcp(tcp::Link),
}

impl Link {
    pub(super) fn http3(connection: Connection) -> Self {
        Self::Http3(ClientConnection::new(
            connection,
            ebbtide_h3::Config::default(),
        ))
    }

    pub(super) async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        Ok(match self {
            Self::Http3(link) => link.send(request).await?.map(boxed),
            Self::Tcp(link) => link.send(request).await?.map(boxed),
        })
    }

    /// What to tell the user, if this is not QUIC.
    pub(super) fn fallback(&self) -> Option<String> {
        match self {
            Self::Http3(link) => link
                .connection()
                .tcpls()
                .map(|_| "carrying on over TCPLS".into()),
            Self::Tcp(link) => Some(format!("falling back to {} over TCP", link.protocol_name())),
        }
    }

    /// Whether it takes new requests.
    pub(super) fn is_open(&self) -> bool {
        match self {
            Self::Http3(link) => link.is_open(),
            Self::Tcp(link) => link.is_open(),
        }
    }

    pub(super) fn usage(&self) -> Usage {
        match self {
            Self::Http3(link) => Usage::of(link.connection()),
            Self::Tcp(link) => link.usage(),
        }
    }
}
