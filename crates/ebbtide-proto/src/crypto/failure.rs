//! Puts into words the handshake failures that a choice of algorithms or certificates causes.

use rustls::{Error, InvalidMessage, PeerIncompatible};

use crate::limits::TLS_MESSAGE_BYTES;

/// A handshake message is over [`TLS_MESSAGE_BYTES`].
pub(crate) const OVERSIZED: Error = Error::InvalidMessage(InvalidMessage::HandshakePayloadTooLarge);

/// What a bare `handshake_failure` alert means (RFC 8446 §6.2).
pub(crate) const NOTHING_IN_COMMON: &str =
    "no key exchange, signature algorithm or cipher in common";

pub(crate) fn describe(error: &Error) -> String {
    let missing = match error {
        Error::PeerIncompatible(PeerIncompatible::NoKxGroupsInCommon) => "key exchange",
        Error::PeerIncompatible(PeerIncompatible::NoCipherSuitesInCommon) => "cipher",
        Error::PeerIncompatible(
            PeerIncompatible::NoSignatureSchemesInCommon
            | PeerIncompatible::NoCertificateRequestSignatureSchemesInCommon,
        ) => "signature algorithm",
        Error::InvalidMessage(
            InvalidMessage::HandshakePayloadTooLarge | InvalidMessage::CertificatePayloadTooLarge,
        ) => return oversized(),
        // Of a compressed chain, or of a record, which is checked before rustls sees it.
        Error::InvalidMessage(InvalidMessage::MessageTooLarge) => return oversized(),
        _ => return error.to_string(),
    };
    format!("no {missing} in common")
}

fn oversized() -> String {
    format!(
        "a certificate chain or other handshake message is over the limit of \
         {TLS_MESSAGE_BYTES} bytes"
    )
}
