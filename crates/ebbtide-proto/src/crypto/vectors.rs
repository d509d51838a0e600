//! The known answers in `testdata`: RFC 9001, RFC 9369, and packets from quiceh.

use serde_json::{Value, json};

use super::keys::{Keys, Layout, Suite, retry_tag};
use crate::wire::cursor::Encode;
use crate::wire::frame::{Frame, Frames};
use crate::wire::header::{LongPacket, PacketKind, TAG_LEN, version_list};
use crate::wire::protected;
use crate::{Cipher, CryptoBackend, Side, Version};

const FILES: [(Version, &str); 3] = [
    (Version::V1, include_str!("../../testdata/rfc9001.json")),
    (Version::V2, include_str!("../../testdata/rfc9369.json")),
    (
        Version::Reverso,
        include_str!("../../testdata/reverso.json"),
    ),
];

struct Vector {
    version: Version,
    json: Value,
}

/// The vectors that have `field`, of which there must be `count`.
fn vectors_with(field: &str, count: usize) -> Vec<Vector> {
    let mut found = Vec::new();
    for (version, text) in FILES {
        let mut file: Value = serde_json::from_str(text).unwrap();
        let vectors = file["vectors"].as_array_mut().unwrap().drain(..);
        let wanted = vectors.filter(|json| json.get(field).is_some());
        found.extend(wanted.map(|json| Vector { version, json }));
    }
    assert_eq!(found.len(), count);
    found
}

/// Every protected packet, with its keys from each back end.
fn protected_packets() -> impl Iterator<Item = (Vector, Keys)> {
    let backends = [CryptoBackend::AwsLc, CryptoBackend::Ring];
    backends.into_iter().flat_map(|backend| {
        vectors_with("secret", 22).into_iter().map(move |vector| {
            let keys = vector.suite(backend).keys(&vector.bytes("secret"));
            (vector, keys)
        })
    })
}

impl Vector {
    fn bytes(&self, field: &str) -> Vec<u8> {
        hex::decode(self.json[field].as_str().unwrap()).unwrap()
    }

    fn number(&self, pointer: &str) -> u64 {
        self.json.pointer(pointer).unwrap().as_u64().unwrap()
    }

    fn kind(&self) -> PacketKind {
        match self.json["packet_type"].as_str().unwrap() {
            "Initial" => PacketKind::Initial,
            "0-RTT" => PacketKind::ZeroRtt,
            "Handshake" => PacketKind::Handshake,
            "1-RTT" => PacketKind::OneRtt,
            other => panic!("{other} packets have no protection"),
        }
    }

    fn suite(&self, backend: CryptoBackend) -> Suite {
        let cipher = match self.json["suite"].as_str().unwrap() {
            "TLS_AES_128_GCM_SHA256" => Cipher::Aes128,
            "TLS_CHACHA20_POLY1305_SHA256" => Cipher::ChaCha20,
            other => panic!("no vector uses {other}"),
        };
        Suite {
            version: self.version,
            cipher,
            backend,
        }
    }

    fn layout(&self) -> Layout {
        Layout {
            pn_offset: self.number("/pn_offset") as usize,
            header_len: self.bytes("header").len(),
            extended: self.kind().is_extended(self.version),
        }
    }

    fn open(&self, keys: &Keys, packet: &mut [u8]) -> Option<(protected::Fields, u64)> {
        let (layout, expected) = (self.layout(), self.number("/expected_pn"));
        keys.open(packet, layout.pn_offset, layout.extended, expected)
    }

    fn seal(&self, keys: &Keys) -> Vec<u8> {
        let tag = vec![0; TAG_LEN];
        let mut packet = [self.bytes("header"), self.bytes("plaintext"), tag].concat();
        keys.seal(self.number("/fields/pn"), &mut packet, self.layout());
        packet
    }
}

impl std::fmt::Display for Vector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {}", self.json["name"], self.version)
    }
}

#[test]
fn every_packet_opens_in_place() {
    for (vector, keys) in protected_packets() {
        let mut packet = vector.bytes("packet");
        let sample = vector.layout().sample(&packet);
        assert_eq!(sample[..], vector.bytes("sample"), "{vector}");
        let mask = keys.header.mask(sample);
        assert!(mask.starts_with(&vector.bytes("mask")), "{vector}");

        let (fields, number) = vector.open(&keys, &mut packet).expect("authentic");
        let (header, body) = packet.split_at(fields.header_len);
        assert_eq!(number, vector.number("/fields/pn"), "{vector}");
        assert_eq!(header, vector.bytes("header"), "{vector}");
        assert_eq!(body[..body.len() - TAG_LEN], vector.bytes("plaintext"));
        if vector.layout().extended {
            let named = [fields.stream.0, fields.offset.value.into()];
            let expected = ["/fields/stream_id", "/fields/truncated_offset"];
            assert_eq!(named, expected.map(|field| vector.number(field)));
        }
        if let Some(received) = vector.json["receiver_contiguous_offset"].as_u64() {
            let offset = vector.number("/frames_left_to_right/0/offset");
            assert_eq!(fields.offset.expand(received), offset);
        }
    }
}

#[test]
fn every_packet_opens_into_another_buffer() {
    for vector in vectors_with("secret", 22) {
        let suite = vector.suite(CryptoBackend::AwsLc);
        let key = suite.packet_key(&vector.bytes("secret"));
        let (header, packet) = (vector.bytes("header"), vector.bytes("packet"));
        let body = &packet[header.len()..];
        let mut out = vec![0xff; body.len() - TAG_LEN];
        let key = key.out_of_place().unwrap();
        assert!(key.open(vector.number("/fields/pn"), &header, body, &mut out));
        assert_eq!(out, vector.bytes("plaintext"), "{vector}");
    }
}

#[test]
fn every_packet_seals_to_the_same_bytes() {
    for (vector, keys) in protected_packets() {
        assert_eq!(vector.seal(&keys), vector.bytes("packet"), "{vector}");
    }
}

#[test]
fn no_packet_opens_with_a_bit_flipped() {
    for (vector, keys) in protected_packets() {
        let intact = vector.bytes("packet");
        for bit in 0..8 * intact.len().min(80) {
            let mut packet = intact.clone();
            packet[bit / 8] ^= 1 << (bit % 8);
            assert!(vector.open(&keys, &mut packet).is_none(), "{vector}");
        }
    }
}

#[test]
fn initial_keys_follow_from_the_first_destination_id() {
    let mut initials = vectors_with("original_dcid", 8);
    initials.retain(|vector| vector.json["packet_type"] == "Initial");
    for vector in initials {
        let sender = match vector.json["sender"] == "client" {
            true => Side::Client,
            false => Side::Server,
        };
        let keys = Keys::initial(vector.version, &vector.bytes("original_dcid"), sender);
        assert_eq!(vector.seal(&keys), vector.bytes("packet"), "{vector}");
    }
}

#[test]
fn a_key_update_gives_the_known_secret() {
    for vector in vectors_with("next_secret", 2) {
        let suite = vector.suite(CryptoBackend::Auto);
        let next = suite.next_secret(&vector.bytes("secret"));
        assert_eq!(*next, vector.bytes("next_secret"), "{vector}");
    }
}

#[test]
fn long_headers_give_their_kind_and_extent() {
    for vector in vectors_with("secret", 22) {
        let packet = vector.bytes("packet");
        match LongPacket::read(&packet) {
            Some(LongPacket::Protected { header, token: [] }) => {
                assert_eq!(
                    (header.kind, header.version),
                    (vector.kind(), vector.version)
                );
                assert_eq!(
                    (header.pn_offset, header.len),
                    (vector.layout().pn_offset, packet.len())
                );
            }
            None => assert_eq!(vector.kind(), PacketKind::OneRtt),
            Some(other) => panic!("{vector} read as {other:?}"),
        }
    }
}

#[test]
fn retry_packets_have_the_known_tags() {
    for vector in vectors_with("integrity_tag", 3) {
        let packet = vector.bytes("packet");
        let Some(LongPacket::Retry { version, token, .. }) = LongPacket::read(&packet) else {
            panic!("{vector} is not a Retry");
        };
        assert_eq!((version, token), (vector.version, &*vector.bytes("token")));
        let untagged = &packet[..packet.len() - TAG_LEN];
        let tag = retry_tag(version, &vector.bytes("original_dcid"), untagged);
        assert_eq!(tag[..], vector.bytes("integrity_tag"), "{vector}");
    }
}

#[test]
fn the_version_negotiation_of_quiceh_lists_both_versions() {
    let vector = &vectors_with("versions", 1)[0];
    let packet = vector.bytes("packet");
    let Some(LongPacket::VersionNegotiation(header)) = LongPacket::read(&packet) else {
        panic!("{vector} is not a Version Negotiation");
    };
    let versions = version_list(header.rest).unwrap();
    let listed: Vec<_> = versions.iter().map(|v| format!("{v:08x}")).collect();
    assert_eq!(json!(listed), vector.json["versions"]);
}

/// A frame in the words of `reverso.json`.
fn describe(frame: &Frame<'_>) -> Value {
    match frame {
        Frame::Padding(length) => json!({"type": "PADDING", "length": length}),
        Frame::Ping => json!({"type": "PING"}),
        Frame::Ack(ack) => {
            let ranges: Vec<_> = ack.ranges.clone().map(|r| [r.start, r.end - 1]).collect();
            json!({"type": "ACK", "delay": ack.delay, "ranges": ranges})
        }
        Frame::Crypto { offset, data } => {
            json!({"type": "CRYPTO", "offset": offset, "data": hex::encode(data)})
        }
        // quiceh always sets the OFF and LEN bits.
        Frame::Stream(chunk, data) => json!({
            "type": "STREAM", "type_value": 0x0e + u8::from(chunk.fin), "stream_id": chunk.id.0,
            "offset": chunk.offset, "data": hex::encode(data), "fin": chunk.fin,
        }),
        Frame::Datagram(data) => json!({"type": "DATAGRAM", "data": hex::encode(data)}),
        Frame::NewConnectionId(new) => json!({
            "type": "NEW_CONNECTION_ID", "seq": new.sequence, "cid": new.id.to_string(),
            "retire_prior_to": new.retire_prior_to, "reset_token": hex::encode(new.reset_token),
        }),
        Frame::StopSending { id, code } => {
            json!({"type": "STOP_SENDING", "stream_id": id.0, "error": code.0})
        }
        Frame::ResetStream {
            id,
            code,
            final_size,
        } => json!({
            "type": "RESET_STREAM", "stream_id": id.0, "error": code.0, "final_size": final_size,
        }),
        Frame::Close(close) => {
            let (error, reason) = (close.code, hex::encode(close.reason));
            match close.frame_type {
                None => json!({"type": "APPLICATION_CLOSE", "error": error, "reason": reason}),
                Some(frame_type) => json!({
                    "type": "CONNECTION_CLOSE", "error": error, "frame_type": frame_type,
                    "reason": reason,
                }),
            }
        }
        other => panic!("no vector holds {other:?}"),
    }
}

#[test]
fn the_frames_of_quiceh_decode_and_encode() {
    for vector in vectors_with("frames_left_to_right", 16) {
        let plaintext = vector.bytes("plaintext");
        let frames: Vec<_> = Frames::new(&plaintext, true).map(Result::unwrap).collect();
        let described: Vec<_> = frames.iter().rev().map(describe).collect();
        assert_eq!(json!(described), vector.json["frames_left_to_right"]);

        // quiceh spends two bytes on the length of any data, where we spend the fewest.
        let has_data = |frame: &Frame<'_>| {
            matches!(
                frame,
                Frame::Stream(..) | Frame::Crypto { .. } | Frame::Datagram(_)
            )
        };
        if !frames.iter().any(has_data) {
            let mut encoded = Vec::new();
            for frame in frames.iter().rev() {
                encoded.resize(encoded.len() + frame.encoded_len(), 0xff);
                frame.write(&mut encoded, true);
            }
            assert_eq!(encoded, plaintext, "{vector}");
        }
    }
}
