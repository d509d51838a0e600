//! Address validation tokens (RFC 9000 §8.1).

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::shared_keys::{Purpose, Salt, SharedKeys};
use crate::Version;
use crate::wire::connection_id::ConnectionId;
use crate::wire::cursor::{Forward, Reader, Sink};

/// What a server told itself about a client.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Token {
    pub(crate) version: Version,
    pub(crate) client: SocketAddr,
    /// Since the Unix epoch, in whole milliseconds.
    pub(crate) issued: Duration,
    /// Present in a Retry token, absent from a NEW_TOKEN one.
    pub(crate) retry: Option<RetryIds>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RetryIds {
    pub(crate) original_destination: ConnectionId,
    pub(crate) retry_source: ConnectionId,
}

impl Token {
    pub(crate) fn seal(&self, keys: &SharedKeys) -> Vec<u8> {
        let mut out = Vec::new();
        out.bytes(&self.version.number().to_be_bytes());
        out.bytes(&match self.client.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        out.bytes(&self.client.port().to_be_bytes());
        out.bytes(&(self.issued.as_millis() as u64).to_be_bytes());
        if let Some(ids) = &self.retry {
            out.short_prefixed(&ids.original_destination);
            out.short_prefixed(&ids.retry_source);
        }
        keys.seal(Purpose::Token, &out)
    }

    /// Returns a token that was issued under `keys`, with the salt that identifies it.
    pub(crate) fn open(keys: &SharedKeys, sealed: &[u8]) -> Option<(Self, Salt)> {
        let (plain, salt) = keys.open(Purpose::Token, sealed)?;
        let mut from: Forward = Reader(&plain);
        let version = Version::from_number(u32::from_be_bytes(from.array()?))?;
        let ip = IpAddr::from(from.array::<16>()?).to_canonical();
        let client = SocketAddr::new(ip, u16::from_be_bytes(from.array()?));
        let issued = Duration::from_millis(u64::from_be_bytes(from.array()?));
        let retry = match from.is_empty() {
            true => None,
            false => Some(RetryIds {
                original_destination: ConnectionId::new(from.short_prefixed()?)?,
                retry_source: ConnectionId::new(from.short_prefixed()?)?,
            }),
        };
        let token = Self {
            version,
            client,
            issued,
            retry,
        };
        Some((token, salt))
    }
}
