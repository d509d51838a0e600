//! The wire format: varints, frames, packet headers and transport parameters.

pub(crate) mod ack;
pub(crate) mod connection_id;
pub(crate) mod cursor;
pub(crate) mod frame;
pub(crate) mod header;
pub(crate) mod multipath;
pub(crate) mod params;
pub(crate) mod protected;
pub(crate) mod psp;
pub(crate) mod varint;

#[cfg(test)]
mod tests;
