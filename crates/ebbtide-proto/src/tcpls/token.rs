//! The single-use tokens with which a client joins a TCP connection to its session.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use super::Config;
use crate::crypto::{constant_time_eq, fill_random, random};

/// Names a session on its server, so that a join can be taken to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SessionId([u8; 16]);

impl SessionId {
    pub(super) fn random() -> Self {
        Self(random())
    }
}

/// A session's ID, and then as many random bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Token(pub(super) [u8; 32]);

impl Token {
    pub(super) fn session(&self) -> SessionId {
        SessionId(*self.0.first_chunk().expect("half of the token"))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

/// The unspent tokens of one session on a server, oldest first.
pub(super) struct Issuer {
    session: SessionId,
    tokens: VecDeque<Issued>,
    last_number: u64,
    count: usize,
    lifetime: Duration,
}

struct Issued {
    number: u64,
    token: Token,
    at: Instant,
    /// Whether a newer one has been issued in its place.
    replaced: bool,
}

impl Issuer {
    pub(super) fn new(session: SessionId, config: &Config) -> Self {
        Self {
            session,
            tokens: VecDeque::new(),
            last_number: 0,
            count: config.join_tokens,
            lifetime: config.token_lifetime,
        }
    }

    /// Makes a token if one has been spent, or is past half of its life.
    pub(super) fn issue(&mut self, now: Instant) -> Option<(u64, Token)> {
        self.tokens.retain(|issued| now < issued.at + self.lifetime);
        for issued in &mut self.tokens {
            issued.replaced |= now >= issued.at + self.lifetime / 2;
        }
        if self.tokens.iter().filter(|issued| !issued.replaced).count() >= self.count {
            return None;
        }
        let mut token = Token([0; 32]);
        let (session, secret) = token.0.split_at_mut(16);
        session.copy_from_slice(&self.session.0);
        fill_random(secret);
        self.last_number += 1;
        self.tokens.push_back(Issued {
            number: self.last_number,
            token,
            at: now,
            replaced: false,
        });
        Some((self.last_number, token))
    }

    pub(super) fn next_renewal(&self) -> Option<Instant> {
        let oldest = self.tokens.iter().find(|issued| !issued.replaced)?;
        Some(oldest.at + self.lifetime / 2)
    }

    /// The connection number that goes with a token, if it is still good.
    pub(super) fn find(&self, now: Instant, token: &Token) -> Option<u64> {
        let good = |issued: &&Issued| {
            now < issued.at + self.lifetime && constant_time_eq(&issued.token.0, &token.0)
        };
        self.tokens.iter().find(good).map(|issued| issued.number)
    }

    pub(super) fn spend(&mut self, number: u64) {
        self.tokens.retain(|issued| issued.number != number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_good_once_for_its_own_session_and_until_it_expires() {
        let (now, config) = (Instant::now(), Config::default());
        let [mut ours, mut theirs] = [(); 2].map(|()| Issuer::new(SessionId::random(), &config));
        let tokens: Vec<_> = std::iter::from_fn(|| ours.issue(now)).collect();
        assert_eq!(tokens.len(), config.join_tokens);
        assert_eq!(ours.find(now, &theirs.issue(now).unwrap().1), None);

        let (number, token) = tokens[0];
        assert_eq!(ours.find(now, &token), Some(number));
        ours.spend(number);
        assert_eq!(ours.find(now, &token), None);
        assert_eq!(std::iter::from_fn(|| ours.issue(now)).count(), 1);

        let (half, (number, token)) = (config.token_lifetime / 2, tokens[1]);
        assert_eq!(ours.next_renewal(), Some(now + half));
        assert_eq!(
            std::iter::from_fn(|| ours.issue(now + half)).count(),
            tokens.len()
        );
        assert_eq!(ours.find(now + half, &token), Some(number));
        assert_eq!(ours.find(now + 2 * half, &token), None);
    }
}
