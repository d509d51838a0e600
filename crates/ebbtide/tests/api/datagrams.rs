//! Unreliable datagrams, and what each kind of send does with a backlog.

use std::time::Duration;

use ebbtide::{Connection, SendDatagramError};

use crate::faulty::Fate;
use crate::support::*;

/// Room for about ten of the datagrams that these tests send.
fn small_queue() -> Setup {
    Setup::new().transport(|config| config.datagram_send_buffer(10 * KIB))
}

/// The lengths of the datagrams up to one of length `last`.
async fn lengths_until(connection: &Connection, last: usize) -> Vec<usize> {
    let mut lengths = Vec::new();
    while lengths.last() != Some(&last) {
        let datagram = connection.read_datagram().await.unwrap();
        assert_eq!(datagram, payload(datagram.len()));
        lengths.push(datagram.len());
    }
    lengths
}

#[test]
fn a_waiting_send_drops_nothing() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let pair = small_queue().version(version).pair().await;
            for len in 950..=1000 {
                pair.client.send_datagram_wait(payload(len)).await.unwrap();
            }
            let lengths = lengths_until(&pair.server, 1000).await;
            assert_eq!(lengths, Vec::from_iter(950..=1000));
            assert_eq!(pair.client.stats().datagrams_dropped_sending, 0);
        }
    });
}

#[test]
fn a_plain_send_keeps_the_newest_and_counts_the_rest() {
    run_on_each_carrier(async || {
        let pair = small_queue().pair().await;
        for len in 901..=1000 {
            pair.client.send_datagram(payload(len)).unwrap();
        }
        let lengths = lengths_until(&pair.server, 1000).await;
        let dropped = pair.client.stats().datagrams_dropped_sending as usize;
        assert!((85..95).contains(&dropped), "{dropped}");
        assert_eq!(lengths, Vec::from_iter(901 + dropped..=1000));
    });
}

#[test]
fn a_burst_fits_the_default_queue() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        for len in 0..=300 {
            pair.client.send_datagram(payload(len)).unwrap();
        }
        assert_eq!(
            lengths_until(&pair.server, 300).await,
            Vec::from_iter(0..=300)
        );
    });
}

#[test]
fn an_expiring_send_never_leaves_late() {
    run(async {
        let (Pair { client, server }, socket) = Setup::new().faulty_pair().await;
        socket.set_rule(|_| Fate::Full);
        client.send_datagram(payload(1)).unwrap();
        until(|| socket.is_blocked()).await;
        let brief = Duration::from_millis(1);
        client.send_datagram_expiring(payload(2), brief).unwrap();
        client
            .send_datagram_expiring(payload(3), Duration::MAX)
            .unwrap();
        tokio::time::sleep(5 * brief).await;
        socket.set_rule(|_| Fate::Sent);
        assert_eq!(lengths_until(&server, 3).await, [1, 3]);
        assert_eq!(client.stats().datagrams_dropped_sending, 1);
    });
}

#[test]
fn a_slow_reader_keeps_the_newest_and_counts_the_rest() {
    run_on_each_carrier(async || {
        let setup = Setup::new().transport(|config| config.datagram_receive_buffer(4 * KIB));
        let Pair { client, server } = setup.pair().await;
        for len in 981..=1000 {
            client.send_datagram(payload(len)).unwrap();
        }
        client
            .close_gracefully(code(0), b"", PATIENCE)
            .await
            .unwrap();
        server.closed().await;
        let dropped = server.stats().datagrams_dropped_receiving as usize;
        assert!(dropped >= 16);
        assert_eq!(
            lengths_until(&server, 1000).await,
            Vec::from_iter(981 + dropped..=1000)
        );
    });
}

#[test]
fn the_largest_datagram_gets_through_and_no_larger_is_taken() {
    run_on_each_carrier(async || {
        for version in VERSIONS {
            let setup = Setup::new().version(version);
            let pair = setup.transport(|c| c.max_udp_payload(1200)).pair().await;
            let max = pair.client.max_datagram_size().unwrap();
            let refused = pair.client.send_datagram_wait(payload(max + 1)).await;
            assert_eq!(refused, Err(SendDatagramError::TooLarge));
            pair.client.send_datagram(payload(max)).unwrap();
            assert_eq!(pair.server.read_datagram().await, Ok(payload(max)));
        }
    });
}

#[test]
fn a_peer_can_refuse_datagrams() {
    run_on_each_carrier(async || {
        let pair = Setup::new()
            .transport(|c| c.datagram_receive_buffer(0))
            .pair()
            .await;
        assert_eq!(pair.client.max_datagram_size(), None);
        let refused = pair.client.send_datagram(payload(1));
        assert_eq!(refused, Err(SendDatagramError::UnsupportedByPeer));
    });
}

#[test]
fn a_batch_arrives_in_order_and_stops_at_a_datagram_that_is_refused() {
    run_on_each_carrier(async || {
        let pair = Setup::new().pair().await;
        let batch = [1, 2, 3, 100 * KIB, 4].map(payload);
        let refused = pair.client.send_datagrams_expiring(batch, Duration::MAX);
        assert!(matches!(refused, Err(SendDatagramError::TooLarge)));
        pair.client.send_datagram(payload(5)).unwrap();
        let mut read = Vec::new();
        while read.len() < 4 {
            let before = read.len();
            pair.server.read_datagrams(&mut read, 2).await.unwrap();
            assert!((1..=2).contains(&(read.len() - before)));
        }
        assert_eq!(read, [1, 2, 3, 5].map(payload));
    });
}
