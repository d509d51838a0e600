//! One server on several threads.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;

use ebbtide::scheduler::Policy;
use ebbtide::{Carrier, Connection, Endpoint, EndpointConfig, PathOptions, QuicLb, Shards};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use crate::handshake::assert_refused;
use crate::support::*;

const SHARDS: usize = 4;

struct Server {
    address: SocketAddr,
    endpoints: Vec<Endpoint>,
    /// Each connection, with the shard that has it.
    accepted: mpsc::UnboundedReceiver<(usize, Connection)>,
    runtimes: Vec<Runtime>,
}

impl Server {
    fn start(setup: &Setup, config: EndpointConfig) -> Self {
        let socket = bind(V4);
        let mut address = socket.local_addr().unwrap();
        let mut shards = Shards::new(config, setup.server.clone(), socket, SHARDS).unwrap();
        if ebbtide_proto::internal::uses_tcp(&setup.client) {
            let listener = TcpListener::bind(V4).unwrap();
            address = listener.local_addr().unwrap();
            shards.listen_tcp(listener).unwrap();
        }
        let (tell, accepted) = mpsc::unbounded_channel();
        let (mut endpoints, mut runtimes) = (Vec::new(), Vec::new());
        for (index, shard) in shards.into_iter().enumerate() {
            let runtime = threads(1);
            let endpoint = {
                let _context = runtime.enter();
                shard.start().unwrap()
            };
            endpoints.push(endpoint.clone());
            let tell = tell.clone();
            runtime.spawn(async move {
                while let Some(incoming) = endpoint.accept().await {
                    _ = tell.send((index, incoming.await.unwrap()));
                }
            });
            runtimes.push(runtime);
        }
        Self {
            address,
            endpoints,
            accepted,
            runtimes,
        }
    }

    async fn connect(&mut self, client: &Endpoint) -> (usize, Pair) {
        let connecting = client.connect(self.address, "localhost").unwrap();
        let client = connecting.await.unwrap();
        let (shard, server) = self.accepted.recv().await.unwrap();
        (shard, Pair { client, server })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.runtimes
            .drain(..)
            .for_each(Runtime::shutdown_background);
    }
}

/// Random connection IDs, and QUIC-LB's.
fn configs() -> [EndpointConfig; 2] {
    let ids = QuicLb::new(1, &[7], 8).unwrap().with_key(&[3; 16]);
    let mut balanced = EndpointConfig::default();
    balanced.connection_ids(Arc::new(ids));
    [EndpointConfig::default(), balanced]
}

#[test]
fn clients_spread_over_the_shards_and_stay_where_they_arrive() {
    run_on_each_carrier(async || {
        let setup = Setup::new();
        let mut server = Server::start(&setup, EndpointConfig::default());
        let (mut used, mut pairs) = (HashSet::new(), Vec::new());
        while used.len() < SHARDS {
            let (shard, pair) = server.connect(&setup.client_at(V4)).await;
            pair.exchange(10 * KIB).await;
            used.insert(shard);
            pairs.push(pair);
        }
        let count = pairs.len() as u64;
        for endpoint in &server.endpoints {
            let stats = endpoint.stats();
            assert_eq!((stats.connections, stats.accepted), (count, count));
            assert_eq!(stats.stream_bytes_received, count * 10 * KIB as u64);
            assert_eq!((stats.strays, stats.stateless_resets), (0, 0));
        }
    });
}

#[test]
fn a_connection_that_moves_still_reaches_its_shard() {
    for (config, version) in configs().into_iter().cycle().zip(VERSIONS) {
        run(async {
            let setup = Setup::new().version(version);
            let mut server = Server::start(&setup, config);
            let client = setup.client_at(V4);
            let (_, pair) = server.connect(&client).await;
            while server.endpoints[0].stats().strays < 20 {
                pair.exchange(10).await;
                client.rebind(bind(V4)).unwrap();
                pair.exchange(200 * KIB).await;
                assert_eq!(pair.server.remote_address(), client.local_addr().unwrap());
            }
            assert_eq!(server.endpoints[0].stats().stateless_resets, 0);
        });
    }
}

#[test]
fn further_paths_and_joins_reach_their_shard() {
    run_on_each_carrier(async || {
        let setup = Setup::new().transport(|config| config.scheduler(Policy::RoundRobin));
        for config in configs() {
            let mut server = Server::start(&setup, config);
            let (_, pair) = server.connect(&setup.client_at(V4)).await;
            // The odds that all of them come to the first one's shard are 1 in 4096.
            for _ in 0..6 {
                let own_socket = PathOptions::new().local(V4.parse().unwrap());
                pair.client.open_path(&own_socket).await.unwrap();
            }
            pair.exchange(MIB).await;
            assert_eq!(pair.server.paths().len(), 7);
            assert_eq!(server.endpoints[0].stats().connections, 1);
        }
    });
}

#[test]
fn a_shard_can_be_a_client_too() {
    run(async {
        let setup = Setup::new();
        let (shards, other) = (
            Server::start(&setup, Default::default()),
            setup.server_at(V4),
        );
        for shard in &shards.endpoints {
            shard.set_default_client_config(setup.client.clone());
            Pair::between(shard, &other).await.exchange(KIB).await;
        }
        assert!(shards.endpoints[0].stats().strays > 0);
    });
}

#[test]
fn the_cap_on_connections_is_the_whole_servers() {
    run_on_each_carrier(async || {
        let mut setup = Setup::new();
        setup.server.max_connections(5);
        let (mut server, mut pairs) = (Server::start(&setup, Default::default()), Vec::new());
        for _ in 0..5 {
            pairs.push(server.connect(&setup.client_at(V4)).await.1);
        }
        let client = setup.client_at(V4);
        let sixth = client.connect(server.address, "localhost").unwrap();
        if pairs[0].client.carrier() == Carrier::Quic {
            assert_refused(sixth).await;
        } else {
            // Until its handshake is over, it might have been a join.
            let error = match sixth.await {
                Ok(connection) => connection.closed().await,
                Err(error) => error,
            };
            assert!(error.to_string().contains("REFUSED"), "{error}");
        }
        pairs[0].client.close(code(0), b"");
        until(|| server.endpoints[0].stats().connections == 4).await;
        server.connect(&client).await.1.exchange(KIB).await;
    });
}

#[test]
fn silent_tcp_connections_keep_no_quic_client_out() {
    run(async {
        let mut setup = Setup::new();
        setup.server.max_handshakes(2);
        let server = setup.server_at(V4);
        let tcp = server.listen_tcp(TcpListener::bind(V4).unwrap()).unwrap();
        let _silent = [(); 3].map(|()| std::net::TcpStream::connect(tcp).unwrap());
        until(|| server.stats().refused == 1).await;
        assert_eq!(server.stats().handshakes, 2);
        Pair::between(&setup.client_at(V4), &server).await;
    });
}

#[test]
fn a_server_has_from_one_to_256_shards() {
    let server = Setup::new().server;
    let split = |count| Shards::new(EndpointConfig::default(), server.clone(), bind(V4), count);
    for count in [0, 257] {
        assert_eq!(split(count).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    for count in [1, 256] {
        assert_eq!(split(count).unwrap().into_iter().count(), count);
    }
}

#[test]
fn another_program_still_finds_the_port_in_use() {
    let socket = bind(V4);
    let address = socket.local_addr().unwrap();
    let _shards = Shards::new(EndpointConfig::default(), Setup::new().server, socket, 2).unwrap();
    assert_eq!(
        UdpSocket::bind(address).unwrap_err().kind(),
        ErrorKind::AddrInUse
    );
}
