//! Connection attempts that await the application's decision, and the replies that need no
//! connection: Retry, refusal, Version Negotiation and stateless reset.

use std::net::SocketAddr;
use std::sync::Arc;

use super::builder::{Builder, Header};
use crate::crypto::keys::{Keys, retry_tag};
use crate::crypto::token::RetryIds;
use crate::crypto::{fill_random, random};
use crate::error::Code;
use crate::load::Seat;
use crate::wire::connection_id::ResetToken;
use crate::wire::frame::{Close, Frame};
use crate::wire::header::{
    FIXED_BIT, Invariants, LONG_FORM, LongHeader, PacketKind, long_first_byte,
};
use crate::{Addresses, ConnectionId, ServerConfig, Side, Version};

/// A client's attempt to connect. Pass it to exactly one of the endpoint's
/// [`accept`](crate::Endpoint::accept), [`refuse`](crate::Endpoint::refuse),
/// [`retry`](crate::Endpoint::retry) and [`ignore`](crate::Endpoint::ignore), which free its place.
#[derive(Debug)]
#[must_use]
pub struct Incoming {
    pub(super) addresses: Addresses,
    pub(super) header: LongHeader,
    pub(super) retry: Option<RetryIds>,
    pub(super) validated: bool,
    pub(super) config: Arc<ServerConfig>,
    pub(super) seat: Seat,
}

impl Incoming {
    /// The address that the client claims.
    pub fn remote_address(&self) -> SocketAddr {
        self.addresses.remote
    }

    /// The address that the client wrote to.
    pub fn local_address(&self) -> SocketAddr {
        self.addresses.local
    }

    /// Whether a token shows that the client really receives at its address.
    pub fn remote_address_validated(&self) -> bool {
        self.validated
    }

    /// Whether a Retry may be sent: a client obeys only one.
    pub fn may_retry(&self) -> bool {
        self.retry.is_none()
    }
}

/// An Initial packet that closes the attempt that `client` began.
pub(super) fn refusal(client: &LongHeader, code: Code) -> Vec<u8> {
    let mut packet = vec![0; 128];
    let header = Header {
        kind: PacketKind::Initial,
        version: client.version,
        short_bits: 0,
        destination: &client.source,
        source: &client.destination,
        token: &[],
        number: 0,
        number_len: 1,
    };
    let mut builder = Builder::new(&mut packet, &header).expect("room for any two connection IDs");
    builder.push_passive(&Frame::Close(Close {
        code: code.into(),
        frame_type: Some(0),
        reason: &[],
    }));
    let built = { builder.draft }.finish(&mut packet, 0);
    packet.truncate(built.len);
    Keys::initial(client.version, &client.destination, Side::Server).seal(
        0,
        &mut packet,
        built.layout,
    );
    packet
}

/// RFC 9000 §17.2.5.
pub(super) fn retry(client: &LongHeader, source: &ConnectionId, token: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    let first = long_first_byte(None, client.version);
    Invariants {
        first,
        version: client.version.number(),
        destination: &client.source,
        source,
        rest: token,
    }
    .write(&mut packet);
    packet.extend(retry_tag(client.version, &client.destination, &packet));
    packet
}

/// RFC 9000 §17.2.1.
pub(super) fn version_negotiation(client: &Invariants<'_>, supported: &[Version]) -> Vec<u8> {
    // A client would ignore a list that holds the version that it tried.
    let reserved = Version::RESERVED
        + if client.version == Version::RESERVED {
            0x10
        } else {
            0
        };
    let numbers = supported
        .iter()
        .map(|version| version.number())
        .chain([reserved]);
    let rest = &numbers.flat_map(u32::to_be_bytes).collect::<Vec<_>>();
    let mut packet = Vec::new();
    let first = LONG_FORM | FIXED_BIT | random::<1>()[0];
    Invariants {
        first,
        version: 0,
        destination: client.source,
        source: client.destination,
        rest,
    }
    .write(&mut packet);
    packet
}

/// RFC 9000 §10.3. It is shorter than its trigger, so that two endpoints cannot trade them for ever.
pub(super) fn stateless_reset(trigger_len: usize, token: &ResetToken) -> Option<Vec<u8>> {
    const SHORTEST: usize = 21;
    /// Enough to pass for a VReverso packet with the longest connection ID.
    const PLAUSIBLE: usize = 49;
    let len = (trigger_len - 1).min(PLAUSIBLE + usize::from(random::<1>()[0] % 16));
    let mut packet = vec![0; Some(len).filter(|len| *len >= SHORTEST)? - token.len()];
    fill_random(&mut packet);
    packet[0] = packet[0] & !LONG_FORM | FIXED_BIT;
    packet.extend_from_slice(token);
    Some(packet)
}
