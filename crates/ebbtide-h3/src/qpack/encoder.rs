//! The QPACK encoder.
//!
//! A field enters the dynamic table the second time it is sent, so that paths, lengths and
//! validators do not push out the fields that repeat. A section is encoded in three steps: choose
//! a form for each line, inserting as needed; hand the instructions to the transport; write the
//! lines.

use std::{collections::VecDeque, hash::BuildHasher, mem};

use bytes::{Bytes, BytesMut};
use rustc_hash::FxBuildHasher;

use super::{
    FIELD_OVERHEAD, Field, FieldRef, QpackStats,
    primitive::{InstructionBuffer, ParseError, put_integer, put_string, take_integer},
    static_table::{self, Match},
    table::Table,
};
use crate::{
    error::{Code, Violation},
    limits,
};

/// Fields remembered to notice a repeat: several messages' worth of those that never do.
const QPACK_HISTORY: usize = 64;

/// The encoder stream.
pub(crate) trait InstructionSink {
    fn buffer(&mut self) -> &mut BytesMut;

    /// Sends what the transport will take, and says whether that was everything.
    fn flush(&mut self) -> bool;
}

pub(crate) struct Encoder {
    table: Table,
    /// The most entries that the peer's table could hold, which sets a modulus on the wire.
    peer_max_entries: u64,
    peer_max_blocked: u64,
    known_received: u64,
    unacknowledged: VecDeque<References>,
    /// Streams whose sections the peer would never acknowledge, newest last.
    cancelled: VecDeque<u64>,
    /// Fingerprints of fields sent lately as literals.
    history: [u32; QPACK_HISTORY],
    /// The forms chosen for the current section; kept for its allocation.
    plan: Vec<Form>,
    input: InstructionBuffer,
    stats: QpackStats,
}

/// The span of table entries that one section uses.
struct References {
    stream: u64,
    oldest: u64,
    required_inserts: u64,
}

#[derive(Clone, Copy)]
enum Form {
    Static(u8),
    Dynamic(u64),
    StaticName(u8),
    DynamicName(u64),
    Literal,
}

impl Form {
    fn dynamic_index(self) -> Option<u64> {
        match self {
            Self::Dynamic(index) | Self::DynamicName(index) => Some(index),
            _ => None,
        }
    }
}

impl Encoder {
    pub(crate) fn new() -> Self {
        Self {
            table: Table::default(),
            peer_max_entries: 0,
            peer_max_blocked: 0,
            known_received: 0,
            unacknowledged: VecDeque::new(),
            cancelled: VecDeque::new(),
            history: [0; _],
            plan: Vec::new(),
            input: InstructionBuffer::default(),
            stats: QpackStats::default(),
        }
    }

    pub(crate) fn stats(&self) -> QpackStats {
        QpackStats {
            inserts: self.table.insert_count(),
            ..self.stats
        }
    }

    /// Starts using a table of up to `capacity` bytes, within what the peer's settings allow.
    pub(crate) fn enable_table(
        &mut self,
        capacity: u64,
        peer_max_capacity: u64,
        peer_max_blocked: u64,
    ) {
        self.table.set_capacity(capacity.min(peer_max_capacity));
        self.peer_max_entries = peer_max_capacity / FIELD_OVERHEAD;
        self.peer_max_blocked = peer_max_blocked;
    }

    /// Appends the encoded section to `out`.
    pub(crate) fn encode(
        &mut self,
        stream: u64,
        fields: &[FieldRef<'_>],
        sink: &mut impl InstructionSink,
        out: &mut BytesMut,
    ) {
        let mut usable = self.usable_entries(stream);
        self.plan.clear();
        for field in fields {
            let form = self.choose_form(field, usable, sink.buffer());
            self.plan.push(form);
        }
        // A section that waits for an instruction which itself waits for flow control could
        // deadlock the connection (section 2.1.3).
        if !sink.flush() {
            usable = usable.min(self.known_received);
            for form in &mut self.plan {
                if form.dynamic_index().is_some_and(|index| index >= usable) {
                    *form = Form::Literal;
                }
            }
        }

        let start = out.len();
        let base = self.write_prefix(stream, out);
        for (field, &form) in fields.iter().zip(&self.plan) {
            write_line(field, form, base, out);
        }
        self.stats.sections += 1;
        self.stats.encoded_bytes += (out.len() - start) as u64;
    }

    /// Applies the next bytes of the peer's decoder stream.
    pub(crate) fn on_feedback(&mut self, chunk: &[u8]) -> Result<(), Violation> {
        self.input = mem::take(&mut self.input)
            .feed(chunk, |input| self.apply_feedback(input))
            .map_err(|reason| Violation::new(Code::QPACK_DECODER_STREAM_ERROR, reason))?;
        Ok(())
    }

    fn apply_feedback(&mut self, input: &mut &[u8]) -> Result<(), ParseError> {
        match input[0] {
            // Section Acknowledgment
            0x80.. => {
                let stream = take_integer(input, 7)?;
                let position = self
                    .unacknowledged
                    .iter()
                    .position(|section| section.stream == stream);
                let section = position
                    .and_then(|position| self.unacknowledged.remove(position))
                    .ok_or(ParseError::Invalid("acknowledgment of no section"))?;
                self.known_received = self.known_received.max(section.required_inserts);
            }
            // Stream Cancellation
            0x40.. => {
                let stream = take_integer(input, 6)?;
                self.unacknowledged
                    .retain(|section| section.stream != stream);
                if self.cancelled.len() == limits::QPACK_CANCELLED_STREAMS {
                    self.cancelled.pop_front();
                }
                self.cancelled.push_back(stream);
            }
            // Insert Count Increment
            _ => {
                let increment = take_integer(input, 6)?;
                if increment == 0 || increment > self.table.insert_count() - self.known_received {
                    return Err(ParseError::Invalid("impossible Insert Count Increment"));
                }
                self.known_received += increment;
            }
        }
        Ok(())
    }

    /// The bound below which the next section on `stream` may refer to entries.
    fn usable_entries(&self, stream: u64) -> u64 {
        if self.unacknowledged.len() >= limits::QPACK_UNACKNOWLEDGED_SECTIONS
            || self.cancelled.contains(&stream)
        {
            return 0;
        }
        let at_risk = match self.known_received == self.table.insert_count() {
            true => 0,
            false => self
                .unacknowledged
                .iter()
                .filter(|section| section.required_inserts > self.known_received)
                .count(),
        };
        match (at_risk as u64) < self.peer_max_blocked {
            true => u64::MAX,
            false => self.known_received,
        }
    }

    fn choose_form(
        &mut self,
        field: &FieldRef<'_>,
        usable: u64,
        instructions: &mut BytesMut,
    ) -> Form {
        let static_name = match static_table::find(field.name, field.value) {
            Match::Field(index) if !field.sensitive => return Form::Static(index),
            Match::Field(index) | Match::Name(index) => Some(index),
            Match::None => None,
        };
        if !field.sensitive
            && let Some(index) = self.entry_for(field, static_name, instructions)
            && index < usable
        {
            return Form::Dynamic(index);
        }
        if let Some(index) = static_name {
            return Form::StaticName(index);
        }
        self.table
            .newest_first()
            .find(|(index, entry)| *index < usable && entry.name == field.name)
            .filter(|(index, _)| !self.is_draining(*index))
            .map_or(Form::Literal, |(index, _)| Form::DynamicName(index))
    }

    /// Finds `field` in the table, or puts it there if it deserves a place.
    fn entry_for(
        &mut self,
        field: &FieldRef<'_>,
        static_name: Option<u8>,
        instructions: &mut BytesMut,
    ) -> Option<u64> {
        let found = self
            .table
            .newest_first()
            .find(|(_, entry)| entry.value == field.value && entry.name == field.name);
        if let Some((index, entry)) = found {
            if !self.is_draining(index) {
                return Some(index);
            }
            // Referring to an old entry again and again would keep it, and so all later ones,
            // from ever being evicted (section 2.1.1.1).
            if !self.has_room(field.size()) {
                return None;
            }
            put_integer(instructions, 0x00, 5, self.table.insert_count() - 1 - index);
            return Some(self.table.insert(entry.clone()));
        }

        if !self.seen_before(field) || !self.has_room(field.size()) {
            return None;
        }
        if self.table.insert_count() == 0 {
            put_integer(instructions, 0x20, 5, self.table.capacity());
        }
        match static_name {
            Some(index) => put_integer(instructions, 0xc0, 6, index.into()),
            None => put_string(instructions, 0x40, 5, field.name),
        }
        put_string(instructions, 0x00, 7, field.value);
        let (name, value) = (
            Bytes::copy_from_slice(field.name),
            Bytes::copy_from_slice(field.value),
        );
        Some(self.table.insert(Field::new(name, value)))
    }

    fn seen_before(&mut self, field: &FieldRef<'_>) -> bool {
        let fingerprint = FxBuildHasher.hash_one((field.name, field.value)) as u32;
        if self.history.contains(&fingerprint) {
            return true;
        }
        self.history.rotate_right(1);
        self.history[0] = fingerprint;
        false
    }

    fn is_draining(&self, index: u64) -> bool {
        index < self.table.oldest_survivor(self.table.capacity() / 8)
    }

    /// Whether an entry of `size` bytes can be added by evicting only what nothing needs.
    ///
    /// Unacknowledged entries stay, so the instructions waiting to be sent never exceed one table.
    fn has_room(&self, size: u64) -> bool {
        if size > self.table.capacity() / 2 {
            return false;
        }
        let oldest_needed = (self.unacknowledged.iter().map(|section| section.oldest))
            .chain(self.plan.iter().filter_map(|form| form.dynamic_index()))
            .fold(self.known_received, u64::min);
        self.table.oldest_survivor(size) <= oldest_needed
    }

    /// Records the planned references, writes the prefix and returns the Base.
    fn write_prefix(&mut self, stream: u64, out: &mut BytesMut) -> u64 {
        let indices = self.plan.iter().filter_map(|form| form.dynamic_index());
        let (Some(oldest), Some(newest)) = (indices.clone().min(), indices.clone().max()) else {
            out.extend_from_slice(&[0, 0]);
            return 0;
        };
        let required_inserts = newest + 1;
        self.stats.dynamic_references += indices.count() as u64;
        self.unacknowledged.push_back(References {
            stream,
            oldest,
            required_inserts,
        });
        put_integer(
            out,
            0x00,
            8,
            required_inserts % (2 * self.peer_max_entries) + 1,
        );
        put_integer(out, 0x00, 7, 0);
        required_inserts
    }
}

fn write_line(field: &FieldRef<'_>, form: Form, base: u64, out: &mut BytesMut) {
    let never_indexed = u8::from(field.sensitive);
    match form {
        Form::Static(index) => return put_integer(out, 0xc0, 6, index.into()),
        Form::Dynamic(index) => return put_integer(out, 0x80, 6, base - 1 - index),
        Form::StaticName(index) => put_integer(out, 0x50 | never_indexed << 5, 4, index.into()),
        Form::DynamicName(index) => {
            put_integer(out, 0x40 | never_indexed << 5, 4, base - 1 - index)
        }
        Form::Literal => put_string(out, 0x20 | never_indexed << 4, 3, field.name),
    }
    put_string(out, 0x00, 7, field.value);
}
