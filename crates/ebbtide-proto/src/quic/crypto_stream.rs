//! The stream of TLS messages at one level (RFC 9000 §7.5, RFC 9001 §4.1.3).

use std::ops::Range;

use crate::crypto::failure::{OVERSIZED, describe};
use crate::error::{Code, TransportError};
use crate::limits::{CRYPTO_GAPS, TLS_MESSAGE_BYTES};
use crate::range_set::RangeSet;
use crate::stream::SendBuffer;

#[derive(Debug, Default)]
pub(crate) struct CryptoStream {
    pub(crate) outgoing: SendBuffer,
    /// Received bytes from `read` on, with zeros in the gaps.
    incoming: Vec<u8>,
    read: u64,
    received: RangeSet,
}

impl CryptoStream {
    /// The next range to send, retransmissions first.
    pub(crate) fn next_outgoing(&self) -> Option<Range<u64>> {
        let fresh = self.outgoing.sent()..self.outgoing.written();
        self.outgoing
            .first_lost()
            .or((!fresh.is_empty()).then_some(fresh))
    }

    /// One past the highest offset received.
    pub(crate) fn received_end(&self) -> u64 {
        self.received.end()
    }

    /// Frees the buffers of a level whose keys are gone.
    pub(crate) fn discard(&mut self) {
        (self.outgoing, self.incoming) = Default::default();
    }

    pub(crate) fn has_unread(&self) -> bool {
        !self.incoming.is_empty()
    }

    /// Stores data that ends at most `limit` bytes beyond what has been read.
    pub(crate) fn insert(
        &mut self,
        offset: u64,
        data: &[u8],
        limit: u64,
    ) -> Result<(), TransportError> {
        let end = offset + data.len() as u64;
        if end > self.read + limit || self.received.len() > CRYPTO_GAPS {
            return Err(
                Code::CRYPTO_BUFFER_EXCEEDED.because("too much handshake data out of order")
            );
        }
        while let Some(missing) = self.received.first_missing(offset..end) {
            let place = (missing.start - self.read) as usize..(missing.end - self.read) as usize;
            self.incoming.resize(self.incoming.len().max(place.end), 0);
            let source = &data[(missing.start - offset) as usize..][..place.len()];
            self.incoming[place].copy_from_slice(source);
            self.received.insert(missing);
        }
        Ok(())
    }

    /// Takes the next handshake message once it is whole. TLS gets one message at a time, so that
    /// none can be smuggled in at the level of the one before.
    pub(crate) fn next_message(&mut self) -> Result<Option<Vec<u8>>, TransportError> {
        let first = self.received.first().filter(|first| first.start == 0);
        let ready = first.map_or(0, |first| first.end - self.read) as usize;
        let Some(&[_, a, b, c]) = self.incoming.get(..ready).and_then(<[u8]>::first_chunk) else {
            return Ok(None);
        };
        let body = u32::from_be_bytes([0, a, b, c]) as usize;
        if body > TLS_MESSAGE_BYTES {
            let error = Code::CRYPTO_BUFFER_EXCEEDED.because(describe(&OVERSIZED));
            return Err(error.caused_by(OVERSIZED));
        }
        let len = 4 + body;
        Ok((len <= ready).then(|| {
            self.read += len as u64;
            let rest = self.incoming.split_off(len);
            std::mem::replace(&mut self.incoming, rest)
        }))
    }
}
