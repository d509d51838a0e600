//! Sockets of your own, for transports other than the operating system's UDP.

use std::fmt::Debug;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::task::{Context, Poll};

pub use ebbtide_proto::Ecn;

mod drops;
mod port;
#[cfg(any(target_os = "linux", target_os = "android"))]
mod timestamps;
mod udp;
mod watch;

pub(crate) use self::port::{Port, Sent, is_unreachable};
pub(crate) use self::udp::{UdpSocket, bind};

/// Carries an endpoint's datagrams. Only the endpoint's own task polls it.
///
/// Pass one to [`Endpoint::with_socket`](crate::Endpoint::with_socket).
///
/// ```
/// use std::io::{self, IoSliceMut};
/// use std::net::SocketAddr;
/// use std::task::{Context, Poll, ready};
///
/// use ebbtide::socket::{Outgoing, Received, Socket};
///
/// /// One datagram at a time, with no offloads.
/// #[derive(Debug)]
/// struct Plain(tokio::net::UdpSocket);
///
/// impl Socket for Plain {
///     fn poll_send(&self, cx: &mut Context<'_>, out: &Outgoing<'_>) -> Poll<io::Result<()>> {
///         self.0.poll_send_to(cx, out.contents, out.destination).map_ok(drop)
///     }
///
///     fn poll_recv(
///         &self,
///         cx: &mut Context<'_>,
///         buffers: &mut [IoSliceMut<'_>],
///         received: &mut [Received],
///     ) -> Poll<io::Result<usize>> {
///         let mut buffer = tokio::io::ReadBuf::new(&mut buffers[0]);
///         let source = ready!(self.0.poll_recv_from(cx, &mut buffer))?;
///         received[0] = Received::new(source, buffer.filled().len());
///         Poll::Ready(Ok(1))
///     }
///
///     fn local_addr(&self) -> io::Result<SocketAddr> {
///         self.0.local_addr()
///     }
/// }
/// ```
pub trait Socket: Debug + Send + Sync + 'static {
    /// Sends all of `outgoing` or none of it.
    ///
    /// After `EIO` or `EINVAL` the endpoint tries again without segmentation, the ECN mark and the
    /// source address in turn. After `EMSGSIZE` it lowers the path's MTU. No error ends it.
    fn poll_send(&self, cx: &mut Context<'_>, outgoing: &Outgoing<'_>) -> Poll<io::Result<()>>;

    /// Fills one or more of `buffers`, describes each in `received`, and returns how many.
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        received: &mut [Received],
    ) -> Poll<io::Result<usize>>;

    /// The address that the socket is bound to.
    fn local_addr(&self) -> io::Result<SocketAddr>;

    /// How many datagrams one [`Outgoing`] may hold.
    fn max_segments(&self) -> usize {
        1
    }
}

/// Datagrams to send.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Outgoing<'a> {
    /// Where to.
    pub destination: SocketAddr,
    /// Where from, if the socket is bound to a wildcard address and the choice matters.
    pub source: Option<IpAddr>,
    /// The mark for each.
    pub ecn: Ecn,
    /// The datagrams, end to end.
    pub contents: &'a [u8],
    /// The length of each; the last may be shorter.
    pub segment_size: usize,
}

/// What a receive buffer holds: datagrams from one sender, end to end.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Received {
    /// Where from.
    pub source: SocketAddr,
    /// Where to, if known.
    pub destination: Option<IpAddr>,
    /// The mark on each.
    pub ecn: Ecn,
    /// The length of all together.
    pub len: usize,
    /// The length of each; the last may be shorter.
    pub segment_size: usize,
}

impl Received {
    /// One unmarked datagram.
    pub fn new(source: SocketAddr, len: usize) -> Self {
        Self {
            source,
            destination: None,
            ecn: Ecn::NotEct,
            len,
            segment_size: len,
        }
    }

    pub(crate) fn empty() -> Self {
        Self::new((Ipv4Addr::UNSPECIFIED, 0).into(), 0)
    }
}

/// An IPv4 address that a dual-stack socket shows as IPv6 becomes IPv4 again.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}
