use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Bytes, BytesMut};
use ebbtide::Side;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use tokio::sync::oneshot;

use crate::{
    Error, ErrorKind, Priority,
    stream::{Content, Reader},
};

/// The content and trailers of a received request or response.
///
/// Its chunks are the transport's own buffers. It ends without an error only if the peer ended
/// the stream cleanly and any `Content-Length` was met, so a cut-off body never looks complete.
///
/// Dropping a response's body before its end cancels the request. Dropping a request's body asks
/// the client to stop sending, and leaves the response alone.
///
/// ```
/// # async fn example(mut body: ebbtide_h3::Body) -> Result<(), Box<dyn std::error::Error>> {
/// while let Some(chunk) = body.chunk().await? {
///     println!("{} bytes", chunk.len());
/// }
/// let trailers = body.trailers().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
pub struct Body {
    /// `None` once the message has ended.
    reader: Option<Box<Reader>>,
    /// Declared bytes not yet returned.
    remaining: Option<u64>,
    /// Held back from `chunk` until the message has ended.
    trailers: Option<HeaderMap>,
    on_first_read: Option<oneshot::Sender<()>>,
}

impl Body {
    /// A body with no content.
    pub fn empty() -> Self {
        Self::default()
    }

    /// The next piece of content, or `None` at the end. This is cancel-safe.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    /// The trailers, if the message has any. Content that has not been read is discarded.
    pub async fn trailers(&mut self) -> Result<Option<HeaderMap>, Error> {
        while self.chunk().await?.is_some() {}
        Ok(self.trailers.take())
    }

    /// All the content in one buffer, or [`ErrorKind::TooLarge`] if it exceeds `limit` bytes.
    pub async fn bytes(mut self, limit: usize) -> Result<Bytes, Error> {
        let too_large = || Error::new(ErrorKind::TooLarge, "the body exceeds the limit");
        if self
            .remaining
            .is_some_and(|declared| declared > limit as u64)
        {
            return Err(too_large());
        }
        // Copying, even one chunk, frees the transport's much larger block.
        let mut content = BytesMut::new();
        while let Some(chunk) = self.chunk().await? {
            if chunk.len() > limit - content.len() {
                return Err(too_large());
            }
            content.extend_from_slice(&chunk);
        }
        Ok(content.freeze())
    }

    /// Asks the server to send the rest of this response at another priority.
    ///
    /// It does nothing on a request's body, or after the end.
    pub fn set_priority(&self, priority: Priority) {
        if let Some(reader) = &self.reader
            && reader.exchange.shared.side == Side::Client
        {
            reader
                .exchange
                .shared
                .send_priority_update(reader.exchange.id, priority);
        }
    }

    pub(crate) fn new(mut reader: Reader, length: Option<u64>) -> Self {
        reader.begin_content(length);
        if length.is_none_or(|length| length == 0) && reader.is_at_end() {
            return Self::empty();
        }
        Self {
            reader: Some(Box::new(reader)),
            remaining: length,
            ..Self::default()
        }
    }

    /// Resolves when the application first asks for content that is yet to come.
    pub(crate) fn first_read(&mut self) -> Option<oneshot::Receiver<()>> {
        self.reader.as_ref()?;
        let (sender, receiver) = oneshot::channel();
        self.on_first_read = Some(sender);
        Some(receiver)
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        if let Some(sender) = self.on_first_read.take() {
            sender.send(()).ok();
        }
        while let Some(reader) = &mut self.reader {
            match ready!(reader.poll_content(cx))? {
                Content::Data(data) => {
                    if let Some(remaining) = &mut self.remaining {
                        *remaining -= data.len() as u64;
                    }
                    return Poll::Ready(Ok(Some(data)));
                }
                Content::Trailers(trailers) => self.trailers = Some(trailers),
                Content::End => self.reader = None,
            }
        }
        Poll::Ready(Ok(None))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let frame = match ready!(self.poll_chunk(cx))? {
            Some(data) => Some(Frame::data(data)),
            None => self.trailers.take().map(Frame::trailers),
        };
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.reader.is_none() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.reader {
            Some(_) => self
                .remaining
                .map_or_else(SizeHint::default, SizeHint::with_exact),
            None => SizeHint::with_exact(0),
        }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body")
            .field("remaining", &self.remaining)
            .finish_non_exhaustive()
    }
}
