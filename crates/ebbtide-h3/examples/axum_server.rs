//! Serves an axum app over HTTP/3 until Ctrl-C, then lets its responses finish.
//!
//! `cargo run -p ebbtide-h3 --example axum_server -- [ADDRESS]`

use std::{env, fs};

use axum::{
    Extension, Router,
    body::Body,
    routing::{get, post},
};
use ebbtide::{Endpoint, ServerConfig};
use ebbtide_h3::{ALPN, BoxError, Peer, Server};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let address = env::args().nth(1).unwrap_or("127.0.0.1:4433".into());
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    fs::write("localhost.pem", identity.cert.pem())?;

    let app = Router::new()
        .route("/", get(hello))
        .route("/echo", post(async |body: Body| body));
    let mut config =
        ServerConfig::with_single_cert(vec![identity.cert.into()], identity.signing_key.into())?;
    config.alpn(&[ALPN]);
    let endpoint = Endpoint::server(config, address.parse()?)?;
    println!(
        "serving https://localhost:{}/ with the certificate in localhost.pem",
        endpoint.local_addr()?.port()
    );

    let server = Server::default();
    let interrupted = async {
        let signal = tokio::signal::ctrl_c().await;
        server.shutdown();
        signal
    };
    let ((), signal) = tokio::join!(server.serve(&endpoint, app), interrupted);
    endpoint.wait_idle().await;
    Ok(signal?)
}

async fn hello(Extension(peer): Extension<Peer>) -> String {
    format!(
        "Hello, {}, over QUIC {}\n",
        peer.remote_address(),
        peer.connection().version()
    )
}
