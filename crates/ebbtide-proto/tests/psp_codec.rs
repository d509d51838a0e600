//! The PSP codec on its own: Google's known answers, and each feature of the format.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ebbtide_proto::psp::{
    Association, Device, Header, MasterKeys, Mode, NextHeader, OVERHEAD, PORT, Reason, Receiver,
    ReplayWindow, Sampling, SealError, Sender, Spi, Version,
};
use serde_json::Value;

const VERSIONS: [Version; 4] = [
    Version::Aes128Gcm,
    Version::Aes256Gcm,
    Version::Aes128Gmac,
    Version::Aes256Gmac,
];
/// RFC 3692's, for experiments.
const ANY: NextHeader = NextHeader(253);
const DATAGRAM: &[u8] = b"\x00\x01\x00\x02\x00\x0d\x00\x00hello";

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn number(value: &Value) -> u64 {
    let hex = || u64::from_str_radix(value.as_str().unwrap(), 16).unwrap();
    value.as_u64().unwrap_or_else(hex)
}

fn vectors() -> (Value, Arc<MasterKeys>) {
    let vectors: Value = serde_json::from_str(include_str!("../testdata/psp.json")).unwrap();
    let [first, second] = [0, 1].map(|at| bytes(&vectors["master_keys"][at]).try_into().unwrap());
    (vectors, Arc::new(MasterKeys::from_keys(&first, &second)))
}

fn association_of(case: &Value, keys: &MasterKeys) -> Association {
    let version = Version::from_number(number(&case["version"]) as u8).unwrap();
    let spi = Spi::new(number(&case["spi"]) as u32).unwrap();
    let association = keys.derive(version, spi).unwrap();
    assert_eq!(association.key(), bytes(&case["key"]));
    association
}

/// A sender whose next packet is the case's.
fn sender_of(case: &Value, keys: &MasterKeys) -> Sender {
    let mut sender = Sender::new(keys, association_of(case, keys));
    for _ in 1..number(&case["iv"]) {
        seal(&mut sender, ANY, b"");
    }
    sender
        .crypt_offset(number(&case["crypt_offset"]) as u8)
        .cookie(case["cookie"].is_string().then(|| number(&case["cookie"])));
    sender
}

fn pair(version: Version) -> (Arc<MasterKeys>, Sender, Receiver) {
    let keys = Arc::new(MasterKeys::random());
    let association = Association::from_bytes(&keys.issue(version).to_bytes()).unwrap();
    let sender = Sender::new(&MasterKeys::random(), association);
    (keys.clone(), sender, Receiver::new(keys))
}

fn try_seal(sender: &mut Sender, next: NextHeader, payload: &[u8]) -> Result<Vec<u8>, SealError> {
    let mut out = vec![0xaa; 2000];
    let len = sender.seal(Instant::now(), next, payload, &mut out)?;
    Ok(out[..len].to_vec())
}

fn seal(sender: &mut Sender, next: NextHeader, payload: &[u8]) -> Vec<u8> {
    try_seal(sender, next, payload).unwrap()
}

fn reason(receiver: &mut Receiver, packet: &[u8]) -> Option<Reason> {
    let rejected = receiver.open(&mut packet.to_vec()).err();
    rejected.map(|rejected| rejected.reason)
}

#[test]
fn keys_derive_as_googles_do() {
    let (vectors, keys) = vectors();
    let cases = vectors["derived_keys"].as_array().unwrap();
    let derived = cases.iter().map(|case| association_of(case, &keys));
    assert_eq!(derived.collect::<Vec<_>>().len(), 4);
}

#[test]
fn googles_packets_seal_and_open_byte_for_byte() {
    let (vectors, keys) = vectors();
    let mut receiver = Receiver::new(keys.clone());
    for case in vectors["packets"].as_array().unwrap() {
        let (inner, mut packet) = (bytes(&case["inner"]), bytes(&case["psp"]));
        let next = NextHeader(number(&case["next_header"]) as u8);
        assert_eq!(seal(&mut sender_of(case, &keys), next, &inner), packet);

        let opened = receiver.open(&mut packet).unwrap();
        assert_eq!(
            (opened.payload, opened.header.next_header),
            (&inner[..], next)
        );
        assert_eq!(u64::from(opened.header.spi.get()), number(&case["spi"]));
        assert_eq!(opened.header.iv, number(&case["iv"]));
        assert_eq!(opened.cookie.is_some(), case["cookie"].is_string());
    }
    assert_eq!(receiver.counters().packets_received, 10);
}

#[test]
fn googles_ip_packets_encapsulate_and_decapsulate_byte_for_byte() {
    let (vectors, keys) = vectors();
    let mut receiver = Receiver::new(keys.clone());
    for case in vectors["packets"].as_array().unwrap() {
        let clear = bytes(&case["clear_ip_packet"]);
        let tunnel = |source: &str, destination: &str| Mode::Tunnel {
            source: source.parse().unwrap(),
            destination: destination.parse().unwrap(),
        };
        let mode = match (case["mode"].as_str().unwrap(), number(&case["ip_version"])) {
            ("transport", _) => Mode::Transport,
            (_, 4) => tunnel("192.0.2.1", "192.0.2.2"),
            _ => tunnel("2001:db8::1", "2001:db8::2"),
        };
        let mut out = [0xaa; 200];
        let len = sender_of(case, &keys).encapsulate(Instant::now(), mode, PORT, &clear, &mut out);
        let packet = &mut out[..len.unwrap()];
        assert_eq!(packet, bytes(&case["encrypted_ip_packet"]));
        assert_eq!(receiver.decapsulate(packet).unwrap().payload, clear);
    }
    assert_eq!(receiver.counters().packets_received, 10);
}

#[test]
fn damaged_ip_packets_are_refused_in_both_directions() {
    let (vectors, keys) = vectors();
    let mut receiver = Receiver::new(keys.clone());
    let mut rng = fastrand::Rng::with_seed(1);
    for case in vectors["packets"].as_array().unwrap() {
        let [clear, sealed] =
            ["clear_ip_packet", "encrypted_ip_packet"].map(|key| bytes(&case[key]));
        let mut sender = sender_of(case, &keys);
        let mut wrap = |mode, packet: &[u8], room| {
            sender.encapsulate(Instant::now(), mode, PORT, packet, &mut vec![0; room])
        };
        for len in 0..clear.len() {
            assert_eq!(
                wrap(Mode::Transport, &clear[..len], 200),
                Err(SealError::NotIp)
            );
            assert_eq!(wrap(Mode::Transport, &clear, len), Err(SealError::TooLarge));
            assert!(receiver.decapsulate(&mut sealed[..len].to_vec()).is_err());
        }
        let mixed = Mode::Tunnel {
            source: IpAddr::from([0; 4]),
            destination: IpAddr::from([0; 16]),
        };
        assert_eq!(wrap(mixed, &clear, 200), Err(SealError::NotIp));
        // The outer headers are not authenticated, but what is inside them stays whole.
        for _ in 0..500 {
            let mut packet = sealed.clone();
            packet[rng.usize(..sealed.len())] = rng.u8(..);
            if let Ok(opened) = receiver.decapsulate(&mut packet) {
                assert!(opened.payload.ends_with(&bytes(&case["inner"])));
            }
        }
    }
}

#[test]
fn a_datagram_of_another_length_than_it_states_is_refused_rather_than_cut() {
    let (_, mut sender, mut receiver) = pair(Version::Aes128Gcm);
    let tunnel = Mode::Tunnel {
        source: IpAddr::from([1; 4]),
        destination: IpAddr::from([2; 4]),
    };
    let v4 = [&[0x45, 0, 0, 33, 0, 0, 0, 0, 64, 17][..], &[0; 10]].concat();
    let v6 = [&[0x60, 0, 0, 0, 0, 13, 17, 64][..], &[0; 32]].concat();
    for header in [v4, v6] {
        for stated in [0, 7, 8, 12, 13, 14] {
            let (mut packet, mut out) = ([&header, DATAGRAM].concat(), [0; 200]);
            packet[header.len() + 5] = stated;
            let now = Instant::now();
            let sent = sender.encapsulate(now, Mode::Transport, PORT, &packet, &mut out);
            assert_eq!(sent.err(), (stated != 13).then_some(SealError::NotIp));

            let sent = sender.encapsulate(now, tunnel, PORT, &packet, &mut out);
            let opened = receiver.decapsulate(&mut out[..sent.unwrap()]);
            assert_eq!(opened.unwrap().payload, packet);
        }
    }
}

#[test]
fn every_version_offset_and_cookie_hides_what_it_should() {
    let payload: Vec<u8> = (0..=255).collect();
    for version in VERSIONS {
        let (_, mut sender, mut receiver) = pair(version);
        for (offset, cookie) in (0..64).flat_map(|at| [(at, None), (at, Some(0x0123_4567_89ab))]) {
            let mut packet = seal(sender.crypt_offset(offset).cookie(cookie), ANY, &payload);
            let plain = [
                cookie.map_or(vec![], |c| c.to_be_bytes().to_vec()),
                payload.clone(),
            ]
            .concat();
            assert_eq!(packet.len(), plain.len() + OVERHEAD);
            let clear = if version.encrypts() {
                4 * usize::from(offset)
            } else {
                plain.len()
            };
            assert_eq!(packet[16..][..clear], plain[..clear]);
            assert!(clear == plain.len() || packet[16 + clear..][..4] != plain[clear..][..4]);
            let opened = receiver.open(&mut packet).unwrap();
            assert_eq!((opened.payload, opened.cookie), (&payload[..], cookie));
            assert_eq!(opened.header.version, version);
        }
        let (sent, received) = (sender.counters(), receiver.counters());
        assert_eq!((sent.packets_sent, sent.bytes_sent), (128, 128 * 260));
        assert_eq!(
            (received.packets_received, received.bytes_received),
            (128, 128 * 260)
        );
    }
}

#[test]
fn an_authenticate_only_packet_is_gmac_over_all_of_it() {
    use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
    let (keys, mut sender, _) = pair(Version::Aes128Gmac);
    let packet = seal(&mut sender, ANY, b"hello");
    let spi = Header::read(&packet).unwrap().spi;
    let [ours, gcm] =
        [Version::Aes128Gmac, Version::Aes128Gcm].map(|v| keys.derive(v, spi).unwrap());
    assert_ne!(ours.key(), gcm.key());
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, ours.key()).unwrap());
    let nonce = Nonce::try_assume_unique_for_key(&packet[4..16]).unwrap();
    let tag = key.seal_in_place_separate_tag(nonce, Aad::from(&packet[..21]), &mut []);
    assert_eq!(tag.unwrap().as_ref(), &packet[21..]);
}

#[test]
fn any_flipped_bit_or_lost_byte_is_rejected_and_counted() {
    for version in VERSIONS {
        let (_, mut sender, mut receiver) = pair(version);
        let packet = seal(
            sender.crypt_offset(3).cookie(Some(7)),
            NextHeader::UDP,
            DATAGRAM,
        );
        for bit in 0..8 * packet.len() {
            let mut damaged = packet.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(reason(&mut receiver, &damaged).is_some(), "bit {bit}");
        }
        for len in 0..packet.len() {
            assert!(
                reason(&mut receiver, &packet[..len]).is_some(),
                "{len} bytes"
            );
        }
        let counters = receiver.counters();
        assert_eq!(counters.rejected(), 9 * packet.len() as u64);
        assert_eq!(counters.packets_received, 0);
        assert_eq!(reason(&mut receiver, &packet), None);
    }
}

#[test]
fn a_rejection_says_why_and_names_the_packet() {
    let (_, mut sender, mut receiver) = pair(Version::Aes128Gcm);
    let packet = seal(&mut sender, ANY, b"hello");
    for (at, value, expected) in [
        (1, 0, Reason::Malformed),
        (1, 9, Reason::Truncated),
        (2, 2, Reason::Truncated),
        (3, 0x00, Reason::Malformed),
        (3, 0x03, Reason::Malformed),
        (3, 0x11, Reason::WrongVersion(4)),
        (4, packet[4] | 0x80, Reason::UnknownSpi),
        (20, !packet[20], Reason::Forged),
    ] {
        let mut damaged = packet.clone();
        damaged[at] = value;
        assert_eq!(reason(&mut receiver, &damaged), Some(expected), "byte {at}");
    }
    let counters = receiver.counters();
    assert_eq!(
        (counters.framing_errors, counters.authentication_failures),
        (5, 1)
    );
    assert_eq!(
        (
            counters.other_errors,
            counters.wrong_version,
            counters.unknown_spi
        ),
        (2, 1, 1)
    );
    let rejected = receiver.open(&mut packet[..20].to_vec()).unwrap_err();
    assert_eq!(rejected.header, Header::read(&packet).ok());
    assert_eq!([Spi::new(0), Spi::new(1 << 31)], [None, None]);
}

#[test]
fn an_association_outlives_one_rotation_but_not_two() {
    for cache in [0, 8] {
        let hour = Duration::from_secs(3600);
        let keys = Arc::new(
            MasterKeys::random()
                .cache_size(cache)
                .rotation_interval(Some(hour)),
        );
        let (start, mut receiver) = (Instant::now(), Receiver::new(keys.clone()));
        let issue = || {
            seal(
                &mut Sender::new(&*keys, keys.issue(Version::Aes256Gcm)),
                ANY,
                b"",
            )
        };
        assert_eq!(keys.advance(start).ends, Some(start + hour));
        let old = issue();
        assert_eq!(keys.advance(start + hour / 2).generation, 0);
        assert_eq!(keys.advance(start + 5 * hour).generation, 1);
        let new = issue();
        assert_eq!([old[4] >> 7, new[4] >> 7], [0, 1]);
        assert_eq!([&old, &new].map(|p| reason(&mut receiver, p)), [None, None]);
        keys.rotate();
        assert_eq!(
            [&old, &new].map(|p| reason(&mut receiver, p)),
            [Some(Reason::Forged), None]
        );
        assert_eq!(receiver.counters().rotations, 2);
    }
}

#[test]
fn no_spi_comes_twice() {
    let keys = MasterKeys::random();
    let spis: HashSet<_> = (0..200_000)
        .map(|_| keys.issue(Version::Aes128Gcm).spi())
        .collect();
    assert_eq!((spis.len(), keys.generation()), (200_000, 0));
}

#[test]
fn each_limit_ends_an_association_after_a_warning() {
    let (start, second) = (Instant::now(), Duration::from_secs(1));
    for limit in 0..3 {
        let (_, mut sender, _) = pair(Version::Aes128Gcm);
        match limit {
            0 => sender.max_packets(4),
            1 => sender.max_bytes(40),
            _ => sender.lifetime(start, 4 * second),
        };
        for sent in 0..5 {
            let now = start + sent * second;
            assert_eq!(sender.is_worn(now), sent >= 2);
            let expected = if sent < 4 {
                Ok(42)
            } else {
                Err(SealError::Expired)
            };
            assert_eq!(sender.seal(now, ANY, &[0; 10], &mut [0; 42]), expected);
        }
        assert_eq!(sender.counters().send_errors, 1);
    }
}

#[test]
fn padding_hides_a_length_and_comes_off_again() {
    let (_, mut sender, mut receiver) = pair(Version::Aes128Gcm);
    sender.pad_to(100);
    for (next, payload) in [(NextHeader::UDP, DATAGRAM), (NextHeader::NONE, &b""[..])] {
        let mut packet = seal(&mut sender, next, payload);
        assert_eq!(packet.len(), 100 + OVERHEAD);
        let opened = receiver.open(&mut packet).unwrap();
        assert_eq!(opened.unpadded(), Some(payload));
        assert!(
            opened.payload[payload.len()..]
                .iter()
                .all(|byte| *byte == 0)
        );
    }
    assert_eq!(
        try_seal(&mut sender, NextHeader::TCP, DATAGRAM),
        Err(SealError::CannotPad)
    );
    assert_eq!(
        try_seal(&mut sender, NextHeader::UDP, &DATAGRAM[..9]),
        Err(SealError::CannotPad)
    );
    let mut short = seal(sender.pad_to(0), NextHeader::UDP, &DATAGRAM[..9]);
    assert_eq!(receiver.open(&mut short).unwrap().unpadded(), None);
    assert_eq!(
        try_seal(sender.pad_to(usize::MAX), ANY, b""),
        Err(SealError::TooLarge)
    );
}

#[test]
fn a_crypt_offset_must_fit_its_field_and_its_packet() {
    let (_, mut sender, _) = pair(Version::Aes128Gcm);
    for (offset, len) in [(64, 1000), (2, 7)] {
        let sealed = try_seal(sender.crypt_offset(offset), ANY, &vec![0; len]);
        assert_eq!(sealed, Err(SealError::CryptOffset));
    }
}

#[test]
fn sampled_packets_reach_the_sampler_and_some_no_further() {
    let (_, mut sender, mut receiver) = pair(Version::Aes128Gcm);
    let sampled = Arc::new(Mutex::new(Vec::new()));
    let sink = sampled.clone();
    receiver.sampler(move |opened| sink.lock().unwrap().push(opened.header.iv));
    for (sampling, flags, expected) in [
        (Sampling::Off, 0x01, None),
        (Sampling::Sample, 0x81, None),
        (Sampling::SampleAndDrop, 0xc1, Some(Reason::Sampled)),
    ] {
        let packet = seal(sender.sampling(sampling), ANY, b"hello");
        assert_eq!(
            (packet[3], reason(&mut receiver, &packet)),
            (flags, expected)
        );
    }
    assert_eq!(*sampled.lock().unwrap(), [2, 3]);
    assert_eq!(receiver.counters().rejected(), 0);
}

#[test]
fn the_replay_window_agrees_with_a_set() {
    const WINDOW: u64 = 8128;
    let mut rng = fastrand::Rng::with_seed(2);
    let (mut window, mut seen, mut highest) = (ReplayWindow::default(), HashSet::new(), 0u64);
    for _ in 0..100_000 {
        let iv = match rng.u16(..1000) {
            0 => highest + rng.u64(..3 * WINDOW),
            1..500 => highest + rng.u64(..4),
            500..600 => highest.saturating_sub(WINDOW - 2 + rng.u64(..5)),
            _ => highest.saturating_sub(rng.u64(..WINDOW + 200)),
        };
        assert_eq!(
            window.accept(iv),
            iv + WINDOW >= highest && seen.insert(iv),
            "{iv}"
        );
        highest = highest.max(iv);
    }
    assert!(window.accept(u64::MAX) && !window.accept(u64::MAX) && !window.accept(highest + 1));
}

#[test]
fn secrets_stay_out_of_debug_output_and_bad_ones_are_refused() {
    let association =
        Association::new(Version::Aes128Gcm, Spi::new(1).unwrap(), &[0xee; 16]).unwrap();
    assert!(!format!("{association:x?}").contains("ee"));
    let bytes = association.to_bytes();
    assert!((0..bytes.len()).all(|len| Association::from_bytes(&bytes[..len]).is_none()));
    assert!(Association::from_bytes(&[&bytes[..], &[0]].concat()).is_none());
}
