//! Completes a service's response and sends it.

use std::{
    cell::RefCell,
    time::{SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};

use crate::{
    BoxError, Error, ErrorKind, Priority,
    message::{self, outgoing},
    priority::Signal,
    stream::Writer,
};

pub(super) async fn send<B>(
    mut writer: Writer,
    method: &Method,
    response: Response<B>,
) -> Result<(), Error>
where
    B: http_body::Body,
    B::Error: Into<BoxError>,
{
    let (mut head, body) = response.into_parts();
    let bodiless = message::is_bodiless(method, head.status);
    // The empty body of a response to HEAD says nothing about the resource's length.
    if let Some(length) = body.size_hint().exact()
        && (!bodiless || length > 0 && head.status == StatusCode::OK)
    {
        head.headers
            .entry(header::CONTENT_LENGTH)
            .or_insert_with(|| length.into());
    }
    if head.status == StatusCode::NO_CONTENT {
        head.headers.remove(header::CONTENT_LENGTH);
    }

    let queued = message::content_length(&head.headers)
        .map_err(|violation| Error::new(ErrorKind::InvalidMessage, violation.reason))
        .and_then(|length| queue_head(&mut writer, head.status, head.headers).map(|()| length));
    match queued {
        Ok(_) if bodiless => writer.finish().await,
        Ok(length) => writer.send_body(body, length).await,
        Err(error) => {
            tracing::warn!(%error, "the service's response cannot be sent");
            send_status(writer, StatusCode::INTERNAL_SERVER_ERROR).await
        }
    }
}

/// Sends a response with no content.
pub(super) async fn send_status(mut writer: Writer, status: StatusCode) -> Result<(), Error> {
    queue_head(&mut writer, status, HeaderMap::new())?;
    writer.finish().await
}

pub(super) fn queue_head(
    writer: &mut Writer,
    status: StatusCode,
    mut headers: HeaderMap,
) -> Result<(), Error> {
    if status.is_informational() {
        return Err(Error::new(
            ErrorKind::InvalidMessage,
            "a 1xx status cannot end a request",
        ));
    }
    if let Some(signal) = Signal::from_headers(&headers) {
        writer
            .exchange
            .update_priority(|asked| Some(signal.over(asked.unwrap_or(Priority::UNSIGNALLED))));
    }
    headers.entry(header::DATE).or_insert_with(date);
    let fields = outgoing::response(&status, &headers);
    writer.exchange.shared.check_section_size(&fields)?;
    writer.queue_fields(&fields);
    Ok(())
}

/// The `Date` field, formatted once a second.
fn date() -> HeaderValue {
    thread_local! {
        static CACHE: RefCell<Option<(u64, HeaderValue)>> = const { RefCell::new(None) };
    }
    let now = SystemTime::now().max(UNIX_EPOCH);
    let second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    CACHE.with_borrow_mut(|cache| match cache {
        Some((cached, value)) if *cached == second => value.clone(),
        _ => {
            let value =
                HeaderValue::try_from(httpdate::fmt_http_date(now)).expect("a date is ASCII");
            cache.insert((second, value)).1.clone()
        }
    })
}
