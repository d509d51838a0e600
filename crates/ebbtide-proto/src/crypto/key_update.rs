//! The 1-RTT keys, their updates and their usage limits (RFC 9001 §6).

use std::mem;

use super::aead::{Cipher, PacketKey};
use super::keys::{Keys, Secret, Suite};
use crate::error::{Code, TransportError};

/// Which keys a received packet claims.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Generation {
    Previous,
    Current,
    Next,
}

/// Where the current keys begin among one path's packet numbers.
#[derive(Debug, Default)]
pub(crate) struct KeyMarks {
    /// Our first packet number under the current keys.
    first_sent: u64,
    /// The lowest packet number received under the current keys.
    lowest_received: Option<u64>,
    /// One past the highest packet number received under the current keys.
    received_end: u64,
    /// The same under all earlier keys.
    earlier_end: u64,
}

impl KeyMarks {
    pub(crate) fn on_update(&mut self, next_to_send: u64) {
        self.first_sent = next_to_send;
        self.lowest_received = None;
        self.earlier_end = self.earlier_end.max(self.received_end);
    }

    /// Whether the peer has acknowledged a packet under the current keys (§6.1).
    pub(crate) fn is_acknowledged(&self, largest_acked: Option<u64>) -> bool {
        largest_acked >= Some(self.first_sent)
    }
}

pub(crate) struct OneRttKeys {
    pub(crate) send: Keys,
    pub(crate) receive: Keys,
    /// Ready in advance, so that timing does not reveal the key phase bit (§6.3).
    next_receive: PacketKey,
    previous_receive: Option<PacketKey>,
    suite: Suite,
    send_secret: Secret,
    next_receive_secret: Secret,
    /// Updates so far; the low bit is the key phase.
    updates: u64,
    /// The packets that the connection had sent, on all paths, before the current keys.
    sent_before: u64,
    /// Whether the peer has used the current keys.
    peer_has_followed: bool,
    forgeries: u64,
}

impl OneRttKeys {
    pub(crate) fn new(suite: Suite, send_secret: Secret, receive_secret: &[u8]) -> Self {
        let next_receive_secret = suite.next_secret(receive_secret);
        Self {
            send: suite.keys(&send_secret),
            receive: suite.keys(receive_secret),
            next_receive: suite.packet_key(&next_receive_secret),
            previous_receive: None,
            suite,
            send_secret,
            next_receive_secret,
            updates: 0,
            sent_before: 0,
            peer_has_followed: false,
            forgeries: 0,
        }
    }

    #[inline]
    pub(crate) fn phase(&self) -> bool {
        self.updates & 1 == 1
    }

    pub(crate) fn cipher(&self) -> Cipher {
        self.suite.cipher
    }

    pub(crate) fn updates(&self) -> u64 {
        self.updates
    }

    /// Picks the one key to try. The packet number tells a late packet from a new update (§6.5).
    #[inline]
    pub(crate) fn select(
        &self,
        marks: &KeyMarks,
        phase: bool,
        number: u64,
    ) -> (Generation, &PacketKey) {
        if phase == self.phase() {
            return (Generation::Current, &self.receive.packet);
        }
        match &self.previous_receive {
            Some(key) if marks.lowest_received.is_none_or(|lowest| number < lowest) => {
                (Generation::Previous, key)
            }
            _ => (Generation::Next, &self.next_receive),
        }
    }

    /// Notes an authenticated packet, after any update that it called for. Returns whether it is
    /// the first under updated keys, after which the previous ones are kept only briefly.
    #[inline]
    pub(crate) fn on_opened(
        &mut self,
        marks: &mut KeyMarks,
        generation: Generation,
        number: u64,
    ) -> Result<bool, TransportError> {
        if generation == Generation::Previous {
            marks.earlier_end = marks.earlier_end.max(number + 1);
            return Ok(false);
        }
        if number < marks.earlier_end {
            // §6.4
            return Err(Code::KEY_UPDATE_ERROR.because("a later packet used older keys"));
        }
        marks.lowest_received = Some(marks.lowest_received.map_or(number, |low| low.min(number)));
        marks.received_end = marks.received_end.max(number + 1);
        Ok(!mem::replace(&mut self.peer_has_followed, true) && self.updates > 0)
    }

    /// Counts a packet that failed authentication (§6.6).
    pub(crate) fn on_forgery(&mut self) -> Result<(), TransportError> {
        self.forgeries += 1;
        match self.forgeries > self.suite.cipher.integrity_limit() {
            true => Err(Code::AEAD_LIMIT_REACHED.because("too many packets failed authentication")),
            false => Ok(()),
        }
    }

    /// Packets that the connection has sent inside PSP do not wear these keys.
    pub(crate) fn on_spared(&mut self, packets: u64) {
        self.sent_before += packets;
    }

    /// Whether the last update is so recent that the peer may not be ready for another (§6.5).
    pub(crate) fn is_fresh(&self) -> bool {
        self.previous_receive.is_some()
    }

    /// Whether the current key has protected `interval` packets, or half of all that it may.
    pub(crate) fn is_worn(&self, packets_sent: u64, interval: u64) -> bool {
        let limit = self.suite.cipher.confidentiality_limit();
        packets_sent - self.sent_before >= interval.min(limit / 2)
    }

    /// Fails while the key can still protect the batch that was planned and the close after it.
    pub(crate) fn check_usage(&self, packets_sent: u64) -> Result<(), TransportError> {
        const RESERVE: u64 = 1024;
        match packets_sent - self.sent_before + RESERVE > self.suite.cipher.confidentiality_limit()
        {
            true => Err(Code::AEAD_LIMIT_REACHED.because("the keys could not be updated in time")),
            false => Ok(()),
        }
    }

    /// Each path's [`KeyMarks`] must hear of it too.
    #[cold]
    pub(crate) fn update(&mut self, packets_sent: u64) {
        self.send_secret = self.suite.next_secret(&self.send_secret);
        self.send.packet = self.suite.packet_key(&self.send_secret);
        self.next_receive_secret = self.suite.next_secret(&self.next_receive_secret);
        let next = self.suite.packet_key(&self.next_receive_secret);
        let current = mem::replace(&mut self.next_receive, next);
        self.previous_receive = Some(mem::replace(&mut self.receive.packet, current));
        self.updates += 1;
        (self.sent_before, self.peer_has_followed) = (packets_sent, false);
    }

    pub(crate) fn discard_previous(&mut self) {
        if self.peer_has_followed {
            self.previous_receive = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CryptoBackend, Version};

    fn keys(cipher: Cipher) -> OneRttKeys {
        let suite = Suite {
            version: Version::V1,
            cipher,
            backend: CryptoBackend::AwsLc,
        };
        OneRttKeys::new(suite, vec![1; 32].into(), &[2; 32])
    }

    #[test]
    fn too_many_forgeries_end_the_connection() {
        let mut keys = keys(Cipher::ChaCha20);
        keys.forgeries = (1 << 36) - 1;
        assert_eq!(keys.on_forgery(), Ok(()));
        assert_eq!(
            keys.on_forgery().unwrap_err().code(),
            Code::AEAD_LIMIT_REACHED
        );
    }

    #[test]
    fn an_aes_key_is_replaced_or_abandoned_before_its_limit() {
        let mut keys = keys(Cipher::Aes128);
        assert!(!keys.is_worn((1 << 22) - 1, u64::MAX));
        assert!(keys.is_worn(1 << 22, u64::MAX));
        assert_eq!(keys.check_usage(1 << 22), Ok(()));
        let nearly_spent = (1 << 23) - 64;
        assert_eq!(
            keys.check_usage(nearly_spent).unwrap_err().code(),
            Code::AEAD_LIMIT_REACHED
        );
        keys.update(nearly_spent);
        assert_eq!(keys.check_usage(nearly_spent), Ok(()));
    }
}
