//! What the test endpoints share: their command line, TLS settings and the client's script.
//!
//! They speak the interop runner's `hq-interop` (`GET /name` on a stream, answered by the file's
//! bytes) or HTTP/3. `aioquic_endpoint.py` takes the same command line.

use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use futures_util::future::try_join_all;
use rustls::crypto::aws_lc_rs::cipher_suite::{
    TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The name in the server's certificate.
pub const SERVER_NAME: &str = "localhost";
/// Idle and handshake timeout: long enough for any back-off that the relay's faults cause.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The longest `hq-interop` request.
pub const MAX_REQUEST: usize = 1024;
/// The largest file.
pub const MAX_FILE: usize = 64 << 20;
/// A field on every HTTP/3 message, for a QPACK encoder to put in its dynamic table.
pub const REPEATED_FIELD: (&str, &str) = ("x-interop", "the same value on every single message");
/// How far into a transfer the client updates its keys, migrates or closes a path.
const MID_TRANSFER: Duration = Duration::from_millis(200);

#[derive(Parser)]
pub struct Options {
    /// Speak HTTP/3 instead of hq-interop.
    #[arg(long)]
    pub http3: bool,
    /// Prefer ChaCha20-Poly1305, and offer nothing else if the stack allows that.
    #[arg(long)]
    pub chacha20: bool,
    /// Send or accept 0-RTT data.
    #[arg(long)]
    pub early_data: bool,
    /// QUIC versions, most preferred first, in place of the stack's default.
    #[arg(long, value_delimiter = ',')]
    pub versions: Vec<Version>,
    #[command(subcommand)]
    pub role: Role,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Version {
    V1,
    V2,
    Reverso,
}

#[derive(Subcommand)]
pub enum Role {
    Client(ClientOptions),
    Server(ServerOptions),
}

#[derive(Args)]
pub struct ClientOptions {
    #[arg(long)]
    pub connect: SocketAddr,
    /// Another address of the server, to open a second path to before any download.
    #[arg(long)]
    pub second_path: Option<SocketAddr>,
    /// Make the second path a backup.
    #[arg(long)]
    pub backup: bool,
    #[arg(long)]
    pub ca: PathBuf,
    /// The folder to download to.
    #[arg(long)]
    pub out: PathBuf,
    #[arg(long)]
    pub plan: Plan,
    #[arg(required = true)]
    pub names: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Plan {
    /// All files at once, on one connection.
    Together,
    /// A connection for each file, all at once.
    Separate,
    /// The first file, then the rest on a resumed connection.
    Resume,
    /// The first file, then the rest on the same connection.
    WarmUp,
    /// As `warm-up`, with a key update during the rest.
    KeyUpdate,
    /// As `warm-up`, with a move to a new socket during the rest.
    Migrate,
    /// As `warm-up`, with the first path closed during the rest.
    Abandon,
}

#[derive(Args, Clone)]
pub struct ServerOptions {
    #[arg(long)]
    pub listen: SocketAddr,
    #[arg(long)]
    pub cert: PathBuf,
    #[arg(long)]
    pub key: PathBuf,
    /// The folder to serve.
    #[arg(long)]
    pub root: PathBuf,
    /// Validate every client's address with a Retry.
    #[arg(long)]
    pub retry: bool,
    #[arg(long)]
    pub preferred_address: Option<SocketAddr>,
}

impl Options {
    pub fn alpn(&self) -> &'static [u8] {
        if self.http3 { b"h3" } else { b"hq-interop" }
    }

    pub fn client_tls(&self, client: &ClientOptions) -> Result<rustls::ClientConfig> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&client.ca)?)?;
        let mut tls = rustls::ClientConfig::builder_with_provider(self.provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth();
        tls.alpn_protocols = vec![self.alpn().to_vec()];
        tls.enable_early_data = self.early_data;
        tls.key_log = Arc::new(rustls::KeyLogFile::new());
        Ok(tls)
    }

    pub fn server_tls(&self, server: &ServerOptions) -> Result<rustls::ServerConfig> {
        let chain = vec![CertificateDer::from_pem_file(&server.cert)?];
        let mut tls = rustls::ServerConfig::builder_with_provider(self.provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(&server.key)?)?;
        tls.alpn_protocols = vec![self.alpn().to_vec()];
        // RFC 9001 section 4.6.1 allows only these two values.
        tls.max_early_data_size = if self.early_data { u32::MAX } else { 0 };
        tls.key_log = Arc::new(rustls::KeyLogFile::new());
        Ok(tls)
    }

    fn provider(&self) -> Arc<CryptoProvider> {
        let mut provider = aws_lc_rs::default_provider();
        if self.chacha20 {
            // rustls refuses to do QUIC without AES-128 in the list.
            provider.cipher_suites = vec![TLS13_CHACHA20_POLY1305_SHA256, TLS13_AES_128_GCM_SHA256];
        }
        Arc::new(provider)
    }
}

impl ClientOptions {
    /// A new socket on the server's loopback address.
    pub fn socket(&self) -> Result<UdpSocket> {
        Ok(UdpSocket::bind((self.connect.ip(), 0))?)
    }

    pub fn save(&self, name: &str, contents: &[u8]) -> Result<()> {
        Ok(fs::write(self.out.join(name), contents)?)
    }
}

impl ServerOptions {
    /// The file at a request's path, such as `/name`.
    pub fn file(&self, path: &str) -> Result<Vec<u8>> {
        let name = path.strip_prefix('/').context("a relative path")?;
        ensure!(!name.contains('/'), "a path outside the folder: {path:?}");
        fs::read(self.root.join(name)).with_context(|| format!("reading {name:?}"))
    }

    /// The answer to an `hq-interop` request.
    pub fn answer(&self, request: &[u8]) -> Result<Vec<u8>> {
        let line = str::from_utf8(request)?.trim_end();
        self.file(line.strip_prefix("GET ").context("not a GET request")?)
    }
}

/// The `hq-interop` request for a file.
pub fn request(name: &str) -> Vec<u8> {
    format!("GET /{name}\r\n").into_bytes()
}

/// One client connection of an asynchronous stack, on a socket of its own.
#[allow(
    async_fn_in_trait,
    reason = "used on one thread, so no future need be Send"
)]
pub trait Session {
    async fn fetch(&self, name: &str) -> Result<Vec<u8>>;
    fn update_keys(&self);
    async fn migrate(&self, socket: UdpSocket) -> Result<()>;
    async fn open_path(&self, remote: SocketAddr, backup: bool) -> Result<()>;
    fn close_first_path(&self) -> Result<()>;
    async fn close(self);
}

/// Downloads the files as the plan says, on connections from `connect`.
pub async fn follow_plan<S: Session>(
    client: &ClientOptions,
    connect: impl AsyncFn() -> Result<S>,
) -> Result<()> {
    let connect = async || {
        let session = connect().await?;
        if let Some(remote) = client.second_path {
            session.open_path(remote, client.backup).await?;
        }
        anyhow::Ok(session)
    };
    let on_new_connection = async |names: &[String]| {
        let session = connect().await?;
        download(client, &session, names).await?;
        session.close().await;
        anyhow::Ok(())
    };
    let (first, rest) = client.names.split_at(1);
    match client.plan {
        Plan::Together => on_new_connection(&client.names).await?,
        Plan::Separate => {
            try_join_all(client.names.chunks(1).map(&on_new_connection)).await?;
        }
        Plan::Resume => {
            on_new_connection(first).await?;
            on_new_connection(rest).await?;
        }
        Plan::WarmUp | Plan::KeyUpdate | Plan::Migrate | Plan::Abandon => {
            let session = connect().await?;
            download(client, &session, first).await?;
            tokio::try_join!(download(client, &session, rest), disturb(client, &session))?;
            session.close().await;
        }
    }
    Ok(())
}

async fn download(client: &ClientOptions, session: &impl Session, names: &[String]) -> Result<()> {
    try_join_all(names.iter().map(async |name| {
        let contents = session.fetch(name).await;
        client.save(name, &contents.with_context(|| format!("fetching {name}"))?)
    }))
    .await?;
    Ok(())
}

async fn disturb(client: &ClientOptions, session: &impl Session) -> Result<()> {
    tokio::time::sleep(MID_TRANSFER).await;
    match client.plan {
        Plan::KeyUpdate => session.update_keys(),
        Plan::Migrate => session.migrate(client.socket()?).await?,
        Plan::Abandon => session.close_first_path()?,
        _ => {}
    }
    Ok(())
}

/// Runs a server's task in the background, and logs its failure.
pub fn spawn(task: impl Future<Output = Result<()>> + Send + 'static) {
    tokio::spawn(async {
        if let Err(error) = task.await {
            eprintln!("{error:#}");
        }
    });
}
