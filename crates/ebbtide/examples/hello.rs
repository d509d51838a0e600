//! The example in the README: a client greets a server.

use ebbtide::{ClientConfig, Endpoint, ServerConfig, rustls::RootCertStore};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let chain = vec![identity.cert.der().clone()];
    let mut roots = RootCertStore::empty();
    roots.add(chain[0].clone())?;

    let config = ServerConfig::with_single_cert(chain, identity.signing_key.into())?;
    let server = Endpoint::server(config, "127.0.0.1:0".parse()?)?;
    let client = Endpoint::client("127.0.0.1:0".parse()?)?;
    client.set_default_client_config(ClientConfig::with_root_certificates(roots.into())?);

    let connecting = client.connect(server.local_addr()?, "localhost")?;
    let accepted = server.accept().await.ok_or("closed")?.await?;
    let connection = connecting.await?;

    let mut send = connection.open_uni().await?;
    send.write_all(b"hello").await?;
    send.finish()?; // Dropping the stream instead would reset it.

    let message = accepted.accept_uni().await?.read_to_end(1024).await?;
    println!("{} over {}", str::from_utf8(&message)?, accepted.version());
    Ok(())
}
