//! HTTP datagrams and the capsule protocol (RFC 9297).

use std::{
    fmt,
    future::poll_fn,
    task::{Context, Poll, ready},
};

use bytes::{Bytes, BytesMut};
use ebbtide::SendDatagramError;

use crate::{
    Error, ErrorKind, TunnelReceiver, TunnelSender,
    error::Violation,
    frame::{self, Deframer},
    limits,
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
        exchange
            .shared
            .quic
            .send_datagram_wait(datagram.freeze())
            .await
            .map_err(|error| match error {
                SendDatagramError::ConnectionLost(error) => exchange.shared.lost(error),
                SendDatagramError::TooLarge => {
                    Error::new(ErrorKind::TooLarge, "the datagram does not fit in a packet")
                }
                other => {
                    Error::with_source(ErrorKind::Unsupported, "the datagram cannot be sent", other)
                }
            })
    }

    /// The largest payload that fits in a QUIC datagram on the current path, or `None` while
    /// datagrams travel as capsules.
    pub fn max_datagram_size(&self) -> Option<usize> {
        let exchange = &self.tunnel.writer.exchange;
        let shared = &exchange.shared;
        if !(self.tunnel.has_datagrams
            && shared.config.datagrams
            && shared.peer_settings.get()?.datagrams)
        {
            return None;
        }
        shared
            .quic
            .max_datagram_size()?
            .checked_sub(frame::varint_len(exchange.id / 4))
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

    /// Ends the sending direction.
    pub async fn finish(&mut self) -> Result<(), Error> {
        self.tunnel.finish().await
    }

    pub(crate) fn new(tunnel: TunnelSender) -> Self {
        Self { tunnel }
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
