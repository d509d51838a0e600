//! One of an endpoint's sockets, and what it has turned out not to support.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ebbtide_proto::{Addresses, ConnectionHandle};

use super::{Ecn, Outgoing, Received, Socket, canonical};
use crate::{lock, now};

/// Extras that a kernel or driver may refuse, in the order in which we do without them.
const SEGMENTATION: u8 = 1;
const ECN_MARK: u8 = 2;
const SOURCE_ADDRESS: u8 = 4;

/// How long a refused source address goes unused. It may belong to a link that comes back.
const SOURCE_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) socket: Box<dyn Socket>,
    pub(crate) address: SocketAddr,
    /// The connection whose path this socket was made for. It closes with that path.
    pub(crate) owner: Option<ConnectionHandle>,
    /// Whether it takes nothing but PSP, so that no connection can start on it.
    pub(crate) is_psp: bool,
    refused: AtomicU8,
    /// The source address that was refused last, and when. That says nothing of the others: it may
    /// have left the host, or be a broadcast address that a stranger wrote to.
    refused_source: Mutex<Option<(IpAddr, Instant)>>,
}

/// What became of a send.
#[derive(Debug)]
pub(crate) enum Sent {
    Done,
    /// The datagrams are larger than the local link carries.
    TooLarge,
    Failed(io::Error),
}

impl Port {
    pub(crate) fn new(socket: impl Socket, owner: Option<ConnectionHandle>) -> io::Result<Self> {
        Ok(Self {
            address: socket.local_addr()?,
            socket: Box::new(socket),
            owner,
            is_psp: false,
            refused: AtomicU8::new(0),
            refused_source: Mutex::default(),
        })
    }

    /// The socket's address as connections know it.
    pub(crate) fn local(&self) -> SocketAddr {
        canonical(self.address)
    }

    /// How well the socket suits a remote address: the same family is best, then dual stack.
    pub(crate) fn reach(&self, remote: SocketAddr) -> Option<u8> {
        match self.local() {
            local if local.is_ipv4() == remote.is_ipv4() => Some(0),
            local => (local.is_ipv6() && local.ip().is_unspecified()).then_some(1),
        }
    }

    pub(crate) fn is_at(&self, local: SocketAddr) -> bool {
        let ours = self.local();
        ours.port() == local.port() && (ours.ip().is_unspecified() || ours.ip() == local.ip())
    }

    pub(crate) fn addresses_of(&self, received: &Received) -> Addresses {
        let ip = received.destination.unwrap_or(self.address.ip());
        Addresses {
            local: canonical((ip, self.address.port()).into()),
            remote: canonical(received.source),
        }
    }

    pub(crate) fn max_segments(&self) -> usize {
        if self.refused.load(Relaxed) & SEGMENTATION == 0 {
            self.socket.max_segments()
        } else {
            1
        }
    }

    /// Sends datagrams, taking each off `contents` as it goes, so that a pending send can resume.
    pub(crate) fn poll_send(
        &self,
        cx: &mut Context<'_>,
        addresses: Addresses,
        ecn: Ecn,
        segment_size: usize,
        contents: &mut &[u8],
    ) -> Poll<Sent> {
        let mut outgoing = self.outgoing(addresses, ecn, segment_size);
        while !contents.is_empty() {
            outgoing.contents = &contents[..contents
                .len()
                .min(segment_size * self.max_segments().max(1))];
            match ready!(self.poll_send_some(cx, outgoing)) {
                Ok(len) => *contents = &contents[len..],
                Err(error) if quinn_udp::is_msg_size_err(&error) => {
                    return Poll::Ready(Sent::TooLarge);
                }
                Err(error) => return Poll::Ready(Sent::Failed(error)),
            }
        }
        Poll::Ready(Sent::Done)
    }

    fn outgoing(
        &self,
        Addresses { local, remote }: Addresses,
        ecn: Ecn,
        segment_size: usize,
    ) -> Outgoing<'static> {
        let in_family = |ip: IpAddr| match ip {
            IpAddr::V4(ip) if self.address.is_ipv6() => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        let mut destination = remote;
        destination.set_ip(in_family(remote.ip()));
        let needs_source = self.address.ip().is_unspecified() && !local.ip().is_unspecified();
        Outgoing {
            destination,
            source: needs_source.then(|| in_family(local.ip())),
            ecn,
            contents: &[],
            segment_size,
        }
    }

    /// Sends at least the first datagram. An extra is given up only once doing without it has
    /// worked, so that one unreachable peer costs the others nothing.
    fn poll_send_some(
        &self,
        cx: &mut Context<'_>,
        wanted: Outgoing<'_>,
    ) -> Poll<io::Result<usize>> {
        let mut without = self.refused.load(Relaxed);
        if without & SOURCE_ADDRESS != 0 && !self.is_paused(wanted.source) {
            without &= !SOURCE_ADDRESS;
        }
        let mut untried = [
            (SEGMENTATION, wanted.contents.len() > wanted.segment_size),
            (ECN_MARK, wanted.ecn != Ecn::NotEct),
            (SOURCE_ADDRESS, wanted.source.is_some()),
        ]
        .into_iter();
        let mut suspect = None;
        loop {
            let outgoing = strip(wanted, without);
            let Err(error) = ready!(self.socket.poll_send(cx, &outgoing)) else {
                if let Some(extra) = suspect {
                    self.give_up(extra, wanted.source);
                }
                return Poll::Ready(Ok(outgoing.contents.len()));
            };
            match untried.find(|(extra, used)| *used && without & extra == 0) {
                Some((extra, _)) if is_refusal(&error) => {
                    (without, suspect) = (without | extra, Some(extra))
                }
                _ => return Poll::Ready(Err(error)),
            }
        }
    }

    #[cold]
    fn give_up(&self, extra: u8, source: Option<IpAddr>) {
        if extra == SOURCE_ADDRESS {
            *lock(&self.refused_source) = source.map(|ip| (ip, now()));
        }
        if self.refused.fetch_or(extra, Relaxed) & extra == 0 {
            tracing::info!(socket = %self.address, "the system refuses {}; going on without", name(extra));
        }
    }

    #[cold]
    fn is_paused(&self, source: Option<IpAddr>) -> bool {
        lock(&self.refused_source)
            .is_some_and(|(ip, since)| source == Some(ip) && now() < since + SOURCE_PAUSE)
    }
}

fn strip(mut outgoing: Outgoing<'_>, extras: u8) -> Outgoing<'_> {
    if extras & SEGMENTATION != 0 {
        outgoing.contents =
            &outgoing.contents[..outgoing.segment_size.min(outgoing.contents.len())];
    }
    if extras & ECN_MARK != 0 {
        outgoing.ecn = Ecn::NotEct;
    }
    if extras & SOURCE_ADDRESS != 0 {
        outgoing.source = None;
    }
    outgoing
}

fn name(extra: u8) -> &'static str {
    match extra {
        SEGMENTATION => "segmentation offload",
        ECN_MARK => "ECN marks",
        _ => "a source address",
    }
}

fn is_refusal(error: &io::Error) -> bool {
    #[cfg(unix)]
    if error.raw_os_error() == Some(libc::EIO) {
        return true;
    }
    error.kind() == io::ErrorKind::InvalidInput
}

/// Whether a send failed because the interface, the address or the route has gone.
pub(crate) fn is_unreachable(error: &io::Error) -> bool {
    use io::ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkDown, NetworkUnreachable};
    #[cfg(unix)]
    if error.raw_os_error() == Some(libc::ENODEV) {
        return true;
    }
    matches!(
        error.kind(),
        AddrNotAvailable | HostUnreachable | NetworkDown | NetworkUnreachable
    )
}
