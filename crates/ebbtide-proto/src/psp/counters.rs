//! What the specification has senders and receivers count.

use std::ops::AddAssign;

use super::{OVERHEAD, Reason};

/// Packets and bytes through PSP. Bytes leave out the fixed header and the tag.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets sealed.
    pub packets_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Packets that could not be sealed.
    pub send_errors: u64,
    /// Packets opened.
    pub packets_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// Packets whose tag was wrong.
    pub authentication_failures: u64,
    /// Packets that were truncated or malformed.
    pub framing_errors: u64,
    /// Packets rejected for any other reason. The next four counters are parts of this one.
    pub other_errors: u64,
    /// Packets of an unknown version, or not of the agreed one.
    pub wrong_version: u64,
    /// Packets whose SPI has no key: it was never issued, or has been withdrawn or evicted.
    pub unknown_spi: u64,
    /// Authentic packets for another connection than their SPI's.
    pub wrong_connection: u64,
    /// Authentic packets that had come before.
    pub replays: u64,
    /// Rotations of the receiver's master keys.
    pub rotations: u64,
}

impl Counters {
    /// The packets that were rejected, for whatever reason.
    pub fn rejected(&self) -> u64 {
        self.authentication_failures + self.framing_errors + self.other_errors
    }

    pub(crate) fn count(&mut self, reason: Reason) {
        let part = match reason {
            Reason::Forged => return self.authentication_failures += 1,
            Reason::Truncated | Reason::Malformed => return self.framing_errors += 1,
            Reason::Sampled => return,
            Reason::WrongVersion(_) => &mut self.wrong_version,
            Reason::UnknownSpi => &mut self.unknown_spi,
            Reason::WrongConnection => &mut self.wrong_connection,
            Reason::Replayed => &mut self.replays,
        };
        *part += 1;
        self.other_errors += 1;
    }

    /// Counts whole packets of `len` bytes in all.
    pub(crate) fn on_sealed(&mut self, packets: usize, len: usize) {
        self.packets_sent += packets as u64;
        self.bytes_sent += (len - packets * OVERHEAD) as u64;
    }

    pub(crate) fn on_opened(&mut self, packets: usize, len: usize) {
        self.packets_received += packets as u64;
        self.bytes_received += (len - packets * OVERHEAD) as u64;
    }
}

/// Adds the counts of two users of one device, whose rotations they share.
impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.packets_sent += other.packets_sent;
        self.bytes_sent += other.bytes_sent;
        self.send_errors += other.send_errors;
        self.packets_received += other.packets_received;
        self.bytes_received += other.bytes_received;
        self.authentication_failures += other.authentication_failures;
        self.framing_errors += other.framing_errors;
        self.other_errors += other.other_errors;
        self.wrong_version += other.wrong_version;
        self.unknown_spi += other.unknown_spi;
        self.wrong_connection += other.wrong_connection;
        self.replays += other.replays;
        self.rotations = self.rotations.max(other.rotations);
    }
}
