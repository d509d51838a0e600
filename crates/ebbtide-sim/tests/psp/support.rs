//! Two hosts whose master keys the tests know, and a reader and writer of their packets.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::{aead, cmac};
use ebbtide_proto::psp::{Config, Counters, Device, MasterKeys, Status};
use ebbtide_proto::{EndpointConfig, Side, Version};
use ebbtide_sim::{Conditions, Datagram, Host, Link, Pair, SERVER, Sim, Transfer};

pub(crate) const PSP: SocketAddr = SocketAddr::new(SERVER.ip(), 1000);
pub(crate) const SIDES: [Side; 2] = [Side::Client, Side::Server];
pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// The master key that is active at `side` after so many rotations.
pub(crate) fn master_key(side: Side, generation: u64) -> [u8; 32] {
    [2 * generation as u8 + side as u8 + 1; 32]
}

pub(crate) struct Net {
    pub(crate) sim: Sim,
    pub(crate) devices: [Arc<MasterKeys>; 2],
}

impl Net {
    pub(crate) fn new(version: Version, config: Config, conditions: Conditions) -> Self {
        println!("in {version} with {config:?}");
        let mut sim = Sim::new(version.number().into(), conditions);
        let devices = SIDES.map(|side| MasterKeys::from_keys(&master_key(side, 0), &[0; 32]));
        let devices = devices.map(Arc::new);
        [sim.client, sim.server] = SIDES.map(|side| {
            let mut endpoint = EndpointConfig::default();
            endpoint
                .seed(side as u64)
                .psp_device(devices[side as usize].clone());
            Host::new(endpoint, None, sim.now)
        });
        sim.server.endpoint.add_psp_address(PSP);
        sim.client_config.versions(&[version]);
        sim.transport(|transport| transport.psp(Some(config)));
        Self { sim, devices }
    }

    pub(crate) fn plain() -> Self {
        Self::new(Version::Reverso, Config::default(), Conditions::default())
    }

    /// One for each layout that a packet can have.
    pub(crate) fn all(conditions: Conditions) -> impl Iterator<Item = Self> {
        let layouts = [
            (Version::Reverso, Config::default()),
            (Version::Reverso, *Config::default().clear_header(true)),
            (Version::V1, *Config::default().aes256(false)),
        ];
        (layouts.into_iter()).map(move |(version, config)| Self::new(version, config, conditions))
    }

    /// Connects, and waits until both ends are inside PSP and have nothing more to say.
    #[track_caller]
    pub(crate) fn connect(&mut self) -> Pair {
        let pair = self.sim.connect();
        self.sim
            .run_until(|sim| !statuses(sim, pair).contains(&Status::Pending));
        assert_eq!(statuses(&mut self.sim, pair), [Status::Active; 2]);
        self.sim.run_for(3 * SECOND);
        pair
    }

    pub(crate) fn rotate(&self, side: Side) {
        let device = &self.devices[side as usize];
        device.rotate_to(&master_key(side, device.generation() + 1));
    }

    pub(crate) fn counters(&mut self, pair: Pair, side: Side) -> Counters {
        self.sim.end(pair, side).stats().psp.unwrap()
    }

    /// Moves `bytes` in each direction, and checks them.
    #[track_caller]
    pub(crate) fn exchange(&mut self, pair: Pair, bytes: u64) {
        let [mut up, mut down] = SIDES.map(|side| Transfer::new(pair, side, &[bytes]));
        self.sim.run_until(|sim| up.pump(sim) & down.pump(sim));
    }

    pub(crate) fn link_to(&mut self, side: Side) -> &mut Link {
        match side {
            Side::Client => &mut self.sim.down,
            Side::Server => &mut self.sim.up,
        }
    }

    /// Records the datagrams that set out for `side`.
    pub(crate) fn capture(&mut self, side: Side) -> Rc<RefCell<Vec<Datagram>>> {
        let capture = Rc::<RefCell<Vec<Datagram>>>::default();
        let seen = capture.clone();
        self.link_to(side).tap(move |datagram| {
            seen.borrow_mut().push(datagram.clone());
            true
        });
        capture
    }
}

pub(crate) fn statuses(sim: &mut Sim, pair: Pair) -> [Status; 2] {
    SIDES.map(|side| sim.end(pair, side).psp_status())
}

pub(crate) fn is_psp(datagram: &Datagram) -> bool {
    [datagram.from, datagram.to].contains(&PSP)
}

pub(crate) fn spi(datagram: &Datagram) -> u32 {
    u32::from_be_bytes(datagram.data[4..8].try_into().unwrap())
}

/// A packet's key, nonce and clear length, worked out with none of the product's code.
fn secrets(master: &[u8; 32], packet: &[u8]) -> (aead::LessSafeKey, aead::Nonce, usize) {
    let version = packet[3] >> 2 & 0x0f;
    let cipher = [&aead::AES_128_GCM, &aead::AES_256_GCM][usize::from(version)];
    let master = cmac::Key::new(cmac::AES_256, master).unwrap();
    let (label, bits) = (
        [b'P', b'v', b'0' + version, 0],
        (128u32 << version).to_be_bytes(),
    );
    let block = |counter| {
        let input = [&[0, 0, 0, counter], &label, &packet[4..8], &bits].concat();
        cmac::sign(&master, &input).unwrap().as_ref().to_vec()
    };
    let key: Vec<u8> = (1..=version + 1).flat_map(block).collect();
    (
        aead::LessSafeKey::new(aead::UnboundKey::new(cipher, &key).unwrap()),
        aead::Nonce::try_assume_unique_for_key(&packet[4..16]).unwrap(),
        16 + 4 * usize::from(packet[2]),
    )
}

/// The packet in the clear, without its tag.
pub(crate) fn open(master: &[u8; 32], packet: &[u8]) -> Option<Vec<u8>> {
    let (key, nonce, clear) = secrets(master, packet);
    let (header, mut body) = (&packet[..clear], packet[clear..].to_vec());
    let plain = key.open_in_place(nonce, aead::Aad::from(header), &mut body);
    Some([header, plain.ok()?].concat())
}

pub(crate) fn seal(master: &[u8; 32], plain: &[u8]) -> Vec<u8> {
    let (key, nonce, clear) = secrets(master, plain);
    let (header, mut body) = (&plain[..clear], plain[clear..].to_vec());
    key.seal_in_place_append_tag(nonce, aead::Aad::from(header), &mut body)
        .unwrap();
    [header, &body].concat()
}
