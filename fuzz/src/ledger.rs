//! What the peer has sent under a valid tag, which is all that may ever be delivered.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use ebbtide_proto::fuzzing::Piece;

/// Part of a stream.
pub(crate) type Span = (u64, Range<u64>);

#[derive(Default)]
pub(crate) struct Ledger {
    streams: BTreeMap<u64, Stream>,
    datagrams: BTreeSet<Vec<u8>>,
}

#[derive(Default)]
struct Stream {
    /// A peer may send different bytes for one offset, and then either may be delivered.
    pieces: Vec<Piece>,
    acknowledged: BTreeMap<u64, u64>,
}

impl Ledger {
    /// Returns the stream data among `pieces`.
    pub(crate) fn note(&mut self, pieces: Vec<Piece>) -> Vec<Span> {
        let mut spans = Vec::new();
        for piece in pieces {
            let Some(id) = piece.stream else {
                self.datagrams.insert(piece.data);
                continue;
            };
            spans.push((id, piece.offset..end(&piece)));
            self.streams.entry(id).or_default().pieces.push(piece);
        }
        spans
    }

    pub(crate) fn acknowledge(&mut self, spans: impl IntoIterator<Item = Span>) {
        for (id, range) in spans {
            let ranges = &mut self.streams.entry(id).or_default().acknowledged;
            let end = ranges.entry(range.start).or_default();
            *end = range.end.max(*end);
        }
    }

    /// How much of a stream the target has acknowledged without a gap.
    pub(crate) fn acknowledged(&self, id: u64) -> u64 {
        let ranges = self.streams.get(&id).into_iter();
        let ranges = ranges.flat_map(|stream| &stream.acknowledged);
        ranges.fold(0, |reached, (start, end)| match *start <= reached {
            true => reached.max(*end),
            false => reached,
        })
    }

    /// Every byte must be one that was sent at its offset.
    pub(crate) fn check_data(&self, id: u64, offset: u64, data: &[u8]) {
        let mut is_right = vec![false; data.len()];
        for piece in self.pieces(id) {
            let start = piece.offset.max(offset);
            let len = (end(piece).min(offset + data.len() as u64)).saturating_sub(start) as usize;
            if len == 0 {
                continue;
            }
            let (at, sent) = ((start - offset) as usize, (start - piece.offset) as usize);
            let pairs = data[at..][..len].iter().zip(&piece.data[sent..]);
            for (is_right, (read, sent)) in is_right[at..].iter_mut().zip(pairs) {
                *is_right |= read == sent;
            }
        }
        if let Some(at) = is_right.iter().position(|is_right| !is_right) {
            panic!("stream {id} has a wrong byte at {}", offset + at as u64);
        }
    }

    pub(crate) fn check_end(&self, id: u64, size: u64) {
        let ends_there = |piece: &Piece| piece.fin && end(piece) == size;
        assert!(self.pieces(id).any(ends_there), "{id} ended at {size}");
    }

    pub(crate) fn check_datagram(&self, data: &[u8]) {
        assert!(self.datagrams.contains(data), "a datagram was never sent");
    }

    fn pieces(&self, id: u64) -> impl Iterator<Item = &Piece> {
        self.streams.get(&id).into_iter().flat_map(|s| &s.pieces)
    }
}

fn end(piece: &Piece) -> u64 {
    piece.offset + piece.data.len() as u64
}
