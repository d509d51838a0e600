//! What Ebbtide's own crates and tests share. **It is not part of the public API**, and may change in
//! any release.

use bytes::BytesMut;
use ebbtide::VarInt;

use crate::frame;

/// Appends a variable-length integer (RFC 9000 section 16) in its shortest form.
pub fn put_varint(out: &mut BytesMut, value: VarInt) {
    frame::put_varint(out, value.into());
}

/// Takes one from the front of `input`, unless that is too short.
pub fn take_varint(input: &mut &[u8]) -> Option<VarInt> {
    frame::take_varint(input)?.try_into().ok()
}
