//! HTTP messages as field sections (RFC 9114 sections 4.2 to 4.4), without I/O.

pub(crate) mod incoming;
pub(crate) mod outgoing;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, fmt, str::FromStr};

use http::{HeaderMap, HeaderName, Method, StatusCode, header};

use crate::error::{Error, ErrorKind, Violation};

/// The `:protocol` of an extended CONNECT request (RFC 9220), kept in the request's extensions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Protocol(Cow<'static, str>);

impl Protocol {
    /// UDP proxying (RFC 9298).
    pub const CONNECT_UDP: Self = Self(Cow::Borrowed("connect-udp"));
    /// IP proxying (RFC 9484).
    pub const CONNECT_IP: Self = Self(Cow::Borrowed("connect-ip"));
    /// WebSocket (RFC 9220).
    pub const WEBSOCKET: Self = Self(Cow::Borrowed("websocket"));

    /// The upgrade token.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Protocol {
    type Err = Error;

    fn from_str(token: &str) -> Result<Self, Error> {
        // RFC 9110 section 7.8: a name, and perhaps a version.
        match token.splitn(2, '/').all(|part| is_token(part.as_bytes())) {
            true => Ok(Self(Cow::Owned(token.to_owned()))),
            false => Err(Error::new(
                ErrorKind::InvalidMessage,
                "the protocol is not an upgrade token",
            )),
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether a response has no content, whatever its `Content-Length` (RFC 9110 section 6.4.1).
pub(crate) fn is_bodiless(method: &Method, status: StatusCode) -> bool {
    method == Method::HEAD || status == StatusCode::NO_CONTENT || status == StatusCode::NOT_MODIFIED
}

/// Whether the tunnel that a request asks for speaks the capsule protocol.
pub(crate) fn asks_for_capsules(protocol: Option<&Protocol>, headers: &HeaderMap) -> bool {
    let mut lines = headers.get_all("capsule-protocol").iter();
    let item = lines.next().filter(|_| lines.next().is_none());
    let is_declared =
        item.and_then(|item| item.as_bytes().split(|&b| b == b';').next()) == Some(b"?1");
    protocol.is_some_and(|protocol| {
        is_declared || [Protocol::CONNECT_UDP, Protocol::CONNECT_IP].contains(protocol)
    })
}

/// Capsules are no content, and a message that they follow must not say so (RFC 9297 section 3.2).
pub(crate) fn check_capsule_head(
    status: Option<StatusCode>,
    headers: &HeaderMap,
) -> Result<(), Violation> {
    let describes_content = status.is_some_and(|status| (204..=206).contains(&status.as_u16()))
        || headers.contains_key(header::CONTENT_LENGTH)
        || headers.contains_key(header::CONTENT_TYPE);
    match describes_content {
        true => Err(Violation::malformed("capsules described as content")),
        false => Ok(()),
    }
}

/// The declared length of the content. Repeated fields must agree.
pub(crate) fn content_length(headers: &HeaderMap) -> Result<Option<u64>, Violation> {
    let mut length = None;
    for value in headers.get_all(header::CONTENT_LENGTH) {
        let digits = value
            .to_str()
            .ok()
            .filter(|text| text.bytes().all(|b| b.is_ascii_digit()));
        let parsed = digits.and_then(|digits| digits.parse().ok());
        if parsed.is_none() || length.is_some() && length != parsed {
            return Err(Violation::malformed("invalid Content-Length"));
        }
        length = parsed;
    }
    Ok(length)
}

fn is_connection_specific(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection" | "keep-alive" | "proxy-connection" | "transfer-encoding" | "upgrade"
    )
}

fn is_token(text: &[u8]) -> bool {
    !text.is_empty()
        && text
            .iter()
            .all(|b| b.is_ascii_alphanumeric() || b"-!#$%&'*+.^_`|~".contains(b))
}
