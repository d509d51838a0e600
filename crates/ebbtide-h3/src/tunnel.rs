//! The byte stream behind a successful CONNECT (RFC 9114 section 4.4, RFC 9220).

use std::{
    fmt,
    future::poll_fn,
    io, mem,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::{mpsc, oneshot},
};

use crate::{
    CapsuleReceiver, CapsuleSender, Code, Error, ErrorKind, limits, lock,
    stream::{Content, Datagram, Reader, Writer},
};

/// The tunnel that a CONNECT request will get, in the request's extensions.
///
/// Take it, wait for it in a new task, and return a 2xx response.
///
/// ```
/// use ebbtide_h3::http::{Request, StatusCode};
/// use ebbtide_h3::{Body, PendingTunnel};
///
/// fn echo(mut request: Request<Body>) -> StatusCode {
///     let Some(pending) = request.extensions_mut().remove::<PendingTunnel>() else {
///         return StatusCode::METHOD_NOT_ALLOWED;
///     };
///     tokio::spawn(async move {
///         let (mut sender, mut receiver) = pending.established().await?.split();
///         while let Some(bytes) = receiver.recv().await? {
///             sender.send(bytes).await?;
///         }
///         sender.finish().await
///     });
///     StatusCode::OK
/// }
/// ```
#[derive(Clone, Debug)]
pub struct PendingTunnel(Arc<Mutex<Option<oneshot::Receiver<Tunnel>>>>);

impl PendingTunnel {
    /// Waits until a 2xx response has been sent. It fails after any other outcome, and on every
    /// clone but the first to ask.
    pub async fn established(self) -> Result<Tunnel, Error> {
        let receiver = lock(&self.0).take();
        let receiver = receiver
            .ok_or_else(|| Error::new(ErrorKind::Cancelled, "the tunnel has been taken"))?;
        receiver
            .await
            .map_err(|_| Error::new(ErrorKind::Cancelled, "the tunnel was not established"))
    }

    pub(crate) fn new() -> (oneshot::Sender<Tunnel>, Self) {
        let (sender, receiver) = oneshot::channel();
        (sender, Self(Arc::new(Mutex::new(Some(receiver)))))
    }
}

/// A two-way byte stream over a CONNECT request.
///
/// Shutting it down ends only the sending direction. Dropping it before that resets the stream,
/// so that the peer can tell a failure from an end.
///
/// ```
/// # async fn example(client: ebbtide_h3::ClientConnection, mut socket: tokio::net::TcpStream) -> Result<(), Box<dyn std::error::Error>> {
/// let request = http::Request::connect("example.org:22").body(())?;
/// let (response, tunnel) = client.tunnel(request).await?;
/// let mut tunnel = tunnel.ok_or(format!("refused with {}", response.status()))?;
/// tokio::io::copy_bidirectional(&mut socket, &mut tunnel).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Tunnel {
    sender: TunnelSender,
    receiver: TunnelReceiver,
}

impl Tunnel {
    /// Separates the two directions.
    pub fn split(self) -> (TunnelSender, TunnelReceiver) {
        (self.sender, self.receiver)
    }

    /// Speaks the capsule protocol (RFC 9297) from here on, which also carries datagrams.
    ///
    /// ```
    /// # async fn example(tunnel: ebbtide_h3::Tunnel) -> Result<(), Box<dyn std::error::Error>> {
    /// let (mut sender, mut receiver) = tunnel.into_capsules();
    /// while let Some(capsule) = receiver.recv().await? {
    ///     if capsule.kind == ebbtide_h3::Capsule::DATAGRAM {
    ///         sender.send_datagram(capsule.value).await?;
    ///     }
    /// }
    /// sender.finish().await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn into_capsules(self) -> (CapsuleSender, CapsuleReceiver) {
        (
            CapsuleSender::new(self.sender),
            CapsuleReceiver::new(self.receiver),
        )
    }

    /// Ends both directions at once, such as with [`Code::CONNECT_ERROR`].
    pub fn abort(self, code: Code) {
        self.sender.abort(code);
    }

    pub(crate) fn new(
        mut writer: Writer,
        mut reader: Reader,
        datagrams: Option<mpsc::Receiver<Datagram>>,
    ) -> Self {
        writer.abandon_code = Code::REQUEST_CANCELLED;
        writer.exchange.shared.deliver_before_closing();
        reader.begin_tunnel();
        Self {
            sender: TunnelSender {
                writer,
                has_datagrams: datagrams.is_some(),
            },
            receiver: TunnelReceiver {
                reader,
                unread: Bytes::new(),
                datagrams,
            },
        }
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.receiver).poll_read(cx, buf)
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.sender).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.sender).poll_shutdown(cx)
    }
}

/// The sending half of a [`Tunnel`]. Dropping it unfinished aborts both halves.
///
/// Through [`AsyncWrite`] it copies, and holds what flow control refuses until the next write or
/// flush.
pub struct TunnelSender {
    pub(crate) writer: Writer,
    /// Whether the request is an extended CONNECT, the only kind with datagrams.
    pub(crate) has_datagrams: bool,
}

impl TunnelSender {
    /// Sends `data` without copying it. If the future is dropped, all of it or none is sent.
    pub async fn send(&mut self, data: Bytes) -> Result<(), Error> {
        self.send_with_prefix(&[], data).await
    }

    /// Ends the sending direction.
    pub async fn finish(&mut self) -> Result<(), Error> {
        self.writer.finish().await
    }

    /// Waits until nothing more can be sent, and says why. This is cancel-safe.
    pub async fn interrupted(&mut self) -> Error {
        loop {
            if let Err(error) = poll_fn(|cx| self.writer.poll_interrupted(cx)).await {
                return error;
            }
        }
    }

    /// Ends both directions at once, such as with [`Code::CONNECT_ERROR`].
    pub fn abort(self, code: Code) {
        self.writer.exchange.cancel(code);
    }

    pub(crate) async fn send_with_prefix(
        &mut self,
        prefix: &[u8],
        data: Bytes,
    ) -> Result<(), Error> {
        self.writer.check_open()?;
        self.writer.flush().await?;
        self.writer.queue_data(prefix, data);
        self.writer.flush().await
    }
}

impl AsyncWrite for TunnelSender {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer.check_open()?;
        ready!(self.writer.poll_flush(cx))?;
        let len = buf.len().min(limits::TUNNEL_WRITE);
        self.writer
            .queue_data(&[], Bytes::copy_from_slice(&buf[..len]));
        // The bytes are ours now, whether or not the transport takes them all.
        let _ = self.writer.poll_flush(cx)?;
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.poll_flush(cx).map_err(Into::into)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.poll_finish(cx).map_err(Into::into)
    }
}

impl fmt::Debug for TunnelSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TunnelSender")
            .field("stream", &self.writer.exchange.id)
            .finish_non_exhaustive()
    }
}

/// The receiving half of a [`Tunnel`]. Dropping it asks the peer to stop sending.
pub struct TunnelReceiver {
    pub(crate) reader: Reader,
    /// The rest of a chunk that did not fit an `AsyncRead` buffer.
    unread: Bytes,
    pub(crate) datagrams: Option<mpsc::Receiver<Datagram>>,
}

impl TunnelReceiver {
    /// The next bytes, uncopied, or `None` once the peer has finished. This is cancel-safe.
    pub async fn recv(&mut self) -> Result<Option<Bytes>, Error> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    pub(crate) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        if !self.unread.is_empty() {
            return Poll::Ready(Ok(Some(mem::take(&mut self.unread))));
        }
        self.reader
            .poll_content(cx)
            .map_ok(|content| match content {
                Content::Data(data) => Some(data),
                Content::Trailers(_) | Content::End => None,
            })
    }
}

impl AsyncRead for TunnelReceiver {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(chunk) = ready!(self.poll_recv(cx))? {
            let len = chunk.len().min(buf.remaining());
            buf.put_slice(&chunk[..len]);
            self.unread = chunk.slice(len..);
        }
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for TunnelReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TunnelReceiver")
            .field("stream", &self.reader.exchange.id)
            .finish_non_exhaustive()
    }
}
