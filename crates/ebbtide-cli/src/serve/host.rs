//! What every server of the tool does first: load credentials, listen, and say where.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::Path;
use std::sync::Arc;

use ebbtide::{Endpoint, EndpointConfig, ServerConfig, TransportConfig, VarInt};
use serde_json::json;
use socket2::{Domain, Socket, Type};

pub(crate) use super::reload::Credentials;
use crate::args::{CommonArgs, ServerArgs};
use crate::error::{Error, Kind, Result};
use crate::{console, limits, psp, tls, transport};

pub(crate) const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 4433);

pub(crate) struct Host {
    pub(crate) endpoint: Endpoint,
    pub(crate) listeners: Vec<TcpListener>,
    pub(crate) tls: rustls::ServerConfig,
    pub(crate) credentials: Arc<Credentials>,
    addresses: Vec<SocketAddr>,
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
        if let Some(exposed) = wanted
            .iter()
            .find(|address| !address.ip().to_canonical().is_loopback())
            && !server.public
            && !needs_credentials(server, common)
        {
            return Err(Error::usage(format!(
                "listening on {exposed} would let anyone in; add --token-file (see `ebbtide token`) \
                 or --client-ca, or --public if that is what you want"
            )));
        }
        psp::check_server(server, common)?;
        let credentials = Credentials::load_and_watch(common)?;
        let tls = tls::server_config(credentials.clone(), server.client_ca.as_deref(), common)?;
        let mut config = tuned_config(tls.clone(), common, tune)?;
        configure(&mut config);

        let (mut sockets, mut listeners, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
        for address in wanted {
            let v6_only = is_v6_only(*address, wanted);
            let (socket, listener) =
                bind(*address, v6_only).map_err(|error| cannot_listen(*address, &error))?;
            addresses.push(
                socket
                    .local_addr()
                    .map_err(|error| cannot_listen(*address, &error))?,
            );
            sockets.push(socket);
            listeners.push(listener);
        }
        if addresses.len() > 1 {
            // A wildcard is no address that a client could use.
            let named = addresses.iter().filter(|at| !at.ip().is_unspecified());
            config.announce_addresses(named.copied());
        }
        let endpoint = Endpoint::new(
            endpoint_config(&credentials, &addresses),
            Some(config),
            sockets.remove(0),
        )
        .map_err(|error| cannot_listen(addresses[0], &error))?;
        for (socket, address) in sockets.into_iter().zip(&addresses[1..]) {
            endpoint
                .add_socket(socket)
                .map_err(|error| cannot_listen(*address, &error))?;
        }

        let mut client_flags = String::new();
        if let Some(path) = &common.token_file {
            client_flags += &format!(" --token-file {}", quote(path));
        }
        if server.client_ca.is_some() {
            client_flags += " --cert cert.pem --key key.pem";
        }
        Ok(Self {
            psp_addresses: psp::listen(&endpoint, wanted, server)?,
            endpoint,
            listeners,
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
        let mut hello = json!({ "ok": true, "listen": self.addresses, "pin": pin.to_string() });
        if !self.psp_addresses.is_empty() {
            hello["psp"] = json!(self.psp_addresses);
        }
        console::json(&hello)
    }

    pub(crate) async fn close(&self, code: VarInt) {
        transport::close(&self.endpoint, code).await;
        if !self.psp_addresses.is_empty() {
            console::note(psp::summary(&self.endpoint.psp_counters()));
        }
    }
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
fn endpoint_config(credentials: &Credentials, addresses: &[SocketAddr]) -> EndpointConfig {
    let mut config = EndpointConfig::default();
    if let Ok(interfaces) = if_addrs::get_if_addrs() {
        let machine: BTreeSet<IpAddr> = interfaces.iter().map(|interface| interface.ip()).collect();
        let secret = credentials.derive(&format!("resets {addresses:?} {machine:?}"));
        config.reset_keys(&ebbtide::SharedKeys::new(&secret));
    }
    config
}

/// `[::]` takes IPv4 too, unless that has a socket of its own on the port.
pub(crate) fn is_v6_only(address: SocketAddr, all: &[SocketAddr]) -> bool {
    all.iter()
        .any(|other| other.is_ipv4() && other.port() == address.port())
}

/// Binds UDP, and TCP on the same port number.
pub(crate) fn bind(address: SocketAddr, v6_only: bool) -> io::Result<(UdpSocket, TcpListener)> {
    let mut attempts = if address.port() == 0 {
        limits::PORT_ATTEMPTS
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
        socket.listen(limits::TCP_BACKLOG)?;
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
        .map(|interface| interface.ip())
        .filter(|ip| ip.is_ipv4() || address.is_ipv6())
        .max_by_key(|ip| ip.is_ipv6());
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
