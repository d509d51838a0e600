//! Reads a length-prefixed message as one slice, which its packets were decrypted straight into.
//!
//! `cargo run -p ebbtide --example message`

mod common;

use bytes::Bytes;
use common::Result;
use ebbtide::Connection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let (client, server) = common::client_and_server()?;
    let connecting = client.connect(server.local_addr()?, "localhost")?;
    let receiver = server.accept().await.ok_or("the server closed")?.await?;
    let sender = connecting.await?;

    let sent = Bytes::from_iter((0..8 << 20).map(|i| (i % 251) as u8));
    let ((), received) = tokio::try_join!(send(&sender, sent.clone()), receive(&receiver))?;
    assert!(received == sent);
    println!(
        "{} bytes arrived as one slice, and {} of them were copied",
        received.len(),
        receiver.stats().bytes_copied,
    );
    Ok(())
}

async fn send(connection: &Connection, message: Bytes) -> Result {
    let mut stream = connection.open_uni().await?;
    stream.write_u32(message.len().try_into()?).await?;
    stream.write_chunk(message).await?;
    Ok(stream.finish()?)
}

async fn receive(connection: &Connection) -> Result<Bytes> {
    let mut stream = connection.accept_uni().await?;
    let len = stream.read_u32().await?;
    // The peer chose the length; `TransportConfig::max_contiguous_read` bounds it.
    Ok(stream.read_contiguous(len.try_into()?).await?)
}
