//! HTTP/2 or HTTP/1.1 over TLS and TCP, for a server or a network without HTTP/3.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::StreamExt;
use http::{Request, Response, Uri, header};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Origin;
use super::dial::staggered;
use super::fault::Fault;
use super::paths::Paths;
use super::report::{Path, Usage};
use crate::protocol::{self, Body, BoxError};
use crate::{limits, tls, tuning};

#[derive(Clone)]
pub(super) struct Connector {
    tls: TlsConnector,
    cipher: Option<ebbtide::Cipher>,
    paths: Paths,
    idle_timeout: Duration,
}

impl Connector {
    pub(super) fn new(
        mut tls: rustls::ClientConfig,
        cipher: Option<ebbtide::Cipher>,
        paths: Paths,
        idle_timeout: Duration,
    ) -> Self {
        // The library bounds Brotli's window only in connections of its own.
        tls.cert_decompressors = vec![rustls::compress::ZLIB_DECOMPRESSOR];
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Self {
            tls: Arc::new(tls).into(),
            cipher,
            paths,
            idle_timeout,
        }
    }

    /// Connects by whichever path and address answer first.
    pub(super) async fn open(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        let ways = self.paths.ways(addresses)?;
        let mut attempts = staggered(&ways, |way| async move {
            timeout(limits::CONNECT_TIMEOUT, way.connect_tcp()).await?
        });
        let mut last = Err(io::ErrorKind::AddrNotAvailable.into());
        while last.is_err()
            && let Some(outcome) = attempts.next().await
        {
            last = outcome;
        }
        last
    }

    pub(super) async fn secure(
        &self,
        server: &Origin,
        stream: TcpStream,
        rtt: Duration,
    ) -> Result<Link, Fault> {
        let failed = |error| Fault::of_tcp(server, &error);
        let (local, remote) = (
            stream.local_addr().map_err(failed)?,
            stream.peer_addr().map_err(failed)?,
        );
        let stream = self.handshake(server, stream).await.map_err(failed)?;
        let session = stream.get_ref().1;
        #[cfg(feature = "plugins")]
        crate::plugin::note_tcp();
        let usage = Usage {
            transport: Some("tls".into()),
            cipher: session
                .negotiated_cipher_suite()
                .and_then(|suite| tls::cipher_name(suite.suite())),
            key_exchange: session
                .negotiated_key_exchange_group()
                .map(|group| tls::key_exchange_name(group.name())),
            bytes_copied: 0,
            plugins: Vec::new(),
            paths: vec![Path::new(local, remote, 0, rtt)],
            psp: None,
        };
        tls::check_cipher(&server.to_string(), self.cipher, usage.cipher.as_deref())?;
        let is_http2 = session.alpn_protocol() == Some(b"h2");
        let traffic = Arc::new(Traffic::default());
        let stream = TokioIo::new(Counted {
            stream,
            traffic: traffic.clone(),
        });
        let protocol = match is_http2 {
            true => self.start_http2(stream).await.map(Protocol::Http2),
            false => start_http1(stream).await.map(|first| {
                Protocol::Http1(Arc::new(Pool {
                    connector: self.clone(),
                    server: server.clone(),
                    remote,
                    idle: Mutex::new(vec![first]),
                    room: Arc::new(Semaphore::new(limits::HTTP1_CONNECTIONS)),
                    unreachable: AtomicBool::new(false),
                }))
            }),
        };
        let protocol = protocol.map_err(|error| Fault::of_request(server, &error))?;
        Ok(Link {
            protocol,
            usage: Arc::new(usage),
            traffic,
        })
    }

    async fn handshake(
        &self,
        server: &Origin,
        stream: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        stream.set_nodelay(true)?;
        // HTTP/1.1 has no pings by which to notice a dead path.
        let probes = TcpKeepalive::new()
            .with_time(self.idle_timeout)
            .with_interval(limits::MAX_BACKOFF);
        SockRef::from(&stream).set_tcp_keepalive(&probes)?;
        let name = ServerName::try_from(server.host.clone()).map_err(io::Error::other)?;
        timeout(limits::CONNECT_TIMEOUT, self.tls.connect(name, stream)).await?
    }

    async fn start_http2(
        &self,
        stream: TokioIo<Counted>,
    ) -> hyper::Result<http2::SendRequest<Body>> {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(self.idle_timeout)
            .initial_stream_window_size(limits::HTTP2_WINDOW)
            .initial_connection_window_size(limits::HTTP2_WINDOW)
            .max_frame_size(tuning::HTTP2_FRAME)
            .handshake(stream)
            .await?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

async fn start_http1(stream: TokioIo<Counted>) -> hyper::Result<http1::SendRequest<Body>> {
    let (sender, connection) = http1::handshake(stream).await?;
    tokio::spawn(connection);
    Ok(sender)
}

#[derive(Clone)]
pub(super) struct Link {
    protocol: Protocol,
    usage: Arc<Usage>,
    traffic: Arc<Traffic>,
}

#[derive(Clone)]
enum Protocol {
    Http2(http2::SendRequest<Body>),
    Http1(Arc<Pool>),
}

impl Link {
    pub(super) async fn send(
        &self,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        match &self.protocol {
            Protocol::Http2(sender) => Ok(sender.clone().send_request(request).await?),
            Protocol::Http1(pool) => pool.send(request, &self.traffic).await,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        match &self.protocol {
            Protocol::Http2(sender) => !sender.is_closed(),
            Protocol::Http1(pool) => !pool.unreachable.load(Relaxed),
        }
    }

    pub(super) fn protocol_name(&self) -> &'static str {
        match self.protocol {
            Protocol::Http2(_) => "HTTP/2",
            Protocol::Http1(_) => "HTTP/1.1",
        }
    }

    pub(super) fn usage(&self) -> Usage {
        let mut usage = Usage::clone(&self.usage);
        // rustls copies every byte out of its own buffer.
        usage.bytes_copied = self.traffic.received.load(Relaxed);
        usage.paths[0].bytes = usage.bytes_copied + self.traffic.sent.load(Relaxed);
        usage
    }
}

/// A few HTTP/1.1 connections, each carrying one request at a time.
struct Pool {
    connector: Connector,
    server: Origin,
    remote: SocketAddr,
    idle: Mutex<Vec<http1::SendRequest<Body>>>,
    room: Arc<Semaphore>,
    unreachable: AtomicBool,
}

impl Pool {
    async fn send(
        self: &Arc<Self>,
        mut request: Request<Body>,
        traffic: &Arc<Traffic>,
    ) -> Result<Response<Incoming>, BoxError> {
        // RFC 9112, section 3.2: the authority moves from the target to a field.
        request
            .headers_mut()
            .insert(header::HOST, protocol::value(self.server.authority()));
        *request.uri_mut() = request
            .uri()
            .path_and_query()
            .cloned()
            .map(Uri::from)
            .unwrap_or_default();

        let place = self.room.clone().acquire_owned().await?;
        let mut sender = match self.take_idle() {
            Some(sender) => sender,
            None => self
                .grow(traffic)
                .await
                .inspect_err(|_| self.unreachable.store(true, Relaxed))?,
        };
        sender.ready().await?;
        let response = sender.send_request(request);
        let pool = self.clone();
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                pool.idle
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push(sender);
            }
            drop(place);
        });
        Ok(response.await?)
    }

    fn take_idle(&self) -> Option<http1::SendRequest<Body>> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        idle.retain(|sender| !sender.is_closed());
        idle.pop()
    }

    async fn grow(&self, traffic: &Arc<Traffic>) -> Result<http1::SendRequest<Body>, BoxError> {
        let stream = self
            .connector
            .handshake(&self.server, self.connector.open(&[self.remote]).await?)
            .await?;
        Ok(start_http1(TokioIo::new(Counted {
            stream,
            traffic: traffic.clone(),
        }))
        .await?)
    }
}

#[derive(Default)]
struct Traffic {
    sent: AtomicU64,
    received: AtomicU64,
}

/// Counts the bytes inside TLS, for the report.
struct Counted {
    stream: TlsStream<TcpStream>,
    traffic: Arc<Traffic>,
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.traffic
            .received
            .fetch_add((buffer.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(Pin::new(&mut self.stream).poll_write(cx, data))?;
        self.traffic.sent.fetch_add(length as u64, Relaxed);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
