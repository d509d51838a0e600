use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use ebbtide::SendStream;

use crate::{
    error::{Code, Violation},
    frame, limits,
    qpack::InstructionSink,
};

/// Our control stream or one of our QPACK streams.
///
/// Any task writes to it without waiting. What the transport does not take at once is left to the
/// connection's driver.
pub(super) struct Outbox {
    pub(super) queued: BytesMut,
    sending: Bytes,
    stream: Option<SendStream>,
    driver: Waker,
}

impl Outbox {
    pub(super) fn new(stream_type: u64) -> Self {
        let mut queued = BytesMut::new();
        frame::put_varint(&mut queued, stream_type);
        Self {
            queued,
            sending: Bytes::new(),
            stream: None,
            driver: Waker::noop().clone(),
        }
    }

    pub(super) fn attach(&mut self, stream: SendStream) {
        // Requests wait for what these streams carry, so they must get the connection's
        // flow-control credit first (RFC 9204 section 2.1.3).
        stream.set_priority(i32::MAX);
        self.stream = Some(stream);
    }

    /// Sends what is waiting. Ready if the peer refuses to read on.
    pub(super) fn poll_refused(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.driver.clone_from(cx.waker());
        self.flush();
        match self.stream.as_mut().map(|stream| stream.poll_stopped(cx)) {
            Some(Poll::Ready(Ok(_))) => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }

    pub(super) fn flush_within_limit(&mut self) -> Result<(), Violation> {
        self.flush();
        match self.queued.len() + self.sending.len() > limits::CRITICAL_BACKLOG {
            true => Err(Violation::new(
                Code::EXCESSIVE_LOAD,
                "control or QPACK stream is not being read",
            )),
            false => Ok(()),
        }
    }
}

impl InstructionSink for Outbox {
    fn buffer(&mut self) -> &mut BytesMut {
        &mut self.queued
    }

    fn flush(&mut self) -> bool {
        let Some(stream) = &mut self.stream else {
            return false;
        };
        let mut cx = Context::from_waker(&self.driver);
        loop {
            if self.sending.is_empty() {
                if self.queued.is_empty() {
                    return true;
                }
                self.sending = self.queued.split().freeze();
            }
            if !matches!(
                stream.poll_write_chunk(&mut cx, &mut self.sending),
                Poll::Ready(Ok(_))
            ) {
                return false;
            }
        }
    }
}
