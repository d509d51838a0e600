//! HTTP/3's frames and capsules, settings, priorities and the validation of fields.

#![no_main]

use ebbtide_fuzz::{Input, MIB, plant, requests, within};
use ebbtide_h3::fuzzing;

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| {
    within(4 * MIB, || run(&mut Input(data)));
});

fn run(input: &mut Input<'_>) {
    match input.below(4) {
        0 => {
            let (chunk, bytes) = (1 + input.below(40), input.rest());
            let (mut frames, cut) = requests::deframe(bytes);
            frames.retain(|frame| frame.0 % 2 == 0);
            assert_eq!(
                fuzzing::deframe(bytes.chunks(chunk)),
                (frames, cut.is_some())
            );
        }
        1 => fuzzing::settings(input.rest()),
        2 => fuzzing::priority(input.rest()),
        _ => {
            // Not a line feed, which is one of the things that must be refused.
            let lines = input.rest().split(|byte| *byte == b'|').map(|line| {
                let mut parts = line.splitn(2, |byte| *byte == b' ');
                let mut part = || parts.next().unwrap_or_default();
                (part(), part(), line.len() % 5 == 0)
            });
            fuzzing::section(&Vec::from_iter(lines));
        }
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let seeds: [&[u8]; 10] = [
        b"\0\x02\0\x02hi\x01\x01x\x40\x04\x40\x01y",
        b"\x01\x01\x50\0\x06\x20\x07\x10\x08\x01\x33\x01\x21\x00",
        b"\x02u=1, i=?0, x=(1 \"a\");y",
        b"\x03:method GET|:scheme https|:authority a.example:8|:path /a?b|cookie a|cookie b",
        b"\x03:method OPTIONS|:scheme http|:path *|host [::1]|te trailers|content-length 7",
        b"\x03:method CONNECT|:authority a:1|authorization x",
        b"\x03:method CONNECT|:protocol connect-udp|:scheme https|:authority a|:path /",
        b"\x03:method GET|:scheme urn|:path /x|connection upgrade|transfer-encoding x",
        b"\x03:status 200|content-length 01|content-length 1|set-cookie a=b",
        b"\x03x-trailer value",
    ];
    seeds.map(<[u8]>::to_vec).into()
}
