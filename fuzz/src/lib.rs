//! What the targets share, and the peers that talk to live connections. None of this is
//! instrumented.

/// The tests' helpers say what they are doing, which a fuzzer would repeat without end.
macro_rules! eprintln {
    ($($part:tt)*) => { _ = format_args!($($part)*) };
}
macro_rules! println {
    ($($part:tt)*) => { eprintln!($($part)*) };
}

mod application;
pub mod connection;
pub mod handshake;
mod input;
mod ledger;
pub mod requests;
mod speaker;
pub mod tcpls;

// The simulator's tests already have peers that share no code with the product.
#[allow(dead_code)]
#[path = "../../crates/ebbtide-sim/tests/tcpls/net.rs"]
mod net;
#[allow(dead_code, unused_imports)]
#[path = "../../crates/ebbtide-sim/tests/conformance/peer/mod.rs"]
mod peer;
#[allow(dead_code)]
#[path = "../../crates/ebbtide-sim/tests/psp/support.rs"]
mod psp;
#[allow(dead_code)]
#[path = "../../crates/ebbtide-sim/tests/tcpls/stock.rs"]
mod stock;

use std::path::Path;

pub use self::input::{Input, noise, script, steps};
pub use self::speaker::every_frame;

pub const MIB: u64 = 1 << 20;

/// Fails if `run` ever holds more than `limit` bytes of heap.
pub fn within(limit: u64, run: impl FnOnce()) {
    let peak = allocation_counter::measure(run).bytes_max;
    assert!(peak <= limit, "{peak} bytes were allocated at once");
}

/// Writes a target's seeds into the folder that `FUZZ_SEEDS` names, if any.
pub fn plant(seeds: impl FnOnce() -> Vec<Vec<u8>>) {
    let Some(folder) = std::env::var_os("FUZZ_SEEDS") else {
        return;
    };
    for (index, seed) in seeds().iter().enumerate() {
        let path = Path::new(&folder).join(format!("seed-{index}"));
        std::fs::write(path, seed).expect("FUZZ_SEEDS names a folder");
    }
}
