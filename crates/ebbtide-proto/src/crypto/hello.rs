//! Finds the transport parameters in a ClientHello.
//!
//! A server picks the QUIC version from them, and rustls needs the answer before it sees the hello.

use rustls::AlertDescription;

use crate::error::{Code, TransportError};
use crate::wire::cursor::{Forward, Reader};

const CLIENT_HELLO: u8 = 1;
const QUIC_TRANSPORT_PARAMETERS: u16 = 0x39;

/// `message` is a whole handshake message (RFC 8446 §4.1.2).
pub(crate) fn transport_parameters(message: &[u8]) -> Result<&[u8], TransportError> {
    let alert = |alert, reason| Code::from_alert(alert).because(reason);
    let malformed = || alert(AlertDescription::DecodeError, "malformed ClientHello");
    if message.first() != Some(&CLIENT_HELLO) {
        return Err(alert(
            AlertDescription::UnexpectedMessage,
            "expected a ClientHello",
        ));
    }
    let (session_id, mut extensions) = split(message).ok_or_else(malformed)?;
    if !session_id.is_empty() {
        // RFC 9001 §8.4
        return Err(Code::PROTOCOL_VIOLATION.because("TLS compatibility mode is not allowed"));
    }
    while !extensions.is_empty() {
        let kind = extensions.array().ok_or_else(malformed)?;
        let value = long_prefixed(&mut extensions).ok_or_else(malformed)?;
        if u16::from_be_bytes(kind) == QUIC_TRANSPORT_PARAMETERS {
            return Ok(value);
        }
    }
    Err(alert(
        AlertDescription::MissingExtension,
        "no transport parameters",
    ))
}

fn split(message: &[u8]) -> Option<(&[u8], Forward<'_>)> {
    const HEADER_VERSION_AND_RANDOM: usize = 4 + 2 + 32;
    let mut from = Reader(message.get(HEADER_VERSION_AND_RANDOM..)?);
    let session_id = from.short_prefixed()?;
    let _cipher_suites = long_prefixed(&mut from)?;
    let _compression_methods = from.short_prefixed()?;
    Some((session_id, Reader(long_prefixed(&mut from)?)))
}

fn long_prefixed<'a>(from: &mut Forward<'a>) -> Option<&'a [u8]> {
    let len = u16::from_be_bytes(from.array()?);
    from.bytes(len.into())
}
