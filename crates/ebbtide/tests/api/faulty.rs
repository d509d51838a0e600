//! A loopback socket that fails on demand.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use ebbtide::socket::{Outgoing, Received, Socket};
use tokio::io::ReadBuf;

use crate::support::{V4, bind};

/// What becomes of one call to send.
pub(crate) enum Fate {
    Sent,
    Lost,
    Failed(io::Error),
    /// The socket is full until the rule changes.
    Full,
    /// The socket is full, and has room again at once.
    BrieflyFull,
}

type Rule = Box<dyn FnMut(&Outgoing<'_>) -> Fate + Send>;

#[derive(Clone)]
pub(crate) struct Faulty(Arc<Inner>);

struct Inner {
    receiver: tokio::net::UdpSocket,
    sender: std::net::UdpSocket,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rule: Option<Rule>,
    blocked: Option<Waker>,
    receive_errors: Vec<io::Error>,
    sources: Vec<SocketAddr>,
    destination: Option<std::net::IpAddr>,
}

impl Faulty {
    pub(crate) fn new() -> Self {
        Self::at(V4)
    }

    pub(crate) fn at(address: &str) -> Self {
        let sender = bind(address);
        sender.set_nonblocking(true).unwrap();
        Self(Arc::new(Inner {
            receiver: sender.try_clone().unwrap().try_into().unwrap(),
            sender,
            state: Mutex::default(),
        }))
    }

    pub(crate) fn set_rule(&self, rule: impl FnMut(&Outgoing<'_>) -> Fate + Send + 'static) {
        let mut state = self.state();
        state.rule = Some(Box::new(rule));
        state.blocked.take().into_iter().for_each(Waker::wake);
    }

    /// Loses a seeded one in `period` of the calls to send.
    pub(crate) fn lose_one_in(&self, period: u32) {
        let mut rng = fastrand::Rng::with_seed(period.into());
        self.set_rule(move |_| match rng.u32(..period) {
            0 => Fate::Lost,
            _ => Fate::Sent,
        });
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.state().blocked.is_some()
    }

    pub(crate) fn fail_a_receive(&self, kind: io::ErrorKind) {
        self.state().receive_errors.push(kind.into());
    }

    pub(crate) fn receive_errors_left(&self) -> usize {
        self.state().receive_errors.len()
    }

    /// Reports the datagrams that arrive from now on as sent to `ip`.
    pub(crate) fn report_destination(&self, ip: std::net::IpAddr) {
        self.state().destination = Some(ip);
    }

    /// Every address that has sent something since the last call.
    pub(crate) fn take_sources(&self) -> Vec<SocketAddr> {
        mem::take(&mut self.state().sources)
    }

    /// Whether no endpoint holds the socket any more.
    pub(crate) fn is_released(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }
}

impl Socket for Faulty {
    fn poll_send(&self, cx: &mut Context<'_>, outgoing: &Outgoing<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state();
        let rule = state.rule.as_mut();
        match rule.map_or(Fate::Sent, |rule| rule(outgoing)) {
            Fate::Sent => {
                for datagram in outgoing.contents.chunks(outgoing.segment_size) {
                    self.0.sender.send_to(datagram, outgoing.destination)?;
                }
                Poll::Ready(Ok(()))
            }
            Fate::Lost => Poll::Ready(Ok(())),
            Fate::Failed(error) => Poll::Ready(Err(error)),
            Fate::Full => {
                state.blocked = Some(cx.waker().clone());
                Poll::Pending
            }
            Fate::BrieflyFull => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        received: &mut [Received],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.state();
        if let Some(error) = state.receive_errors.pop() {
            return Poll::Ready(Err(error));
        }
        let mut buffer = ReadBuf::new(&mut buffers[0]);
        let source = ready!(self.0.receiver.poll_recv_from(cx, &mut buffer))?;
        if !state.sources.contains(&source) {
            state.sources.push(source);
        }
        received[0] = Received::new(source, buffer.filled().len());
        received[0].destination = state.destination;
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.sender.local_addr()
    }

    fn max_segments(&self) -> usize {
        8
    }
}

impl fmt::Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.sender.fmt(f)
    }
}
