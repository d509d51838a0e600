//! The secrets behind session tickets, address tokens and stateless resets.
//!
//! What they seal is `format | salt | ciphertext | tag`. Its key comes from a secret and the random
//! salt, so no nonce can repeat however many servers share that secret.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use ring::hmac;
use rustls::pki_types::UnixTime;
use rustls::server::ProducesTickets;
use zeroize::Zeroizing;

use super::aead::{Cipher, CryptoBackend, PacketKey};
use super::random;
use crate::limits::TICKET_LIFETIME;
use crate::wire::connection_id::{ConnectionId, ResetToken};
use crate::wire::header::TAG_LEN;

const FORMAT: u8 = 1;
const HEADER_LEN: usize = 1 + size_of::<Salt>();

pub(crate) type Salt = [u8; 16];

/// Secrets that servers can share, and change while they run. Clones change together.
///
/// The first secret seals, and all of them open. To rotate without turning anyone away, give every
/// server the new secret behind the old, then put it first, and drop the old a day later.
///
/// ```
/// use ebbtide_proto::{EndpointConfig, ServerConfig, SharedKeys};
///
/// # fn example(server: &mut ServerConfig, old: [u8; 32], new: [u8; 32]) {
/// let keys = SharedKeys::new(&old);
/// server.ticket_keys(&keys);
/// let mut endpoint = EndpointConfig::default();
/// endpoint.token_keys(&keys);
///
/// keys.replace(&old, &[new]);
/// keys.replace(&new, &[old]);
/// # }
/// ```
#[derive(Clone)]
pub struct SharedKeys(Arc<RwLock<Vec<hmac::Key>>>);

/// Keeps apart the uses of one secret.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Purpose {
    Reset = b'r',
    Session = b's',
    Token = b't',
}

impl SharedKeys {
    /// Starts with one secret, which must be random.
    pub fn new(secret: &[u8; 32]) -> Self {
        Self(Arc::new(RwLock::new(vec![key(secret)])))
    }

    /// Seals with `current` from now on, and opens with it and with `others`.
    pub fn replace(&self, current: &[u8; 32], others: &[[u8; 32]]) {
        let keys = std::iter::once(current).chain(others).map(key).collect();
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = keys;
    }

    /// RFC 9000 §10.3.2.
    pub(crate) fn reset_token(&self, id: &ConnectionId) -> ResetToken {
        self.past_reset_token(id, 0)
    }

    /// The token under any of the secrets: an ID does not say which was current when it was issued.
    pub(crate) fn past_reset_token(&self, id: &ConnectionId, pick: usize) -> ResetToken {
        let keys = self.keys();
        let tag = derive(&keys[pick % keys.len()], Purpose::Reset, id);
        *tag.as_ref().first_chunk().expect("half of the hash")
    }

    pub(super) fn seal(&self, purpose: Purpose, plain: &[u8]) -> Vec<u8> {
        let salt: Salt = random();
        let mut sealed = [&[FORMAT], &salt[..], plain, &[0; TAG_LEN]].concat();
        cipher(&self.keys()[0], purpose, &salt).seal(0, &mut sealed, HEADER_LEN);
        sealed
    }

    /// Returns what we sealed, with the salt that identifies it.
    pub(super) fn open(
        &self,
        purpose: Purpose,
        sealed: &[u8],
    ) -> Option<(Zeroizing<Vec<u8>>, Salt)> {
        let (header, body) = sealed.split_first_chunk::<HEADER_LEN>()?;
        let [FORMAT, salt @ ..] = *header else {
            return None;
        };
        let len = body.len().checked_sub(TAG_LEN)?;
        self.keys().iter().find_map(|key| {
            let mut plain = Zeroizing::new(body.to_vec());
            let authentic = cipher(key, purpose, &salt).open_in_place(0, header, &mut plain);
            plain.truncate(len);
            authentic.then_some((plain, salt))
        })
    }

    fn seal_ticket(&self, now: UnixTime, session: &[u8]) -> Vec<u8> {
        let dated = Zeroizing::new([&now.as_secs().to_be_bytes(), session].concat());
        self.seal(Purpose::Session, &dated)
    }

    /// rustls leaves the expiry of tickets to their keys, which here may last for ever.
    fn open_ticket(&self, now: UnixTime, ticket: &[u8]) -> Option<Vec<u8>> {
        let (dated, _) = self.open(Purpose::Session, ticket)?;
        let (issued, session) = dated.split_first_chunk()?;
        let age = now.as_secs().saturating_sub(u64::from_be_bytes(*issued));
        (age <= TICKET_LIFETIME.as_secs()).then(|| session.to_vec())
    }

    fn keys(&self) -> RwLockReadGuard<'_, Vec<hmac::Key>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

fn key(secret: &[u8; 32]) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, secret)
}

fn derive(key: &hmac::Key, purpose: Purpose, input: &[u8]) -> hmac::Tag {
    let mut mac = hmac::Context::with_key(key);
    mac.update(&[purpose as u8]);
    mac.update(input);
    mac.sign()
}

fn cipher(key: &hmac::Key, purpose: Purpose, salt: &Salt) -> PacketKey {
    let key = derive(key, purpose, salt);
    PacketKey::new(Cipher::Aes256, CryptoBackend::AwsLc, key.as_ref(), [0; 12])
}

/// Tickets that last a day, for a rustls server that runs beside the endpoint.
impl ProducesTickets for SharedKeys {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        TICKET_LIFETIME.as_secs() as u32
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        Some(self.seal_ticket(UnixTime::now(), plain))
    }

    fn decrypt(&self, cipher: &[u8]) -> Option<Vec<u8>> {
        self.open_ticket(UnixTime::now(), cipher)
    }
}

impl fmt::Debug for SharedKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedKeys").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_ticket_expires_although_its_key_does_not() {
        let keys = SharedKeys::new(&[1; 32]);
        let at = |time| UnixTime::since_unix_epoch(Duration::from_secs(1000) + time);
        let ticket = keys.seal_ticket(at(Duration::ZERO), b"session");
        let open = |time| keys.open_ticket(at(time), &ticket);
        assert_eq!(open(TICKET_LIFETIME).unwrap(), b"session");
        assert_eq!(open(TICKET_LIFETIME + Duration::from_secs(1)), None);
    }

    #[test]
    fn only_what_was_sealed_for_the_purpose_opens() {
        let keys = SharedKeys::new(&[1; 32]);
        let sealed = keys.seal(Purpose::Token, b"plain");
        assert_eq!(*keys.open(Purpose::Token, &sealed).unwrap().0, b"plain");
        assert!(keys.open(Purpose::Session, &sealed).is_none());
        for at in 0..sealed.len() {
            let mut damaged = sealed.clone();
            damaged[at] ^= 1;
            assert!(keys.open(Purpose::Token, &damaged).is_none());
            assert!(keys.open(Purpose::Token, &sealed[..at]).is_none());
        }
    }
}
