//! Unreliable datagrams (RFC 9221).

use bytes::Bytes;
use ebbtide_proto::internal::TransportConfigExt;
use ebbtide_proto::{Event, SendDatagramError, Side, Version, WhenFull};
use ebbtide_sim::{Conditions, Pair, Sim, Transfer};

use crate::support::*;

/// Has the client send 1000 bytes of `mark`.
fn send(sim: &mut Sim, pair: Pair, mark: u8, when_full: WhenFull) -> Result<(), SendDatagramError> {
    sim.end(pair, Side::Client)
        .send_datagram(vec![mark; 1000].into(), when_full, None)
}

fn received(sim: &mut Sim, pair: Pair) -> Vec<Bytes> {
    std::iter::from_fn(|| sim.end(pair, Side::Server).read_datagram()).collect()
}

fn marks(sim: &mut Sim, pair: Pair) -> Vec<u8> {
    received(sim, pair).iter().map(|data| data[0]).collect()
}

fn send_largest(sim: &mut Sim, pair: Pair) -> usize {
    let client = sim.end(pair, Side::Client);
    let size = client.max_datagram_size().unwrap();
    client
        .send_datagram(vec![1; size].into(), WhenFull::Block, None)
        .unwrap();
    size
}

#[test]
fn datagrams_of_every_size_up_to_the_limit_arrive_whole() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let client = sim.end(pair, Side::Client);
        let largest = client.max_datagram_size().unwrap();
        assert!(largest > 1400);
        let sent: Vec<Bytes> = (0..=largest)
            .filter(|size| *size < 100 || *size > largest - 100)
            .map(|size| (0..size).map(|at| (at + size) as u8).collect())
            .collect();
        for data in &sent {
            client
                .send_datagram(data.clone(), WhenFull::Block, None)
                .unwrap();
        }
        let over = client.send_datagram(vec![0; largest + 1].into(), WhenFull::Block, None);
        assert_eq!(over, Err(SendDatagramError::TooLarge));
        sim.run_for(ms(500));
        assert!(took(&mut sim, Side::Server, &Event::DatagramReceived));
        assert!(received(&mut sim, pair) == sent);
    }
}

#[test]
fn the_limit_of_the_peer_applies() {
    for mut sim in sims() {
        for (buffer, error) in [
            (0, SendDatagramError::UnsupportedByPeer),
            (1, SendDatagramError::UnsupportedByPeer),
            (500, SendDatagramError::TooLarge),
        ] {
            sim.transport(|config| config.datagram_receive_buffer(buffer));
            let pair = settled(&mut sim);
            assert_eq!(send(&mut sim, pair, 0, WhenFull::Block), Err(error));
        }
    }
}

#[test]
fn a_lost_datagram_is_not_sent_again() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        send(&mut sim, pair, 1, WhenFull::Block).unwrap();
        intercept(&mut sim);
        send(&mut sim, pair, 2, WhenFull::Block).unwrap();
        sim.run_for(ms(1000));
        assert_eq!(marks(&mut sim, pair), [2]);
    }
}

#[test]
fn full_queues_drop_the_oldest_and_count_them() {
    for mut sim in sims() {
        sim.transport(|config| {
            config
                .datagram_send_buffer(10_500)
                .datagram_receive_buffer(4500)
        });
        let pair = settled(&mut sim);
        (0..25).for_each(|mark| send(&mut sim, pair, mark, WhenFull::DropOldest).unwrap());
        sim.run_for(ms(500));
        assert_eq!(marks(&mut sim, pair), [21, 22, 23, 24]);
        assert_eq!(
            sim.end(pair, Side::Client)
                .stats()
                .datagrams_dropped_sending,
            15
        );
        assert_eq!(
            sim.end(pair, Side::Server)
                .stats()
                .datagrams_dropped_receiving,
            6
        );
    }
}

#[test]
fn a_sender_that_waits_for_room_loses_nothing() {
    for mut sim in sims() {
        sim.transport(|config| config.datagram_send_buffer(10_500));
        let pair = settled(&mut sim);
        let mut waits = 0;
        for mark in 0..200 {
            if send(&mut sim, pair, mark, WhenFull::Block) == Err(SendDatagramError::Blocked) {
                waits += 1;
                sim.run_until(|sim| took(sim, Side::Client, &Event::DatagramsUnblocked));
                send(&mut sim, pair, mark, WhenFull::Block).unwrap();
            }
        }
        sim.run_for(ms(500));
        assert!(waits > 10);
        assert!(marks(&mut sim, pair).into_iter().eq(0..200));
    }
}

#[test]
fn a_datagram_that_has_waited_past_its_expiry_never_leaves() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        let expiry = Some(sim.now + RTT / 2);
        for mark in 0..100 {
            let client = sim.end(pair, Side::Client);
            client
                .send_datagram(vec![mark; 1000].into(), WhenFull::Block, expiry)
                .unwrap();
        }
        send(&mut sim, pair, 100, WhenFull::Block).unwrap();
        sim.run_for(ms(500));
        let dropped = sim
            .end(pair, Side::Client)
            .stats()
            .datagrams_dropped_sending as u8;
        assert!((50..100).contains(&dropped), "{dropped}");
        assert!(
            marks(&mut sim, pair)
                .into_iter()
                .eq((0..100 - dropped).chain([100]))
        );
    }
}

/// The largest datagram fits no packet that carries an ACK, as most do when data flows both ways.
#[test]
fn the_largest_datagrams_and_streams_take_turns() {
    for (version, relaxed) in VERSIONS
        .map(|v| (v, true))
        .into_iter()
        .chain([(Version::Reverso, false)])
    {
        let mut sim = sim_in(version, Conditions::bottleneck(10_000_000, RTT));
        sim.transport(|config| config.relaxed_reverso(relaxed).max_udp_payload(1452));
        let pair = settled(&mut sim);
        let [mut up, mut down] = SIDES.map(|side| Transfer::new(pair, side, &[1 << 40]));
        let size = (0..700)
            .map(|_| send_largest(&mut sim, pair))
            .sum::<usize>()
            / 700;
        sim.run_with(ms(1000), |sim| _ = up.pump(sim) & down.pump(sim));
        let ratio = (received(&mut sim, pair).len() * size) as f64 / up.received() as f64;
        assert!((0.6..1.6).contains(&ratio), "{ratio}");
    }
}

#[test]
fn the_application_hears_when_the_largest_datagram_shrinks_or_grows() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        assert!(took(&mut sim, Side::Client, &Event::MtuChanged));
        sim.up.conditions.mtu = 1300;
        let mut sizes = vec![send_largest(&mut sim, pair)];
        for _ in 0..100 {
            sim.run_for(RTT);
            let announced = took(&mut sim, Side::Client, &Event::MtuChanged);
            let size = send_largest(&mut sim, pair);
            if Some(&size) != sizes.last() {
                assert!(announced);
                sizes.push(size);
            }
        }
        assert!(sizes[0] > 1400 && sizes[1] < 1200, "{sizes:?}");
        sim.run_for(RTT);
        let last = received(&mut sim, pair).pop().unwrap().len();
        assert!((1240..1300).contains(&last), "{last} after {sizes:?}");
    }
}

#[test]
fn datagrams_of_one_size_leave_as_one_batch_without_padding() {
    for mut sim in sims() {
        let pair = settled(&mut sim);
        for mark in 0..5 {
            send(&mut sim, pair, mark, WhenFull::Block).unwrap();
        }
        let now = sim.now;
        let client = sim.end(pair, Side::Client);
        let batch = client.poll_transmit(now, &mut [0; 1 << 16], 64).unwrap();
        assert!(batch.segment_size < 1064, "{}", batch.segment_size);
        assert_eq!(batch.len.div_ceil(batch.segment_size), 5);
    }
}
