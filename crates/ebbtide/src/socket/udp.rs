//! The operating system's UDP, with GSO, GRO and ECN where it has them.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use quinn_udp::{EcnCodepoint, RecvMeta, UdpSocketState};
use socket2::{Domain, Protocol, SockRef, Type};
use tokio::io::Interest;

use super::drops::DropWatch;
use super::watch::Watched;
use super::{Ecn, Outgoing, Received, Socket};

/// What we ask the kernel to buffer each way: a few milliseconds at full speed. It may grant less.
const BUFFER_BYTES: usize = 4 << 20;
/// The most buffers that one system call fills.
const MAX_BUFFERS: usize = 8;
/// The datagram that every QUIC path carries whole (RFC 9000 §14).
#[cfg(unix)]
const BASE_MTU: usize = 1200;

/// Binds a socket. `[::]` takes IPv4 too, whatever the system's default.
pub(crate) fn bind(address: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let socket = socket2::Socket::new(
        Domain::for_address(address),
        Type::DGRAM,
        Some(Protocol::UDP),
    )?;
    if address.is_ipv6()
        && let Err(error) = socket.set_only_v6(false)
    {
        tracing::debug!(%error, "the socket stays IPv6 only");
    }
    socket.bind(&address.into())?;
    Ok(socket.into())
}

#[derive(Debug)]
pub(crate) struct UdpSocket {
    io: Watched,
    state: UdpSocketState,
    /// As first reported: one peer's failure must not switch GSO off for all.
    max_segments: usize,
    drops: DropWatch,
}

impl UdpSocket {
    pub(crate) fn new(socket: std::net::UdpSocket) -> io::Result<Self> {
        let options = SockRef::from(&socket);
        // Small buffers only cost speed, which `DropWatch` reports if it happens.
        if options.recv_buffer_size()? < BUFFER_BYTES {
            _ = options.set_recv_buffer_size(BUFFER_BYTES);
        }
        if options.send_buffer_size()? < BUFFER_BYTES {
            _ = options.set_send_buffer_size(BUFFER_BYTES);
        }
        let drops = DropWatch::new(options.recv_buffer_size()?, BUFFER_BYTES);
        let state = UdpSocketState::new((&socket).into())?;
        #[cfg(any(target_os = "linux", target_os = "android"))]
        if let Err(error) = super::timestamps::switch_off(&socket) {
            tracing::debug!(%error, "batches may arrive without their ECN marks");
        }
        tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        Ok(Self {
            max_segments: state.max_gso_segments(),
            io: Watched::new(socket)?,
            state,
            drops,
        })
    }
}

impl Socket for UdpSocket {
    fn poll_send(&self, cx: &mut Context<'_>, outgoing: &Outgoing<'_>) -> Poll<io::Result<()>> {
        // Without the DF bit an MTU probe of any size would get through, in fragments.
        #[cfg(unix)]
        if self.state.may_fragment() && outgoing.segment_size > BASE_MTU {
            return Poll::Ready(Err(io::Error::from_raw_os_error(libc::EMSGSIZE)));
        }
        let transmit = quinn_udp::Transmit {
            destination: outgoing.destination,
            ecn: EcnCodepoint::from_bits(outgoing.ecn as u8),
            contents: outgoing.contents,
            segment_size: Some(outgoing.segment_size),
            src_ip: outgoing.source,
        };
        let send = || self.state.try_send(self.io.socket().into(), &transmit);
        // There is nearly always room, so try before asking the reactor.
        let mut result = send();
        while result
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            result = ready!(self.io.poll_io(cx, Interest::WRITABLE, send));
        }
        Poll::Ready(result)
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        received: &mut [Received],
    ) -> Poll<io::Result<usize>> {
        let mut metas = [RecvMeta::default(); MAX_BUFFERS];
        let wanted = buffers
            .len()
            .min(received.len())
            .min(MAX_BUFFERS)
            .min(quinn_udp::BATCH_SIZE);
        let mut count = 0;
        while count == 0 {
            let result = self.io.poll_io(cx, Interest::READABLE, || {
                count =
                    self.state
                        .recv(self.io.socket().into(), &mut buffers[..wanted], &mut metas)?;
                // A short batch has emptied the queue; saying so saves the call that would find out.
                if count < wanted {
                    Err(io::ErrorKind::WouldBlock.into())
                } else {
                    Ok(())
                }
            });
            match ready!(result) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Poll::Ready(Err(error));
                }
                Err(_) => {}
                Ok(()) => _ = self.drops.check(self.io.socket().into()),
            }
        }
        for (out, meta) in received.iter_mut().zip(&metas[..count]) {
            let ecn = match meta.ecn {
                None => Ecn::NotEct,
                Some(EcnCodepoint::Ect0) => Ecn::Ect0,
                Some(EcnCodepoint::Ect1) => Ecn::Ect1,
                Some(EcnCodepoint::Ce) => Ecn::Ce,
            };
            *out = Received {
                source: meta.addr,
                destination: meta.dst_ip,
                ecn,
                len: meta.len,
                segment_size: meta.stride,
            };
        }
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.socket().local_addr()
    }

    fn max_segments(&self) -> usize {
        self.max_segments
    }
}
