//! Arbitrary packets, parameters and TLS messages for a QUIC handshake.

#![no_main]

use ebbtide_fuzz::{MIB, handshake, plant, within};

libfuzzer_sys::fuzz_target!(init: plant(handshake::seeds), |data: &[u8]| {
    within(8 * MIB, || handshake::run(data));
});
