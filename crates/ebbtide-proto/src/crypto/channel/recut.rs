//! Lets a server take a client's flight of any length.
//!
//! A buffered rustls connection holds 64 KiB of records, and frees them only where one ends together
//! with a message. A rustls client fills every record, so its large certificate and signature would
//! count as one. We cut the flight again, at its messages. The new records reuse nonces, which is
//! harmless since only our own rustls sees them.

use rustls::Error;

use super::record::{
    HANDSHAKE, MAX_PLAINTEXT, RECORD_HEADER, RECORD_OVERHEAD, frame_record, split_type,
};
use super::secret::RecordKey;
use crate::crypto::failure::OVERSIZED;
use crate::limits::TLS_MESSAGE_BYTES;
use crate::wire::header::TAG_LEN;

pub(super) struct Recut {
    /// The client's handshake key.
    key: RecordKey,
    sealed: u64,
    /// The start of a message.
    pending: Vec<u8>,
}

impl Recut {
    /// `None` unless the flight's first record is full.
    pub(super) fn if_needed(key: RecordKey, first: &[u8]) -> Option<Box<Self>> {
        (first.len() >= MAX_PLAINTEXT + RECORD_OVERHEAD).then(|| {
            Box::new(Self {
                key,
                sealed: 0,
                pending: Vec::new(),
            })
        })
    }

    pub(super) fn is_mid_message(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Returns the records of the messages that `record` completes.
    pub(super) fn take(&mut self, record: &mut [u8]) -> Result<Vec<u8>, Error> {
        let (header, body) = record.split_at_mut(RECORD_HEADER);
        let sequence = self.key.next_sequence();
        if body.len() <= TAG_LEN || !self.key.aead.open_in_place(sequence, header, body) {
            return Err(Error::DecryptError);
        }
        let inner = &body[..body.len() - TAG_LEN];
        if inner.len() > MAX_PLAINTEXT + 1 {
            return Err(Error::PeerSentOversizedRecord);
        }
        let mut records = Vec::new();
        let (kind, part) = split_type(inner).unwrap_or_default();
        if kind != HANDSHAKE || part.is_empty() {
            self.seal(kind, part, &mut records);
            return Ok(records);
        }
        self.pending.extend_from_slice(part);
        while let Some(&[_, a, b, c]) = self.pending.first_chunk() {
            let len = u32::from_be_bytes([0, a, b, c]) as usize;
            if len > TLS_MESSAGE_BYTES {
                return Err(OVERSIZED);
            }
            if self.pending.len() < 4 + len {
                break;
            }
            let message: Vec<u8> = self.pending.drain(..4 + len).collect();
            for part in message.chunks(MAX_PLAINTEXT) {
                self.seal(HANDSHAKE, part, &mut records);
            }
        }
        Ok(records)
    }

    fn seal(&mut self, kind: u8, part: &[u8], records: &mut Vec<u8>) {
        let mut record = vec![0; part.len() + RECORD_OVERHEAD];
        record[RECORD_HEADER..][..part.len()].copy_from_slice(part);
        frame_record(kind, &mut record);
        self.key.aead.seal(self.sealed, &mut record, RECORD_HEADER);
        self.sealed += 1;
        records.append(&mut record);
    }
}
