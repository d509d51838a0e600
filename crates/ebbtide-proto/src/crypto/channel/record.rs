//! The framing of TLS 1.3's records (RFC 8446 §5).

use rustls::client::ClientConnectionData;
use rustls::kernel::KernelConnection;

use super::secret::RecordKey;
use crate::wire::header::TAG_LEN;

pub(crate) const RECORD_HEADER: usize = 5;
/// The header, the true content type and the tag.
pub(crate) const RECORD_OVERHEAD: usize = RECORD_HEADER + 1 + TAG_LEN;
pub(crate) const MAX_PLAINTEXT: usize = 1 << 14;
/// RFC 8446 §5.2.
pub(crate) const MAX_RECORD: usize = RECORD_HEADER + MAX_PLAINTEXT + 256;

pub(super) const CHANGE_CIPHER_SPEC: u8 = 20;
pub(super) const ALERT: u8 = 21;
pub(super) const HANDSHAKE: u8 = 22;
pub(super) const APPLICATION_DATA: u8 = 23;

/// The length of the record that `data` starts with, once its header is there.
#[inline]
pub(crate) fn record_len(data: &[u8]) -> Option<usize> {
    let [.., high, low] = *data.first_chunk::<RECORD_HEADER>()?;
    Some(RECORD_HEADER + usize::from(u16::from_be_bytes([high, low])))
}

/// The content of a decrypted record, if it is application data.
#[inline]
pub(crate) fn application_data(inner: &[u8]) -> Option<&[u8]> {
    split_type(inner).and_then(|(kind, data)| (kind == APPLICATION_DATA).then_some(data))
}

#[inline]
pub(super) fn split_type(inner: &[u8]) -> Option<(u8, &[u8])> {
    let at = inner.iter().rposition(|byte| *byte != 0)?;
    Some((inner[at], &inner[..at]))
}

#[inline]
pub(super) fn frame_record(kind: u8, record: &mut [u8]) {
    let [high, low] = ((record.len() - RECORD_HEADER) as u16).to_be_bytes();
    record[..RECORD_HEADER].copy_from_slice(&[APPLICATION_DATA, 3, 3, high, low]);
    record[record.len() - TAG_LEN - 1] = kind;
}

/// The record layer of an established channel.
pub(super) struct Records {
    pub(super) send: RecordKey,
    pub(super) receive: RecordKey,
    /// The start of a handshake message that spans records.
    pub(super) message: Vec<u8>,
    /// Whether to update our key, and if so whether to ask the same of the peer.
    pub(super) update: Option<bool>,
    /// After `close_notify` nothing may be sent.
    pub(super) ended: bool,
    pub(super) tickets: Option<KernelConnection<ClientConnectionData>>,
}

impl Records {
    #[inline]
    pub(super) fn seal(&mut self, kind: u8, record: &mut [u8]) {
        let sequence = self.frame(kind, record);
        self.send.aead.seal(sequence, record, RECORD_HEADER);
    }

    /// Writes a record's header and content type, and returns its sequence number.
    #[inline]
    pub(super) fn frame(&mut self, kind: u8, record: &mut [u8]) -> u64 {
        frame_record(kind, record);
        self.send.next_sequence()
    }

    pub(super) fn append(&mut self, kind: u8, plaintext: &[u8], output: &mut Vec<u8>) {
        if !self.ended {
            let at = output.len();
            output.resize(at + plaintext.len() + RECORD_OVERHEAD, 0);
            output[at + RECORD_HEADER..][..plaintext.len()].copy_from_slice(plaintext);
            self.seal(kind, &mut output[at..]);
        }
    }
}
