//! The PSP codec: headers, sealing and opening, IP encapsulation, associations and replays.

#![no_main]

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use ebbtide_fuzz::{Input, MIB, plant, within};
use ebbtide_proto::psp::{
    Association, Device, Header, MasterKeys, Mode, PORT, Reason, Receiver, ReplayWindow, Sender,
    Version,
};

const TAG_LEN: usize = 16;

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| within(MIB, || {
    let (input, keys) = (&mut Input(data), MasterKeys::from_keys(&[1; 32], &[2; 32]));
    match input.below(4) {
        0 => _ = open(input, keys.into()),
        1 => _ = encapsulate(input, keys.into()),
        2 => replay(input),
        _ => {
            let association = Association::from_bytes(input.0);
            assert!(association.is_none_or(|association| **association.to_bytes() == *input.0));
        }
    }
}));

/// Any packet is refused until it is sealed, and then yields its payload unless a bit is flipped.
fn open(input: &mut Input<'_>, keys: Arc<MasterKeys>) -> Option<()> {
    let (bit, outer, plain) = (input.word(), input.bytes(), input.rest());
    let (mut receiver, mut packet) = (Receiver::new(keys.clone()), plain.to_vec());
    assert!(receiver.open(&mut packet.clone()).is_err());

    let header = Header::read(plain).ok()?;
    let clear = match header.version.encrypts() {
        true => 16 + 4 * usize::from(header.crypt_offset),
        false => plain.len() - TAG_LEN,
    };
    let mut sealer = keys.sealer(keys.derive(header.version, header.spi)?);
    sealer.seal(&mut packet, clear);
    let mut changed = packet.clone();
    changed[bit / 8 % plain.len()] ^= 1 << (bit % 8);
    assert!(receiver.open(&mut changed).is_err());
    _ = receiver.decapsulate(&mut [outer, &packet].concat());

    let payload = &plain[8 * (1 + usize::from(plain[1]))..plain.len() - TAG_LEN];
    match receiver.open(&mut packet) {
        Ok(opened) => {
            assert_eq!(opened.payload, payload);
            assert!(payload.starts_with(opened.unpadded()?));
        }
        Err(rejected) => assert_eq!(rejected.reason, Reason::Sampled),
    }
    Some(())
}

/// An IP packet comes out as it went in.
fn encapsulate(input: &mut Input<'_>, keys: Arc<MasterKeys>) -> Option<()> {
    let mut sender = Sender::new(&*keys, keys.issue(Version::from_number(input.byte() % 4)?));
    sender
        .crypt_offset(input.byte())
        .cookie(input.flag().then_some(7))
        .pad_to(input.below(128));
    let tunnel = |ip: IpAddr| Mode::Tunnel {
        source: ip,
        destination: ip,
    };
    let mode = input.pick(&[
        Mode::Transport,
        tunnel([1; 4].into()),
        tunnel([1; 16].into()),
    ]);
    let (mut packet, mut out) = (input.rest().to_vec(), [0; 1500]);
    let len = sender.encapsulate(Instant::now(), mode, PORT, &packet, &mut out);
    let opened = Receiver::new(keys).decapsulate(&mut out[..len.ok()?]);
    let payload = opened.expect("we sealed it").payload;
    if mode == Mode::Transport && packet[0] >> 4 == 4 {
        // The checksum is made anew.
        packet[10..12].copy_from_slice(&payload[10..12]);
    }
    assert_eq!(payload, packet);
    Some(())
}

/// The window does what a set of all IVs would, as far back as it reaches.
fn replay(input: &mut Input<'_>) {
    let (mut window, mut seen, mut iv) = (ReplayWindow::default(), BTreeSet::new(), 0u64);
    while !input.0.is_empty() {
        iv = iv.wrapping_add(input.number()).wrapping_sub(input.number());
        let is_recent = seen
            .last()
            .is_none_or(|highest: &u64| highest.saturating_sub(iv) <= 8128);
        assert_eq!(window.accept(iv), seen.insert(iv) && is_recent);
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let v4 = |len: u8| {
        [
            &[0x45, 0, 0, 28 + len, 0, 0, 0, 0, 9, 17][..],
            &[0; 15],
            &[8 + len, 0, 0],
        ]
        .concat()
    };
    let v6 = [&[0x60, 0, 0, 0, 0, 8, 17][..], &[0; 38], &[8, 0, 0]].concat();
    let mut seeds = vec![vec![2; 20], [&[3, 0][..], &[1; 20]].concat()];
    for (version, next) in (0..4).zip([4, 17, 41, 6]) {
        let header = [next, 1, 0, version << 2 | 1, 0, 0, 0, 1];
        seeds.push([&[0, 0, 0, 28][..], &v4(80), &header, &[0; 8], &v6, &[0; 16]].concat());
        let settings = [1, version, 0, 0, 0, version];
        seeds.extend([&v4(0), &v6].map(|packet| [&settings[..], packet].concat()));
    }
    seeds
}
