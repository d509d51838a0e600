//! Ebbtide's libraries as an endpoint. Settings that no case names keep their defaults.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::Parser;
use ebbtide::{
    ClientConfig, Connection, Endpoint, Incoming, PathId, PathOptions, ServerConfig,
    TransportConfig,
};
use ebbtide_h3::{Body, ClientConnection};
use ebbtide_interop::{
    ClientOptions, MAX_FILE, MAX_REQUEST, Options, PATIENCE, REPEATED_FIELD, Role, SERVER_NAME,
    ServerOptions, Session, Version, follow_plan, request, spawn,
};
use http::{Request, Response};
use http_body_util::Full;
use socket2::{Domain, Socket, Type};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    match &options.role {
        Role::Client(client) => run_client(&options, client).await,
        Role::Server(server) => run_server(&options, server).await,
    }
}

fn transport() -> Arc<TransportConfig> {
    let mut transport = TransportConfig::default();
    transport
        .max_idle_timeout(Some(PATIENCE))
        .handshake_timeout(Some(PATIENCE));
    Arc::new(transport)
}

fn versions(options: &Options) -> Vec<ebbtide::Version> {
    let convert = |version: &Version| match version {
        Version::V1 => ebbtide::Version::V1,
        Version::V2 => ebbtide::Version::V2,
        Version::Reverso => ebbtide::Version::Reverso,
    };
    options.versions.iter().map(convert).collect()
}

async fn run_client(options: &Options, client: &ClientOptions) -> Result<()> {
    let mut config = ClientConfig::new(Arc::new(options.client_tls(client)?))?;
    config
        .early_data(options.early_data)
        .transport_config(transport());
    if !options.versions.is_empty() {
        config.versions(&versions(options));
    }
    follow_plan(client, async || {
        let endpoint = Endpoint::client((client.connect.ip(), 0).into())?;
        let connecting = endpoint.connect_with(config.clone(), client.connect, SERVER_NAME)?;
        let connection = match connecting.into_0rtt().await {
            Ok(connection) => connection,
            Err(connecting) => connecting.await?,
        };
        let http3 = options
            .http3
            .then(|| ClientConnection::new(connection.clone(), ebbtide_h3::Config::default()));
        Ok(Ebbtide {
            endpoint,
            connection,
            http3,
        })
    })
    .await
}

struct Ebbtide {
    endpoint: Endpoint,
    connection: Connection,
    http3: Option<ClientConnection>,
}

impl Session for Ebbtide {
    async fn fetch(&self, name: &str) -> Result<Vec<u8>> {
        if let Some(http3) = &self.http3 {
            let request = Request::get(format!("https://{SERVER_NAME}/{name}"))
                .header(REPEATED_FIELD.0, REPEATED_FIELD.1)
                .body(Body::empty())?;
            let response = http3.send(request).await?;
            ensure!(response.status() == 200, "status {}", response.status());
            return Ok(response.into_body().bytes(MAX_FILE).await?.into());
        }
        let (mut send, mut recv) = self.connection.open_bi().await?;
        send.write_all(&request(name)).await?;
        send.finish()?;
        Ok(recv.read_to_end(MAX_FILE).await?)
    }

    fn update_keys(&self) {
        self.connection.force_key_update();
    }

    async fn migrate(&self, socket: UdpSocket) -> Result<()> {
        Ok(self.connection.migrate(socket).await?)
    }

    async fn open_path(&self, remote: SocketAddr, backup: bool) -> Result<()> {
        let options = PathOptions::new().remote(remote);
        let options = if backup { options.backup() } else { options };
        self.connection.open_path(&options).await?;
        Ok(())
    }

    fn close_first_path(&self) -> Result<()> {
        Ok(self.connection.close_path(PathId::INITIAL)?)
    }

    async fn close(self) {
        match &self.http3 {
            Some(http3) => http3.shutdown().await,
            None => self.connection.close(0u32.into(), b""),
        }
        self.endpoint.wait_idle().await;
    }
}

async fn run_server(options: &Options, server: &ServerOptions) -> Result<()> {
    let mut config = ServerConfig::new(Arc::new(options.server_tls(server)?))?;
    config
        .early_data(options.early_data)
        .transport_config(transport());
    if !options.versions.is_empty() {
        config.versions(&versions(options));
    }
    if let Some(preferred) = server.preferred_address {
        config.preferred_address(preferred);
    }
    let endpoint = Endpoint::server(config, server.listen)?;
    if let Some(preferred) = server.preferred_address {
        endpoint.add_socket(shared_socket(preferred)?)?;
    }
    let server = Arc::new(server.clone());
    while let Some(incoming) = endpoint.accept().await {
        if server.retry && !incoming.remote_address_validated() {
            incoming.retry()?;
        } else if options.http3 {
            spawn(serve_http3(incoming, server.clone()));
        } else {
            spawn(serve_streams(incoming, server.clone()));
        }
    }
    Ok(())
}

/// A socket whose address the relay can bind too, to see what the client sends there.
fn shared_socket(address: SocketAddr) -> Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

async fn accept(incoming: Incoming) -> Result<Connection> {
    Ok(match incoming.accept()?.into_0rtt().await {
        Ok(connection) => connection,
        Err(connecting) => connecting.await?,
    })
}

async fn serve_streams(incoming: Incoming, server: Arc<ServerOptions>) -> Result<()> {
    let connection = accept(incoming).await?;
    loop {
        let (mut send, mut recv) = connection.accept_bi().await?;
        let server = server.clone();
        spawn(async move {
            let request = recv.read_to_end(MAX_REQUEST).await?;
            send.write_chunk(server.answer(&request)?.into()).await?;
            Ok(send.finish()?)
        });
    }
}

async fn serve_http3(incoming: Incoming, server: Arc<ServerOptions>) -> Result<()> {
    let service = tower::service_fn(move |request: Request<Body>| {
        let file = server.file(request.uri().path());
        async move {
            let response = Response::builder().header(REPEATED_FIELD.0, REPEATED_FIELD.1);
            anyhow::Ok(response.body(Full::new(Bytes::from(file?)))?)
        }
    });
    let connection = accept(incoming).await?;
    let http3 = ebbtide_h3::Server::default();
    Ok(http3.serve_connection(connection, service).await?)
}
