//! Fetches a URL over HTTP/3, and streams its content to standard output.
//!
//! `cargo run -p ebbtide-h3 --example client -- https://localhost:4433/ localhost.pem`

use std::{env, sync::Arc};

use ebbtide::{
    ClientConfig, Endpoint,
    rustls::{
        RootCertStore,
        pki_types::{CertificateDer, pem::PemObject},
    },
};
use ebbtide_h3::{ALPN, BoxError, Client, Config};
use tokio::io::AsyncWriteExt;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (Some(url), Some(trusted)) = (env::args().nth(1), env::args().nth(2)) else {
        return Err("usage: client URL TRUSTED_CERTIFICATES.pem".into());
    };
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(trusted)? {
        roots.add(certificate?)?;
    }
    let mut config = ClientConfig::with_root_certificates(Arc::new(roots))?;
    config.alpn(&[ALPN]);
    let endpoint =
        Endpoint::client(([0; 16], 0).into()).or_else(|_| Endpoint::client(([0; 4], 0).into()))?;
    endpoint.set_default_client_config(config);

    let client = Client::new(endpoint.clone(), Config::default());
    let (head, mut body) = client.get(url.parse()?).await?.into_parts();
    eprintln!("{:?} {}", head.version, head.status);
    let mut stdout = tokio::io::stdout();
    while let Some(chunk) = body.chunk().await? {
        stdout.write_all(&chunk).await?;
    }
    stdout.flush().await?;

    client.shutdown().await;
    endpoint.wait_idle().await;
    Ok(())
}
