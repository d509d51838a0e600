//! One pair of addresses, and the proof that the peer is at the other end (RFC 9000 §8).

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::ids::RemoteId;
use crate::limits::{AMPLIFICATION_FACTOR, PATH_CHALLENGES, PATH_RESPONSES};

/// The two ends of a datagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Addresses {
    /// Our end. An unspecified IP address leaves the choice to the operating system.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
}

impl Addresses {
    /// Whether a datagram that arrived between `seen` belongs to this pair.
    #[inline]
    pub(crate) fn covers(&self, seen: &Self) -> bool {
        let same = |a: SocketAddr, b: SocketAddr| a.port() == b.port() && a.ip() == b.ip();
        let wildcard = self.local.ip().is_unspecified() && self.local.port() == seen.local.port();
        same(self.remote, seen.remote) && (wildcard || same(self.local, seen.local))
    }
}

pub(crate) type ChallengeData = [u8; 8];

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) addresses: Addresses,
    /// Where the peer's packets arrive, which a wildcard in `addresses` leaves open.
    pub(crate) reached_at: IpAddr,
    pub(crate) remote_id: RemoteId,
    pub(crate) validated: bool,
    /// Whether we chose the remote address, so that no stranger can have aimed us at it.
    pub(crate) ours: bool,
    /// Whether to move here once the route is validated.
    pub(crate) wanted: bool,
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    pub(crate) responses: VecDeque<ChallengeData>,
    validation: Option<Box<Validation>>,
}

#[derive(Debug)]
struct Validation {
    /// Each challenge sent, whether its datagram was of the base size, and when it left.
    sent: VecDeque<(ChallengeData, bool, Instant)>,
    /// `None` while a challenge is due.
    next_at: Option<Instant>,
    interval: Duration,
    deadline: Instant,
}

impl Route {
    pub(crate) fn new(addresses: Addresses, remote_id: RemoteId, ours: bool) -> Self {
        Self {
            addresses,
            reached_at: addresses.local.ip(),
            remote_id,
            validated: false,
            ours,
            wanted: false,
            bytes_sent: 0,
            bytes_received: 0,
            responses: VecDeque::new(),
            validation: None,
        }
    }

    pub(crate) fn hosts(&self) -> [IpAddr; 2] {
        [self.addresses.local.ip(), self.addresses.remote.ip()]
    }

    /// The bytes that the amplification limit allows.
    #[inline]
    pub(crate) fn send_budget(&self) -> u64 {
        match self.validated || self.ours {
            true => u64::MAX,
            false => (AMPLIFICATION_FACTOR * self.bytes_received).saturating_sub(self.bytes_sent),
        }
    }

    /// Challenges the peer every `interval`, with back-off, for `patience` in all.
    pub(crate) fn validate(&mut self, now: Instant, interval: Duration, patience: Duration) {
        let fresh = || Validation {
            sent: VecDeque::new(),
            next_at: None,
            interval,
            deadline: now + patience,
        };
        self.validation.get_or_insert_with(|| Box::new(fresh()));
    }

    #[inline]
    pub(crate) fn challenge_due(&self) -> bool {
        self.validation
            .as_ref()
            .is_some_and(|validation| validation.next_at.is_none())
    }

    #[inline]
    pub(crate) fn has_frames(&self) -> bool {
        !self.responses.is_empty() || self.challenge_due()
    }

    pub(crate) fn on_challenge_sent(&mut self, now: Instant, data: ChallengeData, full_size: bool) {
        if let Some(validation) = &mut self.validation {
            if validation.sent.len() == PATH_CHALLENGES {
                validation.sent.pop_front();
            }
            validation.sent.push_back((data, full_size, now));
            validation.next_at = Some(now + validation.interval);
            validation.interval = validation.interval * 3 / 2;
        }
    }

    pub(crate) fn on_challenge(&mut self, data: ChallengeData) {
        if self.responses.len() == PATH_RESPONSES {
            self.responses.pop_front();
        }
        self.responses.push_back(data);
    }

    /// A challenge that the amplification limit kept small proves the address but not the MTU, so
    /// another follows (§8.2.1). Returns when the challenge left, if it is one of this route's.
    pub(crate) fn on_response(&mut self, data: ChallengeData) -> Option<Instant> {
        let validation = self.validation.as_mut()?;
        let &(_, full_size, sent_at) = validation.sent.iter().find(|sent| sent.0 == data)?;
        self.validated = true;
        validation.sent.clear();
        validation.next_at = None;
        self.validation.take_if(|_| full_size);
        Some(sent_at)
    }

    /// Whether the peer has answered, and the base size gets through.
    pub(crate) fn is_proven(&self) -> bool {
        self.validated && self.validation.is_none()
    }

    pub(crate) fn timeout(&self) -> Option<Instant> {
        let validation = self.validation.as_ref()?;
        Some(
            validation
                .next_at
                .map_or(validation.deadline, |at| at.min(validation.deadline)),
        )
    }

    /// Returns whether validation has just failed.
    pub(crate) fn on_timeout(&mut self, now: Instant) -> bool {
        if let Some(validation) = &mut self.validation {
            validation.next_at.take_if(|at| *at <= now);
        }
        self.validation
            .take_if(|validation| validation.deadline <= now)
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_to_one_of_the_latest_challenges_counts() {
        let (now, address) = (Instant::now(), SocketAddr::from(([192, 0, 2, 1], 443)));
        let addresses = Addresses {
            local: address,
            remote: address,
        };
        let mut route = Route::new(addresses, RemoteId::default(), false);
        route.validate(now, Duration::from_millis(1), Duration::from_secs(60));
        (0..20).for_each(|n| route.on_challenge_sent(now, [n; 8], true));
        let oldest = 20 - PATH_CHALLENGES as u8;
        assert_eq!(route.on_response([oldest - 1; 8]), None);
        assert_eq!(route.on_response([oldest; 8]), Some(now));
    }
}
