//! The QPACK decoder.

use std::{mem, task::Waker};

use bytes::{Buf, Bytes, BytesMut};

use super::{
    FIELD_OVERHEAD, Field, QpackStats,
    primitive::{InstructionBuffer, Literal, ParseError, put_integer, take_integer},
    static_table,
    table::Table,
};
use crate::error::{Code, Violation};

pub(crate) struct Decoder {
    table: Table,
    max_capacity: u64,
    max_blocked: usize,
    max_section_size: u64,
    /// How many inserts the encoder knows us to have.
    acknowledged: u64,
    blocked: Vec<BlockedStream>,
    input: InstructionBuffer,
    stats: QpackStats,
}

struct BlockedStream {
    stream: u64,
    required_inserts: u64,
    waker: Waker,
}

/// An encoded field section whose prefix has been read.
pub(crate) struct Section {
    required_inserts: u64,
    base: u64,
    lines: Bytes,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decoded {
    Fields(Vec<Field>),
    /// The section needs inserts that have not arrived. The waker is woken when they have.
    Blocked,
    TooLarge,
}

impl Decoder {
    pub(crate) fn new(max_capacity: u64, max_blocked: usize, max_section_size: u64) -> Self {
        Self {
            table: Table::default(),
            max_capacity,
            max_blocked,
            max_section_size,
            acknowledged: 0,
            blocked: Vec::new(),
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

    /// Reads the prefix of a section that has just arrived (section 4.5.1).
    pub(crate) fn begin(&mut self, mut encoded: Bytes) -> Result<Section, Violation> {
        let mut input = &encoded[..];
        let (required_inserts, base) = self.take_prefix(&mut input).map_err(undecodable)?;
        self.stats.encoded_bytes += encoded.len() as u64;
        encoded.advance(encoded.len() - input.len());
        Ok(Section {
            required_inserts,
            base,
            lines: encoded,
        })
    }

    /// Decodes `section`, appending its acknowledgment to `feedback`, the decoder stream.
    pub(crate) fn decode(
        &mut self,
        stream: u64,
        section: &Section,
        waker: &Waker,
        feedback: &mut BytesMut,
    ) -> Result<Decoded, Violation> {
        if section.required_inserts > self.table.insert_count() {
            self.block(stream, section.required_inserts, waker)?;
            return Ok(Decoded::Blocked);
        }

        let mut input = &section.lines[..];
        let mut arena = BytesMut::with_capacity(input.len() * 8 / 5);
        let mut fields = Vec::with_capacity(input.len().min(16));
        let mut size = 0;
        while let Some(&first) = input.first() {
            let field = self
                .take_line(first, &mut input, section, &mut arena)
                .map_err(undecodable)?;
            // One byte can name a whole table entry, so the limit is applied line by line.
            size += field.size();
            if size > self.max_section_size {
                return Ok(Decoded::TooLarge);
            }
            fields.push(field);
        }

        if section.required_inserts > 0 {
            put_integer(feedback, 0x80, 7, stream);
            self.acknowledged = self.acknowledged.max(section.required_inserts);
        }
        self.stats.sections += 1;
        Ok(Decoded::Fields(fields))
    }

    /// Tells the encoder that the remaining sections of `stream` will never be decoded.
    pub(crate) fn cancel(&mut self, stream: u64, feedback: &mut BytesMut) {
        self.blocked.retain(|blocked| blocked.stream != stream);
        if self.max_capacity > 0 {
            put_integer(feedback, 0x40, 6, stream);
        }
    }

    /// Wakes every blocked stream, because the connection has ended.
    pub(crate) fn wake_blocked(&mut self) {
        self.blocked
            .drain(..)
            .for_each(|blocked| blocked.waker.wake());
    }

    /// Applies the next bytes of the peer's encoder stream.
    pub(crate) fn on_instructions(
        &mut self,
        chunk: &[u8],
        feedback: &mut BytesMut,
    ) -> Result<(), Violation> {
        self.input = mem::take(&mut self.input)
            .feed(chunk, |input| self.apply_instruction(input))
            .map_err(|reason| Violation::new(Code::QPACK_ENCODER_STREAM_ERROR, reason))?;

        let inserts = self.table.insert_count();
        if inserts > self.acknowledged {
            put_integer(feedback, 0x00, 6, inserts - self.acknowledged);
            self.acknowledged = inserts;
        }
        self.blocked
            .extract_if(.., |blocked| blocked.required_inserts <= inserts)
            .for_each(|blocked| blocked.waker.wake());
        Ok(())
    }

    fn apply_instruction(&mut self, input: &mut &[u8]) -> Result<(), ParseError> {
        // A Huffman code is under four bytes long, so no longer string fits in the table.
        let limit = 4 * self.table.capacity();
        // Entries outlive each other, so each has an allocation of its own.
        let arena = &mut BytesMut::new();
        let field = match input[0] {
            // Insert with Name Reference
            first @ 0x80.. => {
                let index = take_integer(input, 6)?;
                let named = match first & 0x40 {
                    0 => self.table.get_relative(index).cloned(),
                    _ => static_table::get(index),
                };
                let name = named.ok_or(NO_SUCH_ENTRY)?.name;
                Field::new(name, Literal::take(input, 7, limit)?.decode(arena)?)
            }
            // Insert with Literal Name
            0x40.. => {
                let name = Literal::take(input, 5, limit)?;
                let value = Literal::take(input, 7, limit)?;
                Field::new(name.decode(&mut BytesMut::new())?, value.decode(arena)?)
            }
            // Set Dynamic Table Capacity
            0x20.. => {
                let capacity = take_integer(input, 5)?;
                if capacity > self.max_capacity {
                    return Err(ParseError::Invalid("table capacity above the limit"));
                }
                self.table.set_capacity(capacity);
                return Ok(());
            }
            // Duplicate
            _ => self
                .table
                .get_relative(take_integer(input, 5)?)
                .ok_or(NO_SUCH_ENTRY)?
                .clone(),
        };
        if field.size() > self.table.capacity() {
            return Err(ParseError::Invalid("entry larger than the table"));
        }
        self.table.insert(field);
        Ok(())
    }

    fn block(
        &mut self,
        stream: u64,
        required_inserts: u64,
        waker: &Waker,
    ) -> Result<(), Violation> {
        self.blocked.retain(|blocked| blocked.stream != stream);
        if self.blocked.len() >= self.max_blocked {
            return Err(Violation::new(
                Code::QPACK_DECOMPRESSION_FAILED,
                "too many blocked streams",
            ));
        }
        self.blocked.push(BlockedStream {
            stream,
            required_inserts,
            waker: waker.clone(),
        });
        Ok(())
    }

    fn take_prefix(&self, input: &mut &[u8]) -> Result<(u64, u64), ParseError> {
        let required = self
            .expand_insert_count(take_integer(input, 8)?)
            .ok_or(ParseError::Invalid("impossible Required Insert Count"))?;
        let below = input.first().is_some_and(|first| first & 0x80 != 0);
        let delta = take_integer(input, 7)?;
        let base = match below {
            true => required.checked_sub(delta + 1),
            false => required.checked_add(delta),
        };
        Ok((
            required,
            base.ok_or(ParseError::Invalid("Base out of range"))?,
        ))
    }

    /// Finds the one count near our own that has this remainder (section 4.5.1.1).
    fn expand_insert_count(&self, encoded: u64) -> Option<u64> {
        let Some(remainder) = encoded.checked_sub(1) else {
            return Some(0);
        };
        let max_entries = self.max_capacity / FIELD_OVERHEAD;
        let modulus = 2 * max_entries;
        if remainder >= modulus {
            return None;
        }
        let highest = self.table.insert_count() + max_entries;
        let below_highest = (highest + modulus - remainder) % modulus;
        highest
            .checked_sub(below_highest)
            .filter(|&count| count > 0)
    }

    fn take_line(
        &mut self,
        first: u8,
        input: &mut &[u8],
        section: &Section,
        arena: &mut BytesMut,
    ) -> Result<Field, ParseError> {
        let (name, never_indexed_bit) = match first {
            0x80.. => return self.take_reference(input, 6, first & 0x40 != 0, section),
            0x40.. => (
                self.take_reference(input, 4, first & 0x10 != 0, section)?
                    .name,
                0x20,
            ),
            0x20.. => (Literal::take(input, 3, u64::MAX)?.decode(arena)?, 0x10),
            0x10.. => return self.take_post_base(input, 4, section),
            _ => (self.take_post_base(input, 3, section)?.name, 0x08),
        };
        let value = Literal::take(input, 7, u64::MAX)?.decode(arena)?;
        Ok(Field {
            name,
            value,
            sensitive: first & never_indexed_bit != 0,
        })
    }

    fn take_reference(
        &mut self,
        input: &mut &[u8],
        prefix: u8,
        is_static: bool,
        section: &Section,
    ) -> Result<Field, ParseError> {
        let index = take_integer(input, prefix)?;
        match is_static {
            true => static_table::get(index).ok_or(NO_SUCH_ENTRY),
            false => self.dynamic_entry(section.base.checked_sub(index + 1), section),
        }
    }

    fn take_post_base(
        &mut self,
        input: &mut &[u8],
        prefix: u8,
        section: &Section,
    ) -> Result<Field, ParseError> {
        self.dynamic_entry(
            section.base.checked_add(take_integer(input, prefix)?),
            section,
        )
    }

    fn dynamic_entry(
        &mut self,
        index: Option<u64>,
        section: &Section,
    ) -> Result<Field, ParseError> {
        self.stats.dynamic_references += 1;
        index
            .filter(|&index| index < section.required_inserts)
            .and_then(|index| self.table.get(index).cloned())
            .ok_or(NO_SUCH_ENTRY)
    }
}

const NO_SUCH_ENTRY: ParseError = ParseError::Invalid("reference to a missing table entry");

fn undecodable(error: ParseError) -> Violation {
    let reason = match error {
        ParseError::Incomplete => "truncated field section",
        ParseError::Invalid(reason) => reason,
    };
    Violation::new(Code::QPACK_DECOMPRESSION_FAILED, reason)
}
