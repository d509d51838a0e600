//! Servers that are watched through their metrics, and clients that run in the test's process.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;

use ebbtide::{ClientConfig, Endpoint, HandshakeInfo};
use ebbtide_h3::{Body, ClientConnection};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{Home, Server, wait_for};

pub(crate) struct Monitored {
    pub(crate) server: Server,
    pub(crate) metrics: SocketAddr,
}

impl Monitored {
    pub(crate) fn start(home: &Home, flags: &str) -> Self {
        let mut server = home.serve(&format!("--metrics 127.0.0.1:0 {flags}"));
        let hello = server.process.await_json();
        let metrics = hello["metrics"].as_str().unwrap().parse().unwrap();
        Self { server, metrics }
    }

    /// The whole response.
    pub(crate) fn page(&self, path: &str) -> String {
        wait_for("the metrics port", || {
            let (mut stream, mut page) = (TcpStream::connect(self.metrics).ok()?, String::new());
            let request = format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n");
            stream.write_all(request.as_bytes()).ok()?;
            stream
                .read_to_string(&mut page)
                .ok()
                .filter(|len| *len > 0)?;
            Some(page)
        })
    }

    pub(crate) fn figure(&self, name: &str) -> u64 {
        let (page, start) = (self.page("/metrics"), format!("ebbtide_{name} "));
        let value = page.lines().find_map(|line| line.strip_prefix(&start));
        value
            .unwrap_or_else(|| panic!("no {name} in {page}"))
            .parse()
            .unwrap()
    }

    pub(crate) fn await_figure(&self, name: &str, value: u64) {
        wait_for(name, || (self.figure(name) == value).then_some(()));
    }
}

impl Deref for Monitored {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// Connections go on while `test` blocks.
pub(crate) fn block_on<T>(test: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(test)
}

/// A client that remembers its tickets.
pub(crate) struct Visitor(pub(crate) ClientConfig);

impl Visitor {
    /// Trusts the identity that the home's servers keep.
    pub(crate) fn new(home: &Home) -> Self {
        let own = CertificateDer::from_pem_file(home.path("home/data/ebbtide/identity.pem"));
        let mut roots = RootCertStore::empty();
        roots.add(own.unwrap()).unwrap();
        let mut config = ClientConfig::with_root_certificates(roots.into()).unwrap();
        config.alpn(&[ebbtide_h3::ALPN]);
        Self(config)
    }

    /// From a new port.
    pub(crate) async fn connect(&self, server: SocketAddr) -> ClientConnection {
        let endpoint = Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
        self.connect_from(&endpoint, server).await
    }

    pub(crate) async fn connect_from(
        &self,
        ours: &Endpoint,
        server: SocketAddr,
    ) -> ClientConnection {
        let connecting = ours.connect_with(self.0.clone(), server, "localhost");
        ClientConnection::new(connecting.unwrap().await.unwrap(), Default::default())
    }

    /// Fetches `/file`, by when the tickets have come.
    pub(crate) async fn visit(&self, server: SocketAddr) -> HandshakeInfo {
        let client = self.connect(server).await;
        for _ in 0..2 {
            get(&client, "/file").await.bytes(1 << 20).await.unwrap();
        }
        client.connection().close(0x100u32.into(), b"");
        client.connection().handshake_info().unwrap()
    }
}

pub(crate) async fn get(client: &ClientConnection, path: &str) -> Body {
    let request = http::Request::get(format!("https://localhost{path}"));
    let response = client
        .send(request.body(String::new()).unwrap())
        .await
        .unwrap();
    assert_eq!(response.status(), 200);
    response.into_body()
}
