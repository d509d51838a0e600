use std::{fmt, mem, sync::Arc};

use http::{Method, Request, Response, StatusCode, request};

use super::{Content, Outgoing};
use crate::{
    Body, BoxError, Code, Config, Error, ErrorKind, Priority, Protocol, Stats, Tunnel,
    connection::Shared,
    error::Violation,
    limits,
    message::{self, incoming, outgoing},
    priority::Signal,
    stream::{self, Reader, Writer},
};

/// Sends requests over one connection. Clones share it.
///
/// When the last clone is dropped, the requests under way finish and the connection then closes.
///
/// ```
/// # async fn example(connection: ebbtide::Connection) -> Result<(), Box<dyn std::error::Error>> {
/// use ebbtide_h3::{ClientConnection, Config, http::Request};
///
/// let client = ClientConnection::new(connection, Config::default());
/// let request = Request::post("https://example.org/notes").body(String::from("a note"))?;
/// println!("{}", client.send(request).await?.status());
/// client.shutdown().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct ClientConnection(Arc<Owner>);

struct Owner(Arc<Shared>);

impl ClientConnection {
    /// Starts HTTP/3 on a client's connection, which may still be in 0-RTT.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn new(connection: ebbtide::Connection, config: Config) -> Self {
        Self(Arc::new(Owner(Shared::start(connection, config))))
    }

    /// Sends a request, whose URI must be absolute, and returns when the response starts.
    ///
    /// The request's body keeps streaming in a task of its own. If it fails, the request is
    /// reset and the response reports why. Dropping this future, or the response's body before
    /// its end, cancels the request.
    ///
    /// Only a request with a safe method and no body is sent in 0-RTT; others wait for the
    /// handshake. If the server answers it with 425 (Too Early), it is sent again afterwards.
    pub async fn send<B>(&self, request: Request<B>) -> Result<Response<Body>, Error>
    where
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        self.send_outgoing(&mut Outgoing::new(request)?).await
    }

    /// Sends a CONNECT request. The tunnel is there if the status is 2xx.
    ///
    /// For a TCP tunnel, the URI is `host:port`. For extended CONNECT it is absolute, and the
    /// request has a [`Protocol`] in its extensions.
    pub async fn tunnel(
        &self,
        request: Request<()>,
    ) -> Result<(Response<Body>, Option<Tunnel>), Error> {
        let (head, ()) = request.into_parts();
        if head.method != Method::CONNECT {
            return Err(Error::new(
                ErrorKind::InvalidMessage,
                "a tunnel needs the CONNECT method",
            ));
        }
        let has_capsules = message::asks_for_capsules(head.extensions.get(), &head.headers);
        if has_capsules {
            message::check_capsule_head(None, &head.headers)
                .map_err(|violation| Error::new(ErrorKind::InvalidMessage, violation.reason))?;
        }
        self.established().await?;
        let extended = head.extensions.get::<Protocol>().is_some();
        if extended
            && !self
                .shared()
                .settings()
                .await
                .map_err(Error::unprocessed)?
                .extended_connect
        {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the server does not offer extended CONNECT",
            ));
        }

        let (mut writer, mut reader) = self.open(&head).await?;
        let datagrams = reader.exchange.expect_datagrams(extended);
        // Whatever stops a write also ends the response, which says more.
        writer.flush().await.ok();
        let response = read_response(&mut reader).await?;
        if response.status().is_success() {
            if has_capsules {
                message::check_capsule_head(Some(response.status()), response.headers())
                    .map_err(|violation| reader.exchange.reject(violation))?;
            }
            return Ok((
                response.map(|()| Body::empty()),
                Some(Tunnel::new(writer, reader, datagrams)),
            ));
        }
        writer.finish().await.ok();
        Ok((attach_body(response, reader, &head.method)?, None))
    }

    /// Whether the connection takes new requests: it has not closed or begun to shut down.
    pub fn is_open(&self) -> bool {
        !self.shared().is_draining() && self.connection().close_reason().is_none()
    }

    /// Takes no more requests, waits for those under way, and closes the connection.
    ///
    /// A request is under way until its response's body has been read to the end or dropped.
    pub async fn shutdown(&self) {
        self.shared().drain();
        self.closed().await;
    }

    /// Waits for the connection to end, and says why it did.
    pub async fn closed(&self) -> Error {
        self.shared().ended().await
    }

    /// The transport's connection, for its statistics and handshake details.
    pub fn connection(&self) -> &ebbtide::Connection {
        &self.shared().quic
    }

    /// The connection's HTTP/3 counters.
    pub fn stats(&self) -> Stats {
        self.shared().stats()
    }

    pub(super) async fn send_outgoing<B>(
        &self,
        request: &mut Outgoing<B>,
    ) -> Result<Response<Body>, Error>
    where
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        if self.connection().is_handshaking() {
            if request.head.method.is_safe() && matches!(request.content, Content::None) {
                let response = self.attempt(request).await?;
                if response.status() != StatusCode::TOO_EARLY {
                    return Ok(response);
                }
            }
            self.established().await?;
        }
        self.attempt(request).await
    }

    async fn attempt<B>(&self, request: &mut Outgoing<B>) -> Result<Response<Body>, Error>
    where
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let (mut writer, mut reader) = self.open(&request.head).await?;
        reader.exchange.expect_datagrams(false);
        // A server may stop reading and still respond. Any other failure reaches the reader too.
        match mem::replace(&mut request.content, Content::Taken) {
            Content::Unsent(body) => drop(tokio::spawn(writer.send_body(body, request.length))),
            content => {
                request.content = content;
                writer.finish().await.ok();
            }
        }
        let response = read_response(&mut reader).await?;
        attach_body(response, reader, &request.head.method)
    }

    /// Opens a stream, with the request's header section queued on it.
    async fn open(&self, head: &request::Parts) -> Result<(Writer, Reader), Error> {
        let shared = self.shared();
        let path = outgoing::path(&head.uri);
        let fields = outgoing::request(head, &path)?;
        shared.check_section_size(&fields)?;

        let going_away = || Error::going_away().unprocessed();
        if shared.is_draining() {
            return Err(going_away());
        }
        let streams = tokio::select! {
            biased;
            streams = shared.quic.open_bi() => streams.map_err(|error| shared.lost(error).unprocessed())?,
            () = shared.draining() => return Err(going_away()),
        };
        let (mut writer, reader) = stream::open(shared, streams);
        // A GOAWAY that came just before the stream was registered has missed it.
        if shared.is_draining() {
            return Err(going_away());
        }
        if let Some(signal) = Signal::from_headers(&head.headers) {
            writer
                .exchange
                .update_priority(|_| Some(signal.over(Priority::default())));
        }
        writer.queue_fields(&fields);
        Ok((writer, reader))
    }

    async fn established(&self) -> Result<(), Error> {
        let result = self.connection().established().await;
        result.map_err(|error| self.shared().lost(error).unprocessed())
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl fmt::Debug for ClientConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClientConnection")
            .field(&self.connection().remote_address())
            .finish()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.drain();
    }
}

/// Reads the head of the final response.
async fn read_response(reader: &mut Reader) -> Result<Response<()>, Error> {
    for _ in 0..=limits::INTERIM_RESPONSES {
        let fields = match reader.head().await {
            Ok(fields) => fields,
            Err(error) => return Err(classify(reader, error).await),
        };
        let response =
            incoming::response(fields).map_err(|violation| reader.exchange.reject(violation))?;
        if !response.status().is_informational() {
            return Ok(response);
        }
    }
    Err(reader.exchange.reject(Violation::new(
        Code::EXCESSIVE_LOAD,
        "too many interim responses",
    )))
}

/// Marks the error if the server has said that it did not act on the request.
async fn classify(reader: &Reader, mut error: Error) -> Error {
    if error.kind() == ErrorKind::ConnectionLost {
        // A GOAWAY that came with the close may not have been read yet.
        reader.exchange.shared.ended().await;
        error = reader.exchange.check().err().unwrap_or(error);
    }
    match (error.kind(), error.code()) {
        (ErrorKind::GoingAway, _) | (ErrorKind::Reset, Some(Code::REQUEST_REJECTED)) => {
            error.unprocessed()
        }
        _ => error,
    }
}

fn attach_body(
    response: Response<()>,
    reader: Reader,
    method: &Method,
) -> Result<Response<Body>, Error> {
    let declared = message::content_length(response.headers())
        .map_err(|violation| reader.exchange.reject(violation))?;
    let length = if message::is_bodiless(method, response.status()) {
        Some(0)
    } else {
        declared
    };
    Ok(response.map(|()| Body::new(reader, length)))
}
