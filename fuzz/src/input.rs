//! The fuzzer's bytes, read as choices.

use std::ops::Range;

/// Ends each step of a script, so that a mutation in one step leaves the others as they were.
const SEPARATOR: u8 = 0xa5;

/// Reads as zeros once it is used up. Zero is always the most ordinary choice.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, count: usize) -> usize {
        usize::from(self.byte()) % count
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    /// True for one byte in eight.
    pub fn rarely(&mut self) -> bool {
        self.byte() & 7 == 7
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// One of `items`, counted from the last.
    pub fn recent<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items = Vec::from_iter(items);
        let back = self.below(items.len().max(1));
        Some(items.swap_remove(items.len().checked_sub(back + 1)?))
    }

    /// Below 65,536.
    pub fn word(&mut self) -> usize {
        u16::from_le_bytes([self.byte(), self.byte()]).into()
    }

    /// Below 2^62: mostly small, and otherwise mostly next to a power of two.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..0xc0 => u64::from(small % 24),
            0xc0..0xe0 => self.word() as u64,
            near => {
                let power = 1u64 << self.below(63);
                ((power + u64::from(near % 8)).saturating_sub(4)).min((1 << 62) - 1)
            }
        }
    }

    /// Up to 255 bytes, after their length.
    pub fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    /// Changes, inserts or drops some of `data`, near either end or anywhere.
    pub fn damage(&mut self, data: &mut Vec<u8>) {
        let (how, distance) = (self.byte(), self.word());
        let at = match how % 3 {
            0 => distance % 32,
            1 => data.len().saturating_sub(1 + distance % 32),
            _ => distance,
        } % data.len().max(1);
        match how / 3 % 4 {
            0 => (data[at..].iter_mut().zip(self.bytes())).for_each(|(byte, by)| *byte ^= by),
            1 => drop(data.splice(at..at, self.bytes().iter().copied())),
            2 => drop(data.drain(at..data.len().min(at + self.below(32)))),
            _ => data.truncate(at),
        }
    }
}

/// The steps of a script.
pub fn steps(script: &[u8]) -> impl Iterator<Item = Input<'_>> {
    script.split(|byte| *byte == SEPARATOR).map(Input)
}

/// The script that has these steps.
pub fn script(steps: &[&[u8]]) -> Vec<u8> {
    steps.join(&SEPARATOR)
}

/// Scripts of `setup` random bytes, the steps of `opening`, and some short random steps.
pub fn noise(seeds: Range<u64>, setup: usize, opening: &[&[u8]]) -> Vec<Vec<u8>> {
    let one = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut lengths = vec![setup];
        lengths.extend((0..40).map(|_| rng.usize(1..7)));
        let step = |len| Vec::from_iter((0..len).map(|_| rng.u8(..SEPARATOR)));
        let random = Vec::from_iter(lengths.into_iter().map(step));
        let mut steps = Vec::from_iter(random.iter().map(Vec::as_slice));
        steps.splice(1..1, opening.iter().copied());
        script(&steps)
    };
    seeds.map(one).collect()
}
