//! Packet headers, routable IDs, address tokens, transport parameters and the ClientHello that carries them.

#![no_main]

use ebbtide_fuzz::{Input, MIB, plant, within};
use ebbtide_proto::{ConnectionIdGenerator, QuicLb, Version, fuzzing};

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| {
    within(MIB, || run(&mut Input(data)));
});

fn run(input: &mut Input<'_>) {
    match input.below(7) {
        0 => fuzzing::long_headers(input.rest()),
        1 => {
            let (pn_offset, extended) = (1 + input.below(60), input.flag());
            fuzzing::protection(input.rest(), pn_offset, extended);
        }
        2 => {
            let (acknowledged, distance) = (input.number(), input.number() as u32);
            let place = input.flag().then(|| (input.number(), input.number()));
            fuzzing::truncation(acknowledged, distance, place);
        }
        3 => _ = fuzzing::token(input.rest()),
        4 => fuzzing::parameters(input.rest()),
        5 => fuzzing::client_hello(input.rest()),
        _ => _ = routable_id(input),
    }
}

/// A QUIC-LB connection ID leads to the server that made it.
fn routable_id(input: &mut Input<'_>) -> Option<()> {
    let (config, nonce_len, server) = (input.byte() % 8, input.below(20), input.bytes());
    let mut ids = QuicLb::new(config, server, nonce_len).ok()?;
    if input.flag() {
        ids = ids.with_key(&[input.byte(); 16]);
    }
    assert_eq!(ids.server_id_of(&ids.generate()).as_deref(), Some(server));
    assert_eq!(ids.server_id_of(input.rest())?.len(), server.len());
    Some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![vec![1; 60], vec![2; 8], vec![3; 60], vec![6, 0, 4, 1, 1, 1]];
    for version in [Version::V1, Version::V2, Version::Reverso].map(Version::number) {
        let packet = |first| [&[0, first][..], &version.to_be_bytes(), &[1; 30]].concat();
        seeds.extend([0xc0, 0xd0, 0xe0, 0xf0].map(packet));
    }
    let address = [&[0x0d, 42][..], &[1; 42]].concat();
    let parameters: [&[u8]; 7] = [
        b"\x01\x01\x05\x03\x02\x45\xac\x04\x01\x09\x08\x01\x09\x0a\x01\x03\x0e\x01\x04\x0c\x00",
        b"\x00\x02id\x0f\x02id\x10\x02id\x02\x10sixteen bytes...",
        b"\x11\x08\0\0\0\x01\0\0\0\x01\x3e\x01\x07\x6a\xb2\x00\x20\x01\x09",
        b"\xc0\0\0\0\xff\x04\xde\x1b\x02\x43\xe8",
        b"\xc0\0\0\0\xeb\xb7\x1d\xe0\x00\xc0\0\0\0\xeb\xb7\x1d\xe1\x00",
        b"\xc0\0\0\0\xeb\xb7\x1d\xe4\x03\x01\x03\xe8",
        &address,
    ];
    for encoded in parameters {
        let len = encoded.len() as u8;
        let lists = [
            0,
            0,
            2,
            0x13,
            1,
            1,
            0,
            0,
            len + 8,
            0,
            5,
            0,
            0,
            0,
            0x39,
            0,
            len,
        ];
        seeds.push([&[4], encoded].concat());
        seeds.push([&[5, 1][..], &[0; 37], &lists, encoded].concat());
    }
    seeds
}
