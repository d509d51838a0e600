//! Makes a client's TCP connections.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ebbtide_proto::Addresses;
use ebbtide_proto::internal::tcpls::Session;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;
use tokio::time::{Instant, sleep};

use super::inbox::Inbox;
use super::wire::Wire;
use super::{TcpCore, addresses_of, kernel, start};
use crate::internal::by_turns;
use crate::shared::{ConnectionShared, EndpointShared};
use crate::{
    ClientConfig, ConnectError, Connecting, Endpoint, PathError, PathId, PathOptions, Side, lock,
    now,
};

/// RFC 8305 §5.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

pub(super) type Dial = Pin<Box<dyn Future<Output = io::Result<(Wire, Addresses)>> + Send>>;

impl Endpoint {
    /// Starts a connection over TCP, to whichever of a server's addresses answers first (Happy
    /// Eyeballs, RFC 8305). They are tried in order, IPv4 and IPv6 taking turns, each 250 ms after
    /// the one before or as soon as that fails.
    ///
    /// It is TCPLS, unless the [carrier](ClientConfig::carrier) is plain TLS.
    pub fn connect_tcp(
        &self,
        config: ClientConfig,
        addresses: &[SocketAddr],
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        connect(
            self.shared(),
            config,
            &PathOptions::new(),
            addresses,
            server_name,
        )
    }
}

pub(crate) fn connect(
    endpoint: &Arc<EndpointShared>,
    config: ClientConfig,
    options: &PathOptions,
    addresses: &[SocketAddr],
    server_name: &str,
) -> Result<Connecting, ConnectError> {
    let remotes = by_turns(addresses.iter().copied());
    let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
    let addresses = Addresses {
        local: options.local.unwrap_or(nowhere),
        remote: remotes.first().copied().unwrap_or(nowhere),
    };
    let core = TcpCore {
        session: Session::connect(
            now(),
            &lock(&endpoint.state).proto,
            config,
            addresses,
            server_name,
        )?,
        driver: None,
        accepted: Vec::new(),
        routes: vec![(PathId::INITIAL, options.clone())],
    };
    let connection = start(endpoint, core, remotes).map_err(|_| ConnectError::EndpointClosed)?;
    Ok(Connecting::new(connection))
}

pub(crate) fn open_path(
    connection: &Arc<ConnectionShared>,
    options: &PathOptions,
    remote: SocketAddr,
) -> Result<PathId, PathError> {
    let source = options
        .source_for(remote)
        .map_err(|error| PathError::Socket(error.into()))?;
    let addresses = Addresses {
        local: (source, 0).into(),
        remote,
    };
    connection.update(|state| {
        state.check_open()?;
        let tcp = state.proto.tcp();
        let id = tcp
            .session
            .open_path(now(), addresses, options.status)
            .map_err(PathError::from_core)?;
        tcp.add_route(id, options);
        Ok(id)
    })
}

impl TcpCore {
    pub(super) fn add_route(&mut self, id: PathId, options: &PathOptions) {
        let paths = self.session.paths();
        self.routes
            .retain(|(id, _)| paths.iter().any(|path| path.id == *id));
        self.routes.push((id, options.clone()));
    }

    pub(super) fn route(&self, id: PathId) -> PathOptions {
        let route = self.routes.iter().find(|(known, _)| *known == id);
        route
            .map(|(_, options)| options.clone())
            .unwrap_or_default()
    }
}

/// Connects to the first of `remotes` that answers.
pub(super) async fn race(
    options: PathOptions,
    remotes: Vec<SocketAddr>,
    fast_open: bool,
) -> io::Result<(Wire, Addresses)> {
    // With Fast Open a socket is connected before anything has answered, and would always win.
    let fast_open = fast_open && remotes.len() == 1;
    let (mut waiting, mut attempts) = (remotes.into_iter(), Vec::<Dial>::new());
    let (mut delay, mut failure) = (pin!(sleep(ATTEMPT_DELAY)), None);
    poll_fn(|cx| {
        loop {
            let mut is_next_due = attempts.is_empty() || delay.as_mut().poll(cx).is_ready();
            for at in (0..attempts.len()).rev() {
                match attempts[at].as_mut().poll(cx) {
                    Poll::Ready(Ok(connected)) => return Poll::Ready(Ok(connected)),
                    Poll::Ready(Err(error)) => {
                        drop(attempts.remove(at));
                        (failure, is_next_due) = (Some(error), true);
                    }
                    Poll::Pending => {}
                }
            }
            match is_next_due.then(|| waiting.next()).flatten() {
                Some(remote) => attempts.push(Box::pin(dial(options.clone(), remote, fast_open))),
                None if attempts.is_empty() => {
                    return Poll::Ready(Err(failure
                        .take()
                        .unwrap_or(io::ErrorKind::AddrNotAvailable.into())));
                }
                None => return Poll::Pending,
            }
            delay.as_mut().reset(Instant::now() + ATTEMPT_DELAY);
        }
    })
    .await
}

/// The source address is looked up each time, so a path follows its interface.
async fn dial(
    mut options: PathOptions,
    remote: SocketAddr,
    fast_open: bool,
) -> io::Result<(Wire, Addresses)> {
    // The port of a connection that was lost is not free yet.
    options.local.iter_mut().for_each(|local| local.set_port(0));
    let socket = match options.local.is_some() || options.interface.is_some() {
        true => options.bind(Type::STREAM, remote)?,
        false => Socket::new(Domain::for_address(remote), Type::STREAM, None)?,
    };
    socket.set_nonblocking(true)?;
    if fast_open && let Err(error) = kernel::ask_for_fast_open(&socket) {
        tracing::debug!(%error, "TCP Fast Open is unavailable");
    }
    let stream = TcpSocket::from_std_stream(socket.into())
        .connect(remote)
        .await?;
    let addresses = addresses_of(&stream, remote)?;
    Ok((
        Wire::new(stream, Side::Client, Inbox::default())?,
        addresses,
    ))
}
