//! Bounded copies of the newest packets of the busiest paths.

use ebbtide_plugin_sdk::input;

use crate::buffer::Buffer;
use crate::wire::SYMBOL;

/// Paths that are protected at once. Memory is taken only for those in use.
pub const LANES: usize = 4;
/// Packet numbers that a lane reaches back.
pub const SLOTS: usize = 128;

pub struct Store {
    /// Each lane's path, and when it was last used, which is 0 for never.
    owners: [(u64, u64); LANES],
    clock: u64,
    /// One more than the number of the packet in each slot.
    numbers: [[u64; SLOTS]; LANES],
    symbols: [[Buffer<SYMBOL>; SLOTS]; LANES],
}

impl Store {
    pub const NEW: Self = Self {
        owners: [(0, 0); LANES],
        clock: 0,
        numbers: [[0; SLOTS]; LANES],
        symbols: [const { [Buffer::NEW; SLOTS] }; LANES],
    };

    pub fn find(&self, path: u64) -> Option<usize> {
        let mut owners = self.owners.iter();
        owners.position(|(owner, used_at)| *owner == path && *used_at > 0)
    }

    /// A path's lane, and whether that has just been taken from the idlest path.
    pub fn lane(&mut self, path: u64) -> (usize, bool) {
        let found = self.find(path);
        let idlest = || (0..LANES).min_by_key(|lane| self.owners[*lane].1);
        let lane = found.or_else(idlest).unwrap_or(0);
        if found.is_none() {
            self.numbers[lane] = [0; SLOTS];
        }
        self.clock += 1;
        self.owners[lane] = (path, self.clock);
        (lane, found.is_none())
    }

    /// Keeps the frames that are the operation's input. Returns false if they are too old or long.
    pub fn keep_input(&mut self, lane: usize, number: u64) -> bool {
        self.keep(lane, number, |symbol| {
            let len = input(0, &mut symbol[2..]);
            symbol[..2].copy_from_slice(&(len as u16).to_be_bytes());
            len <= SYMBOL - 2
        })
    }

    /// Keeps what `fill` writes, if it returns true. What follows a symbol's frames is never read.
    pub fn keep(
        &mut self,
        lane: usize,
        number: u64,
        fill: impl FnOnce(&mut [u8; SYMBOL]) -> bool,
    ) -> bool {
        let held = &mut self.numbers[lane][slot(number)];
        if *held > number {
            return false;
        }
        let is_kept = fill(&mut self.symbols[lane][slot(number)]);
        *held = if is_kept { number + 1 } else { 0 };
        is_kept
    }

    /// A symbol, without the zeros at its end.
    pub fn get(&self, lane: usize, number: u64) -> Option<&[u8]> {
        if self.numbers[lane][slot(number)] != number + 1 {
            return None;
        }
        let symbol = &self.symbols[lane][slot(number)];
        symbol.get(..len_of(symbol))
    }
}

pub fn slot(number: u64) -> usize {
    number as usize % SLOTS
}

/// How much of a symbol is its length and its frames.
pub fn len_of(symbol: &[u8; SYMBOL]) -> usize {
    2 + usize::from(u16::from_be_bytes([symbol[0], symbol[1]]))
}
