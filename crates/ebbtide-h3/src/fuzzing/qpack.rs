//! QPACK, against itself and against arbitrary bytes.

#![allow(missing_debug_implementations)]

use std::{collections::BTreeMap, task::Waker};

use bytes::{Bytes, BytesMut};

use super::{Line, borrowed, owned};
use crate::qpack::{Decoded, Decoder, Encoder, Field, InstructionSink, Section};

const SECTION_SIZE: u64 = 8192;

/// Two decoders, of which one gets its instructions a byte at a time. They must agree.
pub struct Decoders([Decoder; 2]);

impl Decoders {
    /// With the same settings.
    pub fn new(capacity: u64, blocked: usize) -> Self {
        Self([(); 2].map(|()| Decoder::new(capacity, blocked, SECTION_SIZE)))
    }

    /// Returns whether the instructions were accepted.
    pub fn instruct(&mut self, instructions: &[u8]) -> bool {
        let ([whole, piecemeal], feedback) = (&mut self.0, &mut BytesMut::new());
        let outcome = whole.on_instructions(instructions, feedback);
        let mut bytes = instructions.chunks(1);
        let other = bytes.try_for_each(|byte| piecemeal.on_instructions(byte, feedback));
        assert_eq!(outcome, other);
        outcome.is_ok()
    }

    /// Whatever is decoded is within the limit, and survives our own encoder.
    pub fn decode(&mut self, stream: u64, encoded: &[u8]) {
        let [first, second] = self.0.each_mut().map(|decoder| {
            let section = decoder.begin(Bytes::copy_from_slice(encoded))?;
            decoder.decode(stream, &section, Waker::noop(), &mut BytesMut::new())
        });
        assert_eq!(first, second);
        if let Ok(Decoded::Fields(fields)) = first {
            let lines = fields.iter().map(|f| (&*f.name, &*f.value, f.sensitive));
            let lines = Vec::from_iter(lines);
            let size: u64 = borrowed(&lines).iter().map(|field| field.size()).sum();
            assert!(size <= SECTION_SIZE);
            let mut link = Link::new(0, 0);
            link.send(stream, &lines);
            link.finish();
        }
    }
}

/// An encoder and a decoder, whose three kinds of stream may each be delayed.
pub struct Link {
    encoder: Encoder,
    decoder: Decoder,
    instructions: Instructions,
    feedback: BytesMut,
    /// By stream, oldest first.
    sections: BTreeMap<u64, Vec<Travelling>>,
}

struct Travelling {
    encoded: Bytes,
    /// Once it has arrived.
    section: Option<Section>,
    fields: Vec<Field>,
}

#[derive(Default)]
struct Instructions {
    queued: BytesMut,
    sent: BytesMut,
    is_stalled: bool,
}

impl InstructionSink for Instructions {
    fn buffer(&mut self) -> &mut BytesMut {
        &mut self.queued
    }

    fn flush(&mut self) -> bool {
        if !self.is_stalled {
            self.sent.extend_from_slice(&self.queued.split());
        }
        self.queued.is_empty()
    }
}

impl Link {
    /// The decoder's settings.
    pub fn new(capacity: u64, blocked: usize) -> Self {
        let mut encoder = Encoder::new();
        encoder.enable_table(capacity, capacity, blocked as u64);
        Self {
            encoder,
            decoder: Decoder::new(capacity, blocked, u64::MAX),
            instructions: Instructions::default(),
            feedback: BytesMut::new(),
            sections: BTreeMap::new(),
        }
    }

    /// Encodes a section.
    pub fn send(&mut self, stream: u64, lines: &[Line<'_>]) {
        let (fields, mut encoded) = (borrowed(lines), BytesMut::new());
        (self.encoder).encode(stream, &fields, &mut self.instructions, &mut encoded);
        self.sections.entry(stream).or_default().push(Travelling {
            encoded: encoded.freeze(),
            section: None,
            fields: owned(&fields),
        });
    }

    /// Withholds flow-control credit from the encoder stream, or grants it.
    pub fn stall(&mut self, is_stalled: bool) {
        self.instructions.is_stalled = is_stalled;
        self.instructions.flush();
    }

    /// Delivers up to `len` bytes of the encoder stream.
    pub fn deliver_instructions(&mut self, len: usize) {
        let sent = &mut self.instructions.sent;
        let chunk = sent.split_to(len.min(sent.len()));
        let outcome = self.decoder.on_instructions(&chunk, &mut self.feedback);
        outcome.expect("we wrote them");
    }

    /// Delivers up to `len` bytes of the decoder stream.
    pub fn deliver_feedback(&mut self, len: usize) {
        let chunk = self.feedback.split_to(len.min(self.feedback.len()));
        self.encoder.on_feedback(&chunk).expect("we wrote it");
    }

    /// Gives the encoder feedback that the decoder never sent, after which only it can go on.
    /// Returns whether that was accepted.
    pub fn forge_feedback(&mut self, feedback: &[u8]) -> bool {
        self.encoder.on_feedback(feedback).is_ok()
    }

    /// Decodes the next section of a stream, which must be as it was sent. Returns false if there
    /// is none, or it is blocked.
    pub fn receive(&mut self, stream: u64) -> bool {
        let (queue, decoder) = (self.sections.entry(stream).or_default(), &mut self.decoder);
        let Some(next) = queue.first_mut() else {
            return false;
        };
        let begin = || decoder.begin(next.encoded.clone()).expect("we wrote it");
        let section = next.section.get_or_insert_with(begin);
        match decoder.decode(stream, section, Waker::noop(), &mut self.feedback) {
            Ok(Decoded::Blocked) => return false,
            decoded => assert_eq!(decoded, Ok(Decoded::Fields(queue.remove(0).fields))),
        }
        true
    }

    /// Abandons a stream, which must not be used again.
    pub fn cancel(&mut self, stream: u64) {
        self.sections.remove(&stream);
        self.decoder.cancel(stream, &mut self.feedback);
    }

    /// Every section can be decoded without further credit for the encoder stream.
    pub fn finish(mut self) {
        self.deliver_instructions(usize::MAX);
        for stream in Vec::from_iter(self.sections.keys().copied()) {
            while self.receive(stream) {}
        }
        assert!(self.sections.values().all(Vec::is_empty));
        self.deliver_feedback(usize::MAX);
    }
}
