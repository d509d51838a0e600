//! Solves for missing packets as repair symbols arrive, by Gauss-Jordan elimination.
//!
//! Each equation has a *pivot*, an unknown that no other equation of its lane contains. One that
//! has no other unknown left gives a packet.

use ebbtide_plugin_sdk::{gf_mul_add, inject, input};

use crate::buffer::Buffer;
use crate::store::{LANES, SLOTS, Store, len_of, slot};
use crate::wire::{Repair, SYMBOL, bits};

/// Repair symbols that are kept until more arrive.
const EQUATIONS: usize = 24;

pub struct Decoder {
    /// The highest packet number that each lane has heard of.
    newest: [u64; LANES],
    /// A bit for each equation in use.
    live: u64,
    equations: [Equation; EQUATIONS],
    store: Store,
}

struct Equation {
    path: u64,
    lane: usize,
    /// No unknown is older, and all are within [`SLOTS`] of it, so that no two share a slot.
    oldest: u64,
    pivot: usize,
    /// A coefficient for each slot and then the symbol, so that one call adds up both.
    row: Buffer<{ SLOTS + SYMBOL }>,
}

impl Equation {
    const EMPTY: Self = Self {
        path: 0,
        lane: 0,
        oldest: 0,
        pivot: 0,
        row: Buffer::NEW,
    };

    fn unknowns(&self) -> impl Iterator<Item = usize> {
        let words = self.row[..SLOTS].as_chunks::<8>().0.iter().enumerate();
        let words = words.filter(|(_, word)| **word != [0; 8]);
        let slots = words.flat_map(|(at, _)| 8 * at..8 * at + 8);
        slots.filter(|slot| self.row[*slot] != 0)
    }
}

impl Decoder {
    pub const NEW: Self = Self {
        newest: [0; LANES],
        live: 0,
        equations: [Equation::EMPTY; EQUATIONS],
        store: Store::NEW,
    };

    /// The packet's frames are the operation's input.
    pub fn on_source(&mut self, path: u64, number: u64) {
        let lane = self.advance(path, number);
        if !self.store.keep_input(lane, number) || self.live == 0 {
            return;
        }
        let (mut is_late, mut unpivoted) = (false, None);
        for at in bits(self.of_lane(lane)) {
            let equation = &mut self.equations[at as usize];
            let factor = equation.row[slot(number)];
            if factor != 0
                && number >= equation.oldest
                && let Some(symbol) = self.store.get(lane, number)
            {
                equation.row[slot(number)] = 0;
                gf_mul_add(&mut equation.row[SLOTS..], symbol, factor);
                unpivoted = unpivoted.or((equation.pivot == slot(number)).then_some(at));
                is_late = true;
            }
        }
        if let Some(at) = unpivoted {
            self.insert(at as usize);
        }
        if is_late {
            self.harvest(lane);
        }
    }

    /// The frame's body is the operation's input. Returns `None` if it is malformed.
    pub fn on_repair(&mut self) -> Option<()> {
        let mut header = [0; Repair::LEN];
        let len = input(0, &mut header).checked_sub(Repair::LEN);
        len.filter(|len| (2..=SYMBOL).contains(len))?;
        let repair = Repair::read(&header)?;
        let lane = self.advance(repair.path, repair.newest);
        let is_missing = |number: &u64| self.store.get(lane, *number).is_none();
        let oldest = repair.numbers().filter(is_missing).last();
        let Some(oldest) = oldest.filter(|oldest| oldest + SLOTS as u64 > self.newest[lane]) else {
            return Some(());
        };

        let at = self.vacancy();
        let equation = &mut self.equations[at];
        (equation.path, equation.lane, equation.oldest) = (repair.path, lane, oldest);
        equation.row.fill(0);
        input(Repair::LEN, &mut equation.row[SLOTS..]);
        for number in repair.numbers() {
            let factor = repair.coefficient(number);
            match self.store.get(lane, number) {
                Some(symbol) => gf_mul_add(&mut equation.row[SLOTS..], symbol, factor),
                None => equation.row[slot(number)] = factor,
            }
        }
        self.insert(at);
        self.harvest(lane);
        Some(())
    }

    /// Returns the path's lane, after dropping the equations that `number` leaves behind.
    fn advance(&mut self, path: u64, number: u64) -> usize {
        let (lane, is_new) = self.store.lane(path);
        let newest = &mut self.newest[lane];
        *newest = if is_new { number } else { number.max(*newest) };
        for at in bits(self.of_lane(lane)) {
            if is_new || self.equations[at as usize].oldest + SLOTS as u64 <= self.newest[lane] {
                self.live &= !(1 << at);
            }
        }
        lane
    }

    fn of_lane(&self, lane: usize) -> u64 {
        let own = bits(self.live).filter(|at| self.equations[*at as usize].lane == lane);
        own.fold(0, |mask, at| mask | 1 << at)
    }

    /// A free equation, or else the oldest.
    fn vacancy(&self) -> usize {
        let age = |at: &usize| (self.live >> at & 1, self.equations[*at].oldest);
        (0..EQUATIONS).min_by_key(age).unwrap_or(0)
    }

    /// Gives an equation a pivot, or drops it if the others imply it.
    fn insert(&mut self, at: usize) {
        self.live &= !(1 << at);
        let others = self.of_lane(self.equations[at].lane);
        bits(others).for_each(|other| self.eliminate(at, other as usize));
        let Some(pivot) = self.equations[at].unknowns().next() else {
            return;
        };
        self.equations[at].pivot = pivot;
        bits(others).for_each(|other| self.eliminate(other as usize, at));
        self.live |= 1 << at;
    }

    /// Removes the pivot of the equation `with` from another.
    fn eliminate(&mut self, from: usize, with: usize) {
        if let Ok([from, with]) = self.equations.get_disjoint_mut([from, with])
            && from.row[with.pivot] != 0
        {
            let factor = divide(from.row[with.pivot], with.row[with.pivot]);
            gf_mul_add(&mut *from.row, &*with.row, factor);
            from.oldest = from.oldest.min(with.oldest);
        }
    }

    fn harvest(&mut self, lane: usize) {
        for at in bits(self.of_lane(lane)) {
            let equation = &self.equations[at as usize];
            if equation.unknowns().nth(1).is_some() {
                continue;
            }
            self.live &= !(1 << at);
            let Equation { oldest, pivot, .. } = *equation;
            let number = oldest + slot((pivot as u64).wrapping_sub(oldest)) as u64;
            let solve = |symbol: &mut [u8; SYMBOL]| {
                symbol.fill(0);
                gf_mul_add(
                    symbol,
                    &equation.row[SLOTS..],
                    divide(1, equation.row[pivot]),
                );
                // Anything else means that the peer's symbols contradict each other.
                symbol.get(len_of(symbol)..).is_some_and(is_zero)
            };
            if self.store.keep(lane, number, solve)
                && let Some(symbol) = self.store.get(lane, number)
            {
                inject(equation.path, number, &symbol[2..]);
            }
        }
    }
}

/// By words, since byte by byte it would take most of a call's fuel.
fn is_zero(bytes: &[u8]) -> bool {
    let (words, rest) = bytes.as_chunks();
    words.iter().all(|word| u128::from_ne_bytes(*word) == 0) && rest.iter().all(|byte| *byte == 0)
}

/// Neither may be 0.
fn divide(a: u8, b: u8) -> u8 {
    /// The powers of 2, which generates the field, and their logarithms.
    static TABLES: ([u8; 255], [u8; 256]) = {
        let (mut powers, mut logarithms) = ([0; 255], [0; 256]);
        let (mut power, mut exponent) = (1u8, 0);
        while exponent < 255 {
            (powers[exponent], logarithms[power as usize]) = (power, exponent as u8);
            power = (power << 1) ^ ((power >> 7) * 0x1d);
            exponent += 1;
        }
        (powers, logarithms)
    };
    let (powers, logarithms) = &TABLES;
    let logarithm = |x: u8| usize::from(logarithms[usize::from(x)]);
    powers[(255 + logarithm(a) - logarithm(b)) % 255]
}
