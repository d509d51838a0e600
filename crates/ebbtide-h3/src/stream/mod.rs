//! A request stream: a [`Reader`] and a [`Writer`] around one [`Exchange`].

mod reader;
mod writer;

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use ebbtide::{ReadError, RecvStream, SendStream, WriteError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

pub(crate) use self::{
    reader::{Content, Reader},
    writer::Writer,
};
use crate::{Code, Error, ErrorKind, Priority, connection::Shared, error::Violation, limits, lock};

/// Read at a time before a message's content, so that the rest stays under flow control.
pub(crate) const HEAD_READ: usize = 16 * 1024;

/// A received datagram, and its share of the connection's budget.
pub(crate) type Datagram = (Bytes, OwnedSemaphorePermit);

/// One request and its response. The connection counts it as under way for as long as it lives.
///
/// It owns both QUIC streams, so that a failure on either side ends both at once.
pub(crate) struct Exchange {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: u64,
    send: Mutex<Half<SendStream>>,
    recv: Mutex<Half<RecvStream>>,
    failure: OnceLock<Error>,
    priority: Mutex<Option<Priority>>,
    /// Unset until the request is known; then `None` if it has no use for datagrams.
    datagrams: OnceLock<Option<mpsc::Sender<Datagram>>>,
    pub(crate) datagrams_dropped: AtomicU64,
}

struct Half<T> {
    stream: T,
    /// The task to tell of an abort.
    waker: Option<Waker>,
}

pub(crate) fn open(
    shared: &Arc<Shared>,
    (send, recv): (SendStream, RecvStream),
) -> (Writer, Reader) {
    let exchange = Arc::new(Exchange {
        shared: shared.clone(),
        id: send.id().into(),
        send: Mutex::new(Half {
            stream: send,
            waker: None,
        }),
        recv: Mutex::new(Half {
            stream: recv,
            waker: None,
        }),
        failure: OnceLock::new(),
        priority: Mutex::new(None),
        datagrams: OnceLock::new(),
        datagrams_dropped: AtomicU64::new(0),
    });
    if let Some(early) = shared.register(&exchange) {
        exchange.update_priority(|later| later.or(Some(early)));
    }
    (Writer::new(exchange.clone()), Reader::new(exchange))
}

impl Exchange {
    /// Ends both directions with `code`. Both report the first error given, which is returned.
    pub(crate) fn abort(&self, code: Code, error: Error) -> Error {
        if self.failure.set(error.clone()).is_ok() {
            self.reset(code);
            self.stop(code);
            let writer = lock(&self.send).waker.take();
            let reader = lock(&self.recv).waker.take();
            writer.into_iter().chain(reader).for_each(Waker::wake);
        }
        self.check().err().unwrap_or(error)
    }

    /// Treats `violation` as a stream error.
    pub(crate) fn reject(&self, violation: Violation) -> Error {
        self.abort(violation.code, violation.into())
    }

    pub(crate) fn cancel(&self, code: Code) {
        self.abort(
            code,
            Error::with_code(ErrorKind::Cancelled, "the request was cancelled", code),
        );
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Schedules what we send by the priority that `update` derives from the current one.
    pub(crate) fn update_priority(
        &self,
        update: impl FnOnce(Option<Priority>) -> Option<Priority>,
    ) {
        let mut current = lock(&self.priority);
        *current = update(*current);
        if let Some(priority) = *current {
            let stream = &lock(&self.send).stream;
            stream.set_priority(priority.rank());
            stream.set_incremental(priority.incremental());
        }
    }

    pub(crate) fn unsent(&self) -> u64 {
        lock(&self.send).stream.unsent()
    }

    /// Says whether the request can have datagrams, and if so returns their queue.
    pub(crate) fn expect_datagrams(&self, expected: bool) -> Option<mpsc::Receiver<Datagram>> {
        let (sender, receiver) = expected
            .then(|| mpsc::channel(limits::TUNNEL_DATAGRAMS))
            .unzip();
        self.datagrams.get_or_init(|| sender);
        receiver
    }

    /// Queues a datagram, or drops it if the reader has fallen behind.
    pub(crate) fn on_datagram(&self, payload: Bytes, budget: &Arc<Semaphore>) {
        match self.datagrams.get() {
            Some(Some(queue)) => {
                let cost = payload.len() + size_of::<Datagram>();
                let permit = budget.clone().try_acquire_many_owned(cost as u32);
                if !permit.is_ok_and(|permit| queue.try_send((payload, permit)).is_ok()) {
                    self.datagrams_dropped.fetch_add(1, Ordering::Relaxed);
                }
            }
            Some(None) => {
                self.reject(Violation::new(
                    Code::DATAGRAM_ERROR,
                    "datagram for a request that has none",
                ));
            }
            None => {}
        }
    }

    // Either direction may have ended already, which leaves nothing to do.
    fn reset(&self, code: Code) {
        lock(&self.send).stream.reset(code.into()).ok();
    }

    fn stop(&self, code: Code) {
        lock(&self.recv).stream.stop(code.into()).ok();
    }

    /// Polls one direction, in a way that an abort interrupts.
    fn poll_half<S, T>(
        &self,
        half: &Mutex<Half<S>>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut S, &mut Context<'_>) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        let mut half = lock(half);
        self.check()?;
        let result = poll(&mut half.stream, cx);
        if result.is_pending() {
            match &mut half.waker {
                Some(waker) => waker.clone_from(cx.waker()),
                none => *none = Some(cx.waker().clone()),
            }
        }
        result
    }

    fn read_error(&self, error: ReadError) -> Error {
        match error {
            ReadError::Reset(code) => {
                Error::with_code(ErrorKind::Reset, "the peer reset the stream", code.into())
            }
            ReadError::ConnectionLost(error) => self.shared.lost(error),
            other => Error::with_source(ErrorKind::Cancelled, "the stream is closed", other),
        }
    }

    fn write_error(&self, error: WriteError) -> Error {
        match error {
            WriteError::Stopped(code) => {
                Error::with_code(ErrorKind::Reset, "the peer stopped reading", code.into())
            }
            WriteError::ConnectionLost(error) => self.shared.lost(error),
            other => Error::with_source(ErrorKind::Cancelled, "the stream is closed", other),
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.shared.unregister(self.id);
    }
}
