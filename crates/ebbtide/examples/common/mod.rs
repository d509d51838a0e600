//! A server on loopback with a certificate made on the spot, and a client that trusts it.

use ebbtide::rustls::RootCertStore;
use ebbtide::{ClientConfig, Endpoint, ServerConfig};

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub(crate) fn client_and_server() -> Result<(Endpoint, Endpoint)> {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let certificate = identity.cert.der().clone();

    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    let client = Endpoint::client("127.0.0.1:0".parse()?)?;
    client.set_default_client_config(ClientConfig::with_root_certificates(roots.into())?);

    let config = ServerConfig::with_single_cert(vec![certificate], identity.signing_key.into())?;
    Ok((client, Endpoint::server(config, "127.0.0.1:0".parse()?)?))
}
