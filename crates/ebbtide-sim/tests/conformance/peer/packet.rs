//! Seals and opens packets under AES-128-GCM, with secrets from a TLS key log.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aws_lc_rs::{aead, cipher, hmac};
use ebbtide_proto::{Side, Version};

use super::frame::{self, Cursor, Frame, big_endian, varint};

const TAG_LEN: usize = 16;

/// In the order of v1's long packet types, but for the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Initial,
    ZeroRtt,
    Handshake,
    OneRtt,
}

#[derive(Debug, Clone)]
pub(crate) struct Packet {
    pub(crate) version: Version,
    pub(crate) kind: Kind,
    pub(crate) path: u64,
    pub(crate) number: u64,
    /// The two reserved bits of the first byte.
    pub(crate) reserved: u8,
    /// Whether it uses the keys after the first update.
    pub(crate) updated: bool,
    pub(crate) token: Vec<u8>,
    /// The stream ID, the offset and the offset's length in an extended header.
    pub(crate) stream: u64,
    pub(crate) offset: u64,
    pub(crate) offset_len: usize,
    pub(crate) payload: Vec<u8>,
}

impl Packet {
    /// A packet whose header describes the last of `frames`, if that is a STREAM frame.
    pub(crate) fn new(version: Version, kind: Kind, number: u64, frames: &[Frame]) -> Self {
        let (stream, range) = frames.last().and_then(Frame::piece).unwrap_or((0, 0..0));
        Self {
            version,
            kind,
            path: 0,
            number,
            reserved: 0,
            updated: false,
            token: Vec::new(),
            stream,
            offset: range.start,
            offset_len: 4,
            payload: frame::encode(frames, version == Version::Reverso),
        }
    }

    pub(crate) fn frames(&self) -> Vec<Frame> {
        frame::decode(&self.payload, self.version == Version::Reverso)
    }

    fn is_extended(&self) -> bool {
        self.version == Version::Reverso && matches!(self.kind, Kind::ZeroRtt | Kind::OneRtt)
    }

    fn sample_distance(&self) -> usize {
        if self.is_extended() { 12 } else { 4 }
    }

    fn protected_bits(&self) -> u8 {
        if self.kind == Kind::OneRtt {
            0x1f
        } else {
            0x0f
        }
    }

    /// The packet number and the stream ID always take four bytes.
    fn protected_fields(&self) -> Vec<u8> {
        if !self.is_extended() {
            return (self.number as u32).to_be_bytes().to_vec();
        }
        let field = |value: u64, next_len: usize| {
            (value as u32 & 0x3fff_ffff | (next_len as u32 - 1) << 30).to_be_bytes()
        };
        let offset = &self.offset.to_be_bytes()[8 - self.offset_len..];
        let (number, stream) = (field(self.number, 4), field(self.stream, self.offset_len));
        [&number, &stream, offset].concat()
    }
}

/// The latest secret under each label.
#[derive(Debug, Default)]
pub(crate) struct Secrets(Mutex<HashMap<String, Vec<u8>>>);

impl rustls::KeyLog for Secrets {
    fn log(&self, label: &str, _client_random: &[u8], secret: &[u8]) {
        self.0.lock().unwrap().insert(label.into(), secret.to_vec());
    }
}

fn sha256_hmac(key: &[u8], data: &[u8]) -> Vec<u8> {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), data);
    tag.as_ref().to_vec()
}

/// HKDF-Expand-Label, for at most one block.
fn expand(secret: &[u8], label: &str, len: u8) -> Vec<u8> {
    let label = format!("tls13 {label}");
    let info = [&[0, len, label.len() as u8], label.as_bytes(), &[0, 1]].concat();
    sha256_hmac(secret, &info)[..len.into()].to_vec()
}

fn gcm(key: &[u8]) -> aead::LessSafeKey {
    aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_128_GCM, key).unwrap())
}

fn nonce(value: u128) -> aead::Nonce {
    aead::Nonce::try_assume_unique_for_key(&value.to_be_bytes()[4..]).unwrap()
}

struct Keys {
    version: Version,
    secret: Vec<u8>,
}

impl Keys {
    fn derive(&self, secret: &[u8], label: &str, len: u8) -> Vec<u8> {
        match self.version {
            Version::V2 => expand(secret, &format!("quicv2 {label}"), len),
            _ => expand(secret, &format!("quic {label}"), len),
        }
    }

    fn mask(&self, sample: &[u8]) -> Vec<u8> {
        let key = self.derive(&self.secret, "hp", 16);
        let key = cipher::UnboundCipherKey::new(&cipher::AES_128, &key).unwrap();
        let (key, mut block) = (cipher::EncryptingKey::ecb(key).unwrap(), sample.to_vec());
        key.encrypt(&mut block).unwrap();
        block
    }

    fn aead(&self, packet: &Packet) -> (aead::LessSafeKey, aead::Nonce) {
        let secret = match packet.updated {
            true => self.derive(&self.secret, "ku", 32),
            false => self.secret.clone(),
        };
        let iv = [vec![0; 4], self.derive(&secret, "iv", 12)].concat();
        let iv = u128::from_be_bytes(iv.try_into().unwrap());
        let key = gcm(&self.derive(&secret, "key", 16));
        (
            key,
            nonce(iv ^ u128::from(packet.path) << 64 ^ u128::from(packet.number)),
        )
    }
}

/// What it takes to read and write the packets of one connection.
#[derive(Debug, Default)]
pub(crate) struct Session {
    pub(crate) secrets: Arc<Secrets>,
    /// The ID that the Initial keys derive from.
    pub(crate) keyed_by: Vec<u8>,
    /// The ID that each side is reached by, once known.
    pub(crate) ids: [Option<Vec<u8>>; 2],
    /// The path of each ID that a side has issued for multipath, in order.
    path_ids: [Vec<(u64, Vec<u8>)>; 2],
}

impl Session {
    pub(crate) fn id(&self, side: Side) -> &[u8] {
        self.ids[side as usize].as_ref().unwrap_or(&self.keyed_by)
    }

    /// Learns the IDs that `issuer` gives out in a packet.
    pub(crate) fn note_ids(&mut self, issuer: Side, frames: &[Frame]) {
        let new = frames
            .iter()
            .filter(|frame| frame.kind == frame::PATH_NEW_CONNECTION_ID);
        self.path_ids[issuer as usize]
            .extend(new.map(|frame| (frame.numbers[0], frame.strings[1].clone())));
    }

    /// The first ID that `side` is reached by on a path.
    pub(crate) fn path_id(&self, side: Side, path: u64) -> &[u8] {
        let mut issued = self.path_ids[side as usize].iter();
        match path {
            0 => self.id(side),
            _ => &issued.find(|id| id.0 == path).expect("an issued ID").1,
        }
    }

    fn keys(&self, sender: Side, packet: &Packet, keyed_by: &[u8]) -> Option<Keys> {
        let side = sender.to_string().to_uppercase();
        let logged = |label: String| self.secrets.0.lock().unwrap().get(&label).cloned();
        let salt = match packet.version {
            Version::V2 => {
                b"\x0d\xed\xe3\xde\xf7\x00\xa6\xdb\x81\x93\x81\xbe\x6e\x26\x9d\xcb\xf9\xbd\x2e\xd9"
            }
            _ => {
                b"\x38\x76\x2c\xf7\xf5\x59\x34\xb3\x4d\x17\x9a\xe6\xa4\xc8\x0c\xad\xcc\xbb\x7f\x0a"
            }
        };
        let secret = match packet.kind {
            Kind::Initial => expand(&sha256_hmac(salt, keyed_by), &format!("{sender} in"), 32),
            Kind::ZeroRtt => logged(format!("{side}_EARLY_TRAFFIC_SECRET"))?,
            Kind::Handshake => logged(format!("{side}_HANDSHAKE_TRAFFIC_SECRET"))?,
            Kind::OneRtt => logged(format!("{side}_TRAFFIC_SECRET_0"))?,
        };
        let version = packet.version;
        Some(Keys { version, secret })
    }

    fn long_header(&self, sender: Side, first: u8, version: u32) -> Vec<u8> {
        let mut header = [&[first][..], &version.to_be_bytes()].concat();
        for id in [self.id(!sender), self.id(sender)] {
            header.push(id.len() as u8);
            header.extend(id);
        }
        header
    }

    /// `code` is the packet type in v1, which v2 rotates by one.
    fn typed_header(&self, sender: Side, version: Version, code: u8) -> Vec<u8> {
        let code = (code + u8::from(version == Version::V2)) % 4;
        self.long_header(sender, 0xc0 | code << 4, version.number())
    }

    pub(crate) fn seal(&self, sender: Side, packet: &Packet) -> Vec<u8> {
        let fields = packet.protected_fields();
        let mut bytes = match packet.kind {
            Kind::OneRtt => {
                let bits = packet.reserved << 3 | u8::from(packet.updated) << 2;
                [&[0x43 | bits], self.path_id(!sender, packet.path)].concat()
            }
            kind => {
                let mut header = self.typed_header(sender, packet.version, kind as u8);
                header[0] |= packet.reserved << 2 | 3;
                if kind == Kind::Initial {
                    header.extend(varint(packet.token.len() as u64, false));
                    header.extend(&packet.token);
                }
                let len = fields.len() + packet.payload.len() + TAG_LEN;
                [header, varint(len as u64, false)].concat()
            }
        };
        let pn_offset = bytes.len();
        bytes.extend(&fields);

        let keys = self.keys(sender, packet, &self.keyed_by).expect("a secret");
        let ((key, nonce), mut body) = (keys.aead(packet), packet.payload.clone());
        key.seal_in_place_append_tag(nonce, aead::Aad::from(&bytes), &mut body)
            .unwrap();
        bytes.extend(body);
        let mask = keys.mask(&bytes[pn_offset + packet.sample_distance()..][..16]);
        bytes[0] ^= mask[0] & packet.protected_bits();
        (0..fields.len()).for_each(|at| bytes[pn_offset + at] ^= mask[1 + at]);
        bytes
    }

    /// A Retry that moves the client to the server's ID `source` (RFC 9001 §5.8).
    pub(crate) fn retry(&mut self, version: Version, source: &[u8], token: &[u8]) -> Vec<u8> {
        let (key, iv): (u128, u128) = match version {
            Version::V2 => (
                0x8fb4b01b56ac48e260fbcbcead7ccc92,
                0xd86969bc2d7c6d9990efb04a,
            ),
            _ => (
                0xbe0c690b9f66575a1d766b54e368c84e,
                0x461599d35d632bf2239825bb,
            ),
        };
        self.ids[Side::Server as usize] = Some(source.to_vec());
        let packet = [&self.typed_header(Side::Server, version, 3), token].concat();
        let pseudo = [&[self.keyed_by.len() as u8], &self.keyed_by[..], &packet].concat();
        let tag = gcm(&key.to_be_bytes())
            .seal_in_place_separate_tag(nonce(iv), aead::Aad::from(pseudo), &mut [])
            .unwrap();
        [&packet, tag.as_ref()].concat()
    }

    pub(crate) fn version_negotiation(&self, versions: &[u32]) -> Vec<u8> {
        let mut packet = self.long_header(Side::Server, 0xc0, 0);
        packet.extend(versions.iter().flat_map(|version| version.to_be_bytes()));
        packet
    }

    /// The packets of a datagram, as far as they open. Short headers are read as `version`.
    pub(crate) fn open(&mut self, sender: Side, version: Version, mut rest: &[u8]) -> Vec<Packet> {
        let mut packets = Vec::new();
        while rest.first().is_some_and(|first| first & 0x80 != 0) {
            let Some(packet) = self.open_long(sender, &mut rest) else {
                return packets;
            };
            packets.push(packet);
        }
        let mut packet = Packet::new(version, Kind::OneRtt, 0, &[]);
        let pn_offset = 1 + self.id(!sender).len();
        let mut issued = self.path_ids[!sender as usize].iter();
        let addressed = issued.find(|(_, id)| rest.get(1..pn_offset) == Some(id));
        packet.path = addressed.map_or(0, |(path, _)| *path);
        let keys = self.keys(sender, &packet, &[]);
        if keys.is_some_and(|keys| unseal(&keys, &mut packet, rest, pn_offset).is_some()) {
            self.note_ids(sender, &packet.frames());
            packets.push(packet);
        }
        packets
    }

    fn open_long(&mut self, sender: Side, datagram: &mut &[u8]) -> Option<Packet> {
        let (rest, reversed) = (*datagram, false);
        let mut cursor = Cursor { rest, reversed };
        let (first, number) = (cursor.take(1)[0], big_endian(cursor.take(4)) as u32);
        let version = super::VERSIONS.into_iter().find(|v| v.number() == number)?;
        let (destination, source) = (cursor.short_string(), cursor.short_string());
        let code = ((first >> 4) - u8::from(version == Version::V2)) % 4;
        let kind = *[Kind::Initial, Kind::ZeroRtt, Kind::Handshake].get(usize::from(code))?;
        let mut packet = Packet::new(version, kind, 0, &[]);
        if kind == Kind::Initial {
            let len = cursor.varint();
            packet.token = cursor.take(len).to_vec();
        }
        let len = cursor.varint() as usize;
        let pn_offset = rest.len() - cursor.rest.len();
        let bytes = datagram.split_off(..pn_offset + len)?;

        let opens = |id: &&[u8]| {
            self.keys(sender, &packet, id)
                .is_some_and(|keys| unseal(&keys, &mut packet, bytes, pn_offset).is_some())
        };
        let keyed_by = [&self.keyed_by, destination].into_iter().find(opens)?;
        self.keyed_by = keyed_by.to_vec();
        self.ids[sender as usize] = Some(source.to_vec());
        Some(packet)
    }
}

/// Fills in `packet` from `bytes`. No test runs long enough for a number to be truncated.
fn unseal(keys: &Keys, packet: &mut Packet, bytes: &[u8], pn_offset: usize) -> Option<()> {
    let sample_at = pn_offset + packet.sample_distance();
    let mask = keys.mask(bytes.get(sample_at..sample_at + 16)?);
    let mut bytes = bytes.to_vec();
    bytes[0] ^= mask[0] & packet.protected_bits();
    packet.updated = packet.kind == Kind::OneRtt && bytes[0] & 4 != 0;

    let (mut end, number_len) = (pn_offset, usize::from(bytes[0] & 3) + 1);
    let mut field = |len: usize| {
        (end..end + len).for_each(|at| bytes[at] ^= mask[1 + at - pn_offset]);
        end += len;
        big_endian(&bytes[end - len..end])
    };
    let split = |field: u64, len: usize| {
        let bits = 8 * len - 2;
        ((field >> bits) as usize + 1, field % (1 << bits))
    };
    packet.number = field(number_len);
    if packet.is_extended() {
        let stream_len;
        (stream_len, packet.number) = split(packet.number, number_len);
        (packet.offset_len, packet.stream) = split(field(stream_len), stream_len);
        packet.offset = field(packet.offset_len);
    }
    let ((header, body), (key, nonce)) = (bytes.split_at_mut(end), keys.aead(packet));
    let payload = key.open_in_place(nonce, aead::Aad::from(header), body);
    packet.payload = payload.ok()?.to_vec();
    Some(())
}
