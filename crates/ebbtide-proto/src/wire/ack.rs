//! The ACK frame (RFC 9000 §19.3).

use std::ops::Range;

use super::cursor::{Encode, Reader, Sink};

/// How many packets arrived with each ECN mark.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct EcnCounts {
    pub(crate) ect0: u64,
    pub(crate) ect1: u64,
    pub(crate) ce: u64,
}

/// An ACK frame whose `ranges` run from the highest packet numbers down. There is at least one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Ack<R> {
    pub(crate) delay: u64,
    pub(crate) ranges: R,
    pub(crate) ecn: Option<EcnCounts>,
}

impl<R: Iterator<Item = Range<u64>> + Clone> Encode for Ack<R> {
    fn encode(&self, out: &mut impl Sink) {
        out.varint(0x02 + u64::from(self.ecn.is_some()));
        self.encode_fields(out);
    }
}

impl<R: Iterator<Item = Range<u64>> + Clone> Ack<R> {
    pub(super) fn encode_fields(&self, out: &mut impl Sink) {
        let mut ranges = self.ranges.clone();
        let mut above = ranges.next().expect("an ACK has a range");
        out.varint(above.end - 1);
        out.varint(self.delay);
        out.varint(ranges.clone().count() as u64);
        out.varint(above.end - above.start - 1);
        for range in ranges {
            out.varint(above.start - range.end - 1);
            out.varint(range.end - range.start - 1);
            above = range;
        }
        if let Some(ecn) = self.ecn {
            out.varint(ecn.ect0);
            out.varint(ecn.ect1);
            out.varint(ecn.ce);
        }
    }
}

/// The ranges of a received ACK frame, checked but still encoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct AckRanges<'a> {
    next: Option<Range<u64>>,
    encoded: &'a [u8],
    reversed: bool,
}

impl<'a> Ack<AckRanges<'a>> {
    pub(super) fn read<const R: bool>(from: &mut Reader<'a, R>, with_ecn: bool) -> Option<Self> {
        let (largest, delay, count) = (from.varint()?, from.varint()?, from.varint()?);
        let first = largest.checked_sub(from.varint()?)?..largest + 1;
        let mut before = *from;
        let mut lowest = first.start;
        for _ in 0..count {
            lowest = range_below(from, lowest)?.start;
        }
        let ranges = AckRanges {
            next: Some(first),
            encoded: before.bytes(before.0.len() - from.0.len())?,
            reversed: R,
        };
        let ecn = match with_ecn {
            true => Some(EcnCounts {
                ect0: from.varint()?,
                ect1: from.varint()?,
                ce: from.varint()?,
            }),
            false => None,
        };
        Some(Self { delay, ranges, ecn })
    }
}

fn range_below<const R: bool>(from: &mut Reader<'_, R>, lowest: u64) -> Option<Range<u64>> {
    let largest = lowest.checked_sub(from.varint()? + 2)?;
    Some(largest.checked_sub(from.varint()?)?..largest + 1)
}

impl AckRanges<'_> {
    fn decode<const R: bool>(&mut self, lowest: u64) -> Option<Range<u64>> {
        let mut from = Reader::<R>(self.encoded);
        let range = range_below(&mut from, lowest);
        self.encoded = from.0;
        range
    }
}

impl Iterator for AckRanges<'_> {
    type Item = Range<u64>;

    fn next(&mut self) -> Option<Range<u64>> {
        let range = self.next.take()?;
        self.next = match self.reversed {
            true => self.decode::<true>(range.start),
            false => self.decode::<false>(range.start),
        };
        Some(range)
    }
}
