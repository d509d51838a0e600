//! The connection IDs of a path: ours, and the peer's (RFC 9000 §5.1).

use std::collections::VecDeque;

use crate::crypto::constant_time_eq;
use crate::error::{Code, TransportError};
use crate::limits::{ACTIVE_CONNECTION_IDS, CONNECTION_ID_GAPS, PENDING_RETIREMENTS};
use crate::range_set::RangeSet;
use crate::wire::connection_id::{ConnectionId, ResetToken};
use crate::wire::frame::NewConnectionId;

/// The IDs that the peer may send to.
#[derive(Debug, Default)]
pub(crate) struct LocalIds {
    issued: Vec<(u64, ConnectionId, ResetToken)>,
    next_sequence: u64,
    retire_prior_to: u64,
    /// How many the peer should hold; 0 until we know its limit.
    target: usize,
    /// Sequence numbers to announce.
    unannounced: Vec<u64>,
    /// IDs that the endpoint should stop routing.
    pub(crate) retired: Vec<ConnectionId>,
    /// Whether the peer has acknowledged an announcement.
    pub(crate) peer_has_one: bool,
}

impl LocalIds {
    pub(crate) fn set_peer_limit(&mut self, limit: u64) {
        self.target = limit.min(ACTIVE_CONNECTION_IDS) as usize;
    }

    /// Those issued stay valid, for packets that are still on their way.
    pub(crate) fn stop_issuing(&mut self) {
        self.target = 0;
        self.unannounced.clear();
    }

    /// Every ID that the endpoint still routes.
    pub(crate) fn into_all(self) -> impl Iterator<Item = ConnectionId> {
        self.issued
            .into_iter()
            .map(|(_, id, _)| id)
            .chain(self.retired)
    }

    pub(crate) fn next_sequence(&self) -> u64 {
        self.next_sequence
    }

    pub(crate) fn contains(&self, id: &[u8]) -> bool {
        self.issued.iter().any(|issued| *issued.1 == *id)
    }

    /// How many more IDs the endpoint should supply.
    pub(crate) fn shortfall(&self) -> usize {
        let live = self
            .issued
            .iter()
            .filter(|(sequence, ..)| *sequence >= self.retire_prior_to);
        self.target.saturating_sub(live.count())
    }

    /// Adds an ID that the peer learns from the handshake.
    pub(crate) fn add(&mut self, id: ConnectionId, token: ResetToken) {
        self.issued.reserve_exact(1);
        self.issued.push((self.next_sequence, id, token));
        self.next_sequence += 1;
    }

    pub(crate) fn add_and_announce(&mut self, id: ConnectionId, token: ResetToken) {
        self.unannounced.push(self.next_sequence);
        self.add(id, token);
    }

    /// Replaces every ID, unless the peer has yet to give up those of the last rotation (§5.1.2).
    /// Those that it has yet to hear of are still announced, or it would never give them up.
    pub(crate) fn rotate(&mut self) {
        if self
            .issued
            .iter()
            .all(|(sequence, ..)| *sequence >= self.retire_prior_to)
        {
            self.retire_prior_to = self.next_sequence;
        }
    }

    #[inline]
    pub(crate) fn has_announcement(&self) -> bool {
        !self.unannounced.is_empty()
    }

    pub(crate) fn next_announcement(&self) -> Option<NewConnectionId> {
        let next = *self.unannounced.first()?;
        let &(sequence, id, reset_token) = self.issued.iter().find(|issued| issued.0 == next)?;
        let retire_prior_to = self.retire_prior_to.min(sequence);
        Some(NewConnectionId {
            sequence,
            retire_prior_to,
            id,
            reset_token,
        })
    }

    pub(crate) fn on_announced(&mut self) {
        self.unannounced.remove(0);
    }

    pub(crate) fn on_announcement_lost(&mut self, sequence: u64) {
        if self.issued.iter().any(|issued| issued.0 == sequence)
            && !self.unannounced.contains(&sequence)
        {
            self.unannounced.push(sequence);
        }
    }

    pub(crate) fn on_retire(&mut self, sequence: u64) -> Result<(), TransportError> {
        if sequence >= self.next_sequence {
            return Err(
                Code::PROTOCOL_VIOLATION.because("retired a connection ID that was never issued")
            );
        }
        let gone = self.issued.extract_if(.., |issued| issued.0 == sequence);
        self.retired.extend(gone.map(|(_, id, _)| id));
        self.unannounced.retain(|other| *other != sequence);
        Ok(())
    }
}

/// One of the peer's IDs.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RemoteId {
    pub(crate) sequence: u64,
    pub(crate) id: ConnectionId,
}

#[derive(Debug)]
struct Held {
    id: RemoteId,
    token: Option<ResetToken>,
    in_use: bool,
}

/// The IDs that we may send to.
#[derive(Debug, Default)]
pub(crate) struct RemoteIds {
    held: Vec<Held>,
    seen: RangeSet,
    retire_prior_to: u64,
    /// Retirements to send.
    retiring: VecDeque<u64>,
    /// Retirements that the peer has not acknowledged, sent or not.
    unacked: Vec<u64>,
    /// Whether [`tokens`](Self::tokens) has changed since the endpoint last looked.
    pub(crate) tokens_changed: bool,
}

impl RemoteIds {
    pub(crate) fn new(first: RemoteId) -> Self {
        let mut seen = RangeSet::default();
        seen.insert(0..1);
        Self {
            held: vec![Held {
                id: first,
                token: None,
                in_use: true,
            }],
            seen,
            ..Self::default()
        }
    }

    pub(crate) fn forget(&mut self) {
        *self = Self {
            tokens_changed: true,
            ..Self::default()
        };
    }

    pub(crate) fn set_first_token(&mut self, token: ResetToken) {
        if let Some(first) = self.held.iter_mut().find(|held| held.id.sequence == 0) {
            first.token = Some(token);
            self.tokens_changed = true;
        }
    }

    pub(crate) fn on_new(&mut self, new: &NewConnectionId) -> Result<(), TransportError> {
        let id = RemoteId {
            sequence: new.sequence,
            id: new.id,
        };
        if self
            .held
            .iter()
            .any(|held| (held.id.sequence == id.sequence) != (held.id.id == id.id))
        {
            return Err(Code::PROTOCOL_VIOLATION.because("a connection ID was issued twice"));
        }
        if !self.seen.contains(new.sequence) {
            self.seen.insert(new.sequence..new.sequence + 1);
            self.held.reserve_exact(1);
            self.held.push(Held {
                id,
                token: Some(new.reset_token),
                in_use: false,
            });
        }
        self.retire_prior_to = self.retire_prior_to.max(new.retire_prior_to);
        let prior = self.retire_prior_to;
        self.retire(|held| held.id.sequence < prior);
        if self.held.len() as u64 > ACTIVE_CONNECTION_IDS
            || self.unacked.len() > PENDING_RETIREMENTS
            || self.seen.len() > CONNECTION_ID_GAPS
        {
            return Err(Code::CONNECTION_ID_LIMIT_ERROR.because("too many connection IDs"));
        }
        Ok(())
    }

    pub(crate) fn is_active(&self, id: RemoteId) -> bool {
        self.held.iter().any(|held| held.id.sequence == id.sequence)
    }

    /// Takes the oldest ID that has never been sent to.
    pub(crate) fn take_spare(&mut self) -> Option<RemoteId> {
        let spare = self
            .held
            .iter_mut()
            .filter(|held| !held.in_use)
            .min_by_key(|held| held.id.sequence)?;
        spare.in_use = true;
        self.tokens_changed = true;
        Some(spare.id)
    }

    /// Any ID that may be sent to, when there is no spare.
    pub(crate) fn any(&self) -> Option<RemoteId> {
        self.held.first().map(|held| held.id)
    }

    /// Retires the IDs that have been used and are no longer `wanted`.
    pub(crate) fn retire_unused(&mut self, wanted: impl Fn(u64) -> bool) {
        self.retire(|held| held.in_use && !wanted(held.id.sequence));
    }

    fn retire(&mut self, mut doomed: impl FnMut(&Held) -> bool) {
        for held in self.held.extract_if(.., |held| doomed(held)) {
            self.tokens_changed |= held.in_use;
            self.retiring.push_back(held.id.sequence);
            self.unacked.push(held.id.sequence);
        }
    }

    #[inline]
    pub(crate) fn next_retirement(&self) -> Option<u64> {
        self.retiring.front().copied()
    }

    pub(crate) fn on_retirement_sent(&mut self) {
        self.retiring.pop_front();
    }

    pub(crate) fn on_retirement_acked(&mut self, sequence: u64) {
        self.unacked.retain(|other| *other != sequence);
    }

    pub(crate) fn on_retirement_lost(&mut self, sequence: u64) {
        if self.unacked.contains(&sequence) && !self.retiring.contains(&sequence) {
            self.retiring.push_back(sequence);
        }
    }

    /// The reset tokens of the IDs in use; no others count (§10.3.1).
    pub(crate) fn tokens(&self) -> impl Iterator<Item = ResetToken> {
        self.held
            .iter()
            .filter(|held| held.in_use)
            .filter_map(|held| held.token)
    }

    pub(crate) fn is_stateless_reset(&self, datagram: &[u8]) -> bool {
        const SHORTEST: usize = 21;
        let tail = datagram
            .last_chunk::<16>()
            .filter(|_| datagram.len() >= SHORTEST);
        tail.is_some_and(|tail| self.tokens().any(|token| constant_time_eq(&token, tail)))
    }
}
