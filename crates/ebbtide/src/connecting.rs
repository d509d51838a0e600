//! Connections before their handshake completes.

use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use ebbtide_proto as proto;

use crate::shared::{ConnectionShared, ConnectionState, EndpointState, Topic};
use crate::tcpls::Arrival;
use crate::{Connection, ConnectionError, Endpoint, Side, lock, now};

/// A client's attempt to connect. Await it to accept it; dropping it refuses it.
///
/// ```
/// # async fn example(incoming: ebbtide::Incoming) -> Result<(), Box<dyn std::error::Error>> {
/// if incoming.remote_address_validated() {
///     let connection = incoming.await?;
/// } else {
///     // The client comes back with proof of its address.
///     incoming.retry()?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Incoming {
    endpoint: Endpoint,
    /// `None` only once it has been decided, which consumes `self`.
    attempt: Option<Attempt>,
}

#[derive(Debug)]
pub(crate) enum Attempt {
    Quic(Box<proto::Incoming>),
    /// The lock only keeps `Incoming` and `RetryError` `Sync`.
    Tcp(Mutex<Box<Arrival>>),
}

impl Attempt {
    /// TCP goes first: its attempts cannot be forged, and so cannot starve the others as cheaply.
    pub(crate) fn next(state: &mut EndpointState) -> Option<Self> {
        let tcp = state
            .tcp
            .incoming
            .pop_front()
            .map(Mutex::new)
            .map(Self::Tcp);
        tcp.or_else(|| Some(Self::Quic(state.incoming.pop_front()?.into())))
    }
}

fn unlocked<T>(mutex: Mutex<T>) -> T {
    mutex.into_inner().unwrap_or_else(PoisonError::into_inner)
}

impl Incoming {
    pub(crate) fn new(endpoint: Endpoint, attempt: Attempt) -> Self {
        Self {
            endpoint,
            attempt: Some(attempt),
        }
    }

    /// The address that the client claims.
    pub fn remote_address(&self) -> SocketAddr {
        match self.attempt() {
            Attempt::Quic(quic) => quic.remote_address(),
            Attempt::Tcp(tcp) => lock(tcp).addresses.remote,
        }
    }

    /// The address that the client wrote to, where the system tells.
    pub fn local_ip(&self) -> Option<IpAddr> {
        let local = match self.attempt() {
            Attempt::Quic(quic) => quic.local_address(),
            Attempt::Tcp(tcp) => lock(tcp).addresses.local,
        };
        Some(local.ip()).filter(|ip| !ip.is_unspecified())
    }

    /// Whether a token, or TCP's handshake, shows that the client really receives at its address.
    pub fn remote_address_validated(&self) -> bool {
        match self.attempt() {
            Attempt::Quic(quic) => quic.remote_address_validated(),
            Attempt::Tcp(_) => true,
        }
    }

    /// Whether [`retry`](Self::retry) would succeed.
    pub fn may_retry(&self) -> bool {
        matches!(self.attempt(), Attempt::Quic(quic) if quic.may_retry())
    }

    /// Starts the handshake. Fails if the endpoint has been closed.
    pub fn accept(mut self) -> Result<Connecting, ConnectionError> {
        let attempt = match self.take() {
            Attempt::Quic(quic) => *quic,
            Attempt::Tcp(tcp) => return unlocked(tcp).accept(self.endpoint.shared()),
        };
        self.endpoint.update(|state| {
            if state.closed {
                let refusal = state.proto.refuse(attempt);
                state.queue_reply(refusal);
                return Err(ConnectionError::LocallyClosed);
            }
            let connection = state.proto.accept(now(), attempt);
            Ok(Connecting::new(
                self.endpoint.shared().adopt(state, connection),
            ))
        })
    }

    /// Tells the client that it may not connect.
    pub fn refuse(self) {}

    /// Has the client prove its address first, at the cost of a round trip. It then comes back as
    /// a new, validated attempt.
    pub fn retry(mut self) -> Result<(), RetryError> {
        let sent = match self.take() {
            Attempt::Quic(attempt) => self.endpoint.update(|state| {
                let reply = state.proto.retry(now(), *attempt).map_err(Attempt::Quic);
                reply.map(|reply| state.queue_reply(reply))
            }),
            tcp => Err(tcp),
        };
        sent.map_err(|attempt| {
            self.attempt = Some(attempt);
            RetryError(self)
        })
    }

    /// Drops the attempt without an answer.
    pub fn ignore(mut self) {
        match self.take() {
            Attempt::Quic(attempt) => self.endpoint.update(|state| state.proto.ignore(*attempt)),
            Attempt::Tcp(tcp) => unlocked(tcp).ignore(),
        }
    }

    fn attempt(&self) -> &Attempt {
        self.attempt.as_ref().expect("undecided")
    }

    fn take(&mut self) -> Attempt {
        self.attempt.take().expect("undecided")
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(Attempt::Quic(attempt)) = self.attempt.take() {
            self.endpoint.update(|state| {
                let refusal = state.proto.refuse(*attempt);
                state.queue_reply(refusal);
            });
        }
    }
}

impl IntoFuture for Incoming {
    type Output = Result<Connection, ConnectionError>;
    type IntoFuture = Connecting;

    fn into_future(self) -> Connecting {
        self.accept().unwrap_or(Connecting(None))
    }
}

/// The client has been sent a Retry already and would ignore another, or it came over TCP.
#[derive(Debug, thiserror::Error)]
#[error("the client cannot be sent a Retry")]
pub struct RetryError(Incoming);

impl RetryError {
    /// The attempt, still undecided.
    pub fn into_incoming(self) -> Incoming {
        self.0
    }
}

/// A handshake under way; a future for the connection.
///
/// Cancel safe when awaited by reference. Dropping it abandons the handshake.
#[derive(Debug)]
#[must_use = "dropping this abandons the handshake"]
pub struct Connecting(Option<Connection>);

impl Connecting {
    pub(crate) fn new(shared: Arc<ConnectionShared>) -> Self {
        Self(Some(Connection::new(shared)))
    }

    /// The connection, for use before the handshake completes.
    ///
    /// A client gets it if it holds a ticket that allows 0-RTT. **What it then sends can be replayed
    /// by an attacker.** If the server refuses early data, streams are sent again by themselves;
    /// datagrams are lost.
    ///
    /// A server gets it once the ClientHello has been handled. Until
    /// [`established`](Connection::established), the client is unauthenticated, and what it sends
    /// may be a replay.
    ///
    /// Cancelling this abandons the handshake.
    ///
    /// ```
    /// # async fn example(connecting: ebbtide::Connecting) -> Result<(), Box<dyn std::error::Error>> {
    /// let connection = match connecting.into_0rtt().await {
    ///     Ok(early) => early,
    ///     Err(connecting) => connecting.await?,
    /// };
    /// # Ok(())
    /// # }
    /// ```
    pub async fn into_0rtt(self) -> Result<Connection, Self> {
        let Some(connection) = &self.0 else {
            return Err(self);
        };
        let usable = |state: &mut ConnectionState| {
            let usable = state.proto.has_early_keys() || !state.proto.is_handshaking();
            (usable || state.proto.side() == Side::Client).then_some(usable)
        };
        match connection.shared().wait_for(Topic::Lifecycle, usable).await {
            Ok(true) => Ok(connection.clone()),
            _ => Err(self),
        }
    }

    /// The peer's address, unless the endpoint was closed before the handshake could start.
    pub fn remote_address(&self) -> Option<SocketAddr> {
        self.0.as_ref().map(Connection::remote_address)
    }
}

impl Future for Connecting {
    type Output = Result<Connection, ConnectionError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(connection) = &self.0 {
            let mut state = connection.shared().lock();
            // One that completed and then closed is still handed over: it may hold data.
            if state.proto.is_handshaking() {
                state.check_open()?;
                state.connecting = Some(cx.waker().clone());
                return Poll::Pending;
            }
        }
        Poll::Ready(self.0.take().ok_or(ConnectionError::LocallyClosed))
    }
}
