//! An HTTP/3 client and server that note all that they are given.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use ebbtide::Connection;
use ebbtide_h3::{
    Body, Capsule, ClientConnection, Config, ErrorKind, PendingTunnel, Protocol, Server, Tunnel,
};
use http::{Request, Response};

/// The content of one message, or the capsules of one tunnel but for datagrams.
#[derive(Debug, Default)]
pub(super) struct Delivery {
    pub(super) content: Vec<u8>,
    pub(super) capsules: Vec<(u64, Vec<u8>)>,
    pub(super) is_tunnel: bool,
    /// Whether it ended without an error.
    pub(super) is_whole: bool,
}

#[derive(Clone, Default)]
pub(super) struct Target(pub(super) Arc<Mutex<Vec<Delivery>>>);

impl Target {
    pub(super) async fn serve(self, connection: Connection, config: Config) {
        _ = Server::new(config).serve_connection(connection, self).await;
    }

    /// Makes two requests and asks for a tunnel.
    pub(super) fn ask(&self, client: &ClientConnection) {
        for _ in 0..2 {
            let (target, client) = (self.clone(), client.clone());
            tokio::spawn(async move {
                let request = Request::get("https://localhost/").header("x-again", "and again");
                if let Ok(response) = client.send(request.body(Body::empty()).unwrap()).await {
                    target.read(response.into_body()).await;
                }
            });
        }
        let (target, client) = (self.clone(), client.clone());
        tokio::spawn(async move {
            let request = Request::connect("https://localhost/").extension(Protocol::CONNECT_UDP);
            if let Ok((_, Some(tunnel))) = client.tunnel(request.body(()).unwrap()).await {
                target.read_capsules(tunnel).await;
            }
        });
    }

    async fn read(self, mut body: Body) {
        let mut delivery = Delivery::default();
        delivery.is_whole = loop {
            match body.chunk().await {
                Ok(Some(chunk)) => delivery.content.extend(chunk),
                end => break end.is_ok(),
            }
        };
        self.0.lock().unwrap().push(delivery);
    }

    async fn read_capsules(self, tunnel: Tunnel) {
        let ((_sender, mut receiver), mut capsules) = (tunnel.into_capsules(), Vec::new());
        let is_whole = loop {
            match receiver.recv().await {
                Ok(Some(capsule)) if capsule.kind == Capsule::DATAGRAM => {}
                Ok(Some(capsule)) => capsules.push((capsule.kind, capsule.value.into())),
                Err(error) if error.kind() == ErrorKind::TooLarge => break false,
                end => break end.is_ok(),
            }
        };
        self.0.lock().unwrap().push(Delivery {
            content: Vec::new(),
            capsules,
            is_tunnel: true,
            is_whole,
        });
    }
}

impl tower_service::Service<Request<Body>> for Target {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let target = self.clone();
        match request.extensions_mut().remove::<PendingTunnel>() {
            Some(pending) => tokio::spawn(async move {
                if let Ok(tunnel) = pending.established().await {
                    target.read_capsules(tunnel).await;
                }
            }),
            None => tokio::spawn(target.read(request.into_body())),
        };
        let response = Response::builder().header("x-again", "and again");
        ready(Ok(response.body(Body::empty()).unwrap()))
    }
}
