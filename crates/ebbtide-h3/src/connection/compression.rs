//! Ties the QPACK encoder and decoder to their streams.

use std::task::Waker;

use bytes::{Bytes, BytesMut};

use super::{DECODER_STREAM, ENCODER_STREAM, Shared, outbox::Outbox};
use crate::{
    Config, Error,
    error::Violation,
    frame, lock,
    qpack::{Decoded, Decoder, Encoder, FieldRef, Section},
};

pub(super) struct Compressor {
    pub(super) encoder: Encoder,
    pub(super) outbox: Outbox,
    /// Holds a section until its length is known.
    scratch: BytesMut,
}

impl Compressor {
    pub(super) fn new() -> Self {
        Self {
            encoder: Encoder::new(),
            outbox: Outbox::new(ENCODER_STREAM),
            scratch: BytesMut::new(),
        }
    }
}

pub(super) struct Decompressor {
    pub(super) decoder: Decoder,
    pub(super) outbox: Outbox,
}

impl Decompressor {
    pub(super) fn new(config: &Config) -> Self {
        let decoder = Decoder::new(
            config.qpack_table_capacity.into(),
            config.qpack_blocked_streams.into(),
            config.max_field_section_size.into(),
        );
        Self {
            decoder,
            outbox: Outbox::new(DECODER_STREAM),
        }
    }
}

impl Shared {
    /// Appends a HEADERS frame to `out`, leaving room for the header of the frame after it.
    pub(crate) fn put_headers_frame(
        &self,
        stream: u64,
        fields: &[FieldRef<'_>],
        out: &mut BytesMut,
    ) {
        let Compressor {
            encoder,
            outbox,
            scratch,
        } = &mut *lock(&self.compressor);
        scratch.clear();
        encoder.encode(stream, fields, outbox, scratch);
        out.reserve(scratch.len() + 2 * frame::MAX_HEADER_LEN);
        frame::put_frame(out, frame::HEADERS, scratch);
    }

    pub(crate) fn begin_section(&self, payload: Bytes) -> Result<Section, Error> {
        let section = lock(&self.decompressor).decoder.begin(payload);
        section.map_err(|violation| self.fail(violation))
    }

    pub(crate) fn decode_section(
        &self,
        stream: u64,
        section: &Section,
        waker: &Waker,
    ) -> Result<Decoded, Error> {
        let decoded = self
            .with_decoder(|decoder, feedback| decoder.decode(stream, section, waker, feedback))
            .map_err(|violation| self.fail(violation))?;
        match (decoded, self.ended.get()) {
            (Decoded::Blocked, Some(error)) => Err(error.clone()),
            (decoded, _) => Ok(decoded),
        }
    }

    pub(crate) fn cancel_sections(&self, stream: u64) {
        let cancelled = self.with_decoder(|decoder, feedback| {
            decoder.cancel(stream, feedback);
            Ok(())
        });
        if let Err(violation) = cancelled {
            self.fail(violation);
        }
    }

    /// Runs `step`, and sends the feedback that it produces.
    pub(super) fn with_decoder<T>(
        &self,
        step: impl FnOnce(&mut Decoder, &mut BytesMut) -> Result<T, Violation>,
    ) -> Result<T, Violation> {
        let Decompressor { decoder, outbox } = &mut *lock(&self.decompressor);
        let value = step(decoder, &mut outbox.queued)?;
        outbox.flush_within_limit()?;
        Ok(value)
    }
}
