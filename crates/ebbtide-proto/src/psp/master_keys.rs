//! A PSP device in software.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Association, Device, Epoch, Opener, Sealer, Spi, Version};
use crate::crypto::psp::{AssociationKey, MasterKey};
use crate::crypto::random;
use crate::limits::PSP_CACHED_KEYS;
use crate::lock;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const LANES: usize = 256;
/// SPIs in a lane. Its first is left out, since that of lane 0 is reserved.
const LANE_LEN: u32 = (1 << 31) / LANES as u32 - 1;

/// Two master keys, and a bounded cache of the keys derived from them: a [`Device`] in software.
///
/// Its memory does not depend on how many associations it has issued. Keys are wiped when they are
/// evicted or dropped.
pub struct MasterKeys {
    interval: Option<Duration>,
    state: Mutex<State>,
}

struct State {
    keys: [Option<MasterKey>; 2],
    /// Its low bit names the active key.
    generation: u64,
    /// When the active key was first seen to be in use.
    since: Option<Instant>,
    spis: Spis,
    /// Each SPI has one place.
    cache: Box<[Option<Cached>]>,
}

struct Cached {
    name: (Version, Spi),
    key: Arc<AssociationKey>,
}

impl MasterKeys {
    /// One random key, and another at each rotation.
    pub fn random() -> Self {
        Self::with([Some(MasterKey::random()), None])
    }

    /// Given keys, of which the first is active: for reading captures, and for tests. Two devices
    /// that [issue](Device::issue) under one key may repeat each other's SPIs, and so their nonces.
    pub fn from_keys(first: &[u8; 32], second: &[u8; 32]) -> Self {
        Self::with([first, second].map(|key| Some(MasterKey::new(key))))
    }

    fn with(keys: [Option<MasterKey>; 2]) -> Self {
        let state = State {
            keys,
            generation: 0,
            since: None,
            spis: Spis::new(),
            cache: Box::default(),
        };
        let device = Self {
            interval: Some(DAY),
            state: Mutex::new(state),
        };
        device.cache_size(PSP_CACHED_KEYS)
    }

    /// How long a key stays active; a day by default, and at least a millisecond. It is evicted
    /// after as long again. With `None`, keys rotate only on request or when SPIs run out.
    pub fn rotation_interval(mut self, interval: Option<Duration>) -> Self {
        self.interval = interval.map(|time| time.clamp(Duration::from_millis(1), 3650 * DAY));
        self
    }

    /// How many derived keys to keep; 1024 by default. With 0, each is derived every time.
    pub fn cache_size(self, keys: usize) -> Self {
        lock(&self.state).cache = (0..keys).map(|_| None).collect();
        self
    }

    /// [Rotates](Device::rotate) to a given key. The caution of [`from_keys`](Self::from_keys) applies.
    pub fn rotate_to(&self, key: &[u8; 32]) {
        lock(&self.state).rotate(MasterKey::new(key));
    }

    /// The association that an SPI stands for, unless it selects a master key that is missing.
    pub fn derive(&self, version: Version, spi: Spi) -> Option<Association> {
        lock(&self.state).derive(version, spi)
    }
}

impl State {
    fn active(&self) -> usize {
        (self.generation & 1) as usize
    }

    fn derive(&self, version: Version, spi: Spi) -> Option<Association> {
        Some(self.keys[spi.master_key()].as_ref()?.derive(version, spi))
    }

    fn rotate(&mut self, key: MasterKey) {
        self.generation += 1;
        let active = self.active();
        self.keys[active] = Some(key);
        (self.since, self.spis) = (None, Spis::new());
        for place in &mut self.cache {
            place.take_if(|cached| cached.name.1.master_key() == active);
        }
    }
}

impl Device for MasterKeys {
    fn issue(&self, version: Version) -> Association {
        let mut state = lock(&self.state);
        loop {
            let top = (state.active() as u32) << 31;
            let spi = state.spis.next().and_then(|low| Spi::new(top | low));
            match spi.and_then(|spi| state.derive(version, spi)) {
                Some(association) => return association,
                None => state.rotate(MasterKey::random()),
            }
        }
    }

    fn advance(&self, now: Instant) -> Epoch {
        let mut state = lock(&self.state);
        let since = *state.since.get_or_insert(now);
        let mut ends = self.interval.map(|interval| since + interval);
        // However late this is, one rotation: a second would evict keys with no warning.
        if ends.is_some_and(|at| at <= now) {
            state.rotate(MasterKey::random());
            state.since = Some(now);
            ends = self.interval.map(|interval| now + interval);
        }
        Epoch::new(state.generation, ends)
    }

    fn rotate(&self) {
        lock(&self.state).rotate(MasterKey::random());
    }

    fn generation(&self) -> u64 {
        lock(&self.state).generation
    }

    fn opener(&self, version: Version, spi: Spi) -> Option<Arc<dyn Opener>> {
        let mut state = lock(&self.state);
        let hash = u64::from(spi.get().wrapping_mul(0x9e37_79b9));
        let (name, at) = (
            (version, spi),
            ((hash * state.cache.len() as u64) >> 32) as usize,
        );
        if let Some(Some(cached)) = state.cache.get(at)
            && cached.name == name
        {
            return Some(cached.key.clone());
        }
        let key = Arc::new(AssociationKey::new(&state.derive(version, spi)?));
        if let Some(place) = state.cache.get_mut(at) {
            let key = key.clone();
            *place = Some(Cached { name, key });
        }
        Some(key)
    }

    fn sealer(&self, association: Association) -> Box<dyn Sealer> {
        Box::new(AssociationKey::new(&association))
    }
}

impl fmt::Debug for MasterKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MasterKeys")
            .field("generation", &self.generation())
            .finish_non_exhaustive()
    }
}

/// Hands out each 31-bit number at most once. They come from counters that are picked at random,
/// because consecutive SPIs would show an observer which belong to one peer.
struct Spis {
    /// Where each lane starts, and how many it has given.
    lanes: Box<[(u32, u32); LANES]>,
}

impl Spis {
    fn new() -> Self {
        let starts = random::<{ 4 * LANES }>();
        let start = |lane: usize| u32::from_le_bytes(starts.as_chunks().0[lane]) % LANE_LEN;
        Self {
            lanes: Box::new(std::array::from_fn(|lane| (start(lane), 0))),
        }
    }

    /// `None` once a lane is spent, by when the others nearly are.
    fn next(&mut self) -> Option<u32> {
        let [lane] = random();
        let (start, given) = &mut self.lanes[usize::from(lane)];
        (*given < LANE_LEN).then(|| {
            *given += 1;
            u32::from(lane) * (LANE_LEN + 1) + 1 + (*start + *given) % LANE_LEN
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_out_of_spis_rotates() {
        let device = MasterKeys::random();
        lock(&device.state).spis.lanes.fill((7, LANE_LEN - 1));
        let spis = (0..=LANES).map(|_| device.issue(Version::Aes128Gcm).spi());
        let mut spis: Vec<_> = spis.collect();
        assert_eq!((spis[0].master_key(), spis[LANES].master_key()), (0, 1));
        assert_eq!(device.generation(), 1);
        spis.sort();
        spis.dedup();
        assert_eq!(spis.len(), LANES + 1);
    }

    #[test]
    fn the_cache_is_bounded_and_forgets_evicted_keys() {
        let device = MasterKeys::random();
        let cached = || lock(&device.state).cache.iter().flatten().count();
        for spi in (1..20_000).filter_map(Spi::new) {
            device.opener(Version::Aes128Gcm, spi).unwrap();
        }
        assert_eq!(cached(), PSP_CACHED_KEYS);
        device.rotate();
        assert_eq!(cached(), PSP_CACHED_KEYS);
        device.rotate();
        assert_eq!(cached(), 0);
    }
}
