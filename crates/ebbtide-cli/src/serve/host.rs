//! What every server of the tool does first: load credentials, listen, and say where.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::Path;
use std::sync::Arc;

use ebbtide::psp::Counters;
use ebbtide::{
    Endpoint, EndpointConfig, ServerConfig, Shards, SharedKeys, TransportConfig, VarInt,
};
use futures_util::future::{BoxFuture, join_all};
use serde_json::json;
use socket2::{Domain, Socket, Type};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::metrics;
pub(crate) use super::reload::Credentials;
use super::ticket_keys::TicketKeys;
use super::workers::Worker;
use crate::args::{CommonArgs, ServerArgs};
use crate::error::{Error, Kind, Result};
use crate::{console, limits, psp, tls, transport, tuning};

pub(crate) const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 4433);

pub(crate) struct Host {
    workers: Vec<Worker>,
    /// Cancelled once the server takes no more clients.
    pub(super) draining: CancellationToken,
    pub(crate) tls: rustls::ServerConfig,
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) addresses: Vec<SocketAddr>,
    metrics: Option<SocketAddr>,
    psp_addresses: Vec<SocketAddr>,
    /// The flags that a client needs for its credentials.
    client_flags: String,
}

pub(crate) fn needs_credentials(server: &ServerArgs, common: &CommonArgs) -> bool {
    common.token_file.is_some() || server.client_ca.is_some()
}

impl Host {
    pub(crate) fn start(
        server: &ServerArgs,
        common: &CommonArgs,
        configure: impl FnOnce(&mut ServerConfig),
    ) -> Result<Self> {
        Self::start_tuned(server, common, |_| {}, configure)
    }

    pub(super) fn start_tuned(
        server: &ServerArgs,
        common: &CommonArgs,
        tune: impl FnOnce(&mut TransportConfig),
        configure: impl FnOnce(&mut ServerConfig),
    ) -> Result<Self> {
        let wanted = if server.listen.is_empty() {
            &[DEFAULT_ADDRESS][..]
        } else {
            &server.listen
        };
        check_exposure(wanted, server, common)?;
        psp::check_server(server, common)?;
        let operations = &server.operations;
        let credentials = Credentials::load_and_watch(common)?;
        let client_ca = server.client_ca.as_deref();
        let mut tls = tls::server_config(credentials.clone(), client_ca, common)?;
        let keys = (operations.ticket_key.as_deref())
            .map(|path| TicketKeys::load_and_watch(path, client_ca, credentials.clone()))
            .transpose()?;
        if let Some(keys) = &keys {
            tls.ticketer = Arc::new(keys.tickets.clone());
        }
        let mut config = tuned_config(tls.clone(), common, tune)?;
        operations.set_caps(&mut config);
        configure(&mut config);

        let (sockets, addresses) = bind_all(wanted)?;
        if addresses.len() > 1 {
            // A wildcard is no address that a client could use.
            let named = addresses.iter().filter(|at| !at.ip().is_unspecified());
            config.announce_addresses(named.copied());
        }
        let mut shared = operations.endpoint_config()?;
        keep_own_resets(&mut shared, &credentials, &addresses);
        if let Some(keys) = &keys {
            shared.token_keys(&keys.tokens);
            if operations.share_resets {
                shared.reset_keys(&keys.tokens);
            }
        }
        let threads = common.threads.unwrap_or(1);
        let workers = start_workers(shared, config, sockets, threads)
            .map_err(|error| Error::io("cannot start the server's threads", &error))?;
        let mut psp_addresses = Vec::new();
        for (worker, shard) in workers.iter().zip(0..) {
            let _context = worker.runtime.enter();
            psp_addresses.extend(psp::listen(&worker.endpoint, wanted, server, shard)?);
        }
        let draining = CancellationToken::new();
        let metrics = (operations.metrics)
            .map(|at| metrics::listen(at, workers[0].endpoint.clone(), draining.clone()))
            .transpose()?;

        let mut client_flags = String::new();
        if let Some(path) = &common.token_file {
            client_flags += &format!(" --token-file {}", quote(path));
        }
        if server.client_ca.is_some() {
            client_flags += " --cert cert.pem --key key.pem";
        }
        Ok(Self {
            workers,
            draining,
            metrics,
            psp_addresses,
            tls,
            credentials,
            addresses,
            client_flags,
        })
    }

    /// Says where the server is, and offers `command` for an address that clients can reach.
    pub(crate) fn announce(&self, command: impl FnOnce(SocketAddr) -> String) -> Result<()> {
        let pin = self.credentials.pin();
        for address in &self.addresses {
            console::note(format_args!("listening on {address}"));
        }
        for address in &self.psp_addresses {
            console::note(format_args!("PSP on {address}"));
        }
        console::note(format_args!("pin {pin}"));
        let outward = self
            .addresses
            .iter()
            .find(|address| !address.ip().is_loopback());
        let command = command(reachable(*outward.unwrap_or(&self.addresses[0])));
        // Shells would take an IPv6 address's brackets for a pattern.
        let words: Vec<String> = command
            .split(' ')
            .map(|word| quote(word.as_ref()))
            .collect();
        console::note(format_args!(
            "ebbtide {} --pin {pin}{}",
            words.join(" "),
            self.client_flags
        ));
        if let Some(address) = self.metrics {
            console::note(format_args!("metrics at http://{address}/metrics"));
        }
        let mut hello = json!({ "ok": true, "listen": self.addresses, "pin": pin.to_string() });
        if !self.psp_addresses.is_empty() {
            hello["psp"] = json!(self.psp_addresses);
        }
        if let Some(address) = self.metrics {
            hello["metrics"] = json!(address);
        }
        console::json(&hello)
    }

    /// Runs what `serve` makes of each shard and its TCP listeners, on that shard's thread. The
    /// future ends once all of those have, and dropping it ends them.
    pub(crate) fn spawn<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        serve: impl Fn(Endpoint, Vec<TcpListener>) -> io::Result<F>,
    ) -> Result<BoxFuture<'static, Vec<()>>> {
        let mut tasks = JoinSet::new();
        for worker in &mut self.workers {
            let _context = worker.runtime.enter();
            let serving = serve(
                worker.endpoint.clone(),
                std::mem::take(&mut worker.listeners),
            );
            tasks.spawn(serving.map_err(|error| Error::io("cannot listen on TCP", &error))?);
        }
        Ok(Box::pin(tasks.join_all()))
    }

    pub(crate) async fn close(&self, code: VarInt) {
        let endpoints = || self.workers.iter().map(|worker| &worker.endpoint);
        join_all(endpoints().map(|endpoint| transport::close(endpoint, code))).await;
        if !self.psp_addresses.is_empty() {
            let mut counters = Counters::default();
            endpoints().for_each(|endpoint| counters += endpoint.psp_counters());
            console::note(psp::summary(&counters));
        }
    }
}

fn check_exposure(wanted: &[SocketAddr], server: &ServerArgs, common: &CommonArgs) -> Result<()> {
    let is_exposed = |at: &&SocketAddr| !at.ip().to_canonical().is_loopback() && !server.public;
    if let Some(exposed) = wanted.iter().find(is_exposed)
        && !needs_credentials(server, common)
    {
        return Err(Error::usage(format!(
            "listening on {exposed} would let anyone in; add --token-file (see `ebbtide token`) \
             or --client-ca, or --public if that is what you want"
        )));
    }
    match server.operations.metrics.iter().find(is_exposed) {
        Some(exposed) => Err(Error::usage(format!(
            "anyone could read the metrics on {exposed}; add --public if that is what you want"
        ))),
        None => Ok(()),
    }
}

type Sockets = Vec<(UdpSocket, TcpListener)>;

fn bind_all(wanted: &[SocketAddr]) -> Result<(Sockets, Vec<SocketAddr>)> {
    let one = |address: &SocketAddr| {
        bind(*address, is_v6_only(*address, wanted))
            .and_then(|(udp, tcp)| udp.local_addr().map(|bound| ((udp, tcp), bound)))
            .map_err(|error| cannot_listen(*address, &error))
    };
    wanted.iter().map(one).collect()
}

fn start_workers(
    shared: EndpointConfig,
    config: ServerConfig,
    mut sockets: Sockets,
    threads: u16,
) -> io::Result<Vec<Worker>> {
    let (socket, listener) = sockets.remove(0);
    let mut shards = Shards::new(shared, config, socket, threads.into())?;
    shards.listen_tcp(listener)?;
    for (socket, listener) in sockets {
        shards.add_socket(socket)?;
        shards.listen_tcp(listener)?;
    }
    shards.into_iter().enumerate().map(Worker::start).collect()
}

pub(crate) fn quic_config(tls: rustls::ServerConfig, common: &CommonArgs) -> Result<ServerConfig> {
    tuned_config(tls, common, |_| {})
}

fn tuned_config(
    tls: rustls::ServerConfig,
    common: &CommonArgs,
    tune: impl FnOnce(&mut TransportConfig),
) -> Result<ServerConfig> {
    let mut transport = transport::config(common)?;
    transport.max_concurrent_bidi_streams(limits::REQUESTS_PER_CONNECTION);
    // It is offered only if the endpoint has a socket for it.
    transport.psp(Some(psp::config(common)));
    tune(&mut transport);
    let mut config = ServerConfig::new(Arc::new(tls)).map_err(transport::refused)?;
    config.transport_config(Arc::new(transport));
    Ok(config)
}

/// A restarted server has the same secret, and so can tell its old clients at once to reconnect.
/// Another with the same key must not, or it would hand out resets for this one's connections
/// (RFC 9000, section 21.11); so the secret is also tied to this machine and these sockets.
fn keep_own_resets(config: &mut EndpointConfig, credentials: &Credentials, sockets: &[SocketAddr]) {
    if let Ok(interfaces) = if_addrs::get_if_addrs() {
        let machine: BTreeSet<IpAddr> = interfaces.iter().map(|interface| interface.ip()).collect();
        let secret = credentials.derive(&format!("resets {sockets:?} {machine:?}"));
        config.reset_keys(&SharedKeys::new(&secret));
    }
}

/// `[::]` takes IPv4 too, unless that has a socket of its own on the port.
pub(crate) fn is_v6_only(address: SocketAddr, all: &[SocketAddr]) -> bool {
    all.iter()
        .any(|other| other.is_ipv4() && other.port() == address.port())
}

/// Binds UDP, and TCP on the same port number.
pub(crate) fn bind(address: SocketAddr, v6_only: bool) -> io::Result<(UdpSocket, TcpListener)> {
    let mut attempts = if address.port() == 0 {
        tuning::PORT_ATTEMPTS
    } else {
        1
    };
    loop {
        let udp = UdpSocket::from(open(address, Type::DGRAM, v6_only)?);
        attempts -= 1;
        match open(udp.local_addr()?, Type::STREAM, v6_only) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && attempts > 0 => {}
            tcp => return Ok((udp, tcp?.into())),
        }
    }
}

pub(crate) fn open(address: SocketAddr, kind: Type, v6_only: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(v6_only)?;
    }
    // A restart need not wait for old connections to fade. UDP would share the port instead.
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(tuning::TCP_BACKLOG)?;
    }
    Ok(socket)
}

fn cannot_listen(address: SocketAddr, error: &io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::AddrInUse => "stop what uses that port, or pick another with --listen",
        io::ErrorKind::PermissionDenied => "pick a port above 1023 with --listen",
        _ => "give --listen an address of this machine",
    };
    Error::new(
        Kind::Listen,
        format!("cannot listen on {address}: {error}; {remedy}"),
    )
}

/// Nobody can connect to a wildcard, so one of this machine's addresses stands in for it.
fn reachable(address: SocketAddr) -> SocketAddr {
    if !address.ip().is_unspecified() {
        return address;
    }
    let loopback: IpAddr = match address {
        SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    };
    let outward = if_addrs::get_if_addrs()
        .unwrap_or_default()
        .into_iter()
        .filter(|interface| interface.is_oper_up())
        .filter(|interface| !interface.is_loopback() && !interface.is_link_local())
        // A tunnel's address, such as our own VPN's, is reached only from inside it.
        .filter(|interface| !interface.is_p2p())
        .map(|interface| interface.ip())
        .filter(|ip| ip.is_ipv4() || address.is_ipv6())
        .min_by_key(|ip| ip.is_ipv4());
    SocketAddr::new(outward.unwrap_or(loopback), address.port())
}

/// One word for a POSIX shell.
fn quote(word: &Path) -> String {
    let word = word.to_string_lossy();
    match word
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c))
    {
        true => word.into_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
