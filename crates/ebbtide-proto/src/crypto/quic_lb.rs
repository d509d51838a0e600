//! Connection IDs that tell a load balancer the server (draft-ietf-quic-load-balancers-22).

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use aes::Aes128;
use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};

use super::{fill_random, random};
use crate::{ConnectionId, ConnectionIdGenerator};

/// The configuration that a balancer routes by addresses alone (§3.2).
const UNROUTABLE: u8 = 0b111;
/// What the server's ID and the nonce may add up to (§5.3).
const MAX_BLOCK: usize = 19;
const MIN_NONCE: usize = 4;

/// Makes connection IDs from which a QUIC-LB load balancer reads this server's ID, so that a
/// connection keeps its server when its addresses change.
///
/// An ID is a byte for the configuration and the length, the server's ID, and a nonce. Without a
/// [key](Self::with_key), anyone can read it, and link a client's addresses by it.
///
/// ```
/// use std::sync::Arc;
/// use ebbtide_proto::{ConnectionIdGenerator, EndpointConfig, QuicLb};
///
/// # let key = [7; 16];
/// let ids = QuicLb::new(0, &[0x00, 0x2a], 8)?.with_key(&key);
/// assert_eq!(ids.server_id_of(&ids.generate()), Some(vec![0x00, 0x2a]));
/// EndpointConfig::default().connection_ids(Arc::new(ids));
/// # Ok::<(), ebbtide_proto::QuicLbError>(())
/// ```
pub struct QuicLb {
    config_id: u8,
    server_id: Vec<u8>,
    nonce_len: usize,
    key: Option<Aes128>,
    /// Under a key, nonces count up from a random one, and none may come twice (§8.6).
    first_nonce: [u8; MAX_BLOCK],
    issued: AtomicU64,
}

/// Settings that QUIC-LB does not allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum QuicLbError {
    /// The configuration's ID is over 6.
    #[error("a configuration's ID is from 0 to 6")]
    ConfigId,
    /// The server's ID or the nonce is too short, or the two are too long.
    #[error("a server's ID takes at least 1 byte, a nonce at least 4, and both at most 19")]
    Length,
}

impl QuicLb {
    /// All but `server_id` is the same for every server, and for the balancer. With a key, a server
    /// that has used up its nonces makes IDs that are routed by address; eight bytes never run out.
    pub fn new(config_id: u8, server_id: &[u8], nonce_len: usize) -> Result<Self, QuicLbError> {
        if config_id >= UNROUTABLE {
            return Err(QuicLbError::ConfigId);
        }
        let room = MAX_BLOCK.saturating_sub(server_id.len());
        if server_id.is_empty() || !(MIN_NONCE..=room).contains(&nonce_len) {
            return Err(QuicLbError::Length);
        }
        Ok(Self {
            config_id,
            server_id: server_id.to_vec(),
            nonce_len,
            key: None,
            first_nonce: random(),
            issued: AtomicU64::new(0),
        })
    }

    /// Encrypts the IDs under a key that the balancer has too.
    #[must_use]
    pub fn with_key(mut self, key: &[u8; 16]) -> Self {
        self.key = Some(Aes128::new(key.into()));
        self
    }

    /// What a balancer does: reads the server's ID from a connection ID, which other bytes may
    /// follow. `None` if it is too short or of another configuration.
    pub fn server_id_of(&self, connection_id: &[u8]) -> Option<Vec<u8>> {
        let (first, block) = connection_id.get(..self.id_len())?.split_first()?;
        let mut block = (first >> 5 == self.config_id).then(|| block.to_vec())?;
        if let Some(key) = &self.key {
            match <&mut [u8; 16]>::try_from(&mut block[..]) {
                Ok(whole) => key.decrypt_block(whole.into()),
                Err(_) => feistel(key, &mut block, [4, 3, 2, 1]),
            }
        }
        block.truncate(self.server_id.len());
        Some(block)
    }

    /// §5.4.
    fn encode(&self, config_id: u8, nonce: &[u8]) -> ConnectionId {
        let mut id = [&[0], &self.server_id[..], nonce].concat();
        id[0] = config_id << 5 | (id.len() - 1) as u8;
        if let Some(key) = &self.key {
            match <&mut [u8; 16]>::try_from(&mut id[1..]) {
                Ok(whole) => key.encrypt_block(whole.into()),
                Err(_) => feistel(key, &mut id[1..], [1, 2, 3, 4]),
            }
        }
        ConnectionId::new(&id).expect("the lengths have been checked")
    }
}

impl ConnectionIdGenerator for QuicLb {
    fn generate(&self) -> ConnectionId {
        let mut nonce = self.first_nonce;
        let nonce = &mut nonce[..self.nonce_len];
        if self.key.is_none() {
            fill_random(nonce);
            return self.encode(self.config_id, nonce);
        }
        let mut carry = u128::from(self.issued.fetch_add(1, Relaxed));
        if self.nonce_len < 8 && carry >> (8 * self.nonce_len) > 0 {
            let mut id = random::<{ 1 + MAX_BLOCK }>();
            id[0] = UNROUTABLE << 5 | (self.id_len() - 1) as u8;
            return ConnectionId::new(&id[..self.id_len()]).expect("the lengths have been checked");
        }
        for byte in nonce.iter_mut().rev() {
            carry += u128::from(*byte);
            (*byte, carry) = (carry as u8, carry >> 8);
        }
        self.encode(self.config_id, nonce)
    }

    fn id_len(&self) -> usize {
        1 + self.server_id.len() + self.nonce_len
    }
}

/// The four passes of §5.4.2, for blocks that are not AES's size. An odd pass changes the right
/// half and an even one the left; the halves of an odd length share their middle byte.
fn feistel(key: &Aes128, block: &mut [u8], passes: [u8; 4]) {
    let (len, half) = (block.len(), block.len().div_ceil(2));
    let left = |at: usize| if at == len - half { 0xf0 } else { 0xff };
    let right = |at: usize| if at == half - 1 { 0x0f } else { 0xff };
    let halves: [(usize, &dyn Fn(usize) -> u8); 2] = [(0, &left), (len - half, &right)];
    for pass in passes {
        let (to, to_mask) = halves[usize::from(pass % 2)];
        let (from, from_mask) = halves[usize::from(1 - pass % 2)];
        let mut pad = [0; 16];
        for (byte, at) in pad.iter_mut().zip(from..from + half) {
            *byte = block[at] & from_mask(at);
        }
        [pad[14], pad[15]] = [len as u8, pass];
        key.encrypt_block((&mut pad).into());
        for (byte, at) in pad.iter().zip(to..to + half) {
            block[at] ^= byte & to_mask(at);
        }
    }
}

impl fmt::Debug for QuicLb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuicLb")
            .field("config_id", &self.config_id)
            .field("server_id", &self.server_id)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// From the draft's §5.4.2.4 and appendix B. Its second plain vector has an odd number of
    /// digits, and its last shows configuration 3 with the first byte of configuration 0.
    #[test]
    fn the_drafts_vectors() {
        const KEY: &str = "8f95f09245765f80256934e50c66207f";
        #[rustfmt::skip]
        let vectors = [
            ("", 0, "c4605e", "4504cc4f", "07c4605e4504cc4f"),
            ("fdf726a9893ec05c0632d3956680baf0", 0, "31441a", "9c69c275", "0767947d29be054a"),
            (KEY, 0, "ed793a", "ee080dbf", "0720b1d07b359d3c"),
            (KEY, 1, "ed793a51d49b8f5fab65", "ee080dbf48", "2fcc381bc74cb4fbad2823a3d1f8fed2"),
            (KEY, 2, "ed793a51d49b8f5f", "ee080dbf48c0d1e5", "504dd2d05a7b0de9b2b9907afb5ecf8cc3"),
            (KEY, 0, "ed793a51d49b8f5fab", "ee080dbf48c0d1e55d", "125779c9cc86beb3a3a4a3ca96fce4bfe0cdbc"),
        ];
        for (key, config, server, nonce, id) in vectors {
            let [key, server, nonce, id] =
                [key, server, nonce, id].map(|it| hex::decode(it).unwrap());
            let mut ids = QuicLb::new(config, &server, nonce.len()).unwrap();
            if let Ok(key) = key.try_into() {
                ids = ids.with_key(&key);
            }
            assert_eq!(*ids.encode(config, &nonce), id);
            assert_eq!(ids.server_id_of(&id), Some(server));
        }
    }

    #[test]
    fn every_allowed_length_decodes_and_never_repeats() {
        for (server_len, nonce_len) in (0..=20).flat_map(|a| (0..=20).map(move |b| (a, b))) {
            let server = vec![0xa5; server_len];
            let allowed = server_len >= 1 && nonce_len >= 4 && server_len + nonce_len <= 19;
            let ids = QuicLb::new(6, &server, nonce_len);
            assert_eq!(
                ids.as_ref().err(),
                (!allowed).then_some(&QuicLbError::Length)
            );
            let Ok(ids) = ids.map(|ids| ids.with_key(&[9; 16])) else {
                continue;
            };
            let made: HashSet<_> = (0..300).map(|_| ids.generate()).collect();
            assert_eq!(made.len(), 300);
            for id in made {
                assert_eq!(ids.server_id_of(&id).as_ref(), Some(&server));
                assert_eq!(ids.server_id_of(&id[..id.len() - 1]), None);
            }
        }
        assert_eq!(QuicLb::new(7, &[1], 4).err(), Some(QuicLbError::ConfigId));
    }

    #[test]
    fn ids_become_unroutable_when_the_nonces_run_out() {
        let ids = QuicLb::new(0, &[1], 4).unwrap().with_key(&[9; 16]);
        ids.issued.store(u32::MAX.into(), Relaxed);
        assert_eq!(ids.server_id_of(&ids.generate()), Some(vec![1]));
        let id = ids.generate();
        assert_eq!((id[0], id.len(), ids.server_id_of(&id)), (0xe5, 6, None));
    }
}
