//! A defence against replay, which PSP leaves to its users.

use crate::limits::PSP_REPLAY_WINDOW;

/// One more than the window needs, so that whole words can be cleared (RFC 6479).
const WORDS: u64 = PSP_REPLAY_WINDOW / 64 + 1;

/// The IVs that have arrived on one association, as far as 8128 behind the highest.
///
/// It suits senders that count their IVs, as ours do. One that reads them off a picosecond clock,
/// as cards may, would have every overtaken packet refused.
#[derive(Debug, Clone)]
pub struct ReplayWindow {
    highest: u64,
    seen: Box<[u64; WORDS as usize]>,
}

impl Default for ReplayWindow {
    fn default() -> Self {
        Self {
            highest: 0,
            seen: Box::new([0; _]),
        }
    }
}

impl ReplayWindow {
    /// Notes the IV of a packet that has been opened. Returns false if it has come before, or is
    /// too old to tell.
    #[must_use]
    pub fn accept(&mut self, iv: u64) -> bool {
        if self.highest.saturating_sub(iv) > PSP_REPLAY_WINDOW {
            return false;
        }
        let place = |word: u64| (word % WORDS) as usize;
        for word in (self.highest / 64 + 1..=iv / 64).take(WORDS as usize) {
            self.seen[place(word)] = 0;
        }
        self.highest = self.highest.max(iv);
        let (word, bit) = (&mut self.seen[place(iv / 64)], 1 << (iv % 64));
        let is_new = *word & bit == 0;
        *word |= bit;
        is_new
    }
}
