//! A server and a client endpoint that trust each other, and bodies that tests control.

use std::{
    cell::Cell,
    io,
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll},
    time::Duration,
};

use axum::{Router, extract::Request, response::Response, routing::get};
use bytes::Bytes;
use ebbtide::{
    Carrier, ClientConfig, Connection, Endpoint, ServerConfig,
    rustls::{
        RootCertStore,
        pki_types::{CertificateDer, PrivateKeyDer},
    },
};
use ebbtide_h3::{ALPN, Body, Client, ClientConnection, Config, Error, Server};
use http_body::Frame;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

pub(crate) const LOOPBACK: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// One self-signed identity, for servers and clients alike.
pub(crate) static IDENTITY: LazyLock<(CertificateDer<'static>, PrivateKeyDer<'static>)> =
    LazyLock::new(|| {
        let identity =
            rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()]).unwrap();
        (identity.cert.into(), identity.signing_key.into())
    });

/// Runs a test on one thread, and fails it if it hangs.
pub(crate) fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        tokio::time::timeout(Duration::from_secs(25), test)
            .await
            .expect("the test hung")
    });
}

thread_local! {
    /// What a [`Net`] runs on.
    static CARRIER: Cell<Carrier> = const { Cell::new(Carrier::Quic) };
}

/// Runs a test over QUIC and then over TCPLS.
pub(crate) fn run_on_each_carrier(test: impl AsyncFn()) {
    for carrier in [Carrier::Quic, Carrier::Tcpls] {
        eprintln!("over {carrier}");
        CARRIER.set(carrier);
        run(test());
    }
    CARRIER.set(Carrier::Quic);
}

/// A server that takes TCPLS on the port number of its QUIC.
fn listen(config: &ServerConfig) -> Endpoint {
    loop {
        let server = Endpoint::server(config.clone(), LOOPBACK).unwrap();
        // Another test may hold this port number for TCP.
        if let Ok(listener) = std::net::TcpListener::bind(server.local_addr().unwrap()) {
            server.listen_tcp(listener).unwrap();
            return server;
        }
    }
}

pub(crate) fn roots() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(IDENTITY.0.clone()).unwrap();
    Arc::new(roots)
}

pub(crate) fn quic_configs() -> (ServerConfig, ClientConfig) {
    let server = ServerConfig::with_single_cert(vec![IDENTITY.0.clone()], IDENTITY.1.clone_key());
    (
        server.unwrap(),
        ClientConfig::with_root_certificates(roots()).unwrap(),
    )
}

pub(crate) fn config(edit: impl FnOnce(&mut Config) -> &mut Config) -> Config {
    edit(&mut Config::default()).clone()
}

pub(crate) struct Net {
    pub(crate) server: Endpoint,
    pub(crate) client: Endpoint,
}

impl Net {
    pub(crate) fn new() -> Self {
        Self::with(quic_configs())
    }

    pub(crate) fn with((mut server, mut client): (ServerConfig, ClientConfig)) -> Self {
        server.alpn(&[ALPN]);
        client.alpn(&[ALPN]).carrier(CARRIER.get());
        let net = Self {
            server: listen(&server),
            client: Endpoint::client(LOOPBACK).unwrap(),
        };
        net.client.set_default_client_config(client);
        net
    }

    /// A new network with `app` served on it.
    pub(crate) fn serving(app: Router) -> Self {
        let net = Self::new();
        net.serve(Config::default(), app);
        net
    }

    pub(crate) fn serve(&self, config: Config, app: Router) -> (Server, JoinHandle<()>) {
        let server = Server::new(config);
        let (serving, endpoint) = (server.clone(), self.server.clone());
        (
            server,
            tokio::spawn(async move { serving.serve(&endpoint, app).await }),
        )
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.server.local_addr().unwrap()
    }

    pub(crate) fn uri(&self, path: &str) -> http::Uri {
        format!("https://{}{path}", self.address()).parse().unwrap()
    }

    pub(crate) async fn connect_quic(&self) -> Connection {
        self.client
            .connect(self.address(), "localhost")
            .unwrap()
            .await
            .unwrap()
    }

    pub(crate) async fn connect(&self) -> ClientConnection {
        ClientConnection::new(self.connect_quic().await, Config::default())
    }

    pub(crate) fn pool(&self) -> Client {
        Client::new(self.client.clone(), Config::default())
    }
}

pub(crate) fn hello() -> Router {
    Router::new().route("/", get(async || "hello"))
}

pub(crate) fn echo() -> Router {
    hello().fallback(async |request: Request| request.into_body())
}

/// An app that hands each request to the test, which answers it when it likes.
pub(crate) fn manual() -> (Router, Calls) {
    let (calls, receiver) = mpsc::unbounded_channel();
    let app = hello().fallback(async move |request: Request| {
        let (reply, response) = oneshot::channel();
        calls.send((request, reply)).unwrap();
        response.await.unwrap()
    });
    (app, Calls(receiver))
}

pub(crate) struct Calls(mpsc::UnboundedReceiver<(Request, oneshot::Sender<Response>)>);

impl Calls {
    pub(crate) async fn next(&mut self) -> (Request, oneshot::Sender<Response>) {
        self.0.recv().await.unwrap()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub(crate) fn request<B>(method: &str, path: &str, body: B) -> http::Request<B> {
    http::Request::builder()
        .method(method)
        .uri(format!("https://localhost{path}"))
        .body(body)
        .unwrap()
}

pub(crate) async fn fetch(client: &ClientConnection, path: &str) -> Result<Bytes, Error> {
    content(client.send(request("GET", path, Body::empty())).await?).await
}

pub(crate) async fn content(response: http::Response<Body>) -> Result<Bytes, Error> {
    response.into_body().bytes(usize::MAX).await
}

/// Sends a request in the background.
pub(crate) fn start(
    client: &ClientConnection,
    request: Request,
) -> JoinHandle<Result<http::Response<Body>, Error>> {
    let client = client.clone();
    tokio::spawn(async move { client.send(request).await })
}

pub(crate) fn start_get(
    client: &ClientConnection,
    path: &str,
) -> JoinHandle<Result<http::Response<Body>, Error>> {
    start(client, request("GET", path, axum::body::Body::empty()))
}

/// Reads a request's body as a handler would, and returns the error that ends it.
pub(crate) async fn body_error(request: Request) -> Error {
    let error = axum::body::to_bytes(request.into_body(), usize::MAX)
        .await
        .unwrap_err();
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
        error.source()
    });
    chain
        .filter_map(|error| error.downcast_ref::<Error>())
        .next()
        .unwrap()
        .clone()
}

pub(crate) fn noise(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

/// Feeds a body frame by frame. Dropping it ends the body.
pub(crate) struct Feed(pub(crate) mpsc::UnboundedSender<io::Result<Frame<Bytes>>>);

impl Feed {
    pub(crate) fn new() -> (Self, axum::body::Body) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), axum::body::Body::new(Fed(receiver)))
    }

    pub(crate) fn data(&self, data: impl Into<Bytes>) {
        self.0.send(Ok(Frame::data(data.into()))).unwrap();
    }

    pub(crate) fn fail(&self) {
        self.0.send(Err(io::Error::other("disk on fire"))).unwrap();
    }

    /// Waits until the body has been dropped.
    pub(crate) async fn abandoned(&self) {
        self.0.closed().await;
    }
}

struct Fed(mpsc::UnboundedReceiver<io::Result<Frame<Bytes>>>);

impl http_body::Body for Fed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(cx)
    }
}
