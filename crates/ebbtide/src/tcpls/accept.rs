//! Takes a server's TCP connections to a new session, or to the one that they join.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_proto::Addresses;
use ebbtide_proto::internal::tcpls::{
    Acceptor, Action, Attempt, Purpose, Session, SessionId, SocketId,
};
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use tokio::sync::oneshot;

use super::inbox::Inbox;
use super::wire::Wire;
use super::{TcpCore, addresses_of, kernel, start};
use crate::shards::Siblings;
use crate::shared::EndpointShared;
use crate::{Connecting, ConnectionError, Endpoint, Side, lock, now};

/// The pause after a failed `accept`: descriptors have most likely run out, and a retry would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// # TCP
impl Endpoint {
    /// Accepts TCPLS on a listening socket, and returns its address. New sessions come out of
    /// [`accept`](Self::accept), though only after their TLS handshake or with their 0-RTT data:
    /// until then they look like joins.
    ///
    /// The socket closes once the endpoint takes no more connections, and its sessions have ended.
    pub fn listen_tcp(&self, listener: std::net::TcpListener) -> io::Result<SocketAddr> {
        self.prepare_tcp_listener(&listener);
        listener.set_nonblocking(true)?;
        let runtime = lock(&self.shared().state).tcp.runtime.clone();
        let _context = runtime.enter();
        let (address, listener) = (listener.local_addr()?, TcpListener::from_std(listener)?);
        let task = runtime.spawn(listen(self.shared().clone(), listener));
        let mut state = lock(&self.shared().state);
        state.tcp.listeners.push(task.abort_handle());
        if state.closed {
            state.tcp.wind_down();
        }
        Ok(address)
    }

    /// Sets up a listening socket whose connections will go to [`serve_tcp`](Self::serve_tcp), for
    /// the detection of proxies and for Fast Open. What the system refuses is done without.
    pub fn prepare_tcp_listener(&self, listener: &std::net::TcpListener) {
        let acceptor = acceptor(self.shared());
        let fast_open = acceptor.is_some_and(|acceptor| acceptor.fast_open());
        if let Err(error) = kernel::prepare_listener(&SockRef::from(listener), fast_open) {
            tracing::debug!(%error, "the listening socket lacks an option");
        }
    }

    /// Does what [`listen_tcp`](Self::listen_tcp) does with one TCP connection, for a port that
    /// other protocols share. `read` is what has been read from it, such as a ClientHello that
    /// [asks for TCPLS](super::is_tcpls_protocol).
    ///
    /// It fails if the handshake does, and otherwise lasts as long as the TCP connection. Dropping
    /// it cuts that connection, though not the session.
    pub async fn serve_tcp(&self, stream: TcpStream, read: &[u8]) -> Result<(), ConnectionError> {
        serve(self.shared(), stream, Inbox::holding(read)).await
    }
}

async fn listen(endpoint: Arc<EndpointShared>, listener: TcpListener) {
    loop {
        let Ok((stream, remote)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let endpoint = endpoint.clone();
        tokio::spawn(async move {
            if let Err(error) = serve(&endpoint, stream, Inbox::default()).await {
                tracing::debug!(%remote, %error, "TCP connection failed");
            }
        });
    }
}

fn acceptor(endpoint: &EndpointShared) -> Option<Acceptor> {
    let mut state = lock(&endpoint.state);
    if let Some(latest) = Acceptor::of(&state.proto) {
        state.tcp.acceptor = Some(latest);
    }
    state.tcp.acceptor.clone()
}

fn failed(error: impl Into<io::Error>) -> ConnectionError {
    ConnectionError::Tcp(error.into().into())
}

async fn serve(
    endpoint: &Arc<EndpointShared>,
    stream: TcpStream,
    inbox: Inbox,
) -> Result<(), ConnectionError> {
    let acceptor = acceptor(endpoint).ok_or(ConnectionError::LocallyClosed)?;
    let addresses = stream
        .peer_addr()
        .and_then(|remote| addresses_of(&stream, remote))
        .map_err(failed)?;
    let mut wire = Wire::new(stream, Side::Server, inbox).map_err(failed)?;
    let mut attempt = acceptor.attempt(now(), addresses)?;
    let patience = acceptor.timeout().unwrap_or(Duration::MAX);
    let purpose = tokio::time::timeout(patience, handshake(&mut wire, &mut attempt)).await;
    let purpose = match purpose.map_err(failed)? {
        Ok(purpose) => purpose,
        Err(error) => {
            wire.close(attempt.take_output(), ()).await;
            return Err(error);
        }
    };

    let (owner, closed) = oneshot::channel();
    wire.owner = Some(owner);
    let refusal = match purpose {
        Purpose::Session => queue(endpoint, attempt, wire),
        Purpose::Join(id) => join(endpoint, id, attempt, wire),
    };
    if let Some((wire, refusal)) = refusal {
        wire.close(refusal, ()).await;
        return Err(failed(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "we refused its join",
        )));
    }
    let _never_sent = closed.await;
    Ok(())
}

async fn handshake(wire: &mut Wire, attempt: &mut Attempt) -> Result<Purpose, ConnectionError> {
    loop {
        let taken = attempt.receive(wire.inbox.unread())?;
        wire.inbox.consume(taken);
        if let Some(purpose) = attempt.purpose() {
            return Ok(purpose);
        }
        wire.stream
            .write_all(&attempt.take_output())
            .await
            .map_err(failed)?;
        if poll_fn(|cx| wire.poll_read(cx)).await.map_err(failed)? == 0 {
            return Err(failed(io::ErrorKind::UnexpectedEof));
        }
    }
}

fn queue(endpoint: &EndpointShared, mut attempt: Attempt, wire: Wire) -> Option<(Wire, Vec<u8>)> {
    let has_room = attempt.admit();
    let session = attempt.into_session(now())?;
    let mut state = lock(&endpoint.state);
    let arrival = Box::new(Arrival {
        addresses: session.addresses(),
        undecided: Some((session, wire)),
        runtime: state.tcp.runtime.clone(),
    });
    if has_room && Acceptor::of(&state.proto).is_some() {
        state.tcp.incoming.push_back(arrival);
        endpoint.incoming.notify_waiters();
    }
    None
}

/// Returns the socket if it is refused, with what to write to it.
fn join(
    endpoint: &Arc<EndpointShared>,
    id: SessionId,
    attempt: Attempt,
    wire: Wire,
) -> Option<(Wire, Vec<u8>)> {
    let find = |shard: Arc<EndpointShared>| lock(&shard.state).tcp.joinable.get(&id).cloned();
    let Some(connection) = Siblings::around(endpoint).find_map(find) else {
        return Some((wire, attempt.refuse()));
    };
    connection.update(|state| {
        let tcp = state.proto.tcp();
        match tcp.session.join(now(), attempt) {
            Ok(socket) => tcp.accepted.push((socket, wire)),
            Err(refusal) => return Some((wire, refusal)),
        }
        None
    })
}

/// A new session that awaits the application's decision. Dropping it refuses it.
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) addresses: Addresses,
    undecided: Option<(Session, Wire)>,
    runtime: runtime::Handle,
}

impl Arrival {
    pub(crate) fn accept(
        mut self,
        endpoint: &Arc<EndpointShared>,
    ) -> Result<Connecting, ConnectionError> {
        let undecided = (!lock(&endpoint.state).closed).then(|| self.undecided.take());
        let (session, wire) = undecided.flatten().ok_or(ConnectionError::LocallyClosed)?;
        let core = TcpCore {
            session,
            driver: None,
            accepted: vec![(SocketId::FIRST, wire)],
            routes: Vec::new(),
        };
        start(endpoint, core, Vec::new()).map(Connecting::new)
    }

    pub(crate) fn ignore(mut self) {
        self.undecided = None;
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        let Some((mut session, wire)) = self.undecided.take() else {
            return;
        };
        session.refuse(now());
        if let Some(Action::Close(_, last)) = std::iter::from_fn(|| session.poll_action()).last() {
            self.runtime.spawn(wire.close(last, ()));
        }
    }
}
