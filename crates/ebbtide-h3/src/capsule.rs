//! HTTP datagrams and the capsule protocol (RFC 9297).

use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, Weak, atomic::Ordering},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use ebbtide::SendDatagramError;

use crate::{
    Code, Error, ErrorKind, TunnelReceiver, TunnelSender,
    error::Violation,
    frame::{self, Deframer},
    limits,
    stream::Exchange,
};

/// One typed message on a tunnel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capsule {
    /// The capsule type, below 2<sup>62</sup>.
    pub kind: u64,
    /// What the type says it is.
    pub value: Bytes,
}

impl Capsule {
    /// The type of a capsule that holds an HTTP datagram.
    pub const DATAGRAM: u64 = 0x00;

    /// A capsule of type `kind`.
    pub fn new(kind: u64, value: Bytes) -> Self {
        Self { kind, value }
    }
}

/// Sends datagrams and capsules on a tunnel. Dropping it unfinished aborts the tunnel.
#[derive(Debug)]
pub struct CapsuleSender {
    tunnel: TunnelSender,
    /// Datagrams may follow only while the stream is open (RFC 9297 section 2.1).
    open: Option<Arc<Datagrams>>,
}

impl CapsuleSender {
    /// Sends an HTTP datagram: as a QUIC datagram if both ends have agreed to those, and
    /// otherwise as a capsule. It waits while the transport's queue is full.
    ///
    /// A payload above [`max_datagram_size`](Self::max_datagram_size) fails with
    /// [`ErrorKind::TooLarge`], which leaves the tunnel usable.
    pub async fn send_datagram(&mut self, payload: Bytes) -> Result<(), Error> {
        if self.max_datagram_size().is_none() {
            return self
                .send_capsule(Capsule::new(Capsule::DATAGRAM, payload))
                .await;
        }
        self.tunnel.writer.check_open()?;
        let exchange = &self.tunnel.writer.exchange;
        let mut datagram =
            BytesMut::with_capacity(frame::varint_len(exchange.id / 4) + payload.len());
        frame::put_varint(&mut datagram, exchange.id / 4);
        datagram.extend_from_slice(&payload);
        let sent = exchange.shared.quic.send_datagram_wait(datagram.freeze());
        sent.await.map_err(|error| explain(exchange, error))
    }

    /// The largest payload that fits in a QUIC datagram on the current path, or `None` while
    /// datagrams travel as capsules.
    pub fn max_datagram_size(&self) -> Option<usize> {
        self.open.as_ref()?.max_size()
    }

    /// A way to send QUIC datagrams that never waits, and that other tasks can use meanwhile.
    pub fn datagrams(&self) -> DatagramSender {
        DatagramSender(self.open.as_ref().map(Arc::downgrade).unwrap_or_default())
    }

    /// Sends a capsule, reliably and in order.
    pub async fn send_capsule(&mut self, capsule: Capsule) -> Result<(), Error> {
        if capsule.kind > frame::MAX_VARINT {
            return Err(Error::new(
                ErrorKind::InvalidMessage,
                "the capsule type is too large",
            ));
        }
        let mut header = BytesMut::with_capacity(frame::MAX_HEADER_LEN);
        frame::put_header(&mut header, capsule.kind, capsule.value.len());
        self.tunnel.send_with_prefix(&header, capsule.value).await
    }

    /// The bytes of capsules that wait in the transport, and that a new one would wait behind.
    pub fn unsent(&self) -> u64 {
        self.tunnel.writer.exchange.unsent()
    }

    /// Ends the sending direction.
    pub async fn finish(&mut self) -> Result<(), Error> {
        self.open = None;
        self.tunnel.finish().await
    }

    /// Ends both directions at once, such as with [`Code::CONNECT_ERROR`].
    pub fn abort(self, code: Code) {
        self.tunnel.abort(code);
    }

    pub(crate) fn new(tunnel: TunnelSender) -> Self {
        let datagrams = Datagrams(tunnel.writer.exchange.clone());
        let open = tunnel.has_datagrams.then(|| Arc::new(datagrams));
        Self { tunnel, open }
    }
}

/// Sends a tunnel's QUIC datagrams, for as long as its [`CapsuleSender`] is open.
#[derive(Clone, Debug)]
pub struct DatagramSender(Weak<Datagrams>);

impl DatagramSender {
    /// The largest payload that can be sent now, or `None` if none can: the peer takes only
    /// capsules, or the tunnel has ended.
    pub fn max_size(&self) -> Option<usize> {
        self.0.upgrade()?.max_size()
    }

    /// Queues a datagram for each payload, up to the first that is refused. Those that do not leave
    /// within `lifetime` are dropped, and so are the oldest if the transport's queue is full.
    pub fn send_expiring<B: Buf>(
        &self,
        payloads: impl Iterator<Item = B> + Clone,
        lifetime: Duration,
    ) -> Result<(), Error> {
        let open = self.0.upgrade().filter(|open| open.are_agreed());
        let Some(Datagrams(exchange)) = open.as_deref() else {
            let reason = "the tunnel takes no QUIC datagrams";
            return Err(Error::new(ErrorKind::Unsupported, reason));
        };
        exchange.check()?;
        let id = exchange.id / 4;
        let framed_len = |payload: B| frame::varint_len(id) + payload.remaining();
        let mut block = BytesMut::with_capacity(payloads.clone().map(framed_len).sum());
        let datagrams = payloads.map(|payload| {
            frame::put_varint(&mut block, id);
            block.put(payload);
            block.split().freeze()
        });
        let queued = exchange
            .shared
            .quic
            .send_datagrams_expiring(datagrams, lifetime);
        queued.map_err(|error| explain(exchange, error))
    }
}

/// An exchange that may send datagrams.
struct Datagrams(Arc<Exchange>);

impl Datagrams {
    fn are_agreed(&self) -> bool {
        let shared = &self.0.shared;
        shared.config.datagrams
            && shared
                .peer_settings
                .get()
                .is_some_and(|peer| peer.datagrams)
    }

    fn max_size(&self) -> Option<usize> {
        let size = self.0.shared.quic.max_datagram_size();
        size.filter(|_| self.are_agreed())?
            .checked_sub(frame::varint_len(self.0.id / 4))
    }
}

impl fmt::Debug for Datagrams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Datagrams").field(&self.0.id).finish()
    }
}

fn explain(exchange: &Exchange, error: SendDatagramError) -> Error {
    match error {
        SendDatagramError::ConnectionLost(error) => exchange.shared.lost(error),
        SendDatagramError::TooLarge => {
            Error::new(ErrorKind::TooLarge, "the datagram does not fit in a packet")
        }
        other => Error::with_source(ErrorKind::Unsupported, "the datagram cannot be sent", other),
    }
}

/// Receives the datagrams and capsules of a tunnel.
pub struct CapsuleReceiver {
    tunnel: TunnelReceiver,
    capsules: Deframer,
    /// The type of the capsule being collected.
    current: Option<u64>,
    /// Flips with every call, so that neither source can starve the other.
    stream_first: bool,
}

impl CapsuleReceiver {
    /// The next capsule, or `None` once the peer has finished. This is cancel-safe.
    ///
    /// Datagrams have the type [`Capsule::DATAGRAM`], however they travelled. Ignore the types
    /// that you do not know.
    ///
    /// A capsule much above 64 KiB is skipped without being buffered. Unless it was a datagram,
    /// that is reported as [`ErrorKind::TooLarge`], and the next call carries on after it.
    pub async fn recv(&mut self) -> Result<Option<Capsule>, Error> {
        self.stream_first = !self.stream_first;
        poll_fn(|cx| {
            if !self.stream_first
                && let Some(datagram) = self.next_datagram(cx)
            {
                return Poll::Ready(Ok(Some(datagram)));
            }
            match self.poll_stream(cx) {
                // Datagrams that came before the end are still delivered.
                Poll::Ready(Ok(None)) => Poll::Ready(Ok(self.remaining_datagram())),
                Poll::Pending => self
                    .next_datagram(cx)
                    .map_or(Poll::Pending, |d| Poll::Ready(Ok(Some(d)))),
                ready => ready,
            }
        })
        .await
    }

    /// A QUIC datagram that has arrived already. After [`recv`](Self::recv), it gathers a batch.
    pub fn try_recv_datagram(&mut self) -> Option<Bytes> {
        Some(self.tunnel.datagrams.as_mut()?.try_recv().ok()?.0)
    }

    /// How many datagrams have been dropped because too many were waiting to be received.
    pub fn datagrams_dropped(&self) -> u64 {
        let exchange = &self.tunnel.reader.exchange;
        exchange.datagrams_dropped.load(Ordering::Relaxed)
    }

    pub(crate) fn new(tunnel: TunnelReceiver) -> Self {
        Self {
            tunnel,
            capsules: Deframer::default(),
            current: None,
            stream_first: false,
        }
    }

    fn next_datagram(&mut self, cx: &mut Context<'_>) -> Option<Capsule> {
        match self.tunnel.datagrams.as_mut()?.poll_recv(cx) {
            Poll::Ready(Some((payload, _))) => Some(Capsule::new(Capsule::DATAGRAM, payload)),
            _ => None,
        }
    }

    fn remaining_datagram(&mut self) -> Option<Capsule> {
        let queue = self.tunnel.datagrams.as_mut()?;
        queue.close();
        Some(Capsule::new(Capsule::DATAGRAM, queue.try_recv().ok()?.0))
    }

    fn poll_stream(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Capsule>, Error>> {
        loop {
            if let Some(kind) = self.current {
                if let Some(value) = self.capsules.payload() {
                    self.current = None;
                    return Poll::Ready(Ok(Some(Capsule { kind, value })));
                }
            } else if let Some(header) = self.capsules.header() {
                if header.len <= limits::CAPSULE {
                    self.current = Some(header.kind);
                } else if header.kind != Capsule::DATAGRAM {
                    return Poll::Ready(Err(Error::new(
                        ErrorKind::TooLarge,
                        "the capsule exceeds the limit",
                    )));
                }
                continue;
            }
            match ready!(self.tunnel.poll_recv(cx))? {
                Some(chunk) => self.capsules.push(chunk),
                None if self.capsules.in_frame() => {
                    let exchange = &self.tunnel.reader.exchange;
                    return Poll::Ready(Err(
                        exchange.reject(Violation::malformed("truncated capsule"))
                    ));
                }
                None => return Poll::Ready(Ok(None)),
            }
        }
    }
}

impl fmt::Debug for CapsuleReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CapsuleReceiver")
            .field("tunnel", &self.tunnel)
            .finish_non_exhaustive()
    }
}
