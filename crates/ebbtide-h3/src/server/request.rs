//! The task that serves one request.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Poll, ready},
};

use http::{HeaderName, Method, Request, Response, StatusCode, header};
use tokio::{sync::oneshot, time::timeout};
use tower_service::Service;

use super::{EarlyData, Peer, response};
use crate::{
    Body, BoxError, Code, EarlyRequests, Error, ErrorKind, PendingTunnel, Priority, Protocol,
    Tunnel,
    connection::Shared,
    message::{self, incoming},
    priority::Signal,
    qpack::FieldRef,
    stream::{Reader, Writer},
};

pub(super) async fn serve<S, B>(mut writer: Writer, reader: Reader, service: S)
where
    S: Service<Request<Body>, Response = Response<B>>,
    S::Error: Into<BoxError>,
    B: http_body::Body,
    B::Error: Into<BoxError>,
{
    let stream = writer.exchange.id;
    // Until the service is called, the client can safely send the request again.
    writer.abandon_code = Code::REQUEST_REJECTED;
    if let Err(error) = try_serve(writer, reader, service).await {
        tracing::debug!(stream, %error, "request failed");
    }
}

async fn try_serve<S, B>(mut writer: Writer, mut reader: Reader, service: S) -> Result<(), Error>
where
    S: Service<Request<Body>, Response = Response<B>>,
    S::Error: Into<BoxError>,
    B: http_body::Body,
    B::Error: Into<BoxError>,
{
    let exchange = reader.exchange.clone();
    let mut request = match read_head(&mut reader).await {
        Err(error) if error.kind() == ErrorKind::TooLarge => {
            drop(reader);
            return response::send_status(writer, StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
                .await;
        }
        other => other?,
    };
    let datagrams = exchange.expect_datagrams(request.extensions().get::<Protocol>().is_some());
    let length = message::content_length(request.headers())
        .map_err(|violation| exchange.reject(violation))?;
    if let Some(signal) = Signal::from_headers(request.headers()) {
        // An update that overtook the request is the later word (RFC 9218 section 7).
        exchange.update_priority(|update| update.or(Some(signal.over(Priority::default()))));
    }
    if !admit_early(&exchange.shared, &mut request).await? {
        return response::send_status(writer, StatusCode::TOO_EARLY).await;
    }
    request
        .extensions_mut()
        .insert(Peer(exchange.shared.clone()));

    let method = request.method().clone();
    let has_capsules = message::asks_for_capsules(request.extensions().get(), request.headers());
    let (mut body, tunnel) = if method == Method::CONNECT {
        let (sender, pending) = PendingTunnel::new();
        request.extensions_mut().insert(pending);
        (Body::empty(), Some((sender, reader)))
    } else {
        (Body::new(reader, length), None)
    };
    exchange.check()?;
    let first_read = expects_continue(&request)
        .then(|| body.first_read())
        .flatten();

    writer.abandon_code = Code::INTERNAL_ERROR;
    let Some(response) = call(&mut writer, service, request.map(|()| body), first_read).await?
    else {
        return response::send_status(writer, StatusCode::INTERNAL_SERVER_ERROR).await;
    };
    match tunnel.filter(|_| response.status().is_success()) {
        Some((sender, reader)) => {
            let (mut head, _) = response.into_parts();
            head.headers.remove(header::CONTENT_LENGTH);
            if has_capsules {
                head.headers.remove(header::CONTENT_TYPE);
                if message::check_capsule_head(Some(head.status), &head.headers).is_err() {
                    tracing::warn!(status = %head.status, "the service's status cannot start capsules");
                    return response::send_status(writer, StatusCode::INTERNAL_SERVER_ERROR).await;
                }
            }
            response::queue_head(&mut writer, head.status, head.headers)?;
            writer.flush().await?;
            // If nobody waits for the tunnel, dropping it tells the client.
            sender.send(Tunnel::new(writer, reader, datagrams)).ok();
            Ok(())
        }
        None => response::send(writer, &method, response).await,
    }
}

async fn read_head(reader: &mut Reader) -> Result<Request<()>, Error> {
    let fields = match timeout(reader.exchange.shared.config.header_timeout, reader.head()).await {
        Ok(fields) => fields?,
        Err(_) => {
            return Err(Error::new(
                ErrorKind::Cancelled,
                "the header section did not arrive in time",
            ));
        }
    };
    incoming::request(fields, reader.exchange.shared.config.extended_connect)
        .map_err(|violation| reader.exchange.reject(violation))
}

/// Applies the policy on early data (RFC 8470), and says whether to serve the request.
async fn admit_early(shared: &Shared, request: &mut Request<()>) -> Result<bool, Error> {
    static EARLY_DATA: HeaderName = HeaderName::from_static("early-data");
    let forwarded = request.headers().contains_key(&EARLY_DATA);
    if !forwarded && !shared.quic.is_handshaking() {
        return Ok(true);
    }
    let policy = shared.config.early_requests;
    if request.method().is_safe() && policy != EarlyRequests::HoldAll {
        request.extensions_mut().insert(EarlyData);
        return Ok(true);
    }
    // Our handshake proves nothing about a request that was early on an earlier hop.
    if forwarded || policy == EarlyRequests::RejectUnsafe {
        return Ok(false);
    }
    shared
        .quic
        .established()
        .await
        .map_err(|error| shared.lost(error))?;
    Ok(true)
}

fn expects_continue(request: &Request<()>) -> bool {
    let expect = request.headers().get(header::EXPECT);
    expect.is_some_and(|expect| expect.as_bytes().eq_ignore_ascii_case(b"100-continue"))
}

/// Runs the service for as long as the client wants its answer. `None` if the service fails.
async fn call<S>(
    writer: &mut Writer,
    mut service: S,
    request: Request<Body>,
    mut first_read: Option<oneshot::Receiver<()>>,
) -> Result<Option<S::Response>, Error>
where
    S: Service<Request<Body>>,
    S::Error: Into<BoxError>,
{
    let mut answer = pin!(async move {
        poll_fn(|cx| service.poll_ready(cx))
            .await
            .map_err(Into::into)?;
        service.call(request).await.map_err(Into::<BoxError>::into)
    });
    poll_fn(|cx| {
        if let Poll::Ready(answer) = answer.as_mut().poll(cx) {
            let response = answer.inspect_err(|error| tracing::warn!(%error, "the service failed"));
            return Ok(response.ok()).into();
        }
        if let Some(receiver) = &mut first_read
            && let Poll::Ready(read) = Pin::new(receiver).poll(cx)
        {
            first_read = None;
            if read.is_ok() {
                writer.queue_fields(&[FieldRef::new(":status", "100")]);
            }
        }
        ready!(writer.poll_flush(cx))?;
        writer.poll_interrupted(cx).map_ok(|()| None)
    })
    .await
}
