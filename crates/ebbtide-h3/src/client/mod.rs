//! Sends requests.

mod connection;
mod pool;

pub use connection::ClientConnection;
use http::{Method, Request, header, request};
pub use pool::Client;

use crate::{Error, ErrorKind, message};

/// A request that can be tried again for as long as none of its body has been taken.
struct Outgoing<B> {
    head: request::Parts,
    length: Option<u64>,
    content: Content<B>,
}

enum Content<B> {
    None,
    Unsent(B),
    Taken,
}

impl<B: http_body::Body> Outgoing<B> {
    fn new(request: Request<B>) -> Result<Self, Error> {
        let invalid = |reason| Error::new(ErrorKind::InvalidMessage, reason);
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return Err(invalid("a CONNECT request must be sent as a tunnel"));
        }
        // RFC 9110 section 8.6: an empty body has a length only where the method expects content.
        if let Some(length) = body.size_hint().exact()
            && (length > 0 || [Method::POST, Method::PUT, Method::PATCH].contains(&head.method))
        {
            head.headers
                .entry(header::CONTENT_LENGTH)
                .or_insert_with(|| length.into());
        }
        let length = message::content_length(&head.headers)
            .map_err(|violation| invalid(violation.reason))?;
        let content = match body.is_end_stream() && length.is_none_or(|length| length == 0) {
            true => Content::None,
            false => Content::Unsent(body),
        };
        Ok(Self {
            head,
            length,
            content,
        })
    }
}
