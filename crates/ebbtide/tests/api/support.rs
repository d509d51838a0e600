//! Endpoints, connections and payloads for the tests.

use std::cell::Cell;
use std::future::poll_fn;
use std::net::{SocketAddr, UdpSocket};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use ebbtide::rustls::RootCertStore;
use ebbtide::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use ebbtide::{
    Carrier, ClientConfig, Connection, ConnectionError, Endpoint, EndpointConfig, RecvStream,
    SendStream, ServerConfig, TransportConfig, VarInt, Version,
};
use tokio::runtime::{Builder, Runtime};

use crate::faulty::Faulty;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const V4: &str = "127.0.0.1:0";
pub(crate) const V6: &str = "[::1]:0";
pub(crate) const DUAL: &str = "[::]:0";
pub(crate) const VERSIONS: [Version; 3] = [Version::V1, Version::V2, Version::Reverso];
/// Only a hang takes this long. It is under the idle timeout, which would otherwise hide one.
pub(crate) const PATIENCE: Duration = Duration::from_secs(25);

/// Runs a test on one thread.
pub(crate) fn run(test: impl Future<Output = ()>) {
    let runtime = Builder::new_current_thread().enable_all().build();
    run_on(&runtime.unwrap(), test);
}

thread_local! {
    /// What [`Setup::new`] picks.
    static CARRIER: Cell<Carrier> = const { Cell::new(Carrier::Quic) };
}

/// Runs a test on one thread, over QUIC and then over TCPLS.
pub(crate) fn run_on_each_carrier(test: impl AsyncFn()) {
    for_each_carrier(|| run(test()));
}

pub(crate) fn for_each_carrier(test: impl Fn()) {
    for carrier in [Carrier::Quic, Carrier::Tcpls] {
        eprintln!("over {carrier}");
        CARRIER.set(carrier);
        test();
    }
    CARRIER.set(Carrier::Quic);
}

pub(crate) fn run_on(runtime: &Runtime, test: impl Future<Output = ()>) {
    crate::events::install();
    runtime.block_on(async {
        // The deadline goes first, or its wake-up would make up for a lost one.
        tokio::select! {
            biased;
            () = tokio::time::sleep(PATIENCE) => panic!("the test hung"),
            () = test => {}
        }
    });
}

pub(crate) fn threads(count: usize) -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(count).enable_all().build().unwrap()
}

pub(crate) struct Identity {
    pub(crate) certificate: CertificateDer<'static>,
    pub(crate) key: PrivateKeyDer<'static>,
}

impl Identity {
    pub(crate) fn new() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        Self {
            certificate: made.cert.der().clone(),
            key: made.signing_key.into(),
        }
    }

    pub(crate) fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.clone()]
    }

    pub(crate) fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.certificate.clone()).unwrap();
        roots.into()
    }
}

/// The settings of a client and a server that suit each other.
pub(crate) struct Setup {
    pub(crate) identity: Identity,
    pub(crate) client: ClientConfig,
    pub(crate) server: ServerConfig,
}

impl Setup {
    pub(crate) fn new() -> Self {
        let identity = Identity::new();
        let server = ServerConfig::with_single_cert(identity.chain(), identity.key.clone_key());
        let mut client = ClientConfig::with_root_certificates(identity.roots()).unwrap();
        client.carrier(CARRIER.get());
        Self {
            client,
            server: server.unwrap(),
            identity,
        }
    }

    pub(crate) fn version(mut self, version: Version) -> Self {
        self.client.versions(&[version]);
        self
    }

    pub(crate) fn transport(
        mut self,
        edit: impl FnOnce(&mut TransportConfig) -> &mut TransportConfig,
    ) -> Self {
        let config = Arc::new(edit(&mut TransportConfig::default()).clone());
        self.client.transport_config(config.clone());
        self.server.transport_config(config);
        self
    }

    /// Receive windows that start at `bytes` and never grow.
    pub(crate) fn window(self, bytes: usize) -> Self {
        self.transport(|config| {
            config
                .initial_stream_window(bytes as u64)
                .initial_connection_window(bytes as u64)
                .max_receive_window(bytes as u64)
        })
    }

    pub(crate) fn client_at(&self, at: &str) -> Endpoint {
        let endpoint = Endpoint::client(at.parse().unwrap()).unwrap();
        endpoint.set_default_client_config(self.client.clone());
        endpoint
    }

    pub(crate) fn server_at(&self, at: &str) -> Endpoint {
        loop {
            let server = Endpoint::server(self.server.clone(), at.parse().unwrap()).unwrap();
            if !ebbtide_proto::internal::uses_tcp(&self.client) {
                return server;
            }
            // Another test may hold this port number for TCP.
            if let Ok(listener) = std::net::TcpListener::bind(server.local_addr().unwrap()) {
                server.listen_tcp(listener).unwrap();
                return server;
            }
        }
    }

    /// An endpoint for either role.
    pub(crate) fn endpoint_on(&self, socket: &Faulty) -> Endpoint {
        let server = Some(self.server.clone());
        let endpoint = Endpoint::with_socket(EndpointConfig::default(), server, socket.clone());
        let endpoint = endpoint.unwrap();
        endpoint.set_default_client_config(self.client.clone());
        endpoint
    }

    pub(crate) async fn pair(&self) -> Pair {
        Pair::between(&self.client_at(V4), &self.server_at(V4)).await
    }

    /// A pair whose client sends through the socket that is returned.
    pub(crate) async fn faulty_pair(&self) -> (Pair, Faulty) {
        let socket = Faulty::new();
        let pair = Pair::between(&self.endpoint_on(&socket), &self.server_at(V4)).await;
        (pair, socket)
    }
}

/// Both ends of a connection.
pub(crate) struct Pair {
    pub(crate) client: Connection,
    pub(crate) server: Connection,
}

impl Pair {
    pub(crate) async fn between(client: &Endpoint, server: &Endpoint) -> Self {
        Self::via(client, server, server.local_addr().unwrap()).await
    }

    pub(crate) async fn via(client: &Endpoint, server: &Endpoint, address: SocketAddr) -> Self {
        let connecting = client.connect(address, "localhost").unwrap();
        let accepting = async { server.accept().await.unwrap().await };
        let (client, server) = tokio::try_join!(connecting, accepting).unwrap();
        Self { client, server }
    }

    /// A stream from the client, which the server has accepted.
    pub(crate) async fn stream(&self) -> (SendStream, RecvStream) {
        let mut send = self.client.open_uni().await.unwrap();
        tokio::io::AsyncWriteExt::flush(&mut send).await.unwrap();
        (send, self.server.accept_uni().await.unwrap())
    }

    /// Checks that `len` bytes get across in each direction at once.
    pub(crate) async fn exchange(&self, len: usize) {
        tokio::join!(
            transfer(&self.client, &self.server, payload(len)),
            transfer(&self.server, &self.client, payload(len + 1)),
        );
    }
}

async fn transfer(from: &Connection, to: &Connection, data: Bytes) {
    let writer = tokio::spawn(send_all(from.open_uni().await.unwrap(), data.clone()));
    let reader = tokio::spawn(expect_all(to.accept_uni().await.unwrap(), data));
    tokio::try_join!(writer, reader).unwrap();
}

pub(crate) async fn send_all(mut send: SendStream, data: Bytes) {
    send.write_chunk(data).await.unwrap();
    send.finish().unwrap();
}

pub(crate) async fn expect_all(mut recv: RecvStream, mut expected: Bytes) {
    while let Some(chunk) = recv.read_chunk(usize::MAX).await.unwrap() {
        assert!(chunk == expected.split_to(chunk.len()), "wrong bytes");
    }
    assert_eq!(expected.len(), 0, "the stream ended early");
}

/// Bytes that differ for each length, and never repeat.
pub(crate) fn payload(len: usize) -> Bytes {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut data);
    data.into()
}

pub(crate) fn bind(at: &str) -> UdpSocket {
    UdpSocket::bind(at).unwrap()
}

/// The endpoint's port at another IP address.
pub(crate) fn port_at(ip: &str, endpoint: &Endpoint) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), endpoint.local_addr().unwrap().port())
}

pub(crate) fn code(value: u32) -> VarInt {
    value.into()
}

#[track_caller]
pub(crate) fn assert_closed_by_peer(error: &ConnectionError, value: u32, reason: &[u8]) {
    let ConnectionError::ApplicationClosed(close) = error else {
        panic!("ended with: {error}");
    };
    assert_eq!((close.error_code, &*close.reason), (code(value), reason));
}

/// Polls a future once, and cancels it unless it is ready.
pub(crate) async fn poll_once<F: Future>(future: F) -> Option<F::Output> {
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => Poll::Ready(None),
    })
    .await
}

/// Spawns a task, and lets it run until it waits. Only for a runtime of one thread.
pub(crate) async fn parked<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    let task = tokio::spawn(task);
    tick().await;
    assert!(!task.is_finished(), "the task did not wait");
    task
}

pub(crate) async fn tick() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tick().await;
    }
}
