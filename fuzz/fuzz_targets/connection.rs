//! Authenticated but arbitrary frames for an established QUIC connection.

#![no_main]

use ebbtide_fuzz::{MIB, connection, plant, within};

libfuzzer_sys::fuzz_target!(init: plant(connection::seeds), |data: &[u8]| {
    within(24 * MIB, || connection::run(data));
});
