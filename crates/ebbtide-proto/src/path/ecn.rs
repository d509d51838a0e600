//! Explicit congestion notification, and its validation per address pair (RFC 9000 §13.4).

use crate::wire::ack::EcnCounts;

/// The ECN field of an IP packet (RFC 3168 §5).
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Ecn {
    /// The transport does not use ECN.
    #[default]
    NotEct = 0b00,
    /// ECT(1).
    Ect1 = 0b01,
    /// ECT(0), which Ebbtide sends.
    Ect0 = 0b10,
    /// A router met congestion.
    Ce = 0b11,
}

/// Marked packets sent before we wait to see what became of them (RFC 9000 §A.4).
const TEST_PACKETS: u64 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum EcnState {
    /// `spoiled` counts the marked packets that were lost, or arrived with a congestion mark.
    Testing {
        sent: u64,
        spoiled: u64,
    },
    Capable,
    Off,
}

impl EcnState {
    pub(crate) fn new(enabled: bool) -> Self {
        if enabled {
            Self::Testing {
                sent: 0,
                spoiled: 0,
            }
        } else {
            Self::Off
        }
    }

    /// How many of the next packets to mark.
    pub(crate) fn marks_left(self) -> u64 {
        match self {
            Self::Testing { sent, .. } => TEST_PACKETS.saturating_sub(sent),
            Self::Capable => u64::MAX,
            Self::Off => 0,
        }
    }

    pub(crate) fn on_sent(&mut self, marked: u64) {
        if let Self::Testing { sent, .. } = self {
            *sent += marked;
        }
    }

    /// Checks the counts of an ACK that newly covers `marked` marked packets. Returns whether it
    /// signals congestion.
    pub(crate) fn on_ack(
        &mut self,
        marked: u64,
        before: EcnCounts,
        after: Option<EcnCounts>,
    ) -> bool {
        if *self == Self::Off || (marked == 0 && after.is_none()) {
            return false;
        }
        let rise = after
            .filter(|after| after.ect1 == before.ect1)
            .and_then(|after| {
                after
                    .ect0
                    .checked_sub(before.ect0)
                    .zip(after.ce.checked_sub(before.ce))
            });
        let Some((ect0, ce)) = rise.filter(|(ect0, ce)| ect0 + ce >= marked) else {
            *self = Self::Off;
            return false;
        };
        if marked > 0 && ect0 > 0 {
            *self = Self::Capable;
        }
        // A network that marks everything must not slow us to a crawl.
        self.on_spoiled(ce);
        *self == Self::Capable && ce > 0
    }

    /// Whether `lost` packets, `marked` of them marked, may have been dropped for the mark alone:
    /// all were part of a test from which nothing has arrived.
    pub(crate) fn explains_loss(self, lost: u64, marked: u64) -> bool {
        matches!(self, Self::Testing { sent, .. } if (lost..=sent).contains(&marked))
    }

    pub(crate) fn on_spoiled(&mut self, packets: u64) {
        if let Self::Testing { sent, spoiled } = self {
            // Packets from before a retest, such as those that the outage took, are no part of it.
            *spoiled = spoiled.saturating_add(packets).min(*sent);
            if *spoiled >= TEST_PACKETS {
                *self = Self::Off;
            }
        }
    }

    /// Tests again after an outage, in case the route has changed to one that drops marked packets.
    pub(crate) fn retest(&mut self) {
        if *self == Self::Capable {
            *self = Self::new(true);
        }
    }
}
