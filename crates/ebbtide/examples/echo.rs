//! A server that echoes every stream, and a client that tries it.
//!
//! `cargo run -p ebbtide --example echo`

mod common;

use common::Result;
use ebbtide::{Endpoint, Incoming, RecvStream, SendStream};

#[tokio::main]
async fn main() -> Result {
    let (client, server) = common::client_and_server()?;
    let address = server.local_addr()?;
    tokio::spawn(serve(server));

    let connection = client.connect(address, "localhost")?.await?;
    for message in ["ebb", "and", "flow"] {
        let (mut send, mut recv) = connection.open_bi().await?;
        send.write_all(message.as_bytes()).await?;
        // Without this, dropping the stream would reset it.
        send.finish()?;
        let answer = String::from_utf8(recv.read_to_end(1024).await?)?;
        println!("{answer:?} came back over {}", connection.version());
    }

    connection.close(0u32.into(), b"done");
    client.wait_idle().await;
    Ok(())
}

async fn serve(server: Endpoint) {
    while let Some(incoming) = server.accept().await {
        tokio::spawn(serve_connection(incoming));
    }
}

async fn serve_connection(incoming: Incoming) -> Result {
    let connection = incoming.await?;
    loop {
        let (send, recv) = connection.accept_bi().await?;
        tokio::spawn(echo(send, recv));
    }
}

/// Each chunk goes back out of the memory that it was decrypted into.
async fn echo(mut send: SendStream, mut recv: RecvStream) -> Result {
    while let Some(chunk) = recv.read_chunk(usize::MAX).await? {
        send.write_chunk(chunk).await?;
    }
    Ok(send.finish()?)
}
