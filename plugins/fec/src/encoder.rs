//! Decides which repair symbols to send, and computes each when its turn comes.

use ebbtide_plugin_sdk::{Field, gf_mul_add, output, reserve_frame};

use crate::store::{LANES, Store};
use crate::wire::{Aligned, REPAIR, Repair, SPARE_ROOM, SYMBOL, bits};

/// Repair symbols that may wait for the congestion window. More are not worth sending.
const QUEUE: usize = 64;
/// With more than this unsent, the end is over a batch and a window of symbols away.
const NEAR_THE_END: u64 = 128 << 10;
/// A packet that more congestion windows of data follow is acknowledged, or sent again, before any
/// repair symbol for the end leaves. One is too few, since slow start doubles the window.
const LAST_FLIGHTS: u64 = 2;

pub struct Settings {
    pub protects_all: bool,
    pub is_xor: bool,
    pub in_blocks: bool,
    /// There are `repair` symbols for each `source`, which is also the most that one covers.
    pub source: u32,
    pub repair: u32,
}

pub struct Encoder {
    pub settings: Settings,
    is_watching: bool,
    leaves_room: bool,
    is_timing: bool,
    seed: u16,
    windows: [Window; LANES],
    /// A ring, with a reservation for each. The flag marks those for the end of a stream.
    queue: [(Repair, bool); QUEUE],
    first: usize,
    waiting: usize,
    store: Store,
}

/// The newest source symbols of one path.
#[derive(Clone, Copy)]
struct Window {
    sources: Repair,
    /// How many of them no repair symbol covers yet.
    uncovered: u32,
    /// Whether any has left since the last repair symbols for the end of a stream.
    has_tail: bool,
    /// Progress towards the next symbol of a sliding window.
    credit: u32,
    /// The path's congestion window, as its last packet found it.
    flight: u64,
}

impl Window {
    const EMPTY: Self = Self {
        sources: Repair::NONE,
        uncovered: 0,
        has_tail: false,
        credit: 0,
        flight: 0,
    };
}

impl Encoder {
    pub const NEW: Self = Self {
        settings: Settings {
            protects_all: false,
            is_xor: false,
            in_blocks: false,
            source: 0,
            repair: 0,
        },
        is_watching: false,
        leaves_room: false,
        is_timing: false,
        seed: 0,
        windows: [Window::EMPTY; LANES],
        queue: [(Repair::NONE, false); QUEUE],
        first: 0,
        waiting: 0,
        store: Store::NEW,
    };

    /// While it is off, packets are as full and as cheap as without the plugin.
    pub fn watch(&mut self, on: bool) {
        if core::mem::replace(&mut self.is_watching, on) != on {
            Field::ShowPayloads.set(on.into());
            self.leave_room(on);
        }
    }

    /// Only a packet that leaves room can be protected.
    fn leave_room(&mut self, on: bool) {
        if core::mem::replace(&mut self.leaves_room, on) != on {
            Field::SpareRoom.set(if on { SPARE_ROOM as u64 } else { 0 });
        }
    }

    pub fn on_batch_sent(&mut self) {
        if !self.settings.protects_all {
            self.watch(Field::UnsentBytes.get() < NEAR_THE_END);
        }
    }

    pub fn on_sent(&mut self, path: u64, number: u64, left_room: bool) {
        let (lane, is_new) = self.store.lane(path);
        if is_new {
            self.windows[lane] = Window::EMPTY;
        }
        if left_room && self.leaves_room {
            self.on_source(lane, path, number);
        }
        if !self.settings.protects_all {
            self.windows[lane].flight = Field::CongestionWindow.get_on(path);
            let flight: u64 = self.windows.iter().map(|window| window.flight).sum();
            self.leave_room(Field::UnsentBytes.get() < LAST_FLIGHTS * flight);
        }
    }

    fn on_source(&mut self, lane: usize, path: u64, number: u64) {
        if !self.store.keep_input(lane, number) {
            return;
        }
        let Settings { source, repair, .. } = self.settings;
        let window = &mut self.windows[lane];
        let gap = (number - window.sources.newest).min(64) as u32;
        window.sources = Repair {
            path,
            newest: number,
            mask: newest(window.sources.mask.unbounded_shl(gap) | 1, source),
            seed: 0,
        };
        window.uncovered = source.min(window.uncovered + 1);
        window.has_tail = true;
        if !self.settings.protects_all {
            return;
        }
        if self.settings.in_blocks {
            if window.uncovered == source {
                self.schedule(lane, source, repair, false);
            }
        } else {
            let credit = window.credit + repair;
            window.credit = credit % source;
            if credit >= source {
                self.schedule(lane, source, credit / source, false);
            }
        }
    }

    pub fn on_idle(&mut self, is_ending: bool) {
        for lane in 0..LANES {
            let window = &mut self.windows[lane];
            let path = window.sources.path;
            if is_ending && core::mem::take(&mut window.has_tail) {
                let in_flight = in_flight(window.sources).count_ones();
                let count = self.settings.repair.min(2 + in_flight);
                self.schedule(lane, self.settings.source.min(in_flight), count, true);
            } else if self.settings.protects_all && window.uncovered > 0 && !self.is_timing {
                // More may follow soon, and share the repair symbol.
                Field::Timer.set(1 + Field::Rtt.get_on(path) / 4);
                self.is_timing = true;
            }
        }
    }

    /// Covers what a pause has left uncovered.
    pub fn flush(&mut self) {
        self.is_timing = false;
        for lane in 0..LANES {
            let Settings { source, repair, .. } = self.settings;
            let uncovered = self.windows[lane].uncovered;
            self.windows[lane].credit = 0;
            self.schedule(
                lane,
                uncovered,
                (uncovered * repair).div_ceil(source),
                false,
            );
        }
    }

    /// Queues `count` repair symbols for a lane's newest `sources`. XOR can only tell losses apart
    /// by position, so its symbols each take every `count`th source.
    fn schedule(&mut self, lane: usize, sources: u32, count: u32, is_tail: bool) {
        self.windows[lane].uncovered = 0;
        let all = self.windows[lane].sources;
        let covered = newest(all.mask, sources);
        for index in 0..count {
            let mask = match self.settings.is_xor && count > 1 {
                true => {
                    let turns = bits(covered).skip(index as usize).step_by(count as usize);
                    turns.fold(0, |mask, bit| mask | 1 << bit)
                }
                false => covered,
            };
            if mask == 0 || self.waiting == QUEUE {
                return;
            }
            self.seed = self.seed.wrapping_add(1).max(1);
            let seed = if self.settings.is_xor { 0 } else { self.seed };
            let repair = Repair { mask, seed, ..all };
            self.queue[(self.first + self.waiting) % QUEUE] = (repair, is_tail);
            self.waiting += 1;
            // Even a short one gets a packet to itself, so that they are not lost together.
            reserve_frame(REPAIR, Repair::LEN + SYMBOL);
        }
    }

    /// Leaves out the sources that have been overwritten since, or that no longer fit.
    pub fn write_repair(&mut self, room: usize) {
        let (mut repair, is_tail) = self.queue[self.first % QUEUE];
        self.first = (self.first + 1) % QUEUE;
        self.waiting -= 1;
        let Some(lane) = self.store.find(repair.path) else {
            return;
        };
        if is_tail {
            // Data that is known to be missing goes first. The symbols that follow cover it too.
            if self.windows[lane].sources.newest != repair.newest || Field::UnsentBytes.get() > 0 {
                self.windows[lane].has_tail = true;
                return;
            }
            repair.mask = in_flight(repair);
        }
        let (mut sum, mut len) = (Aligned([0; SYMBOL]), 0);
        for number in repair.numbers() {
            match self.store.get(lane, number) {
                Some(symbol) if Repair::LEN + symbol.len() <= room => {
                    gf_mul_add(&mut sum.0, symbol, repair.coefficient(number));
                    len = len.max(symbol.len());
                }
                _ => repair.mask &= !(1 << (repair.newest - number)),
            }
        }
        if repair.mask != 0 {
            output(&repair.write());
            output(&sum.0[..len]);
        }
    }
}

/// The part of a mask that is still in flight. A packet that was declared lost has been replaced,
/// and rebuilding it would waste a repair symbol.
fn in_flight(repair: Repair) -> u64 {
    let oldest = Field::OldestInFlight.get_on(repair.path);
    let count = (repair.newest + 1).saturating_sub(oldest).min(64);
    repair.mask & !u64::MAX.unbounded_shl(count as u32)
}

/// A mask's `count` lowest bits that are set.
fn newest(mut mask: u64, count: u32) -> u64 {
    while mask.count_ones() > count {
        mask ^= 1 << mask.ilog2();
    }
    mask
}
