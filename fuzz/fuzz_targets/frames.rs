//! QUIC's frames in both directions, and TCPLS's frames and messages.

#![no_main]

use ebbtide_fuzz::{MIB, every_frame, plant, within};
use ebbtide_proto::fuzzing;

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| within(4 * MIB, || {
    fuzzing::frames(data, false);
    fuzzing::frames(data, true);
    fuzzing::addresses(data);
    fuzzing::record(data);
    fuzzing::message(data);
}));

fn seeds() -> Vec<Vec<u8>> {
    let of_tcpls = (0x20..=0x28).map(|kind| [&[4; 70][..], &[kind << 2]].concat());
    let messages = (1..=12).flat_map(|kind| [2, 3, 34].map(|len| [vec![kind], vec![1; len - 1]]));
    let quic = every_frame(false).chain(every_frame(true));
    (quic
        .chain(of_tcpls)
        .chain(messages.map(|parts| parts.concat())))
    .collect()
}
