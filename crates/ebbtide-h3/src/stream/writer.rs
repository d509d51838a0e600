//! Writes one message to a request stream.

use std::{
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use ebbtide::{SendStream, WriteError};
use http_body::Frame;
use tokio::task::coop;

use super::Exchange;
use crate::{BoxError, Code, Error, ErrorKind, frame, message::outgoing, qpack::FieldRef};

/// Dropping it before [`finish`](Self::finish) aborts the exchange.
pub(crate) struct Writer {
    pub(crate) exchange: Arc<Exchange>,
    /// The code for a message that this end cannot complete.
    pub(crate) abandon_code: Code,
    // What is waiting to be written, in order.
    sending: Bytes,
    framing: BytesMut,
    data: Bytes,
    state: State,
}

enum State {
    Open,
    Finished,
    Failed(Error),
}

/// Shared by the headers of some thirty DATA frames.
const FRAMING_BLOCK: usize = 256;

impl Writer {
    pub(super) fn new(exchange: Arc<Exchange>) -> Self {
        Self {
            exchange,
            abandon_code: Code::REQUEST_CANCELLED,
            sending: Bytes::new(),
            framing: BytesMut::new(),
            data: Bytes::new(),
            state: State::Open,
        }
    }

    /// Queues a HEADERS frame. Any data queued before must have been flushed.
    pub(crate) fn queue_fields(&mut self, fields: &[FieldRef<'_>]) {
        debug_assert!(self.data.is_empty());
        self.exchange
            .shared
            .put_headers_frame(self.exchange.id, fields, &mut self.framing);
    }

    /// Queues a DATA frame of `prefix` and `data`. Any data queued before must have been flushed.
    pub(crate) fn queue_data(&mut self, prefix: &[u8], data: Bytes) {
        debug_assert!(self.data.is_empty());
        if prefix.is_empty() && data.is_empty() {
            return;
        }
        if self.framing.capacity() - self.framing.len() < frame::MAX_HEADER_LEN {
            self.framing.reserve(FRAMING_BLOCK);
        }
        frame::put_header(&mut self.framing, frame::DATA, prefix.len() + data.len());
        self.framing.extend_from_slice(prefix);
        self.data = data;
    }

    /// Hands everything queued to the transport.
    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        loop {
            if self.sending.is_empty() {
                self.sending = match self.framing.is_empty() {
                    false => self.framing.split().freeze(),
                    true => mem::take(&mut self.data),
                };
                if self.sending.is_empty() {
                    return Poll::Ready(Ok(()));
                }
            }
            ready!(self.poll_stream(cx, |stream, cx, sending| {
                stream.poll_write_chunk(cx, sending)
            }))?;
        }
    }

    pub(crate) async fn flush(&mut self) -> Result<(), Error> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub(crate) fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if !matches!(self.state, State::Finished) {
            ready!(self.poll_flush(cx))?;
            ready!(self.poll_stream(cx, |stream, _, _| Poll::Ready(stream.finish())))?;
            self.state = State::Finished;
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) async fn finish(&mut self) -> Result<(), Error> {
        poll_fn(|cx| self.poll_finish(cx)).await
    }

    /// Fails once the peer has stopped reading, the exchange is aborted or the connection is lost.
    pub(crate) fn poll_interrupted(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_stream(cx, |stream, cx, _| {
            stream.poll_stopped(cx).map(|stopped| match stopped {
                Ok(code) => Err(code.map_or(WriteError::ClosedStream, WriteError::Stopped)),
                Err(error) => Err(WriteError::ConnectionLost(error)),
            })
        })
    }

    /// Whether more may be written, as far as this end has seen.
    pub(crate) fn check_open(&self) -> Result<(), Error> {
        match &self.state {
            State::Open => self.exchange.check(),
            State::Finished => Err(Error::new(
                ErrorKind::InvalidMessage,
                "the stream has been finished",
            )),
            State::Failed(error) => Err(error.clone()),
        }
    }

    /// Sends `body` after the queued header section, and ends the stream. A body that fails, or is
    /// not `length` bytes long, aborts the exchange.
    pub(crate) async fn send_body<B>(
        mut self,
        body: B,
        mut length: Option<u64>,
    ) -> Result<(), Error>
    where
        B: http_body::Body,
        B::Error: Into<BoxError>,
    {
        self.exchange.shared.deliver_before_closing();
        let mut body = pin!(body);
        let trailers = loop {
            let Some(frame) = poll_fn(|cx| self.poll_body(cx, body.as_mut())).await? else {
                break None;
            };
            match frame.into_data() {
                Ok(data) => {
                    if let Some(length) = &mut length {
                        *length = length
                            .checked_sub(data.len() as u64)
                            .ok_or_else(|| self.wrong_length())?;
                    }
                    self.queue_data(&[], data);
                    // The last chunk travels with the end of the stream.
                    if body.is_end_stream() {
                        break None;
                    }
                    self.flush().await?;
                    coop::consume_budget().await;
                }
                Err(frame) => break frame.into_trailers().ok(),
            }
        };
        if length.is_some_and(|length| length > 0) {
            return Err(self.wrong_length());
        }
        if let Some(trailers) = trailers {
            let fields = outgoing::trailers(&trailers);
            self.exchange
                .shared
                .check_section_size(&fields)
                .map_err(|error| self.abandon(error))?;
            self.queue_fields(&fields);
        }
        self.finish().await
    }

    /// Polls the body before flushing, so that a ready first chunk shares a write with the head.
    fn poll_body<B>(
        &mut self,
        cx: &mut Context<'_>,
        body: Pin<&mut B>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Error>>
    where
        B: http_body::Body,
        B::Error: Into<BoxError>,
    {
        let Poll::Ready(frame) = body.poll_frame(cx) else {
            ready!(self.poll_flush(cx))?;
            return self.poll_interrupted(cx).map_ok(|()| None);
        };
        Poll::Ready(match frame.transpose() {
            // `copy_to_bytes` only moves a `Bytes`.
            Ok(frame) => {
                Ok(frame
                    .map(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining()))))
            }
            Err(error) => Err(self.abandon(Error::with_source(
                ErrorKind::Body,
                "the body being sent failed",
                error,
            ))),
        })
    }

    fn wrong_length(&self) -> Error {
        self.abandon(Error::new(
            ErrorKind::Body,
            "the body being sent disagrees with its Content-Length",
        ))
    }

    fn abandon(&self, error: Error) -> Error {
        self.exchange.abort(self.abandon_code, error)
    }

    fn poll_stream<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut SendStream, &mut Context<'_>, &mut Bytes) -> Poll<Result<T, WriteError>>,
    ) -> Poll<Result<T, Error>> {
        self.check_open()?;
        let exchange = &self.exchange;
        let result = ready!(exchange.poll_half(&exchange.send, cx, |stream, cx| {
            poll(stream, cx, &mut self.sending).map_err(|error| exchange.write_error(error))
        }));
        // A peer that stops reading may still have a response for us, so only this side ends.
        if let Err(error) = &result {
            exchange.reset(error.code().unwrap_or(self.abandon_code));
            self.state = State::Failed(error.clone());
        }
        Poll::Ready(result)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if matches!(self.state, State::Open) {
            self.exchange.cancel(self.abandon_code);
        }
    }
}
