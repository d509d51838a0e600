//! QPACK field compression (RFC 9204), without I/O.

mod decoder;
mod encoder;
mod huffman;
mod primitive;
mod static_table;
mod table;
#[cfg(test)]
mod tests;

use bytes::Bytes;

pub(crate) use decoder::{Decoded, Decoder, Section};
pub(crate) use encoder::{Encoder, InstructionSink};

/// What one direction of a connection's field compression has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpackStats {
    /// Header and trailer sections.
    pub sections: u64,
    /// Entries added to the dynamic table.
    pub inserts: u64,
    /// Field lines that referred to the dynamic table.
    pub dynamic_references: u64,
    /// The size of the sections on the wire, without the instructions that filled the table.
    pub encoded_bytes: u64,
}

/// A decoded field line, not yet validated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    pub(crate) name: Bytes,
    pub(crate) value: Bytes,
    /// Must never enter a dynamic table, on this hop or a later one.
    pub(crate) sensitive: bool,
}

impl Field {
    pub(crate) fn new(name: Bytes, value: Bytes) -> Self {
        Self {
            name,
            value,
            sensitive: false,
        }
    }

    fn size(&self) -> u64 {
        field_size(&self.name, &self.value)
    }
}

/// A field line to encode.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FieldRef<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) value: &'a [u8],
    pub(crate) sensitive: bool,
}

impl<'a> FieldRef<'a> {
    pub(crate) fn new(name: &'a str, value: &'a str) -> Self {
        Self {
            name: name.as_bytes(),
            value: value.as_bytes(),
            sensitive: false,
        }
    }

    pub(crate) fn size(&self) -> u64 {
        field_size(self.name, self.value)
    }
}

/// What a field costs beyond its text, in a table and against the limit on a section.
const FIELD_OVERHEAD: u64 = 32;

fn field_size(name: &[u8], value: &[u8]) -> u64 {
    (name.len() + value.len()) as u64 + FIELD_OVERHEAD
}
