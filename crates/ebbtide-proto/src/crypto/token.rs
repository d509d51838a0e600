//! Address validation tokens (RFC 9000 §8.1) and stateless reset tokens (§10.3.2).
//!
//! An address token is `format | salt | ciphertext | tag`. Its key comes from the endpoint's secret
//! and the random salt, so no nonce can repeat.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ring::hmac;

use super::aead::{Cipher, CryptoBackend, PacketKey};
use crate::Version;
use crate::wire::connection_id::{ConnectionId, ResetToken};
use crate::wire::cursor::{Forward, Reader, Sink};
use crate::wire::header::TAG_LEN;

const FORMAT: u8 = 1;
const HEADER_LEN: usize = 1 + size_of::<Salt>();

pub(crate) type Salt = [u8; 16];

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

/// The secret behind all of an endpoint's tokens.
#[derive(Clone)]
pub(crate) struct TokenKey(hmac::Key);

impl TokenKey {
    pub(crate) fn new(secret: &[u8; 32]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    pub(crate) fn reset_token(&self, id: &ConnectionId) -> ResetToken {
        self.derive(b'r', id)
    }

    pub(crate) fn seal(&self, token: &Token) -> Vec<u8> {
        let salt: Salt = super::random();
        let mut out = [&[FORMAT], &salt[..]].concat();
        out.bytes(&token.version.number().to_be_bytes());
        out.bytes(&match token.client.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        out.bytes(&token.client.port().to_be_bytes());
        out.bytes(&(token.issued.as_millis() as u64).to_be_bytes());
        if let Some(ids) = &token.retry {
            out.short_prefixed(&ids.original_destination);
            out.short_prefixed(&ids.retry_source);
        }
        out.bytes(&[0; TAG_LEN]);
        self.cipher(&salt).seal(0, &mut out, HEADER_LEN);
        out
    }

    /// Returns a token that we issued, with the salt that identifies it.
    pub(crate) fn open(&self, sealed: &[u8]) -> Option<(Token, Salt)> {
        let (header, body) = sealed.split_first_chunk::<HEADER_LEN>()?;
        let [FORMAT, salt @ ..] = *header else {
            return None;
        };
        let mut body = body.to_vec();
        if !self.cipher(&salt).open_in_place(0, header, &mut body) {
            return None;
        }
        let mut from: Forward = Reader(&body[..body.len() - TAG_LEN]);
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
        Some((
            Token {
                version,
                client,
                issued,
                retry,
            },
            salt,
        ))
    }

    fn cipher(&self, salt: &Salt) -> PacketKey {
        PacketKey::new(
            Cipher::Aes128,
            CryptoBackend::AwsLc,
            &self.derive(b't', salt),
            [0; 12],
        )
    }

    fn derive(&self, purpose: u8, input: &[u8]) -> [u8; 16] {
        let mut mac = hmac::Context::with_key(&self.0);
        mac.update(&[purpose]);
        mac.update(input);
        *mac.sign().as_ref().first_chunk().expect("half of the hash")
    }
}

impl std::fmt::Debug for TokenKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TokenKey").finish_non_exhaustive()
    }
}
