//! The Huffman code of RFC 7541 appendix B.
//!
//! The code is canonical: codes of one length are consecutive, in symbol order. The lengths alone
//! therefore define it, and every table here is derived from them at compile time.

use bytes::{BufMut, BytesMut};

/// A string with bad padding, or with the end-of-string symbol inside it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct InvalidHuffman;

pub(super) fn encoded_len(text: &[u8]) -> usize {
    let bits: usize = text
        .iter()
        .map(|&b| usize::from(LENGTHS[usize::from(b)]))
        .sum();
    bits.div_ceil(8)
}

pub(super) fn encode(text: &[u8], out: &mut BytesMut) {
    let (mut bits, mut count) = (0u64, 0u8);
    for &byte in text {
        let symbol = usize::from(byte);
        bits = bits << LENGTHS[symbol] | u64::from(TABLES.codes[symbol]);
        count += LENGTHS[symbol];
        if count >= 32 {
            count -= 32;
            out.put_u32((bits >> count) as u32);
        }
    }
    let padding = (8 - count % 8) % 8;
    bits = bits << padding | ((1 << padding) - 1);
    out.put_slice(&bits.to_be_bytes()[8 - usize::from(count + padding) / 8..]);
}

pub(super) fn decode(mut input: &[u8], out: &mut BytesMut) -> Result<(), InvalidHuffman> {
    // The `count` bits not yet decoded sit at the top of `bits`.
    let (mut bits, mut count) = (0u64, 0u8);
    loop {
        while count <= 56
            && let Some((&byte, rest)) = input.split_first()
        {
            bits |= u64::from(byte) << (56 - count);
            count += 8;
            input = rest;
        }
        let (symbol, length) = leading_symbol((bits >> 32) as u32);
        if length > count {
            // RFC 7541 section 5.2: padding is under a byte long, and all ones.
            let padded = count < 8 && bits.leading_ones() == u32::from(count);
            return if padded { Ok(()) } else { Err(InvalidHuffman) };
        }
        out.put_u8(u8::try_from(symbol).map_err(|_| InvalidHuffman)?);
        bits <<= length;
        count -= length;
    }
}

/// The symbol whose code starts `window`, and the length of that code.
fn leading_symbol(window: u32) -> (u16, u8) {
    let (symbol, length) = TABLES.short[(window >> 24) as usize];
    if length != 0 {
        return (symbol.into(), length);
    }
    // The code is complete, so some length up to the longest matches.
    let mut length = 9;
    loop {
        let group = &TABLES.groups[length];
        let rank = (window >> (32 - length)) - group.first_code;
        if rank < group.count {
            return (TABLES.sorted[group.start + rank as usize], length as u8);
        }
        length += 1;
    }
}

struct Tables {
    codes: [u32; SYMBOLS],
    /// The symbols, ordered by code.
    sorted: [u16; SYMBOLS],
    groups: [Group; LONGEST + 1],
    /// Symbol and length for each byte that starts with a whole code; length 0 otherwise.
    short: [(u8, u8); 256],
}

/// The codes of one length.
#[derive(Clone, Copy)]
struct Group {
    first_code: u32,
    count: u32,
    /// Where its symbols start in `Tables::sorted`.
    start: usize,
}

static TABLES: Tables = {
    let mut tables = Tables {
        codes: [0; SYMBOLS],
        sorted: [0; SYMBOLS],
        groups: [Group {
            first_code: 0,
            count: 0,
            start: 0,
        }; LONGEST + 1],
        short: [(0, 0); 256],
    };
    let (mut code, mut rank, mut length) = (0, 0, 1);
    while length <= LONGEST {
        code <<= 1;
        tables.groups[length].first_code = code;
        tables.groups[length].start = rank;
        let mut symbol = 0;
        while symbol < SYMBOLS {
            if LENGTHS[symbol] as usize == length {
                tables.codes[symbol] = code;
                tables.sorted[rank] = symbol as u16;
                tables.groups[length].count += 1;
                let mut tail = 0;
                while length <= 8 && tail < 1 << (8 - length) {
                    tables.short[(code as usize) << (8 - length) | tail] =
                        (symbol as u8, length as u8);
                    tail += 1;
                }
                code += 1;
                rank += 1;
            }
            symbol += 1;
        }
        length += 1;
    }
    assert!(code == 1 << LONGEST, "the code must be complete");
    tables
};

/// Every byte value, then end-of-string.
const SYMBOLS: usize = 257;
const LONGEST: usize = 30;

#[rustfmt::skip]
const LENGTHS: [u8; SYMBOLS] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28,
    28, 28, 28, 28, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 28,
     6, 10, 10, 12, 13,  6,  8, 11, 10, 10,  8, 11,  8,  6,  6,  6,
     5,  5,  5,  6,  6,  6,  6,  6,  6,  6,  7,  8, 15,  6, 12, 10,
    13,  6,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,
     7,  7,  7,  7,  7,  7,  7,  7,  8,  7,  8, 13, 19, 13, 14,  6,
    15,  5,  6,  5,  6,  5,  6,  6,  6,  5,  7,  7,  6,  6,  6,  5,
     6,  7,  6,  5,  5,  6,  7,  7,  7,  7,  7, 15, 11, 14, 13, 28,
    20, 22, 20, 20, 22, 22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23,
    24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24,
    22, 21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23,
    21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23,
    26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25,
    19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27,
    20, 24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23,
    26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26,
    30,
];

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(input: &[u8]) -> Result<BytesMut, InvalidHuffman> {
        let mut out = BytesMut::new();
        decode(input, &mut out).map(|()| out)
    }

    #[test]
    fn matches_the_examples_of_rfc_7541() {
        for (text, wire) in [
            ("www.example.com", "f1e3c2e5f23a6ba0ab90f4ff"),
            ("no-cache", "a8eb10649cbf"),
            ("custom-value", "25a849e95bb8e8b4bf"),
            (
                "Mon, 21 Oct 2013 20:13:21 GMT",
                "d07abe941054d444a8200595040b8166e082a62d1bff",
            ),
        ] {
            let mut out = BytesMut::new();
            encode(text.as_bytes(), &mut out);
            assert_eq!(hex::encode(&out), wire);
            assert_eq!(decoded(&out).unwrap(), text);
        }
    }

    #[test]
    fn any_bytes_round_trip() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let text: Vec<u8> = (0..rng.usize(..40)).map(|_| rng.u8(..)).collect();
            let mut out = BytesMut::new();
            encode(&text, &mut out);
            assert_eq!(out.len(), encoded_len(&text));
            assert_eq!(decoded(&out).unwrap(), text);
        }
    }

    #[test]
    fn bad_padding_and_end_of_string_are_refused() {
        assert_eq!(decoded(&[0b0001_1111]).unwrap(), "a");
        for input in [
            &[0b0001_1110][..],
            &[0b0001_1111, 0xff],
            &[0xff],
            &[0xff; 4],
        ] {
            assert_eq!(decoded(input), Err(InvalidHuffman), "{input:x?}");
        }
    }
}
