//! What a bulk transfer asks of the allocator, at both ends and in every layer.

use bytes::Bytes;
use ebbtide::{CryptoBackend, RecvStream, SendStream};
use tokio::runtime::Builder;

use crate::support::{KIB, MIB, Setup, VERSIONS, payload, run_on};

#[test]
fn steady_bulk_transfer_allocates_nothing_per_packet() {
    let data = payload(256 * KIB);
    for backend in [CryptoBackend::AwsLc, CryptoBackend::Ring] {
        for version in VERSIONS {
            let runtime = Builder::new_current_thread().enable_all().build().unwrap();
            let setup = Setup::new()
                .version(version)
                .transport(|config| config.max_udp_payload(1350).crypto_backend(backend));
            let pair = runtime.block_on(setup.pair());
            let (mut send, mut recv) = runtime.block_on(pair.stream());
            let mut pump = || run_on(&runtime, pump(&mut send, &mut recv, &data, 24 * MIB));

            // The first round grows the windows, rings and pools.
            pump();
            let before = pair.client.stats().packets_sent;
            let allocations = allocation_counter::measure(pump).count_total;
            let packets = pair.client.stats().packets_sent - before;
            assert!(
                allocations * 100 < packets,
                "{allocations} allocations for {packets} packets in {version} with {backend}"
            );
        }
    }
}

async fn pump(send: &mut SendStream, recv: &mut RecvStream, data: &Bytes, mut len: usize) {
    let chunks = len / data.len();
    let write = async {
        for _ in 0..chunks {
            send.write_chunk(data.clone()).await.unwrap();
        }
    };
    let read = async {
        while len > 0 {
            len -= recv.read_chunk(len).await.unwrap().unwrap().len();
        }
    };
    tokio::join!(write, read);
}
