//! An `hq-interop` endpoint on quinn or its fork noq, whichever the program names `stack`.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use ebbtide_interop::{
    ClientOptions, MAX_FILE, MAX_REQUEST, Options, PATIENCE, Role, SERVER_NAME, ServerOptions,
    Session, follow_plan, request, spawn,
};

use super::stack::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use super::stack::{self, Connection, Endpoint, Incoming};

pub async fn run() -> Result<()> {
    let options = Options::parse();
    match &options.role {
        Role::Client(client) => run_client(&options, client).await,
        Role::Server(server) => run_server(&options, server).await,
    }
}

fn transport() -> Result<Arc<stack::TransportConfig>> {
    let mut transport = super::transport();
    transport.max_idle_timeout(Some(PATIENCE.try_into()?));
    Ok(Arc::new(transport))
}

async fn run_client(options: &Options, client: &ClientOptions) -> Result<()> {
    let tls = QuicClientConfig::try_from(options.client_tls(client)?)?;
    let mut config = stack::ClientConfig::new(Arc::new(tls));
    config.transport_config(transport()?);
    follow_plan(client, async || {
        let endpoint = Endpoint::client((client.connect.ip(), 0).into())?;
        let connecting = endpoint.connect_with(config.clone(), client.connect, SERVER_NAME)?;
        let connection = match connecting.into_0rtt() {
            Ok((connection, _)) => connection,
            Err(connecting) => connecting.await?,
        };
        Ok(Client {
            endpoint,
            connection,
        })
    })
    .await
}

struct Client {
    endpoint: Endpoint,
    connection: Connection,
}

impl Session for Client {
    async fn fetch(&self, name: &str) -> Result<Vec<u8>> {
        let (mut send, mut recv) = self.connection.open_bi().await?;
        send.write_all(&request(name)).await?;
        send.finish()?;
        Ok(recv.read_to_end(MAX_FILE).await?)
    }

    fn update_keys(&self) {
        self.connection.force_key_update();
    }

    async fn migrate(&self, socket: UdpSocket) -> Result<()> {
        Ok(self.endpoint.rebind(socket)?)
    }

    async fn open_path(&self, remote: SocketAddr, backup: bool) -> Result<()> {
        super::open_path(&self.connection, remote, backup).await
    }

    fn close_first_path(&self) -> Result<()> {
        super::close_first_path(&self.connection)
    }

    async fn close(self) {
        self.connection.close(0u32.into(), b"");
        // Long enough for the close to leave. Draining can take far longer, and shows nothing.
        let _ = tokio::time::timeout(Duration::from_secs(1), self.endpoint.wait_idle()).await;
    }
}

async fn run_server(options: &Options, server: &ServerOptions) -> Result<()> {
    let tls = QuicServerConfig::try_from(options.server_tls(server)?)?;
    let mut config = stack::ServerConfig::with_crypto(Arc::new(tls));
    config.transport_config(transport()?);
    if let Some(SocketAddr::V4(preferred)) = server.preferred_address {
        config.preferred_address_v4(Some(preferred));
    }
    let endpoint = Endpoint::server(config, server.listen)?;
    let server = Arc::new(server.clone());
    while let Some(incoming) = endpoint.accept().await {
        if server.retry && !incoming.remote_address_validated() {
            incoming.retry()?;
        } else {
            spawn(serve(incoming, server.clone()));
        }
    }
    Ok(())
}

async fn serve(incoming: Incoming, server: Arc<ServerOptions>) -> Result<()> {
    let connection = incoming.await?;
    loop {
        let (mut send, mut recv) = connection.accept_bi().await?;
        let server = server.clone();
        spawn(async move {
            let request = recv.read_to_end(MAX_REQUEST).await?;
            send.write_all(&server.answer(&request)?).await?;
            Ok(send.finish()?)
        });
    }
}
