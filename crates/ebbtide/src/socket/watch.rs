//! Waits for a UDP socket to be ready.
//!
//! tokio's own sockets always ask to hear of room to write, which epoll then reports after every
//! send. On Unix, a socket here asks only once it has been found full.

pub(super) use self::system::Watched;

#[cfg(unix)]
mod system {
    use std::io;
    use std::net::UdpSocket;
    use std::sync::OnceLock;
    use std::task::{Context, Poll, ready};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    #[derive(Debug)]
    pub(in crate::socket) struct Watched {
        readable: AsyncFd<UdpSocket>,
        /// A second descriptor, since a registration cannot change its interest.
        writable: OnceLock<AsyncFd<UdpSocket>>,
    }

    impl Watched {
        pub(in crate::socket) fn new(socket: UdpSocket) -> io::Result<Self> {
            Ok(Self {
                readable: register(socket, Interest::READABLE)?,
                writable: OnceLock::new(),
            })
        }

        pub(in crate::socket) fn socket(&self) -> &UdpSocket {
            self.readable.get_ref()
        }

        /// Runs `io` once the socket seems ready for it. `WouldBlock` makes the next call wait.
        pub(in crate::socket) fn poll_io(
            &self,
            cx: &mut Context<'_>,
            interest: Interest,
            io: impl FnOnce() -> io::Result<()>,
        ) -> Poll<io::Result<()>> {
            let mut guard = match interest.is_readable() {
                true => ready!(self.readable.poll_read_ready(cx))?,
                false => ready!(self.writable()?.poll_write_ready(cx))?,
            };
            let blocked = |_| Err(io::ErrorKind::WouldBlock.into());
            Poll::Ready(guard.try_io(|_| io()).unwrap_or_else(blocked))
        }

        fn writable(&self) -> io::Result<&AsyncFd<UdpSocket>> {
            if let Some(writable) = self.writable.get() {
                return Ok(writable);
            }
            let writable = register(self.socket().try_clone()?, Interest::WRITABLE)?;
            Ok(self.writable.get_or_init(|| writable))
        }
    }

    #[allow(unsafe_code)]
    fn register(socket: UdpSocket, interest: Interest) -> io::Result<AsyncFd<UdpSocket>> {
        // SAFETY: a `UdpSocket` owns its descriptor, and this one is only ever lent out shared, so
        // nothing closes or replaces that before the `AsyncFd` is dropped.
        Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
    }
}

#[cfg(not(unix))]
mod system {
    use std::io;
    use std::task::{Context, Poll, ready};

    use tokio::io::Interest;
    use tokio::net::UdpSocket;

    #[derive(Debug)]
    pub(in crate::socket) struct Watched(UdpSocket);

    impl Watched {
        pub(in crate::socket) fn new(socket: std::net::UdpSocket) -> io::Result<Self> {
            UdpSocket::from_std(socket).map(Self)
        }

        pub(in crate::socket) fn socket(&self) -> &UdpSocket {
            &self.0
        }

        pub(in crate::socket) fn poll_io(
            &self,
            cx: &mut Context<'_>,
            interest: Interest,
            io: impl FnOnce() -> io::Result<()>,
        ) -> Poll<io::Result<()>> {
            match interest.is_readable() {
                true => ready!(self.0.poll_recv_ready(cx))?,
                false => ready!(self.0.poll_send_ready(cx))?,
            }
            Poll::Ready(self.0.try_io(interest, io))
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::future::poll_fn;
    use std::io::ErrorKind::WouldBlock;
    use std::net::UdpSocket;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixDatagram;
    use std::task::Poll;

    use tokio::io::Interest;

    use super::*;

    /// UDP on loopback is never full, so a local socket stands in for it.
    #[tokio::test]
    async fn a_full_socket_wakes_its_sender_once_it_has_room() {
        let (near, far) = UnixDatagram::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        far.set_nonblocking(true).unwrap();
        let watched = Watched::new(UdpSocket::from(OwnedFd::from(near))).unwrap();
        let send = || watched.socket().send(b"x").map(drop);
        while send().is_ok() {}

        let first = poll_fn(|cx| Poll::Ready(watched.poll_io(cx, Interest::WRITABLE, send))).await;
        assert!(first.is_pending());
        assert_eq!(send().unwrap_err().kind(), WouldBlock);
        while far.recv(&mut [0]).is_ok() {}
        poll_fn(|cx| watched.poll_io(cx, Interest::WRITABLE, send))
            .await
            .unwrap();
        assert_eq!(far.recv(&mut [0]).unwrap(), 1);
    }
}
