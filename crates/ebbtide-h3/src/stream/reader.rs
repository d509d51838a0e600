//! Reads one message from a request stream (RFC 9114 section 4.1).

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use ebbtide::Side;
use http::HeaderMap;
use tokio::task::coop;

use super::Exchange;
use crate::{
    Code, Error, ErrorKind,
    error::Violation,
    frame::{self, Deframer, Header},
    message::incoming,
    qpack::{Decoded, Field, Section},
};

pub(crate) struct Reader {
    pub(crate) exchange: Arc<Exchange>,
    frames: Deframer,
    phase: Phase,
    frame: Frame,
    /// What the declared length leaves for DATA frames that have not started.
    unclaimed: Option<u64>,
    /// Read ahead by `is_at_end`.
    peeked: Option<Event>,
    /// Whether to cancel the other direction too, if dropped before the message ends.
    cancels: bool,
}

/// What follows a header section.
pub(crate) enum Content {
    Data(Bytes),
    Trailers(HeaderMap),
    End,
}

enum Phase {
    Head,
    Content,
    Tunnel,
    AfterTrailers,
    Ended,
    Failed(Error),
}

enum Frame {
    /// Between frames, or in one that is skipped.
    Other,
    Data,
    Headers,
    Decoding(Section),
}

enum Event {
    Fields(Vec<Field>),
    Data(Bytes),
    End,
}

impl Reader {
    pub(super) fn new(exchange: Arc<Exchange>) -> Self {
        Self {
            cancels: exchange.shared.side == Side::Client,
            exchange,
            frames: Deframer::default(),
            phase: Phase::Head,
            frame: Frame::Other,
            unclaimed: None,
            peeked: None,
        }
    }

    /// The next header section: a request's, or an interim or final response's.
    pub(crate) async fn head(&mut self) -> Result<Vec<Field>, Error> {
        match poll_fn(|cx| self.poll_event(cx)).await? {
            Event::Fields(fields) => Ok(fields),
            _ => Err(self.exchange.reject(match self.exchange.shared.side {
                Side::Server => {
                    Violation::new(Code::REQUEST_INCOMPLETE, "stream ended without a request")
                }
                Side::Client => Violation::malformed("stream ended without a response"),
            })),
        }
    }

    pub(crate) fn begin_content(&mut self, length: Option<u64>) {
        (self.phase, self.unclaimed) = (Phase::Content, length);
    }

    pub(crate) fn begin_tunnel(&mut self) {
        (self.phase, self.cancels) = (Phase::Tunnel, false);
    }

    pub(crate) fn poll_content(&mut self, cx: &mut Context<'_>) -> Poll<Result<Content, Error>> {
        Poll::Ready(match ready!(self.poll_event(cx))? {
            Event::Data(data) => Ok(Content::Data(data)),
            Event::End => Ok(Content::End),
            Event::Fields(fields) => {
                incoming::trailers(fields)
                    .map(Content::Trailers)
                    .map_err(|violation| {
                        let error = self.exchange.reject(violation);
                        self.phase = Phase::Failed(error.clone());
                        error
                    })
            }
        })
    }

    /// Whether the end of the message is next, and has arrived.
    pub(crate) fn is_at_end(&mut self) -> bool {
        // An error stays in `phase` for the next read.
        if let Poll::Ready(Ok(event)) = self.poll_event(&mut Context::from_waker(Waker::noop())) {
            self.peeked = Some(event);
        }
        matches!(self.peeked, Some(Event::End))
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Error>> {
        if let Some(event) = self.peeked.take() {
            return Poll::Ready(Ok(event));
        }
        let result = match &self.phase {
            Phase::Ended => Ok(Event::End),
            Phase::Failed(error) => Err(error.clone()),
            _ => ready!(self.poll_frames(cx)),
        };
        if let Err(error) = &result {
            self.phase = Phase::Failed(error.clone());
        }
        Poll::Ready(result)
    }

    fn poll_frames(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Error>> {
        self.exchange.check()?;
        loop {
            match &self.frame {
                Frame::Data if self.frames.in_payload() => {
                    if let Some(data) = self.frames.piece() {
                        return Poll::Ready(Ok(Event::Data(data)));
                    }
                }
                Frame::Data | Frame::Other => {
                    if let Some(header) = self.frames.header() {
                        self.frame = self.on_header(header)?;
                        continue;
                    }
                }
                Frame::Headers => {
                    if let Some(payload) = self.frames.payload() {
                        self.frame = Frame::Decoding(self.exchange.shared.begin_section(payload)?);
                        continue;
                    }
                }
                Frame::Decoding(section) => {
                    let fields = ready!(self.poll_decode(cx, section))?;
                    self.frame = Frame::Other;
                    return Poll::Ready(Ok(Event::Fields(fields)));
                }
            }
            match ready!(self.poll_chunk(cx))? {
                Some(chunk) => self.frames.push(chunk),
                None => return Poll::Ready(self.on_end()),
            }
        }
    }

    fn poll_chunk(&self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        let max = match self.phase {
            Phase::Head => super::HEAD_READ,
            _ => usize::MAX,
        };
        // An endless run of skipped frames must not hold the thread.
        let budget = ready!(coop::poll_proceed(cx));
        let chunk = ready!(
            self.exchange
                .poll_half(&self.exchange.recv, cx, |stream, cx| {
                    stream
                        .poll_read_chunk(cx, max)
                        .map_err(|error| self.exchange.read_error(error))
                })
        );
        budget.made_progress();
        Poll::Ready(chunk)
    }

    fn poll_decode(
        &self,
        cx: &mut Context<'_>,
        section: &Section,
    ) -> Poll<Result<Vec<Field>, Error>> {
        let exchange = &self.exchange;
        match exchange
            .shared
            .decode_section(exchange.id, section, cx.waker())?
        {
            Decoded::Fields(fields) => Poll::Ready(Ok(fields)),
            Decoded::TooLarge => Poll::Ready(Err(self.too_large())),
            Decoded::Blocked => exchange.poll_half(&exchange.recv, cx, |_, _| Poll::Pending),
        }
    }

    fn on_header(&mut self, Header { kind, len }: Header) -> Result<Frame, Error> {
        let shared = &self.exchange.shared;
        match (kind, &self.phase) {
            (frame::DATA, Phase::Content | Phase::Tunnel) => {
                if let Some(unclaimed) = &mut self.unclaimed {
                    let excess = || {
                        self.exchange
                            .reject(Violation::malformed("more content than declared"))
                    };
                    *unclaimed = unclaimed.checked_sub(len).ok_or_else(excess)?;
                }
                Ok(Frame::Data)
            }
            (frame::HEADERS, Phase::Head | Phase::Content) => {
                if len > shared.config.max_field_section_size.into() {
                    return Err(self.too_large());
                }
                if matches!(self.phase, Phase::Content) {
                    self.check_length()?;
                    self.phase = Phase::AfterTrailers;
                }
                Ok(Frame::Headers)
            }
            (frame::PUSH_PROMISE, _) if shared.side == Side::Client => Err(shared.fail(
                Violation::new(Code::ID_ERROR, "push that was never allowed"),
            )),
            _ if frame::is_known(kind) => Err(shared.fail(Violation::new(
                Code::FRAME_UNEXPECTED,
                "unexpected frame on a request stream",
            ))),
            _ => Ok(Frame::Other),
        }
    }

    fn on_end(&mut self) -> Result<Event, Error> {
        if self.frames.in_frame() {
            return Err(self
                .exchange
                .shared
                .fail(Violation::new(Code::FRAME_ERROR, "truncated frame")));
        }
        self.check_length()?;
        self.phase = Phase::Ended;
        Ok(Event::End)
    }

    fn check_length(&self) -> Result<(), Error> {
        match self.unclaimed {
            Some(1..) => Err(self
                .exchange
                .reject(Violation::malformed("less content than declared"))),
            _ => Ok(()),
        }
    }

    fn too_large(&self) -> Error {
        let error = Error::with_code(
            ErrorKind::TooLarge,
            "the peer's fields exceed the limit",
            Code::EXCESSIVE_LOAD,
        );
        match (self.exchange.shared.side, &self.phase) {
            // The stream is still needed for a 431.
            (Side::Server, Phase::Head) => error,
            _ => self.exchange.abort(Code::EXCESSIVE_LOAD, error),
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if matches!(self.phase, Phase::Ended)
            || !matches!(self.phase, Phase::Head) && self.is_at_end()
        {
            return;
        }
        // A caller that took all the declared content has not lost interest in its own upload.
        let took_everything =
            self.unclaimed == Some(0) && !self.frames.in_payload() && self.peeked.is_none();
        match self.cancels && !took_everything {
            true => self.exchange.cancel(Code::REQUEST_CANCELLED),
            false => self.exchange.stop(Code::NO_ERROR),
        }
        self.exchange.shared.cancel_sections(self.exchange.id);
    }
}
