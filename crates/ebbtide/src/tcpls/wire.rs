//! One TCP socket, with what it has read and has yet to write.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::inbox::Inbox;
use super::{TcpInfo, kernel};
use crate::Side;

/// How long a closing socket may take to write its last bytes, and then to hear the peer's FIN.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Wire {
    pub(super) stream: TcpStream,
    pub(super) inbox: Inbox,
    /// A batch, and the part of it that the socket has not taken.
    batch: Vec<u8>,
    unsent: Range<usize>,
    /// The limit on unsent bytes that the kernel has been given.
    backlog: usize,
    side: Side,
    client_clock: Option<u32>,
    /// Why writing failed. What the peer sent before that is still read first.
    pub(super) broken: Option<io::Error>,
    pub(super) has_read_all: bool,
    /// Ends the future of whoever handed us the socket, and tells if that was dropped.
    pub(super) owner: Option<oneshot::Sender<()>>,
}

impl Wire {
    pub(super) fn new(stream: TcpStream, side: Side, inbox: Inbox) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            client_clock: kernel::client_clock(&SockRef::from(&stream), side)
                .filter(|_| side == Side::Server),
            stream,
            inbox,
            batch: Vec::new(),
            unsent: 0..0,
            backlog: 0,
            side,
            broken: None,
            has_read_all: false,
            owner: None,
        })
    }

    /// Reads into the inbox, which must not hold a whole record. 0 is the end.
    pub(super) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let len = if self.broken.is_some() {
            // The runtime may not have heard yet of the peer's last words.
            match io::Read::read(&mut &*SockRef::from(&self.stream), self.inbox.space()) {
                Ok(len @ 1..) => len,
                _ => return Poll::Pending,
            }
        } else {
            // An idle socket needs no memory.
            ready!(self.stream.poll_read_ready(cx))?;
            let mut space = ReadBuf::new(self.inbox.space());
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?;
            space.filled().len()
        };
        self.inbox.fill(len);
        Poll::Ready(Ok(len))
    }

    pub(super) fn is_blocked(&self) -> bool {
        !self.unsent.is_empty() || self.broken.is_some()
    }

    /// Writes the start of `batch`. If some has to wait, the buffer is exchanged for another,
    /// which may be empty.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Vec<u8>,
        len: usize,
        backlog: usize,
    ) {
        if std::mem::replace(&mut self.backlog, backlog) != backlog {
            let _only_a_tuning = kernel::limit_unsent(&SockRef::from(&self.stream), backlog);
        }
        std::mem::swap(&mut self.batch, batch);
        self.unsent = 0..len;
        self.flush(cx);
        if self.unsent.is_empty() {
            self.unsent = 0..0;
            std::mem::swap(&mut self.batch, batch);
        }
    }

    pub(super) fn flush(&mut self, cx: &mut Context<'_>) {
        while !self.unsent.is_empty() && self.broken.is_none() {
            match Pin::new(&mut self.stream).poll_write(cx, &self.batch[self.unsent.clone()]) {
                Poll::Ready(Ok(0)) => self.broken = Some(io::ErrorKind::WriteZero.into()),
                Poll::Ready(Ok(len)) => self.unsent.start += len,
                // Fast Open's SYN has left without data. The next write waits for its answer.
                #[cfg(target_os = "linux")]
                Poll::Ready(Err(error)) if error.raw_os_error() == Some(libc::EINPROGRESS) => {}
                Poll::Ready(Err(error)) => self.broken = Some(error),
                Poll::Pending => break,
            }
        }
    }

    pub(super) fn info(&mut self) -> TcpInfo {
        let socket = SockRef::from(&self.stream);
        // With Fast Open, a client's clock is not set until the SYN has left.
        if self.side == Side::Client && self.client_clock.is_none() {
            self.client_clock = kernel::client_clock(&socket, self.side);
        }
        kernel::info(&socket, self.side, self.client_clock)
    }

    pub(super) fn release_memory(&mut self) {
        self.inbox.release();
        if self.unsent.is_empty() {
            (self.batch, self.unsent) = (Vec::new(), 0..0);
        }
    }

    /// Closes with a reset, so that the kernel keeps nothing for a path that may be dead.
    pub(super) fn abort(self) {
        let _closed_either_way = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
    }

    /// Writes what is pending and then `last`, drops `until_written`, and closes in good order.
    pub(super) async fn close(mut self, last: Vec<u8>, until_written: impl Send) {
        let writing = async {
            // A plain TLS stream counts as sent, so the kernel should take all that it can.
            let _only_a_tuning =
                kernel::limit_unsent(&SockRef::from(&self.stream), i32::MAX as usize);
            self.stream
                .write_all(&self.batch[self.unsent.clone()])
                .await?;
            self.stream.write_all(&last).await?;
            self.stream.shutdown().await
        };
        if !matches!(timeout(LINGER, writing).await, Ok(Ok(()))) {
            return self.abort();
        }
        drop(until_written);
        // Closing with unread data would send a reset, and that discards what has yet to leave.
        let mut sink = vec![0; 4 << 10];
        let draining = async { while let Ok(1..) = self.stream.read(&mut sink).await {} };
        let _the_kernel_carries_on = timeout(LINGER, draining).await;
    }
}
