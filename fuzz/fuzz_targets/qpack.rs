//! QPACK's decoder and encoder, with arbitrary bytes and with each other.

#![no_main]

use ebbtide_fuzz::{Input, MIB, noise, plant, script, steps, within};
use ebbtide_h3::fuzzing::{Decoders, Line, Link};

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| within(4 * MIB, || {
    let mut steps = steps(data);
    let setup = &mut steps.next().unwrap_or(Input(&[]));
    let (is_honest, capacity) = (setup.flag(), setup.pick(&[220, 4096, 100, 64, 32, 31, 0]));
    let blocked = setup.pick(&[2, 100, 1, 0]);
    match is_honest {
        true => converse(Link::new(capacity, blocked), steps),
        false => decode(Decoders::new(capacity, blocked), steps),
    }
}));

fn decode<'a>(mut decoders: Decoders, steps: impl Iterator<Item = Input<'a>>) {
    for mut step in steps {
        match step.byte() % 8 {
            0 if !decoders.instruct(step.0) => return,
            0 => {}
            stream => decoders.decode(stream.into(), step.0),
        }
    }
}

fn converse<'a>(mut link: Link, steps: impl Iterator<Item = Input<'a>>) {
    let (mut streams, mut is_forged) = ([0, 4, 8, 12], false);
    for mut step in steps {
        let how = step.below(64);
        let stream = &mut streams[how % 4];
        match how / 4 {
            0..6 => link.send(*stream, &lines(step)),
            15 if step.rarely() => {
                is_forged = true;
                if !link.forge_feedback(step.0) {
                    return;
                }
            }
            _ if is_forged => {}
            6..9 => _ = link.receive(*stream),
            9..11 => link.deliver_instructions(1 + step.word()),
            11..13 => link.deliver_feedback(1 + step.word()),
            13 => link.stall(step.flag()),
            _ => {
                link.cancel(*stream);
                *stream += 16;
            }
        }
    }
    if !is_forged {
        link.finish();
    }
}

/// Mostly from a short list, so that they repeat and enter the table.
fn lines(mut input: Input<'_>) -> Vec<Line<'_>> {
    const NAMES: [&[u8]; 4] = [b"a", b":path", b"cookie", b"x-of-some-length"];
    const VALUES: [&[u8]; 4] = [b"", b"/", b"a value", &[0xfe; 40]];
    let mut lines = Vec::new();
    while !input.0.is_empty() {
        lines.push(match usize::from(input.byte()) {
            0xe0.. => (input.bytes(), input.bytes(), input.rarely()),
            n => (NAMES[n % 4], VALUES[n / 4 % 4], n >= 0xc0),
        });
    }
    lines
}

fn seeds() -> Vec<Vec<u8>> {
    // RFC 9204 appendix B, and a Huffman string.
    let example = script(&[
        &[0],
        b"\x01\x00\x00\x51\x0b/index.html",
        b"\x00\x3f\xbd\x01\xc0\x0fwww.example.com\xc1\x0c/sample/path",
        b"\x01\x03\x81\x10\x11",
        b"\x00\x4acustom-key\x0ccustom-value\x02",
        b"\x02\x05\x00\x80\xc1\x81",
        b"\x00\x81\x0dcustom-value2",
        b"\x03\x00\x00\x50\x86\xa8\xeb\x10\x64\x9c\xbf",
    ]);
    [vec![example], noise(0..30, 3, &[])].concat()
}
