//! Data is read where it was decrypted.

use bytes::Bytes;
use ebbtide_proto::{CryptoBackend, Dir, ReadError, Side, StreamId, TransportConfig, Version};
use ebbtide_sim::{Conditions, Pair, Sim, Transfer, content};

use crate::support::{SIDES, drain, ms};

const MIB: u64 = 1 << 20;

fn connect(
    version: Version,
    conditions: Conditions,
    change: impl FnOnce(&mut TransportConfig) -> &mut TransportConfig,
) -> (Sim, Pair) {
    let mut sim = Sim::new(1, conditions);
    sim.client_config.versions(&[version]);
    sim.transport(|config| change(config.crypto_backend(CryptoBackend::AwsLc)));
    let pair = sim.connect();
    (sim, pair)
}

fn copied_share((mut sim, pair): (Sim, Pair), sizes: &[u64]) -> f64 {
    Transfer::new(pair, Side::Server, sizes).run(&mut sim);
    sim.end(pair, Side::Client).stats().bytes_copied as f64 / sizes.iter().sum::<u64>() as f64
}

#[test]
fn one_reverso_stream_is_99_percent_uncopied() {
    for size in [MIB, 32 * MIB] {
        let share = copied_share(
            connect(Version::Reverso, Conditions::default(), |c| c),
            &[size],
        );
        assert!(share < 0.01, "{share}");
    }
}

#[test]
fn eighty_interleaved_reverso_streams_are_99_percent_uncopied() {
    let share = copied_share(
        connect(Version::Reverso, Conditions::default(), |c| c),
        &[MIB; 80],
    );
    assert!(share < 0.01, "{share}");
}

#[test]
fn packets_of_the_largest_size_land_in_place_too() {
    let loopback = Conditions {
        mtu: 65_507,
        ..Conditions::default()
    };
    let share = copied_share(connect(Version::Reverso, loopback, |c| c), &[MIB; 80]);
    assert!(share < 0.01, "{share}");
}

#[test]
fn only_the_packet_that_fills_a_gap_is_copied() {
    let lossy = Conditions {
        loss: 0.02,
        ..Conditions::default()
    };
    let share = copied_share(connect(Version::Reverso, lossy, |c| c), &[8 * MIB]);
    assert!((0.01..0.04).contains(&share), "{share}");
}

#[test]
fn standard_versions_land_a_steady_stream_by_guessing() {
    for version in [Version::V1, Version::V2] {
        let share = copied_share(connect(version, Conditions::default(), |c| c), &[32 * MIB]);
        assert!(share < 0.02, "{share}");
    }
}

#[test]
fn decrypting_in_place_counts_every_byte_as_copied() {
    for version in [Version::V1, Version::Reverso] {
        let by_choice = connect(version, Conditions::default(), |c| {
            c.always_decrypt_in_place(true)
        });
        let mut by_ring = connect(version, Conditions::default(), with_ring);
        by_ring.0.client.receive_buffer = None;
        assert_eq!(
            [by_choice, by_ring].map(|ends| copied_share(ends, &[MIB])),
            [1.0; 2]
        );
    }
}

fn with_ring(config: &mut TransportConfig) -> &mut TransportConfig {
    config.crypto_backend(CryptoBackend::Ring)
}

#[test]
fn with_ring_a_stream_keeps_the_buffers_that_its_data_was_read_into() {
    for version in [Version::V1, Version::Reverso] {
        for mtu in [1472, 65_507] {
            let conditions = Conditions {
                mtu,
                ..Conditions::default()
            };
            let share = copied_share(connect(version, conditions, with_ring), &[32 * MIB]);
            assert!(share < 0.05, "{share} in {version} at {mtu}");
        }
    }
}

#[test]
fn short_runs_that_nobody_reads_keep_few_buffers_alive() {
    let (mut sim, pair) = connect(Version::Reverso, Conditions::default(), |c| {
        with_ring(c)
            .initial_stream_window(4 * MIB)
            .initial_connection_window(4 * MIB)
            .max_receive_window(4 * MIB)
    });
    let id = sim
        .end(pair, Side::Server)
        .streams()
        .open(Dir::Uni)
        .unwrap();
    let (mut written, step) = (0, 10_000);
    while written + step <= 4 * MIB {
        let data: Vec<u8> = (written..written + step)
            .map(|at| content(id, at, 1)[0])
            .collect();
        let streams = sim.end(pair, Side::Server).streams();
        assert_eq!(streams.write(id, &data), Ok(data.len()));
        written += step;
        sim.run_for(ms(25));
    }
    let client = sim.end(pair, Side::Client);
    let stats = client.stats();
    // Keeping every buffer would take 26 MiB.
    assert!(stats.receive_memory < 12 * MIB, "{stats:?}");
    assert!(stats.bytes_copied < written - 20 * step, "{stats:?}");
    let expected = (0..written).map(|at| content(id, at, 1)[0]);
    assert!(drain(client, id).0.into_iter().eq(expected));
}

#[test]
fn damage_and_other_frames_in_the_midst_of_a_run_change_no_byte() {
    let damaging = Conditions {
        corrupt: 0.003,
        ..Conditions::default()
    };
    let sizes = [2 * MIB, 70_001, 33_333, 20_000, 9_999, MIB];
    for version in [Version::V1, Version::Reverso] {
        for (backend, borrowed) in [
            (CryptoBackend::AwsLc, false),
            (CryptoBackend::Ring, false),
            (CryptoBackend::Ring, true),
        ] {
            let (mut sim, pair) = connect(version, damaging, |c| c.crypto_backend(backend));
            sim.client.receive_buffer.take_if(|_| borrowed);
            let [mut up, mut down] = SIDES.map(|side| Transfer::new(pair, side, &sizes));
            sim.run_until(|sim| up.pump(sim) & down.pump(sim));
            assert!(sim.end(pair, Side::Client).stats().packets_dropped > 2);
        }
    }
}

/// Sends a message on each of `count` streams, and reads each as one slice.
fn read_messages(sim: &mut Sim, pair: Pair, count: usize, len: usize) {
    let message = |id: StreamId| -> Bytes {
        (0..len as u64)
            .map(|offset| content(id, offset, 1)[0])
            .collect()
    };
    let open = |_| {
        sim.end(pair, Side::Server)
            .streams()
            .open(Dir::Uni)
            .unwrap()
    };
    let mut unsent: Vec<_> = (0..count).map(open).map(|id| (id, message(id))).collect();
    let (mut waiting, mut read) = (Vec::new(), 0);
    sim.run_until(|sim| {
        for (id, rest) in &mut unsent {
            _ = sim.end(pair, Side::Server).streams().write_chunk(*id, rest);
        }
        let streams = sim.end(pair, Side::Client).streams();
        waiting.extend(std::iter::from_fn(|| streams.accept(Dir::Uni)));
        waiting.retain(|id| match streams.read_contiguous(*id, len) {
            Ok(slice) => {
                assert!(slice == message(*id));
                read += 1;
                false
            }
            Err(error) => {
                assert_eq!(error, ReadError::Blocked);
                true
            }
        });
        read == count
    });
}

#[test]
fn a_mebibyte_message_is_one_slice_and_hardly_copied() {
    let (mut sim, pair) = connect(Version::Reverso, Conditions::default(), |c| {
        c.initial_stream_window(2 * MIB)
    });
    read_messages(&mut sim, pair, 1, MIB as usize);
    // What arrived before the reader first asked had to move.
    assert!(sim.end(pair, Side::Client).stats().bytes_copied < MIB / 50);
}

#[test]
fn messages_larger_than_every_window_are_one_slice_each() {
    for version in [Version::V1, Version::Reverso] {
        let lossy = Conditions {
            loss: 0.02,
            reorder: 0.02,
            ..Conditions::default()
        };
        let (mut sim, pair) = connect(version, lossy, |config| {
            config
                .initial_stream_window(8 << 10)
                .initial_connection_window(16 << 10)
                .max_receive_window(16 << 10)
        });
        read_messages(&mut sim, pair, 3, MIB as usize);
    }
}

#[test]
fn a_message_that_cannot_be_had_is_an_error_that_loses_nothing() {
    let (mut sim, pair) = connect(Version::Reverso, Conditions::default(), |c| {
        c.max_contiguous_read(1000)
    });
    let streams = sim.end(pair, Side::Server).streams();
    let id = streams.open(Dir::Uni).unwrap();
    streams.write(id, b"short").unwrap();
    streams.finish(id).unwrap();
    sim.run_until(|sim| {
        sim.end(pair, Side::Client)
            .streams()
            .accept(Dir::Uni)
            .is_some()
    });

    let streams = sim.end(pair, Side::Client).streams();
    assert_eq!(streams.read_contiguous(id, 1001), Err(ReadError::TooLong));
    assert_eq!(
        streams.read_contiguous(id, 6),
        Err(ReadError::FinishedEarly)
    );
    assert_eq!(streams.read_contiguous(id, 5).unwrap(), "short");
    assert_eq!(streams.fill(id), Ok(None));
}

#[test]
fn an_idle_stream_gives_its_block_back() {
    let (mut sim, pair) = connect(Version::Reverso, Conditions::default(), |c| c);
    let streams = sim.end(pair, Side::Server).streams();
    let id = streams.open(Dir::Uni).unwrap();
    streams.write(id, &[7; 3000]).unwrap();
    sim.run_until(|sim| {
        sim.end(pair, Side::Client)
            .streams()
            .read_contiguous(id, 3000)
            .is_ok()
    });
    assert!(sim.end(pair, Side::Client).stats().receive_memory > 0);
    sim.run_for(std::time::Duration::from_secs(2));
    assert_eq!(sim.end(pair, Side::Client).stats().receive_memory, 0);
}
