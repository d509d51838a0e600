use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Wake, Waker},
};

use bytes::BytesMut;

use super::*;
use crate::{Code, error::Violation, limits};

/// An encoder stream that can be refused flow-control credit.
#[derive(Default)]
struct Stream {
    queued: BytesMut,
    sent: BytesMut,
    stalled: bool,
}

impl InstructionSink for Stream {
    fn buffer(&mut self) -> &mut BytesMut {
        &mut self.queued
    }

    fn flush(&mut self) -> bool {
        if !self.stalled {
            self.sent.unsplit(self.queued.split());
        }
        self.queued.is_empty()
    }
}

/// An encoder and a decoder, with what is in flight between them.
struct Pair {
    encoder: Encoder,
    decoder: Decoder,
    instructions: Stream,
    feedback: BytesMut,
}

impl Pair {
    fn new(capacity: u64, blocked: usize) -> Self {
        let mut encoder = Encoder::new();
        encoder.enable_table(capacity, capacity, blocked as u64);
        Self {
            encoder,
            decoder: Decoder::new(capacity, blocked, 1000),
            instructions: Stream::default(),
            feedback: BytesMut::new(),
        }
    }

    fn encode(&mut self, stream: u64, fields: &[Field]) -> Bytes {
        let fields: Vec<_> = (fields.iter())
            .map(|field| FieldRef {
                name: &field.name,
                value: &field.value,
                sensitive: field.sensitive,
            })
            .collect();
        let mut out = BytesMut::new();
        self.encoder
            .encode(stream, &fields, &mut self.instructions, &mut out);
        out.freeze()
    }

    fn decode(&mut self, stream: u64, encoded: Bytes) -> Result<Decoded, Violation> {
        let section = self.decoder.begin(encoded)?;
        self.decoder
            .decode(stream, &section, Waker::noop(), &mut self.feedback)
    }

    fn instruct(&mut self, wire: &str) -> Result<(), Violation> {
        self.decoder
            .on_instructions(&unhex(wire), &mut self.feedback)
    }

    fn deliver_instructions(&mut self, limit: usize) {
        self.instructions.flush();
        let chunk = self
            .instructions
            .sent
            .split_to(limit.min(self.instructions.sent.len()));
        self.decoder
            .on_instructions(&chunk, &mut self.feedback)
            .unwrap();
    }

    fn deliver_feedback(&mut self, limit: usize) {
        let chunk = self.feedback.split_to(limit.min(self.feedback.len()));
        self.encoder.on_feedback(&chunk).unwrap();
    }

    /// Sends a section with no delay, and returns its size.
    fn round_trip(&mut self, stream: u64, fields: &[Field]) -> usize {
        let encoded = self.encode(stream, fields);
        self.deliver_instructions(usize::MAX);
        assert_eq!(
            self.decode(stream, encoded.clone()),
            Ok(Decoded::Fields(fields.to_vec()))
        );
        self.deliver_feedback(usize::MAX);
        encoded.len()
    }
}

fn unhex(wire: &str) -> Bytes {
    hex::decode(wire.replace(' ', "")).unwrap().into()
}

fn field(name: &str, value: &str) -> Field {
    Field::new(name.to_owned().into(), value.to_owned().into())
}

#[test]
fn decodes_the_exchange_of_rfc_9204_appendix_b() {
    let mut pair = Pair::new(220, 1);
    let fields = |fields: &[Field]| Ok(Decoded::Fields(fields.to_vec()));
    let authority = field(":authority", "www.example.com");

    let decoded = pair.decode(0, unhex("0000 510b 2f69 6e64 6578 2e68 746d 6c"));
    assert_eq!(decoded, fields(&[field(":path", "/index.html")]));

    pair.instruct(
        "3fbd01 c00f 7777 772e 6578 616d 706c 652e 636f 6d c10c 2f73 616d 706c 652f 7061 7468",
    )
    .unwrap();
    let decoded = pair.decode(4, unhex("0381 10 11"));
    assert_eq!(
        decoded,
        fields(&[authority.clone(), field(":path", "/sample/path")])
    );
    pair.instruct("4a63 7573 746f 6d2d 6b65 790c 6375 7374 6f6d 2d76 616c 7565")
        .unwrap();

    assert_eq!(pair.decode(8, unhex("0500 80 c1 81")), Ok(Decoded::Blocked));
    pair.decoder.cancel(8, &mut pair.feedback);
    // The appendix has the same feedback, without our first, immediate increment.
    assert_eq!(hex::encode(&pair.feedback), "02840148");

    pair.instruct("02").unwrap();
    let decoded = pair.decode(12, unhex("0500 80 c1 81"));
    assert_eq!(
        decoded,
        fields(&[
            authority,
            field(":path", "/"),
            field("custom-key", "custom-value")
        ])
    );

    pair.instruct("810d 6375 7374 6f6d 2d76 616c 7565 32")
        .unwrap();
    assert_eq!(
        pair.decode(16, unhex("0600 80")),
        fields(&[field("custom-key", "custom-value2")])
    );
    assert!(
        pair.decode(20, unhex("0600 84")).is_err(),
        "the first entry has been evicted"
    );
}

#[test]
fn a_blocked_stream_is_woken_by_its_insert() {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let flag = Arc::new(Flag(AtomicBool::new(false)));
    let mut pair = Pair::new(220, 1);
    let section = pair.decoder.begin(unhex("0300 80")).unwrap();
    for _ in 0..2 {
        let decoded = pair
            .decoder
            .decode(0, &section, &flag.clone().into(), &mut pair.feedback);
        assert_eq!(decoded, Ok(Decoded::Blocked));
    }
    let second = pair.decode(4, unhex("0300 80"));
    assert_eq!(second.unwrap_err().reason, "too many blocked streams");

    pair.instruct("3fbd01 c00161").unwrap();
    assert!(!flag.0.load(Ordering::Relaxed));
    pair.instruct("c00162").unwrap();
    assert!(flag.0.load(Ordering::Relaxed));
}

#[test]
fn invalid_sections_fail_decompression() {
    for wire in [
        "",
        "00",
        "0000 ff24",    // static index 99
        "0000 80",      // dynamic entry, with no inserts required
        "0200 10",      // entry at the Required Insert Count
        "0281",         // negative Base
        "0d00",         // encoded count beyond the range
        "0100",         // encoded count that expands to zero
        "0000 5105 61", // value longer than the section
        "0000 5181 ff", // bad Huffman padding
        "0000 517f ffffffffffffffff7f",
    ] {
        let mut pair = Pair::new(220, 0);
        pair.instruct("3fbd01 c00161 c00162").unwrap();
        let code = pair
            .decode(0, unhex(wire))
            .map_err(|violation| violation.code);
        assert_eq!(code, Err(Code::QPACK_DECOMPRESSION_FAILED), "{wire}");
    }
}

#[test]
fn invalid_instructions_are_stream_errors() {
    for wire in [
        "3fbe01",            // capacity 221
        "c000",              // insert before a capacity is set
        "3f09 c00161",       // 43 bytes into 40
        "3fbd01 00",         // duplicate of nothing
        "3fbd01 8000",       // name from nothing
        "3fbd01 ff2400",     // static index 99
        "3fbd01 c07fffff03", // a huge value, refused on its length alone
    ] {
        let code = Pair::new(220, 0)
            .instruct(wire)
            .map_err(|violation| violation.code);
        assert_eq!(code, Err(Code::QPACK_ENCODER_STREAM_ERROR), "{wire}");
    }
    for wire in ["84", "00", "01"] {
        let code = Encoder::new()
            .on_feedback(&unhex(wire))
            .map_err(|violation| violation.code);
        assert_eq!(code, Err(Code::QPACK_DECODER_STREAM_ERROR), "{wire}");
    }
}

#[test]
fn the_size_limit_stops_decoding_at_the_line_that_breaks_it() {
    // `:method: GET` counts 42 bytes against 1000. The invalid index after it is never reached.
    let section = |count| unhex(&format!("0000{}ff24", "d1".repeat(count)));
    assert!(Pair::new(0, 0).decode(0, section(23)).is_err());
    assert_eq!(
        Pair::new(0, 0).decode(0, section(24)),
        Ok(Decoded::TooLarge)
    );
}

#[test]
fn repeated_fields_shrink_to_a_byte_and_others_stay_out_of_the_table() {
    for blocked in [0, 100] {
        let mut pair = Pair::new(4096, blocked);
        let agent = field("user-agent", "a client with a long name");
        for request in 0..100 {
            pair.round_trip(
                4 * request,
                &[field(":path", &format!("/{request}")), agent.clone()],
            );
        }
        assert_eq!(pair.round_trip(400, &[agent]), 3);
        assert_eq!(pair.encoder.stats().inserts, 1);
        assert_eq!(pair.encoder.stats(), pair.decoder.stats());
    }
}

#[test]
fn a_field_in_constant_use_does_not_freeze_the_table() {
    let mut pair = Pair::new(512, 100);
    for request in 0..400 {
        let date = field("date", &format!("second {}", request / 4));
        let size = pair.round_trip(4 * request, &[field("server", "ours"), date]);
        if request % 4 == 3 {
            assert_eq!(size, 4, "request {request}");
        }
    }
}

#[test]
fn sensitive_fields_never_enter_the_table() {
    let mut pair = Pair::new(4096, 100);
    let fields = [
        field("authorization", "secret"),
        field("x-key", "secret"),
        field("age", "0"),
    ]
    .map(|field| Field {
        sensitive: true,
        ..field
    });
    for stream in [0, 4, 8] {
        pair.round_trip(stream, &fields);
    }
    assert_eq!(pair.encoder.stats().inserts, 0);
}

#[test]
fn no_section_waits_for_an_instruction_held_by_flow_control() {
    let mut pair = Pair::new(4096, 100);
    pair.instructions.stalled = true;
    let fields = vec![field("x-a", "b")];
    for stream in [0, 4, 8] {
        let encoded = pair.encode(stream, &fields);
        assert_eq!(
            pair.decode(stream, encoded),
            Ok(Decoded::Fields(fields.clone()))
        );
    }
    assert_eq!(pair.encoder.stats().inserts, 1);
}

#[test]
fn sections_that_will_not_be_acknowledged_avoid_the_table() {
    let mut pair = Pair::new(4096, 100);
    let fields = [field("x-a", "b")];
    pair.round_trip(0, &fields);
    pair.round_trip(4, &fields);

    pair.decoder.cancel(8, &mut pair.feedback);
    pair.deliver_feedback(usize::MAX);
    assert_eq!(pair.encode(8, &fields)[0], 0);

    let tracked = (3..2000)
        .filter(|request| pair.encode(4 * request, &fields)[0] != 0)
        .count();
    assert_eq!(tracked, limits::QPACK_UNACKNOWLEDGED_SECTIONS);
}

#[test]
fn only_the_latest_cancellations_are_remembered() {
    let mut pair = Pair::new(4096, 100);
    let fields = [field("x-a", "b")];
    pair.round_trip(0, &fields);
    pair.round_trip(4, &fields);

    let limit = limits::QPACK_CANCELLED_STREAMS;
    let streams: Vec<u64> = (8..).step_by(4).take(3 * limit).collect();
    for &stream in &streams {
        pair.decoder.cancel(stream, &mut pair.feedback);
    }
    pair.deliver_feedback(usize::MAX);
    let avoid_the_table: Vec<u64> = (streams.iter().copied())
        .filter(|&stream| pair.encode(stream, &fields)[0] == 0)
        .collect();
    assert_eq!(avoid_the_table, streams[2 * limit..]);
}

#[test]
fn sections_survive_delay_reordering_and_cancellation() {
    let mut total = QpackStats::default();
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::new([0, 63, 100, 256, 4096][rng.usize(..5)], rng.usize(..4));
        let mut in_flight = Vec::new();
        let mut blocked = Vec::new();
        for step in 0..1000 {
            match rng.u8(..8) {
                0 | 1 => {
                    let fields: Vec<_> = (0..rng.u8(..5))
                        .map(|_| {
                            field(
                                ["etag", "x-a", "x-bb"][rng.usize(..3)],
                                &"v".repeat(rng.usize(..12)),
                            )
                        })
                        .collect();
                    in_flight.push((4 * step, pair.encode(4 * step, &fields), fields));
                }
                2 | 3 if !in_flight.is_empty() => {
                    let (stream, encoded, fields) =
                        in_flight.swap_remove(rng.usize(..in_flight.len()));
                    match rng.u8(..10) {
                        0 => pair.decoder.cancel(stream, &mut pair.feedback),
                        _ => blocked.push((stream, pair.decoder.begin(encoded).unwrap(), fields)),
                    }
                }
                4 => pair.instructions.stalled = rng.u8(..4) == 0,
                5 => pair.deliver_instructions(rng.usize(..40)),
                _ => pair.deliver_feedback(rng.usize(..8)),
            }
            if step == 999 {
                pair.deliver_instructions(usize::MAX);
            }
            blocked.retain(|(stream, section, fields)| {
                let decoded = pair
                    .decoder
                    .decode(*stream, section, Waker::noop(), &mut pair.feedback)
                    .unwrap();
                assert!(
                    decoded == Decoded::Blocked || decoded == Decoded::Fields(fields.clone()),
                    "seed {seed}"
                );
                decoded == Decoded::Blocked
            });
        }
        assert!(blocked.is_empty(), "seed {seed}");
        total.inserts += pair.decoder.stats().inserts;
        total.dynamic_references += pair.decoder.stats().dynamic_references;
    }
    assert!(
        total.inserts > 2000 && total.dynamic_references > 5000,
        "{total:?}"
    );
}

#[test]
fn random_input_is_decoded_within_the_limit_or_refused() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..20_000 {
        let mut noise = || -> Bytes {
            (0..rng.u8(..14))
                .map(|_| rng.u8(..) | [0, 0, 0x7f][rng.usize(..3)])
                .collect()
        };
        let mut pair = Pair::new(220, 1);
        pair.instruct("3fbd01 c00161 c00162").unwrap();
        for section in [noise(), [&[3, 0], &noise()[..]].concat().into()] {
            match pair.decode(0, section) {
                Ok(Decoded::Fields(fields)) => {
                    assert!(fields.iter().map(Field::size).sum::<u64>() <= 1000)
                }
                Ok(_) => {}
                Err(violation) => assert_eq!(violation.code, Code::QPACK_DECOMPRESSION_FAILED),
            }
        }
        if let Err(violation) = pair.decoder.on_instructions(&noise(), &mut pair.feedback) {
            assert_eq!(violation.code, Code::QPACK_ENCODER_STREAM_ERROR);
        }
        if let Err(violation) = pair.encoder.on_feedback(&noise()) {
            assert_eq!(violation.code, Code::QPACK_DECODER_STREAM_ERROR);
        }
    }
}
