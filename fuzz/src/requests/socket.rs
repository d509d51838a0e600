//! Two sockets that are joined in memory.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use ebbtide::socket::{Outgoing, Received, Socket};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

#[derive(Debug)]
pub(super) struct Joined {
    addresses: [SocketAddr; 2],
    out: UnboundedSender<Vec<u8>>,
    inbox: Mutex<UnboundedReceiver<Vec<u8>>>,
}

pub(super) fn pair(a: SocketAddr, b: SocketAddr) -> [Joined; 2] {
    let ((to_a, at_a), (to_b, at_b)) = (unbounded_channel(), unbounded_channel());
    [([a, b], to_b, at_a), ([b, a], to_a, at_b)].map(|(addresses, out, inbox)| Joined {
        addresses,
        out,
        inbox: inbox.into(),
    })
}

impl Socket for Joined {
    fn poll_send(&self, _: &mut Context<'_>, outgoing: &Outgoing<'_>) -> Poll<io::Result<()>> {
        _ = self.out.send(outgoing.contents.to_vec());
        Poll::Ready(Ok(()))
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        received: &mut [Received],
    ) -> Poll<io::Result<usize>> {
        let Some(datagram) = ready!(self.inbox.lock().unwrap().poll_recv(cx)) else {
            return Poll::Pending;
        };
        buffers[0][..datagram.len()].copy_from_slice(&datagram);
        received[0] = Received::new(self.addresses[1], datagram.len());
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.addresses[0])
    }
}
