//! Arbitrary bytes on the streams of an HTTP/3 connection.

#![no_main]

use ebbtide_fuzz::{MIB, plant, requests, within};

libfuzzer_sys::fuzz_target!(init: plant(requests::seeds), |data: &[u8]| {
    within(32 * MIB, || requests::run(data));
});
