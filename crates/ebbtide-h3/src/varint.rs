//! QUIC's variable-length integers (RFC 9000 section 16), of which capsules and HTTP datagrams are
//! made.

use bytes::BytesMut;
use ebbtide::VarInt;

use crate::frame;

/// Appends `value` in its shortest form.
pub fn put(out: &mut BytesMut, value: VarInt) {
    frame::put_varint(out, value.into());
}

/// Takes one from the front of `input`, unless that is too short.
pub fn take(input: &mut &[u8]) -> Option<VarInt> {
    frame::take_varint(input)?.try_into().ok()
}
