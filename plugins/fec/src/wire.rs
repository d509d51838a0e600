//! The frames. Numbers are big-endian.

pub const REPAIR: u64 = 0xebb7_1dea;
pub const RECOVERED: u64 = 0xebb7_1deb;

/// Copies of packets are bounded, and so must packets be. This fills an Ethernet frame.
pub const MAX_PACKET: usize = 1452;
/// A symbol is a length of two bytes, that many bytes of frames, and then zeros.
pub const SYMBOL: usize = 1440;
/// A path ID of four bytes, and a packet number of eight.
pub const NAME_LEN: usize = 12;
/// What a REPAIR frame needs besides the frames that it protects: its type and length, its header,
/// the symbol's length, and a packet number that may have grown by three bytes.
pub const SPARE_ROOM: usize = 8 + 2 + Repair::LEN + 2 + 3;

/// The host's vector instructions are quickest on whole cache lines.
#[repr(align(32))]
pub struct Aligned<T>(pub T);

/// What comes before the symbol in a REPAIR frame.
#[derive(Clone, Copy)]
pub struct Repair {
    pub path: u64,
    pub newest: u64,
    /// Bit `n` stands for the packet `newest - n`.
    pub mask: u64,
    /// What the coefficients derive from. With 0 they are all 1, which is XOR.
    pub seed: u16,
}

impl Repair {
    pub const LEN: usize = NAME_LEN + 8 + 2;
    pub const NONE: Self = Self {
        path: 0,
        newest: 0,
        mask: 0,
        seed: 0,
    };

    pub fn read(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let (name, rest) = bytes.split_first_chunk()?;
        let (path, newest) = read_name(name);
        let repair = Self {
            path,
            newest,
            mask: u64::from_be_bytes(*rest.first_chunk()?),
            seed: u16::from_be_bytes(*rest.last_chunk()?),
        };
        let reach = repair.mask.checked_ilog2()?;
        (u64::from(reach)..1 << 62)
            .contains(&newest)
            .then_some(repair)
    }

    pub fn write(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..NAME_LEN].copy_from_slice(&write_name(self.path, self.newest));
        bytes[NAME_LEN..][..8].copy_from_slice(&self.mask.to_be_bytes());
        bytes[NAME_LEN + 8..].copy_from_slice(&self.seed.to_be_bytes());
        bytes
    }

    /// The packets that it covers, the newest first.
    pub fn numbers(self) -> impl Iterator<Item = u64> {
        bits(self.mask).map(move |bit| self.newest - u64::from(bit))
    }

    /// A packet's coefficient, which is never 0. The hash is SplitMix64's finaliser.
    pub fn coefficient(&self, number: u64) -> u8 {
        if self.seed == 0 {
            return 1;
        }
        let x = number << 16 | u64::from(self.seed);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((x >> 56) as u8).max(1)
    }
}

pub fn read_name(name: &[u8; NAME_LEN]) -> (u64, u64) {
    let [a, b, c, d, number @ ..] = *name;
    let path = u32::from_be_bytes([a, b, c, d]);
    (path.into(), u64::from_be_bytes(number))
}

pub fn write_name(path: u64, number: u64) -> [u8; NAME_LEN] {
    let mut name = [0; NAME_LEN];
    name[..4].copy_from_slice(&(path as u32).to_be_bytes());
    name[4..].copy_from_slice(&number.to_be_bytes());
    name
}

/// The places of the bits that are set, the lowest first.
pub fn bits(mut mask: u64) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(lowest)
    })
}
