//! The handle to an open connection.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ebbtide_proto::{self as proto, WhenFull};

use crate::carrier::Core;
use crate::rustls::pki_types::CertificateDer;
use crate::shared::{ConnectionShared, ConnectionState, Topic};
use crate::{
    ConnectionError, ConnectionStats, Dir, ExportError, HandshakeInfo, MigrateError, RecvStream,
    SendDatagramError, SendStream, Side, StreamId, VarInt, Version, migration, now,
};

/// How long a connection that nobody holds any more may take to deliver its finished streams.
const LINGER: Duration = Duration::from_secs(60);
/// Stands in for a time too long to add to the clock.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);

/// A connection, over QUIC or [TCPLS](crate::tcpls).
///
/// Clones share the same connection. When the last clone and the last stream are dropped, it
/// delivers the streams that were finished, for up to a minute, and closes with code 0.
///
/// ```
/// # async fn example(connection: ebbtide::Connection) -> Result<(), Box<dyn std::error::Error>> {
/// let (mut send, mut recv) = connection.open_bi().await?;
/// send.write_all(b"a request").await?;
/// send.finish()?;
/// let response = recv.read_to_end(64 * 1024).await?;
/// connection.close(0u32.into(), b"done");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Connection(Arc<Handle>);

struct Handle(Arc<ConnectionShared>);

impl Connection {
    pub(crate) fn new(shared: Arc<ConnectionShared>) -> Self {
        Self(Arc::new(Handle(shared)))
    }

    /// Opens a stream in both directions, waiting until the peer allows one more. The peer learns
    /// of it at the first write, flush or read.
    ///
    /// Cancel safe: no stream is opened unless it is returned.
    pub async fn open_bi(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        let (id, early) = self.open(Dir::Bi).await?;
        Ok((
            SendStream::new(self.clone(), id),
            RecvStream::new(self.clone(), id, early),
        ))
    }

    /// Opens a stream towards the peer, waiting until it allows one more.
    ///
    /// Cancel safe: no stream is opened unless it is returned.
    pub async fn open_uni(&self) -> Result<SendStream, ConnectionError> {
        Ok(SendStream::new(self.clone(), self.open(Dir::Uni).await?.0))
    }

    /// The next bidirectional stream that the peer opened, even if the connection has closed since.
    ///
    /// Cancel safe: no stream is lost.
    pub async fn accept_bi(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        let (id, early) = self.accept(Dir::Bi).await?;
        Ok((
            SendStream::new(self.clone(), id),
            RecvStream::new(self.clone(), id, early),
        ))
    }

    /// The next unidirectional stream that the peer opened, even if the connection has closed since.
    ///
    /// Cancel safe: no stream is lost.
    pub async fn accept_uni(&self) -> Result<RecvStream, ConnectionError> {
        let (id, early) = self.accept(Dir::Uni).await?;
        Ok(RecvStream::new(self.clone(), id, early))
    }

    async fn open(&self, dir: Dir) -> Result<(StreamId, bool), ConnectionError> {
        let open = |state: &mut ConnectionState| {
            state.check_open().ok()?;
            Some((
                state.proto.streams().open(dir)?,
                state.proto.is_handshaking(),
            ))
        };
        self.shared().wait_for(Topic::Open, open).await
    }

    async fn accept(&self, dir: Dir) -> Result<(StreamId, bool), ConnectionError> {
        let accept = |state: &mut ConnectionState| {
            let id = state.proto.streams().accept(dir)?;
            Some((id, state.proto.streams().is_0rtt(id)))
        };
        self.shared().wait_for(Topic::Accept, accept).await
    }

    /// Queues an unreliable datagram. If the queue is full, the oldest ones make room.
    pub fn send_datagram(&self, data: Bytes) -> Result<(), SendDatagramError> {
        self.shared()
            .update(|state| queue_datagram(state, data, WhenFull::DropOldest, None))
            .unwrap_or(Ok(()))
    }

    /// The same for a datagram that is not worth sending unless it leaves within `lifetime`.
    pub fn send_datagram_expiring(
        &self,
        data: Bytes,
        lifetime: Duration,
    ) -> Result<(), SendDatagramError> {
        let expiry = Some(after(lifetime));
        self.shared()
            .update(|state| queue_datagram(state, data, WhenFull::DropOldest, expiry))
            .unwrap_or(Ok(()))
    }

    /// The same for a batch, at the cost of one call. It stops at the first that is refused.
    pub fn send_datagrams_expiring(
        &self,
        batch: impl IntoIterator<Item = Bytes>,
        lifetime: Duration,
    ) -> Result<(), SendDatagramError> {
        let expiry = Some(after(lifetime));
        // The caller's iterator must not run under the lock, in case it uses this connection.
        let batch = Vec::from_iter(batch);
        self.shared().update(|state| {
            batch.into_iter().try_for_each(|data| {
                queue_datagram(state, data, WhenFull::DropOldest, expiry).unwrap_or(Ok(()))
            })
        })
    }

    /// Queues an unreliable datagram, waiting for room if need be.
    ///
    /// Cancel safe: the datagram is queued only if this returns.
    pub async fn send_datagram_wait(&self, data: Bytes) -> Result<(), SendDatagramError> {
        let queue = |state: &mut ConnectionState| {
            queue_datagram(state, data.clone(), WhenFull::Block, None)
        };
        self.shared().wait_for(Topic::SendDatagram, queue).await??;
        self.shared().update(|_| Ok(()))
    }

    /// The next datagram from the peer.
    ///
    /// Cancel safe: no datagram is lost.
    pub async fn read_datagram(&self) -> Result<Bytes, ConnectionError> {
        self.shared()
            .wait_for(Topic::ReadDatagram, |state| state.proto.read_datagram())
            .await
    }

    /// Waits for a datagram, and appends those that have arrived to `batch`, up to `limit` of them.
    ///
    /// Cancel safe: no datagram is lost.
    pub async fn read_datagrams(
        &self,
        batch: &mut Vec<Bytes>,
        limit: usize,
    ) -> Result<(), ConnectionError> {
        let before = batch.len();
        let read = |state: &mut ConnectionState| {
            batch.extend(std::iter::from_fn(|| state.proto.read_datagram()).take(limit));
            (batch.len() > before || limit == 0).then_some(())
        };
        self.shared().wait_for(Topic::ReadDatagram, read).await
    }

    /// The largest datagram that can be sent now, or `None` if the peer takes none. It follows the
    /// path's MTU, and may fall as well as rise.
    pub fn max_datagram_size(&self) -> Option<usize> {
        self.shared().lock().proto.max_datagram_size()
    }

    /// Waits until [`max_datagram_size`](Self::max_datagram_size) differs from `known`, and returns it.
    ///
    /// Cancel safe.
    pub async fn max_datagram_size_changed(
        &self,
        known: Option<usize>,
    ) -> Result<Option<usize>, ConnectionError> {
        let changed = |state: &mut ConnectionState| {
            Some(state.proto.max_datagram_size()).filter(|size| *size != known)
        };
        self.shared().wait_for(Topic::Lifecycle, changed).await
    }

    /// Closes at once. Data that the peer has not acknowledged may never reach it.
    pub fn close(&self, code: VarInt, reason: &[u8]) {
        self.shared()
            .update_now(|state| state.proto.close(now(), code, reason));
    }

    /// Closes once the peer has acknowledged everything written, or after `timeout` regardless.
    /// Succeeds if it did acknowledge it all, which does not prove that its application read it.
    /// Streams that were reset or stopped do not count.
    ///
    /// If this is cancelled after its first poll, the close still goes ahead. Only the first call's
    /// code, reason and timeout apply.
    pub async fn close_gracefully(
        &self,
        code: VarInt,
        reason: &[u8],
        timeout: Duration,
    ) -> Result<(), ConnectionError> {
        self.shared().update_now(|state| {
            state
                .proto
                .close_when_delivered(code, reason, after(timeout))
        });
        let reason = self.closed().await;
        if self.shared().lock().proto.is_delivered() {
            Ok(())
        } else {
            Err(reason)
        }
    }

    /// Waits until the connection ends, and says why.
    ///
    /// Cancel safe.
    pub async fn closed(&self) -> ConnectionError {
        let Err(reason) = self
            .shared()
            .wait_for::<std::convert::Infallible>(Topic::Lifecycle, |_| None)
            .await;
        reason
    }

    /// Why the connection ended, if it has.
    pub fn close_reason(&self) -> Option<ConnectionError> {
        self.shared().lock().check_open().err()
    }

    /// Waits until the handshake has completed, for a connection that came from
    /// [`into_0rtt`](crate::Connecting::into_0rtt).
    ///
    /// Cancel safe.
    pub async fn established(&self) -> Result<(), ConnectionError> {
        self.shared()
            .wait_for(Topic::Lifecycle, |state| {
                (!state.proto.is_handshaking()).then_some(())
            })
            .await
    }

    /// Moves a client's connection to another socket, once the peer has answered there. If another
    /// move is under way, this waits for it first. With multipath, the old path carries on until
    /// the new one is up to speed. Over TCP, only the socket's IP address is used.
    ///
    /// If this is cancelled, a move that has begun still goes ahead.
    pub async fn migrate(&self, socket: std::net::UdpSocket) -> Result<(), MigrateError> {
        migration::migrate(self.shared(), socket).await
    }

    /// Switches both directions to new connection IDs. TCP has none.
    pub fn rotate_connection_ids(&self) {
        self.shared().update_supplied(|state| {
            if let Core::Quic(quic) = &mut state.proto {
                quic.rotate_connection_ids();
            }
        });
    }

    /// Updates the keys as soon as the protocol allows. They are also updated as they wear.
    pub fn force_key_update(&self) {
        self.shared()
            .update_supplied(|state| state.proto.force_key_update());
    }

    /// Whether the handshake has yet to complete.
    pub fn is_handshaking(&self) -> bool {
        self.shared().lock().proto.is_handshaking()
    }

    /// What the handshake settled. Only a client that is still sending 0-RTT data gets `None`.
    pub fn handshake_info(&self) -> Option<HandshakeInfo> {
        self.shared().lock().proto.handshake_info()
    }

    /// The certificate chain that the peer proved to be its own, leaf first.
    pub fn peer_identity(&self) -> Option<Vec<CertificateDer<'static>>> {
        self.shared()
            .lock()
            .proto
            .peer_identity()
            .map(<[_]>::to_vec)
    }

    /// Fills `out` with a secret that both ends can derive (RFC 8446 §7.5).
    pub fn export_keying_material(
        &self,
        out: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportError> {
        self.shared()
            .lock()
            .proto
            .export_keying_material(out, label, context)
    }

    /// Which end of the connection this is.
    pub fn side(&self) -> Side {
        self.shared().lock().proto.side()
    }

    /// The QUIC version in use. Over TCP, where streams are numbered as in v1, it is v1.
    pub fn version(&self) -> Version {
        match &self.shared().lock().proto {
            Core::Quic(quic) => quic.version(),
            Core::Tcp(_) => Version::V1,
        }
    }

    /// The peer's current address.
    pub fn remote_address(&self) -> SocketAddr {
        self.shared().lock().proto.addresses().remote
    }

    /// Our current IP address, unless the operating system chooses it.
    pub fn local_ip(&self) -> Option<IpAddr> {
        Some(self.shared().lock().proto.addresses().local.ip()).filter(|ip| !ip.is_unspecified())
    }

    /// The smoothed round-trip time.
    pub fn rtt(&self) -> Duration {
        self.shared().lock().proto.rtt()
    }

    /// A snapshot of the connection's counters and estimates.
    pub fn stats(&self) -> ConnectionStats {
        self.shared().lock().proto.stats()
    }

    /// A number that no other live connection has, and that addresses and IDs do not change.
    pub fn stable_id(&self) -> usize {
        Arc::as_ptr(self.shared()).addr()
    }

    pub(crate) fn shared(&self) -> &Arc<ConnectionShared> {
        &self.0.0
    }
}

fn after(time: Duration) -> Instant {
    now() + time.min(FOR_EVER)
}

/// `None` if the queue is full.
fn queue_datagram(
    state: &mut ConnectionState,
    data: Bytes,
    when_full: WhenFull,
    expiry: Option<Instant>,
) -> Option<Result<(), SendDatagramError>> {
    if let Err(reason) = state.check_open() {
        return Some(Err(reason.into()));
    }
    match state.proto.send_datagram(data, when_full, expiry) {
        Ok(()) => Some(Ok(())),
        Err(proto::SendDatagramError::Blocked) => None,
        Err(proto::SendDatagramError::TooLarge) => Some(Err(SendDatagramError::TooLarge)),
        Err(_) => Some(Err(SendDatagramError::UnsupportedByPeer)),
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.update_now(|state| {
            state
                .proto
                .close_when_delivered(0u32.into(), &[], after(LINGER))
        });
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared().lock().proto.fmt(f)
    }
}
