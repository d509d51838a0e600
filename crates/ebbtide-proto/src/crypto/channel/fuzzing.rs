//! The part of [`crate::fuzzing`] that needs this module's own types.

use rustls::Error;

use super::record::{
    APPLICATION_DATA, HANDSHAKE, MAX_PLAINTEXT, MAX_RECORD, RECORD_HEADER, record_len,
};
use super::recut::Recut;
use super::secret::RecordKey;
use crate::crypto::aead::{Cipher, CryptoBackend};
use crate::crypto::failure::OVERSIZED;
use crate::limits::TLS_MESSAGE_BYTES;
use crate::wire::header::TAG_LEN;

/// A client's handshake messages come out as they went in, each in records of its own and as soon
/// as it is whole. Other content passes as it is.
///
/// Each plaintext ends in its content type and any padding. The one at `forged` gets a wrong tag.
pub fn recut(plaintexts: &[Vec<u8>], forged: Option<usize>) {
    let key = || RecordKey::new(Cipher::Aes128, CryptoBackend::AwsLc, vec![7; 32].into(), 0);
    let (mut client, mut server, mut flight) = (key(), key(), Vec::new());
    let mut recut = Recut::if_needed(key(), &[0; MAX_RECORD]).expect("the record is full");
    for (place, plaintext) in plaintexts.iter().enumerate() {
        let (mut record, is_forged) = (seal(&mut client, plaintext), forged == Some(place));
        *record.last_mut().expect("a tag") ^= u8::from(is_forged);
        let outcome = recut.take(&mut record);

        let padding = plaintext.iter().rev().take_while(|byte| **byte == 0);
        let expected = match &plaintext[..plaintext.len() - padding.count()] {
            _ if is_forged || plaintext.is_empty() => Err(Error::DecryptError),
            _ if plaintext.len() > MAX_PLAINTEXT + 1 => Err(Error::PeerSentOversizedRecord),
            // rustls must see that there is no content type.
            [] => Ok(vec![vec![0]]),
            [part @ .., HANDSHAKE] if !part.is_empty() => {
                flight.extend_from_slice(part);
                take_messages(&mut flight)
            }
            other => Ok(vec![other.to_vec()]),
        };
        let opened = outcome.map(|records| open(&mut server, records));
        assert!(opened == expected, "record {place} was cut wrongly");
        if expected.is_err() {
            return;
        }
        assert_eq!(recut.is_mid_message(), !flight.is_empty());
    }
}

/// Removes the whole messages, and returns the plaintexts that should carry them.
fn take_messages(flight: &mut Vec<u8>) -> Result<Vec<Vec<u8>>, Error> {
    let (mut plaintexts, mut rest) = (Vec::new(), &flight[..]);
    while let Some(header) = rest.first_chunk() {
        let len = (u32::from_be_bytes(*header) & 0xff_ffff) as usize;
        if len > TLS_MESSAGE_BYTES {
            return Err(OVERSIZED);
        }
        let Some(message) = rest.split_off(..header.len() + len) else {
            break;
        };
        let parts = message.chunks(MAX_PLAINTEXT);
        plaintexts.extend(parts.map(|part| [part, &[HANDSHAKE]].concat()));
    }
    *flight = rest.to_vec();
    Ok(plaintexts)
}

fn seal(key: &mut RecordKey, plaintext: &[u8]) -> Vec<u8> {
    let [high, low] = ((plaintext.len() + TAG_LEN) as u16).to_be_bytes();
    let header = [APPLICATION_DATA, 3, 3, high, low];
    let mut record = [&header[..], plaintext, &[0; TAG_LEN]].concat();
    let sequence = key.next_sequence();
    key.aead.seal(sequence, &mut record, RECORD_HEADER);
    record
}

fn open(key: &mut RecordKey, mut records: Vec<u8>) -> Vec<Vec<u8>> {
    let (mut plaintexts, mut rest) = (Vec::new(), &mut records[..]);
    while !rest.is_empty() {
        let len = record_len(rest).expect("a whole header");
        let record = rest.split_off_mut(..len).expect("a whole record");
        let (header, body) = record.split_at_mut(RECORD_HEADER);
        let sequence = key.next_sequence();
        assert!(header.starts_with(&[APPLICATION_DATA, 3, 3]));
        assert!(key.aead.open_in_place(sequence, header, body));
        plaintexts.push(body[..body.len() - TAG_LEN].to_vec());
    }
    plaintexts
}
