//! Packet and header protection with nothing around them, for timing.

use std::fmt;

use super::aead::{Cipher, CryptoBackend};
use super::keys::{Keys, Layout, Suite};
use crate::Version;
use crate::limits::{BASE_MTU, MAX_BATCH_BYTES};
use crate::wire::header::TAG_LEN;
use crate::wire::protected::Mask;

const HEADER_LEN: usize = 16;
/// A STREAM frame's fields.
const FIELDS_LEN: usize = 6;

/// One batch of packets, on which to time the calls that a bulk transfer makes to the cipher.
pub struct Workload {
    keys: Keys,
    size: usize,
    is_reversed: bool,
    /// The stream's bytes, at either end.
    stream: Vec<u8>,
    batch: Vec<u8>,
    masks: Vec<Mask>,
}

impl Workload {
    /// As many packets of `size` bytes as one send carries. The size is at least 1200.
    pub fn new(version: Version, cipher: Cipher, backend: CryptoBackend, size: u16) -> Self {
        let size = usize::from(size.max(BASE_MTU));
        let packets = (MAX_BATCH_BYTES / size).max(1);
        let suite = Suite {
            version,
            cipher,
            backend,
        };
        Self {
            keys: suite.keys(&super::random::<32>()),
            size,
            is_reversed: version.is_reversed(),
            stream: vec![0xeb; packets * size],
            batch: vec![0; packets * size],
            masks: vec![Mask::default(); packets],
        }
    }

    /// How many packets each call handles.
    pub fn packets(&self) -> usize {
        self.masks.len()
    }

    /// Encrypts from the stream's bytes into the packets.
    pub fn seal(&mut self) {
        let data = self.stream.chunks(self.payload_len() - FIELDS_LEN);
        for (number, (packet, data)) in (0u64..).zip(self.batch.chunks_mut(self.size).zip(data)) {
            let key = &self.keys.packet;
            if self.is_reversed {
                key.seal_from(number.into(), packet, HEADER_LEN, data);
            } else {
                packet[HEADER_LEN + FIELDS_LEN..][..data.len()].copy_from_slice(data);
                key.seal(number, packet, HEADER_LEN);
            }
        }
    }

    /// Decrypts the packets into one piece. Returns whether all were authentic, as they are straight
    /// after [`seal`](Self::seal).
    pub fn open(&mut self) -> bool {
        let (key, len) = (&self.keys.packet, self.payload_len());
        (0..self.packets()).all(|at| {
            let (number, from, to) = ((at as u64).into(), at * self.size, at * len);
            let header: [u8; HEADER_LEN] = *self.batch[from..].first_chunk().expect("a packet");
            let (body, end) = (from + HEADER_LEN, from + self.size);
            match key.sliding() {
                Some(key) => key.open(number, &header, &mut self.batch[to..end], body - to),
                None => key.out_of_place().is_some_and(|key| {
                    let out = &mut self.stream[to..][..len];
                    key.open(number, &header, &self.batch[body..end], out)
                }),
            }
        })
    }

    /// Computes the packets' masks and applies them, which is the same work at both ends.
    pub fn protect_headers(&mut self) {
        let layout = Layout {
            pn_offset: 9,
            // A standard header ends with a packet number of two bytes.
            header_len: if self.is_reversed { HEADER_LEN } else { 11 },
            extended: self.is_reversed,
        };
        for (packet, mask) in self.batch.chunks(self.size).zip(&mut self.masks) {
            *mask = *layout.sample(packet);
        }
        self.keys.header.masks(&mut self.masks);
        for (packet, mask) in self.batch.chunks_mut(self.size).zip(&self.masks) {
            layout.protect(packet, mask);
        }
    }

    fn payload_len(&self) -> usize {
        self.size - HEADER_LEN - TAG_LEN
    }
}

impl fmt::Debug for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workload")
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
