//! Authenticated but arbitrary records for a TCPLS session.

#![no_main]

use ebbtide_fuzz::{MIB, plant, tcpls, within};

libfuzzer_sys::fuzz_target!(init: plant(tcpls::seeds), |data: &[u8]| {
    within(24 * MIB, || tcpls::run(data));
});
