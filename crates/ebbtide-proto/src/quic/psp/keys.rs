//! The associations of a connection, which come in sets.
//!
//! A new set replaces the one before. The sender starts with the first key, and takes another when
//! one wears out or it sends on another route, so that SPIs and IVs do not link the two. The
//! receiver answers the use of any but the first with a new set, as it does a rotation.

use std::collections::VecDeque;
use std::time::Instant;

use zeroize::Zeroizing;

use crate::Addresses;
use crate::error::{Code, TransportError};
use crate::limits::{PSP_KEY_SETS, PSP_KEYS_PER_SET, SENT_PACKETS};
use crate::path::route::Route;
use crate::psp::{Association, Device, Sealer, Spi, Version};
use crate::wire::psp::{Format, Template};

/// The SPIs that we have issued. Their keys are kept only until the peer has them.
#[derive(Default)]
pub(crate) struct ReceiveKeys {
    /// The newest last.
    sets: VecDeque<Set>,
    /// How many sets there have been; the newest has this sequence number.
    pub(crate) issued: u64,
    /// The newest set as it goes in its frame, until that is acknowledged.
    unacknowledged: Option<Zeroizing<Vec<u8>>>,
    pub(crate) due: bool,
    pub(crate) wanted: bool,
    pub(crate) renew_at: Option<Instant>,
}

struct Set {
    spis: [Spi; PSP_KEYS_PER_SET],
    generation: u64,
}

impl Set {
    fn is_evicted(&self, generation: u64) -> bool {
        generation >= self.generation + 2
    }
}

impl ReceiveKeys {
    /// Issues a set if one is needed, and returns whether it did.
    pub(crate) fn renew(&mut self, now: Instant, device: &dyn Device, version: Version) -> bool {
        let epoch = device.advance(now);
        let generation = epoch.generation;
        self.renew_at = epoch.ends;
        let is_current = (self.sets.back()).is_some_and(|set| set.generation == generation);
        if is_current && !(self.wanted && self.is_acknowledged()) {
            return false;
        }
        let associations: [_; PSP_KEYS_PER_SET] = std::array::from_fn(|_| device.issue(version));
        let parts = associations.each_ref().map(Association::to_bytes);
        self.unacknowledged = Some(parts.each_ref().map(|part| &part[..]).concat().into());
        self.sets.retain(|set| !set.is_evicted(generation));
        if self.sets.len() == PSP_KEY_SETS {
            self.sets.pop_front();
        }
        let spis = associations.each_ref().map(Association::spi);
        self.sets.push_back(Set { spis, generation });
        (self.issued, self.due, self.wanted) = (self.issued + 1, true, false);
        true
    }

    pub(crate) fn spis(&self) -> impl Iterator<Item = Spi> {
        self.sets.iter().flat_map(|set| set.spis)
    }

    /// Whether `spi` is ours still. Once evicted, it may be issued to another connection.
    pub(crate) fn owns(&self, spi: Spi, generation: u64) -> bool {
        let mut live = self.sets.iter().filter(|set| !set.is_evicted(generation));
        live.any(|set| set.spis.contains(&spi))
    }

    /// An authentic packet has come under `spi`.
    #[inline]
    pub(crate) fn on_used(&mut self, spi: Spi) {
        self.wanted |= (self.sets.back()).is_some_and(|set| set.spis[1..].contains(&spi));
    }

    pub(crate) fn is_acknowledged(&self) -> bool {
        self.issued > 0 && self.unacknowledged.is_none()
    }

    /// The body of the frame to send, if one is due.
    pub(crate) fn frame(&self) -> Option<&[u8]> {
        Some(self.unacknowledged.as_ref().filter(|_| self.due)?)
    }

    pub(crate) fn on_acked(&mut self, sequence: u64) {
        if sequence == self.issued {
            (self.unacknowledged, self.due) = (None, false);
        }
    }

    pub(crate) fn on_lost(&mut self, sequence: u64) {
        self.due |= sequence == self.issued && self.unacknowledged.is_some();
    }
}

/// The newest set that the peer has issued.
#[derive(Default)]
pub(crate) struct SendKeys {
    sequence: u64,
    keys: Vec<SendKey>,
    /// The key and headers of the packets that are being built.
    selected: Option<(usize, Template)>,
}

struct SendKey {
    sealer: Box<dyn Sealer>,
    version: Version,
    spi: Spi,
    /// The addresses and the connection ID that it has been seen with.
    route: Option<(Addresses, u64)>,
    packets: u64,
    retired: bool,
}

impl SendKeys {
    pub(crate) fn is_ready(&self) -> bool {
        !self.keys.is_empty()
    }

    pub(crate) fn on_frame(
        &mut self,
        device: &dyn Device,
        sequence: u64,
        mut body: &[u8],
    ) -> Result<(), TransportError> {
        let malformed = || Code::FRAME_ENCODING_ERROR.because("malformed PSP keys");
        let mut set = Vec::<Association>::with_capacity(PSP_KEYS_PER_SET);
        for _ in 0..PSP_KEYS_PER_SET {
            let association = Association::take(&mut body).ok_or_else(malformed)?;
            if !association.version().encrypts() {
                return Err(Code::PROTOCOL_VIOLATION.because("a PSP key that does not encrypt"));
            }
            set.push(association);
        }
        if !body.is_empty() {
            return Err(malformed());
        }
        // Taking a set twice would repeat its IVs.
        if sequence > self.sequence {
            let keys = set.into_iter().map(|association| SendKey {
                version: association.version(),
                spi: association.spi(),
                sealer: device.sealer(association),
                route: None,
                packets: 0,
                retired: false,
            });
            (self.sequence, self.keys, self.selected) = (sequence, keys.collect(), None);
        }
        Ok(())
    }

    /// Picks the key for the next packets on `route`. With no spare left, one in use must do.
    pub(crate) fn select(&mut self, route: &Route, clear: bool, interval: u64) -> Option<Format> {
        let name = Some((route.addresses, route.remote_id.sequence));
        let is_fresh = |key: &SendKey| !key.retired && key.packets < interval.min(key.limit() / 2);
        let own = self.keys.iter().rposition(|key| key.route == name);
        let at = (own.filter(|at| is_fresh(&self.keys[*at])))
            .or_else(|| self.keys.iter().position(|key| key.route.is_none()))
            .or(own)
            .or(self.keys.len().checked_sub(1))?;
        let (key, id) = (&mut self.keys[at], &route.remote_id.id);
        key.route = key.route.or(name);
        let id_len = id.len();
        let format = Format { id_len, clear };
        let header = format.header(key.version, key.spi);
        self.selected = Some((at, Template::new(format, &header, route.addresses, id)));
        Some(format)
    }

    /// What was selected last, and its count of packets.
    #[inline]
    pub(crate) fn selected(&mut self) -> (&Template, &mut dyn Sealer, &mut u64) {
        let (at, template) = self.selected.as_ref().expect("a packet has been started");
        let key = &mut self.keys[*at];
        (template, &mut *key.sealer, &mut key.packets)
    }

    /// Moves on from the keys in use.
    pub(crate) fn retire(&mut self) {
        for key in &mut self.keys {
            key.retired = key.route.is_some();
        }
    }

    /// Fails while every key can still protect a whole flight, and the close after it.
    pub(crate) fn check_usage(&self) -> Result<(), TransportError> {
        let is_spent = |key: &SendKey| key.packets + 2 * SENT_PACKETS as u64 > key.limit();
        match self.keys.iter().any(is_spent) {
            true => Err(Code::AEAD_LIMIT_REACHED.because("the peer issued no PSP keys in time")),
            false => Ok(()),
        }
    }
}

impl SendKey {
    fn limit(&self) -> u64 {
        self.version.cipher().confidentiality_limit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::ids::RemoteId;
    use crate::psp::MasterKeys;

    fn issue(device: &MasterKeys, version: Version) -> Vec<u8> {
        let mut keys = ReceiveKeys::default();
        keys.renew(Instant::now(), device, version);
        keys.frame().unwrap().to_vec()
    }

    fn route() -> Route {
        let local = "192.0.2.1:1000".parse().unwrap();
        let remote = local;
        Route::new(Addresses { local, remote }, RemoteId::default(), true)
    }

    #[test]
    fn a_peer_that_issues_no_more_keys_ends_the_connection_before_the_last_wears_out() {
        let (device, mut keys) = (MasterKeys::random(), SendKeys::default());
        let set = issue(&device, Version::Aes128Gcm);
        keys.on_frame(&device, 1, &set).unwrap();
        for at in 0..PSP_KEYS_PER_SET {
            keys.select(&route(), false, u64::MAX).unwrap();
            assert_eq!(keys.selected.unwrap().0, at);
            *keys.selected().2 = 1 << 22;
        }
        assert_eq!(keys.check_usage(), Ok(()));
        // A copy of the frame must not start the count, or the IVs, afresh.
        keys.on_frame(&device, 1, &set).unwrap();
        keys.select(&route(), false, u64::MAX).unwrap();
        *keys.selected().2 += (1 << 22) - 1024;
        let code = keys.check_usage().unwrap_err().code();
        assert_eq!(code, Code::AEAD_LIMIT_REACHED);
    }

    #[test]
    fn keys_that_are_malformed_or_do_not_encrypt_are_refused() {
        let (device, mut keys) = (MasterKeys::random(), SendKeys::default());
        let mut code = |body: &[u8]| keys.on_frame(&device, 1, body).unwrap_err().code();
        let set = issue(&device, Version::Aes256Gcm);
        for len in 0..set.len() {
            assert_eq!(code(&set[..len]), Code::FRAME_ENCODING_ERROR);
        }
        assert_eq!(code(&set.repeat(2)), Code::FRAME_ENCODING_ERROR);
        let set = issue(&device, Version::Aes128Gmac);
        assert_eq!(code(&set), Code::PROTOCOL_VIOLATION);
    }

    #[test]
    fn only_the_newest_sets_are_kept() {
        let (device, mut keys) = (MasterKeys::random(), ReceiveKeys::default());
        for sequence in 1..10 {
            assert!(keys.renew(Instant::now(), &device, Version::Aes128Gcm));
            keys.wanted = true;
            assert!(!keys.renew(Instant::now(), &device, Version::Aes128Gcm));
            keys.on_acked(sequence);
        }
        assert_eq!(keys.spis().count(), PSP_KEY_SETS * PSP_KEYS_PER_SET);
    }
}
