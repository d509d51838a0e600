//! An extension with one type of frame, and a second parser for that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use ebbtide_proto::extension::{Anchor, Call, Context, Definition, Extension, Fault, Operation};
use ebbtide_proto::fuzzing::{self, Piece};

use crate::Input;
use crate::peer::frame::{Cursor, Frame};

const FRAME_TYPE: u64 = 0x2a2a;
/// The extension blames the peer for a body that holds this.
const REFUSED: &[u8] = b"no";

/// A path and a packet number.
type Name = (u64, u64);
type Bodies = Vec<Vec<u8>>;

#[derive(Clone)]
pub(super) struct Framing {
    reversed: bool,
    /// If so, the extension finds a body's end from a byte that counts the rest. Otherwise the core
    /// reads a length before it.
    has_parser: bool,
    notes: Arc<Mutex<Notes>>,
}

#[derive(Default)]
struct Notes {
    /// Several packets may have one name.
    sent: BTreeMap<Name, Vec<Bodies>>,
    seen: BTreeSet<(Name, Vec<u8>)>,
}

impl Framing {
    pub(super) fn new(reversed: bool, has_parser: bool) -> Self {
        Self {
            reversed,
            has_parser,
            notes: Arc::default(),
        }
    }

    pub(super) fn definition(&self) -> Definition {
        let framing = self.clone();
        let definition = Definition::new("fuzz", move || Ok(Box::new(framing.clone())))
            .hook(Operation::ProcessFrame(FRAME_TYPE), Anchor::Replace);
        match self.has_parser {
            true => definition.hook(Operation::ParseFrame(FRAME_TYPE), Anchor::Replace),
            false => definition,
        }
    }

    pub(super) fn frame(&self, input: &mut Input<'_>) -> Frame {
        let (frame, data) = (Frame::new(FRAME_TYPE, &[]), input.bytes());
        match self.has_parser {
            true => frame.bytes(&[data.len() as u8]).bytes(data),
            false => frame.data(data),
        }
    }

    /// The core's data and our bodies in a payload, up to its first malformed frame.
    pub(super) fn read(&self, mut payload: &[u8]) -> (Vec<Piece>, Bodies) {
        let (mut pieces, mut bodies, reversed) = (Vec::new(), Vec::new(), self.reversed);
        loop {
            pieces.extend(fuzzing::pieces(payload, reversed));
            let rest = fuzzing::unread(payload, reversed);
            let mut cursor = Cursor { rest, reversed };
            let Some(body) = self.take_body(&mut cursor) else {
                return (pieces, bodies);
            };
            bodies.push(body.to_vec());
            payload = cursor.rest;
        }
    }

    fn take_body<'a>(&self, cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
        self.take_varint(cursor)
            .filter(|kind| *kind == FRAME_TYPE)?;
        let len = match self.has_parser {
            true => self.body_len(cursor.rest),
            false => self.take_varint(cursor)?,
        };
        (len <= cursor.rest.len() as u64).then(|| cursor.take(len))
    }

    fn take_varint(&self, cursor: &mut Cursor<'_>) -> Option<u64> {
        let edge = self.next_byte(cursor.rest)?;
        let len: usize = 1 << if self.reversed { edge & 3 } else { edge >> 6 };
        (len <= cursor.rest.len()).then(|| cursor.varint())
    }

    /// It may claim more than there is, which is for the core to notice.
    fn body_len(&self, rest: &[u8]) -> u64 {
        (self.next_byte(rest)).map_or(u64::MAX, |count| 1 + u64::from(count))
    }

    fn next_byte(&self, rest: &[u8]) -> Option<u8> {
        match self.reversed {
            true => rest.last().copied(),
            false => rest.first().copied(),
        }
    }

    /// For every authentic packet.
    pub(super) fn note(&self, name: Name, payload: &[u8]) {
        let (_, bodies) = self.read(payload);
        let mut notes = self.notes.lock().unwrap();
        notes.sent.entry(name).or_default().push(bodies);
    }

    /// The extension has seen, and accepted, every frame of an acknowledged packet.
    pub(super) fn check_acknowledged(&self, name: Name) {
        let notes = self.notes.lock().unwrap();
        let is_seen = |body: &Vec<u8>| notes.seen.contains(&(name, body.clone()));
        let mut packets = notes.sent[&name].iter();
        let is_whole = packets.any(|bodies| bodies.iter().all(is_seen));
        assert!(is_whole, "the extension missed a frame of {name:?}");
    }
}

impl Extension for Framing {
    fn run(&mut self, _: &mut Context<'_>, call: Call<'_>) -> Result<u64, Fault> {
        if let Operation::ParseFrame(_) = call.operation {
            return Ok(self.body_len(call.input));
        }
        let (name, body) = ((call.arguments[0], call.arguments[1]), call.input.to_vec());
        let mut notes = self.notes.lock().unwrap();
        let mut sent = notes.sent.get(&name).into_iter().flatten();
        let was_sent = sent.any(|bodies| bodies.contains(&body));
        assert!(was_sent, "{name:?} did not carry {body:?}");
        if body.windows(REFUSED.len()).any(|part| part == REFUSED) {
            return Ok(1);
        }
        notes.seen.insert((name, body));
        Ok(0)
    }
}
