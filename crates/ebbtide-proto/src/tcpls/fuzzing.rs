//! The part of [`crate::fuzzing`] that needs this module's own types.

use super::frame::{Frame, Frames};
use super::message::{Mailbox, Message};
use crate::fuzzing::Piece;

/// Each frame of a record is written so that it reads back the same.
pub fn record(plaintext: &[u8]) {
    for frame in Frames(plaintext).flatten() {
        let written = frame.to_bytes();
        let again = Vec::from_iter(Frames(&written).map(|frame| frame.expect("we wrote it")));
        match (&frame, &again[..]) {
            // A delay is capped when it is written, and QUIC's ranges are kept as they were encoded.
            (Frame::Ack { .. } | Frame::Quic(_), [again]) => assert_eq!(again.to_bytes(), written),
            _ => assert_eq!(again, [frame]),
        }
    }
}

/// A message is written so that it reads back the same.
pub fn message(body: &[u8]) {
    if let Some(message) = Message::read(body) {
        let mut mailbox = Mailbox::default();
        mailbox.post(&message);
        let (_, written) = mailbox.next_outgoing().expect("it was posted");
        assert_eq!(Message::read(written), Some(message));
    }
}

/// The data in a record, up to its first malformed frame.
pub fn record_pieces(plaintext: &[u8]) -> Vec<Piece> {
    let piece = |frame| match frame {
        Frame::Quic(frame) => Piece::of(&frame),
        _ => None,
    };
    Frames(plaintext).flatten().filter_map(piece).collect()
}
