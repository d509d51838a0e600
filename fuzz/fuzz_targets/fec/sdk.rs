//! Stands in for the SDK and the host behind it. The arithmetic is the host's own.

#[path = "../../../crates/ebbtide-plugin/src/sandbox/gf256.rs"]
mod gf256;

use std::cell::RefCell;

use crate::wire::{MAX_PACKET, REPAIR};

/// A path and a packet number.
pub(crate) type Name = (u64, u64);

/// What one hook asked of the host.
#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) output: Vec<u8>,
    pub(crate) reserved: usize,
    pub(crate) injected: Vec<(Name, Vec<u8>)>,
}

thread_local! {
    static INPUT: RefCell<Vec<u8>> = RefCell::default();
    static EFFECTS: RefCell<Effects> = RefCell::default();
}

pub(crate) fn run<T>(input: &[u8], hook: impl FnOnce() -> T) -> (T, Effects) {
    INPUT.set(input.to_vec());
    let result = hook();
    (result, EFFECTS.take())
}

/// Those of a sender that has no data waiting, and all its packets in flight.
pub(crate) enum Field {
    UnsentBytes,
    Rtt,
    OldestInFlight,
    CongestionWindow,
    Timer,
    SpareRoom,
    ShowPayloads,
}

impl Field {
    pub(crate) fn get(self) -> u64 {
        self.get_on(0)
    }

    pub(crate) fn get_on(self, _path: u64) -> u64 {
        match self {
            Self::CongestionWindow => 12_000,
            _ => 0,
        }
    }

    pub(crate) fn set(self, _value: u64) {}
}

pub(crate) fn input(offset: usize, to: &mut [u8]) -> usize {
    INPUT.with_borrow(|input| {
        let rest = input.get(offset..).unwrap_or_default();
        let len = rest.len().min(to.len());
        to[..len].copy_from_slice(&rest[..len]);
        rest.len()
    })
}

pub(crate) fn output(bytes: &[u8]) {
    EFFECTS.with_borrow_mut(|effects| effects.output.extend_from_slice(bytes));
}

pub(crate) fn reserve_frame(frame_type: u64, _size: usize) {
    assert_eq!(frame_type, REPAIR);
    EFFECTS.with_borrow_mut(|effects| effects.reserved += 1);
}

/// The host would blame the plugin, not the peer, for a packet that cannot exist.
pub(crate) fn inject(path: u64, number: u64, payload: &[u8]) {
    assert!(number < 1 << 62 && payload.len() <= MAX_PACKET);
    EFFECTS.with_borrow_mut(|effects| effects.injected.push(((path, number), payload.to_vec())));
}

pub(crate) fn gf_mul_add(to: &mut [u8], from: &[u8], factor: u8) {
    gf256::mul_add(&mut to[..from.len()], from, factor);
}
