//! A download over TCPLS during which the client migrates, or sends the server a congestion
//! controller, at set times. The network lab runs it.
//!
//! ```text
//! scripted serve ADDRESS CERTIFICATE FILE CONTROLLER [TRUSTED_OBJECT]...
//! scripted get ADDRESS CERTIFICATE [SECONDS=ADDRESS | SECONDS=OBJECT]...
//! ```
//!
//! The server writes its certificate, and the client the file to its standard output.

use std::error::Error;
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use ebbtide::rustls::RootCertStore;
use ebbtide::tcpls::{self, TcpOption, Tcpls};
use ebbtide::{Carrier, ClientConfig, Endpoint, PathOptions, ServerConfig, TransportConfig};
use tokio::time::{Instant, sleep_until};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address, certificate, file, controller, trusted @ ..] if role == "serve" => {
            serve(address.parse()?, certificate, file, controller, trusted).await
        }
        [role, address, certificate, steps @ ..] if role == "get" => {
            get(address.parse()?, certificate, steps).await
        }
        _ => Err("see the top of examples/scripted.rs for the arguments".into()),
    }
}

async fn serve(
    address: SocketAddr,
    certificate: &str,
    file: &str,
    controller: &str,
    trusted: &[String],
) -> Result {
    let mut settings = tcpls::Config::default();
    settings.congestion(Some(controller));
    for object in trusted {
        settings.trust_program(tcpls::program_hash(&fs::read(object)?));
    }
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    fs::write(certificate, identity.cert.der())?;
    let mut config =
        ServerConfig::with_single_cert(vec![identity.cert.into()], identity.signing_key.into())?;
    config.transport_config(Arc::new(TransportConfig::default().tcpls(settings).clone()));

    let (endpoint, contents) = (Endpoint::server(config, address)?, fs::read(file)?);
    println!(
        "listening on {}",
        endpoint.listen_tcp(TcpListener::bind(address)?)?
    );
    let connection = endpoint.accept().await.ok_or("closed")?.await?;
    let mut send = connection.open_uni().await?;
    send.write_chunk(contents.into()).await?;
    send.finish()?;
    connection.closed().await;
    Ok(())
}

async fn get(address: SocketAddr, certificate: &str, steps: &[String]) -> Result {
    let mut roots = RootCertStore::empty();
    roots.add(fs::read(certificate)?.into())?;
    let mut config = ClientConfig::with_root_certificates(roots.into())?;
    config.carrier(Carrier::Tcpls);
    let endpoint = Endpoint::client("0.0.0.0:0".parse()?)?;
    let connection = endpoint.connect_with(config, address, "localhost")?.await?;
    let mut recv = connection.accept_uni().await?;

    let download = async {
        let mut out = std::io::stdout().lock();
        while let Some(chunk) = recv.read_chunk(usize::MAX).await? {
            out.write_all(&chunk)?;
            out.flush()?;
        }
        Ok(())
    };
    tokio::try_join!(
        download,
        follow(connection.tcpls().ok_or("not TCPLS")?, steps)
    )?;
    connection.close(0u32.into(), b"");
    endpoint.wait_idle().await;
    Ok(())
}

async fn follow(controls: Tcpls, steps: &[String]) -> Result {
    let start = Instant::now();
    for step in steps {
        let (seconds, subject) = step.split_once('=').ok_or("a step needs its time")?;
        sleep_until(start + Duration::try_from_secs_f64(seconds.parse()?)?).await;
        match subject.parse() {
            Ok(remote) => _ = controls.migrate(&PathOptions::new().remote(remote)).await?,
            Err(_) => {
                controls
                    .send_option(&TcpOption::Program(fs::read(subject)?.into()))
                    .await?
            }
        }
        eprintln!("done at {:.3} s: {subject}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
