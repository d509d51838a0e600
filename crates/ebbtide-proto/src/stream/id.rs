//! Stream identifiers (RFC 9000 §2.1).

use std::fmt;

use crate::Side;

/// Whether data flows both ways on a stream, or only from the end that opened it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Dir {
    /// Both ways.
    Bi = 0,
    /// From the end that opened the stream.
    Uni = 1,
}

/// Names a stream within its connection.
///
/// Under VReverso there is no stream 0, so the client's first bidirectional stream is 4.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub(crate) u64);

impl StreamId {
    /// The end that opened the stream.
    pub fn initiator(self) -> Side {
        if self.0 & 1 == 0 {
            Side::Client
        } else {
            Side::Server
        }
    }

    /// Which ways data flows.
    pub fn dir(self) -> Dir {
        if self.0 & 2 == 0 { Dir::Bi } else { Dir::Uni }
    }
}

impl From<StreamId> for u64 {
    fn from(id: StreamId) -> Self {
        id.0
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Maps between a stream's ID and its place among the streams of its kind.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Numbering {
    /// VReverso's header uses ID 0 to mean no stream.
    pub(super) skips_zero: bool,
}

impl Numbering {
    pub(super) fn id(self, initiator: Side, dir: Dir, ordinal: u64) -> StreamId {
        let kind = (dir as u64) << 1 | initiator as u64;
        StreamId((ordinal + self.shift(kind)) << 2 | kind)
    }

    pub(super) fn ordinal(self, id: StreamId) -> Option<u64> {
        (id.0 >> 2).checked_sub(self.shift(id.0 & 3))
    }

    fn shift(self, kind: u64) -> u64 {
        u64::from(self.skips_zero && kind == 0)
    }
}
